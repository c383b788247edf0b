//! Catalog rows by key: the committed version, and those of transactions that are still open.
//!
//! Rows change in WAL order. A transaction sees its own changes from their records on, and
//! everyone else does from its commit record. That needs no command ids: PostgreSQL never writes
//! a row under a definition that the same transaction has already replaced.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::history::History;
use super::keys::{IndexId, RowKey};
use super::pool::WeakPool;
use super::tuple::Tuple;
use crate::wal::{Lsn, Oid, XactRecord, Xid};

/// The transaction or subtransaction that writes a record, and the top-level one around it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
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

#[derive(Clone, PartialEq, Eq, Hash)]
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

/// The versions under one key. Nearly every key has one, committed, for all its life.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum RowVersions {
    Committed(Option<Tuple>),
    /// The oldest comes first.
    Changing(Vec<Version>),
}

/// Rows by their [`packed`] keys.
pub type RowIndex = BTreeMap<u64, RowVersions>;

pub static INDEXES: WeakPool<RowIndex> = WeakPool::new();

impl Default for RowVersions {
    fn default() -> Self {
        Self::Changing(Vec::new())
    }
}

impl From<Vec<Version>> for RowVersions {
    fn from(mut versions: Vec<Version>) -> Self {
        match &mut versions[..] {
            [only] if only.inserter.is_none() && only.deleter.is_none() => {
                Self::Committed(only.tuple.take())
            }
            _ => Self::Changing(versions),
        }
    }
}

impl From<RowVersions> for Vec<Version> {
    fn from(versions: RowVersions) -> Self {
        match versions {
            RowVersions::Committed(tuple) => vec![Version {
                tuple,
                inserter: None,
                deleter: None,
            }],
            RowVersions::Changing(versions) => versions,
        }
    }
}

impl RowVersions {
    /// Returns its tuple, if it has just one version and that is committed.
    pub fn committed(&self) -> Option<&Tuple> {
        match self {
            Self::Committed(tuple) => tuple.as_ref(),
            Self::Changing(_) => None,
        }
    }

    fn is_empty(&self) -> bool {
        matches!(self, Self::Changing(versions) if versions.is_empty())
    }

    /// Returns the tuple of the newest version that `viewer` sees, if it sees one.
    #[inline]
    fn visible(&self, viewer: Viewer) -> Option<Option<&Tuple>> {
        let sees = |writer| viewer.sees(writer);
        let is_visible =
            |it: &&Version| it.inserter.is_none_or(sees) && !it.deleter.is_some_and(sees);
        match self {
            Self::Committed(tuple) => Some(tuple.as_ref()),
            Self::Changing(versions) => {
                Some(versions.iter().rev().find(is_visible)?.tuple.as_ref())
            }
        }
    }
}

#[derive(Default)]
pub struct Versions {
    /// Databases that have the same rows in an index share it.
    pub indexes: Indexes,
    /// The keys that each open transaction or subtransaction has written.
    pub written: FxHashMap<Xid, Vec<RowKey>>,
    pub history: History<RowKey, RowVersions>,
}

type Indexes = FxHashMap<(Oid, IndexId), Arc<RowIndex>>;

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
        let rows = present.chain(past);
        rows.filter_map(move |(key, versions)| Some((key as u32, versions.visible(viewer)?)))
    }

    /// Forgets the earlier states that no LSN in `needed` can see.
    pub fn trim_history(&mut self, needed: &[RangeInclusive<Lsn>]) {
        let is_absent = |key| find(&self.indexes, key).is_none_or(RowVersions::is_empty);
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
        for writer in [version.inserter, version.deleter].into_iter().flatten() {
            self.written.entry(writer.xid).or_default().push(key);
        }
        self.change(key, |versions| {
            versions.reserve_exact(usize::from(versions.is_empty()));
            versions.push(version);
        });
    }

    /// Deletes the version that `xmin` inserted, and tells whether there was one.
    pub fn delete(&mut self, key: RowKey, xmin: Xid, writer: Writer) -> bool {
        let uncommitted =
            |it: &Version| it.deleter.is_none() && it.inserter.is_some_and(|by| by.xid == xmin);
        let stays = self.change(key, |versions| {
            let index = (versions.iter().rposition(uncommitted))
                .or_else(|| versions.iter().position(|it| it.inserter.is_none()))?;
            let stays = versions[index].inserter != Some(writer);
            match stays {
                true => versions[index].deleter = Some(writer),
                false => drop(versions.remove(index)),
            }
            Some(stays)
        });
        if stays == Some(true) {
            self.written.entry(writer.xid).or_default().push(key);
        }
        stays.is_some()
    }

    /// Changes the values of the committed version, as an in-place update does.
    pub fn overwrite(&mut self, key: RowKey, tuple: &Tuple) {
        self.change(key, |versions| {
            for version in versions.iter_mut().filter(|it| it.inserter.is_none()) {
                version.tuple = Some(tuple.clone());
            }
        });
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
        for &key in &keys {
            self.change(key, |versions| {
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
            });
        }
        keys
    }

    /// Gives `to` the rows of `from`, in which no transaction is open.
    pub fn copy_database(&mut self, from: Oid, to: Oid) {
        let committed = |(&key, versions): (&u64, &RowVersions)| {
            let tuple = versions.visible(Viewer::Xact(Xid::INVALID))?.cloned();
            Some((key, RowVersions::Committed(tuple)))
        };
        let copy = |index: &RowIndex| Arc::new(index.iter().filter_map(committed).collect());
        let indexes = self.indexes.iter().filter(|(name, _)| name.0 == from);
        let copies: Vec<_> = indexes.map(|(name, it)| ((to, name.1), copy(it))).collect();
        self.indexes.extend(copies);
        self.share(to);
    }

    /// Makes the indexes of a database that has just been loaded take as little memory as they can.
    pub fn share(&mut self, database: Oid) {
        for (_, index) in self.indexes.iter_mut().filter(|it| it.0.0 == database) {
            // Insertions leave a tree's nodes half empty.
            *index = Arc::new(
                Arc::unwrap_or_clone(std::mem::take(index))
                    .into_iter()
                    .collect(),
            );
            INDEXES.share(index);
        }
    }

    pub fn drop_database(&mut self, database: Oid) {
        self.indexes.retain(|name, _| name.0 != database);
    }

    /// Every change to a key's versions goes through this.
    fn change<T>(&mut self, key: RowKey, change: impl FnOnce(&mut Vec<Version>) -> T) -> T {
        let index = Arc::make_mut(self.indexes.entry((key.database, key.index)).or_default());
        let place = packed(key.first, key.second);
        let row = index.entry(place).or_default();
        self.history.note(key, || row.clone());
        let mut versions = std::mem::take(row).into();
        let outcome = change(&mut versions);
        *row = versions.into();
        if row.is_empty() {
            index.remove(&place);
        }
        outcome
    }
}

fn find(indexes: &Indexes, key: RowKey) -> Option<&RowVersions> {
    indexes
        .get(&(key.database, key.index))?
        .get(&packed(key.first, key.second))
}

/// Returns a key's `first` and `second` as one number, in the same order.
fn packed(first: u32, second: u32) -> u64 {
    u64::from(first) << 32 | u64::from(second)
}
