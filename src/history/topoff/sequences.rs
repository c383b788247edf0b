//! Keeping sequences past the values that are applied. The history does not hold their own changes.

use std::collections::HashMap;
use std::ops::RangeInclusive;

use anyhow::Result;

use crate::apply::ApplySession;
use crate::change::{Row, Table, Value};
use crate::datum::Encoding;
use crate::names::utf8;

/// Each column that takes a sequence's values as they are: as an identity, or by its default.
const FED: &str = "fed (relation, attnum, sequence) AS (
        SELECT refobjid, refobjsubid, objid FROM pg_depend
        WHERE classid = 'pg_class'::regclass AND refclassid = classid AND deptype = 'i' AND refobjsubid > 0
    UNION
        SELECT adrelid, adnum, refobjid FROM pg_attrdef d
        JOIN pg_depend ON classid = 'pg_attrdef'::regclass AND objid = d.oid AND refclassid = 'pg_class'::regclass
        WHERE pg_get_expr(adbin, adrelid) = format('nextval(%s::regclass)',
            '''' || replace(refobjid::regclass::text, '''', '''''') || ''''))";

/// A table's columns that sequences fill, by index, and those sequences.
pub struct SequenceColumns(Vec<(usize, u32)>);

#[derive(Default)]
pub struct Sequences(HashMap<u32, Sequence>);

struct Sequence {
    /// Quoted and qualified.
    name: String,
    ascending: bool,
    range: RangeInclusive<i64>,
    /// The furthest value that was applied since the sequence was last advanced.
    reached: Option<i64>,
}

impl Sequences {
    /// Finds the columns that sequences fill, including those of the tables above a partition.
    pub async fn columns(
        &mut self,
        session: &ApplySession,
        table: &Table,
        encoding: Encoding,
        relation: u32,
    ) -> Result<SequenceColumns> {
        let sql = format!(
            "WITH {FED} SELECT DISTINCT attname::text, seqrelid, seqrelid::regclass::text, seqincrement > 0, seqmin, seqmax
            FROM fed JOIN pg_sequence ON seqrelid = sequence
            JOIN pg_attribute a ON attrelid = relation AND a.attnum = fed.attnum
            WHERE relation = $1 OR relation IN (SELECT relid FROM pg_partition_ancestors($1::oid))"
        );
        let mut columns = Vec::new();
        for row in session.query(&sql, &[&relation]).await? {
            let (column, oid): (&str, u32) = (row.get(0), row.get(1));
            self.0.entry(oid).or_insert_with(|| Sequence {
                name: row.get(2),
                ascending: row.get(3),
                range: row.get(4)..=row.get(5),
                reached: None,
            });
            let index = (table.columns.iter()).position(|it| utf8(&it.name, encoding) == column);
            columns.extend(index.map(|index| (index, oid)));
        }
        Ok(SequenceColumns(columns))
    }

    /// Notes a row's values, except those that are outside their sequence's range.
    pub fn note(&mut self, columns: &SequenceColumns, row: Row) {
        for (index, oid) in &columns.0 {
            if let (Some(Value::Text(text)), Some(sequence)) =
                (row.values().nth(*index), self.0.get_mut(oid))
                && let Some(value) = whole_part(text).filter(|it| sequence.range.contains(it))
            {
                let is_further = |reached| (value > reached) == sequence.ascending;
                if sequence.reached.is_none_or(is_further) {
                    sequence.reached = Some(value);
                }
            }
        }
    }

    /// Moves the sequences. This precedes each commit, so they are right wherever a run ends.
    pub async fn advance(&mut self, session: &ApplySession) -> Result<()> {
        for (oid, sequence) in &mut self.0 {
            if let Some(value) = sequence.reached.take() {
                let (name, behind) = (&sequence.name, if sequence.ascending { "<=" } else { ">=" });
                let sql =
                    format!("SELECT setval($1::oid, $2) FROM {name} WHERE last_value {behind} $2");
                session.execute(&sql, &[oid, &value]).await?;
            }
        }
        Ok(())
    }

    pub fn discard_reached(&mut self) {
        self.0.values_mut().for_each(|it| it.reached = None);
    }
}

/// Returns the sequences whose values cannot be found in any column.
pub async fn unfollowed(session: &ApplySession) -> Result<Vec<String>> {
    let sql = format!(
        "WITH {FED} SELECT seqrelid::regclass::text FROM pg_sequence
        WHERE seqrelid NOT IN (SELECT sequence FROM fed) ORDER BY 1"
    );
    Ok(session.texts(&sql, &[]).await?)
}

/// A `numeric` column may print a fraction.
fn whole_part(text: &[u8]) -> Option<i64> {
    str::from_utf8(text).ok()?.split('.').next()?.parse().ok()
}
