//! What other sessions can see of one, and how they signal it.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use crate::datum::Name;
use crate::wal::{Lsn, Oid, Timestamp};
use crate::wire::StatusUpdate;

/// How many positions a stream remembers the time of, until its client has confirmed them.
const LAG_SAMPLES: usize = 1024;

/// One connection.
pub struct Activity {
    /// No other connection has this number, and no process on the standby.
    pub id: u32,
    pub peer: SocketAddr,
    pub started: Timestamp,
    /// Notified of each request to cancel. Only a command that is running hears it.
    pub cancel: Notify,
    /// Cancelled to end the session.
    pub terminated: CancellationToken,
    /// Cancelled once the session has let go of its slots.
    pub ended: CancellationToken,
    live: Mutex<(Status, LagTracker)>,
}

#[derive(Clone, Default)]
pub struct Status {
    pub user: Name,
    /// The role is not known if it logged in before the roles were loaded.
    pub role: Option<Oid>,
    pub database: Option<Oid>,
    pub application_name: String,
    /// The process of its session on the standby.
    pub backend: Option<u32>,
    /// An ordinary connection has none.
    pub sender: Option<Sender>,
}

/// A replication connection, as `pg_stat_replication` shows it.
#[derive(Clone, Copy, Default)]
pub struct Sender {
    pub state: SenderState,
    pub sent: Lsn,
    /// What the client last said that it has written, flushed and replayed.
    pub confirmed: [Lsn; 3],
    /// How long each of those took, unless the client has long had everything.
    pub lag: [Option<Duration>; 3],
    pub reply_time: Option<Timestamp>,
}

/// `WalSndState`.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum SenderState {
    #[default]
    Startup,
    Backup,
    Catchup,
    Streaming,
}

/// The times at which positions were sent, oldest first.
#[derive(Default)]
struct LagTracker(VecDeque<(Lsn, Instant)>);

impl Activity {
    pub fn new(id: u32, peer: SocketAddr) -> Self {
        Self {
            id,
            peer,
            started: Timestamp::now(),
            cancel: Notify::new(),
            terminated: CancellationToken::new(),
            ended: CancellationToken::new(),
            live: Mutex::default(),
        }
    }

    pub fn status(&self) -> Status {
        self.lock().0.clone()
    }

    pub fn update(&self, change: impl FnOnce(&mut Status)) {
        change(&mut self.lock().0);
    }

    /// Returns the pid by which the port shows the session: that of its backend on the standby, so
    /// that it joins with `pg_locks`, or else its own number.
    pub fn pid(&self) -> u32 {
        self.lock().0.backend.unwrap_or(self.id)
    }

    pub fn set_state(&self, state: SenderState) {
        let (status, tracker) = &mut *self.lock();
        if let Some(sender) = &mut status.sender {
            sender.state = state;
        }
        if state == SenderState::Startup {
            *tracker = LagTracker::default();
        }
    }

    pub fn note_sent(&self, position: Lsn) {
        if let (
            Status {
                sender: Some(sender),
                ..
            },
            tracker,
        ) = &mut *self.lock()
        {
            sender.sent = position;
            tracker.add(position, Instant::now());
        }
    }

    pub fn note_reply(&self, reply: &StatusUpdate) {
        if let (
            Status {
                sender: Some(sender),
                ..
            },
            tracker,
        ) = &mut *self.lock()
        {
            let (confirmed, now) = (
                [reply.written, reply.flushed, reply.applied],
                Instant::now(),
            );
            sender.lag = [0, 1, 2].map(|at| tracker.lag(sender.confirmed[at], confirmed[at], now));
            (sender.confirmed, sender.reply_time) = (confirmed, Some(reply.time));
            let least = confirmed.into_iter().filter(|&it| it != Lsn::ZERO).min();
            tracker.0.retain(|&(sent, _)| Some(sent) > least);
        }
    }

    fn lock(&self) -> MutexGuard<'_, (Status, LagTracker)> {
        self.live.lock()
    }
}

impl Sender {
    pub fn is_streaming(&self) -> bool {
        matches!(self.state, SenderState::Catchup | SenderState::Streaming)
    }
}

impl SenderState {
    pub fn name(self) -> &'static str {
        match self {
            Self::Startup => "startup",
            Self::Backup => "backup",
            Self::Catchup => "catchup",
            Self::Streaming => "streaming",
        }
    }
}

impl LagTracker {
    fn add(&mut self, position: Lsn, time: Instant) {
        if self.0.back().is_some_and(|last| last.0 == position) {
            return;
        }
        // After a failover the stream may go back.
        self.0
            .truncate(self.0.partition_point(|it| it.0 < position));
        if self.0.len() >= LAG_SAMPLES {
            let mut kept = false;
            self.0.retain(|_| {
                kept = !kept;
                kept
            });
        }
        self.0.push_back((position, time));
    }

    /// Returns how long ago the newest position that a client has just confirmed was sent. If it
    /// has confirmed nothing new, it is that of the oldest that it has yet to confirm.
    fn lag(&self, before: Lsn, confirmed: Lsn, now: Instant) -> Option<Duration> {
        let pending = self.0.partition_point(|it| it.0 <= confirmed);
        let newest = pending.checked_sub(1).filter(|&at| self.0[at].0 > before);
        let (_, sent) = self.0.get(newest.unwrap_or(pending))?;
        (confirmed != Lsn::ZERO).then(|| now - *sent)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lag_grows_while_a_client_stalls_and_ends_when_it_has_everything() {
        let (mut tracker, start) = (LagTracker::default(), Instant::now());
        let second = |count| start + Duration::from_secs(count);
        (1..=3 * LAG_SAMPLES as u64).for_each(|n| tracker.add(Lsn(n * 10), second(n)));
        assert!(tracker.0.len() <= LAG_SAMPLES);
        let lag = |before, confirmed| {
            let lag = tracker.lag(Lsn(before), Lsn(confirmed), second(4000));
            lag.map(|it| it.as_secs())
        };
        assert_eq!(lag(5, 5), Some(3999));
        assert_eq!(lag(5, 30_720), Some(4000 - 3072));
        assert_eq!((lag(30_720, 30_720), lag(0, 0)), (None, None));
    }
}
