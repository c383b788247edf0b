//! Freeing the disk space of page versions that later ones have superseded.
//!
//! The current versions in a sparse file are copied to a new file, and the old one goes with the
//! last checkpoint that names it. No page is forgotten by that, so decoding is not affected.

use std::collections::VecDeque;

use rustc_hash::FxHashSet;

use super::cache::{PageCache, PageFiles};
use crate::decode::Decoder;
use crate::store::{Spill, SpillWriter, Spilled, disk};
use crate::wal::{Lsn, PAGE_SIZE};

/// No page is counted as smaller than on the server.
const PAGE_BYTES: u64 = PAGE_SIZE as u64;

impl Decoder {
    /// Makes the pages' files small enough to be freed in fair steps within `max_size`.
    pub fn fit_pages(&mut self, max_size: u64) {
        let size = &mut self.core.state.pages.cache.writer.file_size;
        *size = (max_size / 16).clamp(PAGE_BYTES, *size);
    }

    /// Returns about how many bytes the current pages take.
    pub fn page_bytes(&self) -> u64 {
        self.core.state.pages.cache.index.len() as u64 * PAGE_BYTES
    }

    /// Returns about how many bytes of pages were made dirty since they were last flushed.
    pub fn dirtied_page_bytes(&self) -> u64 {
        self.core.state.pages.cache.recent.dirtied * PAGE_BYTES
    }

    /// Whether a checkpoint taken now would leave out any of the files with these keys.
    pub fn has_released_any(&self, keys: &[Lsn]) -> bool {
        !keys.is_empty() && {
            let used: FxHashSet<_> = self.core.state.files().collect();
            keys.iter().any(|key| !used.contains(key))
        }
    }

    /// Replaces the files that are more than half dead, and copies at most `budget` bytes for that.
    pub fn compact_pages(&mut self, budget: u64) -> disk::Result<()> {
        let (dir, at) = (&self.core.files.pages, self.core.state.position);
        let cache = &mut self.core.state.pages.cache;
        cache.flush(PageFiles { dir, at })?;
        cache.close_sparse_newest(PageFiles { dir, at })?;
        cache.compact(dir, budget)
    }
}

impl PageCache {
    /// Starts another file if the newest is sparse, since only closed files are replaced.
    fn close_sparse_newest(&mut self, files: PageFiles) -> disk::Result<()> {
        let Some(&newest) = self.files.back().filter(|it| it.key < files.at) else {
            return Ok(());
        };
        let number = self.first.wrapping_add(self.files.len() as u32 - 1);
        let pages = self.index.values().filter(|it| it.0 == number).count() as u64;
        if newest.length >= self.writer.file_size && is_sparse(newest, pages * PAGE_BYTES) {
            let writer = files.dir.writer(files.at, None)?;
            self.files.push_back(writer.spilled());
            self.writer.newest = Some(writer);
        }
        Ok(())
    }

    /// A new file takes the place of the old in the order, since [`PageCache::trim`] dates a file's
    /// pages by the key of the next. For the same reason an empty file stays after one with pages.
    fn compact(&mut self, dir: &Spill, budget: u64) -> disk::Result<()> {
        let sparse = self.sparse_files(budget);
        let Some(newest) = (self.files.back().copied()).filter(|_| sparse.contains(&true)) else {
            return Ok(());
        };
        let mut locations: Vec<Vec<&mut (u32, u32)>> = self.files.iter().map(|_| vec![]).collect();
        for location in self.index.values_mut() {
            locations[location.0.wrapping_sub(self.first) as usize].push(location);
        }
        let (mut files, mut follows_pages) = (VecDeque::new(), false);
        let mut output: Option<SpillWriter> = None;
        for ((&file, mut locations), is_sparse) in self.files.iter().zip(locations).zip(sparse) {
            if locations.is_empty() && !follows_pages && file != newest {
                continue;
            }
            output.take_if(|it| !is_sparse || it.spilled().length >= self.writer.file_size);
            if output.is_some() {
                files.pop_back();
            } else {
                follows_pages = false;
                if is_sparse && let Some(key) = dir.unused_key(file.key, newest.key)? {
                    output = Some(dir.writer(key, None)?);
                }
            }
            if let Some(writer) = &mut output {
                let mut reader = dir.reader(file)?;
                locations.sort_unstable_by_key(|location| location.1);
                for (_, offset) in locations.iter_mut().map(|it| &mut **it) {
                    let entry = reader.entries_at((*offset).into())?;
                    *offset = writer.spilled().length as u32;
                    writer.append(entry)?;
                }
            }
            follows_pages |= !locations.is_empty();
            let number = self.first.wrapping_add(files.len() as u32);
            locations.into_iter().for_each(|it| it.0 = number);
            files.push_back(output.as_ref().map_or(file, SpillWriter::spilled));
        }
        self.files = files;
        Ok(())
    }

