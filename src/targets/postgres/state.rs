//! Reading and writing waltee's own tables at the target. They commit with the rows, which is all
//! that makes each change arrive exactly once.

use std::collections::BTreeMap;

use serde_json::json;
use tokio_postgres::Row;
use tokio_postgres::types::FromSql;

use super::stored::{Basis, SCHEMA, TableState, VERSION};
use crate::apply::{ApplySession, BoundStatement, Params};
use crate::names::Pattern;
use crate::targets::PostgresConfig;
use crate::targets::halt::{Halt, Result};
use crate::targets::slot::FeedPosition;
use crate::targets::worker::Worker;
use crate::wal::{Oid, Timeline};

/// Serialises the creation of shared objects. The number spells "waltee".
pub const CREATION_LOCK: &str = "SELECT pg_advisory_xact_lock(x'77616c746565'::bigint)";

const MAPPINGS: &str = "SELECT source_oid, to_jsonb(state)::text, lineage::text, schema_name, \
    table_name, columns::text, key::text, filter FROM waltee.tables";

/// A table's schema and name.
pub type QualifiedName = (String, String);

/// The target and source that rows of the state tables belong to.
#[derive(Clone)]
pub struct StateOwner {
    pub target: String,
    pub source: String,
}

/// One owner's rows of the state tables, through one session.
pub struct StateTables<'a> {
    owner: &'a StateOwner,
    session: &'a ApplySession,
}

/// A row of `waltee.positions`, as a run finds it.
pub struct PositionRow {
    pub position: FeedPosition,
    /// It goes up when a table or column at the target is renamed or retyped.
    pub generation: i64,
    /// The settings under which all of the source's tables in scope have been found.
    pub listed: Option<String>,
    /// Whether an operator asked for a new copy, so that rows of others may be replaced.
    pub overwrite: bool,
}

/// A row of `waltee.tables`: a source's table, and where it goes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TableMapping {
    pub oid: Oid,
    pub state: TableState,
    /// Its name at the source, then those of the partitioned tables above it.
    pub lineage: Vec<QualifiedName>,
    /// Its name at the target.
    pub target: QualifiedName,
    /// The name at the target of each column, by its name at the source.
    pub columns: BTreeMap<String, String>,
    /// The key's columns, by their names at the source.
    pub key: Vec<String>,
    /// The settings that chose its rows and columns.
    pub filter: String,
}

/// Connects to the target, creates the state tables if they are missing, and refuses any other
/// version of them.
pub async fn connect(config: &PostgresConfig) -> Result<ApplySession> {
    let session = ApplySession::open(&config.conninfo).await?;
    let find = "SELECT FROM pg_tables WHERE schemaname = 'waltee' AND tablename = 'format'";
    session.script(&format!("BEGIN; {CREATION_LOCK}")).await?;
    if session.execute(find, &[]).await? == 0 {
        session.create_schema("waltee").await?;
        let create = format!("{SCHEMA} INSERT INTO waltee.format VALUES ({VERSION}, 0)");
        session.script(&create).await?;
    }
    session.script("COMMIT").await?;
    let versions = session.query("SELECT version FROM waltee.format", &[]);
    let [row] = &versions.await?[..] else {
        return Err(damaged("waltee.format does not have one row"));
    };
    let found: i32 = get(row, 0)?;
    if found != VERSION {
        let cause = format!(
            "the target's schema waltee has format {found}, and this waltee knows only {VERSION}"
        );
        let remedy = "run the waltee that wrote it, or a later one";
        return Err(Halt::stop(cause, remedy));
    }
    Ok(session)
}

/// Has one table of the worker's source copied again, or all of them.
pub async fn recopy(worker: &Worker, config: &PostgresConfig, table: Option<&str>) -> Result<()> {
    if worker.source.standby.is_none() {
        let cause = "a copy is read from the source's standby";
        let remedy = "set standby for the source, and restart waltee";
        return Err(Halt::stop(cause, remedy));
    }
    let (session, owner) = (connect(config).await?, StateOwner::of(worker));
    match table {
        Some(table) => owner.on(&session).recopy_table(table).await,
        None => owner.on(&session).recopy_all(worker, config).await,
    }
}

impl StateOwner {
    pub fn of(worker: &Worker) -> Self {
        let (target, source) = (worker.config.name.clone(), worker.source.name.clone());
        Self { target, source }
    }

    pub fn on<'a>(&'a self, session: &'a ApplySession) -> StateTables<'a> {
        let owner = self;
        StateTables { owner, session }
    }

