//! Records that write to tables.
//!
//! An `UPDATE` goes this way: [`Core::decode_heap`] finds its table's plan by its relfilenode and
//! applies the record to the heap pages, if those are kept. `OldSource` takes the old tuple from
//! the record or from its page. `EventWriter` prints both tuples into the transaction's buffer.

use std::cell::Cell;

use super::deferred::{Deferred, DeferredRow, PendingDelete, RowOp};
use super::events::{EventWriter, OldSource};
use super::large_objects::LargeObjectEdit;
use super::pages::{PageFiles, PageRows};
use super::plans::{Plan, TablePlan, Validity};
use super::transactions::OpenXact;
use super::{Core, DecodeError, State, TableScope};
use crate::catalog::{Catalog, View, Viewer};
use crate::change::LargeObjectEvent;
use crate::store::disk;
use crate::store::entry::{self, Stamp};
use crate::wal::{Body, HeapOp, HeapRecord, LoggedTuple, Lsn, Oid, RelFile, Xid};

impl Core {
    /// Decodes a heap record for any relation but the catalogs that waltee keeps.
    #[inline]
    pub(super) fn decode_heap(
        &mut self,
        record: &HeapRecord,
        body: &Body,
        stamp: Stamp,
    ) -> Result<(), DecodeError> {
        let State {
            catalog,
            transactions,
            deferring,
            pages,
            toast,
            undecoded_writers,
            counter,
            ..
        } = &mut self.state;
        let (top, logical, database) = (self.writer.top, catalog.is_logical(), record.file.db_oid);
        let open = transactions.get(top);
        let Some(open) = open.filter(|_| !matches!(record.op, HeapOp::Inplace { .. })) else {
            return Ok(());
        };
        open.note_write(database);
        if let HeapOp::Confirm | HeapOp::Delete { is_super: true, .. } = record.op {
            if matches!(record.op, HeapOp::Confirm) {
                open.events.append(&mut open.speculative);
            }
            open.speculative.clear();
            return Ok(self.spill_if_needed()?);
        }
        let view = catalog.view(database, viewer(catalog, top, &self.undecided));
        let validity = (catalog.generation(), open.catalog_mark);
        let plan = self.plans.of_file(record.file, view, validity, counter);
        let (mut on_page, has_large_objects) = (PageRows::default(), pages.large_objects);
        if pages.is_on() {
            let files = PageFiles {
                dir: &self.files.pages,
                at: stamp.lsn,
            };
            match plan.needs_pages(pages) {
                true => on_page = pages.redo(record, body, files)?,
                false => pages.forget(record.file, record.blkno),
            }
        }
        // As in `DecodeInsert` and `DecodeUpdate`, a record with no new tuple is not a table's.
        let is_delete = matches!(record.op, HeapOp::Delete { .. });
        let is_large_object = || matches!(plan, Plan::LargeObjectPages | Plan::LargeObjectMetadata);
        if logical && !record.contains_new_tuple && !is_delete && !is_large_object() {
            return Ok(());
        }
        match plan {
            Plan::Table(_) | Plan::Undecided => {
                let (rows, dir) = ((record, on_page), &self.files.toast);
                let has_values =
                    toast.is_on() && toast.resolve(rows, stamp.xid, view, dir, &mut open.chunks)?;
                open.flush(catalog, top);
                if let HeapOp::Delete {
                    is_partition_move: true,
                    ..
                } = record.op
                {
                    entry::write_move(&mut open.events, stamp);
                }
                let start = open.events.len();
                if let Some(tuple) = awaits_chunks(record, on_page, plan, logical)
                    && !has_values
                {
                    open.pending_delete =
                        Some(PendingDelete::new(record.file, stamp, tuple, validity));
                    deferring.add(top, stamp.lsn);
                } else if !matches!(plan, Plan::Table(plan)
                    if view.decided(|| add_rows(open, record, on_page, plan, view, stamp, logical)).is_some())
                {
                    open.events.truncate(start);
                    defer_rows(open, record, on_page, view, stamp, validity);
                    deferring.add(top, stamp.lsn);
                }
            }
            Plan::Toast { .. } if is_delete => {
                if logical && self.plans.settings().old_rows == TableScope::None {
                    return Ok(());
                }
                open.chunks.add(on_page.old);
                self.finish_pending_delete();
                return Ok(self.spill_if_needed()?);
            }
            Plan::Toast { .. } => {
                open.defer_pending_delete();
                (on_page.new_tuples(record)).for_each(|chunk| open.chunks.add(chunk));
                return Ok(());
            }
            // Only `REPACK CONCURRENTLY` deletes from a new file, and it computes nothing.
            Plan::Rewrite(_) if is_delete => {}
            &Plan::Rewrite(table) if logical => {
                (open.alterations).note_recomputed(
                    catalog,
                    top.into(),
                    database,
                    table,
                    stamp,
                    &mut open.events,
                );
            }
            // One row of each page is enough to tell.
            &Plan::Rewrite(table) if record.init_page => {
                Deferred::Recomputed { database, table }.write(stamp, &mut open.events);
                deferring.add(top, stamp.lsn);
            }
            Plan::Rewrite(_) => {}
            // The TOAST store may be gathering a value's chunks.
            Plan::RewrittenToast { is_kept: true } if !is_delete => return Ok(()),
            Plan::RewrittenToast { .. } | Plan::Ignore => {}
            Plan::LargeObjectPages | Plan::LargeObjectMetadata => {
                let edit = match plan {
                    Plan::LargeObjectPages if has_large_objects => {
                        Some(LargeObjectEdit::of_page(record, on_page))
                    }
                    _ if has_large_objects => LargeObjectEdit::of_metadata(record, on_page, view),
                    Plan::LargeObjectMetadata if matches!(record.op, HeapOp::Update { .. }) => None,
                    _ => {
                        if undecoded_writers.insert(stamp.xid) {
                            open.defer_pending_delete();
                            let event = &LargeObjectEvent::Undecoded;
                            entry::write_large_object_event(&mut open.events, stamp, event);
                        }
                        None
                    }
                };
                if let Some(edit) = edit {
                    open.flush(catalog, top);
                    Deferred::LargeObject(edit).write(stamp, &mut open.events);
                    deferring.add(top, stamp.lsn);
                }
            }
            Plan::Unknown if is_mapped_catalog(record, on_page, logical) => {}
            Plan::Unknown => {
                open.flush(catalog, top);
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
            true => Ok(self.spill_if_needed()?),
            false => Ok(()),
        }
    }

    /// Returns the plan of a file that the last record's writer writes to.
    pub(super) fn plan_of(&mut self, file: RelFile) -> &Plan {
        let (catalog, top) = (&self.state.catalog, self.writer.top);
        let mark = self
            .state
            .transactions
            .get(top)
            .map_or(0, |open| open.catalog_mark);
        let view = catalog.view(file.db_oid, viewer(catalog, top, &self.undecided));
        let validity = (catalog.generation(), mark);
        self.plans
            .of_file(file, view, validity, &mut self.state.counter)
    }

    /// Stores the heap page images of a record that the top-level transaction `writer` wrote.
    pub(super) fn store_page_images(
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
        let mark = transactions.get(writer).map_or(0, |open| open.catalog_mark);
        let (validity, dir) = ((catalog.generation(), mark), &self.files.pages);
        for block in body
            .images()
            .filter(|block| !catalog.is_kept_catalog(block.file))
        {
            let view = catalog.view(block.file.db_oid, viewer(catalog, writer, &self.undecided));
            let plan = self.plans.of_file(block.file, view, validity, counter);
            match plan.needs_pages(pages) {
                true => pages.store_image(&block, PageFiles { dir, at: lsn })?,
                false => pages.forget(block.file, block.blkno),
            }
        }
        Ok(())
    }

    /// Writes the delete that waits for its row's TOAST chunks, if they have all come.
    fn finish_pending_delete(&mut self) -> Option<()> {
        let (catalog, top) = (&self.state.catalog, self.writer.top);
        let open = self.state.transactions.get(top)?;
        let mut delete = open.pending_delete.take()?;
        let view = catalog.view(delete.file.db_oid, viewer(catalog, top, &self.undecided));
        let awaited = (delete.awaited.take())
            .unwrap_or_else(|| view.toast_pointers(delete.file, delete.tuple()));
        if !open.chunks.has_unreadable_chunk()
            && !awaited.iter().all(|&it| open.chunks.is_whole(it))
        {
            delete.awaited = Some(awaited);
            open.pending_delete = Some(delete);
            return None;
        }
        // The catalog is still that of the delete's own LSN if its validity stands.
        let (validity, start) = ((catalog.generation(), open.catalog_mark), open.events.len());
        let plan = self
            .plans
            .of_file(delete.file, view, validity, &mut self.state.counter);
        let chunks = std::mem::take(&mut open.chunks);
        let written = match plan {
            Plan::Table(plan) if delete.validity == Some(validity) => view.decided(|| {
                let old = OldSource::choose(None, Some(delete.tuple()), plan, false);
                open.definitions.add(&plan.definition);
                EventWriter::new(plan, &chunks, &view, delete.stamp).delete(old, &mut open.events);
            }),
            _ => None,
        };
        if written.is_none() {
            open.events.truncate(start);
            delete.defer(chunks, &mut open.events);
        }
        written
    }
}

/// Returns how the writer of a record sees the catalog, as far as that is known yet.
#[inline]
fn viewer<'a>(catalog: &Catalog, top: Xid, undecided: &'a Cell<bool>) -> Viewer<'a> {
    match catalog.is_logical() {
        true => Viewer::Xact(top),
        false => Viewer::Untied(undecided),
    }
}

