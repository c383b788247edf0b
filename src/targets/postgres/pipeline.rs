//! Transactions at the target, several at a time, that commit in the source's order.
//!
//! Each holds whole source transactions and ends by moving the position on from its
//! predecessor's, so it can commit only after that one has. Its statements come in two parts: those
//! that are independent of the transactions still in flight run at once, and the rest when these
//! have committed. It waits for that on an advisory lock, where the server can see a deadlock.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use rustc_hash::FxHashSet;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio_postgres::error::SqlState;
use tracing::{Instrument, debug, warn};

use super::state::{PositionRow, StateOwner};
use crate::admission::Admitted;
pub use crate::apply::BatchStatements;
use crate::apply::{ApplyError, ApplySession, BoundStatement};
use crate::targets::PostgresConfig;
use crate::targets::halt::{Halt, Result};
use crate::targets::slot::FeedPosition;
use crate::targets::worker::{FeedProgress, Worker};
use crate::wal::{Lsn, Oid};

/// How long extra connections are kept without use, and not tried again after a refusal.
const LINGER: Duration = Duration::from_secs(30);
/// How long an earlier connection may take to let go of its replication origin.
const ORIGIN_PATIENCE: Duration = Duration::from_secs(30);
/// The source may have broken a deferrable constraint between its statements.
const BEGIN: &str = "BEGIN; SET CONSTRAINTS ALL DEFERRED";
/// A session with an origin would otherwise give each commit the time of its first.
const SET_COMMIT_TIME: &str =
    " RETURNING pg_replication_origin_xact_setup('0/0', clock_timestamp())";
/// About how many locks it takes to create a table and fill it.
const LOCKS_PER_NEW_TABLE: usize = 8;

pub struct Pipeline<'a> {
    worker: &'a Worker,
    config: &'a PostgresConfig,
    owner: StateOwner,
    idle: Vec<ApplyConnection>,
    /// The transactions in flight, oldest first.
    pending: VecDeque<PendingCommit>,
    /// The connection of a transaction that is built step by step. None is in flight meanwhile.
    open: Option<ApplyConnection>,
    /// The task that has that connection instead, while a piece of the transaction runs.
    piece: Option<OwnedTask<Result<ApplyConnection>>>,
    /// It goes with the next commit.
    admitted: Option<Admitted>,
    max_connections: usize,
    /// When more than one connection was last needed or refused.
    last_busy: Instant,
    next_lock: i64,
    /// How many locks all of its transactions may hold, and how many the open one does at most.
    lock_share: usize,
    open_lock_count: usize,
    /// The table whose position is moved in place of the source's, while it catches up.
    pub resuming: Option<Oid>,
    /// The position once every transaction in flight has committed.
    pub position: FeedPosition,
    /// The value of `waltee.format.generation` that the statements were built for.
    pub generation: i64,
    /// Whether to commit at the end of the current source transaction, however small the batch.
    pub commit_soon: bool,
    /// Whether a transaction that is built step by step begins with [`Self::lock_schema`].
    pub locks_schema_first: bool,
    /// The position that a transaction in flight failed to reach.
    pub failed_before: Option<Lsn>,
}

struct ApplyConnection {
    session: ApplySession,
    /// It is part of the name of the connection's replication origin.
    number: usize,
    sets_commit_time: bool,
}

struct PendingCommit {
    task: OwnedTask<Result<ApplyConnection>>,
    connection_number: usize,
    row_hashes: FxHashSet<u64>,
    progress: FeedProgress,
    /// Yields the key of the transaction's advisory lock, once it holds that. A small one takes none.
    lock: Option<oneshot::Receiver<i64>>,
}

/// A task that is aborted when this is dropped.
pub struct OwnedTask<T>(JoinHandle<T>);

