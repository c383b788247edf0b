//! The rows in which the restored database differs from the source, because of what was skipped.
//!
//! The WAL gives the whole new row of an update. Applied as it is, a later update of one column
//! would bring back what a skipped transaction had put in the others. So the source's version of
//! each such row is remembered, as hashes, and only what a later update changes in it is applied.
//!
//! A row is followed through changes of its key, and from one partition to another.
//!
//! "Restored" here means as the restored database has it. Every [`RowChange`] is [`with_old_key`].

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use smallvec::SmallVec;

use super::keys::{KeyBytes, KeyColumns, parse, write};
use crate::apply::with_old_key;
use crate::change::{Change, Column, Event, Row, RowChange, Table, Value};
use crate::wal::{Oid, Xid};

#[derive(Default)]
pub struct Divergence {
    tables: HashMap<Oid, TableDivergence>,
    /// Tables whose differences cannot be told row by row, and the transaction that caused that.
    untracked: HashMap<Oid, Xid>,
    /// The rows that have left a partition and are not yet in the next. A trigger may nest them.
    moving: Vec<MovingRow>,
}

/// What to do about a change that depends on a skipped transaction.
pub enum Correction {
    /// The restored database lacks the row.
    LeaveOut,
    /// Apply it as it is, though it may not be right.
    Apply,
    /// Do nothing yet: it is the first half of a move, and the second will stand for both.
    AwaitInsert,
    /// Apply a change with these rows instead. One without a new row is a delete.
    Instead {
        old: Vec<u8>,
        new: Option<Vec<u8>>,
        /// The partition that has the restored row, if it is not the change's own, or the row is to leave it.
        partition: Option<Arc<Table>>,
    },
}

struct TableDivergence {
    table: Arc<Table>,
    /// The columns that find a row, and those of the key. They differ if that is deferrable or missing.
    finding: KeyColumns,
    key: Option<KeyColumns>,
    /// The last transaction that was skipped in this table.
    xid: Xid,
    /// By what finds them at the source. Only rows that are equal share an entry.
    rows: HashMap<KeyBytes, SmallVec<[DivergedRow; 1]>>,
    /// By their keys, the restored rows that the source has deleted or given another key.
    leftovers: HashMap<KeyBytes, (Xid, Leftover)>,
}

enum Leftover {
    /// It holds the values that find the row.
    Deleted(KeyBytes),
    KeyChanged,
}

struct DivergedRow {
    xid: Xid,
    /// Its table in the restored database and the values that find it, if it is there.
    restored: Option<(Oid, KeyBytes)>,
    /// Hashes of the source's values, by column number. Zero stands for one that is not known.
    hashes: Vec<u64>,
}

struct MovingRow {
    row: DivergedRow,
    from: Arc<Table>,
    /// The subtransaction that moves it.
    xid: Xid,
}

impl Divergence {
    /// Returns the tables that have rows which differ.
    pub fn tables(&self) -> impl Iterator<Item = &Arc<Table>> {
        self.tables.values().map(|it| &it.table)
    }

    /// Records a change that is not applied.
    pub fn skip(&mut self, xid: Xid, event: &Event) {
        if let Some(Ok(change)) = event.change.row_change().map(with_old_key) {
            return self.skip_row(xid, event, change);
        } else if let Change::Schema(event) = event.change {
            self.untracked.insert(event.table, xid);
        }
        for table in event.change.tables() {
            self.enter(table, xid);
            self.untracked.insert(table.oid, xid);
        }
    }

    /// Records a `TRUNCATE` that is applied, after which both sides agree.
    pub fn truncate(&mut self, table: &Table) {
        self.untracked.remove(&table.oid);
        let Some(known) = self.tables.get_mut(&table.oid) else {
            return;
        };
        known.rows.clear();
        known.leftovers.clear();
        let others = self
            .tables
            .values_mut()
            .filter(|it| it.table.root().oid == table.root().oid);
        for row in others.flat_map(|it| it.rows.values_mut().flatten()) {
            row.restored.take_if(|it| it.0 == table.oid);
        }
    }

    /// Records a change that is to be applied, and returns the skipped transaction on which it
    /// depends, if any.
    pub fn apply(&mut self, event: &Event, change: RowChange) -> Option<(Xid, Correction)> {
        let tracked = self.apply_row(event, change);
        tracked.or_else(|| Some((*self.untracked.get(&change.table.oid)?, Correction::Apply)))
    }

