//! What the data directory records of a source, beside its WAL and its changes.

use std::collections::BTreeMap;
use std::path::PathBuf;

use super::TimelineHistory;
use crate::datum::OutputFunction;
use crate::wal::{Cluster, Lsn, Major, Oid, SystemId, Timeline, Xid};

/// What the primary last said of itself, kept so that the port can answer while it is away.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Profile {
    pub cluster: Cluster,
    /// As `SHOW` prints them: `server_version`, `server_version_num`, `server_encoding`,
    /// `data_directory_mode`, `wal_segment_size`, `wal_block_size`, `wal_level`, `TimeZone`.
    pub settings: BTreeMap<String, String>,
}

#[derive(Clone)]
pub struct Checkpoint {
    pub position: Lsn,
    /// The timeline in whose history the WAL up to `position` lies.
    pub timeline: Timeline,
    pub log: LogMark,
    pub spilled: Vec<Lsn>,
}

/// A cluster that a source has left, by `waltee adopt`.
#[derive(Clone)]
pub struct FormerCluster {
    pub system_id: SystemId,
    /// The history of its last timeline.
    pub history: TimelineHistory,
    /// Every transaction of it that counts lies before this.
    pub end: Lsn,
    /// The cluster and the timeline on which the source went on.
    pub successor: (SystemId, Timeline),
    /// The source went back from it to the cluster before.
    pub is_taken_back: bool,
}

/// A source's place in a pair of a first waltee and its spare.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pairing {
    pub role: PairRole,
    /// The first of the pair, and its slot on the primary.
    pub owner: Owner,
    pub slot: String,
    /// The id that the spare has, and keeps if it takes over.
    pub spare: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PairRole {
    First,
    Spare,
    /// It was the first, and has found that the spare took over.
    Replaced,
}

/// The waltee that may stream from a primary and write to its targets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Owner {
    /// The number of takeovers so far.
    pub generation: u32,
    /// It is chosen at random.
    pub id: u32,
}

/// An end of the log, up to which it is synced.
#[derive(Clone, Copy, Debug)]
pub struct LogMark {
    pub file: Lsn,
    pub length: u64,
}

/// What one file holds so far.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Spilled {
    /// A position that names the file, and no other in its directory.
    pub key: Lsn,
    pub length: u64,
}

/// The start of a new timeline, as the decoder met it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fork {
    /// The new timeline.
    pub timeline: Timeline,
    pub at: Lsn,
    pub major: Major,
    /// Empty if nothing committed in the WAL that was taken back.
    pub orphans: Vec<Orphans>,
    /// The directory that `waltee replay` reads them from.
    pub dir: PathBuf,
}

/// The orphans of one database.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Orphans {
    pub database: Oid,
    pub count: u64,
    /// The `lsn` and xid of the first ones.
    pub first: Vec<(Lsn, Xid)>,
}

/// Where a value lies in the TOAST store.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ValuePlace {
    /// The key of its file.
    pub file: Lsn,
    pub offset: u32,
    pub size: u32,
}

/// All that a reader of the change log needs to print a value in the TOAST store.
pub struct ValueReference {
    pub place: ValuePlace,
    pub compressed: bool,
    pub output: OutputFunction,
}
