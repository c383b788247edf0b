//! Reading the spool in order.

use std::fs::File;
use std::ops::ControlFlow;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::time::Duration;

use super::{Head, PARTIAL, Spool, TimelineHistory};
use crate::store::disk::{self, At};
use crate::wal::{Lsn, Reader, Record, Timeline};

/// Which position of the [`Head`] a reader stays behind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Follow {
    Written,
    Flushed,
    Settled,
}

impl Follow {
    fn limit(self, head: Head) -> Lsn {
        match self {
            Self::Written => head.written,
            Self::Flushed => head.flushed,
            Self::Settled => head.settled,
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error("the WAL at {wanted} is no longer in the spool, which starts at {start}")]
    Trimmed { wanted: Lsn, start: Lsn },
    /// What the reader has read from `at` on is no longer part of the cluster's history.
    #[error("timeline {timeline} forked at {at}, before WAL that was already read")]
    Forked { timeline: Timeline, at: Lsn },
    #[error(transparent)]
    Disk(#[from] disk::Error),
}

/// A cursor on the spool. Reading blocks, and it crosses timeline switches by itself.
pub struct SpoolReader {
    spool: Spool,
    follow: Follow,
    timeline: Timeline,
    position: Lsn,
    segment: Option<OpenSegment>,
}

struct OpenSegment {
    start: Lsn,
    file: File,
    path: PathBuf,
}

impl SpoolReader {
    pub(super) fn new(spool: Spool, timeline: Timeline, position: Lsn, follow: Follow) -> Self {
        Self {
            spool,
            follow,
            timeline,
            position,
            segment: None,
        }
    }

    /// Returns the position of the next byte.
    pub fn position(&self) -> Lsn {
        self.position
    }

    /// Returns the timeline in whose history all that was read lies.
    pub fn timeline(&self) -> Timeline {
        self.timeline
    }

    /// Fills as much of `buffer` as there is WAL for in one segment. Zero means none yet.
    pub fn read(&mut self, buffer: &mut [u8]) -> Result<usize, ReadError> {
        let (head, start, history) = {
            let state = self.spool.state();
            let timeline = state.head.timeline;
            if timeline != self.timeline {
                let fork = state.fork_from(self.timeline);
                if let Some(at) = fork.filter(|&at| at < self.position) {
                    return Err(ReadError::Forked { timeline, at });
                }
                (self.timeline, self.segment) = (timeline, None);
            }
            (state.head, state.start, state.history.clone())
        };
        let wanted = self.position;
        if wanted < start {
            return Err(ReadError::Trimmed { wanted, start });
        }
        let size = self.spool.segment_size();
        let offset = size.offset(wanted);
        let available = self.follow.limit(head).since(wanted);
        let length = available
            .min(size.bytes() - offset)
            .min(buffer.len() as u64) as usize;
        if length == 0 {
            return Ok(0);
        }
        let segment = match self.segment.take() {
            Some(open) if open.start == size.floor(wanted) => open,
            _ => self.open(&history)?,
        };
        let OpenSegment { file, path, .. } = self.segment.insert(segment);
        let read = || file.read_exact_at(&mut buffer[..length], offset);
        match disk::attempt("read", path, read) {
            Err(error) if error.is_cut_short() => {
                let end = file.metadata().at("read", path)?.len();
                Err(disk::Error::damaged(path, end, "the segment is cut short"))?
            }
            other => other?,
        }
        self.position += length as u64;
        Ok(length)
    }

    /// Passes the records that `records` makes of the WAL before `end` to `each`, until that breaks.
    pub fn scan(
        mut self,
        mut records: Reader,
        end: Lsn,
        mut each: impl FnMut(&Record) -> anyhow::Result<ControlFlow<()>>,
    ) -> anyhow::Result<()> {
        let mut buffer = vec![0; 256 << 10];
        while self.position < end {
            let wanted = end.since(self.position).min(buffer.len() as u64) as usize;
            let read = self.read(&mut buffer[..wanted])?;
            anyhow::ensure!(read > 0, "the WAL ends at {}, before {end}", self.position);
            let mut input = &buffer[..read];
            while let Some(record) = records.next(&mut input)? {
                if each(&record)?.is_break() {
                    return Ok(());
                }
            }
        }
        Ok(())
    }

    /// Waits until [`Self::read`] has something to tell or `timeout` passes, and says which.
    pub async fn wait(&self, timeout: Duration) -> bool {
        let mut heads = match self.follow {
            Follow::Written => self.spool.watch(),
            Follow::Flushed | Follow::Settled => self.spool.0.synced.subscribe(),
        };
        let has_news = |&head: &Head| {
            head.timeline != self.timeline || self.follow.limit(head) > self.position
        };
        (tokio::time::timeout(timeout, heads.wait_for(has_news)).await).is_ok()
    }

    fn open(&self, history: &TimelineHistory) -> Result<OpenSegment, ReadError> {
        let wanted = self.position;
        let complete = self.spool.segment_path(history, wanted);
        let partial = disk::with_suffix(&complete, PARTIAL);
        // In this order, a rename between the two attempts cannot hide the file.
        let opened = match disk::open_to_read(&partial) {
            Err(error) if error.is_missing() => {
                disk::open_to_read(&complete).map(|file| (file, complete))
            }
            opened => opened.map(|file| (file, partial)),
        };
        let start = self.spool.start();
        if wanted < start {
            return Err(ReadError::Trimmed { wanted, start });
        }
        let (file, path) = opened?;
        let start = self.spool.segment_size().floor(wanted);
        Ok(OpenSegment { start, file, path })
    }
}
