//! A client's session on one server, and the statements that waltee slips in between its own.

use std::time::Duration;
use std::{fmt, io};

use bytes::BufMut;
use tokio::time::timeout;

use super::prepared::Definitions;
use crate::datum::Encoding;
use crate::serve::{Failure, Shared};
use crate::upstream::{ClientLogin, UserSession};
use crate::wire::backend::TransactionStatus;
use crate::wire::{Dialect, Frame, ProtocolError, SqlError, SqlState, write_frame};

/// How long the server gets to fail a transaction.
const ABORT_TIMEOUT: Duration = Duration::from_secs(5);
/// The name of waltee's prepared statement and portal. The unnamed ones are the client's.
pub const OWN_NAME: &[u8] = b"waltee\0";

/// The server that a session is on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Standby,
    Primary,
}

impl fmt::Display for Side {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Standby => "the standby",
            Self::Primary => "the primary",
        })
    }
}

/// The first value that a statement of waltee's returned, or the ErrorResponse.
pub type Answer = Result<Option<String>, Frame>;

/// Whether the server accepted a message.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    Done,
    /// The client has been sent the error.
    Failed,
}

pub struct Backend {
    pub side: Side,
    pub session: UserSession,
    pub transaction: TransactionStatus,
    /// Messages of the extended protocol have been sent, and no Sync yet.
    pub in_batch: bool,
    /// One of those has failed, so the server ignores the rest.
    pub skipping: bool,
    /// Messages for the client that came during a statement of waltee's.
    pub unsolicited: Vec<Frame>,
    /// The client's prepared statements that this server has, under `writes = "primary"`.
    pub definitions: Definitions,
    /// The session's settings when they were last read or given.
    pub settings: String,
    /// When last asked, it had state that a new session could not be given, such as a lock.
    pub holds_state: bool,
    /// The pid by which the port shows the session.
    shown_pid: u32,
    /// The number of waltee's statements that were dropped before their ReadyForQuery came.
    unanswered: usize,
}

impl Backend {
    /// Logs in once the standby has what the primary has committed by now. So a client finds the
    /// role, the database and the publication that it has just created there.
    pub async fn open(shared: &Shared, login: &ClientLogin) -> Result<Self, Failure> {
        let standby = shared.standby()?;
        shared.receive_wal().await;
        let session = async {
            standby.replay(shared.last_record_end().await?).await?;
            standby.log_in(login).await
        };
        Ok(Self::new(
            Side::Standby,
            session.await.map_err(unavailable)?,
        ))
    }

    pub async fn open_primary(
        shared: &Shared,
        login: &ClientLogin,
        shown_pid: u32,
    ) -> Result<Self, Failure> {
        let session = shared.primary.log_in(login).await.map_err(|cause| {
            let message = format!("this statement has to run on the primary: {cause:#}");
            Failure::error(
                SqlState::of(&cause).unwrap_or(SqlState::CANNOT_CONNECT_NOW),
                message,
            )
        });
        let mut this = Self::new(Side::Primary, session?);
        this.shown_pid = shown_pid;
        Ok(this)
    }

    fn new(side: Side, session: UserSession) -> Self {
        Self {
            side,
            shown_pid: session.process(),
            session,
            transaction: TransactionStatus::Idle,
            in_batch: false,
            skipping: false,
            unsolicited: Vec::new(),
            definitions: Definitions::default(),
            settings: String::new(),
            holds_state: false,
            unanswered: 0,
        }
    }

    /// Returns whether neither a transaction nor a batch is open.
    pub fn is_idle(&self) -> bool {
        self.transaction == TransactionStatus::Idle && !self.in_batch
    }

    /// Returns the value that the server has last reported for a setting.
    pub fn parameter(&self, name: &str) -> &str {
        let mut parameters = self.session.info.parameters.iter();
        parameters.find(|it| it.0 == name).map_or("", |it| &it.1)
    }

    pub fn is_in_recovery(&self) -> bool {
        self.parameter("in_hot_standby") == "on"
    }

    pub fn dialect(&self) -> Dialect {
        let encoding = Encoding::from_name(self.parameter("client_encoding"));
        Dialect {
            standard_conforming_strings: self.parameter("standard_conforming_strings") != "off",
            client_encoding: encoding.unwrap_or(Encoding::SQL_ASCII),
        }
    }

    pub fn send(&mut self, tag: u8, parts: &[&[u8]]) {
        write_frame(self.session.connection.outbox.buffer(), tag, |out| {
            parts.iter().for_each(|part| out.extend_from_slice(part));
        });
    }

    /// Sends what is queued, and returns the next message. Cancel-safe.
    pub async fn receive(&mut self) -> Result<Frame, Failure> {
        // If this fails, what the server said last tells why.
        let _ = self.session.connection.outbox.flush().await;
        let read = self.session.connection.inbox.next().await;
        self.accept(read)
    }

    /// Takes note of what was read from the connection.
    pub fn accept(&mut self, read: io::Result<Frame>) -> Result<Frame, Failure> {
        self.track(read.map_err(|cause| lost(self.side, cause))?)
    }

