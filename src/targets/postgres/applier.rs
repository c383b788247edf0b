//! The loop that applies the feed to the target.
//!
//! Source transactions are buffered for as long as the target is busy, and go to it as one batch.
//! If that fails, the same transactions are applied again one change at a time. That either
//! succeeds, where only the order mattered, or fails at the very row, with all transactions
//! before it committed. A mirror then stops that row's table, and goes on with the others. Before
//! a stopped table streams again, it takes the changes that it has missed from the log.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use tracing::info;

use super::audit::AuditTable;
use super::copy::CopyPace;
use super::layout::MirrorLayout;
use super::mapping::TableMapping;
use super::mirror::Mirror;
use super::pipeline::{BatchStatements, Pipeline};
use super::sink::ApplySink;
use super::state::{self, PositionRow, StateOwner};
use super::stored::TableState;
use super::{orders, stopped, verify};
use crate::targets::feed::{Feed, FeedItem};
use crate::targets::filter::Audience;
use crate::targets::halt::{Halt, Result, Stop, StopExtent};
use crate::targets::slot::FeedPosition;
use crate::targets::worker::Worker;
use crate::targets::{PostgresConfig, PostgresMode};
use crate::wal::{Lsn, Oid};

/// A batch ends with the first source transaction that brings it to this many bytes.
const BATCH_SIZE: usize = 2 << 20;
/// A larger transaction is sent in pieces of this size, within one transaction at the target.
const PIECE_SIZE: usize = 2 * BATCH_SIZE;
/// After this many entries of the log, the loop checks commits, timers and connections.
const ENTRIES_PER_TURN: usize = 1 << 14;
/// How often the position is written while no change comes with it.
const POSITION_INTERVAL: Duration = Duration::from_secs(1);
/// After this many deadlocks in a row, changes are applied one by one.
const MAX_DEADLOCKS: u32 = 2;
/// After this many failures in a row, each of another kind, the target stops.
const MAX_FAILURES: u32 = 8;

/// What one attempt leaves for the next.
#[derive(Default)]
struct Attempts {
    /// Transactions before this are applied one change at a time.
    one_by_one_before: Lsn,
    /// Transactions before this may have DDL that has met another source's.
    contended_before: Lsn,
    /// It lies past all transactions that may have ended the last attempt.
    reached: Lsn,
    /// The value of `waltee.format.generation` with which the last attempt began.
    generation: i64,
    last_stop: Option<Box<Stop>>,
    failures: u32,
    pace: CopyPace,
}

pub async fn run(worker: &Worker, config: &PostgresConfig) -> Result<Infallible> {
    let (mut attempts, position) = (Attempts::default(), || worker.status.borrow().position);
    loop {
        let started = position();
        let Err(halt) = attempt(worker, config, &mut attempts).await;
        if matches!(halt, Halt::Retry) && config.mode.is_mirror() {
            attempts.contended_before = attempts.reached.max(attempts.contended_before);
        }
        let Attempts {
            one_by_one_before,
            reached,
            last_stop,
            failures,
            generation,
            ..
        } = &mut attempts;
        // A copy fails wherever the feed happens to be.
        let is_in_copy = matches!(&halt, Halt::Stopped(stop) if matches!(stop.extent, StopExtent::Table { in_copy: true, .. }));
        if position() != started && !is_in_copy {
            (*last_stop, *failures) = (None, 0);
        }
        *failures += 1;
        match halt {
            // Another source's DDL may cause an error once, so only a repeated one is final.
            Halt::Stopped(stop)
                if last_stop.as_ref() != Some(&stop) && *failures <= MAX_FAILURES =>
            {
                if last_stop.is_none() && one_by_one_before < reached {
                    info!(
                        "going change by change up to {reached}, after: {}",
                        stop.cause
                    );
                }
                (*one_by_one_before, *last_stop) = (*reached.max(one_by_one_before), Some(stop));
            }
            Halt::Stopped(stop)
                if config.mode.is_mirror()
                    && orders::stop_table(worker, config, &stop, *generation).await? =>
            {
                (*last_stop, *failures) = (None, 0);
            }
            Halt::Retry if *failures <= MAX_DEADLOCKS => {}
            Halt::Retry if one_by_one_before < reached => *one_by_one_before = *reached,
            _ => return Err(halt),
        }
    }
}

