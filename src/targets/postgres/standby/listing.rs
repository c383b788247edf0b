//! A source's tables, as the standby's catalog has them in the snapshot.

use rustc_hash::FxHashMap;
use tokio_postgres::Row;

use super::reader::{CopyReader, standby_failure};
use crate::apply::{COLUMN_TYPE, column_type, qualified};
use crate::change::DataType;
use crate::names::QualifiedName;
use crate::targets::halt::Result;
use crate::targets::postgres::scope::{Partitioning, Scope, ScopedTable};
use crate::wal::Oid;

/// Nothing in the WAL tells of the changes to a table that is not logged.
const TABLES: &str = "SELECT c.oid, n.nspname::text, c.relname::text, c.relkind = 'p', c.relfilenode,
        (SELECT i.inhparent FROM pg_inherits i WHERE i.inhrelid = c.oid AND c.relispartition),
        c.relispopulated, coalesce(pg_get_expr(c.relpartbound, 0), ''),
        coalesce(CASE WHEN c.relkind = 'p' AND c.relispartition THEN pg_get_partkeydef(c.oid) END, ''), c.relpages::oid
    FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE c.relkind IN ('r', 'm') AND c.relpersistence = 'p' OR c.relkind = 'p' ORDER BY c.oid";

/// For each column: its number and name, its position in the key, whether that is checked at once,
/// whether it is in the primary key, and the name of its type or of that type's elements.
const COLUMNS: &str =
    "a.attnum, a.attname::text, array_position(k.columns, a.attnum), k.indimmediate,
        EXISTS (SELECT FROM pg_index i WHERE i.indrelid = c.oid AND i.indisprimary
            AND a.attnum = ANY ((i.indkey::int2[])[0:i.indnkeyatts - 1])),
        n.nspname::text, t.typname::text";

/// As for `Table::key`, the key is the replica identity's index if there is one, and else the
/// primary key.
const COLUMNS_FROM: &str = "pg_class c JOIN pg_attribute a ON a.attrelid = c.oid
        JOIN pg_type t ON t.oid = coalesce((SELECT typelem FROM pg_type WHERE oid = a.atttypid
            AND typcategory = 'A' AND typtype = 'b' AND typelem <> 0), a.atttypid)
        JOIN pg_namespace n ON n.oid = t.typnamespace
        LEFT JOIN LATERAL (SELECT (i.indkey::int2[])[0:i.indnkeyatts - 1] AS columns, i.indimmediate FROM pg_index i
            WHERE i.indrelid = c.oid AND (i.indisprimary OR i.indisreplident AND c.relreplident = 'i')
            ORDER BY i.indisprimary LIMIT 1) k ON true
    WHERE c.oid = $1 AND a.attnum > 0 AND NOT a.attisdropped AND a.attgenerated <> 'v' ORDER BY a.attnum";

/// Deeper than any partitioning, and so a bound on a catalog that is in a loop.
const DEEPEST: usize = 64;

pub struct ListedTable {
    pub oid: Oid,
    pub lineage: Vec<QualifiedName>,
    /// The OIDs of the partitioned tables above it, nearest first.
    pub ancestors: Vec<Oid>,
    pub(super) estimated_pages: u64,
    pub(super) file: u32,
    /// A materialized view may have no rows yet.
    pub(super) is_populated: bool,
    partitioning: Vec<Partitioning>,
}

/// A column that the source's `exclude` lets through.
pub struct ListedColumn {
    pub number: i16,
    pub name: String,
    /// Its type's OID and modifier, and what those stood for in the snapshot.
    pub type_id: (u32, i32),
    pub data_type: DataType,
}

/// Returns the tables that are in scope.
pub async fn tables(standby: &CopyReader, scope: &Scope) -> Result<Vec<ListedTable>> {
    let rows = standby.query(TABLES, &[]).await?;
    let by_oid: FxHashMap<u32, _> = rows.iter().map(|row| (row.get(0), row)).collect();
    let listed = rows.iter().filter(|row| !row.get::<_, bool>(3)).map(|row| {
        let parent = |row: &&Row| by_oid.get(&row.get::<_, Option<u32>>(5)?).copied();
        let lineage = || std::iter::successors(Some(row), parent).take(DEEPEST);
        ListedTable {
            oid: Oid(row.get(0)),
            lineage: lineage().map(|row| (row.get(1), row.get(2))).collect(),
            ancestors: lineage().skip(1).map(|row| Oid(row.get(0))).collect(),
            estimated_pages: row.get::<_, u32>(9).into(),
            file: row.get(4),
            is_populated: row.get(6),
            partitioning: lineage()
                .map(|row| Partitioning {
                    bound: row.get(7),
                    key: row.get(8),
                })
                .collect(),
        }
    });
    Ok(listed
        .filter(|it| scope.selects(it.oid, &it.lineage))
        .collect())
}

impl ListedTable {
    /// Returns what stands for the large objects in a comparison.
    pub fn of_large_objects() -> Self {
        Self {
            oid: Oid::LARGE_OBJECT_RELATION,
            lineage: vec![("pg_catalog".into(), "pg_largeobject".into())],
            ancestors: Vec::new(),
            estimated_pages: 0,
            file: 0,
            is_populated: true,
            partitioning: Vec::new(),
        }
    }

    pub fn quoted(&self) -> String {
        qualified(&self.lineage[0].0, &self.lineage[0].1)
    }

    /// Returns the table as far as it is in scope, and the columns that `where` may test.
    pub async fn describe(
        &self,
        standby: &CopyReader,
        scope: &Scope,
    ) -> Result<(ScopedTable, Vec<ListedColumn>)> {
        let sql = format!("SELECT {COLUMNS}, {COLUMN_TYPE} FROM {COLUMNS_FROM}");
        let rows = standby.query(&sql, &[&self.oid.0]).await?;
        let (mut columns, mut listed, mut key) = (Vec::new(), Vec::new(), Vec::new());
        let known = scope.names(self.oid, &self.lineage);
        for row in &rows {
            let (name, position): (String, Option<i32>) = (row.get(1), row.get(2));
            key.extend(position.map(|position| (position, name.clone())));
            if !scope.keeps(&known, &name, true) {
                continue;
            }
            let data_type = column_type(&standby.0, row)
                .await
                .map_err(standby_failure)?;
            if scope.keeps(&known, &name, position.is_some() || row.get(4)) {
                columns.push(scope.column(
                    name.clone(),
                    &(row.get(5), row.get(6)),
                    Some(data_type.clone()),
                ));
            }
            let type_id = (row.get("atttypid"), row.get("atttypmod"));
            listed.push(ListedColumn {
                number: row.get(0),
                name,
                type_id,
                data_type,
            });
        }
        key.sort();
        // A key of which `exclude` takes a column is no key.
        if !(key.iter()).all(|(_, name)| columns.iter().any(|it| it.name == *name)) {
            key.clear();
        }
        let definition = ScopedTable {
            oid: self.oid,
            lineage: self.lineage.clone(),
            unique_key: !key.is_empty() && rows.iter().all(|row| row.get(3)),
            key: key.into_iter().map(|(_, name)| name).collect(),
            omitted: rows
                .iter()
                .map(|row| row.get(1))
                .filter(|name| columns.iter().all(|it| it.name != *name))
                .collect(),
            columns,
            partitioning: self.partitioning.clone(),
        };
        Ok((definition, listed))
    }
}
