//! Opening a source's change log for reading.

use std::path::Path;

use anyhow::{Context, Error, Result, anyhow};

use super::words;
use crate::alerts::Alerts;
use crate::change::Outcome;
use crate::names::Redaction;
use crate::store::{ChangeLog, CursorError, Entry, Fork, SourceDir, Spool, TimelineHistory, disk};
use crate::wal::{Cluster, Lsn, Timestamp};
use crate::withholding::Withholding;

/// What a source's change log held when this was opened.
pub struct LogHistory {
    pub(super) source: String,
    /// Every transaction that committed from here on is in it.
    pub(super) start: Lsn,
    pub(super) cluster: Cluster,
    pub(super) timelines: TimelineHistory,
    pub(super) log: ChangeLog,
    dir: SourceDir,
    /// Where the source left this history, if a failover has taken it back.
    pub(super) fork: Option<Lsn>,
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
            (None, Some(defect)) => return Err(damaged_end(defect)),
            (start, _) => start.context(undecoded)?,
        };
        Ok(Self {
            source: source.to_owned(),
            start,
            cluster,
            timelines,
            log,
            dir,
            fork: None,
            defect,
        })
    }

    /// Returns the history that the source lost at `fork`, whose transactions are in `log`.
    pub fn lost_at(self, fork: &Fork, log: ChangeLog) -> Result<Self> {
        let (old, at) = (self.timelines.timeline_at(Lsn(fork.at.0 - 1)), fork.at);
        anyhow::ensure!(
            self.timelines.end_of(old).is_some_and(|it| it.at == at),
            "source {} did not fail over at {at}; check --source and --orphans",
            self.source
        );
        anyhow::ensure!(
            log.start().is_some(),
            "the failover left no orphans; for what never left the old primary, give its pg_wal with --wal"
        );
        Ok(Self {
            start: at,
            timelines: TimelineHistory::root(old),
            log,
            fork: Some(at),
            defect: None,
            ..self
        })
    }

    /// Describes where the history starts, if that is after `from` or `since`.
    pub fn shortfall(&self, from: Option<Lsn>, since: Option<Timestamp>) -> Result<Option<String>> {
        let mut cursor = self.log.cursor(self.start);
        let first = loop {
            match cursor.next().map_err(unreadable)? {
                Some(Entry::Begin(txn)) if txn.outcome == Outcome::Commit => break Some(txn.time),
                Some(_) => {}
                None => break None,
            }
        };
        let short = from.is_some_and(|it| it < self.start)
            || since.is_some_and(|since| first.is_none_or(|first| since < first));
        let time = first.map_or(String::new(), |it| {
            format!("; its first transaction is of {}", words::time(it))
        });
        Ok(short.then(|| format!("{}{time}", self.start)))
    }

    /// Returns the `exclude` with which the source last ran, with the renames that it follows.
    pub(super) fn redaction(&self) -> Result<Redaction> {
        let withholding = Withholding::open(&self.dir, self.log.clone(), Alerts::default());
        withholding.cover(Lsn::MAX)?;
        Ok(withholding.stored_redaction())
    }

    pub(super) fn check_end(&self) -> Result<()> {
        self.defect
            .as_ref()
            .map_or(Ok(()), |it| Err(damaged_end(it)))
    }
}

fn damaged_end(defect: &disk::Error) -> Error {
    anyhow!(
        "the end of the history cannot be read: {defect}; if a crash left it so, start waltee, which decodes that part again"
    )
}

pub fn unreadable(error: CursorError) -> Error {
    match error {
        CursorError::Disk(error) if error.is_missing() => {
            anyhow!("{error}; waltee removed it meanwhile, so raise keep_history or stop waltee")
        }
        other => other.into(),
    }
}
