//! Records that write to tables.

use super::OldRows;
use super::events::{Deletion, EventWriter, OldRow};
use super::mirror::{Disk, Known};
use super::plans::{Plan, TablePlan};
use super::transactions::Open;
use super::{Core, State};
use crate::catalog::{Catalog, View};
use crate::change::ReplicaIdentity;
use crate::store::disk;
use crate::store::entry::{self, Stamp};
use crate::wal::{Body, HeapOp, HeapRecord, LoggedTuple, Lsn, Oid, OldTuple, Xid};

impl Core {
    /// Follows a record that writes to a file which is not one of the catalogs that are kept.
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
            truncations,
            mirror,
            counter,
            ..
        } = &mut self.state;
        let (top, logical) = (self.writer.top, catalog.is_logical());
        let open = transactions
            .get(top)
            .filter(|_| !matches!(record.op, HeapOp::InPlace { .. }));
        let Some(open) = open else {
            return Ok(());
        };
        open.note_write(record.file.database);
        if let HeapOp::Confirm
        | HeapOp::Delete {
            speculative: true, ..
        } = record.op
        {
            if matches!(record.op, HeapOp::Confirm) {
                open.events.append(&mut open.speculative);
            }
            open.speculative.clear();
            return self.bound_memory();
        }
        let view = catalog.view(record.file.database, top);
        let validity = (catalog.generation(), open.catalog_mark);
        let plan = self.plans.of_file(record.file, view, validity, counter);
        let mut known = Known::default();
        if mirror.is_on() {
            match plan.is_mirrored(mirror.scope()) {
                true => {
                    known = mirror.redo(
                        record,
                        body,
                        Disk {
                            files: &self.files.pages,
                            at: stamp.lsn,
                        },
                    )?
                }
                false => body.blocks().take(1).for_each(|block| mirror.skip(&block)),
            }
        }
        let is_delete = matches!(record.op, HeapOp::Delete { .. });
        if logical && !record.logical && !is_delete {
            return Ok(());
        }
        let open = match plan {
            Plan::Table(plan) if !logical && !open.definitions.contains(plan.definition.id) => {
                transactions.report_kin(top, &[plan.relation.table.oid], catalog);
                transactions.get(top)
            }
            _ => Some(open),
        };
        let Some(open) = open else {
            return Ok(());
        };
        match plan {
            Plan::Table(plan) => {
                truncations.note_row(plan.relation.table.oid);
                open.alterations.report(catalog, top, &mut open.events);
                add_rows(open, record, known, plan, view, stamp, logical);
            }
            Plan::Toast if is_delete => {
                if logical && *self.plans.old_rows() == OldRows::Identity {
                    return Ok(());
                }
                open.chunks.add(known.old);
                self.finish_deletion();
                return self.bound_memory();
            }
            Plan::Toast => {
                known
                    .new_tuples(record)
                    .for_each(|chunk| open.chunks.add(chunk));
                return Ok(());
            }
            &Plan::Rewrite(table) => {
                note_rewrite(open, catalog, top, record.file.database, table, stamp)
            }
            Plan::RewrittenToast | Plan::Ignore => {}
            Plan::Unknown if is_unlocated_catalog(record, known, logical) => {}
            Plan::Unknown => {
                let cause = format!("the catalog knows no table in file {}", record.file);
                entry::write_fault(&mut open.events, stamp, None, &cause);
            }
        }
        if !matches!(record.op, HeapOp::MultiInsert { last: false, .. }) {
            open.chunks.clear();
        }
        match open.has_grown() {
            true => self.bound_memory(),
            false => Ok(()),
        }
    }

    /// Gives the mirror the page images in any record.
    pub(super) fn mirror_images(&mut self, body: &Body, lsn: Lsn, writer: Xid) -> disk::Result<()> {
        let State {
            catalog,
            transactions,
            mirror,
            counter,
            ..
        } = &mut self.state;
        // A record with no transaction sees less than a subtransaction whose parent is not known.
        let no_writer = if catalog.is_logical() { 0 } else { u64::MAX };
        let mark = transactions
            .get(writer)
            .map_or(no_writer, |open| open.catalog_mark);
        for block in body.images().filter(|block| !catalog.follows(block.file)) {
            let view = catalog.view(block.file.database, writer);
            let plan = self
                .plans
                .of_file(block.file, view, (catalog.generation(), mark), counter);
            match plan.is_mirrored(mirror.scope()) {
                true => mirror.take_image(
                    &block,
                    Disk {
                        files: &self.files.pages,
                        at: lsn,
                    },
                )?,
                false => mirror.skip(&block),
            }
        }
        Ok(())
    }

    /// Writes the delete that waits for its row's out-of-line values, if they have all come.
    fn finish_deletion(&mut self) {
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
        let Some(deletion) = &open.deletion else {
            return;
        };
        let view = catalog.view(deletion.file.database, top);
        let validity = (catalog.generation(), open.catalog_mark);
        if let Plan::Table(plan) = self.plans.of_file(deletion.file, view, validity, counter)
            && EventWriter::new(plan, &open.chunks, &view, deletion.stamp)
                .try_delete(deletion, &mut open.events)
        {
            open.deletion = None;
            open.chunks.clear();
        }
    }
}

