//! Starting rounds, at a bounded rate, and bringing the feed to their positions.

use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};
use tokio::time::{Instant, sleep, sleep_until};

use super::publish::publish;
use super::queue::Turn;
use super::round::{CopyRound, RoundResult};
use crate::targets::feed::Feed;
use crate::targets::halt::{Halt, Result, Retries};
use crate::targets::postgres::layout::MirrorLayout;
use crate::targets::postgres::pipeline::{OwnedTask, Pipeline};
use crate::targets::postgres::stored::TableState;
use crate::targets::status::Copying;
use crate::targets::worker::Worker;
use crate::wal::{Lsn, Oid};

const SHORTEST_PAUSE: Duration = Duration::from_millis(200);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// A table is not copied again for this many times as long as its copy took, nor for `SHORTEST_REST`.
const REST_FACTOR: u32 = 4;
const SHORTEST_REST: Duration = Duration::from_secs(1);

pub struct Copier<'a> {
    worker: &'a Worker,
    pace: &'a mut CopyPace,
    phase: CopyPhase,
    /// It is kept from a copy's first round until its tables are published.
    turn: Option<Turn>,
    /// The pause before the next round.
    pause: Duration,
    /// When the first round of the present copy began.
    started: Instant,
    retries: Retries,
}

/// When each table that was copied may be copied again. It outlasts a failed attempt.
#[derive(Default)]
pub struct CopyPace(FxHashMap<Oid, Instant>);

enum CopyPhase {
    /// With a time, tables rest until then.
    Idle(Option<Instant>),
    Queued(OwnedTask<Turn>),
    Running(OwnedTask<Result<RoundResult>>),
    Ended(Result<RoundResult>),
    /// The feed is on its way to the snapshot.
    Ready(RoundResult),
}

impl<'a> Copier<'a> {
    pub fn new(worker: &'a Worker, pace: &'a mut CopyPace) -> Self {
        worker.status.send_modify(|status| status.copying = None);
        Self {
            worker,
            pace,
            phase: CopyPhase::Idle(None),
            turn: None,
            pause: Duration::ZERO,
            started: Instant::now(),
            retries: Retries::new(SHORTEST_PAUSE, LONGEST_PAUSE),
        }
    }

    /// Waits until [`Self::advance`] has something to do. Cancel-safe.
    pub async fn due(&mut self) {
        match &mut self.phase {
            CopyPhase::Queued(task) => {
                self.turn = Some(task.join().await);
                self.phase = CopyPhase::Idle(None);
            }
            CopyPhase::Running(task) => self.phase = CopyPhase::Ended(task.join().await),
            CopyPhase::Idle(Some(rested)) => {
                sleep_until(*rested).await;
                self.phase = CopyPhase::Idle(None);
            }
            _ => std::future::pending().await,
        }
    }

    /// Takes the next steps, and returns whether tables have become consistent.
    pub async fn advance(
        &mut self,
        layout: &mut MirrorLayout,
        feed: &mut Feed<'_>,
        pipeline: &mut Pipeline<'_>,
    ) -> Result<bool> {
        let (position, mut published) = (feed.position(), false);
        loop {
            self.phase = match std::mem::replace(&mut self.phase, CopyPhase::Idle(None)) {
                CopyPhase::Idle(_) => {
                    let now = Instant::now();
                    self.pace.0.retain(|_, rested| *rested > now);
                    let waiting = || {
                        layout
                            .tables
                            .values()
                            .filter(|it| it.state == TableState::Copying)
                    };
                    let rested = waiting().map(|it| self.pace.0.get(&it.oid).copied()).min();
                    if layout.listed && rested != Some(None) {
                        let copying = rested.map(|_| Copying {
                            tables: waiting().count(),
                            ..Copying::default()
                        });
                        self.worker.status.send_if_modified(|it| {
                            std::mem::replace(&mut it.copying, copying.clone()) != copying
                        });
                        (self.phase, self.turn) = (CopyPhase::Idle(rested.flatten()), None);
                        return Ok(published);
                    }
                    if let (Some(turns), None) = (layout.config.copy_turns.clone(), &self.turn) {
                        let round = self.round(layout, position.lsn, None);
                        let pause = std::mem::take(&mut self.pause);
                        self.phase = CopyPhase::Queued(OwnedTask::spawn(async move {
                            sleep(pause).await;
                            round.turn(turns).await
                        }));
                        return Ok(published);
                    }
                    // With no table to stream, nothing is gained by going on.
                    let streams = layout
                        .tables
                        .values()
                        .any(|it| it.state == TableState::Consistent);
                    self.started = now + self.pause;
                    self.start(layout, feed, None, !streams && self.pause.is_zero())
                }
                CopyPhase::Ended(Err(Halt::Waiting(reason))) => {
                    (self.pause, self.turn) = (self.retries.failed(reason.clone()), None);
                    (self.worker.status).send_modify(|status| {
                        status.copying.get_or_insert_default().waiting = Some(reason);
                    });
                    feed.set_limit(Lsn::MAX);
                    CopyPhase::Idle(None)
                }
                CopyPhase::Ended(Err(halt)) => return Err(halt),
                CopyPhase::Ended(Ok(copied)) if copied.position.timeline != position.timeline => {
                    return Err(Halt::Retry);
                }
                CopyPhase::Ended(Ok(copied)) if copied.position.lsn < position.lsn => {
                    self.pause = Duration::ZERO;
                    self.retries.reset();
                    let staged = copied.tables.iter().map(|it| it.definition.oid);
                    self.start(layout, feed, Some(staged.collect()), true)
                }
                CopyPhase::Ended(Ok(copied)) => {
                    feed.set_limit(copied.position.lsn);
                    CopyPhase::Ready(copied)
                }
                CopyPhase::Ready(copied) if position.lsn >= copied.position.lsn => {
                    let replaced = publish(&copied, feed.progress(), layout, pipeline).await?;
                    let rested =
                        Instant::now() + (self.started.elapsed() * REST_FACTOR).max(SHORTEST_REST);
                    self.pace
                        .0
                        .extend(replaced.into_iter().map(|oid| (oid, rested)));
                    feed.set_limit(Lsn::MAX);
                    self.pause = if copied.is_overtaken {
                        SHORTEST_PAUSE
                    } else {
                        Duration::ZERO
                    };
                    self.retries.reset();
                    (published, self.turn) = (true, None);
                    CopyPhase::Idle(None)
                }
                waiting => {
                    self.phase = waiting;
                    return Ok(published);
                }
            };
        }
    }

    /// Starts a round, for `only` these tables if given. With `pause_feed`, the feed waits for it.
    fn start(
        &self,
        layout: &MirrorLayout,
        feed: &mut Feed,
        only: Option<FxHashSet<Oid>>,
        pause_feed: bool,
    ) -> CopyPhase {
        let from = feed.position().lsn;
        feed.set_limit(if pause_feed { from } else { Lsn::MAX });
        let (round, pause) = (self.round(layout, from, only), self.pause);
        CopyPhase::Running(OwnedTask::spawn(async move {
            sleep(pause).await;
            round.run().await
        }))
    }

    /// Prepares a round, and shows the target as copying.
    fn round(&self, layout: &MirrorLayout, from: Lsn, only: Option<FxHashSet<Oid>>) -> CopyRound {
        (self.worker.status).send_modify(|status| _ = status.copying.get_or_insert_default());
        CopyRound {
            source: self.worker.source.clone(),
            database: self.worker.config.database.clone(),
            layout: layout.clone(),
            status: self.worker.status.clone(),
            from,
            resting: self.pace.0.keys().copied().collect(),
            only,
        }
    }
}
