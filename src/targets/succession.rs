//! Where a target goes on whose position is of another cluster than the source's present one.

use super::halt::{Halt, Result, Skippable};
use super::slot::FeedPosition;
use super::worker::Worker;
use crate::store::Ancestry;
use crate::wal::SystemId;

/// A position of the present cluster, in place of one that a target has stored.
pub struct Succession {
    pub position: FeedPosition,
    /// Why changes before it may be missing, which the target must record with the position.
    pub gap: Option<String>,
}

impl Worker {
    pub fn ancestry(&self) -> Result<Ancestry> {
        let remedy = "restore that file, and run waltee target retry";
        Ancestry::load(&self.source.dir).map_err(|error| Halt::stop(error, remedy))
    }

    /// Follows the source's adoptions from `cluster` on. If none leads here from there, only an
    /// operator's skip lets the target go on, from where its slot stands.
    pub fn succeed(&self, cluster: SystemId, from: FeedPosition) -> Result<Succession> {
        let spool = &self.source.spool;
        let present = spool.cluster().system_id;
        let Some(carried) = self.ancestry()?.carry(cluster, from.timeline, from.lsn) else {
            let cause = format!(
                "the target has the changes of cluster {cluster} up to {}, and the source is now cluster {present}, which waltee has not adopted",
                from.lsn
            );
            let (position, gap) = (self.slot.position(), Some(self.pass_gap(cause)?));
            return Ok(Succession { position, gap });
        };
        let skippable = Skippable::Fork(spool.head().timeline);
        if carried.was_past_fork && self.skip() != Some(skippable) {
            let cause = format!(
                "the target may have been given transactions after {} that a failover has undone",
                carried.lsn
            );
            let remedy = "repair the target's data and go on with waltee target skip";
            return Err(Halt::stop(cause, remedy).or_recopy().at(skippable));
        }
        let (timeline, lsn) = (carried.timeline, carried.lsn);
        let (position, gap) = (FeedPosition { timeline, lsn }, None);
        Ok(Succession { position, gap })
    }

    /// Stops at the gap between two clusters unless an operator said to skip it, and returns its cause.
    pub fn pass_gap(&self, cause: String) -> Result<String> {
        if self.skip() == Some(Skippable::Cluster) {
            return Ok(cause);
        }
        let remedy = "if pg_upgrade has made that, put the source's old directory back and run waltee adopt, or go on without the changes in between with waltee target skip";
        Err(Halt::stop(cause, remedy).or_recopy().at(Skippable::Cluster))
    }
}
