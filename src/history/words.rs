//! Changes in words, for people. No character from a source reaches a terminal as a control.

use crate::change::{
    Change, Column, Generated, LargeObjectEvent, OldRow, Operation, ReplicaIdentity, Row,
    RowChange, SchemaChange, SchemaColumn, SchemaEvent, Table, Value,
};
use crate::datum::{Conversion, Encoding, Name, write_hex, write_timestamptz};
use crate::format::format_type;
use crate::wal::{Major, Timestamp};

#[derive(Clone, Copy)]
pub struct Words {
    pub encoding: Encoding,
    pub major: Major,
}

/// Whether a column is one of those that find a row.
pub fn is_key(table: &Table, column: &Column) -> bool {
    table.logged_key().is_some_and(|key| key.contains(column))
}

pub fn time(time: Timestamp) -> String {
    let mut text = Vec::new();
    write_timestamptz(time, &mut text);
    String::from_utf8_lossy(&text).into_owned()
}

/// Writes `1 row`, `2 rows` and the like.
pub fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

impl Words {
    pub fn change(self, change: &Change) -> String {
        let Some(RowChange {
            operation,
            table,
            old,
            new,
        }) = change.row_change()
        else {
            return self.heading(change);
        };
        let values = match (old, new) {
            (Some(OldRow::Whole(old)), Some(new)) => self.differences(table, old, new),
            (_, Some(row)) | (Some(OldRow::Whole(row)), None) => self.row(table, row, |_| true),
            (_, None) => return self.heading(change),
        };
        match operation {
            Operation::Update => format!("{}: {values}", self.heading(change)),
            _ => format!("{} {}: {values}", verb(operation), self.table(table)),
        }
    }

    /// Describes a change with only those values that tell its row from others.
    pub fn heading(self, change: &Change) -> String {
        let tables = list(change.tables().iter().map(|it| self.table(it)));
        match (*change, change.row_change()) {
            (
                _,
                Some(RowChange {
                    operation,
                    table,
                    old,
                    new,
                }),
            ) => {
                let shown = |it: &Column| table.logged_key().is_none_or(|key| key.contains(it));
                let key = (old.map(OldRow::row).or(new)).map(|row| self.row(table, row, shown));
                let key = key.as_deref().unwrap_or("an unknown row");
                format!("{} {tables} ({key})", verb(operation))
            }
            (Change::Message { prefix, content }, _) => {
                let (prefix, content) = (self.text(prefix), self.value(Value::Text(content)));
                format!("MESSAGE {prefix}: {content}")
            }
            (Change::Schema(event), _) => self.schema_event(event),
            (Change::LargeObject(event), _) => self.large_object_event(event),
            (Change::Fault { table, cause }, _) => {
                let (table, cause) = (table.map_or("a table", |_| &tables), cause.escape_debug());
                format!("a change to {table} that cannot be decoded: {cause}")
            }
            _ => format!("TRUNCATE {tables}"),
        }
    }

    fn large_object_event(self, event: &LargeObjectEvent) -> String {
        let oid = match event.oid() {
            Ok(oid) => oid,
            Err(cause) => return format!("a change that cannot be decoded: {cause}"),
        };
        match event {
            LargeObjectEvent::Create { owner, .. } => {
                format!("CREATE LARGE OBJECT {oid}, owned by {}", self.text(owner))
            }
            LargeObjectEvent::Write {
                offset, data, kept, ..
            } => {
                let (offset, data) = kept.changed(*offset, data);
                format!("WRITE LARGE OBJECT {oid}: {} bytes at {offset}", data.len())
            }
            LargeObjectEvent::Truncate { length, .. } => {
                format!("TRUNCATE LARGE OBJECT {oid} to {length} bytes")
            }
            _ => format!("UNLINK LARGE OBJECT {oid}"),
        }
    }

    pub fn table(self, table: &Table) -> String {
        self.qualified(&table.schema, &table.name)
    }

    pub fn qualified(self, schema: &[u8], name: &[u8]) -> String {
        format!("{}.{}", self.text(schema), self.text(name))
    }

    /// Converts to UTF-8, and escapes controls, backslashes and bytes that are not text.
    pub fn text(self, bytes: &[u8]) -> String {
        let converted =
            Conversion::new(self.encoding, Encoding::UTF8).and_then(|it| it.convert(bytes));
        let mut text = String::new();
        for chunk in converted.as_deref().unwrap_or(bytes).utf8_chunks() {
            for character in chunk.valid().chars() {
                match character {
                    '\'' | '"' => text.push(character),
                    _ => text.extend(character.escape_debug()),
                }
            }
            text.extend(chunk.invalid().escape_ascii().map(char::from));
        }
        text
    }

