//! Taking logical slots through a failover.
//!
//! A slot moves to a new timeline once the log has, since only then are the orphans known. A
//! stream moves its own slot, between two batches; [`follow_timelines`] moves the others.

use std::sync::Arc;

use tracing::error;

use super::slots::save_if_room;
use super::{Failure, Shared};
use crate::store::{Failover, Lease, Slot, SlotName};
use crate::wal::{Lsn, Timeline};

pub async fn follow_timelines(shared: &Shared) {
    while let Ok(head) = shared.readable_log().await {
        (shared.slots).update_idle(|name, slot| {
            follow(shared, name, slot, head.timeline);
        });
        let mut heads = shared.log.head();
        let _ = heads.wait_for(|it| it.timeline != head.timeline).await;
    }
    std::future::pending().await
}

/// Moves a stream's slot to `timeline`, durably, and returns the fork if it was on another.
pub async fn follow_lease(
    shared: &Shared,
    lease: &Arc<Lease>,
    timeline: Timeline,
) -> Result<Option<Lsn>, Failure> {
    let fork = lease.update_in_memory(|slot| follow(shared, lease.name(), slot, timeline));
    save_if_room(lease).await?;
    lease.slot().check(lease.name())?;
    Ok(fork)
}

fn follow(shared: &Shared, name: &SlotName, slot: &mut Slot, timeline: Timeline) -> Option<Lsn> {
    let logical = slot.logical.as_ref().filter(|_| slot.timeline < timeline);
    let Failover { fork, first_orphan } =
        Failover::since(slot.timeline, logical?.database, &shared.spool, &shared.log)?;
    let was_sound = slot.check(name).is_ok();
    slot.follow(timeline, fork, first_orphan);
    if was_sound && let Err(stopped) = slot.check(name) {
        error!("{stopped}");
    }
    Some(fork)
}
