//! Seeding the catalog from the raw files of a running server, or of a base backup.
//!
//! The files are read at any time after a checkpoint, torn pages and all. Replaying the WAL from
//! that checkpoint's redo point to any point after the last read makes them consistent, as it
//! does a backup: the first change to each page brings an image of it. Visibility is decided once, at
//! that end. Which files to read shows only from others, so the caller goes in rounds:
//!
//! 1. read each file of [`Seed::wanted`], until it wants none;
//! 2. give [`Seed::redo`] the WAL up to the server's present position;
//! 3. [`Redo::finish`], and on a [`Shortfall`] make up for it and go back to 1.

use rustc_hash::{FxHashMap, FxHashSet};

use super::Catalog;
use super::columns::CatalogRow;
use super::files::{GLOBAL, Segment, ServerFiles, is_dispensable, parse_path, parse_segment_path};
use super::id::CatalogId;
use super::load::catalog_files;
use super::pages::{CatalogPages, UsedRows};
use super::rows::PgDatabase;
use super::status::{CommitLog, RecentXacts, XactStatus, XactStatusSource};
use super::tuple::Tuple;
use crate::wal::{
    Action, CheckpointRecord, ControlFile, HeapRecord, InvalidWal, Lsn, Major, Oid, Record,
    RelFile, RelationMap, WalLevel, XactOp, Xid,
};

const XLOG_CONTROL_FILE: &str = "global/pg_control";
const RELMAPPER_FILENAME: &str = "pg_filenode.map";

/// The files that have been read, and what is known of the checkpoint before them.
pub struct Seed {
    /// The redo point of a checkpoint that was complete before the first file was read.
    pub start: Lsn,
    /// Every transaction before this had ended by then. A shutdown checkpoint does not say so of
    /// the prepared ones.
    pub(super) oldest_running: Option<Xid>,
    pub(super) files: ServerFiles,
    /// The primary may have run without `full_page_writes` since a shutdown checkpoint at `start`.
    /// That record tells only of the run that it ended, such as `pg_upgrade`'s own.
    pub doubts_images: bool,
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
    Undecided(Option<Xid>),
    /// Only a later checkpoint can help.
    #[error("{0}")]
    Unusable(String),
}

impl Seed {
    pub fn new(
        major: Major,
        catalog_version: u32,
        start: Lsn,
        oldest_running: Option<Xid>,
    ) -> Self {
        Self {
            start,
            oldest_running,
            files: ServerFiles::new(major, catalog_version),
            doubts_images: false,
        }
    }

    /// Returns the files that those read so far point to.
    pub fn wanted(&self) -> Vec<String> {
        let (_, mut paths) = self.load(Depth::Locations).find_files(|_, _, _| true);
        paths.push(XLOG_CONTROL_FILE.into());
        paths.retain(|path| !self.files.has_read(path));
        paths.sort();
        paths.dedup();
        paths
    }

    pub fn add(&mut self, path: String, content: Option<Vec<u8>>) {
        self.files.add(path, content);
    }

    /// Whether a file that cannot be read may be added as missing, which leaves out its database.
    pub fn can_spare(path: &str) -> bool {
        is_dispensable(path)
    }

    pub fn redo(&self) -> Redo<'_> {
        self.load(Depth::Everything)
    }

    fn load(&self, depth: Depth) -> Redo<'_> {
        let map = |(path, content): (&str, Option<&[u8]>)| {
            let (dir, _) = parse_path(path).filter(|it| it.1 == RELMAPPER_FILENAME)?;
            Some((dir.0, RelationMap::parse(content?)?))
        };
        let mut redo = Redo {
            seed: self,
            pages: CatalogPages::default(),
            absent: FxHashSet::default(),
            maps: self.files.others().filter_map(map).collect(),
            recent: RecentXacts::default(),
            checkpoint: None,
            horizon: None,
            newest_xid: None,
            unusable: None,
            images_are_forced: false,
            // Recordings that lack the file were all made at `logical`.
            logical: (self.files.get(XLOG_CONTROL_FILE).flatten())
                .and_then(ControlFile::parse)
                .is_none_or(|it| it.wal_level == WalLevel::Logical),
        };
        for (path, segment) in self.files.segments() {
            redo.load(path, segment, depth);
        }
        redo
    }
}

/// Which of a seed's files to take apart.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Depth {
    /// Those that lead to others: the relation maps, `pg_class` and `pg_database`.
    Locations,
    Everything,
}

