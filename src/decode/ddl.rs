//! Records that write to the catalog, and `TRUNCATE`.

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::plans::next_id;
use super::transactions::Open;
use super::{Core, State};
use crate::catalog::{CatalogError, Edit};
use crate::store::Spilled;
use crate::store::entry::{self, Stamp};
use crate::wal::{Body, HeapOp, HeapRecord, Oid, RelFile, Xid};

/// Below `wal_level=logical`, `TRUNCATE` shows only as a new file for each table in turn. Tables
/// with foreign keys between them must be truncated together, so an event that is still its
/// writer's last is replaced by one that adds the next table.
#[derive(Default, Serialize, Deserialize)]
pub struct Truncations(FxHashMap<Xid, Truncation>);

#[derive(Serialize, Deserialize)]
struct Truncation {
    tables: Vec<Oid>,
    /// Where its event lies in the transaction's buffer, for as long as that has not spilled.
    start: usize,
    end: usize,
    spilled: Option<Spilled>,
}

impl Truncations {
    /// An event must not move past a row of its table, which a subtransaction may have written.
    #[inline]
    pub fn note_row(&mut self, table: Oid) {
        if !self.0.is_empty() {
            self.0.retain(|_, it| !it.tables.contains(&table));
        }
    }

    #[inline]
    pub fn forget(&mut self, xid: Xid) {
        if !self.0.is_empty() {
            self.0.remove(&xid);
        }
    }
}

impl Core {
    /// Follows a record that writes to one of the catalogs that are kept.
    pub(super) fn edit_catalog(
        &mut self,
        record: &HeapRecord,
        body: &Body,
        stamp: Stamp,
    ) -> Result<(), CatalogError> {
        let database = record.file.database;
        for edit in self.state.catalog.redo(record, body, stamp.xid)? {
            if matches!(record.op, HeapOp::InPlace { .. }) {
                self.state.catalog.edit(edit, self.writer)?;
                continue;
            }
            let view = self.state.catalog.view(database, self.writer.top);
            let truncated = view
                .truncated_by(&edit)
                .filter(|_| !self.state.catalog.is_logical());
            self.make_edit(edit, database, stamp)?;
            truncated.inspect(|&table| self.infer_truncate(database, table, stamp));
        }
        Ok(())
    }

    fn make_edit(&mut self, edit: Edit, database: Oid, stamp: Stamp) -> Result<(), CatalogError> {
        let State {
            catalog,
            transactions,
            truncations,
            counter,
            ..
        } = &mut self.state;
        let top = self.writer.top;
        let touch = catalog.view(database, top).touch(&edit);
        if let Some(touch) = touch.as_ref().filter(|_| !catalog.is_logical()) {
            transactions.report_kin(top, &touch.tables, catalog);
            let is_stale = |xid, it: &Truncation| {
                xid != stamp.xid && touch.tables.iter().any(|table| it.tables.contains(table))
            };
            truncations.0.retain(|&xid, it| !is_stale(xid, it));
        }
        let Some(open) = transactions.get(top) else {
            return catalog.edit(edit, self.writer);
        };
        open.note_write(database);
        open.catalog_mark = next_id(counter).0;
        let Open {
            alterations,
            events,
            ..
        } = open;
        // A rename is reported by itself, so that each event names a table as it was then.
        let renames = touch.as_ref().is_some_and(|touch| touch.renames);
        if renames {
            alterations.report(catalog, top, events);
        }
        // The shared catalogs hold nothing of a table's outline.
        if database != Oid::INVALID {
            alterations.follow(catalog, top, database, stamp, events);
        }
        touch.inspect(|touch| alterations.note(catalog.view(database, top), touch, stamp.lsn));
        catalog.edit(edit, self.writer)?;
        if renames {
            alterations.report(catalog, top, events);
        }
        Ok(())
    }

    pub(super) fn truncate(
        &mut self,
        database: Oid,
        tables: &[Oid],
        cascade: bool,
        restart_identity: bool,
        stamp: Stamp,
    ) {
        let State {
            catalog,
            transactions,
            counter,
            ..
        } = &mut self.state;
        let top = self.writer.top;
        let Some(open) = transactions.get(top) else {
            return;
        };
        open.note_write(database);
        open.alterations.report(catalog, top, &mut open.events);
        let mut ids = Vec::new();
        for &oid in tables {
            let Some(plan) =
                self.plans
                    .of_table(database, oid, catalog.view(database, top), counter)
            else {
                let cause =
                    format!("the catalog knows no table with OID {oid}, which was truncated");
                return entry::write_fault(&mut open.events, stamp, None, &cause);
            };
            open.definitions.add(&plan.definition);
            ids.push(plan.definition.id);
        }
        entry::write_truncate(&mut open.events, stamp, &ids, cascade, restart_identity);
    }

    /// `TRUNCATE` empties a file in place if its own subtransaction made it. So may `VACUUM`, but
    /// only one that has committed.
    pub(super) fn follow_emptying(&mut self, file: RelFile, stamp: Stamp) {
        let catalog = &self.state.catalog;
        let table = catalog.view(file.database, self.writer.top).table_in(file);
        let is_new = catalog
            .view(file.database, Xid::INVALID)
            .table_in(file)
            .is_none();
        if let Some(table) = table.filter(|_| is_new && !catalog.is_logical()) {
            self.infer_truncate(file.database, table, stamp);
        }
    }

    fn infer_truncate(&mut self, database: Oid, table: Oid, stamp: Stamp) {
        let top = self.writer.top;
        let State {
            catalog,
            transactions,
            truncations,
            ..
        } = &mut self.state;
        let Some(open) = transactions.get(top) else {
            return;
        };
        open.alterations.report(catalog, top, &mut open.events);
        let is_last = |it: &Truncation| (it.end, it.spilled) == (open.events.len(), open.spilled);
        let last = truncations.0.remove(&stamp.xid).filter(is_last);
        let (mut tables, start) =
            last.map_or((Vec::new(), open.events.len()), |it| (it.tables, it.start));
        open.events.truncate(start);
        tables.retain(|&other| other != table);
        tables.push(table);
        self.truncate(database, &tables, false, false, stamp);
        if let Some(Open {
            events, spilled, ..
        }) = self.state.transactions.get(top)
        {
            let truncation = Truncation {
                tables,
                start,
                end: events.len(),
                spilled: *spilled,
            };
            self.state.truncations.0.insert(stamp.xid, truncation);
        }
    }
}
