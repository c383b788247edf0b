//! The slots on disk.

use std::fs::{File, OpenOptions};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use super::stored::{Checksum, Entry, PAGE_CACHE};
use crate::edge::codec::{Page, PageId, Slot};
use crate::store::disk;
use crate::wal::PAGE_SIZE;

const PAGES: &str = "waltee-cache.pages";
const INDEX: &str = "waltee-cache.index";
const ENTRY: usize = size_of::<Entry>();
/// The room for each file's header, which keeps the pages aligned.
const HEADER: u64 = 4096;

/// Returns how many slots fit in so many bytes.
pub fn slots_in(bytes: u64) -> u32 {
    let slots = bytes.saturating_sub(2 * HEADER) / (PAGE_SIZE + ENTRY) as u64;
    slots.try_into().unwrap_or(u32::MAX)
}

pub fn checksum(bytes: &[u8]) -> Checksum {
    crc_fast::crc32_iscsi(bytes).to_le_bytes()
}

pub fn warn_of_unusable(dir: &Path, cause: &io::Error) {
    let dir = dir.display();
    tracing::warn!(
        "cannot keep pages in {dir}: {cause}; the link takes more bytes until that is mended"
    );
}

/// The files grow as slots are used. They are locked until this is dropped.
pub struct SlotFile {
    pages: File,
    index: File,
}

impl SlotFile {
    /// Fails with [`io::ErrorKind::WouldBlock`] if another stream has them.
    pub fn open(dir: &Path) -> io::Result<Self> {
        disk::create_dir(dir).map_err(io::Error::other)?;
        let mut options = OpenOptions::new();
        options.read(true).write(true).create(true).mode(0o600);
        let (pages, index) = (
            options.open(dir.join(PAGES))?,
            options.open(dir.join(INDEX))?,
        );
        index.try_lock()?;
        let header = PAGE_CACHE.header();
        let is_ours = |file: &File| {
            let mut found = vec![0; header.len()];
            file.read_exact_at(&mut found, 0).is_ok() && found == header
        };
        if !is_ours(&pages) || !is_ours(&index) {
            for file in [&index, &pages] {
                file.set_len(0)?;
                file.write_all_at(&header, 0)?;
            }
        }
        Ok(Self { pages, index })
    }

    /// Removes `dir`, and returns whether it was there. The pages' space is free at once, even if
    /// a stream has them open.
    pub fn remove(dir: &Path) -> bool {
        let pages = OpenOptions::new().write(true).open(dir.join(PAGES));
        pages.and_then(|file| file.set_len(0)).ok();
        std::fs::remove_dir_all(dir).is_ok()
    }

    /// Gives up the slots from `limit` on, and those whose page is gone. Returns how many are left.
    pub fn truncate(&self, limit: u32) -> io::Result<u32> {
        let files = [(&self.index, ENTRY as u64), (&self.pages, PAGE_SIZE as u64)];
        let mut count = u64::from(limit);
        for (file, size) in files {
            count = count.min(file.metadata()?.len().saturating_sub(HEADER) / size);
        }
        for (file, size) in files {
            file.set_len(HEADER + count * size)?;
        }
        Ok(count as u32)
    }

    /// Returns the entries of `N` slots. Those that cannot be read are empty.
    pub fn entries<const N: usize>(&self, first: Slot) -> [Entry; N] {
        let mut bytes = [[0; ENTRY]; N];
        (self.index)
            .read_at(bytes.as_flattened_mut(), offset(first, ENTRY))
            .ok();
        bytes.map(|it| postcard::from_bytes(&it).unwrap_or_default())
    }

    /// Returns whether the slot has a page that fits its checksum.
    pub fn read(&self, slot: Slot, page: &mut Page) -> bool {
        let [entry] = self.entries(slot);
        let read = self.pages.read_exact_at(page, offset(slot, PAGE_SIZE));
        read.is_ok() && checksum(page) == entry.checksum
    }

    /// The entry is written last, so a kill leaves one that the other end disagrees with.
    pub fn write(&self, slot: Slot, id: PageId, page: &Page) -> io::Result<()> {
        let entry = Entry {
            page_id: id.0.to_le_bytes(),
            checksum: checksum(page),
        };
        let mut bytes = [0; ENTRY];
        postcard::to_slice(&entry, &mut bytes).map_err(io::Error::other)?;
        self.pages.write_all_at(page, offset(slot, PAGE_SIZE))?;
        self.index.write_all_at(&bytes, offset(slot, ENTRY))
    }
}

fn offset(slot: Slot, size: usize) -> u64 {
    HEADER + u64::from(slot.0) * size as u64
}
