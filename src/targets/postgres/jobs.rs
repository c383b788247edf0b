//! What a mirror does beside its stream. A job that fails is tried again, and stops nothing.

use std::time::{Duration, Instant};

use tokio::time::sleep;

use super::copy::copy_large_objects;
use super::pipeline::OwnedTask;
use super::sequences::Sequences;
use super::verify;
use crate::targets::halt::{Halt, Result, Retries};
use crate::targets::worker::Pair;

const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// A server that is away for less than this is no fault of a job.
const GRACE: Duration = Duration::from_secs(30);

struct Job {
    name: &'static str,
    pair: Pair,
    retries: Retries,
    failing_since: Option<Instant>,
}

/// The jobs run until the tasks are dropped.
pub fn start_jobs(pair: &Pair) -> Vec<OwnedTask<()>> {
    let (Some(config), mut tasks) = (pair.config.mirror(), Vec::new()) else {
        return Vec::new();
    };
    let job = |name| Job {
        name,
        pair: pair.clone(),
        retries: Retries::new(SHORTEST_PAUSE, LONGEST_PAUSE),
        failing_since: None,
    };
    if let Some(interval) = config.verify_every {
        let (mut job, config) = (job("verify its tables"), config.clone());
        tasks.push(OwnedTask::spawn(async move {
            loop {
                let outcome = verify::run_on_schedule(&job.pair, &config, interval).await;
                job.pause(outcome).await;
            }
        }));
    }
    if pair.has_large_objects() {
        let (mut job, config) = (job("copy large objects"), config.clone());
        tasks.push(OwnedTask::spawn(async move {
            loop {
                let outcome = copy_large_objects(&job.pair, &config).await;
                job.pause(outcome).await;
            }
        }));
    }
    if let Some(standby) = pair.source.standby.clone().filter(|_| config.single_source) {
        let (mut job, mut sequences) = (
            job("follow sequences"),
            Sequences::new(config.clone(), standby),
        );
        tasks.push(OwnedTask::spawn(async move {
            loop {
                let outcome = sequences.follow(&job.pair).await;
                job.pause(outcome).await;
            }
        }));
    }
    tasks
}

impl Job {
    /// Reports the outcome of a step, which gives the time until the next if it succeeded.
    async fn pause(&mut self, outcome: Result<Duration>) {
        let (pause, failure) = match outcome {
            Ok(pause) => {
                self.retries.reset();
                self.failing_since = None;
                (pause, None)
            }
            Err(halt) => {
                let lasts = self
                    .failing_since
                    .get_or_insert_with(Instant::now)
                    .elapsed()
                    >= GRACE;
                let reason = match &halt {
                    Halt::Stopped(stop) => Some(stop.cause.clone()),
                    _ => lasts.then(|| halt.to_string()),
                };
                let pause = reason
                    .as_ref()
                    .map(|it| self.retries.failed(format!("cannot {}: {it}", self.name)));
                (pause.unwrap_or(SHORTEST_PAUSE), reason)
            }
        };
        self.pair.status.send_modify(|status| match failure {
            Some(reason) => _ = status.failing_jobs.insert(self.name, reason),
            None => _ = status.failing_jobs.remove(self.name),
        });
        sleep(pause).await;
    }
}
