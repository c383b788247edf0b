//! Passing a client's messages to the standby, and the answers back.
//!
//! Each message is answered before the next is sent. That costs a round trip to a nearby server,
//! and lets waltee run statements of its own between any two.

use std::collections::HashMap;
use std::pin::pin;

use bytes::Bytes;

use super::backend::{Backend, unavailable};
use super::rewrite::{Needs, Statement};
use super::{slots, snapshot};
use crate::serve::{Failure, Session};
use crate::upstream::ClientLogin;
use crate::wire::backend::{self, Transaction};
use crate::wire::{Frame, Mode, ProtocolError, SqlState};

/// Answers are sent on in pieces of this size, so a slow client holds up the standby.
const BACKLOG: usize = 64 << 10;
/// How many prepared statements and portals a session may have that waltee must remember.
const MAX_REMEMBERED: usize = 1000;
/// The server tells prepared statements and portals apart by this many bytes of their names.
const NAME_LENGTH: usize = 63;

/// A session's state on the standby.
pub struct Relay {
    pub backend: Backend,
    /// The transaction reads a snapshot that belongs to a slot, or may.
    pub pinned: bool,
    /// A statement of this transaction has taken a snapshot, and may have left locks.
    has_read: bool,
    /// The standby has caught up for this query, or the statement that is being parsed and bound.
    caught_up: bool,
    /// What prepared statements (`S`) and portals (`P`) need, unless it is the default.
    remembered: HashMap<(u8, Vec<u8>), Needs>,
    /// SQL that speaks of slots was kept by PREPARE or DECLARE.
    slots_deferred: bool,
}

/// How the standby answered.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    Done,
    /// The client has been sent the error.
    Failed,
}

/// A [`Relay`] at work.
struct Turn<'a> {
    session: &'a mut Session,
    relay: &'a mut Relay,
    /// The message that tells the client of success, until waltee agrees.
    held: Option<Frame>,
    /// The open transaction is waltee's, in place of the implicit one of a query that it has split.
    implicit: bool,
}

impl Session {
    /// Who the client is on the standby.
    pub(super) fn guest(&self) -> Result<ClientLogin, Failure> {
        Ok(ClientLogin {
            user: self.login.user.clone(),
            database: self.database()?.name.clone(),
            key: self.login.key.clone(),
            settings: match self.login.mode {
                Mode::Ordinary => self.login.requested.clone(),
                // A copy prints its values as the stream does.
                _ => self.login.settings.in_force(),
            },
        })
    }

    /// Whether SQL can go to a standby.
    pub(in crate::serve) fn relays(&self) -> bool {
        self.shared.standby.is_some() && self.login.mode != Mode::Physical
    }

