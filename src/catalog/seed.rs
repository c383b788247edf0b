//! Seeding the catalog from the raw files of a running server, or of a base backup.
//!
//! The files are read at any time after a checkpoint, torn pages and all. Replaying the WAL from
//! that checkpoint's redo point to any point after the last read makes them consistent, as it
//! does a backup: the first change to each page brings an image of it. Rows are judged once, at
//! that end. Which files to read shows only from others, so the caller goes in rounds:
//!
//! 1. read each file of [`Seed::wanted`], until it wants none;
//! 2. give [`Seed::redo`] the WAL up to the server's present position;
//! 3. [`Redo::finish`], and on a [`Shortfall`] make up for it and go back to 1.

use std::collections::BTreeMap;

use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::adopt::{Fate, Place, standing};
use super::columns::CatalogRow;
use super::kind::Kind;
use super::mirror::{GLOBAL, Mirror};
use super::status::{Recent, SeedJudge};
use super::tuple::Tuple;
use super::{Catalog, shared_rows};
use crate::wal::{
    Action, Checkpoint, ControlFile, HeapRecord, InvalidWal, Lsn, Major, Oid, PAGE_SIZE, Record,
    RelFile, RelationMap, Verdict, Xid,
};

const DEFAULT_TABLESPACE: Oid = Oid(1663);
const CONTROL_FILE: &str = "global/pg_control";
const RELATION_MAP: &str = "pg_filenode.map";
/// A relation goes on in another file after this many pages.
const PAGES_PER_FILE: u32 = 1 << 17;

/// The files that have been read, and what is known of the checkpoint before them.
#[derive(Serialize, Deserialize)]
pub struct Seed {
    major: Major,
    catalog_version: u32,
    /// The redo point of a checkpoint that was complete before the first file was read.
    pub start: Lsn,
    /// Every transaction before this had ended by then. A shutdown checkpoint does not say so of
    /// the prepared ones.
    oldest_running: Option<Xid>,
    /// By their paths in the data directory. `None` for one that did not exist.
    files: BTreeMap<String, Option<ByteBuf>>,
}

/// A catalog that stands at the end of the WAL that was replayed.
pub struct Seeded {
    pub catalog: Catalog,
    /// The transactions and subtransactions that are open there. Their changes so far are lost
    /// to decoding, so it must not emit anything before they have ended.
    pub open: FxHashSet<Xid>,
    /// The redo point that the WAL was replayed from.
    pub redo: Lsn,
}

/// Why a seed cannot end here.
#[derive(Debug, thiserror::Error)]
pub enum Shortfall {
    /// These must be read.
    #[error("the seed lacks {}", .0.join(", "))]
    Files(Vec<String>),
    /// A later end will do: one after this transaction's, or else after the checkpoint's record.
    #[error("{}", match .0 {
        Some(xid) => format!(
            "transaction {xid} is rewriting a catalog, or creating, altering or dropping a database"
        ),
        None => "the checkpoint's record has not come".into(),
    })]
    Unsettled(Option<Xid>),
    /// Only a later checkpoint can help.
    #[error("{0}")]
    Spoiled(String),
}

impl Seed {
    pub fn new(
        major: Major,
        catalog_version: u32,
        start: Lsn,
        oldest_running: Option<Xid>,
    ) -> Self {
        let files = BTreeMap::new();
        Self {
            major,
            catalog_version,
            start,
            oldest_running,
            files,
        }
    }

    /// The files that those read so far point to.
    pub fn wanted(&self) -> Vec<String> {
        let (_, mut paths) = self.load(Depth::Signposts).survey(|_, _, _| true);
        paths.push(CONTROL_FILE.into());
        paths.retain(|path| self.file(path).is_none());
        paths.sort();
        paths.dedup();
        paths
    }

    pub fn add(&mut self, path: String, content: Option<Vec<u8>>) {
        self.files.insert(path, content.map(ByteBuf::from));
    }

