//! The parts of a source that its targets use.

use std::sync::Arc;

use tokio::sync::watch;

use super::halt::{Halt, Result};
use crate::catalog::Directory;
use crate::names::Redaction;
use crate::store::{ChangeLog, Failover, LogHead, LogStatus, Slots, SourceDir, Spool};
use crate::upstream::{Conninfo, OwnerLease, Primary};
use crate::wal::{Oid, Timeline};
use crate::withholding::Withholding;

pub struct TargetSource {
    pub name: String,
    /// Nothing may be written to a target without it.
    pub lease: OwnerLease,
    /// The waltee that this one has replaced may still have sessions at the targets.
    pub has_taken_over: bool,
    pub dir: SourceDir,
    pub spool: Spool,
    pub log: ChangeLog,
    pub slots: Slots,
    pub directory: watch::Receiver<Option<Arc<Directory>>>,
    pub primary: Primary,
    pub standby: Option<Conninfo>,
    pub large_objects: bool,
    pub max_size: Option<u64>,
    pub redaction: Redaction,
    pub withholding: Withholding,
}

impl TargetSource {
    /// Comes right before each write to a target.
    #[inline]
    pub(super) fn require_lease(&self) -> Result<()> {
        match self.lease.is_held() {
            true => Ok(()),
            false => Err(Halt::waiting(
                "this waltee cannot tell whether its spare has taken over",
            )),
        }
    }

    /// Waits until the log can be read and is on the spool's timeline.
    pub(super) async fn readable_log(&self) -> Result<LogHead> {
        let mut heads = self.log.head();
        loop {
            let head = heads.borrow_and_update().clone();
            let current = head.timeline == self.spool.head().timeline;
            match &head.status {
                LogStatus::Running | LogStatus::Stopped(_) if current => return Ok(head),
                LogStatus::Stopped(reason) => return Err(Halt::not_decoding(reason)),
                // The log holds the sender, so the channel cannot close.
                _ => drop(heads.changed().await),
            }
        }
    }

    pub(super) fn database_oid(&self, name: &str) -> Result<Oid> {
        let directory = self.directory.borrow();
        let databases = directory.iter().flat_map(|it| &it.databases);
        let found = (databases.map(|it| &it.database)).find(|it| *it.name == *name.as_bytes());
        found.map(|it| it.oid).ok_or_else(|| {
            Halt::waiting(format!(
                "the source has no database \"{name}\"; create it, or correct the target's database or sources"
            ))
        })
    }

    pub(super) fn failover_since(&self, timeline: Timeline, database: Oid) -> Option<Failover> {
        Failover::since(timeline, database, &self.spool, &self.log)
    }
}
