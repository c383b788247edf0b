//! `mode = "history"`: each change becomes a row of one audit table.

use std::sync::Arc;

use super::apply::Sink;
use super::ledger::CREATION_LOCK;
use super::pipeline::{Pipeline, Work};
use crate::apply::{Relation, Statement, TextArray, list, qualified, quote};
use crate::change::{Change, Event, Generated, OldRow, Row, Table, Transaction, Value};
use crate::datum::{Conversion, Encoding, write_json_string, write_timestamptz};
use crate::targets::{Halt, Worker};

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

pub struct History {
    source: String,
    insert: String,
    arrays: [TextArray; COLUMNS.len()],
    rows: u64,
    /// The table of the change that waits to be written alone.
    kept: Option<Arc<Table>>,
}

impl History {
    /// Creates the table if it is missing.
    pub async fn open(
        worker: &Worker,
        (schema, name): &(String, String),
        pipeline: &mut Pipeline<'_>,
    ) -> Result<Self, Halt> {
        let (session, table) = (pipeline.transaction().await?, qualified(schema, name));
        session.script(CREATION_LOCK).await?;
        if Relation::describe(session, schema, name).await?.is_none() {
            super::layout::create_schema(session, schema).await?;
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
        let values = list(
            COLUMNS
                .iter()
                .map(|(name, kind)| format!("v.{name}::{kind}")),
        );
        let arrays = list((1..=COLUMNS.len()).map(|n| format!("${n}::text[]")));
        Ok(Self {
            source: worker.source.name.clone(),
            insert: format!(
                "INSERT INTO {table} ({names}) SELECT {values} FROM unnest({arrays}) AS v({names})"
            ),
            arrays: Default::default(),
            rows: 0,
            kept: None,
        })
    }

    fn append(
        &mut self,
        (txn, ordinal): (&Transaction, u64),
        operation: &str,
        table: &Arc<Table>,
        old: Option<OldRow>,
        new: Option<Row>,
    ) -> Result<(), Halt> {
        // A target may lie in a database that is read, and must not record its own bookkeeping.
        if *table.schema == *b"waltee" {
            return Ok(());
        }
        let unfit = |error| Halt::stop(error, "go on without it with waltee target skip");
        let way = Conversion::new(txn.database.encoding, Encoding::UTF8).map_err(unfit)?;
        let object = |row: Row, only_key: bool| {
            let mut json = vec![b'{'];
            for (column, value) in table.columns.iter().zip(row.values()) {
                let absent = only_key && !column.in_identity_index
                    || column.generated == Some(Generated::Virtual);
                let text = match value {
                    Value::Text(text) if !absent => Some(way.convert(text)?),
                    Value::Null if !absent => None,
                    _ => continue,
                };
                if json.len() > 1 {
                    json.push(b',');
                }
                write_json_string(&way.convert(&column.name)?, &mut json);
                json.push(b':');
                match text {
                    Some(text) => write_json_string(&text, &mut json),
                    None => json.extend_from_slice(b"null"),
                }
            }
            json.push(b'}');
            Ok(json)
        };
        let old = old.map(|old| object(old.row(), matches!(old, OldRow::Key(_))));
        let (old, new) = (
            old.transpose(),
            new.map(|new| object(new, false)).transpose(),
        );
        let in_table = |error| unfit(error).in_table(table);
        let (old, new) = (old.map_err(in_table)?, new.map_err(in_table)?);
        let mut time = Vec::new();
        write_timestamptz(txn.time, &mut time);
        let numbers = [
            txn.lsn.to_string(),
            ordinal.to_string(),
            txn.xid.to_string(),
        ];
        let schema = way.convert(&table.schema).map_err(in_table)?;
        let name = way.convert(&table.name).map_err(in_table)?;
        let [lsn, ordinal, xid] = numbers.each_ref().map(String::as_bytes);
        let source = self.source.as_bytes();
        let always = [
            source,
            lsn,
            ordinal,
            xid,
            &time,
            operation.as_bytes(),
            &schema,
            &name,
        ];
        let values = (always.map(Some).into_iter()).chain([old.as_deref(), new.as_deref()]);
        (self.arrays.iter_mut().zip(values)).for_each(|(array, value)| array.push(value));
        self.rows += 1;
        Ok(())
    }
}

impl Sink for History {
    fn take(
        &mut self,
        txn: &Transaction,
        event: &Event,
        ordinal: u64,
        careful: bool,
    ) -> Result<bool, Halt> {
        let (operation, tables, old, new) = match event.change {
            Change::Insert { table, new } => {
                ("insert", std::slice::from_ref(table), None, Some(new))
            }
            Change::Update { table, old, new } => {
                ("update", std::slice::from_ref(table), old, Some(new))
            }
            Change::Delete { table, old } => ("delete", std::slice::from_ref(table), old, None),
            Change::Truncate { tables, .. } => ("truncate", tables, None, None),
            _ => return Ok(false),
        };
        for table in tables {
            self.append((txn, ordinal), operation, table, old, new)?;
        }
        if careful {
            self.kept = tables.first().cloned();
        }
        Ok(careful)
    }

    async fn settle(&mut self, pipeline: &mut Pipeline<'_>) -> Result<bool, Halt> {
        let (work, table) = (self.drain(pipeline)?, self.kept.take());
        let written = pipeline.perform(work).await;
        written.map_err(|halt| table.into_iter().fold(halt, Halt::in_table))?;
        Ok(false)
    }

    fn size(&self) -> usize {
        self.arrays.iter().map(TextArray::size).sum()
    }

    fn drain(&mut self, _: &Pipeline) -> Result<Work, Halt> {
        let mut work = Work::default();
        if std::mem::take(&mut self.rows) > 0 {
            work.early.push(Statement {
                sql: self.insert.clone(),
                arrays: std::mem::take(&mut self.arrays).into(),
                // A trigger may well send the rows elsewhere.
                rows: None,
            });
        }
        Ok(work)
    }
}
