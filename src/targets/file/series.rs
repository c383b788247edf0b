//! One source's files, and the mark that says how much of them counts.
//!
//! Lines are synced before the mark that covers them is saved, and the mark before its position
//! is confirmed. Whatever follows the mark is cut off by the next start and written again. A file
//! gets its final name only after the mark has moved on to the next, so a finished file is never
//! needed again, and its reader may take it away.

use std::fs::{File, TryLockError};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::FileConfig;
use crate::store::disk::{self, At, Format};
use crate::targets::{Halt, Position, Worker};
use crate::wal::{Lsn, SystemId, Timeline, Timestamp};

const MARK: Format = Format {
    name: "file-target",
    version: 1,
};
const MARK_FILE: &str = ".position";
const FINISHED: &str = ".jsonl";
const OPEN: &str = ".jsonl.open";
/// Lines are written when this much has gathered.
const BATCH: usize = 256 << 10;

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
struct Mark {
    target: String,
    cluster: SystemId,
    timeline: Timeline,
    lsn: Lsn,
    /// The file that is open, and its length with every unit before `lsn`.
    number: u64,
    length: u64,
    /// When that file got its first unit.
    begun: Option<Timestamp>,
}

pub struct Series<'a> {
    config: &'a FileConfig,
    dir: PathBuf,
    _lock: File,
    saved: Mark,
    /// It is created with its first line.
    file: Option<File>,
    pending: Vec<u8>,
    /// Its length with `pending`, and up to the end of the last whole unit.
    length: u64,
    whole: u64,
    failed: bool,
}

