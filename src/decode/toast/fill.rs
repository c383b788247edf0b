//! Reading the values that the WAL has not carried from a server's files.
//!
//! The store needs each page as it stands at the decoder's position, and the files may be behind
//! that, ahead of it or torn. But the first change to a page after a redo point brings its image.
//! So the WAL is read from a redo point before both, to wherever the files may have got:
//!
//! - a page that it changes before the position is redone up to there;
//! - a page that it first changes later is taken from that image, less the tuple that came with it;
//! - any other page is right in its file.
//!
//! Deletions need no redo, since a deleted chunk stays on its page until it is pruned. So a value is
//! found even if the server has vacuumed it away since, though not if it has dropped the file.

use std::collections::BTreeSet;

use anyhow::{Result, bail};
use rustc_hash::{FxHashMap, FxHashSet};

use super::{FillState, Tid};
use crate::decode::Decoder;
use crate::decode::chunk::{Chunk, TOAST_MAX_CHUNK_SIZE};
use crate::decode::pages::{Page, PageCache, PageFiles, PageId};
use crate::store::{Spill, disk};
use crate::wal::headers::BlockNumber;
use crate::wal::{
    Action, HeapOp, HeapRecord, LoggedTuple, Lsn, Major, Oid, PAGE_SIZE, PruneRecord, Reader,
    Record, RelFile,
};

/// It divides a relation's segments.
pub const PAGES_PER_READ: BlockNumber = 1024;
const WAL_PER_READ: usize = 256 << 10;

/// A server's files, and its WAL from a redo point that none of their pages is behind.
pub trait FileSource {
    /// Returns the [`PAGES_PER_READ`] pages from `first` on, or as many as there are, and a position
    /// that none of them is ahead of.
    fn read_pages(&mut self, file: RelFile, first: BlockNumber) -> Result<(Vec<u8>, Lsn)>;

    /// Reads the next bytes, and fails if there are none.
    fn read_wal(&mut self, buffer: &mut [u8]) -> Result<usize>;
}

/// One reading of the TOAST tables that want it. The decoder must stand still meanwhile.
pub struct ToastFill {
    reader: Reader,
    buffer: Vec<u8>,
    pages: PagesAsOf,
}

/// Pages of TOAST tables as of one position.
struct PagesAsOf {
    position: Lsn,
    major: Major,
    /// The files that are yet to be read, each with the pages that the WAL has given.
    from_wal: FxHashMap<RelFile, BTreeSet<BlockNumber>>,
    /// Those whose number has gone to another relation since.
    replaced: FxHashSet<RelFile>,
    cache: PageCache,
    scratch: Spill,
    /// It names the cache's files.
    clock: Lsn,
}

/// The values of one table, of which some chunks have been found.
#[derive(Default)]
struct Gathering {
    values: FxHashMap<Oid, FoundChunks>,
    /// How many of those chunks each page holds.
    held: FxHashMap<BlockNumber, usize>,
    stored: FxHashSet<Oid>,
}

#[derive(Default)]
struct FoundChunks {
    /// The `chunk_seq` and the TID of each.
    chunks: Vec<(u32, Tid)>,
    /// How many the value has, once a short one has told.
    count: Option<u32>,
}

impl ToastFill {
    /// The source's WAL must start at `redo`, which is not after [`crate::decode::State::redo`].
    pub fn new(decoder: &Decoder, redo: Lsn, scratch: Spill) -> Self {
        let state = decoder.state();
        let unfilled = state.toast.unfilled();
        Self {
            reader: Reader::at_record(state.cluster, redo),
            buffer: vec![0; WAL_PER_READ],
            pages: PagesAsOf {
                position: state.position,
                major: state.cluster.major,
                from_wal: unfilled.map(|file| (file, BTreeSet::new())).collect(),
                replaced: FxHashSet::default(),
                cache: PageCache::default(),
                scratch,
                clock: Lsn::ZERO,
            },
        }
    }

