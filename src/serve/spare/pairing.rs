//! A spare's joining and retirement, which keep three things in step: its slot here, the file
//! `pairing`, and the slot on the primary that names the owner.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use tokio::task::block_in_place;
use tokio::time::{sleep, timeout};
use tracing::info;

use super::{SILENCE, Shared, Spare, TICK};
use crate::alerts::{AlertKind, Alerts};
use crate::backoff::Backoff;
use crate::store::{Lease, Owner, PairRole, Pairing, Slot, SlotName};
use crate::upstream::Fence;
use crate::wire::scram::random;

const BACKOFF: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(30));

impl Spare {
    /// Does what the primary has yet to be told, until it succeeds.
    pub async fn keep_pairing(self, alerts: Alerts) {
        let mut backoff = BACKOFF;
        loop {
            sleep(TICK).await;
            if !self.0.primary.is_streaming() {
                continue;
            }
            let failure = match self.retire().await {
                Ok(()) => (self.name_owner().await.context("no spare can take over")).err(),
                Err(error) => Some(error.context("the spare is not yet retired")),
            };
            let message = failure
                .iter()
                .map(|it| format!("{it:#}; waltee keeps trying"));
            alerts.set(AlertKind::SpareUnready, message.collect());
            match failure {
                Some(_) => backoff.wait().await,
                None => backoff.reset(),
            }
        }
    }

    /// Returns this waltee's record, which it makes when a spare first looks at it.
    pub(super) async fn pairing(&self) -> Result<Pairing> {
        let (_changing, Shared { dir, slot, .. }) = (self.0.pairing.lock().await, &*self.0);
        if let Some(pairing) = block_in_place(|| Pairing::load(dir))? {
            return Ok(pairing);
        }
        let (generation, id) = (0, u32::from_ne_bytes(random()?));
        let pairing = Pairing {
            role: PairRole::First,
            owner: Owner { generation, id },
            slot: slot.clone(),
            spare: None,
        };
        block_in_place(|| pairing.save(dir))?;
        Ok(pairing)
    }

    /// Makes `id` the spare. Only the primary can tell that an earlier one has not taken over.
    pub(super) async fn join(&self, id: u32, session: u32) -> Result<()> {
        let mut pairing = self.pairing().await?;
        let _changing = self.0.pairing.lock().await;
        if pairing.spare != Some(id) || self.listed().is_none() || self.is_retired() {
            let streaming = timeout(SILENCE, self.0.primary.streaming()).await;
            streaming.context("a new spare can join only while it streams from the primary")?;
            self.heard().progressed = Instant::now();
            // The slot ends with its lease, unless all the rest succeeds.
            let create =
                || (self.0.slots).create(&SlotName::of_spare(), self.whole_spool(), session);
            let created = self.listed().is_none().then(create).transpose()?;
            self.0.may_have_spare.store(true, Relaxed);
            self.fence().await?.claim(pairing.owner).await?;
            pairing.spare = Some(id);
            block_in_place(|| pairing.save(&self.0.dir))?;
            if let Some(lease) = created {
                self.keep_wal(lease)?;
            }
            info!("a spare has joined");
        }
        Ok(())
    }

    /// Returns whether a spare must join before it follows, even if its stream has made the slot anew.
    pub(super) fn is_retired(&self) -> bool {
        !self.0.may_have_spare.load(Relaxed)
    }

    /// Has the spare's slot keep all of the spool.
    pub(super) fn keep_wal(&self, lease: Lease) -> Result<()> {
        ensure!(
            lease.slot().logical.is_none(),
            "its slot \"{}\" belongs to a consumer; drop that",
            lease.name()
        );
        self.heard().progressed = Instant::now();
        let slot = self.whole_spool();
        lease.update(|it| *it = slot);
        block_in_place(|| lease.persist())?;
        self.hold_primary();
        Ok(())
    }

    fn whole_spool(&self) -> Slot {
        Slot::physical(self.0.spool.head().timeline, self.0.spool.start())
    }

    /// Forgets a spare whose slot was dropped, or that joined only in part. After a takeover the
    /// primary goes on naming the owner, since the waltee that was replaced may yet come back.
    async fn retire(&self) -> Result<()> {
        let (_changing, dir) = (self.0.pairing.lock().await, &self.0.dir);
        if self.is_retired() || self.listed().is_some() {
            return Ok(());
        }
        let mut had_spare = false;
        if let Some(mut pairing) = block_in_place(|| Pairing::load(dir))? {
            if pairing.owner.generation == 0 {
                self.0.primary.names_owner.store(false, Relaxed);
                self.fence().await?.withdraw(pairing.owner).await?;
            }
            had_spare = pairing.spare.take().is_some();
            if had_spare {
                block_in_place(|| pairing.save(dir))?;
            }
        }
        self.0.may_have_spare.store(false, Relaxed);
        if had_spare {
            info!("the spare is retired");
        }
        Ok(())
    }

    /// Has the primary name the owner, if the receiver could not or a retirement came to nothing.
    async fn name_owner(&self) -> Result<()> {
        let Shared { primary, dir, .. } = &*self.0;
        if primary.names_owner.swap(true, Relaxed) {
            return Ok(());
        }
        let claim = async {
            let _changing = self.0.pairing.lock().await;
            match block_in_place(|| Pairing::load(dir))?.filter(Pairing::is_paired) {
                Some(pairing) => self.fence().await?.claim(pairing.owner).await,
                None => Ok(()),
            }
        };
        (claim.await).inspect_err(|_| primary.names_owner.store(false, Relaxed))
    }

    async fn fence(&self) -> Result<Fence> {
        let Shared { primary, slot, .. } = &*self.0;
        Fence::open(primary.conninfo(), &primary.server(), slot).await
    }
}
