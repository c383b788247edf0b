//! Bringing one range of a table's pages up to the snapshot, in one transaction at the target.
//!
//! A staged row keeps its `ctid` and `xmin`. In one file on one timeline, those two name one
//! version of a row for good. So whichever snapshot a chunk was last read in, comparing them
//! tells exactly which rows to remove and which to fetch, with or without a key.

use ring::digest::{Context, SHA256};

use crate::apply::{ApplySession, Params, literal};
use crate::datum::Encoding;
use crate::targets::halt::{Halt, Result};
use crate::targets::postgres::stage::Stage;
use crate::targets::postgres::standby::{CopyPlan, CopyReader};

/// The pages in a chunk. It is part of the format of `waltee.chunks`.
pub const PAGES: u64 = 1024;

/// A chunk is read by its pages, in their order.
const BY_PAGES: &str =
    "SET LOCAL enable_seqscan = off; SET LOCAL max_parallel_workers_per_gather = 0";

pub struct CopyChunk<'a> {
    pub plan: &'a CopyPlan,
    /// Its number is that of the row of `waltee.copies`.
    pub stage: Stage,
    pub number: i64,
    /// The digest of the row versions that are staged, if any are.
    pub digest: Option<Vec<u8>>,
}

pub async fn discard(session: &ApplySession, stage @ Stage(copy): Stage) -> Result<()> {
    let sql = format!(
        "DROP TABLE IF EXISTS {stage}; DELETE FROM waltee.chunks WHERE copy = {copy}; \
        DELETE FROM waltee.copies WHERE id = {copy}"
    );
    Ok(session.script(&sql).await?)
}

impl CopyChunk<'_> {
    /// Returns `false` if DDL has overtaken the snapshot.
    pub async fn refresh(
        &self,
        standby: &CopyReader,
        target: &ApplySession,
        encoding: Encoding,
    ) -> Result<bool> {
        if !standby.lock(&self.plan.table).await? {
            return Ok(false);
        }
        standby.script(BY_PAGES).await?;
        let rows = self.range("ctid");
        let sql = format!(
            "SELECT coalesce(array_agg(ctid), '{{}}')::text, coalesce(array_agg(xmin), '{{}}')::text \
            FROM {} AND {rows}",
            self.plan.rows()
        );
        let versions = standby.query_one(&sql, &[]).await?;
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
            self.stage
                .fill(standby, target, self.plan, &wanted, encoding)
                .await?;
            target.script("COMMIT").await?;
        }
        standby.unlock().await.map(|()| true)
    }

    /// Fails if a commit of an earlier round has come late, and changed the chunk.
    async fn record(&self, target: &ApplySession, digest: &[u8]) -> Result<()> {
        let sql = "INSERT INTO waltee.chunks AS c VALUES ($1, $2, $3) ON CONFLICT (copy, number) \
            DO UPDATE SET digest = $3 WHERE c.digest = $4 RETURNING 1";
        let params: &Params = &[&self.stage.0, &self.number, &digest, &self.digest];
        let recorded = target.query(sql, params).await?;
        recorded.first().map(drop).ok_or(Halt::Retry)
    }

    /// Removes the versions that are gone, and returns the condition for those that are missing.
    async fn prune(&self, target: &ApplySession, ids: &str, xmins: &str) -> Result<String> {
        let (stage, range) = (self.stage, self.range("row_id"));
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

    fn range(&self, column: &str) -> String {
        let page = |chunk: u64| chunk.saturating_mul(PAGES).min(u32::MAX.into());
        let number = self.number.unsigned_abs();
        let (first, end) = (page(number), page(number + 1));
        format!("{column} >= '({first},0)' AND {column} < '({end},0)'")
    }
}