    /// Opens the session on the standby, unless it is open.
    pub(in crate::serve) async fn open_relay(&mut self) -> Result<(), Failure> {
        if self.relay.is_some() {
            return Ok(());
        }
        let (guest, shared) = (self.guest()?, self.shared.clone());
        let backend = self.patiently(Backend::open(&shared, &guest)).await?;
        if self.login.mode == Mode::Ordinary {
            for (name, value) in &backend.visit.info.parameters {
                // A client that asks for a primary has to be content with this port.
                let value = if name == "in_hot_standby" {
                    "off"
                } else {
                    value
                };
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
    pub(in crate::serve) async fn relay(&mut self, message: &Frame) -> Result<Verdict, Failure> {
        self.open_relay().await?;
        let Some(mut relay) = self.relay.take() else {
            return Ok(Verdict::Failed);
        };
        let mut turn = Turn {
            session: self,
            relay: &mut relay,
            held: None,
            implicit: false,
        };
        let verdict = turn.take(message).await;
        self.relay = Some(relay);
        verdict
    }

    /// The client's next message. Meanwhile the standby may have something to say, or hang up.
    pub(in crate::serve) async fn next_message(&mut self) -> Result<Frame, Failure> {
        while let Some(Relay { backend, .. }) = &mut self.relay {
            let unasked = tokio::select! {
                biased;
                unasked = backend.receive() => unasked,
                message = self.connection.inbox.next() => return Ok(message?),
            };
            match unasked {
                Ok(frame) => {
                    self.pass_on(&frame);
                    self.connection.outbox.flush().await?;
                }
                // Replication goes on without the standby.
                Err(_)
                    if self.login.mode == Mode::Logical
                        && backend.transaction == Transaction::Idle =>
                {
                    self.relay = None;
                }
                Err(failure) => return Err(failure),
            }
        }
        Ok(self.connection.inbox.next().await?)
    }

    /// Appends what the standby has said for the client, and gives the state of the transaction.
    pub(in crate::serve) fn finish_relay(&mut self) -> Transaction {
        let Some(relay) = &mut self.relay else {
            return Transaction::Idle;
        };
        let transaction = relay.backend.transaction;
        relay.caught_up = false;
        if transaction == Transaction::Idle {
            (relay.pinned, relay.has_read) = (false, false);
            relay.remembered.retain(|&(kind, _), _| kind == b'S');
        }
        for frame in std::mem::take(&mut relay.backend.unasked) {
            self.pass_on(&frame);
        }
        transaction
    }

    fn pass_on(&mut self, frame: &Frame) {
        let out = self.connection.outbox.buffer();
        match frame.tag {
            b'S' if self.login.mode != Mode::Ordinary => {}
            b'S' if frame.body.starts_with(b"in_hot_standby\0") => {}
            b'E' => with_remedy(frame).write(out),
            _ => frame.write(out),
        }
    }
}

impl Turn<'_> {
    async fn take(&mut self, message: &Frame) -> Result<Verdict, Failure> {
        let malformed = ProtocolError::Malformed("string in a message");
        let mut strings = message.body.split_inclusive(|&byte| byte == 0);
        let mut string = || {
            strings
                .next()
                .filter(|it| it.ends_with(&[0]))
                .ok_or(malformed)
        };
        match message.tag {
            b'Q' => self.query(message.text()?).await,
            b'P' => {
                let (name, sql) = (string()?, string()?);
                let (sql, types) = (
                    &sql[..sql.len() - 1],
                    &message.body[name.len() + sql.len()..],
                );
                // The server refuses more than one, so several read no more than none.
                let (sql, needs) = match <[_; 1]>::try_from(self.statements(sql)?) {
                    Ok([statement]) if statement.is_rewritten() => {
                        (statement.text, statement.needs)
                    }
                    Ok([statement]) => (sql.into(), statement.needs),
                    Err(_) => (sql.into(), Needs::of_all(&[])),
                };
                self.catch_up(needs).await?;
                let verdict = self.pass(b'P', &[name, &sql, &[0], types]).await?;
                self.remember(verdict, b'S', name, needs)
            }
            b'B' => {
                let (portal, name) = (string()?, string()?);
                let needs = self.recall(b'S', name);
                self.prepare(needs).await?;
                let verdict = self.pass(b'B', &[&message.body]).await?;
                self.remember(verdict, b'P', portal, needs)
            }
            b'E' => {
                let needs = self.recall(b'P', string()?);
                let verdict = self.pass(b'E', &[&message.body]).await?;
                self.relay.caught_up = false;
                self.conclude(verdict, needs).await
            }
            tag => {
                if let (b'C', Some((&kind, name))) = (tag, message.body.split_first()) {
                    self.relay.remembered.remove(&key(kind, name));
                }
                self.pass(tag, &[&message.body]).await
            }
        }
    }

    /// A query goes as it came, unless waltee has to act between its statements.
    async fn query(&mut self, sql: &[u8]) -> Result<Verdict, Failure> {
        let mut statements = self.statements(sql)?;
        let (pinned, has_read) = (self.relay.pinned, self.relay.has_read);
        let apart = |it: &Statement| {
            it.needs.acts() || it.is_rewritten() || pinned || has_read && it.needs.ends
        };
        if !statements.iter().any(apart) {
            let (text, needs) = (sql.into(), Needs::of_all(&statements));
            statements = vec![Statement { text, needs }];
        }
        let outcome = self.run(statements).await;
        let end = match outcome {
            Ok(Verdict::Done) if self.implicit => "COMMIT",
            Ok(Verdict::Failed) | Err(Failure::Error(_)) if self.implicit => "ROLLBACK",
            _ => return outcome,
        };
        self.relay.backend.ask(end).await?;
        outcome
    }

    /// As in PostgreSQL, statements outside a block share a transaction, which a BEGIN takes over.
    async fn run(&mut self, statements: Vec<Statement<'_>>) -> Result<Verdict, Failure> {
        let several = statements.len() > 1;
        for Statement { text, needs } in statements {
            let backend = &mut self.relay.backend;
            if several && backend.transaction == Transaction::Idle && !needs.begins {
                self.implicit = true;
                backend.ask("BEGIN").await?;
            }
            self.prepare(needs).await?;
            let verdict = self.pass(b'Q', &[&text, &[0]]).await?;
            if self.conclude(verdict, needs).await? == Verdict::Failed {
                return Ok(Verdict::Failed);
            }
            self.implicit &= !needs.begins && self.relay.backend.transaction != Transaction::Idle;
        }
        Ok(Verdict::Done)
    }

    fn statements<'s>(&mut self, sql: &'s [u8]) -> Result<Vec<Statement<'s>>, Failure> {
        let profile = self.session.shared.primary.profile.borrow();
        let wal_level = profile.settings.get("wal_level").map_or("", String::as_str);
        let deferred = &mut self.relay.slots_deferred;
        Ok(Statement::split(sql, wal_level, deferred)?)
    }

