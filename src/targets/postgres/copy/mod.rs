//! Copying tables from the standby.
//!
//! A *round* takes one exact snapshot, and brings a staging table at the target up to it for each
//! table that is wanted. When the feed has come to the snapshot's position, the staged rows replace
//! the source's in one transaction, and the table streams from there.
//!
//! The other tables stream during a round, and so may pass its position. Then the feed waits for
//! a second round, which moves only the rows that have changed. That is also how a round goes on
//! from one that a crash has cut off.

mod chunk;
mod listing;
mod round;

use std::time::Duration;

use rustc_hash::FxHashSet;
use tracing::{info, warn};

use self::round::{Copied, Round, Staged};
use super::layout::{Arrival, Layout, relation};
use super::ledger::TableState;
use super::pipeline::{Pipeline, Task, Work};
use crate::apply::{Session, list, literal, quote};
use crate::targets::{Feed, Halt, Worker};
use crate::wal::{Lsn, Oid};

/// So many tables are published in one transaction, which has a bounded number of locks.
const GROUP: usize = 200;
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

pub struct Copier<'a> {
    worker: &'a Worker,
    phase: Phase,
    /// Before the next round, after one that failed.
    pause: Duration,
    /// The last failure that was logged.
    told: String,
}

enum Phase {
    Idle,
    Running(Task<Result<Copied, Halt>>),
    Ended(Result<Copied, Halt>),
    /// The feed is on its way to the snapshot.
    Ready(Copied),
}

impl<'a> Copier<'a> {
    pub fn new(worker: &'a Worker) -> Self {
        worker.status.send_modify(|status| status.copying = None);
        Self {
            worker,
            phase: Phase::Idle,
            pause: Duration::ZERO,
            told: String::new(),
        }
    }

    /// Waits until a round has ended. Cancel-safe.
    pub async fn stirred(&mut self) {
        match &mut self.phase {
            Phase::Running(task) => self.phase = Phase::Ended(task.join().await),
            _ => std::future::pending().await,
        }
    }

    /// Takes the next steps, and tells whether tables have become consistent.
    pub async fn tend(
        &mut self,
        layout: &mut Layout<'_>,
        feed: &mut Feed<'_>,
        pipeline: &mut Pipeline<'_>,
    ) -> Result<bool, Halt> {
        let (position, mut published) = (feed.position(), false);
        loop {
            self.phase = match std::mem::replace(&mut self.phase, Phase::Idle) {
                Phase::Idle => {
                    let waiting = |it: &super::ledger::Mapping| it.state == TableState::Copying;
                    if layout.listed && !layout.tables.values().any(waiting) {
                        return Ok(published);
                    }
                    // With no table to stream, nothing is gained by going on.
                    let streams = layout.tables.keys().any(|&oid| layout.is_consistent(oid));
                    self.start(layout, feed, None, !streams && self.pause.is_zero())
                }
                Phase::Ended(Err(Halt::Waiting(reason))) => {
                    if self.told != reason {
                        warn!("{reason} (retrying)");
                        self.told.clone_from(&reason);
                    }
                    (self.worker.status).send_modify(|status| {
                        status.copying.get_or_insert_default().waiting = Some(reason);
                    });
                    self.pause = (self.pause * 2).clamp(LONGEST_PAUSE / 50, LONGEST_PAUSE);
                    feed.pause_at(Lsn::MAX);
                    Phase::Idle
                }
                Phase::Ended(Err(halt)) => return Err(halt),
                Phase::Ended(Ok(copied)) if copied.position.timeline != position.timeline => {
                    return Err(Halt::Again);
                }
                Phase::Ended(Ok(copied)) if copied.position.lsn < position.lsn => {
                    self.pause = Duration::ZERO;
                    let staged = copied.tables.iter().map(|it| it.definition.oid);
                    self.start(layout, feed, Some(staged.collect()), true)
                }
                Phase::Ended(Ok(copied)) => {
                    feed.pause_at(copied.position.lsn);
                    Phase::Ready(copied)
                }
                Phase::Ready(copied) if position.lsn >= copied.position.lsn => {
                    publish(&Copied { position, ..copied }, layout, pipeline).await?;
                    (self.worker.status).send_modify(|status| status.copying = None);
                    feed.pause_at(Lsn::MAX);
                    self.pause = match copied.complete {
                        true => Duration::ZERO,
                        false => LONGEST_PAUSE / 50,
                    };
                    published = true;
                    Phase::Idle
                }
                waiting => {
                    self.phase = waiting;
                    return Ok(published);
                }
            };
        }
    }

