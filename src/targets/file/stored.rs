//! What a feed's directory holds besides its lines.

use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::store::disk::{self, Format};
use crate::stored::pin;
use crate::wal::{Lsn, SystemId, Timeline, Timestamp};

pub const POSITION_FILE: &str = ".position";
pub const POSITION_FORMAT: Format = Format::new("file-target", 2);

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
    /// The CRC-32C of that file's last bytes before `length`. Version 1 ends before this field.
    pub tail_checksum: Option<u32>,
    /// Whether the lines before `lsn` include a baseline.
    pub has_baseline: bool,
}

impl StoredPosition {
    pub fn load(path: &Path) -> disk::Result<Option<Self>> {
        const NONE_AND_FALSE: &[u8] = &[0, 0];
        POSITION_FORMAT.load_with(path, |version, body| match version {
            1 => postcard::from_bytes(&[body, NONE_AND_FALSE].concat()).ok(),
            _ => postcard::from_bytes(body).ok(),
        })
    }
}

pin!(position: POSITION_FORMAT, StoredPosition);
