//! How hard the edge compresses: as hard as it can without becoming slower than the link.

use std::time::{Duration, Instant};

/// zstd's levels. Each takes at most some five times as long as the one before.
const LEVELS: [i32; 6] = [1, 3, 6, 12, 16, 19];
/// The index in [`LEVELS`] for a link that keeps up.
const DEFAULT_STEP: usize = 2;
/// A change of level forgets the window, so it is considered only this often.
const PERIOD: Duration = Duration::from_secs(1);

pub struct LevelTuner {
    step: usize,
    since: Instant,
    compressing: Duration,
    sending: Duration,
}

impl LevelTuner {
    pub fn new(now: Instant) -> Self {
        Self::at(DEFAULT_STEP, now)
    }

    fn at(step: usize, since: Instant) -> Self {
        Self {
            step,
            since,
            compressing: Duration::ZERO,
            sending: Duration::ZERO,
        }
    }

    pub fn level(&self) -> i32 {
        LEVELS[self.step]
    }

    /// Whether the link has been so slow that more effort pays.
    pub fn has_time(&self) -> bool {
        self.step > DEFAULT_STEP
    }

    /// Records how long one batch took, and returns the new level if it changes.
    pub fn record(
        &mut self,
        compressing: Duration,
        sending: Duration,
        now: Instant,
    ) -> Option<i32> {
        self.compressing += compressing;
        self.sending += sending;
        let period = now - self.since;
        if period < PERIOD {
            return None;
        }
        let busy = self.compressing.div_duration_f64(period);
        let blocked = self.sending.div_duration_f64(period);
        // The gap between the thresholds is wider than a step, so a steady load finds its level.
        let tolerable = if self.step > DEFAULT_STEP { 0.25 } else { 0.7 };
        let step = if busy < 0.13 && (blocked > 0.5 || self.step < DEFAULT_STEP) {
            (self.step + 1).min(LEVELS.len() - 1)
        } else if busy > tolerable && blocked < 0.1 {
            self.step.saturating_sub(1)
        } else {
            self.step
        };
        let changed = step != self.step;
        *self = Self::at(step, now);
        changed.then(|| self.level())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the level at which `tuner` comes to rest, with WAL and link in megabytes a second.
    fn settle(tuner: &mut LevelTuner, wal: f64, link: f64) -> i32 {
        const SPEEDS: [f64; 6] = [400.0, 200.0, 80.0, 20.0, 5.0, 1.5];
        const RATIO: f64 = 8.0;
        for second in 0..20 {
            let speed = SPEEDS[tuner.step];
            let passed = wal.min(speed).min(link * RATIO);
            let busy = passed / speed;
            let blocked = if passed < wal { 1.0 - busy } else { 0.0 };
            let now = tuner.since + PERIOD;
            let changed = tuner.record(PERIOD.mul_f64(busy), PERIOD.mul_f64(blocked), now);
            assert!(second < 10 || changed.is_none(), "the level keeps changing");
        }
        tuner.level()
    }

    #[test]
    fn effort_follows_whatever_is_the_limit() {
        let tuner = &mut LevelTuner::new(Instant::now());
        assert_eq!(settle(tuner, 1.0, 100.0), 6);
        assert_eq!(settle(tuner, 50.0, 0.19), 16);
        assert_eq!(settle(tuner, 50.0, 0.05), 19);
        assert_eq!(settle(tuner, 10.0, 100.0), 6);
        assert_eq!(settle(tuner, 1000.0, 1000.0), 1);
        assert_eq!(settle(tuner, 1.0, 100.0), 6);
    }
}
