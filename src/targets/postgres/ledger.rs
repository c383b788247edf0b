//! What waltee keeps at the target, in the schema `waltee`. It commits with the rows, which is
//! all that makes them arrive exactly once. `docs/targets.md` defines the format.

use std::collections::BTreeMap;

use super::{Mode, PostgresConfig};
use crate::apply::{Session, Statement};
use crate::targets::{Halt, Position, Worker};
use crate::wal::{Oid, Timeline};

const VERSION: i32 = 1;

/// Serialises the creation of shared objects. The number spells "waltee".
pub const CREATION_LOCK: &str = "SELECT pg_advisory_xact_lock(x'77616c746565'::bigint)";

const SCHEMA: &str = "
    CREATE TABLE waltee.format (version integer NOT NULL, generation bigint NOT NULL);
    CREATE TABLE waltee.positions (
        target text, source text, basis text NOT NULL, timeline bigint NOT NULL,
        lsn pg_lsn NOT NULL, listed text, overwrite boolean NOT NULL DEFAULT false,
        PRIMARY KEY (target, source)) WITH (fillfactor = 20);
    CREATE TABLE waltee.tables (
        target text, source text, source_oid oid, state text NOT NULL, lineage jsonb NOT NULL,
        schema_name text NOT NULL, table_name text NOT NULL, columns jsonb NOT NULL,
        key jsonb NOT NULL, filter text NOT NULL, PRIMARY KEY (target, source, source_oid));
    CREATE INDEX ON waltee.tables (schema_name, table_name);
    CREATE INDEX ON waltee.tables ((lineage -> 0));
    CREATE TABLE waltee.copies (
        id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, target text NOT NULL,
        source text NOT NULL, source_oid oid NOT NULL, signature text NOT NULL,
        UNIQUE (target, source, source_oid));
    CREATE TABLE waltee.chunks (
        copy bigint REFERENCES waltee.copies, number bigint, digest bytea NOT NULL,
        PRIMARY KEY (copy, number));";

const TABLES: &str = "SELECT source_oid, state, lineage::text, schema_name, table_name, \
    columns::text, key::text, filter FROM waltee.tables";

/// The entries of one target and source.
#[derive(Clone)]
pub struct Ledger {
    pub target: String,
    pub source: String,
}

/// A row of `waltee.positions`, as a run finds it.
pub struct Opening {
    pub position: Position,
    /// Goes up when a table or column at the target is renamed or retyped.
    pub generation: i64,
    /// The choice of tables for which all that the source had were found.
    pub listed: Option<String>,
    /// An operator asked for a new copy, so rows that waltee did not write may be replaced.
    pub overwrite: bool,
}

/// A row of `waltee.tables`: a source's table, and where it goes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mapping {
    pub oid: Oid,
    pub state: TableState,
    pub lineage: Vec<(String, String)>,
    /// Its schema and name at the target.
    pub place: (String, String),
    /// The name at the target of each column, by its name at the source.
    pub columns: BTreeMap<String, String>,
    /// By the names at the source.
    pub key: Vec<String>,
    /// The settings that chose its rows and columns.
    pub filter: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TableState {
    /// Its rows are the source's as of the position.
    Consistent,
    /// Its schema is followed, and its rows wait for a copy.
    Copying,
    /// It is not followed. If it is copied again, that goes to the same place.
    Stale,
    Dropped,
}

impl TableState {
    const NAMES: [(Self, &str); 4] = [
        (Self::Consistent, "consistent"),
        (Self::Copying, "copying"),
        (Self::Stale, "stale"),
        (Self::Dropped, "dropped"),
    ];

    pub fn is_followed(self) -> bool {
        matches!(self, Self::Consistent | Self::Copying)
    }
}

