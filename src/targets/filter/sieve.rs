//! A filter at work on events, after the source's `exclude` and `hex_types`.

use std::sync::Arc;

use super::{Filter, Operation, lineage, utf8};
use crate::change::{
    Change, Column, Event, OldRow, Row, RowWriter, SchemaChange, SchemaEvent, Table, Transaction,
    Value,
};
use crate::datum::{Conversion, Encoding};
use crate::format::{Redactor, TableCache};
use crate::targets::Halt;

/// What the events are for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Audience {
    /// They are read one by one.
    Reader,
    /// They keep a copy of the matching rows. An update that leaves its row unmatched becomes a
    /// delete, and one that brings a whole old row to match, an insert. Schema events and what
    /// cannot be decoded are left to the copy, which knows the tables that it holds.
    Mirror,
}

pub struct Sieve {
    redactor: Redactor,
    mesh: Mesh,
}

struct Mesh {
    filter: Arc<Filter>,
    audience: Audience,
    views: TableCache<Option<View>>,
    rows: Vec<u8>,
}

/// What the filter makes of a table that it selects.
struct View {
    /// With fewer columns, if some are left out.
    table: Arc<Table>,
    kept: Vec<bool>,
    /// A column that the table lacks has no index. The values are in the database's encoding.
    conditions: Vec<(Option<usize>, Vec<Vec<u8>>)>,
}

impl Sieve {
    pub fn new(
        filter: Arc<Filter>,
        exclude: Vec<String>,
        hex_types: Vec<String>,
        audience: Audience,
    ) -> Self {
        Self {
            redactor: Redactor::new(exclude, hex_types),
            mesh: Mesh {
                filter,
                audience,
                views: TableCache::default(),
                rows: Vec::new(),
            },
        }
    }

    /// Calls `deliver` with what is left of `event`, if anything is.
    #[inline]
    pub fn sift(
        &mut self,
        txn: &Transaction,
        event: &Event,
        deliver: impl FnOnce(&Event) -> Result<(), Halt>,
    ) -> Result<(), Halt> {
        let mut outcome = Ok(());
        let redacted = self.redactor.apply(txn, event, |event| {
            let deliver = |change: Change| deliver(&Event { change, ..*event });
            outcome = self.mesh.sift(txn, event.change, deliver);
            Ok(())
        });
        redacted.map_err(|error| Halt::stop(error, "then restart waltee"))?;
        outcome
    }
}

impl Mesh {
    #[inline]
    fn sift(
        &mut self,
        txn: &Transaction,
        change: Change,
        deliver: impl FnOnce(Change) -> Result<(), Halt>,
    ) -> Result<(), Halt> {
        let (filter, encoding) = (&*self.filter, txn.database.encoding);
        let (operation, table, old, new) = match change {
            Change::Insert { table, new } => (Operation::Insert, table, None, Some(new)),
            Change::Update { table, old, new } => (Operation::Update, table, old, Some(new)),
            Change::Delete { table, old } => (Operation::Delete, table, old, None),
            _ => return self.sift_other(change, encoding, deliver),
        };
        let view = (self.views).get(txn, table, || Ok(View::new(filter, table, encoding)));
        let (Ok(Some(view)), true) = (view, filter.allows(operation)) else {
            return Ok(());
        };
        let before = old.map(|old| view.matches_old(table, old));
        let after = new
            .map(|new| view.matches_new(table, new, old))
            .transpose()?;
        let mut filled = Vec::new();
        let enters =
            self.audience == Audience::Mirror && before == Some(Some(false)) && after == Some(true);
        let (operation, old, new) = match (old, new) {
            // As an update, it could take the place of a row that is equal in the kept columns.
            (Some(OldRow::Whole(old)), Some(new)) if enters => {
                let width = table.columns.len();
                let mut writer = RowWriter::new(&mut filled, width);
                for (value, former) in new.values().zip(old.values()) {
                    writer.push(if value == Value::Unchanged {
                        former
                    } else {
                        value
                    });
                }
                let (row, _) = Row::parse(&filled, width).expect("the row was just written");
                (Operation::Insert, None, Some(row))
            }
            _ => (operation, old, new),
        };
        let (old, new) = match (before.unwrap_or(None), after, self.audience) {
            (_, Some(true), _) | (Some(true), Some(false), Audience::Reader) => (old, new),
            (Some(true) | None, None, _) => (old, None),
            (Some(true) | None, Some(false), Audience::Mirror) => {
                let keyed = table.columns.iter().any(|it| it.in_identity_index);
                (old.or(new.filter(|_| keyed).map(OldRow::Key)), None)
            }
            _ => return Ok(()),
        };
        let (shown, width) = (&view.table, view.table.columns.len());
        let (old, new) = match width == table.columns.len() {
            true => (old, new),
            false if view.is_unaffected(old, new) && before == Some(after) => return Ok(()),
            false => view.narrow(old, new, &mut self.rows),
        };
        deliver(match (operation, new) {
            (Operation::Insert, Some(new)) => Change::Insert { table: shown, new },
            (Operation::Insert, None) => return Ok(()),
            (_, None) => Change::Delete { table: shown, old },
            (_, Some(new)) => Change::Update {
                table: shown,
                old,
                new,
            },
        })
    }

