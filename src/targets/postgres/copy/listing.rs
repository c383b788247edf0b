//! A source's tables, as the standby's catalog has them in the snapshot.

use rustc_hash::FxHashMap;
use tokio_postgres::Client;

use super::round::unread;
use crate::apply::{list, literal, qualified, quote};
use crate::targets::Halt;
use crate::targets::postgres::scope::{Definition, Scope};
use crate::wal::Oid;

/// Nothing in the WAL tells of the changes to a table that is not logged.
const TABLES: &str =
    "SELECT c.oid, n.nspname::text, c.relname::text, c.relkind = 'p', c.relfilenode,
        (SELECT i.inhparent FROM pg_inherits i WHERE i.inhrelid = c.oid AND c.relispartition)
    FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE c.relkind IN ('r', 'm') AND c.relpersistence = 'p' OR c.relkind = 'p' ORDER BY c.oid";

const COLUMNS: &str = "SELECT a.attnum, a.attname::text, format_type(a.atttypid, a.atttypmod),
        a.attgenerated = 'v', (
            SELECT array_position((i.indkey::int2[])[0:i.indnkeyatts - 1], a.attnum) FROM pg_index i
            WHERE i.indrelid = c.oid AND CASE c.relreplident WHEN 'i' THEN i.indisreplident ELSE i.indisprimary END),
        EXISTS (SELECT FROM pg_index i WHERE i.indrelid = c.oid AND i.indisprimary
            AND a.attnum = ANY ((i.indkey::int2[])[0:i.indnkeyatts - 1]))
    FROM pg_class c JOIN pg_attribute a ON a.attrelid = c.oid
    WHERE c.oid = $1 AND a.attnum > 0 AND NOT a.attisdropped ORDER BY a.attnum";

/// Deeper than any partitioning, and so a bound on a catalog that is in a loop.
const DEEPEST: usize = 64;

pub struct Listed {
    pub oid: Oid,
    pub lineage: Vec<(String, String)>,
    file: u32,
}

/// How a table is read.
pub struct Reading {
    pub definition: Definition,
    /// Its name, its fields and the condition on its rows, as SQL.
    pub table: String,
    pub columns: Vec<String>,
    pub condition: String,
    /// Rows that were read under another signature are of no use.
    pub signature: String,
    pub pages: u64,
    /// The number and name of each column that is read or tested.
    named: Vec<(i16, String)>,
}

/// The tables that are in scope.
pub async fn tables(standby: &Client, scope: &Scope) -> Result<Vec<Listed>, Halt> {
    let rows = standby.query(TABLES, &[]).await.map_err(unread)?;
    let by_oid: FxHashMap<u32, _> = rows.iter().map(|row| (row.get(0), row)).collect();
    let listed = rows.iter().filter(|row| !row.get::<_, bool>(3)).map(|row| {
        let parent =
            |row: &&tokio_postgres::Row| by_oid.get(&row.get::<_, Option<u32>>(5)?).copied();
        let lineage = std::iter::successors(Some(row), parent).take(DEEPEST);
        Listed {
            oid: Oid(row.get(0)),
            lineage: lineage.map(|row| (row.get(1), row.get(2))).collect(),
            file: row.get(4),
        }
    });
    Ok(listed.filter(|it| scope.selects(&it.lineage)).collect())
}

impl Listed {
    fn quoted(&self) -> String {
        qualified(&self.lineage[0].0, &self.lineage[0].1)
    }

