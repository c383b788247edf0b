//! Appending to the spool.
//!
//! One task writes and another syncs, so that standbys never wait for a sync and each sync
//! covers all that was written during the one before.
//!
//! The durability rule: [`Head::flushed`](super::Head) passes a byte only when that byte, its
//! file's name and all WAL before it are synced; and it reaches a segment's end only when the
//! segment has lost its `.partial` durably. So a restart never resumes in a segment earlier than
//! that of an acknowledged position, which is the first one that the primary keeps.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;

use anyhow::Context;
use bytes::Bytes;
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;

use super::{Headroom, PARTIAL, Spool, TimelineHistory, segments};
use crate::store::disk::{self, At, retry_while_full};
use crate::threads::{self, Priority, Task};
use crate::wal::Lsn;

/// A walsender's message holds at most 128 KiB, so this bounds the queue at 4 MiB.
const QUEUE_LENGTH: usize = 32;
/// Messages are copied together into one write up to this size.
const BATCH_BYTES: usize = 64 << 10;
/// How far writing may run ahead of syncing, which bounds what a restart has to check.
const UNSYNCED_BYTES: u64 = 128 << 20;

const STOPPED: &str = "the spool's writer has stopped";

/// The right to append to a spool.
pub struct SpoolWriter {
    spool: Spool,
    failed: CancellationToken,
    commands: mpsc::Sender<Command>,
    outcome: oneshot::Receiver<disk::Result<()>>,
    end: Lsn,
}

enum Command {
    Append(Bytes),
    Switch(TimelineHistory, oneshot::Sender<Lsn>),
}

impl SpoolWriter {
    /// Starts the tasks. `stop` ends a wait for disk space.
    pub fn start(spool: &Spool, stop: CancellationToken) -> anyhow::Result<Self> {
        Self::start_within(spool, None, stop)
    }

    /// As [`Self::start`], but it writes only what `headroom` allows.
    pub fn start_within(
        spool: &Spool,
        headroom: Option<Headroom>,
        stop: CancellationToken,
    ) -> anyhow::Result<Self> {
        let (commands, queue) = mpsc::channel(QUEUE_LENGTH);
        let (report, outcome) = oneshot::channel();
        let writer = Self {
            spool: spool.clone(),
            failed: CancellationToken::new(),
            commands,
            outcome,
            end: spool.head().written,
        };
        let (spool, failed) = (spool.clone(), writer.failed.clone());
        let writing = threads::spawn(Priority::Relay, async move {
            let _failed = failed.drop_guard_ref();
            report.send(write(&spool, headroom.as_ref(), queue, &stop, &failed).await)
        });
        writing.context("cannot start a thread")?.detach();
        Ok(writer)
    }

    /// Returns the position of the next byte to append.
    pub fn end(&self) -> Lsn {
        self.end
    }

    /// Waits until the queue has room, then takes `wal` and appends it. If this is cancelled,
    /// `wal` is untouched.
    pub async fn append(&mut self, wal: &mut Bytes) -> anyhow::Result<()> {
        let room = self.commands.reserve().await.context(STOPPED)?;
        self.end += wal.len() as u64;
        room.send(Command::Append(std::mem::take(wal)));
        Ok(())
    }

    /// Waits until all that was appended can be read.
    pub async fn written(&self) {
        let mut head = self.spool.watch();
        head.wait_for(|head| head.written == self.end).await.ok();
    }

    /// Makes `history` the spool's. What it holds beyond the point where that leaves the current
    /// history is abandoned.
    pub async fn switch(&mut self, history: TimelineHistory) -> anyhow::Result<()> {
        let (done, end) = oneshot::channel();
        let room = self.commands.reserve().await.context(STOPPED)?;
        room.send(Command::Switch(history, done));
        self.end = end.await.context(STOPPED)?;
        Ok(())
    }

    /// Resolves when writing has failed, which is final. [`Self::close`] tells why.
    pub fn failed(&self) -> impl Future<Output = ()> + use<> {
        self.failed.clone().cancelled_owned()
    }

