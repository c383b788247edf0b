//! The trends of the sources, and the reports that are gathered from them on request.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::{mpsc, watch};
use tokio::task::spawn_blocking;
use tokio::time::{MissedTickBehavior, interval};

use super::Report;
use super::gather;
use super::page::Charts;
use super::trend::{CHART_STEP, Trend};
use super::view::{self, SourceView};
use crate::control::{self, Process, ProcessOrder};
use crate::source::{Overview, Phase};

/// How finely lag is timed.
const TICK: Duration = Duration::from_millis(500);

/// The state from which every report is made. Clones share it.
#[derive(Clone)]
pub(super) struct Watcher {
    overview: watch::Receiver<Overview>,
    trends: Arc<Mutex<BTreeMap<String, Trend>>>,
    /// One report is gathered at a time, so a disk that hangs costs one thread.
    gathering: Arc<tokio::sync::Mutex<()>>,
}

impl Watcher {
    pub fn new(overview: watch::Receiver<Overview>) -> Self {
        Self {
            overview,
            trends: Arc::default(),
            gathering: Arc::default(),
        }
    }

    /// Gathers a report and has `show` make something of it, off the threads that serve sockets.
    pub async fn report<T: Send + 'static>(
        &self,
        show: impl FnOnce(Report, &Self) -> T + Send + 'static,
    ) -> Result<T> {
        let (gathering, watcher) = (self.gathering.clone().lock_owned().await, self.clone());
        let work = move || {
            let (_gathering, overview) = (gathering, watcher.overview.borrow().clone());
            let clock_of = |name: &str| watcher.trends().get(name).map(|it| it.clock.clone());
            let report = gather::report(&overview, |name| clock_of(name).unwrap_or_default());
            show(report, &watcher)
        };
        Ok(spawn_blocking(work).await?)
    }

    pub fn charts(&self) -> Charts {
        let points = |(name, trend): (&String, &Trend)| (name.clone(), trend.points.clone().into());
        self.trends().iter().map(points).collect()
    }

    pub async fn serve_control(self, orders: mpsc::Sender<ProcessOrder>) {
        let (overview, status) = (self.overview.clone(), || self.report(|report, _| report));
        control::serve(Process { overview, orders }, status).await;
    }

    /// Times each source's lag. It does no I/O.
    pub async fn track_lag(self) {
        let mut ticks = interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
        loop {
            ticks.tick().await;
            let (sources, mut trends) = (self.overview.borrow().sources.clone(), self.trends());
            let mut earlier = std::mem::take(&mut *trends);
            for source in sources {
                let name = &source.config.name;
                let mut trend = earlier.remove(name).unwrap_or_default();
                if let Phase::Running(handles) = source.phase() {
                    let (head, end) = (handles.spool.head(), view::wal_end(&handles));
                    trend.clock.mark(end, Instant::now());
                    (trend.clock).mark_sync(head.flushed, head.written, Instant::now());
                }
                trends.insert(name.clone(), trend);
            }
        }
    }

    pub async fn update_charts(self) {
        let mut ticks = interval(CHART_STEP);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
        loop {
            ticks.tick().await;
            let watcher = self.clone();
            // A panic has been logged, and costs one point.
            drop(spawn_blocking(move || watcher.plot()).await);
        }
    }

    fn plot(&self) {
        let sources = self.overview.borrow().sources.clone();
        for source in sources {
            let name = &source.config.name;
            let clock = self.trends().entry(name.clone()).or_default().clock.clone();
            let lag = match source.phase() {
                Phase::Running(handles) => {
                    SourceView::new(&handles, &clock).positions().lag_seconds()
                }
                _ => 0.0,
            };
            let traffic = source.config.primary.traffic();
            if let Some(trend) = self.trends().get_mut(name) {
                trend.plot(lag, traffic.received() + traffic.sent(), Instant::now());
            }
        }
    }

    /// Never held across I/O.
    fn trends(&self) -> MutexGuard<'_, BTreeMap<String, Trend>> {
        self.trends.lock()
    }
}
