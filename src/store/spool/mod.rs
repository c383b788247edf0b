//! The spool: the primary's WAL, byte for byte, as ordinary segment and history files.
//!
//! One [`SpoolWriter`] appends, and each [`SpoolReader`] follows at its own pace. A segment's name
//! ends in `.partial` until it is complete and synced, so a restart checks only those. The spool
//! is one line of WAL, that of the current timeline's history; the files of abandoned branches
//! stay until they are trimmed, and only [`Spool::archive`] reads them.

mod backfill;
mod headroom;
mod history;
mod import;
mod reader;
mod recovery;
mod snapshot;
#[cfg(test)]
mod tests;
mod writer;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::watch;

use super::Archive;
use super::disk::{self, At};
use super::stored::{SPOOL, SpoolManifest};
use crate::stored::Stores;
use crate::wal::{Cluster, Lsn, SegmentSize, Timeline};

pub use backfill::Backfill;
pub use headroom::{Headroom, Space};
pub use history::{Switch, TimelineHistory};
pub use reader::{Follow, ReadError, SpoolReader};
pub use snapshot::{Progress, SnapshotTaker};
pub use writer::SpoolWriter;

const PARTIAL: &str = ".partial";
const MANIFEST_FILE: &str = "manifest";

/// How far the spool reaches. Positions go back only when `timeline` changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Head {
    /// The primary's timeline. The positions lie in its history, perhaps still on an ancestor.
    pub timeline: Timeline,
    /// What can be read. The primary has synced it already.
    pub written: Lsn,
    /// What standbys may be sent: `written`, or less during [`Spool::exact_snapshot`].
    pub relayed: Lsn,
    /// What survives a power cut.
    pub flushed: Lsn,
    /// What may be acknowledged and emitted: `flushed`, or less if [`Spool::hold`] is in force.
    pub settled: Lsn,
}

/// A shared handle on one source's spool.
#[derive(Clone)]
pub struct Spool(Arc<Shared>);

struct Shared {
    dir: PathBuf,
    cluster: Cluster,
    state: Mutex<State>,
    head: watch::Sender<Head>,
    /// The same, but it does not wake its readers for WAL that is merely written.
    synced: watch::Sender<Head>,
    /// Held while files at the old end come or go.
    old_end: Mutex<()>,
}

struct State {
    head: Head,
    start: Lsn,
    hold: Lsn,
    pauses: Vec<Lsn>,
    /// The history of `head.timeline`.
    history: TimelineHistory,
    known: BTreeMap<Timeline, TimelineHistory>,
}

impl Spool {
    pub fn cluster(&self) -> Cluster {
        self.0.cluster
    }

    pub fn head(&self) -> Head {
        *self.0.head.borrow()
    }

    pub fn watch(&self) -> watch::Receiver<Head> {
        self.0.head.subscribe()
    }

    /// Returns the oldest position kept. It is the start of a segment.
    pub fn start(&self) -> Lsn {
        self.state().start
    }

    /// Returns the bytes that stay if the spool is trimmed for a reader at `from`.
    pub fn size_from(&self, from: Lsn) -> u64 {
        let state = self.state();
        state.head.written.since(self.start_for(&state, from))
    }

    /// A position before which nothing was written since `time`. It looks no further than `limit`.
    pub fn written_since(&self, time: SystemTime, limit: Lsn) -> disk::Result<Lsn> {
        let (mut position, history) = (self.start(), self.history());
        loop {
            let path = self.segment_path(&history, position);
            let modified = path.metadata().and_then(|file| file.modified());
            let next = position + self.segment_size().bytes();
            match modified.at("read", &path) {
                Ok(modified) if modified >= time => return Ok(position),
                Err(error) if !error.is_missing() => return Err(error),
                _ if next <= limit.min(self.head().flushed) => position = next,
                _ => return Ok(position),
            }
        }
    }

    /// Returns the history of the current timeline.
    pub fn history(&self) -> TimelineHistory {
        self.state().history.clone()
    }

    /// Returns the history of any timeline that the spool has heard of.
    pub fn history_of(&self, timeline: Timeline) -> Option<TimelineHistory> {
        self.state().known.get(&timeline).cloned()
    }

    /// Where the WAL of `timeline` stops being the spool's. `None` for the current timeline.
    pub fn fork_from(&self, timeline: Timeline) -> Option<Lsn> {
        self.state().fork_from(timeline)
    }

    /// A reader at `from`, for someone who knows the WAL before it as that of `timeline`.
    pub fn reader(&self, timeline: Timeline, from: Lsn, follow: Follow) -> SpoolReader {
        SpoolReader::new(self.clone(), timeline, from, follow)
    }

    /// Reads the files of any timeline's `history`, also those of an abandoned branch.
    pub fn archive(&self, history: TimelineHistory, from: Lsn) -> Archive {
        Archive::new(vec![self.0.dir.clone()], self.cluster(), history, from)
    }

