//! Which tables, columns and rows of a source a mirror holds.

use serde_json::json;

use crate::change::{Generated, SchemaColumn, Table};
use crate::datum::{Encoding, Name, TypeName};
use crate::names::{Lineage, Position, Redaction, TableNames, utf8};
use crate::targets::Filter;
use crate::targets::worker::Worker;
use crate::wal::{Lsn, Major, Oid};

const OWN_SCHEMAS: [&str; 4] = ["pg_catalog", "pg_toast", "information_schema", "waltee"];

#[derive(Clone)]
pub struct Scope {
    pub filter: Filter,
    redaction: Redaction,
    database: Oid,
    /// The place in the stream at which tables have the names that are given.
    pub at: Position,
}

/// A table, as far as it is in scope. Names are in UTF-8.
#[derive(Clone, Debug)]
pub struct ScopedTable {
    pub oid: Oid,
    pub lineage: Vec<(String, String)>,
    pub columns: Vec<ScopedColumn>,
    /// The columns of [`Table::key`].
    pub key: Vec<String>,
}

#[derive(Clone, Debug)]
pub struct ScopedColumn {
    pub name: String,
    /// Its type, as `format_type` prints it with an empty search path.
    pub declared_type: String,
    /// Whether its values come as their stored bytes, under the source's `hex_types`.
    pub hex: bool,
}

impl Scope {
    pub fn of(worker: &Worker, position: Lsn) -> Self {
        Self {
            filter: worker.config.filter.clone(),
            redaction: worker.source.redaction.clone(),
            database: worker.slot.database(),
            at: Position::before(position),
        }
    }

    pub fn names(&self, oid: Oid, lineage: &Lineage) -> TableNames {
        let history = self.redaction.newest_history();
        TableNames::new(history, (self.database, oid), lineage.to_vec(), self.at)
    }

    pub fn selects(&self, oid: Oid, table: &Lineage) -> bool {
        let own = (table.first()).is_none_or(|(schema, _)| OWN_SCHEMAS.contains(&schema.as_str()));
        let wanted = self.filter.whole_transactions || self.filter.selects(table);
        !own && wanted && !self.redaction.excludes_table(&self.names(oid, table))
    }

    pub fn keeps(&self, table: &TableNames, column: &str, in_key: bool) -> bool {
        !self.redaction.excludes_column(table, column)
            && (in_key || self.filter.keeps(table, column))
    }

    pub fn column(&self, name: String, declared_type: String) -> ScopedColumn {
        let element = declared_type.split(['(', '[']).next().unwrap_or_default();
        let element = element.replace('"', "");
        let (schema, type_name) = element.rsplit_once('.').unwrap_or(("pg_catalog", &element));
        ScopedColumn {
            name,
            hex: self.redaction.is_hex(schema, type_name),
            declared_type,
        }
    }

    pub fn event_column(&self, column: &SchemaColumn, encoding: Encoding) -> ScopedColumn {
        let (kind, modifier) = (&column.type_name, column.type_modifier);
        self.typed(&column.name, kind, modifier, encoding)
    }

    /// `table` has been through the feed, and so holds only what is in scope.
    pub fn define(&self, table: &Table, encoding: Encoding) -> ScopedTable {
        let stored = (table.columns.iter()).filter(|it| it.generated != Some(Generated::Virtual));
        let key = table.key();
        let key = (stored.clone()).filter(|it| key.is_some_and(|key| key.contains(it)));
        ScopedTable {
            oid: table.oid,
            lineage: table.names(encoding),
            key: key.map(|it| utf8(&it.name, encoding)).collect(),
            columns: (stored
                .map(|it| self.typed(&it.name, &it.type_name, it.type_modifier, encoding)))
            .collect(),
        }
    }

    /// Returns the settings that choose tables, as the text that is stored at the target.
    pub fn table_settings(&self) -> String {
        let tables = self.filter.tables.as_ref();
        let tables = tables.map(|all| sorted(all.iter().map(ToString::to_string)));
        let exclude = sorted(self.redaction.exclude.iter().map(ToString::to_string));
        json!([tables, exclude, self.filter.whole_transactions]).to_string()
    }

    /// Returns the settings that choose a table's rows and columns, as the text that is
    /// stored at the target.
    pub fn row_settings(&self, oid: Oid, lineage: &Lineage) -> String {
        let table = self.names(oid, lineage);
        let columns = sorted(self.filter.columns_of(&table).map(|it| it.pattern.last()));
        let conditions = self
            .filter
            .conditions_on(&table)
            .flat_map(|(reach, values)| {
                let columns = [reach.pattern.last()]
                    .into_iter()
                    .chain(reach.renamed_columns());
                columns.map(|column| (column, sorted(values.iter())))
            });
        let excluded = self.redaction.reaches(&table).filter_map(|reach| {
            let entry = reach.pattern.to_string();
            let column = |(schema, name): &(String, String)| {
                Some(entry.strip_prefix(&format!("{schema}.{name}."))?.to_owned())
            };
            reach.tables().find_map(column)
        });
        let operations = self.filter.operations.as_ref();
        let operations = operations.map(|all| sorted(all.iter().map(|it| it.name())));
        json!([columns, sorted(conditions), sorted(excluded), operations]).to_string()
    }

    fn typed(
        &self,
        name: &Name,
        kind: &TypeName,
        modifier: i32,
        encoding: Encoding,
    ) -> ScopedColumn {
        let (mut declared, qualify) = (Vec::new(), *kind.schema != *b"pg_catalog");
        kind.write(Some(modifier), qualify, Major::NEWEST, &mut declared);
        self.column(utf8(name, encoding), utf8(&declared, encoding))
    }
}

fn sorted<T: Ord>(items: impl Iterator<Item = T>) -> Vec<T> {
    let mut items: Vec<_> = items.collect();
    items.sort();
    items
}
