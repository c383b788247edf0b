//! Proving that a cluster is the old one upgraded, and reading its catalog as of its start.
//!
//! No file of the new cluster names the old one, but `pg_upgrade` leaves these marks:
//!
//! - `template0` is frozen at the old cluster's next xid, as read from its `pg_control`. If that is
//!   the one in the last checkpoint that waltee has, no transaction came after it.
//! - The WAL starts anew beyond the old, with a checkpoint that has the old cluster's next OID.
//! - Databases, tables and roles keep their OIDs and names, and roles their salted passwords.
//! - The tables' pages are the old cluster's, byte for byte.

use std::collections::BTreeSet;
use std::ops::ControlFlow;

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures_util::future::try_join_all;
use tokio::task::block_in_place;

use super::old_cluster::{OLD_WAL_REMEDY, OldEnd, Witness};
use crate::catalog::{Catalog, RELSEG_SIZE, Rewind, Seed, Seeded, Shortfall, segment_path};
use crate::source::file_server::FileServer;
use crate::source::receiving::received;
use crate::source::seeding::{fill, with_core_permit};
use crate::store::{Follow, Spool};
use crate::upstream::ReplicationSession;
use crate::wal::{
    Action, CheckpointRecord, Lsn, Major, Oid, PAGE_SIZE, Reader, Record, WalLevel, Xid,
    is_first_segment, is_heap_page, line_pointer_index, page_lsn, page_tuples,
};

/// How many segments are looked at in one round trip.
const SEGMENTS_AT_ONCE: usize = 256;
/// More than a segment's header and that of its first record.
const SEGMENT_START: usize = 128;
const GAP_REMEDY: &str =
    "go on with a gap, as the runbook tells under \"Without the old directory\"";

pub struct NewCluster {
    files: FileServer,
    server: String,
    major: Major,
    catalog_version: u32,
    /// The start of its first segment.
    pub wal_start: Lsn,
}

/// The last shutdown checkpoint before the new cluster's first write, and its `wal_level` at that write.
struct Start {
    first: CheckpointRecord,
    checkpoint: CheckpointRecord,
    wal_level: WalLevel,
}

impl NewCluster {
    /// Makes the checks that need none of the new WAL, and finds where that starts.
    pub async fn find(
        files: FileServer,
        session: &ReplicationSession,
        old: &OldEnd,
    ) -> Result<Self> {
        let query = "SELECT catalog_version_no, (SELECT datfrozenxid::text FROM pg_catalog.pg_database \
            WHERE datname = 'template0') FROM pg_catalog.pg_control_system()";
        let (row, server) = (files.query(query, &[]).await?, &session.server);
        let frozen = row.try_get::<_, Option<&str>>(1)?;
        let frozen = Xid(frozen.context("it has no database template0")?.parse()?);
        let next_xid = old.shutdown.next_xid;
        ensure!(
            !next_xid.precedes(frozen),
            "{server} starts with transaction {frozen}, and the WAL that waltee has of the old cluster ends before {next_xid}; if that ran on after this shutdown, {OLD_WAL_REMEDY}, and otherwise correct \"primary\""
        );
        let mut new = Self {
            files,
            server: server.clone(),
            major: session.profile.cluster.major,
            catalog_version: row.try_get::<_, i32>(0)? as u32,
            wal_start: Lsn::ZERO,
        };
        if frozen != next_xid {
            bail!(new.stranger(format!(
                "it starts with transaction {frozen}, and the old cluster went on to {next_xid}"
            )));
        }
        new.wal_start = new.find_wal_start(session, old).await?;
        for witness in &old.witnesses {
            new.check_page(witness, old).await?;
        }
        Ok(new)
    }

    /// Returns the catalog as it was before the first write. The WAL must be coming into `spool`.
    pub async fn seed(&self, spool: &Spool, old: &OldEnd) -> Result<Seeded> {
        let cluster = spool.cluster();
        let start = self.read_start(spool).await?;
        if start.first.next_oid != old.shutdown.next_oid {
            bail!(self.stranger("it does not go on from the old cluster's next OID"));
        }
        ensure!(
            start.wal_level != WalLevel::Minimal,
            "{} was written to at wal_level = minimal, so its WAL lacks rows; {GAP_REMEDY}",
            self.server
        );
        let (from, logical) = (start.checkpoint.redo, start.wal_level == WalLevel::Logical);
        let mut seed = Seed::new(cluster.major, self.catalog_version, from, None);
        let mut wanted = Vec::new();
        loop {
            fill(&self.files, &mut seed, wanted).await?;
            let end = self.files.position().await?;
            received(spool, end).await?;
            let rewind = || {
                let mut rewind = Rewind::new(&seed, start.checkpoint, logical);
                let wal = spool.reader(spool.head().timeline, from, Follow::Flushed);
                let apply = |record: &Record| Ok(ControlFlow::Continue(rewind.apply(record)?));
                wal.scan(Reader::at_record(cluster, from), end, apply)?;
                anyhow::Ok(rewind.finish())
            };
            match with_core_permit(rewind).await? {
                Ok(seeded) => return Ok(seeded),
                Err(Shortfall::Files(paths)) => wanted = paths,
                Err(reason) => bail!(
                    "the catalog of {} cannot be read as it was before the first write: {reason}; {GAP_REMEDY}",
                    self.server
                ),
            }
        }
    }

