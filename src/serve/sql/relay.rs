//! Passing a client's messages to the standby, and the answers back.
//!
//! Each message is answered before the next is sent. That costs a round trip to a nearby server,
//! and lets waltee run statements of its own between any two.

use std::collections::HashMap;
use std::pin::pin;

use super::backend::{Backend, Outcome, Relay, unavailable};
use super::rewrite::{ClientStatement, Effects};
use super::{slots, snapshot};
use crate::serve::{ClientSession, Failure};
use crate::upstream::ClientLogin;
use crate::wire::backend::{self, TransactionStatus};
use crate::wire::{Frame, ProtocolError, ReplicationMode, SqlState};

/// Answers are sent on in pieces of this size, so a slow client holds up the standby.
const BACKLOG: usize = 64 << 10;
/// How many prepared statements and portals a session may have that waltee must remember.
const MAX_REMEMBERED: usize = 1000;
/// The server tells prepared statements and portals apart by this many bytes of their names.
const NAME_LENGTH: usize = 63;

/// The relaying of one message.
struct RelayCall<'a> {
    session: &'a mut ClientSession,
    relay: &'a mut Relay,
    /// The message that tells the client of success, until waltee agrees.
    held_completion: Option<Frame>,
    /// The open transaction is waltee's, in place of the implicit one of a query that it has split.
    implicit: bool,
}

impl ClientSession {
    /// Returns the client's login for the standby.
    pub(super) fn client_login(&self) -> Result<ClientLogin, Failure> {
        Ok(ClientLogin {
            user: self.login.user.clone(),
            database: self.database()?.name.clone(),
            key: self.login.key.clone(),
            settings: match self.login.mode {
                ReplicationMode::Ordinary => self.login.requested.clone(),
                // A copy prints its values as the stream does.
                _ => self.login.settings.in_force(),
            },
        })
    }

    /// Returns whether SQL can go to a standby.
    pub(in crate::serve) fn relays(&self) -> bool {
        self.shared.standby.is_some() && self.login.mode != ReplicationMode::Physical
    }

    /// Opens the session on the standby, unless it is open.
    pub(in crate::serve) async fn open_relay(&mut self) -> Result<(), Failure> {
        if self.relay.is_some() {
            return Ok(());
        }
        let (login, shared) = (self.client_login()?, self.shared.clone());
        let backend = self.cancellable(Backend::open(&shared, &login)).await?;
        if self.login.mode == ReplicationMode::Ordinary {
            for (name, value) in &backend.session.info.parameters {
                // A client that asks for a primary has to be content with this port.
                let hidden = name == "in_hot_standby";
                let value = if hidden { "off" } else { value };
                backend::parameter_status(self.connection.outbox.buffer(), name, value);
            }
        }
        self.relay = Some(Relay {
            backend,
            pinned: false,
            has_read: false,
            caught_up: false,
            remembered: HashMap::new(),
            slots_deferred: false,
        });
        Ok(())
    }

    /// Has the standby answer one message of the client's, up to but not including ReadyForQuery.
    /// This must not be dropped: it sees to cancel requests itself.
    pub(in crate::serve) async fn relay(&mut self, message: &Frame) -> Result<Outcome, Failure> {
        self.open_relay().await?;
        let Some(mut relay) = self.relay.take() else {
            return Ok(Outcome::Failed);
        };
        let mut call = RelayCall {
            session: self,
            relay: &mut relay,
            held_completion: None,
            implicit: false,
        };
        let outcome = call.handle(message).await;
        self.relay = Some(relay);
        outcome
    }

    /// Waits for the client's next message, passing on what the standby sends meanwhile.
    pub(in crate::serve) async fn next_message(&mut self) -> Result<Frame, Failure> {
        while let Some(Relay { backend, .. }) = &mut self.relay {
            let unsolicited = tokio::select! {
                biased;
                unsolicited = backend.receive() => unsolicited,
                message = self.connection.inbox.next() => return Ok(message?),
            };
            match unsolicited {
                Ok(frame) => {
                    self.send_to_client(&frame);
                    self.connection.outbox.flush().await?;
                }
                // Replication goes on without the standby.
                Err(_)
                    if self.login.mode == ReplicationMode::Logical
                        && backend.transaction == TransactionStatus::Idle =>
                {
                    self.relay = None;
                }
                Err(failure) => return Err(failure),
            }
        }
        Ok(self.connection.inbox.next().await?)
    }

