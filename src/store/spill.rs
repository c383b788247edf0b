//! Files that hold the events of open transactions that are too large for memory.
//!
//! A spill file only grows, so a checkpoint names a prefix of it by its length. It must stay for
//! as long as a kept checkpoint names it, even after its transaction has ended.

use std::path::PathBuf;

use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use super::block::{BlockReader, BlockWriter};
use super::disk;
use crate::wal::Lsn;

/// The spilled part of one transaction, which is known by the position of its first record.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Spilled {
    pub transaction: Lsn,
    length: u64,
}

/// The directory of spill files.
#[derive(Clone)]
pub struct Spill {
    dir: PathBuf,
    stop: CancellationToken,
}

impl Spill {
    pub fn open(dir: PathBuf, stop: &CancellationToken) -> disk::Result<Self> {
        disk::patiently(stop, || disk::create_dir(&dir))?;
        let stop = stop.clone();
        Ok(Self { dir, stop })
    }

    /// Adds whole entries to what `transaction` has spilled so far.
    pub fn append(
        &self,
        transaction: Lsn,
        so_far: Option<Spilled>,
        entries: &[u8],
    ) -> disk::Result<Spilled> {
        let path = self.path(transaction);
        let mut writer = match so_far {
            Some(spilled) => BlockWriter::reopen(path, spilled.length, &self.stop)?,
            None => BlockWriter::create(path, &self.stop)?,
        };
        writer.write(entries)?;
        let length = writer.length();
        Ok(Spilled {
            transaction,
            length,
        })
    }

    /// Gives the entries to `visit`, a block at a time.
    pub fn read<E: From<disk::Error>>(
        &self,
        spilled: Spilled,
        mut visit: impl FnMut(&[u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut reader = BlockReader::open(self.path(spilled.transaction))?;
        while reader.advance(spilled.length)? {
            visit(reader.entries())?;
        }
        Ok(())
    }

    pub fn sync(&self, transactions: &[Lsn]) -> disk::Result<()> {
        for &transaction in transactions {
            let path = self.path(transaction);
            disk::sync(&disk::open(&path)?, &path)?;
        }
        disk::sync_dir(&self.dir)
    }

    pub fn remove(&self, transaction: Lsn) -> disk::Result<()> {
        disk::remove(&self.path(transaction))
    }

    /// Removes the files of all other transactions.
    pub fn keep_only(&self, transactions: &FxHashSet<Lsn>) -> disk::Result<()> {
        let kept: FxHashSet<_> = transactions.iter().map(|&lsn| self.path(lsn)).collect();
        let paths = disk::list(&self.dir)?
            .into_iter()
            .map(|name| self.dir.join(name));
        paths
            .filter(|path| !kept.contains(path))
            .try_for_each(|path| disk::remove(&path))
    }

    fn path(&self, transaction: Lsn) -> PathBuf {
        self.dir.join(format!("{:016X}.spill", transaction.0))
    }
}
