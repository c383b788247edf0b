//! The history of names as one reader of the stream needs it, and what schema events add to it.

use std::sync::Arc;

use crate::change::{Change, Event, Outcome, SchemaChange, SchemaEvent, Table, Transaction};
use crate::datum::Name;
use crate::names::{ColumnRename, NameHistory, Position, SharedHistory, TableNames, utf8};
use crate::wal::Lsn;

pub struct NameReader {
    shared: Option<SharedHistory>,
    committed: Arc<NameHistory>,
    /// The history with the DDL of the current transaction, if that is only prepared.
    prepared: Option<Arc<NameHistory>>,
    transaction: Lsn,
    /// The next transaction that is known to change a name.
    next_change: Lsn,
}

impl NameReader {
    pub fn new(shared: Option<SharedHistory>) -> Self {
        Self {
            shared,
            committed: Arc::default(),
            prepared: None,
            transaction: Lsn::MAX,
            next_change: Lsn::ZERO,
        }
    }

    /// Takes each event in turn, and returns whether what was worked out from names is outdated.
    #[inline]
    pub fn advance(&mut self, txn: &Transaction, event: &Event) -> bool {
        let outdated = txn.lsn != self.transaction && self.enter(txn.lsn);
        matches!(event.change, Change::Schema(_)) && self.learn(txn, event) || outdated
    }

    pub fn of_table(&self, txn: &Transaction, event: &Event, table: &Table) -> TableNames {
        let (id, encoding) = ((txn.database.oid, table.oid), txn.database.encoding);
        TableNames::new(
            self.history(),
            id,
            table.names(encoding),
            position(txn, event),
        )
    }

    /// The lineage takes in any other table that the event names.
    pub fn of_event(&self, txn: &Transaction, event: &Event, schema: &SchemaEvent) -> TableNames {
        let mut lineage = Vec::from(schema.names(txn.database.encoding));
        lineage.extend(other_table(txn, schema));
        let id = (txn.database.oid, schema.table);
        TableNames::new(self.history(), id, lineage, position(txn, event))
    }

    fn history(&self) -> Arc<NameHistory> {
        self.prepared.as_ref().unwrap_or(&self.committed).clone()
    }

    fn enter(&mut self, lsn: Lsn) -> bool {
        let moved = !(self.transaction..self.next_change).contains(&lsn);
        let shared = self.shared.as_mut();
        let shared = shared.filter(|it| moved || it.has_changed().unwrap_or_default());
        let newer = shared.map(|it| self.committed = it.borrow_and_update().clone());
        let outdated = self.prepared.take().is_some() || moved || newer.is_some();
        if outdated {
            let next = self.committed.changes.range(lsn..).next();
            self.next_change = next.copied().unwrap_or(Lsn::MAX);
        }
        self.transaction = lsn;
        outdated
    }

    #[cold]
    fn learn(&mut self, txn: &Transaction, event: &Event) -> bool {
        let history = match txn.outcome {
            Outcome::Prepare(_) => (self.prepared).get_or_insert_with(|| self.committed.clone()),
            _ if self.shared.is_none() => &mut self.committed,
            _ => return self.next_change == txn.lsn,
        };
        note_names(history, txn, event)
    }
}

/// Adds what `event` does to names, and returns whether that is anything.
pub fn note_names(history: &mut Arc<NameHistory>, txn: &Transaction, event: &Event) -> bool {
    let Change::Schema(schema) = event.change else {
        return false;
    };
    let (id, at) = ((txn.database.oid, schema.table), position(txn, event));
    let [name] = schema.names(txn.database.encoding);
    let text = |name: &Name| utf8(name, txn.database.encoding);
    let rename = |from, to: Option<&Name>| ColumnRename {
        from: text(from),
        to: to.map(text),
    };
    match (&schema.change, other_table(txn, schema)) {
        (SchemaChange::TableCreated { .. }, _) => Arc::make_mut(history).create_table(id, at, name),
        (SchemaChange::TableRenamed { .. }, Some(old)) => {
            Arc::make_mut(history).rename_table(id, at, [old, name]);
        }
        (change, Some(parent)) => {
            let attached = matches!(change, SchemaChange::PartitionAttached { .. });
            Arc::make_mut(history).move_partition(id, at, [name, parent], attached);
        }
        (SchemaChange::ColumnRenamed { old_name, column }, _) => {
            Arc::make_mut(history).rename_column(id, at, rename(old_name, Some(column)));
        }
        (SchemaChange::ColumnDropped { column }, _) => {
            Arc::make_mut(history).rename_column(id, at, rename(column, None));
        }
        _ => return false,
    }
    true
}

pub fn position(txn: &Transaction, event: &Event) -> Position {
    Position {
        transaction: txn.lsn,
        event: event.lsn,
    }
}

/// Returns the old name of a table that was renamed, or the parent that it joined or left.
fn other_table(txn: &Transaction, event: &SchemaEvent) -> Option<(String, String)> {
    let (schema, name) = match &event.change {
        SchemaChange::TableRenamed {
            old_schema,
            old_name,
        } => (old_schema, old_name),
        SchemaChange::PartitionAttached {
            parent_schema,
            parent,
        }
        | SchemaChange::PartitionDetached {
            parent_schema,
            parent,
        } => (parent_schema, parent),
        _ => return None,
    };
    let encoding = txn.database.encoding;
    Some((utf8(schema, encoding), utf8(name, encoding)))
}

/// Returns what is left of the event if no trace stays of the columns that `keeps` refuses. That
/// is given a name, and whether the event puts it in a key. A key that lacks a column is no key.
pub fn project(event: &SchemaEvent, keeps: impl Fn(&Name, bool) -> bool) -> Option<SchemaEvent> {
    let mut event = event.project(&keeps)?;
    let keys = match &mut event.change {
        SchemaChange::ColumnRenamed { old_name, column } => {
            return (keeps(old_name, false) && keeps(column, false)).then_some(event);
        }
        SchemaChange::TableCreated { primary_key, .. } => vec![primary_key],
        SchemaChange::KeyChanged {
            primary_key,
            identity_columns,
            ..
        } => vec![primary_key, identity_columns],
        _ => Vec::new(),
    };
    for key in keys {
        if !key.iter().all(|it| keeps(it, true)) {
            key.clear();
        }
    }
    Some(event)
}
