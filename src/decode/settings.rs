//! The settings that change what is decoded.

use crate::names::{Lineage, Pattern};

/// The default gives what native decoding does.
#[derive(Clone, Debug, Default)]
pub struct DecoderSettings {
    /// These tables' updates and deletes carry the whole old row, whatever their replica identity.
    pub old_rows: TableScope,
    /// These tables' updates carry the out-of-line values that they leave alone.
    pub toast: TableScope,
    pub large_objects: bool,
}

/// The tables that a setting is for.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum TableScope {
    #[default]
    None,
    All,
    /// The text of each [`Pattern`]. A partitioned table stands for its partitions.
    Of(Vec<String>),
}

impl TableScope {
    pub fn of(patterns: &[Pattern]) -> Self {
        Self::Of(patterns.iter().flat_map(Pattern::joined_forms).collect())
    }

    /// `table` is asked for only if its names matter.
    pub fn covers<T: AsRef<Lineage>>(&self, table: impl FnOnce() -> T) -> bool {
        match self {
            Self::None => false,
            Self::All => true,
            Self::Of(entries) => {
                let table = table();
                (entries.iter()).any(|it| Pattern::of_stored(it).matches_table(table.as_ref()))
            }
        }
    }

    /// Returns the patterns as they were typed.
    pub fn patterns(&self) -> Vec<Pattern> {
        let mut patterns: Vec<_> = match self {
            Self::Of(texts) => texts.iter().map(|it| Pattern::of_stored(it)).collect(),
            _ => Vec::new(),
        };
        // An entry with quotes is followed by its text without them.
        patterns.dedup_by(|next, entry| next.text() == entry.to_string());
        patterns
    }
}
