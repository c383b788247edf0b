//! The rows of `waltee.checks`: each table's last comparison, which the status shows.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::SystemTime;

use tokio_postgres::Row;
use tracing::error;

use super::report::TableOutcome;
use crate::apply::{ApplySession, Params};
use crate::targets::halt::Result;
use crate::targets::postgres::state::{StateOwner, damaged, get};
use crate::targets::worker::Pair;
use crate::targets::{PostgresConfig, TableCheck, Verdict};
use crate::text::one_line;
use crate::wal::Oid;

const COLUMNS: &str =
    "source_oid, name, checked_at, to_jsonb(verdict)::text, source_rows, differences";

pub struct Checks<'a> {
    pair: &'a Pair,
    owner: StateOwner,
    session: ApplySession,
}

impl<'a> Checks<'a> {
    pub async fn open(pair: &'a Pair, config: &PostgresConfig) -> Result<Self> {
        Ok(Self {
            pair,
            owner: StateOwner::of(pair),
            session: ApplySession::open(&config.conninfo).await?,
        })
    }

    /// Forgets the tables that the mirror no longer has.
    pub async fn keep_only(&self, tables: BTreeSet<Oid>) -> Result<()> {
        let sql = "DELETE FROM waltee.checks WHERE target = $1 AND source = $2 AND source_oid <> ALL ($3)";
        self.owner
            .on(&self.session)
            .query(sql, &[&Vec::from_iter(tables.iter().map(|it| it.0))])
            .await?;
        self.pair.status.send_modify(|status| {
            Arc::make_mut(&mut status.checks).retain(|oid, _| tables.contains(oid))
        });
        Ok(())
    }

    /// A difference stands until the table is found equal, or is copied again.
    pub async fn record(&self, table: Oid, outcome: &TableOutcome) -> Result<()> {
        if outcome.verdict == Verdict::Different {
            error!(
                "table {} differs from its source (rows: {})",
                outcome.table.escape_debug(),
                outcome.differences
            );
        }
        let sql = format!(
            "INSERT INTO waltee.checks AS c VALUES ($1, $2, $3, $4, $5, $6, $7, $8) \
            ON CONFLICT (target, source, source_oid) DO UPDATE SET (name, checked_at, verdict, source_rows, differences) \
                = ($4, $5, $6, $7, $8) WHERE c.differences = 0 OR $6 <> 'unknown' RETURNING {COLUMNS}"
        );
        let (rows, differences) = (outcome.rows as i64, outcome.differences as i64);
        let params: &Params = &[
            &table.0,
            &outcome.table,
            &SystemTime::now(),
            &outcome.verdict.to_string(),
            &rows,
            &differences,
        ];
        let recorded = self.owner.on(&self.session).query(&sql, params).await?;
        let recorded = recorded.first().map(check).transpose()?;
        self.pair
            .status
            .send_modify(|status| Arc::make_mut(&mut status.checks).extend(recorded));
        Ok(())
    }
}

/// Shows the stored checks in the status.
pub async fn load(pair: &Pair, session: &ApplySession) -> Result<()> {
    let sql = format!("SELECT {COLUMNS} FROM waltee.checks WHERE target = $1 AND source = $2");
    let rows = StateOwner::of(pair).on(session).query(&sql, &[]).await?;
    let checks = rows.iter().map(check).collect::<Result<_>>()?;
    pair.status
        .send_modify(|status| status.checks = Arc::new(checks));
    Ok(())
}

fn check(row: &Row) -> Result<(Oid, TableCheck)> {
    let count = |index| get::<i64>(row, index).map(i64::unsigned_abs);
    let verdict = serde_json::from_str(get(row, 3)?).map_err(damaged)?;
    let table = one_line(get::<&str>(row, 1)?);
    Ok((
        Oid(get(row, 0)?),
        TableCheck {
            table,
            time: get(row, 2)?,
            verdict,
            rows: count(4)?,
            differences: count(5)?,
        },
    ))
}
