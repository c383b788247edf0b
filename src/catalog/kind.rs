//! The catalogs that waltee keeps.

use serde::{Deserialize, Serialize};

use crate::wal::Oid;

/// Checkpoints store these by their order, so new ones go last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Kind {
    Class,
    Attribute,
    Type,
    Proc,
    Namespace,
    Index,
    Enum,
    Range,
    Inherits,
    Publication,
    PublicationRel,
    PublicationRelToast,
    PublicationSchema,
    Collation,
    Operator,
    SearchConfig,
    SearchDictionary,
    Database,
    DatabaseToast,
    Role,
    RoleToast,
    Membership,
    Origin,
    OriginToast,
}

/// Each catalog's OID, which is the same in every major that has it.
const OIDS: [(Kind, u32); 24] = [
    (Kind::Class, 1259),
    (Kind::Attribute, 1249),
    (Kind::Type, 1247),
    (Kind::Proc, 1255),
    (Kind::Namespace, 2615),
    (Kind::Index, 2610),
    (Kind::Enum, 3501),
    (Kind::Range, 3541),
    (Kind::Inherits, 2611),
    (Kind::Publication, 6104),
    (Kind::PublicationRel, 6106),
    (Kind::PublicationRelToast, 6228),
    (Kind::PublicationSchema, 6237),
    (Kind::Collation, 3456),
    (Kind::Operator, 2617),
    (Kind::SearchConfig, 3602),
    (Kind::SearchDictionary, 3600),
    (Kind::Database, 1262),
    (Kind::DatabaseToast, 4177),
    (Kind::Role, 1260),
    (Kind::RoleToast, 4175),
    (Kind::Membership, 1261),
    (Kind::Origin, 6000),
    (Kind::OriginToast, 4181),
];

impl Kind {
    pub fn all() -> impl Iterator<Item = (Self, Oid)> {
        OIDS.into_iter().map(|(kind, oid)| (kind, Oid(oid)))
    }

    pub fn with_oid(oid: Oid) -> Option<Self> {
        Self::all().find_map(|(kind, own)| (own == oid).then_some(kind))
    }

    /// Whether the cluster has one, and not each database.
    pub fn is_shared(self) -> bool {
        (Self::Database..=Self::OriginToast).contains(&self)
    }
}
