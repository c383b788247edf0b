//! The one connection that fills the spool, across outages and failovers.

use std::convert::Infallible;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use bytes::Bytes;
use tokio::sync::watch;
use tokio::task::block_in_place;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::stream::WalStream;
use super::{
    Conninfo, Feedback, Fence, Horizons, Persistency, Primary, ReceiverState, Replaced,
    ReplicationSession, WrongCluster,
};
use crate::backoff::Backoff;
use crate::store::{Follow, SourceDir, Spool, SpoolWriter};
use crate::wal::{Lsn, PAGE_SIZE, Timeline};
use crate::wire::SqlState;

const FIRST_RETRY: Duration = Duration::from_millis(50);
const SLOWEST_RETRY: Duration = Duration::from_secs(2);
/// How often a fault that lasts is logged again.
const LOG_AGAIN_AFTER: Duration = Duration::from_secs(60);

pub struct WalReceiver {
    primary: Primary,
    slot: String,
    persistency: Persistency,
    /// The directory of a source that a spare may take over, and its standby.
    fenced: Option<(SourceDir, Option<Conninfo>)>,
    writer: SpoolWriter,
    feedback: watch::Receiver<Feedback>,
    newest_horizons: Horizons,
    session: Option<ReplicationSession>,
    /// The last fault that was logged, and when.
    fault: Option<(String, Instant)>,
}

impl WalReceiver {
    /// `session` saves the first connection, if there is one at hand.
    pub fn new(
        primary: Primary,
        slot: String,
        writer: SpoolWriter,
        feedback: watch::Receiver<Feedback>,
        session: Option<ReplicationSession>,
    ) -> Self {
        Self {
            primary,
            slot,
            persistency: Persistency::Persistent,
            fenced: None,
            writer,
            feedback,
            newest_horizons: Horizons::default(),
            session,
            fault: None,
        }
    }

    pub fn with_persistency(self, persistency: Persistency) -> Self {
        Self {
            persistency,
            ..self
        }
    }

    /// Has each connection pass the [`Fence`] of the source in `dir`.
    pub fn with_fence(self, dir: SourceDir, standby: Option<Conninfo>) -> Self {
        let fenced = Some((dir, standby));
        Self { fenced, ..self }
    }

    /// Runs until `stop`. It fails only if the disk does, the primary is another cluster, or a
    /// spare has taken over.
    pub async fn run(mut self, stop: CancellationToken) -> Result<()> {
        self.primary.conninfo().release_notices();
        let failed = self.writer.failed();
        let outcome = tokio::select! {
            () = stop.cancelled() => Ok(()),
            () = failed => Ok(()),
            lasting = self.keep_receiving() => Err(lasting),
        };
        if let Some(session) = self.session {
            session.close().await;
        }
        self.writer.close().await.and(outcome)
    }

    async fn keep_receiving(&mut self) -> anyhow::Error {
        let mut backoff = Backoff::new(FIRST_RETRY, SLOWEST_RETRY);
        loop {
            let began = Instant::now();
            let Err(error) = self.receive().await;
            let message = match (error.downcast_ref::<WrongCluster>(), self.session.take()) {
                _ if error.is::<Replaced>() => return error,
                (Some(wrong), _) if !wrong.may_be_upgrade() => return error,
                (None, Some(session)) => self.explain(&error, &session),
                _ => format!("{error:#}"),
            };
            let broken = match error.downcast() {
                Ok(wrong) => ReceiverState::OtherMajor(wrong),
                Err(_) => ReceiverState::Broken(message.clone()),
            };
            self.primary.receiver_state.send_replace(broken);
            let told =
                |(it, at): &(String, Instant)| *it == message && at.elapsed() < LOG_AGAIN_AFTER;
            if !self.fault.as_ref().is_some_and(told) {
                tracing::error!("{message} (retrying)");
                self.fault = Some((message, Instant::now()));
            }
            if began.elapsed() > SLOWEST_RETRY {
                backoff.reset();
            }
            backoff.wait().await;
        }
    }