/// The replay of the WAL over a seed's files.
pub struct Redo<'a> {
    seed: &'a Seed,
    pub(super) pages: CatalogPages,
    /// Files that did not exist when they were read, and that the WAL has not created.
    absent: FxHashSet<RelFile>,
    maps: FxHashMap<Oid, RelationMap>,
    pub(super) recent: RecentXacts,
    pub(super) checkpoint: Option<CheckpointRecord>,
    /// Every transaction before this has ended.
    pub(super) horizon: Option<Xid>,
    newest_xid: Option<Xid>,
    unusable: Option<String>,
    /// A primary logs page images during a backup, whatever `full_page_writes` says.
    pub images_are_forced: bool,
    /// Whether `wal_level` is `logical`.
    pub(super) logical: bool,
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
        let major = self.seed.files.major;
        let body = record.body(major)?;
        let action = Action::parse(record, &body, major)?;
        let mut problem = self.pages.store_images(&body, major).err();
        if let Some(rows) = HeapRecord::parse(record, &body, major)? {
            problem = problem.or(self.pages.redo(&rows, &body, record.xid, major).err());
        }
        match &action {
            Action::Xact(xact) if xact.op != XactOp::Prepare => {
                let committed = xact.op == XactOp::Commit;
                xact.xids().for_each(|xid| self.recent.end(xid, committed));
            }
            Action::SmgrCreate(file) => {
                self.absent.remove(file);
                self.pages.truncate(*file, 0);
            }
            Action::SmgrTruncate(file, blkno) => self.pages.truncate(*file, *blkno),
            Action::RelmapUpdate { db_id, map } => _ = self.maps.insert(*db_id, map.clone()),
            Action::MultixactCreateId { mid, updater } => {
                self.recent.updaters.extend(updater.map(|xid| (*mid, xid)))
            }
            Action::RunningXacts { oldest_running_xid } => {
                advance(&mut self.horizon, *oldest_running_xid)
            }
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
                    .oldest_active_xid
                    .or(at_start)
                    .inspect(|&xid| advance(&mut self.horizon, xid));
                let is_restart = checkpoint.shutdown && checkpoint.redo == self.seed.start;
                let has_images = checkpoint.full_page_writes
                    || self.images_are_forced
                    || is_restart && !self.seed.doubts_images;
                problem = problem.or((!has_images).then_some(NO_IMAGES));
            }
            Action::ParameterChange(wal_level) => self.logical = *wal_level == WalLevel::Logical,
            // It was off before this record, or is after it.
            Action::FpwChange if !self.images_are_forced => problem = Some(NO_IMAGES),
            // The WAL holds none of the copy's pages, and the files may show any moment of it.
            Action::DbaseCreateFileCopy { .. } => problem = Some("a database was copied or moved"),
            _ => {}
        }
        if let (Some(problem), None) = (problem, &self.unusable) {
            self.unusable = Some(format!("at {}, {problem}", record.lsn));
        }
        Ok(action)
    }

    /// Decides which rows are live. The replay may go on after a [`Shortfall::Undecided`].
    pub fn finish(&self) -> Result<Seeded, Shortfall> {
        if let Some(problem) = &self.unusable {
            return Err(Shortfall::Unusable(problem.clone()));
        }
        let (Some(checkpoint), Some(horizon)) = (self.checkpoint, self.horizon) else {
            return Err(Shortfall::Undecided(None));
        };
        let mut commit_log = CommitLog::new(&self.seed.files, &self.recent, horizon);
        let mut undecided = None;
        let (files, mut unread) = self.find_files(|tuple, catalog, transient| {
            let writers = commit_log.open_writers(tuple);
            if transient || catalog == CatalogId::Database {
                let open = writers.and_then(|(inserter, deleter)| inserter.or(deleter));
                undecided = undecided.or(open);
            }
            writers.is_some_and(|(inserter, _)| inserter.is_none())
        });

        let mut next_xid = Some(checkpoint.next_xid);
        self.newest_xid
            .inspect(|xid| advance(&mut next_xid, Xid(xid.0.wrapping_add(1))));
        let assigned = std::iter::successors(Some(horizon), |xid| Some(Xid(xid.0.wrapping_add(1))));
        let open = assigned
            .take_while(|xid| next_xid.is_some_and(|next| xid.precedes(next)))
            .filter(|&xid| xid.is_normal() && commit_log.look_up(xid) == XactStatus::InProgress)
            .collect();

        let mut catalog = Catalog::empty(self.seed.files.major, self.logical, self.pages.clone());
        catalog
            .pages
            .retain(|name, _| !self.absent.contains(&name) && files.iter().any(|it| it.0 == name));
        let loaded = catalog.load_databases(&files, &mut commit_log);
        catalog
            .pages
            .tuples()
            .for_each(|it| commit_log.note_hints(it));
        unread.extend(commit_log.unread);
        let (unread, in_vain): (Vec<_>, Vec<_>) = unread
            .into_iter()
            .partition(|path| !self.seed.files.has_read(path));
        if !unread.is_empty() {
            return Err(Shortfall::Files(unread));
        } else if undecided.is_some() {
            return Err(Shortfall::Undecided(undecided));
        }
        // A database that lacks its relation map is left out.
        let (maps, essential): (Vec<_>, Vec<_>) = in_vain.iter().partition(|it| is_dispensable(it));
        if let Some(path) = commit_log.deficient.as_ref().or(essential.first().copied()) {
            return Err(Shortfall::Unusable(format!(
                "{path} is missing or cut short"
            )));
        }
        let left_out = loaded.map_err(|error| Shortfall::Unusable(error.to_string()))?;
        let maps = maps
            .iter()
            .map(|path| format!("{path} is missing or damaged"));
        for cause in maps.chain(left_out.iter().map(ToString::to_string)) {
            tracing::warn!("{cause}, so that database cannot be decoded");
        }
        catalog.aborted = commit_log.aborted;
        Ok(Seeded {
            catalog,
            open,
            redo: self.seed.start,
        })
    }

    fn load(&mut self, path: &str, segment: Option<&Segment>, depth: Depth) -> Option<()> {
        let (file, first_page) = parse_segment_path(path)?;
        let mapped = self.maps.get(&file.db_oid).and_then(|map| {
            let mut catalogs = CatalogId::all();
            Some(
                catalogs
                    .find(|it| map.filenumber(it.1) == Some(file.rel_number))?
                    .0,
            )
        });
        let locates_others = matches!(mapped, Some(CatalogId::Class | CatalogId::Database));
        if depth == Depth::Locations && !locates_others {
            return None;
        }
        if segment.is_none() && first_page == 0 {
            self.absent.insert(file);
        }
        let content = segment.map(Segment::content).unwrap_or_default();
        let used = UsedRows::of(mapped, self.seed.files.major);
        self.pages.track(file).load(first_page, &content, used);
        Some(())
    }

    /// Finds the catalogs' files through the rows of `pg_database` and `pg_class` that `counts`
    /// accepts, which is told whether a row is a rewrite's. It also returns the paths still unread.
    fn find_files(
        &self,
        mut counts: impl FnMut(&Tuple, CatalogId, bool) -> bool,
    ) -> (Vec<(RelFile, CatalogId)>, Vec<String>) {
        let server = &self.seed.files;
        let (mut files, mut unread, mut dirs) = (Vec::new(), Vec::new(), vec![GLOBAL]);
        while let Some(dir) = dirs.pop() {
            let Some(map) = self.maps.get(&dir.0) else {
                unread.push(format!(
                    "{}/{RELMAPPER_FILENAME}",
                    server.database_path(dir)
                ));
                continue;
            };
            let found = catalog_files(dir, map, &self.pages, server.major, |tuple, row| {
                counts(tuple, CatalogId::Class, row.relrewrite != Oid::INVALID)
            });
            let pg_database = (found.iter())
                .filter(|it| it.1 == CatalogId::Database && dir == GLOBAL)
                .filter_map(|it| self.pages.get(it.0));
            for tuple in pg_database.flat_map(|it| it.tuples()) {
                let row = PgDatabase::parse(tuple, server.major)
                    .filter(|row| counts(tuple, CatalogId::Database, false) && !row.is_invalid());
                let dir = row.map(|row| (row.oid, row.dattablespace));
                dirs.extend(dir.filter(|dir| !dirs.contains(dir)));
            }
            files.extend(found);
        }
        unread.extend(files.iter().filter_map(|it| server.unread_segment(it.0)));
        (files, unread)
    }
}

pub(super) const NO_IMAGES: &str =
    "full_page_writes is off, so pages that were read torn cannot be repaired";

fn advance(newest: &mut Option<Xid>, xid: Xid) {
    if newest.is_none_or(|newest| newest.precedes(xid)) {
        *newest = Some(xid);
    }
}