    pub async fn reading(&self, standby: &Client, scope: &Scope) -> Result<Reading, Halt> {
        let rows = standby
            .query(COLUMNS, &[&self.oid.0])
            .await
            .map_err(unread)?;
        let (mut fields, mut key, mut numbers) = (Vec::new(), Vec::new(), Vec::new());
        for row in rows.iter().filter(|row| !row.get::<_, bool>(3)) {
            let (name, place): (String, Option<i32>) = (row.get(1), row.get(4));
            key.extend(place.map(|place| (place, name.clone())));
            if scope.keeps(&self.lineage, &name, place.is_some() || row.get(5)) {
                numbers.push(row.get::<_, i16>(0));
                fields.push(scope.field(name, row.get(2)));
            }
        }
        key.sort();

        let names = fields.iter().map(|it| it.name.clone());
        let mut named: Vec<_> = numbers.iter().copied().zip(names).collect();
        let mut conditions = vec![scope.filter.selects(&self.lineage).to_string()];
        for condition in scope.filter.conditions_on(&self.lineage) {
            let name = &condition.column.column;
            let there =
                (rows.iter()).find(|row| row.get::<_, &str>(1) == name && !row.get::<_, bool>(3));
            named.extend(there.map(|row| (row.get::<_, i16>(0), name.clone())));
            let (column, values) = (
                quote(name),
                list(condition.values.iter().map(|it| literal(it))),
            );
            conditions.push(match there.is_some() && scope.keeps(&self.lineage, name, true) {
                true => format!(
                    "num_nulls({column}) = 0 AND format('%s', {column}) COLLATE \"C\" IN ({values})"
                ),
                false => "false".to_owned(),
            });
        }
        let (table, condition) = (self.quoted(), conditions.join(" AND "));

        for field in fields.iter().filter(|it| it.hex) {
            let (name, column) = (&field.name, quote(&field.name));
            let sql = format!(
                "SELECT FROM ONLY {table} WHERE {condition} AND num_nulls({column}) = 0 LIMIT 1"
            );
            if !standby.query(&sql, &[]).await.map_err(unread)?.is_empty() {
                let cause = format!(
                    "column \"{name}\" streams as its stored bytes, which a copy cannot read"
                );
                let remedy = "leave it out with the target's columns or the source's exclude, or set copy = false";
                return Err(Halt::stop(cause, remedy).in_table(&table));
            }
        }
        let size =
            "SELECT coalesce(pg_relation_size($1::oid), 0) / current_setting('block_size')::bigint";
        let pages: i64 = (standby
            .query_one(size, &[&self.oid.0])
            .await
            .map_err(unread)?)
        .get(0);
        let types: Vec<_> = fields.iter().map(|it| &it.declared).collect();
        Ok(Reading {
            signature: serde_json::json!([self.file, numbers, types, condition]).to_string(),
            columns: fields.iter().map(|it| quote(&it.name)).collect(),
            definition: Definition {
                oid: self.oid,
                lineage: self.lineage.clone(),
                key: key.into_iter().map(|(_, name)| name).collect(),
                fields,
            },
            table,
            condition,
            pages: pages.unsigned_abs(),
            named,
        })
    }

    /// A query goes by today's names and files, whatever its snapshot. So what was read is right
    /// only if this still holds afterwards.
    pub async fn is_unmoved(&self, standby: &Client) -> Result<bool, Halt> {
        let sql = "SELECT WHERE to_regclass($1) = $2::oid AND pg_relation_filenode($2::oid) = $3";
        let found = standby
            .query(sql, &[&self.quoted(), &self.oid.0, &self.file])
            .await;
        Ok(!found.map_err(unread)?.is_empty())
    }
}

impl Reading {
    /// Fails unless the names still mean the snapshot's columns. The lock of the query that used
    /// them must still be held. Unlike `pg_attribute`, this function shows today's catalog.
    pub async fn check_names(&self, standby: &Client) -> Result<(), Halt> {
        let sql = "SELECT c.name FROM unnest($2::int2[], $3::text[]) c (number, name) \
            WHERE (pg_identify_object_as_address('pg_class'::regclass, $1::oid, c.number)).object_names[3] \
                IS DISTINCT FROM c.name";
        let (numbers, names): (Vec<i16>, Vec<String>) = self.named.iter().cloned().unzip();
        let changed = standby
            .query(sql, &[&self.definition.oid.0, &numbers, &names])
            .await;
        match changed.map_err(unread)?.first() {
            None => Ok(()),
            Some(row) => Err(Halt::waiting(format!(
                "column \"{}\" of {} was renamed or dropped during the copy",
                row.get::<_, &str>(0),
                self.table
            ))),
        }
    }
}
