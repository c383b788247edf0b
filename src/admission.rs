//! Letting only a few sources do something at once, where more would only contend.
//!
//! Admission is in order of arrival. Whoever takes long stops counting, so a slow source holds up
//! the others for a bounded time.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Semaphore, oneshot};

/// Clones share the limit.
#[derive(Clone, Debug)]
pub struct Admission {
    permits: Arc<Semaphore>,
    longest: Duration,
}

/// It counts against the limit until it is dropped, or its time is up.
pub struct Admitted {
    _release: oneshot::Sender<()>,
}

impl Admission {
    pub fn new(limit: usize, longest: Duration) -> Self {
        let permits = Arc::new(Semaphore::new(limit));
        Self { permits, longest }
    }

    pub async fn admit(&self) -> Admitted {
        let permit = self.permits.clone().acquire_owned().await;
        let (_release, released) = oneshot::channel();
        let ended = tokio::time::timeout(self.longest, released);
        tokio::spawn(async move { drop((ended.await, permit)) });
        Admitted { _release }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn the_next_is_admitted_when_one_ends() {
        let admission = Admission::new(2, Duration::from_secs(3600));
        let [first, _second] = [admission.admit().await, admission.admit().await];
        tokio::task::yield_now().await;
        assert!(admission.admit().now_or_never().is_none());
        drop(first);
        admission.admit().await;
    }

    #[tokio::test]
    async fn one_that_never_ends_stops_counting() {
        let admission = Admission::new(1, Duration::from_millis(1));
        let _stuck = admission.admit().await;
        let next = tokio::time::timeout(Duration::from_secs(60), admission.admit());
        assert!(next.await.is_ok());
    }
}