/// Creates the schema if it is missing, and refuses a format that is not this one.
pub async fn install(session: &Session) -> Result<(), Halt> {
    let probe = "SELECT EXISTS (SELECT FROM pg_namespace WHERE nspname = 'waltee'), \
        EXISTS (SELECT FROM pg_tables WHERE schemaname = 'waltee' AND tablename = 'format')";
    session.script(&format!("BEGIN; {CREATION_LOCK}")).await?;
    for found in session.query(probe, &[]).await? {
        if !found.get::<_, bool>(0) {
            session.script("CREATE SCHEMA waltee").await?;
        }
        if !found.get::<_, bool>(1) {
            let stamp = format!("INSERT INTO waltee.format VALUES ({VERSION}, 0)");
            session.script(&format!("{SCHEMA} {stamp}")).await?;
        }
    }
    session.script("COMMIT").await?;
    let versions = session.query("SELECT version FROM waltee.format", &[]);
    match &versions.await?[..] {
        [row] => match row.try_get::<_, i32>(0).map_err(damaged)? {
            VERSION => Ok(()),
            found => Err(Halt::stop(
                format!(
                    "the target's schema waltee has format {found}, and this waltee knows only {VERSION}"
                ),
                "run the waltee that wrote it, or a later one",
            )),
        },
        _ => Err(damaged("waltee.format does not have one row")),
    }
}

impl Ledger {
    pub fn of(worker: &Worker) -> Self {
        Self {
            target: worker.config.name.clone(),
            source: worker.source.name.clone(),
        }
    }

    /// A source that is new here starts where its slot stands.
    pub async fn open(
        &self,
        session: &Session,
        worker: &Worker,
        config: &PostgresConfig,
    ) -> Result<Opening, Halt> {
        let (basis, start) = (
            basis(worker, config, worker.hold.database()),
            worker.confirmed(),
        );
        let (timeline, lsn) = (i64::from(start.timeline.0), start.lsn.to_string());
        // The update changes nothing, but waits for a commit that an earlier run left under way.
        let sql = "INSERT INTO waltee.positions AS p VALUES ($1, $2, $3, $4, $5::text::pg_lsn) \
            ON CONFLICT (target, source) DO UPDATE SET lsn = p.lsn \
            RETURNING basis, timeline, lsn::text, listed, overwrite, (SELECT generation FROM waltee.format)";
        let (target, source) = (&self.target, &self.source);
        let mut rows = (session.query(sql, &[target, source, &basis, &timeline, &lsn])).await?;
        let row = rows.pop().ok_or_else(|| damaged("it takes no position"))?;
        let text = |index| row.try_get::<_, &str>(index).map_err(damaged);
        if text(0)? != basis {
            return Err(Halt::stop(
                format!(
                    "the target was filled from \"{}\", not from \"{basis}\"",
                    text(0)?
                ),
                "undo that change, or copy again with waltee target recopy, or give the target a new name",
            ));
        }
        let timeline = u32::try_from(row.try_get::<_, i64>(1).map_err(damaged)?);
        Ok(Opening {
            position: Position {
                timeline: Timeline(timeline.map_err(damaged)?),
                lsn: text(2)?.parse().map_err(damaged)?,
            },
            listed: row.try_get(3).map_err(damaged)?,
            overwrite: row.try_get(4).map_err(damaged)?,
            generation: row.try_get(5).map_err(damaged)?,
        })
    }

    /// Affects no row if another run has moved the position, or the names that a transaction used
    /// have changed. It must come last: by then the transaction's locks keep them from changing.
    pub fn advance(&self, from: Position, to: Position, generation: i64) -> Statement {
        let sql = "UPDATE waltee.positions SET timeline = $1[5]::bigint, lsn = $1[6]::pg_lsn \
            WHERE target = ($1::text[])[1] AND source = $1[2] AND timeline = $1[3]::bigint \
            AND lsn = $1[4]::pg_lsn AND (SELECT generation FROM waltee.format) = $1[7]::bigint";
        let positions = [from, to].map(|it| [it.timeline.to_string(), it.lsn.to_string()]);
        let values = [self.target.clone(), self.source.clone()].into_iter();
        let values = (values.chain(positions.concat())).chain([generation.to_string()]);
        Statement {
            sql: sql.to_owned(),
            arrays: vec![values.collect()],
            rows: None,
        }
    }

