//! One target reading one source.

use std::cell::Cell;
use std::sync::Arc;

use tokio::sync::watch;

use super::halt::Skippable;
use super::slot::{FeedPosition, TargetSlot};
use super::status::TargetState;
use super::{TargetConfig, TargetSource, TargetStatus};
use crate::wal::Timestamp;

/// What every kind of target works with. A target has its thread to itself, so it may block on the
/// disk. It is dropped at any `await` when the source stops or an operator gives an order.
pub struct Worker {
    pub config: Arc<TargetConfig>,
    pub source: Arc<TargetSource>,
    pub slot: TargetSlot,
    /// What an operator said to skip.
    pub skip: Cell<Option<Skippable>>,
    pub status: watch::Sender<TargetStatus>,
}

/// A position, and the commit time of the last transaction that was delivered before it.
#[derive(Clone, Copy)]
pub struct FeedProgress {
    pub position: FeedPosition,
    pub time: Option<Timestamp>,
}

impl Worker {
    /// Releases the log before the position. The target must durably have all of that.
    pub fn confirm(&self, FeedProgress { position, time }: FeedProgress) {
        self.slot.confirm(position);
        self.status.send_modify(|status| {
            status.position = Some(position.lsn);
            status.time = time.or(status.time);
            status.state = TargetState::Streaming;
        });
    }
}
