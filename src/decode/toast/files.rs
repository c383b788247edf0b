//! Writing values, and freeing the disk space of those that are gone.
//!
//! A file that is more than half dead has its live values copied to the newest, and is *released*.
//! Rows in open transactions may still refer to it. When those have ended it is *retired*: the
//! change log removes it with the last of the changes from before then.

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashMap;

use crate::decode::Decoder;
use crate::store::{RetiredFile, Spill, SpillWriter, ValuePlace, ValueReader, disk};
use crate::wal::Lsn;

const FILE_SIZE: u64 = 16 << 20;
/// Each run starts a file. Once there are so many small ones, they are merged.
const MOST_SMALL_FILES: usize = 16;

/// The files are numbered, and no number is used again while a reader may have a reference to it.
#[derive(Default)]
pub struct StoreFiles {
    pub live: BTreeSet<Lsn>,
    /// Each with the position at which it was released.
    pub released: BTreeMap<Lsn, Lsn>,
    /// Each with its [`RetiredFile::until`].
    pub retired: BTreeMap<Lsn, Lsn>,
    /// The bytes of the values that have gone since the files were last looked at.
    pub freed: u64,
    /// Whether a checkpoint has held this. If not, the directory is an earlier decoder's.
    pub is_recovered: bool,
    pub writer: ValueWriter,
}

pub struct ValueWriter {
    newest: Option<SpillWriter>,
    last_key: Lsn,
    unsynced: Vec<Lsn>,
    /// A file takes no more values once it has this size.
    file_size: u64,
}

impl Default for ValueWriter {
    fn default() -> Self {
        Self {
            newest: None,
            last_key: Lsn::ZERO,
            unsynced: Vec::new(),
            file_size: FILE_SIZE,
        }
    }
}

impl StoreFiles {
    /// Deals with the files that it does not know. Those from after a checkpoint go, as that part of
    /// the log does. The log that a new seed goes on from may refer to an earlier decoder's.
    pub fn open(&mut self, dir: &Spill) -> disk::Result<()> {
        for key in dir.list()?.into_keys() {
            self.writer.last_key = key;
            if !self.is_recovered {
                self.released.insert(key, Lsn::ZERO);
            } else if !self.retired.contains_key(&key) && self.in_use().all(|it| it != key) {
                dir.remove(key)?;
            }
        }
        let known = self.in_use().chain(self.retired.keys().copied());
        self.writer.last_key = known.fold(self.writer.last_key, Lsn::max);
        self.is_recovered = true;
        Ok(())
    }

    /// Returns the files that a checkpoint must name.
    pub fn in_use(&self) -> impl Iterator<Item = Lsn> {
        self.live.iter().chain(self.released.keys()).copied()
    }

    pub fn append(&mut self, value: &[u8], dir: &Spill) -> disk::Result<ValuePlace> {
        let writer = &mut self.writer;
        let has_room = |it: &SpillWriter| it.spilled().length < writer.file_size;
        let newest = match writer.newest.take().filter(has_room) {
            Some(newest) => newest,
            None => {
                dir.create()?;
                writer.last_key += 1;
                self.live.insert(writer.last_key);
                dir.writer(writer.last_key, None)?
            }
        };
        if writer.unsynced.last() != Some(&writer.last_key) {
            writer.unsynced.push(writer.last_key);
        }
        writer.newest.insert(newest).append_value(value)
    }

    pub fn sync(&mut self, dir: &Spill) -> disk::Result<()> {
        match self.writer.unsynced.is_empty() {
            true => Ok(()),
            false => dir.sync(self.writer.unsynced.drain(..)),
        }
    }

    /// Returns the files to release, with those first whose values take the least of `budget`.
    fn sparse(
        &self,
        live_bytes: &FxHashMap<Lsn, u64>,
        sizes: &BTreeMap<Lsn, u64>,
        mut budget: u64,
    ) -> BTreeSet<Lsn> {
        let live = |key: &Lsn| live_bytes.get(key).copied().unwrap_or(0);
        let size = |key: &Lsn| sizes.get(key).copied().unwrap_or(0);
        let is_small = |key: &&Lsn| size(key) < self.writer.file_size / 16;
        let merges = self.live.iter().filter(is_small).count() > MOST_SMALL_FILES;
        let is_sparse = |key: &&Lsn| 2 * live(key) <= size(key) || merges && is_small(key);
        let mut sparse: Vec<_> = self.live.iter().filter(is_sparse).copied().collect();
        sparse.sort_by_key(live);
        let fits = |key: &Lsn| {
            budget
                .checked_sub(live(key))
                .map(|rest| budget = rest)
                .is_some()
        };
        sparse.into_iter().take_while(fits).collect()
    }
}