    pub async fn set_listed(&self, session: &Session, listed: Option<&str>) -> Result<(), Halt> {
        let sql = "UPDATE waltee.positions SET listed = $3, overwrite = overwrite AND $3::text IS NULL \
            WHERE target = $1 AND source = $2";
        (session
            .query(sql, &[&self.target, &self.source, &listed])
            .await)
            .map(drop)
    }

    pub async fn mappings(&self, session: &Session) -> Result<Vec<Mapping>, Halt> {
        let sql = format!("{TABLES} WHERE target = $1 AND source = $2");
        let rows = session.query(&sql, &[&self.target, &self.source]).await?;
        rows.iter().map(read_mapping).collect()
    }

    /// The tables of other sources that are followed into `place`.
    pub async fn sharers(
        &self,
        session: &Session,
        place: &(String, String),
    ) -> Result<Vec<Mapping>, Halt> {
        let sql = format!(
            "{TABLES} WHERE (target, source) <> ($1, $2) AND schema_name = $3 AND table_name = $4 \
            AND state <> 'dropped' ORDER BY target, source"
        );
        let (target, source) = (&self.target, &self.source);
        let rows = session
            .query(&sql, &[target, source, &place.0, &place.1])
            .await?;
        rows.iter().map(read_mapping).collect()
    }

    /// Another target and source that is followed into `place`, and whose rows cannot be told from
    /// this one's: it has the same source's name in them, or one of the two is not `tagged`.
    pub async fn rival(
        &self,
        session: &Session,
        place: &(String, String),
        tagged: bool,
    ) -> Result<Option<Self>, Halt> {
        let sql = "SELECT target, source FROM waltee.tables JOIN waltee.positions USING (target, source) \
            WHERE (target, source) <> ($1, $2) AND schema_name = $3 AND table_name = $4 \
            AND state IN ('consistent', 'copying') AND (source = $2 OR NOT $5 OR basis LIKE '%, mirror') \
            ORDER BY target, source LIMIT 1";
        let (target, source) = (&self.target, &self.source);
        let rows = session
            .query(sql, &[target, source, &place.0, &place.1, &tagged])
            .await?;
        Ok(rows.first().map(|row| Self {
            target: row.get(0),
            source: row.get(1),
        }))
    }

    /// Where this target puts the tables that its sources call `name`.
    pub async fn place_of(
        &self,
        session: &Session,
        name: &(String, String),
    ) -> Result<Option<(String, String)>, Halt> {
        let sql = "SELECT schema_name, table_name FROM waltee.tables WHERE target = $1 \
            AND lineage -> 0 = jsonb_build_array($2::text, $3::text) AND state <> 'dropped' LIMIT 1";
        let rows = session
            .query(sql, &[&self.target, &name.0, &name.1])
            .await?;
        Ok(rows.first().map(|row| (row.get(0), row.get(1))))
    }

    /// It takes over from the tables that were once followed into the same place.
    pub async fn save(&self, session: &Session, it: &Mapping) -> Result<(), Halt> {
        let sql = "WITH former AS (DELETE FROM waltee.tables WHERE target = $1 AND source = $2 \
                AND source_oid <> $3 AND schema_name = $6 AND table_name = $7 AND state IN ('stale', 'dropped')) \
            INSERT INTO waltee.tables VALUES ($1, $2, $3, $4, $5::text::jsonb, $6, $7, \
                $8::text::jsonb, $9::text::jsonb, $10) \
            ON CONFLICT (target, source, source_oid) DO UPDATE \
            SET (state, lineage, schema_name, table_name, columns, key, filter) = (excluded.state, \
                excluded.lineage, excluded.schema_name, excluded.table_name, excluded.columns, \
                excluded.key, excluded.filter)";
        let state = TableState::NAMES.iter().find(|named| named.0 == it.state);
        let json = |value: serde_json::Value| value.to_string();
        let values: [&(dyn tokio_postgres::types::ToSql + Sync); 10] = [
            &self.target,
            &self.source,
            &it.oid.0,
            &state.map(|named| named.1),
            &json(serde_json::json!(it.lineage)),
            &it.place.0,
            &it.place.1,
            &json(serde_json::json!(it.columns)),
            &json(serde_json::json!(it.key)),
            &it.filter,
        ];
        session.query(sql, &values).await.map(drop)
    }

