//! A source's spare, as its first sees it.
//!
//! The spare streams from the physical slot `waltee_spare`, and the primary is told of no WAL
//! beyond that slot. A spare that makes no progress for `spare_timeout` loses its place. Dropping
//! the slot retires it.

mod session;

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use humantime::format_duration;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::watch;
use tokio::task::block_in_place;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use crate::alerts::{AlertKind, Alerts};
use crate::backoff::Backoff;
use crate::store::{
    Lease, Owner, PairRole, Pairing, Slot, SlotInfo, SlotName, SlotState, Slots, SourceDir, Spool,
};
use crate::upstream::{Feedback, Fence, OwnerLease, Primary};
use crate::wal::{Lsn, Timeline};
use crate::wire::scram::random;

const TICK: Duration = Duration::from_millis(100);
/// A spare reports its position every second.
const SILENCE: Duration = Duration::from_secs(5);
const RETIREMENT_BACKOFF: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(60));

/// Clones share it.
#[derive(Clone)]
pub struct Spare(Arc<Shared>);

struct Shared {
    dir: SourceDir,
    primary: Primary,
    /// waltee's slot on the primary.
    slot: String,
    spool: Spool,
    slots: Slots,
    feedback: watch::Sender<Feedback>,
    /// The settings that a spare should have too.
    settings: watch::Receiver<Vec<(String, String)>>,
    heard: Mutex<Heard>,
    lease: OwnerLease,
    /// Held while the file `pairing` or the owner's slot on the primary changes.
    pairing: tokio::sync::Mutex<Membership>,
}

struct Membership {
    /// The file `pairing` may name a spare. Only a retirement that has succeeded clears this.
    may_have_spare: bool,
}

struct Heard {
    /// When the spare last had all WAL or got further, or else when this run began.
    progressed: Instant,
    flushed: Lsn,
}

impl Spare {
    /// From here on, `feedback` holds the primary's slot back for the spare.
    pub fn new(
        dir: SourceDir,
        (primary, slot): (Primary, String),
        spool: Spool,
        slots: Slots,
        feedback: watch::Sender<Feedback>,
        settings: watch::Receiver<Vec<(String, String)>>,
    ) -> Self {
        let spare = Self(Arc::new(Shared {
            dir,
            primary,
            slot,
            spool,
            slots,
            feedback,
            settings,
            heard: Mutex::new(Heard {
                progressed: Instant::now(),
                flushed: Lsn::ZERO,
            }),
            lease: OwnerLease::expired(),
            pairing: tokio::sync::Mutex::new(Membership {
                may_have_spare: true,
            }),
        }));
        spare.hold_primary();
        if spare.listed().is_none() {
            spare.0.lease.hold_for_ever();
        }
        spare
    }

    pub fn lease(&self) -> &OwnerLease {
        &self.0.lease
    }

    /// Renews the lease through the primary, whenever the spare has not done so.
    pub async fn keep_lease(self) {
        let Shared { lease, primary, .. } = &*self.0;
        loop {
            match self.listed() {
                None => lease.hold_for_ever(),
                Some(_) => lease.limit(OwnerLease::LENGTH),
            }
            let asked = Instant::now();
            if !lease.lasts(OwnerLease::LENGTH / 4 * 3) && primary.position().await.is_some() {
                lease.renew(asked);
            }
            sleep(TICK).await;
        }
    }

    /// Reports a spare that is away, gives up waiting for it after `timeout`, and retires it once
    /// its slot is dropped.
    pub async fn watch(self, timeout: Duration, alerts: Alerts) {
        tokio::join!(self.watch_progress(timeout, alerts), self.watch_slot());
    }

    async fn watch_progress(&self, timeout: Duration, alerts: Alerts) {
        let patience = format_duration(timeout);
        let retire = "start it, or retire it with: waltee slot drop waltee_spare";
        loop {
            sleep(TICK).await;
            let (listed, away) = (self.listed(), self.heard().progressed.elapsed());
            let is_lost = (listed.iter()).any(|it| it.slot.condition == SlotState::Lost);
            if listed.is_some() && !is_lost && away > timeout {
                let lost = block_in_place(|| self.0.slots.invalidate(&SlotName::of_spare()));
                lost.unwrap_or_else(|error| warn!("{error}"));
            }
            self.hold_primary();
            let lost = is_lost.then(|| format!(
                "the spare has been away for over {patience}, so the primary no longer keeps WAL for it, and it may be unable to take over; {retire}"
            ));
            let absent = (listed.is_some() && !is_lost && away > SILENCE).then(|| format!(
                "the spare is away or stalled, and the primary keeps WAL for it for up to {patience}; {retire}"
            ));
            let unsure = (!self.0.lease.is_held() && away > SILENCE).then(|| format!(
                "no target runs, since neither the primary nor the spare can tell whether the spare has taken over; mend the way to the primary, or if the spare is down, {retire}"
            ));
            alerts.set(AlertKind::SpareLost, Vec::from_iter(lost));
            alerts.set(
                AlertKind::SpareAbsent,
                absent.into_iter().chain(unsure).collect(),
            );
        }
    }

