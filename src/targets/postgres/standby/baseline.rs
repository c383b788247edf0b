//! A source's existing rows as of one position, in the form that its changes have.

use std::ops::Range;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::TryStreamExt;
use tokio::time::timeout;
use tokio_postgres::RowStream;

use super::listing::{ListedTable, tables};
use super::plan::CopyPlan;
use super::reader::{CopyReader, CopyReaders, standby_failure};
use crate::apply::{list, literal, printed, quote};
use crate::change::{
    BaseType, Column, DataType, Database, Operation, Outcome, ReplicaIdentity, Row, Table,
    TableKind, Value,
};
use crate::datum::{Encoding, Name, TypeName};
use crate::format::types;
use crate::names::{QualifiedName, encode};
use crate::store::Entry;
use crate::targets::TargetSource;
use crate::targets::halt::{Halt, Result};
use crate::targets::postgres::scope::{Scope, ScopedColumn};
use crate::targets::slot::FeedPosition;
use crate::targets::status::Copying;
use crate::targets::worker::Worker;
use crate::upstream::Conninfo;
use crate::wal::{Lsn, Oid, PAGE_SIZE, Timestamp};

/// A table is locked for this many pages at a time, so that the standby can replay DDL in between.
const PAGES: u64 = 256;
/// Rows are read by their pages, and so always in the same order.
const BY_PAGES: &str = "SET LOCAL enable_seqscan = off; SET LOCAL enable_indexscan = off; SET LOCAL enable_bitmapscan = off; \
    SET LOCAL max_parallel_workers_per_gather = 0; SAVEPOINT baseline";
const PARTLY_LOGGED: &str = "SELECT DISTINCT relid::oid FROM pg_class c, pg_partition_ancestors(c.oid) \
    WHERE c.relispartition AND (c.relkind = 'f' OR c.relkind = 'r' AND c.relpersistence <> 'p') AND relid <> c.oid";
/// How long the decoder may take to reach the primary's position.
const PATIENCE: Duration = Duration::from_secs(10);

/// A snapshot at the standby, which has every transaction before `position` and no other.
pub struct Baseline<'a> {
    worker: &'a Worker,
    standby: &'a Conninfo,
    reader: CopyReader,
    scope: Scope,
    pub position: FeedPosition,
    /// When it was taken.
    pub time: Timestamp,
    pub database: Database,
    /// The tables that are in scope, the smallest first: those are the likeliest to be truncated meanwhile.
    pub tables: Vec<ListedTable>,
    /// The partitioned tables that have an unlogged or a foreign partition, whose rows are in no WAL.
    pub partly_logged: Vec<Oid>,
}

pub struct BaselineTable {
    pub plan: CopyPlan,
    /// It has the names, the key, and as much of the types as JSON and keys tell apart.
    pub table: Arc<Table>,
}

impl<'a> Baseline<'a> {
    /// Takes the snapshot, at `from` or later.
    pub async fn take(worker: &'a Worker, from: FeedPosition) -> Result<Self> {
        let missing = "a baseline is read from a standby; set standby for the source";
        let standby = worker
            .source
            .standby
            .as_ref()
            .ok_or_else(|| Halt::waiting(missing))?;
        let mut readers = CopyReaders::open(standby, &worker.config.database, 1).await?;
        let mut position = readers.snapshot(&worker.source, from.lsn).await?;
        let (time, reader) = (Timestamp::now(), readers.0.remove(0));
        if position.timeline != from.timeline {
            return Err(Halt::Retry);
        }
        position.lsn = position.lsn.max(from.lsn);
        reader.script(BY_PAGES).await?;
        let (scope, encoding) = (Scope::of(worker, position.lsn), reader.encoding().await?);
        let own = "SELECT oid FROM pg_database WHERE datname = current_database()";
        let oid = Oid(reader.query_one(own, &[]).await?.get(0));
        if oid != worker.slot.database() {
            return Err(Halt::waiting(
                "at the standby, the target's database is another than the one that it reads",
            ));
        }
        let mut tables = tables(&reader, &scope).await?;
        tables.sort_by_key(|it| it.estimated_pages);
        let partly_logged = reader.query(PARTLY_LOGGED, &[]).await?;
        Ok(Self {
            partly_logged: partly_logged.iter().map(|it| Oid(it.get(0))).collect(),
            worker,
            standby,
            reader,
            scope,
            position,
            time,
            database: Database {
                oid,
                name: name(&worker.config.database, encoding),
                encoding,
                bytewise_collation: false,
            },
            tables,
        })
    }

