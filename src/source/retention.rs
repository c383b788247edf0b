//! Trimming the spool and the change log behind their readers, within `max_size`.
//!
//! Above the cap, history goes first, then the hindmost consumers, then what a failed decoder
//! would resume from. A physical slot always keeps its place, and nobody loses theirs unwarned.

use std::collections::BTreeMap;
use std::time::{Duration, Instant, SystemTime};

use bytesize::ByteSize;
use tokio::sync::watch;
use tokio::task::block_in_place;
use tokio::time::sleep;
use tracing::{error, warn};

use crate::config::SourceConfig;
use crate::store::{ChangeLog, Listed, SlotName, Slots, Spool, disk};
use crate::wal::Lsn;

const INTERVAL: Duration = Duration::from_secs(1);
/// The least time from the first warning to the loss that it warns of.
const NOTICE: Duration = Duration::from_secs(5);
const REMINDER: Duration = Duration::from_secs(60);
/// With no cap, a slot that nobody reads is pointed out once it holds this much.
const CONSPICUOUS: u64 = 1 << 30;

pub struct Retention {
    spool: Spool,
    log: ChangeLog,
    slots: Slots,
    keep_history: Duration,
    max_size: Option<u64>,
    warnings: Warnings,
    notices: watch::Sender<Vec<Notice>>,
}

/// A warning that stands, with its remedy.
#[derive(Clone)]
pub struct Notice {
    pub slot: Option<SlotName>,
    /// The harm is being done, and not only foreseen.
    pub grave: bool,
    pub message: String,
}

/// The decoder as a reader of the spool.
#[derive(Clone, Copy)]
pub struct Decoder {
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

    pub fn notices(&self) -> watch::Receiver<Vec<Notice>> {
        self.notices.subscribe()
    }

    /// Trims from time to time, until it is dropped.
    pub async fn run(mut self, decoder: impl Fn() -> Decoder) {
        loop {
            sleep(INTERVAL).await;
            self.warnings.begin_round();
            if let Err(cause) = block_in_place(|| self.enforce(decoder())) {
                let message = format!("{cause}; nothing is trimmed until that is mended");
                self.warnings.about(Subject::Disk).say(true, message);
            }
            self.notices.send_replace(self.warnings.standing());
        }
    }

    /// One round. It needs no free space.
    fn enforce(&mut self, decoder: Decoder) -> disk::Result<()> {
        let (mut consumers, mut standbys): (Vec<_>, Vec<_>) = (self.slots.list().into_iter())
            .filter_map(|listed| Some((listed.holds?, listed)))
            .partition(|(_, listed)| listed.slot.logical.is_some());
        consumers.sort_by_key(|&(holds, _)| holds);
        standbys.sort_by_key(|&(holds, _)| holds);

        let standby = standbys.first().map_or(Lsn::MAX, |&(holds, _)| holds);
        let spool = standby.min(self.judge_decoder(decoder));
        // A restart or a failover takes the log back to where the decoder would resume.
        let mut log = decoder.needs;
        for (holds, consumer) in &consumers {
            if self.judge_consumer(consumer, *holds, spool)? {
                log = log.min(*holds);
            }
        }
        let needed = Floors { spool, log };
        if let Some((holds, hindmost)) = standbys.first() {
            self.judge_standby(hindmost, *holds, needed);
        }
        let floors = self.with_history(needed)?;
        self.spool.trim(floors.spool)?;
        self.log.trim(floors.log)
    }

    /// What the decoder may keep.
    fn judge_decoder(&mut self, decoder: Decoder) -> Lsn {
        let held = self.spool.size_from(decoder.needs);
        let Some(cap) = self
            .max_size
            .filter(|&cap| decoder.failed && held > cap / 4 * 3)
        else {
            return decoder.needs;
        };
        let warning = self.warnings.about(Subject::Decoder);
        let (over, shown) = (held > cap && warning.has_had_notice(), ByteSize(held));
        let message = format!(
            "the failed decoder needs {shown} of WAL to resume; what is beyond max_size is given up for the relay's sake"
        );
        warning.say(false, message);
        match over {
            true => Lsn(self.spool.head().written.0.saturating_sub(cap)),
            false => decoder.needs,
        }
    }

