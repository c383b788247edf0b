//! The output of the wal2json plugin, formats 1 and 2, in the database's encoding.
//!
//! It follows wal2json 2.5, oddities included, with two things from 2.6: the option
//! `numeric-data-types-as-string`, and valid JSON for a message outside a transaction.

mod column;
mod settings;
mod stream;
mod v1;
mod v2;

use std::sync::Arc;

use self::column::{Label, LabelledChange};
use self::settings::Settings;
use super::cache::TableCache;
use super::errors::Result;
use super::options::{Consumer, PluginOptions};
use super::plugin::{Plugin, TxnEnd};
use super::sink::Sink;
use crate::change::{
    Change, Event, OldRow, Operation, Prepared, ReplicaIdentity, Table, Transaction,
};

pub struct Wal2Json {
    settings: Settings,
    /// The labels of each table's columns, or `None` for a table that the options leave out.
    tables: TableCache<Option<Vec<Label>>>,
    document: v1::Document,
}

impl Wal2Json {
    pub fn new(options: &PluginOptions, consumer: &Consumer) -> Result<Self> {
        Ok(Self {
            settings: Settings::new(options, consumer)?,
            tables: TableCache::default(),
            document: v1::Document::default(),
        })
    }

    fn row_change(&mut self, txn: &Transaction, event: &Event, sink: &mut dyn Sink) -> Result {
        let settings = &self.settings;
        let Some(change) = event.change.row_change() else {
            return Ok(());
        };
        let (table, actions) = (change.table, settings.actions);
        let is_indexed = (table.columns.iter()).any(|it| table.in_effective_identity_index(it));
        // wal2json skips, with a warning, what it has no way to identify the row of.
        let identified = is_indexed || table.effective_identity() == ReplicaIdentity::Full;
        let wanted = match change.operation {
            Operation::Insert => actions.insert,
            Operation::Update => actions.update && identified,
            _ => actions.delete && identified && change.old.is_some(),
        };
        if !wanted {
            return Ok(());
        }
        let labels = || {
            (settings
                .selects(table, txn)
                .then(|| Label::all(table, settings)))
            .transpose()
        };
        let Some(labels) = self.tables.get(txn, table, labels)? else {
            return Ok(());
        };
        let rows = LabelledChange {
            settings,
            operation: change.operation,
            lsn: event.lsn,
            table,
            is_indexed,
            labels,
            old: change.old.map(OldRow::row),
            new: change.new,
        };
        match settings.version {
            1 => self.document.change(settings.stream(txn, sink), &rows),
            _ => v2::change(settings.stream(txn, sink), &rows),
        }
    }
}

impl Plugin for Wal2Json {
    fn wants_origin(&self, origin: u16) -> bool {
        origin == 0 || !self.settings.filter_origins.contains(&origin.into())
    }

    fn needs(&mut self, txn: &Transaction, table: &Arc<Table>) -> Result<bool> {
        Ok(self.settings.selects(table, txn))
    }

    fn has_two_phases(&self, _: &Prepared) -> bool {
        false
    }

    fn begin(&mut self, txn: &Transaction, _: TxnEnd, sink: &mut dyn Sink) -> Result {
        match self.settings.version {
            1 => self.document.begin(self.settings.stream(txn, sink)),
            _ => v2::boundary(self.settings.stream(txn, sink), "B", txn.first_lsn),
        }
    }

    fn event(&mut self, txn: &Transaction, event: &Event, _: u64, sink: &mut dyn Sink) -> Result {
        let (settings, lsn) = (&self.settings, event.lsn);
        match event.change {
            Change::Truncate { tables, .. }
                if settings.version == 2 && settings.actions.truncate =>
            {
                (tables.iter().filter(|table| settings.selects(table, txn)))
                    .try_for_each(|table| v2::truncate(settings.stream(txn, sink), table, lsn))
            }
            Change::Message { prefix, content } if settings.selects_prefix(prefix, txn) => {
                // wal2json takes the content as a C string.
                let content = content.split(|&byte| byte == 0).next().unwrap_or_default();
                let to = settings.stream(txn, sink);
                match settings.version {
                    1 => self.document.message(to, lsn, prefix, content),
                    _ => v2::message(to, lsn, prefix, content),
                }
            }
            _ => self.row_change(txn, event, sink),
        }
    }

    fn end(&mut self, txn: &Transaction, _: TxnEnd, sink: &mut dyn Sink) -> Result {
        match self.settings.version {
            1 => self.document.commit(self.settings.stream(txn, sink)),
            _ => v2::boundary(self.settings.stream(txn, sink), "C", txn.end_lsn),
        }
    }
}
