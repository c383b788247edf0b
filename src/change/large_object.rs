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
        kept: Kept,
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

/// How many bytes at each end of some pages are as they were before a write.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Kept {
    pub leading: u32,
    pub trailing: u32,
}

impl Kept {
    /// Compares two versions of a page.
    pub fn between(old: &[u8], new: &[u8]) -> Self {
        let is_same = |(old, new): &(&u8, &u8)| old == new;
        let leading = old.iter().zip(new).take_while(is_same).count();
        let backwards = old.iter().zip(new).skip(leading).rev();
        let trailing = match old.len() == new.len() {
            true => backwards.take_while(is_same).count(),
            false => 0,
        };
        Self {
            leading: leading as u32,
            trailing: trailing as u32,
        }
    }

    /// Returns the offset and the bytes of what has changed in `pages`, which start at `offset`.
    pub fn changed(self, offset: u64, pages: &[u8]) -> (u64, &[u8]) {
        let end = pages.len().saturating_sub(self.trailing as usize);
        let changed = pages.get(self.leading as usize..end).unwrap_or_default();
        (offset + u64::from(self.leading), changed)
    }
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
