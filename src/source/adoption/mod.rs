//! `waltee adopt`: carrying a source across `pg_upgrade`, and back.
//!
//! The source does not run meanwhile. Its next directory has the new cluster's WAL, a checkpoint
//! at that cluster's start, and the slots on the new timeline. All else is the old directory's,
//! so the change log simply goes on. Until [`Staging::replace`], a refusal or a crash leaves the
//! source as it was.

mod new_cluster;
mod old_cluster;
mod undo;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;
use tokio::task::{block_in_place, spawn_blocking};
use tokio_util::sync::CancellationToken;

use self::new_cluster::NewCluster;
use self::old_cluster::OldEnd;
pub use self::undo::discard_previous;
use super::decoding::Decoding;
use super::file_server::FileServer;
use super::receiving::while_receiving;
use crate::config::SourceConfig;
use crate::store::{
    Ancestry, Failover, FormerCluster, PairRole, Pairing, Slot, SlotName, SourceDir, Spool,
    Staging, disk,
};
use crate::upstream::{Persistency, Preflight, Primary, Replaced, ReplicationSession};
use crate::wal::Major;

/// What an operator asks of `waltee adopt`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum AdoptRequest {
    /// With a directory, WAL that waltee lacks of the old cluster is taken from there.
    Adopt(Option<PathBuf>),
    Undo,
}

/// One adoption, of a source that does not run.
struct Adoption {
    config: SourceConfig,
    dir: SourceDir,
    stop: CancellationToken,
}

impl AdoptRequest {
    /// Returns the report if there is nothing to do, and fails if nothing can be done. It only
    /// reads, so the source need not be stopped to find that out.
    pub async fn survey(&self, config: &SourceConfig, dir: &SourceDir) -> Result<Option<String>> {
        ensure!(
            config.spare_of.is_none(),
            "this is a spare; run the command on its first, which it then follows by itself"
        );
        let is_replaced = Pairing::load(dir)?.is_some_and(|it| it.role == PairRole::Replaced);
        ensure!(!is_replaced, Replaced);
        ensure!(
            dir.holds_source(),
            "{} holds nothing to carry over; start waltee, and get each target going with waltee target skip",
            dir.path().display()
        );
        let (stored, ancestry) = (Spool::cluster_of(&dir.wal())?, Ancestry::load(dir)?);
        let on = format!(
            "on cluster {} (PostgreSQL {})",
            stored.system_id, stored.major
        );
        let Self::Adopt(_) = self else {
            let is_undone = ancestry.0.last().is_some_and(|it| it.is_taken_back);
            if !is_undone {
                undo::require_possible(dir, &ancestry)?;
            }
            return Ok(is_undone.then(|| format!("it is back {on} already")));
        };
        let session = ReplicationSession::open(&config.primary, |_| Ok(())).await?;
        let (found, server) = (session.profile.cluster, session.server.clone());
        session.close().await;
        if found == stored {
            ensure!(
                ancestry.just_upgraded_from().is_some(),
                "{server} is still the cluster that waltee has, {}; upgrade it first, or point \"primary\" at the upgraded one and reload",
                found.system_id
            );
            return Ok(Some(format!("it is {on} already")));
        }
        ensure!(
            !stored.major.succeeds(found.major) && found.segment_size == stored.segment_size,
            "{server} (PostgreSQL {}) is no upgrade of the cluster that waltee has (PostgreSQL {}); correct \"primary\"",
            found.major,
            stored.major
        );
        ensure!(
            found.major.is_decoded() && stored.major.is_decoded(),
            "this waltee decodes PostgreSQL {}, and cannot go from {} to {}; upgrade waltee",
            Major::decoded_range(),
            stored.major,
            found.major
        );
        Ok(None)
    }

    /// Carries the request out on a source that does not run, and returns the report.
    pub async fn run(
        self,
        config: SourceConfig,
        dir: SourceDir,
        stop: CancellationToken,
    ) -> Result<String> {
        let (runtime, span) = (Handle::current(), tracing::Span::current());
        // A catalog stays on the thread that made it.
        let work = move || {
            let _span = span.enter();
            dir.recover()?;
            let adoption = Adoption { config, dir, stop };
            let work = async {
                match (self.survey(&adoption.config, &adoption.dir).await?, &self) {
                    (Some(done), _) => Ok(done),
                    (None, Self::Adopt(old_wal)) => adoption.adopt(old_wal.as_ref()).await,
                    (None, Self::Undo) => adoption.undo().await,
                }
            };
            let outcome = runtime.block_on(adoption.stop.run_until_cancelled(work));
            outcome.context("it was interrupted; run it again")?
        };
        spawn_blocking(work).await?
    }
}

