//! A filter applied to events, after the source's `exclude` and `hex_types`.

use std::sync::Arc;

use super::rules::Filter;
use crate::change::{
    Change, Column, Event, OldRow, Operation, Projection, Row, RowChange, SchemaChange,
    SchemaDetails, SchemaEvent, Table, Transaction, Treatment, Value,
};
use crate::datum::Encoding;
use crate::format::{NameReader, Redactor, TableCache, has_left, project};
use crate::names::{Redaction, TableNames, encode, utf8};
use crate::targets::Halt;

/// What the events are for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Audience {
    /// They are read one by one. An update that takes its row out of `where` has the old key and a
    /// new row with no values, and one that brings its row in has no old row.
    Reader,
    /// They make an audit trail. Rows come as for a reader, and also those that [`may_have_left`].
    /// Schema events come as for a mirror.
    Audit,
    /// They keep a copy of the matching rows. An update that leaves its row unmatched becomes a
    /// delete, and one that brings a whole old row to match, an insert. One that cannot be tested
    /// becomes a rewrite of its table. Schema events and what
    /// cannot be decoded are left to the copy, which knows the tables that it holds.
    Mirror,
}

pub struct EventFilter {
    redactor: Redactor,
    names: NameReader,
    filter: Arc<Filter>,
    audience: Audience,
    /// Holds `None` for a table that is not selected.
    tables: TableCache<Option<TableFilter>>,
    buffers: [Vec<u8>; 2],
}

/// The filter as it applies to one definition of a table.
struct TableFilter {
    projection: Option<Projection>,
    /// A column that the table lacks has no index. The values are in the database's encoding.
    conditions: Vec<(Option<usize>, Vec<Vec<u8>>)>,
    /// Whether a row that meets the conditions neither before nor after is delivered too.
    passes_unmatched: bool,
}

impl EventFilter {
    pub fn of(filter: Arc<Filter>, redaction: Redaction, audience: Audience) -> Self {
        Self {
            names: NameReader::new(redaction.history.clone()),
            redactor: Redactor::new(redaction),
            filter,
            audience,
            tables: TableCache::default(),
            buffers: Default::default(),
        }
    }

    /// Calls `deliver` with what is left of `event`, if anything is.
    #[inline]
    pub fn apply(
        &mut self,
        txn: &Transaction,
        event: &Event,
        deliver: impl FnOnce(&Event) -> Result<(), Halt>,
    ) -> Result<(), Halt> {
        let (filter, audience, encoding) = (&*self.filter, self.audience, txn.database.encoding);
        if self.names.advance(txn, event) {
            self.tables = TableCache::default();
        }
        if audience != Audience::Reader && may_exclude(event.change) {
            self.redactor.pass_over(txn, event);
            return deliver(event);
        }
        let (names, mut outcome) = (&self.names, Ok(()));
        let redacted = self.redactor.apply(txn, event, |event| {
            let deliver = |change: Change| deliver(&Event { change, ..*event });
            match event.change.row_change() {
                None => outcome = apply_to_other(filter, audience, names, txn, event, deliver),
                Some(change) if filter.allows(change.operation) => {
                    let make = || {
                        let names = names.of_table(txn, event, change.table);
                        Ok(TableFilter::new(
                            filter,
                            audience,
                            change.table,
                            &names,
                            encoding,
                        ))
                    };
                    if let Some(table) = self.tables.get(txn, change.table, make)? {
                        outcome = table.apply(change, audience, &mut self.buffers, deliver);
                    }
                }
                Some(_) => {}
            }
            Ok(())
        });
        redacted.map_err(|error| Halt::stop(error, "then restart waltee"))?;
        outcome
    }
}

/// Whether it is an update whose row does not meet `where` afterwards, and may have done so before. Its old
/// row has no values, and of its new one nothing may be shown but the key, which is the old one.
pub fn may_have_left(change: RowChange) -> bool {
    change
        .old
        .is_some_and(|old| has_left(change.table, old.row()))
}

/// Whether the change may put under `exclude` what a mirror holds, which it must then let go of.
fn may_exclude(change: Change) -> bool {
    matches!(change, Change::Schema(event) if matches!(
        event.change,
        SchemaChange::TableRenamed { .. }
            | SchemaChange::ColumnRenamed { .. }
            | SchemaChange::PartitionAttached { .. }
    ))
}

