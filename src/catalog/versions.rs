//! Catalog rows by key: the committed version, and those of transactions that are still open.
//!
//! Rows change in WAL order. A transaction sees its own changes from their records on, and
//! everyone else does from its commit record. That needs no command ids: PostgreSQL never writes
//! a row under a definition that the same transaction has already replaced.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use rustc_hash::{FxHashMap, FxHashSet};

use super::history::History;
use super::keys::{IndexId, RowKey};
use super::tuple::Tuple;
use crate::wal::{Lsn, Oid, XactRecord, Xid};

/// The transaction or subtransaction that writes a record, and the top-level one around it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Writer {
    pub xid: Xid,
    pub top: Xid,
}

impl Writer {
    pub const NONE: Self = Self {
        xid: Xid::INVALID,
        top: Xid::INVALID,
    };
}

#[derive(Clone)]
pub struct Version {
    /// An entry of a secondary index has no tuple.
    pub tuple: Option<Tuple>,
    /// This is `None` once the insert has committed.
    pub inserter: Option<Writer>,
    pub deleter: Option<Writer>,
}

/// Whose open changes a lookup sees, beside the committed rows.
#[derive(Clone, Copy)]
pub enum Viewer<'a> {
    /// Those of this top-level transaction and its subtransactions, or none if it is invalid.
    Xact(Xid),
    /// Everyone's. This is right only for what takes an `AccessExclusiveLock` to change.
    All,
    /// None, for a writer whose top-level transaction is not known. The flag is set if a row that
    /// was looked at has an open change, and so may be another to that writer.
    Untied(&'a Cell<bool>),
    /// Those of a transaction that is ending, as all stood before the record at this LSN.
    Past(Lsn, &'a XactRecord<'a>),
}

impl From<Xid> for Viewer<'_> {
    fn from(top: Xid) -> Self {
        Self::Xact(top)
    }
}

impl Viewer<'_> {
    #[inline]
    fn sees(self, writer: Writer) -> bool {
        match self {
            Self::Xact(top) => writer.top == top,
            Self::All => true,
            Self::Untied(undecided) => {
                undecided.set(true);
                false
            }
            Self::Past(_, xact) => xact.includes(writer.xid),
        }
    }
}

/// Rows by their [`packed`] keys, each with its oldest version first.
pub type RowIndex = BTreeMap<u64, Vec<Version>>;

#[derive(Default)]
pub struct Versions {
    pub indexes: FxHashMap<(Oid, IndexId), RowIndex>,
    /// The keys that each open transaction or subtransaction has written.
    pub written: FxHashMap<Xid, Vec<RowKey>>,
    pub history: History<RowKey, Vec<Version>>,
}

