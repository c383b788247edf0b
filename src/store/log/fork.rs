//! Orphans: transactions that were decoded from WAL which a failover then took back.
//!
//! They are kept in `orphans/TIMELINE` beside the log, as copies of its files and links to those of
//! the TOAST store, until an operator removes them. That directory also has the decoder's state at
//! the end of the old timeline, from which the WAL that waltee never received can be decoded.

use std::io;
use std::path::{Path, PathBuf};

use tokio_util::sync::CancellationToken;

use super::{ChangeLog, Cursor, CursorError, Entry, list_files};
use crate::change::Outcome;
use crate::store::data_dir::TOAST;
use crate::store::disk::{self, At};
use crate::store::metadata::{Fork, Orphans};
use crate::store::stored::{self, FORK};
use crate::store::{SourceDir, Spill, ValueReader};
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

    pub fn orphan_count(&self) -> u64 {
        self.orphans.iter().map(|it| it.count).sum()
    }

    /// Returns a cursor on the transactions of `log` that the new timeline lacks.
    pub fn cursor_on(&self, log: &ChangeLog) -> Cursor {
        log.cursor(log.start().unwrap_or_default().max(self.at))
    }

    /// Returns the log that has the orphans, from [`Self::at`] on.
    pub fn log(&self) -> disk::Result<ChangeLog> {
        let log = ChangeLog::with_toast(self.dir.join(TOAST), self.dir.clone());
        log.state().files = list_files(&self.dir)?;
        Ok(log)
    }

    /// Returns where the last orphan ends. A file that continues their log must have that name.
    pub fn end(&self) -> Result<Lsn, CursorError> {
        let mut cursor = self.cursor_on(&self.log()?);
        while cursor.next()?.is_some() {}
        Ok(cursor.position())
    }

    /// Returns the decoder's files, which lie as they do in a source's directory.
    pub fn decoder_files(&self) -> SourceDir {
        SourceDir::at(self.dir.clone())
    }

    /// Makes the fork known.
    pub fn save(&self) -> disk::Result<()> {
        let path = self.dir.with_extension(EXTENSION);
        FORK.save(&path, &stored::Fork::of(self))
    }
}

impl ChangeLog {
    /// Returns a fork with no orphans that has yet to be saved, unless it is known already.
    pub fn new_fork(&self, timeline: Timeline, at: Lsn, major: Major) -> Option<Fork> {
        let dir = dir_of(self, timeline);
        (!dir.with_extension(EXTENSION).exists()).then_some(Fork {
            timeline,
            at,
            major,
            orphans: Vec::new(),
            dir,
        })
    }
}

impl SourceDir {
    /// Takes the decoder's files with these keys from `from`. Those that a decoder may cut back are copied.
    pub fn take_decoder_files(&self, from: &SourceDir, keys: &[Lsn]) -> disk::Result<()> {
        let stop = CancellationToken::new();
        stop.cancel();
        for part in [Self::spill, Self::pages, Self::toast] {
            let (theirs, own) = (Spill::at(part(from), &stop), Spill::at(part(self), &stop));
            let mut wanted = theirs.list()?;
            wanted.retain(|key, _| keys.contains(key));
            for &key in wanted.keys() {
                own.create()?;
                let (old, new) = (theirs.path(key), own.path(key));
                // A link from an earlier attempt must not be written through.
                disk::remove(&new)?;
                match part(self) == self.toast() {
                    true => std::fs::hard_link(old, &new).at("link", &new)?,
                    false => copy_file(&old, &new)?,
                }
            }
            if !wanted.is_empty() {
                own.sync(wanted.into_keys())?;
            }
        }
        Ok(())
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
    let dir = dir_of(log, timeline);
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
    let (linked, copies) = (&log.0.spills, Spill::at(dir.clone(), stop));
    for (&key, _) in linked.list()?.range(at..) {
        disk::retry_while_full(stop, || copy_file(&linked.path(key), &copies.path(key)))?;
    }
    disk::sync_dir(&dir)?;

    let mut fork = Fork {
        timeline,
        at,
        major,
        orphans: Vec::new(),
        dir,
    };
    let copied = fork.log()?;
    let values = ValueReader::linking(log.0.toast.clone(), copied.0.toast.clone());
    let mut cursor = Cursor::new(copied.clone(), values, fork.cursor_on(&copied).position());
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
    disk::retry_while_full(stop, || fork.save())?;
    Ok(fork)
}

/// Returns the forks that `log` has been through, oldest first.
pub(super) fn list(log: &ChangeLog) -> disk::Result<Vec<Fork>> {
    let root = root(log);
    let names = disk::unless_missing(disk::list(&root))?.unwrap_or_default();
    let paths = names.iter().map(|name| root.join(name));
    paths
        .filter(|path| {
            path.extension()
                .is_some_and(|extension| extension == EXTENSION)
        })
        .filter_map(|path| Fork::load(&path.with_extension("")).transpose())
        .collect()
}

fn dir_of(log: &ChangeLog, timeline: Timeline) -> PathBuf {
    root(log).join(format!("{:08X}", timeline.0))
}

fn root(log: &ChangeLog) -> PathBuf {
    log.0.dir.with_file_name("orphans")
}

fn copy_file(from: &Path, to: &Path) -> disk::Result<()> {
    let Some(mut source) = disk::unless_missing(disk::open(from))? else {
        return Ok(());
    };
    let mut copy = disk::create(to)?;
    io::copy(&mut source, &mut copy).at("write", to)?;
    disk::sync(&copy, to)
}
