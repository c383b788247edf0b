//! `writes = "primary"`: running on the primary what the standby cannot.
//!
//! A transaction starts on the standby. At its first write it is rolled back there, and run again
//! on the primary from its `journal`. The session's settings and prepared statements go with it,
//! and come back when it has ended. The standby must then replay its commit before it runs more.

use std::collections::BTreeSet;

use super::backend::{Backend, Outcome, Side, client_error};
use super::exchange::{Delivery, RelayCall, Reply};
use super::journal::{Entry, Obstacle};
use super::prepared::{Naming, Request};
use super::refusal::is_refusal;
use super::statement::Effects;
use crate::serve::Failure;
use crate::wire::backend::TransactionStatus;
use crate::wire::{Frame, ReplicationMode, SqlError, SqlState};

/// How many names of custom settings a session's SQL may have.
const MAX_SETTING_NAMES: usize = 1000;

/// Whether a session has something that would not be there if waltee opened it again.
const HOLDS_STATE: &str = "EXISTS (SELECT FROM pg_catalog.pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()) \
    OR EXISTS (SELECT FROM pg_catalog.pg_cursors WHERE is_holdable) OR EXISTS (SELECT FROM pg_listening_channels())";
/// The names of a session's temporary tables and held cursors.
const OWN_OBJECTS: &str = "ARRAY(SELECT relname::text FROM pg_catalog.pg_class \
    WHERE pg_my_temp_schema() <> 0 AND relnamespace = pg_my_temp_schema() \
    UNION ALL SELECT name FROM pg_catalog.pg_cursors WHERE is_holdable)";
/// A position after all that the session has written. Committing an xid has the WAL flushed that
/// far soon, even under `synchronous_commit = off`.
const WRITTEN: &str = "(SELECT CASE WHEN inserted <= pg_current_wal_flush_lsn() THEN inserted \
    WHEN txid_current() > 0 THEN inserted END FROM pg_current_wal_insert_lsn() AS inserted)";
const CATCHES_ERRORS: &[u8] = include_bytes!("catches_errors.sql");

