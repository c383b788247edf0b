//! Records that add events to an open transaction.

use super::plans::{Plan, TablePlan, next_id};
use super::render::{Chunks, Unreadable, render};
use super::transactions::Open;
use super::{Core, State};
use crate::catalog::{CatalogError, View};
use crate::datum::{Context, Malformed};
use crate::store::entry::{self, Draft, Old, RowChange, Stamp};
use crate::wal::{Body, HeapOp, HeapRecord, LoggedTuple, Message, Oid, OldTuple};

impl Core {
    /// Follows a record that writes to a file which is not one of the catalogs that are kept.
    #[inline]
    pub(super) fn change_rows(&mut self, record: &HeapRecord, stamp: Stamp) {
        let State {
            catalog,
            transactions,
            counter,
            logical: true,
            ..
        } = &mut self.state
        else {
            return;
        };
        let top = self.writer.top;
        let Some(open) = transactions.get(top) else {
            return;
        };
        match record.op {
            HeapOp::InPlace { .. } => return,
            _ => open.wrote = true,
        }
        match record.op {
            HeapOp::Confirm => return open.events.append(&mut open.speculative),
            HeapOp::Delete {
                speculative: true, ..
            } => return open.speculative.clear(),
            HeapOp::Delete { .. } => {}
            _ if !record.logical => return,
            _ => {}
        }
        let view = catalog.view(record.file.database, top);
        let validity = (catalog.generation(), open.catalog_mark);
        match self.plans.of_file(record.file, view, validity, counter) {
            Plan::Table(plan) => {
                open.alterations.report(catalog, top, &mut open.events);
                add_rows(open, record, plan, view, stamp);
            }
            Plan::Toast => {
                if let (HeapOp::Insert { .. }, Some(chunk)) = (record.op, record.new_tuple()) {
                    open.chunks.add(chunk);
                }
                return;
            }
            Plan::Rewrite(table) => {
                open.alterations.follow(
                    catalog,
                    top,
                    record.file.database,
                    stamp,
                    &mut open.events,
                );
                open.alterations.note_recomputed(view, *table, stamp.lsn);
            }
            Plan::Ignore => {}
            // Only a catalog that `pg_class` does not locate deletes with no trace of a table.
            Plan::Unknown if matches!(record.op, HeapOp::Delete { old: None, .. }) => {}
            Plan::Unknown => {
                let cause = format!("the catalog knows no table in file {}", record.file);
                entry::write_fault(&mut open.events, stamp, None, &cause);
            }
        }
        if !matches!(record.op, HeapOp::MultiInsert { last: false, .. }) {
            open.chunks.clear();
        }
    }

