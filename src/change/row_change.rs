//! An insert, update or delete in one shape, and what leaving columns out makes of a change.

use std::sync::Arc;

use super::event::{Change, OldRow};
use super::row::{Row, Treatment};
use super::schema::{SchemaChange, SchemaEvent};
use super::table::{Column, Table};
use crate::datum::{Encoding, Name};
use crate::names::{QualifiedName, utf8};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Insert,
    Update,
    Delete,
    Truncate,
}

impl Operation {
    pub fn from_name(name: &str) -> Option<Self> {
        let mut all = [Self::Insert, Self::Update, Self::Delete, Self::Truncate].into_iter();
        all.find(|it| it.name() == name)
    }

    #[inline]
    pub fn name(self) -> &'static str {
        match self {
            Self::Insert => "insert",
            Self::Update => "update",
            Self::Delete => "delete",
            Self::Truncate => "truncate",
        }
    }
}

/// An insert, which has no `old`, an update, or a delete, which has no `new`.
#[derive(Clone, Copy)]
pub struct RowChange<'a> {
    pub operation: Operation,
    pub table: &'a Arc<Table>,
    pub old: Option<OldRow<'a>>,
    pub new: Option<Row<'a>>,
}

impl<'a> Change<'a> {
    #[inline(always)]
    pub fn row_change(&self) -> Option<RowChange<'a>> {
        let (operation, table, old, new) = match *self {
            Self::Insert { table, new } => (Operation::Insert, table, None, Some(new)),
            Self::Update { table, old, new } => (Operation::Update, table, old, Some(new)),
            Self::Delete { table, old } => (Operation::Delete, table, old, None),
            _ => return None,
        };
        Some(RowChange {
            operation,
            table,
            old,
            new,
        })
    }

    /// Returns the tables that the change concerns. A schema event only names its table.
    pub fn tables(&self) -> &'a [Arc<Table>] {
        match *self {
            Self::Truncate { tables, .. } => tables,
            Self::Fault { table, .. } => table.map_or(&[], std::slice::from_ref),
            _ => (self.row_change()).map_or(&[], |it| std::slice::from_ref(it.table)),
        }
    }

    /// Returns a `TRUNCATE` with other tables, or nothing if there are none.
    pub fn truncating(mut self, others: &'a [Arc<Table>]) -> Option<Self> {
        if let Self::Truncate { tables, .. } = &mut self {
            *tables = others;
        }
        (!others.is_empty()).then_some(self)
    }
}

impl<'a> From<RowChange<'a>> for Change<'a> {
    #[inline]
    fn from(change: RowChange<'a>) -> Self {
        let RowChange { table, old, .. } = change;
        match (change.operation, change.new) {
            (_, None) => Self::Delete { table, old },
            (Operation::Insert, Some(new)) => Self::Insert { table, new },
            (_, Some(new)) => Self::Update { table, old, new },
        }
    }
}

/// A table with some columns left out or printed as hex, and the way from its rows to those.
pub struct Projection {
    pub table: Arc<Table>,
    /// One for each column of the whole table.
    pub treatments: Vec<Treatment>,
}

impl Projection {
    /// Returns `None` if every column is kept as it is.
    pub fn new(table: &Table, treat: impl Fn(&Column) -> Treatment) -> Option<Self> {
        let treatments: Vec<_> = table.columns.iter().map(treat).collect();
        let columns = table.columns.iter().zip(&treatments);
        let omitted = columns.filter(|(_, it)| **it == Treatment::Omit);
        let omitted: Vec<_> = omitted.map(|(column, _)| &column.name).collect();
        (treatments.iter().any(|&it| it != Treatment::Keep)).then(|| Self {
            table: without(table, &omitted),
            treatments,
        })
    }

    #[inline]
    pub fn apply<'a>(&'a self, change: RowChange, buffers: &'a mut [Vec<u8>; 2]) -> RowChange<'a> {
        let [for_old, for_new] = buffers;
        RowChange {
            operation: change.operation,
            table: &self.table,
            old: change.old.map(|old| match old {
                OldRow::Key(row) => OldRow::Key(row.project(&self.treatments, for_old)),
                OldRow::Whole(row) => OldRow::Whole(row.project(&self.treatments, for_old)),
            }),
            new: change.new.map(|row| row.project(&self.treatments, for_new)),
        }
    }
}

/// Returns `table` and its ancestors without the `omitted` columns.
fn without(table: &Table, omitted: &[&Name]) -> Arc<Table> {
    let mut table = table.clone();
    table.columns.retain(|it| !omitted.contains(&&it.name));
    table.parent = table.parent.map(|parent| without(&parent, omitted));
    Arc::new(table)
}

impl Table {
    /// Returns the names that patterns are compared with: see [`crate::names::Lineage`].
    pub fn names(&self, encoding: Encoding) -> Vec<(String, String)> {
        let names = |it: &Self| (utf8(&it.schema, encoding), utf8(&it.name, encoding));
        self.lineage().map(names).collect()
    }
}

impl SchemaEvent {
    /// Returns the table's own name, since the event tells of no partitioned table above it.
    pub fn names(&self, encoding: Encoding) -> [(String, String); 1] {
        [(utf8(&self.schema, encoding), utf8(&self.name, encoding))]
    }

    /// Returns the partitioned tables that are above the event's table after it.
    pub fn ancestors(&self, encoding: Encoding) -> Vec<QualifiedName> {
        let text = |schema: &Name, name: &Name| (utf8(schema, encoding), utf8(name, encoding));
        match (&self.change, &self.details.ancestors[..]) {
            (SchemaChange::PartitionDetached { .. }, _) => Vec::new(),
            (
                SchemaChange::PartitionAttached {
                    parent_schema,
                    parent,
                },
                [],
            ) => vec![text(parent_schema, parent)],
            (_, all) => all
                .iter()
                .map(|(schema, name)| text(schema, name))
                .collect(),
        }
    }

    /// Returns what is left of the event with only the columns that `keeps` accepts. That is
    /// given a name, and whether it is in a new table's primary key.
    pub fn project(&self, keeps: impl Fn(&Name, bool) -> bool) -> Option<Self> {
        let mut event = self.clone();
        match &mut event.change {
            SchemaChange::TableCreated {
                columns,
                primary_key,
                ..
            } => columns.retain(|it| keeps(&it.name, primary_key.contains(&it.name))),
            SchemaChange::ColumnAdded { column, .. }
            | SchemaChange::ColumnRetyped { column, .. }
                if !keeps(&column.name, false) =>
            {
                return None;
            }
            SchemaChange::ColumnDropped { column } if !keeps(column, false) => return None,
            _ => {}
        }
        Some(event)
    }
}
