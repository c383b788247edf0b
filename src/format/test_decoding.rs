//! The text of PostgreSQL's `test_decoding`, which is in the database's encoding.

use super::cache::TableCache;
use super::errors::Result;
use super::options::{self, Options};
use super::plugin::{Phase, Plugin};
use super::text::{self, put};
use super::{Session, Sink, errors, types};
use crate::change::{Change, Event, OldRow, Outcome, Prepared, Row, Table, Transaction, Value};
use crate::datum::{Name, quote_identifier, quote_qualified, write_timestamptz};
use crate::wal::{Lsn, Major, Timestamp, feature};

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
    /// `table public.docket:`
    table: Vec<u8>,
    /// ` id[integer]:`, and how the value after it is written.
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
    pub fn new(options: &Options, session: &Session) -> Result<Self> {
        let mut this = Self {
            major: session.major,
            search_path: session.search_path.clone(),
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

    fn write_time(&self, time: Timestamp, out: &mut Vec<u8>) {
        if self.timestamps {
            put!(out, " (at ");
            write_timestamptz(time, out);
            put!(out, ")");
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
                let transactional = if txn.outcome == Outcome::Message {
                    "0"
                } else {
                    "1"
                };
                put!(
                    out,
                    "message: transactional: ",
                    transactional,
                    " prefix: ",
                    prefix,
                    ", sz: "
                );
                text::number(content.len(), out);
                put!(out, " content:", content);
                return Ok(());
            }
            Change::Schema(_) | Change::Fault { .. } => return Ok(()),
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

    fn begin(&mut self, txn: &Transaction, _: Option<&Prepared>, sink: &mut dyn Sink) -> Result {
        self.begin_pending = true;
        if !self.skip_empty {
            self.write_begin(txn, txn.first_lsn, sink)?;
        }
        Ok(())
    }

    fn event(&mut self, txn: &Transaction, event: &Event, _: u64, sink: &mut dyn Sink) -> Result {
        if matches!(event.change, Change::Schema(_)) {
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

    fn commit(&mut self, txn: &Transaction, sink: &mut dyn Sink) -> Result {
        if self.begin_pending {
            return Ok(());
        }
        sink.message(txn.end_lsn, |out| {
            put!(out, "COMMIT");
            self.write_xid(" ", txn, out);
            self.write_time(txn.time, out);
            Ok(())
        })
    }

    fn phase(
        &mut self,
        txn: &Transaction,
        phase: Phase,
        prepared: &Prepared,
        sink: &mut dyn Sink,
    ) -> Result {
        let (command, lsn, time) = match phase {
            Phase::Prepare if self.begin_pending => return Ok(()),
            Phase::Prepare => ("PREPARE TRANSACTION ", prepared.end_lsn, prepared.time),
            Phase::Commit => ("COMMIT PREPARED ", txn.end_lsn, txn.time),
            Phase::Rollback => ("ROLLBACK PREPARED ", txn.end_lsn, txn.time),
        };
        sink.message(lsn, |out| {
            put!(
                out,
                command,
                if prepared.gid.contains(&b'\\') {
                    "E'"
                } else {
                    "'"
                }
            );
            for &byte in prepared.gid.iter() {
                if matches!(byte, b'\'' | b'\\') {
                    out.push(byte);
                }
                out.push(byte);
            }
            put!(out, "'");
            self.write_xid(", txid ", txn, out);
            self.write_time(time, out);
            Ok(())
        })
    }
}

impl Labels {
    fn new(table: &Table, search_path: &[Name], major: Major) -> Self {
        let columns = table.columns.iter().map(|column| {
            let mut label = b" ".to_vec();
            quote_identifier(&column.name, major, &mut label);
            put!(&mut label, "[");
            let qualify = !column.type_name.is_visible(search_path);
            column.type_name.write(None, qualify, major, &mut label);
            put!(&mut label, "]:");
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
        for ((value, (label, literal)), column) in
            row.values().zip(&self.columns).zip(&table.columns)
        {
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
