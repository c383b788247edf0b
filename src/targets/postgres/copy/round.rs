//! One snapshot, shared by several connections, and the staging tables brought up to it.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use futures_util::future::{join_all, try_join_all};
use rustc_hash::{FxHashMap, FxHashSet};
use tokio::sync::watch;
use tokio_postgres::Client;
use tokio_postgres::error::SqlState;
use tracing::info;

use super::chunk::{self, Chunk, PAGES};
use super::listing::{self, Reading};
use crate::apply::{SETTINGS, Session};
use crate::store::{Progress, SnapshotTaker};
use crate::targets::postgres::PostgresConfig;
use crate::targets::postgres::ledger::Ledger;
use crate::targets::postgres::scope::{Definition, Scope};
use crate::targets::{Copying, Halt, Position, Source, Status};
use crate::upstream::ServerError;
use crate::wal::{Lsn, Oid, PAGE_SIZE, Timeline};

/// A chunk is read by its pages, in their order.
const READING: &str = "SET enable_seqscan = off; SET max_parallel_workers_per_gather = 0";

pub struct Round {
    pub source: Arc<Source>,
    pub database: String,
    pub config: PostgresConfig,
    pub ledger: Ledger,
    pub scope: Scope,
    pub status: watch::Sender<Status>,
    /// Where the feed stands.
    pub from: Lsn,
    pub consistent: FxHashSet<Oid>,
    pub waiting: FxHashSet<Oid>,
    /// Whether tables that are neither of those are wanted.
    pub strangers: bool,
    pub only: Option<FxHashSet<Oid>>,
}

pub struct Copied {
    pub position: Position,
    pub tables: Vec<Staged>,
    /// Whether those are all that were wanted.
    pub complete: bool,
    /// The tables that were waiting, and that the snapshot does not have in scope.
    pub vanished: Vec<Oid>,
}

pub struct Staged {
    /// The row of `waltee.copies`.
    pub id: i64,
    pub definition: Definition,
}

/// Connections that take the same snapshot. One that is exported from a standby is not exact.
struct Readers(Vec<Client>);

impl Round {
    pub async fn run(self) -> Result<Copied, Halt> {
        let mut readers = self.connect().await?;
        let target = Session::open(&self.config.conninfo).await?;
        let taken = self
            .source
            .spool
            .exact_snapshot(self.from, &mut readers)
            .await;
        let (timeline, lsn) =
            taken.map_err(|error| Halt::waiting(format!("cannot copy: {error:#}")))?;
        let (standbys, standby) = (&readers.0, &readers.0[0]);

        let mut listed = listing::tables(standby, &self.scope).await?;
        let present: FxHashSet<_> = listed.iter().map(|it| it.oid).collect();
        listed.retain(|it| self.wants(it.oid));
        let wanted = listed.len();
        let (keep, only) = (
            listed.iter().map(|it| it.oid.0).collect::<Vec<_>>(),
            self.only.as_ref(),
        );
        self.discard_others(&target, &keep).await?;
        listed.retain(|it| only.is_none_or(|only| only.contains(&it.oid)));

        let mut readings = Vec::new();
        for table in &listed {
            readings.push(table.reading(standby, &self.scope).await?);
        }
        let (mut ids, mut chunks) = (Vec::new(), Vec::new());
        for reading in &readings {
            ids.push(
                self.prepare(&target, reading, timeline, &mut chunks)
                    .await?,
            );
        }
        self.refresh(standbys, target, &chunks, listed.len())
            .await?;

        let mut tables = Vec::new();
        for ((table, reading), id) in listed.iter().zip(readings).zip(ids) {
            if table.is_unmoved(standby).await? {
                let definition = reading.definition;
                tables.push(Staged { id, definition });
            }
        }
        Ok(Copied {
            position: Position { timeline, lsn },
            complete: tables.len() == wanted,
            tables,
            vanished: self.waiting.difference(&present).copied().collect(),
        })
    }

    fn wants(&self, oid: Oid) -> bool {
        self.waiting.contains(&oid) || self.strangers && !self.consistent.contains(&oid)
    }

    /// As many connections as the standby gives, and at least one.
    async fn connect(&self) -> Result<Readers, Halt> {
        let Some(standby) = &self.source.standby else {
            let otherwise = match self.waiting.is_empty() {
                true => ", or copy = false for a target that has the rows already",
                false => "",
            };
            return Err(Halt::waiting(format!(
                "tables must be copied, which takes a standby; set standby for the source{otherwise}"
            )));
        };
        let open = async || {
            let client = (standby.sql(Some(&self.database)).await).map_err(|error| {
                Halt::waiting(format!("cannot connect to the standby: {error:#}"))
            })?;
            let settings = format!("{SETTINGS}; {READING}");
            client.batch_execute(&settings).await.map_err(unread)?;
            Ok(client)
        };
        let mut clients = vec![open().await?];
        let more = join_all((1..self.config.workers).map(|_| open())).await;
        clients.extend(more.into_iter().filter_map(Result::<_, Halt>::ok));
        Ok(Readers(clients))
    }

    async fn discard_others(&self, target: &Session, keep: &[u32]) -> Result<(), Halt> {
        let sql = "SELECT id FROM waltee.copies WHERE target = $1 AND source = $2 AND source_oid <> ALL ($3)";
        for row in (target.query(sql, &[&self.ledger.target, &self.ledger.source, &keep])).await? {
            chunk::discard(target, row.get(0)).await?;
        }
        Ok(())
    }

