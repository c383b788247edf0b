//! The text of PostgreSQL's `test_decoding`, which is in the database's encoding.

use super::cache::TableCache;
use super::errors::{self, Result};
use super::options::{self, Consumer, PluginOptions};
use super::plugin::{Plugin, TxnEnd};
use super::sink::Sink;
use super::text::{self, put};
use super::types;
use crate::change::{Change, Event, OldRow, Outcome, Prepared, Row, Table, Transaction, Value};
use crate::datum::{Name, quote_identifier, quote_qualified, write_timestamptz};
use crate::wal::{Lsn, Major, feature};

pub struct TestDecoding {
    major: Major,
    search_path: Vec<Name>,
    xids: bool,
    timestamps: bool,
    skip_empty: bool,
    only_local: bool,
    /// Whether the current transaction's `BEGIN` is still held back.
    begin_pending: bool,
    tables: TableCache<Labels>,
}

/// The parts of a table's lines that never change.
struct Labels {
    /// Such as `table public.docket:`.
    table: Vec<u8>,
    /// Such as ` id[integer]:`, and how the value after it is written.
    columns: Vec<(Vec<u8>, Literal)>,
}

#[derive(Clone, Copy)]
enum Literal {
    Number,
    Bits,
    Boolean,
    String,
}

impl TestDecoding {
    pub fn new(options: &PluginOptions, consumer: &Consumer) -> Result<Self> {
        let mut this = Self {
            major: consumer.major,
            search_path: consumer.search_path.clone(),
            xids: true,
            timestamps: false,
            skip_empty: false,
            only_local: false,
            begin_pending: false,
            tables: TableCache::default(),
        };
        for option in options::each(options) {
            match option.name {
                "include-xids" => this.xids = option.boolean(true)?,
                "include-timestamp" => this.timestamps = option.boolean(true)?,
                "skip-empty-xacts" => this.skip_empty = option.boolean(true)?,
                "only-local" => this.only_local = option.boolean(true)?,
                "include-rewrites" if option.boolean(false)? => {
                    return Err(errors::unsupported(
                        "waltee does not decode the rows of a table rewrite; leave out the option \"include-rewrites\"",
                    ));
                }
                // A stream has the same bytes as text or binary, and its transactions may be whole.
                "force-binary" | "include-rewrites" | "stream-changes" => {
                    _ = option.boolean(false)?
                }
                _ => return Err(option.unknown()),
            }
        }
        Ok(this)
    }

    fn write_begin(&mut self, txn: &Transaction, lsn: Lsn, sink: &mut dyn Sink) -> Result {
        self.begin_pending = false;
        sink.message(lsn, |out| {
            put!(out, "BEGIN");
            self.write_xid(" ", txn, out);
            Ok(())
        })
    }

    fn write_xid(&self, label: &str, txn: &Transaction, out: &mut Vec<u8>) {
        if self.xids {
            put!(out, label);
            text::number(txn.xid.0, out);
        }
    }

    fn write_change(&mut self, txn: &Transaction, event: &Event, out: &mut Vec<u8>) -> Result {
        let (verb, table, old, new) = match event.change {
            Change::Insert { table, new } => (" INSERT:", table, None, Some(new)),
            Change::Update { table, old, new } => (" UPDATE:", table, old, Some(new)),
            Change::Delete { table, old } => (" DELETE:", table, old, None),
            Change::Truncate {
                tables,
                cascade,
                restart_identity,
            } => {
                for (index, table) in tables.iter().enumerate() {
                    put!(out, if index == 0 { "table " } else { ", " });
                    quote_qualified(&table.schema, &table.name, self.major, out);
                }
                let flags = match (restart_identity, cascade) {
                    (true, true) => "restart_seqs cascade",
                    (true, false) => "restart_seqs",
                    (false, true) => "cascade",
                    (false, false) => "(no-flags)",
                };
                put!(out, ": TRUNCATE: ", flags);
                return Ok(());
            }
            Change::Message { prefix, content } => {
                let transactional = u8::from(txn.outcome != Outcome::Message);
                put!(out, "message: transactional: ", [b'0' + transactional]);
                put!(out, " prefix: ", prefix, ", sz: ");
                text::number(content.len(), out);
                put!(out, " content:", content);
                return Ok(());
            }
            Change::Schema(_) | Change::LargeObject(_) | Change::Fault { .. } => return Ok(()),
        };
        let labels = || Ok(Labels::new(table, &self.search_path, self.major));
        let labels = self.tables.get(txn, table, labels)?;
        put!(out, labels.table, verb);
        let write = |row, nulls, out: &mut _| labels.write_row(table, row, nulls, event.lsn, out);
        match (old.map(OldRow::row), new) {
            (None, Some(new)) => write(new, true, out)?,
            (Some(old), Some(new)) => {
                put!(out, " old-key:");
                write(old, false, out)?;
                put!(out, " new-tuple:");
                write(new, true, out)?;
            }
            (Some(old), None) => write(old, false, out)?,
            (None, None) => put!(out, " (no-tuple-data)"),
        }
        Ok(())
    }
}