    /// Appends what the standby has said for the client, and returns the state of the transaction.
    pub(in crate::serve) fn finish_relay(&mut self) -> TransactionStatus {
        let Some(relay) = &mut self.relay else {
            return TransactionStatus::Idle;
        };
        let transaction = relay.backend.transaction;
        relay.caught_up = false;
        if transaction == TransactionStatus::Idle {
            (relay.pinned, relay.has_read) = (false, false);
            relay.remembered.retain(|&(kind, _), _| kind == b'S');
        }
        for frame in std::mem::take(&mut relay.backend.unsolicited) {
            self.send_to_client(&frame);
        }
        transaction
    }

    fn send_to_client(&mut self, frame: &Frame) {
        let out = self.connection.outbox.buffer();
        match frame.tag {
            b'S' if self.login.mode != ReplicationMode::Ordinary => {}
            b'S' if frame.body.starts_with(b"in_hot_standby\0") => {}
            b'E' => with_remedy(frame).write(out),
            _ => frame.write(out),
        }
    }
}

impl RelayCall<'_> {
    async fn handle(&mut self, message: &Frame) -> Result<Outcome, Failure> {
        let malformed = ProtocolError::Malformed("string in a message");
        let strings = message.body.split_inclusive(|&byte| byte == 0);
        let mut strings = strings.filter(|it| it.ends_with(&[0]));
        let mut string = || strings.next().ok_or(malformed);
        match message.tag {
            b'Q' => self.query(message.text()?).await,
            b'P' => {
                let (name, sql) = (string()?, string()?);
                let types = &message.body[name.len() + sql.len()..];
                let sql = &sql[..sql.len() - 1];
                // The server refuses more than one, so several read no more than none.
                let (sql, effects) = match <[_; 1]>::try_from(self.statements(sql)?) {
                    Ok([statement]) if statement.is_rewritten() => {
                        (statement.text, statement.effects)
                    }
                    Ok([statement]) => (sql.into(), statement.effects),
                    Err(_) => (sql.into(), Effects::of_all(&[])),
                };
                self.catch_up(effects).await?;
                let outcome = self.forward(b'P', &[name, &sql, &[0], types]).await?;
                self.remember(outcome, b'S', name, effects)
            }
            b'B' => {
                let (portal, name) = (string()?, string()?);
                let effects = self.remembered_effects(b'S', name);
                self.prepare(effects).await?;
                let outcome = self.forward(b'B', &[&message.body]).await?;
                self.remember(outcome, b'P', portal, effects)
            }
            b'E' => {
                let effects = self.remembered_effects(b'P', string()?);
                let outcome = self.forward(b'E', &[&message.body]).await?;
                self.relay.caught_up = false;
                self.finish_statement(outcome, effects).await
            }
            tag => {
                if let (b'C', Some((&kind, name))) = (tag, message.body.split_first()) {
                    self.relay.remembered.remove(&key(kind, name));
                }
                self.forward(tag, &[&message.body]).await
            }
        }
    }

    /// Sends a query as it came, unless waltee has to act between its statements.
    async fn query(&mut self, sql: &[u8]) -> Result<Outcome, Failure> {
        let mut statements = self.statements(sql)?;
        let (pinned, has_read) = (self.relay.pinned, self.relay.has_read);
        let runs_alone = |it: &ClientStatement| {
            it.effects.needs_waltee() || it.is_rewritten() || pinned || has_read && it.effects.ends
        };
        if !statements.iter().any(runs_alone) {
            let (text, effects) = (sql.into(), Effects::of_all(&statements));
            statements = vec![ClientStatement { text, effects }];
        }
        let outcome = self.run(statements).await;
        let end = match outcome {
            Ok(Outcome::Done) if self.implicit => "COMMIT",
            Ok(Outcome::Failed) | Err(Failure::Error(_)) if self.implicit => "ROLLBACK",
            _ => return outcome,
        };
        self.relay.backend.query_value(end).await?;
        outcome
    }

    /// As in PostgreSQL, statements outside a block share a transaction, which a BEGIN takes over.
    async fn run(&mut self, statements: Vec<ClientStatement<'_>>) -> Result<Outcome, Failure> {
        let several = statements.len() > 1;
        for ClientStatement { text, effects } in statements {
            let backend = &mut self.relay.backend;
            if several && backend.transaction == TransactionStatus::Idle && !effects.begins {
                self.implicit = true;
                backend.query_value("BEGIN").await?;
            }
            self.prepare(effects).await?;
            let outcome = self.forward(b'Q', &[&text, &[0]]).await?;
            if self.finish_statement(outcome, effects).await? == Outcome::Failed {
                return Ok(Outcome::Failed);
            }
            self.implicit &=
                !effects.begins && self.relay.backend.transaction != TransactionStatus::Idle;
        }
        Ok(Outcome::Done)
    }

    fn statements<'s>(&mut self, sql: &'s [u8]) -> Result<Vec<ClientStatement<'s>>, Failure> {
        let profile = self.session.shared.primary.profile.borrow();
        let wal_level = profile.settings.get("wal_level").map_or("", String::as_str);
        let deferred = &mut self.relay.slots_deferred;
        Ok(ClientStatement::split(sql, wal_level, deferred)?)
    }

    /// Lets the standby replay all that a consumer can have been sent.
    async fn catch_up(&mut self, effects: Effects) -> Result<(), Failure> {
        if effects.reads_nothing || self.relay.pinned || self.relay.caught_up {
            return Ok(());
        }
        let (has_read, backend) = (self.relay.has_read, &mut self.relay.backend);
        if has_read && backend.transaction != TransactionStatus::Failed {
            // Its snapshot would show nothing more, and its locks may hold up the replay.
            let isolation = backend.query_value("SHOW transaction_isolation").await?;
            if let Some("repeatable read" | "serializable") = isolation.as_deref() {
                return Ok(());
            }
        }
        let shared = self.session.shared.clone();
        let emitted = shared.log.head().borrow().decoded;
        let explain = |cause: anyhow::Error| match has_read {
            true => unavailable(anyhow::anyhow!(
                "{cause:#}; this transaction's own locks may hold up the replay of DDL, so end it, or use REPEATABLE READ"
            )),
            false => unavailable(cause),
        };
        let replay = async { shared.standby()?.replay(emitted).await.map_err(explain) };
        self.session.cancellable(replay).await?;
        self.relay.caught_up = true;
        Ok(())
    }

    /// Prepares the standby for a statement with these effects.
    async fn prepare(&mut self, effects: Effects) -> Result<(), Failure> {
        self.catch_up(effects).await?;
        let (shared, backend) = (&self.session.shared, &mut self.relay.backend);
        if effects.slots {
            slots::publish(shared, backend).await?;
        }
        if effects.downgraded {
            let message =
                "a standby has no SERIALIZABLE transactions, so this one is REPEATABLE READ";
            backend::warning(self.session.connection.outbox.buffer(), message);
        }
        if effects.exports && self.relay.pinned {
            snapshot::check_exportable(shared, backend).await?;
        }
        Ok(())
    }

    /// Follows up a statement that has run, before the client is told that it has.
    async fn finish_statement(
        &mut self,
        outcome: Outcome,
        effects: Effects,
    ) -> Result<Outcome, Failure> {
        if outcome == Outcome::Failed {
            return Ok(outcome);
        }
        let backend = &mut self.relay.backend;
        let tag = self.held_completion.as_ref().map_or(&[][..], |it| &it.body);
        let read = |command: &&str| tag.starts_with(command.as_bytes());
        if self.relay.pinned && ["SELECT", "COPY", "FETCH"].iter().any(read) {
            snapshot::check_not_rewritten(backend).await?;
        }
        if effects.slots {
            slots::execute_calls(self.session, backend).await?;
        }
        self.relay.pinned = self.relay.pinned && !effects.ends || effects.imports;
        self.relay.has_read = self.relay.has_read && !effects.ends || !effects.snapshotless;
        self.send_completion();
        Ok(outcome)
    }

    fn remember(
        &mut self,
        outcome: Outcome,
        kind: u8,
        name: &[u8],
        effects: Effects,
    ) -> Result<Outcome, Failure> {
        let (remembered, key) = (&mut self.relay.remembered, key(kind, name));
        if outcome == Outcome::Done {
            remembered.remove(&key);
            if effects.needs_waltee() && remembered.len() >= MAX_REMEMBERED {
                let message = format!(
                    "a session may have {MAX_REMEMBERED} prepared statements about slots and snapshots; close some"
                );
                return Err(Failure::error(SqlState::PROGRAM_LIMIT_EXCEEDED, message));
            }
            if effects != Effects::default() && remembered.len() < MAX_REMEMBERED {
                remembered.insert(key, effects);
            }
        }
        Ok(outcome)
    }

    fn remembered_effects(&self, kind: u8, name: &[u8]) -> Effects {
        let effects = self.relay.remembered.get(&key(kind, name));
        effects.copied().unwrap_or_default()
    }

    /// Sends one message, and passes on its answer but for a final CommandComplete.
    async fn forward(&mut self, tag: u8, parts: &[&[u8]]) -> Result<Outcome, Failure> {
        let last: &[u8] = match tag {
            b'P' => b"1E",
            b'B' => b"2E",
            b'C' => b"3E",
            b'D' => b"TnE",
            b'E' => b"CIsE",
            _ => b"Z",
        };
        let backend = &mut self.relay.backend;
        backend.send(tag, parts);
        backend.in_batch = last != b"Z";
        if backend.in_batch {
            backend.send(b'H', &[]);
        }
        let cancel = self.session.permit.cancel.clone();
        let mut cancelled = pin!(cancel.notified());
        let mut outcome = Outcome::Done;
        loop {
            let (client, backend) = (&mut self.session.connection, &mut self.relay.backend);
            let full = client.outbox.backlog() >= BACKLOG;
            let frame = match if full { None } else { backend.buffered()? } {
                Some(frame) => frame,
                None => tokio::select! {
                    biased;
                    () = &mut cancelled => {
                        cancelled.set(cancel.notified());
                        backend.session.cancel().await;
                        continue;
                    }
                    frame = backend.receive(), if !full => frame?,
                    sent = client.outbox.flush(), if !client.outbox.is_flushed() => {
                        sent?;
                        continue;
                    }
                    closed = client.inbox.closed() => {
                        backend.session.cancel().await;
                        return Err(closed.into());
                    }
                },
            };
            match frame.tag {
                b'Z' => {}
                // The client's BEGIN is not to be warned of waltee's.
                b'N' if self.implicit
                    && frame.field(b'C') == Some(SqlState::ACTIVE_TRANSACTION.code()) => {}
                b'N' | b'S' | b'A' => self.session.send_to_client(&frame),
                b'C' => {
                    self.send_completion();
                    self.held_completion = Some(frame.clone());
                }
                _ => {
                    self.send_completion();
                    self.session.send_to_client(&frame);
                }
            }
            match frame.tag {
                b'E' => outcome = Outcome::Failed,
                b'G' => self.copy_in().await?,
                _ => {}
            }
            if last.contains(&frame.tag) {
                return Ok(outcome);
            }
        }
    }

    /// Relays the rows of a COPY FROM, which only a promoted standby asks for.
    async fn copy_in(&mut self) -> Result<(), Failure> {
        let (client, backend) = (&mut self.session.connection, &mut self.relay.backend);
        client.outbox.flush().await?;
        loop {
            let frame = client.inbox.next().await?;
            match frame.tag {
                b'd' | b'c' | b'f' => backend.send(frame.tag, &[&frame.body]),
                b'H' | b'S' => continue,
                tag => return Err(ProtocolError::Unexpected(tag).into()),
            }
            if frame.tag != b'd' {
                backend.send(b'H', &[]);
                return Ok(());
            }
            // If the standby is gone, reading its answer tells why.
            if backend.session.connection.outbox.flush().await.is_err() {
                return Ok(());
            }
        }
    }

    fn send_completion(&mut self) {
        if let Some(frame) = self.held_completion.take() {
            self.session.send_to_client(&frame);
        }
    }
}

