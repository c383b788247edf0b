//! Finding `TRUNCATE` statements again, below `wal_level=logical`.
//!
//! `ExecuteTruncate` locks all its tables, and then gives each a new file. The WAL has the files,
//! and each lock that the transaction did not hold yet. Tables with foreign keys between them must
//! be truncated together, so the tables of one statement have to become one event.

use std::collections::VecDeque;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::catalog::View;
use crate::store::entry::Stamp;
use crate::wal::{Lsn, Oid};

#[derive(Default)]
pub struct Truncations {
    /// Where the transaction took each `AccessExclusiveLock`.
    locks: FxHashMap<Oid, Lsn>,
    statement: Option<Statement>,
}

/// A `TRUNCATE` that may get more tables.
struct Statement {
    database: Oid,
    first: Lsn,
    last: Stamp,
    in_order: Vec<Oid>,
    tables: FxHashSet<Oid>,
}

impl Truncations {
    pub fn lock(&mut self, table: Oid, lsn: Lsn) {
        self.locks.entry(table).or_insert(lsn);
    }

    pub fn is_locked(&self, table: Oid) -> bool {
        self.locks.contains_key(&table)
    }

    /// Whether `table` can be of the same statement as those before it.
    pub fn continues_with(&self, table: Oid, stamp: Stamp) -> bool {
        self.statement.as_ref().is_some_and(|it| {
            let locked_since = self.locks.get(&table).is_some_and(|&lsn| lsn > it.first);
            it.last.xid == stamp.xid && !it.tables.contains(&table) && !locked_since
        })
    }

    pub fn add(&mut self, database: Oid, table: Oid, stamp: Stamp) {
        let statement = self.statement.get_or_insert_with(|| Statement {
            database,
            first: stamp.lsn,
            last: stamp,
            in_order: Vec::new(),
            tables: FxHashSet::default(),
        });
        statement.last = stamp;
        statement.in_order.push(table);
        statement.tables.insert(table);
    }

    /// Returns the database and the last record of the statement that waits, if one does.
    #[inline]
    pub fn last(&self) -> Option<(Oid, Stamp)> {
        self.statement.as_ref().map(|it| (it.database, it.last))
    }

    /// Ends the statement, and returns its tables. A partitioned table has no file. It counts as
    /// truncated if it is locked and all of its partitions were.
    pub fn take(&mut self, view: View) -> Vec<Oid> {
        let Some(Statement {
            in_order,
            tables,
            first,
            ..
        }) = self.statement.take()
        else {
            return Vec::new();
        };
        let is_locked = |table: &Oid| self.locks.get(table).is_some_and(|&lsn| lsn < first);
        let locked_parent = |table: Oid| view.partition_parent(table).filter(is_locked);
        if !in_order.iter().any(|&table| locked_parent(table).is_some()) {
            return in_order;
        }
        let partitions = view.partitions();
        let mut emptied = FxHashMap::default();
        let mut is_emptied = |parent: &Oid| {
            let is_empty = |&it: &Oid| tables.contains(&it) || !view.has_decoded_rows(it);
            *emptied
                .entry(*parent)
                .or_insert_with(|| tree(*parent, &partitions).iter().all(is_empty))
        };
        let (mut named, mut seen) = (Vec::new(), FxHashSet::default());
        for table in in_order {
            if !seen.contains(&table) {
                let above = |&it: &Oid| locked_parent(it).filter(&mut is_emptied);
                let root = std::iter::successors(Some(table), above)
                    .last()
                    .unwrap_or(table);
                let members = tree(root, &partitions).into_iter();
                named.extend(members.filter(|&it| view.is_decoded(it) && seen.insert(it)));
            }
        }
        named
    }
}

/// Returns a table and all partitions under it, in the order of `find_all_inheritors`.
fn tree(root: Oid, partitions: &FxHashMap<Oid, Vec<Oid>>) -> Vec<Oid> {
    let (mut all, mut queue) = (Vec::new(), VecDeque::from([root]));
    while let Some(table) = queue.pop_front() {
        all.push(table);
        queue.extend(partitions.get(&table).into_iter().flatten());
    }
    all
}