/// Applies the feed until an error.
async fn attempt(
    worker: &Worker,
    config: &PostgresConfig,
    attempts: &mut Attempts,
) -> Result<Infallible> {
    attempts.reached = Lsn::ZERO;
    let (session, owner) = (state::connect(config).await?, StateOwner::of(worker));
    owner.mark(&session).await?;
    if worker.state().has_old_sessions {
        owner.end_other_sessions(&session).await?;
        worker.state().has_old_sessions = false;
    }
    let start = owner.on(&session).load(worker, config).await?;
    let (mut tables, mut audience) = (Vec::new(), Audience::Audit);
    if config.mode.is_mirror() {
        if worker.state().retry_tables {
            orders::retry_tables(&owner.on(&session)).await?;
            worker.state().retry_tables = false;
        }
        (tables, audience) = (owner.on(&session).mappings().await?, Audience::Mirror);
        stopped::retain_log(worker, tables.iter());
        verify::load_checks(worker, &session).await?;
        let copies = config.copies_all(start.overwrite);
        (owner.on(&session).open_large_objects(worker, copies)).await?;
    }
    attempts.generation = start.generation;
    let mut applier = Applier {
        feed: Feed::open(worker, start.position, audience).await?,
        pipeline: Pipeline::new(worker, config, session, &start).await?,
        one_by_one_before: attempts.one_by_one_before,
        contended_before: attempts.contended_before,
        committed_at: Instant::now(),
    };
    if attempts
        .last_stop
        .as_ref()
        .is_some_and(|it| it.extent == StopExtent::Source)
    {
        applier.pipeline.spare_locks();
    }
    let outcome = async {
        match &config.mode {
            PostgresMode::Mirror => {
                let layout = applier.open_layout(worker, config, &start, tables).await?;
                let mut mirror = Mirror::new(worker, layout, &mut attempts.pace);
                applier.resume_tables(worker, &mut mirror).await?;
                applier.run(mirror).await
            }
            PostgresMode::History(table) => {
                let sink = AuditTable::open(
                    worker,
                    table,
                    start.position,
                    &applier.feed,
                    &mut applier.pipeline,
                )
                .await?;
                applier.run(sink).await
            }
        }
    };
    let outcome = outcome.await;
    attempts.reached =
        (applier.pipeline.failed_before).unwrap_or(Lsn(applier.feed.position().lsn.0 + 1));
    outcome
}

struct Applier<'a> {
    feed: Feed<'a>,
    pipeline: Pipeline<'a>,
    /// Transactions before this are applied one change at a time, and committed one by one.
    one_by_one_before: Lsn,
    contended_before: Lsn,
    committed_at: Instant,
}

impl<'a> Applier<'a> {
    async fn open_layout(
        &mut self,
        worker: &Worker,
        config: &PostgresConfig,
        start: &PositionRow,
        tables: Vec<TableMapping>,
    ) -> Result<MirrorLayout> {
        let (at, oldest) = (
            self.feed.progress(),
            worker.source.log.start().unwrap_or_default(),
        );
        let is_lost =
            |from: Lsn| from < oldest || at.position != start.position && from > at.position.lsn;
        let lost: Vec<_> = tables
            .iter()
            .filter(|it| it.resume_at.is_some_and(is_lost))
            .map(|it| it.oid)
            .collect();
        let mut layout =
            MirrorLayout::open(worker, config, start, tables, &mut self.pipeline).await?;
        for oid in lost {
            layout
                .edit(&mut self.pipeline)
                .await?
                .release_log(oid)
                .await?;
        }
        let halted = layout
            .tables
            .values()
            .filter(|it| it.state == TableState::Stopped);
        for table in Vec::from_iter(halted.cloned()) {
            stopped::review_conflict(&table, &mut layout, &mut self.pipeline).await?;
        }
        stopped::report_stale(worker, &layout);
        self.pipeline.commit(BatchStatements::default(), at).await?;
        layout.settle_stored(&mut self.pipeline, at).await?;
        Ok(layout)
    }

    /// Brings each table that was stopped up to the others, which wait meanwhile.
    async fn resume_tables(&mut self, worker: &'a Worker, mirror: &mut Mirror<'_>) -> Result<()> {
        let end = self.feed.progress();
        let due = |it: &TableMapping| {
            Some((
                it.oid,
                it.resume_at
                    .filter(|&from| it.state == TableState::Resuming && from <= end.position.lsn)?,
            ))
        };
        let tables: Vec<(Oid, Lsn)> = mirror.layout.tables.values().filter_map(due).collect();
        for (oid, lsn) in tables {
            let from = FeedPosition {
                lsn,
                ..end.position
            };
            let own = std::mem::replace(&mut self.feed, Feed::at(worker, from, Audience::Mirror));
            self.feed.set_limit(end.position.lsn);
            (self.pipeline.position, self.pipeline.resuming) = (from, Some(oid));
            mirror.resume(Some(oid));
            while self.feed.position() != end.position {
                match self.read(mirror).await? && self.feed.position() != end.position {
                    true => self.feed.wait().await?,
                    false => tokio::task::yield_now().await,
                }
            }
            self.commit(mirror).await?;
            self.pipeline.drain().await?;
            (self.feed, self.pipeline.resuming) = (own, None);
            mirror.resume(None);
            if mirror
                .layout
                .mapping(oid)
                .is_some_and(|it| it.state == TableState::Resuming)
            {
                mirror
                    .layout
                    .edit(&mut self.pipeline)
                    .await?
                    .set_state(oid, TableState::Consistent)
                    .await?;
                mirror.layout.settle(&mut self.pipeline).await?;
                self.commit(mirror).await?;
            }
        }
        Ok(())
    }

