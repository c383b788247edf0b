//! waltee's own format: one JSON object for each change, in UTF-8. `docs/formats.md` defines it.
//!
//! A line depends on nothing that came before it, so it is the same wherever a consumer starts.

mod row;
mod schema;
mod spelling;
mod standalone;

use std::sync::Arc;

pub use self::standalone::Standalone;

use self::row::Labels;
use self::spelling::Spelling;
use super::cache::TableCache;
use super::errors::Result;
use super::json::{self, Object};
use super::options::{self, Options};
use super::plugin::{Phase, Plugin};
use super::{Session, Sink, errors};
use crate::change::{Change, Event, Outcome, Prepared, Table, Transaction};
use crate::wal::{Lsn, Major};

/// Members and kinds of line may be added within a version. None is removed or changed.
const VERSION: u8 = 1;

pub struct JsonLines {
    major: Major,
    types: bool,
    only_local: bool,
    /// Whether the current transaction's `begin` is still held back.
    begin_pending: bool,
    tables: TableCache<Labels>,
    /// For lines that are read apart from any stream.
    source: Option<Arc<str>>,
}

impl JsonLines {
    pub fn new(options: &Options, session: &Session) -> Result<Self> {
        let mut this = Self {
            major: session.major,
            types: false,
            only_local: false,
            begin_pending: false,
            tables: TableCache::default(),
            source: None,
        };
        for option in options::each(options) {
            match option.name {
                "format-version" if option.value == Some(&VERSION.to_string()) => {}
                "format-version" => {
                    return Err(errors::unsupported(format!(
                        "this waltee writes only format-version {VERSION}"
                    )));
                }
                "include-types" => this.types = option.boolean(true)?,
                "origin" => this.only_local = option.only_local()?,
                _ => return Err(option.unknown()),
            }
        }
        Ok(this)
    }

    fn spelling(&self, txn: &Transaction) -> Spelling {
        Spelling {
            encoding: txn.database.encoding,
            major: self.major,
        }
    }

    /// A line that starts or ends a transaction. `step` is the position and time that it tells of.
    fn write_boundary(&self, op: &str, txn: &Transaction, step: Step, out: &mut Vec<u8>) -> Result {
        let spelling = self.spelling(txn);
        let mut line = start_line(op, self.source.as_deref(), out);
        spelling.name(&txn.database.name, line.member("database"))?;
        line.number("xid", txn.xid.0);
        let (lsn, end_lsn, time) = match step {
            Step::Prepare(prepared) => (prepared.lsn, prepared.end_lsn, prepared.time),
            Step::Commit | Step::Verdict(_) => (txn.lsn, txn.end_lsn, txn.time),
        };
        if let Step::Prepare(prepared) | Step::Verdict(prepared) = step {
            spelling.text(&prepared.gid, line.member("gid"));
        }
        line.plain("lsn", lsn);
        line.plain("end_lsn", end_lsn);
        line.time("time", time);
        if let Some(origin) = &txn.origin {
            let mut object = Object::new(line.member("origin"));
            object.number("id", origin.id);
            match &origin.name {
                Some(name) => spelling.text(name, object.member("name")),
                None => object.null("name"),
            }
            object.plain("lsn", origin.lsn);
        }
        Ok(())
    }

    fn write_event(
        &mut self,
        txn: &Transaction,
        event: &Event,
        ordinal: u64,
        out: &mut Vec<u8>,
    ) -> Result {
        let spelling = self.spelling(txn);
        let source = self.source.as_deref();
        let start = |op, out| -> Result<Object> {
            let mut line = start_line(op, source, out);
            let Lsn(lsn) = txn.lsn;
            line.plain(
                "position",
                format_args!("{:08X}/{:08X}:{ordinal:012}", lsn >> 32, lsn as u32),
            );
            spelling.name(&txn.database.name, line.member("database"))?;
            if txn.outcome != Outcome::Message {
                line.number("xid", txn.xid.0);
                if source.is_some() {
                    line.time("time", txn.time);
                }
            }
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
                let name = |table: &Arc<Table>, out: &mut _| {
                    spelling.table(&table.schema, &table.name, &mut Object::new(out))
                };
                json::array(tables, ",", line.member("tables"), name)?;
                line.boolean("cascade", cascade);
                line.boolean("restart_identity", restart_identity);
                return Ok(());
            }
            Change::Message { prefix, content } => {
                let mut line = start("message", out)?;
                line.boolean("transactional", txn.outcome != Outcome::Message);
                spelling.text(prefix, line.member("prefix"));
                spelling.bytes(content, line.member("content"));
                return Ok(());
            }
            Change::Schema(event) => {
                return schema::write(event, spelling, &mut start(schema::op(&event.change), out)?);
            }
            Change::Fault { table, cause } => {
                let mut line = start("fault", out)?;
                if let Some(table) = table {
                    spelling.table(&table.schema, &table.name, &mut line)?;
                }
                line.string("cause", cause);
                return Ok(());
            }
        };
        let labels = self
            .tables
            .get(txn, table, || Labels::new(table, self.types, spelling))?;
        labels.shows_stored = source.is_some();
        labels.write(table, old, new, event.lsn, &mut start(op, out)?)
    }
}

#[derive(Clone, Copy)]
enum Step<'a> {
    Commit,
    Prepare(&'a Prepared),
    Verdict(&'a Prepared),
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

impl Plugin for JsonLines {
    fn wants_origin(&self, origin: u16) -> bool {
        origin == 0 || !self.only_local
    }

    fn has_two_phases(&self, _: &Prepared) -> bool {
        true
    }

    fn begin(
        &mut self,
        txn: &Transaction,
        prepared: Option<&Prepared>,
        sink: &mut dyn Sink,
    ) -> Result {
        self.begin_pending = prepared.is_none();
        prepared.map_or(Ok(()), |prepared| {
            sink.message(txn.first_lsn, |out| {
                self.write_boundary("begin", txn, Step::Prepare(prepared), out)
            })
        })
    }

    fn event(
        &mut self,
        txn: &Transaction,
        event: &Event,
        ordinal: u64,
        sink: &mut dyn Sink,
    ) -> Result {
        if self.begin_pending && txn.outcome != Outcome::Message {
            self.begin_pending = false;
            sink.message(txn.first_lsn, |out| {
                self.write_boundary("begin", txn, Step::Commit, out)
            })?;
        }
        sink.message(event.lsn, |out| self.write_event(txn, event, ordinal, out))
    }

    fn commit(&mut self, txn: &Transaction, sink: &mut dyn Sink) -> Result {
        if self.begin_pending {
            return Ok(());
        }
        sink.message(txn.end_lsn, |out| {
            self.write_boundary("commit", txn, Step::Commit, out)
        })
    }

    fn phase(
        &mut self,
        txn: &Transaction,
        phase: Phase,
        prepared: &Prepared,
        sink: &mut dyn Sink,
    ) -> Result {
        let (op, step, lsn) = match phase {
            Phase::Prepare => ("prepare", Step::Prepare(prepared), prepared.end_lsn),
            Phase::Commit => ("commit_prepared", Step::Verdict(prepared), txn.end_lsn),
            Phase::Rollback => ("rollback_prepared", Step::Verdict(prepared), txn.end_lsn),
        };
        sink.message(lsn, |out| self.write_boundary(op, txn, step, out))
    }
}
