//! The frames of one connection, in order and once each, over as many links as it takes.
//!
//! While a session is resumable, each end keeps what it has sent until a receipt says that the other
//! has used it, and keeps no more than a [`WINDOW`]. So the other end always has room for what
//! comes, and goes on reading receipts and heartbeats however slowly its own reader does. On a new
//! link each says how many frames it has, and the other goes on from there.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::future::pending;
use std::time::Duration;

use anyhow::{Error, Result, anyhow, ensure};
use bytes::Bytes;
use tokio::sync::watch;
use tokio::time::timeout;

use super::frames::{FrameKind, FrameReader, FrameWriter, HEARTBEAT, LONGEST_PAYLOAD, Link};
use super::rate::Priority;

/// With a round trip of 80 ms, this allows 180 Mbit/s.
const WINDOW: usize = 2 << 20;
const RECEIPT_AFTER: usize = WINDOW / 8;
/// How far an end reads ahead of its reader when no window holds the other back.
const READ_AHEAD: usize = 64 << 10;
/// What a frame is taken to cost beside its payload.
const FRAME_COST: usize = 64;
/// The checksums of the largest cache fit.
const LONGEST_MESSAGE: usize = 3 << 20;

/// A session that has carried this much is a large transfer, and worth a long wait.
const LARGE: usize = 64 << 10;
const PATIENCE_IF_LARGE: Duration = Duration::from_secs(24 * 3600);
const PATIENCE: Duration = Duration::from_secs(30);

pub type Message = (FrameKind, Bytes);

/// Its methods may run at once, and each may be cancelled without loss.
#[derive(Default)]
pub struct Session(watch::Sender<State>);

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Mode {
    /// It is not known yet whether the other end can resume.
    #[default]
    New,
    Resumable,
    /// The other end is of an older release.
    Plain,
    /// It carries the live stream, which the spool's end resumes better.
    Live,
}

#[derive(Default)]
struct State {
    mode: Mode,
    /// The frames from number `released` on, and their cost. Those before `sent` are on their way.
    outgoing: VecDeque<Message>,
    kept: usize,
    released: u64,
    sent: u64,

    incoming: VecDeque<Message>,
    queued: usize,
    received: u64,
    /// The cost of the frames that were used since the last receipt.
    unreceipted: usize,

    /// The cost of all frames, either way.
    carried: usize,
    has_sent_end: bool,
    has_received_end: bool,
    failure: Option<String>,
}

impl Session {
    pub fn mode(&self) -> Mode {
        self.0.borrow().mode
    }

    pub fn set_mode(&self, mode: Mode) {
        self.update(|state| {
            state.mode = mode;
            state.release_unless_resumable();
        });
    }

    /// Returns when the message is on a link, and the window has room for another.
    pub async fn send(&self, kind: FrameKind, payload: impl Into<Bytes>) -> Result<()> {
        let mut payload: Bytes = payload.into();
        let end = self.update(|state| {
            while payload.len() > LONGEST_PAYLOAD {
                // zstd's stream can be split anywhere.
                let kind = if kind == FrameKind::Data {
                    kind
                } else {
                    FrameKind::More
                };
                state.push((kind, payload.split_to(LONGEST_PAYLOAD)));
            }
            state.push((kind, payload));
            state.has_sent_end |= kind == FrameKind::End;
            state.released + state.outgoing.len() as u64
        });
        self.until_or_failure(|state| state.sent >= end && state.kept <= WINDOW)
            .await
    }

    /// Returns the next message, and leaves it to be received.
    pub async fn peek(&self) -> Result<Message> {
        loop {
            self.until_or_failure(|state| !state.incoming.is_empty())
                .await?;
            if let Some(message) = self.0.borrow().incoming.front() {
                return Ok(message.clone());
            }
        }
    }

    /// What arrived before a failure is still received.
    pub async fn receive(&self) -> Result<Message> {
        let message = self.peek().await?;
        self.update(|state| {
            state.incoming.pop_front();
            state.queued -= cost(&message);
            state.unreceipted += cost(&message);
        });
        Ok(message)
    }

    /// Runs `work`, which uses the session, beside `linking`, which returns when no link is to be had.
    pub async fn run(
        &self,
        work: impl Future<Output = Result<()>>,
        linking: impl Future<Output = Error>,
    ) -> Result<()> {
        let linking = async {
            let cause = linking.await;
            self.update(|state| state.failure = Some(format!("{cause:#}")));
            pending().await
        };
        tokio::select! {
            biased;
            outcome = work => outcome,
            never = linking => never,
        }
    }

    /// Carries the session over `link`, and returns why that failed.
    pub async fn carry(&self, link: Link) -> Error {
        let Link { sender, receiver } = link;
        // A link that takes no more may still have the other end's last words to give.
        let transmit = async {
            self.transmit(sender).await.ok();
            pending().await
        };
        let Err(cause) = tokio::select! {
            biased;
            never = transmit => never,
            failed = self.collect(receiver) => failed,
        };
        cause
    }

