//! The edge's cache, which knows the slot of each page and gives up the least recently used.

use std::io;
use std::ops::RangeInclusive;
use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use lru::LruCache;
use tracing::warn;

use super::agreement::{Holdings, Summary};
use super::file::{SlotFile, slots_in, warn_of_unusable};
use crate::edge::codec::{Page, PageCache, PageId, Slot};

/// A directory takes some 70 bytes of memory for each page.
const SIZES: RangeInclusive<u64> = 1 << 20..=4 << 30;

/// Where an edge keeps pages, and how many.
#[derive(Clone)]
pub struct EdgeCache {
    dir: PathBuf,
    slots: u32,
}

impl EdgeCache {
    pub const DEFAULT_SIZE: u64 = 1 << 30;

    /// Makes sure that `dir` can be used, and that it holds no more than `size` bytes.
    pub fn new(dir: PathBuf, size: u64) -> Result<Self> {
        ensure!(size >= *SIZES.start(), "--cache-size: the least is 1MB");
        if size > *SIZES.end() {
            warn!("--cache-size: only 4GB are used, which is the most");
        }
        let slots = slots_in(size.min(*SIZES.end()));
        let cache = Self { dir, slots };
        let dir = cache.dir.display();
        match SlotFile::open(&cache.dir).and_then(|file| file.truncate(slots)) {
            Ok(_) => {}
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {
                bail!("--cache-dir: another edge is using {dir}; give each its own")
            }
            Err(cause) if cause.kind() == io::ErrorKind::StorageFull => cache.complain(&cause),
            Err(cause) => {
                bail!(
                    "--cache-dir: cannot use {dir}: {cause}; choose a directory where this user may write"
                )
            }
        }
        Ok(cache)
    }

    /// Takes the cache for one stream. It holds nothing until [`Directory::agree`].
    pub fn open(&self) -> io::Result<(Directory, Summary)> {
        let file = SlotFile::open(&self.dir)?;
        let used = file.truncate(self.slots)?;
        let summary = Summary::of(&file, self.slots, used);
        let directory = Directory {
            cache: self.clone(),
            file,
            used,
            slots: 0,
            pages: LruCache::unbounded(),
            free: Vec::new(),
            has_complained: false,
        };
        Ok((directory, summary))
    }

    pub fn complain(&self, cause: &io::Error) {
        warn_of_unusable(&self.dir, cause);
    }
}

pub struct Directory {
    cache: EdgeCache,
    file: SlotFile,
    /// How many slots have been used, and how many may be.
    used: u32,
    slots: u32,
    /// The pages that both ends have.
    pages: LruCache<PageId, Slot>,
    free: Vec<Slot>,
    has_complained: bool,
}

impl Directory {
    /// Learns what the centre has.
    pub fn agree(&mut self, holdings: &Holdings) {
        self.slots = holdings.slots.min(self.cache.slots);
        self.used = self.used.min(self.slots);
        for (slot, entry) in (0..).map(Slot).zip(holdings.compare(&self.file, self.used)) {
            let unused = match entry {
                Some(entry) => self
                    .pages
                    .put(PageId(u64::from_le_bytes(entry.page_id)), slot),
                None => Some(slot),
            };
            self.free.extend(unused);
        }
        // The lowest go first, so that the centre's files have no holes.
        self.free.reverse();
    }
}

impl PageCache for Directory {
    fn place(&mut self, id: PageId) -> Option<(Slot, bool)> {
        if let Some(&slot) = self.pages.get(&id) {
            return Some((slot, true));
        }
        let slot = match self.free.pop() {
            Some(slot) => slot,
            None if self.used < self.slots => {
                self.used += 1;
                Slot(self.used - 1)
            }
            None => self.pages.pop_lru()?.1,
        };
        Some((slot, false))
    }

    fn read(&mut self, slot: Slot, page: &mut Page) -> bool {
        self.file.read(slot, page)
    }

    fn write(&mut self, slot: Slot, id: PageId, page: &Page) {
        let Err(cause) = self.file.write(slot, id, page) else {
            self.pages.put(id, slot);
            return;
        };
        self.pages.pop(&id);
        self.free.push(slot);
        if !std::mem::replace(&mut self.has_complained, true) {
            self.cache.complain(&cause);
        }
    }
}
