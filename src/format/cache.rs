//! What a format works out once for each definition of a table.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::errors::Result;
use crate::change::{Table, Transaction};
use crate::wal::Oid;

/// Dropped tables are not announced to every format, so the cache starts afresh at this size.
pub(super) const MAX_TABLES: usize = 16_384;
const HINTS: usize = 64;

pub struct TableCache<T> {
    /// The index in `entries` of each database and table.
    indexes: FxHashMap<(Oid, Oid), usize>,
    entries: Vec<(Arc<Table>, T)>,
    /// The index last used for a table whose OID has the same low bits. Most rows need no other lookup.
    hints: [usize; HINTS],
}

impl<T> Default for TableCache<T> {
    fn default() -> Self {
        Self {
            indexes: FxHashMap::default(),
            entries: Vec::new(),
            hints: [0; HINTS],
        }
    }
}

impl<T> TableCache<T> {
    /// Returns what `make` gave for this definition of the table.
    #[inline(always)]
    pub fn get(
        &mut self,
        txn: &Transaction,
        table: &Arc<Table>,
        make: impl FnOnce() -> Result<T>,
    ) -> Result<&mut T> {
        let hint = table.oid.0 as usize % HINTS;
        let is_hinted = |(known, _): &(_, T)| Arc::ptr_eq(known, table);
        if !self.entries.get(self.hints[hint]).is_some_and(is_hinted) {
            self.hints[hint] = self.find(txn, table, make)?;
        }
        Ok(&mut self.entries[self.hints[hint]].1)
    }

    #[inline(never)]
    fn find(
        &mut self,
        txn: &Transaction,
        table: &Arc<Table>,
        make: impl FnOnce() -> Result<T>,
    ) -> Result<usize> {
        let key = (txn.database.oid, table.oid);
        if let Some(&index) = self.indexes.get(&key) {
            let (known, made) = &mut self.entries[index];
            if !Arc::ptr_eq(known, table) {
                if known != table {
                    *made = make()?;
                }
                *known = Arc::clone(table);
            }
            return Ok(index);
        }
        if self.entries.len() > MAX_TABLES {
            *self = Self::default();
        }
        self.entries.push((Arc::clone(table), make()?));
        self.indexes.insert(key, self.entries.len() - 1);
        Ok(self.entries.len() - 1)
    }
}
