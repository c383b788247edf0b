//! Keeping the store up with the WAL.

use super::{Miss, PartialValue, Tid, ToastStore, WrittenValue};
use crate::decode::chunk::{Chunk, TOAST_MAX_CHUNK_SIZE};
use crate::decode::plans::Plan;
use crate::decode::{Core, DecodeError};
use crate::store::disk;
use crate::wal::headers::{OffsetNumber, T_INFOMASK2};
use crate::wal::{
    Action, Body, HeapOp, HeapRecord, LoggedTuple, PruneRecord, Record, RelFile, WalLevel, XactOp,
    XactRecord, Xid, line_pointer_index, page_tuples,
};

impl Core {
    /// Takes each record before the rest of the decoder does.
    #[inline(never)]
    pub(in crate::decode) fn follow_toast(
        &mut self,
        record: &Record,
        body: &Body,
    ) -> Result<(), DecodeError> {
        let (major, toast) = (self.state.cluster.major, &mut self.state.toast);
        if let Some(rows) = HeapRecord::parse(record, body, major)? {
            self.follow_rows(&rows, body, record.xid)?;
        } else if let Some(prune) = PruneRecord::parse(record, body, major) {
            if let Some(table) = toast.tables.get_mut(&prune.file) {
                let emptied = prune.emptied().into_iter().flatten();
                toast.files.freed += emptied
                    .map(|it| table.remove_at((prune.blkno, it)))
                    .sum::<u64>();
            }
        } else {
            toast.apply(&Action::parse(record, body, major)?, record);
        }
        Ok(())
    }

    fn follow_rows(&mut self, record: &HeapRecord, body: &Body, xid: Xid) -> disk::Result<()> {
        let (file, blkno) = (record.file, record.blkno);
        match record.op {
            HeapOp::Inplace { .. } => return Ok(()),
            HeapOp::Insert { offnum, .. } if !self.state.catalog.is_kept_catalog(file) => {
                match self.plan_of(file) {
                    Plan::Toast { is_kept: true } => {
                        return self.add_chunk(record, body, offnum, xid, false);
                    }
                    Plan::RewrittenToast { is_kept: true } => {
                        return self.add_chunk(record, body, offnum, xid, true);
                    }
                    // A table that has left the scope would now lack a value.
                    Plan::Toast { .. } | Plan::RewrittenToast { .. } => {
                        self.state.toast.drop_table(file)
                    }
                    _ => {}
                }
            }
            HeapOp::Delete {
                offnum, is_super, ..
            } => {
                self.store_partial(xid)?;
                self.state
                    .toast
                    .delete(file, (blkno, offnum), xid, is_super);
                return Ok(());
            }
            _ => {}
        }
        self.store_partial(xid)
    }

    /// The chunks' bytes gather in the open transaction, as they do for its next row.
    fn add_chunk(
        &mut self,
        record: &HeapRecord,
        body: &Body,
        offnum: OffsetNumber,
        xid: Xid,
        is_copied: bool,
    ) -> disk::Result<()> {
        let (file, tid) = (record.file, (record.blkno, offnum));
        let bytes = inserted_tuple(record, body, offnum);
        let tuple = (record.new_tuple()).or_else(|| LoggedTuple::parse(bytes.as_ref()?));
        let Some(chunk) = tuple.and_then(Chunk::of_toast) else {
            self.state.toast.drop_table(file);
            return Ok(());
        };
        if chunk.seq == 0 {
            self.store_partial(xid)?;
            let toast = &mut self.state.toast;
            toast.files.freed += (toast.tables.get_mut(&file)).map_or(0, |it| it.remove(chunk.id));
        }
        let partial = PartialValue {
            file,
            id: chunk.id,
            tid,
            size: u64::from(chunk.seq) * TOAST_MAX_CHUNK_SIZE as u64 + chunk.data.len() as u64,
            is_copied,
        };
        self.state.toast.open.entry(xid).or_default().partial = Some(partial);
        if let Some(open) = self
            .state
            .transactions
            .get(self.writer.top)
            .filter(|_| is_copied)
        {
            open.chunks.add(tuple);
        }
        Ok(())
    }

