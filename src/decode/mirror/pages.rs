//! Pages on disk, behind a cache.
//!
//! A page that leaves the cache changed is appended to the newest file, and nothing is ever
//! overwritten. So a checkpoint is the index of where each page lies, and each older checkpoint
//! stays good for as long as its files are kept.

use std::collections::VecDeque;

use lru::LruCache;
use rustc_hash::{FxBuildHasher, FxHashMap};
use serde::{Deserialize, Serialize};

use super::page::Page;
use crate::store::{Spill, SpillWriter, Spilled, disk, entry};
use crate::wal::{Lsn, Oid, RelFile};

/// About 16 MiB.
const CACHED: usize = 2048;
const FILE_SIZE: u64 = 16 << 20;

/// A relation's file, and the number of a page in it.
pub type PageId = (RelFile, u32);

#[derive(Default, Serialize, Deserialize)]
pub struct Pages {
    /// The number of each page's file, and its offset there.
    index: FxHashMap<PageId, (u32, u32)>,
    /// Oldest first. Each is known by the position at which it was started.
    files: VecDeque<Spilled>,
    /// The number of the first of them.
    first: u32,
    #[serde(skip)]
    cache: Cache,
    #[serde(skip)]
    writer: Option<SpillWriter>,
}

/// With each page, whether it differs from what is on disk.
struct Cache(LruCache<PageId, (Page, bool), FxBuildHasher>);

impl Default for Cache {
    fn default() -> Self {
        Self(LruCache::unbounded_with_hasher(FxBuildHasher))
    }
}

/// The directory of the files, and the position that decoding has reached.
#[derive(Clone, Copy)]
pub struct Disk<'a> {
    pub files: &'a Spill,
    pub at: Lsn,
}

impl Pages {
    /// `None` for a page that was never imaged, or has been trimmed.
    #[inline]
    pub fn get(
        &mut self,
        id: PageId,
        to_change: bool,
        disk: Disk,
    ) -> disk::Result<Option<&mut Page>> {
        if !self.cache.0.contains(&id) {
            let Some(&(number, offset)) = self.index.get(&id) else {
                return Ok(None);
            };
            let file = self.files[number.wrapping_sub(self.first) as usize];
            let page = disk.files.read_at(file, offset.into(), Page::read)?;
            self.admit(id, page, false, disk)?;
        }
        Ok(self.cache.0.get_mut(&id).map(|(page, changed)| {
            *changed |= to_change;
            page
        }))
    }

    pub fn put(&mut self, id: PageId, page: Page, disk: Disk) -> disk::Result<()> {
        self.admit(id, page, true, disk)
    }

    pub fn remove(&mut self, id: PageId) {
        self.cache.0.pop(&id);
        self.index.remove(&id);
    }

    /// Writes every changed page.
    pub fn flush(&mut self, disk: Disk) -> disk::Result<()> {
        let mut cache = std::mem::take(&mut self.cache);
        let mut changed = cache.0.iter_mut().filter(|(_, (_, changed))| *changed);
        let written = changed.try_for_each(|(&id, (page, changed))| {
            self.write(id, page, disk).map(|()| *changed = false)
        });
        self.cache = cache;
        written
    }

    /// Gives one database and tablespace the pages of another.
    pub fn copy_directory(
        &mut self,
        from: (Oid, Oid),
        (database, tablespace): (Oid, Oid),
        disk: Disk,
    ) -> disk::Result<()> {
        self.flush(disk)?;
        self.cache.0.clear();
        let pages = self
            .index
            .iter()
            .filter(|((file, _), _)| (file.database, file.tablespace) == from);
        let copy = |(&(file, page), &place): (&PageId, _)| {
            (
                (
                    RelFile {
                        database,
                        tablespace,
                        ..file
                    },
                    page,
                ),
                place,
            )
        };
        let copies: Vec<_> = pages.map(copy).collect();
        self.index.extend(copies);
        Ok(())
    }

    /// Forgets pages that have not been imaged or changed since `horizon`, a file at a time.
    pub fn trim(&mut self, horizon: Lsn) {
        let closed = self
            .files
            .iter()
            .skip(1)
            .take_while(|next| next.key < horizon)
            .count();
        if closed > 0 {
            self.files.drain(..closed);
            let first = self.first;
            self.index
                .retain(|_, place| place.0.wrapping_sub(first) as usize >= closed);
            self.first = first.wrapping_add(closed as u32);
        }
    }

    pub fn files(&self) -> impl Iterator<Item = Lsn> {
        self.files.iter().map(|file| file.key)
    }

    fn admit(&mut self, id: PageId, page: Page, changed: bool, disk: Disk) -> disk::Result<()> {
        self.cache.0.put(id, (page, changed));
        if self.cache.0.len() > CACHED
            && let Some((id, (page, true))) = self.cache.0.pop_lru()
        {
            self.write(id, &page, disk)?;
        }
        Ok(())
    }

    fn write(&mut self, id: PageId, page: &Page, disk: Disk) -> disk::Result<()> {
        let newest = self
            .files
            .back()
            .copied()
            .filter(|file| file.size() < FILE_SIZE || file.key >= disk.at);
        let mut writer = match (self.writer.take(), newest) {
            (Some(writer), Some(_)) => writer,
            (_, newest) => disk.files.writer(disk.at, newest)?,
        };
        let offset = writer.spilled().size();
        writer.append(&entry::of_value(&page.write()))?;
        self.files
            .truncate(self.files.len() - usize::from(newest.is_some()));
        let number = self.first.wrapping_add(self.files.len() as u32);
        self.files.push_back(writer.spilled());
        self.index.insert(id, (number, offset as u32));
        self.writer = Some(writer);
        Ok(())
    }
}
