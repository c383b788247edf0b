//! A client's session on the standby, and the statements that waltee slips in between its own.

use std::io;
use std::time::Duration;

use tokio::time::timeout;

use crate::serve::{Failure, Shared};
use crate::upstream::{ClientLogin, StandbySession};
use crate::wire::backend::Transaction;
use crate::wire::{Frame, ProtocolError, SqlError, SqlState, write_frame};

/// How long a new session waits for WAL that the primary has and waltee has not.
const TRANSIT: Duration = Duration::from_secs(2);
/// How long the standby gets to fail a transaction.
const ABORT_PATIENCE: Duration = Duration::from_secs(5);
/// The name of waltee's prepared statement and portal. The unnamed ones are the client's.
const OWN: &[u8] = b"waltee\0";

pub struct Backend {
    pub visit: StandbySession,
    pub transaction: Transaction,
    /// Messages of the extended protocol have been sent, and no Sync yet.
    pub in_batch: bool,
    /// One of those has failed, so the server ignores the rest.
    pub skipping: bool,
    /// What the server sent for the client while waltee was asking.
    pub unasked: Vec<Frame>,
    /// Questions whose asker was dropped before their ReadyForQuery came.
    unanswered: usize,
}

impl Backend {
    /// Logs in once the standby has what the primary has committed by now. So a client finds the
    /// role, the database and the publication that it has just created there.
    pub async fn open(shared: &Shared, guest: &ClientLogin) -> Result<Self, Failure> {
        let standby = shared.standby()?;
        let (_, end) = shared.wal_end().await;
        let mut heads = shared.spool.watch();
        let _ = timeout(TRANSIT, heads.wait_for(|head| head.written >= end)).await;
        let visit = async {
            let head = shared.spool.head();
            let end = shared.spool.last_record_end(head.timeline, head.written);
            standby.replay(end.await?).await?;
            standby.visit(guest).await
        };
        Ok(Self {
            visit: visit.await.map_err(unavailable)?,
            transaction: Transaction::Idle,
            in_batch: false,
            skipping: false,
            unasked: Vec::new(),
            unanswered: 0,
        })
    }

    pub fn send(&mut self, tag: u8, parts: &[&[u8]]) {
        write_frame(self.visit.connection.outbox.buffer(), tag, |out| {
            parts.iter().for_each(|part| out.extend_from_slice(part));
        });
    }

    /// Sends what is queued, and gives the next message. Cancel-safe.
    pub async fn receive(&mut self) -> Result<Frame, Failure> {
        // If this fails, what the server said last tells why.
        let _ = self.visit.connection.outbox.flush().await;
        let frame = self.visit.connection.inbox.next().await.map_err(lost)?;
        self.note(frame)
    }

    /// The next message, if it has come already.
    pub fn buffered(&mut self) -> Result<Option<Frame>, Failure> {
        let frame = self.visit.connection.inbox.buffered()?;
        frame.map(|frame| self.note(frame)).transpose()
    }

    /// Runs one statement and gives the first value that it returns. The client's prepared
    /// statements, portals and batch stay as they are. Outside a batch, this may be dropped.
    pub async fn ask(&mut self, sql: &str) -> Result<Option<String>, Failure> {
        self.settle().await?;
        // An earlier error may have left them open.
        self.close_own();
        self.send(b'P', &[OWN, sql.as_bytes(), &[0; 3]]);
        self.send(b'B', &[OWN, OWN, &[0; 6]]);
        self.send(b'E', &[OWN, &[0; 4]]);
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
                b'S' | b'A' => self.unasked.push(frame),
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
            self.settle().await?;
            if self.skipping || !self.in_batch && self.transaction != Transaction::Open {
                return Ok(());
            }
            match self.ask("SELECT \"waltee refused a statement\"").await {
                Ok(_) | Err(Failure::Error(_)) => Ok(()),
                Err(failure) => Err(failure),
            }
        };
        let aborted = timeout(ABORT_PATIENCE, abort).await;
        aborted.map_err(|_| lost(io::ErrorKind::TimedOut.into()))?
    }

    async fn settle(&mut self) -> Result<(), Failure> {
        while self.unanswered > 0 {
            let ready = self.receive().await?.tag == b'Z';
            self.unanswered -= usize::from(ready);
        }
        Ok(())
    }

    fn close_own(&mut self) {
        self.send(b'C', &[b"P", OWN]);
        self.send(b'C', &[b"S", OWN]);
    }

    fn note(&mut self, frame: Frame) -> Result<Frame, Failure> {
        match frame.tag {
            b'Z' => {
                let malformed = ProtocolError::Malformed("ReadyForQuery");
                self.transaction = Transaction::parse(&frame.body).ok_or(malformed)?;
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
        let flush = self.visit.connection.outbox.flush();
        futures_util::FutureExt::now_or_never(flush);
    }
}

/// The standby cannot serve now, for the reason given.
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
