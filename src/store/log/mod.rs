//! The change log: decoded transactions in commit order, read by any number of cursors.
//!
//! A file is named after a position, holds the transactions from there up to the next file's, and
//! defines every table that it mentions. The log is synced only for a checkpoint. What follows
//! the last one is cut off by a restart and decoded again from the spool, with the same result,
//! so it may be read at once.
//!
//! A large transaction's spill file is not copied: it gets a second name here,
//! after its commit's position, and one entry stands for its events.

mod bypass;
mod cursor;
mod fork;
mod inspect;
mod orphans;
mod output;
mod parse;
#[cfg(test)]
mod tests;
mod timeline_cursor;
mod writer;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::data_dir::TOAST;
use super::disk::{self, At};
use super::{Fork, Spill, ValueReader};
use crate::wal::{Lsn, Timeline};

pub use bypass::{Bypass, Recipient};
pub use cursor::{Cursor, CursorError, Entry, Extras};
pub use orphans::Failover;
pub use output::Output;
pub use timeline_cursor::{LogRead, TimelineCursor};
pub use writer::LogWriter;

const EXTENSION: &str = ".log";

/// How far the log reaches. `decoded` goes back only when `timeline` changes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LogHead {
    pub timeline: Timeline,
    /// Every transaction before this position is in the log. It is zero until decoding runs.
    pub decoded: Lsn,
    pub status: LogStatus,
}

/// Whether the log is growing. Each reason is one line for a client or an operator.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum LogStatus {
    /// It cannot be read yet, and this is what it waits for.
    Starting(Arc<str>),
    Running,
    /// It will not grow until waltee restarts. What it holds can still be read.
    Stopped(Arc<str>),
}

/// A shared handle on one source's change log.
#[derive(Clone)]
pub struct ChangeLog(Arc<Shared>);

struct Shared {
    dir: PathBuf,
    /// The same directory, for the linked spill files.
    spills: Spill,
    /// The TOAST store, to which its rows refer.
    toast: Spill,
    state: Mutex<State>,
    head: watch::Sender<LogHead>,
}

#[derive(Default)]
struct State {
    /// The readable length of each file. It always ends with a whole transaction.
    files: BTreeMap<Lsn, u64>,
    /// The length of each linked spill file.
    linked: BTreeMap<Lsn, u64>,
    decoded: Lsn,
    /// The position of each fork for which the log was cut back while this process ran.
    rewinds: Vec<Lsn>,
    forks: Vec<Fork>,
    retired: Vec<RetiredFile>,
}

/// A file of the TOAST store that only changes need, and that is trimmed with them.
#[derive(Clone, Copy)]
pub struct RetiredFile {
    pub key: Lsn,
    pub size: u64,
    /// No transaction from here on refers to it.
    pub until: Lsn,
}

impl ChangeLog {
    /// Returns the log in `dir`. It reads as empty until a [`LogWriter`] has recovered it.
    pub fn new(dir: PathBuf) -> Self {
        Self::with_toast(dir.with_file_name(TOAST), dir)
    }

    fn with_toast(toast: PathBuf, dir: PathBuf) -> Self {
        let head = LogHead {
            timeline: Timeline(0),
            decoded: Lsn::ZERO,
            status: LogStatus::Starting("the decoder is starting".into()),
        };
        Self(Arc::new(Shared {
            spills: Spill::at(dir.clone(), &CancellationToken::new()),
            dir,
            toast: Spill::at(toast, &CancellationToken::new()),
            state: Mutex::default(),
            head: watch::Sender::new(head),
        }))
    }

    pub fn head(&self) -> watch::Receiver<LogHead> {
        self.0.head.subscribe()
    }

    pub fn report(&self, status: LogStatus) {
        self.0.head.send_modify(|head| head.status = status);
    }

    /// Returns the oldest position from which a cursor can read, once there is one.
    pub fn start(&self) -> Option<Lsn> {
        self.state().files.keys().next().copied()
    }

    /// A cursor on the transactions whose `lsn` is `from` or later.
    pub fn cursor(&self, from: Lsn) -> Cursor {
        Cursor::new(self.clone(), ValueReader::new(self.0.toast.clone()), from)
    }

    /// Returns the bytes that a reader at `from` keeps from being trimmed.
    pub fn size_from(&self, from: Lsn) -> u64 {
        let state = self.state();
        let first = state.file_at(from).unwrap_or_default();
        state.own_size(first) + state.retired_size(first)
    }

