//! Settling which waltee of a pair owns the primary's slot, and with it the targets.
//!
//! The primary is the one server that both must reach, so it has the answer: the name of a second
//! slot there, which keeps no WAL, gives the [`Owner`]. A spare that takes over puts the next
//! generation in its place. Each waltee of a pair looks before it streams, and one that finds a
//! later owner than itself never streams again.

use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::future::join_all;
use tokio::task::block_in_place;
use tokio::time::timeout;
use tokio_postgres::types::ToSql;
use tokio_postgres::{Client, Row};

use super::Conninfo;
use crate::store::{Owner, PairRole, Pairing, SourceDir};
use crate::wal::Lsn;
use crate::wire::SqlError;

const QUERY_TIMEOUT: Duration = Duration::from_secs(30);
/// The relay waits this long for a server that is not the primary.
const OTHER_SERVER_TIMEOUT: Duration = Duration::from_secs(1);

/// Another waltee has taken the source over. No retry can mend that.
#[derive(Debug, thiserror::Error)]
#[error(
    "its spare has taken over, so this waltee serves nobody and writes to no target; to make it the spare of the other, set spare_of and reload"
)]
pub struct Replaced;

/// What a waltee that owns the source finds on the primary.
#[derive(Default)]
pub struct Passed {
    /// What its slot has been acknowledged, if it has had a spare or has been one.
    pub acknowledged: Lsn,
    /// The slot that names it as the owner could not be made.
    pub is_unnamed: bool,
}

/// A connection to the primary, for what concerns waltee's `slot` there.
pub struct Fence {
    client: Client,
    slot: String,
}

impl Fence {
    /// `server` is one of the hosts of `primary`.
    pub async fn open(primary: &Conninfo, server: &str, slot: &str) -> Result<Self> {
        let (client, slot) = (primary.sql_on(server).await?, slot.to_owned());
        Ok(Self { client, slot })
    }

    /// Fails with [`Replaced`], and records that, if the source in `dir` is no longer this waltee's.
    /// Otherwise it frees the slot for this one.
    pub async fn pass(
        primary: &Conninfo,
        standby: Option<&Conninfo>,
        server: &str,
        slot: &str,
        dir: &SourceDir,
    ) -> Result<Passed> {
        let Some(mut pairing) = block_in_place(|| Pairing::load(dir))? else {
            return Ok(Passed::default());
        };
        let fence = Self::open(primary, server, slot).await?;
        let owners = fence.owners().await?;
        let others = primary.others(server, standby);
        if is_replaced(pairing.owner, &owners) || spare_is_owner_on(&others, &pairing).await {
            pairing.role = PairRole::Replaced;
            if let Err(error) = block_in_place(|| pairing.save(dir)) {
                tracing::warn!("{error}");
            }
            return Err(Replaced.into());
        }
        // A failover or an upgrade leaves the name behind. The relay does not wait for it.
        let is_unnamed =
            pairing.is_paired() && fence.name(Some(pairing.owner), &owners).await.is_err();
        if pairing.owner.generation > 0 {
            fence.evict().await;
        }
        let query = "SELECT restart_lsn::text FROM pg_catalog.pg_replication_slots \
            WHERE slot_name = $1 AND restart_lsn IS NOT NULL";
        let acknowledged = match fence.query(query, &[&slot]).await?.first() {
            Some(row) => row.try_get::<_, &str>(0)?.parse()?,
            None => Lsn::ZERO,
        };
        Ok(Passed {
            acknowledged,
            is_unnamed,
        })
    }

    /// Returns the owners that the primary names. There are several only during a race.
    pub async fn owners(&self) -> Result<Vec<Owner>> {
        let query = "SELECT slot_name::text FROM pg_catalog.pg_replication_slots";
        let rows = self.query(query, &[]).await?;
        let names = rows.iter().filter_map(|row| row.try_get(0).ok());
        Ok(Vec::from_iter(
            names.filter_map(|name| Owner::of_slot_name(name, &self.slot)),
        ))
    }

    /// Has the primary name `owner` alone, unless another has come after it.
    pub async fn claim(&self, owner: Owner) -> Result<()> {
        let owners = self.owners().await?;
        anyhow::ensure!(!is_replaced(owner, &owners), Replaced);
        self.name(Some(owner), &owners).await
    }

    /// Has the primary no longer name `owner`.
    pub async fn withdraw(&self, owner: Owner) -> Result<()> {
        let mut owners = self.owners().await?;
        owners.retain(|it| *it == owner);
        self.name(None, &owners).await
    }

    /// Ends the walsender that has the slot. After a takeover it is that of the old waltee, or one
    /// whose machine has gone. If this fails, the stream's start tells that the slot is in use.
    /// Returns whether there was one.
    pub async fn evict(&self) -> bool {
        let query = "SELECT pg_catalog.pg_terminate_backend(active_pid, 5000) \
            FROM pg_catalog.pg_replication_slots WHERE slot_name = $1 AND slot_type = 'physical' AND active";
        let ended = self.query(query, &[&self.slot]).await;
        let warn = |error: &_| tracing::warn!("cannot free slot \"{}\": {error:#}", self.slot);
        ended.inspect_err(warn).is_ok_and(|it| !it.is_empty())
    }

    /// Drops before it creates, so that a takeover needs no free slot.
    async fn name(&self, owner: Option<Owner>, named: &[Owner]) -> Result<()> {
        for other in named.iter().filter(|&&it| Some(it) != owner) {
            let drop = "SELECT pg_catalog.pg_drop_replication_slot($1::text::name)";
            self.query(drop, &[&other.slot_name(&self.slot)]).await?;
        }
        if let Some(owner) = owner.filter(|it| !named.contains(it)) {
            let create = "SELECT pg_catalog.pg_create_physical_replication_slot($1::text::name)";
            let name = owner.slot_name(&self.slot);
            self.query(create, &[&name]).await.with_context(|| {
                format!("cannot create slot \"{name}\" on the primary, for which max_replication_slots must leave room")
            })?;
        }
        Ok(())
    }

    async fn query(&self, query: &str, values: &[&(dyn ToSql + Sync)]) -> Result<Vec<Row>> {
        let answer = timeout(QUERY_TIMEOUT, self.client.query(query, values)).await;
        (answer.context("the primary does not answer")?).map_err(SqlError::from_sql)
    }
}

fn is_replaced(own: Owner, named: &[Owner]) -> bool {
    (named.iter()).any(|it| *it != own && it.generation >= own.generation)
}

/// The spare may have taken over on a promoted standby, while the old primary still names this waltee.
async fn spare_is_owner_on(servers: &[Conninfo], pairing: &Pairing) -> bool {
    let Some(spare) = pairing.spare else {
        return false;
    };
    let is_spare = |it: &Owner| it.id == spare && it.generation > pairing.owner.generation;
    let asked = servers.iter().map(|server| async move {
        let owners = async {
            let fence = Fence::open(server, &server.to_string(), &pairing.slot).await?;
            fence.owners().await
        };
        let owners = timeout(OTHER_SERVER_TIMEOUT, owners).await;
        owners.map_or(Vec::new(), Result::unwrap_or_default)
    });
    join_all(asked).await.iter().flatten().any(is_spare)
}
