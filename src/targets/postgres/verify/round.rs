//! A snapshot of the standby and one of the target, at the same position.

use std::time::Duration;

use rustc_hash::FxHashMap;
use tokio::time::timeout;

use crate::apply::{ApplySession, transfer_encoding};
use crate::datum::Encoding;
use crate::targets::PostgresConfig;
use crate::targets::halt::{Halt, Result};
use crate::targets::hold::HeldFeed;
use crate::targets::postgres::mapping::TableMapping;
use crate::targets::postgres::scope::Scope;
use crate::targets::postgres::standby::{CopyReader, CopyReaders};
use crate::targets::postgres::state::{StateOwner, StateTables};
use crate::targets::slot::FeedPosition;
use crate::targets::status::{TargetState, TargetStatus};
use crate::targets::worker::Pair;
use crate::wal::{Lsn, Oid};

/// How long the target may stand still before the comparison is given up.
const PATIENCE: Duration = Duration::from_secs(60);
const MAX_ATTEMPTS: usize = 5;

pub struct Round<'a> {
    pub pair: &'a Pair,
    pub config: &'a PostgresConfig,
    pub position: FeedPosition,
    pub scope: Scope,
    pub standby: CopyReader,
    pub target: ApplySession,
    pub owner: StateOwner,
    pub mappings: FxHashMap<Oid, TableMapping>,
    /// Whether the mirror knows of every table in scope.
    pub is_listed: bool,
    /// The encoding in which both sides print their rows.
    pub encoding: Encoding,
}

impl<'a> Round<'a> {
    /// The feed stands at the position until the caller drops the hold.
    pub async fn open(pair: &'a Pair, config: &'a PostgresConfig) -> Result<(Self, HeldFeed<'a>)> {
        let (source, owner) = (&pair.source, StateOwner::of(pair));
        let standby = (source.standby.as_ref()).ok_or_else(|| {
            Halt::waiting("the rows are read from the source's standby; set standby for the source")
        })?;
        let decoded = || source.log.head().borrow().decoded;
        for _ in 0..MAX_ATTEMPTS {
            // The standby's snapshot is not kept waiting for a target that lags.
            reach(pair, decoded()).await?;
            let mut readers = CopyReaders::open(standby, &pair.config.database, 1).await?;
            let target = ApplySession::open(&config.conninfo).await?;
            let held = pair.hold.take().await;
            let position = readers.snapshot(source, decoded()).await?;
            held.allow(position.lsn);
            reach(pair, position.lsn).await?;
            target
                .script("BEGIN ISOLATION LEVEL REPEATABLE READ")
                .await?;
            let state = owner.on(&target);
            let sql = "SELECT listed FROM waltee.positions WHERE target = $1 AND source = $2 AND timeline = $3 AND lsn = $4::text::pg_lsn";
            let (timeline, lsn) = (i64::from(position.timeline.0), position.lsn.to_string());
            let Some(row) = state.query(sql, &[&timeline, &lsn]).await?.pop() else {
                continue;
            };
            let database = source.database_oid(&pair.config.database)?;
            let scope = Scope::new(
                &pair.config.filter,
                &source.redaction,
                database,
                position.lsn,
            );
            let mappings = state
                .mappings()
                .await?
                .into_iter()
                .map(|it| (it.oid, it))
                .collect();
            let is_listed =
                row.get::<_, Option<String>>(0) == Some(scope.table_settings()) || !config.copy;
            let standby = readers.0.remove(0);
            let encoding = transfer_encoding(standby.encoding().await?, target.encoding().await?);
            return Ok((
                Self {
                    pair,
                    config,
                    position,
                    scope,
                    standby,
                    target,
                    owner,
                    mappings,
                    is_listed,
                    encoding,
                },
                held,
            ));
        }
        Err(Halt::waiting(
            "the target does not come to rest at the standby's position; see that one waltee alone writes to it",
        ))
    }

    pub fn state(&self) -> StateTables<'_> {
        self.owner.on(&self.target)
    }
}

/// Waits until the target has all transactions before `lsn`.
async fn reach(pair: &Pair, lsn: Lsn) -> Result<()> {
    let mut statuses = pair.status.subscribe();
    let is_there =
        |it: &TargetStatus| it.position >= Some(lsn) && it.state == TargetState::Streaming;
    let mut last = None;
    loop {
        let moved = statuses.wait_for(|it| {
            it.position != last || is_there(it) || matches!(it.state, TargetState::Stopped(_))
        });
        let moved = timeout(PATIENCE, moved).await.is_ok_and(|it| it.is_ok());
        let status = statuses.borrow();
        if is_there(&status) {
            return Ok(());
        } else if !moved || matches!(status.state, TargetState::Stopped(_)) {
            return Err(Halt::waiting(format!(
                "the target does not come up to {lsn}, and is {}",
                status.summary()
            )));
        }
        last = status.position;
    }
}
