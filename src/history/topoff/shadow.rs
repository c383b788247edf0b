//! The rows in which the restored database differs from the source, because of what was skipped.
//!
//! The WAL gives the whole new row of an update. Applied as it is, a later update of one column
//! would bring back what a skipped transaction had put in the others. So the source's version of
//! each such row is remembered, as hashes, and only what a later update changes in it is applied.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use smallvec::SmallVec;

use crate::change::{Change, Column, OldRow, Row, RowWriter, Table, Value};
use crate::history::words::is_key;
use crate::wal::{Oid, Xid};

/// The values that find a row, as a row of their own. A table with no key needs all of them.
type Key = Box<[u8]>;

#[derive(Default)]
pub struct Shadow {
    tables: HashMap<Oid, Shaded>,
    /// Tables whose differences cannot be told row by row, and who made that so.
    suspect: HashMap<Oid, Xid>,
}

/// What to do about a change that depends on a skipped transaction.
pub enum Remedy {
    /// The restored database lacks the row.
    LeaveOut,
    /// Apply it as it is, though it may not be right.
    Apply,
    /// Apply a change with these rows instead. One without a new row is a delete.
    Instead { old: Vec<u8>, new: Option<Vec<u8>> },
}

struct Shaded {
    table: Arc<Table>,
    /// The last transaction that was skipped here.
    xid: Xid,
    /// By the source's key. Only a table with no key has several rows under one.
    traces: HashMap<Key, SmallVec<[Trace; 1]>>,
    /// Keys that a row has here, which the source has deleted or given another key.
    lingering: HashMap<Key, (Xid, Fate)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Fate {
    Deleted,
    Moved,
}

struct Trace {
    xid: Xid,
    /// Its key in the restored database, if it is there.
    here: Option<Key>,
    /// The source's values, by column number. Zero stands for one that is not known.
    hashes: Vec<u64>,
}

/// A row change. The WAL leaves out the old row of an update that keeps its key.
#[derive(Clone, Copy)]
pub struct Edit<'a> {
    pub table: &'a Arc<Table>,
    pub old: Option<Row<'a>>,
    pub new: Option<Row<'a>>,
}

impl<'a> Edit<'a> {
    /// `Err` gives the table of an update or a delete whose row the WAL does not identify.
    pub fn of(change: &Change<'a>) -> Option<Result<Self, &'a Arc<Table>>> {
        let (table, old, new) = match *change {
            Change::Insert { table, new } => {
                return Some(Ok(Self {
                    table,
                    old: None,
                    new: Some(new),
                }));
            }
            Change::Update { table, old, new } => (table, old, Some(new)),
            Change::Delete { table, old } => (table, old, None),
            _ => return None,
        };
        let old = match old {
            Some(OldRow::Whole(row)) => Some(row),
            _ => old.map(OldRow::row).or(new).filter(|_| is_keyed(table)),
        };
        Some(old.map(|_| Self { table, old, new }).ok_or(table))
    }

    fn old_key(self) -> Option<Key> {
        self.old.map(|old| key(self.table, old.values()))
    }

    fn new_key(self) -> Option<Key> {
        let new = self.new?;
        Some(key(self.table, overlay(self.old.unwrap_or(new), new)))
    }
}

impl Shadow {
    /// The tables that have rows which differ.
    pub fn tables(&self) -> impl Iterator<Item = &Arc<Table>> {
        self.tables.values().map(|it| &it.table)
    }

    /// Takes note of a change that is not applied.
    pub fn skip(&mut self, xid: Xid, change: &Change) {
        let whole = match (Edit::of(change), change) {
            (Some(Ok(edit)), _) => return self.shade(edit.table, xid).skip(xid, edit),
            (Some(Err(table)), _)
            | (
                _,
                &Change::Fault {
                    table: Some(table), ..
                },
            ) => std::slice::from_ref(table),
            (_, Change::Truncate { tables, .. }) => tables,
            (_, Change::Schema(event)) => {
                self.suspect.insert(event.table, xid);
                return;
            }
            _ => return,
        };
        for table in whole {
            self.shade(table, xid);
            self.suspect.insert(table.oid, xid);
        }
    }

    /// After a `TRUNCATE` that is applied, both sides agree.
    pub fn clear(&mut self, table: &Table) {
        self.suspect.remove(&table.oid);
        if let Some(shaded) = self.tables.get_mut(&table.oid) {
            shaded.traces.clear();
            shaded.lingering.clear();
        }
    }

    /// Takes note of a change that is to be applied, and tells on which skipped one it depends.
    pub fn follow(&mut self, edit: Edit) -> Option<(Xid, Remedy)> {
        let xid = self.tables.get(&edit.table.oid).map(|it| it.xid);
        let traced = xid.and_then(|xid| self.shade(edit.table, xid).follow(edit));
        traced.or_else(|| Some((*self.suspect.get(&edit.table.oid)?, Remedy::Apply)))
    }

