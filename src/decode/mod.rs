//! WAL records to committed transactions.
//!
//! A row's record is rendered at once, with the catalog as its transaction sees it there, and
//! appended to that transaction's buffer. A commit copies the buffer to the change log. Nothing
//! here touches the network or the clock: the same state and the same WAL give the same log,
//! which is all that recovery relies on.

mod alterations;
mod chunk;
mod completion;
mod ddl;
mod deferred;
mod definitions;
mod events;
mod large_objects;
mod merge;
mod pages;
mod plans;
mod render;
mod rows;
mod settings;
mod stored;
mod subtransactions;
mod toast;
mod transactions;
mod truncation;
mod xact;

use std::cell::Cell;

use rustc_hash::FxHashSet;

use self::deferred::{Deferred, Deferring};
use self::pages::{HeapPages, PageFiles};
use self::plans::Plans;
use self::transactions::Transactions;
use crate::catalog::{Catalog, CatalogError, Seeded, Writer};
use crate::store::entry::Stamp;
use crate::store::{Output, Spill, disk};
use crate::wal::{Action, Body, Cluster, HeapRecord, InvalidWal, Lsn, Reader, Record, Xid};

pub use settings::{DecoderSettings, TableScope};
pub use toast::{FileSource, Miss, PAGES_PER_READ, ToastFill, ToastStore};

