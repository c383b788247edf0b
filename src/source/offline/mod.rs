//! Decoding with no server: recordings, and base backups with their archives.

mod backup;
mod recorder;
mod recording;

use std::fs;
use std::path::Path;

use anyhow::{Result, bail};
use tokio_util::sync::CancellationToken;

use crate::decode::{DecodeError, Decoder, Files, OldRows, State};
use crate::store::disk::At;
use crate::store::{Bypass, Recipient, Spill};
use crate::wal::{InvalidWal, Lsn, Major};

pub use recorder::record;

const BATCH: usize = 256 << 10;

/// An archive may go on along a promoted standby's timeline, so the mirror keeps the pages of this
/// much WAL before a checkpoint. It is trimmed each time that so much more has been read.
const MIRROR_REACH: u64 = 16 << 30;
const TRIM_DISTANCE: u64 = 1 << 30;

/// WAL that lies in files.
trait StoredWal {
    /// The next bytes. Zero means the end.
    fn read(&mut self, buffer: &mut [u8]) -> Result<usize>;

    /// Tells where `invalid` is, unless it only marks the end.
    fn judge(&self, invalid: InvalidWal) -> Result<()>;
}

/// A seeded catalog, and the WAL that follows it.
pub struct Replay {
    state: State,
    wal: Box<dyn StoredWal>,
    /// The WAL from where the seed starts.
    earlier: Box<dyn StoredWal>,
    /// Where the WAL ends, for a display of progress.
    pub end: Lsn,
}

impl Replay {
    pub fn of_recording(dir: &Path) -> Result<Self> {
        recording::open(dir)
    }

    pub fn of_backup(backup: &Path, archive: &Path) -> Result<Self> {
        backup::open(backup, archive)
    }

    pub fn start(&self) -> Lsn {
        self.state.position()
    }

    pub fn major(&self) -> Major {
        self.state.catalog().major()
    }

    /// Whether the cluster had a database of this name at the start.
    pub fn has_database(&self, name: &str) -> bool {
        let databases = self.state.catalog().directory().databases;
        databases
            .iter()
            .any(|it| *it.database.name == *name.as_bytes())
    }

    /// Gives `recipient` each transaction, and tells `progress` the position after each
    /// stretch of WAL. What does not fit in memory goes to a temporary directory.
    pub fn run<R: Recipient>(
        mut self,
        old_rows: OldRows,
        recipient: &mut R,
        mut progress: impl FnMut(&mut R, Lsn) -> Result<()>,
    ) -> Result<()> {
        let (scratch, stop) = (tempfile::tempdir()?, CancellationToken::new());
        // A full disk is an error here, and not something to wait out.
        stop.cancel();
        // A directory that is there already is not synced.
        let open = |name| {
            let dir = scratch.path().join(name);
            fs::create_dir(&dir).at("create directory", &dir)?;
            Spill::open(dir, &stop)
        };
        let files = Files {
            spill: open("spill")?,
            pages: open("pages")?,
        };
        let read_earlier = |buffer: &mut [u8]| self.earlier.read(buffer);
        let earlier = move |_seeds_start| anyhow::Ok(read_earlier);
        let mut decoder = Decoder::new(self.state, files, old_rows, earlier)?;
        let mut output = Bypass::new(recipient);
        let (mut buffer, mut trimmed) = (vec![0; BATCH], decoder.state().position());
        loop {
            let length = self.wal.read(&mut buffer)?;
            let mut input = &buffer[..length];
            let outcome = match decoder.approach(&mut input) {
                Ok(true) => decoder.decode(input, &mut output),
                other => other.map(drop),
            };
            let position = decoder.state().position();
            progress(output.check()?, position)?;
            if outcome.is_ok() && position.since(trimmed) > TRIM_DISTANCE {
                trimmed = position;
                decoder.trim_mirror(Lsn(trimmed.0.saturating_sub(MIRROR_REACH)), Lsn::MAX);
                decoder.pin(Default::default())?;
            }
            match outcome {
                Ok(()) if length > 0 => {}
                Ok(()) => break,
                Err(DecodeError::Wal(invalid)) => break self.wal.judge(invalid)?,
                Err(error) => return Err(error.into()),
            }
        }
        let awaited = decoder.state().awaited();
        // The program ends next, and need not free a catalog row by row.
        std::mem::forget(decoder);
        match awaited {
            Some(xid) => bail!(
                "nothing can be decoded: transaction {xid} began before the catalog was read, and does not end in this WAL"
            ),
            None => Ok(()),
        }
    }
}
