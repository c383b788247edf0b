//! The `old_rows` setting.

use serde::{Deserialize, Serialize};

use crate::change::Table;

/// The tables whose updates and deletes carry the whole old row, whatever their replica identity.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum OldRows {
    /// None: a row's identity is what the WAL gives.
    #[default]
    Identity,
    All,
    /// `schema.table` or `schema.*`. A partitioned table stands for its partitions.
    Of(Vec<String>),
}

impl OldRows {
    pub fn covers(&self, table: &Table) -> bool {
        let names = |table: &Table, pattern: &String| {
            let rest = pattern
                .as_bytes()
                .strip_prefix(&table.schema[..])
                .and_then(|it| it.strip_prefix(b"."));
            rest.is_some_and(|name| name == b"*" || *name == *table.name)
        };
        let mut lineage = std::iter::successors(Some(table), |table| table.parent.as_deref());
        match self {
            Self::Identity => false,
            Self::All => true,
            Self::Of(patterns) => lineage.any(|table| patterns.iter().any(|it| names(table, it))),
        }
    }
}
