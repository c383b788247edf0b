//! What the standbys report, summed up for the primary.
//!
//! Each standby's `xmin` is saved before the primary hears of it. So after a restart the first
//! standby to return cannot release rows that another still needs.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use tokio::sync::watch;
use tokio::task::block_in_place;
use tokio::time::{Instant, sleep};
use tracing::warn;

use super::stored::{STANDBYS, StandbyHorizons};
use crate::store::{SlotName, Slots, SourceDir, Spool, disk};
use crate::upstream::{Feedback, Horizons};
use crate::wal::Lsn;
use crate::wire::{EpochXid, HotStandbyFeedback};

/// How long a standby's `xmin` outlives its connection, and waltee's restart, unless its slot keeps
/// it. Queries survive a short outage, and a standby that is gone for good does not hold up vacuum.
const XMIN_RETENTION: Duration = Duration::from_secs(60);
/// The time between two sums of the horizons, which bounds the syncs that standbys cause.
const SUM_INTERVAL: Duration = Duration::from_millis(200);
/// A standby that cannot stream tries again every five seconds by default.
const FORKED_RETENTION: Duration = Duration::from_secs(20);

/// The reports of one source's standbys. Clones share them.
#[derive(Clone)]
pub struct Standbys {
    reports: watch::Sender<Reports>,
    since: Instant,
}

/// What tells a standby from others each time that it connects.
#[derive(Clone, PartialEq, Eq)]
pub(super) enum StandbyName {
    Slot(SlotName),
    /// Several standbys may have the same.
    Application(String),
}

#[derive(Default)]
struct Reports {
    connected: BTreeMap<u32, StandbyReport>,
    absent: Vec<AbsentStandby>,
    /// With nothing saved, the physical slots whose standbys are yet to report.
    awaited: Vec<SlotName>,
    /// The standbys that have asked for more of an abandoned timeline: its fork, and when they last did.
    forked: Vec<(StandbyName, Lsn, Instant)>,
}

struct StandbyReport {
    name: StandbyName,
    replayed: Lsn,
    horizons: Option<Horizons>,
}

struct AbsentStandby {
    name: StandbyName,
    horizons: Horizons,
    since: Instant,
    /// Its slot was gone when waltee started, so any slot of that name is another.
    has_lost_slot: bool,
}

/// One stream's entry among the reports.
pub(super) struct Reporter {
    standbys: Standbys,
    session: u32,
}

impl Standbys {
    /// Begins with the horizons that were saved. Trouble with their file keeps no standby out.
    pub fn open(dir: &SourceDir, slots: &Slots) -> Self {
        let saved = STANDBYS.load(&dir.standbys());
        let saved = saved.inspect_err(|error| warn!("{error}; it is replaced"));
        let physical = slots
            .list()
            .into_iter()
            .filter(|it| it.slot.logical.is_none());
        Self::new(saved.ok().flatten(), physical.map(|it| it.name).collect())
    }

    fn new(saved: Option<Vec<StandbyHorizons>>, physical_slots: Vec<SlotName>) -> Self {
        let (mut reports, since) = (Reports::default(), Instant::now());
        let restore = |it: StandbyHorizons| {
            let name = match it.is_slot {
                true => StandbyName::Slot(it.name.parse().ok()?),
                false => StandbyName::Application(it.name),
            };
            let horizons = [it.xmin, it.catalog_xmin].map(|xid| xid.map(EpochXid));
            Some(AbsentStandby {
                has_lost_slot: matches!(&name, StandbyName::Slot(it) if !physical_slots.contains(it)),
                name,
                horizons,
                since,
            })
        };
        match saved {
            Some(saved) => reports.absent.extend(saved.into_iter().filter_map(restore)),
            None => reports.awaited = physical_slots,
        }
        let reports = watch::Sender::new(reports);
        Self { reports, since }
    }