impl<'a> Pipeline<'a> {
    pub async fn new(
        worker: &'a Worker,
        config: &'a PostgresConfig,
        session: ApplySession,
        start: &PositionRow,
    ) -> Result<Self> {
        let owner = StateOwner::of(worker);
        let lock_share = session.lock_share().await?;
        Ok(Self {
            worker,
            config,
            idle: vec![ApplyConnection::new(session, &owner, 0).await?],
            owner,
            pending: VecDeque::new(),
            open: None,
            piece: None,
            admitted: None,
            max_connections: config.workers,
            last_busy: Instant::now(),
            next_lock: getrandom::u64().map_err(Halt::waiting)? as i64,
            lock_share,
            open_lock_count: 0,
            resuming: None,
            position: start.position,
            generation: start.generation,
            commit_soon: false,
            locks_schema_first: false,
            failed_before: None,
        })
    }

    pub fn is_open(&self) -> bool {
        self.open.is_some() || self.piece.is_some()
    }

    pub fn has_pending(&self) -> bool {
        !self.pending.is_empty()
    }

    /// Whether the next commit should not wait for more, given that it will take `more` locks.
    pub fn is_short_of_locks(&self, more: usize) -> bool {
        (self.open_lock_count + more) * self.config.workers >= self.lock_share
    }

    /// Returns how many tables one transaction may create or alter.
    pub fn tables_per_transaction(&self) -> usize {
        (self.lock_share / LOCKS_PER_NEW_TABLE).clamp(1, 200)
    }

    /// Has each transaction take as few locks as it can.
    pub fn spare_locks(&mut self) {
        self.lock_share = 0;
    }

    /// Runs the statements in the open transaction.
    pub async fn run(&mut self, statements: BatchStatements) -> Result<()> {
        self.open_lock_count += statements.lock_count;
        Ok(self
            .transaction()
            .await?
            .run(&statements.into_all())
            .await?)
    }

    /// Starts the statements in the open transaction. The next use of that reports their failure.
    pub async fn start_piece(&mut self, statements: BatchStatements) -> Result<()> {
        self.open_lock_count += statements.lock_count;
        let connection = self.take_open().await?;
        self.piece = Some(OwnedTask::spawn(async move {
            connection.session.run(&statements.into_all()).await?;
            Ok(connection)
        }));
        Ok(())
    }

    async fn finish_piece(&mut self) -> Result<()> {
        if let Some(mut piece) = self.piece.take() {
            self.open = Some(piece.join().await?);
        }
        Ok(())
    }

    /// Takes the lock by which sources take turns at DDL, until the commit. A transaction that has
    /// written rows does not wait for it, since its holder may be waiting for their tables.
    /// Returns the session, and the generation that DDL may raise.
    pub async fn lock_schema(&mut self) -> Result<(&ApplySession, &mut i64)> {
        let option = match self.open_lock_count {
            0 => "",
            _ => "SKIP LOCKED",
        };
        let connection = self.take_open().await?;
        let session = &self.open.insert(connection).session;
        lock_schema(session, self.generation, option).await?;
        Ok((session, &mut self.generation))
    }

    /// Waits until no transaction is in flight.
    pub async fn drain(&mut self) -> Result<()> {
        while self.has_pending() {
            self.await_commit().await?;
        }
        Ok(())
    }

    /// Whether a transaction in flight touches a row with this hash.
    pub fn is_in_flight(&self, hash: u64) -> bool {
        self.pending.iter().any(|it| it.row_hashes.contains(&hash))
    }

    /// Returns the session of the open transaction, which ends with the next [`Self::commit`]. If
    /// none is open, it waits for all that are in flight and begins one.
    pub async fn transaction(&mut self) -> Result<&mut ApplySession> {
        let connection = self.take_open().await?;
        Ok(&mut self.open.insert(connection).session)
    }

    async fn take_open(&mut self) -> Result<ApplyConnection> {
        self.finish_piece().await?;
        if let Some(connection) = self.open.take() {
            return Ok(connection);
        }
        self.drain().await?;
        let connection = self.take_connection().await?;
        connection.session.script(BEGIN).await?;
        if self.locks_schema_first {
            lock_schema(&connection.session, self.generation, "").await?;
        }
        Ok(connection)
    }

    /// Returns a session for queries, which sees what an open transaction has done.
    pub async fn session(&mut self) -> Result<&ApplySession> {
        self.finish_piece().await?;
        if self.open.is_none() {
            let connection = self.take_connection().await?;
            self.idle.push(connection);
        }
        let connection = self.open.as_ref().or(self.idle.last());
        connection.map(|it| &it.session).ok_or(Halt::Retry)
    }