    /// A value's chunks are inserted one after another, so any other row that its writer touches
    /// shows that it is whole.
    fn store_partial(&mut self, xid: Xid) -> disk::Result<()> {
        let toast = &mut self.state.toast;
        let open = self.state.transactions.get(self.writer.top);
        let partial = toast.open.get_mut(&xid).and_then(|it| it.partial.take());
        let Some((value, open)) = partial.zip(open) else {
            return Ok(());
        };
        let (file, id, tid) = (value.file, value.id, value.tid);
        let joined = open.chunks.values.get(&id);
        if let Some(joined) = joined.filter(|it| it.len() as u64 == value.size && !toast.is_full) {
            let place = toast.files.append(joined, &self.files.toast)?;
            toast.files.freed += toast.tables.entry(file).or_default().insert(id, place, tid);
            toast.note(xid, file, tid, false);
        } else {
            // If it began before the seed, a fill may have taken its first chunks for all of it.
            toast.lose(file, id);
        }
        if value.is_copied {
            open.chunks.values.remove(&id);
        }
        Ok(())
    }
}

impl ToastStore {
    /// A super-deletion withdraws what a speculative insert wrote, whether or not it commits.
    fn delete(&mut self, file: RelFile, tid: Tid, xid: Xid, is_super: bool) {
        match self.tables.get_mut(&file) {
            Some(table) if is_super => self.files.freed += table.remove_at(tid),
            _ => self.note(xid, file, tid, true),
        }
    }

    fn note(&mut self, xid: Xid, file: RelFile, tid: Tid, is_deleted: bool) {
        if let Some(id) = self.tables.get(&file).and_then(|it| it.value_at(tid)) {
            self.open
                .entry(xid)
                .or_default()
                .written
                .push(WrittenValue {
                    file,
                    id,
                    tid,
                    is_deleted,
                });
        }
    }

    fn apply(&mut self, action: &Action, record: &Record) {
        match *action {
            Action::Xact(ref xact) => {
                if xact.op != XactOp::Abort {
                    self.note_logged(xact, record);
                }
                if xact.op != XactOp::Prepare {
                    self.end(xact);
                }
            }
            Action::SmgrCreate(file) | Action::SmgrTruncate(file, 0) => self.drop_table(file),
            Action::DbaseDrop {
                db_id,
                ref tablespace_ids,
            } => self.drop_tables(|it| it.db_oid == db_id && tablespace_ids.contains(&it.spc_oid)),
            // The WAL lacks values from here on, and a fill will have to find them.
            Action::ParameterChange(WalLevel::Minimal) => self.drop_tables(|_| true),
            _ => {}
        }
    }

    /// Notes what the rows refer to and lack that `record` puts in the change log.
    fn note_logged(&mut self, xact: &XactRecord, record: &Record) {
        for open in xact.xids().filter_map(|xid| self.open.get(&xid)) {
            let referred = open.referred.iter().map(|&key| (key, record.end));
            self.files.referred_until.extend(referred);
            for (table, &was_filled) in &open.misses {
                let miss = Miss {
                    first: record.lsn,
                    last: record.lsn,
                    was_filled,
                };
                self.misses.entry(table.clone()).or_insert(miss).last = record.lsn;
            }
        }
    }

    fn end(&mut self, xact: &XactRecord) {
        let committed = xact.op == XactOp::Commit;
        for xid in xact.xids() {
            for value in self.open.remove(&xid).into_iter().flat_map(|it| it.written) {
                if let Some(table) = self.tables.get_mut(&value.file)
                    && value.is_deleted == committed
                    && table.value_at(value.tid) == Some(value.id)
                {
                    self.files.freed += table.remove(value.id);
                }
            }
        }
        xact.dropped_files().for_each(|file| self.drop_table(file));
    }
}

/// Returns an insert's tuple from the image of its page, if it has one in place of the tuple.
fn inserted_tuple(record: &HeapRecord, body: &Body, offnum: OffsetNumber) -> Option<Vec<u8>> {
    let block =
        (body.images()).find(|it| it.blkno == record.blkno && !record.contains_new_tuple)?;
    let page = block.image?.restore()?;
    let tuple = (*page_tuples(&page)?.get(line_pointer_index(offnum)?)?)?;
    tuple.get(T_INFOMASK2..).map(Vec::from)
}