    /// Keeps `feedback` at the replay position of the slowest standby.
    pub async fn publish_replayed(self, feedback: watch::Sender<Feedback>) {
        let mut changes = self.reports.subscribe();
        loop {
            let new = changes.borrow_and_update().replayed();
            feedback.send_if_modified(|old| std::mem::replace(&mut old.replayed, new) != new);
            // `self` holds the sender, so the channel cannot close.
            let _ = changes.changed().await;
        }
    }

    /// Keeps `feedback` at the oldest `xmin` and `catalog_xmin`.
    pub async fn publish_horizons(
        self,
        feedback: watch::Sender<Feedback>,
        dir: SourceDir,
        slots: Slots,
        spool: Spool,
    ) {
        let (path, mut saved) = (dir.standbys(), None);
        // A slot that a failover left behind may be that of the standby which was promoted.
        let is_current = |name: &SlotName| {
            (slots.get(name)).is_some_and(|it| it.slot.timeline == spool.head().timeline)
        };
        loop {
            if let Some(all) = self.horizons(Instant::now(), is_current) {
                let new = Some(oldest(&all));
                if saved.as_ref() != Some(&all) {
                    block_in_place(|| save(&path, &all));
                    saved = Some(all);
                }
                feedback.send_if_modified(|old| std::mem::replace(&mut old.horizons, new) != new);
            }
            sleep(SUM_INTERVAL).await;
        }
    }

    /// Returns how far the standby of a session has replayed, if it has said.
    pub fn replayed(&self, session: u32) -> Option<Lsn> {
        let replayed = self.reports.borrow().connected.get(&session)?.replayed;
        (replayed != Lsn::ZERO).then_some(replayed)
    }

    /// Returns each standby that is past a fork, in words, with that fork.
    pub fn past_fork(&self) -> Vec<(String, Lsn)> {
        let reports = self.reports.borrow();
        let recent = (reports.forked.iter()).filter(|it| it.2.elapsed() < FORKED_RETENTION);
        let describe = |(name, fork, _): &(StandbyName, Lsn, _)| match name {
            StandbyName::Slot(slot) => (format!("the standby of slot \"{slot}\""), *fork),
            StandbyName::Application(name) => (format!("the standby {name:?}"), *fork),
        };
        recent.map(describe).collect()
    }

    /// Lets the horizons of a dropped slot go, so that no later slot of its name inherits them.
    pub(super) fn forget_slot(&self, slot: &SlotName) {
        let name = StandbyName::Slot(slot.clone());
        (self.reports).send_modify(|reports| reports.absent.retain(|it| it.name != name));
    }

    pub(super) fn note_past_fork(&self, name: StandbyName, fork: Lsn) {
        self.reports.send_modify(|reports| {
            (reports.forked).retain(|it| it.0 != name && it.2.elapsed() < FORKED_RETENTION);
            reports.forked.push((name, fork, Instant::now()));
        });
    }

    pub(super) fn reporter(&self, session: u32, name: StandbyName) -> Reporter {
        let report = StandbyReport {
            name,
            replayed: Lsn::ZERO,
            horizons: None,
        };
        (self.reports).send_modify(|reports| drop(reports.connected.insert(session, report)));
        let standbys = self.clone();
        Reporter { standbys, session }
    }

    /// Returns the horizons of every standby that counts at `now`, unless some may be unknown. As
    /// in PostgreSQL, those of a standby with a slot count for as long as the slot `is_current`.
    fn horizons(
        &self,
        now: Instant,
        is_current: impl Fn(&SlotName) -> bool,
    ) -> Option<Vec<StandbyHorizons>> {
        self.reports.send_if_modified(|reports| {
            reports.absent.retain(|it| {
                now < it.since + XMIN_RETENTION
                    || matches!(&it.name, StandbyName::Slot(slot) if !it.has_lost_slot && is_current(slot))
            });
            false
        });
        let reports = self.reports.borrow();
        let connected =
            (reports.connected.values()).filter_map(|it| Some((&it.name, it.horizons?)));
        let absent = reports.absent.iter().map(|it| (&it.name, it.horizons));
        let all: Vec<_> = (connected.chain(absent))
            .map(|(name, [xmin, catalog_xmin])| StandbyHorizons {
                name: match name {
                    StandbyName::Slot(slot) => slot.to_string(),
                    StandbyName::Application(name) => name.clone(),
                },
                is_slot: matches!(name, StandbyName::Slot(_)),
                xmin: xmin.map(|it| it.0),
                catalog_xmin: catalog_xmin.map(|it| it.0),
            })
            .collect();
        let complete = reports.awaited.is_empty() && !all.is_empty();
        (complete || now >= self.since + XMIN_RETENTION).then_some(all)
    }
}

