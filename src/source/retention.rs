//! Trimming the spool and the change log behind their readers, within `max_size`.
//!
//! Above the cap, history goes first, then the slowest consumers, then what a failed decoder
//! would resume from. A physical slot always keeps its place, and nobody loses theirs unwarned.

use std::collections::BTreeMap;
use std::time::{Duration, Instant, SystemTime};

use bytesize::ByteSize;
use tokio::sync::watch;
use tokio::task::block_in_place;
use tokio::time::sleep;
use tracing::{error, warn};

use crate::config::SourceConfig;
use crate::store::{ChangeLog, SlotInfo, SlotName, Slots, Spool, disk};
use crate::wal::Lsn;

const INTERVAL: Duration = Duration::from_secs(1);
/// The least time from the first warning to the loss that it warns of.
const GRACE_PERIOD: Duration = Duration::from_secs(5);
const REMINDER: Duration = Duration::from_secs(60);
/// With no cap, a slot that nobody reads gets a warning once it holds this much.
const LARGE_IDLE_SLOT: u64 = 1 << 30;

pub struct Retention {
    spool: Spool,
    log: ChangeLog,
    slots: Slots,
    keep_history: Duration,
    max_size: Option<u64>,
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
pub struct DecoderNeeds {
    pub needs: Lsn,
    pub failed: bool,
}

/// The oldest positions to keep.
#[derive(Clone, Copy, PartialEq)]
struct Floors {
    spool: Lsn,
    log: Lsn,
}

impl Retention {
    pub fn new(config: &SourceConfig, spool: Spool, log: ChangeLog, slots: Slots) -> Self {
        Self {
            spool,
            log,
            slots,
            keep_history: config.keep_history,
            max_size: config.max_size,
            warnings: Warnings::default(),
            notices: watch::Sender::default(),
        }
    }

    pub fn notices(&self) -> watch::Receiver<Vec<RetentionWarning>> {
        self.notices.subscribe()
    }

    /// Trims from time to time, until it is dropped.
    pub async fn run(mut self, decoder: impl Fn() -> DecoderNeeds) {
        loop {
            sleep(INTERVAL).await;
            if let Err(cause) = block_in_place(|| self.enforce(decoder())) {
                let message = format!("{cause}; nothing is trimmed until that is mended");
                self.warnings.about(Subject::Disk).raise(true, message);
            }
            self.notices.send_replace(self.warnings.end_round());
        }
    }

    /// Trims once. It needs no free space.
    fn enforce(&mut self, decoder: DecoderNeeds) -> disk::Result<()> {
        let (mut consumers, mut standbys): (Vec<_>, Vec<_>) = (self.slots.list().into_iter())
            .filter_map(|listed| Some((listed.holds?, listed)))
            .partition(|(_, listed)| listed.slot.logical.is_some());
        consumers.sort_by_key(|&(holds, _)| holds);
        standbys.sort_by_key(|&(holds, _)| holds);

        let standby = standbys.first().map_or(Lsn::MAX, |&(holds, _)| holds);
        let spool = standby.min(self.decoder_floor(decoder));
        // A restart or a failover takes the log back to where the decoder would resume.
        let mut log = decoder.needs;
        for (holds, consumer) in &consumers {
            if self.enforce_on_consumer(consumer, *holds, spool)? {
                log = log.min(*holds);
            }
        }
        let needed = Floors { spool, log };
        if let Some((holds, slowest)) = standbys.first() {
            self.warn_of_standby(slowest, *holds, needed);
        }
        let floors = self.with_history(needed)?;
        self.spool.trim(floors.spool)?;
        self.log.trim(floors.log)
    }

    /// Returns the oldest WAL that the decoder may keep.
    fn decoder_floor(&mut self, decoder: DecoderNeeds) -> Lsn {
        let held = self.spool.size_from(decoder.needs);
        let Some(cap) = self
            .max_size
            .filter(|&cap| decoder.failed && held > cap / 4 * 3)
        else {
            return decoder.needs;
        };
        let warning = self.warnings.about(Subject::Decoder);
        let (over, shown) = (held > cap && warning.is_past_grace_period(), ByteSize(held));
        let message = format!(
            "the failed decoder needs {shown} of WAL to resume; what is beyond max_size is given up for the relay's sake"
        );
        warning.raise(false, message);
        match over {
            true => Lsn(self.spool.head().written.0.saturating_sub(cap)),
            false => decoder.needs,
        }
    }

    /// Returns whether the consumer keeps its place. WAL that others hold takes at most half the cap
    /// from the consumers: their loss would not free it.
    fn enforce_on_consumer(
        &mut self,
        consumer: &SlotInfo,
        holds: Lsn,
        spool: Lsn,
    ) -> disk::Result<bool> {
        let (name, newest) = (&consumer.name, self.log.size_from(Lsn::MAX));
        let held = self.log.size_from(holds).saturating_sub(newest);
        let Some(cap) = self.max_size else {
            self.warn_if_idle(consumer, held);
            return Ok(true);
        };
        let share = (cap / 2).max(cap.saturating_sub(self.spool.size_from(spool) + newest));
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
    fn with_history(&self, needed: Floors) -> disk::Result<Floors> {
        let since = SystemTime::now().checked_sub(self.keep_history);
        let since = since.unwrap_or(SystemTime::UNIX_EPOCH);
        let (wal, changes) = (
            self.spool.written_since(since, needed.spool)?,
            self.log.written_since(since)?,
        );
        let keeping_from = |oldest: Lsn| Floors {
            spool: needed.spool.min(wal.max(oldest)),
            log: needed.log.min(changes.max(oldest)),
        };
        let (cap, end) = (self.max_size.unwrap_or(u64::MAX), self.spool.head().written);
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
        self.spool.size_from(floors.spool) + self.log.size_from(floors.log)
    }
}

/// The current warnings. One that is not renewed in a round is forgotten.
#[derive(Default)]
struct Warnings(BTreeMap<Subject, Warning>);

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Subject {
    Decoder,
    Disk,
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
        self.0.retain(|_, it| std::mem::take(&mut it.renewed));
        let notices = self.0.iter_mut().filter_map(|(subject, warning)| {
            let (is_error, message) = warning.latest.take()?;
            let slot = match subject {
                Subject::Slot(name) => Some(name.clone()),
                Subject::Decoder | Subject::Disk => None,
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
