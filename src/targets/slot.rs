//! The slot that retains the change log for a target.
//!
//! Retention, `waltee slot` and failovers treat it like any other. It never passes what the
//! target durably has, and may lag behind that.

use super::halt::{Halt, Result, Skippable};
use super::stored::BaselineState;
use super::{TargetConfig, TargetKind, TargetSource};
use crate::store::{Lease, Slot, SlotError, SlotState};
use crate::wal::{Lsn, Oid, Timeline};

/// No client can ask for this plugin, so none can read a target's slot.
pub const PLUGIN: &str = "target";

/// A point between two transactions of the change log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FeedPosition {
    pub timeline: Timeline,
    pub lsn: Lsn,
}

pub struct TargetSlot(Lease);

impl TargetSlot {
    /// Acquires the target's slot. If there is none, creates it as near to `first` as it can.
    pub async fn acquire(
        source: &TargetSource,
        config: &TargetConfig,
        first: FeedPosition,
    ) -> Result<Self> {
        let timeline = source.readable_log().await?.timeline;
        let (slots, name, pid) = (&source.slots, &config.slot, std::process::id());
        let lease = match slots.try_acquire(name, pid) {
            Err(SlotError::Missing(_)) => {
                let fork = source.spool.fork_from(first.timeline).unwrap_or(Lsn::MAX);
                let lsn = (first.lsn.min(fork)).max(source.log.start().unwrap_or_default());
                let database = source.database_oid(&config.database)?;
                let slot = new_slot(database, FeedPosition { timeline, lsn });
                if config.baseline && !matches!(config.kind, TargetKind::Postgres(_)) {
                    (BaselineState::DueFirst(lsn).save(&source.dir, &config.name))
                        .map_err(Halt::waiting)?;
                }
                let lease = slots.create(name, slot, pid).map_err(Halt::waiting)?;
                lease.persist().map_err(Halt::waiting)?;
                slots.reach_spare().await;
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

    /// Returns what was last confirmed, or after a crash a little less. For a new target, that is
    /// where the source stood when the target first ran.
    pub fn position(&self) -> FeedPosition {
        let slot = self.0.slot();
        FeedPosition {
            timeline: slot.timeline,
            lsn: slot.position,
        }
    }

    pub fn database(&self) -> Oid {
        (self.0.slot().logical).map_or(Oid::INVALID, |it| it.database)
    }

    /// The log stays from `retained` on, if that is earlier.
    pub fn confirm(&self, position: FeedPosition, retained: Lsn) {
        self.0.update_lazily(|slot| {
            (slot.timeline, slot.position) = (position.timeline, position.lsn.min(retained));
            slot.send(position.lsn, position.lsn);
        });
    }

    /// Notes that the transactions before `end` are about to reach a reader that keeps no position, so
    /// that a failover which undoes one is noticed, even after a crash. It may block on the disk.
    pub fn note_sending(&self, end: Lsn) -> Result<()> {
        let was_streaming = self.0.update_in_memory(|slot| {
            let was_streaming = slot.is_streaming();
            slot.send(end, end);
            slot.set_streaming(true);
            was_streaming
        });
        match was_streaming {
            true => Ok(()),
            false => self.0.save().map_err(Halt::waiting),
        }
    }

    pub fn end_sending(&self) {
        self.0.update(|slot| slot.set_streaming(false));
    }

    /// Takes the slot through the failovers that came while it was sending.
    pub async fn follow_failovers(&self, source: &TargetSource) -> Result<()> {
        let timeline = source.readable_log().await?.timeline;
        if let Some(it) = source.failover_since(self.position().timeline, self.database()) {
            (self.0).update(|slot| slot.follow(timeline, it.fork, it.first_orphan));
        }
        Ok(())
    }

    /// Starts the slot anew, even if it was lost. It blocks on the disk.
    pub fn reset(&self, database: Oid, start: FeedPosition) -> Result<()> {
        self.0.update(|slot| *slot = new_slot(database, start));
        self.0.save().map_err(Halt::waiting)
    }

    /// Returns where a target that has everything before `from` goes on. It passes a skippable stop
    /// only if an operator said to `skip` it.
    pub async fn resume(
        &self,
        source: &TargetSource,
        from: FeedPosition,
        skip: Option<Skippable>,
    ) -> Result<FeedPosition> {
        let timeline = source.readable_log().await?.timeline;
        let (condition, database) = (self.0.slot().condition, self.database());
        let failover = source.failover_since(from.timeline, database);
        let lsn = failover.map_or(from.lsn, |it| it.fork.min(from.lsn));
        let start = source.log.start().unwrap_or_default();
        if (condition == SlotState::Lost || lsn < start) && skip != Some(Skippable::Loss) {
            return Err(Halt::lost(lsn));
        }
        let orphans_after = match condition {
            SlotState::SawOrphans { fork } => Some(fork),
            _ => (failover.filter(|it| it.undid_any_before(from.lsn))).map(|it| it.fork),
        };
        if let Some(fork) = orphans_after
            && ![Some(Skippable::Fork(timeline)), Some(Skippable::Loss)].contains(&skip)
        {
            let cause = format!(
                "the target was given transactions after {fork} that a failover has undone"
            );
            let remedy = "repair the target's data and go on with waltee target skip";
            let halt = Halt::stop(cause, remedy).or_recopy();
            return Err(halt.at(Skippable::Fork(timeline)));
        }
        let lsn = lsn.max(start);
        let resumed = FeedPosition { timeline, lsn };
        if condition != SlotState::Sound || from.timeline != timeline {
            self.reset(database, resumed)?;
        }
        Ok(resumed)
    }

    /// Waits until the slot is lost to retention.
    pub async fn lost(&self) {
        self.0.stopped().await;
    }
}

fn new_slot(database: Oid, start: FeedPosition) -> Slot {
    Slot::logical(start.timeline, start.lsn, database, PLUGIN.into())
}
