//! The handle through which the rest of a source reaches its primary.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use tokio::sync::{Mutex, mpsc, oneshot, watch};
use tokio::task::block_in_place;
use tokio::time::{Instant, sleep, timeout};

use super::session::{ReplicationSession, StreamEvent, receive};
use super::{ClientLogin, Conninfo, UserSession};
use crate::store::{Backfill, Profile, Spool};
use crate::wal::{Cluster, Lsn, Timeline, Timestamp};
use crate::wire::{FromSender, StatusUpdate};

/// How long [`Primary::position`] waits for a busy or silent link.
const POSITION_TIMEOUT: Duration = Duration::from_secs(3);

/// How long [`Primary::await_switch`] waits.
const SWITCH_TIMEOUT: Duration = Duration::from_secs(10);

/// How long the WAL of an unfinished fetch is kept for another attempt.
const BACKFILL_RETENTION: Duration = Duration::from_secs(600);

type PositionRequests = mpsc::Sender<oneshot::Sender<Lsn>>;

/// A shared handle on a source's primary.
#[derive(Clone)]
pub struct Primary {
    conninfo: Arc<Conninfo>,
    pub(super) spool: Spool,
    /// What the primary reported when the receiver last connected.
    pub profile: watch::Sender<Profile>,
    /// The timeline that the receiver streams, and the way to ask its walsender where that ends.
    pub(super) position_requests: watch::Sender<Option<(Timeline, PositionRequests)>>,
    /// Held during a fetch of older WAL. It has the time at which the last one was under way.
    backfilling: Arc<Mutex<Option<Instant>>>,
    pub(super) receiver_state: watch::Sender<ReceiverState>,
    pub(super) server: watch::Sender<String>,
    pub(super) wal_end: Arc<AtomicU64>,
    /// It is false while the primary may lack a slot that should name the owner. See [`super::Fence`].
    pub names_owner: Arc<AtomicBool>,
}

/// The state of the receiver's connection to the primary.
#[derive(Clone)]
pub enum ReceiverState {
    Connecting,
    Streaming,
    /// Why there is no stream. The receiver keeps trying.
    Broken(String),
    /// The primary is of another major. The receiver keeps trying.
    OtherMajor(WrongCluster),
}

/// The primary is not the cluster whose WAL is stored. No retry can mend that.
#[derive(Clone, Debug, thiserror::Error)]
#[error(
    "{server} is cluster {} (PostgreSQL {}), but the data directory belongs to cluster {} (PostgreSQL {}); {}",
    found.system_id, found.major, stored.system_id, stored.major, self.remedy()
)]
pub struct WrongCluster {
    server: String,
    found: Cluster,
    stored: Cluster,
}

impl WrongCluster {
    pub fn check(session: &ReplicationSession, stored: Cluster) -> Result<(), Self> {
        let (server, found) = (session.server.clone(), session.profile.cluster);
        let wrong = Self {
            server,
            found,
            stored,
        };
        if found == stored { Ok(()) } else { Err(wrong) }
    }

    /// Whether `pg_upgrade` may have made the one of the other. The source then goes on serving
    /// what it has, and the message ends with a command that takes `--source`.
    pub fn may_be_upgrade(&self) -> bool {
        self.found.major != self.stored.major
    }

    fn remedy(&self) -> &'static str {
        if !self.may_be_upgrade() {
            "correct \"primary\", or use another data directory"
        } else if self.found.major.succeeds(self.stored.major) {
            "correct \"primary\", or if pg_upgrade has made that cluster, run: waltee adopt"
        } else {
            "correct \"primary\", or to go back from an upgrade, run: waltee adopt --undo"
        }
    }
}

impl Primary {
    pub fn new(conninfo: Conninfo, spool: Spool, profile: Profile) -> Self {
        Self {
            conninfo: Arc::new(conninfo),
            spool,
            profile: watch::Sender::new(profile),
            position_requests: watch::Sender::new(None),
            backfilling: Arc::default(),
            receiver_state: watch::Sender::new(ReceiverState::Connecting),
            server: watch::Sender::default(),
            wal_end: Arc::default(),
            names_owner: Arc::new(AtomicBool::new(true)),
        }
    }