impl Adoption {
    async fn adopt(&self, old_wal: Option<&PathBuf>) -> Result<String> {
        let Self { config, dir, stop } = self;
        let old_spool = block_in_place(|| Spool::open(&dir.wal()))?;
        if let Some(old_wal) = old_wal {
            disk::list(old_wal)?;
            old_spool.import(old_wal, stop).await?;
        }
        let old_end = block_in_place(|| OldEnd::read(&old_spool))?;
        let mut preflight = Preflight::run(&config.primary, config.slot.as_str()).await?;
        let files = FileServer(config.primary.sql(None).await?);
        let new = NewCluster::find(files, &preflight.session, &old_end).await?;

        let (slot, session) = (config.slot.as_str(), &mut preflight.session);
        let created = session.create_slot(slot, Persistency::Persistent).await?;
        let carried = self.carry(&old_spool, &old_end, &new, session).await;
        if carried.is_err() && created && !dir.beside("ready").path().exists() {
            let dropped = session.drop_slot(slot).await;
            dropped
                .unwrap_or_else(|error| tracing::warn!("cannot drop slot \"{slot}\": {error:#}"));
        }
        preflight.session.close().await;
        carried
    }

    /// Builds the next directory, and puts it in place.
    async fn carry(
        &self,
        old_spool: &Spool,
        old_end: &OldEnd,
        new: &NewCluster,
        session: &ReplicationSession,
    ) -> Result<String> {
        let Self { config, dir, stop } = self;
        let old = Decoding::of_stopped(config, dir, old_spool, stop)?;
        let (old_state, mut log) = block_in_place(|| old.finish())?;
        let (end, mark) = (old_state.position(), log.sync()?);
        ensure!(
            end == old_end.position,
            "the old cluster's WAL can be decoded only up to {end}, and ends at {}; run waltee, and see what status says",
            old_end.position
        );

        let (next, profile) = (Staging::new(dir, "next")?, &session.profile);
        let spool = Spool::create(
            &next.wal(),
            profile.cluster,
            &session.history,
            new.wal_start,
        )?;
        let primary = Primary::new(config.primary.clone(), spool.clone(), profile.clone());
        let seeding = new.seed(&spool, old_end);
        let seeded = while_receiving(&primary, &spool, &config.slot, stop, seeding).await?;
        new_cluster::compare(old_state.catalog(), &seeded.catalog)?;

        // The standbys are of the old cluster, and the orphans' timelines would pass for new ones.
        next.link(dir, &[dir.wal(), dir.checkpoints(), dir.standbys()])?;
        let old_id = old_spool.cluster().system_id;
        file_orphans(&next, &old_id.to_string())?;
        next.save_profile(profile)?;
        let (start, mut ancestry) = (seeded.redo, Ancestry::load(dir)?);
        let timeline = session.history.timeline_at(start);
        ancestry.push(FormerCluster {
            system_id: old_id,
            history: old_spool.history(),
            end,
            successor: (profile.cluster.system_id, timeline),
            is_taken_back: false,
        });
        ancestry.save(&next)?;

        let decoding = Decoding::of_stopped(config, &next, &spool, stop)?;
        let mut slots = settled_slots(&old)?;
        for (_, slot) in &mut slots {
            match slot.logical {
                Some(_) => slot.timeline = timeline,
                None => *slot = Slot::physical(timeline, new.wal_start),
            }
        }
        let count = slots.iter().filter(|it| it.1.logical.is_some()).count();
        decoding.slots.set_all(slots)?;
        block_in_place(|| decoding.start_at(old_state.upgraded(profile.cluster, seeded), mark))?;
        next.replace(dir)?;
        let (from, to) = (old_spool.cluster().major, profile.cluster.major);
        Ok(format!(
            "adopted cluster {}: PostgreSQL {from} ends at {end}, and {to} goes on from {start}; slots and targets carried over: {count}",
            profile.cluster.system_id
        ))
    }
}

/// Returns the slots of a source that is decoded to its end, each taken through any failover.
fn settled_slots(source: &Decoding) -> Result<Vec<(SlotName, Slot)>> {
    if let Some(damaged) = source.slots.damaged().pop() {
        return Err(damaged.into());
    }
    let timeline = source.spool.head().timeline;
    let settle = |mut slot: Slot| {
        let database = slot.logical.as_ref().map(|it| it.database);
        let since = |it| Failover::since(slot.timeline, it, &source.spool, &source.log);
        if let Some(Failover { fork, first_orphan }) = database.and_then(since) {
            slot.follow(timeline, fork, first_orphan);
        }
        slot
    };
    let listed = source.slots.list().into_iter();
    Ok(listed.map(|it| (it.name, settle(it.slot))).collect())
}

/// Moves the orphans of the cluster's timelines into a folder of its name.
fn file_orphans(dir: &SourceDir, cluster: &str) -> disk::Result<()> {
    let root = dir.orphans();
    let names = disk::list(&root).unwrap_or_default();
    for fork in names.iter().filter(|name| name.ends_with(".fork")) {
        disk::create_dir(&root.join(cluster))?;
        for name in [fork, fork.trim_end_matches(".fork")] {
            disk::unless_missing(disk::rename(
                &root.join(name),
                &root.join(cluster).join(name),
            ))?;
        }
        disk::sync_dir(&root)?;
    }
    Ok(())
}
