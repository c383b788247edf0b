//! A connection that changes are applied on.

use std::pin::pin;

use futures_util::SinkExt;
use futures_util::future::join_all;
use tokio_postgres::{Row, Statement};

use super::error::{ApplyError, Result};
use super::{BoundStatement, CachingClient, Input, Params, quote};
use crate::datum::Encoding;
use crate::names::QualifiedName;
use crate::upstream::Conninfo;

/// Under these, a server reads and prints values as the change log has them, finds no object by
/// an unqualified name, and hides no row.
pub const SETTINGS: &str = "SET search_path = ''; SET DateStyle = 'ISO, YMD'; \
    SET TimeZone = 'UTC'; SET IntervalStyle = postgres; SET extra_float_digits = 1; \
    SET bytea_output = hex; SET lc_monetary = 'C'; SET xmloption = content; SET array_nulls = on; \
    SET quote_all_identifiers = off; SET row_security = off; SET jit = off; \
    SET statement_timeout = 0; SET idle_in_transaction_session_timeout = 0";

/// Commits must be durable before they are confirmed, and a statement must see what has just
/// committed. A generic plan looks each row up by its key, however many there are.
const WRITING: &str = "SET default_transaction_isolation = 'read committed'; \
    SET plan_cache_mode = force_generic_plan; SET tcp_keepalives_idle = 60; \
    SELECT set_config('synchronous_commit', 'local', false) \
    WHERE current_setting('synchronous_commit') = 'off'";

const LOCK_SHARE: &str = "SELECT current_setting('max_locks_per_transaction')::bigint * (
    current_setting('max_connections')::bigint + current_setting('max_prepared_transactions')::bigint) / 4";

/// A server closes the connection at a message of `PQ_LARGE_MESSAGE_LIMIT`, which is a little more.
const MAX_STATEMENT: usize = (1 << 30) - (1 << 20);

/// A server starts on the rows of a message once it has all of it.
const COPY_MESSAGE: usize = 128 << 10;

pub struct ApplySession {
    pub client: CachingClient,
}

impl ApplySession {
    /// As for a subscription, ordinary triggers and foreign keys are off if the role may set that.
    pub async fn open(conninfo: &Conninfo) -> Result<Self> {
        let client = conninfo.sql(None).await.map_err(|error| {
            ApplyError::Unavailable(format!("cannot connect to the target: {error:#}"))
        })?;
        let session = Self {
            client: CachingClient::new(client),
        };
        session.script(&format!("{SETTINGS}; {WRITING}")).await?;
        let optional = [
            "SET session_replication_role = replica",
            "SET client_connection_check_interval = '2s'",
        ];
        join_all(optional.map(|sql| session.client.batch_execute(sql))).await;
        Ok(session)
    }

    pub async fn script(&self, sql: &str) -> Result<()> {
        Ok(self.client.batch_execute(sql).await?)
    }

    pub async fn query(&self, sql: &str, params: &Params<'_>) -> Result<Vec<Row>> {
        Ok(self.client.query(sql, params).await?)
    }

    pub async fn query_one(&self, sql: &str, params: &Params<'_>) -> Result<Row> {
        Ok(self.client.query_one(sql, params).await?)
    }

    /// Returns the first column of each row, which must be `text`.
    pub async fn texts(&self, sql: &str, params: &Params<'_>) -> Result<Vec<String>> {
        let rows = self.query(sql, params).await?;
        rows.iter().map(|row| Ok(row.try_get(0)?)).collect()
    }

    /// Returns how many rows the statement affected or selected.
    pub async fn execute(&self, sql: &str, params: &Params<'_>) -> Result<u64> {
        Ok(self.client.execute(sql, params).await?)
    }

    /// Runs the statements in order, in one round trip, and returns how many rows each affected.
    pub async fn run_unchecked(&self, statements: &[BoundStatement]) -> Result<Vec<u64>> {
        if statements.iter().any(|it| it.size() > MAX_STATEMENT) {
            let cause = "the change takes 1 GiB as text, which no statement can hold";
            return Err(ApplyError::Rejected(cause.into()));
        }
        let mut prepared = Vec::with_capacity(statements.len());
        for BoundStatement { sql, .. } in statements {
            prepared.push(self.client.prepare(sql).await?);
        }
        let running =
            (statements.iter().zip(&prepared)).map(|(it, prepared)| self.send(prepared, &it.input));
        join_all(running).await.into_iter().collect()
    }

    /// The statement is queued by the first poll.
    async fn send(&self, statement: &Statement, input: &Input) -> Result<u64> {
        match input {
            Input::Arrays(arrays) => Ok(self.client.execute_raw(statement, arrays).await?),
            Input::Copy(data) => {
                let mut sink = pin!(self.client.copy_in(statement).await?);
                for start in (0..data.len()).step_by(COPY_MESSAGE) {
                    sink.feed(data.slice(start..data.len().min(start + COPY_MESSAGE)))
                        .await?;
                }
                Ok(sink.finish().await?)
            }
        }
    }

    /// Like [`Self::run_unchecked`], but fails unless each affected the rows that it must.
    pub async fn run(&self, statements: &[BoundStatement]) -> Result<()> {
        let counts = self.run_unchecked(statements).await?;
        (statements.iter().zip(counts)).try_for_each(|(statement, count)| statement.check(count))
    }

    /// Returns how many locks one source's transactions may hold: a quarter of the server's lock table.
    pub async fn lock_share(&self) -> Result<usize> {
        let share: i64 = self.query_one(LOCK_SHARE, &[]).await?.get(0);
        Ok(share.try_into().unwrap_or_default())
    }

    pub async fn encoding(&self) -> Result<Encoding> {
        let row = self
            .query_one("SELECT getdatabaseencoding()::text", &[])
            .await?;
        Ok(Encoding::from_name(row.get(0)).unwrap_or(Encoding::UTF8))
    }

    pub async fn materialized_views(&self) -> Result<Vec<QualifiedName>> {
        let rows = self
            .query(
                "SELECT schemaname::text, matviewname::text FROM pg_matviews",
                &[],
            )
            .await?;
        Ok(rows.iter().map(|row| (row.get(0), row.get(1))).collect())
    }

    pub async fn has_schema(&self, name: &str) -> Result<bool> {
        let find = "SELECT FROM pg_namespace WHERE nspname = $1";
        Ok(self.execute(find, &[&name]).await? > 0)
    }

    /// `IF NOT EXISTS` would need the right to create a schema even where this one exists.
    pub async fn create_schema(&self, name: &str) -> Result<()> {
        match self.has_schema(name).await? {
            false => self.script(&format!("CREATE SCHEMA {}", quote(name))).await,
            true => Ok(()),
        }
    }
}
