//! The disk space that receiving leaves to decoding.
//!
//! WAL can be trimmed only once it is decoded and checkpointed, and both take space. So receiving
//! never runs far ahead of a decoder that is at work, and when the disk is nearly full a file sets
//! space aside, which neither WAL nor another source can take. A write of the decoder that finds
//! the disk full gets that space, and receiving waits for the decoder until there is more.
//!
//! Receiving waits only while a running decoder has WAL to read, so one that has stopped holds up
//! no standby.

use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use nix::sys::statvfs::statvfs;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::Spool;
use crate::store::data_dir::SourceDir;
use crate::store::disk::{self, Shortage};
use crate::wal::Lsn;

/// The most that is reserved for decoding, besides the room for checkpoints.
const LARGEST_RESERVE: u64 = 128 << 20;
/// The bounds on how much WAL is written between two measurements.
const SHORTEST_STEP: u64 = 64 << 10;
const LONGEST_STEP: u64 = 4 << 20;
const POLL: Duration = Duration::from_millis(5);
const REPORT_WAIT_AFTER: Duration = Duration::from_secs(2);

/// One source's watch on its disk. Clones share it.
#[derive(Clone)]
pub struct Headroom(Arc<Shared>);

struct Shared {
    spool: Spool,
    dir: SourceDir,
    max_size: Option<u64>,
    /// How far the decoder has read, or the greatest position if it does not run.
    decoded: AtomicU64,
    checkpoint_size: AtomicU64,
    space: Mutex<Space>,
}

/// The disk at one moment, in bytes.
#[derive(Clone, Copy)]
pub struct Space {
    free: u64,
    /// What the reserve's file takes.
    pub reserved: u64,
    /// What the decoder may have to write before anything can be trimmed.
    pub needed: u64,
    /// A write of this source is waiting for space.
    pub is_full: bool,
}

impl Headroom {
    pub fn new(spool: Spool, dir: SourceDir, max_size: Option<u64>) -> Self {
        let space = Space {
            free: u64::MAX,
            reserved: allocated(&dir),
            needed: LARGEST_RESERVE,
            is_full: false,
        };
        Self(Arc::new(Shared {
            // Until the decoder says otherwise, it may need room for all of the spool.
            decoded: spool.start().0.into(),
            spool,
            dir,
            max_size,
            checkpoint_size: 0.into(),
            space: Mutex::new(space),
        }))
    }

    /// Notes how far the decoder has read, or with `None` that receiving must not wait for it.
    pub fn set_decoded(&self, position: Option<Lsn>) {
        (self.0.decoded).store(position.unwrap_or(Lsn::MAX).0, Relaxed);
    }

    pub fn set_checkpoint_size(&self, size: u64) {
        self.0.checkpoint_size.store(size, Relaxed);
    }

    /// Returns what [`Self::adjust`] last found.
    pub fn space(&self) -> Space {
        *self.0.space.lock()
    }

    /// Blocks. Measures the disk, and makes or releases the reserve.
    pub fn adjust(&self) -> Space {
        let (Shared { dir, max_size, .. }, mut space) = (&*self.0, self.0.space.lock());
        let mut waiting = disk::shortages();
        waiting.retain(|it| it.is_full && it.path.starts_with(dir.path()));
        space.is_full = !waiting.is_empty();
        let Ok(stats) = statvfs(dir.path()) else {
            return *space;
        };
        let bytes = |blocks: u64| blocks.saturating_mul(stats.fragment_size());
        // Some file systems report no size at all.
        if stats.blocks() == 0 {
            return *space;
        }
        let for_decoding = (max_size.map_or(u64::MAX, |cap| cap / 2))
            .min(bytes(stats.blocks()) / 5)
            .min(LARGEST_RESERVE);
        space.needed = for_decoding + 2 * self.0.checkpoint_size.load(Relaxed);
        space.free = bytes(stats.blocks_available());

        let has_backlog = self.0.spool.head().written > self.decoded();
        let may_take_reserve = |it: &Arc<Shortage>| !has_backlog || !it.path.starts_with(dir.wal());
        let (room, needed) = (space.room(), space.needed);
        if space.reserved > 0 && (room >= 5 * needed || waiting.iter().any(may_take_reserve)) {
            // A failure here or below leaves the file as it is, for the next call.
            disk::remove(&dir.reserve()).ok();
        } else if space.reserved < needed / 4 * 3
            && !space.is_full
            && (2 * needed..4 * needed).contains(&room)
        {
            disk::allocate(&dir.reserve(), needed).ok();
        } else {
            return *space;
        }
        space.reserved = allocated(dir);
        space.free = room.saturating_sub(space.reserved);
        *space
    }

    /// Blocks until more WAL may be written, or `stop`, and returns how much.
    pub(super) fn wait(&self, stop: &CancellationToken) -> u64 {
        let (since, first, mut shortage) = (Instant::now(), self.decoded(), None);
        loop {
            let (space, head, decoded) = (self.adjust(), self.0.spool.head(), self.decoded());
            let step = (space.needed / 8).clamp(SHORTEST_STEP, LONGEST_STEP);
            let longest_backlog = match space.is_low() {
                true => space.needed,
                false => self.0.max_size.map_or(u64::MAX, |cap| cap / 2),
            };
            // At half the decoder's pace a backlog shrinks, and standbys are still served.
            let is_ahead =
                head.settled.since(decoded) > longest_backlog && decoded.since(first) < 2 * step;
            let lacks_reserve = space.lacks_reserve() && head.written > decoded;
            if !(is_ahead || lacks_reserve) || stop.is_cancelled() {
                return step;
            }
            if lacks_reserve && since.elapsed() > REPORT_WAIT_AFTER {
                let cause = "the disk is nearly full, and no WAL is received until what is here is decoded; free some space";
                shortage.get_or_insert_with(|| Shortage::report(self.0.dir.wal(), true, cause));
            }
            std::thread::sleep(POLL);
        }
    }

    fn decoded(&self) -> Lsn {
        Lsn(self.0.decoded.load(Relaxed))
    }
}

impl Space {
    /// Returns what is free or reserved.
    pub fn room(self) -> u64 {
        self.free.saturating_add(self.reserved)
    }

    /// Whether the disk has so little room that a reserve is called for.
    pub fn is_low(self) -> bool {
        self.is_full || self.room() < self.ample()
    }

    /// Returns the room with which no reserve is called for.
    pub fn ample(self) -> u64 {
        4 * self.needed
    }

    /// Returns how much more must be free for receiving and decoding to go on unhindered.
    pub fn deficit(self) -> u64 {
        let deficit = (self.needed / 2 * 5).saturating_sub(self.room());
        deficit.max(if self.is_full { self.needed } else { 0 })
    }

    fn lacks_reserve(self) -> bool {
        self.reserved < self.needed / 2 && self.room() < 2 * self.needed
    }
}

/// Returns the space that the reserve really takes. A file system that compresses gives it none.
fn allocated(dir: &SourceDir) -> u64 {
    const BLOCK: u64 = 512;
    (dir.reserve().metadata()).map_or(0, |file| file.blocks() * BLOCK)
}
