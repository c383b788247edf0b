//! TOAST tables: their files, the tables that they belong to, and a tuple's values in them.

use super::Catalog;
use super::relation::MAX_PARTITION_DEPTH;
use super::rows::{PgAttribute, PgClass, PgDatabase};
use super::view::View;
use crate::datum::{Datum, HeapTuple, ToastPointer};
use crate::names::{QualifiedName, utf8};
use crate::wal::{LoggedTuple, Oid, RelFile, Xid};

/// A value that a tuple has out of line.
#[derive(Clone, Copy)]
pub struct ExternalValue {
    pub pointer: ToastPointer,
    pub type_oid: Oid,
}

impl Catalog {
    /// Returns the file and the OID of the TOAST table of each of the users' tables that is decoded.
    pub fn toast_tables(&self) -> Vec<(RelFile, Oid)> {
        let mut found = Vec::new();
        for database in self.view(Oid::INVALID, Xid::INVALID).all::<PgDatabase>() {
            let view = self.view(database.oid, Xid::INVALID);
            let tables = view
                .all::<PgClass>()
                .filter(|it| it.table_kind().is_some() && it.oid >= Oid::FIRST_USER);
            let toasts = tables.filter_map(|it| it.reltoastrelid.valid());
            found.extend(toasts.filter_map(|oid| Some((view.toast_file(database.oid, oid)?, oid))));
        }
        found
    }
}

impl View<'_> {
    /// Returns the values that a tuple in `file` has out of line, but for those of dropped columns.
    pub fn external_values(self, file: RelFile, tuple: LoggedTuple) -> Vec<ExternalValue> {
        let view = self.of_storage();
        let values = || {
            let table = view.table_with_file(file)?;
            let mut fields = HeapTuple::from_parts(*tuple.header, tuple.body)
                .ok()?
                .fields();
            let value = |it: PgAttribute| match fields.read(it.layout()).ok()? {
                Some(Datum::External(pointer)) if !it.attisdropped => {
                    let type_oid = it.atttypid;
                    Some(Some(ExternalValue { pointer, type_oid }))
                }
                _ => Some(None),
            };
            Some(view.attributes(table).map_while(value).flatten().collect())
        };
        let values = tuple.has_external().then(values);
        values.flatten().unwrap_or_default()
    }

    /// Returns the pointers of [`Self::external_values`].
    pub fn toast_pointers(self, file: RelFile, tuple: LoggedTuple) -> Vec<ToastPointer> {
        let values = self.external_values(file, tuple).into_iter();
        values.map(|it| it.pointer).collect()
    }

    pub fn toast_file(self, database: Oid, toast: Oid) -> Option<RelFile> {
        let view = self.of_storage();
        let class: PgClass = view.get(toast)?;
        let tablespace = match class.reltablespace.valid() {
            Some(own) => own,
            None => view.get::<PgDatabase>(database)?.dattablespace,
        };
        Some(RelFile::new((database, tablespace), class.relfilenode))
    }

    /// Returns the [`crate::names::Lineage`] of the table whose values a TOAST table holds, or will
    /// after a rewrite. PostgreSQL names each after its table's OID.
    pub fn toast_owner(self, toast: Oid) -> Option<Vec<QualifiedName>> {
        let view = self.of_storage();
        let name = view.get::<PgClass>(toast)?.relname;
        let digits = str::from_utf8(name.strip_prefix(b"pg_toast_")?).ok()?;
        let mut owner: PgClass = view.get(Oid(digits.parse().ok()?))?;
        if owner.relrewrite != Oid::INVALID {
            owner = view.get(owner.relrewrite)?;
        }
        let encoding = view.database()?.encoding;
        let above = |it: &PgClass| view.get(view.partitioned_parent(it)?);
        let name = |it: PgClass| {
            let schema = view.schema_name(it.relnamespace)?;
            Some((utf8(schema, encoding), utf8(it.relname, encoding)))
        };
        let lineage = std::iter::successors(Some(owner), above);
        lineage.take(MAX_PARTITION_DEPTH).map(name).collect()
    }
}
