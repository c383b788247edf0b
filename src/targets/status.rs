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

impl TargetStatus {
    /// Returns the state as one word.
    pub fn word(&self) -> &'static str {
        match (&self.state, &self.copying) {
            (TargetState::Stopped(_), _) => "stopped",
            (TargetState::Waiting(_), _) => "waiting",
            (_, Some(copying)) if copying.waiting.is_some() => "waiting",
            (_, Some(_)) => "copying",
            (TargetState::Starting, None) => "starting",
            (TargetState::Streaming, None) => "streaming",
        }
    }
}

impl fmt::Display for TargetStatus {
    /// Writes the state as one line, which may hold the key of a row.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.word())?;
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
