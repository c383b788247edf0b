//! A source with `spare_of`.
//!
//! It takes a copy of its first's files once, and from then on only the WAL, which it decodes for
//! itself, and the slots. Decoding is deterministic, so the slots' positions mean the same here.
//! It runs only while it is connected, and its files are at all times fit for a takeover.

mod files;
mod settings;
mod takeover;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use tokio::sync::watch;
use tokio::task::block_in_place;
use tokio_util::sync::CancellationToken;
use tracing::info;

use self::files::Incoming;
pub use self::settings::{differences_from_first, shared_settings};
pub use self::takeover::take_over;
use super::receiving::{received, while_receiving};
use super::retention::Floors;
use super::running::{Role, Source};
use super::state::TargetConfigs;
use super::{Phase, SourceState};
use crate::alerts::AlertKind;
use crate::backoff::Backoff;
use crate::store::{
    ChangeLog, LogStatus, PairRole, Pairing, SlotName, SlotState, Slots, SourceDir, Spool, Staging,
    disk,
};
use crate::upstream::{Conninfo, FirstState, Primary, SpareLink, SpareReply, SpareRequest};
use crate::wire::scram::random;

const FIRST_RETRY: Duration = Duration::from_millis(100);
const SLOWEST_RETRY: Duration = Duration::from_secs(2);

/// The spare's files cannot be brought up to date, for this reason.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct NeedsCopy(&'static str);

/// A spare that has joined its first.
pub struct Following {
    link: SpareLink,
    state: Arc<SourceState>,
    targets: watch::Receiver<TargetConfigs>,
}

/// Follows `first` until `stop`, through any number of connections.
pub async fn run(
    state: &Arc<SourceState>,
    first: &Conninfo,
    targets: &watch::Receiver<TargetConfigs>,
    stop: &CancellationToken,
) -> Result<()> {
    block_in_place(|| state.dir.recover())?;
    let (id, mut needs_copy) = (u32::from_ne_bytes(random()?), None);
    let mut backoff = Backoff::new(FIRST_RETRY, SLOWEST_RETRY);
    while !stop.is_cancelled() {
        let began = Instant::now();
        let attempt = async {
            let mut link = SpareLink::open(first).await?;
            let pairing = join(state, &mut link, id, &mut needs_copy).await?;
            if let Some(reason) = &needs_copy {
                copy(state, first, &mut link, reason, &pairing).await?;
            }
            needs_copy = None;
            anyhow::Ok(link)
        };
        let outcome = match stop.run_until_cancelled(attempt).await {
            Some(Ok(link)) => follow(state, first, link, targets, stop.child_token()).await,
            Some(Err(error)) => Err(error),
            None => break,
        };
        state.alerts.clear();
        match outcome.map_err(anyhow::Error::downcast::<NeedsCopy>) {
            _ if stop.is_cancelled() => break,
            Ok(()) => {}
            Err(Ok(reason)) => {
                state.enter(Phase::Opening);
                needs_copy = Some(reason);
            }
            Err(Err(error)) => state.refuse(format!("it does not follow {first}: {error:#}")),
        }
        if began.elapsed() > SLOWEST_RETRY {
            backoff.reset();
        }
        stop.run_until_cancelled(backoff.wait()).await;
    }
    Ok(())
}

/// Joins a first that these files may give way to, and finds out whether they can go on.
async fn join(
    state: &SourceState,
    link: &mut SpareLink,
    new_id: u32,
    needs_copy: &mut Option<NeedsCopy>,
) -> Result<Pairing> {
    let (dir, cluster) = (&state.dir, link.0.profile.cluster);
    let found = link.ask(SpareRequest::Look, no_files).await?;
    let stored = block_in_place(|| Pairing::load(dir))?;
    let own = stored.as_ref().filter(|it| it.role == PairRole::Spare);
    if dir.holds_source() {
        let (remedy, ours) = (
            format!("or to give up what it has, remove {}", dir.path().display()),
            Spool::cluster_of(&dir.wal())?,
        );
        ensure!(
            ours == cluster || found.ancestry.contains(&ours.system_id),
            "that has cluster {}, and this source has {}; correct spare_of, {remedy}",
            cluster.system_id,
            ours.system_id
        );
        let generation = stored.as_ref().map_or(0, |it| it.owner.generation);
        ensure!(
            found.owner.generation > generation || own.is_some_and(|it| it.owner == found.owner),
            "that has started afresh, or has not taken over from this waltee, so it lacks this one's slots; remove spare_of, {remedy}"
        );
        if ours != cluster {
            *needs_copy = Some(NeedsCopy("its first has adopted another cluster"));
        }
    }
    let id = own.and_then(|it| it.spare).unwrap_or(new_id);
    link.ask(SpareRequest::Join(id), no_files).await?;
    let pairing = Pairing {
        role: PairRole::Spare,
        owner: found.owner,
        slot: found.slot,
        spare: Some(id),
    };
    match own {
        None => *needs_copy = Some(NeedsCopy("it is a new spare")),
        Some(own) if *own != pairing => block_in_place(|| pairing.save(dir))?,
        Some(_) => {}
    }
    Ok(pairing)
}

