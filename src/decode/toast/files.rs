//! Writing values, and freeing the disk space of those that are gone.
//!
//! A file that is more than half dead has its live values copied to the newest, and is *released*.
//! Rows in open transactions may still refer to it. When those have ended it is *retired*: the
//! change log removes it with the last change that refers to it.

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashMap;

use super::ToastStore;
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
    pub released: BTreeSet<Lsn>,
    pub retired: BTreeSet<Lsn>,
    /// The [`RetiredFile::until`] of each file that the change log has referred to.
    pub referred_until: BTreeMap<Lsn, Lsn>,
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
    pub fn open(&mut self, dir: &Spill, position: Lsn) -> disk::Result<()> {
        for key in dir.list()?.into_keys() {
            self.writer.last_key = key;
            if !self.is_recovered {
                self.released.insert(key);
                self.referred_until.insert(key, position);
            } else if !self.retired.contains(&key) && self.in_use().all(|it| it != key) {
                dir.remove(key)?;
            }
        }
        let known = self.in_use().chain(self.retired.iter().copied());
        self.writer.last_key = known.fold(self.writer.last_key, Lsn::max);
        self.is_recovered = true;
        Ok(())
    }

    /// Returns the files that a checkpoint must name.
    pub fn in_use(&self) -> impl Iterator<Item = Lsn> {
        self.live.union(&self.released).copied()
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

    fn until(&self, key: Lsn) -> Lsn {
        self.referred_until.get(&key).copied().unwrap_or_default()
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
        let toast = &self.core.state.toast;
        toast.files.freed > toast.files.writer.file_size / 16 || toast.retirable().next().is_some()
    }

    /// Releases and retires files, and copies at most `budget` bytes for that. Returns the position
    /// up to which the log must be fit to be trimmed, for retired files and misses to go.
    pub fn reclaim_toast(&mut self, budget: u64) -> disk::Result<Lsn> {
        let toast = &mut self.core.state.toast;
        if toast.files.freed > 0 || toast.files.writer.newest.is_some() {
            toast.release_sparse_files(budget, &self.core.files.toast)?;
        }
        for key in Vec::from_iter(toast.retirable()) {
            toast.files.released.remove(&key);
            toast.files.retired.insert(key);
        }
        let files = toast.files.retired.iter().map(|&it| toast.files.until(it));
        let misses = toast.misses.values().map(|it| it.last + 1);
        Ok(files.chain(misses).max().unwrap_or_default())
    }

    /// Returns the retired files that no checkpoint names.
    pub fn retired_toast(&mut self) -> disk::Result<Vec<RetiredFile>> {
        let (files, pinned) = (&mut self.core.state.toast.files, &self.core.pinned);
        if files.retired.is_empty() {
            return Ok(Vec::new());
        }
        let sizes = self.core.files.toast.list()?;
        files.retired.retain(|key| sizes.contains_key(key));
        (files.referred_until).retain(|key, _| sizes.contains_key(key));
        let unpinned = files.retired.iter().filter(|it| !pinned.contains(it));
        let file = |&key: &Lsn| {
            let (size, until) = (sizes[&key], files.until(key));
            RetiredFile { key, size, until }
        };
        Ok(unpinned.map(file).collect())
    }
}

impl ToastStore {
    /// Returns the released files that no open transaction refers to.
    fn retirable(&self) -> impl Iterator<Item = Lsn> {
        let is_unused = |key: &Lsn| self.open.values().all(|it| !it.referred.contains(key));
        self.files.released.iter().copied().filter(is_unused)
    }

    fn release_sparse_files(&mut self, budget: u64, dir: &Spill) -> disk::Result<()> {
        let values = || {
            let tables = self.tables.iter();
            tables.flat_map(|(&file, it)| it.iter().map(move |(id, place, _)| (file, id, place)))
        };
        let mut live_bytes = FxHashMap::default();
        for (.., place) in values() {
            *live_bytes.entry(place.file).or_default() += place.size_on_disk();
        }
        let sparse = self.files.sparse(&live_bytes, &dir.list()?, budget);
        let mut moving: Vec<_> = values().filter(|it| sparse.contains(&it.2.file)).collect();
        moving.sort_unstable_by_key(|(.., place)| (place.file, place.offset));
        (self.files.writer.newest).take_if(|it| sparse.contains(&it.spilled().key));
        let mut reader = ValueReader::new(dir.clone());
        for (file, id, place) in moving {
            if let Some(value) = self.read(&mut reader, (file, id), place)? {
                let place = self.files.append(value, dir)?;
                (self.tables.entry(file)).and_modify(|it| it.set_place(id, place));
            }
        }
        self.files.live.retain(|key| !sparse.contains(key));
        self.files.released.extend(sparse);
        self.files.freed = 0;
        Ok(())
    }
}