fn apply_to_other(
    filter: &Filter,
    audience: Audience,
    names: &NameReader,
    txn: &Transaction,
    event: &Event,
    deliver: impl FnOnce(Change) -> Result<(), Halt>,
) -> Result<(), Halt> {
    let (change, encoding) = (event.change, txn.database.encoding);
    let selected = |table: &Arc<Table>| filter.selects(&table.names(encoding));
    match change {
        Change::Truncate { tables, .. } if filter.allows(Operation::Truncate) => {
            let tables: Vec<_> = tables.iter().filter(|it| selected(it)).cloned().collect();
            change.truncating(&tables).map_or(Ok(()), deliver)
        }
        Change::Fault { table, .. } if table.is_none_or(selected) => deliver(change),
        Change::Schema(_) if audience != Audience::Reader => deliver(change),
        Change::LargeObject(_) if !filter.omits_large_objects => deliver(change),
        _ if filter.is_about_rows() => Ok(()),
        Change::Schema(schema) if filter.selects(&schema.names(encoding)) => {
            let table = names.of_event(txn, event, schema);
            let kept = project(schema, |it, in_key| {
                in_key || filter.keeps(&table, &utf8(it, encoding))
            });
            kept.map_or(Ok(()), |event| deliver(Change::Schema(&event)))
        }
        Change::Message { .. } if filter.tables.is_none() => deliver(change),
        _ => Ok(()),
    }
}

impl TableFilter {
    fn new(
        filter: &Filter,
        audience: Audience,
        table: &Table,
        names: &TableNames,
        encoding: Encoding,
    ) -> Option<Self> {
        let name = |column: &Column| utf8(&column.name, encoding);
        // The primary key stays even where another index is the table's key.
        let in_key =
            |it: &Column| it.in_primary_key || table.key().is_some_and(|key| key.contains(it));
        let treat = |it: &Column| match in_key(it) || filter.keeps(names, &name(it)) {
            true => Treatment::Keep,
            false => Treatment::Omit,
        };
        let tests = match audience {
            Audience::Mirror if filter.whole_transactions => Vec::new(),
            _ => filter.tests(names, &Vec::from_iter(table.columns.iter().map(name))),
        };
        let conditions = tests.into_iter().map(|(index, values)| {
            // A value that the database's encoding cannot hold is in none of its rows.
            let values = values.iter().filter_map(|it| encode(it, encoding));
            (index, values.collect())
        });
        filter.selects(&names.lineage).then(|| Self {
            projection: Projection::new(table, treat),
            conditions: conditions.collect(),
            passes_unmatched: filter.whole_transactions,
        })
    }

