//! The tasks that watch the sources and answer for them.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::sync::watch;
use tokio::task::{AbortHandle, JoinSet, spawn_blocking};
use tokio::time::{MissedTickBehavior, interval};

use super::gather::{self, Look};
use super::trend::{CHART_STEP, Point, Trend};
use super::{HttpPort, Report};
use crate::control::{self, ControlRequest};
use crate::source::{Overview, Phase};

/// How finely lag is timed.
const TICK: Duration = Duration::from_millis(500);

/// Its tasks end when it is dropped.
pub struct Monitor {
    watcher: Watcher,
    tasks: JoinSet<()>,
    http: Option<(SocketAddr, AbortHandle)>,
}

/// What every answer is made from. Clones share it.
#[derive(Clone)]
pub(super) struct Watcher {
    overview: watch::Receiver<Overview>,
    trends: Arc<Mutex<BTreeMap<String, Trend>>>,
    /// One report is gathered at a time, so a disk that hangs costs one thread.
    turn: Arc<tokio::sync::Mutex<()>>,
}

/// The points of each source's charts.
pub(super) type Charts = BTreeMap<String, Vec<Point>>;

/// Returns the report of the waltee that runs in `data_dir`, if one does.
pub async fn ask(data_dir: &Path) -> Result<Option<Report>> {
    let data_dir = data_dir.to_owned();
    spawn_blocking(move || ControlRequest::Status.send(&data_dir)).await?
}

impl Monitor {
    pub fn start(overview: watch::Receiver<Overview>) -> Self {
        let watcher = Watcher {
            overview,
            trends: Arc::default(),
            turn: Arc::default(),
        };
        let mut tasks = JoinSet::new();
        tasks.spawn(watcher.clone().keep_time());
        tasks.spawn(watcher.clone().keep_charts());
        tasks.spawn(watcher.clone().answer_operators());
        Self {
            watcher,
            tasks,
            http: None,
        }
    }

    /// As it is configured.
    pub fn http_address(&self) -> Option<SocketAddr> {
        self.http.as_ref().map(|&(address, _)| address)
    }

    /// Serves on `port`, and no longer on the one before.
    pub fn serve_http(&mut self, port: Option<HttpPort>) {
        let serve = |port: HttpPort| {
            (
                port.address,
                self.tasks.spawn(port.serve(self.watcher.clone())),
            )
        };
        if let Some((_, earlier)) = std::mem::replace(&mut self.http, port.map(serve)) {
            earlier.abort();
        }
    }
}

impl Watcher {
    /// Gathers a report and has `show` make something of it, off the threads that serve sockets.
    pub async fn report<T: Send + 'static>(
        &self,
        show: impl FnOnce(Report, &Self) -> T + Send + 'static,
    ) -> Result<T> {
        let (turn, watcher) = (self.turn.clone().lock_owned().await, self.clone());
        let work = move || {
            let (_turn, overview) = (turn, watcher.overview.borrow().clone());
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

    async fn answer_operators(self) {
        let status = || self.report(|report, _| report);
        control::serve(self.overview.clone(), status).await;
    }

    /// Touches nothing but memory.
    async fn keep_time(self) {
        let mut ticks = interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
        loop {
            ticks.tick().await;
            let (sources, mut trends) = (self.overview.borrow().sources.clone(), self.trends());
            let mut earlier = std::mem::take(&mut *trends);
            for vitals in sources {
                let name = &vitals.config.name;
                let mut trend = earlier.remove(name).unwrap_or_default();
                if let Phase::Running(parts) = vitals.phase() {
                    let (head, end) = (parts.spool.head(), gather::wal_end(&parts));
                    trend.clock.mark(end, Instant::now());
                    (trend.clock).mark_sync(head.flushed, head.written, Instant::now());
                }
                trends.insert(name.clone(), trend);
            }
        }
    }

    async fn keep_charts(self) {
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
        for vitals in sources {
            let name = &vitals.config.name;
            let clock = self.trends().entry(name.clone()).or_default().clock.clone();
            let lag = match vitals.phase() {
                Phase::Running(parts) => Look::new(&parts, &clock).positions().lag_seconds(),
                _ => 0.0,
            };
            let traffic = vitals.config.primary.traffic();
            if let Some(trend) = self.trends().get_mut(name) {
                trend.plot(lag, traffic.received() + traffic.sent(), Instant::now());
            }
        }
    }

    /// Never held across I/O. A panic could at worst cost some history.
    fn trends(&self) -> MutexGuard<'_, BTreeMap<String, Trend>> {
        self.trends.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
