//! A client that has logged in: its messages, and the command that each one runs.

use std::borrow::Cow;
use std::sync::Arc;

use tokio::sync::Notify;
use tracing::{debug, warn};

use super::login::Login;
use super::roster::Place;
use super::settings::Settings;
use super::sql::{Backend, Relay, Verdict};
use super::{Failure, Link, Shared};
use crate::datum::{Conversion, Encoding};
use crate::store::Lease;
use crate::wal::{Lsn, feature};
use crate::wire::backend::ColumnType::{Int4, Int8, Text};
use crate::wire::backend::{self, ColumnType, Severity, Transaction};
use crate::wire::{Command, Connection, Frame, Mode, ProtocolError, SqlError, SqlState, Statement};

/// The longest message from a client that has logged in.
const MESSAGE_LIMIT: usize = 1 << 20;
/// The statements of one query, and the results that waltee gives itself, are held until it ends.
const MAX_STATEMENTS: usize = 1000;

pub struct Session {
    pub connection: Connection,
    pub shared: Arc<Shared>,
    pub login: Login,
    /// The temporary slots, which end with the session.
    pub temporary: Vec<Arc<Lease>>,
    /// The connection to the primary that has the manifest for the next base backup.
    pub backup: Option<Connection>,
    /// The client's session on the standby.
    pub relay: Option<Relay>,
    /// The session there that keeps an exported snapshot alive.
    pub exporter: Option<Backend>,
    place: Place,
}

impl Session {
    pub fn new(connection: Connection, shared: Arc<Shared>, login: Login, place: Place) -> Self {
        Self {
            connection,
            shared,
            login,
            temporary: Vec::new(),
            backup: None,
            relay: None,
            exporter: None,
            place,
        }
    }

    /// Gives up the session's slots and its place.
    pub fn into_connection(self) -> Connection {
        self.connection
    }

    /// The number that stands for a backend's process id.
    pub fn id(&self) -> u32 {
        self.place.key.process
    }

