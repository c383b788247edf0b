//! A snapshot on the standby at a known position.
//!
//! A standby cannot say which position a snapshot belongs to, unless it stands still. So the relay
//! pauses, the standby replays the last whole record that it was sent, and the snapshot is taken.
//! It is exact if the standby has received nothing more by then. That is checked, not assumed: a
//! pause ends by itself, and a standby may have other sources of WAL.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use tokio::time::{Instant, sleep, sleep_until, timeout_at};
use tracing::debug;

use super::{Follow, Spool};
use crate::wal::{Lsn, PAGE_SIZE, Reader, Timeline};

/// The relay resumes after this long, whatever has become of the snapshot.
const LONGEST_PAUSE: Duration = Duration::from_millis(200);
/// How long a standby may lag before it is given up on.
const PATIENCE: Duration = Duration::from_secs(20);

/// How far a standby has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Progress {
    pub received: Lsn,
    pub replayed: Lsn,
}

/// A session on the standby that wants a snapshot.
pub trait SnapshotTaker {
    /// Runs [`Progress::QUERY`], without fixing the session's snapshot.
    fn progress(&mut self) -> impl Future<Output = Result<Progress>> + Send;

    /// Fixes the snapshot, and gives the progress as of a moment after that.
    fn take(&mut self) -> impl Future<Output = Result<Progress>> + Send;

    /// Gives up a snapshot that turned out inexact, so that another can be taken.
    fn discard(&mut self) -> impl Future<Output = Result<()>> + Send;
}

impl Spool {
    /// Has `taker` take a snapshot that sees every commit before the position returned, and none
    /// whose record starts there or later. That covers at least the records that end by `from`.
    /// Any number of calls may run at once. After an error, the taker's session is of no use.
    pub async fn exact_snapshot(
        &self,
        from: Lsn,
        taker: &mut impl SnapshotTaker,
    ) -> Result<(Timeline, Lsn)> {
        let mut seen = None;
        let attempts = async {
            loop {
                if let Some(found) = self.attempt(from, taker, &mut seen).await? {
                    return Ok(found);
                }
            }
        };
        if let Ok(outcome) = timeout_at(Instant::now() + PATIENCE, attempts).await {
            return outcome;
        }
        let (written, seconds) = (self.head().written, PATIENCE.as_secs());
        match seen {
            _ if written < from => bail!(
                "after {seconds} s waltee has the primary's WAL only up to {written}, not {from}; try again when it has caught up"
            ),
            None => bail!("the standby did not answer within {seconds} s; see whether it runs"),
            Some(Progress { received, replayed }) => bail!(
                "the standby did not keep up with waltee for {seconds} s: it has received WAL up to {received} and replayed it up to {replayed}, of {written}; see that it streams from waltee and that its replay is neither paused nor delayed"
            ),
        }
    }

    async fn attempt(
        &self,
        from: Lsn,
        taker: &mut impl SnapshotTaker,
        seen: &mut Option<Progress>,
    ) -> Result<Option<(Timeline, Lsn)>> {
        let head = *self.watch().wait_for(|head| head.written >= from).await?;
        // A rehearsal, so that the relay is not paused for a standby that cannot make it in time.
        let end = self.last_record_end(head.timeline, head.written).await?;
        let near = |progress: Progress| progress.replayed >= end;
        if !poll(taker, seen, Instant::now() + LONGEST_PAUSE / 2, near).await? {
            return Ok(None);
        }

        let (pause, since) = (Pause::new(self), Instant::now());
        let (timeline, received) = (pause.timeline, pause.at);
        let deadline = since + LONGEST_PAUSE;
        let take = async {
            let replayed = self.last_record_end(timeline, received).await?;
            let wanted = Progress { received, replayed };
            let there = |it: Progress| self.rests_at(it, wanted) || it.received > received;
            let answered = poll(taker, seen, deadline, there).await?;
            if !answered || !seen.is_some_and(|it| self.rests_at(it, wanted)) {
                return Ok(None);
            }
            anyhow::Ok(Some((wanted, taker.take().await?)))
        };
        let taken = {
            let mut take = std::pin::pin!(take);
            let in_time = timeout_at(deadline, &mut take).await;
            drop(pause);
            let paused = since.elapsed().as_secs_f64() * 1000.0;
            debug!("paused the relay for {paused:.1} ms at {received}");
            match in_time {
                Ok(taken) => taken?,
                Err(_) => take.await?,
            }
        };
        if let Some((wanted, found)) = taken {
            if self.rests_at(found, wanted) && received >= from && self.head().timeline == timeline
            {
                return Ok(Some((timeline, wanted.replayed)));
            }
            taker.discard().await?;
        }
        // Failed attempts leave the relay running most of the time.
        sleep_until(Instant::now() + since.elapsed() * 2).await;
        Ok(None)
    }

