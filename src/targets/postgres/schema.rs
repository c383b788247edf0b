//! `waltee target schema`: the statements that give an empty target the tables of its sources.

use std::collections::{BTreeMap, BTreeSet};

use super::layout::{INDEX_PREFIX, create_extension_sql, create_table_sql, create_type_sql};
use super::scope::{Scope, ScopedTable};
use super::standby::{self, CopyReader};
use super::{sequences, types};
use crate::apply::{list, qualified, quote};
use crate::change::DataType;
use crate::names::{QualifiedName, Redaction};
use crate::targets::halt::{Halt, Result};
use crate::targets::{PostgresConfig, TargetConfig};
use crate::upstream::Conninfo;
use crate::wal::{Lsn, Oid};

/// Each index of a table but its primary key, with the columns that it uses.
const INDEXES: &str = "SELECT pg_get_indexdef(indexrelid), ARRAY(SELECT attname::text FROM pg_attribute
        WHERE attrelid = indrelid AND (attnum = ANY (indkey) OR attnum IN (SELECT refobjsubid FROM pg_depend
            WHERE classid = 'pg_class'::regclass AND objid = indexrelid AND refobjid = indrelid)))
    FROM pg_index WHERE indrelid = $1 AND indisvalid AND NOT indisprimary";

/// What the sources have, merged as a mirror merges it.
pub struct MergedSchema<'a> {
    target: &'a TargetConfig,
    config: &'a PostgresConfig,
    tables: BTreeMap<QualifiedName, MergedTable>,
    /// The statements that create them.
    sequences: BTreeMap<QualifiedName, String>,
    /// The sources that have each index, by its definition.
    indexes: BTreeMap<String, Vec<String>>,
    conflicts: BTreeSet<String>,
    /// The enums and composite types, as wide as any column has them.
    named_types: BTreeMap<QualifiedName, DataType>,
}

#[derive(Default)]
struct MergedTable {
    /// Each table of a family has all the columns, which are kept with its root.
    root: Option<QualifiedName>,
    columns: Vec<(String, DataType)>,
    /// The keys that the sources have, each with whether it is unique at every moment.
    keys: BTreeSet<(Vec<String>, bool)>,
    /// The tables above it in each source.
    parents: BTreeSet<Vec<QualifiedName>>,
    is_parent: bool,
}

impl<'a> MergedSchema<'a> {
    pub fn new(target: &'a TargetConfig) -> Result<Self> {
        let config = target
            .mirror()
            .ok_or_else(|| Halt::waiting("this kind of target holds no copy"))?;
        let (tables, sequences, indexes, conflicts, named_types) = Default::default();
        Ok(Self {
            target,
            config,
            tables,
            sequences,
            indexes,
            conflicts,
            named_types,
        })
    }

    pub async fn add(
        &mut self,
        source: &str,
        standby: &Conninfo,
        redaction: &Redaction,
    ) -> Result<()> {
        let standby = CopyReader::open(standby, &self.target.database).await?;
        standby
            .script("BEGIN ISOLATION LEVEL REPEATABLE READ")
            .await?;
        let database = standby
            .query_one(
                "SELECT oid FROM pg_database WHERE datname = current_database()",
                &[],
            )
            .await?;
        let scope = Scope::new(
            &self.target.filter,
            redaction,
            Oid(database.get(0)),
            Lsn::MAX,
        );
        for table in standby::tables(&standby, &scope).await? {
            let (definition, _) = table.describe(&standby, &scope).await?;
            for row in standby.query(INDEXES, &[&table.oid.0]).await? {
                let is_kept = |name: &String| definition.columns.iter().any(|it| it.name == *name);
                if let Some(index) = row
                    .get::<_, Option<String>>(0)
                    .filter(|_| row.get::<_, Vec<String>>(1).iter().all(is_kept))
                {
                    self.indexes
                        .entry(index)
                        .or_default()
                        .push(source.to_owned());
                }
            }
            self.add_table(source, definition);
        }
        if self.config.single_source {
            let sequences = sequences::list(&standby, &scope).await?;
            self.sequences.extend(
                sequences
                    .iter()
                    .map(|it| (it.name.clone(), it.create_sql())),
            );
        }
        Ok(())
    }