    fn sift_other(
        &self,
        change: Change,
        encoding: Encoding,
        deliver: impl FnOnce(Change) -> Result<(), Halt>,
    ) -> Result<(), Halt> {
        let filter = &*self.filter;
        let selected = |table: &Arc<Table>| filter.selects(&lineage(table, encoding));
        match change {
            Change::Truncate {
                tables,
                cascade,
                restart_identity,
            } => {
                let tables: Vec<_> = tables.iter().filter(|it| selected(it)).cloned().collect();
                if tables.is_empty() || !filter.allows(Operation::Truncate) {
                    return Ok(());
                }
                deliver(Change::Truncate {
                    tables: &tables,
                    cascade,
                    restart_identity,
                })
            }
            Change::Fault { table, .. } if table.is_none_or(selected) => deliver(change),
            Change::Schema(_) if self.audience == Audience::Mirror => deliver(change),
            Change::Schema(event) if !filter.is_about_rows() => {
                narrow_event(filter, event, encoding)
                    .map_or(Ok(()), |it| deliver(Change::Schema(&it)))
            }
            Change::Message { .. } if filter.tables.is_none() && !filter.is_about_rows() => {
                deliver(change)
            }
            _ => Ok(()),
        }
    }
}

impl View {
    fn new(filter: &Filter, table: &Arc<Table>, encoding: Encoding) -> Option<Self> {
        let names = lineage(table, encoding);
        if !filter.selects(&names) {
            return None;
        }
        let name = |column: &Column| utf8(&column.name, encoding);
        let keeps = |it: &Column| {
            it.in_identity_index || it.in_primary_key || filter.keeps(&names, &name(it))
        };
        let mut shown = Arc::clone(table);
        if !table.columns.iter().all(keeps) {
            Arc::make_mut(&mut shown).columns.retain(keeps);
        }
        // A value that the database's encoding cannot hold is in none of its rows.
        let stored = |value: &String| {
            let way = Conversion::new(Encoding::UTF8, encoding);
            let converted = way.and_then(|way| way.convert(value.as_bytes()));
            let ascii = value.is_ascii().then(|| value.as_bytes().to_vec());
            ascii.or(converted.ok().map(Into::into))
        };
        let conditions = filter.conditions_on(&names).map(|condition| {
            let index = (table.columns.iter()).position(|it| name(it) == condition.column.column);
            (index, condition.values.iter().filter_map(stored).collect())
        });
        Some(Self {
            table: shown,
            kept: table.columns.iter().map(keeps).collect(),
            conditions: conditions.collect(),
        })
    }

    /// `None` if the WAL does not hold the values that would tell.
    fn matches_old(&self, table: &Table, old: OldRow) -> Option<bool> {
        self.matches(|index| known(table, old, index)).ok()
    }

    fn matches_new(&self, table: &Table, new: Row, old: Option<OldRow>) -> Result<bool, Halt> {
        let value = |index| match new.values().nth(index)? {
            Value::Unchanged => known(table, old?, index),
            value => Some(value),
        };
        self.matches(value).map_err(|index| {
            let name = &table.columns[index].name;
            let cause = format!(
                "the target's where needs column \"{name}\", whose value is not in the WAL or cannot be printed"
            );
            let remedy = "filter on another column, or give the table REPLICA IDENTITY FULL and run waltee target skip";
            Halt::stop(cause, remedy).in_row(table, new)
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

    /// Whether this is an update that is known to have changed none of the kept columns.
    fn is_unaffected(&self, old: Option<OldRow>, new: Option<Row>) -> bool {
        let (Some(OldRow::Whole(old)), Some(new)) = (old, new) else {
            return false;
        };
        (old.values().zip(new.values()).zip(&self.kept))
            .all(|((old, new), &kept)| !kept || old == new || new == Value::Unchanged)
    }

    fn narrow<'a>(
        &self,
        old: Option<OldRow>,
        new: Option<Row>,
        buffer: &'a mut Vec<u8>,
    ) -> (Option<OldRow<'a>>, Option<Row<'a>>) {
        let width = self.table.columns.len();
        buffer.clear();
        for row in old.map(OldRow::row).into_iter().chain(new) {
            let mut writer = RowWriter::new(buffer, width);
            let kept = row.values().zip(&self.kept).filter(|(_, kept)| **kept);
            kept.for_each(|(value, _)| writer.push(value));
        }
        let mut rest = &buffer[..];
        let mut next = || {
            let (row, after) = Row::parse(rest, width).expect("the row was just written");
            rest = after;
            row
        };
        let old = old.map(|old| match old {
            OldRow::Key(_) => OldRow::Key(next()),
            OldRow::Whole(_) => OldRow::Whole(next()),
        });
        (old, new.map(|_| next()))
    }
}

fn known<'a>(table: &Table, old: OldRow<'a>, index: usize) -> Option<Value<'a>> {
    let held = matches!(old, OldRow::Whole(_)) || table.columns.get(index)?.in_identity_index;
    old.row().values().nth(index).filter(|_| held)
}

/// A schema event names no partitioned table above its own, so it goes by that name alone.
fn narrow_event(filter: &Filter, event: &SchemaEvent, encoding: Encoding) -> Option<SchemaEvent> {
    let table = [(utf8(&event.schema, encoding), utf8(&event.name, encoding))];
    let keeps = |column: &[u8]| filter.keeps(&table, &utf8(column, encoding));
    let mut event = filter.selects(&table).then(|| event.clone())?;
    let wanted = match &mut event.change {
        SchemaChange::TableCreated {
            columns,
            primary_key,
            ..
        } => {
            columns.retain(|it| keeps(&it.name) || primary_key.contains(&it.name));
            true
        }
        SchemaChange::ColumnAdded { column, .. } | SchemaChange::ColumnRetyped { column, .. } => {
            keeps(&column.name)
        }
        SchemaChange::ColumnDropped { column } => keeps(column),
        _ => true,
    };
    wanted.then_some(event)
}
