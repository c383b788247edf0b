//! Files for what the decoder cannot keep in memory: the events of large open transactions, heap
//! pages and TOAST values.
//!
//! Such a file only grows, so a checkpoint names a prefix of it by its length. It must stay for as
//! long as a kept checkpoint names it, even when the decoder is done with it.

use std::collections::BTreeMap;
use std::path::PathBuf;

use rustc_hash::FxHashSet;
use tokio_util::sync::CancellationToken;

use super::block::{BlockReader, BlockWriter};
use super::disk::{self, At};
use super::sync_ahead::SyncAhead;
use super::{Spilled, entry};
use crate::wal::Lsn;

const EXTENSION: &str = ".spill";
/// A file of this size outlasts checkpoints, so it is synced ahead of them, in steps as it grows.
const SYNC_AHEAD_FROM: u64 = 256 << 20;
const SYNC_AHEAD_STEP: u64 = 16 << 20;

/// A directory of such files.
#[derive(Clone)]
pub struct Spill {
    dir: PathBuf,
    stop: CancellationToken,
    /// A temporary directory has none.
    ahead: Option<SyncAhead>,
}

impl Spill {
    pub fn open(dir: PathBuf, stop: &CancellationToken) -> disk::Result<Self> {
        let spill = Self::at(dir, stop);
        spill.create().map(|()| spill)
    }

    /// Names a directory that need not exist before [`Self::create`].
    pub fn at(dir: PathBuf, stop: &CancellationToken) -> Self {
        let (stop, ahead) = (stop.clone(), Some(SyncAhead::default()));
        Self { dir, stop, ahead }
    }

    pub fn create(&self) -> disk::Result<()> {
        disk::retry_while_full(&self.stop, || disk::create_dir(&self.dir))
    }

    /// Returns the key and the size of each file.
    pub fn list(&self) -> disk::Result<BTreeMap<Lsn, u64>> {
        let names = disk::unless_missing(disk::list(&self.dir))?.unwrap_or_default();
        let key = |name: &String| u64::from_str_radix(name.strip_suffix(EXTENSION)?, 16).ok();
        let keys = names.iter().filter_map(key).map(Lsn);
        Ok(keys.map(|key| (key, disk::size(&self.path(key)))).collect())
    }

    /// Makes a directory that need not survive a crash, and whose writes fail on a full disk.
    pub fn temporary(dir: PathBuf) -> disk::Result<Self> {
        std::fs::create_dir(&dir).at("create directory", &dir)?;
        let (stop, ahead) = (CancellationToken::new(), None);
        stop.cancel();
        Ok(Self { dir, stop, ahead })
    }

    /// Goes on after `so_far`, or without that starts the file `key`.
    pub fn writer(&self, key: Lsn, so_far: Option<Spilled>) -> disk::Result<SpillWriter> {
        let key = so_far.map_or(key, |spilled| spilled.key);
        let blocks = match so_far {
            Some(spilled) => BlockWriter::reopen(self.path(key), spilled.length, &self.stop)?,
            None => {
                // An older file of this name may have a second one, under which it must stay.
                self.remove(key)?;
                BlockWriter::create(self.path(key), &self.stop)?
            }
        };
        let ahead = self.ahead.clone();
        Ok(SpillWriter { key, blocks, ahead })
    }

    pub fn reader(&self, spilled: Spilled) -> disk::Result<SpillReader> {
        let blocks = BlockReader::open(self.path(spilled.key))?;
        Ok(SpillReader {
            blocks,
            length: spilled.length,
        })
    }

    pub(super) fn for_each_block(
        &self,
        spilled: Spilled,
        mut visit: impl FnMut(&[u8]) -> disk::Result<()>,
    ) -> disk::Result<()> {
        let mut reader = self.reader(spilled)?;
        while reader.advance()? {
            visit(reader.entries())?;
        }
        Ok(())
    }

    /// Parses the value of the one entry that was appended at `offset`.
    pub fn read_at<T>(
        &self,
        spilled: Spilled,
        offset: u64,
        parse: impl FnOnce(&[u8]) -> Option<T>,
    ) -> disk::Result<T> {
        let mut reader = self.reader(spilled)?;
        let value = reader
            .entries_at(offset)?
            .get(entry::HEADER..)
            .and_then(parse);
        value.ok_or_else(|| {
            reader
                .blocks
                .damaged("the block there holds a malformed entry")
        })
    }

