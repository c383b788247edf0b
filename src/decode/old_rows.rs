//! The `old_rows` setting.

use crate::change::Table;
use crate::datum::Encoding;
use crate::names::Pattern;

/// The tables whose updates and deletes carry the whole old row, whatever their replica identity.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum OldRows {
    /// No table: an old row is what the WAL gives.
    #[default]
    Identity,
    All,
    /// The text of each [`Pattern`]. A partitioned table stands for its partitions.
    Of(Vec<String>),
}

impl OldRows {
    pub fn covers(&self, table: &Table, encoding: Encoding) -> bool {
        let names =
            |entry: &String| Pattern::of_stored(entry).matches_table(&table.names(encoding));
        match self {
            Self::Identity => false,
            Self::All => true,
            Self::Of(entries) => entries.iter().any(names),
        }
    }
}
