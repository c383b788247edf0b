//! What a relation file holds, and a table's whole definition.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::columns::vector_values;
use super::keys::IndexId;
use super::pages::CatalogEdit;
use super::rows::*;
use super::types::Attribute;
use super::view::View;
use crate::change::{Column, Generated, Listing, Publication, ReplicaIdentity, Table, TableKind};
use crate::datum::Datum;
use crate::wal::{Oid, RelFile, feature};

pub(super) const MAX_PARTITION_DEPTH: usize = 64;

/// What the rows that are written to a file mean.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Contents {
    Table(Oid),
    /// Chunks of the values of the row that comes next, in the TOAST table with this OID.
    Toast(Oid),
    /// The rows of this table, as a rewrite computes them anew.
    Rewrite(Oid),
    /// Chunks that a rewrite copies. They belong to no row in the stream.
    RewrittenToast(Oid),
    /// `pg_largeobject`.
    LargeObjectPages,
    /// `pg_largeobject_metadata`.
    LargeObjectMetadata,
    /// Nothing for the logical stream.
    Internal,
}

#[derive(Debug)]
pub struct Relation {
    pub table: Table,
    /// One for each field of a tuple. The live ones match `table.columns`.
    pub attributes: Vec<Attribute>,
}

/// The `attnum`s of the key columns of a table's indexes.
#[derive(Default)]
pub(super) struct KeyColumns {
    pub primary: Vec<i16>,
    pub primary_is_deferrable: bool,
    pub identity: Vec<i16>,
}

impl<'a> View<'a> {
    /// Finds the relation as `RelidByRelfilenumber` does. Returns `None` if there is none.
    pub fn contents(self, file: RelFile) -> Option<Contents> {
        let view = self.of_storage();
        // A relfilenode is unique only within a tablespace, and among permanent relations.
        let class = (view.find(IndexId::ClassByRelfilenode, file.rel_number.0))
            .filter_map(|oid| view.get::<PgClass>(oid))
            .filter(|it| it.relpersistence != RELPERSISTENCE_TEMP)
            .filter(|it| [Oid::INVALID, file.spc_oid].contains(&it.reltablespace))
            .max_by_key(|it| it.reltablespace)?;
        Some(match (class.relkind, class.relrewrite.valid()) {
            (RELKIND_TOASTVALUE, None) if class.oid >= Oid::FIRST_UNPINNED => {
                Contents::Toast(class.oid)
            }
            (RELKIND_TOASTVALUE, Some(old)) if old >= Oid::FIRST_UNPINNED => {
                Contents::RewrittenToast(class.oid)
            }
            (RELKIND_RELATION | RELKIND_MATVIEW, Some(table)) => Contents::Rewrite(table),
            _ if class.table_kind().is_some() => Contents::Table(class.oid),
            _ if class.oid == Oid::LARGE_OBJECT_RELATION => Contents::LargeObjectPages,
            _ if class.oid == Oid::LARGE_OBJECT_METADATA_RELATION => Contents::LargeObjectMetadata,
            _ => Contents::Internal,
        })
    }

    /// Returns the ordinary table whose rows are in `file`.
    pub fn table_in(self, file: RelFile) -> Option<Oid> {
        self.table_with_file(file)
            .filter(|&oid| self.has_decoded_rows(oid))
    }

    pub(super) fn table_with_file(self, file: RelFile) -> Option<Oid> {
        match self.contents(file)? {
            Contents::Table(oid) => Some(oid),
            _ => None,
        }
    }

    /// Whether the relation's changes are in the logical stream.
    pub fn is_decoded(self, oid: Oid) -> bool {
        self.get(oid)
            .is_some_and(|it: PgClass| it.table_kind().is_some())
    }

    /// Whether it also has a file of its own.
    pub fn has_decoded_rows(self, oid: Oid) -> bool {
        self.get(oid)
            .is_some_and(|it: PgClass| it.table_kind() == Some(TableKind::Ordinary))
    }

    pub fn partition_parent(self, oid: Oid) -> Option<Oid> {
        self.partitioned_parent(&self.get(oid)?)
    }

    /// Returns the partitions of each partitioned table, in the order of their OIDs.
    pub fn partitions(self) -> FxHashMap<Oid, Vec<Oid>> {
        let mut all = FxHashMap::<_, Vec<_>>::default();
        for link in self.all::<PgInherits>().filter(|it| !it.inhdetachpending) {
            all.entry(link.inhparent).or_default().push(link.inhrelid);
        }
        all
    }

    /// Returns the table that `edit`, which has not been made yet, gives a new and empty file. A
    /// rewrite gives it the file of another relation, and a move one in another tablespace.
    pub fn truncated_by(self, edit: &CatalogEdit) -> Option<Oid> {
        let [Some(old), Some(new)] = edit.rows::<PgClass>(self.major()) else {
            return None;
        };
        let mut owners = self.find(IndexId::ClassByRelfilenode, new.relfilenode.0);
        let is_fresh = old.reltablespace == new.reltablespace && owners.next().is_none();
        (new.table_kind()? == TableKind::Ordinary && is_fresh).then_some(new.oid)
    }

    /// Returns `None` if there is no such table, or a row that it refers to is missing.
    pub fn relation(self, oid: Oid) -> Option<Relation> {
        let attributes = self.attributes(oid).map(|row| self.attribute(&row));
        Some(Relation {
            table: self.table(oid, 0)?,
            attributes: attributes.collect::<Option<_>>()?,
        })
    }

