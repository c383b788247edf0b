//! The one connection that fills the spool, across outages and failovers.

use std::convert::Infallible;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use bytes::Bytes;
use tokio::sync::watch;
use tokio::task::block_in_place;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::stream::Stream;
use super::{Contact, Feedback, Primary, Session, Tenure, WrongCluster};
use crate::backoff::Backoff;
use crate::store::{Follow, Spool, SpoolWriter};
use crate::wal::{Lsn, PAGE_SIZE, Timeline};
use crate::wire::SqlState;

const FIRST_RETRY: Duration = Duration::from_millis(50);
const SLOWEST_RETRY: Duration = Duration::from_secs(2);
/// How often a fault that lasts is logged again.
const REMINDER: Duration = Duration::from_secs(60);

pub struct Receiver {
    primary: Primary,
    slot: String,
    tenure: Tenure,
    writer: SpoolWriter,
    feedback: watch::Receiver<Feedback>,
    session: Option<Session>,
    /// The last fault that was logged, and when.
    fault: Option<(String, Instant)>,
}

impl Receiver {
    /// `session` saves the first connection, if there is one at hand.
    pub fn new(
        primary: Primary,
        slot: String,
        writer: SpoolWriter,
        feedback: watch::Receiver<Feedback>,
        session: Option<Session>,
    ) -> Self {
        Self {
            primary,
            slot,
            tenure: Tenure::Durable,
            writer,
            feedback,
            session,
            fault: None,
        }
    }

    pub fn with_tenure(self, tenure: Tenure) -> Self {
        Self { tenure, ..self }
    }

    /// Runs until `stop`. It fails only if the disk does, or the primary is another cluster.
    pub async fn run(mut self, stop: CancellationToken) -> Result<()> {
        let failed = self.writer.failed();
        let outcome = tokio::select! {
            () = stop.cancelled() => Ok(()),
            () = failed => Ok(()),
            wrong = self.keep_receiving() => Err(wrong.into()),
        };
        if let Some(session) = self.session {
            session.close().await;
        }
        self.writer.close().await.and(outcome)
    }

    async fn keep_receiving(&mut self) -> WrongCluster {
        let mut backoff = Backoff::new(FIRST_RETRY, SLOWEST_RETRY);
        loop {
            let began = Instant::now();
            let Err(error) = self.receive().await;
            let message = match (error.downcast(), self.session.take()) {
                (Ok(wrong), _) => return wrong,
                (Err(error), Some(session)) => self.explain(&error, &session),
                (Err(error), None) => format!("{error:#}"),
            };
            let broken = Contact::Broken(message.clone());
            self.primary.contact.send_replace(broken);
            let told = |(it, at): &(String, Instant)| *it == message && at.elapsed() < REMINDER;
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
        let suits = |it: &Session| match it.profile.cluster == spool.cluster() {
            true => continues(it, spool),
            false => Ok(()),
        };
        let session = match self.session.take().filter(|it| suits(it).is_ok()) {
            Some(session) => session,
            None => Session::open(self.primary.conninfo(), suits).await?,
        };
        let session = self.session.insert(session);
        WrongCluster::check(session, spool.cluster())?;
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
                    session.create_slot(&self.slot, self.tenure).await?;
                    tracing::warn!("slot \"{}\" was missing, and is created anew", self.slot);
                    session.start(Some(&self.slot), from, timeline).await?;
                }
                started => started?,
            }
            let server = &session.server;
            let announce = || {
                tracing::info!("receiving from {server} at {end} on timeline {timeline}");
                self.fault = None;
                self.primary.contact.send_replace(Contact::Streaming);
            };
            let stream = Stream::new(&mut self.writer, overlap);
            let (connection, feedback) = (&mut session.connection, &mut self.feedback);
            let streaming = stream.run(connection, &self.primary, feedback);
            once_running(streaming, announce).await?;
            session.finish().await?;
            ensure!(
                session.history.end_of(timeline).is_some(),
                "it has moved on from timeline {timeline}"
            );
        }
    }

    fn explain(&self, error: &anyhow::Error, session: &Session) -> String {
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
async fn once_running(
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
fn continues(session: &Session, spool: &Spool) -> Result<()> {
    let (ours, end) = (spool.history(), spool.head().written);
    let (timeline, position) = (session.history.timeline(), session.position);
    let problem = if timeline > ours.timeline() {
        return Ok(());
    } else if timeline < ours.timeline() {
        format!(
            "it is on timeline {timeline}, and waltee has moved on to {}",
            ours.timeline()
        )
    } else if session.history.fork_from(&ours).is_some() {
        format!("its timeline {timeline} comes from another promotion than the spool's")
    } else if position < end {
        format!("its WAL ends at {position}, before the spool's at {end}")
    } else {
        return Ok(());
    };
    Err(anyhow!(
        "{problem}; point \"primary\" at the current primary"
    ))
}

/// Adopts the server's history, with the history files that a standby will ask for.
async fn follow(session: &mut Session, spool: &Spool, writer: &mut SpoolWriter) -> Result<()> {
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
        writer.switch(history).await?;
    }
    Ok(())
}

/// The last bytes before `end`, within its segment since the primary may have no earlier one.
fn overlap(spool: &Spool, end: Lsn) -> Result<Bytes> {
    let length = spool
        .cluster()
        .segment_size
        .offset(end)
        .min(PAGE_SIZE as u64);
    let mut bytes = vec![0; length as usize];
    let mut reader = spool.reader(spool.head().timeline, Lsn(end.0 - length), Follow::Written);
    block_in_place(|| reader.read(&mut bytes))?;
    Ok(bytes.into())
}