    /// Ends a transaction, and returns a partition that a row has left without arriving in another.
    pub fn end(&mut self) -> Option<Arc<Table>> {
        let mut left = None;
        while let Some(MovingRow { row, from, .. }) = self.moving.pop() {
            self.leave_deleted(row);
            left = Some(from);
        }
        left
    }

    fn skip_row(&mut self, xid: Xid, event: &Event, change: RowChange) {
        let (oid, known) = (change.table.oid, self.enter(change.table, xid));
        let old = change.old.map(|it| known.finding.of(it.row().values()));
        let row = self.arrive(event, change).or_else(|| self.take(change));
        let mut row = row.unwrap_or_else(|| DivergedRow {
            xid,
            // A row that was deleted and inserted again is still the restored one.
            restored: old
                .or_else(|| self.take_deleted(change))
                .map(|it| (oid, it)),
            hashes: Vec::new(),
        });
        row.xid = xid;
        match change.new {
            Some(new) => {
                row.update(change.table, new);
                self.put(change, row);
            }
            None if event.moves => self.depart(event, change, row),
            None => self.leave_deleted(row),
        }
    }

    fn apply_row(&mut self, event: &Event, change: RowChange) -> Option<(Xid, Correction)> {
        let (table, arrived) = (change.table, self.arrive(event, change));
        let xid = self.tables.get(&table.oid).map(|it| it.xid);
        let xid = xid.or(arrived.as_ref().map(|it| it.xid))?;
        let (finding, moves) = (self.enter(table, xid).finding.clone(), arrived.is_some());
        let Some(mut row) = arrived.or_else(|| self.take(change)) else {
            return self.apply_to_other_row(change);
        };
        let xid = row.xid;
        if event.moves {
            self.depart(event, change, row);
            return Some((xid, Correction::AwaitInsert));
        }
        let place = row.restored.as_ref().map(|it| it.0);
        let old = row.restored.as_ref().map(|it| finding.to_row(table, &it.1));
        let new = change.new.map(|new| row.update(table, new));
        if let Some(new) = &new {
            row.restored = old.as_ref().zip(place).map(|(old, place)| {
                // `Row::filled_from` would take no NULL, which a row without a key may keep.
                let pairs = parse(table, new).values().zip(parse(table, old).values());
                let values =
                    pairs.map(|(new, old)| if new == Value::Unchanged { old } else { new });
                (if moves { table.oid } else { place }, finding.of(values))
            });
            self.put(change, row);
        }
        let elsewhere = place.filter(|&it| moves || it != table.oid);
        let partition = elsewhere.and_then(|it| Some(self.tables.get(&it)?.table.clone()));
        let instead = |old| Correction::Instead {
            old,
            new,
            partition,
        };
        Some((xid, old.map_or(Correction::LeaveOut, instead)))
    }

    /// Deals with a change to a row that is the same on both sides, or that cannot be recognised.
    fn apply_to_other_row(&mut self, change: RowChange) -> Option<(Xid, Correction)> {
        let known = self.tables.get(&change.table.oid)?;
        if !known.rows.is_empty()
            && change
                .old
                .is_some_and(|it| known.finding.lacks_value(it.row()))
        {
            return Some((known.xid, Correction::Apply));
        }
        let xid = known.leftovers.get(&known.key.as_ref()?.after(change)?)?.0;
        let finding = known.finding.clone();
        let replaced = change.old.is_none().then(|| self.take_deleted(change));
        let instead = |found| Correction::Instead {
            old: finding.to_row(change.table, &found),
            new: change.new.map(|it| write(it.values())),
            partition: None,
        };
        Some((xid, replaced.flatten().map_or(Correction::Apply, instead)))
    }

    /// Makes sure that `tables` has this definition of the table.
    fn enter(&mut self, table: &Arc<Table>, xid: Xid) -> &mut TableDivergence {
        let known = self.tables.entry(table.oid);
        let known = known.or_insert_with(|| TableDivergence::new(table, xid));
        if !Arc::ptr_eq(&known.table, table) {
            let mut next = TableDivergence::new(table, xid);
            if known
                .finding
                .shape(&known.table)
                .eq(next.finding.shape(table))
            {
                next.rows = std::mem::take(&mut known.rows);
                next.leftovers = std::mem::take(&mut known.leftovers);
            } else {
                self.untracked.insert(table.oid, known.xid);
            }
            *known = next;
        }
        known.xid = xid;
        known
    }

