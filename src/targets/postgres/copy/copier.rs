//! Starting rounds, and putting what they have staged in place.

use std::time::Duration;

use rustc_hash::FxHashSet;
use tracing::info;

use super::chunk;
use super::round::{CopyRound, RoundResult, StagedTable};
use crate::apply::literal;
use crate::names::Position;
use crate::targets::feed::Feed;
use crate::targets::halt::{Halt, Result, Retries};
use crate::targets::postgres::layout::{Arrival, LayoutEditor, MirrorLayout, require_table};
use crate::targets::postgres::pipeline::{BatchStatements, OwnedTask, Pipeline};
use crate::targets::postgres::stored::TableState;
use crate::targets::worker::{FeedProgress, Worker};
use crate::wal::{Lsn, Oid};

/// This many tables are published in one transaction, which has a bounded number of locks.
const GROUP: usize = 200;
const SHORTEST_PAUSE: Duration = Duration::from_millis(200);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

pub struct Copier<'a> {
    worker: &'a Worker,
    phase: CopyPhase,
    /// The pause before the next round.
    pause: Duration,
    retries: Retries,
}

enum CopyPhase {
    Idle,
    Running(OwnedTask<Result<RoundResult>>),
    Ended(Result<RoundResult>),
    /// The feed is on its way to the snapshot.
    Ready(RoundResult),
}

impl<'a> Copier<'a> {
    pub fn new(worker: &'a Worker) -> Self {
        worker.status.send_modify(|status| status.copying = None);
        Self {
            worker,
            phase: CopyPhase::Idle,
            pause: Duration::ZERO,
            retries: Retries::new(SHORTEST_PAUSE, LONGEST_PAUSE),
        }
    }

    /// Waits until a round has ended. Cancel-safe.
    pub async fn round_ended(&mut self) {
        match &mut self.phase {
            CopyPhase::Running(task) => self.phase = CopyPhase::Ended(task.join().await),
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
            self.phase = match std::mem::replace(&mut self.phase, CopyPhase::Idle) {
                CopyPhase::Idle => {
                    let any = |state| layout.tables.values().any(|it| it.state == state);
                    if layout.listed && !any(TableState::Copying) {
                        return Ok(published);
                    }
                    // With no table to stream, nothing is gained by going on.
                    let streams = any(TableState::Consistent);
                    self.start(layout, feed, None, !streams && self.pause.is_zero())
                }
                CopyPhase::Ended(Err(Halt::Waiting(reason))) => {
                    self.pause = self.retries.failed(reason.clone());
                    (self.worker.status).send_modify(|status| {
                        status.copying.get_or_insert_default().waiting = Some(reason);
                    });
                    feed.set_limit(Lsn::MAX);
                    CopyPhase::Idle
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
                    publish(&copied, feed.progress(), layout, pipeline).await?;
                    (self.worker.status).send_modify(|status| status.copying = None);
                    feed.set_limit(Lsn::MAX);
                    self.pause = match copied.complete {
                        true => Duration::ZERO,
                        false => SHORTEST_PAUSE,
                    };
                    self.retries.reset();
                    published = true;
                    CopyPhase::Idle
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
        let round = CopyRound {
            source: self.worker.source.clone(),
            database: self.worker.config.database.clone(),
            layout: layout.clone(),
            status: self.worker.status.clone(),
            from,
            only,
        };
        (self.worker.status).send_modify(|status| _ = status.copying.get_or_insert_default());
        let pause = self.pause;
        CopyPhase::Running(OwnedTask::spawn(async move {
            tokio::time::sleep(pause).await;
            round.run().await
        }))
    }
}

/// Puts the staged rows in place. The feed must stand at the snapshot's position.
async fn publish(
    copied: &RoundResult,
    at: FeedProgress,
    layout: &mut MirrorLayout,
    pipeline: &mut Pipeline<'_>,
) -> Result<()> {
    layout.scope.at = Position::before(at.position.lsn);
    let in_table = |halt: Halt, staged: &StagedTable| {
        let (schema, name) = &staged.definition.lineage[0];
        halt.in_table(format!("{schema}.{name}"))
    };
    for group in copied.tables.chunks(GROUP) {
        // One that was created since the round began has come through the feed.
        let is_wanted = |it: &&StagedTable| layout.consistent_mapping(it.definition.oid).is_none();
        let wanted: Vec<_> = group.iter().filter(is_wanted).collect();
        // The DDL commits first, so that its locks are not held while the rows are written.
        let prepared = layout.alter(pipeline, async |editor| {
            for staged in &wanted {
                let followed = editor.follow_table(&staged.definition, Arrival::Copied);
                followed.await.map_err(|halt| in_table(halt, staged))?;
            }
            Ok(())
        });
        prepared.await?;
        pipeline.commit(BatchStatements::default(), at).await?;

        let mut editor = layout.edit(pipeline).await?;
        for staged in &wanted {
            let replaced = replace_rows(&mut editor, staged).await;
            replaced.map_err(|halt| in_table(halt, staged))?;
        }
        for staged in group {
            chunk::discard(editor.session, staged.id).await?;
        }
        pipeline.commit(BatchStatements::default(), at).await?;

        // The rows that were replaced may have stood in the way of a primary key.
        let indexed = layout.alter(pipeline, async |editor| {
            for table in (wanted.iter()).filter_map(|it| editor.mapping(it.definition.oid)) {
                editor.update_indexes(table).await?;
            }
            Ok(())
        });
        indexed.await?;
        pipeline.commit(BatchStatements::default(), at).await?;
    }
    let mut editor = layout.edit(pipeline).await?;
    for &oid in &copied.vanished {
        editor.set_state(oid, TableState::Stale).await?;
    }
    if copied.complete {
        editor.mark_listed().await?;
    }
    pipeline.commit(BatchStatements::default(), at).await?;
    if !copied.tables.is_empty() {
        let (count, lsn) = (copied.tables.len(), at.position.lsn);
        info!("the copy is consistent at {lsn} (tables: {count})");
    }
    Ok(())
}

/// Replaces the source's rows with the staged ones.
async fn replace_rows(editor: &mut LayoutEditor<'_>, staged: &StagedTable) -> Result<()> {
    let Some(table) = editor.mapping(staged.definition.oid) else {
        return Ok(());
    };
    let target = require_table(editor.session, &table.target).await?;
    let mut values = Vec::new();
    if let Some((name, value)) = editor.source_column() {
        values.push((target.require(name)?, literal(value)));
    }
    for (number, it) in staged.definition.columns.iter().enumerate() {
        let column = target.require(table.columns.get(&it.name).unwrap_or(&it.name))?;
        values.push((column, format!("c{number}::{}", column.cast_type)));
    }
    editor
        .delete_own_rows(editor.session, &table.target)
        .await?;
    let sql = target.insert_select(values, &chunk::stage(staged.id));
    editor.session.script(&sql).await?;
    editor.set_state(table.oid, TableState::Consistent).await
}