    /// Finds or makes the table's stage, gives its id, and adds its chunks to `chunks`.
    async fn prepare<'a>(
        &self,
        target: &Session,
        reading: &'a Reading,
        timeline: Timeline,
        chunks: &mut Vec<Chunk<'a>>,
    ) -> Result<i64, Halt> {
        let system = self.source.spool.cluster().system_id.0;
        let signature = format!(
            "{system} {timeline} {} {}",
            self.database, reading.signature
        );
        let (
            Ledger {
                target: name,
                source,
            },
            oid,
        ) = (&self.ledger, reading.definition.oid.0);
        target.script("BEGIN").await?;
        // The lock waits for the chunks that an earlier round has under way.
        let sql = "SELECT id, signature = $4 FROM waltee.copies \
            WHERE target = $1 AND source = $2 AND source_oid = $3 FOR UPDATE";
        let found = target.query(sql, &[name, source, &oid, &signature]).await?;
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
                let made = target.query(sql, &[name, source, &oid, &signature]).await?;
                let copy = made.first().ok_or(Halt::Again)?.get(0);
                chunk::create_stage(target, copy, reading.columns.len()).await?;
                copy
            }
        };
        let sql = "SELECT number, digest FROM waltee.chunks WHERE copy = $1";
        let rows = target.query(sql, &[&copy]).await?;
        target.script("COMMIT").await?;
        let mut done: FxHashMap<i64, Vec<u8>> =
            rows.iter().map(|it| (it.get(0), it.get(1))).collect();
        if !done.is_empty() && self.only.is_none() {
            info!(
                "the copy of {} goes on, with {} of its chunks kept",
                reading.table,
                done.len()
            );
        }
        let chunk = |number, digest| Chunk {
            reading,
            copy,
            number,
            digest,
        };
        let count = reading.pages.div_ceil(PAGES) as i64;
        chunks.extend((0..count).map(|number| chunk(number, done.remove(&number))));
        // The table has shrunk since these were read.
        chunks.extend(
            done.into_iter()
                .map(|(number, digest)| chunk(number, Some(digest))),
        );
        Ok(copy)
    }

    async fn refresh(
        &self,
        standbys: &[Client],
        target: Session,
        chunks: &[Chunk<'_>],
        tables: usize,
    ) -> Result<(), Halt> {
        let size = |it: &Chunk| {
            let before = it.number.unsigned_abs().saturating_mul(PAGES);
            it.reading.pages.saturating_sub(before).min(PAGES) * PAGE_SIZE as u64
        };
        let progress = Copying {
            tables,
            done: chunks
                .iter()
                .filter(|it| it.digest.is_some())
                .map(size)
                .sum(),
            total: chunks.iter().map(size).sum(),
            waiting: None,
        };
        self.status
            .send_modify(|status| status.copying = Some(progress));
        let more =
            (1..standbys.len().min(chunks.len())).map(|_| Session::open(&self.config.conninfo));
        let mut targets = vec![target];
        targets.extend(join_all(more).await.into_iter().filter_map(Result::ok));

        let next = &AtomicUsize::new(0);
        let lanes = standbys
            .iter()
            .zip(&targets)
            .map(|(standby, target)| async move {
                while let Some(chunk) = chunks.get(next.fetch_add(1, Ordering::Relaxed)) {
                    let refreshed = chunk.refresh(standby, target).await;
                    refreshed.map_err(|halt| halt.in_table(&chunk.reading.table))?;
                    let gained = if chunk.digest.is_none() {
                        size(chunk)
                    } else {
                        0
                    };
                    (self.status)
                        .send_modify(|it| it.copying.iter_mut().for_each(|it| it.done += gained));
                }
                Ok(())
            });
        let lanes: Vec<_> = lanes.collect();
        try_join_all(lanes).await.map(drop)
    }
}

impl SnapshotTaker for Readers {
    async fn progress(&mut self) -> anyhow::Result<Progress> {
        self.0[0].progress().await
    }

    /// Progress only grows, so the furthest is as of a moment after all the snapshots.
    async fn take(&mut self) -> anyhow::Result<Progress> {
        let taking: Vec<_> = self.0.iter_mut().map(SnapshotTaker::take).collect();
        let all = try_join_all(taking).await?;
        let furthest = |part: fn(&Progress) -> Lsn| all.iter().map(part).max().unwrap_or_default();
        Ok(Progress {
            received: furthest(|it| it.received),
            replayed: furthest(|it| it.replayed),
        })
    }

    async fn discard(&mut self) -> anyhow::Result<()> {
        let discarding: Vec<_> = self.0.iter_mut().map(SnapshotTaker::discard).collect();
        try_join_all(discarding).await.map(drop)
    }
}

/// Whatever fails at the standby is tried again in the next round, with the chunks kept.
pub fn unread(error: tokio_postgres::Error) -> Halt {
    let remedy = match error.code() {
        Some(&SqlState::INSUFFICIENT_PRIVILEGE) => {
            "; on the primary, grant pg_read_all_data to the standby's role (and BYPASSRLS for row security)"
        }
        Some(&SqlState::T_R_SERIALIZATION_FAILURE) => "; set hot_standby_feedback = on there",
        _ => "",
    };
    let error = ServerError::from_sql(error);
    Halt::waiting(format!("cannot copy from the standby: {error:#}{remedy}"))
}
