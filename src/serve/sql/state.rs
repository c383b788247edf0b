//! What the substitutes in a statement read: waltee's positions, slots and sessions.

use std::fmt::Write;
use std::time::Duration;

use serde_json::{Map, Value, json};

use super::exchange::RelayCall;
use super::prepared::key;
use super::sessions::Published;
use super::substitutes::{CALLS, STATE, TWIN_PREFIX, Uses};
use crate::datum::write_timestamptz;
use crate::serve::activity::{Activity, Sender, Status};
use crate::serve::{Failure, Shared, roles};
use crate::store::{SlotInfo, SlotState};
use crate::wal::{Lsn, Oid, Timestamp};

const ROLE_PG_READ_ALL_STATS: Oid = Oid(3375);

impl RelayCall<'_> {
    /// Hands the server what a statement `uses`.
    pub(super) async fn publish(&mut self, uses: Uses, portal: &[u8]) -> Result<(), Failure> {
        if uses.has(Uses::TWINS) {
            self.publish_twins().await?;
        }
        if uses.without(Uses::TWINS).is_empty() {
            return Ok(());
        }
        let shared = self.session.shared.clone();
        let (mut state, mut published) = (Map::new(), Published::default());
        if uses.has(Uses::START) {
            let (timeline, start) = self.session.start_of_new_slot().await?;
            published.start = Some((timeline, start));
            state.insert("start".into(), start.to_string().into());
        }
        if uses.has(Uses::SLOTS) {
            published.slots = shared.slots.list();
            let pid = |slot: &SlotInfo| slot.user.map(|id| self.session.permit.pid_of(id));
            let slots = published.slots.iter().map(|it| slot_row(it, pid(it)));
            state.insert("pg_replication_slots".into(), slots.collect());
            let logical = published
                .slots
                .iter()
                .filter(|it| it.slot.logical.is_some());
            state.insert(
                "pg_stat_replication_slots".into(),
                logical.map(totals_row).collect(),
            );
        }
        if uses.has(Uses::SESSIONS) {
            self.list_sessions(&mut state, &mut published).await?;
        }
        // It is read last, so that no other position is beyond it.
        published.end = shared.spool.head().written;
        state.insert("end".into(), published.end.to_string().into());
        state.insert("oldest".into(), shared.spool.start().to_string().into());
        self.run_own(set_json(STATE, &state.into())).await?;
        published.portal = key(portal);
        self.relay.transaction.published = published;
        match uses.has(Uses::CALLS) {
            true => self.run_own(format!("SET {CALLS} = ''")).await,
            false => Ok(()),
        }
    }

    async fn publish_twins(&mut self) -> Result<(), Failure> {
        let by_default = self
            .relay
            .backend
            .parameter("default_transaction_read_only")
            == "on";
        let read_only = self.relay.transaction.read_only.unwrap_or(by_default);
        let wal_level = {
            let profile = self.session.shared.primary.profile.borrow();
            profile
                .settings
                .get("wal_level")
                .cloned()
                .unwrap_or_default()
        };
        for (name, value) in [
            ("in_hot_standby", "off"),
            (
                "transaction_read_only",
                if read_only { "on" } else { "off" },
            ),
            ("wal_level", &wal_level),
        ] {
            let value = value.replace(|c: char| !c.is_ascii_alphabetic(), "");
            (self.run_own(format!("SET {TWIN_PREFIX}{name} = '{value}'"))).await?;
        }
        Ok(())
    }

    /// Lists the sessions, with as much of each as PostgreSQL would show the current role. The
    /// client can read the setting, so nothing else may be in it.
    async fn list_sessions(
        &mut self,
        state: &mut Map<String, Value>,
        published: &mut Published,
    ) -> Result<(), Failure> {
        let sessions = self.session.permit.sessions().into_iter();
        let sessions: Vec<_> = sessions
            .map(|it| (status_of(&it, &self.session.shared), it))
            .collect();
        let roles = sessions
            .iter()
            .filter_map(|it| it.0.role)
            .chain([ROLE_PG_READ_ALL_STATS]);
        let query = format!(
            "SELECT pg_catalog.json_agg(oid::pg_catalog.int8) FROM pg_catalog.pg_roles \
             WHERE oid OPERATOR(pg_catalog.=) ANY ('{{{}}}') AND pg_catalog.pg_has_role(oid, 'USAGE')",
            roles.map(|it| it.to_string()).collect::<Vec<_>>().join(",")
        );
        let held = self.relay.backend.query_value(&query).await?;
        let held: Vec<Oid> = serde_json::from_str(&held.unwrap_or_default()).unwrap_or_default();
        let reads_all = held.contains(&ROLE_PG_READ_ALL_STATS);

        let (mut senders, mut backends, mut activities) = (Vec::new(), Map::new(), Vec::new());
        for (status, activity) in sessions {
            for pid in [activity.id].into_iter().chain(status.backend) {
                backends.insert(pid.to_string(), status.backend.into());
                published.sessions.insert(pid, activity.clone());
            }
            let Some(sender) = status.sender else {
                continue;
            };
            let is_own = status.role.is_some_and(|it| held.contains(&it));
            let shared = session_row(&activity, &status, reads_all || is_own);
            senders.push(merged(&shared, reads_all.then(|| sender_row(&sender))));
            // While it runs SQL, the standby's own row says more.
            if status.backend.is_none() || sender.is_streaming() {
                let running = if sender.is_streaming() {
                    "active"
                } else {
                    "idle"
                };
                let details = json!({ "state": running, "backend_type": "walsender", "query": "" });
                activities.push(merged(&shared, (reads_all || is_own).then_some(details)));
            }
        }
        state.insert("pg_stat_replication".into(), senders.into());
        state.insert("pg_stat_activity".into(), activities.into());
        state.insert("backends".into(), backends.into());
        Ok(())
    }
}

