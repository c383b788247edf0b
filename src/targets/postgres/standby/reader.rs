//! The connections to the standby.

use std::pin::pin;

use bytes::Bytes;
use futures_util::future::{join_all, try_join_all};
use futures_util::{SinkExt, StreamExt};
use tokio_postgres::Row;
use tokio_postgres::error::SqlState;

use crate::apply::{ApplyError, ApplySession, CachingClient, Params, SETTINGS, SnapshotTable};
use crate::datum::Encoding;
use crate::store::{Progress, SnapshotTaker};
use crate::targets::TargetSource;
use crate::targets::halt::{Halt, Result};
use crate::targets::slot::FeedPosition;
use crate::upstream::Conninfo;
use crate::wal::Lsn;
use crate::wire::SqlError;

/// The classes of SQLSTATE that a table's own rows cause: their values, their size, and damage.
const CAUSED_BY_ROWS: [&str; 4] = ["22", "54", "XX001", "XX002"];

pub struct CopyReader(pub CachingClient);

/// Connections that each take the same snapshot. One that is exported from a standby is not exact.
pub struct CopyReaders(pub Vec<CopyReader>);

impl CopyReader {
    pub async fn open(standby: &Conninfo, database: &str) -> Result<Self> {
        let refused = |error| Halt::waiting(format!("cannot connect to the standby: {error:#}"));
        let reader = Self(CachingClient::new(
            standby.sql(Some(database)).await.map_err(refused)?,
        ));
        reader.script(SETTINGS).await.map(|()| reader)
    }

    pub async fn encoding(&self) -> Result<Encoding> {
        let row = self
            .query_one("SELECT getdatabaseencoding()::text", &[])
            .await?;
        Ok(Encoding::from_name(row.get(0)).unwrap_or(Encoding::UTF8))
    }

    /// See [`SnapshotTable::lock`].
    pub async fn lock(&self, table: &SnapshotTable) -> Result<bool> {
        table.lock(&self.0).await.map_err(standby_failure)
    }

    pub async fn unlock(&self) -> Result<()> {
        SnapshotTable::unlock(&self.0)
            .await
            .map_err(standby_failure)
    }

    /// Adds the rows of `query` to a table at the target. `options` are those of `COPY` at both ends.
    pub async fn copy_into(
        &self,
        target: &ApplySession,
        query: &str,
        table: &str,
        options: &str,
    ) -> Result<()> {
        let out = format!("COPY ({query}) TO STDOUT ({options})");
        let into = format!("COPY {table} FROM STDIN ({options})");
        let mut lines = pin!(self.0.copy_out(&out).await.map_err(standby_failure)?);
        let sink = target.client.copy_in::<_, Bytes>(&into).await;
        let mut sink = pin!(sink.map_err(ApplyError::from)?);
        while let Some(line) = lines.next().await {
            let line = line.map_err(standby_failure)?;
            sink.feed(line).await.map_err(ApplyError::from)?;
        }
        sink.finish().await.map_err(ApplyError::from)?;
        Ok(())
    }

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
        let open = || CopyReader::open(standby, database);
        let mut readers = vec![open().await?];
        let more = join_all((1..most).map(|_| open())).await;
        readers.extend(more.into_iter().flatten());
        Ok(Self(readers))
    }

    /// Takes the snapshot, at `from` or later, and waits until it is known what is withheld there.
    pub async fn snapshot(&mut self, source: &TargetSource, from: Lsn) -> Result<FeedPosition> {
        let failed = |error| Halt::waiting(format!("cannot read the standby: {error:#}"));
        let (timeline, lsn) = source
            .spool
            .exact_snapshot(from, self)
            .await
            .map_err(failed)?;
        source
            .withholding
            .cover_snapshot(lsn)
            .await
            .map_err(failed)?;
        Ok(FeedPosition { timeline, lsn })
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

/// What fails at the standby is tried again later, unless the same rows would make it fail again.
pub fn standby_failure(error: tokio_postgres::Error) -> Halt {
    let state = error.code().cloned();
    let cause = format!(
        "cannot read from the standby: {:#}",
        SqlError::from_sql(error)
    );
    match state {
        Some(SqlState::INSUFFICIENT_PRIVILEGE) => Halt::waiting(format!(
            "{cause}; on the primary, grant pg_read_all_data to the standby's role (and BYPASSRLS for row security)"
        )),
        Some(SqlState::T_R_SERIALIZATION_FAILURE) => {
            Halt::waiting(format!("{cause}; set hot_standby_feedback = on there"))
        }
        Some(state) if CAUSED_BY_ROWS.iter().any(|it| state.code().starts_with(it)) => Halt::stop(
            cause,
            "correct the value at the source or leave its column out, and run waltee target retry",
        ),
        _ => Halt::waiting(cause),
    }
}
