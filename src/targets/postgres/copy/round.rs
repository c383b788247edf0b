//! One snapshot, shared by several connections, and the staging tables brought up to it.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use futures_util::future::{join_all, try_join_all};
use rustc_hash::{FxHashMap, FxHashSet};
use tokio::sync::watch;
use tracing::info;

use super::chunk::{self, CopyChunk, PAGES};
use crate::apply::{ApplySession, transfer_encoding};
use crate::names::Position;
use crate::targets::halt::{Halt, Result};
use crate::targets::postgres::layout::MirrorLayout;
use crate::targets::postgres::scope::ScopedTable;
use crate::targets::postgres::stage::Stage;
use crate::targets::postgres::standby::{self, CopyPlan, CopyReader, CopyReaders};
use crate::targets::postgres::stored::TableState;
use crate::targets::slot::FeedPosition;
use crate::targets::status::Copying;
use crate::targets::{TargetSource, TargetStatus};
use crate::wal::{Lsn, Oid, PAGE_SIZE, Timeline};

pub struct CopyRound {
    pub source: Arc<TargetSource>,
    pub database: String,
    /// The mappings as they were when the round began.
    pub layout: MirrorLayout,
    pub status: watch::Sender<TargetStatus>,
    /// Where the feed stands.
    pub from: Lsn,
    /// The tables that were copied a short while ago.
    pub resting: FxHashSet<Oid>,
    /// In a second round, the tables that the first has staged.
    pub only: Option<FxHashSet<Oid>>,
}

pub struct RoundResult {
    pub position: FeedPosition,
    pub tables: Vec<StagedTable>,
    /// Whether DDL has kept a table from being read.
    pub is_overtaken: bool,
    /// All tables that the mirror is to have at that position.
    pub present: FxHashSet<Oid>,
}

pub struct StagedTable {
    pub stage: Stage,
    pub definition: ScopedTable,
}

impl CopyRound {
    pub async fn run(mut self) -> Result<RoundResult> {
        let mut readers = self.connect().await?;
        let target = self.layout.owner.open(&self.layout.config).await?;
        let position = readers.snapshot(&self.source, self.from).await?;
        self.layout.scope.at = Position::before(position.lsn);
        let (standbys, standby) = (&readers.0, &readers.0[0]);

        let mut listed = standby::tables(standby, &self.layout.scope).await?;
        let views = target.materialized_views().await?;
        listed.retain(|it| !views.contains(&it.lineage[0]));
        let present = listed.iter().map(|it| it.oid).collect();
        listed.retain(|it| self.wants(it.oid));
        let sql = "SELECT id FROM waltee.copies WHERE target = $1 AND source = $2 AND source_oid <> ALL ($3)";
        let keep: Vec<_> = listed.iter().map(|it| it.oid.0).collect();
        for unwanted in self.layout.owner.on(&target).query(sql, &[&keep]).await? {
            chunk::discard(&target, Stage(unwanted.get(0))).await?;
        }
        listed.retain(|it| {
            self.only
                .as_ref()
                .map_or(!self.resting.contains(&it.oid), |only| {
                    only.contains(&it.oid)
                })
        });

        let mut plans = Vec::new();
        for table in &listed {
            let plan = CopyPlan::new(table, standby, &self.layout.scope).await;
            plans.extend(plan.map_err(|halt| halt.stopping(table.oid, &table.lineage).in_copy())?);
        }
        let (mut stages, mut chunks) = (Vec::new(), Vec::new());
        for plan in &plans {
            stages.push(
                self.prepare(&target, plan, position.timeline, &mut chunks)
                    .await?,
            );
        }
        let overtaken = self.refresh(standbys, target, &chunks, plans.len()).await?;

        standby.script("COMMIT").await?;
        let mut tables = Vec::new();
        for (plan, stage) in plans.into_iter().zip(stages) {
            if !overtaken.contains(&plan.definition.oid) && plan.prints_as_planned(standby).await? {
                tables.push(StagedTable {
                    stage,
                    definition: plan.definition,
                });
            }
        }
        Ok(RoundResult {
            position,
            is_overtaken: tables.len() < listed.len(),
            tables,
            present,
        })
    }

    pub(super) fn wants(&self, table: Oid) -> bool {
        match self.layout.mapping(table) {
            Some(mapping) => mapping.state == TableState::Copying,
            None => self.layout.copies_all(),
        }
    }

    async fn connect(&self) -> Result<CopyReaders> {
        let Some(standby) = &self.source.standby else {
            let otherwise = match self
                .layout
                .tables
                .values()
                .any(|it| it.state == TableState::Copying)
            {
                false => ", or copy = false for a target that has the rows already",
                true => "",
            };
            return Err(Halt::waiting(format!(
                "tables must be copied, which takes a standby; set standby for the source{otherwise}"
            )));
        };
        CopyReaders::open(standby, &self.database, self.layout.config.workers).await
    }