/// Returns the tuple of a delete that may need the values which it has out of line.
#[inline]
fn awaits_chunks<'a>(
    record: &HeapRecord<'a>,
    on_page: PageRows<'a>,
    plan: &Plan,
    logical: bool,
) -> Option<LoggedTuple<'a>> {
    let tuple = on_page.old.filter(|tuple| tuple.has_external())?;
    match (record.op, plan) {
        (HeapOp::Delete { old, .. }, Plan::Table(plan)) => {
            let source = OldSource::choose(old, Some(tuple), plan, logical);
            matches!(source, OldSource::OnPage { .. }).then_some(tuple)
        }
        (HeapOp::Delete { .. }, _) => Some(tuple),
        _ => None,
    }
}

/// Whether a record on a file that `pg_class` does not name is for a mapped catalog. The mapped
/// catalogs that waltee does not keep are either shared or TOAST tables.
fn is_mapped_catalog(record: &HeapRecord, on_page: PageRows, logical: bool) -> bool {
    // `chunk_id`, `chunk_seq` and `chunk_data`.
    const TOAST_COLUMNS: usize = 3;
    let is_chunk = |tuple: Option<LoggedTuple>| tuple.is_some_and(|it| it.natts() == TOAST_COLUMNS);
    match record.op {
        _ if logical => matches!(record.op, HeapOp::Delete { old: None, .. }),
        _ if record.file.db_oid == Oid::INVALID => true,
        HeapOp::Delete { .. } => is_chunk(on_page.old),
        _ => on_page.new_tuples(record).all(is_chunk),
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
            let old = OldSource::choose(old, on_page.old, plan, logical);
            writer.update(old, on_page.new_tuple(record), out);
        }
        HeapOp::Delete { old, .. } => {
            writer.delete(OldSource::choose(old, on_page.old, plan, logical), out)
        }
        HeapOp::Confirm | HeapOp::Inplace { .. } => {}
    }
}

