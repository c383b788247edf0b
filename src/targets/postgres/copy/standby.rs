//! The connections that a copy reads from.

use futures_util::future::{join_all, try_join_all};
use tokio_postgres::error::SqlState;
use tokio_postgres::{Client, Row};

use crate::apply::{Params, SETTINGS};
use crate::store::{Progress, SnapshotTaker};
use crate::targets::halt::{Halt, Result};
use crate::upstream::Conninfo;
use crate::wal::Lsn;
use crate::wire::SqlError;

/// A chunk is read by its pages, in their order.
const READING: &str = "SET enable_seqscan = off; SET max_parallel_workers_per_gather = 0";

pub struct CopyReader(pub Client);

/// Connections that each take the same snapshot. One that is exported from a standby is not exact.
pub struct CopyReaders(pub Vec<CopyReader>);

impl CopyReader {
    pub async fn script(&self, sql: &str) -> Result<()> {
        self.0.batch_execute(sql).await.map_err(standby_failure)
    }

    pub async fn query(&self, sql: &str, params: &Params<'_>) -> Result<Vec<Row>> {
        self.0.query(sql, params).await.map_err(standby_failure)
    }

    pub async fn query_one(&self, sql: &str, params: &Params<'_>) -> Result<Row> {
        self.0.query_one(sql, params).await.map_err(standby_failure)
    }
}

impl CopyReaders {
    /// Opens as many connections as the standby gives, up to `most`, and at least one.
    pub async fn open(standby: &Conninfo, database: &str, most: usize) -> Result<Self> {
        let refused = |error| Halt::waiting(format!("cannot connect to the standby: {error:#}"));
        let open = async || -> Result<_> {
            let reader = CopyReader(standby.sql(Some(database)).await.map_err(refused)?);
            reader.script(&format!("{SETTINGS}; {READING}")).await?;
            Ok(reader)
        };
        let mut readers = vec![open().await?];
        let more = join_all((1..most).map(|_| open())).await;
        readers.extend(more.into_iter().flatten());
        Ok(Self(readers))
    }
}

impl SnapshotTaker for CopyReaders {
    async fn progress(&mut self) -> anyhow::Result<Progress> {
        self.0[0].0.progress().await
    }

    /// Progress only grows, so the furthest is as of a moment after all the snapshots.
    async fn take(&mut self) -> anyhow::Result<Progress> {
        let taking: Vec<_> = self.0.iter_mut().map(|it| it.0.take()).collect();
        let all = try_join_all(taking).await?;
        let furthest = |part: fn(&Progress) -> Lsn| all.iter().map(part).max().unwrap_or_default();
        Ok(Progress {
            received: furthest(|it| it.received),
            replayed: furthest(|it| it.replayed),
        })
    }

    async fn discard(&mut self) -> anyhow::Result<()> {
        let discarding: Vec<_> = self.0.iter_mut().map(|it| it.0.discard()).collect();
        try_join_all(discarding).await.map(drop)
    }
}

/// Whatever fails at the standby is tried again in the next round, with the chunks kept.
pub fn standby_failure(error: tokio_postgres::Error) -> Halt {
    let remedy = match error.code() {
        Some(&SqlState::INSUFFICIENT_PRIVILEGE) => {
            "; on the primary, grant pg_read_all_data to the standby's role (and BYPASSRLS for row security)"
        }
        Some(&SqlState::T_R_SERIALIZATION_FAILURE) => "; set hot_standby_feedback = on there",
        _ => "",
    };
    let error = SqlError::from_sql(error);
    Halt::waiting(format!("cannot copy from the standby: {error:#}{remedy}"))
}
