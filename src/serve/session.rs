//! A client that has logged in: its messages, and the command that each one runs.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::timeout;
use tracing::{debug, warn};

use super::activity::SenderState;
use super::connections::Permit;
use super::login::LoggedIn;
use super::settings::SessionSettings;
use super::sql::{Backend, Outcome, Relay, check_statement_count};
use super::{CopyStream, Failure, Shared, Writes};
use crate::datum::{Conversion, Encoding};
use crate::store::Lease;
use crate::wal::{Lsn, Timeline, feature};
use crate::wire::backend::ColumnType::{Int4, Int8, Text};
use crate::wire::backend::{self, ColumnType, Severity, TransactionStatus};
use crate::wire::{
    Connection, Frame, ProtocolError, ReplicationCommand, ReplicationMode, SettingStatement,
    SqlError, SqlState,
};

/// The longest message from a client that has logged in.
const MESSAGE_LIMIT: usize = 1 << 20;
/// A session that has been idle this long gives its buffers back.
const IDLE_AFTER: Duration = Duration::from_secs(1);

pub struct ClientSession {
    pub connection: Connection,
    pub shared: Arc<Shared>,
    pub login: LoggedIn,
    /// The temporary slots, which end with the session.
    pub temporary: Vec<Arc<Lease>>,
    /// The connection to the primary that has the manifest for the next base backup.
    pub backup: Option<Connection>,
    /// The client's session on the standby.
    pub relay: Option<Relay>,
    /// The session there that keeps an exported snapshot alive.
    pub exporter: Option<Backend>,
    /// A position that the client knows of and the spool may not have yet. Its next query waits
    /// for that.
    pub reported: Option<(Timeline, Lsn)>,
    pub permit: Permit,
}

impl ClientSession {
    pub fn new(
        connection: Connection,
        shared: Arc<Shared>,
        login: LoggedIn,
        permit: Permit,
    ) -> Self {
        Self {
            connection,
            shared,
            login,
            temporary: Vec::new(),
            backup: None,
            relay: None,
            exporter: None,
            reported: None,
            permit,
        }
    }

    /// Returns the session's number.
    pub fn id(&self) -> u32 {
        self.permit.activity.id
    }

    pub fn note_reported(&mut self, timeline: Timeline, position: Lsn) {
        self.reported = self.reported.max(Some((timeline, position)));
    }

    /// Serves the client until it leaves.
    pub async fn run(&mut self) -> Result<(), Failure> {
        self.connection.inbox.limit = MESSAGE_LIMIT;
        if self.relays_everything() {
            // A client may send a write, and leave without waiting for the answer.
            self.connection.inbox.outlasts_terminate = self.login.writes == Writes::Primary;
            self.open_relay().await?;
            self.permit.set_key_process(self.permit.activity.pid());
        }
        backend::backend_key_data(self.connection.outbox.buffer(), self.permit.key);
        self.ready();
        // After an error in the extended protocol, everything up to the next Sync is skipped.
        let mut skipping = false;
        loop {
            self.connection.outbox.flush().await?;
            let frame = match timeout(IDLE_AFTER, self.next_message()).await {
                Ok(frame) => frame?,
                Err(_) => self.idle().await?,
            };
            match frame.tag {
                b'X' => return Ok(()),
                b'S' => {
                    skipping = false;
                    self.sync().await?;
                }
                _ if skipping => {}
                b'Q' => {
                    self.exporter = None;
                    let outcome = self.query(&frame).await;
                    self.report_error(outcome).await?;
                    self.sync().await?;
                }
                b'P' | b'B' | b'D' | b'E' | b'C' => {
                    let outcome = self.extended(&frame).await;
                    skipping = self.report_error(outcome).await? == Outcome::Failed;
                }
                b'F' => {
                    let outcome = self.extended(&frame).await;
                    self.report_error(outcome).await?;
                    self.sync().await?;
                }
                // A Flush, or the rest of a stream that ended in an error.
                b'H' | b'd' | b'c' | b'f' => {}
                tag => return Err(ProtocolError::Unexpected(tag).into()),
            }
        }
    }

    /// Waits for the client's next message with no memory to spare.
    async fn idle(&mut self) -> Result<Frame, Failure> {
        self.connection.outbox.flush().await?;
        self.connection.shrink();
        if let Some(relay) = &mut self.relay {
            relay.shrink();
        }
        self.next_message().await
    }

