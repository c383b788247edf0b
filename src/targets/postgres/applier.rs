//! The loop that applies the feed to the target.
//!
//! Source transactions are buffered for as long as the target is busy, and go to it as one batch.
//! If that fails, the same transactions are applied again one change at a time. That either
//! succeeds, where only the order mattered, or fails at the very row, with all transactions
//! before it committed.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use tracing::info;

use super::audit::AuditTable;
use super::mirror::Mirror;
use super::pipeline::Pipeline;
use super::sink::ApplySink;
use super::state::{self, StateOwner};
use crate::targets::feed::{Feed, FeedItem};
use crate::targets::filter::Audience;
use crate::targets::halt::{Halt, Result};
use crate::targets::worker::Worker;
use crate::targets::{PostgresConfig, PostgresMode};
use crate::wal::Lsn;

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

pub async fn run(worker: &Worker, config: &PostgresConfig) -> Result<Infallible> {
    let (mut one_by_one_before, mut last_stop, mut failures) = (Lsn::ZERO, None, 0);
    loop {
        let (started, mut reached) = (worker.slot.position(), Lsn::ZERO);
        let Err(halt) = attempt(worker, config, one_by_one_before, &mut reached).await;
        if worker.slot.position() != started {
            (last_stop, failures) = (None, 0);
        }
        match halt {
            // Another source's DDL may cause an error once, so only a repeated one is final.
            Halt::Stopped(stop) if last_stop.as_ref() != Some(&stop) && failures < MAX_FAILURES => {
                if last_stop.is_none() && one_by_one_before < reached {
                    let cause = &stop.cause;
                    info!("going change by change up to {reached}, after: {cause}");
                }
                (one_by_one_before, last_stop) = (one_by_one_before.max(reached), Some(stop));
            }
            Halt::Retry if failures < MAX_DEADLOCKS => {}
            Halt::Retry if one_by_one_before < reached => one_by_one_before = reached,
            _ => return Err(halt),
        }
        failures += 1;
    }
}

/// Applies the feed until an error, and sets `reached` past all transactions that may be the cause.
async fn attempt(
    worker: &Worker,
    config: &PostgresConfig,
    one_by_one_before: Lsn,
    reached: &mut Lsn,
) -> Result<Infallible> {
    let (session, owner) = (state::connect(config).await?, StateOwner::of(worker));
    let start = owner.on(&session).load(worker, config).await?;
    let audience = match config.mode {
        PostgresMode::Mirror => Audience::Mirror,
        PostgresMode::History(_) => Audience::Reader,
    };
    let mut applier = Applier {
        feed: Feed::open(worker, start.position, audience).await?,
        pipeline: Pipeline::new(worker, config, session, &start).await?,
        one_by_one_before,
        committed_at: Instant::now(),
    };
    let outcome = async {
        match &config.mode {
            PostgresMode::Mirror => {
                let sink = Mirror::open(worker, config, start, &mut applier.pipeline).await?;
                applier.run(sink).await
            }
            PostgresMode::History(table) => {
                let sink = AuditTable::open(worker, table, &mut applier.pipeline).await?;
                applier.run(sink).await
            }
        }
    };
    let outcome = outcome.await;
    *reached = (applier.pipeline.failed_before).unwrap_or(Lsn(applier.feed.position().lsn.0 + 1));
    outcome
}

struct Applier<'a> {
    feed: Feed<'a>,
    pipeline: Pipeline<'a>,
    /// Transactions before this are applied one change at a time, and committed one by one.
    one_by_one_before: Lsn,
    committed_at: Instant,
}

impl Applier<'_> {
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
                true => overdue && self.feed.position() != self.pipeline.position,
                false => overdue || caught_up,
            };
            if due && !self.feed.is_in_transaction() && !self.pipeline.has_pending() {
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
                        if sink.push(txn, &event, ordinal, one_by_one)? {
                            deferred = Some((txn.lsn, txn.xid));
                        }
                    }
                    FeedItem::End(txn) => ended = Some((txn.lsn, txn.xid)),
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
                if self.pipeline.commit_soon || sink.buffered_bytes() >= BATCH_SIZE {
                    // A deferred constraint fails only here.
                    let committed = self.commit(sink).await;
                    committed.map_err(|halt| halt.in_transaction(lsn, xid))?;
                    sink.maintain(&mut self.feed, &mut self.pipeline).await?;
                }
            } else if sink.buffered_bytes() >= PIECE_SIZE {
                sink.flush(&mut self.pipeline).await?;
                self.pipeline.commit_soon = true;
            }
        }
        Ok(false)
    }

    async fn commit(&mut self, sink: &mut impl ApplySink) -> Result<()> {
        let statements = sink.take_statements(&self.pipeline)?;
        self.committed_at = Instant::now();
        self.pipeline.commit(statements, self.feed.progress()).await
    }
}
