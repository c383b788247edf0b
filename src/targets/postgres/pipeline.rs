//! Transactions at the target, several at a time, that commit in the source's order.
//!
//! Each holds whole source transactions and ends by moving the position on from its
//! predecessor's, so it can commit only after that one has. Its work comes in two parts: what is
//! independent of the transactions still in flight runs at once, and the rest when they have
//! committed. It waits for that on an advisory lock, where the server can see a deadlock.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use rustc_hash::FxHashSet;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tracing::{Instrument, debug, warn};

use super::PostgresConfig;
use super::ledger::{Ledger, Opening};
use crate::apply::{Session, Statement, failure};
use crate::targets::{Halt, Position, Worker};
use crate::wal::{Lsn, Timestamp};

/// How long further connections are kept without use, and not tried after a refusal.
const LINGER: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Work {
    pub early: Vec<Statement>,
    pub late: Vec<Statement>,
    /// Stand for the rows that it touches.
    pub tokens: FxHashSet<u64>,
}

pub struct Pipeline<'a> {
    worker: &'a Worker,
    config: &'a PostgresConfig,
    ledger: Ledger,
    idle: Vec<Lane>,
    flights: VecDeque<Flight>,
    /// The lane of a transaction that is built step by step. There are no flights meanwhile.
    open: Option<Lane>,
    /// The most lanes to use, and when more than one was last needed or refused.
    width: usize,
    crowded: Instant,
    /// Where the last flight leaves the position.
    pub position: Position,
    pub generation: i64,
    next_lock: i64,
    /// The end of the flight that failed.
    pub failed: Option<Lsn>,
}

struct Lane {
    session: Session,
    number: usize,
}

struct Flight {
    task: Task<Result<Lane, Halt>>,
    lane: usize,
    tokens: FxHashSet<u64>,
    position: Position,
    time: Option<Timestamp>,
    /// Gives its advisory lock, once it holds that.
    lock: Option<oneshot::Receiver<i64>>,
}

/// A task that ends when it is dropped.
pub struct Task<T>(JoinHandle<T>);

impl<'a> Pipeline<'a> {
    pub async fn new(
        worker: &'a Worker,
        config: &'a PostgresConfig,
        session: Session,
        opening: &Opening,
    ) -> Result<Self, Halt> {
        let ledger = Ledger::of(worker);
        let lane = Lane::new(session, &ledger, 0).await?;
        Ok(Self {
            worker,
            config,
            ledger,
            idle: vec![lane],
            flights: VecDeque::new(),
            open: None,
            width: config.workers,
            crowded: Instant::now(),
            position: opening.position,
            generation: opening.generation,
            next_lock: getrandom::u64().map_err(Halt::waiting)? as i64,
            failed: None,
        })
    }

    pub fn is_open(&self) -> bool {
        self.open.is_some()
    }

    pub fn is_flying(&self) -> bool {
        !self.flights.is_empty()
    }

    /// Whether a transaction in flight touches what the token stands for.
    pub fn touches(&self, token: u64) -> bool {
        self.flights.iter().any(|it| it.tokens.contains(&token))
    }

    /// A session inside a transaction that comes after all in flight, and ends with the next
    /// [`Self::commit`].
    pub async fn transaction(&mut self) -> Result<&mut Session, Halt> {
        let lane = match self.open.take() {
            Some(lane) => lane,
            None => {
                self.land_all().await?;
                let lane = self.lane().await?;
                lane.session.script("BEGIN").await?;
                lane
            }
        };
        Ok(&mut self.open.insert(lane).session)
    }

    /// A session for questions, which sees what an open transaction has done.
    pub async fn session(&mut self) -> Result<&Session, Halt> {
        if self.open.is_none() {
            let lane = self.lane().await?;
            self.idle.push(lane);
        }
        let lane = self.open.as_ref().or(self.idle.last());
        lane.map(|lane| &lane.session).ok_or(Halt::Again)
    }

    /// Does `work` inside [`Self::transaction`].
    pub async fn perform(&mut self, mut work: Work) -> Result<(), Halt> {
        work.early.append(&mut work.late);
        self.transaction().await?.run(&work.early).await
    }

    /// Does `work` and moves to `position`, atomically. If a transaction is open, that is done
    /// on return. Otherwise it is in flight.
    pub async fn commit(
        &mut self,
        mut work: Work,
        position: Position,
        time: Option<Timestamp>,
    ) -> Result<(), Halt> {
        let advance = (self.ledger).advance(self.position, position, self.generation);
        self.position = position;
        if let Some(mut lane) = self.open.take() {
            work.early.append(&mut work.late);
            lane.finish(work.early, advance).await?;
            self.idle.push(lane);
            self.worker.confirm(position, time);
            return Ok(());
        }
        let mut lane = self.lane().await?;
        let (number, lock) = (lane.number, self.next_lock);
        self.next_lock = lock.wrapping_add(1);
        let predecessor = self.flights.back_mut().and_then(|it| it.lock.take());
        let (locked, holds_lock) = oneshot::channel();
        let (early, late) = (work.early, work.late);
        let task = Task::spawn(async move {
            let begin = format!("BEGIN; SELECT pg_advisory_xact_lock({lock})");
            lane.session.script(&begin).await?;
            let _ = locked.send(lock);
            lane.session.run(&early).await?;
            drop(early);
            if let Some(predecessor) = predecessor {
                let lock = predecessor.await.map_err(|_| Halt::Again)?;
                let wait = format!("SELECT pg_advisory_xact_lock_shared({lock})");
                lane.session.script(&wait).await?;
            }
            lane.finish(late, advance).await.map(|()| lane)
        });
        self.flights.push_back(Flight {
            task,
            lane: number,
            tokens: work.tokens,
            position,
            time,
            lock: Some(holds_lock),
        });
        Ok(())
    }