impl Reports {
    fn replayed(&self) -> Lsn {
        let positions = self.connected.values().map(|it| it.replayed);
        positions
            .filter(|&it| it != Lsn::ZERO)
            .min()
            .unwrap_or_default()
    }
}

fn oldest(all: &[StandbyHorizons]) -> Horizons {
    let xmin = all.iter().filter_map(|it| it.xmin).min();
    let catalog_xmin = all.iter().filter_map(|it| it.catalog_xmin).min();
    [xmin, catalog_xmin].map(|xid| xid.map(EpochXid))
}

/// A file that may lack a standby is worse than none, with which a restart waits for them all.
fn save(path: &Path, all: &[StandbyHorizons]) {
    if let Err(error) = STANDBYS.save(path, &all)
        && path.exists()
    {
        warn!("{error}; after a restart, the primary keeps its xmin until the standbys are back");
        disk::remove(path).ok();
    }
}

impl Reporter {
    pub fn replayed(&self, position: Lsn) {
        self.standbys.reports.send_if_modified(|reports| {
            let report = reports.connected.get_mut(&self.session);
            report.is_some_and(|it| std::mem::replace(&mut it.replayed, position) != position)
        });
    }

    /// `slot` is the one that the stream has at present, named or not.
    pub fn feedback(&self, feedback: HotStandbyFeedback, slot: &SlotName) {
        self.standbys.reports.send_modify(|reports| {
            reports.awaited.retain(|it| it != slot);
            let Some(report) = reports.connected.get_mut(&self.session) else {
                return;
            };
            let earlier = report
                .horizons
                .replace([feedback.xmin, feedback.catalog_xmin]);
            if let StandbyName::Slot(_) = report.name {
                reports.absent.retain(|it| it.name != report.name);
            } else if earlier.is_none() {
                // Any absent one of this name may be the one that is back, so the oldest stay.
                let namesakes =
                    (reports.absent.iter().enumerate()).filter(|(_, it)| it.name == report.name);
                let age =
                    |it: &AbsentStandby| it.horizons.map(|xid| xid.map_or(u64::MAX, |it| it.0));
                if let Some((newest, _)) = namesakes.max_by_key(|(_, it)| age(it)) {
                    reports.absent.remove(newest);
                }
            }
        });
    }
}

