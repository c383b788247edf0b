//! The catalog as of an LSN, seeded once from raw files and then kept from the WAL.
//!
//! A record that writes to a catalog's file is applied to a copy of its pages, which gives whole
//! tuples. Those become versions of rows, under their keys. A [`View`] reads the rows as one
//! transaction sees them at that point, and describes tables and types from them. No server is
//! ever asked.

mod columns;
mod creation;
mod data_types;
mod directory;
mod distinct;
mod files;
mod history;
mod id;
mod keys;
mod load;
mod names;
mod outline;
mod pages;
mod pool;
mod relation;
mod rewind;
mod rows;
mod seed;
mod status;
pub mod stored;
mod toast;
mod tuple;
mod types;
mod versions;
mod view;

use std::ops::RangeInclusive;

use rustc_hash::FxHashSet;

use self::creation::Creation;
use self::id::CatalogId;
use self::pages::CatalogPages;
use self::status::AbortedXids;
use self::versions::Versions;
use crate::wal::{
    Action, Body, HeapOp, HeapRecord, Lsn, Major, Oid, RelFile, WalLevel, XactOp, XactRecord, Xid,
};

pub use directory::{Directory, Role};
pub use files::{RELSEG_SIZE, segment_path};
pub use outline::{Aspect, Effect, Outline, Subject};
pub use pages::CatalogEdit;
pub use relation::{Contents, Relation};
pub use rewind::Rewind;
pub use seed::{Seed, Seeded, Shortfall};
pub use toast::ExternalValue;
pub use types::Attribute;
pub use versions::{Viewer, Writer};
pub use view::View;

/// The catalog and the WAL do not fit together. Nothing after that can be decoded.
#[derive(Debug, thiserror::Error)]
pub enum CatalogError {
    #[error("{0}")]
    Record(&'static str),
    #[error("the catalog file {file} {problem}")]
    File {
        file: RelFile,
        problem: &'static str,
    },
}

pub struct Catalog {
    major: Major,
    /// Whether the primary runs at `wal_level=logical`. What `effective_wal_level` adds to some
    /// transactions does not count, since no record tells which those are.
    logical: bool,
    pages: CatalogPages,
    versions: Versions,
    creations: Vec<Creation>,
    aborted: AbortedXids,
    /// These count the changes to the committed rows of all catalogs, and of the shared ones.
    generation: u64,
    shared_generation: u64,
}

impl Catalog {
    fn empty(major: Major, logical: bool, pages: CatalogPages) -> Self {
        Self {
            major,
            logical,
            pages,
            versions: Versions::default(),
            creations: Vec::new(),
            aborted: AbortedXids::default(),
            generation: 0,
            shared_generation: 0,
        }
    }

    pub fn major(&self) -> Major {
        self.major
    }

    #[inline]
    pub fn is_logical(&self) -> bool {
        self.logical
    }

    /// Returns the catalog as `viewer` sees it, connected to `database`.
    pub fn view<'a>(&'a self, database: Oid, viewer: impl Into<Viewer<'a>>) -> View<'a> {
        View::new(self, database, viewer.into())
    }

    /// Returns a number that changes whenever another transaction changes what one sees.
    #[inline]
    pub fn generation(&self) -> u64 {
        self.generation
    }

    /// Returns a number that changes with the databases, roles and replication origins.
    #[inline]
    pub fn shared_generation(&self) -> u64 {
        self.shared_generation
    }

    /// Whether `file` is one of the catalogs that are kept.
    #[inline]
    pub fn is_kept_catalog(&self, file: RelFile) -> bool {
        self.pages.get(file).is_some()
    }

    /// Takes a record's images of catalog pages. This must come before [`Self::redo`].
    #[inline]
    pub fn store_images(&mut self, body: &Body) -> Result<(), CatalogError> {
        self.pages
            .store_images(body, self.major)
            .map_err(CatalogError::Record)
    }

    /// Tells what a record does to a catalog's rows. Each edit must then go to [`Self::edit`].
    pub fn redo(
        &mut self,
        record: &HeapRecord,
        body: &Body,
        xid: Xid,
    ) -> Result<Vec<CatalogEdit>, CatalogError> {
        if let HeapOp::Update {
            multixact: Some(id),
            ..
        }
        | HeapOp::Delete {
            multixact: Some(id),
            ..
        } = record.op
        {
            self.aborted.updaters.insert(id, xid);
        }
        self.pages
            .redo(record, body, xid, self.major)
            .map_err(CatalogError::Record)
    }

