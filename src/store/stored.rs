//! The formats of the data directory's files, and the types that they store.

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::disk::Format;
use super::entry::{self, DefinitionId};
use super::{TimelineHistory, metadata};
#[cfg(test)]
use crate::change::stored::*;
use crate::datum::{self, Name};
use crate::stored::{Cluster, Stores, pin, stored};
use crate::wal::{Lsn, Major, Oid, SystemId, Timeline, Xid};

/// Its version goes up with that of any file in the directory, so that an older waltee refuses the
/// directory before it changes anything.
pub const DATA_DIRECTORY: Format = Format::new("data-directory", 2);
pub const PROFILE: Format = Format::new("profile", 1);
/// Its version is also that of the segment and history files beside it.
pub const SPOOL: Format = Format::new("spool", 1);
/// The secret from which decoy verifiers are made. It is kept, since a salt that changed with each
/// restart would tell that its role does not exist.
pub const LOGIN_SECRET: Format = Format::new("login-secret", 1);
/// A list of [`FormerCluster`].
pub const ANCESTRY: Format = Format::new("ancestry", 1);
pub const PAIRING: Format = Format::new("pairing", 1);
pub const FORK: Format = Format::new("fork", 1);
/// A [`Checkpoint`], and then the decoder's state, compressed. `decode/stored.rs` has the latter.
pub const CHECKPOINT: Format = Format::new("checkpoint", 2);
/// The change log, the spill files and the TOAST store. Version 2 only adds kinds of entry.
pub const ENTRIES: Format = Format::new("entries", 2);

stored! {
    struct Profile for metadata::Profile { cluster: Cluster, settings: Vec<(String, String)> };
    struct Fork for metadata::Fork { timeline: Timeline, at: Lsn, major: Major, orphans: Vec<Orphans> }
    transient { dir };
    struct Orphans for metadata::Orphans { database: Oid, count: u64, first: Vec<(Lsn, Xid)> };
    struct Checkpoint for metadata::Checkpoint {
        position: Lsn, timeline: Timeline, log: LogMark, spilled: Vec<Lsn>,
    };
    struct FormerCluster for metadata::FormerCluster {
        system_id: SystemId, history: (Timeline, ByteBuf), end: Lsn, successor: (SystemId, Timeline),
        is_taken_back: bool,
    };
    struct Pairing for metadata::Pairing { role: PairRole, owner: Owner, slot: String, spare: Option<u32> };
    enum PairRole for metadata::PairRole { First, Spare, Replaced };
    struct Owner for metadata::Owner { generation: u32, id: u32 };
    struct LogMark for metadata::LogMark { file: Lsn, length: u64 };
    struct Spilled for metadata::Spilled { key: Lsn, length: u64 };
    struct Definition for entry::Definition { id: u64, entry: ByteBuf };
    struct Stamp for entry::Stamp { lsn: Lsn, xid: Xid, origin: u16 };
    struct ValuePlace for metadata::ValuePlace { file: Lsn, offset: u32, size: u32 };
    struct ValueReference for metadata::ValueReference {
        place: ValuePlace, compressed: bool, output: OutputFunction,
    };
    struct OutputFunction for datum::OutputFunction { symbol: Name, element: Option<ArrayElement> };
    struct ArrayElement for datum::ArrayElement { typlen: i16, typalign: u8, typdelim: u8 };
}

#[derive(Serialize, Deserialize)]
pub struct SpoolManifest {
    pub cluster: Cluster,
    pub timeline: Timeline,
}

impl Stores<DefinitionId> for u64 {
    fn of(id: &DefinitionId) -> Self {
        id.0
    }

    fn load(self) -> Option<DefinitionId> {
        Some(DefinitionId(self))
    }
}

impl Stores<TimelineHistory> for (Timeline, ByteBuf) {
    fn of(history: &TimelineHistory) -> Self {
        (history.timeline(), history.file().to_vec().into())
    }

    fn load(self) -> Option<TimelineHistory> {
        TimelineHistory::parse(self.0, &self.1).ok()
    }
}

pin!(former: ANCESTRY, FormerCluster);
pin!(pairing: PAIRING, PairRole, Pairing);
pin!(marker: DATA_DIRECTORY, ());
pin!(secret: LOGIN_SECRET, [u8; 32]);
pin!(profile: PROFILE, Profile);
pin!(spool: SPOOL, SpoolManifest);
pin!(fork: FORK, Fork);
pin!(entries: ENTRIES, TableKind, ReplicaIdentity, Generated, Outcome, SchemaChange, DataType, BinaryForm, Table, TableV1, Database, BeginTail, SchemaEvent, SchemaEventV1, LargeObjectEvent, ValueReference);