    /// Goes back through `pg_wal` to the segment that the upgrade wrote.
    async fn find_wal_start(&self, session: &ReplicationSession, old: &OldEnd) -> Result<Lsn> {
        let size = session.profile.cluster.segment_size;
        let name = |start: Lsn| {
            let timeline = session.history.timeline_at(start + (size.bytes() - 1));
            size.file_name(timeline, start)
        };
        let newest = size.floor(Lsn(session.position.0.saturating_sub(1)));
        let starts = (old.position.0..=newest.0).rev();
        let starts: Vec<_> = starts.step_by(size.bytes() as usize).map(Lsn).collect();
        for starts in starts.chunks(SEGMENTS_AT_ONCE) {
            let read = async |&start: &Lsn| {
                let path = format!("pg_wal/{}", name(start));
                self.files.read(&path, 0, SEGMENT_START).await
            };
            let found = try_join_all(starts.iter().map(read)).await?;
            for (&start, bytes) in starts.iter().zip(found) {
                let bytes = bytes.with_context(|| {
                    format!(
                        "{} has removed its WAL before {}, which may hold writes; copy segment {} and those before it from the archive into its pg_wal, or {GAP_REMEDY}",
                        self.server,
                        start + size.bytes(),
                        name(start)
                    )
                })?;
                if is_first_segment(&bytes) {
                    return Ok(start);
                }
            }
        }
        Err(self.stranger("its WAL does not start beyond the old cluster's"))
    }

    /// A page that is gone, or was written to since the upgrade, shows nothing either way.
    async fn check_page(&self, witness: &Witness, old: &OldEnd) -> Result<()> {
        let (major, version) = (self.major, self.catalog_version);
        let path = segment_path(major, version, witness.file, witness.blkno / RELSEG_SIZE);
        let offset = (witness.blkno % RELSEG_SIZE) as usize * PAGE_SIZE;
        let page = self.files.read(&path, offset, PAGE_SIZE).await?;
        let page = page.and_then(|it| <[u8; PAGE_SIZE]>::try_from(it).ok());
        let Some(page) = page.filter(|it| is_heap_page(it) && page_lsn(it) < self.wal_start) else {
            return Ok(());
        };
        let has_tuple = |(offnum, values): &(_, Vec<u8>)| {
            let tuple = || *page_tuples(&page)?.get(line_pointer_index(*offnum)?)?;
            tuple().is_some_and(|it: &[u8]| it.ends_with(values))
        };
        let is_ours = match page_lsn(&page) {
            lsn if lsn == witness.lsn => witness.inserted.as_ref().is_none_or(has_tuple),
            lsn => (witness.lsn..=old.position).contains(&lsn),
        };
        let cause = format!("page {} of {path} is not the old cluster's", witness.blkno);
        is_ours.then_some(()).ok_or_else(|| self.stranger(cause))
    }

    async fn read_start(&self, spool: &Spool) -> Result<Start> {
        let (cluster, end) = (spool.cluster(), self.files.position().await?);
        received(spool, end).await?;
        let (mut checkpoints, mut wal_level) = (Vec::new(), WalLevel::Minimal);
        let note = |record: &Record| {
            let action = match record.is_relevant() {
                true => Action::parse(record, &record.body(cluster.major)?, cluster.major)?,
                false => Action::Other,
            };
            match action {
                Action::LogicalMessage(_) => return Ok(ControlFlow::Break(())),
                _ if record.xid.is_normal() => return Ok(ControlFlow::Break(())),
                Action::Checkpoint(it) if it.shutdown => checkpoints.push(it),
                Action::ParameterChange(level) => wal_level = level,
                _ => {}
            }
            Ok(ControlFlow::Continue(()))
        };
        let wal = spool.reader(spool.head().timeline, self.wal_start, Follow::Flushed);
        block_in_place(|| wal.scan(Reader::at_page(cluster, self.wal_start), end, note))?;
        let (Some(&first), Some(&checkpoint)) = (checkpoints.first(), checkpoints.last()) else {
            bail!(self.stranger("its WAL does not start with a checkpoint"));
        };
        Ok(Start {
            first,
            checkpoint,
            wal_level,
        })
    }

    fn stranger(&self, cause: impl std::fmt::Display) -> anyhow::Error {
        anyhow!(
            "{} is not this source's cluster upgraded, since {cause}; correct \"primary\"",
            self.server
        )
    }
}

/// Fails unless the new catalog has the old one's roles, databases and tables, and no others.
pub fn compare(old: &Catalog, new: &Catalog) -> Result<()> {
    let unread = [old, new].map(Catalog::unreadable_databases).concat();
    let unread: Vec<_> = unread.iter().map(|it| it.oid).collect();
    let [old, new] = [old, new].map(|it| objects(it, &unread));
    match old.symmetric_difference(&new).next() {
        Some((object, _)) => bail!(
            "the primary is not this source's cluster upgraded, since the two differ in {object}; correct \"primary\""
        ),
        None => Ok(()),
    }
}

/// Returns each object's name, and what must be the same of it. The latter may hold a verifier.
fn objects(catalog: &Catalog, unread: &[Oid]) -> BTreeSet<(String, String)> {
    let roles = catalog.directory().roles.into_iter();
    let roles = roles.filter(|it| it.oid >= Oid::FIRST_USER || it.password.is_some());
    let mut objects: BTreeSet<_> = roles
        .map(|it| {
            let facts = format!("{:?}", (it.oid, it.password));
            (format!("role \"{}\"", it.name), facts)
        })
        .collect();
    // `template0` is the one that `initdb` made.
    for database in catalog
        .inventories()
        .iter()
        .filter(|it| it.name != "template0")
    {
        let name = &database.name;
        objects.insert((format!("database \"{name}\""), database.oid.to_string()));
        let tables = database.tables.range(Oid::FIRST_USER..);
        for (oid, table) in tables.filter(|_| !unread.contains(&database.oid)) {
            let (schema, table_name) = &table.name;
            let facts = format!("{:?}", (oid, table.parent, &table.columns));
            objects.insert((format!("table {schema}.{table_name} of \"{name}\""), facts));
        }
    }
    objects
}
