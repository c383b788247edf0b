//! Turning a spare into the first.
//!
//! Nothing is changed until the primary is known to have the WAL that the spare lacks. The primary
//! then names the new owner, and the file `pairing` is written last, so a crash repeats all of it.

use anyhow::{Context, Result, ensure};
use tokio::task::block_in_place;
use tokio::time::sleep;
use tracing::{error, info};

use crate::config::SourceConfig;
use crate::store::{Owner, PairRole, Pairing, Slots, SourceDir, Spool};
use crate::upstream::{Fence, OwnerLease, ReplicationSession, WrongCluster};
use crate::wal::Lsn;

pub async fn take_over(config: &SourceConfig, dir: &SourceDir, spare: &Pairing) -> Result<()> {
    let (primary, slot) = (&config.primary, &spare.slot);
    ensure!(
        config.slot.as_str() == slot,
        "its first had the slot \"{slot}\" on the primary; set \"slot\" to that, and reload"
    );
    let spool = block_in_place(|| Spool::open(&dir.wal()))?;
    let session = ReplicationSession::open(primary, |_| Ok(())).await?;
    WrongCluster::check(&session, spool.cluster())?;
    let (head, history) = (spool.head(), session.history.clone());
    ensure!(
        history.timeline() >= head.timeline,
        "{} is on timeline {}, and waltee has moved on to {}; point \"primary\" at the current primary",
        session.server,
        history.timeline(),
        head.timeline
    );
    let (server, position) = (session.server.clone(), session.position);
    let fork = history.fork_from(&spool.history());
    let from = head.written.min(fork.unwrap_or(Lsn::MAX));
    session.require_wal(from).await.with_context(|| {
        format!("it lacks the WAL from {from} on, so copy those segments from an archive into the primary's pg_wal, or put spare_of back if its first still runs")
    })?;

    let owner = Owner {
        generation: spare.owner.generation.saturating_add(1),
        id: spare.spare.unwrap_or_default(),
    };
    let fence = Fence::open(primary, &server, slot).await?;
    // A promoted standby names nobody. Otherwise that means that the first has retired this spare.
    ensure!(
        fork.is_some() || !fence.owners().await?.is_empty(),
        "it was retired, and its slots are out of date; put spare_of back, or if the first is lost, run on the primary: SELECT pg_create_physical_replication_slot('{}')",
        spare.owner.slot_name(slot)
    );
    fence.claim(owner).await?;
    // A first that was still there may write to its targets until its lease ends.
    if fence.evict().await {
        sleep(OwnerLease::LENGTH).await;
    }
    block_in_place(|| {
        // The first may have sent WAL that never came here, and may have told no spare of it.
        let slots = Slots::open(&dir.slots(), head.timeline, position)?;
        let unseen = fork.filter(|_| !config.wait_for_standby);
        slots.update_idle(
            |_, slot| match (slot.timeline < history.timeline(), unseen) {
                (true, Some(fork)) => slot.suspect_orphans(fork),
                (true, None) => {}
                (false, _) => slot.send(position, position),
            },
        );
        slots.save()?;
        if let Some(fork) = unseen {
            error!(
                "the primary failed over at {fork}, and this spare cannot know what its first had sent from there on; its slots stop until they are resumed"
            );
        }
        let first = Pairing {
            role: PairRole::First,
            owner,
            slot: slot.clone(),
            spare: None,
        };
        first.save(dir)
    })?;
    info!("took over from its first, at {}", head.written);
    Ok(())
}
