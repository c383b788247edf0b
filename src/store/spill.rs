//! Files for what the decoder cannot keep in memory: the events of large open transactions, heap
//! pages and TOAST values.
//!
//! Such a file only grows, so a checkpoint names a prefix of it by its length. It must stay for as
//! long as a kept checkpoint names it, even when the decoder is done with it.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use parking_lot::Mutex;
use rustc_hash::FxHashSet;
use tokio_util::sync::CancellationToken;

use super::block::{BlockReader, BlockWriter};
use super::disk::{self, At};
use super::{Spilled, entry};
use crate::wal::Lsn;

const EXTENSION: &str = ".spill";
/// A file of this size outlasts checkpoints. Another thread syncs it in steps as it grows, so that
/// the decoder does not stand still while each checkpoint does.
const SYNC_AHEAD_FROM: u64 = 256 << 20;
const SYNC_AHEAD_STEP: u64 = 16 << 20;

/// A directory of such files.
#[derive(Clone)]
pub struct Spill {
    dir: PathBuf,
    stop: CancellationToken,
    ahead: SyncAhead,
}

impl Spill {
    pub fn open(dir: PathBuf, stop: &CancellationToken) -> disk::Result<Self> {
        let spill = Self::at(dir, stop);
        spill.create().map(|()| spill)
    }

    /// Names a directory that need not exist before [`Self::create`].
    pub fn at(dir: PathBuf, stop: &CancellationToken) -> Self {
        let (stop, ahead) = (stop.clone(), SyncAhead::default());
        Self { dir, stop, ahead }
    }

    pub fn create(&self) -> disk::Result<()> {
        disk::retry_while_full(&self.stop, || disk::create_dir(&self.dir))
    }

    /// Returns the key and the size of each file.
    pub fn list(&self) -> disk::Result<BTreeMap<Lsn, u64>> {
        let names = match disk::list(&self.dir) {
            Err(error) if error.is_missing() => Vec::new(),
            names => names?,
        };
        let key = |name: &String| u64::from_str_radix(name.strip_suffix(EXTENSION)?, 16).ok();
        let keys = names.iter().filter_map(key).map(Lsn);
        Ok(keys.map(|key| (key, disk::size(&self.path(key)))).collect())
    }

    /// Makes a directory that need not survive a crash, and whose writes fail on a full disk.
    pub fn temporary(dir: PathBuf) -> disk::Result<Self> {
        std::fs::create_dir(&dir).at("create directory", &dir)?;
        let stop = CancellationToken::new();
        stop.cancel();
        Ok(Self::at(dir, &stop))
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
        let (path, ahead) = (self.path(key), self.ahead.clone());
        Ok(SpillWriter {
            key,
            blocks,
            path,
            ahead,
        })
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
        self.ahead.finish()?;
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
    path: PathBuf,
    ahead: SyncAhead,
}

impl SpillWriter {
    /// Writes whole entries, starting with a new block.
    pub fn append(&mut self, entries: &[u8]) -> disk::Result<()> {
        let step = (self.blocks.length() + 1).next_multiple_of(SYNC_AHEAD_STEP);
        self.blocks.append(entries)?;
        self.blocks.flush()?;
        if step > SYNC_AHEAD_FROM && self.blocks.length() >= step {
            self.ahead.start(self.path.clone())?;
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

/// The sync that runs beside the writer, if there is one. The kernel may report a failed write to
/// this sync alone, so no later one counts until it has been finished.
#[derive(Clone, Default)]
struct SyncAhead(Arc<Mutex<Option<JoinHandle<disk::Result<()>>>>>);

impl SyncAhead {
    /// Does nothing while the last one runs, or if no thread can be had.
    fn start(&self, path: PathBuf) -> disk::Result<()> {
        if self.0.lock().as_ref().is_none_or(JoinHandle::is_finished) {
            self.finish()?;
            let file = disk::open(&path)?;
            let sync = move || disk::sync(&file, &path);
            *self.0.lock() = thread::Builder::new().spawn(sync).ok();
        }
        Ok(())
    }

    fn finish(&self) -> disk::Result<()> {
        match self.0.lock().take().map(JoinHandle::join) {
            None => Ok(()),
            Some(outcome) => outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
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
        let spill = Spill::temporary(root.path().join("spill")).unwrap();
        let writer = spill.writer(Lsn(1), None).unwrap();
        writer.ahead.start(writer.path.clone()).unwrap();
        spill.sync([Lsn(1)].into_iter()).unwrap();

        // This device cannot be synced.
        writer.ahead.start("/dev/null".into()).unwrap();
        let error = spill.sync([Lsn(1)].into_iter()).unwrap_err();
        assert!(error.to_string().contains("/dev/null"), "{error}");
    }
}
