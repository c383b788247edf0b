//! The targets of one source, each started and stopped on its own.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::{mpsc, oneshot, watch};
use tokio_util::sync::{CancellationToken, DropGuard};
use tracing::Instrument;

use super::control::Order;
use super::halt::Stop;
use super::hold::FeedHold;
use super::runner::{self, PendingOrder};
use super::slot::FeedPosition;
use super::status::TargetState;
use super::worker::Pair;
use super::{TargetConfig, TargetSource, TargetStatus};
use crate::threads::{self, Priority};

/// Clones share the workers, which stop when the last clone is dropped.
#[derive(Clone)]
pub struct Targets {
    source: Arc<TargetSource>,
    running: Arc<Mutex<BTreeMap<String, WorkerHandle>>>,
}

struct WorkerHandle {
    pair: Pair,
    orders: mpsc::Sender<PendingOrder>,
    stop: DropGuard,
    /// Closes once the worker has released its slot and connections.
    ended: oneshot::Receiver<()>,
}

impl Targets {
    pub fn new(source: TargetSource) -> Self {
        Self {
            source: Arc::new(source),
            running: Arc::default(),
        }
    }

    /// Starts a worker. It must be called inside a runtime.
    pub fn start(&self, config: Arc<TargetConfig>) -> Result<()> {
        let (name, source) = (config.name.clone(), self.source.clone());
        let mut running = self.running();
        ensure!(!running.contains_key(&name), "target {name} runs already");
        let position = source.slots.get(&config.slot).map(|it| it.slot.position);
        let status = watch::Sender::new(TargetStatus::starting(
            name.clone(),
            source.name.clone(),
            position,
        ));
        let head = source.spool.head();
        let pair = Pair {
            config,
            source,
            status,
            hold: FeedHold::default(),
        };
        let first = FeedPosition {
            timeline: head.timeline,
            lsn: head.flushed,
        };
        let ((orders, received), (ending, ended)) = (mpsc::channel(1), oneshot::channel::<()>());
        let stop = CancellationToken::new();
        let (stopped, shared) = (stop.clone(), pair.clone());
        let work = async move {
            let (_ending, _guard) = (ending, PanicGuard(shared.status.clone()));
            (stopped.run_until_cancelled(runner::run(shared, first, received))).await;
        };
        let work = work.instrument(tracing::error_span!("target", id = %name));
        let task = threads::spawn(Priority::Ordinary, work);
        (task.with_context(|| format!("cannot start target {name}"))?).detach();
        let stop = stop.drop_guard();
        let worker = WorkerHandle {
            pair,
            orders,
            stop,
            ended,
        };
        running.insert(name, worker);
        Ok(())
    }

    /// Stops a worker. Its slot stays, so it can be started again where it was.
    pub async fn stop(&self, name: &str) {
        let Some(worker) = self.running().remove(name) else {
            return;
        };
        drop(worker.stop);
        drop(worker.ended.await);
    }

    pub async fn stop_all(&self) {
        let names: Vec<_> = self.running().keys().cloned().collect();
        futures_util::future::join_all(names.iter().map(|name| self.stop(name))).await;
    }

    /// Returns the status of every target, ordered by name.
    pub fn list(&self) -> Vec<TargetStatus> {
        let status = |worker: &WorkerHandle| worker.pair.status.borrow().clone();
        self.running().values().map(status).collect()
    }

    pub fn pair(&self, name: &str) -> Option<Pair> {
        self.running().get(name).map(|it| it.pair.clone())
    }

    pub async fn order(&self, name: &str, order: Order) -> Result<(), String> {
        let orders = self.running().get(name).map(|it| it.orders.clone());
        let orders = orders.ok_or("no such target reads this source")?;
        let (reply, outcome) = oneshot::channel();
        drop(orders.send((order, reply)).await);
        (outcome.await).unwrap_or_else(|_| Err("the target has ended".into()))
    }

    fn running(&self) -> MutexGuard<'_, BTreeMap<String, WorkerHandle>> {
        self.running.lock()
    }
}

/// Shows a worker that has panicked as stopped.
struct PanicGuard(watch::Sender<TargetStatus>);

impl Drop for PanicGuard {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let remedy = "report this with waltee's log, and restart waltee";
            let stop = Stop::new("an internal error ended the target", remedy);
            (self.0).send_modify(|status| status.state = TargetState::Stopped(stop));
        }
    }
}
