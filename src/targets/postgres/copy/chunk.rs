//! Bringing one range of a table's pages up to the snapshot, in one transaction at the target.
//!
//! A staged row keeps its `ctid` and `xmin`. In one file on one timeline, those two name one
//! version of a row for good. So whichever snapshot a chunk was last read in, comparing them
//! tells exactly which rows to remove and which to fetch, with or without a key.

use std::pin::pin;

use bytes::Bytes;
use futures_util::{SinkExt, StreamExt};
use ring::digest::{Context, SHA256};
use tokio_postgres::Client;

use super::listing::Reading;
use super::round::unread;
use crate::apply::{Session, failure, list, literal};
use crate::targets::Halt;

/// The pages in a chunk. It is part of the format of `waltee.chunks`.
pub const PAGES: u64 = 1024;

pub struct Chunk<'a> {
    pub reading: &'a Reading,
    /// The row of `waltee.copies`.
    pub copy: i64,
    pub number: i64,
    /// Of the versions that are staged, if any are.
    pub digest: Option<Vec<u8>>,
}

pub fn stage(copy: i64) -> String {
    format!("waltee.stage_{copy}")
}

pub async fn create_stage(session: &Session, copy: i64, width: usize) -> Result<(), Halt> {
    let own = ["row_id tid".to_owned(), "row_xmin text".to_owned()];
    let columns = list(
        own.into_iter()
            .chain((0..width).map(|n| format!("c{n} text"))),
    );
    let sql = format!(
        "CREATE TABLE {} ({columns}) WITH (autovacuum_enabled = off)",
        stage(copy)
    );
    session.script(&sql).await
}

pub async fn discard(session: &Session, copy: i64) -> Result<(), Halt> {
    let sql = format!(
        "DROP TABLE IF EXISTS {}; DELETE FROM waltee.chunks WHERE copy = {copy}; \
        DELETE FROM waltee.copies WHERE id = {copy}",
        stage(copy)
    );
    session.script(&sql).await
}

impl Chunk<'_> {
    pub async fn refresh(&self, standby: &Client, target: &Session) -> Result<(), Halt> {
        // Going back to it releases the table's lock, for which replay may be waiting.
        standby
            .batch_execute("SAVEPOINT chunk")
            .await
            .map_err(unread)?;
        let Reading {
            table, condition, ..
        } = self.reading;
        let rows = format!("{} AND {condition}", self.range("ctid"));
        let sql = format!(
            "SELECT coalesce(array_agg(ctid), '{{}}')::text, coalesce(array_agg(xmin), '{{}}')::text \
            FROM ONLY {table} WHERE {rows}"
        );
        let versions = standby.query_one(&sql, &[]).await.map_err(unread)?;
        // That query's lock keeps the columns as they are until the chunk is done.
        self.reading.check_names(standby).await?;
        let (ids, xmins): (&str, &str) = (versions.get(0), versions.get(1));
        let mut digest = Context::new(&SHA256);
        [ids, xmins]
            .iter()
            .for_each(|text| digest.update(text.as_bytes()));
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
        (standby
            .batch_execute("ROLLBACK TO chunk; RELEASE chunk")
            .await)
            .map_err(unread)
    }

    /// Fails if a commit of an earlier round has come late, and changed the chunk.
    async fn record(&self, target: &Session, digest: &[u8]) -> Result<(), Halt> {
        let sql = "INSERT INTO waltee.chunks AS c VALUES ($1, $2, $3) ON CONFLICT (copy, number) \
            DO UPDATE SET digest = $3 WHERE c.digest = $4 RETURNING 1";
        let recorded = target
            .query(sql, &[&self.copy, &self.number, &digest, &self.digest])
            .await?;
        recorded.first().map(drop).ok_or(Halt::Again)
    }

    /// Removes the versions that are gone, and gives the condition for those that are missing.
    async fn prune(&self, target: &Session, ids: &str, xmins: &str) -> Result<String, Halt> {
        let (stage, range) = (stage(self.copy), self.range("row_id"));
        let sql = format!(
            "WITH present AS (SELECT * FROM unnest($1::text::tid[], $2::text::text[]) v (row_id, row_xmin)),
                staged AS (SELECT row_id, row_xmin FROM {stage} WHERE {range}),
                gone AS (DELETE FROM {stage} WHERE row_id = ANY (ARRAY(
                    SELECT row_id FROM (TABLE staged EXCEPT TABLE present) old)))
            SELECT ARRAY(SELECT row_id FROM (TABLE present EXCEPT TABLE staged) new)::text"
        );
        let missing = target.client.query_one(&sql, &[&ids, &xmins]).await;
        Ok(format!(
            "ctid = ANY ({}::tid[])",
            literal(missing.map_err(failure)?.get(0))
        ))
    }

    async fn transfer(&self, standby: &Client, target: &Session, rows: &str) -> Result<(), Halt> {
        let own = ["ctid".to_owned(), "xmin".to_owned()];
        let columns = list(own.into_iter().chain(self.reading.columns.iter().cloned()));
        let out = format!(
            "COPY (SELECT {columns} FROM ONLY {} WHERE {rows}) TO STDOUT",
            self.reading.table
        );
        let into = format!("COPY {} FROM STDIN", stage(self.copy));
        let mut lines = pin!(standby.copy_out(&out).await.map_err(unread)?);
        let mut sink = pin!(
            target
                .client
                .copy_in::<_, Bytes>(&into)
                .await
                .map_err(failure)?
        );
        while let Some(line) = lines.next().await {
            sink.feed(line.map_err(unread)?).await.map_err(failure)?;
        }
        sink.finish().await.map(drop).map_err(failure)
    }

    fn range(&self, column: &str) -> String {
        let page = |chunk: u64| chunk.saturating_mul(PAGES).min(u32::MAX.into());
        let number = self.number.unsigned_abs();
        let (first, end) = (page(number), page(number + 1));
        format!("{column} >= '({first},0)' AND {column} < '({end},0)'")
    }
}