    pub fn redo(&self) -> Redo<'_> {
        self.load(Depth::Everything)
    }

    fn load(&self, depth: Depth) -> Redo<'_> {
        let mut redo = Redo {
            seed: self,
            mirror: Mirror::default(),
            absent: FxHashSet::default(),
            maps: FxHashMap::default(),
            recent: Recent::default(),
            checkpoint: None,
            horizon: None,
            newest_xid: None,
            spoiled: None,
            images_are_forced: false,
            // Recordings that lack the file were all made at `logical`.
            logical: self
                .file(CONTROL_FILE)
                .flatten()
                .and_then(ControlFile::parse)
                .is_none_or(|it| it.logical),
        };
        // A directory's relation map sorts after the files that it names.
        for (path, content) in self.files.iter().rev() {
            redo.load(path, content.as_ref().map(|bytes| &bytes[..]), depth);
        }
        redo
    }

    /// `None` if the file has not been read, and `Some(None)` if it did not exist.
    pub(super) fn file(&self, path: &str) -> Option<Option<&[u8]>> {
        Some(self.files.get(path)?.as_ref().map(|bytes| &bytes[..]))
    }

    fn directory(&self, database: Oid, tablespace: Oid) -> String {
        let (major, version) = (self.major, self.catalog_version);
        match tablespace {
            GLOBAL => "global".into(),
            DEFAULT_TABLESPACE => format!("base/{database}"),
            _ => format!("pg_tblspc/{tablespace}/PG_{major}_{version}/{database}"),
        }
    }

    /// The first of a relation's files that is still to be read.
    fn unread(&self, file: RelFile) -> Option<String> {
        let first = format!(
            "{}/{}",
            self.directory(file.database, file.tablespace),
            file.number
        );
        let is_full = |path: &String| {
            self.file(path)
                .flatten()
                .is_some_and(|it| it.len() == PAGES_PER_FILE as usize * PAGE_SIZE)
        };
        let later = (1..).map(|part| format!("{first}.{part}"));
        let last = std::iter::once(first.clone())
            .chain(later)
            .find(|path| !is_full(path))?;
        self.file(&last).is_none().then_some(last)
    }
}

/// Which of a seed's files to take apart.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Depth {
    /// Those that lead to others: the relation maps, `pg_class` and `pg_database`.
    Signposts,
    Everything,
}

/// The database, tablespace and name in a path that [`Seed::directory`] began.
fn parse_path(path: &str) -> Option<(Oid, Oid, &str)> {
    let oid = |digits: &str| digits.parse().ok().map(Oid);
    match path.split('/').collect::<Vec<_>>()[..] {
        ["global", name] => Some((Oid::INVALID, GLOBAL, name)),
        ["base", database, name] => Some((oid(database)?, DEFAULT_TABLESPACE, name)),
        ["pg_tblspc", tablespace, _, database, name] => {
            Some((oid(database)?, oid(tablespace)?, name))
        }
        _ => None,
    }
}

/// The replay of the WAL over a seed's files.
pub struct Redo<'a> {
    seed: &'a Seed,
    mirror: Mirror,
    /// Files that did not exist when they were read, and that the WAL has not created.
    absent: FxHashSet<RelFile>,
    maps: FxHashMap<Oid, RelationMap>,
    recent: Recent,
    checkpoint: Option<Checkpoint>,
    /// Every transaction before this has ended.
    horizon: Option<Xid>,
    newest_xid: Option<Xid>,
    spoiled: Option<String>,
    /// A primary logs page images during a backup, whatever `full_page_writes` says.
    pub images_are_forced: bool,
    /// Whether `wal_level` is `logical`.
    logical: bool,
}

