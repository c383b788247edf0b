//! Records that write to the catalog, and `TRUNCATE`.

use super::deferred::Deferred;
use super::plans::next_id;
use super::{Core, stored};
use crate::catalog::{CatalogEdit, CatalogError};
use crate::store::entry::{self, DefinitionId, Stamp};
use crate::stored::Stores;
use crate::wal::{Body, HeapOp, HeapRecord, Oid, RelFile, Xid};

impl Core {
    /// Follows a record that writes to one of the catalogs that are kept.
    pub(super) fn edit_catalog(
        &mut self,
        record: &HeapRecord,
        body: &Body,
        stamp: Stamp,
    ) -> Result<(), CatalogError> {
        let database = record.file.db_oid;
        for edit in self.state.catalog.redo(record, body, stamp.xid)? {
            let catalog = &mut self.state.catalog;
            if matches!(record.op, HeapOp::Inplace { .. }) {
                catalog.edit(edit, self.writer)?;
                continue;
            }
            let view = (!catalog.is_logical()).then(|| catalog.view(database, self.writer.top));
            let truncated = view.and_then(|view| view.truncated_by(&edit));
            self.make_edit(edit, database, stamp)?;
            truncated.inspect(|&table| self.infer_truncate(database, table, stamp));
        }
        Ok(())
    }

    fn make_edit(
        &mut self,
        edit: CatalogEdit,
        database: Oid,
        stamp: Stamp,
    ) -> Result<(), CatalogError> {
        let catalog = &mut self.state.catalog;
        let top = self.writer.top;
        let effect = catalog.view(database, top).effect(&edit);
        if let Some(effect) = effect.as_ref().filter(|_| !catalog.is_logical()) {
            self.state
                .transactions
                .flush_sibling_ddl(top, &effect.tables, catalog);
        }
        let Some(open) = self.state.transactions.get(top) else {
            return catalog.edit(edit, self.writer);
        };
        open.note_write(database);
        open.catalog_mark = next_id(&mut self.state.counter).0;
        // A rename is flushed by itself, so that each event names a table as it was then.
        let renames = effect.as_ref().is_some_and(|effect| effect.renames);
        if renames {
            open.flush_ddl(catalog, top);
        }
        // The shared catalogs hold nothing of a table's outline.
        if database != Oid::INVALID {
            (open.alterations).prepare(catalog, top, database, stamp, &mut open.events);
        }
        if let Some(effect) = effect {
            (open.alterations).note(catalog.view(database, top), &effect, stamp.lsn);
        }
        catalog.edit(edit, self.writer)?;
        if renames {
            open.flush_ddl(catalog, top);
        }
        Ok(())
    }

    /// Readies the transaction for a `TRUNCATE`, and calls `write` with its tables' definitions.
    pub(super) fn truncate(
        &mut self,
        database: Oid,
        tables: &[Oid],
        stamp: Stamp,
        write: impl FnOnce(&mut Vec<u8>, &[DefinitionId]),
    ) {
        let catalog = &self.state.catalog;
        let top = self.writer.top;
        let Some(open) = self.state.transactions.get(top) else {
            return;
        };
        open.note_write(database);
        open.flush_ddl(catalog, top);
        let (view, mut ids) = (catalog.view(database, top), Vec::new());
        for &oid in tables {
            let Some(plan) = self
                .plans
                .of_table(database, oid, view, &mut self.state.counter)
            else {
                let cause =
                    format!("the catalog knows no table with OID {oid}, which was truncated");
                return entry::write_fault(&mut open.events, stamp, None, &cause);
            };
            open.definitions.add(&plan.definition);
            ids.push(plan.definition.id);
        }
        write(&mut open.events, &ids);
    }

    /// Follows the emptying of a file. `TRUNCATE` does that to one that its own subtransaction made.
    /// So may `VACUUM`, but only to one that has committed.
    pub(super) fn follow_smgr_truncate(&mut self, file: RelFile, stamp: Stamp) {
        let catalog = &self.state.catalog;
        let table_in = |viewer| catalog.view(file.db_oid, viewer).table_in(file);
        if !catalog.is_logical()
            && let (Some(table), None) = (table_in(self.writer.top), table_in(Xid::INVALID))
        {
            self.infer_truncate(file.db_oid, table, stamp);
        }
    }

    fn infer_truncate(&mut self, database: Oid, table: Oid, stamp: Stamp) {
        self.state.deferring.insert(stamp.xid);
        self.truncate(database, &[table], stamp, |out, ids| {
            let deferred = Deferred::Truncate {
                table,
                definition: ids[0],
            };
            entry::write_deferred(out, stamp, &stored::Deferred::of(&deferred));
        });
    }
}
