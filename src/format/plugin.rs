//! What each format implements.

use std::sync::Arc;

use super::errors::Result;
use super::sink::Sink;
use crate::change::{Event, Prepared, Table, Transaction};
use crate::wal::{Lsn, Timestamp};

/// A transaction is `begin`, its events and `end`. The second phase of a prepared one is a lone
/// `end`, and a message outside any transaction is a lone `event`.
pub trait Plugin: Send {
    /// Whether its messages have the context of their transaction.
    fn shows_context(&self) -> bool {
        false
    }

    /// Has what follows make sense to a client that has had none of the earlier transactions.
    fn introduce_anew(&mut self) {}

    /// Whether to deliver what was written under this replication origin. Zero is none.
    fn wants_origin(&self, origin: u16) -> bool;

    /// Whether the consumer would be sent changes of `table`, and so cannot do without one.
    fn needs(&mut self, _: &Transaction, _table: &Arc<Table>) -> Result<bool> {
        Ok(true)
    }

    /// Whether the format can tell of this transaction in two phases. If not, it ends by `Commit`.
    fn has_two_phases(&self, prepared: &Prepared) -> bool;

    /// Starts a transaction that will `end` by `Commit` or `Prepare`.
    fn begin(&mut self, txn: &Transaction, end: TxnEnd, sink: &mut dyn Sink) -> Result;

    /// `nth` counts the transaction's events from one, those that the consumer does not see
    /// included. The event is never a fault.
    fn event(&mut self, txn: &Transaction, event: &Event, nth: u64, sink: &mut dyn Sink) -> Result;

    fn end(&mut self, txn: &Transaction, end: TxnEnd, sink: &mut dyn Sink) -> Result;
}

/// How a consumer is told that a transaction ends.
#[derive(Clone, Copy)]
pub enum TxnEnd<'a> {
    Commit,
    Prepare(&'a Prepared),
    CommitPrepared(&'a Prepared),
    RollbackPrepared(&'a Prepared),
}

impl<'a> TxnEnd<'a> {
    /// Returns the start, end and time of the record that ends `txn` so.
    #[inline]
    pub fn record(self, txn: &Transaction) -> (Lsn, Lsn, Timestamp) {
        match self {
            Self::Prepare(prepared) => (prepared.lsn, prepared.end_lsn, prepared.time),
            _ => (txn.lsn, txn.end_lsn, txn.time),
        }
    }

    #[inline]
    pub fn prepared(self) -> Option<&'a Prepared> {
        match self {
            Self::Commit => None,
            Self::Prepare(it) | Self::CommitPrepared(it) | Self::RollbackPrepared(it) => Some(it),
        }
    }
}
