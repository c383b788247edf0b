//! The transactions that are open, with their events so far, in bounded memory.

use rustc_hash::FxHashMap;

use super::alterations::Alterations;
use super::deferred::PendingDelete;
use super::definitions::Definitions;
use super::merge::{self, Buffer};
use super::render::ToastChunks;
use super::subtransactions::Subtransactions;
use crate::catalog::{Catalog, Writer};
use crate::change::Prepared;
use crate::store::{Spill, Spilled, disk};
use crate::wal::{Lsn, Oid, Xid};

/// A transaction spills when it has buffered this much, which is then still in the processor's cache.
const ONE_LIMIT: usize = 448 << 10;
/// The largest ones spill when all buffers together take this much.
const TOTAL_LIMIT: usize = 8 << 20;
/// A checkpoint would have to store the values that are held for a row, so it waits while they take this much.
const HELD_LIMIT: usize = 32 << 20;
const ADOPTED_LIMIT: usize = 32 << 10;
/// So many ended transactions lend their buffers, if those are small, to new ones.
const SPARES: usize = 64;
const SPARE_LIMIT: usize = 16 << 10;

/// A top-level transaction. Its subtransactions' events are among its own, in WAL order.
#[derive(Default)]
pub struct OpenXact {
    pub first_lsn: Lsn,
    /// The name of its spill file.
    pub(super) spill_key: Lsn,
    /// The database that it wrote in, which a commit record may not say.
    pub database: Oid,
    /// It wrote a row somewhere, so native decoding reports it even if it has no events.
    pub wrote: bool,
    pub spilled: Option<Spilled>,
    /// The entries that follow the spilled ones.
    pub events: Vec<u8>,
    pub definitions: Definitions,
    /// The values that were moved out of line for the row that comes next.
    pub chunks: ToastChunks,
    pub pending_delete: Option<PendingDelete>,
    /// The events that subtransactions wrote before they were known to be this one's.
    pub adopted: Option<Box<OpenXact>>,
    /// The entry of an `ON CONFLICT` insert that is not confirmed yet.
    pub speculative: Vec<u8>,
    /// This changes whenever its own view of the catalog does, and is zero while it has none.
    pub catalog_mark: u64,
    pub alterations: Alterations,
    pub prepared: Option<Prepared>,
    /// The first xid of each run of its subtransactions.
    pub(super) runs: Vec<Xid>,
    /// Whether its events were over the limit after the last one. One large row thus does not spill for its own size.
    pub(super) is_full: bool,
    /// How much of the total is this one's.
    pub(super) memory: usize,
}

impl OpenXact {
    #[inline]
    pub fn note_write(&mut self, database: Oid) {
        self.wrote = true;
        self.database = database.valid().unwrap_or(self.database);
    }

    /// Writes what waits to be written. It must come before any other event.
    #[inline]
    pub fn flush(&mut self, catalog: &Catalog, top: Xid) {
        self.defer_pending_delete();
        self.alterations
            .flush(catalog, top.into(), &mut self.events);
    }

    /// Leaves a delete that still waits, with the chunks that have come, for the commit to write.
    #[inline]
    pub fn defer_pending_delete(&mut self) {
        if self.pending_delete.is_some()
            && let Some(delete) = self.pending_delete.take()
        {
            delete.defer(self.chunks.clone(), &mut self.events);
        }
    }

    fn buffer(&self) -> Buffer<'_> {
        (self.spilled, &self.events)
    }

    /// Returns its own buffer, and that of the events that it has adopted.
    pub fn buffers(&self) -> impl Iterator<Item = Buffer<'_>> {
        (std::iter::once(self).chain(self.adopted.as_deref())).map(Self::buffer)
    }

    pub fn spill_files(&self) -> impl Iterator<Item = Lsn> {
        self.buffers().filter_map(|(spilled, _)| Some(spilled?.key))
    }

    /// Whether [`Transactions::spill_if_needed`] has anything to do.
    #[inline]
    pub fn has_grown(&self) -> bool {
        self.events.len() >= ONE_LIMIT || self.events.capacity() != self.memory
    }

    pub fn has_subtransactions(&self) -> bool {
        !self.runs.is_empty()
    }

    /// Empties it for the next transaction, unless it holds more than a few plain events.
    #[inline]
    fn recycle(&mut self) -> bool {
        let Self {
            first_lsn: _,
            spill_key: _,
            database,
            wrote,
            spilled: None,
            events,
            definitions,
            chunks,
            pending_delete: None,
            adopted: None,
            speculative,
            catalog_mark: 0,
            alterations,
            prepared: None,
            runs,
            is_full: false,
            memory,
        } = self
        else {
            return false;
        };
        let is_plain = speculative.is_empty() && alterations.is_empty() && runs.is_empty();
        if !is_plain || events.capacity() + speculative.capacity() > SPARE_LIMIT {
            return false;
        }
        (*database, *wrote, *memory) = (Oid::INVALID, false, 0);
        events.clear();
        definitions.clear();
        chunks.clear();
        true
    }

    fn spill(&mut self, spill: &Spill) -> disk::Result<()> {
        if !self.events.is_empty() {
            let mut writer = spill.writer(self.spill_key, self.spilled)?;
            writer.append(&self.events)?;
            self.spilled = Some(writer.spilled());
            self.events.clear();
        }
        self.is_full = false;
        Ok(())
    }
}

#[derive(Default)]
pub struct Transactions {
    pub(super) open: FxHashMap<Xid, Box<OpenXact>>,
    pub(super) subtransactions: Subtransactions,
    #[expect(clippy::vec_box, reason = "the boxes move between here and `open`")]
    pub(super) spares: Vec<Box<OpenXact>>,
    pub(super) memory: usize,
}