    /// Lets the standby replay all that a consumer can have been sent.
    async fn catch_up(&mut self, needs: Needs) -> Result<(), Failure> {
        if needs.reads_nothing || self.relay.pinned || self.relay.caught_up {
            return Ok(());
        }
        let (has_read, backend) = (self.relay.has_read, &mut self.relay.backend);
        if has_read && backend.transaction != Transaction::Failed {
            // Its snapshot would show nothing more, and its locks may hold up the replay.
            let isolation = backend.ask("SHOW transaction_isolation").await?;
            if matches!(
                isolation.as_deref(),
                Some("repeatable read" | "serializable")
            ) {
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
        self.session.patiently(replay).await?;
        self.relay.caught_up = true;
        Ok(())
    }

    /// Comes before a statement runs.
    async fn prepare(&mut self, needs: Needs) -> Result<(), Failure> {
        self.catch_up(needs).await?;
        let (shared, backend) = (&self.session.shared, &mut self.relay.backend);
        if needs.slots {
            slots::publish(shared, backend).await?;
        }
        if needs.relaxed {
            let message =
                "a standby has no SERIALIZABLE transactions, so this one is REPEATABLE READ";
            backend::warning(self.session.connection.outbox.buffer(), message);
        }
        if needs.exports && self.relay.pinned {
            snapshot::check_exportable(shared, backend).await?;
        }
        Ok(())
    }

    /// Comes after a statement has run, and before the client is told that it has.
    async fn conclude(&mut self, verdict: Verdict, needs: Needs) -> Result<Verdict, Failure> {
        if verdict == Verdict::Failed {
            return Ok(verdict);
        }
        let backend = &mut self.relay.backend;
        let tag = self.held.as_ref().map_or(&[][..], |it| &it.body);
        let read = |command: &&str| tag.starts_with(command.as_bytes());
        if self.relay.pinned && ["SELECT", "COPY", "FETCH"].iter().any(read) {
            snapshot::check_not_rewritten(backend).await?;
        }
        if needs.slots {
            slots::carry_out(self.session, backend).await?;
        }
        self.relay.pinned = self.relay.pinned && !needs.ends || needs.imports;
        self.relay.has_read = self.relay.has_read && !needs.ends || !needs.snapshotless;
        self.release();
        Ok(verdict)
    }

    fn remember(
        &mut self,
        verdict: Verdict,
        kind: u8,
        name: &[u8],
        needs: Needs,
    ) -> Result<Verdict, Failure> {
        let (remembered, key) = (&mut self.relay.remembered, key(kind, name));
        if verdict == Verdict::Done {
            remembered.remove(&key);
            if needs.acts() && remembered.len() >= MAX_REMEMBERED {
                let message = format!(
                    "a session may have {MAX_REMEMBERED} prepared statements about slots and snapshots; close some"
                );
                return Err(Failure::error(SqlState::PROGRAM_LIMIT_EXCEEDED, message));
            }
            if needs != Needs::default() && remembered.len() < MAX_REMEMBERED {
                remembered.insert(key, needs);
            }
        }
        Ok(verdict)
    }

    fn recall(&self, kind: u8, name: &[u8]) -> Needs {
        let needs = self.relay.remembered.get(&key(kind, name));
        needs.copied().unwrap_or_default()
    }

    /// Sends one message, and passes on its answer but for a final CommandComplete.
    async fn pass(&mut self, tag: u8, parts: &[&[u8]]) -> Result<Verdict, Failure> {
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
        let cancel = self.session.cancel_requests();
        let mut cancelled = pin!(cancel.notified());
        let mut verdict = Verdict::Done;
        loop {
            let (client, backend) = (&mut self.session.connection, &mut self.relay.backend);
            let full = client.outbox.backlog() >= BACKLOG;
            let frame = match if full { None } else { backend.buffered()? } {
                Some(frame) => frame,
                None => tokio::select! {
                    biased;
                    () = &mut cancelled => {
                        cancelled.set(cancel.notified());
                        backend.visit.cancel().await;
                        continue;
                    }
                    frame = backend.receive(), if !full => frame?,
                    sent = client.outbox.flush(), if !client.outbox.is_flushed() => {
                        sent?;
                        continue;
                    }
                    closed = client.inbox.closed() => {
                        backend.visit.cancel().await;
                        return Err(closed.into());
                    }
                },
            };
            match frame.tag {
                b'Z' => {}
                // The client's BEGIN is not to be warned of waltee's.
                b'N' if self.implicit
                    && frame.field(b'C') == Some(SqlState::ACTIVE_TRANSACTION.code()) => {}
                b'N' | b'S' | b'A' => self.session.pass_on(&frame),
                b'C' => {
                    self.release();
                    self.held = Some(frame.clone());
                }
                _ => {
                    self.release();
                    self.session.pass_on(&frame);
                }
            }
            match frame.tag {
                b'E' => verdict = Verdict::Failed,
                b'G' => self.copy_in().await?,
                _ => {}
            }
            if last.contains(&frame.tag) {
                return Ok(verdict);
            }
        }
    }

    /// Only a standby that has been promoted asks for rows.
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
            if backend.visit.connection.outbox.flush().await.is_err() {
                return Ok(());
            }
        }
    }

    fn release(&mut self) {
        if let Some(frame) = self.held.take() {
            self.session.pass_on(&frame);
        }
    }
}

/// What a prepared statement or portal is remembered by. `name` ends in a zero byte.
fn key(kind: u8, name: &[u8]) -> (u8, Vec<u8>) {
    let name = name.iter().take_while(|&&byte| byte != 0);
    (kind, name.take(NAME_LENGTH).copied().collect())
}

/// The standby's refusal of a write does not say that this port is no primary's.
fn with_remedy(error: &Frame) -> Frame {
    const REMEDY: &[u8] = b"; waltee runs SQL on a standby, so run this on the primary";
    let read_only = error.field(b'C') == Some(SqlState::READ_ONLY_TRANSACTION.code());
    let in_recovery = error.field(b'M') == Some(b"recovery is in progress");
    let mut body = Vec::new();
    for field in error.body.split(|&byte| byte == 0) {
        body.extend_from_slice(field);
        if field.starts_with(b"M") && (read_only || in_recovery) {
            body.extend_from_slice(REMEDY);
        }
        body.push(0);
    }
    body.pop();
    Frame {
        tag: error.tag,
        body: Bytes::from(body),
    }
}
