//! The output of the wal2json plugin, formats 1 and 2, in the database's encoding.
//!
//! It follows wal2json 2.5, oddities included, with two things from 2.6: the option
//! `numeric-data-types-as-string`, and valid JSON for a message outside a transaction.

mod column;
mod settings;
mod v1;
mod v2;

use std::sync::Arc;

use self::column::Label;
use self::settings::Settings;
use super::cache::TableCache;
use super::errors::Result;
use super::options::Options;
use super::plugin::{Phase, Plugin};
use super::{Session, Sink, errors};
use crate::change::{Change, Event, OldRow, Prepared, ReplicaIdentity, Row, Table, Transaction};
use crate::wal::Lsn;

pub struct Wal2Json {
    settings: Settings,
    /// The labels of each table's columns, or `None` for a table that the options leave out.
    tables: TableCache<Option<Vec<Label>>>,
    document: v1::Document,
}

/// An insert has only `new`, and a delete has no `new`.
struct RowChange<'a> {
    kind: Kind,
    lsn: Lsn,
    table: &'a Table,
    labels: &'a [Label],
    old: Option<Row<'a>>,
    new: Option<Row<'a>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Insert,
    Update,
    Delete,
}

impl Wal2Json {
    pub fn new(options: &Options, session: &Session) -> Result<Self> {
        Ok(Self {
            settings: Settings::new(options, session)?,
            tables: TableCache::default(),
            document: v1::Document::default(),
        })
    }

    fn row_change(&mut self, txn: &Transaction, event: &Event, sink: &mut dyn Sink) -> Result {
        let settings = &self.settings;
        let (kind, wanted, table, old, new) = match event.change {
            Change::Insert { table, new } => (
                Kind::Insert,
                settings.actions.insert,
                table,
                None,
                Some(new),
            ),
            Change::Update { table, old, new } => {
                (Kind::Update, settings.actions.update, table, old, Some(new))
            }
            Change::Delete {
                table,
                old: Some(old),
            } => (
                Kind::Delete,
                settings.actions.delete,
                table,
                Some(old),
                None,
            ),
            _ => return Ok(()),
        };
        // wal2json skips, with a warning, what it has no way to identify the row of.
        let identified =
            || table.effective_identity() == ReplicaIdentity::Full || has_identity_index(table);
        if !wanted || kind != Kind::Insert && !identified() {
            return Ok(());
        }
        let labels = || {
            settings
                .selects(table, txn)
                .then(|| Label::all(table, settings))
                .transpose()
        };
        let Some(labels) = self.tables.get(txn, table, labels)? else {
            return Ok(());
        };
        let change = RowChange {
            kind,
            lsn: event.lsn,
            table,
            labels,
            old: old.map(OldRow::row),
            new,
        };
        match settings.version {
            1 => self.document.change(settings, txn, &change, sink),
            _ => v2::change(settings, txn, &change, sink),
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

    fn begin(&mut self, txn: &Transaction, _: Option<&Prepared>, sink: &mut dyn Sink) -> Result {
        match self.settings.version {
            1 => self.document.begin(&self.settings, txn, sink),
            _ => v2::boundary(&self.settings, "B", txn, txn.first_lsn, sink),
        }
    }

    fn event(&mut self, txn: &Transaction, event: &Event, _: u64, sink: &mut dyn Sink) -> Result {
        let settings = &self.settings;
        match event.change {
            Change::Truncate { tables, .. }
                if settings.version == 2 && settings.actions.truncate =>
            {
                (tables.iter())
                    .filter(|table| settings.selects(table, txn))
                    .try_for_each(|table| v2::truncate(settings, txn, table, event.lsn, sink))
            }
            Change::Message { prefix, content } if settings.selects_prefix(prefix, txn) => {
                // wal2json takes the content as a C string.
                let content = content.split(|&byte| byte == 0).next().unwrap_or_default();
                match settings.version {
                    1 => self
                        .document
                        .message(settings, txn, event.lsn, prefix, content, sink),
                    _ => v2::message(settings, txn, event.lsn, prefix, content, sink),
                }
            }
            _ => self.row_change(txn, event, sink),
        }
    }

    fn commit(&mut self, txn: &Transaction, sink: &mut dyn Sink) -> Result {
        match self.settings.version {
            1 => self.document.commit(&self.settings, txn, sink),
            _ => v2::boundary(&self.settings, "C", txn, txn.end_lsn, sink),
        }
    }

    fn phase(&mut self, _: &Transaction, _: Phase, _: &Prepared, _: &mut dyn Sink) -> Result {
        Err(errors::unsupported("wal2json has no two-phase output"))
    }
}

fn has_identity_index(table: &Table) -> bool {
    table
        .columns
        .iter()
        .any(|column| table.in_effective_identity_index(column))
}

fn origin_id(txn: &Transaction) -> u16 {
    txn.origin.as_ref().map_or(0, |origin| origin.id)
}
