//! SQL on the port. It runs on the standby, in a session of the client's own role.
//!
//! `relay` passes messages to a [`Backend`] one at a time, after `rewrite` has pointed what they
//! say of slots at waltee's own (`slots`). `snapshot` ties a new slot to what the standby shows.

mod backend;
mod relay;
mod rewrite;
mod slots;
mod snapshot;

use anyhow::Result;

pub(super) use self::backend::Backend;
pub(super) use self::relay::{Relay, Verdict};
pub(super) use self::snapshot::Snapshot;
use super::Pending;
use crate::store::Progress;
use crate::wal::Lsn;
use crate::wire::{ClientLogin, StandbySession};

/// What the port asks of the source's standby.
pub trait Standby: Send + Sync {
    /// A session with the guest's rights and no others.
    fn visit<'a>(&'a self, guest: &'a ClientLogin) -> Pending<'a, Result<StandbySession>>;

    fn progress(&self) -> Pending<'_, Result<Progress>>;

    /// Waits, for a bounded time, until the records that end by `position` are replayed.
    fn replay(&self, position: Lsn) -> Pending<'_, Result<()>>;

    /// Whether a session that imports this snapshot sees what its exporter sees.
    fn exports_whole<'a>(&'a self, snapshot: &'a str) -> Pending<'a, Result<bool>>;
}
