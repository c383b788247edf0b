//! A connection that changes are applied on.

use futures_util::future::join_all;
use rustc_hash::FxHashMap;
use tokio_postgres::types::ToSql;
use tokio_postgres::{Client, Row};

use super::Statement;
use crate::targets::Halt;
use crate::upstream::{Conninfo, ServerError};

/// Under these, a server reads and prints values as the change log has them, finds no object by
/// an unqualified name, and hides no row.
pub const SETTINGS: &str = "SET search_path = ''; SET DateStyle = 'ISO, YMD'; \
    SET TimeZone = 'UTC'; SET IntervalStyle = postgres; SET extra_float_digits = 1; \
    SET bytea_output = hex; SET lc_monetary = 'C'; SET xmloption = content; SET array_nulls = on; \
    SET quote_all_identifiers = off; SET row_security = off; SET jit = off; \
    SET statement_timeout = 0; SET idle_in_transaction_session_timeout = 0";

/// What is confirmed must outlive a crash, and a statement must see what has just committed. A
/// generic plan looks each row up by its key, however many there are.
const WRITING: &str = "SET default_transaction_isolation = 'read committed'; \
    SET plan_cache_mode = force_generic_plan; SET tcp_keepalives_idle = 60; \
    SELECT set_config('synchronous_commit', 'local', false) \
    WHERE current_setting('synchronous_commit') = 'off'";

pub const MISSING_ROW: &str = "the row is not at the target";

const MOST_PREPARED: usize = 1000;
const REMEDY: &str = "mend that at the target and run waltee target retry";

pub struct Session {
    pub client: Client,
    prepared: FxHashMap<String, tokio_postgres::Statement>,
}

impl Session {
    /// As for a subscription, ordinary triggers and foreign keys are off if the role may see to it.
    pub async fn open(conninfo: &Conninfo) -> Result<Self, Halt> {
        let client = (conninfo.sql(None).await)
            .map_err(|error| Halt::waiting(format!("cannot connect to the target: {error:#}")))?;
        let prepared = FxHashMap::default();
        let session = Self { client, prepared };
        session.script(&format!("{SETTINGS}; {WRITING}")).await?;
        let optional = [
            "SET session_replication_role = replica",
            "SET client_connection_check_interval = '2s'",
        ];
        join_all(optional.map(|sql| session.client.batch_execute(sql))).await;
        Ok(session)
    }

    pub async fn script(&self, sql: &str) -> Result<(), Halt> {
        self.client.batch_execute(sql).await.map_err(failure)
    }

    pub async fn query(&self, sql: &str, values: &[&(dyn ToSql + Sync)]) -> Result<Vec<Row>, Halt> {
        self.client.query(sql, values).await.map_err(failure)
    }

    /// Runs the statements in order, in one round trip, and tells how many rows each affected.
    pub async fn count(&mut self, statements: &[Statement]) -> Result<Vec<u64>, Halt> {
        if self.prepared.len() > MOST_PREPARED {
            self.prepared.clear();
        }
        for Statement { sql, .. } in statements {
            if !self.prepared.contains_key(sql) {
                let prepared = self.client.prepare(sql).await.map_err(failure)?;
                self.prepared.insert(sql.clone(), prepared);
            }
        }
        let running = (statements.iter())
            .map(|it| self.client.execute_raw(&self.prepared[&it.sql], &it.arrays));
        let outcomes = join_all(running).await;
        outcomes.into_iter().map(|it| it.map_err(failure)).collect()
    }

    /// Like [`Self::count`], but fails unless each affected the rows that it must.
    pub async fn run(&mut self, statements: &[Statement]) -> Result<(), Halt> {
        let counts = self.count(statements).await?;
        (statements.iter().zip(counts)).try_for_each(|(statement, count)| statement.check(count))
    }
}

impl Statement {
    pub fn check(&self, affected: u64) -> Result<(), Halt> {
        match self.rows {
            Some(rows) if affected < rows => Err(Halt::stop(MISSING_ROW, REMEDY)),
            Some(rows) if affected > rows => Err(Halt::stop(
                "several rows at the target have that key",
                REMEDY,
            )),
            _ => Ok(()),
        }
    }
}

/// Sorts an error by what can be done about it.
pub fn failure(error: tokio_postgres::Error) -> Halt {
    let state = error.code().map(|state| state.code().to_owned());
    let error = ServerError::from_sql(error);
    let Some(state) = state else {
        return Halt::waiting(format!("lost the target: {error:#}"));
    };
    // Connections, resources, shutdowns, I/O, a server in recovery, and what is held by others.
    let passing = ["08", "53", "57", "58", "25006", "25P04", "55006", "55P03"];
    if state.starts_with("40") {
        tracing::info!("{error:#} (retrying)");
        Halt::Again
    } else if passing.iter().any(|it| state.starts_with(it)) {
        Halt::waiting(format!("the target says: {error:#}"))
    } else {
        Halt::stop(error, REMEDY)
    }
}
