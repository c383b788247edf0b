//! One target reading one source.

use std::cell::Cell;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::sleep;
use tracing::{error, info, warn};

use super::control::Order;
use super::hold::Hold;
use super::{Halt, Kind, Obstacle, Position, State, Status, TargetConfig, postgres};
use crate::catalog::Directory;
use crate::change::Database;
use crate::store::{ChangeLog, LogHead, LogStatus, Slots, SourceDir, Spool};
use crate::upstream::Conninfo;
use crate::wal::{Lsn, Timestamp};

const SHORTEST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

/// The parts of a source that its targets use.
pub struct Source {
    pub name: String,
    pub dir: SourceDir,
    pub spool: Spool,
    pub log: ChangeLog,
    pub slots: Slots,
    pub directory: watch::Receiver<Option<Arc<Directory>>>,
    pub standby: Option<Conninfo>,
    pub exclude: Vec<String>,
    pub hex_types: Vec<String>,
}

/// An operator's order, and where to say what became of it.
pub(super) type Call = (Order, oneshot::Sender<Result<(), String>>);

/// What a kind of target works with. It has its thread to itself, so it may block on the disk.
/// It is dropped at any `await` when the source stops or an operator steps in.
pub struct Worker {
    pub config: Arc<TargetConfig>,
    pub source: Arc<Source>,
    pub(super) hold: Hold,
    /// What an operator said to pass over.
    pub(super) skip: Cell<Option<Obstacle>>,
    pub(super) status: watch::Sender<Status>,
}

impl Worker {
    /// Where the slot stands: at what was last confirmed, or a little before after a crash. For
    /// a new target, that is where the source was when the target first ran.
    pub fn confirmed(&self) -> Position {
        self.hold.position()
    }

    /// Releases the log before `position`, which the target must durably have. `time` is that of
    /// the last transaction before it, if one is new.
    pub fn confirm(&self, position: Position, time: Option<Timestamp>) {
        self.hold.confirm(position);
        self.status.send_modify(|status| {
            status.position = Some(position.lsn);
            status.time = time.or(status.time);
            status.state = State::Streaming;
        });
    }

    pub(super) fn report(&self, state: State) {
        self.status.send_modify(|status| status.state = state);
    }

    async fn run(&self) -> Result<Infallible, Halt> {
        match &self.config.kind {
            Kind::Postgres(config) => postgres::run(self, config).await,
            Kind::File(config) => super::file::run(self, config).await,
            Kind::Nats(config) => super::nats::run(self, config).await,
        }
    }

    async fn obey(&self, order: Order) -> Result<(), String> {
        let stop = match &self.status.borrow().state {
            State::Stopped(stop) => Some(stop.clone()),
            _ => None,
        };
        match (order, &self.config.kind) {
            (Order::Retry, _) => {}
            (Order::Skip, _) => {
                let stop = stop.ok_or("it is not stopped, so there is nothing to skip")?;
                let obstacle = (stop.obstacle).ok_or(format!("this cannot be skipped: {stop}"))?;
                self.skip.set(Some(obstacle));
                warn!("an operator skips what stopped the target: {stop}");
            }
            (Order::Recopy(table), Kind::Postgres(config)) if config.mode.is_mirror() => {
                (postgres::recopy(self, config, table.as_deref()).await).map_err(refusal)?;
                let what = table.as_deref().unwrap_or("every table");
                info!("an operator asks for a new copy of {what}");
            }
            (Order::Recopy(_), _) => return Err("this kind of target holds no copy".into()),
        }
        Ok(())
    }
}

impl Source {
    /// Waits until the log can be read and is on the spool's timeline.
    pub(super) async fn readable_log(&self) -> Result<LogHead, Halt> {
        let mut heads = self.log.head();
        loop {
            let head = heads.borrow_and_update().clone();
            let current = head.timeline == self.spool.head().timeline;
            match &head.status {
                LogStatus::Running | LogStatus::Stopped(_) if current => return Ok(head),
                LogStatus::Stopped(reason) => return Err(undecoded(reason)),
                // The log holds the sender, so the channel cannot close.
                _ => drop(heads.changed().await),
            }
        }
    }