/// Returns a session's status, with its role if that has become known since it logged in.
pub fn status_of(activity: &Activity, shared: &Shared) -> Status {
    let (mut status, directory) = (activity.status(), shared.directory.borrow());
    let look_up = || Some(roles::find(directory.as_ref()?, &status.user)?.oid);
    status.role = status.role.or_else(look_up);
    status
}

/// Returns a statement that sets `name` to `value`. Its text is ASCII with no `$`, so it reads the
/// same in every client encoding and cannot end its quotes.
pub fn set_json(name: &str, value: &Value) -> String {
    let mut text = String::new();
    for unit in value.to_string().encode_utf16() {
        match u8::try_from(unit) {
            Ok(byte) if byte.is_ascii() && byte != b'$' => text.push(byte.into()),
            _ => write!(text, "\\u{unit:04x}").expect("a String takes any write"),
        }
    }
    format!("SET {name} = $${text}$$")
}

/// Returns a row of `pg_replication_slots`. The server takes the columns that its major has.
fn slot_row(listed: &SlotInfo, pid: Option<u32>) -> Value {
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
        "active": pid.is_some(),
        "active_pid": pid.filter(|&it| it != 0),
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

/// Returns a row of `pg_stat_replication_slots`. No consumer spills or streams on its own account.
fn totals_row(listed: &SlotInfo) -> Value {
    let (transactions, bytes) = listed.totals;
    json!({
        "slot_name": listed.name.as_str(),
        "spill_txns": 0, "spill_count": 0, "spill_bytes": 0,
        "stream_txns": 0, "stream_count": 0, "stream_bytes": 0,
        "mem_exceeded_count": 0, "slotsync_skip_count": 0,
        "total_txns": transactions, "total_bytes": bytes,
    })
}

/// Returns the columns that `pg_stat_activity` and `pg_stat_replication` share.
fn session_row(activity: &Activity, status: &Status, with_details: bool) -> Value {
    let database = status.database.map(|it| it.0);
    let public = json!({
        "pid": status.backend.unwrap_or(activity.id),
        "datoid": database,
        "datid": database,
        "usesysid": status.role.map(|it| it.0),
        "application_name": status.application_name,
    });
    let details = json!({
        "client_addr": activity.peer.ip().to_canonical().to_string(),
        "client_port": activity.peer.port(),
        "backend_start": timestamp(activity.started),
    });
    merged(&public, with_details.then_some(details))
}

fn sender_row(sender: &Sender) -> Value {
    let lsn = |lsn: Lsn| (lsn != Lsn::ZERO).then(|| lsn.to_string());
    let lag = |lag: Option<Duration>| lag.map(|it| format!("{:.6} seconds", it.as_secs_f64()));
    let ([write_lsn, flush_lsn, replay_lsn], [write_lag, flush_lag, replay_lag]) =
        (sender.confirmed.map(lsn), sender.lag.map(lag));
    // A client may send any number for the time, and the server would refuse one out of range.
    let is_plausible = |time: &Timestamp| (1..1 << 56).contains(&time.0);
    json!({
        "state": sender.state.name(),
        "sent_lsn": lsn(sender.sent),
        "write_lsn": write_lsn, "flush_lsn": flush_lsn, "replay_lsn": replay_lsn,
        "write_lag": write_lag, "flush_lag": flush_lag, "replay_lag": replay_lag,
        "sync_priority": 0, "sync_state": "async",
        "reply_time": sender.reply_time.filter(is_plausible).map(timestamp),
    })
}

fn merged(row: &Value, more: Option<Value>) -> Value {
    let columns = [row].into_iter().chain(&more).filter_map(Value::as_object);
    Value::Object(columns.flat_map(Map::clone).collect())
}

fn timestamp(time: Timestamp) -> String {
    let mut text = Vec::new();
    write_timestamptz(time, &mut text);
    String::from_utf8_lossy(&text).into_owned()
}
