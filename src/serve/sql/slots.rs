//! waltee's half of what `rewrite` leaves to the standby: the slots before, the calls afterwards.

use serde_json::json;
use tracing::info;

use super::Backend;
use super::rewrite::{CALLS, STATE};
use crate::serve::{ClientSession, Failure, Shared, blocking};
use crate::store::{SlotInfo, SlotName, SlotState};
use crate::wal::Lsn;
use crate::wire::SqlState;

pub async fn publish(shared: &Shared, backend: &mut Backend) -> Result<(), Failure> {
    let slots: Vec<_> = shared.slots.list().iter().map(row).collect();
    let state = json!({ "end": shared.spool.head().written.to_string(), "slots": slots });
    // The names of slots and plugins have no `$`.
    backend
        .query_value(&format!("SET {STATE} = $${state}$$"))
        .await?;
    forget_calls(backend).await
}

/// Does what the last statement has asked for. As in PostgreSQL, no rollback undoes it.
pub async fn execute_calls(
    session: &mut ClientSession,
    backend: &mut Backend,
) -> Result<(), Failure> {
    let calls = backend.query_value(&format!("SHOW {CALLS}")).await?;
    let Some(calls) = calls.filter(|calls| !calls.is_empty()) else {
        return Ok(());
    };
    forget_calls(backend).await?;
    let invalid = || {
        let message = format!("{CALLS} is waltee's own setting; leave it alone");
        Failure::error(SqlState::INVALID_PARAMETER_VALUE, message)
    };
    let lsn = |text: &str| text.parse::<Lsn>().map_err(|_| invalid());
    for call in serde_json::Deserializer::from_str(&calls).into_iter::<Vec<Option<String>>>() {
        // The functions are strict.
        let call: Option<Vec<_>> = call.map_err(|_| invalid())?.into_iter().collect();
        match call.as_deref() {
            None => {}
            Some([slot]) => {
                check_allowed(backend, "pg_drop_replication_slot(name)").await?;
                session.remove_slot(&slot.parse()?, false).await?;
            }
            Some([slot, wanted, reached]) => {
                check_allowed(backend, "pg_replication_slot_advance(name, pg_lsn)").await?;
                advance(session, &slot.parse()?, lsn(wanted)?, lsn(reached)?).await?;
            }
            Some(_) => return Err(invalid()),
        }
    }
    Ok(())
}

/// Checks the rights of the current role, which after SET ROLE is not the one that logged in.
async fn check_allowed(backend: &mut Backend, function: &str) -> Result<(), Failure> {
    let query = format!(
        "SELECT (rolreplication OR rolsuper) \
         AND pg_catalog.has_function_privilege('pg_catalog.{function}', 'EXECUTE') \
         FROM pg_catalog.pg_roles WHERE rolname OPERATOR(pg_catalog.=) current_user"
    );
    if backend.query_value(&query).await?.as_deref() == Some("t") {
        return Ok(());
    }
    let message = format!(
        "permission denied for {function}; the current role needs the REPLICATION attribute, and EXECUTE on that function"
    );
    Err(Failure::error(SqlState::INSUFFICIENT_PRIVILEGE, message))
}

async fn forget_calls(backend: &mut Backend) -> Result<(), Failure> {
    backend
        .query_value(&format!("SET {CALLS} = ''"))
        .await
        .map(drop)
}

async fn advance(
    session: &ClientSession,
    name: &SlotName,
    wanted: Lsn,
    reached: Lsn,
) -> Result<(), Failure> {
    let lease = session.acquire(name).await?;
    let slot = lease.slot();
    slot.check(name)?;
    if slot.position == Lsn::ZERO || wanted < slot.position {
        let message = match slot.position {
            Lsn::ZERO => format!(
                "replication slot \"{name}\" cannot be advanced, as it has never reserved WAL"
            ),
            minimum => format!(
                "cannot advance replication slot to {wanted}, minimum is {minimum}; to go back, use waltee slot move"
            ),
        };
        return Err(Failure::error(SqlState::NOT_IN_PREREQUISITE_STATE, message));
    }
    let reached = reached.min(session.shared.spool.head().written);
    lease.update(|slot| match slot.logical {
        Some(_) => slot.confirm(reached, reached),
        None => slot.position = slot.position.max(reached),
    });
    blocking(move || lease.save()).await?;
    info!("advanced slot {name} to {reached}");
    Ok(())
}

/// Returns a row of `pg_replication_slots`. The standby takes the columns that its major has.
fn row(listed: &SlotInfo) -> serde_json::Value {
    let (slot, logical) = (&listed.slot, listed.slot.logical.as_ref());
    let lost = slot.condition == SlotState::Lost;
    let position = slot.reserved();
    let text = |lsn: Option<Lsn>| lsn.map(|lsn| lsn.to_string());
    json!({
        "slot_name": listed.name.as_str(),
        "plugin": logical.map(|it| &it.plugin),
        "slot_type": if logical.is_some() { "logical" } else { "physical" },
        "datoid": logical.map(|it| it.database.0),
        "temporary": listed.temporary,
        "active": listed.user.is_some(),
        "active_pid": listed.user,
        "restart_lsn": text(position.filter(|_| !lost)),
        "confirmed_flush_lsn": text(logical.and(position)),
        "wal_status": position.map(|_| if lost { "lost" } else { "reserved" }),
        "two_phase": logical.is_some_and(|it| it.two_phase.is_some()),
        "two_phase_at": text(logical.and_then(|it| it.two_phase)),
        "conflicting": logical.map(|_| false),
        "invalidation_reason": lost.then_some("wal_removed"),
        "failover": logical.is_some_and(|it| it.failover),
        "synced": false,
    })
}
