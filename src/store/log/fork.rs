//! Orphans: transactions that were decoded from WAL which a failover then took back.
//!
//! They are kept in `orphans/TIMELINE` beside the log, as copies of its files and links to those of
//! the TOAST store, until an operator removes them.

use std::io;
use std::path::{Path, PathBuf};

use tokio_util::sync::CancellationToken;

use super::{ChangeLog, Cursor, CursorError, Entry, list_files};
use crate::change::Outcome;
use crate::store::data_dir::TOAST;
use crate::store::disk::{self, At};
use crate::store::metadata::{Fork, Orphans};
use crate::store::stored::{self, FORK};
use crate::store::{Spill, ValueReader};
use crate::stored::Stores;
use crate::wal::{Lsn, Major, Timeline};

const EXTENSION: &str = "fork";

impl Fork {
    /// Returns the fork whose orphans are in `dir`, if it is such a directory.
    pub fn load(dir: &Path) -> disk::Result<Option<Self>> {
        let fork = FORK.load_as::<stored::Fork, Self>(&dir.with_extension(EXTENSION))?;
        let dir = dir.to_owned();
        Ok(fork.map(|fork| Self { dir, ..fork }))
    }

    pub fn read_orphans(&self) -> disk::Result<Cursor> {
        self.read_with(ValueReader::new)
    }

    fn read_with(&self, values: impl FnOnce(Spill) -> ValueReader) -> disk::Result<Cursor> {
        let log = ChangeLog::with_toast(self.dir.join(TOAST), self.dir.clone());
        log.state().files = list_files(&self.dir)?;
        let from = log.start().unwrap_or_default().max(self.at);
        Ok(Cursor::new(log.clone(), values(log.0.toast.clone()), from))
    }
}

/// Copies the log from `at` on. If a crash makes this happen again, the first copy stands.
pub(super) fn set_aside(
    log: &ChangeLog,
    timeline: Timeline,
    at: Lsn,
    major: Major,
    stop: &CancellationToken,
) -> disk::Result<Fork> {
    const NAMED: usize = 10;
    let dir = root(log).join(format!("{:08X}", timeline.0));
    if let Some(fork) = Fork::load(&dir)? {
        return Ok(fork);
    }
    disk::retry_while_full(stop, || disk::create_dir(&dir))?;
    let files = list_files(&log.0.dir)?;
    let first = files.range(..=at).next_back().map_or(at, |(&file, _)| file);
    for (&file, _) in files.range(first..) {
        let copy = super::file_path(&dir, file);
        disk::retry_while_full(stop, || copy_file(&log.path(file), &copy))?;
    }
    disk::sync_dir(&dir)?;

    let mut fork = Fork {
        timeline,
        at,
        major,
        orphans: Vec::new(),
        dir,
    };
    let mut cursor = fork.read_with(|own| ValueReader::linking(log.0.toast.clone(), own))?;
    loop {
        let transaction = match cursor.next() {
            Ok(Some(Entry::Begin(transaction)))
                if !matches!(transaction.outcome, Outcome::Gap(_)) =>
            {
                transaction
            }
            Ok(Some(_)) => continue,
            Ok(None) => break,
            Err(CursorError::Disk(error)) => return Err(error),
            Err(other) => return Err(disk::Error::damaged(&fork.dir, 0, other.to_string())),
        };
        let database = transaction.database.oid;
        let known = fork.orphans.iter().position(|it| it.database == database);
        let index = known.unwrap_or_else(|| {
            let (count, first) = (0, Vec::new());
            fork.orphans.push(Orphans {
                database,
                count,
                first,
            });
            fork.orphans.len() - 1
        });
        let orphans = &mut fork.orphans[index];
        orphans.count += 1;
        if orphans.first.len() < NAMED {
            orphans.first.push((transaction.lsn, transaction.xid));
        }
    }
    disk::retry_while_full(stop, || {
        FORK.save(
            &fork.dir.with_extension(EXTENSION),
            &stored::Fork::of(&fork),
        )
    })?;
    Ok(fork)
}

/// Returns the forks that `log` has been through, oldest first.
pub(super) fn list(log: &ChangeLog) -> disk::Result<Vec<Fork>> {
    let root = root(log);
    let names = match disk::list(&root) {
        Err(error) if error.is_missing() => return Ok(Vec::new()),
        other => other?,
    };
    let paths = names.iter().map(|name| root.join(name));
    paths
        .filter(|path| {
            path.extension()
                .is_some_and(|extension| extension == EXTENSION)
        })
        .filter_map(|path| Fork::load(&path.with_extension("")).transpose())
        .collect()
}

fn root(log: &ChangeLog) -> PathBuf {
    log.0.dir.with_file_name("orphans")
}

fn copy_file(from: &Path, to: &Path) -> disk::Result<()> {
    let mut source = match disk::open(from) {
        Err(trimmed) if trimmed.is_missing() => return Ok(()),
        other => other?,
    };
    let mut copy = disk::create(to)?;
    io::copy(&mut source, &mut copy).at("write", to)?;
    disk::sync(&copy, to)
}
