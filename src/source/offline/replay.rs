//! Decoding WAL that lies in files, from a seeded catalog on.

use anyhow::{Result, bail, ensure};

use crate::decode::{DecodeError, Decoder, DecoderSettings, FileSource, Files, State, ToastFill};
use crate::source::seeding::BATCH;
use crate::store::{Bypass, Recipient, Spill};
use crate::wal::{InvalidWal, Lsn, Major};

/// An archive may go on along a promoted standby's timeline, so the heap pages of this much WAL
/// before a checkpoint are kept. They are trimmed each time that so much more has been read.
const PAGES_REACH: u64 = 16 << 30;
const TRIM_DISTANCE: u64 = 1 << 30;

/// WAL that lies in files.
pub(super) trait WalFiles {
    /// Reads the next bytes. Returns zero at the end.
    fn read(&mut self, buffer: &mut [u8]) -> Result<usize>;

    /// Succeeds if `invalid` only marks the end of the WAL, and else says where the damage is.
    fn check_end(&self, invalid: InvalidWal) -> Result<()>;
}

/// The files of a base backup.
pub(super) trait TableFiles {
    /// Returns them with their WAL, and where that starts.
    fn open(&self) -> Result<(Box<dyn FileSource + '_>, Lsn)>;

    fn wal_from(&self, position: Lsn) -> Result<Box<dyn WalFiles>>;
}

/// A seeded catalog, and the WAL that follows it.
pub struct Replay {
    pub(super) state: State,
    pub(super) wal: Box<dyn WalFiles>,
    /// The WAL from where the seed starts.
    pub(super) earlier: Box<dyn WalFiles>,
    /// The files of its tables, which a recording does not have.
    pub(super) tables: Option<Box<dyn TableFiles>>,
    /// Where the WAL ends, for a display of progress.
    pub end: Lsn,
}

impl Replay {
    pub fn start(&self) -> Lsn {
        self.state.position()
    }

    pub fn major(&self) -> Major {
        self.state.catalog().major()
    }

    /// Returns whether the cluster had a database of this name at the start.
    pub fn has_database(&self, name: &str) -> bool {
        let databases = self.state.catalog().directory().databases;
        databases
            .iter()
            .any(|it| *it.database.name == *name.as_bytes())
    }

    /// Gives `recipient` each transaction, and `progress` the position after each batch of WAL.
    /// What does not fit in memory goes to a temporary directory. Returns the spent decoder, whose
    /// catalog is slow to free: a caller that is about to exit may forget it.
    pub fn decode<R: Recipient>(
        mut self,
        settings: DecoderSettings,
        recipient: &mut R,
        mut progress: impl FnMut(&mut R, Lsn) -> Result<()>,
    ) -> Result<Decoder> {
        let scratch = tempfile::tempdir()?;
        let open = |name| Spill::temporary(scratch.path().join(name));
        let files = Files {
            spill: open("spill")?,
            pages: open("pages")?,
            toast: open("toast")?,
        };
        let (toast, tables) = (files.toast.clone(), self.tables.as_deref());
        let read_earlier = |buffer: &mut [u8]| self.earlier.read(buffer);
        let earlier = move |_seeds_start| anyhow::Ok(read_earlier);
        let mut decoder = Decoder::new(self.state, files, settings, earlier)?;
        decoder.await_fills(tables.is_some());
        let mut output = Bypass::new(recipient, toast.clone());
        let (mut buffer, mut trimmed) = (vec![0; BATCH], decoder.state().position());
        loop {
            let length = self.wal.read(&mut buffer)?;
            let mut input = &buffer[..length];
            let outcome = match decoder.skip_until_consistent(&mut input) {
                Ok(true) => decoder.decode(input, &mut output),
                other => other.map(drop),
            };
            let position = decoder.state().position();
            progress(output.check()?, position)?;
            if outcome.is_ok() && position.since(trimmed) > TRIM_DISTANCE {
                trimmed = position;
                decoder.trim_pages(Lsn(trimmed.0.saturating_sub(PAGES_REACH)), Lsn::MAX);
                decoder.reclaim_toast(u64::MAX)?;
                decoder.pin(Default::default())?;
                (decoder.retired_toast()?.iter()).try_for_each(|it| toast.remove(it.key))?;
            }
            match (outcome, tables) {
                (Ok(()), _) if length > 0 => {}
                (Ok(()), _) => break,
                (Err(DecodeError::Wal(invalid)), _) => break self.wal.check_end(invalid)?,
                (Err(DecodeError::Unfilled), Some(backup)) => {
                    fill_toast(&mut decoder, backup)?;
                    decoder.restart_record();
                    self.wal = backup.wal_from(position)?;
                }
                (Err(error), _) => return Err(error.into()),
            }
        }
        match decoder.state().oldest_preexisting_xid() {
            Some(xid) => bail!(
                "nothing can be decoded: transaction {xid} began before the catalog was read, and does not end in this WAL"
            ),
            None => Ok(decoder),
        }
    }
}

/// Reads the TOAST tables that want it from the backup.
fn fill_toast(decoder: &mut Decoder, tables: &dyn TableFiles) -> Result<()> {
    let (scratch, (mut files, redo)) = (tempfile::tempdir()?, tables.open()?);
    let mut fill = ToastFill::new(
        decoder,
        redo,
        Spill::temporary(scratch.path().join("pages"))?,
    );
    while fill.next_table(decoder, &mut *files)? {}
    Ok(())
}

/// Refuses a major that waltee cannot decode.
pub(super) fn require_decoded(major: Major) -> Result<()> {
    ensure!(
        major.is_decoded(),
        "this waltee decodes PostgreSQL {}, and not {major}",
        Major::decoded_range()
    );
    Ok(())
}
