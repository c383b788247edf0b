//! Reading and writing waltee's own tables at the target. They commit with the rows, which is all
//! that makes each change arrive exactly once.

use tokio_postgres::Row;
use tokio_postgres::types::FromSql;

use super::stored::{Basis, MIGRATIONS, SCHEMA_V1, VERSION};
use crate::apply::{ApplySession, BoundStatement, Input, Params};
use crate::targets::PostgresConfig;
use crate::targets::halt::{Halt, Result};
use crate::targets::slot::FeedPosition;
use crate::targets::succession::Succession;
use crate::targets::worker::{Pair, Worker};
use crate::wal::{Lsn, Oid, Timeline};

/// Serialises the creation of shared objects. The number spells "waltee".
pub const CREATION_LOCK: &str = "SELECT pg_advisory_xact_lock(x'77616c746565'::bigint)";
/// The key of the lock that marks the sessions of the target `$1` and the source `$2`.
const OWNER_KEY: &str = "hashtextextended('waltee/' || $1::text || '/' || $2::text, 0)";

/// The target and source that rows of the state tables belong to.
#[derive(Clone, PartialEq, Eq)]
pub struct StateOwner {
    pub target: String,
    pub source: String,
}

/// One owner's rows of the state tables, through one session.
pub struct StateTables<'a> {
    pub owner: &'a StateOwner,
    pub session: &'a ApplySession,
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

/// Connects to the target, and creates or migrates the state tables. It refuses a later version.
pub async fn connect(config: &PostgresConfig) -> Result<ApplySession> {
    let session = ApplySession::open(&config.conninfo).await?;
    let find = "SELECT FROM pg_tables WHERE schemaname = 'waltee' AND tablename = 'format'";
    session.script(&format!("BEGIN; {CREATION_LOCK}")).await?;
    if session.execute(find, &[]).await? == 0 {
        session.create_schema("waltee").await?;
        let create = format!("{SCHEMA_V1} INSERT INTO waltee.format VALUES (1, 0)");
        session.script(&create).await?;
    }
    let versions = session.query("SELECT version FROM waltee.format", &[]);
    let [row] = &versions.await?[..] else {
        return Err(damaged("waltee.format does not have one row"));
    };
    let found: i32 = get(row, 0)?;
    if !(1..=VERSION).contains(&found) {
        let cause = format!(
            "the target's schema waltee has format {found}, and this waltee knows up to {VERSION}"
        );
        let remedy = "run the waltee that wrote it, or a later one";
        return Err(Halt::stop(cause, remedy));
    }
    for (version, migration) in (2..).zip(MIGRATIONS).filter(|it| it.0 > found) {
        session
            .script(&format!(
                "{migration} UPDATE waltee.format SET version = {version}"
            ))
            .await?;
    }
    session.script("COMMIT").await?;
    Ok(session)
}

impl StateOwner {
    pub fn of(pair: &Pair) -> Self {
        let (target, source) = (pair.config.name.clone(), pair.source.name.clone());
        Self { target, source }
    }

    /// Marks a session as this owner's, by a shared advisory lock that nobody waits for.
    pub async fn mark(&self, session: &ApplySession) -> Result<()> {
        let sql = format!("SELECT FROM pg_advisory_lock_shared({OWNER_KEY})");
        self.on(session).query(&sql, &[]).await.map(drop)
    }

    /// Opens another session that is marked as this owner's.
    pub async fn open(&self, config: &PostgresConfig) -> Result<ApplySession> {
        let session = ApplySession::open(&config.conninfo).await?;
        self.mark(&session).await.map(|()| session)
    }

