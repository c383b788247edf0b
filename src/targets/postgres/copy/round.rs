//! One snapshot, shared by several connections, and the staging tables brought up to it.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use futures_util::future::{join_all, try_join_all};
use rustc_hash::{FxHashMap, FxHashSet};
use tokio::sync::watch;
use tracing::info;

use super::chunk::{self, CopyChunk, PAGES};
use super::listing::{self, CopyPlan};
use super::standby::{CopyReader, CopyReaders};
use crate::apply::ApplySession;
use crate::names::Position;
use crate::targets::halt::{Halt, Result};
use crate::targets::postgres::layout::MirrorLayout;
use crate::targets::postgres::scope::ScopedTable;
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
    /// In a second round, the tables that the first has staged.
    pub only: Option<FxHashSet<Oid>>,
}

pub struct RoundResult {
    pub position: FeedPosition,
    pub tables: Vec<StagedTable>,
    /// Whether those are all that were wanted.
    pub complete: bool,
    /// The tables that were waiting, and that the snapshot does not have in scope.
    pub vanished: Vec<Oid>,
}

pub struct StagedTable {
    /// The row of `waltee.copies`.
    pub id: i64,
    pub definition: ScopedTable,
}

impl CopyRound {
    pub async fn run(mut self) -> Result<RoundResult> {
        let mut readers = self.connect().await?;
        let target = ApplySession::open(&self.layout.config.conninfo).await?;
        let spool = &self.source.spool;
        let taken = spool.exact_snapshot(self.from, &mut readers).await;
        let (timeline, lsn) =
            taken.map_err(|error| Halt::waiting(format!("cannot copy: {error:#}")))?;
        let covered = self.source.withholding.cover_snapshot(lsn).await;
        covered.map_err(|error| Halt::waiting(format!("cannot copy: {error:#}")))?;
        self.layout.scope.at = Position::before(lsn);
        let (standbys, standby) = (&readers.0, &readers.0[0]);

        let mut listed = listing::tables(standby, &self.layout.scope).await?;
        let present: FxHashSet<_> = listed.iter().map(|it| it.oid).collect();
        listed.retain(|it| match self.layout.mapping(it.oid) {
            Some(mapping) => mapping.state == TableState::Copying,
            None => self.layout.copies_all(),
        });
        let wanted = listed.len();
        let sql = "SELECT id FROM waltee.copies WHERE target = $1 AND source = $2 AND source_oid <> ALL ($3)";
        let keep: Vec<_> = listed.iter().map(|it| it.oid.0).collect();
        for unwanted in self.layout.owner.on(&target).query(sql, &[&keep]).await? {
            chunk::discard(&target, unwanted.get(0)).await?;
        }
        listed.retain(|it| self.only.as_ref().is_none_or(|only| only.contains(&it.oid)));

        let mut plans = Vec::new();
        for table in &listed {
            plans.push(table.plan(standby, &self.layout.scope).await?);
        }
        let (mut ids, mut chunks) = (Vec::new(), Vec::new());
        for plan in &plans {
            let id = self.prepare(&target, plan, timeline, &mut chunks).await?;
            ids.push(id);
        }
        self.refresh(standbys, target, &chunks, listed.len())
            .await?;

        let mut tables = Vec::new();
        for ((table, plan), id) in listed.iter().zip(plans).zip(ids) {
            if table.is_unchanged(standby).await? {
                let definition = plan.definition;
                tables.push(StagedTable { id, definition });
            }
        }
        Ok(RoundResult {
            position: FeedPosition { timeline, lsn },
            complete: tables.len() == wanted,
            tables,
            vanished: self.waiting().filter(|it| !present.contains(it)).collect(),
        })
    }

    /// Returns the tables that wait for a copy.
    fn waiting(&self) -> impl Iterator<Item = Oid> {
        let tables = self.layout.tables.values();
        (tables.filter(|it| it.state == TableState::Copying)).map(|it| it.oid)
    }

