//! The loop that takes the feed to the target.
//!
//! Source transactions are gathered for as long as the target is busy, and go to it together. If
//! that fails, the same stretch is done again change by change. That either succeeds, where only
//! the order mattered, or fails at the very row, with all transactions before it committed.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use tokio::time::sleep;
use tracing::info;

use super::history::History;
use super::ledger::{self, Ledger};
use super::mirror::Mirror;
use super::pipeline::{Pipeline, Work};
use super::{Mode, PostgresConfig};
use crate::apply::Session;
use crate::change::{Event, Transaction};
use crate::targets::filter::Audience;
use crate::targets::{Feed, Halt, Item, Worker};
use crate::wal::{Lsn, Timestamp};

/// What is gathered goes to the target at the first commit after this many bytes.
const BATCH_SIZE: usize = 2 << 20;
/// A larger transaction goes in pieces, within one transaction at the target.
const PIECE_SIZE: usize = 2 * BATCH_SIZE;
/// So many entries of the log are read between two looks at everything else.
const STRIDE: usize = 1 << 14;
/// How often the position is written while no change comes with it.
const TICK: Duration = Duration::from_secs(1);
/// So many runs in a row may end in a deadlock before they go change by change.
const MOST_COLLISIONS: u32 = 2;
/// So many runs in a row may fail, each in another way.
const MOST_RUNS: u32 = 8;

/// What becomes of the events.
pub trait Sink {
    /// Takes an event into what is gathered, or keeps it for [`Self::settle`] and gives `true`.
    /// When it is to be `careful`, it gathers nothing.
    fn take(
        &mut self,
        txn: &Transaction,
        event: &Event,
        ordinal: u64,
        careful: bool,
    ) -> Result<bool, Halt>;

    /// Deals with the event that was kept. Gives `true` if the transaction at the target should
    /// end with the source's, because it now keeps others waiting.
    async fn settle(&mut self, pipeline: &mut Pipeline<'_>) -> Result<bool, Halt>;

    /// The bytes that are gathered.
    fn size(&self) -> usize;

    fn drain(&mut self, pipeline: &Pipeline) -> Result<Work, Halt>;

    /// Does what else is due. All that the feed has delivered is committed or in flight.
    async fn tend(&mut self, _: &mut Feed<'_>, _: &mut Pipeline<'_>) -> Result<(), Halt> {
        Ok(())
    }

    /// Waits until there is something to tend. Cancel-safe.
    async fn stirred(&mut self) {
        std::future::pending().await
    }
}

pub async fn run(worker: &Worker, config: &PostgresConfig) -> Result<Infallible, Halt> {
    let (mut careful_before, mut last_stop, mut collisions) = (Lsn::ZERO, None, 0);
    loop {
        let (started, mut reached) = (worker.confirmed(), Lsn::ZERO);
        let Err(halt) = attempt(worker, config, careful_before, &mut reached).await;
        if worker.confirmed() != started {
            (last_stop, collisions) = (None, 0);
        }
        match halt {
            // A stop is believed when it comes twice, since another source's DDL may cause one.
            Halt::Stopped(stop) if last_stop.as_ref() != Some(&stop) && collisions < MOST_RUNS => {
                if last_stop.is_none() && careful_before < reached {
                    info!(
                        "going change by change up to {reached}, after: {}",
                        stop.cause
                    );
                }
                (careful_before, last_stop) = (careful_before.max(reached), Some(stop));
            }
            Halt::Again if collisions < MOST_COLLISIONS => {}
            Halt::Again if careful_before < reached => careful_before = reached,
            _ => return Err(halt),
        }
        collisions += 1;
    }
}

/// `reached` is left after the last unit that may be to blame.
async fn attempt(
    worker: &Worker,
    config: &PostgresConfig,
    careful_before: Lsn,
    reached: &mut Lsn,
) -> Result<Infallible, Halt> {
    let session = Session::open(&config.conninfo).await?;
    ledger::install(&session).await?;
    let opening = Ledger::of(worker).open(&session, worker, config).await?;
    let audience = match config.mode {
        Mode::Mirror => Audience::Mirror,
        Mode::History(_) => Audience::Reader,
    };
    let mut applier = Applier {
        feed: Feed::open_for(worker, opening.position, audience).await?,
        pipeline: Pipeline::new(worker, config, session, &opening).await?,
        careful_before,
        time: None,
        pressing: false,
        written: Instant::now(),
    };
    let outcome = async {
        let pipeline = &mut applier.pipeline;
        match &config.mode {
            Mode::Mirror => {
                let sink = Mirror::open(worker, config, opening, pipeline).await?;
                applier.run(sink).await
            }
            Mode::History(table) => {
                let sink = History::open(worker, table, pipeline).await?;
                applier.run(sink).await
            }
        }
    };
    let outcome = outcome.await;
    *reached = (applier.pipeline.failed).unwrap_or(Lsn(applier.feed.position().lsn.0 + 1));
    outcome
}

struct Applier<'a> {
    feed: Feed<'a>,
    pipeline: Pipeline<'a>,
    careful_before: Lsn,
    /// Of the last transaction, if there was one since the last commit.
    time: Option<Timestamp>,
    /// The commit is due when the source's transaction ends.
    pressing: bool,
    written: Instant,
}

