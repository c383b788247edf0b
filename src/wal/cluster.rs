//! What is fixed about a cluster from `initdb` on.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Major, SegmentSize};

/// The cluster whose WAL this is. A primary and all its standbys are one cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cluster {
    pub system_id: SystemId,
    pub major: Major,
    pub segment_size: SegmentSize,
}

/// The `system_identifier` of `pg_control`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SystemId(pub u64);

impl fmt::Display for SystemId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
