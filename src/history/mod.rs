//! The retained change log as a record of the past: searched, or applied to a restored database.
//!
//! Both read the files directly, so they work whether or not waltee is running.

mod search;
mod time;
pub mod topoff;
mod words;

use std::path::Path;

use anyhow::{Context, Error, Result, anyhow};

pub use search::{Key, Query, Style};
pub use time::parse as parse_time;

use crate::change::Outcome;
use crate::store::{ChangeLog, CursorError, Entry, SourceDir, Spool, TimelineHistory, disk};
use crate::wal::{Cluster, Lsn};

/// What a source's change log held when this was opened.
pub struct LogHistory {
    source: String,
    /// Every transaction that committed from here on is in it.
    start: Lsn,
    cluster: Cluster,
    timelines: TimelineHistory,
    log: ChangeLog,
    /// Why the log cannot be read to its end.
    defect: Option<disk::Error>,
}

impl LogHistory {
    pub fn open(data_dir: &Path, source: &str) -> Result<Self> {
        let dir = SourceDir::new(data_dir, source);
        let undecoded = "there is no history, since none of the source's WAL has been decoded";
        anyhow::ensure!(dir.log().exists(), undecoded);
        let (cluster, timelines) = Spool::lineage(&dir.wal())?;
        let (log, defect) = ChangeLog::inspect(dir.log())?;
        let start = match (log.start(), &defect) {
            (None, Some(defect)) => return Err(torn(defect)),
            (start, _) => start.context(undecoded)?,
        };
        Ok(Self {
            source: source.to_owned(),
            start,
            cluster,
            timelines,
            log,
            defect,
        })
    }

    /// Where the history starts, in words, if the query asks for what came before that.
    pub fn shortfall(&self, query: &Query) -> Result<Option<String>> {
        let mut cursor = self.log.cursor(self.start);
        let first = loop {
            match cursor.next().map_err(unreadable)? {
                Some(Entry::Begin(txn)) if txn.outcome == Outcome::Commit => break Some(txn.time),
                Some(_) => {}
                None => break None,
            }
        };
        let short = query.from.is_some_and(|it| it < self.start)
            || query
                .since
                .is_some_and(|since| first.is_none_or(|first| since < first));
        let time = first.map_or(String::new(), |it| {
            format!("; its first transaction is of {}", words::time(it))
        });
        Ok(short.then(|| format!("{}{time}", self.start)))
    }

    fn check_end(&self) -> Result<()> {
        self.defect.as_ref().map_or(Ok(()), |it| Err(torn(it)))
    }
}

fn torn(defect: &disk::Error) -> Error {
    anyhow!(
        "the end of the history cannot be read: {defect}; if a crash left it so, start waltee, which decodes that part again"
    )
}

fn unreadable(error: CursorError) -> Error {
    match error {
        CursorError::Disk(error) if error.is_missing() => {
            anyhow!("{error}; waltee removed it meanwhile, so raise keep_history or stop waltee")
        }
        other => other.into(),
    }
}