    fn shade(&mut self, table: &Arc<Table>, xid: Xid) -> &mut Shaded {
        let shaded = self.tables.entry(table.oid).or_insert_with(|| Shaded {
            table: table.clone(),
            xid,
            traces: HashMap::new(),
            lingering: HashMap::new(),
        });
        if !Arc::ptr_eq(&shaded.table, table) {
            if !key_shape(&shaded.table).eq(key_shape(table)) {
                shaded.traces.clear();
                shaded.lingering.clear();
                self.suspect.insert(table.oid, shaded.xid);
            }
            shaded.table = table.clone();
        }
        shaded.xid = xid;
        shaded
    }
}

impl Shaded {
    fn skip(&mut self, xid: Xid, edit: Edit) {
        let (old, new) = (edit.old_key(), edit.new_key());
        let mut trace = old
            .as_ref()
            .and_then(|it| self.take(it))
            .unwrap_or_else(|| {
                // A row that was deleted and inserted again is still the one that is here.
                let back = new.filter(|it| {
                    self.lingering
                        .get(it)
                        .is_some_and(|it| it.1 == Fate::Deleted)
                });
                let here = old.or_else(|| back.inspect(|it| _ = self.lingering.remove(it)));
                Trace {
                    xid,
                    here,
                    hashes: Vec::new(),
                }
            });
        trace.xid = xid;
        match (edit.new, trace.here.clone()) {
            (Some(new), _) => {
                trace.absorb(edit.table, new);
                self.put(edit, trace);
            }
            (None, Some(here)) if is_keyed(edit.table) => {
                self.lingering.insert(here, (xid, Fate::Deleted));
            }
            (None, _) => {}
        }
    }

    fn follow(&mut self, edit: Edit) -> Option<(Xid, Remedy)> {
        let table = edit.table;
        let Some(mut trace) = edit.old_key().and_then(|it| self.take(&it)) else {
            let key = edit.new_key()?;
            return match (*self.lingering.get(&key)?, edit.old, edit.new) {
                ((xid, Fate::Deleted), None, Some(new)) => {
                    self.lingering.remove(&key);
                    let (old, new) = (widen(table, &key), Some(row(table, new.values())));
                    Some((xid, Remedy::Instead { old, new }))
                }
                ((xid, _), ..) => Some((xid, Remedy::Apply)),
            };
        };
        let (xid, old) = (trace.xid, trace.here.as_ref().map(|it| widen(table, it)));
        let new = edit.new.map(|new| trace.absorb(table, new));
        if let Some(new) = &new {
            trace.here = old
                .as_ref()
                .map(|old| key(table, overlay(parse(table, old), parse(table, new))));
            self.put(edit, trace);
        }
        Some((
            xid,
            old.map_or(Remedy::LeaveOut, |old| Remedy::Instead { old, new }),
        ))
    }

    fn take(&mut self, key: &Key) -> Option<Trace> {
        let traces = self.traces.get_mut(key)?;
        let trace = traces.pop()?;
        if traces.is_empty() {
            self.traces.remove(key);
        }
        if let Some(here) = &trace.here {
            self.lingering.remove(here);
        }
        Some(trace)
    }

    /// Files the trace under the key that the source's row has after `edit`.
    fn put(&mut self, edit: Edit, trace: Trace) {
        let Some(key) = edit.new_key() else { return };
        if let Some(here) = trace
            .here
            .as_ref()
            .filter(|&it| *it != key && is_keyed(edit.table))
        {
            self.lingering
                .insert(here.clone(), (trace.xid, Fate::Moved));
        }
        self.traces.entry(key).or_default().push(trace);
    }
}

impl Trace {
    /// Moves on to the source's next version, and gives a row of only the values that changed.
    fn absorb(&mut self, table: &Table, new: Row) -> Vec<u8> {
        let number = |it: &Column| usize::from(it.number.unsigned_abs());
        let width = table.columns.iter().map(number).max().unwrap_or_default() + 1;
        self.hashes.resize(width.max(self.hashes.len()), 0);
        let changed = table
            .columns
            .iter()
            .zip(new.values())
            .map(|(column, value)| {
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
            });
        row(table, changed)
    }
}

/// A row that this module wrote.
pub fn parse<'a>(table: &Table, bytes: &'a [u8]) -> Row<'a> {
    Row::parse(bytes, table.columns.len())
        .expect("it has a value for each column")
        .0
}

fn is_keyed(table: &Table) -> bool {
    table.columns.iter().any(|it| is_key(table, it))
}

/// For each column, whether it is a part of a [`Key`].
fn key_mask(table: &Table) -> impl Iterator<Item = bool> {
    let keyed = is_keyed(table);
    table
        .columns
        .iter()
        .map(move |it| !keyed || is_key(table, it))
}

/// Keys can be compared for as long as this stays the same.
fn key_shape(table: &Table) -> impl Iterator<Item = (i16, Oid, i32)> {
    let columns = table.columns.iter().zip(key_mask(table));
    columns.filter_map(|(it, wanted)| wanted.then_some((it.number, it.type_oid, it.type_modifier)))
}

fn overlay<'a>(old: Row<'a>, new: Row<'a>) -> impl Iterator<Item = Value<'a>> {
    (old.values().zip(new.values()))
        .map(|(old, new)| if new == Value::Unchanged { old } else { new })
}

fn key<'a>(table: &Table, values: impl Iterator<Item = Value<'a>>) -> Key {
    let mut bytes = Vec::new();
    let mut writer = RowWriter::new(&mut bytes, key_shape(table).count());
    (values.zip(key_mask(table)).filter(|it| it.1)).for_each(|it| writer.push(it.0));
    bytes.into()
}

/// A row with the key's values, and NULL in the other columns.
fn widen(table: &Table, key: &Key) -> Vec<u8> {
    let (key, _) = Row::parse(key, key_shape(table).count()).expect("the key has this shape");
    let mut values = key.values();
    row(
        table,
        key_mask(table).map(|wanted| {
            wanted
                .then(|| values.next())
                .flatten()
                .unwrap_or(Value::Null)
        }),
    )
}

fn row<'a>(table: &Table, values: impl Iterator<Item = Value<'a>>) -> Vec<u8> {
    let mut bytes = Vec::new();
    let mut writer = RowWriter::new(&mut bytes, table.columns.len());
    values.for_each(|value| writer.push(value));
    bytes
}
