//! The catalogs that waltee keeps.

use crate::wal::Oid;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum CatalogId {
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
    PublicationNamespace,
    Collation,
    Operator,
    TsConfig,
    TsDict,
    // The shared catalogs.
    Database,
    DatabaseToast,
    Authid,
    AuthidToast,
    AuthMembers,
    ReplicationOrigin,
    ReplicationOriginToast,
}

/// Each catalog's OID, which is the same in every major that has it.
#[rustfmt::skip]
const OIDS: [(CatalogId, u32); 24] = {
    use CatalogId::*;
    [
        (Class, 1259), (Attribute, 1249), (Type, 1247), (Proc, 1255), (Namespace, 2615),
        (Index, 2610), (Enum, 3501), (Range, 3541), (Inherits, 2611), (Publication, 6104),
        (PublicationRel, 6106), (PublicationRelToast, 6228), (PublicationNamespace, 6237),
        (Collation, 3456), (Operator, 2617), (TsConfig, 3602), (TsDict, 3600), (Database, 1262),
        (DatabaseToast, 4177), (Authid, 1260), (AuthidToast, 4175), (AuthMembers, 1261),
        (ReplicationOrigin, 6000), (ReplicationOriginToast, 4181),
    ]
};

impl CatalogId {
    pub fn all() -> impl Iterator<Item = (Self, Oid)> {
        OIDS.into_iter().map(|(id, oid)| (id, Oid(oid)))
    }

    pub fn with_oid(oid: Oid) -> Option<Self> {
        Self::all().find_map(|(id, own)| (own == oid).then_some(id))
    }

    /// `relisshared`: whether the cluster has one, and not each database.
    pub fn is_shared(self) -> bool {
        self >= Self::Database
    }
}