    #[inline]
    fn apply(
        &self,
        change: RowChange,
        audience: Audience,
        buffers: &mut [Vec<u8>; 2],
        deliver: impl FnOnce(Change) -> Result<(), Halt>,
    ) -> Result<(), Halt> {
        let (
            mut filled,
            RowChange {
                table, old, new, ..
            },
        ) = (Vec::new(), change);
        let mut change = change;
        // Whether the row matched before the change, if the WAL holds the values that tell.
        let before = old.and_then(|old| self.matches(|index| old_value(table, old, index)).ok());
        let after = match new.map(|it| self.matches_new(table, it, old)).transpose() {
            Err(_) if self.passes_unmatched => Some(false),
            Err(_) if audience == Audience::Mirror => {
                return deliver(Change::Schema(&rewritten(table)));
            }
            after => after?,
        };
        match (before, after, audience) {
            // As an update, it could take the place of a row that is equal in the kept columns.
            (Some(false), Some(true), Audience::Mirror) => {
                if let (Some(OldRow::Whole(old)), Some(new)) = (old, new) {
                    (change.operation, change.old) = (Operation::Insert, None);
                    change.new = Some(Row::write(new.filled_from(old), &mut filled));
                }
            }
            (Some(true), Some(false), Audience::Reader | Audience::Audit) => {
                change.old = old.map(|it| key_of(table, it).unwrap_or(it));
                change.new = None;
                let mut left =
                    (self.projection.as_ref()).map_or(change, |it| it.apply(change, buffers));
                left.new = Some(Row::write(std::iter::empty(), &mut filled));
                return deliver(left.into());
            }
            (Some(false), Some(true), Audience::Reader | Audience::Audit) => {
                change.old = None;
                if let (Some(OldRow::Whole(old)), Some(new)) = (old, new) {
                    change.new = Some(Row::write(new.filled_from(old), &mut filled));
                }
            }
            // Its old values are not known to have matched.
            (None, Some(true) | None, Audience::Reader | Audience::Audit) => {
                change.old = old.and_then(|it| key_of(table, it));
            }
            (_, Some(true), _) => {}
            (Some(true) | None, None, _) => {}
            (Some(true) | None, Some(false), Audience::Mirror)
                if change.operation == Operation::Update =>
            {
                let key = table.logged_key().and(new).map(OldRow::Key);
                (change.operation, change.old, change.new) = (Operation::Delete, old.or(key), None);
            }
            _ if self.passes_unmatched => {}
            (None, Some(false), Audience::Audit) if change.operation == Operation::Update => {
                change.new = old.map(OldRow::row).or(new);
                change.old = Some(OldRow::Key(Row::write(std::iter::empty(), &mut filled)));
                return deliver(
                    (self.projection.as_ref())
                        .map_or(change, |it| it.apply(change, buffers))
                        .into(),
                );
            }
            _ => return Ok(()),
        }
        match &self.projection {
            None => deliver(change.into()),
            Some(kept) if before == after && changes_nothing(kept, change) => Ok(()),
            Some(kept) => deliver(kept.apply(change, buffers).into()),
        }
    }

    fn matches_new(&self, table: &Table, new: Row, old: Option<OldRow>) -> Result<bool, Halt> {
        let value = |index| match new.values().nth(index)? {
            Value::Unchanged => old_value(table, old?, index),
            value => Some(value),
        };
        self.matches(value).map_err(|index| {
            let name = &table.columns[index].name;
            let cause = format!(
                "the target's where needs column \"{name}\", whose value is not in the WAL or cannot be printed"
            );
            let remedy = "filter on another column, or give the table REPLICA IDENTITY FULL and run waltee target skip";
            // The row may be one that is withheld, so it is not quoted.
            Halt::stop(cause, remedy).in_table(table)
        })
    }

    /// An error gives a column that would decide, but whose value is not known.
    fn matches<'a>(&self, value: impl Fn(usize) -> Option<Value<'a>>) -> Result<bool, usize> {
        let mut outcome = Ok(true);
        for (index, values) in &self.conditions {
            match index.map(|index| (index, value(index))) {
                Some((_, Some(Value::Text(text)))) if values.iter().any(|it| it == text) => {}
                None | Some((_, Some(Value::Text(_) | Value::Null))) => return Ok(false),
                Some((index, _)) => outcome = Err(index),
            }
        }
        outcome
    }
}

/// Returns the event that has a mirror copy the table again.
#[cold]
fn rewritten(table: &Table) -> SchemaEvent {
    SchemaEvent {
        table: table.oid,
        schema: table.schema.clone(),
        name: table.name.clone(),
        change: SchemaChange::TableRewritten { recomputed: true },
        details: SchemaDetails::default(),
    }
}

/// Returns the old row as no more than its key, if the table has one.
fn key_of<'a>(table: &Table, old: OldRow<'a>) -> Option<OldRow<'a>> {
    table.logged_key().map(|_| OldRow::Key(old.row()))
}

/// Whether this is an update that is known to have changed none of the kept columns.
fn changes_nothing(kept: &Projection, change: RowChange) -> bool {
    let (Some(OldRow::Whole(old)), Some(new)) = (change.old, change.new) else {
        return false;
    };
    (old.values().zip(new.values()).zip(&kept.treatments))
        .all(|((old, new), &it)| it == Treatment::Omit || old == new || new == Value::Unchanged)
}

/// Returns a column's value before the change, if the WAL holds it.
fn old_value<'a>(table: &Table, old: OldRow<'a>, index: usize) -> Option<Value<'a>> {
    let held = matches!(old, OldRow::Whole(_)) || table.columns.get(index)?.in_identity_index;
    old.row().values().nth(index).filter(|_| held)
}