    /// Starts a round, for `only` these tables if given. With `hold`, the feed waits for it.
    fn start(
        &self,
        layout: &Layout,
        feed: &mut Feed,
        only: Option<FxHashSet<Oid>>,
        hold: bool,
    ) -> Phase {
        let from = feed.position().lsn;
        feed.pause_at(if hold { from } else { Lsn::MAX });
        let in_state = |state| {
            let tables = layout.tables.values().filter(move |it| it.state == state);
            tables.map(|it| it.oid).collect()
        };
        let round = Round {
            source: self.worker.source.clone(),
            database: self.worker.config.database.clone(),
            config: layout.config.clone(),
            ledger: layout.ledger.clone(),
            scope: layout.scope.clone(),
            status: self.worker.status.clone(),
            from,
            consistent: in_state(TableState::Consistent),
            waiting: in_state(TableState::Copying),
            strangers: layout.copies_all(),
            only,
        };
        (self.worker.status).send_modify(|status| _ = status.copying.get_or_insert_default());
        let pause = self.pause;
        Phase::Running(Task::spawn(async move {
            tokio::time::sleep(pause).await;
            round.run().await
        }))
    }
}

/// The feed stands at the snapshot's position.
async fn publish(
    copied: &Copied,
    layout: &mut Layout<'_>,
    pipeline: &mut Pipeline<'_>,
) -> Result<(), Halt> {
    let commit = async |pipeline: &mut Pipeline<'_>| {
        pipeline
            .commit(Work::default(), copied.position, None)
            .await
    };
    let blame = |staged: &Staged| {
        let (schema, name) = &staged.definition.lineage[0];
        let table = format!("{schema}.{name}");
        |halt: Halt| halt.in_table(table)
    };
    for group in copied.tables.chunks(GROUP) {
        // One that was created since the round began has come through the feed.
        let wanted = group
            .iter()
            .filter(|it| !layout.is_consistent(it.definition.oid));
        let wanted: Vec<_> = wanted.collect();
        // The DDL commits first, so that its locks are not held while the rows are written.
        let session = Layout::lock(pipeline).await?;
        for staged in &wanted {
            let received = layout.receive(session, &staged.definition, Arrival::Copied);
            received.await.map_err(blame(staged))?;
        }
        layout.close(pipeline).await?;
        commit(pipeline).await?;

        let session = pipeline.transaction().await?;
        for staged in &wanted {
            fill(session, layout, staged).await.map_err(blame(staged))?;
        }
        for staged in group {
            chunk::discard(session, staged.id).await?;
        }
        commit(pipeline).await?;

        // The rows that were replaced may have stood in the way of a primary key.
        let session = Layout::lock(pipeline).await?;
        for table in wanted
            .iter()
            .filter_map(|it| layout.followed(it.definition.oid))
        {
            layout.settle_key(session, table).await?;
        }
        commit(pipeline).await?;
    }
    let session = pipeline.transaction().await?;
    for &oid in &copied.vanished {
        if layout.followed(oid).is_some() {
            layout.set_state(session, oid, TableState::Stale).await?;
        }
    }
    if copied.complete {
        layout.mark_listed(session).await?;
    }
    commit(pipeline).await?;
    if !copied.tables.is_empty() {
        let (count, lsn) = (copied.tables.len(), copied.position.lsn);
        info!("the copy is consistent at {lsn} (tables: {count})");
    }
    Ok(())
}

/// Replaces the source's rows with the staged ones.
async fn fill(session: &Session, layout: &mut Layout<'_>, staged: &Staged) -> Result<(), Halt> {
    let Some(table) = layout.followed(staged.definition.oid) else {
        return Ok(());
    };
    let there = relation(session, &table.place).await?;
    let mut pairs = Vec::from_iter(
        layout
            .tag()
            .map(|(name, value)| (quote(name), literal(value))),
    );
    for (number, field) in staged.definition.fields.iter().enumerate() {
        let column = there.needs(table.columns.get(&field.name).unwrap_or(&field.name))?;
        if !column.generated {
            pairs.push((quote(&column.name), format!("c{number}::{}", column.bare)));
        }
    }
    let (names, values): (Vec<_>, Vec<_>) = pairs.into_iter().unzip();
    let names = match list(names) {
        none if none.is_empty() => none,
        names => format!("({names})"),
    };
    layout.clear(session, &table.place).await?;
    let (into, values, stage) = (there.quoted(), list(values), chunk::stage(staged.id));
    let sql =
        format!("INSERT INTO {into} {names} OVERRIDING SYSTEM VALUE SELECT {values} FROM {stage}");
    session.script(&sql).await?;
    (layout.set_state(session, staged.definition.oid, TableState::Consistent)).await
}