/// Builds a new directory beside the present one, which a takeover can use until it is replaced.
async fn copy(
    state: &SourceState,
    first: &Conninfo,
    link: &mut SpareLink,
    reason: &NeedsCopy,
    pairing: &Pairing,
) -> Result<()> {
    let (dir, stop) = (&state.dir, CancellationToken::new());
    let _stop = stop.drop_guard_ref();
    let message = format!("it takes a copy from {first}, since {reason}; it goes on by itself");
    state.enter(Phase::Opening);
    state.alerts.set(AlertKind::SpareUnready, vec![message]);
    let next = block_in_place(|| Staging::new(dir, "next"))?;
    let mut incoming = Incoming::new(&next);
    let store = |reply| block_in_place(|| incoming.take(reply));
    let found = link.ask(SpareRequest::Copy, store).await?;
    block_in_place(|| incoming.finish())?;

    let (profile, history) = (link.0.profile.clone(), link.0.history.clone());
    let create = || Spool::create(&next.wal(), profile.cluster, &history, found.wal_start);
    let spool = block_in_place(create)?;
    let primary = Primary::new(first.clone(), spool.clone(), profile);
    let all = received(&spool, found.settled);
    while_receiving(&primary, &spool, &SlotName::of_spare(), &stop, all).await?;
    let head = spool.head();
    ensure!(
        head.timeline == found.timeline,
        "the primary changed its timeline"
    );
    let slots = link.ask(SpareRequest::Look, no_files).await?.slots;
    block_in_place(|| {
        Slots::open(&next.slots(), head.timeline, head.written)?.set_all(slots)?;
        pairing.save(&next)?;
        next.replace(dir)?;
        anyhow::Ok(disk::remove_tree(dir.previous().path())?)
    })?;
    state.alerts.set(AlertKind::SpareUnready, Vec::new());
    Ok(())
}

async fn follow(
    state: &Arc<SourceState>,
    first: &Conninfo,
    mut link: SpareLink,
    targets: &watch::Receiver<TargetConfigs>,
    stop: CancellationToken,
) -> Result<()> {
    let spool = block_in_place(|| Spool::open(&state.dir.wal()))?;
    // Asking for such WAL would have the first fetch it across the WAN.
    if spool.head().written < link.ask(SpareRequest::Look, no_files).await?.wal_start {
        bail!(NeedsCopy("its first no longer has the WAL that it lacks"));
    }
    let mut config = state.config.clone();
    (config.primary, config.slot) = (first.clone(), SlotName::of_spare());
    let source = Source {
        config,
        dir: state.dir.clone(),
        state: state.clone(),
        targets: targets.clone(),
        spool,
        profile: link.0.profile.clone(),
    };
    let following = Following {
        link,
        state: state.clone(),
        targets: targets.clone(),
    };
    source.run(Role::Spare(following), stop).await
}

impl Following {
    /// Keeps the slots and the small files as the first has them, and `floors` at what that keeps.
    pub async fn run(
        mut self,
        spool: Spool,
        log: ChangeLog,
        slots: Slots,
        floors: watch::Sender<Floors>,
    ) -> Result<Infallible> {
        let state = self.state.clone();
        let (mut incoming, mut is_announced) = (Incoming::new(&state.dir), false);
        loop {
            let store = |reply| block_in_place(|| incoming.take(reply));
            let found = self.link.ask(SpareRequest::Follow, store).await;
            let found = found.context("the connection has ended")?;
            block_in_place(|| incoming.finish())?;
            floors.send_replace(Floors {
                spool: found.wal_start,
                log: found.log_start,
            });
            spool.release(found.timeline, found.settled);
            let differences = differences_from_first(&state.config, &self.targets.borrow(), &found);
            state.alerts.set(AlertKind::SpareUnready, differences);
            // A slot that is ahead of the spool is no harm, since the primary keeps that WAL.
            let shortfall = block_in_place(|| shortfall(&found, &state.dir, &spool, &log));
            block_in_place(|| slots.set_all(found.slots))?;
            if let Some(reason) = shortfall {
                bail!(NeedsCopy(reason));
            } else if !std::mem::replace(&mut is_announced, true) {
                info!("following {} as its spare", self.link.0.server);
            }
        }
    }
}

/// Returns why the files are not enough for a takeover, and cannot become so.
fn shortfall(
    first: &FirstState,
    dir: &SourceDir,
    spool: &Spool,
    log: &ChangeLog,
) -> Option<&'static str> {
    let head = log.head().borrow().clone();
    if spool.head().written < first.wal_start {
        return Some("its first no longer has the WAL that it lacks");
    } else if spool.cluster().major.is_decoded() && disk::size(&dir.checkpoints()) == 0 {
        return Some("it has no checkpoint to decode from");
    } else if let LogStatus::Starting(_) = head.status {
        return None;
    }
    let (start, forks) = (log.start().unwrap_or_default(), log.forks());
    let mut sound = (first.slots.iter()).filter(|it| it.1.condition == SlotState::Sound);
    let lacks_orphans = |&(timeline, count): &(_, u64)| {
        let own = forks.iter().find(|it| it.timeline == timeline);
        timeline <= head.timeline && own.map_or(0, |it| it.orphan_count()) < count
    };
    if sound.any(|(_, it)| it.logical.is_some() && it.position.max(first.log_start) < start) {
        Some("a slot needs changes that it lacks")
    } else if first.orphans.iter().any(lacks_orphans) {
        Some("its first has orphans that it lacks")
    } else {
        None
    }
}

fn no_files(_: SpareReply) -> Result<()> {
    bail!("it sent a file that was not asked for")
}
