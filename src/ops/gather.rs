//! Reading a [`Report`] off the sources. It blocks on the disk.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use super::report::{Consumer, Progress, Report, Role, SourceReport, Wan};
use super::trend::Clock;
use super::{faults, holders};
use crate::source::{Overview, Phase, SourceHandles, SourceState};
use crate::store::{Condition, Listed};
use crate::targets::{self, Status};
use crate::upstream::Contact;
use crate::wal::Lsn;

/// A running source at one moment.
pub struct Look<'a> {
    pub parts: &'a SourceHandles,
    pub readers: Vec<Reader>,
    clock: &'a Clock,
    end: Lsn,
    now: Instant,
}

/// A slot, a target, or a target with its slot.
pub struct Reader {
    pub name: String,
    pub role: Role,
    pub slot: Option<Listed>,
    pub target: Option<Status>,
}

pub fn report(overview: &Overview, clock_of: impl Fn(&str) -> Clock) -> Report {
    let sources = overview.sources.iter();
    let space = nix::sys::statvfs::statvfs(&overview.data_dir).ok();
    let mut report = Report {
        version: env!("CARGO_PKG_VERSION").into(),
        disk_free_bytes: space.map(|it| it.blocks_available().saturating_mul(it.fragment_size())),
        faults: faults::of_process(overview),
        sources: (sources.map(|it| source(it, &clock_of(&it.config.name)))).collect(),
    };
    report.sort();
    report
}

/// Where the primary's WAL ends, for all that is known.
pub fn wal_end(parts: &SourceHandles) -> Lsn {
    parts.spool.head().written.max(parts.primary.wal_end())
}

fn source(vitals: &SourceState, clock: &Clock) -> SourceReport {
    let phase = vitals.phase();
    let look = match &phase {
        Phase::Running(parts) => Some(Look::new(parts, clock)),
        _ => None,
    };
    let faults = faults::of_source(vitals, &phase, look.as_ref());
    let traffic = vitals.config.primary.traffic();
    SourceReport {
        name: vitals.config.name.clone(),
        health: faults
            .iter()
            .map(|it| it.severity)
            .max()
            .unwrap_or_default(),
        wan: Wan {
            received_bytes: traffic.received(),
            sent_bytes: traffic.sent(),
        },
        disk: holders::disk(vitals, look.as_ref()),
        faults,
        ..look.map(|look| look.positions()).unwrap_or_default()
    }
}

impl<'a> Look<'a> {
    pub fn new(parts: &'a SourceHandles, clock: &'a Clock) -> Self {
        Self {
            // The end is read first, so that nobody lags by what came while this looked.
            end: wal_end(parts),
            readers: readers(parts),
            now: Instant::now(),
            parts,
            clock,
        }
    }

    /// The part of a report that tells who has come how far.
    pub fn positions(&self) -> SourceReport {
        let (head, decoded) = (
            self.parts.spool.head(),
            self.parts.log.head().borrow().decoded,
        );
        let replayed = self.readers.iter().filter_map(|it| self.replayed(it)).min();
        SourceReport {
            streaming: matches!(self.parts.primary.contact(), Contact::Streaming),
            timeline: Some(head.timeline.0),
            received: self.progress(head.flushed),
            decoded: self.progress(decoded),
            replayed: replayed.and_then(|position| self.progress(position)),
            consumers: self.readers.iter().map(|it| self.consumer(it)).collect(),
            ..SourceReport::default()
        }
    }

    /// For how long there has been WAL beyond `position`. What came before this process began is
    /// dated by the file that holds it.
    pub fn age(&self, position: Lsn) -> Duration {
        if position >= self.end {
            return Duration::ZERO;
        }
        let age = self.clock.age(position, self.now);
        if !self.clock.is_before_its_time(position) {
            return age;
        }
        let SourceHandles { spool, log, .. } = self.parts;
        let segment = (position < spool.head().written).then(|| spool.locate(position).0);
        let changes = log.locate(position).filter(|_| position < spool.start());
        let age_of = |path: PathBuf| path.metadata().ok()?.modified().ok()?.elapsed().ok();
        let ages = [segment, changes].into_iter().flatten().filter_map(age_of);
        ages.fold(age, Duration::max)
    }

    /// For how long WAL has been written without any being synced.
    pub fn unsynced_for(&self) -> Duration {
        self.clock.unsynced_for(self.now)
    }

    pub fn replayed(&self, reader: &Reader) -> Option<Lsn> {
        let slot = (reader.slot.as_ref()).filter(|_| reader.role == Role::Physical)?;
        self.parts.standbys.replayed(slot.user?)
    }

    fn progress(&self, position: Lsn) -> Option<Progress> {
        (position != Lsn::ZERO).then(|| Progress {
            position: position.to_string(),
            lag_bytes: self.end.since(position),
            lag_seconds: self.age(position).as_millis() as f64 / 1000.0,
        })
    }

    fn consumer(&self, reader: &Reader) -> Consumer {
        let slot = reader.slot.as_ref();
        let state = match (&reader.target, slot.map(|it| (it.slot.condition, it))) {
            (_, Some((Condition::Lost, _))) => "lost",
            (Some(target), _) => target.word(),
            (_, Some((Condition::SawOrphans { .. }, _))) => "stopped",
            (_, Some((_, listed))) if listed.user.is_some() => "streaming",
            (_, Some((_, listed))) if listed.error.is_some() => "stopped",
            _ => "idle",
        };
        let position = self.replayed(reader).or(slot.map(|it| it.slot.position));
        Consumer {
            name: reader.name.clone(),
            kind: reader.role,
            state: state.into(),
            temporary: reader.target.is_none() && slot.is_some_and(|it| it.temporary),
            progress: (position.filter(|_| state != "lost")).and_then(|it| self.progress(it)),
        }
    }
}

fn readers(parts: &SourceHandles) -> Vec<Reader> {
    let (mut slots, mut readers) = (parts.slots.list(), Vec::new());
    for status in parts.targets.list() {
        let own = |it: &mut Listed| target_of(it) == Some(&status.target);
        readers.push(Reader {
            name: status.target.clone(),
            role: Role::Target,
            slot: slots.extract_if(.., own).next(),
            target: Some(status.clone()),
        });
    }
    readers.extend(slots.into_iter().map(|listed| {
        let (role, name) = match (&listed.slot.logical, target_of(&listed)) {
            (None, _) => (Role::Physical, listed.name.as_str()),
            (_, None) => (Role::Logical, listed.name.as_str()),
            (_, Some(target)) => (Role::Target, target),
        };
        Reader {
            name: name.to_owned(),
            role,
            slot: Some(listed),
            target: None,
        }
    }));
    readers
}

/// The name of the target that a slot was made for.
fn target_of(listed: &Listed) -> Option<&str> {
    let is_a_targets = listed.slot.logical.as_ref()?.plugin == targets::PLUGIN;
    (listed.name.as_str().strip_prefix("target_")).filter(|_| is_a_targets)
}
