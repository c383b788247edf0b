//! Seeding the catalog from a running server: from the standby if there is one, which spares the
//! WAN, and else from the primary.

use std::sync::LazyLock;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bytesize::ByteSize;
use futures_util::future::try_join_all;
use tokio::sync::Semaphore;
use tokio::task::block_in_place;
use tokio::time::{sleep, timeout};
use tokio_postgres::types::ToSql;
use tokio_postgres::{Client, Row};
use tracing::{info, warn};

use crate::catalog::{Seed, Seeded, Shortfall};
use crate::decode::State;
use crate::store::{Follow, Spool};
use crate::upstream::{Conninfo, Primary};
use crate::wal::{Cluster, Lsn, Reader, Timeline, Xid};
use crate::wire::{SqlError, SqlState};

/// How much WAL is read and decoded at a time.
pub const BATCH: usize = 256 << 10;
/// How much of a file one query reads.
const CHUNK_SIZE: i64 = 8 << 20;
const QUERY_TIMEOUT: Duration = Duration::from_secs(600);
/// How long to let the server finish what keeps a seed from ending, before starting over.
const UNSETTLED_PAUSE: Duration = Duration::from_millis(200);
const UNSETTLED_ROUNDS: u32 = 25;

/// A seed, and the decoder's state at its end.
pub struct SeedResult {
    pub seed: Seed,
    pub state: State,
    pub timeline: Timeline,
}

/// The error of a seed that may succeed later, with no action by the operator.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct RetrySeed(String);

impl RetrySeed {
    fn after_checkpoint(reason: impl std::fmt::Display) -> Self {
        Self(format!(
            "{reason:#}; waiting for the next checkpoint, which CHECKPOINT on the primary brings about"
        ))
    }
}

pub async fn seed(
    primary: &Primary,
    standby: Option<&Conninfo>,
    spool: &Spool,
) -> Result<SeedResult> {
    if let Some(standby) = standby {
        match seed_from(standby, true, primary, spool).await {
            Ok(seeded) => return Ok(seeded),
            Err(error) => warn!(
                "cannot read the catalog from the standby, so it is read from the primary: {error:#}"
            ),
        }
    }
    seed_from(primary.conninfo(), false, primary, spool).await
}

async fn seed_from(
    server: &Conninfo,
    is_standby: bool,
    primary: &Primary,
    spool: &Spool,
) -> Result<SeedResult> {
    let cluster = spool.cluster();
    let files = FileServer(server.sql(None).await?);
    let control = files
        .query(
            "SELECT system_identifier, catalog_version_no, redo_lsn::text, timeline_id, \
                pg_snapshot_xmin(pg_current_snapshot())::text, pg_is_in_recovery() \
            FROM pg_control_system(), pg_control_checkpoint()",
            &[],
        )
        .await?;
    let system_id = control.try_get::<_, i64>(0)? as u64;
    ensure!(
        system_id == cluster.system_id.0,
        "{server} is cluster {system_id}, not {}",
        cluster.system_id
    );
    ensure!(
        !is_standby || control.try_get(5)?,
        "{server} is not a standby"
    );
    let start = control.try_get::<_, &str>(2)?.parse()?;
    let timeline = Timeline(control.try_get::<_, i32>(3)? as u32);
    ensure!(
        spool.history().contains(timeline),
        "{server} is on timeline {timeline}, which is not in the primary's history"
    );
    let oldest_running = Xid(control.try_get::<_, &str>(4)?.parse::<u64>()? as u32);
    let catalog_version = control.try_get::<_, i32>(1)? as u32;
    let fetched = primary.backfill(start).await;
    fetched.map_err(RetrySeed::after_checkpoint)?;

    let mut seed = Seed::new(cluster.major, catalog_version, start, Some(oldest_running));
    let (mut wanted, mut pauses, mut bytes) = (Vec::new(), 0, 0);
    loop {
        wanted.extend(with_core_permit(|| seed.wanted()).await);
        if !wanted.is_empty() {
            wanted.sort();
            wanted.dedup();
            let contents = try_join_all(wanted.iter().map(|path| files.read(path))).await?;
            for (path, content) in wanted.drain(..).zip(contents) {
                bytes += content.as_ref().map_or(0, Vec::len);
                seed.add(path, content);
            }
            continue;
        }
        let end = files.position().await?;
        let mut head = spool.watch();
        let timeline = head.wait_for(|head| head.flushed >= end).await?.timeline;
        let mut wal = spool.reader(timeline, start, Follow::Flushed);
        let read = |buffer: &mut [u8]| match wal.read(buffer)? {
            read if read > 0 && wal.timeline() == timeline => Ok(read),
            _ => bail!("the primary changed its timeline"),
        };
        let (outcome, end) = with_core_permit(|| replay(&seed, cluster, end, read)).await?;
        match outcome {
            Ok(seeded) => {
                ensure!(
                    !is_standby || seeded.catalog.unreadable_databases().is_empty(),
                    "{server} has a database whose files are missing or damaged"
                );
                let state = State::seeded(cluster, end, seeded);
                info!("read the catalog from {server}: {}", ByteSize(bytes as u64));
                return Ok(SeedResult {
                    seed,
                    state,
                    timeline,
                });
            }
            Err(Shortfall::Files(paths)) => wanted = paths,
            Err(Shortfall::Undecided(_)) if pauses < UNSETTLED_ROUNDS => {
                pauses += 1;
                sleep(UNSETTLED_PAUSE).await;
            }
            Err(reason @ Shortfall::Undecided(_)) => {
                bail!(RetrySeed(format!("{reason}; waiting for that to end")))
            }
            Err(Shortfall::Unusable(reason)) => bail!(RetrySeed::after_checkpoint(reason)),
        }
    }
}

