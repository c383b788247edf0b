//! A source's tables, as the standby's catalog has them in the snapshot.

use rustc_hash::FxHashMap;

use super::standby::CopyReader;
use crate::apply::{Params, list, literal, qualified, quote};
use crate::targets::halt::{Halt, Result};
use crate::targets::postgres::scope::{Scope, ScopedTable};
use crate::wal::Oid;

/// Nothing in the WAL tells of the changes to a table that is not logged.
const TABLES: &str =
    "SELECT c.oid, n.nspname::text, c.relname::text, c.relkind = 'p', c.relfilenode,
        (SELECT i.inhparent FROM pg_inherits i WHERE i.inhrelid = c.oid AND c.relispartition)
    FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE c.relkind IN ('r', 'm') AND c.relpersistence = 'p' OR c.relkind = 'p' ORDER BY c.oid";

/// For each column: its number, name and type, whether it is virtual, its position in the key, and
/// whether it is in the primary key. As for `Table::key`, the key is the replica identity's index
/// if there is one, and else the primary key.
const COLUMNS: &str = "SELECT a.attnum, a.attname::text, format_type(a.atttypid, a.atttypmod),
        a.attgenerated = 'v', (
            SELECT array_position((i.indkey::int2[])[0:i.indnkeyatts - 1], a.attnum) FROM pg_index i
            WHERE i.indrelid = c.oid AND (i.indisprimary OR i.indisreplident AND c.relreplident = 'i')
            ORDER BY i.indisprimary LIMIT 1),
        EXISTS (SELECT FROM pg_index i WHERE i.indrelid = c.oid AND i.indisprimary
            AND a.attnum = ANY ((i.indkey::int2[])[0:i.indnkeyatts - 1]))
    FROM pg_class c JOIN pg_attribute a ON a.attrelid = c.oid
    WHERE c.oid = $1 AND a.attnum > 0 AND NOT a.attisdropped ORDER BY a.attnum";

/// Deeper than any partitioning, and so a bound on a catalog that is in a loop.
const DEEPEST: usize = 64;

pub struct ListedTable {
    pub oid: Oid,
    pub lineage: Vec<(String, String)>,
    file: u32,
}

/// How a table is read.
pub struct CopyPlan {
    pub definition: ScopedTable,
    /// Its name, its columns and the condition on its rows, as SQL.
    pub table: String,
    pub columns: Vec<String>,
    pub condition: String,
    /// Rows that were read under another signature are of no use.
    pub signature: String,
    pub pages: u64,
    /// The number and name of each column that is read or tested.
    named: Vec<(i16, String)>,
}

/// Returns the tables that are in scope.
pub async fn tables(standby: &CopyReader, scope: &Scope) -> Result<Vec<ListedTable>> {
    let rows = standby.query(TABLES, &[]).await?;
    let by_oid: FxHashMap<u32, _> = rows.iter().map(|row| (row.get(0), row)).collect();
    let listed = rows.iter().filter(|row| !row.get::<_, bool>(3)).map(|row| {
        let parent =
            |row: &&tokio_postgres::Row| by_oid.get(&row.get::<_, Option<u32>>(5)?).copied();
        let lineage = std::iter::successors(Some(row), parent).take(DEEPEST);
        ListedTable {
            oid: Oid(row.get(0)),
            lineage: lineage.map(|row| (row.get(1), row.get(2))).collect(),
            file: row.get(4),
        }
    });
    Ok(listed
        .filter(|it| scope.selects(it.oid, &it.lineage))
        .collect())
}

impl ListedTable {
    fn quoted(&self) -> String {
        qualified(&self.lineage[0].0, &self.lineage[0].1)
    }

