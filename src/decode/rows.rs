//! Records that write to tables.
//!
//! An `UPDATE` goes this way: [`Core::change_rows`] finds its table's plan by its relfilenode and
//! applies the record to the heap pages, if those are kept. [`old_row`] takes the old tuple from
//! the record or from its page. `EventWriter` prints both tuples into the transaction's buffer.

use super::events::{EventWriter, OldSource, PendingDelete};
use super::pages::{PageFiles, PageRows};
use super::plans::{Plan, TablePlan};
use super::transactions::OpenXact;
use super::{Core, OldRows, State};
use crate::catalog::View;
use crate::change::{Key, ReplicaIdentity};
use crate::store::disk;
use crate::store::entry::{self, Stamp};
use crate::wal::{Body, HeapOp, HeapRecord, LoggedTuple, Lsn, Oid, OldTuple, Xid};

impl Core {
    /// Decodes a heap record for any relation but the catalogs that waltee keeps.
    #[inline]
    pub(super) fn change_rows(
        &mut self,
        record: &HeapRecord,
        body: &Body,
        stamp: Stamp,
    ) -> disk::Result<()> {
        let State {
            catalog,
            transactions,
            pages,
            counter,
            ..
        } = &mut self.state;
        let (top, logical, database) = (self.writer.top, catalog.is_logical(), record.file.db_oid);
        let open = transactions.get(top);
        let Some(mut open) = open.filter(|_| !matches!(record.op, HeapOp::Inplace { .. })) else {
            return Ok(());
        };
        open.note_write(database);
        if let HeapOp::Confirm | HeapOp::Delete { is_super: true, .. } = record.op {
            if matches!(record.op, HeapOp::Confirm) {
                open.events.append(&mut open.speculative);
            }
            open.speculative.clear();
            return self.bound_memory();
        }
        let view = catalog.view(database, top);
        let validity = (catalog.generation(), open.catalog_mark);
        let plan = self.plans.of_file(record.file, view, validity, counter);
        let mut on_page = PageRows::default();
        if pages.is_on() {
            let files = PageFiles {
                dir: &self.files.pages,
                at: stamp.lsn,
            };
            match plan.needs_pages(pages.scope()) {
                true => on_page = pages.redo(record, body, files)?,
                false => pages.forget(record.file, record.blkno),
            }
        }
        // As in `DecodeInsert` and `DecodeUpdate`, a record with no new tuple is not a table's.
        let is_delete = matches!(record.op, HeapOp::Delete { .. });
        if logical && !record.contains_new_tuple && !is_delete {
            return Ok(());
        }
        match plan {
            Plan::Table(plan) => {
                if !logical && !open.definitions.contains(plan.definition.id) {
                    transactions.flush_sibling_ddl(top, &[plan.relation.table.oid], catalog);
                    open = transactions.get(top).expect("it was open just above");
                }
                open.flush_ddl(catalog, top);
                add_rows(open, record, on_page, plan, view, stamp, logical);
            }
            Plan::Toast if is_delete => {
                if logical && *self.plans.old_rows() == OldRows::Identity {
                    return Ok(());
                }
                open.chunks.add(on_page.old);
                self.finish_pending_delete();
                return self.bound_memory();
            }
            Plan::Toast => {
                (on_page.new_tuples(record)).for_each(|chunk| open.chunks.add(chunk));
                return Ok(());
            }
            &Plan::Rewrite(table) => {
                (open.alterations).prepare(catalog, top, database, stamp, &mut open.events);
                open.alterations.note_recomputed(view, table, stamp.lsn);
            }
            Plan::RewrittenToast | Plan::Ignore => {}
            Plan::Unknown if is_mapped_catalog(record, on_page, logical) => {}
            Plan::Unknown => {
                let cause = format!("the catalog knows no table in file {}", record.file);
                entry::write_fault(&mut open.events, stamp, None, &cause);
            }
        }
        if !matches!(
            record.op,
            HeapOp::MultiInsert {
                last_in_multi: false,
                ..
            }
        ) {
            open.chunks.clear();
        }
        match open.has_grown() {
            true => self.bound_memory(),
            false => Ok(()),
        }
    }

    /// Stores the heap page images of a record that the top-level transaction `writer` wrote.
    pub(super) fn take_page_images(
        &mut self,
        body: &Body,
        lsn: Lsn,
        writer: Xid,
    ) -> disk::Result<()> {
        let State {
            catalog,
            transactions,
            pages,
            counter,
            ..
        } = &mut self.state;
        // Below `logical`, a record with no xid must not share cached plans with a transaction.
        let mark_without_xid = if catalog.is_logical() { 0 } else { u64::MAX };
        let mark = transactions
            .get(writer)
            .map_or(mark_without_xid, |open| open.catalog_mark);
        let (validity, dir) = ((catalog.generation(), mark), &self.files.pages);
        for block in body.images().filter(|block| !catalog.follows(block.file)) {
            let view = catalog.view(block.file.db_oid, writer);
            let plan = self.plans.of_file(block.file, view, validity, counter);
            match plan.needs_pages(pages.scope()) {
                true => pages.take_image(&block, PageFiles { dir, at: lsn })?,
                false => pages.forget(block.file, block.blkno),
            }
        }
        Ok(())
    }

