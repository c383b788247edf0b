//! One source's numbered files, and the stored position that says how much of them counts.
//!
//! Lines are synced before the position that covers them is saved, and that is saved before it is
//! confirmed. Whatever follows it is cut off by the next start and written again. A file gets its
//! final name only after the position has moved on to the next, so a finished file is never needed
//! again, and its reader may take it away. The position moves only if the open file is still in its
//! place and has all that was written to it.

use std::convert::Infallible;
use std::fs::{File, TryLockError};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use tracing::{info, warn};

use super::open_file::{OpenFile, has_path};
use super::stored::{POSITION_FILE, POSITION_FORMAT, StoredPosition};
use crate::change::Transaction;
use crate::store::disk::{self, At};
use crate::targets::FileConfig;
use crate::targets::feed::Feed;
use crate::targets::filter::Audience;
use crate::targets::halt::{Halt, Result};
use crate::targets::lines::{BatchEnd, FeedOutput, Line, LineFeeder};
use crate::targets::output::drive;
use crate::targets::slot::FeedPosition;
use crate::targets::worker::{FeedProgress, Worker};
use crate::wal::{SystemId, Timestamp};

/// The longest that a line or a new position waits to be synced. It bounds what a restart repeats.
const SYNC_INTERVAL: Duration = Duration::from_millis(500);
const OPEN: &str = ".jsonl.open";
/// Lines are written when this much has gathered.
const WRITE_SIZE: usize = 256 << 10;

struct FileSeries<'a> {
    config: &'a FileConfig,
    dir: PathBuf,
    /// The directory, which is locked.
    lock: File,
    /// The source's present cluster.
    cluster: SystemId,
    saved: StoredPosition,
    /// The open file, which is created with its first line.
    file: Option<OpenFile>,
    pending: Vec<u8>,
    /// The file's length with `pending`, and its length up to the end of the last transaction.
    length: u64,
    complete_length: u64,
    has_baseline: bool,
    synced_at: Instant,
    /// Whether a sync is to follow the current transaction.
    sync_due: bool,
    /// Whether a write has failed, after which nothing may be saved.
    failed: bool,
}

pub async fn run(worker: &Worker, config: &FileConfig) -> Result<Infallible> {
    let mut series = FileSeries::open(worker, config)?;
    let StoredPosition { timeline, lsn, .. } = series.saved;
    let (mut from, mut gap) = (FeedPosition { timeline, lsn }, None);
    if series.saved.cluster != series.cluster {
        let succession = worker.succeed(series.saved.cluster, from)?;
        (from, gap) = (succession.position, succession.gap);
    }
    let feed = Feed::open(worker, from, Audience::Reader).await?;
    if let Some(cause) = gap {
        LineFeeder::new(worker).write_gap(from.lsn, &cause, &mut series)?;
        series.write_pending().map_err(disk_failure)?;
    }
    series.save(feed.position())?;
    drive(worker, feed, series).await
}

impl FeedOutput for FileSeries<'_> {
    fn write(&mut self, _: &Transaction, _: Line, text: &[u8]) -> Result<()> {
        self.pending.extend_from_slice(text);
        self.length += text.len() as u64;
        if self.pending.len() < WRITE_SIZE {
            return Ok(());
        }
        let written = self.write_pending();
        self.failed = written.is_err();
        written.map_err(disk_failure)
    }

    fn has_baseline(&self) -> Option<bool> {
        Some(self.has_baseline)
    }

    fn end_transaction(&mut self, _: &Transaction) {
        self.complete_length = self.length;
        self.sync_due |= self.length >= self.config.rotate_size;
    }

    fn is_full(&self, in_transaction: bool) -> bool {
        self.sync_due && !in_transaction
    }

    async fn flush(&mut self, read: FeedProgress, end: BatchEnd) -> Result<Option<FeedProgress>> {
        if self.failed {
            return Ok(None);
        }
        self.write_pending().map_err(disk_failure)?;
        self.sync_due |= self.synced_at.elapsed() >= SYNC_INTERVAL;
        self.has_baseline |= end == BatchEnd::Baseline;
        if !end.must_be_durable() && !self.is_full(end == BatchEnd::InTransaction) {
            return Ok(None);
        }
        self.save(read.position)?;
        (self.synced_at, self.sync_due) = (Instant::now(), false);
        Ok(Some(read))
    }

    async fn wait(&mut self) -> Result<()> {
        tokio::time::sleep(SYNC_INTERVAL).await;
        Ok(())
    }
}