    /// Returns the statement that moves the position. It affects no row if another run has moved
    /// it, or the names that a transaction used have changed. It must come last: by then the
    /// transaction's locks keep them from changing.
    pub fn advance(&self, from: FeedPosition, to: FeedPosition, generation: i64) -> BoundStatement {
        let sql = "UPDATE waltee.positions SET timeline = $1[5]::bigint, lsn = $1[6]::pg_lsn \
            WHERE target = ($1::text[])[1] AND source = $1[2] AND timeline = $1[3]::bigint \
            AND lsn = $1[4]::pg_lsn AND (SELECT generation FROM waltee.format) = $1[7]::bigint";
        let positions = [from, to].map(|it| [it.timeline.to_string(), it.lsn.to_string()]);
        let values = [self.target.clone(), self.source.clone()].into_iter();
        let values = (values.chain(positions.concat())).chain([generation.to_string()]);
        BoundStatement {
            sql: sql.to_owned(),
            arrays: vec![values.collect()],
            expected_rows: None,
        }
    }
}

impl StateTables<'_> {
    /// Runs a statement whose `$1` and `$2` are the target and the source. `params` follow them.
    pub async fn query(&self, sql: &str, params: &Params<'_>) -> Result<Vec<Row>> {
        let owner: &Params = &[&self.owner.target, &self.owner.source];
        Ok(self.session.query(sql, &[owner, params].concat()).await?)
    }

    /// Returns the stored position. A source that is new here starts where its slot stands.
    pub async fn load(&self, worker: &Worker, config: &PostgresConfig) -> Result<PositionRow> {
        let (system, start) = (
            worker.source.spool.cluster().system_id,
            worker.slot.position(),
        );
        let Basis(basis) = Basis::new(system, worker.slot.database(), config);
        let (timeline, lsn) = (i64::from(start.timeline.0), start.lsn.to_string());
        // The update changes nothing, but waits for a commit that an earlier run left under way.
        let sql = "INSERT INTO waltee.positions AS p VALUES ($1, $2, $3, $4, $5::text::pg_lsn) \
            ON CONFLICT (target, source) DO UPDATE SET lsn = p.lsn \
            RETURNING basis, timeline, lsn::text, listed, overwrite, (SELECT generation FROM waltee.format)";
        let rows = self.query(sql, &[&basis, &timeline, &lsn]).await?;
        let row = rows
            .first()
            .ok_or_else(|| damaged("it takes no position"))?;
        let stored: &str = get(row, 0)?;
        if stored != basis {
            let cause = format!("the target was filled from \"{stored}\", not from \"{basis}\"");
            let remedy = "undo that change, or give the target a new name";
            return Err(Halt::stop(cause, remedy).or_recopy());
        }
        Ok(PositionRow {
            position: FeedPosition {
                timeline: Timeline(get::<i64>(row, 1)?.try_into().map_err(damaged)?),
                lsn: get::<&str>(row, 2)?.parse().map_err(damaged)?,
            },
            listed: get(row, 3)?,
            overwrite: get(row, 4)?,
            generation: get(row, 5)?,
        })
    }

    pub async fn set_listed(&self, listed: Option<&str>) -> Result<()> {
        let sql = "UPDATE waltee.positions SET listed = $3, overwrite = overwrite AND $3::text IS NULL \
            WHERE target = $1 AND source = $2";
        self.query(sql, &[&listed]).await.map(drop)
    }

    pub async fn mappings(&self) -> Result<Vec<TableMapping>> {
        let sql = format!("{MAPPINGS} WHERE target = $1 AND source = $2");
        self.query(&sql, &[]).await?.iter().map(mapping).collect()
    }

    /// Returns the mappings of other owners that lead to the target's `table`.
    pub async fn sharers(&self, table: &QualifiedName) -> Result<Vec<TableMapping>> {
        let sql = format!(
            "{MAPPINGS} WHERE (target, source) <> ($1, $2) AND schema_name = $3 AND table_name = $4 \
            AND state <> 'dropped' ORDER BY target, source"
        );
        let rows = self.query(&sql, &[&table.0, &table.1]).await?;
        rows.iter().map(mapping).collect()
    }

    /// Fails if another owner writes to the target's `table`, and its rows cannot be told from this
    /// one's: it has the same source, or one of the two has no source column. Each would delete
    /// the other's rows.
    pub async fn check_sharing(
        &self,
        table: &QualifiedName,
        has_source_column: bool,
    ) -> Result<()> {
        let sql = "SELECT target, source, basis FROM waltee.tables JOIN waltee.positions USING (target, source) \
            WHERE (target, source) <> ($1, $2) AND schema_name = $3 AND table_name = $4 \
            AND state IN ('consistent', 'copying') ORDER BY target, source";
        let (schema, name) = table;
        for row in self.query(sql, &[schema, name]).await? {
            let (target, source): (&str, &str) = (get(&row, 0)?, get(&row, 1)?);
            let both_have_one = has_source_column && Basis(get(&row, 2)?).source_column().is_some();
            if source == self.owner.source || !both_have_one {
                return Err(Halt::stop(
                    format!(
                        "table {schema}.{name} at the target is written by target {target} for source {source}, whose rows cannot be told from these"
                    ),
                    "give each its own database or tables, or if that one is retired, delete its rows from waltee.tables and run waltee target retry",
                ));
            }
        }
        Ok(())
    }

    /// Returns where this target puts the tables that any of its sources calls `name`.
    pub async fn target_name_of(&self, name: &QualifiedName) -> Result<Option<QualifiedName>> {
        let sql = "SELECT schema_name, table_name FROM waltee.tables WHERE target = $1 \
            AND lineage -> 0 = jsonb_build_array($2::text, $3::text) AND state <> 'dropped' LIMIT 1";
        let params: &Params = &[&self.owner.target, &name.0, &name.1];
        let rows = self.session.query(sql, params).await?;
        Ok(rows.first().map(|row| (row.get(0), row.get(1))))
    }

    /// Saves a mapping, and removes those no longer followed that led to the same table.
    pub async fn save(&self, it: &TableMapping) -> Result<()> {
        let sql = "WITH former AS (DELETE FROM waltee.tables WHERE target = $1 AND source = $2 \
                AND source_oid <> $3 AND schema_name = $4 AND table_name = $5 AND state IN ('stale', 'dropped')) \
            INSERT INTO waltee.tables SELECT $1, $2, $3, j ->> 0, j -> 1, $4, $5, j -> 2, j -> 3, j ->> 4 \
                FROM CAST($6::text AS jsonb) j \
            ON CONFLICT (target, source, source_oid) DO UPDATE \
            SET (state, lineage, schema_name, table_name, columns, key, filter) = (excluded.state, \
                excluded.lineage, excluded.schema_name, excluded.table_name, excluded.columns, \
                excluded.key, excluded.filter)";
        let rest = json!([it.state, it.lineage, it.columns, it.key, it.filter]).to_string();
        let params: &Params = &[&it.oid.0, &it.target.0, &it.target.1, &rest];
        self.query(sql, params).await.map(drop)
    }

    async fn recopy_table(&self, name: &str) -> Result<()> {
        let (pattern, mut tables) = (Pattern::of_stored(name), self.mappings().await?);
        tables.retain(|it| it.state.is_followed());
        let names = tables.iter().flat_map(|it| &it.lineage);
        if let Err(unmatched) = pattern.find(names.map(|(schema, name)| [schema, name])) {
            let cause = format!("the target follows no table {unmatched}");
            return Err(Halt::stop(cause, "give its schema and name at the source"));
        }
        tables.retain(|it| pattern.matches_table(&it.lineage));
        let oids: Vec<_> = tables.iter().map(|it| it.oid.0).collect();
        let sql = "UPDATE waltee.tables SET state = 'copying' WHERE target = $1 AND source = $2 \
            AND state = 'consistent' AND source_oid = ANY ($3)";
        self.query(sql, &[&oids]).await.map(drop)
    }

    /// Forgets the position, and has everything copied. The rows stay until they are replaced.
    async fn recopy_all(&self, worker: &Worker, config: &PostgresConfig) -> Result<()> {
        let head = worker.source.readable_log().await?;
        let database = worker.source.database_oid(&worker.config.database)?;
        let (timeline, lsn) = (head.timeline, head.decoded);
        let sql = "WITH stale AS (UPDATE waltee.tables SET state = 'stale' \
                WHERE target = $1 AND source = $2 AND state <> 'dropped') \
            INSERT INTO waltee.positions VALUES ($1, $2, $3, $4, $5::text::pg_lsn, NULL, true) \
            ON CONFLICT (target, source) DO UPDATE SET (basis, timeline, lsn, listed, overwrite) \
                = (excluded.basis, excluded.timeline, excluded.lsn, NULL, true)";
        let Basis(basis) = Basis::new(worker.source.spool.cluster().system_id, database, config);
        let params: &Params = &[&basis, &i64::from(timeline.0), &lsn.to_string()];
        // A commit that is still under way ends first, so that the tables that it adds are seen.
        let lock = "SELECT FROM waltee.positions WHERE target = $1 AND source = $2 FOR UPDATE";
        self.session.script("BEGIN").await?;
        self.query(lock, &[]).await?;
        self.query(sql, params).await?;
        self.session.script("COMMIT").await?;
        worker.slot.reset(database, FeedPosition { timeline, lsn })
    }
}

fn mapping(row: &Row) -> Result<TableMapping> {
    let lineage: Vec<_> = serde_json::from_str(get(row, 2)?).map_err(damaged)?;
    if lineage.is_empty() {
        return Err(damaged("a table has no name"));
    }
    Ok(TableMapping {
        oid: Oid(get(row, 0)?),
        state: serde_json::from_str(get(row, 1)?).map_err(damaged)?,
        lineage,
        target: (get(row, 3)?, get(row, 4)?),
        columns: serde_json::from_str(get(row, 5)?).map_err(damaged)?,
        key: serde_json::from_str(get(row, 6)?).map_err(damaged)?,
        filter: get(row, 7)?,
    })
}

fn get<'a, T: FromSql<'a>>(row: &'a Row, index: usize) -> Result<T> {
    row.try_get(index).map_err(damaged)
}

fn damaged(problem: impl std::fmt::Display) -> Halt {
    let cause = format!("the target's schema waltee is not as waltee left it: {problem}");
    Halt::stop(cause, "restore it from a backup, or drop it and start anew").or_recopy()
}