    /// Returns the least key between these two that no file has.
    pub fn unused_key(&self, after: Lsn, before: Lsn) -> disk::Result<Option<Lsn>> {
        for key in (after.0 + 1..before.0).map(Lsn) {
            let path = self.path(key);
            if !disk::attempt("read", &path, || path.try_exists())? {
                return Ok(Some(key));
            }
        }
        Ok(None)
    }

    pub fn sync(&self, keys: impl Iterator<Item = Lsn>) -> disk::Result<()> {
        self.ahead.iter().try_for_each(SyncAhead::finish)?;
        for path in keys.map(|key| self.path(key)) {
            disk::sync(&disk::open(&path)?, &path)?;
        }
        disk::sync_dir(&self.dir)
    }

    /// Gives the file `key` of `other` a second name here.
    pub(super) fn link(&self, other: &Self, key: Lsn, own_key: Lsn) -> disk::Result<()> {
        let path = self.path(own_key);
        disk::remove(&path)?;
        std::fs::hard_link(other.path(key), &path).at("link", &path)
    }

    pub fn remove(&self, key: Lsn) -> disk::Result<()> {
        disk::remove(&self.path(key))
    }

    /// Removes all other files.
    pub fn keep_only(&self, keys: impl Iterator<Item = Lsn>) -> disk::Result<()> {
        let kept: FxHashSet<_> = keys.map(|key| self.path(key)).collect();
        let paths = disk::list(&self.dir)?
            .into_iter()
            .map(|name| self.dir.join(name));
        paths
            .filter(|path| !kept.contains(path))
            .try_for_each(|path| disk::remove(&path))
    }

    pub(super) fn path(&self, key: Lsn) -> PathBuf {
        self.dir.join(format!("{:016X}{EXTENSION}", key.0))
    }
}

pub struct SpillWriter {
    key: Lsn,
    blocks: BlockWriter,
    ahead: Option<SyncAhead>,
}

impl SpillWriter {
    /// Writes whole entries, starting with a new block.
    pub fn append(&mut self, entries: &[u8]) -> disk::Result<()> {
        let step = (self.blocks.length() + 1).next_multiple_of(SYNC_AHEAD_STEP);
        self.blocks.append(entries)?;
        self.blocks.flush()?;
        if let Some(ahead) = &self.ahead
            && step > SYNC_AHEAD_FROM
            && self.blocks.length() >= step
        {
            ahead.take(&mut vec![self.blocks.path().to_owned()])?;
        }
        Ok(())
    }

    pub fn spilled(&self) -> Spilled {
        Spilled {
            key: self.key,
            length: self.blocks.length(),
        }
    }
}

/// Reads a file's entries, a block at a time.
pub struct SpillReader {
    blocks: BlockReader,
    length: u64,
}

impl SpillReader {
    /// Reads the next block, and tells whether there was one.
    pub fn advance(&mut self) -> disk::Result<bool> {
        self.blocks.advance(self.length)
    }

    /// Reads the block at `offset`.
    pub fn entries_at(&mut self, offset: u64) -> disk::Result<&[u8]> {
        self.blocks.seek(offset);
        self.advance()?;
        Ok(self.entries())
    }

    pub fn entries(&self) -> &[u8] {
        self.blocks.entries()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sync_fails_if_the_one_that_ran_ahead_has() {
        let root = tempfile::tempdir().unwrap();
        let spill = Spill::open(root.path().join("spill"), &CancellationToken::new()).unwrap();
        let ahead = spill.writer(Lsn(1), None).unwrap().ahead.unwrap();
        ahead.take(&mut vec![spill.path(Lsn(1))]).unwrap();
        spill.sync([Lsn(1)].into_iter()).unwrap();

        // This device cannot be synced.
        ahead.take(&mut vec!["/dev/null".into()]).unwrap();
        let error = spill.sync([Lsn(1)].into_iter()).unwrap_err();
        assert!(error.to_string().contains("/dev/null"), "{error}");
    }
}
