//! Changes in words, for people. No character from a source reaches a terminal as a control.

use crate::change::{
    Change, Column, Generated, OldRow, ReplicaIdentity, Row, SchemaChange, SchemaColumn,
    SchemaEvent, Table, Value,
};
use crate::datum::{Conversion, Encoding, Name, write_hex, write_timestamptz};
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

/// Such as `1 row` and `2 rows`.
pub fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

impl Words {
    pub fn change(self, change: &Change) -> String {
        match *change {
            Change::Insert { table, new } => {
                format!(
                    "INSERT {}: {}",
                    self.table(table),
                    self.row(table, new, |_| true)
                )
            }
            Change::Update {
                table,
                old: Some(OldRow::Whole(old)),
                new,
            } => {
                let changed = (table.columns.iter().zip(old.values().zip(new.values())))
                    .filter(|(_, (old, new))| old != new && *new != Value::Unchanged)
                    .map(|(column, (old, new))| {
                        format!(
                            "{}={} (was {})",
                            self.text(&column.name),
                            self.value(new),
                            self.value(old)
                        )
                    });
                let changed = Some(list(changed)).filter(|it| !it.is_empty());
                format!(
                    "{}: {}",
                    self.heading(change),
                    changed.as_deref().unwrap_or("no value changed")
                )
            }
            Change::Update { table, new, .. } => {
                format!(
                    "{}: {}",
                    self.heading(change),
                    self.row(table, new, |_| true)
                )
            }
            Change::Delete {
                table,
                old: Some(OldRow::Whole(old)),
            } => {
                format!(
                    "DELETE {}: {}",
                    self.table(table),
                    self.row(table, old, |_| true)
                )
            }
            _ => self.heading(change),
        }
    }

    /// Of a row, it gives only what tells it from others.
    pub fn heading(self, change: &Change) -> String {
        let (verb, table, row) = match *change {
            Change::Insert { table, new } => ("INSERT", table, Some(new)),
            Change::Update { table, old, new } => {
                ("UPDATE", table, Some(old.map_or(new, OldRow::row)))
            }
            Change::Delete { table, old } => ("DELETE", table, old.map(OldRow::row)),
            Change::Truncate { tables, .. } => {
                return format!("TRUNCATE {}", list(tables.iter().map(|it| self.table(it))));
            }
            Change::Message { prefix, content } => {
                return format!(
                    "MESSAGE {}: {}",
                    self.text(prefix),
                    self.value(Value::Text(content))
                );
            }
            Change::Schema(event) => return self.schema_event(event),
            Change::Fault { table, cause } => {
                let table = table.map_or("a table".to_owned(), |it| self.table(it));
                return format!(
                    "a change to {table} that cannot be decoded: {}",
                    cause.escape_debug()
                );
            }
        };
        let keyed = table.columns.iter().any(|it| is_key(table, it));
        let key = row.map(|row| self.row(table, row, |it| !keyed || is_key(table, it)));
        format!(
            "{verb} {} ({})",
            self.table(table),
            key.as_deref().unwrap_or("an unknown row")
        )
    }

    pub fn table(self, table: &Table) -> String {
        self.qualified(&table.schema, &table.name)
    }

    pub fn qualified(self, schema: &[u8], name: &[u8]) -> String {
        format!("{}.{}", self.text(schema), self.text(name))
    }

    /// Controls, backslashes and bytes that are not text are escaped.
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
        list(
            shown.map(|(column, value)| {
                format!("{}={}", self.text(&column.name), self.value(value))
            }),
        )
    }

    fn value(self, value: Value) -> String {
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
        let names = |names: &[Name]| list(names.iter().map(|it| self.text(it)));
        let what = match &event.change {
            SchemaChange::TableCreated {
                columns,
                primary_key,
                partitioned,
            } => {
                let key = (!primary_key.is_empty())
                    .then(|| format!("primary key ({})", names(primary_key)));
                let parts = list(columns.iter().map(|it| self.column(it)).chain(key));
                format!(
                    "created{}: {parts}",
                    if *partitioned { ", partitioned" } else { "" }
                )
            }
            SchemaChange::TableDropped => "dropped".to_owned(),
            SchemaChange::TableRenamed {
                old_schema,
                old_name,
            } => {
                format!("renamed from {}", self.qualified(old_schema, old_name))
            }
            SchemaChange::TableRewritten { recomputed: true } => {
                "rewritten, with values that are not in the history".to_owned()
            }
            SchemaChange::TableRewritten { recomputed: false } => {
                "rewritten, with the same values".to_owned()
            }
            SchemaChange::ColumnAdded {
                column,
                existing_value,
            } => {
                let value = existing_value
                    .as_deref()
                    .map(|it| self.value(Value::Text(it)));
                let value = value.map_or(String::new(), |it| format!(", {it} in older rows"));
                format!("column added: {}{value}", self.column(column))
            }
            SchemaChange::ColumnDropped { column } => {
                format!("column dropped: {}", self.text(column))
            }
            SchemaChange::ColumnRenamed { old_name, column } => {
                format!(
                    "column renamed: {} to {}",
                    self.text(old_name),
                    self.text(column)
                )
            }
            SchemaChange::ColumnRetyped { old, column } => {
                format!(
                    "column changed: {} to {}",
                    self.column(old),
                    self.column(column)
                )
            }
            SchemaChange::KeyChanged {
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
                format!(
                    "key changed: primary key ({}), replica identity {identity}",
                    names(primary_key)
                )
            }
            SchemaChange::PartitionAttached {
                parent_schema,
                parent,
            } => {
                format!("attached to {}", self.qualified(parent_schema, parent))
            }
            SchemaChange::PartitionDetached {
                parent_schema,
                parent,
            } => {
                format!("detached from {}", self.qualified(parent_schema, parent))
            }
        };
        format!(
            "TABLE {} {what}",
            self.qualified(&event.schema, &event.name)
        )
    }

    fn column(self, column: &SchemaColumn) -> String {
        let (kind, mut name) = (&column.type_name, Vec::new());
        kind.write(
            Some(column.type_modifier),
            !kind.is_visible(&[]),
            self.major,
            &mut name,
        );
        let constraint = if column.not_null { " not null" } else { "" };
        format!(
            "{} {}{constraint}",
            self.text(&column.name),
            self.text(&name)
        )
    }
}

pub fn list(items: impl IntoIterator<Item = String>) -> String {
    items.into_iter().collect::<Vec<_>>().join(", ")
}
