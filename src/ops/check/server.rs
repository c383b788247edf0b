//! Queries to a server that is being checked.

use crate::wire::SqlError;
use std::time::Duration;

use anyhow::{Result, anyhow};
use tokio::time::timeout;
use tokio_postgres::types::ToSql;
use tokio_postgres::{Client, Row};

const QUERY_TIMEOUT: Duration = Duration::from_secs(30);

/// A connection whose queries time out.
pub struct CheckedServer(pub Client);

impl CheckedServer {
    pub async fn rows(&self, query: &str, values: &[&(dyn ToSql + Sync)]) -> Result<Vec<Row>> {
        let silent =
            |_| anyhow!("no answer in {QUERY_TIMEOUT:?}; see what the server is busy with");
        let answer = timeout(QUERY_TIMEOUT, self.0.query(query, values)).await;
        answer.map_err(silent)?.map_err(SqlError::from_sql)
    }

    pub async fn row(&self, query: &str, values: &[&(dyn ToSql + Sync)]) -> Result<Row> {
        let row = self.rows(query, values).await?.pop();
        row.ok_or_else(|| anyhow!("it gave no row where PostgreSQL gives one"))
    }

    /// Evaluates an SQL condition, for which NULL counts as false.
    pub async fn holds(&self, condition: &str, values: &[&(dyn ToSql + Sync)]) -> Result<bool> {
        let query = format!("SELECT coalesce({condition}, false)");
        Ok(self.row(&query, values).await?.try_get(0)?)
    }

    pub async fn system_id(&self) -> Result<u64> {
        let row = self
            .row("SELECT system_identifier FROM pg_control_system()", &[])
            .await?;
        Ok(row.try_get::<_, i64>(0)? as u64)
    }
}
