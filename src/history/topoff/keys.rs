//! The values that tell a row from others, in a form that all partitions of a table share.

use std::rc::Rc;

use crate::change::{Column, Row, RowChange, Table, Value};
use crate::datum::Name;
use crate::wal::Oid;

/// Some of a row's values, as a row of their own.
pub type KeyBytes = Box<[u8]>;

/// The indexes of some of a table's columns, in the order of its topmost partitioned table.
#[derive(Clone)]
pub struct KeyColumns(Rc<[usize]>);

impl KeyColumns {
    pub fn key(table: &Table) -> Option<Self> {
        let key = table.logged_key()?;
        Some(Self::new(table, |it| key.contains(it)))
    }

    /// Returns the columns that find a row: those of the key, or all if two rows may share that.
    pub fn finding(table: &Table) -> Self {
        let key = Self::key(table).filter(|_| !table.deferrable_key);
        key.unwrap_or_else(|| Self::new(table, |_| true))
    }

    fn new(table: &Table, wanted: impl Fn(&Column) -> bool) -> Self {
        let (columns, root) = (&table.columns, &table.root().columns);
        let mut indexes: Vec<_> = (0..columns.len())
            .filter(|&it| wanted(&columns[it]))
            .collect();
        indexes
            .sort_by_cached_key(|&index| root.iter().position(|it| it.name == columns[index].name));
        Self(indexes.into())
    }

    pub fn of<'a>(&self, row: impl Iterator<Item = Value<'a>>) -> KeyBytes {
        let values: Vec<_> = row.collect();
        write(self.0.iter().map(|&index| values[index])).into()
    }

    /// Returns the values as `change` leaves them, unless it is a delete.
    pub fn after(&self, change: RowChange) -> Option<KeyBytes> {
        let new = change.new?;
        Some(self.of(new.filled_from(change.old.map_or(new, |old| old.row()))))
    }

    pub fn lacks_value(&self, row: Row) -> bool {
        (row.values().enumerate())
            .any(|(index, it)| it == Value::Unchanged && self.0.contains(&index))
    }

    /// Returns a row with these values, and NULL in the other columns.
    pub fn to_row(&self, table: &Table, key: &KeyBytes) -> Vec<u8> {
        let mut values = vec![Value::Null; table.columns.len()];
        let given = Row::parse(key, self.0.len()).into_iter();
        for (&index, value) in self.0.iter().zip(given.flat_map(|it| it.0.values())) {
            values[index] = value;
        }
        write(values.into_iter())
    }

    pub fn names(&self, table: &Table) -> Vec<Name> {
        Vec::from_iter(self.0.iter().map(|&it| table.columns[it].name.clone()))
    }

    /// Values can be compared for as long as this stays the same.
    pub fn shape<'a>(&'a self, table: &'a Table) -> impl Iterator<Item = (i16, Oid, i32)> {
        let columns = self.0.iter().map(|&index| &table.columns[index]);
        columns.map(|it| (it.number, it.type_oid, it.type_modifier))
    }
}

/// Reads a row that [`write`] made.
pub fn parse<'a>(table: &Table, bytes: &'a [u8]) -> Row<'a> {
    crate::apply::load(bytes, table.columns.len())
}

pub fn write<'a>(values: impl Iterator<Item = Value<'a>>) -> Vec<u8> {
    let mut bytes = Vec::new();
    Row::write(values, &mut bytes);
    bytes
}