    /// Waits until the oldest flight has committed, and for ever if there is none. Cancel-safe.
    pub async fn land(&mut self) -> Result<(), Halt> {
        let Some(flight) = self.flights.front_mut() else {
            return std::future::pending().await;
        };
        let (outcome, position, time) = (flight.task.join().await, flight.position, flight.time);
        self.flights.pop_front();
        let lane = outcome.inspect_err(|_| self.failed = Some(position.lsn))?;
        self.idle.push(lane);
        self.worker.confirm(position, time);
        Ok(())
    }

    pub async fn land_all(&mut self) -> Result<(), Halt> {
        while self.is_flying() {
            self.land().await?;
        }
        Ok(())
    }

    /// Closes the connections that have not been needed for a while, and notices a lost one.
    pub fn tidy(&mut self) -> Result<(), Halt> {
        if self.crowded.elapsed() > LINGER {
            self.idle.retain(|lane| lane.number == 0);
            (self.width, self.crowded) = (self.config.workers, Instant::now());
        }
        match self.idle.iter().any(|it| it.session.client.is_closed()) {
            true => Err(Halt::waiting("lost the target: connection closed")),
            false => Ok(()),
        }
    }

    async fn lane(&mut self) -> Result<Lane, Halt> {
        while (self.flights.front()).is_some_and(|it| it.task.0.is_finished()) {
            self.land().await?;
        }
        loop {
            if self.is_flying() {
                self.crowded = Instant::now();
            }
            self.idle.sort_by_key(|lane| std::cmp::Reverse(lane.number));
            if let Some(lane) = self.idle.pop() {
                return Ok(lane);
            }
            let unused = |number: &usize| self.flights.iter().all(|it| it.lane != *number);
            let Some(number) = (0..self.width).find(unused) else {
                self.land().await?;
                continue;
            };
            let opening = async {
                let session = Session::open(&self.config.conninfo).await?;
                Lane::new(session, &self.ledger, number).await
            };
            match opening.await {
                Err(halt) if self.is_flying() => {
                    debug!("going on with {number} connections: {halt:?}");
                    self.width = number.max(1);
                    self.land().await?;
                }
                opened => return opened,
            }
        }
    }
}

impl Lane {
    /// An origin serves one session at a time, so each lane has its own.
    async fn new(session: Session, ledger: &Ledger, number: usize) -> Result<Self, Halt> {
        use tokio_postgres::error::SqlState;
        let name = format!("waltee/{}/{}/{number}", ledger.target, ledger.source);
        let create =
            "SELECT pg_replication_origin_create($1) WHERE pg_replication_origin_oid($1) IS NULL";
        let adopt = async {
            session.client.execute(create, &[&name]).await?;
            (session
                .client
                .execute("SELECT pg_replication_origin_session_setup($1)", &[&name]))
            .await
        };
        if let Err(error) = adopt.await {
            match error.code() {
                Some(&SqlState::INSUFFICIENT_PRIVILEGE) => {}
                Some(
                    &SqlState::CONFIGURATION_LIMIT_EXCEEDED
                    | &SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE,
                ) => warn!(
                    "writing without a replication origin, since the target has no room for {name}; raise max_replication_slots there (max_active_replication_origins from PostgreSQL 18)"
                ),
                _ => return Err(failure(error)),
            }
        }
        Ok(Self { session, number })
    }

    async fn finish(&mut self, mut work: Vec<Statement>, advance: Statement) -> Result<(), Halt> {
        work.push(advance);
        let counts = self.session.count(&work).await?;
        if counts.last() != Some(&1) {
            return Err(Halt::Again);
        }
        (work.iter().zip(counts)).try_for_each(|(statement, count)| statement.check(count))?;
        self.session.script("COMMIT").await
    }
}

impl<T: Send + 'static> Task<T> {
    pub fn spawn(work: impl Future<Output = T> + Send + 'static) -> Self {
        Self(tokio::spawn(work.in_current_span()))
    }

    /// Cancel-safe. It must not be called again once it has returned.
    pub async fn join(&mut self) -> T {
        match (&mut self.0).await.map_err(|error| error.try_into_panic()) {
            Ok(outcome) => outcome,
            Err(Ok(panic)) => std::panic::resume_unwind(panic),
            // The runtime is shutting down.
            Err(Err(_)) => std::future::pending().await,
        }
    }
}

impl<T> Drop for Task<T> {
    fn drop(&mut self) {
        self.0.abort();
    }
}
