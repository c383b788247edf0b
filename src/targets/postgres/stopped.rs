//! A mirror's tables that do not stream: showing them, keeping the log for them, and getting them
//! going where no operator is needed.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tracing::{info, warn};

use super::layout::{Assessment, MirrorLayout};
use super::mapping::TableMapping;
use super::pipeline::{BatchStatements, Pipeline};
use super::stored::TableState;
use crate::targets::halt::{Halt, Result};
use crate::targets::worker::{FeedProgress, Worker};
use crate::text::one_line;
use crate::wal::{Lsn, Oid};

const REVIEW_INTERVAL: Duration = Duration::from_secs(1);
/// The log that stopped tables hold takes no more than this part of `max_size`.
const LOG_SHARE: u64 = 4;

#[derive(Default)]
pub struct StoppedTables {
    /// Those that are stopped, or that are to resume.
    tables: Vec<Oid>,
    reviewed: Option<Instant>,
}

impl StoppedTables {
    /// All that the feed has delivered, up to `at`, must be committed or in flight.
    pub async fn review(
        &mut self,
        worker: &Worker,
        layout: &mut MirrorLayout,
        at: FeedProgress,
        pipeline: &mut Pipeline<'_>,
    ) -> Result<()> {
        if self
            .reviewed
            .is_some_and(|it| it.elapsed() >= REVIEW_INTERVAL)
        {
            for &oid in &self.tables {
                review_table(oid, worker, layout, pipeline).await?;
            }
            if pipeline.is_open() {
                layout.settle(pipeline).await?;
                pipeline.commit(BatchStatements::default(), at).await?;
            }
            self.reviewed = None;
        }
        report_stale(worker, layout);
        if std::mem::take(&mut layout.changed) {
            let halted = layout
                .tables
                .values()
                .filter(|it| matches!(it.state, TableState::Stopped | TableState::Resuming));
            self.tables = halted.map(|it| it.oid).collect();
            retain_log(worker, layout.tables.values());
        }
        if !self.tables.is_empty() {
            self.reviewed.get_or_insert_with(Instant::now);
        }
        Ok(())
    }
}

/// Has the slot keep the log for the tables that will go on from there.
pub fn retain_log<'a>(worker: &Worker, tables: impl Iterator<Item = &'a TableMapping>) {
    let oldest = tables.filter_map(|it| it.resume_at).min();
    worker.state().retained = oldest.unwrap_or(Lsn::MAX);
}

/// Shows the tables that are stopped or stale, if a mapping has changed.
pub fn report_stale(worker: &Worker, layout: &MirrorLayout) {
    if !layout.changed {
        return;
    }
    let is_stale = |it: &&TableMapping| match it.state {
        TableState::Copying | TableState::Resuming => true,
        // It is not logged at the source.
        TableState::Stale => layout.scope.selects(it.oid, &it.lineage),
        TableState::Consistent | TableState::Stopped | TableState::Dropped => false,
    };
    let stale = layout
        .tables
        .values()
        .filter(is_stale)
        .filter(|it| it.details.holds_rows);
    let mut stale: Vec<_> = stale.map(|it| one_line(it.name())).collect();
    let mut stopped: Vec<_> = layout
        .tables
        .values()
        .filter_map(TableMapping::stopped)
        .collect();
    stale.sort();
    stopped.sort_by(|a, b| a.table.cmp(&b.table));
    // As in `waltee.checks`, a difference goes with the rows that had it.
    let is_outdated = |oid: &Oid, differences: u64| {
        (layout.tables.get(oid)).is_some_and(|it| {
            !it.state.is_followed() || it.state == TableState::Copying && differences > 0
        })
    };
    worker.status.send_modify(|status| {
        (status.stale_tables, status.stopped_tables) = (stale, stopped);
        Arc::make_mut(&mut status.checks).retain(|oid, it| !is_outdated(oid, it.differences));
    });
}

async fn review_table(
    oid: Oid,
    worker: &Worker,
    layout: &mut MirrorLayout,
    pipeline: &mut Pipeline<'_>,
) -> Result<()> {
    let Some(table) = layout.mapping(oid).cloned() else {
        return Ok(());
    };
    let source = &worker.source;
    let holds_too_much = |from| {
        source
            .max_size
            .is_some_and(|it| source.log.size_from(from) > it / LOG_SHARE)
    };
    match table.resume_at {
        // The next attempt replays it, now that the others have passed what was skipped.
        Some(from) if table.state == TableState::Resuming && from <= pipeline.position.lsn => {
            pipeline.drain().await?;
            Err(Halt::Retry)
        }
        Some(from) if layout.has_standby && holds_too_much(from) => {
            warn!(
                "the log is no longer kept for the stopped table {}, which will go on by a copy",
                table.name()
            );
            layout.edit(pipeline).await?.release_log(oid).await
        }
        None => review_conflict(&table, layout, pipeline).await,
        _ => Ok(()),
    }
}

/// Has a table copied that was stopped by a conflict, if that has ended.
pub async fn review_conflict(
    table: &TableMapping,
    layout: &mut MirrorLayout,
    pipeline: &mut Pipeline<'_>,
) -> Result<()> {
    if !table.is_in_conflict() {
        return Ok(());
    }
    if let Assessment::Conflict(_) = layout
        .inspect(pipeline.session().await?)
        .assess(table)
        .await?
    {
        return Ok(());
    }
    info!(
        "table {} fits the target again, and is copied",
        table.name()
    );
    layout
        .edit(pipeline)
        .await?
        .set_state(table.oid, TableState::Copying)
        .await
}