/// Decoding cannot go on. What was decoded before the error remains valid.
#[derive(Debug, thiserror::Error)]
pub enum DecodeError {
    #[error(transparent)]
    Wal(#[from] InvalidWal),
    #[error("the catalog does not fit the WAL at {lsn}: {cause}")]
    Catalog { lsn: Lsn, cause: CatalogError },
    #[error(transparent)]
    Disk(#[from] disk::Error),
    /// Decoding can go on from the state's position after a [`ToastFill`], or once it is told not to
    /// wait for one.
    #[error("the next record needs a value that the TOAST store has yet to read")]
    Unfilled,
}

/// All that the decoder knows between two records. A checkpoint is this, and the spill files that
/// it names.
pub struct State {
    cluster: Cluster,
    /// The end of the last record.
    position: Lsn,
    catalog: Catalog,
    transactions: Transactions,
    /// The transactions that were open at the seed, some of whose changes were never seen.
    preexisting: FxHashSet<Xid>,
    deferring: Deferring,
    /// Where the primary started at `wal_level=minimal`, for as long as it stays there.
    minimal_since: Option<Lsn>,
    pages: HeapPages,
    toast: ToastStore,
    /// The open transactions and subtransactions that have changed a large object undecoded.
    undecoded_writers: FxHashSet<Xid>,
    /// The counter from which definition ids and `catalog_mark` values are taken.
    counter: u64,
}

impl State {
    /// Returns the state after a seed that ended at `position`.
    pub fn seeded(cluster: Cluster, position: Lsn, seeded: Seeded) -> Self {
        Self {
            cluster,
            position,
            catalog: seeded.catalog,
            transactions: Transactions::default(),
            preexisting: seeded.open,
            deferring: Deferring::default(),
            minimal_since: None,
            pages: HeapPages::new(seeded.redo),
            toast: ToastStore::default(),
            undecoded_writers: FxHashSet::default(),
            // A log may be continued after a second seed, so ids must not start over.
            counter: position.0,
        }
    }

    /// Returns the state at the start of the cluster that `pg_upgrade` has made of this one, which
    /// ended with a shutdown. `seeded` is the new catalog at that start.
    pub fn upgraded(self, cluster: Cluster, seeded: Seeded) -> Self {
        let next = Self::seeded(cluster, seeded.redo, seeded);
        Self {
            counter: self.counter.max(next.counter),
            // TOAST tables keep their files, and so their values' OIDs and TIDs.
            toast: self.toast,
            ..next
        }
    }

    pub fn position(&self) -> Lsn {
        self.position
    }

    pub fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    pub fn toast(&self) -> &ToastStore {
        &self.toast
    }

    pub fn cluster(&self) -> Cluster {
        self.cluster
    }

    /// Returns settings under which decoding goes on with the pages and values that it has.
    pub fn settings(&self) -> DecoderSettings {
        DecoderSettings {
            old_rows: match self.catalog.is_logical() {
                true => self.pages.scope.clone(),
                false => TableScope::None,
            },
            toast: self.toast.scope.clone(),
            large_objects: self.pages.large_objects,
        }
    }

    /// Returns the redo point of the primary's last checkpoint before the position.
    pub fn redo(&self) -> Lsn {
        self.pages.redo_point()
    }

    /// Returns the keys of the files that it refers to.
    fn files(&self) -> impl Iterator<Item = Lsn> {
        (self.pages.files().chain(self.transactions.spill_files())).chain(self.toast.files.in_use())
    }

    /// Whether a checkpoint would have to hold a large value that is half read.
    pub fn holds_large_values(&self) -> bool {
        self.transactions.holds_large_values()
    }

    /// Returns the oldest transaction that keeps the stream from starting.
    pub fn oldest_preexisting_xid(&self) -> Option<Xid> {
        self.preexisting
            .iter()
            .copied()
            .reduce(|a, b| if b.precedes(a) { b } else { a })
    }
}

/// Where the decoder keeps what does not fit in memory.
#[derive(Clone)]
pub struct Files {
    pub spill: Spill,
    pub pages: Spill,
    pub toast: Spill,
}

pub struct Decoder {
    reader: Reader,
    core: Core,
}

/// The decoder without its reader, from which each record is borrowed.
struct Core {
    state: State,
    plans: Plans,
    files: Files,
    /// Spill files that a checkpoint names, which must outlive their transactions.
    pinned: FxHashSet<Lsn>,
    /// The writer of the last record that had one.
    writer: Writer,
    /// The flag of [`crate::catalog::Viewer::Untied`].
    undecided: Cell<bool>,
}

impl Decoder {
    /// `earlier` opens the WAL at a position before the state's. It is called only if the settings
    /// need heap pages that were not kept so far, to rebuild them from the last redo point.
    pub fn new<E: From<DecodeError>, R: FnMut(&mut [u8]) -> Result<usize, E>>(
        mut state: State,
        files: Files,
        settings: DecoderSettings,
        earlier: impl FnOnce(Lsn) -> Result<R, E>,
    ) -> Result<Self, E> {
        state.transactions.count_memory();
        (state.toast.files.open(&files.toast, state.position)).map_err(DecodeError::Disk)?;
        state.toast.set_scope(&settings.toast, &state.catalog);
        let reader = Reader::at_record(state.cluster, state.position);
        let mut core = Core {
            state,
            plans: Plans::new(settings),
            files,
            pinned: FxHashSet::default(),
            writer: Writer::NONE,
            undecided: Cell::new(false),
        };
        if let Some(redo) = core
            .set_page_scope()
            .filter(|&redo| redo < core.state.position)
        {
            core.load_pages(redo, earlier(redo)?)?;
        }
        Ok(Self { reader, core })
    }

    pub fn state(&self) -> &State {
        &self.core.state
    }

    pub fn into_state(self) -> State {
        self.core.state
    }

    /// Forgets the record that is half read, so that input is expected from [`State::position`].
    pub fn restart_record(&mut self) {
        self.reader = Reader::at_record(self.core.state.cluster, self.core.state.position);
    }

    #[cfg(test)]
    pub fn spill_all(&mut self) -> disk::Result<()> {
        let transactions = &mut self.core.state.transactions;
        transactions.count_memory();
        transactions.spill_down_to(0, &self.core.files.spill)
    }

    /// Syncs the files that the state refers to, for a checkpoint, and returns their keys.
    pub fn sync(&mut self) -> disk::Result<Vec<Lsn>> {
        let Core { state, files, .. } = &mut self.core;
        state.pages.flush(PageFiles {
            dir: &files.pages,
            at: state.position,
        })?;
        files.pages.sync(state.pages.files())?;
        files.spill.sync(state.transactions.spill_files())?;
        state.toast.files.sync(&files.toast)?;
        Ok(state.files().collect())
    }

    /// Keeps the files with these keys, and removes the others that are not in use.
    pub fn pin(&mut self, keys: FxHashSet<Lsn>) -> disk::Result<()> {
        let Core {
            state,
            files,
            pinned,
            ..
        } = &mut self.core;
        *pinned = keys;
        files.spill.keep_only(
            pinned
                .iter()
                .copied()
                .chain(state.transactions.spill_files()),
        )?;
        files
            .pages
            .keep_only(pinned.iter().copied().chain(state.pages.files()))
    }

    pub fn keeps_pages(&self) -> bool {
        self.core.state.pages.is_on()
    }

    /// Forgets heap pages, given that every server that may write WAL has passed
    /// `position` and has a checkpoint or restartpoint from `redo` on.
    pub fn trim_pages(&mut self, position: Lsn, redo: Lsn) {
        self.core.state.pages.trim(position, redo);
    }

    /// Decodes without emitting until no transaction is [`State::oldest_preexisting_xid`], and returns whether
    /// that point was reached. The stream starts there, with what is left of `input`.
    pub fn skip_until_consistent(&mut self, input: &mut &[u8]) -> Result<bool, DecodeError> {
        while !self.core.state.preexisting.is_empty() {
            let Some(record) = self.reader.next(input)? else {
                return Ok(false);
            };
            self.core.record(&record, None)?;
        }
        Ok(true)
    }

    /// Decodes the next bytes of WAL, which may end anywhere.
    pub fn decode(&mut self, mut input: &[u8], log: &mut dyn Output) -> Result<(), DecodeError> {
        while let Some(record) = self.reader.next(&mut input)? {
            self.core.record(&record, Some(log))?;
        }
        Ok(())
    }
}

impl Core {
    #[inline(always)]
    fn record(&mut self, record: &Record, log: Option<&mut dyn Output>) -> Result<(), DecodeError> {
        let is_new_writer = record.xid != self.writer.xid && record.xid != Xid::INVALID;
        if record.is_relevant() || is_new_writer {
            self.decode(record, log)?;
        }
        self.state.position = record.end;
        Ok(())
    }

    fn decode(&mut self, record: &Record, log: Option<&mut dyn Output>) -> Result<(), DecodeError> {
        let major = self.state.cluster.major;
        // Results are used by reference: moving one costs as much as parsing it.
        let body = record.body(major);
        let body = body.as_ref().map_err(InvalidWal::clone)?;
        if record.xid != Xid::INVALID
            && (record.xid != self.writer.xid || body.toplevel_xid.is_some())
        {
            self.writer =
                self.state
                    .transactions
                    .note_record(record.xid, body.toplevel_xid, record.lsn);
        }
        if !record.is_relevant() {
            return Ok(());
        }
        let mismatch = |cause| DecodeError::Catalog {
            lsn: record.lsn,
            cause,
        };
        if body.has_images() {
            self.state.catalog.store_images(body).map_err(mismatch)?;
            if self.state.pages.is_on() {
                let writer = record.xid.is_normal().then_some(self.writer.top);
                self.store_page_images(body, record.lsn, writer.unwrap_or_default())?;
            }
        }
        if self.state.toast.follows_wal() {
            self.follow_toast(record, body)?;
        }
        let stamp = Stamp {
            lsn: record.lsn,
            xid: record.xid,
            origin: body.record_origin,
        };
        match &HeapRecord::parse(record, body, major) {
            Ok(Some(rows)) if self.state.catalog.is_kept_catalog(rows.file) => {
                self.edit_catalog(rows, body, stamp).map_err(mismatch)?;
                Ok(self.spill_if_needed()?)
            }
            Ok(Some(rows)) => self.decode_heap(rows, body, stamp),
            Ok(None) => self.decode_action(record, body, stamp, log),
            Err(invalid) => Err(invalid.clone().into()),
        }
    }

    /// Decodes a record that writes no rows.
    #[inline(never)]
    fn decode_action(
        &mut self,
        record: &Record,
        body: &Body,
        stamp: Stamp,
        log: Option<&mut dyn Output>,
    ) -> Result<(), DecodeError> {
        let parsed = Action::parse(record, body, self.state.cluster.major);
        let log = log.filter(|_| self.state.minimal_since.is_none());
        let infers_truncates = record.xid.is_normal() && !self.state.catalog.is_logical();
        match *parsed.as_ref().map_err(InvalidWal::clone)? {
            Action::SmgrTruncate(file, 0)
                if infers_truncates && !self.state.catalog.is_kept_catalog(file) =>
            {
                self.decode_smgr_truncate(file, stamp)
            }
            Action::StandbyLock(ref locks) if infers_truncates => {
                for lock in locks.iter().filter(|lock| lock.xid == record.xid) {
                    self.defer(stamp, Deferred::Lock { table: lock.relOid });
                }
            }
            Action::Xact(ref xact) => return self.decode_xact_end(xact, record, stamp.origin, log),
            Action::HeapTruncate {
                db_id,
                ref relids,
                cascade,
                restart_seqs,
            } => {
                self.truncate(db_id, relids, cascade, restart_seqs, stamp);
            }
            Action::LogicalMessage(message) if message.transactional => {
                let lsn = record.end;
                self.add_message(&message, Stamp { lsn, ..stamp });
            }
            Action::LogicalMessage(message) => {
                return self.emit_message(&message, record, stamp.origin, log);
            }
            Action::Other => return Ok(()),
            ref action => return self.apply_server_action(action, record, log),
        }
        Ok(self.spill_if_needed()?)
    }

    /// Spills events to disk if they exceed the memory limit. Call it after adding events.
    fn spill_if_needed(&mut self) -> disk::Result<()> {
        let transactions = &mut self.state.transactions;
        transactions.spill_if_needed(self.writer.top, &self.files.spill)
    }

    /// Applies a record that changes the server's state, and adds no event to a transaction.
    fn apply_server_action(
        &mut self,
        action: &Action,
        record: &Record,
        log: Option<&mut dyn Output>,
    ) -> Result<(), DecodeError> {
        let lsn = record.lsn;
        self.state.catalog.apply(action, record.xid);
        let unprepared = |_, may_be_prepared: bool| !may_be_prepared;
        match *action {
            Action::XactAssignment { xtop, ref xsub } if !self.state.catalog.is_logical() => {
                self.merge_subtransactions(xtop, xsub, lsn)?;
            }
            Action::Checkpoint(checkpoint) => {
                self.state.pages.note_checkpoint(lsn, checkpoint.redo);
                if checkpoint.shutdown {
                    self.abort_crashed(lsn, unprepared)?;
                }
            }
            Action::EndOfRecovery => self.abort_crashed(lsn, unprepared)?,
            Action::RunningXacts { oldest_running_xid } => {
                self.abort_crashed(lsn, |xid, _| xid.precedes(oldest_running_xid))?;
            }
            // A restart has just made a checkpoint. A promotion has not, and pages may be missed.
            Action::ParameterChange(wal_level) => {
                self.set_page_scope();
                self.decode_parameter_change(wal_level, record, log)?;
            }
            Action::DbaseCreateFileCopy { from, to } => {
                let (dir, at) = (&self.files.pages, lsn);
                (self.state.pages).copy_directory(from, to, PageFiles { dir, at })?;
            }
            _ => {}
        }
        Ok(())
    }

    fn set_page_scope(&mut self) -> Option<Lsn> {
        let settings = self.plans.settings();
        let tables = match self.state.catalog.is_logical() {
            true => settings.old_rows.clone(),
            false => TableScope::All,
        };
        self.state.pages.set_scope(tables, settings.large_objects)
    }

    /// Replays the WAL from `redo` to the state's position into the heap pages only. The catalog is
    /// ahead of that WAL, so it cannot say which files matter, and all are replayed.
    fn load_pages<E: From<DecodeError>>(
        &mut self,
        redo: Lsn,
        mut read: impl FnMut(&mut [u8]) -> Result<usize, E>,
    ) -> Result<(), E> {
        let State {
            cluster,
            position,
            pages,
            ..
        } = &mut self.state;
        // New files must not take the names of any that an earlier checkpoint has.
        let mut files = PageFiles {
            dir: &self.files.pages,
            at: *position,
        };
        let mut replay = |reader: &mut Reader, mut input: &[u8]| {
            files.at += 1;
            while let Some(record) = reader
                .next(&mut input)?
                .filter(|record| record.lsn < *position)
            {
                let body = record.body(cluster.major)?;
                body.images()
                    .filter(|_| record.is_relevant())
                    .try_for_each(|block| pages.store_image(&block, files))?;
                if let Some(rows) = HeapRecord::parse(&record, &body, cluster.major)? {
                    pages.redo(&rows, &body, files)?;
                }
            }
            Ok::<_, DecodeError>(())
        };
        let (mut reader, mut buffer) = (Reader::at_record(*cluster, redo), vec![0; 256 << 10]);
        while reader.end() < *position {
            let wanted = position.since(reader.position()).min(buffer.len() as u64) as usize;
            match read(&mut buffer[..wanted])? {
                0 => Err(DecodeError::Wal(InvalidWal::new(
                    reader.position(),
                    "the WAL ends there",
                )))?,
                length => replay(&mut reader, &buffer[..length])?,
            }
        }
        Ok(())
    }
}
