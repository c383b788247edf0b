//! Which tables, columns and rows of a source a mirror holds.

use serde_json::json;

use crate::change::{DataType, Generated, SchemaColumn, SchemaEvent, Table};
use crate::datum::{Encoding, TypeName};
use crate::names::{Lineage, Position, QualifiedName, Redaction, TableNames, utf8};
use crate::targets::Filter;
use crate::targets::worker::Worker;
use crate::wal::{Lsn, Oid};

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
    pub lineage: Vec<QualifiedName>,
    /// Those that have values, which a virtual generated column has not.
    pub columns: Vec<ScopedColumn>,
    /// The columns of [`Table::key`].
    pub key: Vec<String>,
    /// Whether no two rows ever have the same key, not even within a transaction.
    pub unique_key: bool,
    /// One for each table of the lineage, where the standby has told it.
    pub partitioning: Vec<Partitioning>,
    /// The columns that are known to be out of scope.
    pub omitted: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ScopedColumn {
    pub name: String,
    /// Its type, if the log tells.
    pub data_type: Option<DataType>,
    /// Whether its values come as their stored bytes, under the source's `hex_types`.
    pub hex: bool,
}

/// What follows `PARTITION OF` and a parent in a table's definition, and what follows `PARTITION BY`.
#[derive(Clone, Debug)]
pub struct Partitioning {
    pub bound: String,
    pub key: String,
}

impl Scope {
    pub fn new(filter: &Filter, redaction: &Redaction, database: Oid, position: Lsn) -> Self {
        let (filter, redaction) = (filter.clone(), redaction.clone());
        Self {
            filter,
            redaction,
            database,
            at: Position::before(position),
        }
    }

    pub fn of(worker: &Worker, position: Lsn) -> Self {
        Self::new(
            &worker.config.filter,
            &worker.source.redaction,
            worker.slot.database(),
            position,
        )
    }

    pub fn names(&self, oid: Oid, lineage: &Lineage) -> TableNames {
        let history = self.redaction.newest_history();
        TableNames::new(history, (self.database, oid), lineage.to_vec(), self.at)
    }

    pub fn selects(&self, oid: Oid, table: &Lineage) -> bool {
        let own = (table.first())
            .is_none_or(|it| OWN_SCHEMAS.contains(&it.0.as_str()) || is_repack_table(it));
        let wanted = self.filter.whole_transactions || self.filter.selects(table);
        !own && wanted && !self.redaction.excludes_table(&self.names(oid, table))
    }

    pub fn keeps(&self, table: &TableNames, column: &str, in_key: bool) -> bool {
        !self.redaction.excludes_column(table, column)
            && (in_key || self.filter.keeps(table, column))
    }

    pub fn has_conditions(&self, table: &TableNames) -> bool {
        self.filter.conditions_on(table).next().is_some()
    }

    /// Whether `where` tests the column, which the table has now or had until now.
    pub fn tests(&self, table: &TableNames, column: &str) -> bool {
        (self.filter.tests(table, &[column.to_owned()]).iter()).any(|(index, _)| index.is_some())
    }

    /// `declared` is the schema and name of the column's own type, or of an array's elements.
    pub fn column(
        &self,
        name: String,
        declared: &QualifiedName,
        data_type: Option<DataType>,
    ) -> ScopedColumn {
        let under = data_type.as_ref().and_then(DataType::name);
        let hex = [declared]
            .into_iter()
            .chain(under)
            .any(|it| self.redaction.is_hex(&it.0, &it.1));
        let data_type = if hex {
            Some(DataType::text())
        } else {
            data_type
        };
        ScopedColumn {
            name,
            data_type,
            hex,
        }
    }

    /// Returns `None` for a virtual generated column.
    pub fn event_column(
        &self,
        event: &SchemaEvent,
        column: &SchemaColumn,
        encoding: Encoding,
    ) -> Option<ScopedColumn> {
        let (name, declared) = (
            utf8(&column.name, encoding),
            type_name(&column.type_name, encoding),
        );
        let is_virtual = event.details.virtual_columns.contains(&column.name);
        (!is_virtual).then(|| self.column(name, &declared, event.data_type(column)))
    }

    /// `table` has been through the feed, and so holds only what is in scope.
    pub fn define(&self, table: &Table, encoding: Encoding) -> ScopedTable {
        let stored = (table.columns.iter()).filter(|it| it.generated != Some(Generated::Virtual));
        let key = table.key();
        let in_key = (stored.clone()).filter(|it| key.is_some_and(|key| key.contains(it)));
        let columns = stored.map(|it| {
            self.column(
                utf8(&it.name, encoding),
                &type_name(&it.type_name, encoding),
                table.data_type(it),
            )
        });
        ScopedTable {
            oid: table.oid,
            lineage: table.names(encoding),
            key: in_key.map(|it| utf8(&it.name, encoding)).collect(),
            unique_key: key.is_some() && !table.deferrable_key,
            columns: columns.collect(),
            partitioning: Vec::new(),
            omitted: Vec::new(),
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
}

/// Whether it is one of the tables in which pg_repack rebuilds another. They are copies of that.
fn is_repack_table((schema, name): &QualifiedName) -> bool {
    let number = name.strip_prefix("table_").or(name.strip_prefix("log_"));
    schema == "repack" && number.is_some_and(|it| it.parse::<u32>().is_ok())
}

fn type_name(kind: &TypeName, encoding: Encoding) -> QualifiedName {
    (utf8(&kind.schema, encoding), utf8(&kind.name, encoding))
}

fn sorted<T: Ord>(items: impl Iterator<Item = T>) -> Vec<T> {
    let mut items: Vec<_> = items.collect();
    items.sort();
    items
}
