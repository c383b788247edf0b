//! One line for each step of a transaction.

use std::sync::Arc;

use super::row::Labels;
use super::values::ValueWriter;
use super::{large_object, schema};
use crate::change::{
    Change, Context, Event, Outcome, SchemaChange, SchemaEvent, Table, Transaction,
};
use crate::datum::Encoding;
use crate::format::cache::TableCache;
use crate::format::errors::Result;
use crate::format::json::{self, Object};
use crate::format::plugin::TxnEnd;
use crate::wal::{Lsn, Major};

/// Members and kinds of line may be added within a version. None is removed or changed.
pub const VERSION: u8 = 1;

/// Each method appends one object and no newline. After an error, `out` may end with a part of one.
pub struct LineWriter {
    major: Major,
    pub(super) with_types: bool,
    /// Whether the lines are of rows that were there already.
    pub is_baseline: bool,
    /// Whether a context is cut down to its [`Context::mark`].
    pub withholds_context: bool,
    tables: TableCache<Labels>,
    source: Option<Arc<str>>,
}

impl LineWriter {
    /// Returns a writer for files, messages and searches, where no connection tells whose the lines
    /// are. Each names its source and its time, and what could not be decoded is written as such.
    pub fn new(source: &str, major: Major) -> Self {
        let source = Some(source.into());
        Self {
            source,
            ..Self::for_stream(major)
        }
    }

    pub(super) fn for_stream(major: Major) -> Self {
        Self {
            major,
            with_types: false,
            is_baseline: false,
            withholds_context: false,
            tables: TableCache::default(),
            source: None,
        }
    }

    pub fn begin(&self, txn: &Transaction, out: &mut Vec<u8>) -> Result {
        self.boundary("begin", txn, TxnEnd::Commit, out)
    }

    pub fn commit(&self, txn: &Transaction, out: &mut Vec<u8>) -> Result {
        self.boundary("commit", txn, TxnEnd::Commit, out)
    }

    pub fn gap(&self, lsn: Lsn, cause: &str, out: &mut Vec<u8>) {
        let mut line = start_line("gap", self.source.as_deref(), out);
        line.plain("lsn", lsn);
        line.string("cause", cause);
    }

    /// Returns the `op` of a schema event's line.
    pub fn schema_op(change: &SchemaChange) -> &'static str {
        schema::op(change)
    }

    /// Returns the members of a schema event's line that tell what happened to its table.
    pub fn schema_detail(
        event: &SchemaEvent,
        encoding: Encoding,
        major: Major,
    ) -> Result<serde_json::Value> {
        let mut json = Vec::new();
        schema::write_change(
            event,
            ValueWriter { encoding, major },
            &mut Object::new(&mut json),
        )?;
        Ok(serde_json::from_slice(&json).unwrap_or_default())
    }

    fn writer(&self, txn: &Transaction) -> ValueWriter {
        ValueWriter {
            encoding: txn.database.encoding,
            major: self.major,
        }
    }

    /// Writes a line that starts or ends a transaction, with the position and time of its `end`.
    pub(super) fn boundary(
        &self,
        op: &str,
        txn: &Transaction,
        end: TxnEnd,
        out: &mut Vec<u8>,
    ) -> Result {
        let writer = self.writer(txn);
        let mut line = start_line(op, self.source.as_deref(), out);
        writer.name(&txn.database.name, line.member("database"))?;
        line.number("xid", txn.xid.0);
        let (lsn, end_lsn, time) = end.record(txn);
        if let Some(prepared) = end.prepared() {
            writer.text(&prepared.gid, line.member("gid"));
        }
        line.plain("lsn", lsn);
        line.plain("end_lsn", end_lsn);
        json::write_time(time, line.member("time"));
        if let Some(origin) = &txn.origin {
            let mut object = Object::new(line.member("origin"));
            object.number("id", origin.id);
            match &origin.name {
                Some(name) => writer.text(name, object.member("name")),
                None => object.null("name"),
            }
            object.plain("lsn", origin.lsn);
        }
        write_marks(txn, self.is_baseline, self.withholds_context, &mut line);
        Ok(())
    }

    pub fn event(
        &mut self,
        txn: &Transaction,
        event: &Event,
        ordinal: u64,
        out: &mut Vec<u8>,
    ) -> Result {
        let writer = self.writer(txn);
        let source = self.source.as_deref();
        let start = |op, out| -> Result<Object> {
            let mut line = start_line(op, source, out);
            let (high, low) = (txn.lsn.0 >> 32, txn.lsn.0 as u32);
            line.plain(
                "position",
                format_args!("{high:08X}/{low:08X}:{ordinal:012}"),
            );
            writer.name(&txn.database.name, line.member("database"))?;
            if txn.outcome != Outcome::Message {
                line.number("xid", txn.xid.0);
                if source.is_some() {
                    json::write_time(txn.time, line.member("time"));
                }
            }
            write_marks(txn, self.is_baseline, self.withholds_context, &mut line);
            Ok(line)
        };
        let (op, table, old, new) = match event.change {
            Change::Insert { table, new } => ("insert", table, None, Some(new)),
            Change::Update { table, old, new } => ("update", table, old, Some(new)),
            Change::Delete { table, old } => ("delete", table, old, None),
            Change::Truncate {
                tables,
                cascade,
                restart_identity,
            } => {
                let mut line = start("truncate", out)?;
                let name =
                    |it: &Arc<Table>, out: &mut _| writer.nested_table(&it.schema, &it.name, out);
                json::array(tables, ",", line.member("tables"), name)?;
                line.boolean("cascade", cascade);
                line.boolean("restart_identity", restart_identity);
                return Ok(());
            }
            Change::Message { prefix, content } => {
                let mut line = start("message", out)?;
                line.boolean("transactional", txn.outcome != Outcome::Message);
                writer.text(prefix, line.member("prefix"));
                writer.bytes(content, line.member("content"));
                return Ok(());
            }
            Change::Schema(event) => {
                return schema::write(event, writer, &mut start(schema::op(&event.change), out)?);
            }
            Change::LargeObject(it) => {
                large_object::write(it, writer, &mut start(it.op(), out)?);
                return Ok(());
            }
            Change::Fault { table, cause } => {
                let mut line = start("fault", out)?;
                if let Some(table) = table {
                    writer.table(&table.schema, &table.name, &mut line)?;
                }
                line.string("cause", cause);
                return Ok(());
            }
        };
        let labels = || Labels::new(table, self.with_types, source.is_some(), writer);
        let labels = self.tables.get(txn, table, labels)?;
        labels.write(table, old, new, event.lsn, &mut start(op, out)?)
    }
}

fn write_marks(txn: &Transaction, is_baseline: bool, withholds_context: bool, line: &mut Object) {
    if is_baseline {
        line.boolean("baseline", true);
    }
    let mut write = |it: &Context| line.member("context").extend_from_slice(it.json());
    match &txn.context {
        Some(context) if withholds_context => context.mark().iter().for_each(write),
        Some(context) => write(context),
        None => {}
    }
}

fn start_line<'a>(op: &str, source: Option<&str>, out: &'a mut Vec<u8>) -> Object<'a> {
    let mut line = Object::new(out);
    line.number("v", VERSION);
    line.string("op", op);
    if let Some(source) = source {
        line.string("source", source);
    }
    line
}