impl Redo<'_> {
    /// Takes each record from [`Seed::start`] on, and tells what it was.
    pub fn apply<'r>(&mut self, record: &Record<'r>) -> Result<Action<'r>, InvalidWal> {
        if record.xid.is_normal() {
            advance(&mut self.newest_xid, record.xid);
        }
        if !record.is_relevant() {
            return Ok(Action::Other);
        }
        let major = self.seed.major;
        let body = record.body(major)?;
        let action = Action::parse(record, &body, major)?;
        let mut problem = self.mirror.take_images(&body).err();
        if let Some(rows) = HeapRecord::parse(record, &body, major)? {
            problem = problem.or(self.mirror.redo(&rows, &body, record.xid, major).err());
        }
        match &action {
            Action::End(ending) if ending.verdict != Verdict::Prepare => {
                let committed = ending.verdict == Verdict::Commit;
                ending
                    .xids()
                    .for_each(|xid| self.recent.end(xid, committed));
            }
            Action::CreateFile(file) => {
                self.absent.remove(file);
                self.mirror.shorten(*file, 0);
            }
            Action::ShortenFile(file, pages) => self.mirror.shorten(*file, *pages),
            Action::MapRelations { database, map } => {
                drop(self.maps.insert(*database, map.clone()))
            }
            Action::CreateMultixact {
                id,
                updater: Some(xid),
            } => drop(self.recent.updaters.insert(*id, *xid)),
            Action::OldestRunning(xid) => advance(&mut self.horizon, *xid),
            Action::Checkpoint(checkpoint) => {
                self.checkpoint = Some(*checkpoint);
                let prepared = self
                    .seed
                    .oldest_running
                    .filter(|xid| xid.precedes(checkpoint.next_xid));
                // A later shutdown may have found more prepared than the seed knows of.
                let at_start = (checkpoint.redo == self.seed.start)
                    .then(|| prepared.unwrap_or(checkpoint.next_xid));
                checkpoint
                    .oldest_running
                    .or(at_start)
                    .inspect(|&xid| advance(&mut self.horizon, xid));
                let has_images = checkpoint.full_page_writes || self.images_are_forced;
                problem = problem.or((!has_images).then_some(NO_IMAGES));
            }
            Action::WalLevel { logical } => self.logical = *logical,
            Action::FullPageWrites(false) if !self.images_are_forced => problem = Some(NO_IMAGES),
            // The WAL holds none of the copy's pages, and the files may show any moment of it.
            Action::CopyDatabase { .. } => problem = Some("a database was copied or moved"),
            _ => {}
        }
        if let (Some(problem), None) = (problem, &self.spoiled) {
            self.spoiled = Some(format!("at {}, {problem}", record.lsn));
        }
        Ok(action)
    }

    /// Judges the rows. The replay may go on after a [`Shortfall::Unsettled`].
    pub fn finish(&self) -> Result<Seeded, Shortfall> {
        if let Some(problem) = &self.spoiled {
            return Err(Shortfall::Spoiled(problem.clone()));
        }
        let (Some(checkpoint), Some(horizon)) = (self.checkpoint, self.horizon) else {
            return Err(Shortfall::Unsettled(None));
        };
        let mut judge = SeedJudge::new(self.seed, &self.recent, horizon);
        let mut unsettled = None;
        let (files, mut unread) = self.survey(|tuple, kind, transient| {
            let standing = standing(tuple, &mut judge);
            if transient || kind == Kind::Database {
                let open = standing.and_then(|(inserter, deleter)| inserter.or(deleter));
                unsettled = unsettled.or(open);
            }
            standing.is_some_and(|(inserter, _)| inserter.is_none())
        });

        let mut next_xid = Some(checkpoint.next_xid);
        self.newest_xid
            .inspect(|xid| advance(&mut next_xid, Xid(xid.0.wrapping_add(1))));
        let assigned = std::iter::successors(Some(horizon), |xid| Some(Xid(xid.0.wrapping_add(1))));
        let open = assigned
            .take_while(|xid| next_xid.is_some_and(|next| xid.precedes(next)))
            .filter(|&xid| xid.is_normal() && judge.look_up(xid) == Fate::Open)
            .collect();

        let mut catalog = Catalog::empty(self.seed.major, self.logical, self.mirror.clone());
        catalog
            .mirror
            .retain(|name, _| !self.absent.contains(&name) && files.iter().any(|it| it.0 == name));
        let adopted = catalog.adopt(&files, &mut judge);
        catalog.mirror.tuples().for_each(|it| judge.note_hints(it));
        unread.extend(judge.unread);
        let (unread, in_vain): (Vec<_>, Vec<_>) = unread
            .into_iter()
            .partition(|path| self.seed.file(path).is_none());
        if !unread.is_empty() {
            return Err(Shortfall::Files(unread));
        } else if unsettled.is_some() {
            return Err(Shortfall::Unsettled(unsettled));
        } else if let Some(path) = judge.deficient.as_ref().or(in_vain.first()) {
            return Err(Shortfall::Spoiled(format!(
                "{path} is missing or cut short"
            )));
        }
        adopted.map_err(|error| Shortfall::Spoiled(error.to_string()))?;
        catalog.past = judge.past;
        Ok(Seeded {
            catalog,
            open,
            redo: self.seed.start,
        })
    }

    fn load(&mut self, path: &str, content: Option<&[u8]>, depth: Depth) -> Option<()> {
        let (database, tablespace, name) = parse_path(path)?;
        if name == RELATION_MAP {
            self.maps.insert(database, RelationMap::parse(content?)?);
            return Some(());
        }
        let (number, part) = name.split_once('.').unwrap_or((name, "0"));
        let file = RelFile {
            tablespace,
            database,
            number: Oid(number.parse().ok()?),
        };
        let is_signpost = |map: &RelationMap| {
            let mut signposts =
                Kind::all().filter(|it| matches!(it.0, Kind::Class | Kind::Database));
            signposts.any(|(_, oid)| map.file_of(oid) == Some(file.number))
        };
        if depth == Depth::Signposts && !self.maps.get(&database).is_some_and(is_signpost) {
            return None;
        }
        let first_page = part.parse::<u32>().ok()?.checked_mul(PAGES_PER_FILE)?;
        if content.is_none() && first_page == 0 {
            self.absent.insert(file);
        }
        self.mirror
            .track(file)
            .load(first_page, content.unwrap_or_default());
        Some(())
    }

    /// Finds the catalogs' files through the rows of `pg_database` and `pg_class` that `counts`
    /// accepts, which is told whether a row is a rewrite's. Also gives the paths still unread.
    fn survey(
        &self,
        mut counts: impl FnMut(&Tuple, Kind, bool) -> bool,
    ) -> (Vec<(RelFile, Kind)>, Vec<String>) {
        let major = self.seed.major;
        let (mut files, mut unread) = (Vec::new(), Vec::new());
        let mut places = vec![(Oid::INVALID, GLOBAL)];
        while let Some((database, tablespace)) = places.pop() {
            let Some(map) = self.maps.get(&database) else {
                unread.push(format!(
                    "{}/{RELATION_MAP}",
                    self.seed.directory(database, tablespace)
                ));
                continue;
            };
            let place = Place {
                database,
                tablespace,
                map,
            };
            let found = place.catalog_files(&self.mirror, major, |tuple, row| {
                counts(tuple, Kind::Class, row.rewrites.is_some())
            });
            let databases = found
                .iter()
                .filter(|it| it.1 == Kind::Database && database == Oid::INVALID);
            for tuple in databases
                .filter_map(|it| self.mirror.get(it.0))
                .flat_map(|it| it.tuples())
            {
                let row = shared_rows::Database::parse(tuple, major)
                    .filter(|_| counts(tuple, Kind::Database, false));
                let place = row
                    .filter(|row| !row.invalid)
                    .map(|row| (row.oid, row.tablespace));
                places.extend(place.filter(|place| !places.contains(place)));
            }
            files.extend(found);
        }
        unread.extend(files.iter().filter_map(|it| self.seed.unread(it.0)));
        (files, unread)
    }
}

const NO_IMAGES: &str = "full_page_writes is off, so pages that were read torn cannot be repaired";

fn advance(newest: &mut Option<Xid>, xid: Xid) {
    if newest.is_none_or(|newest| newest.precedes(xid)) {
        *newest = Some(xid);
    }
}
