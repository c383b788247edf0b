//! The files of a server's data directory that a seed has read, and their paths.

use std::collections::BTreeMap;

use crate::wal::{DatabaseDir, Major, Oid, PAGE_SIZE, RelFile};

pub const GLOBALTABLESPACE_OID: Oid = Oid(1664);
const DEFAULTTABLESPACE_OID: Oid = Oid(1663);
/// The directory of the shared catalogs.
pub const GLOBAL: DatabaseDir = (Oid::INVALID, GLOBALTABLESPACE_OID);
/// A relation goes on in another file after this many pages.
pub const RELSEG_SIZE: u32 = 1 << 17;

pub struct ServerFiles {
    pub major: Major,
    pub catalog_version: u32,
    /// The content by path, or `None` for a file that did not exist.
    pub by_path: BTreeMap<String, Option<Vec<u8>>>,
}

impl ServerFiles {
    /// Returns `None` if the file has not been read, and `Some(None)` if it did not exist.
    pub fn get(&self, path: &str) -> Option<Option<&[u8]>> {
        Some(self.by_path.get(path)?.as_deref())
    }

    pub fn database_path(&self, dir: DatabaseDir) -> String {
        database_path(self.major, self.catalog_version, dir)
    }

    /// Returns the first of a relation's segments that is still to be read.
    pub fn unread_segment(&self, file: RelFile) -> Option<String> {
        let size = |path: &String| self.get(path).flatten().map(<[u8]>::len);
        let last = (0..)
            .map(|segment| segment_path(self.major, self.catalog_version, file, segment))
            .find(|path| size(path) != Some(RELSEG_SIZE as usize * PAGE_SIZE))?;
        self.get(&last).is_none().then_some(last)
    }
}

/// `GetDatabasePath`.
fn database_path(major: Major, version: u32, (database, tablespace): DatabaseDir) -> String {
    match tablespace {
        GLOBALTABLESPACE_OID => "global".into(),
        DEFAULTTABLESPACE_OID => format!("base/{database}"),
        _ => format!("pg_tblspc/{tablespace}/PG_{major}_{version}/{database}"),
    }
}

/// `_mdfd_segpath`, for a relation's main fork.
pub fn segment_path(major: Major, catalog_version: u32, file: RelFile, segment: u32) -> String {
    let (dir, number) = (
        database_path(major, catalog_version, file.dir()),
        file.rel_number,
    );
    match segment {
        0 => format!("{dir}/{number}"),
        _ => format!("{dir}/{number}.{segment}"),
    }
}

/// Whether a seed can go without the file, at the cost of one database. A later segment cannot be
/// missed, since that would pass for the end of its relation.
pub fn is_dispensable(path: &str) -> bool {
    let is_later_segment = path
        .rsplit_once('.')
        .is_some_and(|it| it.1.parse::<u32>().is_ok());
    parse_path(path).is_some_and(|(dir, _)| dir != GLOBAL) && !is_later_segment
}

/// Splits a path into the directory of [`ServerFiles::database_path`] and a name.
pub fn parse_path(path: &str) -> Option<(DatabaseDir, &str)> {
    let oid = |digits: &str| digits.parse().ok().map(Oid);
    match path.split('/').collect::<Vec<_>>()[..] {
        ["global", name] => Some((GLOBAL, name)),
        ["base", database, name] => Some(((oid(database)?, DEFAULTTABLESPACE_OID), name)),
        ["pg_tblspc", tablespace, _, database, name] => {
            Some(((oid(database)?, oid(tablespace)?), name))
        }
        _ => None,
    }
}
