//! A table's definition as of a change: all that a format needs, so that none asks the catalog.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use super::DataType;
use crate::datum::{BinaryForm, Name, TypeName};
use crate::wal::Oid;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Table {
    pub oid: Oid,
    pub schema: Name,
    pub name: Name,
    pub kind: TableKind,
    /// `relreplident`. The stream may behave as another: see [`Self::effective_identity`].
    pub replica_identity: ReplicaIdentity,
    /// Whether `old_rows = "full"` covers the table.
    pub full_old_rows: bool,
    /// Whether two rows may have the same key for a while.
    pub deferrable_key: bool,
    /// The types that are not built in, by their columns' numbers. Version 1 of the log has none.
    pub user_types: BTreeMap<i16, DataType>,
    /// How the columns that can be sent in binary are, by their numbers. Version 1 has none.
    pub binary_forms: BTreeMap<i16, BinaryForm>,
    /// The columns that are not dropped, in order. A row has one value for each.
    pub columns: Vec<Column>,
    /// The partitioned table of which this is a partition.
    pub parent: Option<Arc<Table>>,
    /// The publications that name this very table.
    pub listings: Vec<Listing>,
    /// The publications that name its schema.
    pub schema_listings: Vec<Oid>,
    /// Every publication in the database.
    pub publications: Vec<Publication>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TableKind {
    Ordinary,
    Partitioned,
    MaterializedView,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReplicaIdentity {
    Default,
    Nothing,
    Full,
    Index,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Column {
    /// `attnum`, by which column lists and row filters refer to it.
    pub number: i16,
    pub name: Name,
    pub type_oid: Oid,
    pub type_modifier: i32,
    pub type_name: TypeName,
    /// The type under all domains: the column's own, if that is no domain.
    pub base_type: BaseType,
    /// Where the column's type is a domain, the type directly under it and that one's modifier.
    pub domain_over: Option<(TypeName, i32)>,
    pub not_null: bool,
    pub generated: Option<Generated>,
    /// Whether it is a key column of the index that serves as replica identity. Never so under
    /// `REPLICA IDENTITY FULL`, which uses none.
    pub in_identity_index: bool,
    pub in_primary_key: bool,
}

/// A type by its own row in `pg_type`, where an array of `mood` is `_mood`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BaseType {
    pub oid: Oid,
    pub schema: Name,
    pub name: Name,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Generated {
    Stored,
    /// Computed when read, so its value in a row is always NULL.
    Virtual,
}

/// A row of `pg_publication`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Publication {
    pub oid: Oid,
    pub name: Name,
    /// `FOR ALL TABLES`, unless its `EXCEPT` leaves out the table whose definition this is part of.
    pub all_tables: bool,
    pub actions: Actions,
    pub via_partition_root: bool,
    /// `publish_generated_columns = stored`.
    pub generated_columns: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Actions {
    pub insert: bool,
    pub update: bool,
    pub delete: bool,
    pub truncate: bool,
}

/// A row of `pg_publication_rel`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listing {
    pub publication: Oid,
    /// The numbers of the listed columns.
    pub columns: Option<Vec<i16>>,
    /// The row filter, as the text of its `pg_node_tree`.
    pub filter: Option<Vec<u8>>,
}

/// The columns that tell a table's rows apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Key {
    IdentityIndex,
    PrimaryKey,
}

impl Key {
    pub fn contains(self, column: &Column) -> bool {
        match self {
            Self::IdentityIndex => column.in_identity_index,
            Self::PrimaryKey => column.in_primary_key,
        }
    }
}

impl Table {
    /// This table, then the partitioned tables above it, nearest first.
    pub fn lineage(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |table| table.parent.as_deref())
    }

    /// Returns the topmost partitioned table above this one, or else this one.
    pub fn root(&self) -> &Self {
        self.parent.as_deref().map_or(self, Self::root)
    }

    /// Returns the identity that old rows follow, and that PostgreSQL's own plugins report. It is
    /// `FULL` under `old_rows`.
    pub fn effective_identity(&self) -> ReplicaIdentity {
        match self.full_old_rows {
            true => ReplicaIdentity::Full,
            false => self.replica_identity,
        }
    }

    /// Whether `column` is in the index of the effective identity. `FULL` has no index.
    pub fn in_effective_identity_index(&self, column: &Column) -> bool {
        column.in_identity_index && !self.full_old_rows
    }

    /// Returns what a column's type is, if the log tells.
    pub fn data_type(&self, column: &Column) -> Option<DataType> {
        let built_in = DataType::built_in(&column.type_name, column.type_modifier);
        built_in.or_else(|| self.user_types.get(&column.number).cloned())
    }

    /// Returns the key by which a row is found: the replica identity's index, else the primary key.
    pub fn key(&self) -> Option<Key> {
        let has_columns = |key: &Key| self.columns.iter().any(|column| key.contains(column));
        [Key::IdentityIndex, Key::PrimaryKey]
            .into_iter()
            .find(has_columns)
    }

    /// Returns the key, if updates and deletes tell its old value. They do not for a primary key
    /// under `REPLICA IDENTITY NOTHING`, or for a deferrable one.
    pub fn logged_key(&self) -> Option<Key> {
        let whole = self.effective_identity() == ReplicaIdentity::Full;
        self.key().filter(|key| whole || *key == Key::IdentityIndex)
    }
}

impl fmt::Display for Table {
    /// For messages.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.schema, self.name)
    }
}