/// Keeps the record's tuples as they are, each with the values that it has out of line.
#[inline(never)]
fn defer_rows(
    open: &mut OpenXact,
    record: &HeapRecord,
    on_page: PageRows,
    view: View,
    stamp: Stamp,
    validity: Validity,
) {
    let mut out = &mut open.events;
    let (op, new): (_, Vec<_>) = match record.op {
        HeapOp::Delete { .. } => (RowOp::Delete, vec![None]),
        HeapOp::Update { .. } => (RowOp::Update, vec![on_page.new_tuple(record)]),
        _ => (RowOp::Insert, on_page.new_tuples(record).collect()),
    };
    if let HeapOp::Insert {
        is_speculative: true,
        ..
    } = record.op
    {
        out = &mut open.speculative;
        out.clear();
    }
    for new in new {
        let tuples = [on_page.old, new];
        let pointers =
            (tuples.into_iter().flatten()).flat_map(|it| view.toast_pointers(record.file, it));
        let [old, new] = tuples.map(|tuple| tuple.map(LoggedTuple::to_vec).unwrap_or_default());
        let (file, chunks) = (record.file, open.chunks.only(pointers));
        Deferred::Row(DeferredRow {
            file,
            validity,
            op,
            old,
            new,
            chunks,
        })
        .write(stamp, out);
    }
}
