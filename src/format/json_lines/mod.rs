//! waltee's own format: one JSON object for each change, in UTF-8. `docs/formats.md` defines it.
//!
//! A line depends on nothing that came before it, so it is the same wherever a consumer starts.

mod large_object;
mod line;
mod row;
mod schema;
mod values;

pub use self::line::LineWriter;
use self::line::VERSION;
pub use self::row::has_left;
use super::errors::{self, Result};
use super::options::{self, Consumer, PluginOptions};
use super::plugin::{Plugin, TxnEnd};
use super::sink::Sink;
use crate::change::{Change, Event, Outcome, Prepared, Transaction};

pub struct JsonLines {
    lines: LineWriter,
    only_local: bool,
    /// Whether the current transaction's `begin` is still held back.
    begin_pending: bool,
}

impl JsonLines {
    pub fn new(options: &PluginOptions, consumer: &Consumer) -> Result<Self> {
        let mut this = Self {
            lines: LineWriter::for_stream(consumer.major),
            only_local: false,
            begin_pending: false,
        };
        for option in options::each(options) {
            match option.name {
                "format-version" if option.value == Some(&VERSION.to_string()) => {}
                "format-version" => {
                    return Err(errors::unsupported(format!(
                        "this waltee writes only format-version {VERSION}"
                    )));
                }
                "include-types" => this.lines.with_types = option.boolean(true)?,
                "origin" => this.only_local = option.only_local()?,
                _ => return Err(option.unknown()),
            }
        }
        Ok(this)
    }
}

impl Plugin for JsonLines {
    fn shows_context(&self) -> bool {
        true
    }

    fn wants_origin(&self, origin: u16) -> bool {
        origin == 0 || !self.only_local
    }

    fn has_two_phases(&self, _: &Prepared) -> bool {
        true
    }

    fn begin(&mut self, txn: &Transaction, end: TxnEnd, sink: &mut dyn Sink) -> Result {
        self.begin_pending = end.prepared().is_none();
        match self.begin_pending {
            true => Ok(()),
            false => sink.message(txn.first_lsn, |out| {
                self.lines.boundary("begin", txn, end, out)
            }),
        }
    }

    fn event(&mut self, txn: &Transaction, event: &Event, nth: u64, sink: &mut dyn Sink) -> Result {
        if let Change::LargeObject(large_object) = event.change
            && let Err(cause) = large_object.oid()
        {
            return Err(errors::fault(None, cause, event.lsn));
        }
        if self.begin_pending && txn.outcome != Outcome::Message {
            self.begin_pending = false;
            sink.message(txn.first_lsn, |out| self.lines.begin(txn, out))?;
        }
        sink.message(event.lsn, |out| self.lines.event(txn, event, nth, out))
    }

    fn end(&mut self, txn: &Transaction, end: TxnEnd, sink: &mut dyn Sink) -> Result {
        let op = match end {
            TxnEnd::Commit if self.begin_pending => return Ok(()),
            TxnEnd::Commit => "commit",
            TxnEnd::Prepare(_) => "prepare",
            TxnEnd::CommitPrepared(_) => "commit_prepared",
            TxnEnd::RollbackPrepared(_) => "rollback_prepared",
        };
        let (_, end_lsn, _) = end.record(txn);
        sink.message(end_lsn, |out| self.lines.boundary(op, txn, end, out))
    }
}