    /// Returns how long to wait for another link, if the session can go on over one.
    pub fn patience(&self) -> Option<Duration> {
        let state = self.0.borrow();
        let patience = if state.carried > LARGE {
            PATIENCE_IF_LARGE
        } else {
            PATIENCE
        };
        (state.mode == Mode::Resumable && !state.has_received_end).then_some(patience)
    }

    /// Returns when the connection at this end has closed.
    pub async fn closed(&self) {
        self.until(|state| state.has_sent_end).await;
    }

    pub fn has_failed(&self) -> bool {
        self.0.borrow().failure.is_some()
    }

    /// Returns how many frames have arrived.
    pub fn received(&self) -> u64 {
        self.0.borrow().received
    }

    /// Prepares for a new link, to an end that has `received` so many frames.
    pub fn rewind(&self, received: u64) -> Result<()> {
        self.update(|state| {
            let held = state.released..=state.released + state.outgoing.len() as u64;
            ensure!(held.contains(&received), "the other end has lost its place");
            // The last receipt may have been lost too.
            (state.sent, state.unreceipted) = (received, RECEIPT_AFTER);
            Ok(())
        })
    }

    async fn transmit(&self, mut link: FrameWriter) -> Result<Infallible> {
        loop {
            let is_due = |state: &State| state.owes_receipt() || state.unsent().is_some();
            timeout(HEARTBEAT, self.until(is_due)).await.ok();
            let (priority, receipt, unsent) = self.update(|state| {
                let priority = if state.mode == Mode::Live {
                    Priority::Live
                } else {
                    Priority::Bulk
                };
                (priority, state.take_receipt(), state.unsent().cloned())
            });
            link.priority = priority;
            match (receipt, unsent) {
                (Some(used), _) => link.send(FrameKind::Receipt, &used.to_le_bytes()).await?,
                (None, Some((kind, payload))) => {
                    link.send(kind, &payload).await?;
                    self.update(|state| {
                        state.sent += 1;
                        state.release_unless_resumable();
                    });
                }
                (None, None) => link.send(FrameKind::Data, &[]).await?,
            }
        }
    }

    async fn collect(&self, mut link: FrameReader) -> Result<Infallible> {
        let mut message = Vec::new();
        loop {
            self.until(State::has_room).await;
            match link.next().await? {
                (FrameKind::Data, []) => {}
                (FrameKind::Receipt, used) => {
                    let used = u64::from_le_bytes(used.try_into()?);
                    self.update(|state| state.release(used));
                }
                (kind, payload) => {
                    message.extend_from_slice(payload);
                    ensure!(message.len() <= LONGEST_MESSAGE, "a message is too long");
                    if kind != FrameKind::More {
                        let message = (kind, std::mem::take(&mut message).into());
                        self.update(|state| state.accept(message));
                    }
                }
            }
        }
    }

    fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut outcome = None;
        self.0.send_modify(|state| outcome = Some(change(state)));
        outcome.unwrap_or_else(|| unreachable!("send_modify calls its argument"))
    }

    async fn until(&self, holds: impl Fn(&State) -> bool) {
        self.0.subscribe().wait_for(holds).await.ok();
    }

    async fn until_or_failure(&self, holds: impl Fn(&State) -> bool) -> Result<()> {
        self.until(|state| holds(state) || state.failure.is_some())
            .await;
        let state = self.0.borrow();
        let failure = state.failure.as_ref().filter(|_| !holds(&state));
        failure.map_or(Ok(()), |cause| Err(anyhow!("{cause}")))
    }
}

impl State {
    fn push(&mut self, frame: Message) {
        self.kept += cost(&frame);
        self.carried += cost(&frame);
        self.outgoing.push_back(frame);
    }

    fn unsent(&self) -> Option<&Message> {
        self.outgoing.get((self.sent - self.released) as usize)
    }

    /// Forgets the frames before number `used`.
    fn release(&mut self, used: u64) {
        while self.released < used.min(self.sent)
            && let Some(frame) = self.outgoing.pop_front()
        {
            self.kept -= cost(&frame);
            self.released += 1;
        }
    }

    fn release_unless_resumable(&mut self) {
        if matches!(self.mode, Mode::Plain | Mode::Live) {
            self.release(self.sent);
        }
    }

    /// Nothing is read after the other end's last frame, since its closing is no failure.
    fn has_room(&self) -> bool {
        let room = if self.mode == Mode::Resumable {
            2 * WINDOW
        } else {
            READ_AHEAD
        };
        self.queued < room && !self.has_received_end
    }

    fn accept(&mut self, message: Message) {
        self.received += 1;
        self.queued += cost(&message);
        self.carried += cost(&message);
        self.has_received_end = message.0 == FrameKind::End;
        self.incoming.push_back(message);
    }

    fn owes_receipt(&self) -> bool {
        self.mode == Mode::Resumable && self.unreceipted >= RECEIPT_AFTER
    }

    /// Returns how many frames have been used, if it is time to tell.
    fn take_receipt(&mut self) -> Option<u64> {
        self.owes_receipt().then(|| {
            self.unreceipted = 0;
            self.received - self.incoming.len() as u64
        })
    }
}

fn cost((_, payload): &Message) -> usize {
    FRAME_COST + payload.len()
}
