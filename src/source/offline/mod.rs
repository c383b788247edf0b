//! Decoding with no server: recordings, and base backups with their archives.

mod backup;
mod recorder;
mod recording;

use std::path::Path;

use anyhow::{Result, bail};
use tokio_util::sync::CancellationToken;

use crate::decode::{DecodeError, Decoder, Files, OldRows, State};
use crate::store::{ChangeLog, Cursor, LogWriter, Spill};
use crate::wal::{InvalidWal, Lsn, Major, Timeline};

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

    /// Decodes through a change log in a temporary directory, which `read` must read to its head
    /// each time that it is called.
    pub fn run(
        mut self,
        old_rows: OldRows,
        mut read: impl FnMut(&mut Cursor) -> Result<()>,
    ) -> Result<()> {
        let (scratch, stop) = (tempfile::tempdir()?, CancellationToken::new());
        // A full disk is an error here, and not something to wait out.
        stop.cancel();
        let open = |name| Spill::open(scratch.path().join(name), &stop);
        let files = Files {
            spill: open("spill")?,
            pages: open("pages")?,
        };
        let read_earlier = |buffer: &mut [u8]| self.earlier.read(buffer);
        let earlier = move |_seeds_start| anyhow::Ok(read_earlier);
        let mut decoder = Decoder::new(self.state, files, old_rows, earlier)?;
        let log = ChangeLog::new(scratch.path().join("log"));
        let (mut started, mut trimmed) = (None, decoder.state().position());
        let mut buffer = vec![0; BATCH];
        loop {
            let length = self.wal.read(&mut buffer)?;
            let mut input = &buffer[..length];
            let mut outcome = Ok(());
            if started.is_none() {
                match decoder.approach(&mut input) {
                    Ok(true) => {
                        let start = decoder.state().position();
                        started = Some((LogWriter::create(&log, start, &stop)?, log.cursor(start)));
                    }
                    other => outcome = other.map(drop),
                }
            }
            if let Some((writer, cursor)) = &mut started {
                outcome = decoder.decode(input, writer);
                if !matches!(outcome, Err(DecodeError::Disk(_))) {
                    writer.publish(Timeline(0), decoder.state().position())?;
                    read(cursor)?;
                    log.trim(cursor.position())?;
                    if cursor.position().since(trimmed) > TRIM_DISTANCE {
                        trimmed = cursor.position();
                        decoder.trim_mirror(Lsn(trimmed.0.saturating_sub(MIRROR_REACH)), Lsn::MAX);
                        decoder.pin(Default::default())?;
                    }
                }
            }
            match outcome {
                Ok(()) if length > 0 => {}
                Ok(()) => break,
                Err(DecodeError::Wal(invalid)) => break self.wal.judge(invalid)?,
                Err(error) => return Err(error.into()),
            }
        }
        match decoder.state().awaited().filter(|_| started.is_none()) {
            Some(xid) => bail!(
                "nothing can be decoded: transaction {xid} began before the catalog was read, and does not end in this WAL"
            ),
            None => Ok(()),
        }
    }
}