    fn row(self, table: &Table, row: Row, wanted: impl Fn(&Column) -> bool) -> String {
        let shown = (table.columns.iter().zip(row.values()))
            .filter(|(column, _)| wanted(column) && column.generated != Some(Generated::Virtual));
        list(shown.map(|(column, value)| self.assignment(column, value)))
    }

    fn differences(self, table: &Table, old: Row, new: Row) -> String {
        let changed = (table.columns.iter().zip(old.values()).zip(new.values()))
            .filter(|((_, old), new)| old != new && *new != Value::Unchanged)
            .map(|((it, old), new)| {
                format!("{} (was {})", self.assignment(it, new), self.value(old))
            });
        (Some(list(changed)).filter(|it| !it.is_empty())).unwrap_or("no value changed".into())
    }

    fn assignment(self, column: &Column, value: Value) -> String {
        format!("{}={}", self.text(&column.name), self.value(value))
    }

    pub fn value(self, value: Value) -> String {
        match value {
            Value::Null => "NULL".to_owned(),
            Value::Unchanged => "(unchanged)".to_owned(),
            Value::Text(text) => format!("'{}'", self.text(text).replace('\'', "''")),
            Value::Opaque(bytes) => {
                let mut hex = Vec::new();
                write_hex(bytes, &mut hex);
                format!("(stored as {})", self.text(&hex))
            }
        }
    }

    fn schema_event(self, event: &SchemaEvent) -> String {
        use SchemaChange::*;
        let (text, describe) = (|name: &Name| self.text(name), |it| self.column(it));
        let names = |names: &[Name]| list(names.iter().map(text));
        let what = match &event.change {
            TableCreated {
                columns,
                primary_key,
                partitioned,
            } => {
                let key = (!primary_key.is_empty())
                    .then(|| format!("primary key ({})", names(primary_key)));
                let parts = list(columns.iter().map(describe).chain(key));
                let kind = if *partitioned { ", partitioned" } else { "" };
                format!("created{kind}: {parts}")
            }
            TableDropped => "dropped".to_owned(),
            TableRenamed {
                old_schema,
                old_name,
            } => format!("renamed from {}", self.qualified(old_schema, old_name)),
            TableRewritten { recomputed: true } => {
                "rewritten, with values that are not in the history".to_owned()
            }
            TableRewritten { recomputed: false } => "rewritten, with the same values".to_owned(),
            ColumnAdded {
                column,
                existing_value,
            } => {
                let older = |it| format!(", {} in older rows", self.value(Value::Text(it)));
                let older = existing_value.as_deref().map_or(String::new(), older);
                format!("column added: {}{older}", describe(column))
            }
            ColumnDropped { column } => format!("column dropped: {}", text(column)),
            ColumnRenamed { old_name, column } => {
                format!("column renamed: {} to {}", text(old_name), text(column))
            }
            ColumnRetyped { old, column } => {
                format!("column changed: {} to {}", describe(old), describe(column))
            }
            KeyChanged {
                primary_key,
                replica_identity,
                identity_columns,
            } => {
                let identity = match replica_identity {
                    ReplicaIdentity::Default => "default".to_owned(),
                    ReplicaIdentity::Nothing => "nothing".to_owned(),
                    ReplicaIdentity::Full => "full".to_owned(),
                    ReplicaIdentity::Index => format!("an index on ({})", names(identity_columns)),
                };
                let key = names(primary_key);
                format!("key changed: primary key ({key}), replica identity {identity}")
            }
            PartitionAttached {
                parent_schema,
                parent,
            } => format!("attached to {}", self.qualified(parent_schema, parent)),
            PartitionDetached {
                parent_schema,
                parent,
            } => format!("detached from {}", self.qualified(parent_schema, parent)),
        };
        let table = self.qualified(&event.schema, &event.name);
        format!("TABLE {table} {what}")
    }

    fn column(self, column: &SchemaColumn) -> String {
        let kind = format_type(
            &column.type_name,
            Some(column.type_modifier),
            &[],
            self.major,
        );
        let (name, kind) = (self.text(&column.name), self.text(&kind));
        let constraint = if column.not_null { " not null" } else { "" };
        format!("{name} {kind}{constraint}")
    }
}

fn verb(operation: Operation) -> String {
    operation.name().to_uppercase()
}

pub fn list(items: impl IntoIterator<Item = String>) -> String {
    items.into_iter().collect::<Vec<_>>().join(", ")
}
