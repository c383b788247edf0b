//! The slot that keeps the change log for a target.
//!
//! Retention, `waltee slot` and failovers treat it like any other. It never passes what the
//! target durably has, and may lag behind that.

use super::{Halt, Obstacle, Source};
use crate::store::{Condition, Lease, Slot, SlotName};
use crate::wal::{Lsn, Oid, Timeline};
use crate::wire::SqlState;

/// No client can ask for this plugin, so none can read a target's slot.
pub const PLUGIN: &str = "target";

/// A place between two units of the change log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Position {
    pub timeline: Timeline,
    pub lsn: Lsn,
}

pub struct Hold(Lease);

impl Hold {
    /// Blocks. Takes the target's slot, or makes it at `start`.
    pub fn take(
        source: &Source,
        name: &SlotName,
        database: Oid,
        start: Position,
    ) -> Result<Self, Halt> {
        let (slots, user) = (&source.slots, std::process::id());
        let lease = match slots.acquire(name, user) {
            Err(error) if error.state == SqlState::UNDEFINED_OBJECT => {
                let lease = slots.create(name, fresh(database, start), user);
                let lease = lease.map_err(Halt::waiting)?;
                lease.persist().map_err(Halt::waiting)?;
                lease
            }
            found => found.map_err(Halt::waiting)?,
        };
        if lease.slot().logical.is_none_or(|it| it.plugin != PLUGIN) {
            let cause = format!("the slot \"{name}\" belongs to another consumer");
            return Err(Halt::stop(cause, "drop it, or rename the target"));
        }
        Ok(Self(lease))
    }

    pub fn position(&self) -> Position {
        let slot = self.0.slot();
        Position {
            timeline: slot.timeline,
            lsn: slot.position,
        }
    }

    pub fn database(&self) -> Oid {
        (self.0.slot().logical).map_or(Oid::INVALID, |it| it.database)
    }

    pub fn confirm(&self, position: Position) {
        self.0.update_at_leisure(|slot| {
            (slot.timeline, slot.position) = (position.timeline, position.lsn);
            slot.send(position.lsn, position.lsn);
        });
    }

    /// Blocks. Starts the slot anew, whatever had become of it.
    pub fn reset(&self, database: Oid, start: Position) -> Result<(), Halt> {
        self.0.update(|slot| *slot = fresh(database, start));
        self.0.save().map_err(Halt::waiting)
    }

    /// Where a target that was given everything before `from` goes on, on `timeline`. It passes
    /// an obstacle only if an operator said to `skip` it.
    pub fn resume(
        &self,
        source: &Source,
        from: Position,
        timeline: Timeline,
        skip: Option<Obstacle>,
    ) -> Result<Position, Halt> {
        let (condition, database) = (self.0.slot().condition, self.database());
        let mut lsn = from.lsn;
        let mut undone = match condition {
            Condition::SawOrphans { fork } => Some(fork),
            _ => None,
        };
        if from.timeline != timeline {
            let fork = source.spool.fork_from(from.timeline).unwrap_or_default();
            let forks = source.log.forks();
            let saw_orphans = (forks.iter().filter(|it| it.timeline > from.timeline))
                .flat_map(|it| &it.orphans)
                .filter(|orphans| orphans.database == database)
                .any(|orphans| orphans.first.first().is_some_and(|it| it.0 < from.lsn));
            undone = undone.or(saw_orphans.then_some(fork));
            lsn = lsn.min(fork);
        }
        let start = source.log.start().unwrap_or_default();
        if (condition == Condition::Lost || lsn < start) && skip != Some(Obstacle::Loss) {
            return Err(lost(lsn));
        }
        if let Some(fork) = undone
            && ![Some(Obstacle::Fork(timeline)), Some(Obstacle::Loss)].contains(&skip)
        {
            let cause = format!(
                "the target was given transactions after {fork} that a failover has undone"
            );
            let remedy = "repair the target's data and go on with waltee target skip, or if it is a mirror, copy again with waltee target recopy";
            return Err(Halt::stop(cause, remedy).at(Obstacle::Fork(timeline)));
        }
        let lsn = lsn.max(start);
        let resumed = Position { timeline, lsn };
        if condition != Condition::Sound || from.timeline != timeline {
            self.reset(database, resumed)?;
        }
        self.confirm(resumed);
        Ok(resumed)
    }

    /// Waits until retention takes the slot's place away.
    pub async fn lost(&self) -> Halt {
        self.0.stopped().await;
        Halt::Again
    }
}

pub fn lost(at: Lsn) -> Halt {
    let cause = format!(
        "the change log no longer reaches back to the target's position {at}: it fell further behind than max_size allows, or was restored from a backup"
    );
    let remedy = "go on without what is missing with waltee target skip, or if the target is a mirror, copy again with waltee target recopy";
    Halt::stop(cause, remedy).at(Obstacle::Loss)
}

fn fresh(database: Oid, start: Position) -> Slot {
    Slot::logical(start.timeline, start.lsn, database, PLUGIN.into())
}