    /// Returns what [`Self::size_from`] does, less the values that only changes before `from` need.
    pub fn needed_from(&self, from: Lsn) -> u64 {
        let state = self.state();
        state.own_size(state.file_at(from).unwrap_or_default()) + state.retired_size(from)
    }

    /// Returns how much of the TOAST store [`Self::size_from`] counts as the log's.
    pub fn retired_size(&self) -> u64 {
        self.state().retired_size(Lsn::ZERO)
    }

    /// Replaces the list of the TOAST store's files that [`Self::trim`] may remove.
    pub fn set_retired(&self, files: Vec<RetiredFile>) {
        self.state().retired = files;
    }

    /// Returns the file in which a transaction at `lsn` belongs.
    pub fn locate(&self, lsn: Lsn) -> Option<PathBuf> {
        self.state().file_at(lsn).map(|file| self.path(file))
    }

    /// A position before which nothing was written since `time`.
    pub fn written_since(&self, time: SystemTime) -> disk::Result<Lsn> {
        let files: Vec<_> = self.state().files.keys().copied().collect();
        for &file in &files {
            let path = self.path(file);
            let modified = path.metadata().and_then(|metadata| metadata.modified());
            match modified.at("read", &path) {
                Ok(modified) if modified < time => {}
                Err(error) if !error.is_missing() => return Err(error),
                _ => return Ok(file),
            }
        }
        Ok(files.last().copied().unwrap_or_default())
    }

    /// Removes the files that hold only transactions before `before`. The newest always stays.
    pub fn trim(&self, before: Lsn) -> disk::Result<()> {
        let mut state = self.state();
        let Some(first) = state.file_at(before) else {
            return Ok(());
        };
        let kept = state.files.split_off(&first);
        let old = std::mem::replace(&mut state.files, kept);
        let kept = state.linked.split_off(&first);
        let old_linked = std::mem::replace(&mut state.linked, kept);
        let unused: Vec<_> = (state.retired.extract_if(.., |it| it.until <= first)).collect();
        drop(state);
        if !old.is_empty() {
            old.keys()
                .try_for_each(|&file| disk::remove(&self.path(file)))?;
            disk::sync_dir(&self.0.dir)?;
        }
        (old_linked.keys()).try_for_each(|&key| self.0.spills.remove(key))?;
        unused.iter().try_for_each(|it| self.0.toast.remove(it.key))
    }

    /// The failovers, oldest first. One that took back WAL which had been decoded is listed
    /// before the head shows its timeline.
    pub fn forks(&self) -> Vec<Fork> {
        self.state().forks.clone()
    }

    /// Whether a file has been trimmed, or the log rewound more often than a reader knows.
    fn has_lost(&self, file: Lsn, rewinds: usize) -> bool {
        let state = self.state();
        state.rewinds.len() != rewinds || !state.files.contains_key(&file)
    }

    fn path(&self, file: Lsn) -> PathBuf {
        file_path(&self.0.dir, file)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.state.lock()
    }
}

impl State {
    fn own_size(&self, first: Lsn) -> u64 {
        let files = self.files.range(first..).chain(self.linked.range(first..));
        files.map(|(_, length)| length).sum()
    }

    fn retired_size(&self, from: Lsn) -> u64 {
        let needed = self.retired.iter().filter(|it| it.until > from);
        needed.map(|it| it.size).sum()
    }

    /// Returns the file in which a transaction at `lsn` belongs.
    fn file_at(&self, lsn: Lsn) -> Option<Lsn> {
        self.files.range(..=lsn).next_back().map(|(&file, _)| file)
    }
}

fn file_path(dir: &Path, file: Lsn) -> PathBuf {
    dir.join(format!("{:016X}{EXTENSION}", file.0))
}

/// Returns the log files in `dir`, with their lengths.
fn list_files(dir: &Path) -> disk::Result<BTreeMap<Lsn, u64>> {
    let position = |name: String| u64::from_str_radix(name.strip_suffix(EXTENSION)?, 16).ok();
    let with_length = |file| {
        let path = file_path(dir, file);
        Ok((file, path.metadata().at("read", &path)?.len()))
    };
    disk::list(dir)?
        .into_iter()
        .filter_map(position)
        .map(Lsn)
        .map(with_length)
        .collect()
}
