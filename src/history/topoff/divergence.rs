//! The rows in which the restored database differs from the source, because of what was skipped.
//!
//! The WAL gives the whole new row of an update. Applied as it is, a later update of one column
//! would bring back what a skipped transaction had put in the others. So the source's version of
//! each such row is remembered, as hashes, and only what a later update changes in it is applied.
//!
//! "Restored" here means as the restored database has it. Every [`RowChange`] is [`with_old_key`].

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use smallvec::SmallVec;

use crate::apply::with_old_key;
use crate::change::{Change, Column, Row, RowChange, Table, Value};
use crate::wal::{Oid, Xid};

/// The values that find a row, as a row of their own. A table with no key needs all of them.
type KeyBytes = Box<[u8]>;

#[derive(Default)]
pub struct Divergence {
    tables: HashMap<Oid, TableDivergence>,
    /// Tables whose differences cannot be told row by row, and the transaction that caused that.
    untracked: HashMap<Oid, Xid>,
}

/// What to do about a change that depends on a skipped transaction.
pub enum Correction {
    /// The restored database lacks the row.
    LeaveOut,
    /// Apply it as it is, though it may not be right.
    Apply,
    /// Apply a change with these rows instead. One without a new row is a delete.
    Instead { old: Vec<u8>, new: Option<Vec<u8>> },
}

struct TableDivergence {
    table: Arc<Table>,
    /// The last transaction that was skipped in this table.
    xid: Xid,
    /// By the source's key. Only a table with no key has several rows under one.
    rows: HashMap<KeyBytes, SmallVec<[DivergedRow; 1]>>,
    /// The keys of restored rows that the source has deleted or given another key.
    leftovers: HashMap<KeyBytes, (Xid, Leftover)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Leftover {
    Deleted,
    KeyChanged,
}

struct DivergedRow {
    xid: Xid,
    /// Its key in the restored database, if it is there.
    restored_key: Option<KeyBytes>,
    /// Hashes of the source's values, by column number. Zero stands for one that is not known.
    hashes: Vec<u64>,
}

impl Divergence {
    /// Returns the tables that have rows which differ.
    pub fn tables(&self) -> impl Iterator<Item = &Arc<Table>> {
        self.tables.values().map(|it| &it.table)
    }

    /// Records a change that is not applied.
    pub fn skip(&mut self, xid: Xid, change: &Change) {
        if let Some(Ok(change)) = change.row_change().map(with_old_key) {
            return self.table(change.table, xid).skip(xid, change);
        } else if let Change::Schema(event) = change {
            self.untracked.insert(event.table, xid);
        }
        for table in change.tables() {
            self.table(table, xid);
            self.untracked.insert(table.oid, xid);
        }
    }

    /// Records a `TRUNCATE` that is applied, after which both sides agree.
    pub fn truncate(&mut self, table: &Table) {
        self.untracked.remove(&table.oid);
        if let Some(known) = self.tables.get_mut(&table.oid) {
            known.rows.clear();
            known.leftovers.clear();
        }
    }

    /// Records a change that is to be applied, and returns the skipped transaction on which it
    /// depends, if any.
    pub fn apply(&mut self, change: RowChange) -> Option<(Xid, Correction)> {
        let xid = self.tables.get(&change.table.oid).map(|it| it.xid);
        let tracked = xid.and_then(|xid| self.table(change.table, xid).apply(change));
        tracked.or_else(|| Some((*self.untracked.get(&change.table.oid)?, Correction::Apply)))
    }

    fn table(&mut self, table: &Arc<Table>, xid: Xid) -> &mut TableDivergence {
        let known = (self.tables.entry(table.oid)).or_insert_with(|| TableDivergence {
            table: table.clone(),
            xid,
            rows: HashMap::new(),
            leftovers: HashMap::new(),
        });
        if !Arc::ptr_eq(&known.table, table) && !key_shape(&known.table).eq(key_shape(table)) {
            known.rows.clear();
            known.leftovers.clear();
            self.untracked.insert(table.oid, known.xid);
        }
        (known.table, known.xid) = (table.clone(), xid);
        known
    }
}

impl TableDivergence {
    fn skip(&mut self, xid: Xid, change: RowChange) {
        let old = old_key(change);
        let known = old.as_ref().and_then(|it| self.take(it));
        let mut row = known.unwrap_or_else(|| {
            // A row that was deleted and inserted again is still the restored one.
            let was_deleted =
                |it: &_| matches!(self.leftovers.get(it), Some((_, Leftover::Deleted)));
            let back = new_key(change).filter(was_deleted);
            DivergedRow {
                xid,
                restored_key: old.or_else(|| back.inspect(|it| _ = self.leftovers.remove(it))),
                hashes: Vec::new(),
            }
        });
        row.xid = xid;
        if let Some(new) = change.new {
            row.update(change.table, new);
            self.put(change, row);
        } else if let (Some(key), Some(_)) = (row.restored_key, change.table.logged_key()) {
            self.leftovers.insert(key, (xid, Leftover::Deleted));
        }
    }