    fn table(self, oid: Oid, depth: usize) -> Option<Table> {
        let class: PgClass = self.get(oid).filter(|_| depth < MAX_PARTITION_DEPTH)?;
        let mut keys = self.key_columns(&class);
        if keys.primary_is_deferrable && !self.major().has(feature::DEFERRABLE_PKINDEX) {
            keys.primary.clear();
        }
        let live: Vec<_> = self
            .attributes(oid)
            .filter(|row| !row.attisdropped)
            .collect();
        let user_type = |row: &PgAttribute| Some((row.attnum, self.user_type(row)?));
        // Rows come only from the table itself, and not from those above it.
        let binary_form =
            |row: &PgAttribute| Some((row.attnum, self.binary_form(row.atttypid, 0)?));
        let sent = live.iter().filter(|_| depth == 0);
        let parent = match self.partitioned_parent(&class) {
            Some(parent) => Some(Arc::new(self.table(parent, depth + 1)?)),
            None => None,
        };
        let listed = self.under(oid).filter(|it: &PgPublicationRel| !it.prexcept);
        let listings = listed.map(|row| self.listing(row));
        // `EXCEPT` names only tables that are no partitions, and holds for all below them.
        let root = parent.as_ref().map_or(oid, |it| it.root().oid);
        let publication = |row: PgPublication| {
            let mut rows = self.under::<PgPublicationRel>(root);
            let is_excepted = rows.any(|it| it.prexcept && it.prpubid == row.oid);
            let publication = row.describe();
            Publication {
                all_tables: publication.all_tables && !is_excepted,
                ..publication
            }
        };
        let schema_listings = self.under::<PgPublicationNamespace>(class.relnamespace);
        Some(Table {
            oid,
            schema: self.schema_name(class.relnamespace)?.into(),
            name: class.relname.into(),
            // A parent may be unlogged, which its partitions do not inherit.
            kind: match depth {
                0 => class.table_kind()?,
                _ => TableKind::Partitioned,
            },
            replica_identity: class.replica_identity(),
            full_old_rows: false,
            deferrable_key: keys.primary_is_deferrable && keys.identity.is_empty(),
            user_types: live.iter().filter_map(user_type).collect(),
            binary_forms: sent.filter_map(binary_form).collect(),
            columns: (live.iter())
                .map(|row| self.column(row, &keys))
                .collect::<Option<_>>()?,
            parent,
            listings: listings.collect::<Option<_>>()?,
            schema_listings: schema_listings.map(|it| it.pnpubid).collect(),
            publications: self.all().map(publication).collect(),
        })
    }

    fn column(self, row: &PgAttribute, keys: &KeyColumns) -> Option<Column> {
        let own_type: PgType = self.get(row.atttypid)?;
        Some(Column {
            number: row.attnum,
            name: row.attname.into(),
            type_oid: row.atttypid,
            type_modifier: row.atttypmod,
            type_name: self.type_name(row.atttypid)?,
            base_type: self.base_type(row.atttypid)?,
            domain_over: match own_type.typbasetype.valid() {
                Some(under) => Some((self.type_name(under)?, own_type.typtypmod)),
                None => None,
            },
            not_null: row.attnotnull,
            generated: match row.attgenerated {
                ATTRIBUTE_GENERATED_STORED => Some(Generated::Stored),
                ATTRIBUTE_GENERATED_VIRTUAL => Some(Generated::Virtual),
                _ => None,
            },
            in_identity_index: keys.identity.contains(&row.attnum),
            in_primary_key: keys.primary.contains(&row.attnum),
        })
    }

    fn listing(self, row: PgPublicationRel<'a>) -> Option<Listing> {
        let detoast =
            |stored: Option<Datum<'a>>| stored.map_or(Some(None), |it| self.detoast(it).map(Some));
        let attnums = |vector: &[u8]| vector_values(vector).map(i16::from_le_bytes).collect();
        Some(Listing {
            publication: row.prpubid,
            columns: detoast(row.prattrs)?.as_deref().map(attnums),
            filter: detoast(row.prqual)?.map(Into::into),
        })
    }

    /// Chooses the indexes as `RelationGetIndexList` does.
    pub(super) fn key_columns(self, class: &PgClass) -> KeyColumns {
        let mut keys = KeyColumns::default();
        for index in self.under::<PgIndex>(class.oid).filter(|it| it.indislive) {
            if index.indisprimary
                && (index.indisvalid || class.relkind == RELKIND_PARTITIONED_TABLE)
            {
                (keys.primary, keys.primary_is_deferrable) = (index.key(), !index.indimmediate);
            }
            let chosen = match class.replica_identity() {
                ReplicaIdentity::Default => index.indisprimary,
                ReplicaIdentity::Index => index.indisreplident,
                ReplicaIdentity::Nothing | ReplicaIdentity::Full => false,
            };
            if chosen && index.indisvalid && index.indimmediate {
                keys.identity = index.key();
            }
        }
        keys
    }

    /// A partition leaves its parent with the first step of `DETACH CONCURRENTLY`.
    pub(super) fn partitioned_parent(self, class: &PgClass) -> Option<Oid> {
        let link: PgInherits = self.get(class.oid)?;
        (class.relispartition && !link.inhdetachpending).then_some(link.inhparent)
    }
}