    pub fn is_lost(&self) -> bool {
        self.reader.0.is_closed()
    }

    /// Shows in the status that these tables are to be read.
    pub fn show_total<'t>(&self, tables: impl ExactSizeIterator<Item = &'t ListedTable>) {
        let progress = Copying {
            tables: tables.len(),
            total: tables.map(|it| it.estimated_pages * PAGE_SIZE as u64).sum(),
            ..Copying::default()
        };
        self.worker
            .status
            .send_modify(|it| it.copying = Some(progress));
    }

    pub async fn plan(&self, listed: &ListedTable) -> Result<BaselineTable> {
        // The last table may have failed.
        self.reader.script("ROLLBACK TO baseline").await?;
        let plan = CopyPlan::new(listed, &self.reader, &self.scope).await?;
        let plan = plan.ok_or_else(|| overtaken(&listed.lineage[0]))?;
        let (definition, encoding) = (&plan.definition, self.database.encoding);
        let mut parent = None;
        for (names, &oid) in listed.lineage[1..].iter().zip(&listed.ancestors).rev() {
            let kind = TableKind::Partitioned;
            parent = Some(Arc::new(Table {
                kind,
                parent,
                ..bare_table(oid, names, encoding)
            }));
        }
        let describe = |(number, it): (i16, &ScopedColumn)| {
            column(number, it, definition.key.contains(&it.name), encoding)
        };
        let table = Arc::new(Table {
            columns: (1..).zip(&definition.columns).map(describe).collect(),
            parent,
            ..bare_table(listed.oid, &listed.lineage[0], encoding)
        });
        Ok(BaselineTable { plan, table })
    }

    /// Returns the rows that the filter would deliver as inserts.
    pub fn rows<'b>(&'b self, BaselineTable { plan, .. }: &'b BaselineTable) -> BaselineRows<'b> {
        let pages = plan.pages * u64::from(self.scope.filter.allows(Operation::Insert));
        BaselineRows {
            baseline: self,
            plan,
            unread: 0..pages,
            reading: None,
            buffer: Vec::new(),
        }
    }
}

/// One table's rows, which are read a range of pages at a time.
pub struct BaselineRows<'a> {
    baseline: &'a Baseline<'a>,
    plan: &'a CopyPlan,
    unread: Range<u64>,
    /// The query that runs, and how many pages it covers.
    reading: Option<(Pin<Box<RowStream>>, u64)>,
    buffer: Vec<u8>,
}

impl BaselineRows<'_> {
    /// The rows are good only once this has returned `None`.
    pub async fn next(&mut self) -> Result<Option<Row<'_>>> {
        let Baseline {
            reader,
            worker,
            standby,
            ..
        } = self.baseline;
        loop {
            if let Some((rows, pages)) = &mut self.reading {
                if let Some(row) = rows.try_next().await.map_err(standby_failure)? {
                    let values = (0..row.len()).map(|it| row.get::<_, Option<&[u8]>>(it));
                    let values = values.map(|it| it.map_or(Value::Null, Value::Text));
                    return Ok(Some(Row::write(values, &mut self.buffer)));
                }
                reader.unlock().await?;
                worker.status.send_modify(|status| {
                    let progress = status.copying.get_or_insert_default();
                    progress.done += *pages * PAGE_SIZE as u64;
                    progress.total = progress.total.max(progress.done);
                });
                self.reading = None;
            }
            if self.unread.is_empty() {
                break;
            }
            self.query_next_pages().await?;
        }
        if self.plan.has_user_types() {
            let today = CopyReader::open(standby, &worker.config.database).await?;
            if !self.plan.prints_as_planned(&today).await? {
                return Err(overtaken(&self.plan.definition.lineage[0]));
            }
        }
        Ok(None)
    }

    async fn query_next_pages(&mut self) -> Result<()> {
        let (
            Baseline {
                reader, database, ..
            },
            plan,
        ) = (self.baseline, self.plan);
        if !reader.lock(&plan.table).await? {
            return Err(overtaken(&plan.definition.lineage[0]));
        }
        // As bytes, values come in the database's encoding, like those of the change log.
        let encoding = literal(database.encoding.name());
        let value =
            |it: &ScopedColumn| format!("convert_to({}, {encoding})", printed(&quote(&it.name)));
        let (first, end) = (
            self.unread.start,
            self.unread.end.min(self.unread.start + PAGES),
        );
        let sql = format!(
            "SELECT {} FROM {} AND ctid >= '({first},0)' AND ctid < '({end},0)'",
            list(plan.definition.columns.iter().map(value)),
            plan.rows()
        );
        let rows = reader.0.query_raw(&sql, [""; 0]).await;
        self.reading = Some((Box::pin(rows.map_err(standby_failure)?), end - first));
        self.unread.start = end;
        Ok(())
    }
}