    /// Serves the client until it leaves.
    pub async fn run(&mut self) -> Result<(), Failure> {
        self.connection.inbox.set_limit(MESSAGE_LIMIT);
        if self.relays_everything() {
            self.open_relay().await?;
        }
        backend::backend_key_data(self.connection.outbox.buffer(), self.place.key);
        self.ready();
        // After an error in the extended protocol, everything up to the next Sync is skipped.
        let mut skipping = false;
        loop {
            self.connection.outbox.flush().await?;
            let frame = self.next_message().await?;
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
                    self.conclude(outcome).await?;
                    self.sync().await?;
                }
                b'P' | b'B' | b'D' | b'E' | b'C' => {
                    let outcome = self.extended(&frame).await;
                    skipping = self.conclude(outcome).await? == Verdict::Failed;
                }
                b'F' => {
                    let outcome = self.extended(&frame).await;
                    self.conclude(outcome).await?;
                    self.sync().await?;
                }
                // A Flush, or the rest of a stream that ended in an error.
                b'H' | b'd' | b'c' | b'f' => {}
                tag => return Err(ProtocolError::Unexpected(tag).into()),
            }
        }
    }

    /// Tells of each CancelRequest, to those who are waiting for one.
    pub fn cancel_requests(&self) -> Arc<Notify> {
        self.place.cancel.clone()
    }

    /// Waits for `work`, unless the client cancels or leaves.
    pub async fn patiently<T>(
        &mut self,
        work: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        tokio::select! {
            biased;
            outcome = work => outcome,
            () = self.place.cancel.notified() => Err(cancelled()),
            closed = self.connection.inbox.closed() => Err(closed.into()),
        }
    }

    pub fn outside_transaction(&self, command: &str) -> Result<(), Failure> {
        if self.transaction() == Transaction::Idle {
            return Ok(());
        }
        let message = format!("{command} cannot run inside a transaction block");
        Err(Failure::error(SqlState::ACTIVE_TRANSACTION, message))
    }

    /// Enters the CopyBoth state.
    pub fn link(&mut self, start: Lsn) -> Link<'_> {
        let timeout = self.login.settings.sender_timeout();
        Link::open(&mut self.connection, start, timeout)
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

    /// An ordinary connection is the standby's, but for what it says of slots.
    fn relays_everything(&self) -> bool {
        self.relays() && self.login.mode == Mode::Ordinary
    }

    fn transaction(&self) -> Transaction {
        (self.relay.as_ref()).map_or(Transaction::Idle, |relay| relay.backend.transaction)
    }

    /// Ends a batch of the extended protocol if one is open, and asks for the next command.
    async fn sync(&mut self) -> Result<(), Failure> {
        if (self.relay.as_ref()).is_some_and(|relay| relay.backend.in_batch) {
            let (tag, body) = (b'S', Default::default());
            self.relay(&Frame { tag, body }).await?;
        }
        self.ready();
        Ok(())
    }

    fn ready(&mut self) {
        let transaction = self.finish_relay();
        if !self.relays_everything() {
            self.login.settings.report(self.connection.outbox.buffer());
        }
        backend::ready_for_query(self.connection.outbox.buffer(), transaction);
    }

    /// Tells the client of an error that ends only its command, and its transaction.
    async fn conclude(&mut self, outcome: Result<Verdict, Failure>) -> Result<Verdict, Failure> {
        let Err(failure @ Failure::Error(error)) = &outcome else {
            return outcome;
        };
        warn!("{}", failure.for_log());
        backend::error(self.connection.outbox.buffer(), Severity::Error, error);
        if let Some(relay) = &mut self.relay {
            relay.backend.abort().await?;
        }
        Ok(Verdict::Failed)
    }

    async fn extended(&mut self, message: &Frame) -> Result<Verdict, Failure> {
        if self.login.mode != Mode::Ordinary {
            let message = "a replication connection takes only simple queries";
            return Err(Failure::error(SqlState::FEATURE_NOT_SUPPORTED, message));
        }
        self.relay(message).await
    }

    async fn query(&mut self, message: &Frame) -> Result<Verdict, Failure> {
        if self.relays_everything() {
            return self.relay(message).await;
        }
        let query = message.text()?;
        let text = self.in_utf8(query)?;
        let statements = match Command::parse(&text) {
            _ if self.login.mode == Mode::Ordinary => Statement::parse(&text),
            Ok(Some(Command::Show(name))) => Some(vec![Statement::Show(name)]),
            Ok(Some(command)) => {
                debug!("{command:?}");
                // A command may be dropped at any await, so it queues only whole messages.
                let cancel = self.cancel_requests();
                return tokio::select! {
                    outcome = self.command(command, query) => outcome.map(|()| Verdict::Done),
                    () = cancel.notified() => Err(cancelled()),
                };
            }
            Err(_) if self.relays() && text.starts_with(b"SHOW") => None,
            Err(error) => return Err(error.into()),
            Ok(None) => Statement::parse(&text),
        };
        let known = |statement: &Statement| self.knows(statement);
        if !self.relays() || (statements.as_ref()).is_some_and(|all| all.iter().all(known)) {
            return self.statements(statements).map(|()| Verdict::Done);
        }
        // What waltee refuses must not take effect on the standby.
        for statement in statements.iter().flatten() {
            if let Statement::Set(name, _) | Statement::SetConfig(name, _) = statement {
                self.login.settings.check_changeable(name)?;
            }
        }
        let verdict = self.relay(message).await?;
        if verdict == Verdict::Done {
            (statements.iter().flatten()).try_for_each(|statement| self.apply(statement))?;
        }
        Ok(verdict)
    }

    /// Whether a statement can do without the standby, as those of a client that only streams must.
    fn knows(&self, statement: &Statement) -> bool {
        match statement {
            // Only the standby can tell which role may be taken, and which is in force.
            Statement::Show(name) | Statement::Set(name, _) | Statement::SetConfig(name, _)
                if name == "role" =>
            {
                false
            }
            Statement::Show(name) => self.login.settings.get(name).is_some(),
            Statement::Set(name, _) | Statement::Reset(name) | Statement::SetConfig(name, _) => {
                self.relay.is_none() || Settings::is_for_printing(name)
            }
        }
    }

    /// Answers a query without the standby.
    fn statements(&mut self, statements: Option<Vec<Statement>>) -> Result<(), Failure> {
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
    async fn command(&mut self, command: Command, query: &[u8]) -> Result<(), Failure> {
        if self.transaction() == Transaction::Failed {
            let message =
                "current transaction is aborted, commands ignored until end of transaction block";
            return Err(Failure::error(SqlState::IN_FAILED_TRANSACTION, message));
        }
        if let Command::StartLogical { .. } | Command::StartPhysical { .. } = command {
            self.outside_transaction("START_REPLICATION")?;
            // A stream takes none of the standby's connections.
            self.relay = None;
        }
        match command {
            Command::IdentifySystem => self.identify_system(),
            Command::Show(name) => self.statement(Statement::Show(name)),
            Command::CreateSlot {
                slot,
                temporary,
                plugin,
                options,
            } => {
                self.create_slot(&slot.parse()?, temporary, plugin, &options)
                    .await
            }
            Command::DropSlot { slot, wait } => {
                self.remove_slot(&slot.parse()?, wait).await?;
                self.complete("DROP_REPLICATION_SLOT");
                Ok(())
            }
            Command::ReadSlot(slot) => self.read_slot(&slot),
            Command::AlterSlot { slot, options } => self.alter_slot(&slot.parse()?, &options).await,
            Command::StartPhysical {
                slot,
                start,
                timeline,
            } => {
                let slot = slot.map(|name| name.parse()).transpose()?;
                self.start_physical(slot, start, timeline).await
            }
            Command::TimelineHistory(timeline) => self.timeline_history(timeline),
            Command::BaseBackup(options) => self.base_backup(&options, query).await,
            Command::UploadManifest => self.upload_manifest(query).await,
            Command::StartLogical {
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

    fn statement(&mut self, statement: Statement) -> Result<(), Failure> {
        self.apply(&statement)?;
        let settings = &self.login.settings;
        let tag = match statement {
            Statement::Show(name) => {
                let (heading, value) = settings.show(&name)?;
                let (heading, value) = (heading.to_owned(), value.to_owned());
                self.row(&[(&heading, Text, Some(value))]);
                "SHOW"
            }
            Statement::Set(..) => "SET",
            Statement::Reset(_) => "RESET",
            Statement::SetConfig(name, _) => {
                let value = settings.get(&name).map(str::to_owned);
                self.row(&[("set_config", Text, value)]);
                "SELECT 1"
            }
        };
        self.complete(tag);
        Ok(())
    }

    /// Changes the session's settings as `statement` says.
    fn apply(&mut self, statement: &Statement) -> Result<(), SqlError> {
        let settings = &mut self.login.settings;
        match statement {
            Statement::Show(_) => {}
            Statement::Reset(name) => settings.reset(name),
            Statement::Set(name, values) if values.is_empty() => settings.reset(name),
            Statement::Set(name, values) => {
                let mut values = values.clone();
                if name == "search_path" {
                    values.iter_mut().for_each(quote_if_needed);
                }
                settings.set(name, &values.join(", "))?;
            }
            Statement::SetConfig(name, value) => settings.set(name, value)?,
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

pub(super) fn check_statement_count(count: usize) -> Result<(), SqlError> {
    if count <= MAX_STATEMENTS {
        return Ok(());
    }
    let message = format!("a query may hold {MAX_STATEMENTS} statements at most");
    Err(SqlError::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message))
}

fn cancelled() -> Failure {
    let message = "canceling statement due to user request";
    Failure::error(SqlState::QUERY_CANCELED, message)
}

fn quote_if_needed(name: &mut String) {
    if name.is_empty()
        || !name
            .bytes()
            .all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'))
    {
        *name = format!("\"{}\"", name.replace('"', "\"\""));
    }
}
