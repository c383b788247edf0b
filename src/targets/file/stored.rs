//! What a feed's directory holds besides its lines.

use serde::{Deserialize, Serialize};

use crate::store::disk::Format;
use crate::stored::pin;
use crate::wal::{Lsn, SystemId, Timeline, Timestamp};

pub const POSITION_FILE: &str = ".position";
pub const POSITION_FORMAT: Format = Format::new("file-target", 1);

/// The content of [`POSITION_FILE`].
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct StoredPosition {
    pub target: String,
    pub cluster: SystemId,
    pub timeline: Timeline,
    pub lsn: Lsn,
    /// The file that is open, and its length with every transaction before `lsn`.
    pub number: u64,
    pub length: u64,
    /// When that file got its first transaction.
    pub begun: Option<Timestamp>,
}

pin!(position: POSITION_FORMAT, StoredPosition);
