//! Records that write to the catalog, and `TRUNCATE`.

use super::Core;
use super::deferred::Deferred;
use super::plans::next_id;
use crate::catalog::{CatalogEdit, CatalogError, Viewer};
use crate::store::entry::{self, Stamp};
use crate::wal::{Body, HeapOp, HeapRecord, Oid, RelFile, Xid};

impl Core {
    /// Follows a record that writes to one of the catalogs that are kept.
    pub(super) fn edit_catalog(
        &mut self,
        record: &HeapRecord,
        body: &Body,
        stamp: Stamp,
    ) -> Result<(), CatalogError> {
        for edit in self.state.catalog.redo(record, body, stamp.xid)? {
            match record.op {
                HeapOp::Inplace { .. } => self.state.catalog.edit(edit, self.writer, None)?,
                _ => self.make_edit(edit, record.file.db_oid, stamp)?,
            }
        }
        Ok(())
    }

    fn make_edit(
        &mut self,
        edit: CatalogEdit,
        database: Oid,
        stamp: Stamp,
    ) -> Result<(), CatalogError> {
        let (catalog, top) = (&self.state.catalog, self.writer.top);
        let (effect, logical) = (edit.effect(catalog.major()), catalog.is_logical());
        let Some(open) = self.state.transactions.get(top) else {
            return self.state.catalog.edit(edit, self.writer, None);
        };
        open.note_write(database);
        open.defer_pending_delete();
        if logical {
            open.catalog_mark = next_id(&mut self.state.counter).0;
        }
        // The shared catalogs hold nothing of a table's outline.
        match (database.valid(), logical) {
            (None, _) => {}
            (Some(_), true) => {
                (open.alterations).before_edit(
                    catalog,
                    top.into(),
                    database,
                    stamp,
                    effect,
                    &mut open.events,
                );
            }
            (Some(_), false) => {
                let truncated = catalog.view(database, Viewer::All).truncated_by(&edit);
                self.defer(stamp, Deferred::Edit { database, effect });
                truncated
                    .inspect(|&table| self.defer(stamp, Deferred::Truncate { database, table }));
            }
        }
        let history = self.history_at(stamp.lsn);
        self.state.catalog.edit(edit, self.writer, history)?;
        if let Some(open) = self.state.transactions.get(top)
            && effect.is_some_and(|it| it.renames)
        {
            open.flush(&self.state.catalog, top);
        }
        Ok(())
    }

    /// Follows an `xl_heap_truncate`.
    pub(super) fn truncate(
        &mut self,
        database: Oid,
        tables: &[Oid],
        cascade: bool,
        restart_seqs: bool,
        stamp: Stamp,
    ) {
        let (catalog, top) = (&self.state.catalog, self.writer.top);
        let Some(open) = self.state.transactions.get(top) else {
            return;
        };
        open.note_write(database);
        open.flush(catalog, top);
        let (view, counter) = (catalog.view(database, top), &mut self.state.counter);
        if let Some(plans) =
            self.plans
                .of_truncated(database, tables, view, counter, stamp, &mut open.events)
        {
            plans
                .iter()
                .for_each(|plan| open.definitions.add(&plan.definition));
            let ids: Vec<_> = plans.iter().map(|plan| plan.definition.id).collect();
            entry::write_truncate(&mut open.events, stamp, &ids, cascade, restart_seqs);
        }
    }

    /// Follows the emptying of a file below `wal_level=logical`. `TRUNCATE` does that to one that
    /// its own subtransaction made. So may `VACUUM`, but only to one that has committed.
    pub(super) fn decode_smgr_truncate(&mut self, file: RelFile, stamp: Stamp) {
        let database = file.db_oid;
        let table_in = |viewer| self.state.catalog.view(database, viewer).table_in(file);
        if let (Some(table), None) = (table_in(Viewer::All), table_in(Xid::INVALID.into())) {
            self.defer(stamp, Deferred::Truncate { database, table });
        }
    }

    pub(super) fn defer(&mut self, stamp: Stamp, deferred: Deferred) {
        if let Some(open) = self.state.transactions.get(self.writer.top) {
            open.defer_pending_delete();
            deferred.write(stamp, &mut open.events);
            self.state.deferring.add(self.writer.top, stamp.lsn);
        }
    }
}
