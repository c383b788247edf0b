//! Bringing one range of a table's pages up to the snapshot, in one transaction at the target.
//!
//! A staged row keeps its `ctid` and `xmin`. In one file on one timeline, those two name one
//! version of a row for good. So whichever snapshot a chunk was last read in, comparing them
//! tells exactly which rows to remove and which to fetch, with or without a key.

use std::pin::pin;

use bytes::Bytes;
use futures_util::{SinkExt, StreamExt};
use ring::digest::{Context, SHA256};

use super::listing::CopyPlan;
use super::standby::{CopyReader, standby_failure};
use crate::apply::{ApplyError, ApplySession, Params, list, literal};
use crate::targets::halt::{Halt, Result};

/// The pages in a chunk. It is part of the format of `waltee.chunks`.
pub const PAGES: u64 = 1024;

pub struct CopyChunk<'a> {
    pub plan: &'a CopyPlan,
    /// The row of `waltee.copies`.
    pub copy: i64,
    pub number: i64,
    /// The digest of the row versions that are staged, if any are.
    pub digest: Option<Vec<u8>>,
}

/// Returns the name of a copy's staging table.
pub fn stage(copy: i64) -> String {
    format!("waltee.stage_{copy}")
}

pub async fn create_stage(session: &ApplySession, copy: i64, width: usize) -> Result<()> {
    let columns: String = (0..width).map(|n| format!(", c{n} text")).collect();
    let sql = format!(
        "CREATE TABLE {} (row_id tid, row_xmin text{columns}) WITH (autovacuum_enabled = off)",
        stage(copy)
    );
    Ok(session.script(&sql).await?)
}

pub async fn discard(session: &ApplySession, copy: i64) -> Result<()> {
    let sql = format!(
        "DROP TABLE IF EXISTS {}; DELETE FROM waltee.chunks WHERE copy = {copy}; \
        DELETE FROM waltee.copies WHERE id = {copy}",
        stage(copy)
    );
    Ok(session.script(&sql).await?)
}

impl CopyChunk<'_> {
    pub async fn refresh(&self, standby: &CopyReader, target: &ApplySession) -> Result<()> {
        // Going back to it releases the table's lock, for which replay may be waiting.
        standby.script("SAVEPOINT chunk").await?;
        let (table, condition) = (&self.plan.table, &self.plan.condition);
        let rows = format!("{} AND {condition}", self.range("ctid"));
        let sql = format!(
            "SELECT coalesce(array_agg(ctid), '{{}}')::text, coalesce(array_agg(xmin), '{{}}')::text \
            FROM ONLY {table} WHERE {rows}"
        );
        let versions = standby.query_one(&sql, &[]).await?;
        // That query's lock keeps the columns as they are until the chunk is done.
        self.plan.check_names(standby).await?;
        let (ids, xmins): (&str, &str) = (versions.get(0), versions.get(1));
        let mut digest = Context::new(&SHA256);
        digest.update(ids.as_bytes());
        digest.update(xmins.as_bytes());
        let digest = digest.finish();
        if self.digest.as_deref() != Some(digest.as_ref()) {
            target.script("BEGIN").await?;
            self.record(target, digest.as_ref()).await?;
            let wanted = match self.digest {
                None => rows,
                Some(_) => self.prune(target, ids, xmins).await?,
            };
            self.transfer(standby, target, &wanted).await?;
            target.script("COMMIT").await?;
        }
        standby.script("ROLLBACK TO chunk; RELEASE chunk").await
    }

    /// Fails if a commit of an earlier round has come late, and changed the chunk.
    async fn record(&self, target: &ApplySession, digest: &[u8]) -> Result<()> {
        let sql = "INSERT INTO waltee.chunks AS c VALUES ($1, $2, $3) ON CONFLICT (copy, number) \
            DO UPDATE SET digest = $3 WHERE c.digest = $4 RETURNING 1";
        let params: &Params = &[&self.copy, &self.number, &digest, &self.digest];
        let recorded = target.query(sql, params).await?;
        recorded.first().map(drop).ok_or(Halt::Retry)
    }

    /// Removes the versions that are gone, and returns the condition for those that are missing.
    async fn prune(&self, target: &ApplySession, ids: &str, xmins: &str) -> Result<String> {
        let (stage, range) = (stage(self.copy), self.range("row_id"));
        let sql = format!(
            "WITH present AS (SELECT * FROM unnest($1::text::tid[], $2::text::text[]) v (row_id, row_xmin)),
                staged AS (SELECT row_id, row_xmin FROM {stage} WHERE {range}),
                gone AS (DELETE FROM {stage} WHERE row_id = ANY (ARRAY(
                    SELECT row_id FROM (TABLE staged EXCEPT TABLE present) old)))
            SELECT ARRAY(SELECT row_id FROM (TABLE present EXCEPT TABLE staged) new)::text"
        );
        let missing = target.query_one(&sql, &[&ids, &xmins]).await?;
        Ok(format!("ctid = ANY ({}::tid[])", literal(missing.get(0))))
    }

    async fn transfer(
        &self,
        standby: &CopyReader,
        target: &ApplySession,
        rows: &str,
    ) -> Result<()> {
        let own = ["ctid".to_owned(), "xmin".to_owned()];
        let columns = list(own.into_iter().chain(self.plan.columns.iter().cloned()));
        let table = &self.plan.table;
        let out = format!("COPY (SELECT {columns} FROM ONLY {table} WHERE {rows}) TO STDOUT");
        let into = format!("COPY {} FROM STDIN", stage(self.copy));
        let mut lines = pin!(standby.0.copy_out(&out).await.map_err(standby_failure)?);
        let sink = target.client.copy_in::<_, Bytes>(&into).await;
        let mut sink = pin!(sink.map_err(ApplyError::from)?);
        while let Some(line) = lines.next().await {
            let line = line.map_err(standby_failure)?;
            sink.feed(line).await.map_err(ApplyError::from)?;
        }
        sink.finish().await.map_err(ApplyError::from)?;
        Ok(())
    }

    fn range(&self, column: &str) -> String {
        let page = |chunk: u64| chunk.saturating_mul(PAGES).min(u32::MAX.into());
        let number = self.number.unsigned_abs();
        let (first, end) = (page(number), page(number + 1));
        format!("{column} >= '({first},0)' AND {column} < '({end},0)'")
    }
}