    pub fn conninfo(&self) -> &Conninfo {
        &self.conninfo
    }

    pub fn receiver_state(&self) -> ReceiverState {
        self.receiver_state.borrow().clone()
    }

    /// Returns the host to which the receiver last connected.
    pub fn server(&self) -> String {
        self.server.borrow().clone()
    }

    pub fn is_streaming(&self) -> bool {
        matches!(self.receiver_state(), ReceiverState::Streaming)
    }

    /// Waits until the receiver has a stream.
    pub async fn streaming(&self) {
        let mut states = self.receiver_state.subscribe();
        // `self` holds the sender, so the channel cannot close.
        drop(
            states
                .wait_for(|it| matches!(it, ReceiverState::Streaming))
                .await,
        );
    }

    /// Waits until the receiver has no stream, and returns why.
    pub async fn broken(&self) -> String {
        let mut states = self.receiver_state.subscribe();
        loop {
            if let ReceiverState::Broken(reason) = &*states.borrow_and_update() {
                return reason.clone();
            }
            // `self` holds the sender, so the channel cannot close.
            let _ = states.changed().await;
        }
    }

    /// Returns where the primary last said that its WAL ends, which may be ahead of the spool.
    pub fn wal_end(&self) -> Lsn {
        Lsn(self.wal_end.load(Ordering::Relaxed))
    }

    /// Returns the primary's timeline and flushed position, as of a moment after this call. They are
    /// learnt on the receiver's connection, so not while that is down or still streams an earlier
    /// timeline, whose walsender tells nothing beyond the fork.
    pub async fn position(&self) -> Option<(Timeline, Lsn)> {
        let answer = self.ask_walsender().await;
        answer.filter(|&(timeline, _)| timeline == self.spool.head().timeline)
    }

    /// Returns whether the receiver's connection was up a moment after this call.
    pub async fn answers(&self) -> bool {
        self.ask_walsender().await.is_some()
    }

    /// Returns the timeline that is streamed, and its end. It waits for a receiver that has just started.
    async fn ask_walsender(&self) -> Option<(Timeline, Lsn)> {
        let mut streams = self.position_requests.subscribe();
        let mut states = self.receiver_state.subscribe();
        let asked = async {
            tokio::select! {
                _ = streams.wait_for(Option::is_some) => {}
                _ = states.wait_for(|it| !matches!(it, ReceiverState::Connecting)) => {}
            }
            let (timeline, requests) = streams.borrow().clone()?;
            let (request, answer) = oneshot::channel();
            requests.send(request).await.ok()?;
            Some((timeline, answer.await.ok()?))
        };
        timeout(POSITION_TIMEOUT, asked).await.ok()?
    }

    /// Opens another replication connection, to a host whose WAL is the spool's. If the receiver
    /// has yet to follow a promotion, this waits for it.
    pub async fn connect(&self) -> Result<ReplicationSession> {
        let (spool, is_behind) = (&self.spool, AtomicBool::new(false));
        let before = spool.head().timeline;
        let check_host = |session: &ReplicationSession| {
            WrongCluster::check(session, spool.cluster())?;
            let (found, ours) = (session.history.timeline(), spool.head().timeline);
            is_behind.fetch_or(found > ours, Ordering::Relaxed);
            ensure!(
                found == ours,
                "it is on timeline {found}, and waltee is on {ours}; see what waltee status says of the primary"
            );
            Ok(())
        };
        let open = || ReplicationSession::open(self.conninfo(), check_host);
        match open().await {
            Err(_) if is_behind.load(Ordering::Relaxed) && self.await_switch(before).await => {
                open().await
            }
            outcome => outcome,
        }
    }

    /// Gives the receiver time to follow a promotion. Returns whether the spool has left `timeline`.
    pub async fn await_switch(&self, timeline: Timeline) -> bool {
        let mut heads = self.spool.watch();
        let switch = heads.wait_for(|head| head.timeline != timeline);
        timeout(SWITCH_TIMEOUT, switch).await.is_ok()
    }

