//! Reading a table in a snapshot that DDL may have overtaken.
//!
//! A query goes by today's names and files, whatever its snapshot. So it gives the snapshot's rows
//! only while it holds a lock under which those are found unchanged.

use tokio_postgres::error::SqlState;
use tokio_postgres::{Client, Error};

use super::Params;
use crate::wal::Oid;

/// The tables show the snapshot's catalog, and the functions today's.
const IS_UNCHANGED: &str = "SELECT FROM pg_class c WHERE c.oid = $1 AND to_regclass($2) = c.oid
    AND NOT EXISTS (SELECT FROM pg_class p WHERE p.relfilenode <> pg_relation_filenode(p.oid)
        AND p.oid = ANY (ARRAY(SELECT relid::oid FROM pg_partition_tree(c.oid) WHERE c.relkind = 'p') || c.oid))
    AND NOT EXISTS (SELECT FROM pg_attribute WHERE attrelid = c.oid AND attname = ANY ($3::text[]) AND attname::text
        IS DISTINCT FROM (pg_identify_object_as_address('pg_class'::regclass, c.oid, attnum)).object_names[3])";

const UNLOCK: &str = "ROLLBACK TO reading; RELEASE reading";

/// A table as the snapshot has it.
#[derive(Clone)]
pub struct SnapshotTable {
    pub oid: u32,
    /// Its qualified name, quoted.
    pub name: String,
    /// The columns that are used.
    pub columns: Vec<String>,
}

impl SnapshotTable {
    pub fn of_large_objects() -> Self {
        Self {
            oid: Oid::LARGE_OBJECT_RELATION.0,
            name: "pg_catalog.pg_largeobject".into(),
            columns: Vec::new(),
        }
    }

    /// Returns `false`, and holds no lock, if DDL has overtaken the snapshot.
    pub async fn lock(&self, client: &Client) -> Result<bool, Error> {
        let gone = [
            SqlState::UNDEFINED_TABLE,
            SqlState::INVALID_SCHEMA_NAME,
            SqlState::WRONG_OBJECT_TYPE,
            SqlState::FEATURE_NOT_SUPPORTED,
        ];
        let lock = format!(
            "SAVEPOINT reading; SELECT FROM ONLY {} WHERE false",
            self.name
        );
        let params: &Params = &[&self.oid, &self.name, &self.columns];
        let is_unchanged = match client.batch_execute(&lock).await {
            Ok(()) => client.execute(IS_UNCHANGED, params).await? == 1,
            Err(error) if error.code().is_some_and(|it| gone.contains(it)) => false,
            Err(error) => return Err(error),
        };
        if !is_unchanged {
            Self::unlock(client).await?;
        }
        Ok(is_unchanged)
    }

    /// Releases the lock, for which DDL or a standby's replay may be waiting.
    pub async fn unlock(client: &Client) -> Result<(), Error> {
        client.batch_execute(UNLOCK).await
    }
}