/// Runs a step that builds the catalog in memory, on no more sources at once than there are cores.
/// More would be no faster, and each would take its memory. No step waits for a server, so a
/// source that is slow or away keeps no other waiting.
pub async fn with_core_permit<T>(step: impl FnOnce() -> T) -> T {
    static PERMITS: LazyLock<Semaphore> = LazyLock::new(|| {
        Semaphore::new(std::thread::available_parallelism().map_or(2, |cores| cores.get().max(2)))
    });
    let _permit = PERMITS.acquire().await;
    block_in_place(step)
}

/// Replays the WAL from the seed's start up to `end` over its files. `read` gives the next bytes,
/// and fails if there are none. Returns the catalog, and the end of the last whole record.
pub fn replay(
    seed: &Seed,
    cluster: Cluster,
    end: Lsn,
    mut read: impl FnMut(&mut [u8]) -> Result<usize>,
) -> Result<(Result<Seeded, Shortfall>, Lsn)> {
    let (mut redo, mut reader) = (seed.redo(), Reader::at_record(cluster, seed.start));
    let (mut buffer, mut position) = (vec![0; BATCH], seed.start);
    while position < end {
        let wanted = end.since(position).min(BATCH as u64) as usize;
        let length = read(&mut buffer[..wanted])?;
        position += length as u64;
        let mut input = &buffer[..length];
        while let Some(record) = reader.next(&mut input)? {
            redo.apply(&record)?;
        }
    }
    Ok((redo.finish(), reader.end()))
}

/// Whether the server blames the file, as `errcode_for_file_access` does, and not a shortage.
fn is_file_error(error: &anyhow::Error) -> bool {
    let states = [SqlState::INSUFFICIENT_PRIVILEGE, SqlState::IO_ERROR];
    SqlState::of(error).is_some_and(|state| states.contains(&state))
}

/// The server whose files are read.
struct FileServer(Client);

impl FileServer {
    /// Returns a file in the data directory, or `None` if it is not there.
    async fn read(&self, path: &str) -> Result<Option<Vec<u8>>> {
        let query = "SELECT pg_catalog.pg_read_binary_file($1, $2, $3, true)";
        let mut content = Vec::new();
        loop {
            let row = self
                .query(query, &[&path, &(content.len() as i64), &CHUNK_SIZE])
                .await;
            if let Err(error) = &row
                && Seed::can_spare(path)
                && is_file_error(error)
            {
                warn!("cannot read {path}: {error:#}");
                return Ok(None);
            }
            let row = row.with_context(|| format!("cannot read {path}"))?;
            let Some(chunk) = row.try_get::<_, Option<&[u8]>>(0)? else {
                return Ok(None);
            };
            content.extend_from_slice(chunk);
            if chunk.len() < CHUNK_SIZE as usize {
                return Ok(Some(content));
            }
        }
    }

    /// Returns a position that no page in the server's files is ahead of.
    async fn position(&self) -> Result<Lsn> {
        let query = "SELECT (CASE WHEN pg_is_in_recovery() \
            THEN greatest(pg_last_wal_receive_lsn(), pg_last_wal_replay_lsn()) \
            ELSE pg_current_wal_flush_lsn() END)::text";
        let row = self.query(query, &[]).await?;
        Ok(row.try_get::<_, &str>(0)?.parse()?)
    }

    async fn query(&self, query: &str, parameters: &[&(dyn ToSql + Sync)]) -> Result<Row> {
        let answer = timeout(QUERY_TIMEOUT, self.0.query_one(query, parameters)).await;
        answer
            .context("the server does not answer")?
            .map_err(SqlError::from_sql)
    }
}