    /// Takes out the row that `change` updates or deletes.
    fn take(&mut self, change: RowChange) -> Option<DivergedRow> {
        let known = self.tables.get_mut(&change.table.oid)?;
        let found = known.finding.of(change.old?.row().values());
        let rows = known.rows.get_mut(&found)?;
        let row = rows.pop()?;
        if rows.is_empty() {
            known.rows.remove(&found);
        }
        if let Some((known, key)) = self.restored_key(&row) {
            known.leftovers.remove(&key);
        }
        Some(row)
    }

    /// Keeps the row under what finds it at the source after `change`.
    fn put(&mut self, change: RowChange, row: DivergedRow) -> Option<()> {
        let oid = change.table.oid;
        let own_key = self
            .tables
            .get(&oid)?
            .key
            .as_ref()
            .and_then(|it| it.after(change));
        if let Some((known, key)) = self.restored_key(&row)
            && (known.table.oid != oid || own_key.as_ref() != Some(&key))
        {
            known.leftovers.insert(key, (row.xid, Leftover::KeyChanged));
        }
        let known = self.tables.get_mut(&oid)?;
        let rows = known.rows.entry(known.finding.after(change)?);
        rows.or_default().push(row);
        Some(())
    }

    fn leave_deleted(&mut self, row: DivergedRow) {
        if let (Some((known, key)), Some((_, found))) = (self.restored_key(&row), row.restored) {
            (known.leftovers).insert(key, (row.xid, Leftover::Deleted(found)));
        }
    }

    /// Takes out the restored row that the source has deleted, and whose key `change` inserts.
    fn take_deleted(&mut self, change: RowChange) -> Option<KeyBytes> {
        let known = self.tables.get_mut(&change.table.oid)?;
        let key = known.key.as_ref()?.after(change)?;
        let (_, Leftover::Deleted(found)) = known.leftovers.get(&key)? else {
            return None;
        };
        let found = found.clone();
        known.leftovers.remove(&key);
        Some(found)
    }

    fn restored_key(&mut self, row: &DivergedRow) -> Option<(&mut TableDivergence, KeyBytes)> {
        let (oid, found) = row.restored.as_ref()?;
        let known = self.tables.get_mut(oid)?;
        let row = known.finding.to_row(&known.table, found);
        let key = known.key.as_ref()?.of(parse(&known.table, &row).values());
        Some((known, key))
    }

    fn depart(&mut self, event: &Event, change: RowChange, row: DivergedRow) {
        let (from, xid) = (change.table.clone(), event.xid);
        self.moving.push(MovingRow { row, from, xid });
    }

    /// Returns the row that `change` inserts, if it comes from a partition with the same key.
    fn arrive(&mut self, event: &Event, change: RowChange) -> Option<DivergedRow> {
        let to = change.table;
        let MovingRow { mut row, from, .. } = self.moving.pop_if(|it| {
            let finding = |table| KeyColumns::finding(table).names(table);
            event.completes_move(it.xid, &it.from) && finding(&it.from) == finding(to)
        })?;
        let hashes = std::mem::take(&mut row.hashes);
        for column in &to.columns {
            let before = from.columns.iter().find(|it| it.name == column.name);
            *row.hash_of(column) = before
                .and_then(|it| hashes.get(number(it)).copied())
                .unwrap_or(0);
        }
        Some(row)
    }
}

impl TableDivergence {
    fn new(table: &Arc<Table>, xid: Xid) -> Self {
        Self {
            table: table.clone(),
            finding: KeyColumns::finding(table),
            key: KeyColumns::key(table),
            xid,
            rows: HashMap::new(),
            leftovers: HashMap::new(),
        }
    }
}

impl DivergedRow {
    /// Moves on to the source's next version, and returns a row of only the values that changed.
    fn update(&mut self, table: &Table, new: Row) -> Vec<u8> {
        let values = table.columns.iter().zip(new.values());
        write(values.map(|(column, value)| {
            let mut hasher = DefaultHasher::new();
            match value {
                Value::Unchanged => return value,
                Value::Null => {}
                Value::Text(bytes) | Value::Opaque(bytes) => bytes.hash(&mut hasher),
            }
            let hash = hasher.finish() | 1;
            match std::mem::replace(self.hash_of(column), hash) == hash {
                true => Value::Unchanged,
                false => value,
            }
        }))
    }

    fn hash_of(&mut self, column: &Column) -> &mut u64 {
        self.hashes
            .resize(self.hashes.len().max(number(column) + 1), 0);
        &mut self.hashes[number(column)]
    }
}

fn number(column: &Column) -> usize {
    column.number.unsigned_abs().into()
}
