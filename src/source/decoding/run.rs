//! Decoding the spool, with checkpoints, until a stop or a fork behind the decoder.

use std::time::{Duration, Instant};

use anyhow::Result;
use tracing::{error, info, warn};

use super::Decoding;
use crate::decode::{DecodeError, Decoder};
use crate::source::seeding::BATCH;
use crate::store::{
    Archive, Checkpoint, Checkpoints, Follow, Fork, LogWriter, SpoolReader, Switch, disk,
};
use crate::wal::{Lsn, Timeline};

/// A restart decodes at most this much again.
const CHECKPOINT_DISTANCE: u64 = 256 << 20;
/// Once a checkpoint would free a segment, it waits this long, or for so long a pause in the WAL.
const CHECKPOINT_DELAY: Duration = Duration::from_secs(60);
const CHECKPOINT_PAUSE: Duration = Duration::from_secs(1);

pub struct Run<'a> {
    source: &'a Decoding,
    decoder: Decoder,
    log: LogWriter,
    timeline: Timeline,
    checkpoints: &'a mut Checkpoints,
    checkpointed: Instant,
    /// The generation of the roles and databases that were last published.
    published: Option<u64>,
    buffer: Vec<u8>,
}

impl<'a> Run<'a> {
    pub fn new(
        source: &'a Decoding,
        mut decoder: Decoder,
        mut log: LogWriter,
        timeline: Timeline,
        checkpoints: &'a mut Checkpoints,
    ) -> Result<Self> {
        decoder.pin(checkpoints.spilled())?;
        source.max_size.inspect(|&size| log.fit(size));
        Ok(Self {
            source,
            decoder,
            log,
            timeline,
            checkpoints,
            checkpointed: Instant::now(),
            published: None,
            buffer: vec![0; BATCH],
        })
    }

    /// Decodes until told to stop, or until the WAL forks before what was decoded, which is returned.
    pub fn follow(mut self) -> Result<Option<Switch>> {
        let Decoding { spool, stop, .. } = self.source;
        self.source
            .publish_directory(self.decoder.state(), &mut self.published);
        let mut wal = self.reader();
        let mut last_wal = Instant::now();
        while !stop.is_cancelled() {
            let read = wal.read(&mut self.buffer);
            let timeline = spool.head().timeline;
            if timeline != self.timeline {
                let fork = spool.fork_from(self.timeline).unwrap_or_default();
                self.finish_timeline()?;
                if self.position() > fork {
                    let major = spool.cluster().major;
                    report_fork(&self.log.abandon(timeline, fork, major)?);
                    return Ok(Some(Switch {
                        at: fork,
                        next: timeline,
                    }));
                }
                self.enter(timeline)?;
                wal = self.reader();
                continue;
            }
            let read = read?;
            match self.decoder.decode(&self.buffer[..read], &mut self.log) {
                // A transaction may be half written.
                Err(error @ DecodeError::Disk(_)) => return Err(error.into()),
                outcome => self.publish().and(outcome.map_err(Into::into))?,
            }
            if read > 0 {
                last_wal = Instant::now();
            }
            if self.is_checkpoint_due(last_wal) {
                self.checkpoint()?;
            }
            if read == 0 && !wal.wait_unless(CHECKPOINT_PAUSE, || stop.is_cancelled()) {
                self.release()?;
            }
        }
        if self.last_checkpoint() < self.position() && !self.decoder.state().holds_large_values() {
            self.checkpoint()?;
        }
        Ok(None)
    }

    /// Goes on along `timeline`, which shares all the WAL decoded so far.
    pub fn enter(&mut self, timeline: Timeline) -> Result<()> {
        self.timeline = timeline;
        self.checkpoint()
    }

    fn position(&self) -> Lsn {
        self.decoder.state().position()
    }

    fn reader(&mut self) -> SpoolReader {
        self.decoder.restart_record();
        self.source
            .spool
            .reader(self.timeline, self.position(), Follow::Settled)
    }

    fn publish(&mut self) -> Result<()> {
        let state = self.decoder.state();
        self.source.publish_directory(state, &mut self.published);
        Ok(self.log.publish(self.timeline, state.position())?)
    }