    /// Writes the delete that waits for its row's TOAST chunks, if they have all come.
    fn finish_pending_delete(&mut self) -> Option<()> {
        let State {
            catalog,
            transactions,
            counter,
            ..
        } = &mut self.state;
        let open = transactions.get(self.writer.top)?;
        let delete = open.pending_delete.as_ref()?;
        let view = catalog.view(delete.file.db_oid, self.writer.top);
        let validity = (catalog.generation(), open.catalog_mark);
        if let Plan::Table(plan) = self.plans.of_file(delete.file, view, validity, counter)
            && EventWriter::new(plan, &open.chunks, &view, delete.stamp)
                .try_delete(delete, &mut open.events)
        {
            // After a restart the plan has another definition than when the row was deleted.
            open.definitions.add(&plan.definition);
            open.pending_delete = None;
            open.chunks.clear();
        }
        Some(())
    }
}

/// Whether a record on a file that `pg_class` does not name is for a mapped catalog. The mapped
/// catalogs that waltee does not keep are either shared or TOAST tables.
fn is_mapped_catalog(record: &HeapRecord, on_page: PageRows, logical: bool) -> bool {
    // `chunk_id`, `chunk_seq` and `chunk_data`.
    const TOAST_COLUMNS: usize = 3;
    let is_chunk = |tuple: Option<LoggedTuple>| tuple.is_some_and(|it| it.natts() == TOAST_COLUMNS);
    match record.op {
        HeapOp::Delete { old, .. } => old.is_none(),
        _ if logical => false,
        _ => record.file.db_oid == Oid::INVALID || on_page.new_tuples(record).all(is_chunk),
    }
}

#[inline]
fn add_rows(
    open: &mut OpenXact,
    record: &HeapRecord,
    on_page: PageRows,
    plan: &TablePlan,
    view: View,
    stamp: Stamp,
    logical: bool,
) {
    open.definitions.add(&plan.definition);
    let (writer, out) = (
        EventWriter::new(plan, &open.chunks, &view, stamp),
        &mut open.events,
    );
    match record.op {
        HeapOp::Insert {
            is_speculative: true,
            ..
        } => {
            open.speculative.clear();
            writer.insert(on_page.new_tuple(record), &mut open.speculative);
        }
        HeapOp::Insert { .. } => writer.insert(on_page.new_tuple(record), out),
        HeapOp::MultiInsert { .. } => on_page
            .new_tuples(record)
            .for_each(|tuple| writer.insert(tuple, out)),
        HeapOp::Update { old, .. } => {
            writer.update(
                old_row(old, on_page, plan, logical),
                on_page.new_tuple(record),
                out,
            );
        }
        HeapOp::Delete { old, .. } => match old_row(old, on_page, plan, logical) {
            // `heap_delete` deletes the row's TOAST chunks after the row.
            OldSource::OnPage {
                tuple: Some(tuple),
                key_only,
            } if tuple.has_external() => {
                let delete = PendingDelete::new(record.file, stamp, tuple, key_only);
                open.pending_delete = (!writer.try_delete(&delete, out)).then_some(delete);
            }
            old => writer.delete(old, out),
        },
        HeapOp::Confirm | HeapOp::Inplace { .. } => {}
    }
}

/// Returns the old row of an update or a delete. It comes from its page where the record has less
/// than the table's effective identity calls for: under `old_rows`, and below `wal_level=logical`.
#[inline]
fn old_row<'a>(
    logged: Option<OldTuple<'a>>,
    on_page: PageRows<'a>,
    plan: &TablePlan,
    logical: bool,
) -> OldSource<'a> {
    let (table, tuple) = (&plan.relation.table, on_page.old);
    match logged {
        Some(
            whole @ OldTuple {
                key_only: false, ..
            },
        ) => OldSource::Logged(whole),
        _ if table.effective_identity() == ReplicaIdentity::Full => OldSource::OnPage {
            tuple,
            key_only: false,
        },
        _ if !logical && table.key() == Some(Key::IdentityIndex) => OldSource::OnPage {
            tuple,
            key_only: true,
        },
        _ => logged.map_or(OldSource::Absent, OldSource::Logged),
    }
}
