//! A copy of tables' heap pages, for the rows that the WAL does not spell out: old rows, and below
//! `wal_level=logical` many new ones.
//!
//! The first change to a page after a checkpoint's redo point brings its image. So a copy that
//! starts at a redo point has each page by the time that it needs it, and may forget what has not
//! changed since a later one.

mod cache;
mod page;
mod reclaim;

use std::collections::VecDeque;

use super::TableScope;
use crate::store::disk;
use crate::wal::headers::BlockNumber;
use crate::wal::{
    BlockRef, Body, DatabaseDir, HeapOp, HeapRecord, LoggedTuple, Lsn, RelFile, is_heap_page,
};

pub use cache::{PageCache, PageFiles, PageId};
pub use page::Page;

pub struct HeapPages {
    /// The tables whose pages are kept.
    pub(super) scope: TableScope,
    /// Whether those of `pg_largeobject` and its metadata are kept.
    pub(super) large_objects: bool,
    pub(super) cache: PageCache,
    /// The position of each recent checkpoint's record, and its redo point. It is never empty.
    pub(super) checkpoints: VecDeque<(Lsn, Lsn)>,
    /// The tuple that the last record superseded, if it is known.
    pub(super) old: Vec<u8>,
}

/// One record's old and new tuples, as far as the kept pages hold them.
#[derive(Clone, Copy, Default)]
pub struct PageRows<'a> {
    pub old: Option<LoggedTuple<'a>>,
    page: Option<&'a Page>,
}

impl<'a> PageRows<'a> {
    /// Returns the new tuple of a single insert or an update, from the record or else the page.
    #[inline]
    pub fn new_tuple(self, record: &HeapRecord<'a>) -> Option<LoggedTuple<'a>> {
        record
            .new_tuple()
            .or_else(|| self.new_tuples(record).next()?)
    }

    /// Returns the record's new tuples. One that is in neither the record nor the page is `None`.
    #[inline]
    pub fn new_tuples(
        self,
        record: &HeapRecord<'a>,
    ) -> impl Iterator<Item = Option<LoggedTuple<'a>>> {
        let mut logged = record.new_tuples();
        let on_page = move |offnum| LoggedTuple::parse(self.page?.get(offnum)?);
        record
            .new_offnums()
            .map(move |offnum| logged.next().or_else(|| on_page(offnum)))
    }
}

impl HeapPages {
    /// Starts with no table in scope, after a checkpoint with this redo point.
    pub fn new(redo: Lsn) -> Self {
        Self {
            scope: TableScope::None,
            large_objects: false,
            cache: PageCache::default(),
            checkpoints: [(Lsn::ZERO, redo)].into(),
            old: Vec::new(),
        }
    }

    #[inline]
    pub fn is_on(&self) -> bool {
        !matches!(self.scope, TableScope::None) || self.large_objects
    }

    /// Returns the redo point of the last checkpoint.
    pub fn redo_point(&self) -> Lsn {
        self.checkpoints.back().map_or(Lsn::ZERO, |it| it.1)
    }

    /// If the new scope may cover more tables, this drops the pages and returns the redo point from
    /// which the WAL must be replayed into them.
    pub fn set_scope(&mut self, scope: TableScope, large_objects: bool) -> Option<Lsn> {
        let has_tables =
            scope == self.scope || self.scope == TableScope::All || scope == TableScope::None;
        let has_all = has_tables && (self.large_objects || !large_objects);
        (self.scope, self.large_objects) = (scope, large_objects);
        if self.is_on() && has_all {
            return None;
        }
        self.cache.clear();
        self.is_on().then(|| self.redo_point())
    }

    pub fn note_checkpoint(&mut self, lsn: Lsn, redo: Lsn) {
        if !self.is_on() {
            self.checkpoints.clear();
        }
        self.checkpoints.push_back((lsn, redo));
    }

    /// Forgets the pages whose next change must come with a full-page image, given that the server
    /// has passed `position` and begun a checkpoint or restartpoint at `redo`.
    pub fn trim(&mut self, position: Lsn, redo: Lsn) {
        while self
            .checkpoints
            .get(1)
            .is_some_and(|next| next.0 < position)
        {
            self.checkpoints.pop_front();
        }
        self.cache.trim(
            self.checkpoints
                .front()
                .map_or(Lsn::ZERO, |it| it.1.min(redo).min(position)),
        );
    }

    pub fn store_image(&mut self, block: &BlockRef, files: PageFiles) -> disk::Result<()> {
        let id = (block.file, block.blkno);
        let image = block.image.and_then(|image| image.restore());
        match image
            .as_ref()
            .filter(|it| is_heap_page(it))
            .and_then(Page::from_image)
        {
            Some(page) => self.cache.put(id, page, files)?,
            None => self.cache.remove(id),
        }
        Ok(())
    }

    /// Forgets a page whose change is not followed, so that it can never be read stale.
    pub fn forget(&mut self, file: RelFile, blkno: BlockNumber) {
        self.cache.remove((file, blkno));
    }

    /// Forgets the pages of files that are unlinked.
    #[inline]
    pub fn drop_files(&mut self, files: impl Iterator<Item = RelFile>) {
        if self.is_on() {
            files.for_each(|file| self.cache.drop_file(file));
        }
    }

    /// Applies a record whose images have been taken.
    pub fn redo(
        &mut self,
        record: &HeapRecord,
        body: &Body,
        files: PageFiles,
    ) -> disk::Result<PageRows<'_>> {
        self.old.clear();
        if let Some((blkno, offnum)) = record.old_tid(body) {
            let page = self.cache.get((record.file, blkno), false, files)?;
            self.old
                .extend_from_slice(page.and_then(|page| page.get(offnum)).unwrap_or_default());
        }
        let old = LoggedTuple::parse(&self.old);
        if matches!(
            record.op,
            HeapOp::Delete { .. } | HeapOp::Confirm | HeapOp::Inplace { .. }
        ) {
            return Ok(PageRows { old, page: None });
        }
        let id = (record.file, record.blkno);
        if !body.images().any(|block| block.blkno == record.blkno) {
            if record.init_page {
                self.cache.put(id, Page::default(), files)?;
            }
            let page = self.cache.get(id, true, files)?;
            if page.is_some_and(|page| add_tuples(record, old, page).is_none()) {
                self.cache.remove(id);
            }
        }
        let page = self.cache.get(id, false, files)?.map(|page| &*page);
        Ok(PageRows { old, page })
    }

    pub fn copy_directory(
        &mut self,
        from: DatabaseDir,
        to: DatabaseDir,
        files: PageFiles,
    ) -> disk::Result<()> {
        self.cache.copy_directory(from, to, files)
    }

    pub fn flush(&mut self, files: PageFiles) -> disk::Result<()> {
        self.cache.flush(files)
    }

    pub fn files(&self) -> impl Iterator<Item = Lsn> {
        self.cache.files()
    }
}

fn add_tuples(record: &HeapRecord, old: Option<LoggedTuple>, page: &mut Page) -> Option<()> {
    if let HeapOp::Update { new_offnum, .. } = record.op {
        let old_values = old.and_then(LoggedTuple::split).map_or(&[][..], |it| it.1);
        return page.put(new_offnum, &record.delta()?.apply(old_values)?);
    }
    let mut tuples = record.new_tuples();
    record.new_offnums().try_for_each(|offnum| {
        let tuple = tuples.next()?;
        page.put(offnum, &[tuple.header, tuple.body])
    })
}
