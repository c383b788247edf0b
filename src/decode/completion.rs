//! Making a transaction's deferred events, as its buffer is copied to the log.

use super::alterations::Alterations;
use super::deferred::{Deferred, DeferredRow, RowOp};
use super::events::{EventWriter, OldSource};
use super::large_objects::LargeObjectEvents;
use super::plans::{NO_GENERATION, Plan, Plans, Validity, next_id};
use super::stored;
use super::truncation::Truncations;
use crate::catalog::{Catalog, Viewer};
use crate::store::entry::{self, LoggedEvent, Stamp};
use crate::store::{Output, disk};
use crate::stored::Stores;
use crate::wal::{LoggedTuple, Lsn, Oid, XactRecord, feature};

/// Takes a transaction's events in WAL order, and passes them on to the log.
pub struct Completion<'a> {
    xact: &'a XactRecord<'a>,
    catalog: &'a Catalog,
    plans: &'a mut Plans,
    counter: &'a mut u64,
    log: &'a mut dyn Output,
    alterations: Alterations,
    /// The position just after the last deferred DDL.
    ddl_end: Lsn,
    truncations: Truncations,
    /// The transaction was logged as at `logical`, so it has an event for each `TRUNCATE` already.
    pub logs_truncates: bool,
    /// The table of the transaction's `REPACK CONCURRENTLY`.
    repacked: Option<Oid>,
    large_objects: LargeObjectEvents,
    /// The validity of the last deferred row, and the one that stands for it among the plans.
    validity: Option<(Validity, Validity)>,
    /// Events that are made, and not yet passed on.
    events: Vec<u8>,
}

impl<'a> Completion<'a> {
    pub fn new(
        xact: &'a XactRecord<'a>,
        catalog: &'a Catalog,
        plans: &'a mut Plans,
        counter: &'a mut u64,
        log: &'a mut dyn Output,
    ) -> Self {
        Self {
            xact,
            catalog,
            plans,
            counter,
            log,
            alterations: Alterations::default(),
            ddl_end: Lsn::ZERO,
            truncations: Truncations::default(),
            large_objects: LargeObjectEvents::default(),
            logs_truncates: false,
            repacked: None,
            validity: None,
            events: Vec::new(),
        }
    }

    pub fn push(&mut self, event: LoggedEvent) -> disk::Result<()> {
        let (stamp, catalog) = (event.stamp, self.catalog);
        let Some(deferred) = event.deferred().and_then(stored::Deferred::load) else {
            // What most readers do not see must not part the schema events around it.
            if !event.is_undecoded() {
                self.finish()?;
            }
            return self.log.append(event.entry);
        };
        let (before, after) = (self.viewer(stamp.lsn), self.viewer(stamp.lsn + 1));
        if !matches!(deferred, Deferred::LargeObject(_)) {
            self.large_objects.finish(&mut self.events);
            self.write_events()?;
        }
        match deferred {
            Deferred::LargeObject(edit) => {
                self.finish_ddl()?;
                self.large_objects.push(stamp, edit, &mut self.events);
            }
            Deferred::Row(row) => {
                self.finish()?;
                self.row(&row, stamp)?;
            }
            Deferred::Edit { database, effect } => {
                (self.alterations).before_edit(
                    catalog,
                    before,
                    database,
                    stamp,
                    effect,
                    &mut self.events,
                );
                if effect.is_some_and(|it| it.renames) {
                    self.alterations.flush(catalog, after, &mut self.events);
                }
                self.ddl_end = stamp.lsn + 1;
            }
            // A rewrite that computes rows locks its table before it writes the first.
            Deferred::Recomputed { table, .. }
                if catalog.major().has(feature::REPACK_CONCURRENTLY)
                    && (self.repacked == Some(table) || !self.truncations.is_locked(table)) =>
            {
                self.repacked = Some(table);
            }
            Deferred::Recomputed { database, table } => {
                (self.alterations).note_recomputed(
                    catalog,
                    before,
                    database,
                    table,
                    stamp,
                    &mut self.events,
                );
            }
            Deferred::Lock { table } => self.truncations.lock(table, stamp.lsn),
            Deferred::Truncate { .. } if self.logs_truncates => {}
            Deferred::Truncate { database, table } => {
                self.alterations.flush(catalog, after, &mut self.events);
                if !self.events.is_empty() || !self.truncations.continues_with(table, stamp) {
                    self.write_truncate()?;
                    self.write_events()?;
                }
                self.truncations.add(database, table, stamp);
            }
        }
        self.write_events()
    }

    /// Passes on the events that were waiting for more.
    #[inline]
    pub fn finish(&mut self) -> disk::Result<()> {
        self.large_objects.finish(&mut self.events);
        self.finish_ddl()
    }

    /// Passes on the `TRUNCATE` and the schema events that were waiting for more.
    #[inline]
    fn finish_ddl(&mut self) -> disk::Result<()> {
        (self.alterations).flush(self.catalog, self.viewer(self.ddl_end), &mut self.events);
        self.write_truncate()?;
        self.write_events()
    }

    fn viewer(&self, lsn: Lsn) -> Viewer<'a> {
        Viewer::Past(lsn, self.xact)
    }

    /// A `TRUNCATE` that waits came before any event that has been made since.
    #[inline]
    fn write_events(&mut self) -> disk::Result<()> {
        if !self.events.is_empty() {
            self.write_truncate()?;
            self.log.append(&self.events)?;
            self.events.clear();
        }
        Ok(())
    }

    #[inline]
    fn write_truncate(&mut self) -> disk::Result<()> {
        match self.truncations.last() {
            Some((database, stamp)) => self.truncate(database, stamp),
            None => Ok(()),
        }
    }

    fn truncate(&mut self, database: Oid, stamp: Stamp) -> disk::Result<()> {
        let view = self.catalog.view(database, self.viewer(stamp.lsn + 1));
        let (tables, mut event) = (self.truncations.take(view), Vec::new());
        let plans =
            self.plans
                .of_truncated(database, &tables, view, self.counter, stamp, &mut event);
        if let Some(plans) = plans {
            plans
                .iter()
                .try_for_each(|plan| self.log.define(&plan.definition))?;
            let ids: Vec<_> = plans.iter().map(|plan| plan.definition.id).collect();
            entry::write_truncate(&mut event, stamp, &ids, false, false);
        }
        self.log.append(&event)
    }

    fn row(&mut self, row: &DeferredRow, stamp: Stamp) -> disk::Result<()> {
        let view = self.catalog.view(row.file.db_oid, self.viewer(stamp.lsn));
        let validity = match self.validity {
            Some((last, validity)) if last == row.validity => validity,
            _ => (NO_GENERATION, next_id(self.counter).0),
        };
        self.validity = Some((row.validity, validity));
        let Plan::Table(plan) = self.plans.of_file(row.file, view, validity, self.counter) else {
            let cause = format!("the catalog knows no table in file {}", row.file);
            entry::write_fault(&mut self.events, stamp, None, &cause);
            return Ok(());
        };
        let (old, new) = (LoggedTuple::parse(&row.old), LoggedTuple::parse(&row.new));
        let old = OldSource::choose(None, old, plan, false);
        let writer = EventWriter::new(plan, &row.chunks, &view, stamp);
        match row.op {
            RowOp::Insert => writer.insert(new, &mut self.events),
            RowOp::Update => writer.update(old, new, &mut self.events),
            RowOp::Delete => writer.delete(old, &mut self.events),
        }
        self.log.define(&plan.definition)
    }
}