impl<'a> FileSeries<'a> {
    fn open(worker: &Worker, config: &'a FileConfig) -> Result<Self> {
        let dir = config.directory.join(&worker.source.name);
        let shown = dir.display().to_string();
        let remedy =
            "move it away and run waltee target retry, or give this target a directory of its own";
        let taken = |by: &str| Halt::stop(format!("{shown} belongs to {by}"), remedy);
        disk::create_dir(&dir).map_err(disk_failure)?;
        // A kill may have come between making these and syncing them. Those that are not
        // waltee's own may refuse.
        for above in dir.ancestors().skip(1) {
            disk::sync_dir(above).ok();
        }
        let lock = File::open(&dir).at("open", &dir).map_err(disk_failure)?;
        match lock.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) if worker.source.has_taken_over => {
                return Err(Halt::waiting(format!(
                    "{shown} is locked by another target, such as this one on the waltee that was replaced; end that"
                )));
            }
            Err(TryLockError::WouldBlock) => return Err(taken("another target that is running")),
            Err(TryLockError::Error(cause)) => Err(cause).at("lock", &dir).map_err(disk_failure)?,
        }
        let FeedPosition { timeline, lsn } = worker.slot.position();
        let first = StoredPosition {
            target: worker.config.name.clone(),
            cluster: worker.source.spool.cluster().system_id,
            timeline,
            lsn,
            number: 1,
            length: 0,
            begun: None,
            tail_checksum: None,
            has_baseline: false,
        };
        let found = StoredPosition::load(&dir.join(POSITION_FILE)).map_err(disk_failure)?;
        let stored = found.clone().unwrap_or_else(|| first.clone());
        if stored.target != first.target {
            return Err(taken(&format!("the target \"{}\"", stored.target)));
        }
        let unaccounted = |name: &&String| {
            let number = |suffix: &str| name.strip_suffix(suffix)?.parse::<u64>().ok();
            number(&format!(".{}", config.extension)).is_some_and(|it| it >= stored.number)
                || number(OPEN).is_some_and(|it| it > stored.number || found.is_none())
        };
        if let Some(name) = disk::list(&dir)
            .map_err(disk_failure)?
            .iter()
            .find(unaccounted)
        {
            let cause =
                format!("{shown} holds {name}, which its {POSITION_FILE} does not account for");
            let remedy = format!(
                "put the right {POSITION_FILE} back or move the directory away, then run waltee target retry"
            );
            return Err(Halt::stop(cause, remedy));
        }
        let mut series = Self {
            config,
            dir,
            lock,
            cluster: first.cluster,
            file: None,
            pending: Vec::new(),
            length: stored.length,
            complete_length: stored.length,
            has_baseline: stored.has_baseline,
            saved: stored,
            synced_at: Instant::now(),
            sync_due: false,
            failed: false,
        };
        series.recover()?;
        if found.is_none() {
            info!("{shown} had no {POSITION_FILE}, so its files start at number 1, from {lsn}");
        }
        Ok(series)
    }

    /// Makes the complete transactions durable as all that comes before the position, cuts off a
    /// partial one, and finishes the file if it is large or old enough. No line may be pending.
    fn save(&mut self, position: FeedPosition) -> Result<()> {
        self.require_intact(self.length)?;
        if self.length > self.saved.length {
            self.sync().map_err(disk_failure)?;
            self.require_intact(self.complete_length)?;
        }
        self.save_position(position).map_err(disk_failure)
    }

    /// Ends the run if someone has interfered with the directory or the open file. The next run
    /// then writes again what was not counted, or stops if the file lacks some of what was.
    fn require_intact(&mut self, length: u64) -> Result<()> {
        if !has_path(&self.lock, &self.dir).map_err(disk_failure)? {
            let cause = format!("{} was moved or removed", self.dir.display());
            let remedy = "put it back unless the files are to start again at number 1, then run waltee target retry";
            return Err(Halt::stop(cause, remedy));
        }
        let path = self.path(self.saved.number, OPEN);
        if let Some(file) = &mut self.file
            && !file.is_intact(length).map_err(disk_failure)?
        {
            let (path, extension) = (path.display(), &self.config.extension);
            warn!("{path} was moved, removed or changed while open; take only *.{extension} files");
            file.restore(self.saved.length).map_err(disk_failure)?;
            return Err(Halt::Retry);
        }
        Ok(())
    }

    fn sync(&self) -> disk::Result<()> {
        let Some(file) = &self.file else {
            return Ok(());
        };
        if self.length > self.complete_length {
            file.truncate(self.complete_length)?;
        }
        file.sync()?;
        match self.saved.length {
            0 => disk::sync_dir(&self.dir),
            _ => Ok(()),
        }
    }

    fn save_position(&mut self, FeedPosition { timeline, lsn }: FeedPosition) -> disk::Result<()> {
        let now = Timestamp::now();
        let mut stored = StoredPosition {
            cluster: self.cluster,
            timeline,
            lsn,
            length: self.complete_length,
            has_baseline: self.has_baseline,
            begun: self
                .saved
                .begun
                .or((self.complete_length > 0).then_some(now)),
            ..self.saved.clone()
        };
        let age = stored.begun.map(|it| now.0.abs_diff(it.0));
        let finish = self.complete_length >= self.config.rotate_size
            || age.is_some_and(|it| u128::from(it) >= self.config.rotate_after.as_micros());
        if finish {
            (stored.number, stored.length, stored.begun) =
                (stored.number.saturating_add(1), 0, None);
        }
        if stored.length != self.saved.length {
            let file = self.file.as_ref().filter(|_| !finish);
            stored.tail_checksum = file.map(|it| it.tail_checksum(stored.length)).transpose()?;
        }
        if stored != self.saved {
            POSITION_FORMAT.save(&self.dir.join(POSITION_FILE), &stored)?;
        }
        if finish {
            self.file = None;
            self.finish(self.saved.number)?;
        }
        (self.length, self.complete_length, self.saved) = (stored.length, stored.length, stored);
        Ok(())
    }

    fn recover(&mut self) -> Result<()> {
        // This also makes a position durable that a crash left renamed but not synced.
        let saved = POSITION_FORMAT.save(&self.dir.join(POSITION_FILE), &self.saved);
        saved.map_err(disk_failure)?;
        let StoredPosition { number, length, .. } = self.saved;
        disk::unless_missing(self.finish(number.saturating_sub(1))).map_err(disk_failure)?;
        let path = self.path(number, OPEN);
        if length == 0 {
            return disk::remove(&path).map_err(disk_failure);
        }
        let remedy = "put the file back as it was, or move the directory away to go on without its lines, then run waltee target retry";
        match OpenFile::recover(path, length, self.saved.tail_checksum) {
            Ok(file) => self.file = Some(file),
            Err(error) if error.is_missing() || matches!(error, disk::Error::Damaged { .. }) => {
                return Err(Halt::stop(error, remedy));
            }
            Err(error) => return Err(disk_failure(error)),
        }
        Ok(())
    }

    fn write_pending(&mut self) -> disk::Result<()> {
        if self.pending.is_empty() {
            return Ok(());
        }
        let path = self.path(self.saved.number, OPEN);
        let file = match &mut self.file {
            Some(file) => file,
            none => none.insert(OpenFile::create(path)?),
        };
        file.append(&self.pending)?;
        self.pending.clear();
        self.pending.shrink_to(2 * WRITE_SIZE);
        Ok(())
    }

    fn finish(&self, number: u64) -> disk::Result<()> {
        let finished = self.path(number, &format!(".{}", self.config.extension));
        disk::rename(&self.path(number, OPEN), &finished)
    }

    fn path(&self, number: u64, suffix: &str) -> PathBuf {
        self.dir.join(format!("{number:012}{suffix}"))
    }
}

fn disk_failure(error: disk::Error) -> Halt {
    match error.is_shortage() {
        true if error.is_full() => Halt::waiting(format!("{error}; free some space")),
        true => Halt::waiting(error),
        false => Halt::stop(
            error,
            "mend that, or move the directory away to go on in new files, then run waltee target retry",
        ),
    }
}
