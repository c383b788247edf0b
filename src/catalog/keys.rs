//! The keys under which catalog rows are found. A row's place on a page is never one: a rewrite
//! moves every row and changes none.

use serde::{Deserialize, Serialize};

use super::columns::CatalogRow;
use super::kind::Kind;
use super::tuple::Tuple;
use super::{rows, shared_rows};
use crate::change::Publication;
use crate::wal::{Major, Oid};

/// No viewer sees two rows with the same key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Key {
    /// None for the shared catalogs.
    pub database: Oid,
    pub order: Order,
    pub first: u32,
    pub second: u32,
}

/// A catalog's own order, or a second one. There a key's `second` is the row's OID.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Order {
    Own(Kind),
    ClassByFile,
    RangeByMultirange,
    ProcByName,
    OperatorByName,
}

pub fn name_hash(name: &[u8]) -> u32 {
    crc_fast::crc32_iscsi(name)
}

/// The row's own key and its second, or `None` if the tuple is no row of that catalog.
pub fn keys(database: Oid, kind: Kind, tuple: &Tuple, major: Major) -> Option<(Key, Option<Key>)> {
    fn row<'a, R: CatalogRow<'a>>(tuple: &'a Tuple, major: Major) -> Option<R> {
        R::parse(tuple, major)
    }
    let alone = |oid: Oid| (oid, Oid::INVALID, None);
    let (first, second, other) = match kind {
        Kind::Class => row(tuple, major).map(|it: rows::Class| {
            let by_file = it.file.valid().map(|file| (Order::ClassByFile, file.0));
            (it.id.oid, Oid::INVALID, by_file)
        }),
        Kind::Attribute => row(tuple, major)
            .map(|it: rows::Attribute| (it.table, Oid(it.number as u16 as u32), None)),
        Kind::Type => row(tuple, major).map(|it: rows::Type| alone(it.id.oid)),
        Kind::Proc => row(tuple, major).map(|it: rows::Proc| {
            (
                it.id.oid,
                Oid::INVALID,
                Some((Order::ProcByName, name_hash(it.id.name))),
            )
        }),
        Kind::Operator => row(tuple, major).map(|it: rows::Operator| {
            (
                it.id.oid,
                Oid::INVALID,
                Some((Order::OperatorByName, name_hash(it.id.name))),
            )
        }),
        Kind::Range => row(tuple, major).map(|it: rows::Range| {
            (
                it.oid,
                Oid::INVALID,
                Some((Order::RangeByMultirange, it.multirange.0)),
            )
        }),
        Kind::Namespace => row(tuple, major).map(|it: rows::Namespace| alone(it.oid)),
        Kind::Index => row(tuple, major).map(|it: rows::Index| (it.table, it.oid, None)),
        Kind::Enum => row(tuple, major).map(|it: rows::EnumLabel| (it.of_type, it.oid, None)),
        Kind::Inherits => row(tuple, major).map(|it: rows::Inherits| (it.child, it.parent, None)),
        Kind::Publication => row(tuple, major).map(|it: Publication| alone(it.oid)),
        Kind::PublicationRel | Kind::PublicationSchema => {
            row(tuple, major).map(|it: rows::Published| (it.object, it.publication, None))
        }
        Kind::Collation | Kind::SearchConfig | Kind::SearchDictionary => {
            row(tuple, major).map(|it: rows::Named| alone(it.oid))
        }
        Kind::Database => row(tuple, major).map(|it: shared_rows::Database| alone(it.oid)),
        Kind::Role => row(tuple, major).map(|it: shared_rows::Role| alone(it.oid)),
        Kind::Membership => {
            row(tuple, major).map(|it: shared_rows::Membership| (it.member, it.grant, None))
        }
        Kind::Origin => row(tuple, major).map(|it: shared_rows::Origin| alone(it.id)),
        Kind::PublicationRelToast | Kind::DatabaseToast | Kind::RoleToast | Kind::OriginToast => {
            row(tuple, major).map(|it: shared_rows::Chunk| (it.value, it.number, None))
        }
    }?;
    let key = |order, first, second: Oid| Key {
        database,
        order,
        first,
        second: second.0,
    };
    let other = other.map(|(order, by)| key(order, by, first));
    Some((key(Order::Own(kind), first.0, second), other))
}