    /// Logs in as `login`, on a host whose WAL is the spool's.
    pub async fn log_in(&self, login: &ClientLogin) -> Result<UserSession> {
        // The primary may trust waltee's address, or the edge's, with any role.
        ensure!(
            login.key.is_some(),
            "a client that gave no password may not write; turn trust_loopback off"
        );
        let checked = self.connect().await?;
        let mut servers = self.conninfo.servers.iter();
        let server = servers.find(|it| it.to_string() == checked.server).cloned();
        checked.close().await;
        let server = server.context("the primary's host is not known")?;
        let session = UserSession::open(self.conninfo.clone(), server, login).await;
        session.with_context(|| format!("cannot log in to the primary as \"{}\"", login.user))
    }

    /// Makes the spool reach back to `from`, with WAL that the primary still has. The caller
    /// must already keep that WAL from being trimmed.
    pub async fn backfill(&self, from: Lsn) -> Result<()> {
        if self.spool.start() <= from {
            return Ok(());
        }
        let mut last_fetch = self.backfilling.lock().await;
        if last_fetch.is_none() {
            block_in_place(|| Backfill::discard_unsynced(&self.spool))?;
        }
        *last_fetch = Some(Instant::now());
        while from < self.spool.start() {
            let mut backfill = block_in_place(|| Backfill::new(&self.spool, from));
            let Some(wanted) = backfill.wanted() else {
                block_in_place(|| backfill.finish())?;
                continue;
            };
            let fetched = async {
                let mut session = self.connect().await?;
                tracing::info!("fetching the WAL from {wanted} to {}", self.spool.start());
                fetch(&mut session, &mut backfill).await?;
                session.close().await;
                anyhow::Ok(())
            };
            let fetched = fetched.await;
            *last_fetch = Some(Instant::now());
            let context = || format!("cannot fetch the WAL from {wanted} on from the primary");
            if let Err(error) = fetched.with_context(context) {
                let kept = block_in_place(|| Backfill::new(&self.spool, from)).wanted();
                if kept.is_some_and(|kept| kept <= wanted) {
                    return Err(error);
                }
                tracing::warn!("{error:#}; going on from where it was cut");
            }
        }
        Ok(())
    }

    /// Removes the WAL of unfinished fetches when nobody has come back for it.
    pub async fn expire_backfills(self) {
        loop {
            sleep(BACKFILL_RETENTION).await;
            let last_fetch = self.backfilling.lock().await;
            if last_fetch.is_none_or(|at| at.elapsed() >= BACKFILL_RETENTION)
                && let Err(error) = block_in_place(|| Backfill::discard(&self.spool))
            {
                tracing::warn!("{error}");
            }
        }
    }
}

/// Streams until `backfill` wants no more, or wants WAL that does not follow on.
async fn fetch(session: &mut ReplicationSession, backfill: &mut Backfill) -> Result<()> {
    let (mut streaming, mut reported) = (false, Instant::now());
    while let Some(wanted) = backfill.wanted() {
        if !std::mem::replace(&mut streaming, true) {
            let timeline = session.history.timeline_at(wanted);
            session.start(None, wanted, timeline).await?;
        }
        let mut report = reported.elapsed() > Duration::from_secs(1);
        match receive(&mut session.connection).await?.try_into()? {
            StreamEvent::Message(FromSender::Data(header, wal)) if header.start == wanted => {
                block_in_place(|| backfill.append(&wal))?;
                if backfill.wanted() != Some(wanted + wal.len() as u64) {
                    break;
                }
            }
            StreamEvent::Message(FromSender::Data(header, _)) => {
                bail!("it sent WAL for {} in place of {wanted}", header.start)
            }
            StreamEvent::Message(FromSender::Keepalive(_)) => report = true,
            StreamEvent::EndOfTimeline => {
                session.finish().await?;
                (streaming, report) = (false, false);
            }
            StreamEvent::Nothing => {}
        }
        if report {
            // With no position, this connection can never count as a synchronous standby.
            let alive = StatusUpdate {
                time: Timestamp::now(),
                ..Default::default()
            };
            alive.write(session.connection.outbox.buffer());
            reported = Instant::now();
        }
    }
    Ok(())
}
