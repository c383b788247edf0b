//! `mode = "history"`: each change becomes a row of one audit table.

use std::sync::Arc;

use super::pipeline::{BatchStatements, Pipeline};
use super::sink::ApplySink;
use super::state::CREATION_LOCK;
use crate::apply::{BoundStatement, TargetTable, TextArray, list, qualified, quote};
use crate::change::{
    Change, Event, Generated, Key, OldRow, Operation, Row, RowChange, Table, Transaction, Value,
};
use crate::datum::{Conversion, Encoding, write_json_string, write_timestamptz};
use crate::format::has_left;
use crate::names::QualifiedName;
use crate::targets::halt::{Halt, Result};
use crate::targets::worker::Worker;

const COLUMNS: [(&str, &str); 10] = [
    ("source", "text"),
    ("lsn", "pg_lsn"),
    ("ordinal", "bigint"),
    ("xid", "bigint"),
    ("committed_at", "timestamptz"),
    ("operation", "text"),
    ("schema_name", "text"),
    ("table_name", "text"),
    ("old_row", "jsonb"),
    ("new_row", "jsonb"),
];

pub struct AuditTable {
    source: String,
    insert: String,
    arrays: [TextArray; COLUMNS.len()],
    /// The table of the change that waits to be written alone.
    deferred: Option<Arc<Table>>,
}

impl AuditTable {
    /// Creates the table if it is missing.
    pub async fn open(
        worker: &Worker,
        name: &QualifiedName,
        pipeline: &mut Pipeline<'_>,
    ) -> Result<Self> {
        let (session, table) = (pipeline.transaction().await?, qualified(&name.0, &name.1));
        session.script(CREATION_LOCK).await?;
        if TargetTable::describe(session, name).await?.is_none() {
            session.create_schema(&name.0).await?;
            let columns = COLUMNS.iter().map(|(name, kind)| match *kind {
                "jsonb" => format!("{name} {kind}"),
                _ => format!("{name} {kind} NOT NULL"),
            });
            let columns = list(columns);
            let sql = format!(
                "CREATE TABLE {table} ({columns}); CREATE INDEX ON {table} (source, lsn, ordinal)"
            );
            session.script(&sql).await?;
        }
        let names = list(COLUMNS.iter().map(|(name, _)| quote(name)));
        let cast = |(name, kind)| format!("v.{name}::{kind}");
        let values = list(COLUMNS.map(cast));
        let arrays = list((1..=COLUMNS.len()).map(|n| format!("${n}::text[]")));
        Ok(Self {
            source: worker.source.name.clone(),
            insert: format!(
                "INSERT INTO {table} ({names}) SELECT {values} FROM unnest({arrays}) AS v({names})"
            ),
            arrays: Default::default(),
            deferred: None,
        })
    }

    fn append(&mut self, txn: &Transaction, ordinal: u64, change: RowChange) -> Result<()> {
        let table = change.table;
        // A target may lie in a database that is read, and must not record its own bookkeeping.
        if *table.schema == *b"waltee" {
            return Ok(());
        }
        let unconvertible = |error| Halt::stop(error, "go on without it with waltee target skip");
        let conversion =
            Conversion::new(txn.database.encoding, Encoding::UTF8).map_err(unconvertible)?;
        let object = |row: Row, only: Option<Key>| {
            let mut json = vec![b'{'];
            for (column, value) in table.columns.iter().zip(row.values()) {
                let absent = only.is_some_and(|key| !key.contains(column))
                    || column.generated == Some(Generated::Virtual);
                let text = match value {
                    Value::Text(text) if !absent => Some(conversion.convert(text)?),
                    Value::Null if !absent => None,
                    _ => continue,
                };
                if json.len() > 1 {
                    json.push(b',');
                }
                write_json_string(&conversion.convert(&column.name)?, &mut json);
                json.push(b':');
                match text {
                    Some(text) => write_json_string(&text, &mut json),
                    None => json.extend_from_slice(b"null"),
                }
            }
            json.push(b'}');
            Ok(json)
        };
        let in_table = |error| unconvertible(error).in_table(table);
        let old = change.old.map(|old| match old {
            OldRow::Key(row) => object(row, table.logged_key()),
            OldRow::Whole(row) => object(row, None),
        });
        let old = old.transpose().map_err(in_table)?;
        let new = change.new.filter(|&new| !has_left(table, new));
        let new = new.map(|new| object(new, None));
        let new = new.transpose().map_err(in_table)?;
        let schema = conversion.convert(&table.schema).map_err(in_table)?;
        let name = conversion.convert(&table.name).map_err(in_table)?;
        let mut time = Vec::new();
        write_timestamptz(txn.time, &mut time);
        let (lsn, ordinal, xid) = (
            txn.lsn.to_string(),
            ordinal.to_string(),
            txn.xid.to_string(),
        );
        let head = [&self.source, &lsn, &ordinal, &xid].map(String::as_bytes);
        let middle = [&time, change.operation.name().as_bytes(), &schema, &name];
        let values = head.into_iter().chain(middle).map(Some);
        let values = values.chain([old.as_deref(), new.as_deref()]);
        (self.arrays.iter_mut().zip(values)).for_each(|(array, value)| array.push(value));
        Ok(())
    }
}

impl ApplySink for AuditTable {
    fn push(&mut self, txn: &Transaction, event: &Event, n: u64, one_by_one: bool) -> Result<bool> {
        if let Some(change) = event.change.row_change() {
            self.append(txn, n, change)?;
        } else if let Change::Truncate { tables, .. } = event.change {
            let (operation, old, new) = (Operation::Truncate, None, None);
            for table in tables {
                self.append(
                    txn,
                    n,
                    RowChange {
                        operation,
                        table,
                        old,
                        new,
                    },
                )?;
            }
        }
        self.deferred = (event.change.tables().first().filter(|_| one_by_one)).cloned();
        Ok(self.deferred.is_some())
    }

    async fn apply_deferred(&mut self, pipeline: &mut Pipeline<'_>) -> Result<()> {
        let written = self.flush(pipeline).await;
        written.map_err(|halt| self.deferred.iter().fold(halt, Halt::in_table))
    }

    fn buffered_bytes(&self) -> usize {
        self.arrays.iter().map(TextArray::size).sum()
    }

    fn take_statements(&mut self, _: &Pipeline) -> Result<BatchStatements> {
        let mut statements = BatchStatements::default();
        if self.buffered_bytes() > 0 {
            statements.independent.push(BoundStatement {
                sql: self.insert.clone(),
                arrays: std::mem::take(&mut self.arrays).into(),
                // A trigger may well send the rows elsewhere.
                expected_rows: None,
            });
        }
        Ok(statements)
    }
}