impl Versions {
    /// Returns the rows whose keys have their `first` in a range, each with its key's `second`.
    pub fn visible<'a>(
        &'a self,
        (database, index): (Oid, IndexId),
        first: RangeInclusive<u32>,
        viewer: Viewer<'a>,
    ) -> impl Iterator<Item = (u32, Option<&'a Tuple>)> {
        let range = packed(*first.start(), 0)..=packed(*first.end(), u32::MAX);
        let rows = self
            .indexes
            .get(&(database, index))
            .map(|rows| rows.range(range));
        let mut present = rows
            .unwrap_or_default()
            .map(|(&key, versions)| (key, versions));
        let mut past = BTreeMap::new();
        if let Viewer::Past(lsn, _) = viewer {
            let key = |first, second| RowKey {
                database,
                index,
                first,
                second,
            };
            let keys = key(*first.start(), 0)..=key(*first.end(), u32::MAX);
            let changed = self.history.as_of(keys, lsn);
            past.extend(&mut present);
            past.extend(changed.map(|(key, versions)| (packed(key.first, key.second), versions)));
        }
        let sees = move |writer| viewer.sees(writer);
        present.chain(past).filter_map(move |(key, versions)| {
            let is_visible =
                |it: &&Version| it.inserter.is_none_or(sees) && !it.deleter.is_some_and(sees);
            Some((
                key as u32,
                versions.iter().rev().find(is_visible)?.tuple.as_ref(),
            ))
        })
    }

    /// Forgets the earlier states that no LSN in `needed` can see.
    pub fn trim_history(&mut self, needed: &[RangeInclusive<Lsn>]) {
        let is_absent = |key| find(&self.indexes, key).is_none_or(Vec::is_empty);
        (self.history).trim(needed, |key, versions| {
            versions.is_empty() && is_absent(key)
        });
    }

    /// Adds a version of a row under its primary and secondary key.
    pub fn insert(
        &mut self,
        (primary, secondary): (RowKey, Option<RowKey>),
        tuple: &Tuple,
        inserter: Option<Writer>,
        deleter: Option<Writer>,
    ) {
        let version = |tuple| Version {
            tuple,
            inserter,
            deleter,
        };
        self.add(primary, version(Some(tuple.clone())));
        secondary.inspect(|&key| self.add(key, version(None)));
    }

    fn add(&mut self, key: RowKey, version: Version) {
        self.note(key);
        for writer in [version.inserter, version.deleter].into_iter().flatten() {
            self.written.entry(writer.xid).or_default().push(key);
        }
        // Nearly every key has one version for all its life.
        let versions = (self.indexes.entry((key.database, key.index)).or_default())
            .entry(packed(key.first, key.second))
            .or_insert_with(|| Vec::with_capacity(1));
        versions.push(version);
    }

    /// Deletes the version that `xmin` inserted, and tells whether there was one.
    pub fn delete(&mut self, key: RowKey, xmin: Xid, writer: Writer) -> bool {
        let Some(versions) = self.get_mut(key) else {
            return false;
        };
        let uncommitted =
            |it: &Version| it.deleter.is_none() && it.inserter.is_some_and(|by| by.xid == xmin);
        let found = (versions.iter().rposition(uncommitted))
            .or_else(|| versions.iter().position(|it| it.inserter.is_none()));
        let Some(index) = found else {
            return false;
        };
        if versions[index].inserter == Some(writer) {
            versions.remove(index);
        } else {
            versions[index].deleter = Some(writer);
            self.written.entry(writer.xid).or_default().push(key);
        }
        true
    }

    /// Changes the values of the committed version, as an in-place update does.
    pub fn overwrite(&mut self, key: RowKey, tuple: &Tuple) {
        let versions = self.get_mut(key).into_iter().flatten();
        for version in versions.filter(|it| it.inserter.is_none()) {
            version.tuple = Some(tuple.clone());
        }
    }

    #[inline]
    pub fn has_written(&self, xid: Xid) -> bool {
        self.written.contains_key(&xid)
    }

    /// Returns the open transactions and subtransactions that have written.
    pub fn writers(&self) -> impl Iterator<Item = Xid> {
        self.written.keys().copied()
    }

    /// Commits or undoes what `xids` wrote, and returns the keys concerned, in order.
    pub fn end(&mut self, xids: &FxHashSet<Xid>, committed: bool) -> Vec<RowKey> {
        let written = xids.iter().filter_map(|xid| self.written.remove(xid));
        let mut keys: Vec<_> = written.flatten().collect();
        keys.sort_unstable();
        keys.dedup();
        let ends = |writer: &mut Writer| xids.contains(&writer.xid);
        for key in &keys {
            let Some(versions) = self.get_mut(*key) else {
                continue;
            };
            versions.retain_mut(|version| {
                let inserted = version.inserter.take_if(ends).is_some();
                let deleted = version.deleter.take_if(ends).is_some();
                if committed { !deleted } else { !inserted }
            });
            // A catalog's rewrite inserts its TOAST chunks again, and deletes none.
            if let Some(newest) = versions.iter().rposition(|it| it.inserter.is_none()) {
                let mut index = 0..;
                versions.retain(|it| index.next() == Some(newest) || it.inserter.is_some());
            }
            if versions.is_empty()
                && let Some(index) = self.indexes.get_mut(&(key.database, key.index))
            {
                index.remove(&packed(key.first, key.second));
            }
        }
        keys
    }

    /// Gives `to` the rows of `from`, in which no transaction is open.
    pub fn copy_database(&mut self, from: Oid, to: Oid) {
        let committed = |(&key, versions): (&u64, &Vec<Version>)| {
            let version = versions.iter().find(|it| it.inserter.is_none())?.clone();
            let deleter = None;
            Some((key, vec![Version { deleter, ..version }]))
        };
        let indexes = self.indexes.iter().filter(|(name, _)| name.0 == from);
        let copies: Vec<_> = indexes
            .map(|(name, index)| ((to, name.1), index.iter().filter_map(committed).collect()))
            .collect();
        self.indexes.extend(copies);
    }

    pub fn drop_database(&mut self, database: Oid) {
        self.indexes.retain(|name, _| name.0 != database);
    }

    fn note(&mut self, key: RowKey) {
        (self.history).note(key, || {
            find(&self.indexes, key).cloned().unwrap_or_default()
        });
    }

    fn get_mut(&mut self, key: RowKey) -> Option<&mut Vec<Version>> {
        self.note(key);
        let index = self.indexes.get_mut(&(key.database, key.index))?;
        index.get_mut(&packed(key.first, key.second))
    }
}

fn find(indexes: &FxHashMap<(Oid, IndexId), RowIndex>, key: RowKey) -> Option<&Vec<Version>> {
    indexes
        .get(&(key.database, key.index))?
        .get(&packed(key.first, key.second))
}

/// Returns a key's `first` and `second` as one number, in the same order.
fn packed(first: u32, second: u32) -> u64 {
    u64::from(first) << 32 | u64::from(second)
}