    /// Reads one more table, and returns whether there was one. What it stores before an error stays.
    pub fn next_table(
        &mut self,
        decoder: &mut Decoder,
        source: &mut dyn FileSource,
    ) -> Result<bool> {
        let Some(&file) = self.pages.from_wal.keys().next() else {
            return Ok(false);
        };
        let (mut gathering, mut next) = (Gathering::default(), 0);
        loop {
            let (bytes, ahead) = source.read_pages(file, next)?;
            self.read_wal(ahead, source)?;
            let (pages, _) = bytes.as_chunks::<PAGE_SIZE>();
            for page in pages {
                self.pages.offer((file, next), page)?;
                gathering.add_page((file, next), &mut self.pages, decoder)?;
                next += 1;
            }
            if pages.len() < PAGES_PER_READ as usize {
                break;
            }
        }
        let from_wal = self.pages.from_wal.remove(&file).unwrap_or_default();
        for &blkno in from_wal.range(next..) {
            gathering.add_page((file, blkno), &mut self.pages, decoder)?;
        }
        // A value that ends with a full chunk shows no end.
        for id in Vec::from_iter(gathering.values.keys().copied()) {
            gathering.store(file, id, &mut self.pages, decoder)?;
        }
        let tables = &mut decoder.core.state.toast.tables;
        tables.entry(file).or_default().fill = FillState::Done;
        Ok(true)
    }

    fn read_wal(&mut self, up_to: Lsn, source: &mut dyn FileSource) -> Result<()> {
        while self.reader.end() < self.pages.position || self.reader.position() < up_to {
            // What follows may not be WAL yet.
            let wanted = up_to.max(self.pages.position).since(self.reader.position());
            let wanted = wanted.clamp(1, WAL_PER_READ as u64) as usize;
            let length = source.read_wal(&mut self.buffer[..wanted])?;
            let mut input = &self.buffer[..length];
            while let Some(record) = self.reader.next(&mut input)? {
                if record.is_relevant() {
                    self.pages.redo(&record)?;
                }
            }
        }
        Ok(())
    }
}

impl PagesAsOf {
    fn redo(&mut self, record: &Record) -> Result<()> {
        let (body, is_past) = (record.body(self.major)?, record.lsn < self.position);
        let rows = HeapRecord::parse(record, &body, self.major)?;
        let inserted = rows.and_then(|rows| match rows.op {
            HeapOp::Insert { offnum, .. } => Some(((rows.file, rows.blkno), offnum, rows)),
            _ => None,
        });
        for block in body.images() {
            let id = (block.file, block.blkno);
            if self.takes(id, is_past) {
                let image = block.image.and_then(|it| it.restore());
                let mut page = (image.as_ref().and_then(Page::from_image)).unwrap_or_default();
                if let Some((_, offnum, _)) = inserted.filter(|_| !is_past) {
                    page.remove(offnum);
                }
                self.put(id, page)?;
            }
        }
        let has_image = body.images().next().is_some();
        if let Some((id, offnum, rows)) = inserted.filter(|_| !has_image) {
            if rows.init_page && self.takes(id, is_past) {
                self.put(id, Page::default())?;
            }
            if let Some((page, tuple)) = self.page_to_redo(id, record.lsn)?.zip(rows.new_tuple()) {
                page.put(offnum, &[tuple.header, tuple.body]);
            }
        } else if let Some(prune) = PruneRecord::parse(record, &body, self.major)
            && !has_image
            && self.from_wal.contains_key(&prune.file)
            && let Some(emptied) = prune.emptied().filter(|it| !it.is_empty())
            && let Some(page) = self.page_to_redo((prune.file, prune.blkno), record.lsn)?
        {
            emptied.into_iter().for_each(|offnum| page.remove(offnum));
        } else if rows.is_none() {
            self.apply(&Action::parse(record, &body, self.major)?, is_past)?;
        }
        Ok(())
    }

