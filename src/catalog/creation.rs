//! `CREATE DATABASE ... STRATEGY wal_log`, which logs an image of each of the template's pages.
//!
//! No record names the template, and `pg_class` may come last, so the images of every file that
//! is a catalog's in some database are kept until the commit sorts them out. The pages hold dead
//! tuples too, with nothing in their headers to say so.

use rustc_hash::FxHashSet;

use super::load::catalog_files;
use super::status::XactStatusSource;
use super::{Catalog, CatalogError};
use crate::wal::{DatabaseDir, Oid, RelFile, RelationMap, Xid};

/// A database that is being created.
pub struct Creation {
    pub xid: Xid,
    pub dir: DatabaseDir,
    pub map: RelationMap,
}

impl Catalog {
    pub(super) fn begin_creation(&mut self, xid: Xid, dir: DatabaseDir) {
        let map = RelationMap::default();
        self.creations.push(Creation { xid, dir, map });
        let numbers: Vec<_> = self.pages.files().map(|file| file.rel_number).collect();
        for number in numbers {
            self.pages.track(RelFile::new(dir, number));
        }
    }

    pub(super) fn map_creation(&mut self, database: Oid, map: &RelationMap) {
        let creations = self.creations.iter_mut().filter(|it| it.dir.0 == database);
        creations.for_each(|creation| creation.map = map.clone());
    }

    /// Ends the creations by any of `xids`.
    pub(super) fn end_creations(
        &mut self,
        xids: &FxHashSet<Xid>,
        committed: bool,
    ) -> Result<(), CatalogError> {
        let ended = self.creations.extract_if(.., |it| xids.contains(&it.xid));
        for Creation { dir, map, .. } in ended.collect::<Vec<_>>() {
            if committed {
                let mut aborted = self.aborted.clone();
                let files = catalog_files(dir, &map, &self.pages, self.major, |tuple, _| {
                    aborted.open_writers(tuple).is_some()
                });
                self.load_rows(&files, &mut aborted)?;
            }
            (self.pages).retain(|name, file| name.db_oid != dir.0 || file.catalog.is_some());
        }
        Ok(())
    }
}