    async fn run(&mut self, mut sink: impl ApplySink) -> Result<Infallible> {
        // This commits what opening the sink has written, and the position of the opened feed.
        self.commit(&mut sink).await?;
        loop {
            if self.is_all_sent(&sink) {
                sink.maintain(&mut self.feed, &mut self.pipeline).await?;
            }
            let caught_up = self.read(&mut sink).await?;
            let overdue = self.committed_at.elapsed() >= POSITION_INTERVAL;
            let due = match self.is_all_sent(&sink) {
                true => {
                    (overdue || self.feed.is_held())
                        && self.feed.position() != self.pipeline.position
                }
                false => overdue || caught_up,
            };
            if due && !self.feed.is_in_transaction() && !self.pipeline.has_pending() {
                if caught_up && self.pipeline.await_admission().await {
                    continue;
                }
                self.commit(&mut sink).await?;
            }
            if caught_up && self.is_all_sent(&sink) {
                let limit = self.feed.limit();
                sink.maintain(&mut self.feed, &mut self.pipeline).await?;
                if self.feed.limit() != limit {
                    continue;
                }
            }
            let idle = caught_up && !self.pipeline.has_pending();
            tokio::select! {
                biased;
                committed = self.pipeline.await_commit() => committed?,
                () = sink.maintenance_due() => {}
                more = self.feed.wait(), if idle => more?,
                () = tokio::task::yield_now(), if !caught_up => {}
                () = tokio::time::sleep(POSITION_INTERVAL) => {}
            }
            self.pipeline.check_connections()?;
        }
    }

    /// Whether all that the feed has delivered is committed or in flight.
    fn is_all_sent(&self, sink: &impl ApplySink) -> bool {
        !self.feed.is_in_transaction() && !self.pipeline.is_open() && sink.buffered_bytes() == 0
    }

    /// Reads on for a while, and returns whether the feed has caught up.
    async fn read(&mut self, sink: &mut impl ApplySink) -> Result<bool> {
        for _ in 0..ENTRIES_PER_TURN {
            let (mut deferred, mut ended) = (None, None);
            let more = self.feed.step(|item| {
                match item {
                    FeedItem::Event(txn, event, ordinal) => {
                        let one_by_one = txn.lsn < self.one_by_one_before;
                        self.pipeline.commit_soon |= one_by_one;
                        self.pipeline.locks_schema_first = txn.lsn < self.contended_before;
                        if sink.push(txn, &event, ordinal, one_by_one)? {
                            deferred = Some((txn.lsn, txn.xid));
                        }
                    }
                    FeedItem::End(txn) => ended = Some((txn.lsn, txn.xid)),
                    FeedItem::Skipped(txn, omission) => {
                        sink.skip(txn, omission);
                        ended = Some((txn.lsn, txn.xid));
                    }
                }
                Ok(())
            })?;
            if !more {
                return Ok(true);
            }
            if let Some((lsn, xid)) = deferred {
                let applied = sink.apply_deferred(&mut self.pipeline).await;
                applied.map_err(|halt| halt.in_transaction(lsn, xid))?;
            }
            if let Some((lsn, xid)) = ended {
                let is_full = sink.buffered_bytes() >= BATCH_SIZE
                    || self.pipeline.is_short_of_locks(sink.buffered_locks());
                if self.pipeline.commit_soon || is_full {
                    let in_transaction = |halt: Halt| halt.in_transaction(lsn, xid);
                    sink.end_transaction(&mut self.pipeline)
                        .await
                        .map_err(in_transaction)?;
                    // A deferred constraint fails only here.
                    self.commit(sink).await.map_err(in_transaction)?;
                    sink.maintain(&mut self.feed, &mut self.pipeline).await?;
                }
            } else if sink.buffered_bytes() >= PIECE_SIZE {
                let statements = sink.take_statements(&self.pipeline)?;
                // A failure that comes late would be blamed on a later change.
                match self.feed.position().lsn < self.one_by_one_before {
                    true => self.pipeline.run(statements).await?,
                    false => self.pipeline.start_piece(statements).await?,
                }
                self.pipeline.commit_soon = true;
            }
        }
        Ok(false)
    }

    async fn commit(&mut self, sink: &mut impl ApplySink) -> Result<()> {
        let mut statements = sink.take_statements(&self.pipeline)?;
        (statements.dependent).extend(sink.closing_statement(self.feed.position()));
        self.committed_at = Instant::now();
        self.pipeline.commit(statements, self.feed.progress()).await
    }
}