impl Drop for Reporter {
    fn drop(&mut self) {
        self.standbys.reports.send_modify(|reports| {
            if let Some(StandbyReport {
                name,
                horizons: Some(horizons),
                ..
            }) = reports.connected.remove(&self.session)
            {
                let since = Instant::now();
                reports.absent.push(AbsentStandby {
                    name,
                    horizons,
                    since,
                    has_lost_slot: false,
                });
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn slot(name: &str) -> SlotName {
        name.parse().unwrap()
    }

    fn report(standbys: &Standbys, session: u32, name: StandbyName, position: u64) -> Reporter {
        let reporter = standbys.reporter(session, name);
        reporter.replayed(Lsn(position));
        let feedback = HotStandbyFeedback {
            xmin: Some(EpochXid(position)),
            ..Default::default()
        };
        reporter.feedback(feedback, &slot(&format!("slot_{session}")));
        reporter
    }

    fn connect(standbys: &Standbys, session: u32, name: &str, position: u64) -> Reporter {
        report(
            standbys,
            session,
            StandbyName::Application(name.into()),
            position,
        )
    }

    fn sum(standbys: &Standbys, later: Duration) -> (Lsn, Option<Horizons>) {
        let all = standbys.horizons(Instant::now() + later, |_| true);
        (
            standbys.reports.borrow().replayed(),
            all.map(|it| oldest(&it)),
        )
    }

    fn expected(replayed: u64, xmin: u64) -> (Lsn, Option<Horizons>) {
        (Lsn(replayed), Some([Some(EpochXid(xmin)), None]))
    }

    #[test]
    fn an_xmin_lingers_until_its_standby_returns_or_stays_away() {
        let standbys = Standbys::new(None, Vec::new());
        let sum = |later| sum(&standbys, later);
        assert_eq!(sum(Duration::ZERO), (Lsn::ZERO, None));
        assert_eq!(sum(XMIN_RETENTION), (Lsn::ZERO, Some([None, None])));

        let _east = connect(&standbys, 1, "east", 30);
        let west = connect(&standbys, 2, "west", 10);
        assert_eq!(sum(XMIN_RETENTION), expected(10, 10));
        drop(west);
        assert_eq!(sum(Duration::ZERO), expected(30, 10));
        drop(connect(&standbys, 3, "west", 20));
        assert_eq!(sum(Duration::ZERO), expected(30, 20));
        assert_eq!(sum(XMIN_RETENTION), expected(30, 30));
    }

    #[test]
    fn after_a_restart_a_standby_does_not_stand_in_for_its_namesake() {
        let before = Standbys::new(None, Vec::new());
        let _both = [
            connect(&before, 1, "same", 10),
            connect(&before, 2, "same", 30),
        ];
        let after = Standbys::new(before.horizons(Instant::now(), |_| true), Vec::new());
        let _first = connect(&after, 1, "same", 40);
        assert_eq!(sum(&after, Duration::ZERO), expected(40, 10));
        let _second = connect(&after, 2, "same", 20);
        assert_eq!(sum(&after, Duration::ZERO), expected(20, 20));
    }

    #[test]
    fn with_nothing_saved_every_physical_slot_is_awaited() {
        let standbys = Standbys::new(None, vec![slot("slot_1"), slot("slot_2")]);
        let _first = connect(&standbys, 1, "east", 30);
        assert_eq!(sum(&standbys, Duration::ZERO), (Lsn(30), None));
        assert_eq!(sum(&standbys, XMIN_RETENTION), expected(30, 30));
        let _second = connect(&standbys, 2, "west", 10);
        assert_eq!(sum(&standbys, Duration::ZERO), expected(10, 10));
    }

    #[test]
    fn the_xmin_of_a_named_slot_lasts_as_long_as_the_slot() {
        let standbys = Standbys::new(None, Vec::new());
        drop(report(&standbys, 1, StandbyName::Slot(slot("east")), 10));
        assert_eq!(sum(&standbys, XMIN_RETENTION * 100), expected(0, 10));
        let dropped = standbys.horizons(Instant::now() + XMIN_RETENTION, |_| false);
        assert_eq!(oldest(&dropped.unwrap()), [None, None]);
    }

    #[test]
    fn a_slot_that_was_dropped_between_two_runs_leaves_its_xmin_to_no_namesake() {
        let before = Standbys::new(None, Vec::new());
        drop(report(&before, 1, StandbyName::Slot(slot("east")), 10));
        drop(report(&before, 2, StandbyName::Slot(slot("west")), 20));
        let saved = before.horizons(Instant::now(), |_| true);
        let after = Standbys::new(saved, vec![slot("west")]);
        assert_eq!(sum(&after, Duration::ZERO), expected(0, 10));
        assert_eq!(sum(&after, XMIN_RETENTION), expected(0, 20));
    }
}
