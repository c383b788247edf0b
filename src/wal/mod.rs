//! WAL bytes to typed records.
//!
//! [`Reader`] strips the page headers, joins records that span pages and checks each one's CRC.
//! [`Record::body`] splits a record into its block references and main data.
//! [`HeapRecord::parse`] tells what it does to rows, and [`Action::parse`] what else it does. Only
//! one record of each page is copied. All that differs between majors in these layouts is in this
//! module; all are those of little-endian, 64-bit machines.

mod action;
mod cluster;
mod control;
mod heap;
mod ids;
mod lsn;
mod major;
mod page;
mod reader;
mod record;
mod xact;

pub use action::{Action, Checkpoint, Message, RelationMap, multixact_updates};
pub use cluster::{Cluster, SystemId};
pub use control::ControlFile;
pub use heap::{HeapOp, HeapRecord, LoggedTuple, OldTuple};
pub use ids::{Oid, RelFile, Timeline, Timestamp, Xid};
pub use lsn::{Lsn, SegmentSize};
pub use major::{Major, feature};
pub use page::{MAX_OFFSET, is_heap_page, page_tuples};
pub use reader::Reader;
pub use record::{Block, Body, Record};
pub use xact::{Ending, Verdict};

/// The size of a WAL page and of a heap page. Builds with other sizes are not decoded.
pub const PAGE_SIZE: usize = 8192;

/// `wal_level = logical`, as the server numbers it.
const LOGICAL_LEVEL: u32 = 2;

/// The bytes at `lsn` are not valid WAL.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("invalid WAL at {lsn}: {problem}")]
pub struct InvalidWal {
    pub lsn: Lsn,
    pub problem: String,
    /// Zeros stand where a record or a page should start, as they do after the end of the WAL.
    pub blank: bool,
}

impl InvalidWal {
    #[cold]
    pub fn new(lsn: Lsn, problem: impl ToString) -> Self {
        let problem = problem.to_string();
        Self {
            lsn,
            problem,
            blank: false,
        }
    }

    fn blank(lsn: Lsn) -> Self {
        Self {
            blank: true,
            ..Self::new(lsn, "nothing is written there")
        }
    }
}

/// A record that passed its CRC check fails to parse only if its layout is not the one expected,
/// so the parsers need not say more than "no".
type Parsed<'a, T> = nom::IResult<&'a [u8], T, ()>;

mod field {
    use nom::Parser;
    use nom::number::complete::{le_i64, le_u32, le_u64};

    use super::{Lsn, Oid, Parsed, RelFile, Timestamp, Xid};

    #[inline]
    pub fn oid(input: &[u8]) -> Parsed<'_, Oid> {
        le_u32.map(Oid).parse(input)
    }

    #[inline]
    pub fn xid(input: &[u8]) -> Parsed<'_, Xid> {
        le_u32.map(Xid).parse(input)
    }

    #[inline]
    pub fn lsn(input: &[u8]) -> Parsed<'_, Lsn> {
        le_u64.map(Lsn).parse(input)
    }

    #[inline]
    pub fn timestamp(input: &[u8]) -> Parsed<'_, Timestamp> {
        le_i64.map(Timestamp).parse(input)
    }

    #[inline]
    pub fn rel_file(input: &[u8]) -> Parsed<'_, RelFile> {
        array.map(RelFile::from_bytes).parse(input)
    }

    #[inline]
    pub fn array<const N: usize>(input: &[u8]) -> Parsed<'_, &[u8; N]> {
        let (taken, rest) = input.split_first_chunk().ok_or(nom::Err::Error(()))?;
        Ok((rest, taken))
    }

    /// The next `size` bytes.
    #[inline]
    pub fn bytes(input: &[u8], size: usize) -> Parsed<'_, &[u8]> {
        let (taken, rest) = input.split_at_checked(size).ok_or(nom::Err::Error(()))?;
        Ok((rest, taken))
    }

    /// The next `count` items of `N` bytes each.
    #[inline]
    pub fn items<const N: usize>(input: &[u8], count: u32) -> Parsed<'_, &[[u8; N]]> {
        let (rest, taken) = bytes(input, count as usize * N)?;
        Ok((rest, taken.as_chunks().0))
    }

    /// A 32-bit count, then that many items of `N` bytes.
    #[inline]
    pub fn counted<const N: usize>(input: &[u8]) -> Parsed<'_, &[[u8; N]]> {
        let (rest, count) = le_u32(input)?;
        items(rest, count)
    }
}
