//! Passing a client's messages to the standby, and the answers back.
//!
//! Each message is answered before the next is sent. That costs a round trip to a nearby server,
//! and lets waltee run statements of its own between any two.

use std::sync::Arc;
use std::time::Duration;

use anyhow::anyhow;
use tokio::time::timeout;

use super::backend::{Backend, OWN_NAME, Outcome, Side, unavailable};
use super::exchange::RelayCall;
use super::journal::{Entry, Obstacle};
use super::prepared::{Naming, key};
use super::sessions::Relay;
use super::snapshot;
use super::statement::{ClientStatement, Context, Effects};
use super::substitutes::Uses;
use crate::serve::Failure;
use crate::wire::backend::{self, TransactionStatus};
use crate::wire::{Frame, ProtocolError, SqlState};

/// How many prepared statements and portals a session may have that waltee must remember.
const MAX_REMEMBERED: usize = 1000;
/// How long a statement waits for WAL of which its session knows, and which waltee has not yet.
const REPORTED_WAIT: Duration = Duration::from_secs(20);

impl RelayCall<'_> {
    pub(super) async fn handle(&mut self, message: &Frame) -> Result<Outcome, Failure> {
        let malformed = ProtocolError::Malformed("string in a message");
        let strings = message.body.split_inclusive(|&byte| byte == 0);
        let mut strings = strings.filter(|it| it.ends_with(&[0]));
        let mut string = || strings.next().ok_or(malformed);
        match message.tag {
            b'Q' => self.query(message.text()?).await,
            b'P' => {
                let (name, sql) = (string()?, string()?);
                let types = &message.body[name.len() + sql.len()..];
                self.parse(name, &sql[..sql.len() - 1], types).await
            }
            b'B' => {
                let (portal, name) = (string()?, string()?);
                let effects = self.resolve(self.remembered(b'S', name));
                let naming = Some(Naming::Uses(key(name)));
                self.choose_side(&effects).await?;
                self.note_settings(&effects, &message.body);
                self.align(naming.clone()).await?;
                let rehearsal = || {
                    let bind = frame(b'B', &[OWN_NAME, &message.body[portal.len()..]]);
                    vec![bind, frame(b'E', &[OWN_NAME, &[0; 4]])]
                };
                if self.prepare(&effects, portal, rehearsal).await? == Outcome::Failed {
                    return Ok(Outcome::Failed);
                }
                let outcome = self.forward(message.clone(), naming).await?;
                self.remember(outcome, b'P', portal, effects)
            }
            b'E' => {
                let portal = string()?;
                let effects = self.remembered(b'P', portal);
                // Another statement may have run since this one was bound.
                if self.relay.transaction.published.portal != key(portal) {
                    (self.publish(effects.uses.without(Uses::TWINS), portal)).await?;
                }
                let outcome = self
                    .forward(message.clone(), effects.naming.clone())
                    .await?;
                self.finish_statement(outcome, &effects, portal).await
            }
            tag => {
                let (kind, name) = message.body.split_first().unwrap_or((&0, &[]));
                let (naming, effects) = match (tag, kind) {
                    (b'D', b'S') => (Some(Naming::Uses(key(name))), self.remembered(b'S', name)),
                    (b'C', b'S') => (Some(Naming::Closes(key(name))), Arc::default()),
                    _ => (None, Arc::default()),
                };
                if tag == b'C' {
                    self.relay.remembered.remove(&(*kind, key(name)));
                }
                if tag != b'S' {
                    self.choose_side(&effects).await?;
                }
                if matches!(naming, Some(Naming::Uses(_))) || tag == b'F' {
                    self.catch_up(&effects).await?;
                }
                self.forward(message.clone(), naming).await
            }
        }
    }

    async fn parse(&mut self, name: &[u8], sql: &[u8], types: &[u8]) -> Result<Outcome, Failure> {
        // The server refuses more than one, so several read no more than none.
        let (sql, effects) = match <[_; 1]>::try_from(self.statements(sql)?) {
            Ok([statement]) if statement.is_rewritten() => (statement.text, statement.effects),
            Ok([statement]) => (sql.into(), statement.effects),
            Err(_) => (sql.into(), Effects::of_all(&[])),
        };
        self.choose_side(&effects).await?;
        self.note_settings(&effects, &sql);
        self.catch_up(&effects).await?;
        let naming = Naming::Defines(key(name), None);
        let parse = frame(b'P', &[name, &sql, &[0], types]);
        let outcome = self.forward(parse, Some(naming)).await?;
        self.remember(outcome, b'S', name, Arc::new(effects))
    }

    /// Sends a query as it came, unless waltee has to act between its statements.
    async fn query(&mut self, sql: &[u8]) -> Result<Outcome, Failure> {
        let mut statements = self.statements(sql)?;
        let transaction = &self.relay.transaction;
        let runs_alone = |it: &ClientStatement| {
            let effects = &it.effects;
            (effects.needs_waltee() || it.is_rewritten() || self.sends_writes())
                || (effects.duplicate.is_some() || effects.reports_position)
                || effects.fetches && !self.relay.of_cursors.is_empty()
                || (transaction.pinned || transaction.has_read && effects.ends)
        };
        if !statements.iter().any(runs_alone) {
            let (text, effects) = (sql.into(), Effects::of_all(&statements));
            statements = vec![ClientStatement { text, effects }];
        }
        // As in PostgreSQL, nothing that would last is done unless the whole query can be parsed.
        let lasts = |it: &ClientStatement| {
            let effects = self.resolve(Arc::new(it.effects.clone()));
            effects.uses.has(Uses::CALLS) || effects.ends && self.sends_writes()
        };
        if statements.iter().rev().skip(1).any(lasts)
            && !self.relay.backend.in_batch
            && let Some(error) = self.relay.backend.syntax_error(sql).await?
        {
            self.session.send_to_client(&error);
            return Ok(Outcome::Failed);
        }
        let outcome = self.run(statements).await;
        match outcome {
            Ok(Outcome::Done) => self.end_implicit(true).await,
            Ok(Outcome::Failed) | Err(Failure::Error(_)) => {
                self.end_implicit(false).await.and(outcome)
            }
            _ => outcome,
        }
    }

    /// As in PostgreSQL, statements outside a block share a transaction, which a BEGIN takes over.
    async fn run(&mut self, statements: Vec<ClientStatement<'_>>) -> Result<Outcome, Failure> {
        let (several, dialect) = (statements.len() > 1, self.relay.backend.dialect());
        for ClientStatement { text, effects } in statements {
            let effects = self.resolve(Arc::new(effects));
            self.choose_side(&effects).await?;
            if self.relay.backend.dialect() != dialect
                && (!text.is_ascii() || text.contains(&b'\\'))
            {
                let message = "this query changes how its own later strings are read; set client_encoding and standard_conforming_strings in a query of their own";
                return Err(Failure::error(SqlState::FEATURE_NOT_SUPPORTED, message));
            }
            self.note_settings(&effects, &text);
            if several && !effects.begins {
                self.begin_implicit().await?;
            }
            let query = frame(b'Q', &[&text, &[0]]);
            if self.prepare(&effects, b"", || vec![query.clone()]).await? == Outcome::Failed {
                return Ok(Outcome::Failed);
            }
            let outcome = self.forward(query, effects.naming.clone()).await?;
            if self.finish_statement(outcome, &effects, b"").await? == Outcome::Failed {
                return Ok(Outcome::Failed);
            }
        }
        Ok(Outcome::Done)
    }

    /// Opens a transaction block, unless one is open, for the rest of the query or the batch.
    pub(super) async fn begin_implicit(&mut self) -> Result<(), Failure> {
        if self.relay.backend.transaction == TransactionStatus::Idle {
            self.run_own("BEGIN".into()).await?;
            self.relay.backend.transaction = TransactionStatus::Open;
            self.relay.transaction.implicit = true;
        }
        Ok(())
    }

    pub(super) async fn end_implicit(&mut self, mut commit: bool) -> Result<Outcome, Failure> {
        let mut outcome = Outcome::Done;
        if commit && self.relay.transaction.implicit {
            let consumed = self.consume().await.map(|()| outcome);
            outcome = self.session.report_error(consumed).await?;
            commit = outcome == Outcome::Done;
        }
        let backend = &mut self.relay.backend;
        if !std::mem::take(&mut self.relay.transaction.implicit) || backend.is_idle() {
            return Ok(Outcome::Done);
        }
        backend.end_batch().await?;
        let end: &[u8] = if commit { b"COMMIT" } else { b"ROLLBACK" };
        Ok(match backend.ask(end, &[]).await? {
            Ok(_) => outcome,
            Err(error) => {
                self.session.send_to_client(&error);
                Outcome::Failed
            }
        })
    }

    fn statements<'s>(&self, sql: &'s [u8]) -> Result<Vec<ClientStatement<'s>>, Failure> {
        let relay = &self.relay;
        let context = Context {
            dialect: relay.backend.dialect(),
            in_recovery: relay.on(Side::Standby).is_some_and(Backend::is_in_recovery),
            on_primary: self.sends_writes().then_some(&relay.on_primary),
            primary_holds_state: relay.on(Side::Primary).is_some_and(|it| it.holds_state),
        };
        Ok(ClientStatement::split(sql, &context)?)
    }

    /// Adds the effects of the prepared statement or the cursor that a statement runs.
    fn resolve(&self, mut effects: Arc<Effects>) -> Arc<Effects> {
        if let Some(Naming::Uses(name)) = &effects.naming {
            let (inner, outer) = (self.remembered(b'S', name), Arc::make_mut(&mut effects));
            outer.uses = outer.uses | inner.uses;
            outer.exports |= inner.exports;
            outer.needs_primary |= inner.needs_primary;
            outer.needs_standby |= inner.needs_standby;
            outer.names += &inner.names;
        } else if effects.fetches {
            Arc::make_mut(&mut effects).uses = self.relay.of_cursors.without(Uses::CHANGES);
        }
        effects
    }

    /// Lets the standby replay all that waltee has received, and all that the client knows of.
    async fn catch_up(&mut self, effects: &Effects) -> Result<(), Failure> {
        let Relay {
            backend,
            transaction,
            caught_up,
            ..
        } = &mut *self.relay;
        if effects.reads_nothing
            || transaction.pinned
            || *caught_up
            || backend.side == Side::Primary
        {
            return Ok(());
        }
        if transaction.has_read && backend.transaction != TransactionStatus::Failed {
            // Its snapshot would show nothing more, and its locks may hold up the replay.
            let isolation = backend.query_value("SHOW transaction_isolation").await?;
            if let Some("repeatable read" | "serializable") = isolation.as_deref() {
                return Ok(());
            }
        }
        self.wait_for_replay().await
    }

    pub(super) async fn wait_for_replay(&mut self) -> Result<(), Failure> {
        let (shared, reported) = (self.session.shared.clone(), self.session.reported);
        let (has_read, notified) = (self.relay.transaction.has_read, self.relay.notified);
        let explain = |cause: anyhow::Error| match has_read {
            true => unavailable(anyhow!(
                "{cause:#}; this transaction's own locks may hold up the replay of DDL, so end it, or use REPEATABLE READ"
            )),
            false => unavailable(cause),
        };
        let replay = async {
            if notified {
                shared.receive_wal().await;
            }
            if let Some((timeline, position)) = reported {
                let mut heads = shared.spool.watch();
                let arrived =
                    heads.wait_for(|it| it.written >= position || it.timeline != timeline);
                if timeout(REPORTED_WAIT, arrived).await.is_err() {
                    return Err(unavailable(anyhow!(
                        "this session knows of WAL up to {position}, which has not reached waltee; try again, and see waltee status for the link to the primary"
                    )));
                }
            }
            let end = shared.last_record_end().await.map_err(unavailable)?;
            shared.standby()?.replay(end).await.map_err(explain)
        };
        self.session.cancellable(replay).await?;
        (self.relay.caught_up, self.relay.notified) = (true, false);
        self.session.reported = None;
        Ok(())
    }

    /// Prepares the server for a statement with these effects. `rehearsal` gives messages that run it.
    async fn prepare(
        &mut self,
        effects: &Effects,
        portal: &[u8],
        rehearsal: impl FnOnce() -> Vec<Frame>,
    ) -> Result<Outcome, Failure> {
        if effects.ends || effects.uses.has(Uses::SLOTS | Uses::CALLS) && !effects.fetches {
            self.consume().await?;
        }
        let shared = self.session.shared.clone();
        if effects.uses.has(Uses::POSITION) || effects.duplicate.is_some() {
            self.relay.caught_up = false;
            let receive = async {
                shared.receive_wal().await;
                Ok(())
            };
            self.session.cancellable(receive).await?;
        }
        self.catch_up(effects).await?;
        self.move_if_refusal_may_be_caught(effects).await?;
        self.publish(effects.uses, portal).await?;
        if effects.downgraded {
            let message =
                "a standby has no SERIALIZABLE transactions, so this one is REPEATABLE READ";
            backend::warning(self.session.connection.outbox.buffer(), message);
        }
        let Relay {
            backend,
            transaction,
            ..
        } = &mut *self.relay;
        if effects.exports && transaction.pinned {
            snapshot::check_exportable(&shared, backend).await?;
        }
        if let Some(duplicate) = effects
            .duplicate
            .as_ref()
            .filter(|_| transaction.read_only != Some(true))
        {
            let parameters: Vec<_> = duplicate.parameters.iter().map(Vec::as_slice).collect();
            if let Some(message) = backend
                .query_with(duplicate.query.as_bytes(), &parameters)
                .await?
            {
                return Err(Failure::error(duplicate.state, message));
            }
        }
        if !effects.uses.has(Uses::CHANGES) {
            return Ok(Outcome::Done);
        }
        self.align(effects.naming.clone()).await?;
        self.load_changes(effects, &key(portal), &rehearsal()).await
    }

    /// Follows up a statement that has run, before the client is told that it has.
    async fn finish_statement(
        &mut self,
        outcome: Outcome,
        effects: &Effects,
        portal: &[u8],
    ) -> Result<Outcome, Failure> {
        self.relay.caught_up = false;
        if outcome == Outcome::Failed {
            return Ok(outcome);
        }
        let completion = self.held_completion.as_ref().filter(|it| it.tag == b'C');
        let (is_complete, tag) = (
            completion.is_some(),
            completion.map_or(&[][..], |it| &it.body),
        );
        let read = |command: &&str| tag.starts_with(command.as_bytes());
        if self.relay.transaction.pinned && ["SELECT", "COPY", "FETCH"].iter().any(read) {
            snapshot::check_not_rewritten(&mut self.relay.backend).await?;
        }
        if effects.uses.has(Uses::CALLS) {
            self.execute_calls().await?;
        }
        if effects.uses.has(Uses::CHANGES) && is_complete {
            self.consume().await?;
            self.unload_changes(&key(portal)).await?;
        }
        match (&effects.naming, &effects.prepared) {
            (Some(Naming::Defines(name, _)), Some(inner)) => {
                self.remember(outcome, b'S', name, Arc::new((**inner).clone()))?;
            }
            (Some(Naming::Closes(name)), _) => {
                drop(self.relay.remembered.remove(&(b'S', name.clone())))
            }
            (Some(Naming::ClosesAll), _) => {
                (self.relay.remembered).retain(|(kind, name), _| *kind != b'S' || name.is_empty())
            }
            _ => {}
        }
        if effects.cursor.is_some() {
            self.relay.of_cursors = self.relay.of_cursors | effects.uses;
        }
        if effects.discards {
            self.relay.close_primary();
        }
        self.follow_transaction(effects);
        if effects.read_only == Some(false) && self.relay.transaction.has_run {
            const MODE: &str = "SET TRANSACTION READ WRITE";
            match self.relay.backend.side {
                Side::Standby => self.record(Entry::Own(MODE.into())),
                Side::Primary => self.run_own(MODE.into()).await?,
            }
        }
        self.send_completion();
        Ok(outcome)
    }

    fn follow_transaction(&mut self, effects: &Effects) {
        let Relay {
            backend,
            transaction,
            ..
        } = &mut *self.relay;
        // Within a batch, the server does not tell.
        if backend.in_batch && (effects.begins || effects.ends) {
            backend.transaction = match effects.begins || effects.chains {
                true => TransactionStatus::Open,
                false => TransactionStatus::Idle,
            };
        }
        if backend.is_idle() || backend.in_batch && effects.ends && !effects.chains {
            return self.relay.end_transaction();
        }
        transaction.has_run = true;
        transaction.implicit &= !effects.begins;
        transaction.pinned &= !effects.ends;
        transaction.has_read = transaction.has_read && !effects.ends || !effects.snapshotless;
        let kept = transaction
            .read_only
            .filter(|_| effects.chains || !effects.ends);
        transaction.read_only = effects.read_only.or(kept);
        if effects.exports {
            transaction.journal.obstruct(Obstacle::Snapshot);
        }
        if effects.downgraded {
            transaction.journal.obstruct(Obstacle::Deferrable);
        }
        if effects.imports {
            self.relay.pin();
        }
    }

    fn remember(
        &mut self,
        outcome: Outcome,
        kind: u8,
        name: &[u8],
        effects: Arc<Effects>,
    ) -> Result<Outcome, Failure> {
        let (remembered, key) = (&mut self.relay.remembered, (kind, key(name)));
        if outcome == Outcome::Done {
            remembered.remove(&key);
            if effects.needs_waltee() && remembered.len() >= MAX_REMEMBERED {
                let message = format!(
                    "a session may have {MAX_REMEMBERED} prepared statements about slots, sessions and snapshots; close some"
                );
                return Err(Failure::error(SqlState::PROGRAM_LIMIT_EXCEEDED, message));
            }
            // A write that is forgotten is still known by the standby's refusal.
            let room = if effects.needs_primary {
                MAX_REMEMBERED / 2
            } else {
                MAX_REMEMBERED
            };
            if effects.needs_waltee() || *effects != Effects::default() && remembered.len() < room {
                remembered.insert(key, effects);
            }
        }
        Ok(outcome)
    }

    fn remembered(&self, kind: u8, name: &[u8]) -> Arc<Effects> {
        let effects = self.relay.remembered.get(&(kind, key(name)));
        effects.cloned().unwrap_or_default()
    }
}

fn frame(tag: u8, parts: &[&[u8]]) -> Frame {
    let body = parts.concat().into();
    Frame { tag, body }
}
