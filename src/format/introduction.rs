//! What a pgoutput client has been told of each table.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::cache::MAX_TABLES;
use crate::change::Table;
use crate::wal::Oid;

/// The Type and Relation messages that come before the changes to one definition of a table.
pub struct Introduction {
    pub(super) table: Arc<Table>,
    /// The table that changes are sent as: the table itself, or one above it.
    pub(super) target: Oid,
    /// The messages of `target`, and then of the table if that is another.
    pub(super) descriptions: [Vec<Vec<u8>>; 2],
}

/// The last introduction that a client has had of each table, or through one of its partitions.
#[derive(Default)]
pub struct Introduced(FxHashMap<Oid, Arc<Introduction>>);

impl Introduced {
    /// Returns whether the client lacks the introduction, and counts it as sent.
    pub fn insert(&mut self, new: &Arc<Introduction>) -> bool {
        // Each partition describes its root, and they may do so as of different times.
        let (own, target) = (self.0.get(&new.table.oid), self.0.get(&new.target));
        if own.is_some_and(|it| it.table == new.table)
            && target.is_some_and(|it| it.descriptions[0] == new.descriptions[0])
        {
            return false;
        }
        if self.0.len() > MAX_TABLES {
            self.0.clear();
        }
        (self.0).extend([new.table.oid, new.target].map(|oid| (oid, new.clone())));
        true
    }
}