    /// Finds or makes the staging table, and adds its chunks to `chunks`.
    async fn prepare<'a>(
        &self,
        target: &ApplySession,
        plan: &'a CopyPlan,
        timeline: Timeline,
        chunks: &mut Vec<CopyChunk<'a>>,
    ) -> Result<Stage> {
        let system = self.source.spool.cluster().system_id.0;
        let signature = format!("{system} {timeline} {} {}", self.database, plan.signature);
        let (state, oid) = (self.layout.owner.on(target), plan.definition.oid.0);
        target.script("BEGIN").await?;
        // The lock waits for the chunks that an earlier round has under way.
        let sql = "SELECT id, signature = $4 FROM waltee.copies \
            WHERE target = $1 AND source = $2 AND source_oid = $3 FOR UPDATE";
        let found = state.query(sql, &[&oid, &signature]).await?;
        let copy = match found.first().map(|row| (row.get(0), row.get(1))) {
            Some((copy, true)) => {
                let stage = Stage(copy);
                let sql = format!(
                    "LOCK {stage} IN SHARE MODE; CREATE INDEX IF NOT EXISTS stage_{copy}_rows ON {stage} (row_id)"
                );
                target.script(&sql).await.map(|()| copy)?
            }
            outdated => {
                if let Some((copy, _)) = outdated {
                    chunk::discard(target, Stage(copy)).await?;
                }
                let sql = "INSERT INTO waltee.copies VALUES (DEFAULT, $1, $2, $3, $4) RETURNING id";
                let made = state.query(sql, &[&oid, &signature]).await?;
                let copy = made.first().ok_or(Halt::Retry)?.get(0);
                Stage(copy).create(target, plan).await?;
                copy
            }
        };
        let sql = "SELECT number, digest FROM waltee.chunks WHERE copy = $1";
        let rows = target.query(sql, &[&copy]).await?;
        target.script("COMMIT").await?;
        let mut done: FxHashMap<i64, Vec<u8>> =
            rows.iter().map(|it| (it.get(0), it.get(1))).collect();
        if !done.is_empty() && self.only.is_none() {
            let (table, kept) = (&plan.table.name, done.len());
            info!("the copy of {table} goes on, with {kept} of its chunks kept");
        }
        let chunk = |number, digest| CopyChunk {
            plan,
            stage: Stage(copy),
            number,
            digest,
        };
        let count = plan.pages.div_ceil(PAGES) as i64;
        chunks.extend((0..count).map(|number| chunk(number, done.remove(&number))));
        // The table has shrunk since these were read.
        for (number, digest) in done {
            chunks.push(chunk(number, Some(digest)));
        }
        Ok(Stage(copy))
    }

    /// Returns the tables that DDL has kept from being read.
    async fn refresh(
        &self,
        standbys: &[CopyReader],
        target: ApplySession,
        chunks: &[CopyChunk<'_>],
        tables: usize,
    ) -> Result<Vec<Oid>> {
        let encoding = transfer_encoding(standbys[0].encoding().await?, target.encoding().await?);
        let size = |it: &CopyChunk| {
            let before = it.number.unsigned_abs().saturating_mul(PAGES);
            it.plan.pages.saturating_sub(before).min(PAGES) * PAGE_SIZE as u64
        };
        let staged = chunks.iter().filter(|it| it.digest.is_some());
        let progress = Copying {
            tables,
            done: staged.map(size).sum(),
            total: chunks.iter().map(size).sum(),
            ..Copying::default()
        };
        let (kept, started) = (progress.done, Instant::now());
        self.status
            .send_modify(|status| status.copying = Some(progress));
        let more = (1..standbys.len().min(chunks.len()))
            .map(|_| self.layout.owner.open(&self.layout.config));
        let mut targets = vec![target];
        targets.extend(join_all(more).await.into_iter().flatten());

        let next = &AtomicUsize::new(0);
        let mut copiers = Vec::new();
        for (standby, target) in standbys.iter().zip(&targets) {
            copiers.push(async move {
                let mut overtaken = Vec::new();
                while let Some(chunk) = chunks.get(next.fetch_add(1, Ordering::Relaxed)) {
                    let (table, refreshed) = (
                        &chunk.plan.definition,
                        chunk.refresh(standby, target, encoding).await,
                    );
                    if !refreshed
                        .map_err(|halt| halt.stopping(table.oid, &table.lineage).in_copy())?
                    {
                        overtaken.push(table.oid);
                    }
                    let gained = chunk.digest.as_ref().map_or(size(chunk), |_| 0);
                    let note = |it: &mut Copying| {
                        it.done += gained;
                        let rate =
                            it.done.saturating_sub(kept) as f64 / started.elapsed().as_secs_f64();
                        it.bytes_per_second = rate as u64;
                    };
                    (self.status).send_modify(|it| it.copying.iter_mut().for_each(note));
                }
                Ok(overtaken)
            });
        }
        try_join_all(copiers).await.map(|it| it.concat())
    }
}
