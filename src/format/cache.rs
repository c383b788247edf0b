//! What a format works out once for each definition of a table.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::plugin::Result;
use crate::change::{Table, Transaction};
use crate::wal::Oid;

/// Dropped tables are not announced to every format, so the cache starts afresh at this size.
const MAX_TABLES: usize = 16_384;

pub struct TableCache<T>(FxHashMap<(Oid, Oid), (Arc<Table>, T)>);

impl<T> Default for TableCache<T> {
    fn default() -> Self {
        Self(FxHashMap::default())
    }
}

impl<T> TableCache<T> {
    /// What `make` gave for this definition of the table.
    #[inline]
    pub fn get(
        &mut self,
        txn: &Transaction,
        table: &Arc<Table>,
        make: impl FnOnce() -> Result<T>,
    ) -> Result<&mut T> {
        if self.0.len() > MAX_TABLES {
            self.0.clear();
        }
        match self.0.entry((txn.database.oid, table.oid)) {
            Entry::Occupied(entry) => {
                let (known, made) = entry.into_mut();
                if !Arc::ptr_eq(known, table) {
                    if known != table {
                        *made = make()?;
                    }
                    *known = Arc::clone(table);
                }
                Ok(made)
            }
            Entry::Vacant(entry) => Ok(&mut entry.insert((Arc::clone(table), make()?)).1),
        }
    }
}
