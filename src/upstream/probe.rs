//! Learning where the primary's WAL is, without leaving the stream.
//!
//! A walsender answers a ping with a keepalive that tells how much it has sent, which may be less
//! than it has. But WAL sent after that answer tells how much it has; and if none comes over
//! some more round trips, with pauses in which the walsender gets to look, it has no more.

use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::Instant;

use crate::wal::Lsn;

const ROUND_TRIPS: u32 = 4;
const PAUSE: Duration = Duration::from_millis(5);

/// The pings of one stream, and the position requests that wait for them.
#[derive(Default)]
pub struct PositionProbe {
    sent: u64,
    answered: u64,
    next_ping: Option<Instant>,
    /// Each with the number of the first ping sent after it was asked.
    requests: Vec<(u64, oneshot::Sender<Lsn>)>,
}

impl PositionProbe {
    pub fn ask(&mut self, request: oneshot::Sender<Lsn>) {
        self.requests.retain(|(_, it)| !it.is_closed());
        self.requests.push((self.sent + 1, request));
        self.want_ping();
    }

    /// Has a ping sent, unless one is under way.
    pub fn want_ping(&mut self) {
        if self.sent == self.answered {
            self.next_ping.get_or_insert_with(Instant::now);
        }
    }

    pub fn next_ping(&self) -> Option<Instant> {
        self.next_ping
    }

    /// Returns whether the status update that is being written must ask for a reply.
    pub fn take_ping(&mut self, now: Instant) -> bool {
        let due = self.next_ping.take_if(|at| *at <= now).is_some();
        self.sent += u64::from(due);
        due
    }

    /// A keepalive that asks for no reply is the answer to a ping.
    pub fn on_answer(&mut self, sent_up_to: Lsn) {
        self.answered = (self.answered + 1).min(self.sent);
        self.reply(ROUND_TRIPS, sent_up_to);
        if !self.requests.is_empty() {
            self.next_ping = Some(Instant::now() + PAUSE);
        }
    }

    pub fn on_wal(&mut self, wal_end: Lsn) {
        self.reply(1, wal_end);
    }

    fn reply(&mut self, round_trips: u32, position: Lsn) {
        let answered = self.answered;
        let is_due = |(first, _): &mut (u64, _)| *first + u64::from(round_trips) <= answered + 1;
        for (_, request) in self.requests.extract_if(.., is_due) {
            request.send(position).ok();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ping(probe: &mut PositionProbe) {
        assert!(probe.take_ping(probe.next_ping().unwrap()));
    }

    #[test]
    fn only_wal_sent_after_the_question_answers_it() {
        let mut probe = PositionProbe::default();
        probe.want_ping();
        ping(&mut probe);
        let (request, mut answer) = oneshot::channel();
        probe.ask(request);
        probe.on_answer(Lsn(1));
        probe.on_wal(Lsn(2));
        ping(&mut probe);
        probe.on_answer(Lsn(2));
        probe.on_wal(Lsn(3));
        assert_eq!(answer.try_recv(), Ok(Lsn(3)));
    }

    #[test]
    fn an_idle_primary_is_believed_after_some_round_trips() {
        let mut probe = PositionProbe::default();
        let (request, mut answer) = oneshot::channel();
        probe.ask(request);
        for _ in 0..ROUND_TRIPS {
            assert!(answer.try_recv().is_err());
            ping(&mut probe);
            probe.on_answer(Lsn(7));
        }
        assert_eq!((answer.try_recv(), probe.next_ping()), (Ok(Lsn(7)), None));
    }
}
