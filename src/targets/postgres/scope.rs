//! Which tables, columns and rows of a source a mirror holds.

use serde_json::json;

use crate::change::{Generated, ReplicaIdentity, SchemaColumn, Table};
use crate::datum::{Encoding, Name, TypeName};
use crate::targets::filter::{Lineage, lineage, utf8};
use crate::targets::{Filter, Worker};
use crate::wal::{Major, Oid};

const OWN_SCHEMAS: [&str; 4] = ["pg_catalog", "pg_toast", "information_schema", "waltee"];

#[derive(Clone)]
pub struct Scope {
    pub filter: Filter,
    exclude: Vec<String>,
    hex_types: Vec<String>,
}

/// A table, as far as it is in scope. Names are in UTF-8.
#[derive(Clone, Debug)]
pub struct Definition {
    pub oid: Oid,
    pub lineage: Vec<(String, String)>,
    pub fields: Vec<Field>,
    /// The columns of its replica identity index, or else of its primary key.
    pub key: Vec<String>,
}

#[derive(Clone, Debug)]
pub struct Field {
    pub name: String,
    /// Its type, as `format_type` prints it with an empty search path.
    pub declared: String,
    /// Its values come as their stored bytes, under the source's `hex_types`.
    pub hex: bool,
}

impl Scope {
    pub fn of(worker: &Worker) -> Self {
        Self {
            filter: worker.config.filter.clone(),
            exclude: worker.source.exclude.clone(),
            hex_types: worker.source.hex_types.clone(),
        }
    }

    pub fn selects(&self, table: &Lineage) -> bool {
        let own = (table.first()).is_none_or(|(schema, _)| OWN_SCHEMAS.contains(&schema.as_str()));
        let wanted = self.filter.whole_transactions || self.filter.selects(table);
        !own && wanted && !self.excludes(table, "")
    }

    pub fn keeps(&self, table: &Lineage, column: &str, in_key: bool) -> bool {
        !self.excludes(table, &format!(".{column}")) && (in_key || self.filter.keeps(table, column))
    }

    pub fn field(&self, name: String, declared: String) -> Field {
        let bare = declared
            .split(['(', '['])
            .next()
            .unwrap_or_default()
            .replace('"', "");
        let unqualified = bare.rsplit('.').next().unwrap_or_default();
        let hex = (self.hex_types.iter()).any(|it| *it == bare || it == unqualified);
        Field {
            name,
            declared,
            hex,
        }
    }

    pub fn field_of(&self, column: &SchemaColumn, encoding: Encoding) -> Field {
        self.typed(
            &column.name,
            &column.type_name,
            column.type_modifier,
            encoding,
        )
    }

    /// `table` has been through the feed, and so holds only what is in scope.
    pub fn define(&self, table: &Table, encoding: Encoding) -> Definition {
        let stored = (table.columns.iter()).filter(|it| it.generated != Some(Generated::Virtual));
        let key = stored.clone().filter(|it| match table.replica_identity {
            ReplicaIdentity::Index => it.in_identity_index,
            _ => it.in_primary_key,
        });
        Definition {
            oid: table.oid,
            lineage: lineage(table, encoding),
            key: key.map(|it| utf8(&it.name, encoding)).collect(),
            fields: (stored
                .map(|it| self.typed(&it.name, &it.type_name, it.type_modifier, encoding)))
            .collect(),
        }
    }

    /// Differs when other tables may be in scope. It is stored at the target.
    pub fn choice_of_tables(&self) -> String {
        let tables = self.filter.tables.as_ref();
        let tables = tables.map(|all| sorted(all.iter().map(ToString::to_string)));
        let exclude = sorted(self.exclude.iter().cloned());
        json!([tables, exclude, self.filter.whole_transactions]).to_string()
    }

    /// Differs when other rows or columns of the table may be. It is stored at the target.
    pub fn choice_within(&self, table: &Lineage) -> String {
        let columns = self.filter.columns.iter().filter(|it| it.names(table));
        let columns = sorted(columns.map(|it| it.column.clone()));
        let conditions = self.filter.conditions_on(table);
        let conditions = conditions.map(|it| (&it.column.column, sorted(it.values.iter())));
        let excluded = table.iter().flat_map(|(schema, name)| {
            let prefix = format!("{schema}.{name}.");
            (self.exclude.iter()).filter_map(move |entry| entry.strip_prefix(&prefix))
        });
        let operations = self.filter.operations.as_ref();
        let operations = operations.map(|all| sorted(all.iter().map(|it| it.name())));
        json!([columns, sorted(conditions), sorted(excluded), operations]).to_string()
    }

    fn excludes(&self, table: &Lineage, suffix: &str) -> bool {
        (table.iter())
            .any(|(schema, name)| self.exclude.contains(&format!("{schema}.{name}{suffix}")))
    }

    fn typed(&self, name: &Name, kind: &TypeName, modifier: i32, encoding: Encoding) -> Field {
        let (mut declared, qualify) = (Vec::new(), *kind.schema != *b"pg_catalog");
        kind.write(Some(modifier), qualify, Major::NEWEST, &mut declared);
        self.field(utf8(name, encoding), utf8(&declared, encoding))
    }
}

fn sorted<T: Ord>(items: impl Iterator<Item = T>) -> Vec<T> {
    let mut items: Vec<_> = items.collect();
    items.sort();
    items
}
