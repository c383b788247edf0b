//! Running a worker again after each halt, and carrying out an operator's orders.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use tokio::sync::{mpsc, oneshot, watch};
use tracing::{error, info, warn};

use super::control::Order;
use super::halt::{Halt, NOTHING_TO_SKIP, Result, Retries, Skippable};
use super::slot::{FeedPosition, TargetSlot};
use super::status::{Copying, TargetState};
use super::worker::{Pair, Worker};
use super::{TargetConfig, TargetKind, TargetStatus, command, file, nats, postgres};
use crate::names::Pattern;
use crate::wal::Lsn;

const SHORTEST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// After an attempt that lasted this long, the pauses start over from the shortest.
const LONG_ATTEMPT: Duration = Duration::from_secs(20);

/// An operator's order, and the channel for its outcome.
pub type PendingOrder = (Order, oneshot::Sender<Result<(), String>>);

/// Runs the target until the future is dropped. A new target starts at `first`.
pub async fn run(pair: Pair, first: FeedPosition, mut orders: mpsc::Receiver<PendingOrder>) {
    let Pair {
        config,
        source,
        status,
        ..
    } = &pair;
    let mut attempts = Attempts {
        config,
        status,
        retries: Retries::new(SHORTEST_PAUSE, LONGEST_PAUSE),
    };
    let slot = loop {
        tokio::select! {
            slot = attempts.make(TargetSlot::acquire(source, config, first)) => {
                if let Some(slot) = slot { break slot }
            }
            Some((order, reply)) = orders.recv() => {
                let refusal = || format!("it has not started: {}", *status.borrow());
                drop(reply.send((order == Order::Retry).then_some(()).ok_or_else(refusal)));
            }
        }
    };
    let worker = Worker::new(pair.clone(), slot);
    let _jobs = postgres::start_jobs(&pair);
    loop {
        let (order, reply) = tokio::select! {
            _ = attempts.make(run_once(&worker)) => continue,
            Some(order) = orders.recv() => order,
        };
        let outcome = carry_out(&worker, order).await;
        if outcome.is_ok() {
            attempts.report(TargetState::Starting);
            status.send_modify(|status| status.stopped_tables.clear());
            attempts.retries.reset();
        }
        drop(reply.send(outcome));
    }
}

async fn run_once(worker: &Worker) -> Result<Infallible> {
    let withholding = &worker.source.withholding;
    withholding.reviewed().await;
    withholding.cover(Lsn::MAX).map_err(Halt::waiting)?;
    worker.source.require_lease()?;
    // It does not show as streaming before it is known that no baseline is due.
    if worker.config.baseline {
        (worker.status).send_modify(|it| it.copying = Some(Copying::default()));
    }
    match &worker.config.kind {
        TargetKind::Postgres(config) => postgres::run(worker, config).await,
        TargetKind::File(config) => file::run(worker, config).await,
        TargetKind::Nats(config) => nats::run(worker, config).await,
        TargetKind::Command(config) => command::run(worker, config).await,
    }
}

async fn carry_out(worker: &Worker, order: Order) -> Result<(), String> {
    match order {
        Order::Retry => worker.state().retry_tables = true,
        Order::Skip => skip(worker, None).await?,
        Order::SkipTable(table) => skip(worker, Some(Pattern::of_stored(&table))).await?,
        Order::Recopy(table) => {
            let ordered = match &worker.config.kind {
                TargetKind::Postgres(config) if config.mode.is_mirror() => {
                    postgres::recopy(worker, config, table.as_deref()).await
                }
                TargetKind::Postgres(config) if worker.config.baseline => {
                    postgres::request_baseline(worker, config, table.as_deref()).await
                }
                TargetKind::Postgres(_) => return Err("set baseline = true for it first".into()),
                _ => return Err("this kind of target holds no copy".into()),
            };
            ordered.map_err(|halt| halt.to_string())?;
            let what = table.as_deref().unwrap_or("every table");
            info!("an operator asks for a new copy of {what}");
        }
    }
    Ok(())
}

/// Passes over what stopped the target, or only over the changes to `table` in that.
async fn skip(worker: &Worker, table: Option<Pattern>) -> Result<(), String> {
    let status = worker.status.borrow().clone();
    let TargetState::Stopped(stop) = status.state else {
        let config = worker.config.mirror().ok_or(NOTHING_TO_SKIP)?;
        return (postgres::skip_tables(worker, config, table.as_ref()).await)
            .map_err(|halt| halt.to_string());
    };
    match (stop.skippable, table) {
        (None, _) => return Err(format!("this cannot be skipped: {stop}")),
        (skippable, None) => {
            worker.state().skip = skippable;
            warn!("an operator skips what stopped the target: {stop}");
        }
        (Some(Skippable::Transaction(lsn)), Some(table)) if stop.table.is_some() => {
            let name = stop
                .table
                .iter()
                .flat_map(|it| it.split_once('.'))
                .map(<[&str; 2]>::from);
            table
                .find(name)
                .map_err(|it| format!("what stopped it is no change to {it}"))?;
            warn!("an operator skips the changes to {table} in what stopped the target: {stop}");
            worker.state().table_skips.push((lsn, table));
        }
        _ => return Err(format!("what stopped it is no change to a table: {stop}")),
    }
    Ok(())
}

struct Attempts<'a> {
    config: &'a TargetConfig,
    status: &'a watch::Sender<TargetStatus>,
    retries: Retries,
}

impl Attempts<'_> {
    /// If `attempt` halts, reports that and returns `None` when the next attempt is due. After a
    /// stop, none is due until an operator gives an order.
    async fn make<T>(&mut self, attempt: impl Future<Output = Result<T>>) -> Option<T> {
        let started = Instant::now();
        let pause = match attempt.await {
            Ok(outcome) => return Some(outcome),
            Err(Halt::Retry) => SHORTEST_PAUSE,
            Err(Halt::Waiting(reason)) => {
                if started.elapsed() > LONG_ATTEMPT {
                    self.retries.reset();
                }
                self.report(TargetState::Waiting(reason.clone()));
                self.retries.failed(reason)
            }
            Err(Halt::Stopped(mut stop)) => {
                if stop.recopy_helps && self.config.mirror().is_some() {
                    stop.remedy += ", or copy again with waltee target recopy";
                }
                error!("stopped: {stop}");
                self.report(TargetState::Stopped(*stop));
                std::future::pending().await
            }
        };
        tokio::time::sleep(pause).await;
        None
    }

    fn report(&self, state: TargetState) {
        self.status.send_modify(|status| status.state = state);
    }
}
