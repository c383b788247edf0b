//! The source's `exclude` and `hex_types`, applied before any format sees a change.
//!
//! A format is handed a table that lacks the excluded columns and rows to match, so none can leak
//! them. What is said of a partitioned table holds for its partitions.

use std::sync::Arc;

use super::cache::TableCache;
use super::errors::{self, Result};
use super::naming::{NameReader, project};
use crate::change::{Change, Column, Event, Projection, Table, Transaction, Treatment};
use crate::datum::Encoding;
use crate::names::{Redaction, TableNames, utf8, warn_of_other_spellings};

pub struct Redactor {
    redaction: Redaction,
    names: NameReader,
    views: TableCache<View>,
    buffers: [Vec<u8>; 2],
}

/// What consumers see of a table.
enum View {
    Everything,
    Nothing,
    Part(Projection),
}

impl Redactor {
    pub fn new(redaction: Redaction) -> Self {
        Self {
            names: NameReader::new(redaction.history.clone()),
            redaction,
            views: TableCache::default(),
            buffers: Default::default(),
        }
    }

    /// Takes note of an event that is not to be delivered, since it may rename what is excluded.
    #[inline]
    pub fn pass_over(&mut self, txn: &Transaction, event: &Event) {
        if !self.redaction.exclude.is_empty() && self.names.advance(txn, event) {
            self.views = TableCache::default();
        }
    }

    /// Calls `deliver` with what is left of `event`, if anything is.
    #[inline]
    pub fn apply(
        &mut self,
        txn: &Transaction,
        event: &Event,
        deliver: impl FnOnce(&Event) -> Result,
    ) -> Result {
        if self.redaction.exclude.is_empty() && self.redaction.hex_types.is_empty() {
            return deliver(event);
        }
        self.pass_over(txn, event);
        let (redaction, names, encoding) = (&self.redaction, &self.names, txn.database.encoding);
        let deliver = |change: Change| deliver(&Event { change, ..*event });
        let view = |table| {
            move || {
                View::new(
                    redaction,
                    table,
                    &names.of_table(txn, event, table),
                    encoding,
                )
            }
        };
        match (event.change, event.change.tables()) {
            (Change::Schema(schema), _) => {
                let table = names.of_event(txn, event, schema);
                let kept = project(schema, |it, _| {
                    !redaction.excludes_column(&table, &utf8(it, encoding))
                });
                let kept = kept.filter(|_| !redaction.excludes_table(&table));
                kept.map_or(Ok(()), |event| deliver(Change::Schema(&event)))
            }
            (change @ Change::Truncate { .. }, tables) => {
                let mut kept = Vec::new();
                for table in tables {
                    match self.views.get(txn, table, view(table))? {
                        View::Everything => kept.push(Arc::clone(table)),
                        View::Part(part) => kept.push(Arc::clone(&part.table)),
                        View::Nothing => {}
                    }
                }
                change.truncating(&kept).map_or(Ok(()), deliver)
            }
            (change, []) => deliver(change),
            (change, [table, ..]) => match (
                self.views.get(txn, table, view(table))?,
                change.row_change(),
            ) {
                (View::Nothing, _) => Ok(()),
                (View::Part(part), Some(rows)) => {
                    deliver(part.apply(rows, &mut self.buffers).into())
                }
                _ => deliver(change),
            },
        }
    }
}

impl View {
    fn new(
        redaction: &Redaction,
        table: &Table,
        names: &TableNames,
        encoding: Encoding,
    ) -> Result<Self> {
        if redaction.excludes_table(names) {
            return Ok(Self::Nothing);
        }
        let (schema, name) = &names.lineage[0];
        warn_of_other_spellings("exclude", &redaction.exclude, &[schema, name]);
        for column in &table.columns {
            let column = utf8(&column.name, encoding);
            warn_of_other_spellings("exclude", &redaction.exclude, &[schema, name, &column]);
        }
        let omitted =
            |column: &Column| redaction.excludes_column(names, &utf8(&column.name, encoding));
        // Whole old rows can do without a primary key, but with part of a key a consumer would
        // update and delete the wrong rows.
        let in_key = |column: &&Column| table.logged_key().is_some_and(|key| key.contains(column));
        let (lost, kept): (Vec<_>, Vec<_>) = table
            .columns
            .iter()
            .filter(in_key)
            .partition(|it| omitted(it));
        if let Some(Column { name, .. }) = lost
            .iter()
            .find(|it| it.in_identity_index || !kept.is_empty())
        {
            return Err(errors::unsupported(format!(
                "the source's `exclude` lists column \"{name}\", which is part of the replica \
                 identity or key of table {table}; exclude the whole table, or keep the column"
            )));
        }
        let is_hex = |column: &Column| {
            let (own, base) = (&column.type_name, &column.base_type);
            let types = [(&own.schema, &own.name), (&base.schema, &base.name)];
            (types.iter()).any(|(schema, name)| {
                redaction.is_hex(&utf8(schema, encoding), &utf8(name, encoding))
            })
        };
        let treat = |column: &Column| match omitted(column) {
            true => Treatment::Omit,
            false if is_hex(column) => Treatment::Hex,
            false => Treatment::Keep,
        };
        Ok(Projection::new(table, treat).map_or(Self::Everything, Self::Part))
    }
}