    /// Ends this owner's other sessions. Those of a waltee that was replaced, and is frozen or has
    /// lost its power, would keep their locks and origins, and could yet commit.
    pub async fn end_other_sessions(&self, session: &ApplySession) -> Result<()> {
        let sql = format!(
            "SELECT pg_terminate_backend(pid) FROM pg_locks \
            WHERE locktype = 'advisory' AND objsubid = 1 AND pid <> pg_backend_pid() \
                AND database = (SELECT oid FROM pg_database WHERE datname = current_database()) \
                AND (classid::bigint << 32 | objid::bigint) = {OWNER_KEY}"
        );
        self.on(session).query(&sql, &[]).await.map(drop)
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
            input: Input::Arrays(vec![values.collect()]),
            expected_rows: None,
        }
    }

    /// Like [`Self::advance`], for one table that is catching up. It may have come to need a copy.
    pub fn advance_table(&self, table: Oid, from: Lsn, to: Lsn, generation: i64) -> BoundStatement {
        let sql = "UPDATE waltee.tables SET resume_at = CASE WHEN resume_at IS NOT NULL THEN $1[5]::pg_lsn END \
            WHERE target = ($1::text[])[1] AND source = $1[2] AND source_oid = $1[3]::oid \
            AND coalesce(resume_at = $1[4]::pg_lsn, true) AND (SELECT generation FROM waltee.format) = $1[6]::bigint";
        let (target, source) = (self.target.clone(), self.source.clone());
        let values = [
            target,
            source,
            table.to_string(),
            from.to_string(),
            to.to_string(),
            generation.to_string(),
        ];
        BoundStatement {
            sql: sql.to_owned(),
            input: Input::Arrays(vec![values.into_iter().collect()]),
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
        let mut position = FeedPosition {
            timeline: Timeline(get::<i64>(row, 1)?.try_into().map_err(damaged)?),
            lsn: get::<&str>(row, 2)?.parse().map_err(damaged)?,
        };
        let (stored, basis) = (Basis(get(row, 0)?), Basis(basis));
        if stored != basis {
            position = self
                .rebase(worker, config, [stored, basis], position)
                .await?;
        }
        Ok(PositionRow {
            position,
            listed: get(row, 3)?,
            overwrite: get(row, 4)?,
            generation: get(row, 5)?,
        })
    }

    /// Moves the position from a former cluster to the present one, and records a gap between them.
    async fn rebase(
        &self,
        worker: &Worker,
        config: &PostgresConfig,
        [stored, present]: [Basis; 2],
        from: FeedPosition,
    ) -> Result<FeedPosition> {
        let ancestry = worker.ancestry()?;
        let is_successor = |((system, database, mode), now): &((_, _, _), (_, _, _))| {
            let fits = match (ancestry.find(*system), config.mode.is_mirror()) {
                (Some(_), _) => *database == now.1,
                // A mirror knows tables by their OIDs, so the cluster must look like an upgrade.
                (None, true) => *database == now.1 && from.lsn <= worker.slot.position().lsn,
                (None, false) => true,
            };
            *system != now.0 && *mode == now.2 && fits
        };
        let Some(((system, ..), _)) = stored.parts().zip(present.parts()).filter(is_successor)
        else {
            let (Basis(stored), Basis(present)) = (&stored, &present);
            let cause = format!("the target was filled from \"{stored}\", not from \"{present}\"");
            let remedy = "undo that change, or give the target a new name";
            return Err(Halt::stop(cause, remedy).or_recopy());
        };
        let Succession { position, gap } = worker.succeed(system, from)?;
        let sql = "WITH moved AS (UPDATE waltee.positions SET (basis, timeline, lsn) = ($4, $5, $6::text::pg_lsn) \
                WHERE target = $1 AND source = $2 AND basis = $3 RETURNING lsn) \
            INSERT INTO waltee.gaps SELECT $1, $2, now(), $7::text::pg_lsn, lsn, $8 FROM moved WHERE $8::text IS NOT NULL";
        let timeline = i64::from(position.timeline.0);
        let (to, from) = (position.lsn.to_string(), from.lsn.to_string());
        let params: &Params = &[&stored.0, &present.0, &timeline, &to, &from, &gap];
        self.query(sql, params).await?;
        Ok(position)
    }

    pub async fn set_listed(&self, listed: Option<&str>) -> Result<()> {
        let sql = "UPDATE waltee.positions SET listed = $3, overwrite = overwrite AND $3::text IS NULL \
            WHERE target = $1 AND source = $2";
        self.query(sql, &[&listed]).await.map(drop)
    }
}

pub fn get<'a, T: FromSql<'a>>(row: &'a Row, index: usize) -> Result<T> {
    row.try_get(index).map_err(damaged)
}

pub fn damaged(problem: impl std::fmt::Display) -> Halt {
    let cause = format!("the target's schema waltee is not as waltee left it: {problem}");
    Halt::stop(cause, "restore it from a backup, or drop it and start anew").or_recopy()
}