impl Applier<'_> {
    async fn run(&mut self, mut sink: impl Sink) -> Result<Infallible, Halt> {
        // What the start has written commits, with the position at which the feed has opened.
        self.commit(&mut sink).await?;
        loop {
            if self.is_at_rest(&sink) {
                sink.tend(&mut self.feed, &mut self.pipeline).await?;
            }
            let caught_up = self.read(&mut sink).await?;
            let moved = self.feed.position() != self.pipeline.position;
            let due = match self.is_at_rest(&sink) {
                true => moved && self.written.elapsed() >= TICK,
                false => caught_up || self.written.elapsed() >= TICK,
            };
            if due && !self.feed.is_in_unit() && !self.pipeline.is_flying() {
                self.commit(&mut sink).await?;
            }
            if caught_up && self.is_at_rest(&sink) {
                let limit = self.feed.limit();
                sink.tend(&mut self.feed, &mut self.pipeline).await?;
                if self.feed.limit() != limit {
                    continue;
                }
            }
            let idle = caught_up && !self.pipeline.is_flying();
            tokio::select! {
                biased;
                landed = self.pipeline.land() => landed?,
                () = sink.stirred() => {}
                more = self.feed.wait(), if idle => more?,
                () = tokio::task::yield_now(), if !caught_up => {}
                () = sleep(TICK) => {}
            }
            self.pipeline.tidy()?;
        }
    }

    fn is_at_rest(&self, sink: &impl Sink) -> bool {
        !self.feed.is_in_unit() && !self.pipeline.is_open() && sink.size() == 0
    }

    /// Reads on for a while, and tells whether the feed has run dry.
    async fn read(&mut self, sink: &mut impl Sink) -> Result<bool, Halt> {
        for _ in 0..STRIDE {
            let (mut kept, mut ended) = (None, None);
            let more = self.feed.step(|item| {
                match item {
                    Item::Event(txn, event, ordinal) => {
                        let careful = txn.lsn < self.careful_before;
                        self.pressing |= careful;
                        if sink.take(txn, &event, ordinal, careful)? {
                            kept = Some((txn.lsn, txn.xid));
                        }
                    }
                    Item::End(txn) => ended = Some((txn.lsn, txn.xid, txn.time)),
                }
                Ok(())
            })?;
            if !more {
                return Ok(true);
            }
            if let Some((lsn, xid)) = kept {
                let settled = sink.settle(&mut self.pipeline).await;
                self.pressing |= settled.map_err(|halt| halt.in_unit(lsn, xid))?;
            }
            if let Some((lsn, xid, time)) = ended {
                self.time = Some(time);
                if self.pressing || sink.size() >= BATCH_SIZE {
                    // A deferred constraint fails only now.
                    let committed = self.commit(sink).await;
                    committed.map_err(|halt| halt.in_unit(lsn, xid))?;
                    sink.tend(&mut self.feed, &mut self.pipeline).await?;
                }
            } else if sink.size() >= PIECE_SIZE {
                let work = sink.drain(&self.pipeline)?;
                self.pipeline.perform(work).await?;
                self.pressing = true;
            }
        }
        Ok(false)
    }

    async fn commit(&mut self, sink: &mut impl Sink) -> Result<(), Halt> {
        let work = sink.drain(&self.pipeline)?;
        (self.pressing, self.written) = (false, Instant::now());
        let (position, time) = (self.feed.position(), self.time.take());
        self.pipeline.commit(work, position, time).await
    }
}
