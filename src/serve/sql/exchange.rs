//! Sending one message to a server, and passing its answer on.

use std::io;
use std::pin::pin;

use super::backend::{Backend, Outcome, Side};
use super::journal::{Digest, Entry};
use super::refusal::{is_refusal, with_remedy};
use super::sessions::Relay;
use super::substitutes::{TWIN_PREFIX, TWINNED};
use crate::serve::{ClientSession, Failure, Writes};
use crate::wire::{Frame, Inbox, ProtocolError, ReplicationMode, SqlState};

/// Answers are sent on in pieces of this size, so a slow client holds up the server.
const BACKLOG: usize = 64 << 10;

/// The work on one message of the client's.
pub struct RelayCall<'a> {
    pub session: &'a mut ClientSession,
    pub relay: &'a mut Relay,
    /// The message that tells the client of success, until waltee agrees.
    pub held_completion: Option<Frame>,
}

/// How much of an answer the client gets.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Delivery {
    All,
    /// All but an error that a primary would not have given.
    UnlessRefused,
    OnlyError,
    /// It has had this much from the standby, and gets what follows if the answer starts the same.
    After(Digest),
    /// It has had this as the whole answer.
    Nothing(Digest),
}

pub struct Reply {
    pub outcome: Outcome,
    /// What the client has had, under [`Delivery::UnlessRefused`].
    pub digest: Digest,
    /// The answer did not start as it had to.
    pub differs: bool,
    /// An error that the client was not sent.
    pub withheld: Option<Frame>,
}

impl<'a> RelayCall<'a> {
    pub fn new(session: &'a mut ClientSession, relay: &'a mut Relay) -> Self {
        Self {
            session,
            relay,
            held_completion: None,
        }
    }

    pub fn sends_writes(&self) -> bool {
        self.session.login.writes == Writes::Primary
    }

    /// Runs a statement of waltee's that the client's rely on, on whichever server they end up.
    pub async fn run_own(&mut self, sql: String) -> Result<(), Failure> {
        self.relay.backend.query_value(&sql).await?;
        self.record(Entry::Own(sql));
        Ok(())
    }

    pub fn record(&mut self, entry: Entry) {
        if self.sends_writes() && self.relay.backend.side == Side::Standby {
            self.relay.transaction.journal.push(entry);
        }
    }

    /// Sends one message, and passes on its answer but for the message that completes it.
    pub async fn exchange(
        &mut self,
        message: &Frame,
        delivery: Delivery,
    ) -> Result<Reply, Failure> {
        let last: &[u8] = match message.tag {
            b'P' => b"1E",
            b'B' => b"2E",
            b'C' => b"3E",
            b'D' => b"TnE",
            b'E' => b"CIsE",
            _ => b"Z",
        };
        let backend = &mut self.relay.backend;
        backend.send(message.tag, &[&message.body]);
        backend.in_batch = last != b"Z";
        if backend.in_batch {
            backend.send(b'H', &[]);
        }
        self.relay.unobserved = true;
        let activity = self.session.permit.activity.clone();
        let mut cancelled = pin!(activity.cancel.notified());
        let mut reply = Reply {
            outcome: Outcome::Done,
            digest: Digest::default(),
            differs: false,
            withheld: None,
        };
        let (mut is_copying, mut is_broken) = (false, false);
        loop {
            let (client, backend) = (&mut self.session.connection, &mut self.relay.backend);
            let full = client.outbox.backlog() >= BACKLOG;
            let buffered = if full { None } else { backend.buffered()? };
            let server = &mut backend.session.connection;
            let has_room = server.outbox.backlog() < BACKLOG;
            let frame = match buffered {
                Some(frame) => frame,
                None => tokio::select! {
                    biased;
                    () = &mut cancelled => {
                        cancelled.set(activity.cancel.notified());
                        backend.session.cancel().await;
                        continue;
                    }
                    sent = server.outbox.flush(), if !server.outbox.is_flushed() && !is_broken => {
                        // What the server said last tells why.
                        is_broken = sent.is_err();
                        continue;
                    }
                    read = server.inbox.next(), if !full => backend.accept(read)?,
                    sent = client.outbox.flush(), if !client.outbox.is_flushed() => {
                        sent?;
                        continue;
                    }
                    read = from_client(&mut client.inbox, is_copying), if has_room || !is_copying => {
                        if read.is_err() {
                            backend.session.cancel().await;
                        }
                        is_copying = copy_in(&read?, backend)?;
                        continue;
                    }
                },
            };
            let is_delivered = reply.take(&frame, delivery);
            match frame.tag {
                b'G' if is_delivered => {
                    self.deliver(&frame);
                    is_copying = true;
                }
                b'G' => self
                    .relay
                    .backend
                    .send(b'f', &[b"waltee has no rows to copy\0"]),
                _ if is_delivered => self.deliver(&frame),
                _ => {}
            }
            is_copying &= frame.tag != b'E';
            if last.contains(&frame.tag) {
                if let Delivery::After(had) | Delivery::Nothing(had) = delivery {
                    reply.differs |= reply.digest != had;
                }
                return Ok(reply);
            }
        }
    }