    fn apply(&mut self, change: RowChange) -> Option<(Xid, Correction)> {
        let table = change.table;
        let Some(mut row) = old_key(change).and_then(|it| self.take(&it)) else {
            let key = new_key(change)?;
            return match (*self.leftovers.get(&key)?, change.old, change.new) {
                ((xid, Leftover::Deleted), None, Some(new)) => {
                    self.leftovers.remove(&key);
                    let (old, new) = (key_as_row(table, &key), Some(write(new.values())));
                    Some((xid, Correction::Instead { old, new }))
                }
                ((xid, _), ..) => Some((xid, Correction::Apply)),
            };
        };
        let old = row.restored_key.as_ref().map(|it| key_as_row(table, it));
        let (xid, new) = (row.xid, change.new.map(|new| row.update(table, new)));
        if let Some(new) = &new {
            row.restored_key = old.as_ref().map(|old| {
                // `Row::filled_from` would take no NULL, which a row without a key may keep.
                let pairs = parse(table, new).values().zip(parse(table, old).values());
                key(
                    table,
                    pairs.map(|(new, old)| if new == Value::Unchanged { old } else { new }),
                )
            });
            self.put(change, row);
        }
        let instead = |old| Correction::Instead { old, new };
        Some((xid, old.map_or(Correction::LeaveOut, instead)))
    }

    fn take(&mut self, key: &KeyBytes) -> Option<DivergedRow> {
        let rows = self.rows.get_mut(key)?;
        let row = rows.pop()?;
        if rows.is_empty() {
            self.rows.remove(key);
        }
        if let Some(restored) = &row.restored_key {
            self.leftovers.remove(restored);
        }
        Some(row)
    }

    /// Keeps the row under the key that it has at the source after `change`.
    fn put(&mut self, change: RowChange, row: DivergedRow) {
        let Some(key) = new_key(change) else { return };
        let restored = row.restored_key.as_ref().filter(|&it| *it != key);
        if let (Some(restored), Some(_)) = (restored, change.table.logged_key()) {
            (self.leftovers).insert(restored.clone(), (row.xid, Leftover::KeyChanged));
        }
        self.rows.entry(key).or_default().push(row);
    }
}

impl DivergedRow {
    /// Moves on to the source's next version, and returns a row of only the values that changed.
    fn update(&mut self, table: &Table, new: Row) -> Vec<u8> {
        let number = |it: &Column| usize::from(it.number.unsigned_abs());
        let width = table.columns.iter().map(number).max().unwrap_or_default() + 1;
        self.hashes.resize(width.max(self.hashes.len()), 0);
        let values = table.columns.iter().zip(new.values());
        write(values.map(|(column, value)| {
            let mut hasher = DefaultHasher::new();
            match value {
                Value::Unchanged => return value,
                Value::Null => {}
                Value::Text(bytes) | Value::Opaque(bytes) => bytes.hash(&mut hasher),
            }
            let hash = hasher.finish() | 1;
            match std::mem::replace(&mut self.hashes[number(column)], hash) == hash {
                true => Value::Unchanged,
                false => value,
            }
        }))
    }
}

/// Reads a row that this module wrote.
pub fn parse<'a>(table: &Table, bytes: &'a [u8]) -> Row<'a> {
    let row = Row::parse(bytes, table.columns.len());
    row.expect("it has a value for each column").0
}

fn write<'a>(values: impl Iterator<Item = Value<'a>>) -> Vec<u8> {
    let mut bytes = Vec::new();
    Row::write(values, &mut bytes);
    bytes
}

/// Tells for each column whether it is part of [`KeyBytes`].
fn key_mask(table: &Table) -> impl Iterator<Item = bool> {
    let key = table.logged_key();
    (table.columns.iter()).map(move |it| key.is_none_or(|key| key.contains(it)))
}

/// Keys can be compared for as long as this stays the same.
fn key_shape(table: &Table) -> impl Iterator<Item = (i16, Oid, i32)> {
    let columns = table.columns.iter().zip(key_mask(table));
    columns.filter_map(|(it, wanted)| wanted.then_some((it.number, it.type_oid, it.type_modifier)))
}

fn key<'a>(table: &Table, values: impl Iterator<Item = Value<'a>>) -> KeyBytes {
    write(values.zip(key_mask(table)).filter(|it| it.1).map(|it| it.0)).into()
}

fn old_key(change: RowChange) -> Option<KeyBytes> {
    Some(key(change.table, change.old?.row().values()))
}

fn new_key(change: RowChange) -> Option<KeyBytes> {
    let new = change.new?;
    let old = change.old.map_or(new, |old| old.row());
    Some(key(change.table, new.filled_from(old)))
}

/// Returns a row with the key's values, and NULL in the other columns.
fn key_as_row(table: &Table, key: &KeyBytes) -> Vec<u8> {
    let (key, _) = Row::parse(key, key_shape(table).count()).expect("the key has this shape");
    let mut values = key.values();
    let columns = key_mask(table).map(|in_key| in_key.then(|| values.next()));
    write(columns.map(|value| value.flatten().unwrap_or(Value::Null)))
}
