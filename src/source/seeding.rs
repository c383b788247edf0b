//! Seeding the catalog from a running server: from the standby if there is one, which spares the
//! WAN, and else from the primary.

use std::sync::LazyLock;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bytesize::ByteSize;
use futures_util::{StreamExt, stream};
use tokio::sync::Semaphore;
use tokio::task::block_in_place;
use tokio::time::sleep;
use tracing::{info, warn};

use super::file_server::FileServer;
use crate::admission::Admission;
use crate::catalog::{Seed, Seeded, Shortfall};
use crate::decode::State;
use crate::store::{Follow, Spool};
use crate::threads::CORES;
use crate::upstream::{Conninfo, Primary};
use crate::wal::{Cluster, Lsn, Reader, Timeline};
use crate::wire::SqlState;

/// How much WAL is read and decoded at a time.
pub const BATCH: usize = 256 << 10;
/// How much of a file one query reads.
const CHUNK_SIZE: usize = 8 << 20;
/// So many reads share a round trip.
const FILES_AT_ONCE: usize = 48;
/// How long to let the server finish what keeps a seed from ending, before starting over.
const UNSETTLED_PAUSE: Duration = Duration::from_millis(200);
const UNSETTLED_ROUNDS: u32 = 25;

/// Files come from a near server faster than they are packed, and would pile up in memory.
static READING: LazyLock<Admission> =
    LazyLock::new(|| Admission::new(*CORES, Duration::from_secs(1)));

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
    let (files, control) = FileServer::open(server, spool).await?;
    ensure!(
        !is_standby || control.is_in_recovery,
        "{server} is not a standby"
    );
    let (start, oldest_running) = (control.redo, control.oldest_running);
    let fetched = primary.backfill(start).await;
    fetched.map_err(RetrySeed::after_checkpoint)?;

    let mut seed = Seed::new(
        cluster.major,
        control.catalog_version,
        start,
        Some(oldest_running),
    );
    seed.doubts_images = is_standby || !control.full_page_writes;
    let (mut wanted, mut pauses, mut bytes) = (Vec::new(), 0, 0);
    loop {
        bytes += fill(&files, &mut seed, std::mem::take(&mut wanted)).await?;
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
    static PERMITS: LazyLock<Semaphore> = LazyLock::new(|| Semaphore::new(*CORES));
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

/// Adds the `wanted` files to the seed, and all that it asks for. Returns their size.
pub async fn fill(files: &FileServer, seed: &mut Seed, mut wanted: Vec<String>) -> Result<usize> {
    let (mut bytes, _admitted) = (0, READING.admit().await);
    loop {
        wanted.extend(with_core_permit(|| seed.wanted()).await);
        if wanted.is_empty() {
            return Ok(bytes);
        }
        wanted.sort();
        wanted.dedup();
        let read = |path: String| async move { (read_file(files, &path).await, path) };
        let mut contents = stream::iter(std::mem::take(&mut wanted))
            .map(read)
            .buffered(FILES_AT_ONCE);
        while let Some((content, path)) = contents.next().await {
            let content = content?;
            bytes += content.as_ref().map_or(0, Vec::len);
            block_in_place(|| seed.add(path, content));
        }
    }
}

/// Returns a whole file, or `None` if it is not there, or is unreadable and can be spared.
async fn read_file(files: &FileServer, path: &str) -> Result<Option<Vec<u8>>> {
    let mut content = Vec::new();
    loop {
        let chunk = files.read(path, content.len(), CHUNK_SIZE).await;
        if let Err(error) = &chunk
            && Seed::can_spare(path)
            && is_file_error(error)
        {
            warn!("cannot read {path}: {error:#}");
            return Ok(None);
        }
        let Some(chunk) = chunk.with_context(|| format!("cannot read {path}"))? else {
            return Ok(None);
        };
        content.extend_from_slice(&chunk);
        if chunk.len() < CHUNK_SIZE {
            return Ok(Some(content));
        }
    }
}
