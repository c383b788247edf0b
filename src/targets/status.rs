//! How a target stands with one source.

use std::fmt;

use bytesize::ByteSize;
use serde::{Deserialize, Serialize};

use super::halt::Stop;
use crate::wal::{Lsn, Timestamp};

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
    pub fn summary(&self) -> ConsumerState {
        match (&self.state, &self.copying) {
            (TargetState::Stopped(_), _) => ConsumerState::Stopped,
            (TargetState::Waiting(_), _) => ConsumerState::Waiting,
            (_, Some(copying)) if copying.waiting.is_some() => ConsumerState::Waiting,
            (_, Some(_)) => ConsumerState::Copying,
            (TargetState::Starting, None) => ConsumerState::Starting,
            (TargetState::Streaming, None) => ConsumerState::Streaming,
        }
    }
}

impl fmt::Display for TargetStatus {
    /// Writes the state as one line, which may hold the key of a row.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.summary().fmt(f)?;
        match (&self.state, &self.copying) {
            (TargetState::Stopped(stop), _) => write!(f, ": {stop}"),
            (TargetState::Waiting(reason), _) => write!(f, ": {reason}"),
            (_, Some(copying)) => match &copying.waiting {
                Some(reason) => write!(f, ": {reason}"),
                None => {
                    let (done, total) = (ByteSize(copying.done), ByteSize(copying.total));
                    write!(f, ": {done} of {total}, tables: {}", copying.tables)
                }
            },
            _ => Ok(()),
        }
    }
}
