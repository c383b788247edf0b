//! What a file holds, and a table's whole definition.

use std::sync::Arc;

use super::columns::{CatalogRow, vector_items};
use super::keys::Order;
use super::kind::Kind;
use super::{Attribute, Edit, View, rows};
use crate::change::{Column, Generated, Listing, ReplicaIdentity, Table, TableKind};
use crate::wal::{Major, Oid, RelFile};

/// Relations below this OID are catalogs, whose rows are not in the logical stream.
const FIRST_DECODED: Oid = Oid(12_000);
const MAX_PARTITION_DEPTH: usize = 64;

/// What the rows that are written to a file mean.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Contents {
    Table(Oid),
    /// Chunks of the values of the row that comes next.
    Toast,
    /// The rows of this table, as a rewrite computes them anew.
    Rewrite(Oid),
    /// Chunks that a rewrite copies. They belong to no row in the stream.
    RewrittenToast,
    /// Nothing for the logical stream.
    Internal,
}

#[derive(Debug)]
pub struct Relation {
    pub table: Table,
    /// One for each field of a tuple. The live ones match `table.columns`.
    pub attributes: Vec<Attribute>,
}

/// The numbers of the key columns of a table's indexes.
#[derive(Default)]
pub(super) struct KeyColumns {
    pub primary: Vec<i16>,
    pub primary_is_deferrable: bool,
    pub identity: Vec<i16>,
}

impl<'a> View<'a> {
    /// `None` if no row of `pg_class` names the file.
    pub fn contents(self, file: RelFile) -> Option<Contents> {
        // A number is unique only within a tablespace, and among permanent relations.
        let class = (self.find(Order::ClassByFile, file.number.0))
            .filter_map(|oid| self.locking(oid).get::<rows::Class>(Kind::Class, oid))
            .filter(|it| it.persistence != b't')
            .filter(|it| {
                it.tablespace
                    .valid()
                    .is_none_or(|own| own == file.tablespace)
            })
            .max_by_key(|it| it.tablespace)?;
        Some(match (class.kind, class.rewrites) {
            (b't', None) if class.id.oid >= FIRST_DECODED => Contents::Toast,
            (b't', Some(old)) if old >= FIRST_DECODED => Contents::RewrittenToast,
            (b'r' | b'm', Some(table)) => Contents::Rewrite(table),
            _ if table_kind(&class).is_some() => Contents::Table(class.id.oid),
            _ => Contents::Internal,
        })
    }

    /// The ordinary table whose rows are in `file`.
    pub fn table_in(self, file: RelFile) -> Option<Oid> {
        let Contents::Table(oid) = self.contents(file)? else {
            return None;
        };
        let class = self.locking(oid).get(Kind::Class, oid)?;
        (table_kind(&class)? == TableKind::Ordinary).then_some(oid)
    }

    /// The table that `edit`, which has not been made yet, gives a new and empty file. A rewrite
    /// gives it the file of another relation, and a move one in another tablespace.
    pub fn truncated_by(self, edit: &Edit) -> Option<Oid> {
        let class = |tuple| {
            rows::Class::parse(
                Option::as_ref(tuple).filter(|_| edit.kind == Kind::Class)?,
                self.major(),
            )
        };
        let (old, new) = (class(&edit.old)?, class(&edit.new)?);
        let is_fresh = old.tablespace == new.tablespace
            && self.find(Order::ClassByFile, new.file.0).next().is_none();
        (table_kind(&new)? == TableKind::Ordinary && is_fresh).then_some(new.id.oid)
    }

    /// `None` if there is no such table, or a row that it refers to is missing.
    pub fn relation(self, oid: Oid) -> Option<Relation> {
        let attributes = self
            .locking(oid)
            .attributes(oid)
            .map(|row| self.attribute(&row));
        Some(Relation {
            table: self.locking(oid).table(oid, 0)?,
            attributes: attributes.collect::<Option<_>>()?,
        })
    }

