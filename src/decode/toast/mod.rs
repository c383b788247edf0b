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

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashMap;
use tracing::error;

pub use self::files::StoreFiles;
pub use self::fill::{FileSource, PAGES_PER_READ, ToastFill};
pub use self::table::{FillState, Tid, ToastTable};
use super::TableScope;
use crate::catalog::{Catalog, View};
use crate::store::{ValuePlace, ValueReader, disk};
use crate::wal::{Lsn, Oid, RelFile, Xid};

#[derive(Default)]
pub struct ToastStore {
    pub(super) scope: TableScope,
    pub(super) tables: FxHashMap<RelFile, ToastTable>,
    /// By the xid of each open transaction or subtransaction.
    pub(super) open: FxHashMap<Xid, XactValues>,
    pub(super) files: StoreFiles,
    /// By the name of the table.
    pub(super) misses: BTreeMap<String, Miss>,
    /// Whether decoding stops for a value that a [`ToastFill`] may find.
    pub(super) awaits_fill: bool,
    /// Whether values are left out, for lack of disk space.
    pub(super) is_full: bool,
}

/// What one transaction or subtransaction has done with the store.
#[derive(Default)]
pub struct XactValues {
    /// The value whose chunks it is inserting.
    pub partial: Option<PartialValue>,
    /// The values that it has inserted or deleted.
    pub written: Vec<WrittenValue>,
    /// The files that its rows refer to.
    pub referred: BTreeSet<Lsn>,
    /// The tables in which its updates lack values, each with its [`Miss::was_filled`].
    pub misses: BTreeMap<String, bool>,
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
    /// The positions of their first and their last transaction.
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

    /// Whether it needs to see the WAL. It may after it was turned off, until transactions end.
    #[inline]
    pub(super) fn follows_wal(&self) -> bool {
        self.is_on() || !self.open.is_empty()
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
            // Rows that were decoded may still refer to files.
            for open in self.open.values_mut() {
                let referred = std::mem::take(&mut open.referred);
                *open = XactValues {
                    referred,
                    ..XactValues::default()
                };
            }
            self.misses.clear();
        }
    }

    /// Forgets transactions that ended with no record. Their values go when they are pruned.
    pub(super) fn forget_transactions(&mut self, is_dead: impl Fn(Xid) -> bool) {
        self.open.retain(|&xid, _| !is_dead(xid));
    }

    /// Gives up a value that its table may still have, so that an update which needs it brings a fill.
    fn lose(&mut self, file: RelFile, id: Oid) {
        if let Some(table) = self.tables.get_mut(&file) {
            self.files.freed += table.remove(id);
            if table.fill == FillState::Done {
                table.fill = FillState::Unneeded;
            }
        }
    }

    /// Returns a value's chunks, joined. One that is damaged is lost.
    fn read<'a>(
        &mut self,
        reader: &'a mut ValueReader,
        (file, id): (RelFile, Oid),
        place: ValuePlace,
    ) -> disk::Result<Option<&'a [u8]>> {
        match reader.read(place) {
            Err(cause) if cause.is_damage() => {
                error!("{cause}; the value is read from the standby when an update needs it");
                self.lose(file, id);
                Ok(None)
            }
            read => read.map(Some),
        }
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
