//! Holding a target's feed at a position, from another task.

use std::sync::Arc;

use tokio::sync::{Mutex, MutexGuard, watch};

use crate::wal::Lsn;

/// Clones share the hold.
#[derive(Clone)]
pub struct FeedHold {
    at: watch::Sender<Lsn>,
    turn: Arc<Mutex<()>>,
}

/// The feed goes on when this is dropped.
pub struct HeldFeed<'a> {
    at: &'a watch::Sender<Lsn>,
    _turn: MutexGuard<'a, ()>,
}

impl Default for FeedHold {
    fn default() -> Self {
        Self {
            at: watch::Sender::new(Lsn::MAX),
            turn: Arc::default(),
        }
    }
}

impl FeedHold {
    /// Waits for any other holder, and has the feed pause after its current transaction.
    pub async fn take(&self) -> HeldFeed<'_> {
        let held = HeldFeed {
            _turn: self.turn.lock().await,
            at: &self.at,
        };
        held.allow(Lsn::ZERO);
        held
    }

    /// The feed starts no transaction at or after the position that this gives.
    pub(super) fn watch(&self) -> watch::Receiver<Lsn> {
        self.at.subscribe()
    }
}

impl HeldFeed<'_> {
    /// Lets the feed go on as far as `lsn`.
    pub fn allow(&self, lsn: Lsn) {
        self.at.send_replace(lsn);
    }
}

impl Drop for HeldFeed<'_> {
    fn drop(&mut self) {
        self.allow(Lsn::MAX);
    }
}