impl RelayCall<'_> {
    /// Brings the session to the server on which a statement with these effects has to run.
    pub(super) async fn choose_side(&mut self, effects: &Effects) -> Result<(), Failure> {
        if !self.sends_writes() {
            return Ok(());
        }
        if self.relay.backend.side == Side::Primary
            && self.relay.backend.is_idle()
            && !effects.needs_primary
        {
            self.observe().await?;
            self.relay.leave_primary();
        }
        if self.relay.backend.side == Side::Primary {
            if effects.needs_standby {
                let message = "this statement deals with the standby's processes, slots or advisory locks, and its transaction runs on the primary; run it in a transaction that does not write";
                return Err(Failure::error(SqlState::FEATURE_NOT_SUPPORTED, message));
            }
            return Ok(());
        }
        if let Some(settings) = self.relay.pending_settings.clone() {
            // They may name a role that is new.
            self.wait_for_replay().await?;
            give_settings(&mut self.relay.backend, settings).await?;
            self.relay.pending_settings = None;
        }
        if effects.needs_standby {
            self.relay.transaction.journal.obstruct(Obstacle::Processes);
        }
        if effects.needs_primary && self.relay.backend.transaction != TransactionStatus::Failed {
            self.move_to_primary(false).await?;
        }
        Ok(())
    }

    /// Moves to the primary for a function that could catch the standby's refusal of a write.
    pub(super) async fn move_if_refusal_may_be_caught(
        &mut self,
        effects: &Effects,
    ) -> Result<(), Failure> {
        // The primary would refuse it too, unless it were a write to a temporary table.
        if self.relay.transaction.read_only == Some(true) && self.relay.on_primary.is_empty() {
            return Ok(());
        }
        let backend = &mut self.relay.backend;
        let has_failed = backend.transaction == TransactionStatus::Failed;
        if effects.names.is_empty() || backend.side == Side::Primary || has_failed {
            return Ok(());
        }
        match backend
            .ask(CATCHES_ERRORS, &[effects.names.as_bytes()])
            .await?
        {
            Ok(answer) if answer.as_deref() == Some("f") => Ok(()),
            Err(error) if !is_refusal(&error) => Err(SqlError::parse(&error).into()),
            _ => self.move_to_primary(false).await.map(drop),
        }
    }

    /// Has a message of the client's answered, by the primary if the standby refuses it.
    pub(super) async fn forward(
        &mut self,
        message: Frame,
        naming: Option<Naming>,
    ) -> Result<Outcome, Failure> {
        if !self.sends_writes() {
            return Ok(self.exchange(&message, Delivery::All).await?.outcome);
        }
        let request = self.relay.definitions.request(message, naming)?;
        let delivery = match self.relay.backend.side {
            Side::Standby => Delivery::UnlessRefused,
            Side::Primary => Delivery::All,
        };
        let mut reply = self.send(&request, delivery).await?;
        self.record(Entry::Client(request.clone(), reply.digest));
        if reply.withheld.is_some() {
            reply.outcome = self.move_to_primary(true).await?;
        }
        if reply.outcome == Outcome::Done {
            self.relay.definitions.apply(&request);
        }
        Ok(reply.outcome)
    }

    /// Gives the server in use the prepared statement that `naming` speaks of.
    pub(super) async fn align(&mut self, naming: Option<Naming>) -> Result<(), Failure> {
        if !self.sends_writes() || !matches!(naming, Some(Naming::Uses(_))) {
            return Ok(());
        }
        let (tag, body) = (b'H', Default::default());
        let request = self
            .relay
            .definitions
            .request(Frame { tag, body }, naming)?;
        align(&mut self.relay.backend, &request).await
    }

    /// Keeps every word in `text` that could be the name of a custom setting.
    pub(super) fn note_settings(&mut self, effects: &Effects, text: &[u8]) {
        if !effects.sets {
            return;
        }
        let is_in_name = |byte: &u8| byte.is_ascii_alphanumeric() || b"_.\"".contains(byte);
        let words = text.split(|byte| !is_in_name(byte));
        let words = words.map(|it| {
            String::from_utf8_lossy(it)
                .replace('"', "")
                .to_ascii_lowercase()
        });
        let is_name =
            |it: &String| it.len() < 128 && it.contains('.') && it.starts_with(|c: char| c > '9');
        let room = MAX_SETTING_NAMES.saturating_sub(self.relay.setting_names.len());
        (self.relay.setting_names).extend(words.filter(is_name).take(room));
    }

    /// Learns what waltee would need to know if the idle session were lost, or left.
    pub(super) async fn observe(&mut self) -> Result<(), Failure> {
        let relay = &mut *self.relay;
        if !relay.backend.is_idle() || !std::mem::take(&mut relay.unobserved) {
            return Ok(());
        }
        let backend = &mut relay.backend;
        if backend.side == Side::Standby {
            // An ordinary connection ends with its session on the standby in any case.
            if self.session.login.mode == ReplicationMode::Logical {
                let query = format!(
                    "SELECT {HOLDS_STATE} OR EXISTS (SELECT FROM pg_catalog.pg_prepared_statements WHERE from_sql) \
                     OR session_user <> (SELECT usename FROM pg_catalog.pg_stat_activity WHERE pid = pg_backend_pid())"
                );
                let answer = backend.ask_alone(query.as_bytes(), &[]).await?;
                backend.holds_state = answer.ok().flatten().as_deref() != Some("f");
            }
            return Ok(());
        }
        let (timeline, settings) = (
            self.session.shared.spool.head().timeline,
            settings(&relay.setting_names),
        );
        let query =
            format!("SELECT json_build_array({WRITTEN}, {settings}, {HOLDS_STATE}, {OWN_OBJECTS})");
        let answer = backend.query_value(&query).await.map_err(cannot_follow)?;
        let unreadable = || {
            cannot_follow(Failure::error(
                SqlState::INTERNAL_ERROR,
                "the primary's answer cannot be read",
            ))
        };
        let (written, settings, holds_state, names): (String, String, bool, Vec<String>) =
            serde_json::from_str(&answer.unwrap_or_default()).map_err(|_| unreadable())?;
        (backend.settings, backend.holds_state) = (settings, holds_state || !names.is_empty());
        relay.on_primary = names;
        (self.session).note_reported(timeline, written.parse().map_err(|_| unreadable())?);
        Ok(())
    }

    /// Runs the transaction so far on the primary. If the standby has `refused` its last message,
    /// the client gets the rest of the primary's answer to that, whose outcome is returned.
    async fn move_to_primary(&mut self, refused: bool) -> Result<Outcome, Failure> {
        if let Some(obstacle) = self.relay.transaction.journal.obstacle() {
            let message = format!(
                "this transaction runs on the standby and {obstacle}, so it cannot move to the primary to write; write in a transaction of its own"
            );
            return Err(Failure::error(SqlState::READ_ONLY_TRANSACTION, message));
        }
        if self.relay.other.is_none() {
            let shared = self.session.shared.clone();
            let pid = self.session.permit.activity.pid();
            let open = Backend::open_primary(&shared, &self.relay.login, pid);
            self.relay.other = Some(self.session.cancellable(open).await?);
        }
        let is_block = self.relay.backend.transaction != TransactionStatus::Idle;
        self.carry_session_over().await.map_err(cannot_follow)?;

        let (entries, mut outcome) = (self.relay.transaction.journal.take(), Outcome::Done);
        for (index, entry) in entries.iter().enumerate() {
            let (request, delivery) = match entry {
                Entry::Own(sql) => {
                    self.relay.backend.query_value(sql).await?;
                    continue;
                }
                Entry::Client(request, had) if refused && index + 1 == entries.len() => {
                    (request, Delivery::After(*had))
                }
                Entry::Client(request, had) => (request, Delivery::Nothing(*had)),
            };
            let reply = self.send(request, delivery).await?;
            if reply.differs {
                return Err(other_answer(reply).into());
            }
            outcome = reply.outcome;
        }
        // A batch does not tell that the journal has begun a block.
        if is_block && self.relay.backend.in_batch {
            self.relay.backend.transaction = TransactionStatus::Open;
        }
        Ok(outcome)
    }

    /// Ends the transaction on the standby, and gives the primary the session as it was before that.
    async fn carry_session_over(&mut self) -> Result<(), Failure> {
        let relay = &mut *self.relay;
        let standby = &mut relay.backend;
        // The end of a batch would commit what it has set.
        if standby.in_batch && !standby.skipping && relay.transaction.has_run {
            standby.query_value("ROLLBACK").await?;
        }
        standby.end_batch().await?;
        if !standby.is_idle() {
            standby.query_value("ROLLBACK").await?;
        }
        let query = format!("SELECT {}", settings(&relay.setting_names));
        let answer = standby.ask_alone(query.as_bytes(), &[]).await?;
        standby.settings = answer.map_err(|it| client_error(&it))?.unwrap_or_default();
        standby.unsolicited.clear();
        let settings = standby.settings.clone();
        relay.switch();
        relay.unobserved = true;
        for backend in std::iter::once(&mut relay.backend).chain(&mut relay.other) {
            for name in backend.definitions.outdated(&relay.definitions) {
                backend.close(b'S', &name).await?;
                backend.definitions.set(&name, None);
            }
        }
        give_settings(&mut relay.backend, settings).await
    }

    async fn send(&mut self, request: &Request, delivery: Delivery) -> Result<Reply, Failure> {
        // A Close needs no statement, and the server would parse none in a failed transaction.
        if request.message.tag != b'C' {
            align(&mut self.relay.backend, request).await?;
        }
        let reply = self.exchange(&request.message, delivery).await?;
        let definitions = &mut self.relay.backend.definitions;
        if request.message.tag == b'Q' {
            definitions.set(b"", None);
        }
        if reply.outcome == Outcome::Done {
            definitions.apply(request);
        }
        Ok(reply)
    }
}

