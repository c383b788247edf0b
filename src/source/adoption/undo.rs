//! Taking an adoption back. The directory from before it is kept until the new cluster's first write.

use anyhow::{Context, Result, ensure};
use tokio::task::block_in_place;

use super::old_cluster::OldEnd;
use super::{Adoption, settled_slots};
use crate::change::Outcome;
use crate::source::decoding::Decoding;
use crate::source::receiving::{received, while_receiving};
use crate::store::{
    Ancestry, ChangeLog, Cursor, CursorError, Entry, FormerCluster, Slots, SourceDir, Spool,
    Staging, disk,
};
use crate::upstream::{Conninfo, ReplicationSession, WrongCluster};
use crate::wal::{Lsn, Timeline};

const WRITTEN: &str = "the new cluster has been written to, and consumers may have those changes";

/// Returns where the old cluster ended, if the source can still go back to it.
pub fn require_possible(dir: &SourceDir, ancestry: &Ancestry) -> Result<Lsn> {
    let old = ancestry.just_upgraded_from();
    let old = old.context("it has adopted no cluster, so there is nothing to take back")?;
    let kept = Spool::cluster_of(&dir.previous().wal());
    ensure!(
        kept.is_ok_and(|it| it.system_id == old.system_id),
        "it is too late, since {WRITTEN}"
    );
    Ok(old.end)
}

impl Adoption {
    pub(super) async fn undo(&self) -> Result<String> {
        let Self { config, dir, stop } = self;
        let end = require_possible(dir, &Ancestry::load(dir)?)?;
        let spool = block_in_place(|| Spool::open(&dir.wal()))?;
        let new = Decoding::of_stopped(config, dir, &spool, stop)?;
        // If the new cluster still runs, it may have writes that waltee has yet to receive.
        let mut session = connect_if_up(&config.primary, &spool).await?;
        if let Some(session) = &session {
            let all = received(&spool, session.position);
            while_receiving(&new.primary, &spool, &config.slot, stop, all).await?;
        }
        let is_whole = session.is_some() || block_in_place(|| OldEnd::read(&spool)).is_ok();
        block_in_place(|| new.finish())?;
        ensure!(
            !has_write(&mut new.log.cursor(end))?,
            "it is too late, since {WRITTEN}"
        );

        let (previous, next) = (dir.previous(), Staging::new(dir, "next")?);
        next.link(&previous, &[previous.targets(), previous.pairing()])?;
        next.link_part(dir, &dir.targets())?;
        next.link_part(dir, &dir.pairing())?;
        let (old, history) = Spool::lineage(&next.wal())?;
        let mut ancestry = Ancestry::load(&previous)?;
        ancestry.push(FormerCluster {
            system_id: spool.cluster().system_id,
            history: spool.history(),
            end,
            successor: (old.system_id, history.timeline()),
            is_taken_back: true,
        });
        ancestry.save(&next)?;

        // Consumers have gone on in the old cluster's changes, and standbys have not.
        let open = |dir: &SourceDir| Slots::open(&dir.slots(), Timeline(0), Lsn::MAX);
        let mut slots = settled_slots(&new)?;
        slots.retain(|(_, slot)| slot.logical.is_some());
        (slots.iter_mut()).for_each(|(_, slot)| slot.cut_back(history.timeline(), end));
        for it in open(&previous)?.list() {
            if it.slot.logical.is_none() && slots.iter().all(|(name, _)| *name != it.name) {
                slots.push((it.name, it.slot));
            }
        }
        open(&next)?.set_all(slots)?;
        next.replace(dir)?;
        let dropped = match &mut session {
            Some(session) => session.drop_slot(config.slot.as_str()).await,
            None => Ok(()),
        };
        disk::remove_tree(previous.path())?;
        let mut report = format!(
            "went back to cluster {} (PostgreSQL {}), which goes on from {end}",
            old.system_id, old.major
        );
        if !is_whole {
            report += &format!(
                "; the new cluster could not be asked, so keep it until you know that nothing was written to it after {}",
                spool.head().written
            );
        }
        if let Err(error) = dropped {
            report += &format!(
                "; drop the slot \"{}\" on the new cluster, which waltee could not: {error:#}",
                config.slot
            );
        }
        Ok(report)
    }
}

/// Connects to the new cluster, if it runs. The spool cannot tell what was written after a promotion
/// that it has not followed.
async fn connect_if_up(primary: &Conninfo, spool: &Spool) -> Result<Option<ReplicationSession>> {
    let ours = spool.head().timeline;
    let check_host = |session: &ReplicationSession| {
        WrongCluster::check(session, spool.cluster())?;
        ensure!(session.history.timeline() >= ours, "it is a former primary");
        Ok(())
    };
    let Ok(session) = ReplicationSession::open(primary, check_host).await else {
        return Ok(None);
    };
    ensure!(
        session.history.timeline() == ours,
        "{} has been promoted, and may have been written to; start waltee, so that it follows, and try again",
        session.server
    );
    Ok(Some(session))
}

/// Removes the source's previous directory, as soon as there is no way back to it.
pub async fn discard_previous(dir: SourceDir, log: ChangeLog) {
    let (previous, mut heads) = (dir.previous(), log.head());
    let mut discard = async || {
        if let Ok(end) = require_possible(&dir, &Ancestry::load(&dir)?) {
            let mut cursor = log.cursor(end);
            while !block_in_place(|| has_write(&mut cursor))? {
                heads.changed().await?;
            }
        }
        anyhow::Ok(block_in_place(|| disk::remove_tree(previous.path()))?)
    };
    if previous.path().exists()
        && let Err(error) = discard().await
    {
        tracing::warn!("{} stays: {error:#}", previous.path().display());
    }
}

/// Reads on to the first change, and returns whether there is one or may have been.
fn has_write(cursor: &mut Cursor) -> disk::Result<bool> {
    loop {
        match cursor.next() {
            Ok(None) => return Ok(false),
            Ok(Some(Entry::Begin(txn))) if !matches!(txn.outcome, Outcome::Gap(_)) => {}
            Ok(Some(Entry::End(_))) => {}
            Err(CursorError::Disk(error)) => return Err(error),
            Ok(Some(_)) | Err(_) => return Ok(true),
        }
    }
}
