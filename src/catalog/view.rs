//! Looking rows up, as one transaction sees them.

use std::borrow::Cow;
use std::ops::RangeInclusive;

use super::columns::CatalogRow;
use super::keys::Order;
use super::kind::Kind;
use super::versions::Sight;
use super::{Catalog, rows, shared_rows};
use crate::change::Database;
use crate::datum::{Name, Stored};
use crate::wal::{Major, Oid, Xid};

/// One database's catalog and the shared one, at the record that is being decoded.
#[derive(Clone, Copy)]
pub struct View<'a> {
    catalog: &'a Catalog,
    database: Oid,
    viewer: Xid,
    /// A relation that the viewer has locked.
    locked: Oid,
}

impl<'a> View<'a> {
    pub(super) fn new(catalog: &'a Catalog, database: Oid, viewer: Xid) -> Self {
        Self {
            catalog,
            database,
            viewer,
            locked: Oid::INVALID,
        }
    }

    pub(super) fn locking(self, locked: Oid) -> Self {
        Self { locked, ..self }
    }

    /// Below `wal_level=logical` a subtransaction's parent is not known, but must be seen. Nobody
    /// else can have altered a relation that the viewer has locked, and the viewer refers to no
    /// object that a stranger is still creating.
    fn sight(self, order: Order, first: u32) -> Sight {
        use Kind::{
            Attribute, Class, Index, Inherits, Publication, PublicationRel, PublicationSchema,
        };
        match order {
            _ if self.catalog.logical || self.viewer == Xid::INVALID => Sight::Own,
            Order::ClassByFile => Sight::All,
            Order::Own(Class | Attribute | Index | Inherits)
                if self.locked.valid() == Some(Oid(first)) =>
            {
                Sight::All
            }
            Order::Own(Publication | PublicationRel | PublicationSchema) => Sight::Own,
            _ => Sight::NewObjects,
        }
    }

    pub fn major(self) -> Major {
        self.catalog.major
    }

    pub fn database(self) -> Option<Database> {
        self.get(Kind::Database, self.database)
            .map(|row| describe_database(&row))
    }

    pub fn origin_name(self, id: u16) -> Option<Name> {
        let row: shared_rows::Origin = self.get(Kind::Origin, Oid(id.into()))?;
        Some((*self.unpack(row.name)?).into())
    }

    /// The row with this OID.
    pub(super) fn get<R: CatalogRow<'a>>(self, kind: Kind, oid: Oid) -> Option<R> {
        self.under(kind, oid).next()
    }

    /// The rows that belong to the object with this OID.
    pub(super) fn under<R: CatalogRow<'a>>(self, kind: Kind, oid: Oid) -> impl Iterator<Item = R> {
        self.rows(kind, oid.0..=oid.0)
    }

    pub(super) fn all<R: CatalogRow<'a>>(self, kind: Kind) -> impl Iterator<Item = R> {
        self.rows(kind, 0..=u32::MAX)
    }

    /// The OIDs of the rows that have `value` in a second order.
    pub(super) fn find(self, order: Order, value: u32) -> impl Iterator<Item = Oid> {
        self.catalog
            .versions
            .visible(
                (self.database, order),
                value..=value,
                self.viewer,
                self.sight(order, value),
            )
            .map(|(second, _)| Oid(second))
    }

    /// A relation's own columns in order, dropped ones too.
    pub(super) fn attributes(self, class: Oid) -> impl Iterator<Item = rows::Attribute<'a>> {
        self.under(Kind::Attribute, class)
            .take_while(|it: &rows::Attribute| it.number > 0)
    }

    pub(super) fn schema_name(self, schema: Oid) -> Option<&'a [u8]> {
        self.get(Kind::Namespace, schema)
            .map(|it: rows::Namespace| it.name)
    }

    /// The bytes of a catalog's value, wherever it is stored.
    pub(super) fn unpack(self, stored: Stored<'a>) -> Option<Cow<'a, [u8]>> {
        let Stored::External(pointer) = stored else {
            return stored.unpack().ok();
        };
        let chunks = self.under(Kind::with_oid(pointer.table)?, pointer.value);
        let joined: Vec<u8> = chunks
            .flat_map(|it: shared_rows::Chunk| it.bytes)
            .copied()
            .collect();
        Some(
            pointer
                .join(&joined)
                .ok()?
                .unpack()
                .ok()?
                .into_owned()
                .into(),
        )
    }

    /// Each row was parsed once before it was stored, so none fails to here.
    fn rows<R: CatalogRow<'a>>(
        self,
        kind: Kind,
        first: RangeInclusive<u32>,
    ) -> impl Iterator<Item = R> {
        let database = if kind.is_shared() {
            Oid::INVALID
        } else {
            self.database
        };
        let sight = self.sight(Order::Own(kind), *first.start());
        let shelf = (database, Order::Own(kind));
        let rows = self
            .catalog
            .versions
            .visible(shelf, first, self.viewer, sight);
        rows.filter_map(move |(_, tuple)| R::parse(tuple?, self.major()))
    }
}

pub(super) fn describe_database(row: &shared_rows::Database) -> Database {
    Database {
        oid: row.oid,
        name: row.name.into(),
        encoding: row.encoding,
        bytewise_collation: row.bytewise_collation,
    }
}
