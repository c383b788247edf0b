//! The numbers by which PostgreSQL names things, each as a type of its own.

use std::fmt;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, Immutable};

/// Declares types that are a number, and display as that.
macro_rules! numbers {
    ($($(#[$attribute:meta])* $name:ident($number:ty);)*) => {$(
        $(#[$attribute])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[derive(Serialize, Deserialize, FromBytes, Immutable)]
        pub struct $name(pub $number);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    )*};
}

numbers! {
    /// The identifier of a catalog object.
    #[derive(Default, PartialOrd, Ord)]
    Oid(u32);
    /// A `TransactionId`. It wraps around, so it has [`Xid::precedes`] in place of `Ord`.
    #[derive(Default)]
    Xid(u32);
    /// A `TimeLineID`: a branch of a cluster's history. Each promotion starts a new one.
    #[derive(PartialOrd, Ord)]
    Timeline(u32);
    /// A `TimestampTz`: microseconds since 2000-01-01 00:00 UTC.
    #[derive(Default, PartialOrd, Ord)]
    Timestamp(i64);
    /// The `system_identifier` of `pg_control`.
    SystemId(u64);
    /// A major version of PostgreSQL. Any can be relayed, and some decoded: see `major.rs`.
    Major(u16);
}

impl Oid {
    /// `pg_largeobject` and `pg_largeobject_metadata`.
    pub const LARGE_OBJECT_RELATION: Self = Self(2613);
    pub const LARGE_OBJECT_METADATA_RELATION: Self = Self(2995);
    pub const INVALID: Self = Self(0);
    /// `FirstGenbkiObjectId`: objects below this have the same OID in every cluster of a major.
    pub const FIRST_GENERATED: Self = Self(10_000);
    /// `FirstUnpinnedObjectId`: relations below this are catalogs.
    pub const FIRST_UNPINNED: Self = Self(12_000);
    /// `FirstNormalObjectId`: objects from here on were made after `initdb`.
    pub const FIRST_USER: Self = Self(16_384);

    pub fn valid(self) -> Option<Self> {
        (self != Self::INVALID).then_some(self)
    }
}

impl Xid {
    pub const INVALID: Self = Self(0);
    const FIRST_NORMAL: Self = Self(3);

    /// Whether this is a real transaction, and not the invalid, bootstrap or frozen one.
    pub fn is_normal(self) -> bool {
        self.0 >= Self::FIRST_NORMAL.0
    }

    /// Whether this was assigned before `other`. Both must be within 2^31 of each other, which
    /// PostgreSQL guarantees for every xid that is not frozen.
    pub fn precedes(self, other: Self) -> bool {
        (self.0.wrapping_sub(other.0) as i32) < 0
    }
}

/// The directory of a database in a tablespace, as the OIDs of those two.
pub type DatabaseDir = (Oid, Oid);

/// A `RelFileLocator` (`storage/relfilelocator.h`). Shared catalogs have no database.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, FromBytes, Immutable)]
#[repr(C)]
pub struct RelFile {
    pub spc_oid: Oid,
    pub db_oid: Oid,
    /// The `relfilenode`.
    pub rel_number: Oid,
}

impl Timestamp {
    const EPOCH: Duration = Duration::from_secs(946_684_800);

    pub fn now() -> Self {
        let elapsed = SystemTime::now().duration_since(UNIX_EPOCH + Self::EPOCH);
        Self(elapsed.map_or(0, |elapsed| elapsed.as_micros() as i64))
    }
}

impl RelFile {
    pub fn new((db_oid, spc_oid): DatabaseDir, rel_number: Oid) -> Self {
        Self {
            spc_oid,
            db_oid,
            rel_number,
        }
    }

    pub fn dir(self) -> DatabaseDir {
        (self.db_oid, self.spc_oid)
    }
}

impl fmt::Display for RelFile {
    /// As `pg_waldump` prints it.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}/{}", self.spc_oid, self.db_oid, self.rel_number)
    }
}
