//! Heap pages in files, behind an LRU cache.
//!
//! A page that leaves the cache dirty is appended to the newest file, and nothing is ever
//! overwritten. So a checkpoint is the index of where each page lies, and each older checkpoint
//! stays good for as long as its files are kept.

use std::collections::VecDeque;

use lru::LruCache;
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use super::page::Page;
use crate::store::{Spill, SpillWriter, Spilled, disk, entry};
use crate::wal::{DatabaseDir, Lsn, RelFile};

/// This many pages stay in memory, which is about 16 MiB.
const CACHED_PAGES: usize = 2048;
const FILE_SIZE: u64 = 16 << 20;

/// A relation's file, and the number of a page in it.
pub type PageId = (RelFile, u32);

#[derive(Default)]
pub struct PageCache {
    /// The number of each page's file, and its offset there.
    pub index: FxHashMap<PageId, (u32, u32)>,
    /// The files, oldest first. No page in one was written after the key of the next.
    pub files: VecDeque<Spilled>,
    /// The number of the first of them.
    pub first: u32,
    pub recent: RecentPages,
    pub writer: PageWriter,
}

/// What the files and the index do not show until the next flush.
pub struct RecentPages {
    /// The pages in memory, each with whether it is dirty.
    pages: LruCache<PageId, (Page, bool), FxBuildHasher>,
    /// How often a page has become dirty.
    pub dirtied: u64,
    /// Unlinked files. Finding their pages takes a pass over the index, so that is put off.
    dropped: FxHashSet<RelFile>,
}

impl Default for RecentPages {
    fn default() -> Self {
        Self {
            pages: LruCache::unbounded_with_hasher(FxBuildHasher),
            dirtied: 0,
            dropped: FxHashSet::default(),
        }
    }
}

pub struct PageWriter {
    pub newest: Option<SpillWriter>,
    /// A file takes no more pages once it has this size.
    pub file_size: u64,
}

impl Default for PageWriter {
    fn default() -> Self {
        Self {
            newest: None,
            file_size: FILE_SIZE,
        }
    }
}

/// The directory of the files, and the position that decoding has reached.
#[derive(Clone, Copy)]
pub struct PageFiles<'a> {
    pub dir: &'a Spill,
    pub at: Lsn,
}

impl PageCache {
    /// Returns `None` for a page of which no image was seen, or that has been trimmed.
    #[inline]
    pub fn get(
        &mut self,
        id: PageId,
        make_dirty: bool,
        files: PageFiles,
    ) -> disk::Result<Option<&mut Page>> {
        if !self.recent.pages.contains(&id) {
            let Some(&(number, offset)) = self.index.get(&id) else {
                return Ok(None);
            };
            let file = self.files[number.wrapping_sub(self.first) as usize];
            let page = files.dir.read_at(file, offset.into(), Page::read)?;
            self.admit(id, page, false, files)?;
        }
        let RecentPages { pages, dirtied, .. } = &mut self.recent;
        Ok(pages.get_mut(&id).map(|(page, dirty)| {
            *dirtied += u64::from(make_dirty && !*dirty);
            *dirty |= make_dirty;
            page
        }))
    }

    pub fn put(&mut self, id: PageId, page: Page, files: PageFiles) -> disk::Result<()> {
        if self.recent.dropped.contains(&id.0) {
            self.forget_dropped();
        }
        self.recent.dirtied += u64::from(self.recent.pages.peek(&id).is_none_or(|it| !it.1));
        self.admit(id, page, true, files)
    }

    pub fn drop_file(&mut self, file: RelFile) {
        self.recent.dropped.insert(file);
    }

    /// Forgets every page.
    pub fn clear(&mut self) {
        let file_size = self.writer.file_size;
        *self = Self::default();
        self.writer.file_size = file_size;
    }

    pub fn remove(&mut self, id: PageId) {
        self.recent.pages.pop(&id);
        self.index.remove(&id);
    }

    /// Writes every dirty page.
    pub fn flush(&mut self, files: PageFiles) -> disk::Result<()> {
        self.forget_dropped();
        self.recent.dirtied = 0;
        let mut cache = std::mem::take(&mut self.recent);
        let mut dirty = cache.pages.iter_mut().filter(|(_, (_, dirty))| *dirty);
        let written = dirty.try_for_each(|(&id, (page, dirty))| {
            self.write(id, page, files).map(|()| *dirty = false)
        });
        self.recent = cache;
        written
    }

    pub fn copy_directory(
        &mut self,
        from: DatabaseDir,
        to: DatabaseDir,
        files: PageFiles,
    ) -> disk::Result<()> {
        self.flush(files)?;
        self.recent.pages.clear();
        let pages = self
            .index
            .iter()
            .filter(|((file, _), _)| file.dir() == from);
        let copies =
            pages.map(|(&(file, blkno), &at)| ((RelFile::new(to, file.rel_number), blkno), at));
        self.index.extend(copies.collect::<Vec<_>>());
        Ok(())
    }

    /// Forgets pages that have had no image and no change since `horizon`, a file at a time.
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
                .retain(|_, location| location.0.wrapping_sub(first) as usize >= closed);
            self.first = first.wrapping_add(closed as u32);
        }
    }

    pub fn files(&self) -> impl Iterator<Item = Lsn> {
        self.files.iter().map(|file| file.key)
    }

    fn forget_dropped(&mut self) {
        let dropped = std::mem::take(&mut self.recent.dropped);
        if !dropped.is_empty() {
            self.index.retain(|id, _| !dropped.contains(&id.0));
            let cached = self.recent.pages.iter().map(|(&id, _)| id);
            let gone: Vec<_> = cached.filter(|id| dropped.contains(&id.0)).collect();
            gone.into_iter().for_each(|id| self.remove(id));
        }
    }

    fn admit(&mut self, id: PageId, page: Page, dirty: bool, files: PageFiles) -> disk::Result<()> {
        self.recent.pages.put(id, (page, dirty));
        if self.recent.pages.len() > CACHED_PAGES
            && let Some((id, (page, true))) = self.recent.pages.pop_lru()
        {
            self.write(id, &page, files)?;
        }
        Ok(())
    }

    fn write(&mut self, id: PageId, page: &Page, files: PageFiles) -> disk::Result<()> {
        let newest = self
            .files
            .back()
            .copied()
            .filter(|file| file.length < self.writer.file_size || file.key >= files.at);
        let mut writer = match (self.writer.newest.take(), newest) {
            (Some(writer), Some(_)) => writer,
            (_, newest) => files.dir.writer(files.at, newest)?,
        };
        let offset = writer.spilled().length;
        writer.append(&entry::of_value(&page.write()))?;
        self.files
            .truncate(self.files.len() - usize::from(newest.is_some()));
        let number = self.first.wrapping_add(self.files.len() as u32);
        self.files.push_back(writer.spilled());
        self.index.insert(id, (number, offset as u32));
        self.writer.newest = Some(writer);
        Ok(())
    }
}
