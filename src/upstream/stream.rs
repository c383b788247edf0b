//! One running stream: WAL into the spool, and positions back to the primary.
//!
//! Nothing here waits for the disk. While the spool takes no more, the socket is not read, and
//! status updates go out often enough that the primary never has to ask for one.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Result, ensure};
use bytes::{Buf, Bytes};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep_until};

use super::Primary;
use super::probe::PositionProbe;
use super::session::{SILENCE_LIMIT, StreamEvent, silent};
use crate::store::{Spool, SpoolWriter};
use crate::wal::{Lsn, Timeline, Timestamp};
use crate::wire::{
    Connection, EpochXid, FromSender, HotStandbyFeedback, Keepalive, StatusUpdate, XLogData,
};

const STATUS_INTERVAL: Duration = Duration::from_secs(1);
const STALLED_STATUS_INTERVAL: Duration = Duration::from_millis(200);
/// The silence after which the buffer for reading is given back.
const IDLE_AFTER: Duration = Duration::from_millis(500);
/// The silence after which the primary is pinged.
const PING_AFTER: Duration = Duration::from_secs(5);
/// A primary that is shutting down asks for a reply again and again, until all its WAL is
/// acknowledged. This paces the replies, and [`SHUTDOWN_TIMEOUT`] ends them.
const REPLY_DELAY: Duration = Duration::from_millis(5);
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(10);

/// An `xmin` and a `catalog_xmin`.
pub type Horizons = [Option<EpochXid>; 2];

/// The reports of all standbys, combined.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Feedback {
    /// Zero if no standby is connected.
    pub replayed: Lsn,
    /// The oldest `xmin` and `catalog_xmin`. While they are unknown, the slot keeps its own.
    pub horizons: Option<Horizons>,
    /// How far a spare has flushed the WAL, while the primary is to keep the rest for it.
    pub spare: Option<(Timeline, Lsn)>,
}

pub struct WalStream<'a> {
    writer: &'a mut SpoolWriter,
    /// The position of the next byte from the primary.
    position: Lsn,
    /// The spool's last bytes, which the primary is sending again to prove that its WAL is ours.
    overlap: Bytes,
    /// Received, and not yet taken by the spool.
    pending: Bytes,
    probe: PositionProbe,
    last_heard: Instant,
    report_at: Instant,
    /// The settled position of the last report, and the flushed one, which may wait for a spare.
    reported: Lsn,
    acknowledged: Lsn,
    /// The last that this stream has sent.
    horizons: Option<Horizons>,
    /// The newest that any stream has sent, and so the newest that the slot may have.
    newest_horizons: &'a mut Horizons,
    /// When the primary first and last asked, without a break, for an acknowledgement in vain.
    urged_to_confirm: Option<(Instant, Instant)>,
}

impl<'a> WalStream<'a> {
    /// Creates a stream that was started `overlap` before the writer's end. The slot is known to
    /// have been `acknowledged` so far.
    pub fn new(
        writer: &'a mut SpoolWriter,
        overlap: Bytes,
        acknowledged: Lsn,
        newest_horizons: &'a mut Horizons,
    ) -> Self {
        Self {
            position: Lsn(writer.end().0 - overlap.len() as u64),
            writer,
            overlap,
            pending: Bytes::new(),
            probe: PositionProbe::default(),
            last_heard: Instant::now(),
            report_at: Instant::now(),
            reported: Lsn::ZERO,
            acknowledged,
            horizons: None,
            newest_horizons,
            urged_to_confirm: None,
        }
    }

    /// Runs until `timeline` ends.
    pub async fn run(
        mut self,
        timeline: Timeline,
        connection: &mut Connection,
        primary: &Primary,
        feedback: &mut watch::Receiver<Feedback>,
    ) -> Result<()> {
        let Connection { inbox, outbox } = connection;
        let mut head = primary.spool.watch();
        let (sender, mut requests) = mpsc::channel(64);
        primary
            .position_requests
            .send_replace(Some((timeline, sender)));
        let timer = sleep_until(self.report_at);
        tokio::pin!(timer);
        loop {
            let now = Instant::now();
            let stalled = !self.pending.is_empty();
            if stalled {
                self.last_heard = now;
                self.report_at = self.report_at.min(now + STALLED_STATUS_INTERVAL);
            }
            ensure!(now < self.last_heard + SILENCE_LIMIT, silent());
            if now >= self.last_heard + PING_AFTER {
                self.probe.want_ping();
            }
            let settled = head.borrow_and_update().settled;
            if outbox.is_flushed() && (now >= self.due() || settled != self.reported) {
                let feedback = *feedback.borrow_and_update();
                let flushed = self.releasable(&primary.spool, feedback).min(settled);
                self.report(outbox.buffer(), settled, flushed, feedback);
            }
            let wake = match outbox.is_flushed() {
                true => self.due(),
                false => now + STATUS_INTERVAL,
            };
            if timer.is_elapsed() || wake < timer.deadline() {
                timer.as_mut().reset(wake);
            }

            tokio::select! {
                biased;
                sent = outbox.flush(), if !outbox.is_flushed() => sent?,
                Some(request) = requests.recv() => self.probe.ask(request),
                Ok(()) = feedback.changed() => self.report_at = now,
                taken = self.writer.append(&mut self.pending), if stalled => taken?,
                frame = inbox.next(), if !stalled => {
                    self.last_heard = Instant::now();
                    match frame?.try_into()? {
                        StreamEvent::Message(FromSender::Data(header, wal)) => {
                            primary.wal_end.store(header.wal_end.0, Relaxed);
                            primary.conninfo().traffic().count_wal(wal.len());
                            self.on_wal(header, wal)?;
                        }
                        StreamEvent::Message(FromSender::Keepalive(it)) => self.on_keepalive(it)?,
                        StreamEvent::EndOfTimeline => return Ok(()),
                        StreamEvent::Nothing => {}
                    }
                }
                Ok(()) = head.changed() => {}
                () = &mut timer => {
                    if self.last_heard.elapsed() >= IDLE_AFTER {
                        inbox.shrink();
                    }
                }
            }
        }
    }

