//! Rows from whole files, for a database that the WAL does not build row by row: one that is
//! seeded, or created from page images.

use super::columns::CatalogRow;
use super::keys::keys;
use super::kind::Kind;
use super::mirror::{Mirror, catalog_file};
use super::rows::Class;
use super::tuple::{Hint, Tuple};
use super::versions::{Version, Writer};
use super::{Catalog, CatalogError};
use crate::wal::{Major, Oid, RelFile, RelationMap, Xid};

/// How a transaction stands at the position at which rows are adopted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Committed,
    Aborted,
    Open,
}

/// Knows what tuples' headers leave open.
pub trait Judge {
    fn fate(&mut self, xid: Xid) -> Fate;
    /// The member of a multixact that changed the tuple. `None` if that one is known to have
    /// committed.
    fn updater(&mut self, multixact: u32) -> Option<Xid>;
}

/// The directory of a database, or with no database that of the shared catalogs.
#[derive(Clone, Copy)]
pub struct Place<'a> {
    pub database: Oid,
    pub tablespace: Oid,
    pub map: &'a RelationMap,
}

impl Place<'_> {
    /// The files of the catalogs here, going by the rows of `pg_class` that `counts` accepts.
    pub fn catalog_files(
        self,
        mirror: &Mirror,
        major: Major,
        mut counts: impl FnMut(&Tuple, &Class) -> bool,
    ) -> Vec<(RelFile, Kind)> {
        let Self {
            database,
            tablespace,
            map,
        } = self;
        let mapped = |(kind, oid)| {
            Some((
                RelFile {
                    tablespace,
                    database,
                    number: map.file_of(oid)?,
                },
                kind,
            ))
        };
        let mut files: Vec<_> = Kind::all().filter_map(mapped).collect();
        if let Some(&(class_file, _)) = files.iter().find(|(_, kind)| *kind == Kind::Class) {
            for tuple in mirror.get(class_file).iter().flat_map(|file| file.tuples()) {
                let named =
                    |row: Class| catalog_file(&row, class_file).filter(|_| counts(tuple, &row));
                files.extend(Class::parse(tuple, major).and_then(named));
            }
        }
        files
    }
}

/// A tuple that is or may become a row: the open transactions that inserted and deleted it.
pub fn standing(tuple: &Tuple, judge: &mut impl Judge) -> Option<(Option<Xid>, Option<Xid>)> {
    let mut resolve = |hint| match hint {
        Hint::Committed => (Fate::Committed, Xid::INVALID),
        Hint::Void => (Fate::Aborted, Xid::INVALID),
        Hint::Unknown(xid) => (judge.fate(xid), xid),
        Hint::Multixact(id) => match judge.updater(id) {
            Some(xid) => (judge.fate(xid), xid),
            None => (Fate::Committed, Xid::INVALID),
        },
    };
    let (inserted, inserter) = resolve(tuple.inserter());
    let (deleted, deleter) = resolve(tuple.deleter());
    let open = |fate, xid| (fate == Fate::Open).then_some(xid);
    (inserted != Fate::Aborted && deleted != Fate::Committed)
        .then(|| (open(inserted, inserter), open(deleted, deleter)))
}

impl Catalog {
    /// Makes rows of the live tuples in `files`, which the mirror holds whole.
    pub(super) fn adopt(
        &mut self,
        files: &[(RelFile, Kind)],
        judge: &mut impl Judge,
    ) -> Result<(), CatalogError> {
        for &(name, kind) in files {
            let unreadable = |problem| CatalogError::File {
                file: name,
                problem,
            };
            self.mirror.get(name).ok_or(unreadable("was not found"))?;
            let file = self.mirror.track(name);
            file.kind = Some(kind);
            if file.torn_page().is_some() {
                return Err(unreadable("has a malformed page"));
            }
            for tuple in file.tuples() {
                let Some((inserter, deleter)) = standing(tuple, judge) else {
                    continue;
                };
                // Nothing is decoded for these transactions, so they need not see their own rows.
                let [inserter, deleter] =
                    [inserter, deleter].map(|xid| xid.map(|xid| Writer { xid, top: xid }));
                let (own, other) = keys(name.database, kind, tuple, self.major)
                    .ok_or(unreadable("has a malformed row"))?;
                let version = |tuple| Version {
                    tuple,
                    inserter,
                    deleter,
                };
                self.versions.add(own, version(Some(tuple.clone())));
                other.inspect(|&key| self.versions.add(key, version(None)));
            }
        }
        Ok(())
    }
}