    fn apply(&mut self, action: &Action, is_past: bool) -> disk::Result<()> {
        match *action {
            Action::SmgrCreate(file) if !is_past && self.from_wal.contains_key(&file) => {
                self.replaced.insert(file);
            }
            Action::SmgrTruncate(file, first) if is_past => {
                let known = self
                    .from_wal
                    .get(&file)
                    .into_iter()
                    .flat_map(|it| it.range(first..));
                for blkno in Vec::from_iter(known.copied()) {
                    self.put((file, blkno), Page::default())?;
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// Notes that the WAL has all of a page, and returns whether that is the version to keep.
    fn takes(&mut self, (file, blkno): PageId, is_past: bool) -> bool {
        let known = self
            .from_wal
            .get_mut(&file)
            .filter(|_| !self.replaced.contains(&file));
        known.is_some_and(|it| it.insert(blkno) || is_past)
    }

    /// Returns the page that a record with no image changes, if that change is to be made.
    fn page_to_redo(&mut self, id @ (file, blkno): PageId, lsn: Lsn) -> Result<Option<&mut Page>> {
        match self
            .from_wal
            .get(&file)
            .filter(|_| !self.replaced.contains(&file))
        {
            Some(known) if !known.contains(&blkno) => bail!(
                "the WAL at {lsn} changes a page of which it has no image; turn full_page_writes on, and run CHECKPOINT on the primary and then on the standby"
            ),
            Some(_) if lsn < self.position => Ok(self.get(id, true)?),
            _ => Ok(None),
        }
    }

    /// Takes a page from its file, unless the WAL has given it.
    fn offer(&mut self, id @ (file, blkno): PageId, page: &[u8; PAGE_SIZE]) -> disk::Result<()> {
        let is_known = self
            .from_wal
            .get(&file)
            .is_some_and(|it| it.contains(&blkno));
        match is_known || self.replaced.contains(&file) {
            true => Ok(()),
            false => self.put(id, Page::from_image(page).unwrap_or_default()),
        }
    }

    fn put(&mut self, id: PageId, page: Page) -> disk::Result<()> {
        self.clock += 1;
        let (dir, at) = (&self.scratch, self.clock);
        self.cache.put(id, page, PageFiles { dir, at })
    }

    fn get(&mut self, id: PageId, to_change: bool) -> disk::Result<Option<&mut Page>> {
        self.clock += 1;
        let (dir, at) = (&self.scratch, self.clock);
        self.cache.get(id, to_change, PageFiles { dir, at })
    }
}

impl Gathering {
    /// Takes a page's chunks, and stores the values that they complete.
    fn add_page(
        &mut self,
        id @ (file, blkno): PageId,
        pages: &mut PagesAsOf,
        decoder: &mut Decoder,
    ) -> disk::Result<()> {
        let toast = &mut decoder.core.state.toast;
        let (table, mut whole) = (toast.tables.entry(file).or_default(), Vec::new());
        for (tuple, offnum) in pages
            .get(id, false)?
            .iter()
            .flat_map(|it| it.tuples())
            .zip(1..)
        {
            let Some(chunk) = LoggedTuple::parse(tuple).and_then(Chunk::of_toast) else {
                continue;
            };
            if self.stored.contains(&chunk.id) {
                // A dead value had the same OID, and nothing here tells which of the two is which.
                toast.files.freed += table.remove(chunk.id);
            } else if table.get(chunk.id).is_none() {
                let FoundChunks { chunks, count } = self.values.entry(chunk.id).or_default();
                chunks.push((chunk.seq, (blkno, offnum)));
                *self.held.entry(blkno).or_default() += 1;
                if chunk.data.len() < TOAST_MAX_CHUNK_SIZE {
                    *count = chunk.seq.checked_add(1);
                }
                if *count == Some(chunks.len() as u32) {
                    whole.push(chunk.id);
                }
            }
        }
        if !self.held.contains_key(&blkno) {
            pages.cache.remove(id);
        }
        (whole.into_iter()).try_for_each(|value| self.store(file, value, pages, decoder))
    }

    /// Stores a value unless chunks are missing, as they are of one that is partly pruned.
    fn store(
        &mut self,
        file: RelFile,
        id: Oid,
        pages: &mut PagesAsOf,
        decoder: &mut Decoder,
    ) -> disk::Result<()> {
        let mut chunks = self.values.remove(&id).unwrap_or_default().chunks;
        chunks.sort_unstable();
        let mut joined = Vec::with_capacity(chunks.len() * TOAST_MAX_CHUNK_SIZE);
        for &(_, (blkno, offnum)) in &chunks {
            let tuple = pages
                .get((file, blkno), false)?
                .and_then(|it| it.get(offnum));
            let chunk = tuple.and_then(LoggedTuple::parse).and_then(Chunk::of_toast);
            joined.extend_from_slice(chunk.map_or(&[], |it| it.data));
            let held = self.held.entry(blkno).or_insert(1);
            *held -= 1;
            if *held == 0 {
                self.held.remove(&blkno);
                pages.cache.remove((file, blkno));
            }
        }
        self.stored.insert(id);
        let is_whole = chunks.iter().zip(0..).all(|(chunk, seq)| chunk.0 == seq);
        if let Some(&(_, tid)) = chunks.last().filter(|_| is_whole) {
            let (toast, dir) = (&mut decoder.core.state.toast, &decoder.core.files.toast);
            let place = toast.files.append(&joined, dir)?;
            toast.files.freed += toast.tables.entry(file).or_default().insert(id, place, tid);
        }
        Ok(())
    }
}
