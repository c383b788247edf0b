//! Files of checksummed blocks, as the change log and the spill files are.
//!
//! A file starts with the line `waltee entries VERSION`. A block is its size and its CRC-32C, 32
//! bits each and little-endian, and then whole entries.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use tokio_util::sync::CancellationToken;

use super::disk::{self, At, Error};
use super::entry;
use super::stored::ENTRIES;

/// The offset of the first block, which is the size of the file's header.
pub(super) const START: u64 = "waltee entries N\n".len() as u64;
const _: () = assert!(ENTRIES.version <= 9);

pub(super) const BLOCK_HEADER: usize = 8;
/// A block is larger than this only if a single entry is. It bounds each reader's memory.
pub(super) const BLOCK_SIZE: usize = 128 << 10;

/// The page cache takes writes of this size at half the cost, for each byte, of a single block.
const WRITE_SIZE: usize = 512 << 10;

/// Appends blocks. While the disk is full it waits, until it is told to stop.
pub(super) struct BlockWriter {
    file: File,
    path: PathBuf,
    written: u64,
    stop: CancellationToken,
    /// Blocks that are not written yet, and where the last starts if it can still grow.
    pending: Vec<u8>,
    open_block: Option<usize>,
}

impl BlockWriter {
    pub fn create(path: PathBuf, stop: &CancellationToken) -> disk::Result<Self> {
        let file = disk::retry_while_full(stop, || disk::create(&path))?;
        let mut writer = Self::new(file, path, 0, stop);
        writer.put(&ENTRIES.header())?;
        Ok(writer)
    }

    /// Opens a file that is known to be good up to `length`, and cuts off the rest.
    pub fn reopen(path: PathBuf, length: u64, stop: &CancellationToken) -> disk::Result<Self> {
        let file = disk::open(&path)?;
        let found = file.metadata().at("read", &path)?.len();
        if found < length {
            let problem = format!("it ends there, though {length} bytes were synced");
            return Err(Error::damaged(&path, found, problem));
        }
        // Each version reads the entries of the earlier ones, so a new header migrates the file.
        // That write lies within a sector, and a crash leaves either header.
        if read_version(&file, &path)? < ENTRIES.version {
            file.write_all_at(&ENTRIES.header(), 0).at("write", &path)?;
            disk::sync(&file, &path)?;
        }
        if found > length {
            file.set_len(length).at("shorten", &path)?;
        }
        Ok(Self::new(file, path, length, stop))
    }

    fn new(file: File, path: PathBuf, length: u64, stop: &CancellationToken) -> Self {
        Self {
            file,
            path,
            written: length,
            stop: stop.clone(),
            pending: Vec::new(),
            open_block: None,
        }
    }

    /// Returns the file's length once it is flushed.
    pub fn length(&self) -> u64 {
        self.written + self.pending.len() as u64
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Adds whole entries, in as many blocks as it takes.
    #[inline]
    pub fn append(&mut self, entries: &[u8]) -> disk::Result<()> {
        let fits = |start| self.pending.len() + entries.len() <= start + BLOCK_HEADER + BLOCK_SIZE;
        if !self.open_block.is_some_and(fits) {
            return self.append_blocks(entries);
        }
        self.pending.extend_from_slice(entries);
        Ok(())
    }

    /// Ends the block, and writes all that was appended.
    pub fn flush(&mut self) -> disk::Result<()> {
        self.close_block();
        let mut pending = std::mem::take(&mut self.pending);
        self.put(&pending)?;
        pending.clear();
        self.pending = pending;
        Ok(())
    }

    /// Makes all that was appended durable.
    pub fn sync(&mut self) -> disk::Result<()> {
        self.flush()?;
        disk::sync(&self.file, &self.path)
    }

    fn append_blocks(&mut self, mut entries: &[u8]) -> disk::Result<()> {
        while !entries.is_empty() {
            let block;
            (block, entries) = entries.split_at(first_block(entries));
            self.close_block();
            if block.len() > BLOCK_SIZE {
                self.pending.extend_from_slice(&header(block));
                self.flush()?;
                self.put(block)?;
                continue;
            } else if self.pending.len() >= WRITE_SIZE {
                self.flush()?;
            }
            self.open_block = Some(self.pending.len());
            self.pending.extend_from_slice(&[0; BLOCK_HEADER]);
            self.pending.extend_from_slice(block);
        }
        Ok(())
    }

    fn close_block(&mut self) {
        if let Some(start) = self.open_block.take() {
            let (room, block) = self.pending[start..].split_at_mut(BLOCK_HEADER);
            room.copy_from_slice(&header(block));
        }
    }

    fn put(&mut self, bytes: &[u8]) -> disk::Result<()> {
        let write = || {
            self.file
                .write_all_at(bytes, self.written)
                .at("write", &self.path)
        };
        disk::retry_while_full(&self.stop, write)?;
        self.written += bytes.len() as u64;
        Ok(())
    }
}

fn header(block: &[u8]) -> [u8; BLOCK_HEADER] {
    (block.len() as u64 | u64::from(crc_fast::crc32_iscsi(block)) << 32).to_le_bytes()
}

/// Returns how many bytes of `entries` go into their first block.
fn first_block(entries: &[u8]) -> usize {
    if entries.len() <= BLOCK_SIZE {
        return entries.len();
    }
    let (mut size, mut rest) = (0, entries);
    while let Some((entry, after)) = entry::split(rest) {
        if size > 0 && size + entry.len() > BLOCK_SIZE {
            return size;
        }
        (size, rest) = (size + entry.len(), after);
    }
    entries.len()
}

pub(super) struct BlockReader {
    file: File,
    path: PathBuf,
    /// Where the block in `buffer` starts, and the next one.
    current: u64,
    next: u64,
    buffer: Vec<u8>,
    size: usize,
}

impl BlockReader {
    pub fn open(path: PathBuf) -> disk::Result<Self> {
        let file = disk::open_to_read(&path)?;
        read_version(&file, &path)?;
        Ok(Self {
            file,
            path,
            current: START,
            next: START,
            buffer: Vec::new(),
            size: 0,
        })
    }

