//! The mirror of tables' pages, which knows the rows that the WAL does not spell out: old rows,
//! and below `wal_level=logical` many new ones.
//!
//! The first change to a page after a checkpoint's redo point brings its image. So a mirror that
//! starts at a redo point has each page by the time that it needs it, and may forget what has not
//! changed since a later one.

mod page;
mod pages;

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use self::page::Page;
use self::pages::Pages;
use super::OldRows;
use crate::store::disk;
use crate::wal::{Block, Body, HeapOp, HeapRecord, LoggedTuple, Lsn, Oid, is_heap_page};

pub use pages::Disk;

#[derive(Serialize, Deserialize)]
pub struct Mirror {
    /// The tables whose pages it has been following.
    scope: OldRows,
    pages: Pages,
    /// The position of each recent checkpoint's record, and its redo point. Never empty.
    checkpoints: VecDeque<(Lsn, Lsn)>,
    /// The tuple that the last record superseded, if it is known.
    #[serde(skip)]
    old: Vec<u8>,
}

/// What the mirror knows of one record's rows.
#[derive(Clone, Copy, Default)]
pub struct Known<'a> {
    pub old: Option<LoggedTuple<'a>>,
    page: Option<&'a Page>,
}

impl<'a> Known<'a> {
    /// The new tuple of a single insert or an update, unless neither it nor the mirror has that.
    #[inline]
    pub fn new_tuple(self, record: &HeapRecord<'a>) -> Option<LoggedTuple<'a>> {
        record
            .new_tuple()
            .or_else(|| self.new_tuples(record).next()?)
    }

    /// The record's new tuples, each `None` if neither it nor the mirror has that one.
    #[inline]
    pub fn new_tuples(
        self,
        record: &HeapRecord<'a>,
    ) -> impl Iterator<Item = Option<LoggedTuple<'a>>> {
        let mut logged = record.new_tuples();
        let mirrored = move |offset| LoggedTuple::parse(self.page?.get(offset)?);
        record
            .new_offsets()
            .map(move |offset| logged.next().or_else(|| mirrored(offset)))
    }
}

impl Mirror {
    /// A mirror of nothing, after a checkpoint with this redo point.
    pub fn new(redo: Lsn) -> Self {
        Self {
            scope: OldRows::Identity,
            pages: Pages::default(),
            checkpoints: [(Lsn::ZERO, redo)].into(),
            old: Vec::new(),
        }
    }

    #[inline]
    pub fn scope(&self) -> &OldRows {
        &self.scope
    }

    #[inline]
    pub fn is_on(&self) -> bool {
        !matches!(self.scope, OldRows::Identity)
    }

    /// If the new scope may hold more, the mirror starts empty, and must be given the WAL again
    /// from the redo point that is returned.
    pub fn set_scope(&mut self, scope: OldRows) -> Option<Lsn> {
        let old = std::mem::replace(&mut self.scope, scope);
        if self.is_on() && (old == self.scope || old == OldRows::All) {
            return None;
        }
        self.pages = Pages::default();
        self.checkpoints
            .back()
            .map(|it| it.1)
            .filter(|_| self.is_on())
    }

    pub fn note_checkpoint(&mut self, lsn: Lsn, redo: Lsn) {
        if !self.is_on() {
            self.checkpoints.clear();
        }
        self.checkpoints.push_back((lsn, redo));
    }

    /// Forgets the pages that a server would image before it changed them, if it had passed
    /// `position` and begun a checkpoint or restartpoint at `redo`.
    pub fn trim(&mut self, position: Lsn, redo: Lsn) {
        while self
            .checkpoints
            .get(1)
            .is_some_and(|next| next.0 < position)
        {
            self.checkpoints.pop_front();
        }
        self.pages.trim(
            self.checkpoints
                .front()
                .map_or(Lsn::ZERO, |it| it.1.min(redo).min(position)),
        );
    }

    pub fn take_image(&mut self, block: &Block, disk: Disk) -> disk::Result<()> {
        let id = (block.file, block.number);
        let image = block.image.and_then(|image| image.restore());
        match image
            .as_ref()
            .filter(|it| is_heap_page(it))
            .and_then(Page::from_image)
        {
            Some(page) => self.pages.put(id, page, disk)?,
            None => self.pages.remove(id),
        }
        Ok(())
    }

    /// Forgets a page whose change is not followed, so that it can never be read stale.
    pub fn skip(&mut self, block: &Block) {
        self.pages.remove((block.file, block.number));
    }

    /// Applies a record whose images have been taken.
    pub fn redo(
        &mut self,
        record: &HeapRecord,
        body: &Body,
        disk: Disk,
    ) -> disk::Result<Known<'_>> {
        self.old.clear();
        if let Some((page, offset)) = record.old_place(body) {
            let page = self.pages.get((record.file, page), false, disk)?;
            self.old
                .extend_from_slice(page.and_then(|page| page.get(offset)).unwrap_or_default());
        }
        let old = LoggedTuple::parse(&self.old);
        if matches!(
            record.op,
            HeapOp::Delete { .. } | HeapOp::Confirm | HeapOp::InPlace { .. }
        ) {
            return Ok(Known { old, page: None });
        }
        let id = (record.file, record.page);
        if !body.images().any(|block| block.number == record.page) {
            if record.initializes {
                self.pages.put(id, Page::default(), disk)?;
            }
            let page = self.pages.get(id, true, disk)?;
            if page.is_some_and(|page| place_tuples(record, old, page).is_none()) {
                self.pages.remove(id);
            }
        }
        let page = self.pages.get(id, false, disk)?.map(|page| &*page);
        Ok(Known { old, page })
    }

    pub fn copy_directory(
        &mut self,
        from: (Oid, Oid),
        to: (Oid, Oid),
        disk: Disk,
    ) -> disk::Result<()> {
        self.pages.copy_directory(from, to, disk)
    }

    pub fn flush(&mut self, disk: Disk) -> disk::Result<()> {
        self.pages.flush(disk)
    }

    pub fn files(&self) -> impl Iterator<Item = Lsn> {
        self.pages.files()
    }
}

fn place_tuples(record: &HeapRecord, old: Option<LoggedTuple>, page: &mut Page) -> Option<()> {
    if let HeapOp::Update { new_offset, .. } = record.op {
        let (prefix, middle, suffix) = record.difference()?;
        let values = old.and_then(LoggedTuple::split).map_or(&[][..], |it| it.1);
        let suffix = values.get(values.len().checked_sub(suffix)?..)?;
        return page.put(new_offset, values.get(..prefix)?, middle, suffix);
    }
    let mut tuples = record.new_tuples();
    record
        .new_offsets()
        .try_for_each(|offset| page.put(offset, &[], tuples.next()?, &[]))
}