impl<'a> Series<'a> {
    pub fn open(worker: &Worker, config: &'a FileConfig) -> Result<Self, Halt> {
        let dir = config.directory.join(&worker.source.name);
        let place = dir.display().to_string();
        let taken = |by: &str| {
            let cause = format!("{place} belongs to {by}");
            Halt::stop(
                cause,
                "move it away and run waltee target retry, or give this target a directory of its own",
            )
        };
        disk::create_dir(&dir).map_err(trouble)?;
        let lock = File::open(&dir).at("open", &dir).map_err(trouble)?;
        match lock.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => return Err(taken("another target that is running")),
            Err(TryLockError::Error(cause)) => Err(cause).at("lock", &dir).map_err(trouble)?,
        }
        let Position { timeline, lsn } = worker.confirmed();
        let first = Mark {
            target: worker.config.name.clone(),
            cluster: worker.source.spool.cluster().system_id,
            timeline,
            lsn,
            number: 1,
            length: 0,
            begun: None,
        };
        let found: Option<Mark> = MARK.load(&dir.join(MARK_FILE)).map_err(trouble)?;
        let mark = found.clone().unwrap_or_else(|| first.clone());
        if mark.target != first.target {
            return Err(taken(&format!("the target \"{}\"", mark.target)));
        } else if mark.cluster != first.cluster {
            return Err(taken("another cluster's changes"));
        }
        let unaccounted = |name: &&String| {
            let number = |suffix| name.strip_suffix(suffix)?.parse::<u64>().ok();
            number(FINISHED).is_some_and(|it| it >= mark.number)
                || number(OPEN).is_some_and(|it| it > mark.number || found.is_none())
        };
        if let Some(name) = disk::list(&dir).map_err(trouble)?.iter().find(unaccounted) {
            let cause = format!("{place} holds {name}, which its {MARK_FILE} does not account for");
            let remedy = format!(
                "put the right {MARK_FILE} back or move the directory away, then run waltee target retry"
            );
            return Err(Halt::stop(cause, remedy));
        }
        let mut series = Self {
            config,
            dir,
            _lock: lock,
            file: None,
            pending: Vec::new(),
            length: mark.length,
            whole: mark.length,
            saved: mark,
            failed: false,
        };
        series.recover().map_err(trouble)?;
        Ok(series)
    }

    pub fn position(&self) -> Position {
        let Mark { timeline, lsn, .. } = self.saved;
        Position { timeline, lsn }
    }

    pub fn append(&mut self, line: &[u8]) -> Result<(), Halt> {
        self.pending.extend_from_slice(line);
        self.pending.push(b'\n');
        self.length += line.len() as u64 + 1;
        if self.pending.len() >= BATCH {
            self.flush()?;
        }
        Ok(())
    }

    pub fn end_unit(&mut self) {
        self.whole = self.length;
    }

    pub fn is_full(&self) -> bool {
        self.whole >= self.config.rotate_size
    }

    /// Whether every write has succeeded. If not, it is of no further use.
    pub fn is_sound(&self) -> bool {
        !self.failed
    }

    /// Hands the lines to the operating system.
    pub fn flush(&mut self) -> Result<(), Halt> {
        let written = self.write_pending();
        self.failed |= written.is_err();
        written.map_err(trouble)
    }

    /// Makes the whole units durable as all that comes before `position`, takes back a part of a
    /// unit, and finishes the file if it is large or old enough.
    pub fn commit(&mut self, position: Position) -> Result<(), Halt> {
        self.flush()?;
        self.save(position).map_err(trouble)
    }

    fn save(&mut self, Position { timeline, lsn }: Position) -> disk::Result<()> {
        let (path, now) = (self.path(self.saved.number, OPEN), Timestamp::now());
        if let Some(file) = &self.file
            && self.length > self.saved.length
        {
            file.set_len(self.whole).at("cut", &path)?;
            disk::sync(file, &path)?;
            if self.saved.length == 0 {
                disk::sync_dir(&self.dir)?;
            }
        }
        let mut mark = Mark {
            timeline,
            lsn,
            length: self.whole,
            begun: self.saved.begun.or((self.whole > 0).then_some(now)),
            ..self.saved.clone()
        };
        let age = mark.begun.map(|it| now.0.abs_diff(it.0));
        let finish = self.is_full()
            || age.is_some_and(|it| u128::from(it) >= self.config.rotate_after.as_micros());
        if finish {
            (mark.number, mark.length, mark.begun) = (mark.number.saturating_add(1), 0, None);
        }
        if mark != self.saved {
            MARK.save(&self.dir.join(MARK_FILE), &mark)?;
        }
        if finish {
            self.file = None;
            self.finish(self.saved.number)?;
        }
        (self.length, self.whole, self.saved) = (mark.length, mark.length, mark);
        Ok(())
    }

    fn recover(&mut self) -> disk::Result<()> {
        // This also makes a mark durable that a crash left renamed but not synced.
        MARK.save(&self.dir.join(MARK_FILE), &self.saved)?;
        let Mark { number, length, .. } = self.saved;
        match self.finish(number.saturating_sub(1)) {
            Err(error) if error.is_missing() => {}
            other => other?,
        }
        let path = self.path(number, OPEN);
        if length == 0 {
            return disk::remove(&path);
        }
        let file = disk::open(&path)?;
        let found = file.metadata().at("read", &path)?.len();
        if found < length {
            let problem = format!("it ends there, though {length} bytes were synced");
            return Err(disk::Error::damaged(&path, found, problem));
        }
        file.set_len(length).at("cut", &path)?;
        self.file = Some(file);
        Ok(())
    }

    fn write_pending(&mut self) -> disk::Result<()> {
        if self.pending.is_empty() {
            return Ok(());
        }
        let path = self.path(self.saved.number, OPEN);
        let file = match &mut self.file {
            Some(file) => file,
            none => none.insert(disk::create(&path)?),
        };
        let offset = self.length - self.pending.len() as u64;
        file.write_all_at(&self.pending, offset)
            .at("write", &path)?;
        self.pending.clear();
        self.pending.shrink_to(2 * BATCH);
        Ok(())
    }

    fn finish(&self, number: u64) -> disk::Result<()> {
        disk::rename(&self.path(number, OPEN), &self.path(number, FINISHED))
    }

    fn path(&self, number: u64, suffix: &str) -> PathBuf {
        self.dir.join(format!("{number:012}{suffix}"))
    }
}

fn trouble(error: disk::Error) -> Halt {
    match error.is_full() {
        true => Halt::waiting(format!("{error}; free some space")),
        false => Halt::stop(
            error,
            "mend that, or move the directory away to go on in new files, then run waltee target retry",
        ),
    }
}
