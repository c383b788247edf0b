//! What the standbys report, summed up for the primary.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::Instant;

use crate::upstream::Feedback;
use crate::wal::Lsn;
use crate::wire::{EpochXid, HotStandbyFeedback};

/// How long a standby's `xmin` outlives its connection, and waltee's restart. Queries survive a
/// short outage, and a standby that is gone for good does not hold up vacuum.
const XMIN_RETENTION: Duration = Duration::from_secs(60);

/// The reports of one source's standbys. Clones share them.
#[derive(Clone)]
pub struct Standbys {
    reports: watch::Sender<BTreeMap<u32, StandbyReport>>,
    since: Instant,
}

struct StandbyReport {
    name: String,
    replayed: Lsn,
    horizons: Option<[Option<EpochXid>; 2]>,
    left: Option<Instant>,
}

/// One stream's entry among the reports.
pub(super) struct Reporter {
    standbys: Standbys,
    session: u32,
    name: String,
}

impl Standbys {
    pub fn new() -> Self {
        Self {
            reports: watch::Sender::default(),
            since: Instant::now(),
        }
    }

    /// Keeps `feedback` at the replay position of the slowest standby, and at the oldest `xmin`
    /// and `catalog_xmin`.
    pub async fn publish(self, feedback: watch::Sender<Feedback>) {
        let mut changes = self.reports.subscribe();
        let mut expiry = tokio::time::interval(XMIN_RETENTION / 10);
        loop {
            let (replayed, horizons) = self.sum(Instant::now());
            let new = Feedback { replayed, horizons };
            feedback.send_if_modified(|old| std::mem::replace(old, new) != new);
            tokio::select! {
                _ = changes.changed() => {}
                _ = expiry.tick() => {}
            }
        }
    }

    /// Returns how far the standby of a session has replayed, if it has said.
    pub fn replayed(&self, session: u32) -> Option<Lsn> {
        let replayed = self.reports.borrow().get(&session)?.replayed;
        (replayed != Lsn::ZERO).then_some(replayed)
    }

    /// `name` is the same each time that a standby connects.
    pub(super) fn reporter(&self, session: u32, name: String) -> Reporter {
        let standbys = self.clone();
        Reporter {
            standbys,
            session,
            name,
        }
    }

    fn sum(&self, now: Instant) -> (Lsn, Option<[Option<EpochXid>; 2]>) {
        self.reports.send_if_modified(|reports| {
            reports.retain(|_, it| it.left.is_none_or(|left| now < left + XMIN_RETENTION));
            false
        });
        let reports = self.reports.borrow();
        let present = reports.values().filter(|it| it.left.is_none());
        let replayed = present.map(|it| it.replayed).filter(|&it| it != Lsn::ZERO);
        let horizons = || reports.values().filter_map(|it| it.horizons);
        let known = horizons().next().is_some() || now >= self.since + XMIN_RETENTION;
        let oldest = [0, 1].map(|kind| horizons().filter_map(|it| it[kind]).min());
        (replayed.min().unwrap_or_default(), known.then_some(oldest))
    }
}

impl Reporter {
    pub fn replayed(&self, position: Lsn) {
        self.update(|report| std::mem::replace(&mut report.replayed, position) != position);
    }

    pub fn feedback(&self, feedback: HotStandbyFeedback) {
        self.update(|report| {
            report.horizons = Some([feedback.xmin, feedback.catalog_xmin]);
            true
        });
        let superseded = |it: &StandbyReport| it.left.is_some() && it.name == self.name;
        (self.standbys.reports).send_modify(|reports| reports.retain(|_, it| !superseded(it)));
    }

    fn update(&self, change: impl FnOnce(&mut StandbyReport) -> bool) {
        let blank = || StandbyReport {
            name: self.name.clone(),
            replayed: Lsn::ZERO,
            horizons: None,
            left: None,
        };
        (self.standbys.reports)
            .send_if_modified(|reports| change(reports.entry(self.session).or_insert_with(blank)));
    }
}

impl Drop for Reporter {
    fn drop(&mut self) {
        self.standbys.reports.send_modify(|reports| {
            if let Some(report) = reports.get_mut(&self.session) {
                report.left = Some(Instant::now());
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn connect(standbys: &Standbys, session: u32, name: &str, position: u64) -> Reporter {
        let reporter = standbys.reporter(session, name.into());
        reporter.replayed(Lsn(position));
        reporter.feedback(HotStandbyFeedback {
            xmin: Some(EpochXid(position)),
            ..Default::default()
        });
        reporter
    }

    #[test]
    fn an_xmin_lingers_until_its_standby_returns_or_stays_away() {
        let standbys = Standbys::new();
        let sum = |later| standbys.sum(Instant::now() + later);
        let expected = |replayed, xmin| (Lsn(replayed), Some([Some(EpochXid(xmin)), None]));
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
}
