//! One target reading one source.

use std::cell::{Cell, RefCell};
use std::ops::Deref;
use std::sync::Arc;

use tokio::sync::watch;

use super::halt::Skippable;
use super::hold::FeedHold;
use super::slot::{FeedPosition, TargetSlot};
use super::status::TargetState;
use super::{TargetConfig, TargetSource, TargetStatus};
use crate::names::Pattern;
use crate::wal::{Lsn, Timestamp};

/// What every kind of target works with. A target has its thread to itself, so it may block on the
/// disk. It is dropped at any `await` when the source stops or an operator gives an order.
pub struct Worker {
    pub pair: Pair,
    pub slot: TargetSlot,
    /// What an operator said to skip.
    pub skip: Cell<Option<Skippable>>,
    /// The same, for the changes to some tables in one transaction.
    pub table_skips: RefCell<Vec<(Lsn, Pattern)>>,
    /// Whether a mirror is to try its stopped tables again.
    pub retry_tables: Cell<bool>,
    /// Whether a waltee that this one has replaced may still be connected to the target.
    pub has_old_sessions: Cell<bool>,
    /// The log is kept from here on for a mirror's stopped tables.
    pub retained: Cell<Lsn>,
}

/// A target and a source: the part of a worker that other threads can use.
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
        Self {
            has_old_sessions: Cell::new(pair.source.has_taken_over),
            pair,
            slot,
            skip: Cell::new(None),
            table_skips: RefCell::default(),
            retry_tables: Cell::new(true),
            retained: Cell::new(Lsn::MAX),
        }
    }

    /// Releases the log before the position. The target must durably have all of that.
    pub fn confirm(&self, FeedProgress { position, time }: FeedProgress) {
        self.slot.confirm(position, self.retained.get());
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
