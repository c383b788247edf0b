//! What is fixed about a cluster from `initdb` on.

use super::{Major, SegmentSize, SystemId};

/// The cluster whose WAL this is. A primary and all its standbys are one cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cluster {
    pub system_id: SystemId,
    pub major: Major,
    pub segment_size: SegmentSize,
}
