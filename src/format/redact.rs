//! The source's `exclude` and `hex_types`, applied before any format sees a change.
//!
//! A format is handed a table that lacks the excluded columns and rows to match, so none can leak
//! them. What is said of a partitioned table holds for its partitions.

use std::sync::Arc;

use super::cache::TableCache;
use super::plugin::Result;
use super::{errors, text};
use crate::change::{
    Change, Column, Event, OldRow, Row, RowWriter, SchemaChange, SchemaEvent, Table, Transaction,
    Value,
};
use crate::datum::Encoding;
use crate::wire::SqlError;

pub struct Redactor {
    rules: Rules,
    views: TableCache<View>,
    rows: Vec<u8>,
}

struct Rules {
    exclude: Vec<String>,
    hex_types: Vec<String>,
}

/// What consumers see of a table.
enum View {
    Everything,
    Nothing,
    Altered {
        table: Arc<Table>,
        columns: Vec<Treatment>,
    },
}

#[derive(Clone, Copy, PartialEq)]
enum Treatment {
    Keep,
    Omit,
    Hex,
}

impl Redactor {
    pub fn new(exclude: Vec<String>, hex_types: Vec<String>) -> Self {
        Self {
            rules: Rules { exclude, hex_types },
            views: TableCache::default(),
            rows: Vec::new(),
        }
    }

    /// Calls `deliver` with what is left of `event`, if anything is.
    #[inline]
    pub fn apply(
        &mut self,
        txn: &Transaction,
        event: &Event,
        deliver: impl FnOnce(&Event) -> Result,
    ) -> Result {
        if self.rules.exclude.is_empty() && self.rules.hex_types.is_empty() {
            return deliver(event);
        }
        let encoding = txn.database.encoding;
        let deliver = |change: Change| deliver(&Event { change, ..*event });
        let rules = &self.rules;
        let (table, old, new) = match event.change {
            Change::Insert { table, new } => (table, None, Some(new)),
            Change::Update { table, old, new } => (table, old, Some(new)),
            Change::Delete { table, old } => (table, old, None),
            Change::Fault {
                table: Some(table), ..
            } => (table, None, None),
            Change::Fault { table: None, .. } | Change::Message { .. } => {
                return deliver(event.change);
            }
            Change::Schema(schema) => {
                return rules
                    .schema_event(schema, encoding)
                    .map_or(Ok(()), |schema| deliver(Change::Schema(&schema)));
            }
            Change::Truncate {
                tables: all,
                cascade,
                restart_identity,
            } => {
                let mut tables = Vec::new();
                for table in all {
                    match self.views.get(txn, table, || rules.view(table, encoding))? {
                        View::Everything => tables.push(Arc::clone(table)),
                        View::Altered { table, .. } => tables.push(Arc::clone(table)),
                        View::Nothing => {}
                    }
                }
                return match &tables[..] {
                    [] => Ok(()),
                    tables => deliver(Change::Truncate {
                        tables,
                        cascade,
                        restart_identity,
                    }),
                };
            }
        };
        let (table, columns) = match self.views.get(txn, table, || rules.view(table, encoding))? {
            View::Everything => return deliver(event.change),
            View::Nothing => return Ok(()),
            View::Altered { table, columns } => (&*table, &*columns),
        };

        let width = table.columns.len();
        self.rows.clear();
        for row in old.map(OldRow::row).into_iter().chain(new) {
            rewrite(row, columns, RowWriter::new(&mut self.rows, width));
        }
        let mut rest = &self.rows[..];
        let mut next = || {
            let (row, after) = Row::parse(rest, width).expect("the row was just written");
            rest = after;
            row
        };
        let old = old.map(|old| match old {
            OldRow::Key(_) => OldRow::Key(next()),
            OldRow::Whole(_) => OldRow::Whole(next()),
        });
        deliver(match event.change {
            Change::Insert { .. } => Change::Insert { table, new: next() },
            Change::Update { .. } => Change::Update {
                table,
                old,
                new: next(),
            },
            Change::Delete { .. } => Change::Delete { table, old },
            other => other,
        })
    }
}

fn rewrite(row: Row, columns: &[Treatment], mut writer: RowWriter) {
    for (value, treatment) in row.values().zip(columns) {
        match (treatment, value) {
            (Treatment::Omit, _) => {}
            (Treatment::Hex, Value::Opaque(bytes)) => writer.push_hex(bytes),
            _ => writer.push(value),
        }
    }
}

impl Rules {
    fn view(&self, table: &Table, encoding: Encoding) -> Result<View> {
        let lineage = || table.lineage();
        if lineage().any(|table| lists(&self.exclude, &[&table.schema, &table.name], encoding)) {
            return Ok(View::Nothing);
        }
        let omitted = |column: &Column| {
            lineage().any(|table| {
                lists(
                    &self.exclude,
                    &[&table.schema, &table.name, &column.name],
                    encoding,
                )
            })
        };
        let mut columns = Vec::new();
        for column in &table.columns {
            let (own, base) = (&column.type_name, &column.base_type);
            let hex = [[&*own.schema, &*own.name], [&*base.schema, &*base.name]]
                .iter()
                .any(|name| {
                    lists(&self.hex_types, name, encoding)
                        || lists(&self.hex_types, &name[1..], encoding)
                });
            columns.push(match omitted(column) {
                true if column.in_identity_index => return Err(excluded_key(table, column)),
                true => Treatment::Omit,
                false if hex => Treatment::Hex,
                false => Treatment::Keep,
            });
        }
        if columns
            .iter()
            .all(|&treatment| treatment == Treatment::Keep)
        {
            return Ok(View::Everything);
        }
        Ok(View::Altered {
            table: without(table, &omitted),
            columns,
        })
    }

    fn schema_event(&self, event: &SchemaEvent, encoding: Encoding) -> Option<SchemaEvent> {
        let omitted = |column: &[u8]| {
            lists(
                &self.exclude,
                &[&event.schema, &event.name, column],
                encoding,
            )
        };
        if lists(&self.exclude, &[&event.schema, &event.name], encoding) {
            return None;
        }
        let mut event = event.clone();
        match &mut event.change {
            SchemaChange::TableCreated { columns, .. } => {
                columns.retain(|column| !omitted(&column.name))
            }
            SchemaChange::ColumnAdded { column, .. }
            | SchemaChange::ColumnRetyped { column, .. }
                if omitted(&column.name) =>
            {
                return None;
            }
            SchemaChange::ColumnDropped { column } if omitted(column) => return None,
            _ => {}
        }
        Some(event)
    }
}

/// `table` and its ancestors, less the columns that are `omitted`.
fn without(table: &Table, omitted: &dyn Fn(&Column) -> bool) -> Arc<Table> {
    let mut table = table.clone();
    table.columns.retain(|column| !omitted(column));
    table.parent = table.parent.map(|parent| without(&parent, omitted));
    Arc::new(table)
}

/// Whether a setting, which is UTF-8, holds the name with these parts.
fn lists(setting: &[String], parts: &[&[u8]], encoding: Encoding) -> bool {
    let name = parts.join(&b'.');
    let name = text::utf8_name(&name, encoding);
    setting.iter().any(|entry| entry.as_bytes() == &*name)
}

/// With part of a key, a consumer would update and delete the wrong rows.
fn excluded_key(table: &Table, column: &Column) -> SqlError {
    errors::unsupported(format!(
        "the source's `exclude` lists column \"{}\", which is part of the replica identity of \
         table {table}; exclude the whole table, or keep the column",
        column.name
    ))
}