fn note_rewrite(
    open: &mut Open,
    catalog: &Catalog,
    top: Xid,
    database: Oid,
    table: Oid,
    stamp: Stamp,
) {
    open.alterations
        .follow(catalog, top, database, stamp, &mut open.events);
    open.alterations
        .note_recomputed(catalog.view(database, top), table, stamp.lsn);
}

/// Whether a record on a file that `pg_class` does not name is for one of the catalogs that only a
/// relation map does. Of those that are not kept, all in a database are TOAST tables.
fn is_unlocated_catalog(record: &HeapRecord, known: Known, logical: bool) -> bool {
    const CHUNK_COLUMNS: usize = 3;
    let is_chunk =
        |tuple: Option<LoggedTuple>| tuple.is_some_and(|it| it.columns() == CHUNK_COLUMNS);
    match record.op {
        HeapOp::Delete { old, .. } => old.is_none(),
        _ if logical => false,
        _ => record.file.database == Oid::INVALID || known.new_tuples(record).all(is_chunk),
    }
}

#[inline]
fn add_rows(
    open: &mut Open,
    record: &HeapRecord,
    known: Known,
    plan: &TablePlan,
    view: View,
    stamp: Stamp,
    logical: bool,
) {
    open.definitions.add(&plan.definition);
    let writer = EventWriter::new(plan, &open.chunks, &view, stamp);
    let old_row =
        |logged: Option<OldTuple>| OldSource::choose(logged.map(|it| it.key_only), plan, logical);
    match record.op {
        HeapOp::Insert {
            speculative: true, ..
        } => {
            open.speculative.clear();
            writer.insert(known.new_tuple(record), &mut open.speculative);
        }
        HeapOp::Insert { .. } => writer.insert(known.new_tuple(record), &mut open.events),
        HeapOp::MultiInsert { .. } => known
            .new_tuples(record)
            .for_each(|tuple| writer.insert(tuple, &mut open.events)),
        HeapOp::Update { old, .. } => {
            let old = match old_row(old) {
                OldSource::Record => old.map_or(OldRow::Absent, OldRow::Logged),
                OldSource::Mirror { key_only } => OldRow::Mirrored {
                    tuple: known.old,
                    key_only,
                },
            };
            writer.update(old, known.new_tuple(record), &mut open.events);
        }
        HeapOp::Delete { old, .. } => match old_row(old) {
            OldSource::Record => {
                writer.delete(old.map_or(OldRow::Absent, OldRow::Logged), &mut open.events)
            }
            // The chunks of its out-of-line values are deleted after the row.
            OldSource::Mirror { key_only } => {
                match known.old.filter(|tuple| tuple.has_external()) {
                    Some(tuple) => {
                        let deletion = Deletion::new(record.file, stamp, tuple, key_only);
                        open.deletion =
                            (!writer.try_delete(&deletion, &mut open.events)).then_some(deletion);
                    }
                    None => writer.delete(
                        OldRow::Mirrored {
                            tuple: known.old,
                            key_only,
                        },
                        &mut open.events,
                    ),
                }
            }
        },
        HeapOp::Confirm | HeapOp::InPlace { .. } => {}
    }
}

/// Where the old row of an update or a delete comes from.
enum OldSource {
    Record,
    Mirror { key_only: bool },
}

impl OldSource {
    /// `logged` tells whether the record has an old row, and then whether that is only its key.
    #[inline]
    fn choose(logged: Option<bool>, plan: &TablePlan, logical: bool) -> Self {
        let table = &plan.relation.table;
        match logged {
            Some(false) => Self::Record,
            _ if table.replica_identity == ReplicaIdentity::Full => {
                Self::Mirror { key_only: false }
            }
            _ if !logical && table.columns.iter().any(|it| it.in_identity_index) => {
                Self::Mirror { key_only: true }
            }
            _ => Self::Record,
        }
    }
}
