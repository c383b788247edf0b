//! What one consumer sees of each transaction of the change log, whatever its format.

use super::errors::{self, Result};
use super::options::Consumer;
use super::plugin::{Plugin, TxnEnd};
use super::redact::Redactor;
use super::sink::Sink;
use crate::change::{Change, Event, Outcome, Prepared, Transaction};
use crate::wal::{Lsn, Oid};

/// One consumer's stream. Give it each transaction as `begin`, the events if it wants them, and `end`.
/// After an error the sink holds only whole messages, and the stream cannot go on.
pub struct Encoder {
    plugin: Box<dyn Plugin>,
    redactor: Redactor,
    database: Option<Oid>,
    two_phase_from: Option<Lsn>,
    /// Whether the current transaction's events are delivered.
    wants_events: bool,
    ordinal: u64,
}

/// How a transaction reaches the consumer.
enum Delivery<'a> {
    Nothing,
    Message,
    /// Its begin, its events and this end.
    Whole(TxnEnd<'a>),
    /// It was prepared before the consumer turned to two-phase, and now commits.
    PrepareAndCommit(&'a Prepared),
    SecondPhase(TxnEnd<'a>),
}

impl Encoder {
    pub(super) fn new(plugin: Box<dyn Plugin>, consumer: Consumer) -> Self {
        Self {
            plugin,
            redactor: Redactor::new(consumer.redaction),
            database: consumer.database,
            two_phase_from: consumer.two_phase_from,
            wants_events: false,
            ordinal: 0,
        }
    }

    pub fn shows_context(&self) -> bool {
        self.plugin.shows_context()
    }

    /// See [`Plugin::introduce_anew`]. It is called between transactions.
    pub fn introduce_anew(&mut self) {
        self.plugin.introduce_anew();
    }

    /// Starts a transaction, and returns whether its events are wanted. If not, the caller may skip them,
    /// but must still call `end`.
    pub fn begin(&mut self, txn: &Transaction, sink: &mut dyn Sink) -> Result<bool> {
        self.ordinal = 0;
        let delivery = self.delivery(txn)?;
        self.wants_events = !matches!(delivery, Delivery::Nothing | Delivery::SecondPhase(_));
        match delivery {
            Delivery::Whole(end) => self.plugin.begin(txn, end, sink)?,
            Delivery::PrepareAndCommit(it) => self.plugin.begin(txn, TxnEnd::Prepare(it), sink)?,
            _ => {}
        }
        Ok(self.wants_events)
    }

    #[inline]
    pub fn event(&mut self, txn: &Transaction, event: &Event, sink: &mut dyn Sink) -> Result {
        self.ordinal += 1;
        if !self.wants_events || event.origin != 0 && !self.plugin.wants_origin(event.origin) {
            self.redactor.pass_over(txn, event);
            return Ok(());
        }
        let (plugin, ordinal) = (&mut self.plugin, self.ordinal);
        self.redactor.apply(txn, event, |event| match event.change {
            Change::Fault { table, cause } => match table {
                Some(table) if !plugin.needs(txn, table)? => Ok(()),
                _ => Err(errors::fault(table.map(|table| &**table), cause, event.lsn)),
            },
            _ => plugin.event(txn, event, ordinal, sink),
        })
    }

    pub fn end(&mut self, txn: &Transaction, sink: &mut dyn Sink) -> Result {
        match self.delivery(txn)? {
            Delivery::Nothing | Delivery::Message => Ok(()),
            Delivery::Whole(end) | Delivery::SecondPhase(end) => self.plugin.end(txn, end, sink),
            Delivery::PrepareAndCommit(prepared) => {
                self.plugin.end(txn, TxnEnd::Prepare(prepared), sink)?;
                self.plugin.end(txn, TxnEnd::CommitPrepared(prepared), sink)
            }
        }
    }

    fn delivery<'a>(&self, txn: &'a Transaction) -> Result<Delivery<'a>> {
        let wanted = self.database.is_none_or(|oid| oid == txn.database.oid)
            && (txn.origin.as_ref()).is_none_or(|origin| self.plugin.wants_origin(origin.id));
        // Tells whether a two-phase consumer was one already when this was prepared.
        let saw = |prepared: &Prepared| {
            let from = self.two_phase_from?;
            (self.plugin.has_two_phases(prepared)).then_some(prepared.lsn >= from)
        };
        Ok(match &txn.outcome {
            Outcome::Gap(cause) => return Err(errors::gap(cause, txn.lsn)),
            _ if !wanted => Delivery::Nothing,
            Outcome::Commit => Delivery::Whole(TxnEnd::Commit),
            Outcome::Message => Delivery::Message,
            Outcome::Prepare(prepared) => match saw(prepared) {
                Some(true) => Delivery::Whole(TxnEnd::Prepare(prepared)),
                _ => Delivery::Nothing,
            },
            Outcome::CommitPrepared(prepared) => match saw(prepared) {
                Some(true) => Delivery::SecondPhase(TxnEnd::CommitPrepared(prepared)),
                Some(false) => Delivery::PrepareAndCommit(prepared),
                None => Delivery::Whole(TxnEnd::Commit),
            },
            // PostgreSQL tells of a rollback even if it never told of the prepare.
            Outcome::RollbackPrepared(prepared) => match saw(prepared) {
                Some(_) => Delivery::SecondPhase(TxnEnd::RollbackPrepared(prepared)),
                None => Delivery::Nothing,
            },
        })
    }
}