    /// Returns for each file whether to replace it. Those with the fewest pages go first.
    fn sparse_files(&self, mut budget: u64) -> Vec<bool> {
        let mut live = vec![0; self.files.len()];
        for (number, _) in self.index.values() {
            live[number.wrapping_sub(self.first) as usize] += PAGE_BYTES;
        }
        let mut closed: Vec<_> = (0..live.len().saturating_sub(1))
            .filter(|&file| is_sparse(self.files[file], live[file]))
            .collect();
        closed.sort_by_key(|&file| live[file]);
        let mut sparse = vec![false; live.len()];
        for file in closed {
            sparse[file] = live[file] <= budget;
            budget = budget.saturating_sub(live[file]);
        }
        sparse
    }
}

fn is_sparse(file: Spilled, live_bytes: u64) -> bool {
    file.length > 2 * live_bytes + PAGE_BYTES
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::super::page::Page;
    use super::*;
    use crate::wal::{Oid, RelFile};

    fn table(number: u32) -> RelFile {
        RelFile::new((Oid(5), Oid(1663)), Oid(number))
    }

    /// Pages on a temporary directory, where each write takes one position.
    struct Pages {
        root: tempfile::TempDir,
        dir: Spill,
        cache: PageCache,
        at: Lsn,
    }

    impl Pages {
        fn new() -> Self {
            let root = tempfile::tempdir().unwrap();
            let dir = Spill::temporary(root.path().join("pages")).unwrap();
            let (mut cache, at) = (PageCache::default(), Lsn(0));
            cache.writer.file_size = 16 * PAGE_BYTES;
            Self {
                root,
                dir,
                cache,
                at,
            }
        }

        fn write(&mut self, id: (RelFile, u32), byte: u8) {
            self.at += 100;
            let (dir, at, mut page) = (&self.dir, self.at, Page::default());
            page.put(1, &[&[byte; 8000]]).unwrap();
            self.cache.put(id, page, PageFiles { dir, at }).unwrap();
            self.cache.flush(PageFiles { dir, at }).unwrap();
        }

        /// Reads from the files alone.
        fn read(&mut self, id: (RelFile, u32)) -> Option<u8> {
            let (dir, at) = (&self.dir, self.at);
            self.cache.recent = Default::default();
            let page = self.cache.get(id, false, PageFiles { dir, at }).unwrap();
            Some(page?.get(1)?[0])
        }

        /// Returns the bytes that are left on disk.
        fn compact(&mut self) -> u64 {
            self.cache.compact(&self.dir, u64::MAX).unwrap();
            self.dir.keep_only(self.cache.files()).unwrap();
            disk::size(self.root.path())
        }
    }

    #[test]
    fn scattered_changes_keep_every_page_in_twice_its_size() {
        let (mut pages, mut rng, mut expected) = (Pages::new(), Rng::with_seed(1), [None; 100]);
        for _ in 0..40 {
            for _ in 0..rng.usize(1..100) {
                let (blkno, byte) = (rng.u32(..100), rng.u8(..));
                pages.write((table(1), blkno), byte);
                expected[blkno as usize] = Some(byte);
            }
            assert!(pages.compact() < 240 * PAGE_BYTES);
            assert!((0..100).map(|it| pages.read((table(1), it))).eq(expected));
        }
    }

    #[test]
    fn a_page_that_is_copied_grows_no_younger_and_no_older() {
        let mut pages = Pages::new();
        let (cold, hot) = ((table(1), 0), (table(1), 1));
        pages.write(cold, 7);
        let written = pages.at;
        for _ in 0..10 {
            (0..40).for_each(|byte| pages.write(hot, byte));
            pages.compact();
        }
        pages.cache.trim(written);
        assert_eq!(pages.read(cold), Some(7));
        pages.cache.trim(Lsn(pages.at.0 / 2));
        assert_eq!((pages.read(cold), pages.read(hot)), (None, Some(39)));
    }

    #[test]
    fn a_dropped_file_loses_its_pages_and_one_that_takes_its_number_keeps_its_own() {
        let mut pages = Pages::new();
        (0..100).for_each(|blkno| pages.write((table(1), blkno), 1));
        pages.cache.drop_file(table(1));
        pages.write((table(1), 0), 2);
        assert!(pages.compact() < 20 * PAGE_BYTES);
        assert_eq!([0, 1].map(|it| pages.read((table(1), it))), [Some(2), None]);
    }
}
