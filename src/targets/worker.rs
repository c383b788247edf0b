//! One target reading one source.

use std::ops::Deref;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::watch;

use super::halt::Skippable;
use super::hold::FeedHold;
use super::slot::{FeedPosition, TargetSlot};
use super::status::TargetState;
use super::{TargetConfig, TargetSource, TargetStatus};
use crate::names::Pattern;
use crate::wal::{Lsn, Timestamp};

/// What every kind of target works with. A target runs on [`crate::threads`], so it may block on the
/// disk. It is dropped at any `await` when the source stops or an operator gives an order.
pub struct Worker {
    pub pair: Pair,
    pub slot: TargetSlot,
    state: Mutex<WorkerState>,
}

/// What outlasts each attempt to run a target.
pub struct WorkerState {
    /// What an operator said to skip.
    pub skip: Option<Skippable>,
    /// The same, for the changes to some tables in one transaction.
    pub table_skips: Vec<(Lsn, Pattern)>,
    /// Whether a mirror is to try its stopped tables again.
    pub retry_tables: bool,
    /// Whether a waltee that this one has replaced may still be connected to the target.
    pub has_old_sessions: bool,
    /// The log is kept from here on for a mirror's stopped tables.
    pub retained: Lsn,
}

/// A target and a source: the part of a worker that other tasks can use.
#[derive(Clone)]
pub struct Pair {
    pub config: Arc<TargetConfig>,
    pub source: Arc<TargetSource>,
    pub status: watch::Sender<TargetStatus>,
    pub hold: FeedHold,
}

/// A position, and the commit time of the last transaction that was delivered before it.
#[derive(Clone, Copy)]
pub struct FeedProgress {
    pub position: FeedPosition,
    pub time: Option<Timestamp>,
}

impl Pair {
    /// Waits until the target streams, with a status that meets `condition`.
    pub async fn wait_until_streaming(&self, condition: impl Fn(&TargetStatus) -> bool) {
        let is_met = |it: &TargetStatus| it.state == TargetState::Streaming && condition(it);
        // The pair holds the sender, so the channel cannot close.
        drop(self.status.subscribe().wait_for(is_met).await);
    }
}

impl Worker {
    pub fn new(pair: Pair, slot: TargetSlot) -> Self {
        let state = Mutex::new(WorkerState {
            skip: None,
            table_skips: Vec::new(),
            retry_tables: true,
            has_old_sessions: pair.source.has_taken_over,
            retained: Lsn::MAX,
        });
        Self { pair, slot, state }
    }

    /// Only the worker's own task takes this lock.
    pub fn state(&self) -> MutexGuard<'_, WorkerState> {
        self.state.lock()
    }

    pub fn skip(&self) -> Option<Skippable> {
        self.state().skip
    }

    /// Releases the log before the position. The target must durably have all of that.
    pub fn confirm(&self, FeedProgress { position, time }: FeedProgress) {
        self.slot.confirm(position, self.state().retained);
        self.status.send_modify(|status| {
            status.position = Some(position.lsn);
            status.time = time.or(status.time);
            status.state = TargetState::Streaming;
        });
    }
}

impl Deref for Worker {
    type Target = Pair;

    fn deref(&self) -> &Pair {
        &self.pair
    }
}
