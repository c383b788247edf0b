//! Trimming the spool and the change log behind their readers, within `max_size`.
//!
//! All of a source's files count. Above the cap, history goes first, then the slowest consumers,
//! then what a failed decoder would resume from. A physical slot always keeps its place, and nobody
//! loses theirs unwarned. The first and the last also go for a disk that is full below the cap,
//! as does the link's cache.

use std::collections::BTreeMap;
use std::time::{Duration, Instant, SystemTime};

use bytesize::ByteSize;
use tokio::sync::watch;
use tokio::task::block_in_place;
use tokio::time::timeout;
use tracing::{error, warn};

use super::decoding::{Decoding, ToastStatus};
use crate::alerts::{AlertKind, Alerts};
use crate::edge::CentreCache;
use crate::store::{
    ChangeLog, Headroom, LogStatus, SlotInfo, SlotName, Slots, SourceDir, Space, Spool, anchor,
    disk,
};
use crate::wal::Lsn;

const INTERVAL: Duration = Duration::from_secs(1);
const LOW_DISK_INTERVAL: Duration = Duration::from_millis(100);
/// The least time from the first warning to the loss that it warns of.
const GRACE_PERIOD: Duration = Duration::from_secs(5);
const REMINDER: Duration = Duration::from_secs(60);
/// With no cap, a slot that nobody reads gets a warning once it holds this much.
const LARGE_IDLE_SLOT: u64 = 1 << 30;

pub struct Retention {
    dir: SourceDir,
    spool: Spool,
    log: ChangeLog,
    slots: Slots,
    headroom: Headroom,
    page_cache: CentreCache,
    alerts: Alerts,
    decoder_needs: watch::Receiver<Lsn>,
    checkpoints: watch::Receiver<Vec<Lsn>>,
    toast: watch::Receiver<ToastStatus>,
    /// On a spare, what its first keeps. That alone decides which slots lose their place.
    first: Option<watch::Receiver<Floors>>,
    keep_history: Duration,
    max_size: Option<u64>,
    /// The size of the files that are neither WAL nor changes, in this round.
    other_files: u64,
    /// A full disk has cost the failed decoder its WAL.
    decoder_is_given_up: bool,
    warnings: Warnings,
    notices: watch::Sender<Vec<RetentionWarning>>,
}

/// A current warning, with its remedy.
#[derive(Clone)]
pub struct RetentionWarning {
    pub slot: Option<SlotName>,
    /// The limit is already exceeded, or trimming fails.
    pub is_error: bool,
    pub message: String,
}

/// The decoder as a reader of the spool.
#[derive(Clone, Copy)]
struct DecoderNeeds {
    needs: Lsn,
    failed: bool,
}

/// The oldest positions to keep.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Floors {
    pub spool: Lsn,
    pub log: Lsn,
}

impl Retention {
    pub fn new(decoding: &Decoding, first: Option<watch::Receiver<Floors>>) -> Self {
        Self {
            first,
            dir: decoding.dir.clone(),
            spool: decoding.spool.clone(),
            log: decoding.log.clone(),
            slots: decoding.slots.clone(),
            headroom: decoding.headroom.clone(),
            page_cache: decoding.primary.conninfo().page_cache().clone(),
            alerts: decoding.alerts.clone(),
            decoder_needs: decoding.needs.subscribe(),
            checkpoints: decoding.checkpoints.subscribe(),
            toast: decoding.toast.subscribe(),
            keep_history: decoding.keep_history,
            max_size: decoding.max_size,
            other_files: 0,
            decoder_is_given_up: false,
            warnings: Warnings::default(),
            notices: watch::Sender::default(),
        }
    }

    pub fn notices(&self) -> watch::Receiver<Vec<RetentionWarning>> {
        self.notices.subscribe()
    }