impl Transactions {
    /// Notes that `xid` wrote the record at `lsn`. A subtransaction's first names its `top`.
    #[inline]
    pub fn note_record(&mut self, xid: Xid, top: Option<Xid>, lsn: Lsn) -> Writer {
        let run = top.and_then(|top| self.subtransactions.add(xid, top));
        let top = top
            .or_else(|| self.subtransactions.top_of(xid))
            .unwrap_or(xid);
        let open = self.open.entry(top).or_insert_with(|| {
            let mut open = self.spares.pop().unwrap_or_default();
            (open.first_lsn, open.spill_key) = (lsn, lsn);
            open
        });
        open.first_lsn = open.first_lsn.min(lsn);
        open.runs.extend(run);
        Writer { xid, top }
    }

    #[inline]
    pub fn get(&mut self, top: Xid) -> Option<&mut OpenXact> {
        self.open.get_mut(&top).map(Box::as_mut)
    }

    #[inline]
    pub fn top_of(&self, xid: Xid) -> Xid {
        self.subtransactions.top_of(xid).unwrap_or(xid)
    }

    /// Ties subtransactions to `top` at `lsn`, and takes over the events of those that have passed
    /// for transactions so far. The caller then removes those.
    pub fn merge_subtransactions(
        &mut self,
        top: Xid,
        subtransactions: &[Xid],
        lsn: Lsn,
        spill: &Spill,
    ) -> disk::Result<()> {
        // The record that ties them may belong to none of them, and then starts nothing.
        let first_lsn = self.get(top).map_or(Lsn::MAX, |it| it.first_lsn);
        subtransactions
            .iter()
            .for_each(|&xid| _ = self.note_record(xid, Some(top), lsn));
        let Some(mut parent) = self.open.remove(&top) else {
            return Ok(());
        };
        parent.first_lsn = first_lsn;
        let children = || {
            subtransactions
                .iter()
                .filter_map(|xid| self.open.get(xid).map(Box::as_ref))
        };
        for child in children() {
            parent.first_lsn = parent.first_lsn.min(child.first_lsn);
            child
                .definitions
                .iter()
                .for_each(|it| parent.definitions.add(it));
            if child.wrote {
                parent.note_write(child.database);
            }
        }
        // These began after all that were adopted before, whose later events are the parent's own.
        let copied = merge::in_order(children().map(OpenXact::buffer), spill, |event| {
            // No record starts at an odd position, so no transaction's file has this name.
            let adopted = parent.adopted.get_or_insert_with(|| {
                Box::new(OpenXact {
                    spill_key: lsn + 1,
                    ..OpenXact::default()
                })
            });
            adopted.events.extend_from_slice(event.entry);
            if adopted.events.len() >= ADOPTED_LIMIT {
                adopted.spill(spill)?;
                adopted.events.shrink_to(2 * ADOPTED_LIMIT);
            }
            Ok(())
        });
        self.open.insert(top, parent);
        copied
    }

    /// Forgets a transaction, and returns the names of its spill files.
    #[inline]
    pub fn remove(&mut self, top: Xid) -> Vec<Lsn> {
        let Some(mut open) = self.open.remove(&top) else {
            return Vec::new();
        };
        open.runs
            .iter()
            .for_each(|&run| self.subtransactions.remove(run));
        self.memory -= open.memory;
        if !open.recycle() {
            return open.spill_files().collect();
        }
        if self.spares.len() < SPARES {
            self.spares.push(open);
        }
        Vec::new()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (Xid, &mut OpenXact)> {
        self.open.iter_mut().map(|(&xid, open)| (xid, &mut **open))
    }

    pub fn iter(&self) -> impl Iterator<Item = (Xid, &OpenXact)> {
        self.open.iter().map(|(&xid, open)| (xid, &**open))
    }

    /// Spills what must be, after `top` has added events.
    pub fn spill_if_needed(&mut self, top: Xid, spill: &Spill) -> disk::Result<()> {
        let Some(open) = self.open.get_mut(&top) else {
            return Ok(());
        };
        if open.is_full {
            open.spill(spill)?;
            open.events.shrink_to(2 * ONE_LIMIT);
        }
        open.is_full = open.events.len() >= ONE_LIMIT;
        self.memory = self.memory - open.memory + open.events.capacity();
        open.memory = open.events.capacity();
        if self.memory > TOTAL_LIMIT {
            self.spill_down_to(TOTAL_LIMIT / 2, spill)?;
        }
        Ok(())
    }

    /// Spills the largest buffers until all together take at most `limit`.
    #[cold]
    pub fn spill_down_to(&mut self, limit: usize, spill: &Spill) -> disk::Result<()> {
        let mut by_size: Vec<_> = self.open.values_mut().collect();
        by_size.sort_by_key(|open| open.memory);
        while self.memory > limit
            && let Some(open) = by_size.pop()
        {
            open.spill(spill)?;
            open.events = Vec::new();
            self.memory -= std::mem::take(&mut open.memory);
        }
        Ok(())
    }

    /// Restores the tallies that a checkpoint leaves out.
    pub fn count_memory(&mut self) {
        self.open
            .values_mut()
            .for_each(|open| open.memory = open.events.capacity());
        self.memory = self.open.values().map(|open| open.memory).sum();
    }

    pub fn spill_files(&self) -> impl Iterator<Item = Lsn> {
        self.open.values().flat_map(|open| open.spill_files())
    }

    pub fn holds_large_values(&self) -> bool {
        let held = |open: &OpenXact| open.chunks.size() + open.speculative.len();
        self.open.values().map(|open| held(open)).sum::<usize>() > HELD_LIMIT
    }
}
