//! Rows that refer to nothing, because a transaction was skipped.
//!
//! Foreign keys are not checked while the history is applied, since it holds what they did.

use anyhow::Result;

use crate::apply::ApplySession;
use crate::history::words::count;

/// Each foreign key to or from one of the tables, and a query for the rows that break it.
const KEYS: &str = "SELECT format('foreign key %I of %s', conname, conrelid::regclass), format(
        'SELECT count(*), min(ROW(%s)::text) FROM %s%s a WHERE num_nulls(%1$s) = 0 AND NOT EXISTS (SELECT FROM %4$s%5$s b WHERE %6$s)',
        k.columns, CASE WHEN a.relkind = 'r' THEN 'ONLY ' END, conrelid::regclass,
        CASE WHEN b.relkind = 'r' THEN 'ONLY ' END, confrelid::regclass, k.condition)
    FROM pg_constraint JOIN pg_class a ON a.oid = conrelid JOIN pg_class b ON b.oid = confrelid, LATERAL (
        SELECT string_agg(format('a.%I', x.attname), ', '),
            string_agg(format('b.%I OPERATOR(%s.%s) a.%I', y.attname, oprnamespace::regnamespace, oprname, x.attname), ' AND ')
        FROM unnest(conkey, confkey, conpfeqop) u (ours, theirs, equals)
        JOIN pg_attribute x ON (x.attrelid, x.attnum) = (conrelid, ours)
        JOIN pg_attribute y ON (y.attrelid, y.attnum) = (confrelid, theirs)
        JOIN pg_operator o ON o.oid = equals) k (columns, condition)
    WHERE contype = 'f' AND conparentid = 0 AND convalidated AND EXISTS (
        SELECT FROM unnest($1::text[], $2::text[]) t (schema, name)
        WHERE to_regclass(format('%I.%I', schema, name)) IN (conrelid, confrelid))
    ORDER BY 1";

/// Returns a line for each foreign key that no longer holds.
pub async fn broken(session: &ApplySession, tables: &[(String, String)]) -> Result<Vec<String>> {
    let (schemas, names): (Vec<_>, Vec<_>) = tables.iter().cloned().unzip();
    let mut lines = Vec::new();
    for key in session.query(KEYS, &[&schemas, &names]).await? {
        for found in session.query(key.get(1), &[]).await? {
            if let Some(example) = found.get::<_, Option<&str>>(1) {
                let rows = count(found.get::<_, i64>(0).unsigned_abs(), "row");
                let key: &str = key.get(0);
                lines.push(format!("{key} is broken by {rows}, such as with {example}"));
            }
        }
    }
    Ok(lines)
}
