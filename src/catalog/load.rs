//! Rows from whole files, for a database that the WAL does not build row by row: one that is
//! seeded, or created from page images.

use rustc_hash::FxHashSet;

use super::columns::CatalogRow;
use super::id::CatalogId;
use super::keys::keys;
use super::pages::{CatalogPages, PAGES, UsedRows, catalog_file};
use super::rows::{PgClass, PgDatabase};
use super::status::XactStatusSource;
use super::tuple::Tuple;
use super::versions::Writer;
use super::{Catalog, CatalogError};
use crate::change::Database;
use crate::wal::{DatabaseDir, Major, Oid, RelFile, RelationMap, Xid};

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
    /// Returns the databases whose catalogs a seed could not read, and the copies made of them.
    pub fn unreadable_databases(&self) -> Vec<Database> {
        let known: FxHashSet<_> = self.pages.files().map(|file| file.db_oid).collect();
        let rows = self.view(Oid::INVALID, Xid::INVALID).all::<PgDatabase>();
        let unreadable = rows.filter(|row| !row.is_invalid() && !known.contains(&row.oid));
        unreadable.map(|row| row.describe()).collect()
    }

    /// As [`Self::load_rows`], but it leaves out each database that cannot be read, and returns
    /// why. Only the shared catalogs make it fail. Each database's files must be adjacent.
    pub(super) fn load_databases(
        &mut self,
        files: &[(RelFile, CatalogId)],
        statuses: &mut impl XactStatusSource,
    ) -> Result<Vec<CatalogError>, CatalogError> {
        let database_of = |it: &(RelFile, CatalogId)| it.0.db_oid;
        let (mut failures, mut left_out) = (Vec::new(), FxHashSet::default());
        for files in files.chunk_by(|a, b| database_of(a) == database_of(b)) {
            let database = database_of(&files[0]);
            match self.load_rows(files, statuses) {
                Ok(()) => {}
                Err(error) if database == Oid::INVALID => return Err(error),
                Err(error) => {
                    failures.push(error);
                    left_out.insert(database);
                }
            }
        }
        // An empty `pg_class` reads without an error, and leads to no other catalog.
        let has = |database, id| {
            files
                .iter()
                .any(|it| (database_of(it), it.1) == (database, id))
        };
        for &(file, _) in files.iter().filter(|it| it.1 == CatalogId::Class) {
            if !has(file.db_oid, CatalogId::Namespace) && left_out.insert(file.db_oid) {
                let problem = "lists no catalogs";
                failures.push(CatalogError::File { file, problem });
            }
        }
        self.pages
            .retain(|file, _| !left_out.contains(&file.db_oid));
        left_out
            .into_iter()
            .for_each(|it| self.versions.drop_database(it));
        Ok(failures)
    }

    /// Makes rows of the live tuples in one database's `files`, of which it has every page.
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
            PAGES.share(&mut file.pages);
            let used = UsedRows::of(Some(id), self.major);
            for tuple in file.tuples().filter(|it| used.includes(it)) {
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
        (files.first()).inspect(|(file, _)| self.versions.share(file.db_oid));
        Ok(())
    }
}
