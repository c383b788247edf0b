//! The lines of schema events.

use super::values::ValueWriter;
use crate::change::{ReplicaIdentity, SchemaChange, SchemaColumn, SchemaEvent};
use crate::datum::Name;
use crate::format::errors::Result;
use crate::format::json::{self, Object};

pub fn op(change: &SchemaChange) -> &'static str {
    match change {
        SchemaChange::TableCreated { .. } => "table_created",
        SchemaChange::TableDropped => "table_dropped",
        SchemaChange::TableRenamed { .. } => "table_renamed",
        SchemaChange::TableRewritten { .. } => "table_rewritten",
        SchemaChange::ColumnAdded { .. } => "column_added",
        SchemaChange::ColumnDropped { .. } => "column_dropped",
        SchemaChange::ColumnRenamed { .. } => "column_renamed",
        SchemaChange::ColumnRetyped { .. } => "column_retyped",
        SchemaChange::KeyChanged { .. } => "key_changed",
        SchemaChange::PartitionAttached { .. } => "partition_attached",
        SchemaChange::PartitionDetached { .. } => "partition_detached",
    }
}

pub fn write(event: &SchemaEvent, writer: ValueWriter, line: &mut Object) -> Result {
    writer.table(&event.schema, &event.name, line)?;
    line.number("oid", event.table.0);
    write_change(event, writer, line)
}

pub fn write_change(event: &SchemaEvent, writer: ValueWriter, line: &mut Object) -> Result {
    let names = |names: &[Name], out: &mut _| {
        json::array(names, ",", out, |name, out| writer.name(name, out))
    };
    let named = |name: &Name, out: &mut _| writer.name(name, Object::new(out).member("name"));
    let describe = |column: &SchemaColumn, out: &mut _| -> Result {
        let mut object = Object::new(out);
        writer.name(&column.name, object.member("name"))?;
        let (ty, modifier) = (&column.type_name, column.type_modifier);
        writer.type_name(ty, modifier, object.member("type"))?;
        object.boolean("not_null", column.not_null);
        Ok(())
    };
    match &event.change {
        SchemaChange::TableCreated {
            columns,
            primary_key,
            partitioned,
        } => {
            json::array(columns, ",", line.member("columns"), describe)?;
            names(primary_key, line.member("primary_key"))?;
            line.boolean("partitioned", *partitioned);
        }
        SchemaChange::TableDropped => {}
        SchemaChange::TableRewritten { recomputed } => line.boolean("recomputed", *recomputed),
        SchemaChange::TableRenamed {
            old_schema,
            old_name,
        } => writer.nested_table(old_schema, old_name, line.member("was"))?,
        SchemaChange::ColumnAdded {
            column,
            existing_value,
        } => {
            describe(column, line.member("column"))?;
            if let Some(text) = existing_value {
                writer.text(text, line.member("existing_value"));
            }
        }
        SchemaChange::ColumnDropped { column } => named(column, line.member("column"))?,
        SchemaChange::ColumnRenamed { old_name, column } => {
            named(column, line.member("column"))?;
            named(old_name, line.member("was"))?;
        }
        SchemaChange::ColumnRetyped { old, column } => {
            describe(column, line.member("column"))?;
            describe(old, line.member("was"))?;
        }
        SchemaChange::KeyChanged {
            primary_key,
            replica_identity,
            identity_columns,
        } => {
            names(primary_key, line.member("primary_key"))?;
            let identity = match replica_identity {
                ReplicaIdentity::Default => "default",
                ReplicaIdentity::Nothing => "nothing",
                ReplicaIdentity::Full => "full",
                ReplicaIdentity::Index => "index",
            };
            line.string("replica_identity", identity);
            names(identity_columns, line.member("identity_columns"))?;
        }
        SchemaChange::PartitionAttached {
            parent_schema,
            parent,
        }
        | SchemaChange::PartitionDetached {
            parent_schema,
            parent,
        } => writer.nested_table(parent_schema, parent, line.member("parent"))?,
    }
    Ok(())
}