    /// Trims after each checkpoint and from time to time, until it is dropped.
    pub async fn run(mut self) {
        loop {
            let interval = match self.headroom.space().is_low() {
                true => LOW_DISK_INTERVAL,
                false => INTERVAL,
            };
            let checkpointed = async {
                if self.checkpoints.changed().await.is_err() {
                    std::future::pending().await
                }
            };
            timeout(interval, checkpointed).await.ok();
            if let Err(cause) = block_in_place(|| self.enforce()) {
                let message = format!("{cause}; nothing is trimmed until that is mended");
                self.warnings.about(Subject::Disk).raise(true, message);
            }
            self.notices.send_replace(self.warnings.end_round());
        }
    }

    /// Trims once. It needs no free space.
    fn enforce(&mut self) -> disk::Result<()> {
        let (space, decoder) = (self.headroom.adjust(), self.decoder());
        if space.deficit() > 0 {
            self.page_cache.make_room();
        }
        self.other_files = (self.dir.size_beside_logs()).saturating_sub(self.log.retired_size());
        self.warn_of_other_files();
        let damaged = Vec::from_iter(self.slots.damaged().iter().map(ToString::to_string));
        // What a damaged slot holds is not known, so all history stays for it that has room.
        let keep = match damaged.is_empty() {
            true => self.keep_history,
            false => Duration::MAX,
        };
        self.alerts.set(AlertKind::SlotDamaged, damaged);
        let first = self.first.as_ref().map(|it| *it.borrow());
        let (mut consumers, mut standbys): (Vec<_>, Vec<_>) = (self.slots.list().into_iter())
            .filter(|_| first.is_none())
            .filter_map(|listed| Some((listed.holds?, listed)))
            .partition(|(_, listed)| listed.slot.logical.is_some());
        consumers.sort_by_key(|&(holds, _)| holds);
        standbys.sort_by_key(|&(holds, _)| holds);

        let standby = standbys.first().map_or(Lsn::MAX, |&(holds, _)| holds);
        let fill = self.toast.borrow().filling.map_or(Lsn::MAX, |it| it.redo);
        let spool = standby.min(fill).min(self.decoder_floor(decoder, space));
        // A restart or a failover takes the log back to where the decoder would resume.
        let mut log = decoder.needs;
        for (holds, consumer) in &consumers {
            if self.enforce_on_consumer(consumer, *holds, spool)? {
                log = log.min(*holds);
            }
        }
        let needed = Floors {
            spool: first.map_or(spool, |it| it.spool.min(spool)),
            log: first.map_or(log, |it| it.log.min(log)),
        };
        if let Some((holds, slowest)) = standbys.first() {
            self.warn_of_standby(slowest, *holds, needed);
        }
        let floors = self.with_history(needed, keep, space)?;
        self.spool.trim(floors.spool)?;
        self.log.trim(floors.log)
    }

    /// A decoder that waits for space cannot tell that a standby has moved on, so the checkpoint
    /// that it would go back to is worked out here too.
    fn decoder(&self) -> DecoderNeeds {
        // The promoted standby's slot may be dropped before the decoder has gone back to its fork.
        let timeline = self.log.head().borrow().timeline;
        let unmet = self.spool.fork_from(timeline).unwrap_or(Lsn::MAX);
        let (fork, start) = (self.slots.earliest_fork().min(unmet), self.spool.start());
        let anchor = anchor(&self.checkpoints.borrow(), fork, start);
        DecoderNeeds {
            needs: anchor.max(*self.decoder_needs.borrow()),
            failed: matches!(self.log.head().borrow().status, LogStatus::Stopped(_)),
        }
    }

    /// Returns the oldest WAL that the decoder may keep.
    fn decoder_floor(&mut self, decoder: DecoderNeeds, space: Space) -> Lsn {
        let held = self.spool.size_from(decoder.needs);
        let mut limit = (self.max_size).map_or(u64::MAX, |cap| share(cap, self.other_files));
        if space.is_full || self.decoder_is_given_up && space.deficit() > 0 {
            limit = limit.min(held.saturating_sub(space.deficit()));
        }
        if !decoder.failed || decoder.needs == Lsn::MAX || held <= limit / 4 * 3 {
            return decoder.needs;
        }
        let warning = self.warnings.about(Subject::Decoder);
        let message = format!(
            "the failed decoder needs {} of WAL to resume; what is beyond max_size or the disk's room is given up for the relay's sake",
            ByteSize(held)
        );
        warning.raise(false, message);
        if held <= limit || !(self.decoder_is_given_up || warning.is_past_grace_period()) {
            return decoder.needs;
        }
        self.decoder_is_given_up |= space.is_full;
        Lsn(self.spool.head().written.0.saturating_sub(limit))
    }

