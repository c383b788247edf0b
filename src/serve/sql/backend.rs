//! A client's session on the standby, and the statements that waltee slips in between its own.

use std::collections::HashMap;
use std::io;
use std::time::Duration;

use tokio::time::timeout;

use super::rewrite::Effects;
use crate::serve::{Failure, Shared};
use crate::upstream::{ClientLogin, StandbySession};
use crate::wire::backend::TransactionStatus;
use crate::wire::{Frame, ProtocolError, SqlError, SqlState, write_frame};

/// How long a new session waits for WAL that the primary has and waltee has not.
const WAL_WAIT: Duration = Duration::from_secs(2);
/// How long the standby gets to fail a transaction.
const ABORT_TIMEOUT: Duration = Duration::from_secs(5);
/// The name of waltee's prepared statement and portal. The unnamed ones are the client's.
const OWN_NAME: &[u8] = b"waltee\0";

/// A session's state on the standby.
pub struct Relay {
    pub backend: Backend,
    /// The transaction reads a snapshot that belongs to a slot, or may.
    pub pinned: bool,
    /// A statement of this transaction has taken a snapshot, and may have left locks.
    pub(super) has_read: bool,
    /// The standby has caught up for this query, or the statement that is being parsed and bound.
    pub(super) caught_up: bool,
    /// The effects of prepared statements (`S`) and portals (`P`), unless they have none.
    pub(super) remembered: HashMap<(u8, Vec<u8>), Effects>,
    /// SQL that speaks of slots was kept by PREPARE or DECLARE.
    pub(super) slots_deferred: bool,
}

/// Whether the standby accepted a message.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    Done,
    /// The client has been sent the error.
    Failed,
}

pub struct Backend {
    pub session: StandbySession,
    pub transaction: TransactionStatus,
    /// Messages of the extended protocol have been sent, and no Sync yet.
    pub in_batch: bool,
    /// One of those has failed, so the server ignores the rest.
    pub skipping: bool,
    /// Messages for the client that came during a statement of waltee's.
    pub unsolicited: Vec<Frame>,
    /// The number of waltee's statements that were dropped before their ReadyForQuery came.
    unanswered: usize,
}

impl Backend {
    /// Logs in once the standby has what the primary has committed by now. So a client finds the
    /// role, the database and the publication that it has just created there.
    pub async fn open(shared: &Shared, login: &ClientLogin) -> Result<Self, Failure> {
        let standby = shared.standby()?;
        let (_, end) = shared.wal_end().await;
        let mut heads = shared.spool.watch();
        let _ = timeout(WAL_WAIT, heads.wait_for(|head| head.written >= end)).await;
        let session = async {
            let head = shared.spool.head();
            let end = shared.spool.last_record_end(head.timeline, head.written);
            standby.replay(end.await?).await?;
            standby.log_in(login).await
        };
        Ok(Self {
            session: session.await.map_err(unavailable)?,
            transaction: TransactionStatus::Idle,
            in_batch: false,
            skipping: false,
            unsolicited: Vec::new(),
            unanswered: 0,
        })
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
        let frame = self.session.connection.inbox.next().await.map_err(lost)?;
        self.track(frame)
    }

    /// Returns the next message, if it has come already.
    pub fn buffered(&mut self) -> Result<Option<Frame>, Failure> {
        let frame = self.session.connection.inbox.buffered()?;
        frame.map(|frame| self.track(frame)).transpose()
    }

    /// Runs one statement and returns the first value that it returns. The client's prepared
    /// statements, portals and batch stay as they are. Outside a batch, this may be dropped.
    pub async fn query_value(&mut self, sql: &str) -> Result<Option<String>, Failure> {
        self.drain_unanswered().await?;
        // An earlier error may have left them open.
        self.close_own();
        self.send(b'P', &[OWN_NAME, sql.as_bytes(), &[0; 3]]);
        self.send(b'B', &[OWN_NAME, OWN_NAME, &[0; 6]]);
        self.send(b'E', &[OWN_NAME, &[0; 4]]);
        self.close_own();
        self.send(if self.in_batch { b'H' } else { b'S' }, &[]);
        self.unanswered += usize::from(!self.in_batch);

        let (mut answer, mut closed) = (Ok(None), 0);
        loop {
            let frame = self.receive().await?;
            match frame.tag {
                b'D' if matches!(answer, Ok(None)) => answer = Ok(first_value(&frame)),
                b'E' => answer = Err(client_error(&frame).into()),
                b'3' => closed += 1,
                b'S' | b'A' => self.unsolicited.push(frame),
                b'Z' => {
                    self.unanswered = 0;
                    return answer;
                }
                _ => {}
            }
            if self.in_batch && (self.skipping || closed == 4) {
                return answer;
            }
        }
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
        aborted.map_err(|_| lost(io::ErrorKind::TimedOut.into()))?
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

    fn track(&mut self, frame: Frame) -> Result<Frame, Failure> {
        match frame.tag {
            b'Z' => {
                let malformed = ProtocolError::Malformed("ReadyForQuery");
                self.transaction = TransactionStatus::parse(&frame.body).ok_or(malformed)?;
                (self.in_batch, self.skipping) = (false, false);
            }
            b'E' if matches!(frame.field(b'V'), Some(b"FATAL" | b"PANIC")) => {
                let mut error = client_error(&frame);
                error.message.insert_str(0, "the standby says: ");
                return Err(Failure::Fatal(error));
            }
            b'E' => self.skipping = self.in_batch,
            _ => {}
        }
        Ok(frame)
    }
}

impl Drop for Backend {
    /// Says goodbye if that takes no waiting, so that the standby logs no broken connection.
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

fn lost(cause: io::Error) -> Failure {
    let message = format!("the connection to the standby is lost: {cause}; connect again");
    Failure::fatal(SqlState::CONNECTION_FAILURE, message)
}

/// Converts the standby's error for a client. Only the states that clients act on are kept.
fn client_error(frame: &Frame) -> SqlError {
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