    /// Returns a script for psql.
    pub fn script(&self) -> String {
        let (mut schemas, mut types, mut tables) = (BTreeSet::new(), Vec::new(), Vec::new());
        let mut links = Vec::new();
        for (name, table) in &self.tables {
            let columns = &self.tables[table.root.as_ref().unwrap_or(name)].columns;
            columns
                .iter()
                .for_each(|it| self.create_types(&it.1, &mut schemas, &mut types));
            let source_column = self.config.source_column.as_deref();
            tables.push(create_table_sql(
                name,
                source_column,
                columns.iter().map(|(name, kind)| (name, kind)),
            ));
            schemas.insert(name.0.clone());
            let quoted = qualified(&name.0, &name.1);
            if let [parents] = Vec::from_iter(&table.parents)[..] {
                links.extend(
                    parents.iter().map(|it| {
                        format!("ALTER TABLE {quoted} INHERIT {}", qualified(&it.0, &it.1))
                    }),
                );
            }
            let hash = xxhash_rust::xxh3::xxh3_64(quoted.as_bytes());
            let keys = BTreeSet::from_iter(table.keys.iter().map(|it| &it.0));
            let is_primary =
                keys.len() == 1 && !table.is_parent && table.keys.iter().all(|it| it.1);
            for (number, key) in keys.into_iter().enumerate() {
                let name = format!("{INDEX_PREFIX}{hash:016x}");
                let key = list(
                    source_column
                        .into_iter()
                        .chain(key.iter().map(String::as_str))
                        .map(quote),
                );
                tables.extend((!key.is_empty()).then(|| match is_primary {
                    true => format!(
                        "ALTER TABLE {quoted} ADD CONSTRAINT {name}_pkey PRIMARY KEY ({key})"
                    ),
                    false => format!("CREATE INDEX {name}_{number} ON {quoted} ({key})"),
                }));
            }
        }
        schemas.extend(self.sequences.keys().map(|it| it.0.clone()));
        let schemas = schemas
            .iter()
            .filter(|it| *it != "public")
            .map(|it| format!("CREATE SCHEMA IF NOT EXISTS {}", quote(it)));
        let statements = schemas
            .chain(types)
            .chain(tables)
            .chain(links)
            .chain(self.sequences.values().cloned());
        let mut script: String = statements.map(|it| it + ";\n").collect();
        let comment =
            |text: &str| format!("-- {}\n", text.replace('\r', "\n").replace('\n', "\n-- "));
        script.extend(self.conflicts.iter().map(|it| comment(it)));
        if !self.indexes.is_empty() {
            script += "\n-- The sources' indexes, which waltee does not create.\n";
        }
        if let Some(column) = self
            .config
            .source_column
            .as_deref()
            .filter(|_| !self.indexes.is_empty())
        {
            script += &comment(&format!(
                "Put {} first in a unique one, or the sources' rows will collide.",
                quote(column)
            ));
        }
        script.extend(
            self.indexes
                .iter()
                .map(|(index, sources)| comment(&format!("{index}; -- {}", sources.join(", ")))),
        );
        script
    }

    fn add_table(&mut self, source: &str, table: ScopedTable) {
        let root = table.lineage.iter().rev().find_map(|it| {
            self.tables
                .get(it)
                .map(|known| known.root.as_ref().unwrap_or(it))
        });
        let root = root.or(table.lineage.last()).cloned();
        for (level, name) in table.lineage.iter().enumerate() {
            let merged = self.tables.entry(name.clone()).or_default();
            merged.root = merged.root.take().or(root.clone());
            merged.is_parent |= level > 0;
            if level == 0 {
                merged.keys.insert((table.key.clone(), table.unique_key));
                merged.parents.insert(table.lineage[1..].to_vec());
            }
        }
        let (schema, name) = &table.lineage[0];
        for column in table.columns {
            let kind = column
                .data_type
                .map_or_else(DataType::text, types::portable);
            self.add_type(&kind);
            let Some(columns) = root
                .as_ref()
                .and_then(|it| self.tables.get_mut(it))
                .map(|it| &mut it.columns)
            else {
                break;
            };
            match columns
                .iter_mut()
                .find(|it| it.0 == column.name)
                .map(|it| (types::widen(&it.1, &kind), &mut it.1))
            {
                None => columns.push((column.name, kind)),
                Some((Some(wider), held)) => *held = wider,
                Some((None, held)) => {
                    let (column, kind, held) = (column.name, kind.declared(), held.declared());
                    self.conflicts.insert(format!("Table {schema}.{name} would stop for {source}, where column \"{column}\" is {kind} and not {held}."));
                }
            }
        }
    }

    fn add_type(&mut self, kind: &DataType) {
        kind.parts().into_iter().for_each(|it| self.add_type(it));
        let Some(name) = kind.name() else { return };
        match (
            self.named_types
                .entry(name.clone())
                .or_insert_with(|| kind.clone()),
            kind,
        ) {
            (
                DataType::Enum {
                    labels: present, ..
                },
                DataType::Enum { labels, .. },
            ) => {
                let mut next = labels
                    .iter()
                    .find_map(|label| present.iter().position(|it| it == label))
                    .unwrap_or(present.len());
                for label in labels {
                    next = 1 + present
                        .iter()
                        .position(|it| it == label)
                        .unwrap_or_else(|| {
                            present.insert(next, label.clone());
                            next
                        });
                }
            }
            (held, _) => *held = types::widen(held, kind).unwrap_or_else(|| held.clone()),
        }
    }

    /// Adds the statements for a type that are not there yet, after those for its parts.
    fn create_types(
        &self,
        kind: &DataType,
        schemas: &mut BTreeSet<String>,
        statements: &mut Vec<String>,
    ) {
        let kind = kind
            .name()
            .and_then(|it| self.named_types.get(it))
            .unwrap_or(kind);
        kind.parts()
            .into_iter()
            .for_each(|it| self.create_types(it, schemas, statements));
        schemas.extend(kind.name().map(|it| it.0.clone()));
        let statement = match kind {
            DataType::Extension { name, .. } => Some(create_extension_sql(name)),
            _ => create_type_sql(kind),
        };
        statements.extend(statement.filter(|it| !statements.contains(it)));
    }
}
