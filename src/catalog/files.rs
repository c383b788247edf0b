//! The files of a server's data directory that a seed has read, and their paths.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::wal::headers::BlockNumber;
use crate::wal::{DatabaseDir, Major, Oid, PAGE_SIZE, RelFile};

pub const GLOBALTABLESPACE_OID: Oid = Oid(1664);
const DEFAULTTABLESPACE_OID: Oid = Oid(1663);
/// The directory of the shared catalogs.
pub const GLOBAL: DatabaseDir = (Oid::INVALID, GLOBALTABLESPACE_OID);
/// A relation goes on in another file after this many pages.
pub const RELSEG_SIZE: u32 = 1 << 17;
const MOST_UNPACKED: usize = 12 << 20;

/// The size of the plain segments of all sources' seeds.
static UNPACKED: AtomicUsize = AtomicUsize::new(0);

pub struct ServerFiles {
    pub major: Major,
    pub catalog_version: u32,
    /// The content by path, or `None` for a file that did not exist.
    others: BTreeMap<String, Option<Vec<u8>>>,
    /// The same for the segments of relations.
    segments: BTreeMap<String, Option<Segment>>,
}

/// Every database has megabytes of catalogs, so beyond [`MOST_UNPACKED`] they are kept compressed.
pub enum Segment {
    Plain(Vec<u8>),
    Packed { size: usize, bytes: Vec<u8> },
}

impl Segment {
    fn new(content: Vec<u8>) -> Self {
        let add = |total| Some(total + content.len()).filter(|&it| it <= MOST_UNPACKED);
        if UNPACKED.fetch_update(Relaxed, Relaxed, add).is_ok() {
            return Self::Plain(content);
        }
        let mut bytes = zstd::bulk::compress(&content, 1).expect("compression in memory");
        bytes.shrink_to_fit();
        let size = content.len();
        Self::Packed { size, bytes }
    }

    fn size(&self) -> usize {
        match self {
            Self::Plain(content) => content.len(),
            Self::Packed { size, .. } => *size,
        }
    }

    pub fn content(&self) -> Cow<'_, [u8]> {
        match self {
            Self::Plain(content) => content.into(),
            Self::Packed { size, bytes } => zstd::bulk::decompress(bytes, *size)
                .expect("this process compressed it")
                .into(),
        }
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        if let Self::Plain(content) = self {
            UNPACKED.fetch_sub(content.len(), Relaxed);
        }
    }
}

impl ServerFiles {
    pub fn new(major: Major, catalog_version: u32) -> Self {
        Self {
            major,
            catalog_version,
            others: BTreeMap::new(),
            segments: BTreeMap::new(),
        }
    }

    pub fn add(&mut self, path: String, content: Option<Vec<u8>>) {
        match parse_segment_path(&path) {
            Some(_) => drop(self.segments.insert(path, content.map(Segment::new))),
            None => drop(self.others.insert(path, content)),
        }
    }

    pub fn has_read(&self, path: &str) -> bool {
        self.others.contains_key(path) || self.segments.contains_key(path)
    }

    /// Returns `None` if the file has not been read, and `Some(None)` if it did not exist. It must be
    /// no relation's.
    pub fn get(&self, path: &str) -> Option<Option<&[u8]>> {
        Some(self.others.get(path)?.as_deref())
    }

    /// Returns the files that are no relation's.
    pub fn others(&self) -> impl Iterator<Item = (&str, Option<&[u8]>)> {
        (self.others.iter()).map(|(path, content)| (path.as_str(), content.as_deref()))
    }

    pub fn segments(&self) -> impl Iterator<Item = (&str, Option<&Segment>)> {
        (self.segments.iter()).map(|(path, segment)| (path.as_str(), segment.as_ref()))
    }

    pub fn database_path(&self, dir: DatabaseDir) -> String {
        database_path(self.major, self.catalog_version, dir)
    }

    /// Returns the first of a relation's segments that is still to be read.
    pub fn unread_segment(&self, file: RelFile) -> Option<String> {
        let size = |path: &String| Some(self.segments.get(path)?.as_ref()?.size());
        let last = (0..)
            .map(|segment| segment_path(self.major, self.catalog_version, file, segment))
            .find(|path| size(path) != Some(RELSEG_SIZE as usize * PAGE_SIZE))?;
        (!self.has_read(&last)).then_some(last)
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
    let is_later_segment = parse_segment_path(path).is_some_and(|(_, first)| first > 0);
    parse_path(path).is_some_and(|(dir, _)| dir != GLOBAL) && !is_later_segment
}

/// Returns the relation of which `path` is a segment, and that segment's first page.
pub fn parse_segment_path(path: &str) -> Option<(RelFile, BlockNumber)> {
    let (dir, name) = parse_path(path)?;
    let (number, segment) = name.split_once('.').unwrap_or((name, "0"));
    let first_page = segment.parse::<u32>().ok()?.checked_mul(RELSEG_SIZE)?;
    Some((RelFile::new(dir, Oid(number.parse().ok()?)), first_page))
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
