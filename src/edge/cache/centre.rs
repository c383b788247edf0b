//! A source's cache at the centre, which follows its edge's, and what is done when it fails.
//!
//! A batch that cannot be decoded ends the link and empties the cache, and the receiver asks for
//! that WAL again. If that keeps happening, the next link does without the cache, and the one after
//! that without the codec. So the stream goes on whatever the cause is.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use tracing::warn;

use super::agreement::{Holdings, Summary};
use super::file::{SlotFile, slots_in, warn_of_unusable};
use crate::edge::codec::{Images, Page, PageCache, PageId, Slot};

/// A failure, or a want of room, is remembered until there has been none for this long.
const MEMORY: Duration = Duration::from_secs(60);
const FAILURES_WITHOUT_CACHE: u32 = 3;
const FAILURES_WITHOUT_CODEC: u32 = 4;

/// A handle that a source's links share.
#[derive(Clone, Default)]
pub struct CentreCache(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    /// The directory, and the most slots. Without them, no pages are kept.
    room: Option<(PathBuf, u32)>,
    images: Images,
    failures: Option<(u32, Instant)>,
    crowded_out_at: Option<Instant>,
}

impl CentreCache {
    /// Lets it keep as many pages in `dir` as the edge does, up to `limit` bytes.
    pub fn keep_in(&self, dir: PathBuf, limit: Option<u64>) {
        self.state().room = Some((dir, slots_in(limit.unwrap_or(u64::MAX))));
    }

    /// Returns the count of all images that have been decoded.
    pub fn images(&self) -> Images {
        self.state().images
    }

    /// Blocks. Frees the cache's space at once, and returns whether it had any.
    pub fn discard(&self) -> bool {
        let room = self.state().room.clone();
        room.is_some_and(|(dir, _)| SlotFile::remove(&dir))
    }

    /// Blocks. Leaves a disk that is nearly full to the WAL and the changes.
    pub fn make_room(&self) {
        self.state().crowded_out_at = Some(Instant::now());
        if self.discard() {
            warn!(
                "the disk is nearly full, so the cache of pages is given up and the link takes more bytes; free some space"
            );
        }
    }

    pub(in crate::edge) fn is_crowded_out(&self) -> bool {
        (self.state().crowded_out_at).is_some_and(|at| at.elapsed() < MEMORY)
    }

    pub(in crate::edge) fn count(&self, more: Images) {
        let images = &mut self.state().images;
        images.all += more.all;
        images.cached += more.cached;
    }

    pub(in crate::edge) fn trusts_codec(&self) -> bool {
        self.failures() < FAILURES_WITHOUT_CODEC
    }

    /// Answers the edge. There are no pages if either end is to keep none.
    pub(in crate::edge) fn open(&self, summary: &Summary) -> Option<(CentrePages, Holdings)> {
        let (dir, slots) = self.state().room.clone()?;
        let slots = slots.min(summary.slots);
        if slots == 0 || self.failures() >= FAILURES_WITHOUT_CACHE || self.is_crowded_out() {
            self.discard();
            return None;
        }
        let open = || {
            let file = SlotFile::open(&dir)?;
            file.truncate(slots.min(summary.used()))?;
            io::Result::Ok(file)
        };
        let file = open()
            .inspect_err(|cause| warn_of_unusable(&dir, cause))
            .ok()?;
        let holdings = summary.answer(&file, slots);
        let pages = CentrePages {
            file,
            slots,
            unwritten: None,
        };
        Some((pages, holdings))
    }

    /// Notes that a link ends for a batch that could not be decoded, or a page that could not be
    /// kept. In the latter case the disk is likely full, and the spool needs it more.
    pub(in crate::edge) fn fail(&self, pages: Option<CentrePages>) {
        let now = Instant::now();
        match pages.is_some_and(|it| it.unwritten.is_some()) {
            true => self.state().crowded_out_at = Some(now),
            false => {
                let failures = self.failures() + 1;
                self.state().failures = Some((failures, now));
            }
        }
        self.discard();
    }

    fn failures(&self) -> u32 {
        let recent = self.state().failures.filter(|it| it.1.elapsed() < MEMORY);
        recent.map_or(0, |(count, _)| count)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock()
    }
}

/// The cache, while one link has it.
pub struct CentrePages {
    file: SlotFile,
    slots: u32,
    /// Why a page was not kept, which the edge believes to be.
    pub unwritten: Option<io::Error>,
}

impl PageCache for CentrePages {
    fn read(&mut self, slot: Slot, page: &mut Page) -> bool {
        self.file.read(slot, page)
    }

    fn write(&mut self, slot: Slot, id: PageId, page: &Page) {
        let written = match slot.0 < self.slots {
            true => self.file.write(slot, id, page),
            false => Err(io::Error::other("the edge named a slot beyond the cache")),
        };
        self.unwritten = self.unwritten.take().or(written.err());
    }
}
