//! How the change log stores definitions, outcomes and schema events.

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::change;
use crate::datum::{self, Encoding, Name};
use crate::stored::{TypeName, stored};
use crate::wal::{Lsn, Oid, Timestamp};

stored! {
    struct Table for change::Table {
        oid: Oid, schema: Name, name: Name, kind: TableKind, replica_identity: ReplicaIdentity,
        full_old_rows: bool, deferrable_key: bool, user_types: Vec<(i16, DataType)>,
        binary_forms: Vec<(i16, BinaryForm)>, columns: Vec<Column>, parent: Option<Box<Table>>,
        listings: Vec<Listing>, schema_listings: Vec<Oid>, publications: Vec<Publication>,
    };
    enum TableKind for change::TableKind { Ordinary, Partitioned, MaterializedView };
    enum ReplicaIdentity for change::ReplicaIdentity { Default, Nothing, Full, Index };
    struct Column for change::Column {
        number: i16, name: Name, type_oid: Oid, type_modifier: i32, type_name: TypeName,
        base_type: BaseType, domain_over: Option<(TypeName, i32)>, not_null: bool,
        generated: Option<Generated>, in_identity_index: bool, in_primary_key: bool,
    };
    enum DataType for change::DataType {
        BuiltIn(text: String),
        Extension { name: (String, String), modifier: String },
        Array(element: Box<DataType>),
        Enum { name: (String, String), labels: Vec<String> },
        Composite { name: (String, String), fields: Vec<(String, DataType)> },
        Range { name: (String, String), subtype: Box<DataType>, multirange: (String, String) },
        Multirange(range: Box<DataType>),
    };
    enum BinaryForm for datum::BinaryForm {
        Scalar(symbol: String),
        Array { element_type: Oid, delimiter: u8, element: Box<BinaryForm> },
        Composite(fields: Vec<(Oid, BinaryForm)>),
        Range(bound: Box<BinaryForm>),
        Multirange(bound: Box<BinaryForm>),
    };
    struct BaseType for change::BaseType { oid: Oid, schema: Name, name: Name };
    enum Generated for change::Generated { Stored, Virtual };
    struct Publication for change::Publication {
        oid: Oid, name: Name, all_tables: bool, actions: Actions, via_partition_root: bool,
        generated_columns: bool,
    };
    struct Actions for change::Actions { insert: bool, update: bool, delete: bool, truncate: bool };
    struct Listing for change::Listing {
        publication: Oid, columns: Option<Vec<i16>>, filter: Option<ByteBuf>,
    };

    struct Database for change::Database {
        oid: Oid, name: Name, encoding: Encoding, bytewise_collation: bool,
    };
    struct Origin for change::Origin { id: u16, name: Option<Name>, lsn: Lsn }
    transient { local_time };
    struct Prepared for change::Prepared { gid: Name, lsn: Lsn, end_lsn: Lsn, time: Timestamp };
    enum Outcome for change::Outcome {
        Commit,
        Prepare(prepared: Prepared),
        CommitPrepared(prepared: Prepared),
        RollbackPrepared(prepared: Prepared),
        Message,
        Gap(reason: String),
    };

    struct SchemaEvent for change::SchemaEvent {
        table: Oid, schema: Name, name: Name, change: SchemaChange, details: SchemaDetails,
    };
    struct SchemaEventV1 for change::SchemaEvent {
        table: Oid, schema: Name, name: Name, change: SchemaChange,
    }
    transient { details };
    struct SchemaDetails for change::SchemaDetails {
        types: Vec<(Name, DataType)>, virtual_columns: Vec<Name>, ancestors: Vec<(Name, Name)>,
        reprinted: bool, remains: bool, was_unlogged: bool, new_expression: bool,
    };
    enum SchemaChange for change::SchemaChange {
        TableCreated { columns: Vec<SchemaColumn>, primary_key: Vec<Name>, partitioned: bool },
        TableDropped,
        TableRenamed { old_schema: Name, old_name: Name },
        TableRewritten { recomputed: bool },
        ColumnAdded { column: SchemaColumn, existing_value: Option<ByteBuf> },
        ColumnDropped { column: Name },
        ColumnRenamed { old_name: Name, column: Name },
        ColumnRetyped { old: SchemaColumn, column: SchemaColumn },
        KeyChanged {
            primary_key: Vec<Name>, replica_identity: ReplicaIdentity, identity_columns: Vec<Name>
        },
        PartitionAttached { parent_schema: Name, parent: Name },
        PartitionDetached { parent_schema: Name, parent: Name },
    };
    struct SchemaColumn for change::SchemaColumn {
        name: Name, type_name: TypeName, type_modifier: i32, not_null: bool,
    };

    struct Kept for change::Kept { leading: u32, trailing: u32 };
    enum LargeObjectEvent for change::LargeObjectEvent {
        Create { oid: Oid, owner: Name },
        Write { oid: Oid, offset: u64, data: ByteBuf, kept: Kept },
        Truncate { oid: Oid, length: u64 },
        Unlink { oid: Oid },
        Undecoded,
        Fault { cause: String },
    };
}

/// What a `BEGIN` entry ends with, unless it is that of a plain commit. From version 2 on, the eight bytes of
/// an origin's `local_time` may follow.
pub type BeginTail = (Option<Origin>, Outcome);

/// A table in version 1 of the log, which stored one under `old_rows` as `REPLICA IDENTITY FULL`.
#[derive(Serialize, Deserialize)]
pub struct TableV1 {
    oid: Oid,
    schema: Name,
    name: Name,
    kind: TableKind,
    replica_identity: ReplicaIdentity,
    columns: Vec<Column>,
    parent: Option<Box<TableV1>>,
    listings: Vec<Listing>,
    schema_listings: Vec<Oid>,
    publications: Vec<Publication>,
}

impl TableV1 {
    pub fn migrate(self) -> Table {
        Table {
            oid: self.oid,
            schema: self.schema,
            name: self.name,
            kind: self.kind,
            replica_identity: self.replica_identity,
            full_old_rows: false,
            deferrable_key: false,
            user_types: Vec::new(),
            binary_forms: Vec::new(),
            columns: self.columns,
            parent: self.parent.map(|parent| Box::new(parent.migrate())),
            listings: self.listings,
            schema_listings: self.schema_listings,
            publications: self.publications,
        }
    }
}