    async fn watch_slot(&self) {
        let mut backoff = RETIREMENT_BACKOFF;
        loop {
            sleep(TICK).await;
            if self.listed().is_some() || !self.0.primary.is_streaming() {
                continue;
            }
            match self.retire().await {
                Ok(()) => backoff.reset(),
                Err(error) => {
                    warn!("cannot retire the spare yet: {error:#}");
                    backoff.wait().await;
                }
            }
        }
    }

    /// Notes a status update of the spare's stream. It acknowledges nothing during its copy.
    pub(super) fn note_flushed(&self, timeline: Timeline, flushed: Lsn, sent: Lsn) {
        let mut heard = self.heard();
        let has_moved = std::mem::replace(&mut heard.flushed, flushed) != flushed;
        if has_moved || flushed == sent || flushed == Lsn::ZERO {
            heard.progressed = Instant::now();
        }
        if flushed != Lsn::ZERO {
            self.set_hold(Some((timeline, flushed)));
        }
    }

    /// Returns this waltee's record, which it makes when a spare first looks at it.
    async fn pairing(&self) -> Result<Pairing> {
        let (_changing, Shared { dir, slot, .. }) = (self.0.pairing.lock().await, &*self.0);
        if let Some(pairing) = block_in_place(|| Pairing::load(dir))? {
            return Ok(pairing);
        }
        let (generation, id) = (0, u32::from_ne_bytes(random()?));
        let pairing = Pairing {
            role: PairRole::First,
            owner: Owner { generation, id },
            slot: slot.clone(),
            spare: None,
        };
        block_in_place(|| pairing.save(dir))?;
        Ok(pairing)
    }

    /// Makes `id` the spare. Only the primary can tell that an earlier one has not taken over.
    async fn join(&self, id: u32, session: u32) -> Result<()> {
        let mut pairing = self.pairing().await?;
        let mut membership = self.0.pairing.lock().await;
        if pairing.spare != Some(id) || self.listed().is_none() {
            membership.may_have_spare = true;
            let streaming = timeout(SILENCE, self.0.primary.streaming()).await;
            streaming.context("a new spare can join only while it streams from the primary")?;
            self.fence().await?.claim(pairing.owner).await?;
            pairing.spare = Some(id);
            block_in_place(|| pairing.save(&self.0.dir))?;
            if self.listed().is_none() {
                let name = SlotName::of_spare();
                self.keep_wal(self.0.slots.create(&name, self.whole_spool(), session)?)?;
            }
            info!("a spare has joined");
        }
        Ok(())
    }

    /// Has the spare's slot keep all of the spool. Only [`Self::join`] creates that slot, so there
    /// is none while the primary names no owner.
    fn keep_wal(&self, lease: Lease) -> Result<()> {
        ensure!(
            lease.slot().logical.is_none(),
            "its slot \"{}\" belongs to a consumer; drop that",
            lease.name()
        );
        self.heard().progressed = Instant::now();
        let slot = self.whole_spool();
        lease.update(|it| *it = slot);
        block_in_place(|| lease.persist())?;
        self.hold_primary();
        Ok(())
    }

    fn whole_spool(&self) -> Slot {
        Slot::physical(self.0.spool.head().timeline, self.0.spool.start())
    }

    /// Forgets a spare whose slot was dropped. After a takeover the primary goes on naming the
    /// owner, since the waltee that was replaced may yet come back.
    async fn retire(&self) -> Result<()> {
        let (mut membership, dir) = (self.0.pairing.lock().await, &self.0.dir);
        if !membership.may_have_spare || self.listed().is_some() {
            return Ok(());
        }
        if let Some(mut pairing) = block_in_place(|| Pairing::load(dir))?
            && pairing.spare.take().is_some()
        {
            if pairing.owner.generation == 0 {
                self.fence().await?.withdraw(pairing.owner).await?;
            }
            block_in_place(|| pairing.save(dir))?;
            info!("the spare is retired");
        }
        membership.may_have_spare = false;
        Ok(())
    }

    async fn fence(&self) -> Result<Fence> {
        let Shared { primary, slot, .. } = &*self.0;
        Fence::open(primary.conninfo(), &primary.server(), slot).await
    }

    fn listed(&self) -> Option<SlotInfo> {
        let listed = self.0.slots.get(&SlotName::of_spare());
        listed.filter(|it| it.slot.logical.is_none())
    }

    fn hold_primary(&self) {
        let slot = self.listed().map(|it| it.slot);
        let kept = slot.filter(|it| it.condition == SlotState::Sound);
        self.set_hold(kept.map(|it| (it.timeline, it.position)));
    }

    fn set_hold(&self, hold: Option<(Timeline, Lsn)>) {
        (self.0.feedback).send_if_modified(|it| std::mem::replace(&mut it.spare, hold) != hold);
    }

    fn heard(&self) -> MutexGuard<'_, Heard> {
        self.0.heard.lock()
    }
}