    /// Nothing here can shrink these files, so the operator is told when they alone pass the cap.
    fn warn_of_other_files(&mut self) {
        if self.max_size.is_none_or(|cap| self.other_files <= cap) {
            return;
        }
        let dir = &self.dir;
        let parts = [
            (dir.spill(), "end the large transactions on the primary"),
            (dir.pages(), "have the primary checkpoint more often"),
            (dir.toast(), "leave tables out of toast_tables"),
            (dir.orphans(), "remove the orphans that are dealt with"),
            (dir.checkpoints(), "drop the databases that are not needed"),
        ];
        let sized = parts.map(|(path, remedy)| (disk::size(&path), path, remedy));
        if let Some((size, path, remedy)) = sized.into_iter().max() {
            let (path, size) = (path.display(), ByteSize(size));
            let message =
                format!("over max_size: {path} holds {size}; raise max_size, or {remedy}");
            (self.warnings.about(Subject::OtherFiles)).raise(false, message);
        }
    }

    /// Returns whether the consumer keeps its place. WAL that others hold takes at most half the cap
    /// from the consumers, and the decoder's own files nothing: their loss would not free those.
    fn enforce_on_consumer(
        &mut self,
        consumer: &SlotInfo,
        holds: Lsn,
        spool: Lsn,
    ) -> disk::Result<bool> {
        let (name, newest) = (&consumer.name, self.log.needed_from(Lsn::MAX));
        let held = self.log.needed_from(holds).saturating_sub(newest);
        let Some(cap) = self.max_size else {
            self.warn_if_idle(consumer, held);
            return Ok(true);
        };
        let share = share(cap, self.spool.size_from(spool) + newest);
        if held <= share / 4 * 3 {
            return Ok(true);
        }
        let warning = self.warnings.about(Subject::Slot(name.clone()));
        let (over, held, share) = (held > share, ByteSize(held), ByteSize(share));
        if over && warning.is_past_grace_period() {
            self.slots.invalidate(name)?;
            error!(
                "slot \"{name}\" lost its place at {holds}: it held {held}, and max_size leaves {share}; drop it, create it again and take a new copy"
            );
            return Ok(false);
        }
        let message = format!(
            "slot \"{name}\" holds {held} and loses its place above {share}; let its consumer catch up, or raise max_size"
        );
        warning.raise(false, message);
        Ok(true)
    }

    fn warn_of_standby(&mut self, standby: &SlotInfo, holds: Lsn, needed: Floors) {
        let (name, held) = (&standby.name, self.spool.size_from(holds));
        let segment = self.spool.cluster().segment_size.bytes();
        let to_blame = |cap| held > u64::max(cap / 2, 2 * segment);
        match self.max_size {
            Some(cap) if to_blame(cap) && self.size(needed) > cap => {
                let message = format!(
                    "over max_size: slot \"{name}\" holds {} of WAL, and a standby never loses its place; start it, or run: waltee slot drop {name}",
                    ByteSize(held)
                );
                (self.warnings.about(Subject::Slot(name.clone()))).raise(true, message);
            }
            _ => self.warn_if_idle(standby, held),
        }
    }

    fn warn_if_idle(&mut self, listed: &SlotInfo, held: u64) {
        let name = &listed.name;
        if listed.user.is_none() && held > LARGE_IDLE_SLOT {
            let held = ByteSize(held);
            let message = format!(
                "slot \"{name}\" is not in use, and holds {held}; drop it if it is retired"
            );
            (self.warnings.about(Subject::Slot(name.clone()))).raise(false, message);
        }
    }