    /// Decodes, unpublished, all that the spool has of the timeline that has ended. Before a
    /// restart consumers may have been sent any of it, so its orphans must all be found.
    fn finish_timeline(&mut self) -> Result<()> {
        let Decoding { spool, dir, .. } = self.source;
        self.decoder.restart_record();
        let Some(history) = spool.history_of(self.timeline) else {
            return Ok(());
        };
        let mut wal = Archive::new(vec![dir.wal()], spool.cluster(), history, self.position());
        loop {
            let read = wal.read(&mut self.buffer)?;
            match self.decoder.decode(&self.buffer[..read], &mut self.log) {
                Ok(()) if read > 0 => {}
                Ok(()) | Err(DecodeError::Wal(_)) => return Ok(()),
                Err(error) => return Err(error.into()),
            }
        }
    }

    /// Returns the position of the newest checkpoint. There is one from the start of a run on.
    fn last_checkpoint(&self) -> Lsn {
        (self.checkpoints.newest()).map_or(Lsn::ZERO, |it| it.position)
    }

    fn is_checkpoint_due(&self, last_wal: Instant) -> bool {
        let (source, last) = (self.source, self.last_checkpoint());
        let share_of_cap = source.max_size.map_or(u64::MAX, |size| size / 8);
        let distance = share_of_cap.min(CHECKPOINT_DISTANCE);
        let frees_a_segment = source.spool.cluster().segment_size.floor(self.position()) > last;
        let is_time = || {
            last_wal.elapsed() >= CHECKPOINT_PAUSE
                || self.checkpointed.elapsed() >= CHECKPOINT_DELAY
        };
        let is_due = self.position().since(last) >= distance || frees_a_segment && is_time();
        is_due && !self.decoder.state().holds_large_values()
    }

    pub fn checkpoint(&mut self) -> Result<()> {
        if self.decoder.keeps_pages() {
            match self.source.restartpoint() {
                Ok(redo) => self
                    .decoder
                    .trim_pages(self.earliest_fork().min(self.source.spool.start()), redo),
                Err(cause) => {
                    warn!("the heap pages are not trimmed while the standby is away: {cause:#}")
                }
            }
        }
        let checkpoint = Checkpoint {
            position: self.position(),
            timeline: self.timeline,
            log: self.log.sync()?,
            spilled: self.decoder.sync()?,
        };
        let state = self.decoder.state();
        disk::retry_while_full(&self.source.stop, || {
            self.checkpoints.save(&checkpoint, &state.stored())
        })?;
        self.checkpointed = Instant::now();
        self.decoder.pin(self.checkpoints.spilled())?;
        self.release()
    }

    /// Returns the least that a standby has flushed. None forks before that if it is promoted.
    fn earliest_fork(&self) -> Lsn {
        let slots = self.source.slots.list().into_iter();
        let standbys = slots.filter(|listed| listed.slot.logical.is_none());
        let flushed = standbys.filter_map(|listed| listed.holds);
        flushed.min().unwrap_or(Lsn::MAX)
    }

    /// Releases the checkpoints and the WAL that no restart and no failover can need.
    fn release(&mut self) -> Result<()> {
        let Decoding { spool, needs, .. } = self.source;
        let anchor = self.checkpoints.anchor(self.earliest_fork(), spool.start());
        needs.send_replace(anchor);
        if self.checkpoints.thin(spool.start(), anchor)? {
            self.decoder.pin(self.checkpoints.spilled())?;
        }
        Ok(())
    }
}

fn report_fork(fork: &Fork) {
    let Fork {
        timeline,
        at,
        orphans,
        dir,
        ..
    } = fork;
    if orphans.is_empty() {
        return info!("timeline {timeline} forked at {at}, and no transaction is lost by that");
    }
    let count: u64 = orphans.iter().map(|it| it.count).sum();
    let first = orphans
        .iter()
        .flat_map(|it| &it.first)
        .map(|(lsn, xid)| format!("{xid} at {lsn}"));
    error!(
        "timeline {timeline} forked at {at}, and lacks {count} transactions that were decoded (first: {}); read them with: waltee replay {}",
        first.collect::<Vec<_>>().join(", "),
        dir.display()
    );
}