impl Plugin for TestDecoding {
    fn wants_origin(&self, origin: u16) -> bool {
        origin == 0 || !self.only_local
    }

    fn has_two_phases(&self, prepared: &Prepared) -> bool {
        memchr::memmem::find(&prepared.gid, b"_nodecode").is_none()
    }

    fn begin(&mut self, txn: &Transaction, _: TxnEnd, sink: &mut dyn Sink) -> Result {
        self.begin_pending = true;
        if !self.skip_empty {
            self.write_begin(txn, txn.first_lsn, sink)?;
        }
        Ok(())
    }

    fn event(&mut self, txn: &Transaction, event: &Event, _: u64, sink: &mut dyn Sink) -> Result {
        if matches!(event.change, Change::Schema(_) | Change::LargeObject(_)) {
            return Ok(());
        }
        // Before 17, a message does not count against a transaction's being empty.
        let counts = match event.change {
            Change::Message { .. } => {
                txn.outcome != Outcome::Message && self.major.has(feature::MESSAGES_BEGIN_XACTS)
            }
            _ => true,
        };
        if self.begin_pending && counts {
            self.write_begin(txn, Lsn::ZERO, sink)?;
        }
        sink.message(event.lsn, |out| self.write_change(txn, event, out))
    }

    fn end(&mut self, txn: &Transaction, end: TxnEnd, sink: &mut dyn Sink) -> Result {
        let (command, xid_label) = match end {
            TxnEnd::Commit | TxnEnd::Prepare(_) if self.begin_pending => return Ok(()),
            TxnEnd::Commit => ("COMMIT", " "),
            TxnEnd::Prepare(_) => ("PREPARE TRANSACTION ", ", txid "),
            TxnEnd::CommitPrepared(_) => ("COMMIT PREPARED ", ", txid "),
            TxnEnd::RollbackPrepared(_) => ("ROLLBACK PREPARED ", ", txid "),
        };
        let (_, end_lsn, time) = end.record(txn);
        sink.message(end_lsn, |out| {
            put!(out, command);
            if let Some(Prepared { gid, .. }) = end.prepared() {
                put!(out, if gid.contains(&b'\\') { "E'" } else { "'" });
                for &byte in gid.iter() {
                    out.extend(matches!(byte, b'\'' | b'\\').then_some(byte));
                    out.push(byte);
                }
                put!(out, "'");
            }
            self.write_xid(xid_label, txn, out);
            if self.timestamps {
                put!(out, " (at ");
                write_timestamptz(time, out);
                put!(out, ")");
            }
            Ok(())
        })
    }
}

impl Labels {
    fn new(table: &Table, search_path: &[Name], major: Major) -> Self {
        let columns = table.columns.iter().map(|column| {
            let mut label = b" ".to_vec();
            quote_identifier(&column.name, major, &mut label);
            let type_name = text::format_type(&column.type_name, None, search_path, major);
            put!(&mut label, "[", type_name, "]:");
            let literal = match column.type_oid {
                oid if types::is_number(oid) => Literal::Number,
                types::BOOL => Literal::Boolean,
                types::BIT | types::VARBIT => Literal::Bits,
                _ => Literal::String,
            };
            (label, literal)
        });
        let mut label = b"table ".to_vec();
        quote_qualified(&table.schema, &table.name, major, &mut label);
        put!(&mut label, ":");
        Self {
            table: label,
            columns: columns.collect(),
        }
    }

    fn write_row(
        &self,
        table: &Table,
        row: Row,
        nulls: bool,
        lsn: Lsn,
        out: &mut Vec<u8>,
    ) -> Result {
        let columns = self.columns.iter().zip(&table.columns);
        for (value, ((label, literal), column)) in row.values().zip(columns) {
            match (value, literal) {
                (Value::Null, _) if !nulls => {}
                (Value::Null, _) => put!(out, label, "null"),
                (Value::Unchanged, _) => put!(out, label, "unchanged-toast-datum"),
                (Value::Opaque(_), _) => return Err(errors::unknown_type(table, column, lsn)),
                (Value::Text(text), Literal::Number) => put!(out, label, text),
                (Value::Text(text), Literal::Bits) => put!(out, label, "B'", text, "'"),
                (Value::Text(b"t"), Literal::Boolean) => put!(out, label, "true"),
                (Value::Text(_), Literal::Boolean) => put!(out, label, "false"),
                (Value::Text(mut text), Literal::String) => {
                    put!(out, label, "'");
                    while let Some(quote) = memchr::memchr(b'\'', text) {
                        put!(out, text[..=quote], "'");
                        text = &text[quote + 1..];
                    }
                    put!(out, text, "'");
                }
            }
        }
        Ok(())
    }
}