    /// With `history`, the LSN of the record, the rows' earlier state is kept for [`Viewer::Past`].
    pub fn edit(
        &mut self,
        edit: CatalogEdit,
        writer: Writer,
        history: Option<Lsn>,
    ) -> Result<(), CatalogError> {
        self.versions.history.now = history;
        // Below `wal_level=logical` the edit leaves others undecided at once.
        self.generation += u64::from(!self.logical);
        let keys = |tuple| {
            keys::keys(edit.database, edit.catalog, tuple, self.major).ok_or(CatalogError::Record(
                "the record writes a malformed catalog row",
            ))
        };
        if let Some(old) = &edit.old {
            let (primary, secondary) = keys(old)?;
            for key in [Some(primary), secondary].into_iter().flatten() {
                if !self.versions.delete(key, old.xmin(), writer) {
                    return Err(CatalogError::Record(
                        "the record deletes a catalog row that is not known",
                    ));
                }
            }
        }
        match &edit.new {
            // The other in-place updates write statistics, which nothing here reads.
            Some(new) if edit.inplace && edit.catalog == CatalogId::Database => {
                self.versions.overwrite(keys(new)?.0, new);
                self.shared_generation += 1;
            }
            Some(new) if !edit.inplace => {
                self.versions.insert(keys(new)?, new, Some(writer), None);
            }
            _ => {}
        }
        Ok(())
    }

    /// Follows a commit or an abort. `history` is as for [`Self::edit`].
    #[inline]
    pub fn end(&mut self, record: &XactRecord, history: Option<Lsn>) -> Result<(), CatalogError> {
        if record.xids().any(|xid| self.versions.has_written(xid)) {
            self.versions.history.now = history;
            let writers = record.xids().filter(|&xid| self.versions.has_written(xid));
            self.end_writers(&writers.collect(), record.op == XactOp::Commit)?;
        }
        record
            .dropped_files()
            .for_each(|file| self.pages.forget(file));
        Ok(())
    }

    /// Forgets the earlier states that no LSN in `needed` can see.
    pub fn trim_history(&mut self, needed: &[RangeInclusive<Lsn>]) {
        self.versions.trim_history(needed);
    }

    /// Undoes the transactions that a crash ended without a record.
    pub fn abort_where(&mut self, is_dead: impl Fn(Xid) -> bool) -> Result<(), CatalogError> {
        let dead: FxHashSet<_> = self
            .versions
            .writers()
            .filter(|&xid| is_dead(xid))
            .collect();
        self.versions.history.now = None;
        self.end_writers(&dead, false)
    }

    /// Follows a record that concerns files or databases.
    pub fn apply(&mut self, action: &Action, xid: Xid) {
        match *action {
            Action::SmgrTruncate(file, blkno) => self.pages.truncate(file, blkno),
            Action::DbaseCreateFileCopy { from, to } => {
                let moved = from.0 == to.0;
                let has_catalogs = self.pages.files().any(|file| file.dir() == from);
                self.pages.copy_directory(from, to);
                if has_catalogs && !moved {
                    self.versions.drop_database(to.0);
                    self.versions.copy_database(from.0, to.0);
                }
            }
            Action::DbaseCreateWalLog(dir) => {
                self.drop_files(dir.0, |_| true);
                self.begin_creation(xid, dir);
            }
            Action::RelmapUpdate { db_id, ref map } => self.map_creation(db_id, map),
            Action::DbaseDrop {
                db_id,
                ref tablespace_ids,
            } => {
                self.drop_files(db_id, |tablespace| tablespace_ids.contains(&tablespace));
            }
            Action::MultixactCreateId {
                mid,
                updater: Some(xid),
            } if self.versions.has_written(xid) => {
                self.aborted.updaters.insert(mid, xid);
            }
            Action::ParameterChange(wal_level) => {
                self.logical = wal_level == WalLevel::Logical;
                self.generation += 1;
            }
            Action::Checkpoint(checkpoint) => self.aborted.forget_before(checkpoint.oldest_xid),
            _ => {}
        }
    }

    fn end_writers(&mut self, xids: &FxHashSet<Xid>, committed: bool) -> Result<(), CatalogError> {
        let keys = self.versions.end(xids, committed);
        if committed {
            self.generation += 1;
            self.shared_generation +=
                u64::from(keys.iter().any(|key| key.database == Oid::INVALID));
        } else {
            self.generation += u64::from(!self.logical && !xids.is_empty());
            self.aborted.xids.extend(xids);
        }
        // Nobody is connected to a database that is being created.
        self.versions.history.now = None;
        self.end_creations(xids, committed)
    }

    /// Moving a database drops its old directory, and leaves its rows.
    fn drop_files(&mut self, database: Oid, in_tablespace: impl Fn(Oid) -> bool) {
        self.pages
            .retain(|file, _| file.db_oid != database || !in_tablespace(file.spc_oid));
        if !self.pages.files().any(|file| file.db_oid == database) {
            self.versions.drop_database(database);
        }
    }
}