    pub async fn order_copy(&self, session: &Session, table: &str) -> Result<(), Halt> {
        let sql = "UPDATE waltee.tables SET state = 'copying' WHERE target = $1 AND source = $2 \
            AND state IN ('consistent', 'copying') AND EXISTS (SELECT FROM jsonb_array_elements(lineage) n \
                WHERE concat(n ->> 0, '.', n ->> 1) = $3) RETURNING 1";
        let found = session
            .query(sql, &[&self.target, &self.source, &table])
            .await?;
        let unknown = || {
            let cause = format!("the target follows no table {table:?} of this source");
            Halt::stop(
                cause,
                "give its schema and name at the source, such as public.cases",
            )
        };
        found.first().map(drop).ok_or_else(unknown)
    }

    /// Forgets the position, and has everything copied. The rows stay until they are replaced.
    pub async fn start_over(
        &self,
        session: &Session,
        worker: &Worker,
        config: &PostgresConfig,
    ) -> Result<(), Halt> {
        let head = worker.source.readable_log().await?;
        let database = worker.source.database(&worker.config.database)?.oid;
        let (timeline, lsn) = (head.timeline, head.decoded);
        let sql = "WITH stale AS (UPDATE waltee.tables SET state = 'stale' \
                WHERE target = $1 AND source = $2 AND state <> 'dropped') \
            INSERT INTO waltee.positions VALUES ($1, $2, $3, $4, $5::text::pg_lsn, NULL, true) \
            ON CONFLICT (target, source) DO UPDATE SET (basis, timeline, lsn, listed, overwrite) \
                = (excluded.basis, excluded.timeline, excluded.lsn, NULL, true)";
        let (basis, number) = (basis(worker, config, database), i64::from(timeline.0));
        let (target, source) = (&self.target, &self.source);
        // A commit that is still under way ends first, so that the tables that it adds are seen.
        let settle = "SELECT FROM waltee.positions WHERE target = $1 AND source = $2 FOR UPDATE";
        session.script("BEGIN").await?;
        session.query(settle, &[target, source]).await?;
        (session.query(sql, &[target, source, &basis, &number, &lsn.to_string()])).await?;
        session.script("COMMIT").await?;
        worker.hold.reset(database, Position { timeline, lsn })
    }
}

/// What a position means nothing without.
fn basis(worker: &Worker, config: &PostgresConfig, database: Oid) -> String {
    let system = worker.source.spool.cluster().system_id.0;
    let mode = match (&config.mode, &config.source_column) {
        (Mode::History(_), _) => "history".to_owned(),
        (Mode::Mirror, None) => "mirror".to_owned(),
        (Mode::Mirror, Some(column)) => format!("mirror by {column}"),
    };
    format!("system {system}, database {database}, {mode}")
}

fn read_mapping(row: &tokio_postgres::Row) -> Result<Mapping, Halt> {
    let text = |index| row.try_get::<_, String>(index).map_err(damaged);
    let state = text(1)?;
    let state = TableState::NAMES.iter().find(|named| named.1 == state);
    let lineage: Vec<_> = serde_json::from_str(&text(2)?).map_err(damaged)?;
    if lineage.is_empty() {
        return Err(damaged("a table has no name"));
    }
    Ok(Mapping {
        oid: Oid(row.try_get(0).map_err(damaged)?),
        state: state
            .ok_or_else(|| damaged("a table has an unknown state"))?
            .0,
        lineage,
        place: (text(3)?, text(4)?),
        columns: serde_json::from_str(&text(5)?).map_err(damaged)?,
        key: serde_json::from_str(&text(6)?).map_err(damaged)?,
        filter: text(7)?,
    })
}

fn damaged(problem: impl std::fmt::Display) -> Halt {
    Halt::stop(
        format!("the target's schema waltee is not as waltee left it: {problem}"),
        "restore it, or drop it and run waltee target recopy for each source",
    )
}