    pub async fn plan(&self, standby: &CopyReader, scope: &Scope) -> Result<CopyPlan> {
        let rows = standby.query(COLUMNS, &[&self.oid.0]).await?;
        let (mut columns, mut key, mut numbers) = (Vec::new(), Vec::new(), Vec::new());
        let known = scope.names(self.oid, &self.lineage);
        let mut testable = (Vec::new(), Vec::new());
        for row in rows.iter().filter(|row| !row.get::<_, bool>(3)) {
            let (name, position): (String, Option<i32>) = (row.get(1), row.get(4));
            key.extend(position.map(|position| (position, name.clone())));
            if scope.keeps(&known, &name, true) {
                testable.0.push(row.get::<_, i16>(0));
                testable.1.push(name.clone());
            }
            if scope.keeps(&known, &name, position.is_some() || row.get(5)) {
                numbers.push(row.get::<_, i16>(0));
                columns.push(scope.column(name, row.get(2)));
            }
        }
        key.sort();
        // A key of which `exclude` takes a column is no key.
        if !(key.iter()).all(|(_, name)| columns.iter().any(|it| it.name == *name)) {
            key.clear();
        }

        let names = columns.iter().map(|it| it.name.clone());
        let mut named: Vec<_> = numbers.iter().copied().zip(names).collect();
        let mut conditions = vec![scope.filter.selects(&self.lineage).to_string()];
        for (index, values) in scope.filter.tests(&known, &testable.1) {
            let Some((number, name)) = index.map(|it| (testable.0[it], &testable.1[it])) else {
                conditions.push("false".to_owned());
                continue;
            };
            named.push((number, name.clone()));
            let (column, values) = (quote(name), list(values.iter().map(|it| literal(it))));
            conditions.push(format!(
                "num_nulls({column}) = 0 AND format('%s', {column}) COLLATE \"C\" IN ({values})"
            ));
        }
        let (table, condition) = (self.quoted(), conditions.join(" AND "));

        for it in columns.iter().filter(|it| it.hex) {
            let (name, column) = (&it.name, quote(&it.name));
            let sql = format!(
                "SELECT FROM ONLY {table} WHERE {condition} AND num_nulls({column}) = 0 LIMIT 1"
            );
            if !standby.query(&sql, &[]).await?.is_empty() {
                let cause = format!(
                    "column \"{name}\" streams as its stored bytes, which a copy cannot read"
                );
                let remedy = "leave it out with the target's columns or the source's exclude, or set copy = false";
                return Err(Halt::stop(cause, remedy).in_table(&table));
            }
        }
        let size =
            "SELECT coalesce(pg_relation_size($1::oid), 0) / current_setting('block_size')::bigint";
        let pages: i64 = standby.query_one(size, &[&self.oid.0]).await?.get(0);
        let types: Vec<_> = columns.iter().map(|it| &it.declared_type).collect();
        Ok(CopyPlan {
            signature: serde_json::json!([self.file, numbers, types, condition]).to_string(),
            columns: columns.iter().map(|it| quote(&it.name)).collect(),
            definition: ScopedTable {
                oid: self.oid,
                lineage: self.lineage.clone(),
                key: key.into_iter().map(|(_, name)| name).collect(),
                columns,
            },
            table,
            condition,
            pages: pages.unsigned_abs(),
            named,
        })
    }

    /// A query goes by today's names and files, whatever its snapshot. So what was read is right
    /// only if this still holds afterwards.
    pub async fn is_unchanged(&self, standby: &CopyReader) -> Result<bool> {
        let sql = "SELECT WHERE to_regclass($1) = $2::oid AND pg_relation_filenode($2::oid) = $3";
        let params: &Params = &[&self.quoted(), &self.oid.0, &self.file];
        Ok(!standby.query(sql, params).await?.is_empty())
    }
}

impl CopyPlan {
    /// Fails unless the names still mean the snapshot's columns. The lock of the query that used
    /// them must still be held. Unlike `pg_attribute`, this function shows today's catalog.
    pub async fn check_names(&self, standby: &CopyReader) -> Result<()> {
        let sql = "SELECT c.name FROM unnest($2::int2[], $3::text[]) c (number, name) \
            WHERE (pg_identify_object_as_address('pg_class'::regclass, $1::oid, c.number)).object_names[3] \
                IS DISTINCT FROM c.name";
        let (numbers, names): (Vec<i16>, Vec<String>) = self.named.iter().cloned().unzip();
        let params: &Params = &[&self.definition.oid.0, &numbers, &names];
        match standby.query(sql, params).await?.first() {
            None => Ok(()),
            Some(row) => Err(Halt::waiting(format!(
                "column \"{}\" of {} was renamed or dropped during the copy",
                row.get::<_, &str>(0),
                self.table
            ))),
        }
    }
}
