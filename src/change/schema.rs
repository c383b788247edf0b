//! Schema events: what DDL did to a table, which native decoding does not tell.

use crate::datum::{Name, TypeName};
use crate::wal::Oid;

/// A change to one table, which `schema` and `name` give as it is called afterwards.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SchemaEvent {
    pub table: Oid,
    pub schema: Name,
    pub name: Name,
    pub change: SchemaChange,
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
