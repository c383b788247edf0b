//! Files of checksummed blocks, as the change log and the spill files are.
//!
//! A file starts with the line `waltee entries VERSION`. A block is its size and its CRC-32C, 32
//! bits each and little-endian, and then whole entries.

use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use tokio_util::sync::CancellationToken;

use super::disk::{self, At, Error};
use super::entry;

const SIGNATURE: &str = "waltee entries ";
const VERSION: u32 = 1;
/// Where the first block starts.
pub(super) const START: u64 = 17;

const BLOCK_HEADER: usize = 8;
/// A block is larger than this only if a single entry is. It bounds each reader's memory.
pub(super) const BLOCK_SIZE: usize = 128 << 10;

/// Appends blocks. While the disk is full it waits, until it is told to stop.
pub(super) struct BlockWriter {
    file: File,
    path: PathBuf,
    length: u64,
    stop: CancellationToken,
    frame: Vec<u8>,
}

impl BlockWriter {
    pub fn create(path: PathBuf, stop: &CancellationToken) -> disk::Result<Self> {
        let header = format!("{SIGNATURE}{VERSION}\n");
        let file = disk::patiently(stop, || disk::create(&path))?;
        let mut writer = Self::new(file, path, 0, stop);
        writer.put(header.as_bytes())?;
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
        if found > length {
            file.set_len(length).at("shorten", &path)?;
        }
        Ok(Self::new(file, path, length, stop))
    }

    fn new(file: File, path: PathBuf, length: u64, stop: &CancellationToken) -> Self {
        Self {
            file,
            path,
            length,
            stop: stop.clone(),
            frame: Vec::new(),
        }
    }

    pub fn length(&self) -> u64 {
        self.length
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Writes whole entries, in as many blocks as it takes.
    pub fn write(&mut self, mut entries: &[u8]) -> disk::Result<()> {
        while !entries.is_empty() {
            let block;
            (block, entries) = entries.split_at(first_block(entries));
            let mut frame = std::mem::take(&mut self.frame);
            frame.clear();
            frame.extend((block.len() as u32).to_le_bytes());
            frame.extend(crc32c::crc32c(block).to_le_bytes());
            // A small block is cheaper to copy than to write apart from its header.
            if block.len() <= BLOCK_SIZE / 8 {
                frame.extend_from_slice(block);
                self.put(&frame)?;
            } else {
                self.put(&frame)?;
                self.put(block)?;
            }
            self.frame = frame;
        }
        Ok(())
    }

    pub fn sync(&self) -> disk::Result<()> {
        disk::sync(&self.file, &self.path)
    }

    fn put(&mut self, bytes: &[u8]) -> disk::Result<()> {
        let write = || {
            self.file
                .write_all_at(bytes, self.length)
                .at("write", &self.path)
        };
        disk::patiently(&self.stop, write)?;
        self.length += bytes.len() as u64;
        Ok(())
    }
}

/// How many bytes of `entries` go into their first block.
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
        let file = File::open(&path).at("open", &path)?;
        let mut header = [0; START as usize + 8];
        let read = file.read_at(&mut header, 0).at("read", &path)?;
        let found = header[..read]
            .strip_prefix(SIGNATURE.as_bytes())
            .and_then(|rest| str::from_utf8(rest.split(|&byte| byte == b'\n').next()?).ok())
            .and_then(|version| version.parse().ok())
            .ok_or_else(|| Error::damaged(&path, 0, "it does not start as waltee's files do"))?;
        if found != VERSION {
            let known = VERSION;
            return Err(Error::Version { path, found, known });
        }
        Ok(Self {
            file,
            path,
            current: START,
            next: START,
            buffer: Vec::new(),
            size: 0,
        })
    }

    /// The entries of the block last read.
    #[inline]
    pub fn entries(&self) -> &[u8] {
        &self.buffer[..self.size]
    }

    /// The offset after the block last read.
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
        if self.buffer.len() > BLOCK_SIZE {
            self.buffer = Vec::new();
        }
        if self.next >= length {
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
        if self.buffer.len() < size {
            self.buffer = vec![0; size.next_power_of_two().min(BLOCK_SIZE).max(size)];
        }
        read(&self.file, &self.path, &mut self.buffer[..size], start)?;
        if crc32c::crc32c(&self.buffer[..size]) != crc {
            return Err(self.damaged("the block there fails its checksum"));
        }
        (self.next, self.size) = (end, size);
        Ok(true)
    }

    /// An error about the current block.
    pub fn damaged(&self, problem: &str) -> Error {
        Error::damaged(&self.path, self.current, problem)
    }
}

fn read(file: &File, path: &Path, buffer: &mut [u8], offset: u64) -> disk::Result<()> {
    match file.read_exact_at(buffer, offset) {
        Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
            Err(Error::damaged(path, offset, "the file is cut short"))
        }
        other => other.at("read", path),
    }
}
