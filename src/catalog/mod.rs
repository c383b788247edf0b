//! The catalog as of an LSN, seeded once from raw files and then kept from the WAL.
//!
//! A record that writes to a catalog's file goes through the page mirror, which makes whole tuples
//! of it. Those become versions of rows, under their keys. A [`View`] reads the rows as one
//! transaction sees them at that point, and describes tables and types from them. No server is
//! ever asked.

mod adopt;
mod columns;
mod creation;
mod directory;
mod keys;
mod kind;
mod mirror;
mod names;
mod outline;
mod pool;
mod relation;
mod rows;
mod seed;
mod shared_rows;
mod status;
mod tuple;
mod types;
mod versions;
mod view;

use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};

use self::creation::{Creation, Past};
use self::kind::Kind;
use self::mirror::Mirror;
use self::versions::{Version, Versions};
use crate::wal::{Action, Body, Ending, HeapOp, HeapRecord, Major, Oid, RelFile, Verdict, Xid};

pub use directory::{Directory, Role};
pub use mirror::Edit;
pub use outline::{Aspect, Outline, Touch};
pub use relation::{Contents, Relation};
pub use seed::{Seed, Seeded, Shortfall};
pub use types::Attribute;
pub use versions::Writer;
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

#[derive(Serialize, Deserialize)]
pub struct Catalog {
    major: Major,
    /// Whether the primary runs at `wal_level=logical`.
    logical: bool,
    mirror: Mirror,
    versions: Versions,
    creations: Vec<Creation>,
    past: Past,
    /// Count the changes to the committed rows of all catalogs, and of the shared ones.
    generation: u64,
    shared_generation: u64,
}

impl Catalog {
    fn empty(major: Major, logical: bool, mirror: Mirror) -> Self {
        Self {
            major,
            logical,
            mirror,
            versions: Versions::default(),
            creations: Vec::new(),
            past: Past::default(),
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

    /// The catalog as the top-level transaction `viewer` sees it, connected to `database`.
    pub fn view(&self, database: Oid, viewer: Xid) -> View<'_> {
        View::new(self, database, viewer)
    }

    /// While this stands, so does all that a transaction sees unless it writes to the catalog.
    #[inline]
    pub fn generation(&self) -> u64 {
        self.generation
    }

    /// While this stands, so do the databases, roles and replication origins.
    #[inline]
    pub fn shared_generation(&self) -> u64 {
        self.shared_generation
    }

    /// Whether `file` is one of the catalogs that are kept.
    #[inline]
    pub fn follows(&self, file: RelFile) -> bool {
        self.mirror.get(file).is_some()
    }

    /// The first step for every record.
    #[inline]
    pub fn take_images(&mut self, body: &Body) -> Result<(), CatalogError> {
        self.mirror.take_images(body).map_err(CatalogError::Record)
    }

    /// Tells what a record does to a catalog's rows. Each edit must then go to [`Self::edit`].
    pub fn redo(
        &mut self,
        record: &HeapRecord,
        body: &Body,
        xid: Xid,
    ) -> Result<Vec<Edit>, CatalogError> {
        if let HeapOp::Update {
            multixact: Some(id),
            ..
        }
        | HeapOp::Delete {
            multixact: Some(id),
            ..
        } = record.op
        {
            self.past.updaters.insert(id, xid);
        }
        self.mirror
            .redo(record, body, xid, self.major)
            .map_err(CatalogError::Record)
    }

    pub fn edit(&mut self, edit: Edit, writer: Writer) -> Result<(), CatalogError> {
        // Below `wal_level=logical` others may see the edit at once.
        self.generation += u64::from(!self.logical);
        let keys = |tuple| {
            keys::keys(edit.database, edit.kind, tuple, self.major).ok_or(CatalogError::Record(
                "the record writes a malformed catalog row",
            ))
        };
        if let Some(old) = &edit.old {
            let (own, other) = keys(old)?;
            for key in [Some(own), other].into_iter().flatten() {
                if !self.versions.delete(key, old.xmin(), writer) {
                    return Err(CatalogError::Record(
                        "the record deletes a catalog row that is not known",
                    ));
                }
            }
        }
        match &edit.new {
            // The other in-place updates write statistics, which nothing here reads.
            Some(new) if edit.in_place && edit.kind == Kind::Database => {
                self.versions.overwrite(keys(new)?.0, new);
                self.shared_generation += 1;
            }
            Some(new) if !edit.in_place => {
                let (own, other) = keys(new)?;
                let version = |tuple| Version {
                    tuple,
                    inserter: Some(writer),
                    deleter: None,
                };
                self.versions.add(own, version(Some(new.clone())));
                other.inspect(|&key| self.versions.add(key, version(None)));
            }
            _ => {}
        }
        Ok(())
    }

    /// Follows a commit or an abort.
    #[inline]
    pub fn end(&mut self, ending: &Ending) -> Result<(), CatalogError> {
        if ending.xids().any(|xid| self.versions.has_written(xid)) {
            let writers = ending.xids().filter(|&xid| self.versions.has_written(xid));
            self.end_writers(&writers.collect(), ending.verdict == Verdict::Commit)?;
        }
        ending
            .dropped_files()
            .for_each(|file| self.mirror.forget(file));
        Ok(())
    }

    /// Undoes the transactions that a crash ended without a record.
    pub fn abort_where(&mut self, is_dead: impl Fn(Xid) -> bool) -> Result<(), CatalogError> {
        let dead: FxHashSet<_> = self
            .versions
            .writers()
            .filter(|&xid| is_dead(xid))
            .collect();
        self.end_writers(&dead, false)
    }

    /// Follows a record that concerns files or databases.
    pub fn apply(&mut self, action: &Action, xid: Xid) {
        match *action {
            Action::ShortenFile(file, pages) => self.mirror.shorten(file, pages),
            Action::CopyDatabase { from, to } => {
                let moved = from.0 == to.0;
                let has_catalogs = self
                    .mirror
                    .names()
                    .any(|it| (it.database, it.tablespace) == from);
                self.mirror.copy_directory(from, to);
                if has_catalogs && !moved {
                    self.versions.drop_database(to.0);
                    self.versions.copy_database(from.0, to.0);
                }
            }
            Action::CreateDatabase {
                database,
                tablespace,
            } => {
                self.drop_files(database, |_| true);
                self.begin_creation(xid, database, tablespace);
            }
            Action::MapRelations { database, ref map } => self.map_creation(database, map),
            Action::DropDatabase {
                database,
                ref tablespaces,
            } => {
                self.drop_files(database, |tablespace| tablespaces.contains(&tablespace));
            }
            Action::CreateMultixact {
                id,
                updater: Some(xid),
            } if self.versions.has_written(xid) => {
                self.past.updaters.insert(id, xid);
            }
            Action::WalLevel { logical } => {
                (self.logical, self.generation) = (logical, self.generation + 1)
            }
            Action::Checkpoint(checkpoint) => self.past.forget_before(checkpoint.oldest_unfrozen),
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
            self.past.aborted.extend(xids);
        }
        self.end_creations(xids, committed)
    }

    /// Moving a database drops its old directory, and leaves its rows.
    fn drop_files(&mut self, database: Oid, in_tablespace: impl Fn(Oid) -> bool) {
        self.mirror
            .retain(|file, _| file.database != database || !in_tablespace(file.tablespace));
        if !self.mirror.names().any(|file| file.database == database) {
            self.versions.drop_database(database);
        }
    }
}