    async fn connect(&self) -> Result<CopyReaders> {
        let Some(standby) = &self.source.standby else {
            let otherwise = match self.waiting().next().is_none() {
                true => ", or copy = false for a target that has the rows already",
                false => "",
            };
            return Err(Halt::waiting(format!(
                "tables must be copied, which takes a standby; set standby for the source{otherwise}"
            )));
        };
        CopyReaders::open(standby, &self.database, self.layout.config.workers).await
    }

    /// Finds or makes the staging table, returns its id, and adds its chunks to `chunks`.
    async fn prepare<'a>(
        &self,
        target: &ApplySession,
        plan: &'a CopyPlan,
        timeline: Timeline,
        chunks: &mut Vec<CopyChunk<'a>>,
    ) -> Result<i64> {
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
                let stage = chunk::stage(copy);
                let sql = format!(
                    "LOCK {stage} IN SHARE MODE; CREATE INDEX IF NOT EXISTS stage_{copy}_rows ON {stage} (row_id)"
                );
                target.script(&sql).await.map(|()| copy)?
            }
            outdated => {
                if let Some((copy, _)) = outdated {
                    chunk::discard(target, copy).await?;
                }
                let sql = "INSERT INTO waltee.copies VALUES (DEFAULT, $1, $2, $3, $4) RETURNING id";
                let made = state.query(sql, &[&oid, &signature]).await?;
                let copy = made.first().ok_or(Halt::Retry)?.get(0);
                chunk::create_stage(target, copy, plan.columns.len()).await?;
                copy
            }
        };
        let sql = "SELECT number, digest FROM waltee.chunks WHERE copy = $1";
        let rows = target.query(sql, &[&copy]).await?;
        target.script("COMMIT").await?;
        let mut done: FxHashMap<i64, Vec<u8>> =
            rows.iter().map(|it| (it.get(0), it.get(1))).collect();
        if !done.is_empty() && self.only.is_none() {
            let (table, kept) = (&plan.table, done.len());
            info!("the copy of {table} goes on, with {kept} of its chunks kept");
        }
        let chunk = |number, digest| CopyChunk {
            plan,
            copy,
            number,
            digest,
        };
        let count = plan.pages.div_ceil(PAGES) as i64;
        chunks.extend((0..count).map(|number| chunk(number, done.remove(&number))));
        // The table has shrunk since these were read.
        for (number, digest) in done {
            chunks.push(chunk(number, Some(digest)));
        }
        Ok(copy)
    }

    async fn refresh(
        &self,
        standbys: &[CopyReader],
        target: ApplySession,
        chunks: &[CopyChunk<'_>],
        tables: usize,
    ) -> Result<()> {
        let size = |it: &CopyChunk| {
            let before = it.number.unsigned_abs().saturating_mul(PAGES);
            it.plan.pages.saturating_sub(before).min(PAGES) * PAGE_SIZE as u64
        };
        let staged = chunks.iter().filter(|it| it.digest.is_some());
        let progress = Copying {
            tables,
            done: staged.map(size).sum(),
            total: chunks.iter().map(size).sum(),
            waiting: None,
        };
        self.status
            .send_modify(|status| status.copying = Some(progress));
        let more = (1..standbys.len().min(chunks.len()))
            .map(|_| ApplySession::open(&self.layout.config.conninfo));
        let mut targets = vec![target];
        targets.extend(join_all(more).await.into_iter().flatten());

        let next = &AtomicUsize::new(0);
        let mut copiers = Vec::new();
        for (standby, target) in standbys.iter().zip(&targets) {
            copiers.push(async move {
                while let Some(chunk) = chunks.get(next.fetch_add(1, Ordering::Relaxed)) {
                    let refreshed = chunk.refresh(standby, target).await;
                    refreshed.map_err(|halt| halt.in_table(&chunk.plan.table))?;
                    let gained = chunk.digest.as_ref().map_or(size(chunk), |_| 0);
                    (self.status)
                        .send_modify(|it| it.copying.iter_mut().for_each(|it| it.done += gained));
                }
                Ok(())
            });
        }
        try_join_all(copiers).await.map(drop)
    }
}
