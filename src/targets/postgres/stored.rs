//! The format of the schema `waltee` at a target. `docs/targets.md` describes it.

use serde::{Deserialize, Serialize};

use super::details;
use crate::change::stored::DataType;
use crate::stored::stored;
use crate::targets::{PostgresConfig, PostgresMode};
use crate::wal::{Lsn, Oid, SystemId, Xid};

/// The value of `waltee.format.version`.
pub const VERSION: i32 = 1 + MIGRATIONS.len() as i32;

/// A new target gets this, and then each migration.
pub const SCHEMA_V1: &str = "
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

/// The statements that lead to each later version.
pub const MIGRATIONS: [&str; 1] = [concat!("
    ALTER TABLE waltee.tables ADD details jsonb, ADD resume_at pg_lsn;
    CREATE INDEX ON waltee.tables USING gin ((details -> 'placed') jsonb_path_ops) WITH (fastupdate = off);
    CREATE TABLE waltee.checks (
        target text, source text, source_oid oid, name text NOT NULL, checked_at timestamptz NOT NULL,
        verdict text NOT NULL, source_rows bigint NOT NULL, differences bigint NOT NULL,
        PRIMARY KEY (target, source, source_oid));
    CREATE TABLE waltee.gaps (
        target text NOT NULL, source text NOT NULL, skipped_at timestamptz NOT NULL,
        from_lsn pg_lsn NOT NULL, to_lsn pg_lsn NOT NULL, cause text NOT NULL);
", include_str!("large_objects.sql"))];

stored! {
    /// The value of `waltee.tables.details`, as JSON. It is NULL in a row that version 1 wrote.
    struct TableDetails for details::TableDetails {
        placed: Vec<(String, String)>, linked: bool, holds_rows: bool, unique_key: bool,
        types: Vec<(String, DataType)>, retyped: Vec<String>, stop: Option<TableStop>,
    };
    struct TableStop for details::TableStop {
        cause: String, remedy: String, transaction: Option<(Lsn, Xid)>, row: Option<String>,
        is_conflict: bool,
    };
}

/// The value of `waltee.tables.state`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TableState {
    /// Its rows are the source's as of the position.
    Consistent,
    /// Its schema is followed, and its rows wait for a copy.
    Copying,
    /// Its changes cannot be applied, and only its names are followed.
    Stopped,
    /// It was stopped, and takes the changes since then from the log.
    Resuming,
    /// It is not followed. If it is copied again, that goes to the same table.
    Stale,
    Dropped,
}

impl TableState {
    pub fn is_followed(self) -> bool {
        !matches!(self, Self::Stale | Self::Dropped)
    }

    /// Whether its changes are applied.
    pub fn streams(self) -> bool {
        matches!(self, Self::Consistent | Self::Resuming)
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

    /// Returns the cluster, the database and the mode.
    pub fn parts(&self) -> Option<(SystemId, &str, &str)> {
        let (system, rest) = self.0.strip_prefix("system ")?.split_once(", ")?;
        let (database, mode) = rest.split_once(", ")?;
        Some((SystemId(system.parse().ok()?), database, mode))
    }

    pub fn source_column(&self) -> Option<&str> {
        self.parts()?.2.strip_prefix("mirror by ")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::disk::Format;
    use crate::stored::{assert_pinned, pin};

    const FORMAT: Format = Format::new("target-schema", VERSION as u32);
    pin!(details: FORMAT, TableState, DataType, TableDetails);

    #[test]
    fn the_tables_change_only_with_the_version() {
        let all = [SCHEMA_V1]
            .into_iter()
            .chain(MIGRATIONS)
            .collect::<String>();
        assert_pinned(&format!("target-schema-{VERSION}-tables"), &(all + "\n"));
    }

    #[test]
    fn a_basis_gives_its_source_column_whatever_that_is_called() {
        for (mode, column) in [("mirror", None), ("mirror by a, mirror", Some("a, mirror"))] {
            let basis = Basis(format!("system 7, database 5, {mode}"));
            assert_eq!(basis.source_column(), column);
        }
    }
}
