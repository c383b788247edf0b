//! Making a recording from a running primary.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use tokio::sync::watch;
use tokio::task::block_in_place;
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use super::recording;
use super::replay::require_decoded;
use crate::backoff::Backoff;
use crate::source::seeding::{self, RetrySeed, SeedResult};
use crate::store::{Spool, SpoolWriter, disk};
use crate::upstream::{Conninfo, Feedback, Persistency, Preflight, Primary, WalReceiver};
use crate::wal::Lsn;

const FIRST_RETRY: Duration = Duration::from_millis(200);
const SLOWEST_RETRY: Duration = Duration::from_secs(10);

/// Records into `dir` until `finish`, and then up to the primary's position of that moment. The
/// slot on the primary is temporary, so nothing stays behind there however this ends.
pub async fn record(conninfo: Conninfo, dir: &Path, finish: CancellationToken) -> Result<()> {
    if let Some(name) = disk::list(dir).unwrap_or_default().first() {
        bail!(
            "{} already holds \"{name}\"; choose a new or empty directory",
            dir.display()
        );
    }
    let slot = format!("waltee_record_{:08x}", getrandom::u32()?);
    let mut preflight = Preflight::run(&conninfo, &slot).await?;
    let profile = preflight.session.profile.clone();
    require_decoded(profile.cluster.major)?;

    disk::create_dir(dir)?;
    let scratch = tempfile::tempdir_in(dir)?;
    let start = preflight.reserve(Persistency::Temporary).await?;
    let history = &preflight.session.history;
    let spool = Spool::create(scratch.path(), profile.cluster, history, start)?;
    let primary = Primary::new(conninfo, spool.clone(), profile);
    let stop = CancellationToken::new();
    let writer = SpoolWriter::start(&spool, stop.clone())?;
    let (_no_standby, feedback) = watch::channel(Feedback::default());
    let session = Some(preflight.session);
    let receiver = WalReceiver::new(primary.clone(), slot, writer, feedback, session)
        .with_persistency(Persistency::Temporary);
    let receiving = async {
        let _ends_the_recording = stop.drop_guard_ref();
        tokio::spawn(receiver.run(stop.clone())).await?
    };
    let recording = async {
        let _ends_receiving = stop.drop_guard_ref();
        stop.run_until_cancelled(seed_and_wait(&primary, &spool, &finish))
            .await
    };
    let (received, recorded) = tokio::join!(receiving, recording);
    received?;
    let (seeded, end) = recorded.context("the connection to the primary ended")??;
    block_in_place(|| recording::save(dir, &seeded.seed, seeded.state.position(), &spool, end))?;
    info!(
        "recorded up to {end}; print it with: waltee replay {}",
        dir.display()
    );
    Ok(())
}

/// Returns the seed, and the position at which the recording ends.
async fn seed_and_wait(
    primary: &Primary,
    spool: &Spool,
    finish: &CancellationToken,
) -> Result<(SeedResult, Lsn)> {
    let seeded = finish.run_until_cancelled(seed(primary, spool)).await;
    let seeded =
        seeded.context("stopped before the catalog was read, so nothing is recorded")??;
    let start = seeded.state.position();
    match seeded.state.oldest_preexisting_xid() {
        Some(xid) => {
            info!("recording from {start}, or once transaction {xid} has ended; Ctrl-C ends it")
        }
        None => info!("recording from {start}; Ctrl-C ends it"),
    }
    finish.cancelled().await;
    let end = (primary.position().await).map_or(spool.head().flushed, |(_, end)| end);
    let mut head = spool.watch();
    let timeline = head.wait_for(|head| head.flushed >= end).await?.timeline;
    if let Some(fork) = spool
        .fork_from(seeded.timeline)
        .filter(|&fork| fork < start)
    {
        bail!("timeline {timeline} forked at {fork}, before the catalog was read; record again");
    }
    Ok((seeded, end))
}

/// Seeds the catalog, and retries for as long as a later attempt may succeed.
async fn seed(primary: &Primary, spool: &Spool) -> Result<SeedResult> {
    let mut backoff = Backoff::new(FIRST_RETRY, SLOWEST_RETRY);
    loop {
        match seeding::seed(primary, None, spool).await {
            Err(cause) if cause.is::<RetrySeed>() => {
                warn!("the catalog cannot be read yet: {cause}");
            }
            outcome => return outcome,
        }
        backoff.wait().await;
    }
}
