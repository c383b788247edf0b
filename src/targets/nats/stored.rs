//! What is noted in `targets/NAME` of the messages that a stream has acknowledged.

use serde::{Deserialize, Serialize};

use crate::store::disk::Format;
use crate::stored::pin;
use crate::wal::{Lsn, Timeline};

pub const NOTE_FORMAT: Format = Format::new("nats-target", 1);

#[derive(Serialize, Deserialize)]
pub struct StoredNote {
    pub stream: String,
    /// The stream has every message up to this one.
    pub through: Option<StoredMessageId>,
    /// Any later message that it has is at a higher sequence number than this.
    pub sequence: u64,
}

/// A message's timeline, LSN, ordinal, subject index and end.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct StoredMessageId(pub Timeline, pub Lsn, pub u64, pub u64, pub u64);

pin!(note: NOTE_FORMAT, StoredNote);