    /// Waits for `work`, unless the client cancels or leaves.
    pub async fn cancellable<T>(
        &mut self,
        work: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        tokio::select! {
            biased;
            outcome = work => outcome,
            () = self.permit.activity.cancel.notified() => Err(cancelled()),
            closed = self.connection.inbox.closed() => Err(closed.into()),
        }
    }

    pub fn outside_transaction(&self, command: &str) -> Result<(), Failure> {
        if self.transaction() == TransactionStatus::Idle {
            return Ok(());
        }
        let message = format!("{command} cannot run inside a transaction block");
        Err(Failure::error(SqlState::ACTIVE_TRANSACTION, message))
    }

    /// Enters the CopyBoth state.
    pub fn stream(&mut self, start: Lsn) -> CopyStream<'_> {
        let timeout = self.login.settings.sender_timeout();
        CopyStream::open(&mut self.connection, &self.permit.activity, start, timeout)
    }

    /// Sends a result of one row.
    pub fn row(&mut self, fields: &[(&str, ColumnType, Option<String>)]) {
        let columns: Vec<_> = fields.iter().map(|&(name, kind, _)| (name, kind)).collect();
        let values: Vec<_> = fields.iter().map(|field| field.2.as_ref()).collect();
        backend::row_description(self.connection.outbox.buffer(), &columns);
        backend::data_row(self.connection.outbox.buffer(), &values);
    }

    pub fn warn(&mut self, message: impl Into<String>) {
        backend::warning(self.connection.outbox.buffer(), message);
    }

    pub fn complete(&mut self, tag: &str) {
        backend::command_complete(self.connection.outbox.buffer(), tag);
    }

    /// Returns whether all messages go to the standby, as those of an ordinary connection do.
    fn relays_everything(&self) -> bool {
        self.relays() && self.login.mode == ReplicationMode::Ordinary
    }

    fn transaction(&self) -> TransactionStatus {
        (self.relay.as_ref()).map_or(TransactionStatus::Idle, |relay| relay.backend.transaction)
    }

    /// Ends a batch of the extended protocol if one is open, and asks for the next command.
    async fn sync(&mut self) -> Result<(), Failure> {
        if (self.relay.as_ref()).is_some_and(|relay| relay.backend.in_batch) {
            let (tag, body) = (b'S', Default::default());
            self.relay(&Frame { tag, body }).await?;
        }
        self.settle_relay().await?;
        self.ready();
        Ok(())
    }

    fn ready(&mut self) {
        let transaction = self.finish_relay();
        if !self.relays_everything() {
            self.login.settings.report(self.connection.outbox.buffer());
            let (activity, name) = (
                &self.permit.activity,
                self.login.settings.application_name(),
            );
            activity.set_state(SenderState::Startup);
            activity.update(|status| name.clone_into(&mut status.application_name));
        }
        backend::ready_for_query(self.connection.outbox.buffer(), transaction);
    }

    /// Tells the client of an error that ends only its command, and its transaction.
    pub async fn report_error(
        &mut self,
        outcome: Result<Outcome, Failure>,
    ) -> Result<Outcome, Failure> {
        let Err(failure @ Failure::Error(error)) = &outcome else {
            return outcome;
        };
        warn!("{}", failure.for_log());
        backend::error(self.connection.outbox.buffer(), Severity::Error, error);
        if let Some(relay) = &mut self.relay {
            relay.backend.abort().await?;
        }
        Ok(Outcome::Failed)
    }

    async fn extended(&mut self, message: &Frame) -> Result<Outcome, Failure> {
        if self.login.mode != ReplicationMode::Ordinary {
            let message = "a replication connection takes only simple queries";
            return Err(Failure::error(SqlState::FEATURE_NOT_SUPPORTED, message));
        }
        self.relay(message).await
    }

    async fn query(&mut self, message: &Frame) -> Result<Outcome, Failure> {
        if self.relays_everything() {
            return self.relay(message).await;
        }
        let query = message.text()?;
        let text = self.in_utf8(query)?;
        let statements = match ReplicationCommand::parse(&text) {
            _ if self.login.mode == ReplicationMode::Ordinary => SettingStatement::parse(&text),
            Ok(Some(ReplicationCommand::Show(name))) => Some(vec![SettingStatement::Show(name)]),
            Ok(Some(command)) => {
                debug!("{command:?}");
                return self
                    .run_command(command, query)
                    .await
                    .map(|()| Outcome::Done);
            }
            Err(_) if self.relays() && text.starts_with(b"SHOW") => None,
            Err(error) => return Err(error.into()),
            Ok(None) => SettingStatement::parse(&text),
        };
        let known = |statement: &SettingStatement| self.can_answer(statement);
        if !self.relays() || (statements.as_ref()).is_some_and(|all| all.iter().all(known)) {
            return self.statements(statements).map(|()| Outcome::Done);
        }
        // What waltee refuses must not take effect on the standby.
        for statement in statements.iter().flatten() {
            if let SettingStatement::Set(name, _) | SettingStatement::SetConfig(name, _) = statement
            {
                self.login.settings.check_changeable(name)?;
            }
        }
        let outcome = self.relay(message).await?;
        if outcome == Outcome::Done {
            (statements.iter().flatten()).try_for_each(|statement| self.apply(statement))?;
        }
        Ok(outcome)
    }

    /// Returns whether waltee answers `statement` itself, so that streaming needs no standby.
    fn can_answer(&self, statement: &SettingStatement) -> bool {
        match statement {
            // Only the standby can tell which role may be taken, and which is in force.
            SettingStatement::Show(name)
            | SettingStatement::Set(name, _)
            | SettingStatement::SetConfig(name, _)
                if name == "role" =>
            {
                false
            }
            SettingStatement::Show(name) if name == "transaction_read_only" => self.relay.is_none(),
            SettingStatement::Show(name) => self.login.settings.get(name).is_some(),
            SettingStatement::Set(name, _)
            | SettingStatement::Reset(name)
            | SettingStatement::SetConfig(name, _) => {
                self.relay.is_none() || SessionSettings::is_for_printing(name)
            }
        }
    }

    /// Answers a query without the standby.
    fn statements(&mut self, statements: Option<Vec<SettingStatement>>) -> Result<(), Failure> {
        match statements {
            Some(statements) if statements.is_empty() => {
                backend::empty_query_response(self.connection.outbox.buffer());
                Ok(())
            }
            Some(statements) => {
                check_statement_count(statements.len())?;
                statements.into_iter().try_for_each(|it| self.statement(it))
            }
            None => {
                self.shared.standby()?;
                let message = "SQL needs a database; connect with replication=database";
                Err(Failure::error(SqlState::FEATURE_NOT_SUPPORTED, message))
            }
        }
    }

    /// `query` is the command as the client sent it.
    async fn run_command(
        &mut self,
        command: ReplicationCommand,
        query: &[u8],
    ) -> Result<(), Failure> {
        if self.transaction() == TransactionStatus::Failed {
            let message =
                "current transaction is aborted, commands ignored until end of transaction block";
            return Err(Failure::error(SqlState::IN_FAILED_TRANSACTION, message));
        }
        // A stream has no use for the session on the standby, whose state must last all the same.
        let mut waiting = None;
        if let ReplicationCommand::StartLogical { .. } | ReplicationCommand::StartPhysical { .. } =
            command
        {
            self.outside_transaction("START_REPLICATION")?;
            waiting = self.relay.take();
        }
        let activity = self.permit.activity.clone();
        // A command may be dropped at any await, so it queues only whole messages.
        let outcome = tokio::select! {
            outcome = self.command(command, query) => outcome,
            () = activity.cancel.notified() => Err(cancelled()),
            lost = Relay::watch(&mut waiting, &activity) => Err(lost),
        };
        self.relay = self.relay.take().or(waiting);
        outcome
    }

    async fn command(&mut self, command: ReplicationCommand, query: &[u8]) -> Result<(), Failure> {
        match command {
            ReplicationCommand::IdentifySystem => self.identify_system(),
            ReplicationCommand::Show(name) => self.statement(SettingStatement::Show(name)),
            ReplicationCommand::CreateSlot {
                slot,
                temporary,
                plugin,
                options,
            } => {
                self.create_slot(&slot.parse()?, temporary, plugin, &options)
                    .await
            }
            ReplicationCommand::DropSlot { slot, wait } => {
                self.remove_slot(&slot.parse()?, wait).await?;
                self.complete("DROP_REPLICATION_SLOT");
                Ok(())
            }
            ReplicationCommand::ReadSlot(slot) => self.read_slot(&slot),
            ReplicationCommand::AlterSlot { slot, options } => {
                self.alter_slot(&slot.parse()?, &options).await
            }
            ReplicationCommand::StartPhysical {
                slot,
                start,
                timeline,
            } => {
                let slot = slot.map(|name| name.parse()).transpose()?;
                self.start_physical(slot, start, timeline).await
            }
            ReplicationCommand::TimelineHistory(timeline) => self.timeline_history(timeline),
            ReplicationCommand::BaseBackup(options) => self.base_backup(&options, query).await,
            ReplicationCommand::Spare(version) => self.serve_spare(&version).await,
            ReplicationCommand::UploadManifest => self.upload_manifest(query).await,
            ReplicationCommand::StartLogical {
                slot,
                start,
                options,
            } => self.start_logical(&slot.parse()?, start, options).await,
        }
    }

    fn identify_system(&mut self) -> Result<(), Failure> {
        let (cluster, head) = (self.shared.spool.cluster(), self.shared.spool.head());
        let timeline = match cluster.major.has(feature::INT8_TIMELINE) {
            true => Int8,
            false => Int4,
        };
        let database = self.login.database.as_ref().map(|it| it.name.to_string());
        self.row(&[
            ("systemid", Text, Some(cluster.system_id.to_string())),
            ("timeline", timeline, Some(head.timeline.to_string())),
            ("xlogpos", Text, Some(head.written.to_string())),
            ("dbname", Text, database),
        ]);
        self.complete("IDENTIFY_SYSTEM");
        Ok(())
    }

    fn statement(&mut self, statement: SettingStatement) -> Result<(), Failure> {
        self.apply(&statement)?;
        let settings = &self.login.settings;
        let tag = match statement {
            SettingStatement::Show(name) => {
                let (heading, value) = settings.show(&name)?;
                let (heading, value) = (heading.to_owned(), value.to_owned());
                self.row(&[(&heading, Text, Some(value))]);
                "SHOW"
            }
            SettingStatement::Set(..) => "SET",
            SettingStatement::Reset(_) => "RESET",
            SettingStatement::SetConfig(name, _) => {
                let value = settings.get(&name).map(str::to_owned);
                self.row(&[("set_config", Text, value)]);
                "SELECT 1"
            }
        };
        self.complete(tag);
        Ok(())
    }

    /// Changes the session's settings as `statement` says.
    fn apply(&mut self, statement: &SettingStatement) -> Result<(), SqlError> {
        let settings = &mut self.login.settings;
        match statement {
            SettingStatement::Show(_) => {}
            SettingStatement::Reset(name) => settings.reset(name),
            SettingStatement::Set(name, values) if values.is_empty() => settings.reset(name),
            SettingStatement::Set(name, values) => {
                let mut values = values.clone();
                if name == "search_path" {
                    values.iter_mut().for_each(quote_if_needed);
                }
                settings.set(name, &values.join(", "))?;
            }
            SettingStatement::SetConfig(name, value) => settings.set(name, value)?,
        }
        Ok(())
    }

    fn in_utf8<'a>(&self, query: &'a [u8]) -> Result<Cow<'a, [u8]>, SqlError> {
        let encoding = match (self.login.settings.client_encoding(), &self.login.database) {
            (Encoding::SQL_ASCII, Some(database)) => database.encoding,
            (encoding, _) => encoding,
        };
        if query.is_ascii() || encoding == Encoding::SQL_ASCII {
            return Ok(query.into());
        }
        Conversion::new(encoding, Encoding::UTF8)
            .and_then(|conversion| conversion.convert(query))
            .map_err(|cause| {
                SqlError::new(SqlState::CHARACTER_NOT_IN_REPERTOIRE, cause.to_string())
            })
    }
}

pub fn cancelled() -> Failure {
    let message = "canceling statement due to user request";
    Failure::error(SqlState::QUERY_CANCELED, message)
}

fn quote_if_needed(name: &mut String) {
    let plain = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_');
    if name.is_empty() || !name.bytes().all(plain) {
        *name = format!("\"{}\"", name.replace('"', "\"\""));
    }
}
