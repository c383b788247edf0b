//! Stopping one table of a mirror, and an operator's orders about its tables. No stream runs
//! meanwhile: the next one finds the outcome in the state tables.

use tracing::{error, warn};

use super::mapping::TableMapping;
use super::scope::Scope;
use super::state::{StateOwner, StateTables, connect};
use super::stored::{Basis, TableState};
use crate::apply::Params;
use crate::names::Pattern;
use crate::targets::PostgresConfig;
use crate::targets::halt::{Halt, NOTHING_TO_SKIP, Result, Stop, StopExtent};
use crate::targets::slot::FeedPosition;
use crate::targets::worker::Worker;
use crate::wal::Lsn;

/// Stops the table that `stop` is about, so that the others can go on. Returns `false` if that would
/// not help. `generation` is the one under which the stop came: another source's DDL is no cause.
pub async fn stop_table(
    worker: &Worker,
    config: &PostgresConfig,
    stop: &Stop,
    generation: i64,
) -> Result<bool> {
    let StopExtent::Table {
        oid,
        lineage,
        in_copy,
    } = &stop.extent
    else {
        return Ok(false);
    };
    let (session, owner) = (connect(config).await?, StateOwner::of(worker));
    let state = owner.on(&session);
    let start = state.load(worker, config).await?;
    if start.generation != generation {
        return Ok(true);
    }
    let tables = state.mappings().await?;
    let mut table = match tables.iter().find(|it| it.oid == *oid) {
        Some(table) if table.state == TableState::Stopped => return Ok(false),
        Some(table) if table.state.is_followed() => table.clone(),
        Some(_) if !in_copy && stop.xid.is_none() => return Ok(false),
        _ => {
            let filter = Scope::of(worker, start.position.lsn).row_settings(*oid, lineage);
            let mut table =
                TableMapping::new(*oid, TableState::Consistent, lineage.clone(), filter);
            let is_former =
                |it: &TableMapping| !it.state.is_followed() && it.target == table.target;
            table.details.holds_rows = tables
                .iter()
                .any(|it| is_former(it) && it.details.holds_rows);
            table
        }
    };
    let resume_at = table.resume_at.unwrap_or(start.position.lsn);
    table.stop(
        stop,
        false,
        (!in_copy && !table.awaits_copy()).then_some(resume_at),
    );
    state.save(&table).await?;
    error!("stopped: {stop} (the other tables go on)");
    Ok(true)
}

/// Has the stopped tables tried again, but for those that wait for the sources to agree.
pub async fn retry_tables(state: &StateTables<'_>) -> Result<()> {
    for mut table in state.mappings().await? {
        if table.state == TableState::Stopped
            && table.details.stop.take_if(|it| !it.is_conflict).is_some()
        {
            table.state = table
                .resume_at
                .map_or(TableState::Copying, |_| TableState::Resuming);
            state.save(&table).await?;
        }
    }
    Ok(())
}

/// Has stopped tables go on without their changes in the transaction that stopped them.
pub async fn skip_tables(
    worker: &Worker,
    config: &PostgresConfig,
    only: Option<&Pattern>,
) -> Result<()> {
    let (session, owner) = (connect(config).await?, StateOwner::of(worker));
    let state = owner.on(&session);
    let mut tables = state.mappings().await?;
    tables.retain(|it| it.state == TableState::Stopped);
    if tables.is_empty() {
        return Err(Halt::waiting(NOTHING_TO_SKIP));
    }
    if let Some(pattern) = only {
        keep_named(&mut tables, pattern, "the target has no stopped table")?;
    }
    let transaction = |it: &TableMapping| it.resume_at.and(it.details.stop.as_ref()?.transaction);
    if let Some(stop) = tables.first().and_then(TableMapping::stopped)
        && tables.iter().all(|it| transaction(it).is_none())
    {
        return Err(Halt::stop(
            format!("this cannot be skipped: {}", stop.cause),
            stop.remedy,
        ));
    }
    for mut table in tables {
        if let (Some((lsn, _)), Some(stop)) = (transaction(&table), table.stopped()) {
            (table.state, table.resume_at, table.details.stop) =
                (TableState::Resuming, Some(Lsn(lsn.0 + 1)), None);
            state.save(&table).await?;
            warn!("an operator skips the table's changes in what stopped it: {stop}");
        }
    }
    Ok(())
}

/// Has one table of the worker's source copied again, or all of them.
pub async fn recopy(worker: &Worker, config: &PostgresConfig, table: Option<&str>) -> Result<()> {
    if worker.source.standby.is_none() {
        let cause = "a copy is read from the source's standby";
        let remedy = "set standby for the source, and restart waltee";
        return Err(Halt::stop(cause, remedy));
    }
    let (session, owner) = (connect(config).await?, StateOwner::of(worker));
    let state = owner.on(&session);
    let Some(table) = table else {
        return recopy_all(&state, worker, config).await;
    };
    let mut tables = state.mappings().await?;
    tables.retain(|it| it.state.is_followed());
    keep_named(
        &mut tables,
        &Pattern::of_stored(table),
        "the target follows no table",
    )?;
    for mut table in tables {
        table.await_copy();
        // Whatever rows the target's table has for this source are now to be replaced.
        table.details.holds_rows = true;
        state.save(&table).await?;
    }
    Ok(())
}

fn keep_named(tables: &mut Vec<TableMapping>, pattern: &Pattern, otherwise: &str) -> Result<()> {
    let names = tables.iter().flat_map(|it| &it.lineage);
    if let Err(unmatched) = pattern.find(names.map(|(schema, name)| [schema, name])) {
        return Err(Halt::stop(
            format!("{otherwise} {unmatched}"),
            "give its schema and name at the source",
        ));
    }
    tables.retain(|it| pattern.matches_table(&it.lineage));
    Ok(())
}

/// Forgets the position, and has everything copied. The rows stay until they are replaced.
async fn recopy_all(
    state: &StateTables<'_>,
    worker: &Worker,
    config: &PostgresConfig,
) -> Result<()> {
    let head = worker.source.readable_log().await?;
    let database = worker.source.database_oid(&worker.config.database)?;
    let (timeline, lsn) = (head.timeline, head.decoded);
    let sql = "WITH stale AS (UPDATE waltee.tables SET state = 'stale', resume_at = NULL \
            WHERE target = $1 AND source = $2 AND state <> 'dropped'), \
        outdated AS (DELETE FROM waltee.checks WHERE target = $1 AND source = $2) \
        INSERT INTO waltee.positions VALUES ($1, $2, $3, $4, $5::text::pg_lsn, NULL, true) \
        ON CONFLICT (target, source) DO UPDATE SET (basis, timeline, lsn, listed, overwrite) \
            = (excluded.basis, excluded.timeline, excluded.lsn, NULL, true)";
    let Basis(basis) = Basis::new(worker.source.spool.cluster().system_id, database, config);
    let params: &Params = &[&basis, &i64::from(timeline.0), &lsn.to_string()];
    // A commit that is still under way ends first, so that the tables that it adds are seen.
    let lock = "SELECT FROM waltee.positions WHERE target = $1 AND source = $2 FOR UPDATE";
    state.session.script("BEGIN").await?;
    state.query(lock, &[]).await?;
    state.query(sql, params).await?;
    state
        .session
        .run(&[state.owner.outdate_large_objects(true)])
        .await?;
    state.session.script("COMMIT").await?;
    worker.slot.reset(database, FeedPosition { timeline, lsn })
}
