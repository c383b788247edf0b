//! A connection that plans each of its queries once.

use std::ops::{Deref, DerefMut};

use parking_lot::{Mutex, MutexGuard};
use rustc_hash::FxHashMap;
use tokio_postgres::types::ToSql;
use tokio_postgres::{Client, Error, Row, Statement};

const MAX_PREPARED: usize = 1000;

pub type Params<'a> = [&'a (dyn ToSql + Sync)];

/// Planning a query on the catalog takes far longer than running it.
pub struct CachingClient {
    client: Client,
    prepared: Mutex<FxHashMap<String, Statement>>,
}

impl CachingClient {
    pub fn new(client: Client) -> Self {
        Self {
            client,
            prepared: Mutex::default(),
        }
    }

    pub async fn prepare(&self, sql: &str) -> Result<Statement, Error> {
        if let Some(statement) = self.prepared().get(sql) {
            return Ok(statement.clone());
        }
        let statement = self.client.prepare(sql).await?;
        let mut prepared = self.prepared();
        if prepared.len() >= MAX_PREPARED {
            prepared.clear();
        }
        prepared.insert(sql.to_owned(), statement.clone());
        Ok(statement)
    }

    pub async fn query(&self, sql: &str, params: &Params<'_>) -> Result<Vec<Row>, Error> {
        self.client
            .query(&self.statement(sql, params).await?, params)
            .await
    }

    pub async fn query_one(&self, sql: &str, params: &Params<'_>) -> Result<Row, Error> {
        self.client
            .query_one(&self.statement(sql, params).await?, params)
            .await
    }

    pub async fn execute(&self, sql: &str, params: &Params<'_>) -> Result<u64, Error> {
        self.client
            .execute(&self.statement(sql, params).await?, params)
            .await
    }

    /// A statement without parameters is seldom run twice, and is not kept.
    async fn statement(&self, sql: &str, params: &Params<'_>) -> Result<Statement, Error> {
        match params {
            [] => self.client.prepare(sql).await,
            _ => self.prepare(sql).await,
        }
    }

    fn prepared(&self) -> MutexGuard<'_, FxHashMap<String, Statement>> {
        self.prepared.lock()
    }
}

impl Deref for CachingClient {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

impl DerefMut for CachingClient {
    fn deref_mut(&mut self) -> &mut Client {
        &mut self.client
    }
}
