//! The requests of `waltee slot`. Unlike a client, an operator may put a slot anywhere in the data
//! that is kept.

use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::{Deserialize, Serialize};
use tokio::time::timeout;
use tracing::info;

use super::shared::{check_running, explain};
use super::{Shared, blocking, slots};
use crate::store::{Lease, Slot, SlotInfo, SlotName, SlotState, Slots};
use crate::wal::{Lsn, Timeline};

/// The user of a slot while an operator changes it. No session has this number.
const OPERATOR: u32 = 0;
/// How long a request waits for a decoder that is starting, or behind.
const DECODER_WAIT: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum SlotRequest {
    List,
    Create(String, Option<LogicalOptions>, SlotPosition),
    Move(String, SlotPosition),
    Drop(String),
    Resume(String),
}

/// The position that an operator chooses for a slot.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum SlotPosition {
    /// The oldest position kept.
    Oldest,
    /// The end of the primary's WAL.
    Now,
    At(Lsn),
}

/// The options of a new logical slot.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LogicalOptions {
    pub database: String,
    pub plugin: String,
    pub two_phase: bool,
}

impl FromStr for SlotPosition {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "oldest" => Ok(Self::Oldest),
            "now" => Ok(Self::Now),
            _ => (text.parse().map(Self::At))
                .map_err(|_| "write oldest, now, or an LSN like 16/B374D848"),
        }
    }
}

impl SlotRequest {
    /// Returns the slots as they stand afterwards. `running` is the source, unless it is stopped.
    pub async fn run(&self, slots: &Slots, running: Option<&Shared>) -> Result<Vec<SlotInfo>> {
        let running = running.context("waltee must be running to place a slot; start it");
        match self {
            Self::List => {}
            Self::Create(name, options, at) => {
                create(running?, &name.parse()?, options.as_ref(), *at).await?;
            }
            Self::Move(name, to) => {
                let lease = slots::acquire(slots, &name.parse()?, OPERATOR).await?;
                move_slot(running?, lease, *to).await?;
            }
            Self::Drop(name) => {
                let name = name.parse()?;
                let lease = slots::acquire(slots, &name, OPERATOR).await?;
                blocking(move || lease.remove()).await?;
                if let Ok(shared) = running {
                    shared.standbys.forget_slot(&name);
                }
                info!("an operator dropped slot {name}");
            }
            Self::Resume(name) => {
                let lease = slots::acquire(slots, &name.parse()?, OPERATOR).await?;
                let slot = lease.slot();
                let SlotState::SawOrphans { fork } = slot.condition else {
                    slot.check(lease.name())?;
                    bail!(
                        "replication slot \"{name}\" is not stopped, so there is nothing to resume"
                    );
                };
                lease.update(|slot| {
                    if slot.condition != SlotState::Lost {
                        slot.condition = SlotState::Sound;
                    }
                });
                blocking(move || lease.save()).await?;
                info!("an operator resumed slot {name}, which had stopped at the fork at {fork}");
            }
        }
        if !matches!(self, Self::List) {
            slots.reach_spare().await;
        }
        Ok(slots.list())
    }
}

async fn create(
    shared: &Shared,
    name: &SlotName,
    options: Option<&LogicalOptions>,
    at: SlotPosition,
) -> Result<()> {
    let (timeline, position) = resolve(shared, options.is_some(), at).await?;
    let mut slot = Slot::physical(timeline, position);
    if let Some(options) = options {
        slots::check_plugin(&options.plugin)?;
        let directory = shared.current_directory(DECODER_WAIT).await;
        let directory = directory.unwrap_or_default();
        let mut databases = directory.databases.iter().map(|it| &it.database);
        let database = databases.find(|it| *it.name == *options.database.as_bytes());
        let missing = || format!("database \"{}\" does not exist", options.database);
        let database = database.with_context(missing)?;
        slot = Slot::logical(timeline, position, database.oid, options.plugin.clone());
        if let Some(logical) = &mut slot.logical {
            logical.two_phase = options.two_phase.then_some(position);
        }
    }
    let lease = shared.slots.create(name, slot, OPERATOR)?;
    check_kept(shared, options.is_some(), position)?;
    blocking(move || lease.persist()).await?;
    info!("an operator created slot {name} at {position}");
    Ok(())
}

/// Moves a slot, forwards or back.
async fn move_slot(shared: &Shared, lease: Lease, to: SlotPosition) -> Result<()> {
    let (name, before) = (lease.name().clone(), lease.slot());
    before.check(&name)?;
    let logical = before.logical.is_some();
    let (timeline, position) = resolve(shared, logical, to).await?;
    if logical && timeline != before.timeline {
        bail!("slot \"{name}\" is being taken through a failover; try again");
    }
    lease.update(|slot| (slot.timeline, slot.position) = (timeline, position));
    // Until now, nothing kept the new position from being trimmed.
    if let Err(failure) = check_kept(shared, logical, position) {
        lease.update(|slot| (slot.timeline, slot.position) = (before.timeline, before.position));
        return Err(failure);
    }
    blocking(move || lease.save()).await?;
    let from = before.position;
    info!("an operator moved slot {name} from {from} to {position}");
    Ok(())
}

async fn resolve(shared: &Shared, logical: bool, at: SlotPosition) -> Result<(Timeline, Lsn)> {
    if logical {
        let head = timeout(DECODER_WAIT, shared.readable_log()).await;
        let starting = |_| anyhow!(explain(&shared.status()));
        check_running(&head.map_err(starting)??)?;
    }
    let (timeline, end) = shared.wal_end().await;
    let (oldest, end) = (oldest(shared, logical), end.max(oldest(shared, logical)));
    match at {
        SlotPosition::Oldest => Ok((timeline, oldest)),
        SlotPosition::Now => Ok((timeline, end)),
        SlotPosition::At(position) if position <= end => Ok((timeline, position)),
        SlotPosition::At(position) => bail!("{position} is ahead of the WAL, which ends at {end}"),
    }
}

fn check_kept(shared: &Shared, logical: bool, position: Lsn) -> Result<()> {
    let oldest = oldest(shared, logical);
    ensure!(
        position >= oldest,
        "{position} is before {oldest}, the oldest position kept; keep_history keeps more from now on"
    );
    Ok(())
}

fn oldest(shared: &Shared, logical: bool) -> Lsn {
    match logical {
        true => shared.log.start().unwrap_or(Lsn::MAX),
        false => shared.spool.start(),
    }
}
