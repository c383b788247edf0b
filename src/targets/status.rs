//! How a target stands with one source.

use std::fmt;

use bytesize::ByteSize;
use serde::{Deserialize, Serialize};

use super::Stop;
use crate::wal::{Lsn, Timestamp};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    pub target: String,
    pub source: String,
    /// The target durably has every unit before this.
    pub position: Option<Lsn>,
    /// When the last transaction that it is known to have committed at the source.
    pub time: Option<Timestamp>,
    pub state: State,
    /// Tables are copied while the others stream.
    pub copying: Option<Copying>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum State {
    Starting,
    Streaming,
    /// For what is said here. It goes on by itself.
    Waiting(String),
    Stopped(Stop),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Copying {
    pub tables: usize,
    /// In bytes of the source's tables.
    pub done: u64,
    pub total: u64,
    /// Why the copy makes no progress, if it does not. It goes on by itself.
    pub waiting: Option<String>,
}

impl Status {
    /// The state in a word.
    pub fn word(&self) -> &'static str {
        match (&self.state, &self.copying) {
            (State::Stopped(_), _) => "stopped",
            (State::Waiting(_), _) => "waiting",
            (_, Some(copying)) if copying.waiting.is_some() => "waiting",
            (_, Some(_)) => "copying",
            (State::Starting, None) => "starting",
            (State::Streaming, None) => "streaming",
        }
    }
}

impl fmt::Display for Status {
    /// The state in a line, which may hold the key of a row.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.word())?;
        match (&self.state, &self.copying) {
            (State::Stopped(stop), _) => write!(f, ": {stop}"),
            (State::Waiting(reason), _) => write!(f, ": {reason}"),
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
