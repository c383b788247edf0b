//! The files of the TOAST store: out-of-line values as PostgreSQL stored them, one to a block.
//!
//! The change log refers to a value by its place. So no such file is ever cut back or written over,
//! and one stays for as long as a checkpoint names it or a retained change may refer to it.

use std::fs;

use super::block::{BLOCK_HEADER, BlockReader};
use super::disk::{self, At};
use super::{Spill, SpillWriter, ValuePlace, ValueReference, entry, stored};
use crate::change::RowWriter;
use crate::datum::{Malformed, decompress_into};
use crate::stored::Stores;
use crate::wal::Lsn;

/// What a file takes for a value, beyond its bytes.
const OVERHEAD: u64 = (BLOCK_HEADER + entry::HEADER) as u64;
/// A reader keeps a buffer of at most this size for the next value.
const LARGEST_KEPT: usize = 4 << 20;

impl ValuePlace {
    /// Returns how much of its file the value takes.
    pub fn size_on_disk(self) -> u64 {
        u64::from(self.size) + OVERHEAD
    }
}

impl ValueReference {
    /// Returns what a row in the change log holds in place of the value.
    pub fn encode(&self) -> Vec<u8> {
        postcard::to_stdvec(&stored::ValueReference::of(self))
            .expect("a derived encoding into memory")
    }
}

impl SpillWriter {
    /// The file must be under 4 GiB so far.
    pub fn append_value(&mut self, value: &[u8]) -> disk::Result<ValuePlace> {
        let start = self.spilled();
        self.append(&entry::of_bytes(value))?;
        Ok(ValuePlace {
            file: start.key,
            offset: start.length as u32,
            size: value.len() as u32,
        })
    }
}

/// Why a reference gives no text.
pub enum Unresolved {
    Disk(disk::Error),
    Value(Malformed),
}

pub struct ValueReader {
    dir: Spill,
    /// Each file that is read is first linked into `dir` from here.
    origin: Option<Spill>,
    open: Option<(Lsn, BlockReader)>,
    unpacked: Vec<u8>,
}

impl ValueReader {
    pub fn new(dir: Spill) -> Self {
        Self {
            dir,
            origin: None,
            open: None,
            unpacked: Vec::new(),
        }
    }

    /// Returns a reader that gives `dir` a link to each of `origin`'s files that it reads.
    pub(super) fn linking(origin: Spill, dir: Spill) -> Self {
        let origin = Some(origin);
        Self {
            origin,
            ..Self::new(dir)
        }
    }

    /// Returns the value's chunks, joined.
    pub fn read(&mut self, place: ValuePlace) -> disk::Result<&[u8]> {
        let blocks = match self.open.take() {
            Some((file, blocks)) if file == place.file => blocks,
            _ => self.open_file(place.file)?,
        };
        let (_, blocks) = self.open.insert((place.file, blocks));
        blocks.seek(place.offset.into());
        blocks.advance(u64::from(place.offset) + place.size_on_disk())?;
        let value = blocks.entries().get(entry::HEADER..);
        (value.filter(|it| it.len() == place.size as usize))
            .ok_or_else(|| blocks.damaged("the block there holds another value"))
    }

    /// Appends the text of the value that an encoded [`ValueReference`] stands for.
    pub(super) fn print(
        &mut self,
        reference: &[u8],
        row: &mut RowWriter,
    ) -> Result<(), Unresolved> {
        let reference = postcard::from_bytes::<stored::ValueReference>(reference).ok();
        let malformed = Unresolved::Value(Malformed("its place in the TOAST store is malformed"));
        let reference: ValueReference = reference.and_then(Stores::load).ok_or(malformed)?;
        let mut unpacked = std::mem::take(&mut self.unpacked);
        let mut value = self.read(reference.place).map_err(Unresolved::Disk)?;
        if reference.compressed {
            decompress_into(value, &mut unpacked).map_err(Unresolved::Value)?;
            value = &unpacked;
        }
        let printed =
            row.print_with_residue(|out, residue| reference.output.print(value, out, residue));
        if unpacked.capacity() <= LARGEST_KEPT {
            self.unpacked = unpacked;
        }
        printed.map_err(Unresolved::Value)
    }

    /// Gives back the last value's memory, and lets its file be freed.
    pub(super) fn close(&mut self) {
        (self.open, self.unpacked) = (None, Vec::new());
    }

    fn open_file(&self, file: Lsn) -> disk::Result<BlockReader> {
        let path = self.dir.path(file);
        if let Some(origin) = self.origin.as_ref().filter(|_| !path.exists()) {
            self.dir.create()?;
            fs::hard_link(origin.path(file), &path).at("link", &path)?;
            self.dir.sync([file].into_iter())?;
        }
        BlockReader::open(path)
    }
}
