//! What an operator can do to slots and a client cannot: place them anywhere in what is kept.

use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::timeout;
use tracing::info;

use super::shared::{check_running, explain};
use super::{Failure, Shared, blocking, slots};
use crate::store::{Lease, Slot, SlotName};
use crate::wal::{Lsn, Timeline};
use crate::wire::SqlState;

/// Who has a slot while an operator changes it. No session has this number.
pub const OPERATOR: u32 = 0;
/// How long a request waits for a decoder that is starting, or behind.
const DECODER_WAIT: Duration = Duration::from_secs(10);

/// Where to put a slot.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Position {
    /// The oldest position kept.
    Oldest,
    /// The end of the primary's WAL.
    Now,
    At(Lsn),
}

/// What makes a new slot a logical one.
#[derive(Debug, Serialize, Deserialize)]
pub struct Reading {
    pub database: String,
    pub plugin: String,
    pub two_phase: bool,
}

impl FromStr for Position {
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

pub async fn create(
    shared: &Shared,
    name: &SlotName,
    reading: Option<&Reading>,
    at: Position,
) -> Result<(), Failure> {
    let (timeline, position) = resolve(shared, reading.is_some(), at).await?;
    let mut slot = Slot::physical(timeline, position);
    if let Some(reading) = reading {
        slots::check_plugin(&reading.plugin)?;
        let (_, now) = shared.wal_end().await;
        shared.catch_up(now, DECODER_WAIT).await;
        let directory = shared.directory.borrow().clone().unwrap_or_default();
        let mut databases = directory.databases.iter().map(|it| &it.database);
        let database = databases.find(|it| *it.name == *reading.database.as_bytes());
        let database = database.ok_or_else(|| {
            let message = format!("database \"{}\" does not exist", reading.database);
            Failure::error(SqlState::INVALID_CATALOG_NAME, message)
        })?;
        slot = Slot::logical(timeline, position, database.oid, reading.plugin.clone());
        if let Some(logical) = &mut slot.logical {
            logical.two_phase = reading.two_phase.then_some(position);
        }
    }
    let lease = shared.slots.create(name, slot, OPERATOR)?;
    check_kept(shared, reading.is_some(), position)?;
    blocking(move || lease.persist()).await?;
    info!("an operator created slot {name} at {position}");
    Ok(())
}

/// Moves a slot, forwards or back.
pub async fn place(shared: &Shared, lease: Lease, to: Position) -> Result<(), Failure> {
    let (name, before) = (lease.name().clone(), lease.slot());
    before.check(&name)?;
    let logical = before.logical.is_some();
    let (timeline, position) = resolve(shared, logical, to).await?;
    if logical && timeline != before.timeline {
        let message = format!("slot \"{name}\" is being taken through a failover; try again");
        return Err(Failure::error(SqlState::OBJECT_IN_USE, message));
    }
    lease.update(|slot| (slot.timeline, slot.position) = (timeline, position));
    // Until now, nothing kept the new position from being trimmed.
    if let Err(failure) = check_kept(shared, logical, position) {
        lease.update(|slot| (slot.timeline, slot.position) = (before.timeline, before.position));
        return Err(failure);
    }
    blocking(move || lease.save()).await?;
    info!(
        "an operator moved slot {name} from {} to {position}",
        before.position
    );
    Ok(())
}

async fn resolve(shared: &Shared, logical: bool, at: Position) -> Result<(Timeline, Lsn), Failure> {
    if logical {
        let head = timeout(DECODER_WAIT, shared.readable_log()).await;
        let starting = |_| {
            Failure::error(
                SqlState::NOT_IN_PREREQUISITE_STATE,
                explain(&shared.status()),
            )
        };
        check_running(&head.map_err(starting)??)?;
    }
    let (timeline, end) = shared.wal_end().await;
    let (oldest, end) = (oldest(shared, logical), end.max(oldest(shared, logical)));
    match at {
        Position::Oldest => Ok((timeline, oldest)),
        Position::Now => Ok((timeline, end)),
        Position::At(position) if position <= end => Ok((timeline, position)),
        Position::At(position) => {
            let message = format!("{position} is ahead of the WAL, which ends at {end}");
            Err(Failure::error(SqlState::INVALID_PARAMETER_VALUE, message))
        }
    }
}

fn check_kept(shared: &Shared, logical: bool, position: Lsn) -> Result<(), Failure> {
    let oldest = oldest(shared, logical);
    if position >= oldest {
        return Ok(());
    }
    let message = format!(
        "{position} is before {oldest}, the oldest position kept; keep_history keeps more from now on"
    );
    Err(Failure::error(SqlState::INVALID_PARAMETER_VALUE, message))
}

fn oldest(shared: &Shared, logical: bool) -> Lsn {
    match logical {
        true => shared.log.start().unwrap_or(Lsn::MAX),
        false => shared.spool.start(),
    }
}