    /// Whether the consumer keeps its place. WAL that others hold takes at most half of the cap
    /// from the consumers: their loss would not free it.
    fn judge_consumer(&mut self, consumer: &Listed, holds: Lsn, spool: Lsn) -> disk::Result<bool> {
        let (name, newest) = (&consumer.name, self.log.size_from(Lsn::MAX));
        let held = self.log.size_from(holds).saturating_sub(newest);
        let Some(cap) = self.max_size else {
            self.point_out(consumer, held);
            return Ok(true);
        };
        let share = (cap / 2).max(cap.saturating_sub(self.spool.size_from(spool) + newest));
        if held <= share / 4 * 3 {
            return Ok(true);
        }
        let warning = self.warnings.about(Subject::Slot(name.clone()));
        let (over, held, share) = (held > share, ByteSize(held), ByteSize(share));
        if over && warning.has_had_notice() {
            self.slots.lose(name)?;
            error!(
                "slot \"{name}\" lost its place at {holds}: it held {held}, and max_size leaves {share}; drop it, create it again and take a new copy"
            );
            return Ok(false);
        }
        let message = format!(
            "slot \"{name}\" holds {held} and loses its place above {share}; let its consumer catch up, or raise max_size"
        );
        warning.say(false, message);
        Ok(true)
    }

    fn judge_standby(&mut self, standby: &Listed, holds: Lsn, needed: Floors) {
        let (name, held) = (&standby.name, self.spool.size_from(holds));
        let segment = self.spool.cluster().segment_size.bytes();
        let to_blame = |cap| held > u64::max(cap / 2, 2 * segment);
        match self.max_size {
            Some(cap) if to_blame(cap) && self.size(needed) > cap => {
                let message = format!(
                    "over max_size: slot \"{name}\" holds {} of WAL, and a standby never loses its place; start it, or run: waltee slot drop {name}",
                    ByteSize(held)
                );
                (self.warnings.about(Subject::Slot(name.clone()))).say(true, message);
            }
            _ => self.point_out(standby, held),
        }
    }

    fn point_out(&mut self, listed: &Listed, held: u64) {
        let name = &listed.name;
        if listed.user.is_none() && held > CONSPICUOUS {
            let held = ByteSize(held);
            let message = format!(
                "slot \"{name}\" is not in use, and holds {held}; drop it if it is retired"
            );
            (self.warnings.about(Subject::Slot(name.clone()))).say(false, message);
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

/// The warnings that stand. One that is not renewed in a round is forgotten.
#[derive(Default)]
pub struct Warnings {
    current: BTreeMap<Subject, Warning>,
    previous: BTreeMap<Subject, Warning>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Subject {
    Decoder,
    Disk,
    Slot(SlotName),
}

struct Warning {
    since: Instant,
    logged: Option<Instant>,
    said: Option<(bool, String)>,
}

impl Warnings {
    fn begin_round(&mut self) {
        self.previous = std::mem::take(&mut self.current);
    }

    fn about(&mut self, subject: Subject) -> &mut Warning {
        let warning = self.previous.remove(&subject).unwrap_or(Warning {
            since: Instant::now(),
            logged: None,
            said: None,
        });
        self.current.entry(subject).or_insert(warning)
    }

    fn standing(&mut self) -> Vec<Notice> {
        let notices = self.current.iter_mut().filter_map(|(subject, warning)| {
            let (grave, message) = warning.said.take()?;
            let slot = match subject {
                Subject::Slot(name) => Some(name.clone()),
                Subject::Decoder | Subject::Disk => None,
            };
            Some(Notice {
                slot,
                grave,
                message,
            })
        });
        notices.collect()
    }
}

impl Warning {
    fn has_had_notice(&self) -> bool {
        self.since.elapsed() >= NOTICE
    }

    /// Gives the warning its words for this round, and logs them from time to time.
    fn say(&mut self, grave: bool, message: String) {
        if self.logged.is_none_or(|at| at.elapsed() >= REMINDER) {
            self.logged = Some(Instant::now());
            match grave {
                true => error!("{message}"),
                false => warn!("{message}"),
            }
        }
        self.said = Some((grave, message));
    }
}