    /// Returns whether a standby has come exactly as far as `wanted`. One that begins to stream,
    /// after a restart or on a new timeline, reports the start of the segment as received until it
    /// gets WAL beyond what it has replayed.
    fn rests_at(&self, found: Progress, wanted: Progress) -> bool {
        let has_nothing_new = wanted.received == wanted.replayed
            && found.received == self.segment_size().floor(wanted.replayed);
        found.replayed == wanted.replayed && (found.received == wanted.received || has_nothing_new)
    }

    /// Returns the end of the last record that is whole in the WAL before `limit`: where a standby that
    /// has just that WAL comes to rest.
    pub async fn last_record_end(&self, timeline: Timeline, limit: Lsn) -> Result<Lsn> {
        let spool = self.clone();
        let search = move || {
            let (page, start) = (PAGE_SIZE as u64, spool.start());
            let mut back = 1;
            loop {
                let from = Lsn(limit.0.saturating_sub(back) / page * page).max(start);
                match spool.last_end_between(timeline, from, limit)? {
                    Some(end) => return Ok(end),
                    None if from == start => return anyhow::Ok(start),
                    None => back = (back * 4).max(page),
                }
            }
        };
        let found = tokio::task::spawn_blocking(search).await?;
        found.with_context(|| format!("cannot read the WAL before {limit}"))
    }

    fn last_end_between(&self, timeline: Timeline, page: Lsn, limit: Lsn) -> Result<Option<Lsn>> {
        let mut wal = self.reader(timeline, page, Follow::Written);
        let mut records = Reader::at_page(self.cluster(), page);
        let (mut buffer, mut end) = (vec![0; 4 * PAGE_SIZE], None);
        loop {
            let room = limit.since(wal.position()).min(buffer.len() as u64);
            let length = wal.read(&mut buffer[..room as usize])?;
            if length == 0 {
                return Ok(end);
            }
            let mut input = &buffer[..length];
            // The pages that fill up a segment after a switch are blank, and follow no record.
            loop {
                match records.next(&mut input) {
                    Ok(Some(_)) => end = Some(records.end()),
                    Ok(None) => break,
                    Err(_) if end.is_none() && page > self.start() => return Ok(None),
                    Err(error) => return Err(error.into()),
                }
            }
        }
    }
}

/// Asks until the standby is `there`, or `deadline` has passed, and says which.
async fn poll(
    taker: &mut impl SnapshotTaker,
    seen: &mut Option<Progress>,
    deadline: Instant,
    there: impl Fn(Progress) -> bool,
) -> Result<bool> {
    let mut interval = Duration::from_micros(500);
    while !there(*seen.insert(taker.progress().await?)) {
        if Instant::now() >= deadline {
            return Ok(false);
        }
        sleep(interval).await;
        interval += interval / 4;
    }
    Ok(true)
}

/// While it lives, standbys are sent no WAL beyond `at`, and none has been.
struct Pause<'a> {
    spool: &'a Spool,
    timeline: Timeline,
    at: Lsn,
}

impl<'a> Pause<'a> {
    fn new(spool: &'a Spool) -> Self {
        let mut state = spool.state();
        let (timeline, at) = (state.head.timeline, state.head.written);
        state.pauses.push(at);
        Self {
            spool,
            timeline,
            at,
        }
    }
}

impl Drop for Pause<'_> {
    fn drop(&mut self) {
        self.spool.update(|state| {
            if let Some(index) = state.pauses.iter().position(|&at| at == self.at) {
                state.pauses.swap_remove(index);
            }
        });
    }
}
