//! Seeding the catalog as it was at an earlier shutdown checkpoint, from files that are read later.
//!
//! The first change to a page after a checkpoint carries an image of it. That image has every
//! tuple that was live at the checkpoint, since one that dies later is removed only by a further
//! change. So each page is taken from its first image, or from the file if nothing has changed it,
//! and the transactions that began after the checkpoint count as aborted.

use rustc_hash::FxHashSet;

use super::pages::UsedRows;
use super::seed::{NO_IMAGES, Redo, Seed, Seeded, Shortfall};
use crate::wal::headers::BlockNumber;
use crate::wal::{Action, CheckpointRecord, HeapRecord, InvalidWal, Major, Oid, Record, RelFile};

/// The pass over the WAL that takes a seed's files back to its start.
pub struct Rewind<'a> {
    redo: Redo<'a>,
    major: Major,
    checkpoint: CheckpointRecord,
    changed: FxHashSet<(RelFile, BlockNumber)>,
    /// The files and the databases that no longer are where they were. The WAL has none of their pages.
    removed_files: FxHashSet<RelFile>,
    removed_databases: FxHashSet<Oid>,
    lacks_image: bool,
}

impl<'a> Rewind<'a> {
    /// `checkpoint` is the one at the seed's start, with no transaction prepared.
    pub fn new(seed: &'a Seed, checkpoint: CheckpointRecord, logical: bool) -> Self {
        let mut redo = seed.redo();
        (redo.checkpoint, redo.horizon) = (Some(checkpoint), Some(checkpoint.next_xid));
        redo.logical = logical;
        Self {
            redo,
            major: seed.files.major,
            checkpoint,
            changed: FxHashSet::default(),
            removed_files: FxHashSet::default(),
            removed_databases: FxHashSet::default(),
            lacks_image: false,
        }
    }

    /// Takes each record from the seed's start up to a position after the last file was read.
    pub fn apply(&mut self, record: &Record) -> Result<(), InvalidWal> {
        if record.xid.is_normal() {
            self.redo.recent.end(record.xid, false);
        }
        if !record.is_relevant() {
            return Ok(());
        }
        let body = record.body(self.major)?;
        let rows = HeapRecord::parse(record, &body, self.major)?;
        for block in body.blocks().filter(|it| it.main_fork) {
            let Some(file) = self.redo.pages.by_file.get_mut(&block.file) else {
                continue;
            };
            // A page's hints and visibility change without an image, and without its tuples.
            let is_change = block.image.is_some() || rows.is_some();
            if !is_change || !self.changed.insert((block.file, block.blkno)) {
                continue;
            }
            let is_new = (rows.as_ref()).is_some_and(|it| it.init_page && it.blkno == block.blkno);
            match block.image.and_then(|image| image.restore()) {
                Some(page) => file.load(block.blkno, &page, UsedRows::All),
                None if is_new => _ = file.pages_mut().remove(&block.blkno),
                None => self.lacks_image = true,
            }
        }
        match Action::parse(record, &body, self.major)? {
            Action::Xact(xact) => self.removed_files.extend(xact.dropped_files()),
            Action::RelmapUpdate { db_id, .. } | Action::DbaseDrop { db_id, .. } => {
                self.removed_databases.insert(db_id);
            }
            Action::FpwChange => self.lacks_image = true,
            _ => {}
        }
        Ok(())
    }

    pub fn finish(&self) -> Result<Seeded, Shortfall> {
        if self.lacks_image {
            return Err(Shortfall::Unusable(NO_IMAGES.into()));
        }
        let mut seeded = self.redo.finish()?;
        let catalog = &mut seeded.catalog;
        let databases = catalog.directory().databases.into_iter();
        let mut databases = databases.map(|it| it.database.oid).chain([Oid::INVALID]);
        if databases.any(|it| self.removed_databases.contains(&it))
            || (catalog.pages.files()).any(|it| self.removed_files.contains(&it))
        {
            let cause = "a database was dropped or moved since, or a catalog was rewritten";
            return Err(Shortfall::Unusable(cause.into()));
        }
        // Decoding finds out which of the later transactions have really aborted.
        let next_xid = self.checkpoint.next_xid;
        (catalog.aborted.xids).retain(|xid| xid.precedes(next_xid));
        Ok(seeded)
    }
}
