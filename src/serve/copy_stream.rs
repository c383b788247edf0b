//! The part that physical and logical streams share: keepalives, the timeout, and the end.

use std::io;
use std::pin::Pin;
use std::time::Duration;

use bytes::Bytes;
use tokio::time::{Instant, Sleep, sleep};

use super::Failure;
use super::activity::{Activity, SenderState};
use crate::wal::{Lsn, Timestamp};
use crate::wire::{
    Connection, Frame, FromReceiver, HotStandbyFeedback, Keepalive, ProtocolError, SqlState,
    StatusUpdate, backend,
};

/// A client that has been silent this long is asked for a reply, unless its timeout is shorter.
const PING_AFTER: Duration = Duration::from_secs(10);
/// A socket that takes from a backlog of this size shows that the client reads. A trickle shows
/// nothing, since the kernel would take it for hours on behalf of a dead peer.
const LIVENESS_BACKLOG: usize = 64 << 10;

/// A connection in the CopyBoth state.
pub struct CopyStream<'a> {
    connection: &'a mut Connection,
    activity: &'a Activity,
    timeout: Option<Duration>,
    /// Everything before this is sent or queued.
    sent: Lsn,
    /// The last position that a keepalive carried.
    announced: Lsn,
    /// The keepalive to send once the queue is empty, and whether it asks for a reply. Waiting
    /// keeps a client that asks and never reads from making the queue grow.
    pending_keepalive: Option<bool>,
    last_heard: Instant,
    timer: Pin<Box<Sleep>>,
    ended: bool,
    /// Writing failed. What the client said before it left is still to be read.
    broken: bool,
}

pub enum ClientEvent {
    Status(StatusUpdate),
    Feedback(HotStandbyFeedback),
    /// Everything that was queued has been sent.
    Drained,
    /// Both sides have ended the stream. The command's own result comes next.
    Done,
}

impl<'a> CopyStream<'a> {
    /// Starts a stream at `start`. A client that is silent for `timeout` is cut off.
    pub fn open(
        connection: &'a mut Connection,
        activity: &'a Activity,
        start: Lsn,
        timeout: Option<Duration>,
    ) -> Self {
        activity.set_state(SenderState::Catchup);
        activity.note_sent(start);
        backend::copy_both_response(connection.outbox.buffer());
        Self {
            connection,
            activity,
            timeout,
            sent: start,
            announced: Lsn::ZERO,
            pending_keepalive: None,
            last_heard: Instant::now(),
            timer: Box::pin(sleep(ping_after(timeout))),
            ended: false,
            broken: false,
        }
    }

    pub fn sent(&self) -> Lsn {
        self.sent
    }

    /// Returns whether to queue more data. If not, [`ClientEvent::Drained`] follows in time.
    pub fn has_room(&self) -> bool {
        !self.ended && !self.broken && self.connection.outbox.is_flushed()
    }

    /// Queues whole messages, after which everything before `sent` is sent.
    pub fn send(&mut self, messages: Bytes, sent: Lsn) {
        self.connection.outbox.push(messages);
        self.sent = self.sent.max(sent);
        self.activity.note_sent(self.sent);
    }

    /// Notes that the stream has sent all that there was.
    pub fn note_caught_up(&self) {
        self.activity.set_state(SenderState::Streaming);
    }

    /// Goes back to `fork` if the stream had passed it.
    pub fn rewind(&mut self, fork: Lsn) {
        (self.sent, self.announced) = (self.sent.min(fork), self.announced.min(fork));
    }

    /// Tells the client how far the stream has come, unless it was told so already.
    pub fn announce(&mut self) {
        if self.announced < self.sent {
            self.keepalive(false);
        }
    }

    /// Ends the stream from this side. [`ClientEvent::Done`] follows when the client has done the same.
    pub fn end(&mut self) {
        if !std::mem::replace(&mut self.ended, true) {
            backend::copy_done(self.connection.outbox.buffer());
        }
    }

    /// Sends what is queued and keeps the connection alive until there is news. Cancel-safe.
    pub async fn next(&mut self) -> Result<ClientEvent, Failure> {
        loop {
            if let Some(reply_requested) = self.pending_keepalive.filter(|_| self.has_room()) {
                self.keepalive(reply_requested);
            }
            let Connection { inbox, outbox } = &mut *self.connection;
            let backlog = outbox.backlog();
            tokio::select! {
                biased;
                frame = inbox.next() => {
                    self.last_heard = Instant::now();
                    return self.handle_frame(&frame?);
                }
                written = outbox.send_some(), if !outbox.is_flushed() && !self.broken => {
                    self.broken = written.is_err();
                    if backlog >= LIVENESS_BACKLOG {
                        self.last_heard = Instant::now();
                    }
                    if self.has_room() && self.pending_keepalive.is_none() {
                        return Ok(ClientEvent::Drained);
                    }
                }
                () = &mut self.timer => self.tick()?,
            }
        }
    }

    fn handle_frame(&mut self, frame: &Frame) -> Result<ClientEvent, Failure> {
        match frame.tag {
            b'd' => match FromReceiver::parse(&frame.body)? {
                FromReceiver::Status(status) => {
                    self.activity.note_reply(&status);
                    if status.reply_requested {
                        self.pending_keepalive.get_or_insert(false);
                    }
                    Ok(ClientEvent::Status(status))
                }
                FromReceiver::Feedback(feedback) => Ok(ClientEvent::Feedback(feedback)),
                FromReceiver::PrimaryStatusRequest => {
                    let message = "retain_dead_tuples needs to know which transactions are committing, which only the primary does; disable the subscription, set retain_dead_tuples = false, and enable it";
                    Err(Failure::fatal(SqlState::FEATURE_NOT_SUPPORTED, message))
                }
            },
            b'c' => {
                self.end();
                Ok(ClientEvent::Done)
            }
            b'X' => Err(Failure::Closed(io::ErrorKind::UnexpectedEof.into())),
            tag => Err(ProtocolError::Unexpected(tag).into()),
        }
    }

    fn tick(&mut self) -> Result<(), Failure> {
        let (now, interval) = (Instant::now(), ping_after(self.timeout));
        let silence = now - self.last_heard;
        if let Some(timeout) = self.timeout.filter(|&timeout| silence >= timeout) {
            let message = format!(
                "the client neither read nor replied for {}; send status updates, or raise wal_sender_timeout",
                humantime::format_duration(timeout)
            );
            return Err(Failure::fatal(SqlState::CONNECTION_FAILURE, message));
        }
        let mut wake = self.last_heard + interval;
        if wake <= now {
            self.pending_keepalive = Some(true);
            wake = now + interval;
        }
        self.timer.as_mut().reset(wake);
        Ok(())
    }

    /// Queues a keepalive behind all else, so that it never passes a commit that is not sent.
    fn keepalive(&mut self, reply_requested: bool) {
        let keepalive = Keepalive {
            wal_end: self.sent,
            time: Timestamp::now(),
            reply_requested: reply_requested | self.pending_keepalive.take().unwrap_or(false),
        };
        keepalive.write(self.connection.outbox.buffer());
        self.announced = self.sent;
    }
}

fn ping_after(timeout: Option<Duration>) -> Duration {
    timeout.map_or(PING_AFTER, |timeout| PING_AFTER.min(timeout / 2))
}