    async fn receive(&mut self) -> Result<Infallible> {
        let spool = &self.primary.spool;
        self.writer.written().await;
        // A host of another cluster is let through here, to be refused for good below.
        let check_host = |it: &ReplicationSession| match it.profile.cluster == spool.cluster() {
            true => check_continues(it, spool),
            false => Ok(()),
        };
        let session = match self.session.take().filter(|it| check_host(it).is_ok()) {
            Some(session) => session,
            None => ReplicationSession::open(self.primary.conninfo(), check_host).await?,
        };
        let session = self.session.insert(session);
        WrongCluster::check(session, spool.cluster())?;
        let mut acknowledged = Lsn::ZERO;
        if let Some((dir, standby)) = &self.fenced {
            let conninfo = self.primary.conninfo();
            let passed =
                Fence::pass(conninfo, standby.as_ref(), &session.server, &self.slot, dir).await?;
            acknowledged = passed.acknowledged;
            (self.primary.names_owner).store(!passed.is_unnamed, Relaxed);
        }
        self.primary.server.send_replace(session.server.clone());
        self.primary.profile.send_replace(session.profile.clone());
        self.primary.wal_end.store(session.position.0, Relaxed);
        follow(session, spool, &mut self.writer).await?;

        loop {
            self.writer.written().await;
            let end = self.writer.end();
            let (timeline, overlap) = (session.history.timeline_at(end), overlap(spool, end)?);
            let from = Lsn(end.0 - overlap.len() as u64);
            match session.start(Some(&self.slot), from, timeline).await {
                // Physical slots are not replicated, so a promoted standby has none.
                Err(error) if SqlState::of(&error) == Some(SqlState::UNDEFINED_OBJECT) => {
                    session.create_slot(&self.slot, self.persistency).await?;
                    tracing::warn!("slot \"{}\" was missing, and is created anew", self.slot);
                    session.start(Some(&self.slot), from, timeline).await?;
                }
                started => started?,
            }
            let server = &session.server;
            let announce = || {
                tracing::info!("receiving from {server} at {end} on timeline {timeline}");
                self.fault = None;
                self.primary
                    .receiver_state
                    .send_replace(ReceiverState::Streaming);
            };
            let stream = WalStream::new(
                &mut self.writer,
                overlap,
                acknowledged,
                &mut self.newest_horizons,
            );
            let (connection, feedback) = (&mut session.connection, &mut self.feedback);
            let streaming = stream.run(timeline, connection, &self.primary, feedback);
            announce_when_running(streaming, announce).await?;
            session.finish().await?;
            ensure!(
                session.history.end_of(timeline).is_some(),
                "it has moved on from timeline {timeline}"
            );
        }
    }

    fn explain(&self, error: &anyhow::Error, session: &ReplicationSession) -> String {
        let (slot, end) = (&self.slot, self.writer.end());
        let remedy = match SqlState::of(error) {
            Some(SqlState::UNDEFINED_FILE) => format!(
                "; waltee refuses a gap in the WAL, so copy the segments from {end} on from an archive into that server's pg_wal"
            ),
            Some(SqlState::OBJECT_IN_USE) => {
                "; unless that is waltee's own last connection, set \"slot\" to another name".into()
            }
            Some(SqlState::NOT_IN_PREREQUISITE_STATE) => {
                format!("; drop slot \"{slot}\" there, and waltee creates it anew")
            }
            _ => String::new(),
        };
        format!("no WAL from {}: {error:#}{remedy}", session.server)
    }
}

/// Calls `announce` when `stream` has lasted a moment, since a refusal comes after the start.
async fn announce_when_running(
    stream: impl Future<Output = Result<()>>,
    announce: impl FnOnce(),
) -> Result<()> {
    tokio::pin!(stream);
    tokio::select! {
        outcome = &mut stream => return outcome,
        () = sleep(Duration::from_millis(500)) => announce(),
    }
    stream.await
}

/// Refuses a server of the right cluster whose WAL cannot follow the spool's.
fn check_continues(session: &ReplicationSession, spool: &Spool) -> Result<()> {
    let (ours, end) = (spool.history(), spool.head().written);
    let (timeline, position) = (session.history.timeline(), session.position);
    let current = ours.timeline();
    let problem = if timeline > current {
        return Ok(());
    } else if timeline < current {
        format!("it is on timeline {timeline}, and waltee has moved on to {current}")
    } else if session.history.fork_from(&ours).is_some() {
        format!("its timeline {timeline} comes from another promotion than the spool's")
    } else if position < end {
        format!("its WAL ends at {position}, before the spool's at {end}")
    } else {
        return Ok(());
    };
    bail!("{problem}; point \"primary\" at the current primary")
}

/// Adopts the server's history, with the history files that a standby will ask for.
async fn follow(
    session: &mut ReplicationSession,
    spool: &Spool,
    writer: &mut SpoolWriter,
) -> Result<()> {
    let history = session.history.clone();
    for timeline in (2..history.timeline().0).map(Timeline) {
        if spool.history_of(timeline).is_none() {
            match session.history_of(timeline).await {
                Ok(older) => block_in_place(|| spool.remember(&older))?,
                Err(error) if SqlState::of(&error) == Some(SqlState::UNDEFINED_FILE) => {}
                Err(error) => return Err(error),
            }
        }
    }
    if let Some(fork) = history.fork_from(&spool.history()) {
        let (timeline, end) = (history.timeline(), writer.end());
        if fork < end {
            tracing::warn!("timeline {timeline} forks at {fork}; the WAL up to {end} is abandoned");
        } else {
            tracing::info!("timeline {timeline} begins at {fork}");
        }
        tracing::info!(
            "waltee's slot stays on the former primary until that is rewound or the slot dropped"
        );
        writer.switch(history).await?;
    }
    Ok(())
}

/// Returns the last bytes before `end`, from its segment only: the primary may have no other.
fn overlap(spool: &Spool, end: Lsn) -> Result<Bytes> {
    let segment_size = spool.cluster().segment_size;
    let length = segment_size.offset(end).min(PAGE_SIZE as u64);
    let mut bytes = vec![0; length as usize];
    let mut reader = spool.reader(spool.head().timeline, Lsn(end.0 - length), Follow::Written);
    block_in_place(|| reader.read(&mut bytes))?;
    Ok(bytes.into())
}