    /// Returns the next message, if it has come already.
    pub fn buffered(&mut self) -> Result<Option<Frame>, Failure> {
        let frame = self.session.connection.inbox.buffered()?;
        frame.map(|frame| self.track(frame)).transpose()
    }

    /// Runs one statement and returns the first value that it returns. The client's prepared
    /// statements, portals and batch stay as they are. Outside a batch, this may be dropped.
    pub async fn query_value(&mut self, sql: &str) -> Result<Option<String>, Failure> {
        self.query_with(sql.as_bytes(), &[]).await
    }

    /// As [`Self::query_value`], with parameters as text in the client's encoding.
    pub async fn query_with(
        &mut self,
        sql: &[u8],
        parameters: &[&[u8]],
    ) -> Result<Option<String>, Failure> {
        (self.ask(sql, parameters).await?).map_err(|error| client_error(&error).into())
    }

    /// As [`Self::query_with`], but returns the server's error as it came.
    pub async fn ask(&mut self, sql: &[u8], parameters: &[&[u8]]) -> Result<Answer, Failure> {
        self.drain_unanswered().await?;
        // An earlier error may have left them open.
        self.close_own();
        self.send(b'P', &[OWN_NAME, sql, &[0; 3]]);
        write_frame(self.session.connection.outbox.buffer(), b'B', |out| {
            out.put_slice(&[OWN_NAME, OWN_NAME, &[0; 2]].concat());
            out.put_u16(parameters.len() as u16);
            for parameter in parameters {
                out.put_u32(parameter.len() as u32);
                out.put_slice(parameter);
            }
            out.put_u16(0);
        });
        self.send(b'E', &[OWN_NAME, &[0; 4]]);
        self.answer(2).await
    }

    /// Returns the server's error if it cannot parse a query of several statements, and then the
    /// transaction has failed. It runs none of them.
    pub async fn syntax_error(&mut self, sql: &[u8]) -> Result<Option<Frame>, Failure> {
        let is_open = self.transaction == TransactionStatus::Open;
        if is_open {
            self.query_value("SAVEPOINT waltee").await?;
        }
        self.drain_unanswered().await?;
        self.close_own();
        self.send(b'P', &[OWN_NAME, sql, &[0; 3]]);
        // The server parses all of them before it objects that there are several.
        let is_in_text = |error: &Frame| error.field(b'R') != Some(b"exec_parse_message");
        let error = self.answer(2).await?.err().filter(is_in_text);
        if is_open && error.is_none() {
            self.roll_back_to_savepoint().await?;
        }
        Ok(error)
    }

    /// Undoes all since `SAVEPOINT waltee`.
    pub async fn roll_back_to_savepoint(&mut self) -> Result<(), Failure> {
        self.query_value("ROLLBACK TO SAVEPOINT waltee").await?;
        self.query_value("RELEASE SAVEPOINT waltee").await.map(drop)
    }

    /// As [`Self::ask`], for an idle session whose default isolation may be one that a standby lacks.
    pub async fn ask_alone(&mut self, sql: &[u8], parameters: &[&[u8]]) -> Result<Answer, Failure> {
        if self.side == Side::Primary {
            return self.ask(sql, parameters).await;
        }
        self.query_value("BEGIN ISOLATION LEVEL READ COMMITTED")
            .await?;
        let answer = self.ask(sql, parameters).await?;
        self.query_value("COMMIT").await?;
        Ok(answer)
    }

    /// Closes a prepared statement (`S`) or a portal (`P`), if it exists.
    pub async fn close(&mut self, kind: u8, name: &[u8]) -> Result<(), Failure> {
        self.drain_unanswered().await?;
        self.send(b'C', &[&[kind], name, &[0]]);
        self.expect_success(1).await
    }

    /// Prepares a statement, by the Parse or the PREPARE with which the client once did.
    pub async fn define(&mut self, definition: &Frame) -> Result<(), Failure> {
        if definition.tag == b'Q' {
            return self.query_with(definition.text()?, &[]).await.map(drop);
        }
        self.send(definition.tag, &[&definition.body]);
        self.expect_success(0).await
    }

    async fn expect_success(&mut self, closes: usize) -> Result<(), Failure> {
        let answer = self.answer(closes).await?;
        answer
            .map(drop)
            .map_err(|error| client_error(&error).into())
    }

    /// Reads the answer to waltee's messages, of which `closes` were a Close.
    async fn answer(&mut self, closes: usize) -> Result<Answer, Failure> {
        self.close_own();
        self.send(if self.in_batch { b'H' } else { b'S' }, &[]);
        self.unanswered += usize::from(!self.in_batch);

        let (mut answer, mut closed) = (Ok(None), 0);
        loop {
            let frame = self.receive().await?;
            match frame.tag {
                b'D' if matches!(answer, Ok(None)) => answer = Ok(first_value(&frame)),
                b'E' => answer = Err(frame),
                b'3' => closed += 1,
                b'S' | b'A' => self.unsolicited.push(frame),
                b'Z' => {
                    self.unanswered = 0;
                    return Ok(answer);
                }
                _ => {}
            }
            if self.in_batch && (self.skipping || closed == closes + 2) {
                return Ok(answer);
            }
        }
    }

