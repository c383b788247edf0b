//! A table with its partitions, and its rows in a form that outlasts moves and changes of columns.

use std::collections::HashMap;
use std::sync::Arc;

use crate::change::{Column, Generated, OldRow, Table, Value};
use crate::datum::Name;
use crate::format::types;
use crate::wal::Oid;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub enum Cell {
    #[default]
    Unknown,
    Null,
    Text(Box<[u8]>),
    Opaque(Box<[u8]>),
}

/// A cell for each of a [`Family`]'s slots.
pub type Cells = Vec<Cell>;

#[derive(Default)]
pub struct Family {
    /// One for each column that has values, and has had a place since the first transaction.
    pub slots: Vec<Slot>,
    pub tables: HashMap<Oid, Member>,
}

#[derive(Default)]
pub struct Slot {
    /// `None` once it is dropped.
    pub name: Option<Name>,
    pub is_generated: bool,
    /// Whether its type is `oid`, by which rows refer to large objects.
    pub is_oid: bool,
}

/// The table itself, or a partition.
pub struct Member {
    pub schema: Name,
    pub name: Name,
    /// The slots of its key, in ascending order. It has none if it has no key.
    pub key: Vec<usize>,
    /// Whether two of its rows may have the same key for a while.
    pub deferrable: bool,
    definition: Arc<Table>,
    /// The slot of each column of the definition.
    layout: Vec<Option<usize>>,
}

impl Cell {
    pub fn value(&self) -> Value<'_> {
        match self {
            Self::Unknown => Value::Unchanged,
            Self::Null => Value::Null,
            Self::Text(text) => Value::Text(text),
            Self::Opaque(bytes) => Value::Opaque(bytes),
        }
    }

    pub fn is_known(&self) -> bool {
        *self != Self::Unknown
    }
}

impl Family {
    pub fn new(table: &Table) -> Self {
        let slot = |it: &Column| Slot {
            name: Some(it.name.clone()),
            is_generated: it.generated.is_some(),
            is_oid: it.base_type.oid == types::OID,
        };
        Self {
            slots: table
                .columns
                .iter()
                .filter(|it| is_stored(it))
                .map(slot)
                .collect(),
            tables: HashMap::new(),
        }
    }

    pub fn slot(&self, name: &Name) -> Option<usize> {
        self.slots
            .iter()
            .position(|it| it.name.as_ref() == Some(name))
    }

    /// Takes the definition that the next rows have. Returns `false` if it has another key than before, or
    /// other columns than the family.
    pub fn enter(&mut self, table: &Arc<Table>) -> bool {
        let known = self.tables.get(&table.oid);
        if known.is_some_and(|it| Arc::ptr_eq(&it.definition, table)) {
            return true;
        }
        let layout: Vec<_> = table.columns.iter().map(|it| self.slot(&it.name)).collect();
        let placed = || table.columns.iter().zip(&layout);
        let in_key = placed().filter(|(it, _)| table.key().is_some_and(|key| key.contains(it)));
        let mut key: Vec<_> = in_key.filter_map(|it| *it.1).collect();
        key.sort_unstable();
        let fits = placed().all(|(column, slot)| slot.is_some() == is_stored(column))
            && known.is_none_or(|it| it.key == key);
        // A row may have been written before its schema was renamed, so events know names better.
        let (schema, name) =
            known.map_or((&table.schema, &table.name), |it| (&it.schema, &it.name));
        let member = Member {
            schema: schema.clone(),
            name: name.clone(),
            key,
            deferrable: table.deferrable_key,
            definition: table.clone(),
            layout,
        };
        self.tables.insert(table.oid, member);
        fits
    }

    /// Returns what is known of a row of a table that has been entered.
    pub fn cells(&self, table: &Table, row: OldRow) -> Cells {
        let (member, mut cells) = (
            &self.tables[&table.oid],
            vec![Cell::Unknown; self.slots.len()],
        );
        let is_whole = matches!(row, OldRow::Whole(_));
        for (slot, value) in member.layout.iter().zip(row.row().values()) {
            if let Some(slot) = slot.filter(|it| is_whole || member.key.contains(it)) {
                cells[slot] = match value {
                    Value::Unchanged => Cell::Unknown,
                    Value::Null => Cell::Null,
                    Value::Text(text) => Cell::Text(text.into()),
                    Value::Opaque(bytes) => Cell::Opaque(bytes.into()),
                };
            }
        }
        cells
    }

    /// Returns the slots that tell a row of the table from others: those of its key, or else all.
    pub fn identifying(&self, table: Oid) -> Vec<usize> {
        match &self.tables[&table].key[..] {
            [] => self.named().map(|it| it.0).collect(),
            key => key.to_vec(),
        }
    }

    /// Returns the slots that are not dropped, with their names.
    pub fn named(&self) -> impl Iterator<Item = (usize, &Name)> {
        (self.slots.iter().enumerate()).filter_map(|(slot, it)| Some((slot, it.name.as_ref()?)))
    }
}

/// Fills what `cells` does not know from `other`.
pub fn filled(mut cells: Cells, other: &[Cell]) -> Cells {
    let unknown = cells.iter_mut().zip(other).filter(|it| !it.0.is_known());
    unknown.for_each(|(cell, other)| cell.clone_from(other));
    cells
}

pub fn may_be_equal(one: &[Cell], other: &[Cell]) -> bool {
    (one.iter().zip(other)).all(|(a, b)| a == b || !a.is_known() || !b.is_known())
}

fn is_stored(column: &Column) -> bool {
    column.generated != Some(Generated::Virtual)
}