    /// Waits until the target takes another small commit. Returns `false` at once if there is no need.
    pub async fn await_admission(&mut self) -> bool {
        let must_wait = self.admitted.is_none() && !self.is_open();
        if must_wait {
            self.admitted = Some(self.config.commits.admit().await);
        }
        must_wait
    }

    /// Runs the statements and moves the position, atomically. If a transaction is open, that has
    /// committed on return. Otherwise a new one is in flight.
    pub async fn commit(&mut self, batch: BatchStatements, progress: FeedProgress) -> Result<()> {
        self.finish_piece().await?;
        let admitted = self.admitted.take();
        let (from, to) = (self.position, progress.position);
        let advance = match self.resuming {
            None => self.owner.advance(from, to, self.generation),
            Some(table) => self
                .owner
                .advance_table(table, from.lsn, to.lsn, self.generation),
        };
        (self.position, self.commit_soon, self.open_lock_count) = (to, false, 0);
        self.locks_schema_first = false;
        if let Some(mut connection) = self.open.take() {
            connection.commit(batch.into_all(), advance).await?;
            self.committed(connection, progress);
            return Ok(());
        }
        if self.pending.back().is_some_and(|it| it.lock.is_none()) {
            self.drain().await?;
        }
        let mut connection = self.take_connection().await?;
        let (connection_number, lock) = (connection.number, self.next_lock);
        self.next_lock = lock.wrapping_add(1);
        let predecessor = self.pending.back_mut().and_then(|it| it.lock.take());
        let (locked, holds_lock) = oneshot::channel();
        let (mut statements, mut dependent) = (batch.independent, batch.dependent);
        // A source that has caught up seldom has more to send before this has committed.
        let takes_lock = self.config.workers > 1 && admitted.is_none();
        let begin = match takes_lock {
            true => format!("{BEGIN}; SELECT pg_advisory_xact_lock({lock})"),
            false => BEGIN.to_owned(),
        };
        let task = OwnedTask::spawn(async move {
            connection.session.script(&begin).await?;
            let _ = locked.send(lock);
            if let Some(predecessor) = predecessor {
                (connection.session.run(&std::mem::take(&mut statements))).await?;
                let lock = predecessor.await.map_err(|_| Halt::Retry)?;
                let wait = format!("SELECT pg_advisory_xact_lock_shared({lock})");
                connection.session.script(&wait).await?;
            }
            statements.append(&mut dependent);
            connection.commit(statements, advance).await?;
            drop(admitted);
            Ok(connection)
        });
        self.pending.push_back(PendingCommit {
            task,
            connection_number,
            row_hashes: batch.row_hashes,
            progress,
            lock: takes_lock.then_some(holds_lock),
        });
        Ok(())
    }

    /// Waits until the oldest transaction in flight has committed, and for ever if there is none.
    /// Cancel-safe.
    pub async fn await_commit(&mut self) -> Result<()> {
        let Some(oldest) = self.pending.front_mut() else {
            return std::future::pending().await;
        };
        let (outcome, progress) = (oldest.task.join().await, oldest.progress);
        self.pending.pop_front();
        let connection =
            outcome.inspect_err(|_| self.failed_before = Some(progress.position.lsn))?;
        self.committed(connection, progress);
        Ok(())
    }

    fn committed(&mut self, connection: ApplyConnection, progress: FeedProgress) {
        self.idle.push(connection);
        if self.resuming.is_none() {
            self.worker.confirm(progress);
        }
    }

    /// Closes the connections that have not been needed for a while, and fails if one is lost.
    pub fn check_connections(&mut self) -> Result<()> {
        if self.last_busy.elapsed() > LINGER {
            self.idle.retain(|it| it.number == 0);
            (self.max_connections, self.last_busy) = (self.config.workers, Instant::now());
        }
        match self.idle.iter().any(|it| it.session.client.is_closed()) {
            true => Err(Halt::waiting("lost the target: connection closed")),
            false => Ok(()),
        }
    }

