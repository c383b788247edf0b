//! A source's recent past: when its WAL was written, and the points of its charts.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crate::wal::Lsn;

pub const CHART_STEP: Duration = Duration::from_secs(5);
pub const CHART_POINTS: usize = 120;
const MAX_MARKS: usize = 1024;

#[derive(Default)]
pub struct Trend {
    pub clock: WalClock,
    /// The points of the charts, oldest first.
    pub points: VecDeque<Point>,
    /// The count of WAN bytes at the last point.
    counted: Option<(u64, Instant)>,
}

#[derive(Clone, Copy, Default)]
pub struct Point {
    pub lag_seconds: f64,
    pub bytes_per_second: f64,
}

/// Turns a position into an age, by this machine's time alone. Each mark says that the WAL had
/// reached its position by its time, so an age is never overstated.
#[derive(Clone, Default)]
pub struct WalClock {
    marks: Vec<(Lsn, Instant)>,
    /// Where syncing stands while there is more to sync, and since when.
    unsynced: Option<(Lsn, Instant)>,
}

impl Trend {
    pub fn plot(&mut self, lag_seconds: f64, wan_bytes: u64, now: Instant) {
        let Some((before, then)) = self.counted.replace((wan_bytes, now)) else {
            return;
        };
        // A source that restarts counts from zero.
        let moved = wan_bytes.checked_sub(before).unwrap_or(wan_bytes);
        if self.points.len() == CHART_POINTS {
            self.points.pop_front();
        }
        self.points.push_back(Point {
            lag_seconds,
            bytes_per_second: moved as f64 / (now - then).as_secs_f64().max(1.0),
        });
    }
}

impl WalClock {
    /// Notes where the WAL ends. After a failover that may be earlier than before.
    pub fn mark(&mut self, end: Lsn, now: Instant) {
        let reached = self.marks.partition_point(|&(lsn, _)| lsn < end);
        let time = self.marks.get(reached).map_or(now, |&(_, time)| time);
        self.marks.truncate(reached);
        self.marks.push((end, time));
        if self.marks.len() > MAX_MARKS {
            self.thin(now);
        }
    }

    pub fn mark_sync(&mut self, flushed: Lsn, written: Lsn, now: Instant) {
        let unmoved = self.unsynced.filter(|&(at, _)| at == flushed);
        self.unsynced = (flushed < written).then(|| unmoved.unwrap_or((flushed, now)));
    }

    pub fn unsynced_for(&self, now: Instant) -> Duration {
        (self.unsynced).map_or(Duration::ZERO, |(_, since)| now - since)
    }

    /// Keeps marks about a twentieth of their age apart, and the first.
    fn thin(&mut self, now: Instant) {
        let mut kept: Option<Instant> = None;
        self.marks.retain(|&(_, time)| {
            let keep = kept.is_none_or(|kept| time - kept >= (now - time) / 20);
            kept = if keep { Some(time) } else { kept };
            keep
        });
    }

    /// Returns how long there has been WAL beyond `position`.
    pub fn age(&self, position: Lsn, now: Instant) -> Duration {
        let next = self
            .marks
            .get(self.marks.partition_point(|&(lsn, _)| lsn <= position));
        next.map_or(Duration::ZERO, |&(_, time)| now - time)
    }

    /// Returns whether the WAL at `position` is older than any mark.
    pub fn predates_marks(&self, position: Lsn) -> bool {
        self.marks.first().is_none_or(|&(lsn, _)| position < lsn)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_age_runs_from_the_first_wal_that_is_lacking() {
        let (mut clock, start) = (WalClock::default(), Instant::now());
        let at = |second| start + Duration::from_secs(second);
        for (end, second) in [(100, 0), (100, 50), (200, 60), (300, 70), (300, 80)] {
            clock.mark(Lsn(end), at(second));
        }
        let ages =
            |clock: &WalClock| [99, 100, 200, 300].map(|it| clock.age(Lsn(it), at(90)).as_secs());
        assert_eq!(ages(&clock), [90, 30, 20, 0]);

        clock.mark(Lsn(150), at(85));
        clock.mark(Lsn(400), at(88));
        assert_eq!(ages(&clock), [90, 30, 2, 2]);
    }

    #[test]
    fn a_week_fits_in_few_marks_and_loses_little() {
        let (mut clock, start, week) = (WalClock::default(), Instant::now(), 7 * 86_400);
        let at = |second| start + Duration::from_secs(second);
        (1..=week).for_each(|second| clock.mark(Lsn(second), at(second)));
        assert!(clock.marks.len() <= MAX_MARKS);
        for age in [5, 600, 86_400, week - 10] {
            let reported = clock.age(Lsn(week - age - 1), at(week)).as_secs();
            assert!(
                (age * 9 / 10..=age).contains(&reported),
                "{reported} for {age}"
            );
        }
    }
}
