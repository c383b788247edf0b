//! How a target stands with one source.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::SystemTime;

use bytesize::ByteSize;
use serde::{Deserialize, Serialize};

use super::halt::Stop;
use crate::wal::{Lsn, Oid, Timestamp};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TargetStatus {
    pub target: String,
    pub source: String,
    /// The target durably has every transaction before this.
    pub position: Option<Lsn>,
    /// The commit time, at the source, of the last transaction that it is known to have.
    pub time: Option<Timestamp>,
    pub state: TargetState,
    /// The copy that is under way, if any. The other tables stream meanwhile.
    pub copying: Option<Copying>,
    /// Why each of a mirror's stopped tables is that. Its other tables stream.
    #[serde(default)]
    pub stopped_tables: Vec<Stop>,
    /// The tables that show earlier rows until they are copied again, or have caught up.
    #[serde(default)]
    pub stale_tables: Vec<String>,
    /// Whether a mirror has large objects to copy.
    #[serde(default)]
    pub copies_large_objects: bool,
    /// Each table's last comparison with its source.
    #[serde(skip)]
    pub checks: Arc<BTreeMap<Oid, TableCheck>>,
    /// Why a job beside the stream fails, by the job's name.
    #[serde(skip)]
    pub failing_jobs: BTreeMap<&'static str, String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TableCheck {
    pub table: String,
    pub time: SystemTime,
    pub verdict: Verdict,
    /// The rows at the source.
    pub rows: u64,
    /// The rows that are missing, extra or different.
    pub differences: u64,
}

/// The outcome of a comparison. Of several, the greatest counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Equal,
    Unknown,
    Different,
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum TargetState {
    Starting,
    Streaming,
    /// It waits for the given reason, and goes on by itself.
    Waiting(String),
    Stopped(Stop),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Copying {
    pub tables: usize,
    /// The progress, in bytes of the source's tables.
    pub done: u64,
    pub total: u64,
    /// Why the copy makes no progress, if it does not. It goes on by itself.
    pub waiting: Option<String>,
    /// It waits for its turn under `max_copies`.
    #[serde(default)]
    pub is_queued: bool,
    #[serde(default)]
    pub bytes_per_second: u64,
}

/// What a slot's reader or a target is doing, as `status` words it.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ConsumerState {
    Idle,
    Starting,
    Copying,
    Streaming,
    Waiting,
    Stopped,
    Lost,
}

impl fmt::Display for ConsumerState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl TargetStatus {
    pub fn starting(target: String, source: String, position: Option<Lsn>) -> Self {
        Self {
            target,
            source,
            position,
            time: None,
            state: TargetState::Starting,
            copying: None,
            stopped_tables: Vec::new(),
            stale_tables: Vec::new(),
            copies_large_objects: false,
            checks: Arc::default(),
            failing_jobs: BTreeMap::new(),
        }
    }

    /// Names the first few stale tables.
    pub fn stale_list(&self) -> String {
        const SHOWN: usize = 5;
        let (named, rest) = self
            .stale_tables
            .split_at(self.stale_tables.len().min(SHOWN));
        match rest.len() {
            0 => named.join(", "),
            more => format!("{} and {more} more", named.join(", ")),
        }
    }

    pub fn summary(&self) -> ConsumerState {
        match (&self.state, &self.copying) {
            (TargetState::Stopped(_), _) => ConsumerState::Stopped,
            (TargetState::Waiting(_), _) => ConsumerState::Waiting,
            _ if !self.stopped_tables.is_empty() => ConsumerState::Stopped,
            (_, Some(copying)) if copying.waiting.is_some() => ConsumerState::Waiting,
            (_, Some(_)) => ConsumerState::Copying,
            _ if self.copies_large_objects => ConsumerState::Copying,
            (TargetState::Starting, None) => ConsumerState::Starting,
            (TargetState::Streaming, None) => ConsumerState::Streaming,
        }
    }
}

impl fmt::Display for TargetStatus {
    /// Writes the state as one line, which may hold the key of a row.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.summary().fmt(f)?;
        match (&self.state, &self.stopped_tables[..], &self.copying) {
            (TargetState::Stopped(stop), ..) => return write!(f, ": {stop}"),
            (TargetState::Waiting(reason), ..) => return write!(f, ": {reason}"),
            (_, [stop], _) => write!(f, ": {stop} (the other tables go on)")?,
            (_, [stop, more @ ..], _) => {
                write!(
                    f,
                    ": {stop} (waltee status lists {} more; the other tables go on)",
                    more.len()
                )?;
            }
            (
                ..,
                Some(Copying {
                    waiting: Some(reason),
                    ..
                }),
            ) => write!(f, ": {reason}")?,
            (.., Some(copying)) if copying.is_queued => {
                let total = ByteSize(copying.total);
                write!(f, ": queued, with {total}, tables: {}", copying.tables)?;
            }
            (.., Some(copying)) => {
                let (done, total) = (ByteSize(copying.done), ByteSize(copying.total));
                write!(f, ": {done} of {total}, tables: {}", copying.tables)?;
            }
            (.., None) if self.copies_large_objects => write!(f, ": large objects")?,
            (.., None) => {}
        }
        match self.stale_tables.is_empty() {
            true => Ok(()),
            false => write!(f, "; stale: {}", self.stale_list()),
        }
    }
}
