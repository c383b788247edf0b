//! WAL bytes to typed records.

mod cluster;
mod ids;
mod lsn;

pub use cluster::{Cluster, Major, SystemId};
pub use ids::{Oid, RelFile, Timeline, Timestamp, Xid};
pub use lsn::{Lsn, SegmentSize};

/// The size of a WAL page and of a heap page. Builds with other sizes are not decoded.
pub const PAGE_SIZE: usize = 8192;
