//! The TOAST store: a copy of the values that tables have out of line, for `toast = "fill"`.
//!
//! It goes by a TOAST table's file and a value's OID, and always stands where the decoder does. A
//! row is given references to its values as its record is decoded, and so has them as of then.
//!
//! A value comes with its chunks in the WAL (`follow`), or else from a server's files (`fill`). It
//! goes when its deletion commits, its insertion aborts, its chunks are pruned, or its file is
//! dropped. A rewrite logs every value anew, into a new file. `files` frees the disk space.

mod files;
mod fill;
mod follow;
mod resolve;
mod table;

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

pub use self::files::StoreFiles;
pub use self::fill::{FileSource, PAGES_PER_READ, ToastFill};
pub use self::table::{FillState, Tid, ToastTable};
use super::TableScope;
use crate::catalog::{Catalog, View};
use crate::wal::{Lsn, Oid, RelFile, Xid};

#[derive(Default)]
pub struct ToastStore {
    pub(super) scope: TableScope,
    pub(super) tables: FxHashMap<RelFile, ToastTable>,
    /// The value whose chunks each transaction or subtransaction is inserting.
    pub(super) partial: FxHashMap<Xid, PartialValue>,
    /// The values that each has inserted or deleted.
    pub(super) written: FxHashMap<Xid, Vec<WrittenValue>>,
    pub(super) files: StoreFiles,
    /// By the name of the table.
    pub(super) misses: BTreeMap<String, Miss>,
    /// Whether decoding stops for a value that a [`ToastFill`] may find.
    pub(super) awaits_fill: bool,
}

pub struct PartialValue {
    pub file: RelFile,
    pub id: Oid,
    /// Its last chunk so far, and the size up to there.
    pub tid: Tid,
    pub size: u64,
    /// A rewrite copies it, so no row will take it.
    pub is_copied: bool,
}

pub struct WrittenValue {
    pub file: RelFile,
    pub id: Oid,
    pub tid: Tid,
    pub is_deleted: bool,
}

/// A table's updates that were left with values marked as unchanged.
#[derive(Clone)]
pub struct Miss {
    pub first: Lsn,
    pub last: Lsn,
    /// Whether the TOAST table had been read from a server's files by the first of them.
    pub was_filled: bool,
}

impl Miss {
    pub fn describe(&self, table: &str) -> String {
        let first = self.first;
        format!("from {first} on, some updates of table {table} have values marked as unchanged")
    }
}

impl ToastStore {
    #[inline]
    pub fn is_on(&self) -> bool {
        !matches!(self.scope, TableScope::None)
    }

    /// Returns the number of values, which may be some that await vacuum.
    pub fn value_count(&self) -> usize {
        self.tables.values().map(ToastTable::len).sum()
    }

    pub fn misses(&self) -> &BTreeMap<String, Miss> {
        &self.misses
    }

    /// Returns the files of the TOAST tables that are yet to be read from a server's.
    pub fn unfilled(&self) -> impl Iterator<Item = RelFile> {
        let unfilled = self
            .tables
            .iter()
            .filter(|it| it.1.fill == FillState::Wanted);
        unfilled.map(|it| *it.0)
    }

    /// Drops the tables that a new scope leaves out, and wants the others filled.
    pub(super) fn set_scope(&mut self, scope: &TableScope, catalog: &Catalog) {
        if *scope == self.scope {
            return;
        }
        self.scope.clone_from(scope);
        let mut before = std::mem::take(&mut self.tables);
        for (file, oid) in catalog.toast_tables() {
            if covers(scope, catalog.view(file.db_oid, Xid::INVALID), oid) {
                let mut table = before.remove(&file).unwrap_or_default();
                table.want_filled();
                self.tables.insert(file, table);
            }
        }
        self.files.freed += before.values().map(ToastTable::size).sum::<u64>();
        if !self.is_on() {
            self.forget_transactions(|_| true);
            self.misses.clear();
        }
    }

    /// Forgets transactions that ended with no record. Their values go when they are pruned.
    pub(super) fn forget_transactions(&mut self, is_dead: impl Fn(Xid) -> bool) {
        self.partial.retain(|&xid, _| !is_dead(xid));
        self.written.retain(|&xid, _| !is_dead(xid));
    }

    fn drop_table(&mut self, file: RelFile) {
        self.files.freed += self.tables.remove(&file).map_or(0, |it| it.size());
    }

    fn drop_tables(&mut self, is_dropped: impl Fn(RelFile) -> bool) {
        let dropped = self.tables.extract_if(|&file, _| is_dropped(file));
        self.files.freed += dropped.map(|(_, table)| table.size()).sum::<u64>();
    }
}

/// Whether the values in the TOAST table with this OID are to be kept.
pub fn covers(scope: &TableScope, view: View, toast: Oid) -> bool {
    scope.covers(|| view.toast_owner(toast).unwrap_or_default())
}