    fn table(self, oid: Oid, depth: usize) -> Option<Table> {
        let class: rows::Class = self
            .get(Kind::Class, oid)
            .filter(|_| depth < MAX_PARTITION_DEPTH)?;
        let mut keys = self.key_columns(&class);
        if keys.primary_is_deferrable && self.major() < Major::V17 {
            // Output plugins were not told of such a key.
            keys.primary.clear();
        }
        let live = self.attributes(oid).filter(|row| !row.dropped);
        let parent = match self.partitioned_parent(&class) {
            Some(parent) => Some(Arc::new(self.locking(parent).table(parent, depth + 1)?)),
            None => None,
        };
        let listings = self
            .under(Kind::PublicationRel, oid)
            .map(|row| self.listing(row));
        let schema_listings = self.under(Kind::PublicationSchema, class.id.schema);
        Some(Table {
            oid,
            schema: self.schema_name(class.id.schema)?.into(),
            name: class.id.name.into(),
            // A parent may be unlogged, which its partitions do not inherit.
            kind: match depth {
                0 => table_kind(&class)?,
                _ => TableKind::Partitioned,
            },
            full_old_rows: false,
            replica_identity: replica_identity(&class),
            columns: live
                .map(|row| self.column(&row, &keys))
                .collect::<Option<_>>()?,
            parent,
            listings: listings.collect::<Option<_>>()?,
            schema_listings: schema_listings
                .map(|it: rows::Published| it.publication)
                .collect(),
            publications: self.all(Kind::Publication).collect(),
        })
    }

    fn column(self, row: &rows::Attribute, keys: &KeyColumns) -> Option<Column> {
        let domain_over = match self
            .get::<rows::Type>(Kind::Type, row.type_oid)?
            .domain_over
        {
            Some((under, modifier)) => Some((self.type_name(under)?, modifier)),
            None => None,
        };
        Some(Column {
            number: row.number,
            name: row.name.into(),
            type_oid: row.type_oid,
            type_modifier: row.modifier,
            type_name: self.type_name(row.type_oid)?,
            base_type: self.base_type(row.type_oid)?,
            domain_over,
            not_null: row.not_null,
            generated: match row.generated {
                b's' => Some(Generated::Stored),
                b'v' => Some(Generated::Virtual),
                _ => None,
            },
            in_identity_index: keys.identity.contains(&row.number),
            in_primary_key: keys.primary.contains(&row.number),
        })
    }

    fn listing(self, row: rows::Published<'a>) -> Option<Listing> {
        let unpack = |stored| match stored {
            Some(stored) => self.unpack(stored).map(Some),
            None => Some(None),
        };
        let numbers = |vector: &[u8]| {
            vector_items(vector)
                .iter()
                .copied()
                .map(i16::from_le_bytes)
                .collect()
        };
        Some(Listing {
            publication: row.publication,
            columns: unpack(row.columns)?.as_deref().map(numbers),
            filter: unpack(row.filter)?.map(Into::into),
        })
    }

    pub(super) fn key_columns(self, class: &rows::Class) -> KeyColumns {
        let mut keys = KeyColumns::default();
        for index in self
            .under::<rows::Index>(Kind::Index, class.id.oid)
            .filter(|it| it.live)
        {
            if index.primary && (index.valid || class.kind == b'p') {
                (keys.primary, keys.primary_is_deferrable) = (index.key(), !index.immediate);
            }
            let chosen = match replica_identity(class) {
                ReplicaIdentity::Default => index.primary,
                ReplicaIdentity::Index => index.replica_identity,
                ReplicaIdentity::Nothing | ReplicaIdentity::Full => false,
            };
            if chosen && index.valid && index.immediate {
                keys.identity = index.key();
            }
        }
        keys
    }

    /// A partition leaves its parent with the first step of `DETACH CONCURRENTLY`.
    pub(super) fn partitioned_parent(self, class: &rows::Class) -> Option<Oid> {
        let link: rows::Inherits = self.get(Kind::Inherits, class.id.oid)?;
        (class.is_partition && !link.detaching).then_some(link.parent)
    }
}

/// The kind of a relation whose changes are in the logical stream.
pub(super) fn table_kind(class: &rows::Class) -> Option<TableKind> {
    let logged =
        class.persistence == b'p' && class.id.oid >= FIRST_DECODED && class.rewrites.is_none();
    match class.kind {
        b'r' if logged => Some(TableKind::Ordinary),
        b'p' if logged => Some(TableKind::Partitioned),
        b'm' if logged => Some(TableKind::MaterializedView),
        _ => None,
    }
}

pub(super) fn replica_identity(class: &rows::Class) -> ReplicaIdentity {
    match class.replica_identity {
        b'd' => ReplicaIdentity::Default,
        b'f' => ReplicaIdentity::Full,
        b'i' => ReplicaIdentity::Index,
        _ => ReplicaIdentity::Nothing,
    }
}
