//! The pause between attempts at something that keeps failing.

use std::time::Duration;

/// A pause that doubles with each failure, up to a limit.
#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    first: Duration,
    longest: Duration,
    last: Duration,
}

impl Backoff {
    pub const fn new(first: Duration, longest: Duration) -> Self {
        Self {
            first,
            longest,
            last: Duration::ZERO,
        }
    }

    /// Counts a failure, and returns the pause that should follow it.
    pub fn next_pause(&mut self) -> Duration {
        self.last = (self.last * 2).clamp(self.first, self.longest);
        self.last
    }

    /// Counts a failure, and sleeps until the next attempt is due.
    pub async fn wait(&mut self) {
        tokio::time::sleep(self.next_pause()).await;
    }

    /// Forgets the failures so far.
    pub fn reset(&mut self) {
        self.last = Duration::ZERO;
    }
}