/// Makes the name in `request` stand for what it did when the client sent that.
async fn align(backend: &mut Backend, request: &Request) -> Result<(), Failure> {
    let before = request.before.as_ref();
    let Some(name) = request
        .name()
        .filter(|it| !backend.definitions.has(it, before))
    else {
        return Ok(());
    };
    if !backend.definitions.has(name, None) {
        backend.close(b'S', name).await?;
        backend.definitions.set(name, None);
    }
    if let Some(definition) = before {
        backend.define(definition).await?;
        backend.definitions.set(name, before.cloned());
    }
    Ok(())
}

/// Returns an expression for what the client has set, with the role last. It is in hex, which reads
/// the same in every client encoding.
fn settings(custom: &BTreeSet<String>) -> String {
    let custom = Vec::from_iter(custom.iter().map(String::as_str)).join(",");
    format!(
        "(WITH listed AS (SELECT name, setting, source FROM pg_catalog.pg_settings) \
         SELECT encode(convert_to(json_object_agg(name, value ORDER BY turn, name)::text, getdatabaseencoding()), 'hex') \
         FROM (SELECT 1, name, setting FROM listed WHERE source = 'session' \
         AND name NOT IN ('transaction_isolation', 'transaction_read_only', 'transaction_deferrable') \
         UNION ALL SELECT 1, name, current_setting(name, true) FROM unnest('{{{custom}}}'::text[]) AS name \
         WHERE name NOT IN (SELECT lower(name) FROM listed) \
         UNION ALL SELECT 2, 'session_authorization', session_user::text \
         UNION ALL SELECT 3, 'role', current_setting('role')) AS settings (turn, name, value) \
         WHERE value IS NOT NULL)"
    )
}

/// Gives an idle session the settings that [`settings`] has read from the other.
async fn give_settings(backend: &mut Backend, settings: String) -> Result<(), Failure> {
    const APPLY: &[u8] = b"SELECT count(set_config(key, value, false)) \
        FROM json_each_text(convert_from(decode($1, 'hex'), getdatabaseencoding())::json)";
    if backend.settings == settings {
        return Ok(());
    }
    let give = async {
        for reset in ["RESET SESSION AUTHORIZATION", "SET ROLE NONE", "RESET ALL"] {
            backend.query_value(reset).await?;
        }
        let answer = backend.ask_alone(APPLY, &[settings.as_bytes()]).await?;
        answer.map_err(|it| Failure::from(client_error(&it)))
    };
    give.await.map_err(cannot_follow)?;
    // The client knows of these values already.
    backend.unsolicited.retain(|it| it.tag != b'S');
    backend.settings = settings;
    Ok(())
}

/// Ends a connection whose two sessions may no longer agree.
fn cannot_follow(failure: Failure) -> Failure {
    match failure {
        Failure::Error(error) => {
            let message = format!(
                "cannot carry this session between the standby and the primary: {error}; connect again"
            );
            Failure::fatal(error.state, message)
        }
        other => other,
    }
}

fn other_answer(reply: Reply) -> SqlError {
    let message = "this transaction has to move to the primary to write, and what it has read so far is not the same there; try again, or write before you read";
    match reply.withheld {
        Some(error) => SqlError::parse(&error),
        None => SqlError::new(SqlState::SERIALIZATION_FAILURE, message),
    }
}
