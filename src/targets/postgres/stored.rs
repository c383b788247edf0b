//! The format of the schema `waltee` at a target. `docs/targets.md` describes it.

use serde::{Deserialize, Serialize};

use crate::targets::{PostgresConfig, PostgresMode};
use crate::wal::{Oid, SystemId};

/// The value of `waltee.format.version`.
pub const VERSION: i32 = 1;

pub const SCHEMA: &str = "
    CREATE TABLE waltee.format (version integer NOT NULL, generation bigint NOT NULL);
    CREATE TABLE waltee.positions (
        target text, source text, basis text NOT NULL, timeline bigint NOT NULL,
        lsn pg_lsn NOT NULL, listed text, overwrite boolean NOT NULL DEFAULT false,
        PRIMARY KEY (target, source)) WITH (fillfactor = 20);
    CREATE TABLE waltee.tables (
        target text, source text, source_oid oid, state text NOT NULL, lineage jsonb NOT NULL,
        schema_name text NOT NULL, table_name text NOT NULL, columns jsonb NOT NULL,
        key jsonb NOT NULL, filter text NOT NULL, PRIMARY KEY (target, source, source_oid));
    CREATE INDEX ON waltee.tables (schema_name, table_name);
    CREATE INDEX ON waltee.tables ((lineage -> 0));
    CREATE TABLE waltee.copies (
        id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, target text NOT NULL,
        source text NOT NULL, source_oid oid NOT NULL, signature text NOT NULL,
        UNIQUE (target, source, source_oid));
    CREATE TABLE waltee.chunks (
        copy bigint REFERENCES waltee.copies, number bigint, digest bytea NOT NULL,
        PRIMARY KEY (copy, number));";

/// The value of `waltee.tables.state`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TableState {
    /// Its rows are the source's as of the position.
    Consistent,
    /// Its schema is followed, and its rows wait for a copy.
    Copying,
    /// It is not followed. If it is copied again, that goes to the same table.
    Stale,
    Dropped,
}

impl TableState {
    pub fn is_followed(self) -> bool {
        matches!(self, Self::Consistent | Self::Copying)
    }
}

/// The value of `waltee.positions.basis`, which says what the position is true of. Its form is
/// `system ID, database OID, MODE`, where the mode is `history`, `mirror` or `mirror by COLUMN`.
#[derive(PartialEq, Eq)]
pub struct Basis(pub String);

impl Basis {
    pub fn new(system: SystemId, database: Oid, config: &PostgresConfig) -> Self {
        let mode = match (&config.mode, &config.source_column) {
            (PostgresMode::History(_), _) => "history".to_owned(),
            (PostgresMode::Mirror, None) => "mirror".to_owned(),
            (PostgresMode::Mirror, Some(column)) => format!("mirror by {column}"),
        };
        Self(format!("system {}, database {database}, {mode}", system.0))
    }

    pub fn source_column(&self) -> Option<&str> {
        self.0.splitn(3, ", ").nth(2)?.strip_prefix("mirror by ")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_basis_gives_its_source_column_whatever_that_is_called() {
        for (mode, column) in [("mirror", None), ("mirror by a, mirror", Some("a, mirror"))] {
            let basis = Basis(format!("system 7, database 5, {mode}"));
            assert_eq!(basis.source_column(), column);
        }
    }
}