/// Returns `time`, or else the last moment before the first commit from `lsn` on. It asks the primary
/// whether there has been one, unless the log has it.
pub async fn moment_before(source: &TargetSource, lsn: Lsn, time: Timestamp) -> Result<Timestamp> {
    let (mut cursor, mut heads, mut end) = (source.log.cursor(lsn), source.log.head(), None);
    let search = async {
        loop {
            heads.mark_unchanged();
            while let Some(entry) = cursor.next()? {
                if let Entry::Begin(txn) = entry
                    && matches!(txn.outcome, Outcome::Commit | Outcome::CommitPrepared(_))
                {
                    return Ok(Some(
                        time.min(Timestamp(txn.local_time().0.saturating_sub(1))),
                    ));
                }
            }
            match end {
                None => match source.primary.position().await {
                    None => return Ok::<_, Halt>(None),
                    Some((_, known)) => end = Some(known),
                },
                Some(end) if cursor.position() >= end => return Ok(Some(time)),
                Some(_) => drop(heads.changed().await),
            }
        }
    };
    let found = timeout(PATIENCE, search).await.unwrap_or(Ok(None))?;
    found.ok_or_else(|| Halt::waiting(format!("the primary has not told what follows {lsn}")))
}

fn overtaken((schema, name): &QualifiedName) -> Halt {
    Halt::waiting(format!(
        "{schema}.{name} was altered or truncated while its baseline was read"
    ))
}

/// The server has converted the name from its encoding, so the way back is there.
fn name(text: &str, encoding: Encoding) -> Name {
    encode(text, encoding).map_or_else(|| text.into(), |it| Name::from(&it[..]))
}

fn bare_table(oid: Oid, names: &QualifiedName, encoding: Encoding) -> Table {
    Table {
        oid,
        schema: name(&names.0, encoding),
        name: name(&names.1, encoding),
        kind: TableKind::Ordinary,
        replica_identity: ReplicaIdentity::Default,
        full_old_rows: false,
        deferrable_key: false,
        user_types: Default::default(),
        binary_forms: Default::default(),
        columns: Vec::new(),
        parent: None,
        listings: Vec::new(),
        schema_listings: Vec::new(),
        publications: Vec::new(),
    }
}

fn column(number: i16, column: &ScopedColumn, in_key: bool, encoding: Encoding) -> Column {
    let (oid, type_name) = match column.data_type.as_ref().map(DataType::declared).as_deref() {
        Some("boolean") => (types::BOOL, "bool"),
        Some("smallint") => (types::INT2, "int2"),
        Some("integer") => (types::INT4, "int4"),
        Some("oid") => (types::OID, "oid"),
        Some("real") => (types::FLOAT4, "float4"),
        Some("double precision") => (types::FLOAT8, "float8"),
        Some(name) if name.starts_with("numeric") && !name.ends_with("[]") => {
            (types::NUMERIC, "numeric")
        }
        _ => (types::TEXT, "text"),
    };
    let (schema, type_name) = (Name::from("pg_catalog"), Name::from(type_name));
    Column {
        number,
        name: name(&column.name, encoding),
        type_oid: oid,
        type_modifier: -1,
        type_name: TypeName {
            oid,
            schema: schema.clone(),
            name: type_name.clone(),
            array: false,
            modifier_output: None,
        },
        base_type: BaseType {
            oid,
            schema,
            name: type_name,
        },
        domain_over: None,
        not_null: false,
        generated: None,
        in_identity_index: in_key,
        in_primary_key: in_key,
    }
}
