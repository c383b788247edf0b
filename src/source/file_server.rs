//! Reading the files of a running server.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::time::timeout;
use tokio_postgres::types::ToSql;
use tokio_postgres::{Client, Row};

use crate::store::Spool;
use crate::upstream::Conninfo;
use crate::wal::{Lsn, Timeline, Xid};
use crate::wire::SqlError;

const QUERY_TIMEOUT: Duration = Duration::from_secs(600);

pub struct FileServer(pub Client);

/// How the server stood before any file was read.
pub struct ServerControl {
    pub catalog_version: u32,
    /// The redo point of its last checkpoint or restartpoint.
    pub redo: Lsn,
    pub oldest_running: Xid,
    pub is_in_recovery: bool,
    pub full_page_writes: bool,
}

impl FileServer {
    /// Fails unless the server's WAL is the spool's.
    pub async fn open(server: &Conninfo, spool: &Spool) -> Result<(Self, ServerControl)> {
        let (files, cluster) = (Self(server.sql(None).await?), spool.cluster());
        let query = "SELECT system_identifier, catalog_version_no, redo_lsn::text, timeline_id, \
                pg_snapshot_xmin(pg_current_snapshot())::text, pg_is_in_recovery(), \
                current_setting('full_page_writes')::bool \
            FROM pg_control_system(), pg_control_checkpoint()";
        let row = files.query(query, &[]).await?;
        let system_id = row.try_get::<_, i64>(0)? as u64;
        ensure!(
            system_id == cluster.system_id.0,
            "{server} is cluster {system_id}, not {}",
            cluster.system_id
        );
        let timeline = Timeline(row.try_get::<_, i32>(3)? as u32);
        ensure!(
            spool.history().contains(timeline),
            "{server} is on timeline {timeline}, which is not in the primary's history"
        );
        let control = ServerControl {
            catalog_version: row.try_get::<_, i32>(1)? as u32,
            redo: row.try_get::<_, &str>(2)?.parse()?,
            oldest_running: Xid(row.try_get::<_, &str>(4)?.parse::<u64>()? as u32),
            is_in_recovery: row.try_get(5)?,
            full_page_writes: row.try_get(6)?,
        };
        Ok((files, control))
    }

    /// Returns a part of a file in the data directory, or `None` if that is not there.
    pub async fn read(&self, path: &str, offset: usize, length: usize) -> Result<Option<Vec<u8>>> {
        let query = "SELECT pg_catalog.pg_read_binary_file($1, $2, $3, true)";
        let (offset, length) = (offset as i64, length as i64);
        Ok(self
            .query(query, &[&path, &offset, &length])
            .await?
            .try_get(0)?)
    }

    /// Returns how many parts of `length` bytes it takes to read the relations whose first segments
    /// are at `paths`. It asks for no right but that to read them.
    pub async fn count_parts(
        &self,
        paths: &[String],
        length: usize,
        in_segment: u32,
    ) -> Result<u64> {
        let query = "WITH RECURSIVE part (path, number) AS (SELECT unnest($1::text[]), 0::bigint \
            UNION ALL SELECT path, number + 1 FROM part WHERE pg_catalog.pg_read_binary_file( \
                concat(path, '.' || nullif(number / $3::bigint, 0)), (number % $3 + 1) * $2::bigint - 1, 1, true) <> '') \
            SELECT count(*) FROM part";
        let (length, in_segment) = (length as i64, i64::from(in_segment));
        let row = self.query(query, &[&paths, &length, &in_segment]).await?;
        Ok(row.try_get::<_, i64>(0)?.unsigned_abs())
    }

    /// Returns a position that no page in the server's files is ahead of.
    pub async fn position(&self) -> Result<Lsn> {
        self.lsn("greatest(pg_last_wal_receive_lsn(), pg_last_wal_replay_lsn())")
            .await
    }

    /// Returns a position before which the server has made every change.
    pub async fn replayed(&self) -> Result<Lsn> {
        self.lsn("pg_last_wal_replay_lsn()").await
    }

    async fn lsn(&self, of_standby: &str) -> Result<Lsn> {
        let query = format!(
            "SELECT (CASE WHEN pg_is_in_recovery() THEN {of_standby} ELSE pg_current_wal_flush_lsn() END)::text"
        );
        let row = self.query(&query, &[]).await?;
        Ok(row.try_get::<_, &str>(0)?.parse()?)
    }

    pub async fn query(&self, query: &str, parameters: &[&(dyn ToSql + Sync)]) -> Result<Row> {
        let answer = timeout(QUERY_TIMEOUT, self.0.query_one(query, parameters)).await;
        answer
            .context("the server does not answer")?
            .map_err(SqlError::from_sql)
    }
}
