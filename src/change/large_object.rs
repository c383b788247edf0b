//! Changes to large objects.

use crate::datum::Name;
use crate::wal::Oid;

/// `LOBLKSIZE`: the most bytes in one row of `pg_largeobject`, which PostgreSQL calls a page.
pub const LOBLKSIZE: usize = 2048;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum LargeObjectEvent {
    Create {
        oid: Oid,
        owner: Name,
    },
    /// The content of consecutive pages that were written to. Only the last may be short.
    Write {
        oid: Oid,
        offset: u64,
        data: Vec<u8>,
    },
    /// As `lo_truncate`, it may also lengthen the object.
    Truncate {
        oid: Oid,
        length: u64,
    },
    Unlink {
        oid: Oid,
    },
    /// Some were changed while `large_objects` was off. Only a cursor that asks is told.
    Undecoded,
    /// One was changed in a way that the WAL does not tell.
    Fault {
        cause: String,
    },
}

impl LargeObjectEvent {
    /// Returns its `op` in JSON lines.
    pub fn op(&self) -> &'static str {
        match self {
            Self::Create { .. } => "lo_create",
            Self::Write { .. } => "lo_write",
            Self::Truncate { .. } => "lo_truncate",
            Self::Unlink { .. } => "lo_unlink",
            Self::Undecoded | Self::Fault { .. } => "fault",
        }
    }

    /// Returns the object, or else why it is not known what has changed.
    pub fn oid(&self) -> Result<Oid, &str> {
        match self {
            Self::Create { oid, .. }
            | Self::Write { oid, .. }
            | Self::Truncate { oid, .. }
            | Self::Unlink { oid } => Ok(*oid),
            Self::Undecoded => Err("a large object was changed while large_objects was off"),
            Self::Fault { cause } => Err(cause),
        }
    }
}