impl Decoder {
    /// Makes the store's files small enough to be freed in fair steps within `max_size`.
    pub fn fit_toast(&mut self, max_size: u64) {
        let size = &mut self.core.state.toast.files.writer.file_size;
        *size = (max_size / 16).min(*size);
    }

    /// Whether [`Self::reclaim_toast`] has enough to do to be worth a checkpoint.
    pub fn has_toast_to_reclaim(&self) -> bool {
        let files = &self.core.state.toast.files;
        files.freed > files.writer.file_size / 16
            || files.released.values().any(|&at| self.is_past(at))
    }

    /// Releases and retires files, and copies at most `budget` bytes for that. `close_log` returns a
    /// position that all transactions so far lie before, and up to which the log can be trimmed.
    pub fn reclaim_toast(
        &mut self,
        budget: u64,
        close_log: impl FnOnce() -> disk::Result<Lsn>,
    ) -> disk::Result<()> {
        let files = &self.core.state.toast.files;
        if files.freed > 0 || files.writer.newest.is_some() {
            self.release_sparse_files(budget)?;
        }
        let released = self.core.state.toast.files.released.iter();
        let unused = released.filter(|it| self.is_past(*it.1)).map(|it| *it.0);
        let unused: Vec<_> = unused.collect();
        let toast = &mut self.core.state.toast;
        // A miss is reported until the log is trimmed past it.
        if !unused.is_empty() || !toast.misses.is_empty() {
            let until = close_log()?;
            for key in unused {
                toast.files.released.remove(&key);
                toast.files.retired.insert(key, until);
            }
        }
        Ok(())
    }

    /// Returns the retired files that no checkpoint names.
    pub fn retired_toast(&mut self) -> disk::Result<Vec<RetiredFile>> {
        let (retired, pinned) = (&mut self.core.state.toast.files.retired, &self.core.pinned);
        if retired.is_empty() {
            return Ok(Vec::new());
        }
        let sizes = self.core.files.toast.list()?;
        retired.retain(|key, _| sizes.contains_key(key));
        let unpinned = retired.iter().filter(|it| !pinned.contains(it.0));
        let file = |(&key, &until): (&Lsn, &Lsn)| {
            let size = sizes[&key];
            RetiredFile { key, size, until }
        };
        Ok(unpinned.map(file).collect())
    }

    /// Whether every transaction that had written by `position` has ended.
    fn is_past(&self, position: Lsn) -> bool {
        let mut open = self.core.state.transactions.iter();
        open.all(|(_, open)| !open.wrote || open.first_lsn >= position)
    }

    fn release_sparse_files(&mut self, budget: u64) -> disk::Result<()> {
        let (state, dir) = (&mut self.core.state, &self.core.files.toast);
        let (tables, files) = (&mut state.toast.tables, &mut state.toast.files);
        let mut live_bytes = FxHashMap::default();
        for (_, place, _) in tables.values().flat_map(|it| it.iter()) {
            *live_bytes.entry(place.file).or_default() += place.size_on_disk();
        }
        let sparse = files.sparse(&live_bytes, &dir.list()?, budget);
        (files.writer.newest).take_if(|it| sparse.contains(&it.spilled().key));
        let places = tables.values_mut().flat_map(|it| it.places_mut());
        let mut moving: Vec<_> = places.filter(|it| sparse.contains(&it.file)).collect();
        moving.sort_unstable_by_key(|it| (it.file, it.offset));
        let mut reader = ValueReader::new(dir.clone());
        for place in moving {
            *place = files.append(reader.read(*place)?, dir)?;
        }
        files.live.retain(|key| !sparse.contains(key));
        (files.released).extend(sparse.into_iter().map(|key| (key, state.position)));
        files.freed = 0;
        Ok(())
    }
}
