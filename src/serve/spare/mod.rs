//! A source's spare, as its first sees it.
//!
//! The spare streams from the physical slot `waltee_spare`, and the primary is told of no WAL
//! beyond that slot. A spare that makes no progress for `spare_timeout` loses its place. Dropping
//! the slot retires it.

mod pairing;
mod session;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use humantime::format_duration;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::watch;
use tokio::task::block_in_place;
use tokio::time::sleep;
use tracing::warn;

use crate::alerts::{AlertKind, Alerts};
use crate::store::{SlotInfo, SlotName, SlotState, Slots, SourceDir, Spool};
use crate::upstream::{Feedback, OwnerLease, Primary};
use crate::wal::{Lsn, Timeline};

const TICK: Duration = Duration::from_millis(100);
/// A spare reports its position every second.
const SILENCE: Duration = Duration::from_secs(5);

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
    pairing: tokio::sync::Mutex<()>,
    /// Only a retirement that has succeeded clears this, and only a spare that joins sets it again.
    may_have_spare: AtomicBool,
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
            pairing: Default::default(),
            may_have_spare: AtomicBool::new(true),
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
            if !lease.lasts(OwnerLease::LENGTH / 4 * 3) && primary.answers().await {
                lease.renew(asked);
            }
            sleep(TICK).await;
        }
    }

    /// Reports a spare that is away, and gives up waiting for it after `timeout`.
    pub async fn watch(self, timeout: Duration, alerts: Alerts) {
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