    /// Writes and syncs what is queued. What a full disk refuses was never acknowledged.
    pub async fn close(self) -> anyhow::Result<()> {
        drop(self.commands);
        match self.outcome.await.context(STOPPED)? {
            Err(error) if error.is_full() => Ok(()),
            outcome => Ok(outcome?),
        }
    }
}

/// A segment that is being written.
struct Segment {
    file: File,
    partial: PathBuf,
    complete: PathBuf,
    end: Lsn,
}

/// Writes and syncs, anew for each timeline, so that a switch happens with nothing in flight.
async fn write(
    spool: &Spool,
    headroom: Option<&Headroom>,
    mut queue: mpsc::Receiver<Command>,
    stop: &CancellationToken,
    failed: &CancellationToken,
) -> disk::Result<()> {
    loop {
        let (written, unsynced) = mpsc::unbounded_channel();
        let syncing = sync(spool.clone(), unsynced, stop.clone());
        let failed = failed.clone();
        let syncer = threads::spawn(Priority::Relay, async move {
            syncing.await.inspect_err(|_| failed.cancel())
        });
        let syncer = syncer.at("start a thread for", &spool.0.dir)?;
        let appender = Appender {
            spool,
            headroom,
            allowed: Lsn::ZERO,
            stop,
            written,
            syncer: &syncer,
            segment: None,
        };
        let next = appender.run(&mut queue).await;
        syncer.await?;
        let Some((history, done)) = next? else {
            return Ok(());
        };
        let end = retry_while_full(stop, || switch(spool, &history))?;
        done.send(end).ok();
    }
}

struct Appender<'a> {
    spool: &'a Spool,
    headroom: Option<&'a Headroom>,
    /// How far it may write before it asks `headroom` again.
    allowed: Lsn,
    stop: &'a CancellationToken,
    written: mpsc::UnboundedSender<(Arc<Segment>, Lsn)>,
    syncer: &'a Task<disk::Result<()>>,
    segment: Option<Arc<Segment>>,
}

impl Appender<'_> {
    /// Appends until a switch is asked for, the queue closes or the syncing task fails.
    async fn run(
        mut self,
        queue: &mut mpsc::Receiver<Command>,
    ) -> disk::Result<Option<(TimelineHistory, oneshot::Sender<Lsn>)>> {
        let mut batch = Vec::new();
        while !self.syncer.is_finished() {
            let command = match queue.try_recv() {
                Ok(command) => Some(command),
                Err(_) => {
                    self.drain(&mut batch)?;
                    queue.recv().await
                }
            };
            match command {
                Some(Command::Append(wal)) if batch.len() + wal.len() <= BATCH_BYTES => {
                    batch.extend_from_slice(&wal);
                }
                Some(Command::Append(wal)) => {
                    self.drain(&mut batch)?;
                    self.append(&wal)?;
                }
                Some(Command::Switch(history, done)) => {
                    self.drain(&mut batch)?;
                    return Ok(Some((history, done)));
                }
                None => break,
            }
        }
        Ok(None)
    }

    fn drain(&mut self, batch: &mut Vec<u8>) -> disk::Result<()> {
        self.append(batch)?;
        batch.clear();
        Ok(())
    }

    fn append(&mut self, mut wal: &[u8]) -> disk::Result<()> {
        while !wal.is_empty() {
            let at = self.spool.head().written;
            if let Some(headroom) = self.headroom.filter(|_| at >= self.allowed) {
                self.allowed = at + headroom.wait(self.stop);
            }
            let segment = match self.segment.take() {
                Some(segment) if at < segment.end => segment,
                _ => Arc::new(retry_while_full(self.stop, || self.open(at))?),
            };
            let (piece, rest) = wal.split_at(wal.len().min(segment.end.since(at) as usize));
            let offset = self.spool.segment_size().offset(at);
            retry_while_full(self.stop, || {
                let written = segment.file.write_all_at(piece, offset);
                written.at("write", &segment.partial)
            })?;
            let end = at + piece.len() as u64;
            self.spool.update(|state| state.head.written = end);
            // If the syncing task is gone, `run` notices.
            self.written.send((segment.clone(), end)).ok();
            (self.segment, wal) = (Some(segment), rest);
        }
        Ok(())
    }

    fn open(&self, at: Lsn) -> disk::Result<Segment> {
        while at.since(self.spool.head().flushed) > UNSYNCED_BYTES && !self.syncer.is_finished() {
            thread::sleep(std::time::Duration::from_millis(2));
        }
        let size = self.spool.segment_size();
        let complete = self.spool.segment_path(&self.spool.history(), at);
        let partial = disk::with_suffix(&complete, PARTIAL);
        let file = match size.offset(at) {
            0 => disk::create(&partial)?,
            _ => disk::open(&partial)?,
        };
        Ok(Segment {
            file,
            partial,
            complete,
            end: size.floor(at) + size.bytes(),
        })
    }
}

