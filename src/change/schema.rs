//! Schema events: what DDL did to a table, which native decoding does not tell.

use super::DataType;
use crate::datum::{Name, TypeName};
use crate::wal::Oid;

/// A change to one table, which `schema` and `name` give as it is called afterwards.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SchemaEvent {
    pub table: Oid,
    pub schema: Name,
    pub name: Name,
    pub change: SchemaChange,
    pub details: SchemaDetails,
}

/// What a mirror needs beside the change. No format shows it, and version 1 of the log lacks it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SchemaDetails {
    /// The types of the change's columns, where they are not built in.
    pub types: Vec<(Name, DataType)>,
    pub virtual_columns: Vec<Name>,
    /// The schema and name of each partitioned table above this one, nearest first.
    pub ancestors: Vec<(Name, Name)>,
    /// Whether a type was altered so that the values which are stored may print differently.
    pub reprinted: bool,
    /// Whether a table that is dropped from the stream is still there, and no longer logged.
    pub remains: bool,
    /// Whether a table that is dropped was not logged. The event has no name then. If the table also
    /// `remains`, it is unlogged or foreign, and has become a partition of the `ancestors`.
    pub was_unlogged: bool,
    /// Whether a virtual generated column, which keeps its type, has another expression.
    pub new_expression: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SchemaChange {
    TableCreated {
        columns: Vec<SchemaColumn>,
        primary_key: Vec<Name>,
        partitioned: bool,
    },
    TableDropped,
    /// Its name changed, or its schema, or its schema's name.
    TableRenamed {
        old_schema: Name,
        old_name: Name,
    },
    /// Its rows were written anew, and are not in the stream.
    TableRewritten {
        /// Their values may differ. It is not so after `VACUUM FULL` or `CLUSTER`.
        recomputed: bool,
    },
    ColumnAdded {
        column: SchemaColumn,
        /// The text of the value that older rows read as, where a fast default gives them one.
        existing_value: Option<Vec<u8>>,
    },
    ColumnDropped {
        column: Name,
    },
    ColumnRenamed {
        old_name: Name,
        column: Name,
    },
    /// If both columns are the same, their type itself was altered. Only a mirror reads that.
    ColumnRetyped {
        old: SchemaColumn,
        column: SchemaColumn,
    },
    /// Its primary key or its replica identity changed. Both are given as they now are.
    KeyChanged {
        primary_key: Vec<Name>,
        replica_identity: super::ReplicaIdentity,
        identity_columns: Vec<Name>,
    },
    PartitionAttached {
        parent_schema: Name,
        parent: Name,
    },
    PartitionDetached {
        parent_schema: Name,
        parent: Name,
    },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SchemaColumn {
    pub name: Name,
    pub type_name: TypeName,
    pub type_modifier: i32,
    pub not_null: bool,
}

impl SchemaEvent {
    /// Whether no format shows it: a type was altered, or an unlogged table dropped or attached.
    pub fn is_internal(&self) -> bool {
        self.change.alters_type() || self.details.was_unlogged
    }

    /// Whether it only tells that an unlogged or a foreign table has become a partition.
    pub fn attaches_unlogged(&self) -> bool {
        self.details.was_unlogged && self.details.remains
    }

    /// Returns what the type of one of the change's columns is, if the log tells.
    pub fn data_type(&self, column: &SchemaColumn) -> Option<DataType> {
        let described = self.details.types.iter().find(|it| it.0 == column.name);
        let built_in = DataType::built_in(&column.type_name, column.type_modifier);
        built_in.or_else(|| described.map(|it| it.1.clone()))
    }
}

impl SchemaChange {
    /// Returns the columns that the change describes.
    pub fn columns(&self) -> &[SchemaColumn] {
        match self {
            Self::TableCreated { columns, .. } => columns,
            Self::ColumnAdded { column, .. } | Self::ColumnRetyped { column, .. } => {
                std::slice::from_ref(column)
            }
            _ => &[],
        }
    }

    /// Whether it tells of a change to a column's type, which is still the same type.
    pub fn alters_type(&self) -> bool {
        matches!(self, Self::ColumnRetyped { old, column } if old == column)
    }
}