/// Returns the key of a prepared statement or portal. `name` ends in a zero byte.
fn key(kind: u8, name: &[u8]) -> (u8, Vec<u8>) {
    let name = name.iter().take_while(|&&byte| byte != 0);
    (kind, name.take(NAME_LENGTH).copied().collect())
}

/// Adds a remedy to the standby's refusal of a write, which does not say that this port is no
/// primary's.
fn with_remedy(error: &Frame) -> Frame {
    const REMEDY: &[u8] = b"; waltee runs SQL on a standby, so run this on the primary";
    let read_only = error.field(b'C') == Some(SqlState::READ_ONLY_TRANSACTION.code());
    // The functions that refuse to run in recovery have no code of their own.
    const WAL_FUNCTIONS: [&str; 5] = [
        "pg_current_wal",
        "pg_switch_wal",
        "pg_walfile_name",
        "pg_create_restore",
        "pg_log_standby",
    ];
    let routine = error.field(b'R').unwrap_or_default();
    let in_recovery = error.field(b'C') == Some(SqlState::NOT_IN_PREREQUISITE_STATE.code())
        && WAL_FUNCTIONS
            .iter()
            .any(|it| routine.starts_with(it.as_bytes()));
    let mut body = Vec::new();
    for field in error.body.split(|&byte| byte == 0) {
        body.extend_from_slice(field);
        if field.starts_with(b"M") && (read_only || in_recovery) {
            body.extend_from_slice(REMEDY);
        }
        body.push(0);
    }
    body.pop();
    let (tag, body) = (error.tag, body.into());
    Frame { tag, body }
}
