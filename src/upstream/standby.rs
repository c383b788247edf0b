//! waltee's own sessions on the standby.

use anyhow::{Context, Result};
use tokio_postgres::{Client, SimpleQueryMessage};

use super::ServerError;
use crate::store::{Progress, SnapshotTaker};

/// On success, the client is left in a read-only transaction that has the snapshot.
impl SnapshotTaker for Client {
    async fn progress(&mut self) -> Result<Progress> {
        progress(self, Progress::QUERY).await
    }

    async fn take(&mut self) -> Result<Progress> {
        let begin = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY";
        progress(self, &format!("{begin}; {}", Progress::QUERY)).await
    }

    async fn discard(&mut self) -> Result<()> {
        (self.batch_execute("ROLLBACK").await).map_err(ServerError::from_sql)
    }
}

async fn progress(client: &Client, query: &str) -> Result<Progress> {
    let messages = (client.simple_query(query).await).map_err(ServerError::from_sql)?;
    let answer = messages.iter().find_map(|message| match message {
        SimpleQueryMessage::Row(row) => row.try_get(0).ok()?,
        _ => None,
    });
    Progress::parse(answer.context("the standby did not say how far it has come")?)
}
