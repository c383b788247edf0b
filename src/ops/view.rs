//! A running source at one moment: its consumers, their positions and their lag.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use super::report::{Check, Consumer, HolderKind, Progress, SourceReport};
use super::trend::WalClock;
use crate::source::SourceHandles;
use crate::store::{SlotInfo, SlotState};
use crate::targets::{self, TargetStatus};
use crate::targets::{ConsumerState, TableCheck};
use crate::wal::Lsn;

pub struct SourceView<'a> {
    pub handles: &'a SourceHandles,
    pub consumers: Vec<ConsumerView>,
    clock: &'a WalClock,
    end: Lsn,
    now: Instant,
}

/// A slot, a target, or a target with its slot.
pub struct ConsumerView {
    pub name: String,
    pub kind: HolderKind,
    pub slot: Option<SlotInfo>,
    pub target: Option<TargetStatus>,
}

/// Returns the latest known end of the primary's WAL.
pub fn wal_end(handles: &SourceHandles) -> Lsn {
    handles.spool.head().written.max(handles.primary.wal_end())
}

impl<'a> SourceView<'a> {
    pub fn new(handles: &'a SourceHandles, clock: &'a WalClock) -> Self {
        Self {
            // The end is read first, so that nobody lags by what came while this looked.
            end: wal_end(handles),
            consumers: consumers(handles),
            now: Instant::now(),
            handles,
            clock,
        }
    }

    /// Returns a report with only the positions and the lag filled in.
    pub fn positions(&self) -> SourceReport {
        let head = self.handles.spool.head();
        let decoded = self.handles.log.head().borrow().decoded;
        let replayed = self
            .consumers
            .iter()
            .filter_map(|it| self.replayed(it))
            .min();
        SourceReport {
            streaming: self.handles.primary.is_streaming(),
            timeline: Some(head.timeline.0),
            received: self.progress(head.flushed),
            decoded: self.progress(decoded),
            replayed: replayed.and_then(|position| self.progress(position)),
            consumers: self.consumers.iter().map(|it| self.consumer(it)).collect(),
            ..SourceReport::default()
        }
    }

    /// Returns how long there has been WAL beyond `position`. WAL from before this process is
    /// dated by the file that holds it.
    pub fn age(&self, position: Lsn) -> Duration {
        if position >= self.end {
            return Duration::ZERO;
        }
        let age = self.clock.age(position, self.now);
        if !self.clock.predates_marks(position) {
            return age;
        }
        let SourceHandles { spool, log, .. } = self.handles;
        let segment = (position < spool.head().written).then(|| spool.locate(position).0);
        let changes = log.locate(position).filter(|_| position < spool.start());
        let age_of = |path: PathBuf| path.metadata().ok()?.modified().ok()?.elapsed().ok();
        let ages = [segment, changes].into_iter().flatten().filter_map(age_of);
        ages.fold(age, Duration::max)
    }

    /// Returns how long WAL has been written without any being synced.
    pub fn unsynced_for(&self) -> Duration {
        self.clock.unsynced_for(self.now)
    }

    pub fn replayed(&self, consumer: &ConsumerView) -> Option<Lsn> {
        let slot = (consumer.slot.as_ref()).filter(|_| consumer.kind == HolderKind::Physical)?;
        self.handles.standbys.replayed(slot.user?)
    }

    fn progress(&self, position: Lsn) -> Option<Progress> {
        (position != Lsn::ZERO).then(|| Progress {
            position: position.to_string(),
            lag_bytes: self.end.since(position),
            lag_seconds: self.age(position).as_millis() as f64 / 1000.0,
        })
    }

    fn consumer(&self, consumer: &ConsumerView) -> Consumer {
        let (slot, state) = (consumer.slot.as_ref(), consumer.state());
        let position = self.replayed(consumer).or(slot.map(|it| it.slot.position));
        let target = consumer.target.iter();
        let check = |it: &TableCheck| Check {
            table: it.table.clone(),
            time: humantime::format_rfc3339_seconds(it.time).to_string(),
            verdict: it.verdict,
            rows: it.rows,
            differences: it.differences,
        };
        let mut checks: Vec<_> = target
            .clone()
            .flat_map(|it| it.checks.values())
            .map(check)
            .collect();
        checks.sort_by(|a, b| {
            b.verdict
                .cmp(&a.verdict)
                .then_with(|| a.table.cmp(&b.table))
        });
        Consumer {
            name: consumer.name.clone(),
            kind: consumer.kind,
            state,
            temporary: consumer.target.is_none() && slot.is_some_and(|it| it.temporary),
            progress: (position.filter(|_| state != ConsumerState::Lost))
                .and_then(|it| self.progress(it)),
            stale_tables: target.flat_map(|it| it.stale_tables.clone()).collect(),
            stopped_tables: (consumer.target.iter().flat_map(|it| &it.stopped_tables))
                .flat_map(|it| it.table.clone())
                .collect(),
            checks,
            copy: (consumer.target.as_ref()).and_then(|it| Some(it.copying.as_ref()?.into())),
        }
    }
}

impl ConsumerView {
    pub fn state(&self) -> ConsumerState {
        let slot = self.slot.as_ref().map(|it| (it.slot.condition, it));
        match (&self.target, slot) {
            (_, Some((SlotState::Lost, _))) => ConsumerState::Lost,
            (Some(target), _) => target.summary(),
            (_, Some((SlotState::SawOrphans { .. }, _))) => ConsumerState::Stopped,
            (_, Some((_, listed))) if listed.user.is_some() => ConsumerState::Streaming,
            (_, Some((_, listed))) if listed.error.is_some() => ConsumerState::Stopped,
            _ => ConsumerState::Idle,
        }
    }
}

fn consumers(handles: &SourceHandles) -> Vec<ConsumerView> {
    let (mut slots, mut consumers) = (handles.slots.list(), Vec::new());
    for status in handles.targets.list() {
        let own = |it: &mut SlotInfo| target_of(it) == Some(&status.target);
        consumers.push(ConsumerView {
            name: status.target.clone(),
            kind: HolderKind::Target,
            slot: slots.extract_if(.., own).next(),
            target: Some(status.clone()),
        });
    }
    consumers.extend(slots.into_iter().map(|listed| {
        let (kind, name) = match (&listed.slot.logical, target_of(&listed)) {
            (None, _) => (HolderKind::Physical, listed.name.as_str()),
            (_, None) => (HolderKind::Logical, listed.name.as_str()),
            (_, Some(target)) => (HolderKind::Target, target),
        };
        ConsumerView {
            name: name.to_owned(),
            kind,
            slot: Some(listed),
            target: None,
        }
    }));
    consumers
}

/// Returns the name of the target that a slot was made for.
fn target_of(listed: &SlotInfo) -> Option<&str> {
    let is_for_target = listed.slot.logical.as_ref()?.plugin == targets::PLUGIN;
    (listed.name.as_str().strip_prefix("target_")).filter(|_| is_for_target)
}