    /// Follows a record that writes to one of the catalogs that are kept.
    pub(super) fn edit_catalog(
        &mut self,
        record: &HeapRecord,
        body: &Body,
        stamp: Stamp,
    ) -> Result<(), CatalogError> {
        let State {
            catalog,
            transactions,
            counter,
            ..
        } = &mut self.state;
        let (writer, database) = (self.writer, record.file.database);
        let edits = catalog.redo(record, body, stamp.xid)?;
        let in_place = matches!(record.op, HeapOp::InPlace { .. });
        let Some(open) = transactions.get(writer.top).filter(|_| !in_place) else {
            return edits
                .into_iter()
                .try_for_each(|edit| catalog.edit(edit, writer));
        };
        (open.wrote, open.catalog_mark) = (true, next_id(counter).0);
        let Open {
            alterations,
            events,
            ..
        } = open;
        for edit in edits {
            let touch = catalog.view(database, writer.top).touch(&edit);
            // A rename is reported by itself, so that each event names a table as it was then.
            let renames = touch.as_ref().is_some_and(|touch| touch.renames);
            if renames {
                alterations.report(catalog, writer.top, events);
            }
            // The shared catalogs hold nothing of a table's outline.
            if database != Oid::INVALID {
                alterations.follow(catalog, writer.top, database, stamp, events);
            }
            touch.inspect(|touch| {
                alterations.note(catalog.view(database, writer.top), touch, stamp.lsn)
            });
            catalog.edit(edit, writer)?;
            if renames {
                alterations.report(catalog, writer.top, events);
            }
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
        open.wrote = true;
        open.alterations.report(catalog, top, &mut open.events);
        let mut ids = Vec::new();
        for &oid in tables {
            match self
                .plans
                .of_table(database, oid, catalog.view(database, top), counter)
            {
                Some(plan) => ids.push(open.refer_to(&plan.definition)),
                None => {
                    let cause =
                        format!("the catalog knows no table with OID {oid}, which was truncated");
                    return entry::write_fault(&mut open.events, stamp, None, &cause);
                }
            }
        }
        entry::write_truncate(&mut open.events, stamp, &ids, cascade, restart_identity);
    }

    pub(super) fn add_message(&mut self, message: &Message, stamp: Stamp) {
        let State {
            catalog,
            transactions,
            ..
        } = &mut self.state;
        if let Some(open) = transactions.get(self.writer.top) {
            open.wrote = true;
            open.alterations
                .report(catalog, self.writer.top, &mut open.events);
            entry::write_message(&mut open.events, stamp, message.prefix, message.content);
        }
    }
}

#[inline]
fn add_rows(open: &mut Open, record: &HeapRecord, plan: &TablePlan, view: View, stamp: Stamp) {
    open.refer_to(&plan.definition);
    let context = Context {
        major: view.major(),
        encoding: plan.encoding,
        names: &view,
    };
    let writer = EventWriter {
        plan,
        chunks: &open.chunks,
        context,
        stamp,
    };
    let kind = |old: Option<OldTuple>| match old {
        Some(OldTuple { key_only: true, .. }) => Old::Key,
        Some(_) => Old::Whole,
        None => Old::Absent,
    };
    let events = &mut open.events;
    match record.op {
        HeapOp::Insert {
            speculative: false, ..
        } => writer.write(RowChange::Insert, None, record.new_tuple(), events),
        HeapOp::Insert { .. } => {
            open.speculative.clear();
            writer.write(
                RowChange::Insert,
                None,
                record.new_tuple(),
                &mut open.speculative,
            );
        }
        HeapOp::MultiInsert { count, .. } => {
            let mut tuples = record.new_tuples();
            (0..count).for_each(|_| writer.write(RowChange::Insert, None, tuples.next(), events));
        }
        HeapOp::Update { old, .. } => writer.write(
            RowChange::Update(kind(old)),
            old,
            record.new_tuple(),
            events,
        ),
        HeapOp::Delete { old, .. } => writer.write(RowChange::Delete(kind(old)), old, None, events),
        HeapOp::Confirm | HeapOp::InPlace { .. } => {}
    }
}

struct EventWriter<'a> {
    plan: &'a TablePlan,
    chunks: &'a Chunks,
    context: Context<'a>,
    stamp: Stamp,
}

impl EventWriter<'_> {
    /// Appends the event, or a fault in its place.
    #[inline]
    fn write(
        &self,
        change: RowChange,
        old: Option<OldTuple>,
        new: Option<LoggedTuple>,
        out: &mut Vec<u8>,
    ) {
        let mut draft = Draft::row(out, self.stamp, self.plan.definition.id, change);
        match self.write_rows(change, old, new, &mut draft) {
            Ok(()) => draft.finish(),
            Err(unreadable) => {
                draft.abandon();
                self.write_fault(&unreadable, out);
            }
        }
    }

    #[inline]
    fn write_rows(
        &self,
        change: RowChange,
        old: Option<OldTuple>,
        new: Option<LoggedTuple>,
        draft: &mut Draft,
    ) -> Result<(), Unreadable> {
        let whole = |problem| Unreadable {
            column: None,
            cause: Malformed(problem),
        };
        if let Some(old) = old {
            render(
                old.tuple,
                self.plan,
                self.chunks,
                &self.context,
                draft.buffer(),
            )?;
        }
        if !matches!(change, RowChange::Delete(_)) {
            let new = new.ok_or_else(|| whole("the record lacks its row"))?;
            render(new, self.plan, self.chunks, &self.context, draft.buffer())?;
        }
        match draft.is_too_large() {
            true => Err(whole("the row's text exceeds 2 GiB")),
            false => Ok(()),
        }
    }

    #[cold]
    fn write_fault(&self, Unreadable { column, cause }: &Unreadable, out: &mut Vec<u8>) {
        let cause = match column.and_then(|index| self.plan.relation.table.columns.get(index)) {
            Some(column) => format!("in column {}, {cause}", column.name),
            None => cause.to_string(),
        };
        entry::write_fault(out, self.stamp, Some(self.plan.definition.id), &cause);
    }
}
