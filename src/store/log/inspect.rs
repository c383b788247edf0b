//! Reading a change log from outside the process that writes it, if there is one.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use super::writer::whole_transactions;
use super::{ChangeLog, list_files};
use crate::store::block::BlockReader;
use crate::store::disk;
use crate::wal::Lsn;

/// What a write or a trim in progress makes look wrong is right after a pause.
const LOOKS: usize = 5;
const PAUSE: Duration = Duration::from_millis(50);

impl ChangeLog {
    /// Returns the whole transactions that are in `dir` now, and what is wrong with the log's end, if anything
    /// is. It writes nothing and takes no lock, so retention may remove a file before it is read.
    pub fn inspect(dir: PathBuf) -> disk::Result<(Self, Option<disk::Error>)> {
        let log = Self::new(dir);
        let mut seen = log.look();
        for _ in 1..LOOKS {
            if matches!(seen, Ok((_, None))) {
                break;
            }
            std::thread::sleep(PAUSE);
            seen = log.look();
        }
        let (files, defect) = seen?;
        log.state().files = files;
        Ok((log, defect))
    }

    /// A file is complete before the next exists, so only the last can end within a transaction.
    fn look(&self) -> disk::Result<(BTreeMap<Lsn, u64>, Option<disk::Error>)> {
        let mut files = list_files(&self.0.dir)?;
        let Some((last, length)) = files.pop_last() else {
            return Ok((files, None));
        };
        let reader = match BlockReader::open(self.path(last)) {
            Err(defect @ disk::Error::Damaged { .. }) => return Ok((files, Some(defect))),
            other => other?,
        };
        let (whole, defect) = whole_transactions(self, reader, length, Lsn::MAX);
        files.insert(last, whole);
        Ok((files, defect))
    }
}
