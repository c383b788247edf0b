//! Looking rows up, as one transaction sees them.

use std::borrow::Cow;
use std::ops::RangeInclusive;

use super::Catalog;
use super::columns::{CatalogRow, plain};
use super::id::CatalogId;
use super::keys::IndexId;
use super::rows::{
    PgAttribute, PgAuthid, PgDatabase, PgNamespace, PgReplicationOrigin, ToastChunk,
};
use super::versions::Viewer;
use crate::change::Database;
use crate::datum::{Datum, Name};
use crate::wal::{Major, Oid};

/// One database's catalog and the shared one, at the record that is being decoded.
#[derive(Clone, Copy)]
pub struct View<'a> {
    catalog: &'a Catalog,
    database: Oid,
    viewer: Viewer<'a>,
}

impl<'a> View<'a> {
    pub(super) fn new(catalog: &'a Catalog, database: Oid, viewer: Viewer<'a>) -> Self {
        Self {
            catalog,
            database,
            viewer,
        }
    }

    /// Returns the view by which to read the file and the tuple layout of a relation that is being
    /// written. Only its writer's own transaction can have open changes to those.
    pub(super) fn of_storage(self) -> Self {
        match self.viewer {
            Viewer::Untied(_) => Self {
                viewer: Viewer::All,
                ..self
            },
            _ => self,
        }
    }

    /// Returns what `look` finds, or `None` if that may depend on whose subtransaction the viewer is.
    #[inline]
    pub fn decided<T>(self, look: impl FnOnce() -> T) -> Option<T> {
        let Viewer::Untied(undecided) = self.viewer else {
            return Some(look());
        };
        undecided.set(false);
        Some(look()).filter(|_| !undecided.get())
    }

    pub fn major(self) -> Major {
        self.catalog.major
    }

    pub fn database(self) -> Option<Database> {
        self.get::<PgDatabase>(self.database)
            .map(|row| row.describe())
    }

    pub fn origin_name(self, id: u16) -> Option<Name> {
        let row: PgReplicationOrigin = self.get(Oid(id.into()))?;
        Some((*self.detoast(row.roname?)?).into())
    }

    pub fn role_name(self, oid: Oid) -> Option<Name> {
        let row: PgAuthid = self.of_storage().get(oid)?;
        Some(row.rolname.into())
    }

    /// Returns the row with this OID.
    pub(super) fn get<R: CatalogRow<'a>>(self, oid: Oid) -> Option<R> {
        self.under(oid).next()
    }

    /// Returns the rows that belong to the object with this OID.
    pub(super) fn under<R: CatalogRow<'a>>(self, oid: Oid) -> impl Iterator<Item = R> {
        self.rows(R::CATALOG, oid.0..=oid.0)
    }

    pub(super) fn all<R: CatalogRow<'a>>(self) -> impl Iterator<Item = R> {
        self.rows(R::CATALOG, 0..=u32::MAX)
    }

    /// Returns the OIDs of the rows that have `value` in a secondary index.
    pub(super) fn find(self, index: IndexId, value: u32) -> impl Iterator<Item = Oid> {
        let rows =
            (self.catalog.versions).visible((self.database, index), value..=value, self.viewer);
        rows.map(|(second, _)| Oid(second))
    }

    /// Returns a relation's user columns in order, dropped ones too.
    pub(super) fn attributes(self, class: Oid) -> impl Iterator<Item = PgAttribute<'a>> {
        self.under(class)
            .take_while(|it: &PgAttribute| it.attnum > 0)
    }

    pub(super) fn schema_name(self, schema: Oid) -> Option<&'a [u8]> {
        self.get(schema).map(|it: PgNamespace| it.nspname)
    }

    /// Returns the bytes of a catalog's value, wherever it is stored.
    pub(super) fn detoast(self, stored: Datum<'a>) -> Option<Cow<'a, [u8]>> {
        let Datum::External(pointer) = stored else {
            return stored.unpack().ok();
        };
        let (toast, value) = (
            CatalogId::with_oid(pointer.va_toastrelid)?,
            pointer.va_valueid.0,
        );
        let chunks = self.rows(toast, value..=value);
        let chunks: Vec<_> = chunks
            .filter_map(|it: ToastChunk| plain(it.chunk_data))
            .collect();
        let joined = chunks.concat();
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
        catalog: CatalogId,
        first: RangeInclusive<u32>,
    ) -> impl Iterator<Item = R> {
        let database = if catalog.is_shared() {
            Oid::INVALID
        } else {
            self.database
        };
        let index = IndexId::Primary(catalog);
        let rows = (self.catalog.versions).visible((database, index), first, self.viewer);
        rows.filter_map(move |(_, tuple)| R::parse(tuple?, self.major()))
    }
}
