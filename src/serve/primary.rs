//! What the port asks of the primary. The source answers, so nothing here dials out.

use std::pin::Pin;

use anyhow::Result;

use crate::wal::Lsn;
use crate::wire::Connection;

pub type Pending<'a, T> = Pin<Box<dyn Future<Output = T> + Send + 'a>>;

pub trait Primary: Send + Sync {
    /// How far the primary's WAL is flushed now, unless it is out of reach.
    fn position(&self) -> Pending<'_, Option<Lsn>>;

    /// Makes the spool reach back to `from`. A slot must already hold that position.
    fn backfill(&self, from: Lsn) -> Pending<'_, Result<()>>;

    /// A physical replication connection of its own, ready for a command.
    fn connect(&self) -> Pending<'_, Result<Connection>>;
}
