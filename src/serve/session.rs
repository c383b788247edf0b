//! A client that has logged in: its messages, and the command that each one runs.

use std::borrow::Cow;
use std::sync::Arc;

use tracing::{debug, warn};

use super::login::Login;
use super::roster::Place;
use super::{Failure, Link, Shared};
use crate::datum::{Conversion, Encoding};
use crate::store::Lease;
use crate::wal::{Lsn, Major};
use crate::wire::backend::{self, ColumnType, Severity};
use crate::wire::{Command, Connection, Mode, ProtocolError, SqlError, SqlState, Statement};

/// The longest message from a client that has logged in.
const MESSAGE_LIMIT: usize = 1 << 20;
/// The results of one query are held in memory until it ends.
const MAX_STATEMENTS: usize = 1000;

pub struct Session {
    pub connection: Connection,
    pub shared: Arc<Shared>,
    pub login: Login,
    /// The temporary slots, which end with the session.
    pub temporary: Vec<Arc<Lease>>,
    /// The connection to the primary that has the manifest for the next base backup.
    pub backup: Option<Connection>,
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
        self.login.settings.report(self.connection.outbox.buffer());
        backend::backend_key_data(self.connection.outbox.buffer(), self.place.key);
        self.ready();
        // After an error in the extended protocol, everything up to the next Sync is skipped.
        let mut skipping = false;
        loop {
            self.connection.outbox.flush().await?;
            let frame = self.connection.inbox.next().await?;
            match frame.tag {
                b'X' => return Ok(()),
                b'S' => {
                    skipping = false;
                    self.ready();
                }
                _ if skipping => {}
                b'Q' => {
                    let outcome = self.cancellable(frame.text()?).await;
                    self.conclude(outcome)?;
                    self.ready();
                }
                b'P' | b'B' | b'D' | b'E' | b'C' => {
                    skipping = true;
                    let message =
                        "waltee does not speak the extended query protocol; send simple queries";
                    self.conclude(Err(Failure::error(
                        SqlState::FEATURE_NOT_SUPPORTED,
                        message,
                    )))?;
                }
                // A Flush, or the rest of a stream that ended in an error.
                b'H' | b'd' | b'c' | b'f' => {}
                tag => return Err(ProtocolError::Unexpected(tag).into()),
            }
        }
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

    pub fn complete(&mut self, tag: &str) {
        backend::command_complete(self.connection.outbox.buffer(), tag);
    }

    fn ready(&mut self) {
        self.login.settings.report(self.connection.outbox.buffer());
        backend::ready_for_query(self.connection.outbox.buffer());
    }

    /// Tells the client of an error that ends only its command.
    fn conclude(&mut self, outcome: Result<(), Failure>) -> Result<(), Failure> {
        match &outcome {
            Err(failure @ Failure::Error(error)) => {
                warn!("{}", failure.for_log());
                backend::error(self.connection.outbox.buffer(), Severity::Error, error);
                Ok(())
            }
            _ => outcome,
        }
    }

    /// A command may be dropped at any await, so it queues only whole messages.
    async fn cancellable(&mut self, query: &[u8]) -> Result<(), Failure> {
        let cancel = self.place.cancel.clone();
        tokio::select! {
            outcome = self.query(query) => outcome,
            () = cancel.notified() => {
                let message = "canceling statement due to user request";
                Err(Failure::error(SqlState::QUERY_CANCELED, message))
            }
        }
    }

    async fn query(&mut self, query: &[u8]) -> Result<(), Failure> {
        let text = self.in_utf8(query)?;
        if self.login.mode != Mode::Ordinary
            && let Some(command) = Command::parse(&text)?
        {
            debug!("{command:?}");
            return self.command(command, query).await;
        }
        match Statement::parse(&text) {
            Some(statements) if statements.is_empty() => {
                backend::empty_query_response(self.connection.outbox.buffer());
                Ok(())
            }
            Some(statements) if statements.len() > MAX_STATEMENTS => {
                let message = format!("a query may hold {MAX_STATEMENTS} statements at most");
                Err(Failure::error(SqlState::PROGRAM_LIMIT_EXCEEDED, message))
            }
            Some(statements) => statements.into_iter().try_for_each(|it| self.statement(it)),
            None => Err(Failure::error(
                SqlState::FEATURE_NOT_SUPPORTED,
                "waltee runs no SQL but SET and SHOW; send this to the primary or a standby",
            )),
        }
    }

    /// `query` is the command as the client sent it.
    async fn command(&mut self, command: Command, query: &[u8]) -> Result<(), Failure> {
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
            Command::DropSlot { slot, wait } => self.drop_slot(&slot.parse()?, wait).await,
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
        let timeline = if cluster.major < Major::V16 {
            ColumnType::Int4
        } else {
            ColumnType::Int8
        };
        let database = self.login.database.as_ref().map(|it| it.name.to_string());
        self.row(&[
            (
                "systemid",
                ColumnType::Text,
                Some(cluster.system_id.to_string()),
            ),
            ("timeline", timeline, Some(head.timeline.to_string())),
            ("xlogpos", ColumnType::Text, Some(head.written.to_string())),
            ("dbname", ColumnType::Text, database),
        ]);
        self.complete("IDENTIFY_SYSTEM");
        Ok(())
    }

    fn statement(&mut self, statement: Statement) -> Result<(), Failure> {
        let settings = &mut self.login.settings;
        let tag = match statement {
            Statement::Show(name) => {
                let (heading, value) = settings.show(&name)?;
                let (heading, value) = (heading.to_owned(), value.to_owned());
                self.row(&[(&heading, ColumnType::Text, Some(value))]);
                "SHOW"
            }
            Statement::Set(name, values) if values.is_empty() => {
                settings.reset(&name);
                "SET"
            }
            Statement::Set(name, mut values) => {
                if name == "search_path" {
                    values.iter_mut().for_each(quote_if_needed);
                }
                settings.set(&name, &values.join(", "))?;
                "SET"
            }
            Statement::Reset(name) => {
                settings.reset(&name);
                "RESET"
            }
            Statement::SetConfig(name, value) => {
                settings.set(&name, &value)?;
                let value = settings.get(&name).map(str::to_owned);
                self.row(&[("set_config", ColumnType::Text, value)]);
                "SELECT 1"
            }
        };
        self.complete(tag);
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

fn quote_if_needed(name: &mut String) {
    if name.is_empty()
        || !name
            .bytes()
            .all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'))
    {
        *name = format!("\"{}\"", name.replace('"', "\"\""));
    }
}
