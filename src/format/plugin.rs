//! What each format implements.

use std::sync::Arc;

use super::errors::Result;
use super::sink::Sink;
use crate::change::{Event, Prepared, Table, Transaction};

/// A transaction is `begin`, its events, then `commit` or the `phase` that prepares it. A message outside any
/// transaction is a lone `event`.
pub trait Plugin: Send {
    /// Whether to deliver what was written under this replication origin. Zero is none.
    fn wants_origin(&self, origin: u16) -> bool;

    /// Whether the consumer would be sent changes of `table`, and so cannot do without one.
    fn needs(&mut self, _: &Transaction, _table: &Arc<Table>) -> Result<bool> {
        Ok(true)
    }

    /// Whether the format can tell of this transaction in two phases.
    fn has_two_phases(&self, prepared: &Prepared) -> bool;

    /// `prepared` is given if the transaction will end by being prepared.
    fn begin(
        &mut self,
        txn: &Transaction,
        prepared: Option<&Prepared>,
        sink: &mut dyn Sink,
    ) -> Result;

    /// `ordinal` counts the unit's events from one, those that the consumer does not see included.
    /// The event is never a fault.
    fn event(
        &mut self,
        txn: &Transaction,
        event: &Event,
        ordinal: u64,
        sink: &mut dyn Sink,
    ) -> Result;

    fn commit(&mut self, txn: &Transaction, sink: &mut dyn Sink) -> Result;

    /// Called only where `has_two_phases` agreed.
    fn phase(
        &mut self,
        txn: &Transaction,
        phase: Phase,
        prepared: &Prepared,
        sink: &mut dyn Sink,
    ) -> Result;
}

/// A step of a two-phase transaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Prepare,
    Commit,
    Rollback,
}