    pub fn send_completion(&mut self) {
        if let Some(frame) = self.held_completion.take() {
            self.session.send_to_client(&frame);
        }
    }

    fn deliver(&mut self, frame: &Frame) {
        match frame.tag {
            // The client's BEGIN is not to be warned of waltee's.
            b'N' if self.relay.transaction.implicit
                && frame.field(b'C') == Some(SqlState::ACTIVE_TRANSACTION.code()) => {}
            b'N' | b'S' | b'A' => self.session.send_to_client(frame),
            b'C' | b's' => {
                self.send_completion();
                self.held_completion = Some(frame.clone());
            }
            _ => {
                self.send_completion();
                self.session.send_to_client(frame);
            }
        }
    }
}

/// Waits for the next message of a COPY FROM, or otherwise for the client to leave.
async fn from_client(inbox: &mut Inbox, is_copying: bool) -> io::Result<Frame> {
    match is_copying {
        true => inbox.next().await,
        false => Err(inbox.closed().await),
    }
}

/// Passes on a message of a COPY FROM, and returns whether more will come.
fn copy_in(frame: &Frame, backend: &mut Backend) -> Result<bool, ProtocolError> {
    match frame.tag {
        b'H' | b'S' => {}
        b'd' => backend.send(frame.tag, &[&frame.body]),
        b'c' | b'f' => {
            backend.send(frame.tag, &[&frame.body]);
            backend.send(b'H', &[]);
            return Ok(false);
        }
        tag => return Err(ProtocolError::Unexpected(tag)),
    }
    Ok(true)
}

impl Reply {
    /// Takes note of a message of the answer, and returns whether the client gets it.
    fn take(&mut self, frame: &Frame, delivery: Delivery) -> bool {
        let is_error = frame.tag == b'E';
        let is_delivered = match (frame.tag, delivery) {
            (b'Z', _) => false,
            (b'S' | b'A', _) | (_, Delivery::All) => true,
            (_, Delivery::OnlyError) => is_error,
            (b'N', Delivery::UnlessRefused) => true,
            (b'N', Delivery::After(had)) => !self.differs && self.digest == had,
            (b'N', Delivery::Nothing(_)) => false,
            (_, Delivery::UnlessRefused) if is_error && is_refusal(frame) => false,
            (_, Delivery::UnlessRefused) => {
                self.digest.add(frame);
                true
            }
            (_, Delivery::After(had)) if self.digest.count == had.count => self.digest == had,
            (_, Delivery::After(_) | Delivery::Nothing(_)) => {
                self.digest.add(frame);
                false
            }
        };
        if is_error {
            self.outcome = Outcome::Failed;
            self.withheld = (!is_delivered).then(|| frame.clone());
        }
        is_delivered
    }
}

impl ClientSession {
    pub(super) fn send_to_client(&mut self, frame: &Frame) {
        let out = self.connection.outbox.buffer();
        match frame.tag {
            b'S' if self.login.mode != ReplicationMode::Ordinary => {}
            b'S' if frame.body.starts_with(b"in_hot_standby\0") => {}
            b'E' if self.login.writes == Writes::Refuse && is_refusal(frame) => {
                with_remedy(frame).write(out)
            }
            b'T' => as_asked(frame).as_ref().unwrap_or(frame).write(out),
            _ => frame.write(out),
        }
    }
}

/// Returns the RowDescription for a `SHOW` of a setting's twin, under the setting's own name.
fn as_asked(description: &Frame) -> Option<Frame> {
    const ONE_COLUMN: &[u8] = &[0, 1];
    let column = description.body.strip_prefix(ONE_COLUMN)?;
    let column = column.strip_prefix(TWIN_PREFIX.as_bytes())?;
    let name = column.split(|&byte| byte == 0).next()?;
    TWINNED
        .iter()
        .any(|it| it.as_bytes() == name)
        .then(|| Frame {
            tag: description.tag,
            body: [ONE_COLUMN, column].concat().into(),
        })
}