    /// Ends the batch, if one is open, with nothing for the client.
    pub async fn end_batch(&mut self) -> Result<(), Failure> {
        if self.in_batch {
            self.send(b'S', &[]);
            self.unanswered += 1;
        }
        self.drain_unanswered().await
    }

    /// After an error of waltee's, fails the transaction as an error of the server's would have.
    pub async fn abort(&mut self) -> Result<(), Failure> {
        let abort = async {
            self.drain_unanswered().await?;
            if self.skipping || !self.in_batch && self.transaction != TransactionStatus::Open {
                return Ok(());
            }
            match self
                .query_value("SELECT \"waltee refused a statement\"")
                .await
            {
                Ok(_) | Err(Failure::Error(_)) => Ok(()),
                Err(failure) => Err(failure),
            }
        };
        let aborted = timeout(ABORT_TIMEOUT, abort).await;
        aborted.map_err(|_| lost(self.side, io::ErrorKind::TimedOut.into()))?
    }

    async fn drain_unanswered(&mut self) -> Result<(), Failure> {
        while self.unanswered > 0 {
            let ready = self.receive().await?.tag == b'Z';
            self.unanswered -= usize::from(ready);
        }
        Ok(())
    }

    fn close_own(&mut self) {
        self.send(b'C', &[b"P", OWN_NAME]);
        self.send(b'C', &[b"S", OWN_NAME]);
    }

    fn track(&mut self, mut frame: Frame) -> Result<Frame, Failure> {
        match frame.tag {
            b'Z' => {
                let malformed = ProtocolError::Malformed("ReadyForQuery");
                self.transaction = TransactionStatus::parse(&frame.body).ok_or(malformed)?;
                (self.in_batch, self.skipping) = (false, false);
            }
            b'E' if matches!(frame.field(b'V'), Some(b"FATAL" | b"PANIC")) => {
                let mut error = client_error(&frame);
                error
                    .message
                    .insert_str(0, &format!("{} says: ", self.side));
                return Err(Failure::Fatal(error));
            }
            b'E' => self.skipping = self.in_batch,
            // On the port, a pid of the primary's could name some other session.
            b'A' if self.side == Side::Primary => {
                let malformed = ProtocolError::Malformed("NotificationResponse");
                let (sender, rest) = frame.body.split_first_chunk().ok_or(malformed)?;
                let is_own = u32::from_be_bytes(*sender) == self.session.process();
                let shown = if is_own { self.shown_pid } else { 0 };
                frame.body = [&shown.to_be_bytes(), rest].concat().into();
            }
            b'S' => {
                let text = String::from_utf8_lossy(&frame.body);
                let mut parts = text.split('\0');
                let (name, value) = (parts.next(), parts.next().unwrap_or_default());
                let mut parameters = self.session.info.parameters.iter_mut();
                if let Some((_, known)) = parameters.find(|it| Some(it.0.as_str()) == name) {
                    value.clone_into(known);
                }
            }
            _ => {}
        }
        Ok(frame)
    }
}

impl Drop for Backend {
    /// Says goodbye if that takes no waiting, so that the server logs no broken connection.
    fn drop(&mut self) {
        self.send(b'X', &[]);
        let flush = self.session.connection.outbox.flush();
        futures_util::FutureExt::now_or_never(flush);
    }
}

/// Converts the reason why the standby cannot serve into an error for the client.
pub fn unavailable(error: anyhow::Error) -> Failure {
    let other = |error| Failure::error(SqlState::CANNOT_CONNECT_NOW, format!("{error:#}"));
    error.downcast().unwrap_or_else(other)
}

fn lost(side: Side, cause: io::Error) -> Failure {
    let message = format!("the connection to {side} is lost: {cause}; connect again");
    Failure::fatal(SqlState::CONNECTION_FAILURE, message)
}

/// Converts the server's error for a client. Only the states that clients act on are kept.
pub fn client_error(frame: &Frame) -> SqlError {
    let state = match SqlError::parse(frame).state {
        kept @ (SqlState::IN_FAILED_TRANSACTION
        | SqlState::SERIALIZATION_FAILURE
        | SqlState::INSUFFICIENT_PRIVILEGE
        | SqlState::QUERY_CANCELED
        | SqlState::ADMIN_SHUTDOWN) => kept,
        _ => SqlState::NOT_IN_PREREQUISITE_STATE,
    };
    let message = frame.field(b'M').unwrap_or_default();
    SqlError::new(state, String::from_utf8_lossy(message))
}

fn first_value(row: &Frame) -> Option<String> {
    let value = row.columns().ok()?.into_iter().next()??;
    Some(String::from_utf8_lossy(&value).into_owned())
}
