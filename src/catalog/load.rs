//! Rows from whole files, for a database that the WAL does not build row by row: one that is
//! seeded, or created from page images.

use super::columns::CatalogRow;
use super::id::CatalogId;
use super::keys::keys;
use super::pages::{CatalogPages, catalog_file};
use super::rows::PgClass;
use super::status::XactStatusSource;
use super::tuple::Tuple;
use super::versions::Writer;
use super::{Catalog, CatalogError};
use crate::wal::{DatabaseDir, Major, RelFile, RelationMap, Xid};

/// Returns the catalogs' files in a directory, going by its relation map and by the rows of
/// `pg_class` that `counts` accepts.
pub fn catalog_files(
    dir: DatabaseDir,
    map: &RelationMap,
    pages: &CatalogPages,
    major: Major,
    mut counts: impl FnMut(&Tuple, &PgClass) -> bool,
) -> Vec<(RelFile, CatalogId)> {
    let mapped = |(id, oid)| Some((RelFile::new(dir, map.filenumber(oid)?), id));
    let mut files: Vec<_> = CatalogId::all().filter_map(mapped).collect();
    if let Some(&(class_file, _)) = files.iter().find(|(_, id)| *id == CatalogId::Class) {
        for tuple in pages.get(class_file).iter().flat_map(|file| file.tuples()) {
            let named = |row: PgClass| catalog_file(&row, dir).filter(|_| counts(tuple, &row));
            files.extend(PgClass::parse(tuple, major).and_then(named));
        }
    }
    files
}

impl Catalog {
    /// Makes rows of the live tuples in `files`, of which it has every page.
    pub(super) fn load_rows(
        &mut self,
        files: &[(RelFile, CatalogId)],
        statuses: &mut impl XactStatusSource,
    ) -> Result<(), CatalogError> {
        for &(name, id) in files {
            let unreadable = |problem| CatalogError::File {
                file: name,
                problem,
            };
            self.pages.get(name).ok_or(unreadable("was not found"))?;
            let file = self.pages.track(name);
            file.catalog = Some(id);
            if file.has_torn_page() {
                return Err(unreadable("has a malformed page"));
            }
            for tuple in file.tuples() {
                let Some((xmin, xmax)) = statuses.open_writers(tuple) else {
                    continue;
                };
                // Nothing is decoded for these transactions, so they need not see their own rows.
                let writer = |xid: Option<Xid>| xid.map(|xid| Writer { xid, top: xid });
                let keys = keys(name.db_oid, id, tuple, self.major)
                    .ok_or(unreadable("has a malformed row"))?;
                self.versions
                    .insert(keys, tuple, writer(xmin), writer(xmax));
            }
        }
        Ok(())
    }
}
