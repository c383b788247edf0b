//! Catalog rows by key: the committed version, and those of transactions that are still open.
//!
//! Rows change in WAL order. A transaction sees its own changes from their records on, and
//! everyone else does from its commit record. That needs no command ids: PostgreSQL never writes
//! a row under a definition that the same transaction has already replaced.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use rustc_hash::{FxHashMap, FxHashSet};

use super::keys::{IndexId, RowKey};
use super::tuple::Tuple;
use crate::wal::{Oid, Xid};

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

/// Which uncommitted changes a viewer sees.
#[derive(Clone, Copy)]
pub enum Visibility {
    Own,
    /// Also those to rows that no commit has made yet.
    NewObjects,
    All,
}

/// Rows by their [`packed`] keys, each with its oldest version first.
pub type RowIndex = BTreeMap<u64, Vec<Version>>;

#[derive(Default)]
pub struct Versions {
    pub indexes: FxHashMap<(Oid, IndexId), RowIndex>,
    /// The keys that each open transaction or subtransaction has written.
    pub written: FxHashMap<Xid, Vec<RowKey>>,
}

impl Versions {
    /// Returns the rows whose keys have their `first` in a range, as the top-level transaction `viewer`
    /// sees them. Each comes with its key's `second`.
    pub fn visible(
        &self,
        index: (Oid, IndexId),
        first: RangeInclusive<u32>,
        viewer: Xid,
        visibility: Visibility,
    ) -> impl Iterator<Item = (u32, Option<&Tuple>)> {
        let range = packed(*first.start(), 0)..=packed(*first.end(), u32::MAX);
        let rows = self.indexes.get(&index).map(|index| index.range(range));
        rows.unwrap_or_default()
            .filter_map(move |(&key, versions)| {
                let sees_all = match visibility {
                    Visibility::Own => false,
                    Visibility::NewObjects => versions.iter().all(|it| it.inserter.is_some()),
                    Visibility::All => true,
                };
                let sees = |writer: Writer| sees_all || writer.top == viewer;
                let is_visible =
                    |it: &&Version| it.inserter.is_none_or(sees) && !it.deleter.is_some_and(sees);
                Some((
                    key as u32,
                    versions.iter().rev().find(is_visible)?.tuple.as_ref(),
                ))
            })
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

    fn get_mut(&mut self, key: RowKey) -> Option<&mut Vec<Version>> {
        let index = self.indexes.get_mut(&(key.database, key.index))?;
        index.get_mut(&packed(key.first, key.second))
    }
}

/// Returns a key's `first` and `second` as one number, in the same order.
fn packed(first: u32, second: u32) -> u64 {
    u64::from(first) << 32 | u64::from(second)
}
