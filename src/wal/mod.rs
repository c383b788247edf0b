//! WAL bytes to typed records.
//!
//! [`Reader`] strips the page headers, joins records that span pages and checks each one's CRC.
//! [`Record::body`] splits a record into its block references and main data.
//! [`HeapRecord::parse`] tells what it does to rows, and [`Action::parse`] what else it does. Only
//! one record of each page is copied. The layouts are in [`headers`], and are those of
//! little-endian, 64-bit machines.

mod action;
mod cluster;
mod control;
pub mod headers;
mod heap;
mod ids;
mod lsn;
mod major;
mod page;
mod pglz;
mod prune;
mod reader;
mod record;
mod xact;

pub use self::pglz::pglz_decompress;
pub use action::{Action, CheckpointRecord, LogicalMessage, RelationMap, WalLevel};
pub use cluster::Cluster;
pub use control::ControlFile;
pub use heap::{HeapOp, HeapRecord, LoggedTuple, OldTuple};
pub use ids::{DatabaseDir, Major, Oid, RelFile, SystemId, Timeline, Timestamp, Xid};
pub use lsn::{Lsn, SegmentSize};
pub use major::feature;
pub use page::{is_heap_page, line_pointer_index, page_lsn, page_tuples};
pub use prune::PruneRecord;
pub use reader::{Reader, is_first_segment};
pub use record::{BlockHeader, BlockRef, Body, Record, record_crc};
pub use xact::{XactOp, XactRecord};

/// `XLOG_BLCKSZ` and `BLCKSZ`. Builds with other sizes are not decoded.
pub const PAGE_SIZE: usize = 8192;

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