    /// Returns the file and offset that hold `lsn`, for a report of damage.
    pub fn locate(&self, lsn: Lsn) -> (PathBuf, u64) {
        let path = self.segment_path(&self.history(), lsn);
        let partial = disk::with_suffix(&path, PARTIAL);
        let path = if partial.exists() { partial } else { path };
        (path, self.segment_size().offset(lsn))
    }

    /// From now on, WAL settles only as far as it is released.
    pub fn hold(&self) {
        self.update(|state| state.hold = Lsn::ZERO);
    }

    /// Notes that a standby has flushed the WAL of `timeline` up to `end`.
    pub fn release(&self, timeline: Timeline, end: Lsn) {
        if self.state().hold < end {
            self.update(|state| {
                let shared = state.fork_from(timeline).map_or(end, |fork| fork.min(end));
                state.hold = state.hold.max(shared);
            });
        }
    }

    /// Removes the segments that end at or before `before`. The last complete one always stays:
    /// a restart finds the spool's end by it. Trimming needs no free space.
    pub fn trim(&self, before: Lsn) -> disk::Result<()> {
        let _old_end = self.0.old_end.lock();
        let size = self.segment_size();
        let start = {
            let mut state = self.state();
            let start = self.start_for(&state, before);
            if start == state.start {
                return Ok(());
            }
            state.start = start;
            start
        };
        let mut old = segments(&self.0.dir, size)?;
        old.retain(|segment| segment.start < start);
        old.iter().try_for_each(|it| disk::remove(&it.path))?;
        disk::sync_dir(&self.0.dir)
    }

    /// Keeps a history file, for standbys to fetch.
    pub fn remember(&self, history: &TimelineHistory) -> disk::Result<()> {
        let timeline = history.timeline();
        if !history.file().is_empty() {
            let path = self.0.dir.join(TimelineHistory::file_name(timeline));
            disk::replace(&path, history.file())?;
        }
        self.state().known.insert(timeline, history.clone());
        Ok(())
    }

    fn start_for(&self, state: &State, from: Lsn) -> Lsn {
        let size = self.segment_size();
        let last_complete = Lsn(state.head.flushed.0.saturating_sub(size.bytes()));
        size.floor(from.min(last_complete)).max(state.start)
    }

    fn segment_size(&self) -> SegmentSize {
        self.0.cluster.segment_size
    }

    /// Returns the complete segment that holds `lsn`. A new timeline's first segment repeats what came
    /// before the switch, so the timeline of a segment's last byte has all of it.
    fn segment_path(&self, history: &TimelineHistory, lsn: Lsn) -> PathBuf {
        let size = self.segment_size();
        let timeline = history.timeline_at(size.floor(lsn) + (size.bytes() - 1));
        self.0.dir.join(size.file_name(timeline, lsn))
    }

    /// Whether `segment` is part of the line of WAL that `history` describes.
    fn holds(&self, history: &TimelineHistory, segment: &SegmentFile) -> bool {
        segment.path.with_extension("") == self.segment_path(history, segment.start)
    }

    fn save_manifest(&self, timeline: Timeline) -> disk::Result<()> {
        let cluster = self.0.cluster;
        let path = self.0.dir.join(MANIFEST_FILE);
        let cluster = Stores::of(&cluster);
        SPOOL.save(&path, &SpoolManifest { cluster, timeline })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.state.lock()
    }

    fn update(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.state();
        let before = state.head;
        change(&mut state);
        state.head.settled = state.head.flushed.min(state.hold);
        state.head.relayed = (state.pauses.iter().copied()).fold(state.head.written, Lsn::min);
        if state.head != before {
            self.0.head.send_replace(state.head);
        }
        let synced = |it: Head| (it.timeline, it.flushed, it.settled);
        if synced(state.head) != synced(before) {
            self.0.synced.send_replace(state.head);
        }
    }
}

impl State {
    fn fork_from(&self, timeline: Timeline) -> Option<Lsn> {
        match self.known.get(&timeline) {
            Some(other) => self.history.fork_from(other),
            None if timeline == self.head.timeline => None,
            None => Some(self.history.end_of(timeline).map_or(Lsn::ZERO, |it| it.at)),
        }
    }
}

struct SegmentFile {
    start: Lsn,
    path: PathBuf,
    partial: bool,
}

/// Returns the segment files of all timelines, oldest position first.
fn segments(dir: &Path, size: SegmentSize) -> disk::Result<Vec<SegmentFile>> {
    let parse = |name: String| {
        let stem = name.strip_suffix(PARTIAL);
        let (_, start) = size.parse_file_name(stem.unwrap_or(&name))?;
        Some(SegmentFile {
            start,
            partial: stem.is_some(),
            path: dir.join(name),
        })
    };
    let mut segments: Vec<_> = disk::list(dir)?.into_iter().filter_map(parse).collect();
    segments.sort_by_key(|segment| segment.start);
    Ok(segments)
}
