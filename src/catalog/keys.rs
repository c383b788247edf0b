//! The keys under which catalog rows are found. A row's TID is never one: a rewrite moves every
//! row and changes none.

use super::columns::CatalogRow;
use super::id::CatalogId;
use super::rows::*;
use super::tuple::Tuple;
use crate::wal::{Major, Oid};

/// An entry of an index on two numbers. No transaction sees two rows with the same key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RowKey {
    /// This is invalid for the shared catalogs.
    pub database: Oid,
    pub index: IndexId,
    pub first: u32,
    pub second: u32,
}

/// A catalog's primary index, or a secondary one, whose keys have the row's OID as their `second`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum IndexId {
    Primary(CatalogId),
    ClassByRelfilenode,
    RangeByMultirange,
    ProcByName,
    OperatorByName,
}

pub fn name_hash(name: &[u8]) -> u32 {
    crc_fast::crc32_iscsi(name)
}

/// Returns a row's primary and secondary key, or `None` if the tuple is no row of that catalog.
pub fn keys(
    database: Oid,
    catalog: CatalogId,
    tuple: &Tuple,
    major: Major,
) -> Option<(RowKey, Option<RowKey>)> {
    use CatalogId::*;
    use IndexId::*;
    let mut secondary = None;
    let mut indexed = |oid, index, value| {
        secondary = Some((index, value));
        (oid, 0)
    };
    let (first, second) = match catalog {
        Class => PgClass::parse(tuple, major).map(|it| match it.relfilenode.valid() {
            Some(relfilenode) => indexed(it.oid, ClassByRelfilenode, relfilenode.0),
            None => (it.oid, 0),
        }),
        // A checkpoint of version 1 has system columns too, which come last.
        Attribute => PgAttribute::parse(tuple, major)
            .map(|it| (it.attrelid, it.attnum.cast_unsigned().into())),
        Type => PgType::parse(tuple, major).map(|it| (it.oid, 0)),
        Proc => {
            PgProc::parse(tuple, major).map(|it| indexed(it.oid, ProcByName, name_hash(it.proname)))
        }
        Operator => PgOperator::parse(tuple, major)
            .map(|it| indexed(it.oid, OperatorByName, name_hash(it.oprname))),
        Range => PgRange::parse(tuple, major)
            .map(|it| indexed(it.rngtypid, RangeByMultirange, it.rngmultitypid.0)),
        Namespace => PgNamespace::parse(tuple, major).map(|it| (it.oid, 0)),
        Index => PgIndex::parse(tuple, major).map(|it| (it.indrelid, it.indexrelid.0)),
        Enum => PgEnum::parse(tuple, major).map(|it| (it.enumtypid, it.oid.0)),
        Inherits => PgInherits::parse(tuple, major).map(|it| (it.inhrelid, it.inhparent.0)),
        Publication => PgPublication::parse(tuple, major).map(|it| (it.oid, 0)),
        PublicationRel => {
            PgPublicationRel::parse(tuple, major).map(|it| (it.prrelid, it.prpubid.0))
        }
        PublicationNamespace => {
            PgPublicationNamespace::parse(tuple, major).map(|it| (it.pnnspid, it.pnpubid.0))
        }
        Collation => PgCollation::parse(tuple, major).map(|it| (it.oid, 0)),
        TsConfig => PgTsConfig::parse(tuple, major).map(|it| (it.oid, 0)),
        TsDict => PgTsDict::parse(tuple, major).map(|it| (it.oid, 0)),
        Database => PgDatabase::parse(tuple, major).map(|it| (it.oid, 0)),
        Authid => PgAuthid::parse(tuple, major).map(|it| (it.oid, 0)),
        // Where a role can be granted to a member more than once, each grant has an OID.
        AuthMembers => PgAuthMembers::parse(tuple, major)
            .map(|it| (it.member, it.oid.valid().unwrap_or(it.roleid).0)),
        ReplicationOrigin => PgReplicationOrigin::parse(tuple, major).map(|it| (it.roident, 0)),
        PublicationRelToast | DatabaseToast | AuthidToast | ReplicationOriginToast => {
            ToastChunk::parse(tuple, major).map(|it| (it.chunk_id, it.chunk_seq.cast_unsigned()))
        }
    }?;
    let key = |index, first, second| RowKey {
        database,
        index,
        first,
        second,
    };
    let secondary = secondary.map(|(index, value)| key(index, value, first.0));
    Some((key(Primary(catalog), first.0, second), secondary))
}