    fn due(&self) -> Instant {
        (self.probe.next_ping()).map_or(self.report_at, |ping| ping.min(self.report_at))
    }

    /// Returns how far the spare lets the slot move. It never takes the slot back, since the
    /// primary may have removed that WAL.
    fn releasable(&self, spool: &Spool, feedback: Feedback) -> Lsn {
        feedback.spare.map_or(Lsn::MAX, |(timeline, flushed)| {
            let shared = spool.fork_from(timeline).unwrap_or(Lsn::MAX);
            flushed.min(shared).max(self.acknowledged)
        })
    }

    /// Only settled WAL is acknowledged, even as merely written: the primary may delete it, and
    /// may tell a client that its commit is safe.
    fn report(
        &mut self,
        out: &mut bytes::BytesMut,
        settled: Lsn,
        flushed: Lsn,
        feedback: Feedback,
    ) {
        let (now, time) = (Instant::now(), Timestamp::now());
        let status = StatusUpdate {
            written: settled,
            flushed,
            applied: feedback.replayed.min(flushed),
            time,
            reply_requested: self.probe.take_ping(now),
        };
        status.write(out);
        if let Some(horizons) = feedback.horizons.filter(|&it| Some(it) != self.horizons) {
            self.report_horizons(out, horizons, time);
        }
        if flushed > self.acknowledged {
            (self.acknowledged, self.urged_to_confirm) = (flushed, None);
        }
        (self.reported, self.report_at) = (settled, now + STATUS_INTERVAL);
    }

    /// A slot ignores a horizon that is older than its own, as that of a standby which joins late
    /// may be. It takes any once it has none, so such a one is withdrawn in the same write.
    fn report_horizons(&mut self, out: &mut bytes::BytesMut, new: Horizons, time: Timestamp) {
        let held = self.horizons.replace(new).unwrap_or(*self.newest_horizons);
        let accepted = [0, 1].map(|kind| new[kind].filter(|&it| Some(it) >= held[kind]));
        let messages = (accepted != new)
            .then_some(accepted)
            .into_iter()
            .chain([new]);
        for [xmin, catalog_xmin] in messages {
            HotStandbyFeedback {
                time,
                xmin,
                catalog_xmin,
            }
            .write(out);
        }
        *self.newest_horizons = [0, 1].map(|kind| new[kind].max(self.newest_horizons[kind]));
    }

    fn on_wal(&mut self, header: XLogData, mut wal: Bytes) -> Result<()> {
        let (start, expected) = (header.start, self.position);
        ensure!(
            start == expected,
            "it sent WAL for {start} in place of {expected}"
        );
        self.position += wal.len() as u64;
        let repeated = wal.len().min(self.overlap.len());
        ensure!(
            wal[..repeated] == self.overlap[..repeated],
            "its WAL at {start} differs from the spool's on the same timeline, so it is a copy of the primary that went its own way; point \"primary\" at the true one"
        );
        self.overlap.advance(repeated);
        wal.advance(repeated);
        self.pending = wal;
        self.probe.on_wal(header.wal_end);
        Ok(())
    }

    fn on_keepalive(&mut self, keepalive: Keepalive) -> Result<()> {
        if !keepalive.reply_requested {
            self.probe.on_answer(keepalive.wal_end);
            return Ok(());
        }
        self.report_at = self.report_at.min(self.last_heard + REPLY_DELAY);
        if self.acknowledged < keepalive.wal_end {
            let unbroken = self
                .urged_to_confirm
                .filter(|&(_, last)| self.last_heard < last + STATUS_INTERVAL / 2);
            let since = unbroken.map_or(self.last_heard, |(first, _)| first);
            self.urged_to_confirm = Some((since, self.last_heard));
            ensure!(
                self.last_heard < since + SHUTDOWN_TIMEOUT,
                "it is shutting down with WAL that cannot be acknowledged yet, so waltee lets it go"
            );
        }
        Ok(())
    }
}