    /// Takes the idle connection with the lowest number, or opens one, or waits for one.
    async fn take_connection(&mut self) -> Result<ApplyConnection> {
        while (self.pending.front()).is_some_and(|it| it.task.0.is_finished()) {
            self.await_commit().await?;
        }
        loop {
            if self.has_pending() {
                self.last_busy = Instant::now();
            }
            self.idle.sort_by_key(|it| std::cmp::Reverse(it.number));
            if let Some(connection) = self.idle.pop() {
                return Ok(connection);
            }
            let unused = |&n: &usize| self.pending.iter().all(|it| it.connection_number != n);
            if let Some(number) = (0..self.max_connections).find(unused) {
                let opening = async {
                    let session = self.owner.open(self.config).await?;
                    ApplyConnection::new(session, &self.owner, number).await
                };
                match opening.await {
                    Err(halt) if self.has_pending() => {
                        debug!("going on with {number} connections: {halt}");
                        self.max_connections = number.max(1);
                    }
                    opened => return opened,
                }
            }
            self.await_commit().await?;
        }
    }
}

async fn lock_schema(session: &ApplySession, generation: i64, option: &str) -> Result<()> {
    let sql = format!("SELECT FROM waltee.format WHERE generation = $1 FOR UPDATE {option}");
    match session.execute(&sql, &[&generation]).await? {
        0 => Err(Halt::Retry),
        _ => Ok(()),
    }
}

impl ApplyConnection {
    /// A replication origin serves one session at a time, so each connection has its own.
    async fn new(session: ApplySession, owner: &StateOwner, number: usize) -> Result<Self> {
        let name = format!("waltee/{}/{}/{number}", owner.target, owner.source);
        let create =
            "SELECT pg_replication_origin_create($1) WHERE pg_replication_origin_oid($1) IS NULL";
        let set_up = "SELECT pg_replication_origin_session_setup($1)";
        let use_origin = async {
            session.client.execute(create, &[&name]).await?;
            let started = Instant::now();
            loop {
                match session.client.execute(set_up, &[&name]).await {
                    Err(error)
                        if error.code() == Some(&SqlState::OBJECT_IN_USE)
                            && started.elapsed() < ORIGIN_PATIENCE =>
                    {
                        tokio::time::sleep(started.elapsed() / 4 + Duration::from_millis(10)).await;
                    }
                    outcome => break outcome,
                }
            }
        };
        let may_set_time = "SELECT WHERE has_function_privilege('pg_replication_origin_xact_setup(pg_lsn, timestamptz)', 'EXECUTE')";
        let mut sets_commit_time = false;
        if let Err(error) = use_origin.await {
            match error.code() {
                Some(&SqlState::INSUFFICIENT_PRIVILEGE) => {}
                Some(
                    &SqlState::CONFIGURATION_LIMIT_EXCEEDED
                    | &SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE,
                ) => warn!(
                    "writing without a replication origin, since the target has no room for {name}; raise max_replication_slots there (max_active_replication_origins from PostgreSQL 18)"
                ),
                _ => return Err(ApplyError::from(error).into()),
            }
        } else {
            sets_commit_time = session.execute(may_set_time, &[]).await? > 0;
        }
        Ok(Self {
            session,
            number,
            sets_commit_time,
        })
    }

    /// If `advance` finds no row, the statements were out of date, and their counts mean nothing.
    async fn commit(
        &mut self,
        mut all: Vec<BoundStatement>,
        mut advance: BoundStatement,
    ) -> Result<()> {
        if self.sets_commit_time {
            advance.sql += SET_COMMIT_TIME;
        }
        all.push(advance);
        let counts = self.session.run_unchecked(&all).await?;
        if counts.last() != Some(&1) {
            return Err(Halt::Retry);
        }
        (all.iter().zip(counts)).try_for_each(|(statement, count)| statement.check(count))?;
        Ok(self.session.script("COMMIT").await?)
    }
}

impl<T: Send + 'static> OwnedTask<T> {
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

impl<T> Drop for OwnedTask<T> {
    fn drop(&mut self) {
        self.0.abort();
    }
}
