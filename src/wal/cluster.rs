//! What is fixed about a cluster from `initdb` on.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::SegmentSize;

/// The cluster whose WAL this is. A primary and all its standbys are one cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cluster {
    pub system_id: SystemId,
    pub major: Major,
    pub segment_size: SegmentSize,
}

/// The `system_identifier` of `pg_control`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SystemId(pub u64);

/// A major version of PostgreSQL. Any can be relayed; some can be decoded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Major(pub u16);

impl Major {
    pub const V14: Self = Self(14);
    pub const V15: Self = Self(15);
    pub const V16: Self = Self(16);
    pub const V17: Self = Self(17);
    pub const V18: Self = Self(18);

    /// The number that starts each WAL page, for the majors whose formats waltee knows.
    pub fn page_magic(self) -> Option<u16> {
        match self {
            Self::V14 => Some(0xD10D),
            Self::V15 => Some(0xD110),
            Self::V16 => Some(0xD113),
            Self::V17 => Some(0xD116),
            Self::V18 => Some(0xD118),
            _ => None,
        }
    }
}

impl fmt::Display for SystemId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Display for Major {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
