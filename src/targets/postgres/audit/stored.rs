//! The audit table, and what the schema `waltee` holds about it. `docs/audit.md` describes both.

use serde::{Deserialize, Serialize};

use crate::wal::Oid;

/// The first release had the first [`RELEASED_COLUMNS`] of these. The others may all be NULL.
pub const COLUMNS: [(&str, &str); 16] = [
    ("source", "text"),
    ("lsn", "pg_lsn"),
    ("ordinal", "bigint"),
    ("xid", "bigint"),
    ("committed_at", "timestamptz"),
    ("operation", "text"),
    ("schema_name", "text"),
    ("table_name", "text"),
    ("old_row", "jsonb"),
    ("new_row", "jsonb"),
    ("row_key", "jsonb"),
    ("old_key", "jsonb"),
    ("context", "jsonb"),
    ("detail", "jsonb"),
    ("table_oid", "oid"),
    ("epoch", "bigint"),
];
pub const RELEASED_COLUMNS: usize = 10;

/// The columns of each index. One that begins with a key has only the entries that have that.
pub const INDEXES: [&[&str]; 3] = [
    &["source", "lsn", "ordinal"],
    &["row_key", "source", "table_oid", "committed_at"],
    &["old_key", "source", "table_oid", "committed_at"],
];

/// In a key, a longer value is replaced by its digest, so that any key fits an index.
pub const LONGEST_KEY_VALUE: usize = 256;

/// The first audit table of a database brings these. They belong to version 2 of the schema.
pub const TABLES: &str = "
    CREATE TYPE waltee.history_position AS (epoch bigint, lsn pg_lsn, ordinal bigint);
    CREATE TYPE waltee.history_entry AS (
        source text, table_oid oid, epoch bigint, lsn pg_lsn, ordinal bigint, committed_at timestamptz,
        operation text, old_row jsonb, new_row jsonb, row_key jsonb, old_key jsonb);
    CREATE TABLE waltee.history_trails (
        target text, source text, database text NOT NULL, history_table text,
        system_id text NOT NULL, timeline bigint NOT NULL, lsn pg_lsn NOT NULL,
        complete_until timestamptz, newest timestamptz, disorder interval NOT NULL,
        listed text, writer integer, watched_since timestamptz, table_settings text,
        PRIMARY KEY (target, source)) WITH (fillfactor = 20);
    CREATE TABLE waltee.history_epochs (
        epoch bigint PRIMARY KEY, target text NOT NULL, source text NOT NULL, system_id text NOT NULL,
        undone_from pg_lsn, doubtful tstzrange);
    CREATE INDEX ON waltee.history_epochs (target, source) WHERE doubtful IS NOT NULL;
    CREATE TABLE waltee.history_tables (
        target text, source text, number bigint, table_oid oid NOT NULL,
        epoch bigint NOT NULL, lsn pg_lsn NOT NULL, ordinal bigint NOT NULL, since timestamptz NOT NULL,
        begins text, schema_name text NOT NULL, table_name text NOT NULL, parent oid,
        partitioned boolean NOT NULL, state text NOT NULL, knowledge text NOT NULL, cause text,
        baseline_due boolean NOT NULL, columns jsonb, last_column integer NOT NULL, key jsonb NOT NULL,
        shared_key boolean NOT NULL, unidentified boolean NOT NULL, lacks_changes boolean NOT NULL,
        filter text NOT NULL, PRIMARY KEY (target, source, number));
    CREATE INDEX ON waltee.history_tables (target, source, table_oid, number);
    CREATE INDEX ON waltee.history_tables (target, source, (schema_name || '.' || table_name));
    CREATE INDEX ON waltee.history_tables (target, source, parent) WHERE parent IS NOT NULL;";

/// A row of `waltee.history_tables`, without its place in the trail: one version of a source's table.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TrailTable {
    pub table_oid: Oid,
    pub schema_name: String,
    pub table_name: String,
    /// [`Oid::INVALID`] stands for a parent that the trail does not know yet.
    pub parent: Option<Oid>,
    pub partitioned: bool,
    pub state: Presence,
    pub knowledge: Knowledge,
    /// Why its rows are not all known.
    pub cause: Option<String>,
    pub baseline_due: bool,
    /// `None` until a row or a baseline tells them, and for a partitioned table.
    pub columns: Option<Vec<TrailColumn>>,
    pub last_column: u32,
    /// The ids of the key's columns, in ascending order.
    pub key: Vec<u32>,
    /// Whether two rows may have the same key within a transaction.
    pub shared_key: bool,
    /// Whether it has had an update or a delete that did not tell its row.
    pub unidentified: bool,
    /// Whether the target's filter leaves out some changes to rows that it records.
    pub lacks_changes: bool,
    /// The settings under which it is recorded.
    pub filter: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TrailColumn {
    /// It stays the same through renames, and no other column of the table ever has it.
    pub id: u32,
    pub name: String,
    /// Its type, if that is built in.
    pub declared_type: Option<String>,
    /// What it reads as in the rows that are older than it.
    pub existing_value: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Presence {
    #[default]
    Followed,
    /// It is out of scope, or not logged.
    Unfollowed,
    Dropped,
}

/// What the trail knows of a table's rows, or of a partitioned table's partitions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Knowledge {
    Complete,
    /// It has every change from here on, so a row that has none is as the next baseline finds it.
    #[default]
    Changes,
    /// It has only the rows that were written whole since.
    Writes,
}

/// The value of `begins`: why no entry before this version bears on a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Beginning {
    /// It was created or truncated.
    Empty,
    Baseline,
    Unknown,
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::disk::Format;
    use crate::stored::{assert_pinned, pin};
    use crate::targets::postgres::stored::VERSION;

    const FORMAT: Format = Format::new("target-schema", VERSION as u32);
    pin!(trail: FORMAT, Presence, Knowledge, Beginning, TrailTable);

    #[test]
    fn the_tables_change_only_with_the_version() {
        let all = format!("{COLUMNS:?}\n{LONGEST_KEY_VALUE}{TABLES}\n");
        assert_pinned(&format!("target-schema-{VERSION}-history"), &all);
    }
}