    /// Returns a second reader, whose first block is this one's next.
    pub fn ahead(&self) -> disk::Result<Self> {
        Ok(Self {
            file: disk::attempt("open", &self.path, || self.file.try_clone())?,
            path: self.path.clone(),
            buffer: Vec::new(),
            size: 0,
            ..*self
        })
    }

    /// Returns the entries of the block last read.
    #[inline]
    pub fn entries(&self) -> &[u8] {
        &self.buffer[..self.size]
    }

    /// Returns the offset after the block last read.
    pub fn offset(&self) -> u64 {
        self.next
    }

    /// Makes the block at `offset` the next.
    pub fn seek(&mut self, offset: u64) {
        self.next = offset;
    }

    /// Reads the next block, unless the first `length` bytes of the file hold no more.
    pub fn advance(&mut self, length: u64) -> disk::Result<bool> {
        (self.current, self.size) = (self.next, 0);
        if self.next >= length {
            self.make_room(0);
            return Ok(false);
        }
        let mut header = [0; BLOCK_HEADER];
        read(&self.file, &self.path, &mut header, self.next)?;
        let [size, crc] =
            [0, 4].map(|at| u32::from_le_bytes(std::array::from_fn(|n| header[at + n])));
        let start = self.next + BLOCK_HEADER as u64;
        let end = start + u64::from(size);
        if size == 0 || end > length {
            return Err(self.damaged(&format!("no block of {size} bytes can start here")));
        }
        let size = size as usize;
        self.make_room(size);
        read(&self.file, &self.path, &mut self.buffer[..size], start)?;
        if crc_fast::crc32_iscsi(&self.buffer[..size]) != crc {
            return Err(self.damaged("the block there fails its checksum"));
        }
        (self.next, self.size) = (end, size);
        Ok(true)
    }

    /// A buffer that has grown for one large entry is kept only for another of about that size.
    fn make_room(&mut self, size: usize) {
        if !(size..=BLOCK_SIZE.max(2 * size)).contains(&self.buffer.len()) {
            self.buffer = Vec::new();
            self.buffer = vec![0; size.next_power_of_two().min(BLOCK_SIZE).max(size)];
        }
    }

    /// Makes an error about the current block.
    pub fn damaged(&self, problem: &str) -> Error {
        Error::damaged(&self.path, self.current, problem)
    }
}

fn read_version(file: &File, path: &Path) -> disk::Result<u32> {
    let mut start = [0; 2 * START as usize];
    let read = disk::attempt("read", path, || file.read_at(&mut start, 0))?;
    Ok(ENTRIES.split_header(path, &start[..read])?.0)
}

fn read(file: &File, path: &Path, buffer: &mut [u8], offset: u64) -> disk::Result<()> {
    match disk::attempt("read", path, || file.read_exact_at(buffer, offset)) {
        Err(error) if error.is_cut_short() => {
            Err(Error::damaged(path, offset, "the file is cut short"))
        }
        other => other,
    }
}