    /// Lowers the floors by as much history as is wanted and fits.
    fn with_history(
        &mut self,
        needed: Floors,
        keep: Duration,
        space: Space,
    ) -> disk::Result<Floors> {
        let since = SystemTime::now().checked_sub(keep);
        let since = since.unwrap_or(SystemTime::UNIX_EPOCH);
        let (wal, changes) = (
            self.spool.written_since(since, needed.spool)?,
            self.log.written_since(since)?,
        );
        let keeping_from = |oldest: Lsn| Floors {
            spool: needed.spool.min(wal.max(oldest)),
            log: needed.log.min(changes.max(oldest)),
        };
        let (mut cap, end) = (self.max_size.unwrap_or(u64::MAX), self.spool.head().written);
        let wanted = self.size(keeping_from(Lsn::ZERO));
        if space.deficit() > 0 && wanted > self.size(needed) {
            let stored = self.size(Floors {
                spool: Lsn::ZERO,
                log: Lsn::ZERO,
            });
            cap = cap.min(stored.saturating_sub(space.deficit()));
            let message = "the disk is nearly full, so history goes before its time; free some space, or lower keep_history";
            (self.warnings.about(Subject::History)).raise(false, message.into());
        }
        let (mut low, mut high) = (0, end.0);
        while low < high && self.size(keeping_from(Lsn(low))) > cap {
            let middle = low.midpoint(high);
            match self.size(keeping_from(Lsn(middle))) > cap {
                true => low = middle + 1,
                false => high = middle,
            }
        }
        Ok(keeping_from(Lsn(low)))
    }

    fn size(&self, floors: Floors) -> u64 {
        self.spool.size_from(floors.spool) + self.log.size_from(floors.log) + self.other_files
    }
}

/// Returns what `taken` leaves of `cap`, and at least half.
fn share(cap: u64, taken: u64) -> u64 {
    (cap / 2).max(cap.saturating_sub(taken))
}

/// The current warnings. One that is not renewed in a round is forgotten.
#[derive(Default)]
struct Warnings(BTreeMap<Subject, Warning>);

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Subject {
    Decoder,
    Disk,
    History,
    OtherFiles,
    Slot(SlotName),
}

struct Warning {
    since: Instant,
    renewed: bool,
    logged: Option<Instant>,
    latest: Option<(bool, String)>,
}

impl Warnings {
    /// Renews the warning about `subject`, or starts one.
    fn about(&mut self, subject: Subject) -> &mut Warning {
        let warning = self.0.entry(subject).or_insert(Warning {
            since: Instant::now(),
            renewed: false,
            logged: None,
            latest: None,
        });
        warning.renewed = true;
        warning
    }

    /// Returns the warnings that were raised in this round.
    fn end_round(&mut self) -> Vec<RetentionWarning> {
        // History goes in fits, and each would be logged as news.
        let lingers = |subject: &Subject, it: &Warning| {
            *subject == Subject::History && it.since.elapsed() < REMINDER
        };
        (self.0).retain(|subject, it| std::mem::take(&mut it.renewed) || lingers(subject, it));
        let notices = self.0.iter_mut().filter_map(|(subject, warning)| {
            let (is_error, message) = warning.latest.take()?;
            let slot = match subject {
                Subject::Slot(name) => Some(name.clone()),
                _ => None,
            };
            Some(RetentionWarning {
                slot,
                is_error,
                message,
            })
        });
        notices.collect()
    }
}

impl Warning {
    fn is_past_grace_period(&self) -> bool {
        self.since.elapsed() >= GRACE_PERIOD
    }

    /// Sets the warning's message for this round, and logs it from time to time.
    fn raise(&mut self, is_error: bool, message: String) {
        if self.logged.is_none_or(|at| at.elapsed() >= REMINDER) {
            self.logged = Some(Instant::now());
            match is_error {
                true => error!("{message}"),
                false => warn!("{message}"),
            }
        }
        self.latest = Some((is_error, message));
    }
}
