//! What one consumer sees of each unit of the change log, whatever its format.

use super::errors::Result;
use super::plugin::{Phase, Plugin};
use super::redact::Redactor;
use super::{Session, Sink, errors};
use crate::change::{Change, Event, Outcome, Prepared, Transaction};
use crate::names::Redaction;
use crate::wal::{Lsn, Oid};

/// One consumer's stream. Give it each unit as `begin`, the events if it wants them, and `end`.
/// After an error the sink holds only whole messages, and the stream cannot go on.
pub struct Encoder {
    plugin: Box<dyn Plugin>,
    redactor: Redactor,
    database: Option<Oid>,
    two_phase_from: Option<Lsn>,
    /// Of the current unit.
    wants_events: bool,
    ordinal: u64,
}

/// How a unit reaches the consumer.
enum Delivery<'a> {
    Nothing,
    Message,
    Whole,
    Prepare(&'a Prepared),
    /// It was prepared before the consumer turned to two-phase, and now commits.
    PrepareAndCommit(&'a Prepared),
    Verdict(Phase, &'a Prepared),
}

impl Encoder {
    pub(super) fn new(plugin: Box<dyn Plugin>, session: Session) -> Self {
        Self {
            plugin,
            redactor: Redactor::new(Redaction::of_strings(&session.exclude, &session.hex_types)),
            database: session.database,
            two_phase_from: session.two_phase_from,
            wants_events: false,
            ordinal: 0,
        }
    }

    /// Starts a unit, and tells whether its events are wanted. If not, the caller may skip them,
    /// but must still call `end`.
    pub fn begin(&mut self, txn: &Transaction, sink: &mut dyn Sink) -> Result<bool> {
        self.ordinal = 0;
        self.wants_events = match self.delivery(txn)? {
            Delivery::Nothing | Delivery::Verdict(..) => false,
            Delivery::Message => true,
            Delivery::Whole => self.plugin.begin(txn, None, sink).map(|()| true)?,
            Delivery::Prepare(prepared) | Delivery::PrepareAndCommit(prepared) => self
                .plugin
                .begin(txn, Some(prepared), sink)
                .map(|()| true)?,
        };
        Ok(self.wants_events)
    }

    #[inline]
    pub fn event(&mut self, txn: &Transaction, event: &Event, sink: &mut dyn Sink) -> Result {
        self.ordinal += 1;
        if !self.wants_events || event.origin != 0 && !self.plugin.wants_origin(event.origin) {
            return Ok(());
        }
        let (plugin, ordinal) = (&mut self.plugin, self.ordinal);
        self.redactor.apply(txn, event, |event| match event.change {
            Change::Fault {
                table: Some(table), ..
            } if !plugin.needs(txn, table)? => Ok(()),
            Change::Fault { table, cause } => {
                Err(errors::fault(table.map(|table| &**table), cause, event.lsn))
            }
            _ => plugin.event(txn, event, ordinal, sink),
        })
    }

    pub fn end(&mut self, txn: &Transaction, sink: &mut dyn Sink) -> Result {
        match self.delivery(txn)? {
            Delivery::Nothing | Delivery::Message => Ok(()),
            Delivery::Whole => self.plugin.commit(txn, sink),
            Delivery::Prepare(prepared) => self.plugin.phase(txn, Phase::Prepare, prepared, sink),
            Delivery::PrepareAndCommit(prepared) => {
                self.plugin.phase(txn, Phase::Prepare, prepared, sink)?;
                self.plugin.phase(txn, Phase::Commit, prepared, sink)
            }
            Delivery::Verdict(phase, prepared) => self.plugin.phase(txn, phase, prepared, sink),
        }
    }

    fn delivery<'a>(&self, txn: &'a Transaction) -> Result<Delivery<'a>> {
        let wanted = self.database.is_none_or(|oid| oid == txn.database.oid)
            && (txn.origin.as_ref()).is_none_or(|origin| self.plugin.wants_origin(origin.id));
        // For a two-phase consumer: whether it was one already when this was prepared.
        let saw = |prepared: &Prepared| {
            let from = self.two_phase_from?;
            self.plugin
                .has_two_phases(prepared)
                .then_some(prepared.lsn >= from)
        };
        Ok(match &txn.outcome {
            Outcome::Gap(cause) => return Err(errors::gap(cause, txn.lsn)),
            _ if !wanted => Delivery::Nothing,
            Outcome::Commit => Delivery::Whole,
            Outcome::Message => Delivery::Message,
            Outcome::Prepare(prepared) => match saw(prepared) {
                Some(true) => Delivery::Prepare(prepared),
                _ => Delivery::Nothing,
            },
            Outcome::CommitPrepared(prepared) => match saw(prepared) {
                Some(true) => Delivery::Verdict(Phase::Commit, prepared),
                Some(false) => Delivery::PrepareAndCommit(prepared),
                None => Delivery::Whole,
            },
            // PostgreSQL tells of a rollback even if it never told of the prepare.
            Outcome::RollbackPrepared(prepared) => match saw(prepared) {
                Some(_) => Delivery::Verdict(Phase::Rollback, prepared),
                None => Delivery::Nothing,
            },
        })
    }
}
