//! The time for which a first may write to its targets.
//!
//! A waltee with a spare can be replaced without its knowledge, while it is frozen or cut off. So it
//! writes only for a short time after each proof that it was still the owner, and a takeover waits
//! that long. A proof is an answer from the spare, or from the primary on the stream, and it dates
//! from the question, since the answer may have lain in a socket.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

const UNLIMITED: u64 = u64::MAX;

/// Clones share it.
#[derive(Clone)]
pub struct OwnerLease {
    epoch: Instant,
    /// In milliseconds since `epoch`.
    end: Arc<AtomicU64>,
}

impl OwnerLease {
    pub const LENGTH: Duration = Duration::from_secs(5);

    pub fn expired() -> Self {
        let (epoch, end) = (Instant::now(), Arc::default());
        Self { epoch, end }
    }

    #[inline]
    pub fn is_held(&self) -> bool {
        self.lasts(Duration::ZERO)
    }

    /// Whether it is held for more than this long from now.
    #[inline]
    pub fn lasts(&self, time: Duration) -> bool {
        let end = self.end.load(Relaxed);
        end == UNLIMITED || self.millis(Instant::now() + time) < end
    }

    /// Notes a proof that this waltee was the owner at `asked` or later.
    pub fn renew(&self, asked: Instant) {
        (self.end).fetch_max(self.millis(asked + Self::LENGTH), Relaxed);
    }

    /// Has it end within `time`.
    pub fn limit(&self, time: Duration) {
        (self.end).fetch_min(self.millis(Instant::now() + time), Relaxed);
    }

    /// A waltee with no spare needs no proof.
    pub fn hold_for_ever(&self) {
        self.end.store(UNLIMITED, Relaxed);
    }

    fn millis(&self, at: Instant) -> u64 {
        at.saturating_duration_since(self.epoch).as_millis() as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_proof_counts_from_its_question() {
        let (lease, asked) = (OwnerLease::expired(), Instant::now());
        assert!(!lease.is_held());
        lease.renew(asked + OwnerLease::LENGTH * 100);
        assert!(lease.lasts(OwnerLease::LENGTH) && !lease.lasts(OwnerLease::LENGTH * 102));
        lease.hold_for_ever();
        assert!(lease.lasts(OwnerLease::LENGTH * 102));
        lease.limit(Duration::ZERO);
        assert!(!lease.is_held());
    }
}