    pub(super) fn database(&self, name: &str) -> Result<Database, Halt> {
        let directory = self.directory.borrow();
        let databases = directory.iter().flat_map(|it| &it.databases);
        let found = (databases.map(|it| &it.database)).find(|it| *it.name == *name.as_bytes());
        found.cloned().ok_or_else(|| {
            Halt::waiting(format!(
                "the source has no database \"{name}\"; create it, or correct the target's database or sources"
            ))
        })
    }
}

pub(super) fn undecoded(reason: &str) -> Halt {
    Halt::waiting(format!("the source is not being decoded: {reason}"))
}

/// Runs the target until it is dropped. A new target starts at `born`.
pub(super) async fn work(
    config: Arc<TargetConfig>,
    source: Arc<Source>,
    born: Position,
    status: watch::Sender<Status>,
    mut calls: mpsc::Receiver<Call>,
) {
    let mut patience = Patience::new(status.clone());
    let hold = loop {
        let attempt = async {
            match take_hold(&config, &source, born).await {
                Ok(hold) => Some(hold),
                Err(halt) => {
                    patience.endure(halt).await;
                    None
                }
            }
        };
        tokio::select! {
            hold = attempt => if let Some(hold) = hold { break hold },
            Some((order, reply)) = calls.recv() => {
                let refusal = || format!("it has not started: {}", *status.borrow());
                drop(reply.send((order == Order::Retry).then_some(()).ok_or_else(refusal)));
            }
        }
    };
    let worker = Worker {
        config,
        source,
        hold,
        skip: Cell::new(None),
        status,
    };
    loop {
        let attempt = async {
            let Err(halt) = worker.run().await;
            patience.endure(halt).await;
        };
        let (order, reply) = tokio::select! {
            () = attempt => continue,
            Some(call) = calls.recv() => call,
        };
        let outcome = worker.obey(order).await;
        if outcome.is_ok() {
            worker.report(State::Starting);
            patience = Patience::new(worker.status.clone());
        }
        drop(reply.send(outcome));
    }
}

async fn take_hold(config: &TargetConfig, source: &Source, born: Position) -> Result<Hold, Halt> {
    let head = source.readable_log().await?;
    let database = match source
        .slots
        .get(&config.slot)
        .and_then(|it| it.slot.logical)
    {
        Some(logical) => logical.database,
        None => source.database(&config.database)?.oid,
    };
    let fork = source.spool.fork_from(born.timeline).unwrap_or(Lsn::MAX);
    let start = Position {
        timeline: head.timeline,
        lsn: (born.lsn.min(fork)).max(source.log.start().unwrap_or_default()),
    };
    Hold::take(source, &config.slot, database, start)
}

fn refusal(halt: Halt) -> String {
    match halt {
        Halt::Again => "the target was busy; try again".to_owned(),
        Halt::Waiting(reason) => reason,
        Halt::Stopped(stop) => stop.to_string(),
    }
}

/// The pauses between runs, which grow while the runs are short.
struct Patience {
    status: watch::Sender<Status>,
    pause: Duration,
    since: Instant,
    /// The last reason that was logged.
    told: String,
}

impl Patience {
    fn new(status: watch::Sender<Status>) -> Self {
        Self {
            status,
            pause: Duration::ZERO,
            since: Instant::now(),
            told: String::new(),
        }
    }

    /// Returns when it is time for the next run.
    async fn endure(&mut self, halt: Halt) {
        if self.since.elapsed() > LONGEST_PAUSE * 4 {
            *self = Self::new(self.status.clone());
        }
        let report = |state| self.status.send_modify(|status| status.state = state);
        let pause = match halt {
            Halt::Again => self.pause.min(SHORTEST_PAUSE),
            Halt::Waiting(reason) => {
                if self.told != reason {
                    warn!("{reason} (retrying)");
                    self.told.clone_from(&reason);
                }
                report(State::Waiting(reason));
                self.pause.max(SHORTEST_PAUSE)
            }
            Halt::Stopped(stop) => {
                error!("stopped: {stop}");
                report(State::Stopped(*stop));
                std::future::pending().await
            }
        };
        sleep(pause).await;
        self.pause = (self.pause * 3 / 2).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        self.since = Instant::now();
    }
}
