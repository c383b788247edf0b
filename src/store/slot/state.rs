//! What a slot remembers, and the rules by which that changes.

use super::error::Loss;
use super::{SlotError, SlotName};
use crate::wal::{Lsn, Oid, Timeline};

#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Slot {
    /// Physical: the oldest WAL that it needs. Logical: transactions before this are confirmed.
    /// Zero for a physical slot that has reserved nothing yet.
    pub position: Lsn,
    /// The timeline that its positions lie on.
    pub timeline: Timeline,
    pub condition: SlotState,
    pub logical: Option<Logical>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum SlotState {
    Sound,
    /// What it needs was removed to stay under the size cap. It holds nothing back any more.
    Lost,
    /// Its consumer was sent transactions from after `fork` that a failover has undone.
    SawOrphans {
        fork: Lsn,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Logical {
    pub database: Oid,
    pub plugin: String,
    /// Prepares from this position on are sent as such.
    pub two_phase: Option<Lsn>,
    /// Kept for the clients that set it. Every slot here outlives a failover.
    pub failover: bool,
    /// No transaction from here on has been sent, not even in part.
    pub(super) delivered: Lsn,
    /// No later position has been sent, not even in a keepalive.
    pub(super) announced: Lsn,
    /// Made durable before a stream sends anything. While it is set, the stored `delivered` and
    /// `announced` may be behind, which spares the stream a sync for each batch.
    pub(super) streaming: bool,
    pub(super) abandoned: Option<Abandoned>,
}

/// A stretch of positions that the consumer was told of on a timeline that was then abandoned.
/// The new timeline uses the same numbers for other transactions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(super) struct Abandoned {
    pub fork: Lsn,
    pub end: Lsn,
    /// The position in that stretch that the consumer is known to have kept.
    pub stale: Lsn,
}

impl Slot {
    pub fn physical(timeline: Timeline, position: Lsn) -> Self {
        Self {
            position,
            timeline,
            condition: SlotState::Sound,
            logical: None,
        }
    }

    pub fn logical(timeline: Timeline, position: Lsn, database: Oid, plugin: String) -> Self {
        let logical = Some(Logical {
            database,
            plugin,
            two_phase: None,
            failover: false,
            delivered: Lsn::ZERO,
            announced: position,
            streaming: false,
            abandoned: None,
        });
        Self {
            logical,
            ..Self::physical(timeline, position)
        }
    }

    /// Returns the position, unless the slot has reserved nothing yet.
    pub fn reserved(&self) -> Option<Lsn> {
        Some(self.position).filter(|&lsn| lsn != Lsn::ZERO)
    }

    /// Fails if the slot cannot be read.
    pub fn check(&self, name: &SlotName) -> Result<(), SlotError> {
        match self.condition {
            SlotState::Sound => Ok(()),
            SlotState::Lost => Err(SlotError::Lost(
                name.to_string(),
                Loss::Behind(self.position),
            )),
            SlotState::SawOrphans { fork } => Err(SlotError::SawOrphans(name.to_string(), fork)),
        }
    }

    /// Returns where a logical stream starts if its consumer asks for `requested`.
    pub fn start(&mut self, requested: Lsn) -> Lsn {
        let trusted = (self.logical.as_mut()).is_some_and(|logical| logical.trusts(requested));
        self.position
            .max(if trusted { requested } else { Lsn::ZERO })
    }

    /// Records that a logical consumer has everything before `flushed`, up to what was `sent`.
    pub fn confirm(&mut self, flushed: Lsn, sent: Lsn) {
        self.position = self.position.max(self.start(flushed).min(sent));
        if let Some(logical) = &mut self.logical {
            logical
                .abandoned
                .take_if(|stretch| stretch.end < self.position);
        }
    }

    /// Records what is about to be sent: output of transactions before `delivered`, and positions
    /// up to `announced`.
    pub fn send(&mut self, delivered: Lsn, announced: Lsn) {
        if let Some(logical) = &mut self.logical {
            logical.delivered = logical.delivered.max(delivered);
            logical.announced = logical.announced.max(announced).max(delivered);
        }
    }

    /// A logical stream must set this, and save the slot, before it sends anything.
    pub fn set_streaming(&mut self, streaming: bool) {
        if let Some(logical) = &mut self.logical {
            logical.streaming = streaming;
        }
    }

    pub fn is_streaming(&self) -> bool {
        self.logical.as_ref().is_some_and(|it| it.streaming)
    }

    /// Assumes that a stream that a crash cut off sent all of the WAL, which ends at `wal_end`.
    pub(super) fn recover(&mut self, timeline: Timeline, wal_end: Lsn) {
        if self.is_streaming() {
            let bound = if timeline == self.timeline {
                wal_end
            } else {
                Lsn::MAX
            };
            self.send(bound, bound);
            self.set_streaming(false);
        }
    }

    /// Stops a logical slot whose consumer may have been sent any WAL of the timeline that ended at `fork`.
    pub fn suspect_orphans(&mut self, fork: Lsn) {
        if self.logical.is_some() && self.condition == SlotState::Sound {
            self.send(Lsn::MAX, Lsn::MAX);
            self.condition = SlotState::SawOrphans { fork };
        }
    }

    /// Moves a logical slot to `timeline`, which leaves the slot's own at `fork`. `first_orphan` is
    /// the first transaction of the slot's database that is lost by that.
    pub fn follow(&mut self, timeline: Timeline, fork: Lsn, first_orphan: Option<Lsn>) {
        let Some(logical) = self.logical.as_mut().filter(|_| self.timeline < timeline) else {
            return;
        };
        let saw_orphans = first_orphan.is_some_and(|lsn| lsn < logical.delivered);
        if saw_orphans && self.condition == SlotState::Sound {
            self.condition = SlotState::SawOrphans { fork };
        }
        self.cut_back(timeline, fork);
    }

    /// Moves a logical slot to `timeline`, on which the positions after `fork` stand for other WAL.
    pub fn cut_back(&mut self, timeline: Timeline, fork: Lsn) {
        let Some(logical) = &mut self.logical else {
            return;
        };
        let end = logical.announced.max(self.position);
        if end > fork {
            let stale = self.position;
            let earlier = logical.abandoned.unwrap_or(Abandoned { fork, end, stale });
            logical.abandoned = Some(Abandoned {
                fork: fork.min(earlier.fork),
                end: end.max(earlier.end),
                stale: stale.max(earlier.stale),
            });
        }
        logical.delivered = logical.delivered.min(fork);
        logical.announced = logical.announced.min(fork);
        logical.two_phase = logical.two_phase.map(|from| from.min(fork));
        self.position = self.position.min(fork);
        self.timeline = timeline;
    }
}

impl Logical {
    /// Returns whether a position that the consumer names lies on the present timeline. One from an
    /// abandoned timeline would skip transactions that the consumer has never seen.
    fn trusts(&mut self, position: Lsn) -> bool {
        match &mut self.abandoned {
            Some(stretch) if stretch.fork < position && position <= stretch.end => {
                if position > self.announced {
                    stretch.stale = position;
                }
                position != stretch.stale && position != stretch.end
            }
            _ => true,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FORK: Lsn = Lsn(200);

    fn slot(delivered: u64, announced: u64) -> Slot {
        let mut slot = Slot::logical(Timeline(1), Lsn(100), Oid(5), "pgoutput".into());
        slot.send(Lsn(delivered), Lsn(announced));
        slot
    }

    fn fail_over(mut slot: Slot) -> Slot {
        slot.follow(Timeline(2), FORK, Some(Lsn(250)));
        slot
    }

    #[test]
    fn a_consumer_confirms_only_forwards_and_only_what_it_was_sent() {
        let mut slot = slot(150, 150);
        slot.confirm(Lsn::MAX, Lsn(150));
        slot.confirm(Lsn::ZERO, Lsn(150));
        assert_eq!(slot.position, Lsn(150));
        assert_eq!(
            (slot.start(Lsn::ZERO), slot.start(Lsn(170))),
            (Lsn(150), Lsn(170))
        );
    }

    #[test]
    fn a_fork_stops_only_the_slots_that_were_sent_an_orphan() {
        let stopped = SlotState::SawOrphans { fork: FORK };
        assert_eq!(fail_over(slot(260, 260)).condition, stopped);
        assert_eq!(fail_over(slot(150, 300)).condition, SlotState::Sound);

        let mut crashed = slot(150, 150);
        crashed.set_streaming(true);
        crashed.recover(Timeline(1), Lsn(300));
        assert_eq!(fail_over(crashed).condition, stopped);
    }

    #[test]
    fn a_fork_that_is_announced_again_changes_nothing() {
        let mut slot = fail_over(slot(150, 150));
        slot.send(Lsn(400), Lsn(400));
        assert_eq!(fail_over(slot.clone()), slot);
    }

    #[test]
    fn a_position_from_the_abandoned_timeline_skips_nothing() {
        let mut slot = slot(150, 300);
        slot.confirm(Lsn(280), Lsn(300));
        let mut slot = fail_over(slot);
        assert_eq!(slot.start(Lsn(300)), FORK);

        slot.send(Lsn(320), Lsn(320));
        slot.confirm(Lsn(300), Lsn(320));
        assert_eq!(slot.position, FORK);
        assert_eq!(slot.start(Lsn(240)), Lsn(240));
        slot.confirm(Lsn(320), Lsn(320));
        assert_eq!(slot.position, Lsn(320));
    }
}