async fn sync(
    spool: Spool,
    mut unsynced: mpsc::UnboundedReceiver<(Arc<Segment>, Lsn)>,
    stop: CancellationToken,
) -> disk::Result<()> {
    let mut named = None;
    while let Some((segment, mut end)) = unsynced.recv().await {
        // Until a segment is full, every later message is about the same one.
        while end < segment.end
            && let Ok((_, later)) = unsynced.try_recv()
        {
            end = later;
        }
        disk::sync(&segment.file, &segment.partial)?;
        if end == segment.end {
            retry_while_full(&stop, || disk::rename(&segment.partial, &segment.complete))?;
        } else if named.replace(segment.end) != Some(segment.end) {
            retry_while_full(&stop, || disk::sync_dir(&spool.0.dir))?;
        }
        spool.update(|state| state.head.flushed = end);
    }
    Ok(())
}

/// Saving the manifest is what makes the switch, so a crash before that leaves the old timeline
/// whole: no file that is touched until then is part of it.
fn switch(spool: &Spool, history: &TimelineHistory) -> disk::Result<Lsn> {
    let _old_end = spool.0.old_end.lock();
    let size = spool.segment_size();
    let (old, written) = (spool.history(), spool.head().written);
    let shared = history.fork_from(&old).unwrap_or(Lsn::MAX).min(written);
    let first = size.floor(shared);
    let end = if shared < spool.start() {
        first
    } else {
        shared
    };

    // A history can lead back onto a branch that was abandoned.
    for stale in segments(&spool.0.dir, size)? {
        if spool.holds(history, &stale) && !spool.holds(&old, &stale) {
            disk::remove(&stale.path)?;
        }
    }
    let path = spool.segment_path(history, first);
    if end < spool.start() || path != spool.segment_path(&old, first) {
        copy_prefix(spool, end, &disk::with_suffix(&path, PARTIAL))?;
    }
    disk::sync_dir(&spool.0.dir)?;
    spool.remember(history)?;
    spool.save_manifest(history.timeline())?;
    spool.update(|state| {
        state.history = history.clone();
        state.start = state.start.min(first);
        state.head.timeline = history.timeline();
        (state.head.written, state.head.flushed) = (end, end);
        if state.hold != Lsn::MAX {
            state.hold = state.hold.min(end);
        }
    });
    Ok(end)
}

/// Starts a new timeline's segment as PostgreSQL does, with the WAL that precedes `end` in it.
fn copy_prefix(spool: &Spool, end: Lsn, path: &Path) -> disk::Result<()> {
    let mut file = disk::create(path)?;
    let (old, length) = spool.locate(end);
    if length > 0 {
        let mut prefix = File::open(&old).at("open", &old)?.take(length);
        let copied = io::copy(&mut prefix, &mut file).at("write", path)?;
        if copied < length {
            return Err(disk::Error::damaged(
                &old,
                copied,
                "the segment is cut short",
            ));
        }
    }
    disk::sync(&file, path)
}
