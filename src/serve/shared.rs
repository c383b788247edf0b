//! The parts of a source that its sessions use.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::{FanOut, Spare, Standbys};
use crate::catalog::Directory;
use crate::names::Redaction;
use crate::store::{ChangeLog, LogHead, LogStatus, Slots, SourceDir, Spool};
use crate::upstream::{Primary, Standby};
use crate::wal::{Lsn, Timeline};
use crate::wire::{SqlError, SqlState};
use crate::withholding::Withholding;

/// How long SQL waits for WAL that the primary has and waltee has not.
const WAL_WAIT: Duration = Duration::from_secs(2);

pub struct Shared {
    pub dir: SourceDir,
    pub primary: Primary,
    /// The standby that runs clients' SQL.
    pub standby: Option<Standby>,
    pub spool: Spool,
    pub log: ChangeLog,
    pub slots: Slots,
    pub standbys: Standbys,
    pub spare: Spare,
    pub fan_out: FanOut,
    /// `None` until the catalog is loaded.
    pub directory: watch::Receiver<Option<Arc<Directory>>>,
    /// After a restart, `directory` is a checkpoint's, and out of date until the log is here.
    pub backlog_end: (Timeline, Lsn),
    pub redaction: Redaction,
    pub withholding: Withholding,
    pub stop: CancellationToken,
}

impl Shared {
    /// Returns the roles and databases, if they are loaded within `limit`.
    pub(super) async fn directory(&self, limit: Duration) -> Option<Arc<Directory>> {
        let (mut directory, mut heads) = (self.directory.clone(), self.log.head());
        tokio::select! {
            _ = directory.wait_for(Option::is_some) => {}
            _ = heads.wait_for(|head| check_running(head).is_err()) => {}
            () = tokio::time::sleep(limit) => {}
        }
        directory.borrow().clone()
    }

    /// Waits up to `limit` for the decoder to pass `backlog_end` or stop. Returns whether it did.
    pub(super) async fn wait_for_backlog(&self, limit: Duration) -> bool {
        let through = |head: &LogHead| self.is_past_backlog(head) || check_running(head).is_err();
        let mut heads = self.log.head();
        timeout(limit, heads.wait_for(through)).await.is_ok()
    }

    pub(super) fn is_past_backlog(&self, head: &LogHead) -> bool {
        let (timeline, end) = self.backlog_end;
        // A later timeline may have forked before `end`.
        head.decoded >= end || head.timeline > timeline
    }

    pub(super) fn standby(&self) -> Result<&Standby, SqlError> {
        self.standby.as_ref().ok_or_else(|| {
            let message = "SQL and snapshots come from a standby, and this source has none; set `standby`, or do without an initial copy";
            SqlError::new(SqlState::FEATURE_NOT_SUPPORTED, message)
        })
    }

    pub(super) fn status(&self) -> LogStatus {
        self.log.head().borrow().status.clone()
    }

    /// Gives the decoder up to `limit` to reach `position`.
    pub(super) async fn catch_up(&self, position: Lsn, limit: Duration) {
        let there = |head: &LogHead| head.decoded >= position || check_running(head).is_err();
        let _ = timeout(limit, self.log.head().wait_for(there)).await;
    }

    /// Returns the roles and databases, once the decoder has caught up or `limit` has passed.
    pub(super) async fn current_directory(&self, limit: Duration) -> Option<Arc<Directory>> {
        self.catch_up(self.wal_end().await.1, limit).await;
        self.directory.borrow().clone()
    }

    /// Waits until the log can be read and is on the spool's timeline.
    pub(super) async fn readable_log(&self) -> Result<LogHead, SqlError> {
        let mut heads = self.log.head();
        loop {
            let head = heads.borrow_and_update().clone();
            let starting = matches!(head.status, LogStatus::Starting(_));
            if !starting && head.timeline == self.spool.head().timeline {
                return Ok(head);
            }
            check_running(&head)?;
            // The log holds the sender, so the channel cannot close.
            let _ = heads.changed().await;
        }
    }

    /// Gives the WAL that the primary has by now a moment to reach the spool.
    pub(super) async fn receive_wal(&self) {
        let (_, end) = self.wal_end().await;
        let mut heads = self.spool.watch();
        let _ = timeout(WAL_WAIT, heads.wait_for(|head| head.written >= end)).await;
    }

    /// Returns the end of the last whole record in the spool.
    pub(super) async fn last_record_end(&self) -> anyhow::Result<Lsn> {
        let head = self.spool.head();
        if self.log.head().borrow().decoded == head.written {
            return Ok(head.written);
        }
        self.spool
            .last_record_end(head.timeline, head.written)
            .await
    }

    /// Returns the end of the primary's WAL, or of the spool if the primary is out of reach.
    pub(super) async fn wal_end(&self) -> (Timeline, Lsn) {
        loop {
            let timeline = self.spool.head().timeline;
            let position = self.primary.position().await.map(|(_, end)| end);
            let head = self.spool.head();
            if head.timeline == timeline {
                return (timeline, head.written.max(position.unwrap_or_default()));
            }
        }
    }
}

/// Fails if the decoder has stopped.
pub(super) fn check_running(head: &LogHead) -> Result<(), SqlError> {
    match &head.status {
        LogStatus::Stopped(_) => Err(SqlError::new(
            SqlState::NOT_IN_PREREQUISITE_STATE,
            explain(&head.status),
        )),
        _ => Ok(()),
    }
}

/// Explains to a client why the decoder is not available.
pub(super) fn explain(status: &LogStatus) -> String {
    match status {
        LogStatus::Starting(reason) => format!("waltee is not decoding yet: {reason}"),
        LogStatus::Running => "waltee is not decoding yet".to_owned(),
        LogStatus::Stopped(reason) => {
            format!("waltee relays this source but does not decode it: {reason}")
        }
    }
}
