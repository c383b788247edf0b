//! Decoding the spool, with checkpoints, until a stop or a fork behind the decoder.

use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use bytesize::ByteSize;
use tracing::{error, info, warn};

use super::Decoding;
use super::toast::{DecoderOwner, Filler};
use crate::decode::{DecodeError, Decoder, State};
use crate::source::seeding::BATCH;
use crate::store::{
    Checkpoint, Checkpoints, Follow, Fork, LogWriter, SlotInfo, SpoolReader, Switch, anchor, disk,
};
use crate::wal::{Lsn, Timeline};

/// A restart decodes at most this much again.
const CHECKPOINT_DISTANCE: u64 = 256 << 20;
/// Once a checkpoint would free a segment, it waits this long, or for so long a pause in the WAL.
const CHECKPOINT_DELAY: Duration = Duration::from_secs(60);
const CHECKPOINT_PAUSE: Duration = Duration::from_secs(1);
/// A pause in the WAL brings a checkpoint once so many bytes of heap pages have changed.
const PAGES_WORTH_COMPACTING: u64 = 16 << 20;

pub struct Run<'a> {
    source: &'a Decoding,
    decoder: Decoder,
    log: LogWriter,
    timeline: Timeline,
    checkpoints: &'a mut Checkpoints,
    checkpointed: Instant,
    /// The size of the log's newest file at the last checkpoint.
    logged: u64,
    /// The oldest checkpoint, and since when it has kept dead files.
    outdated: Option<(Lsn, Instant)>,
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
        source.pin(&mut decoder, checkpoints)?;
        source.report_toast(&decoder);
        if let Some(size) = source.max_size {
            log.fit(size);
            decoder.fit_pages(size);
            decoder.fit_toast(size);
        }
        let position = decoder.state().position();
        source.headroom.set_decoded(Some(position));
        (source.headroom).set_checkpoint_size(checkpoints.newest_size());
        source.checkpoints.send_replace(checkpoints.positions());
        Ok(Self {
            source,
            decoder,
            log,
            timeline,
            checkpoints,
            checkpointed: Instant::now(),
            logged: source.log.size_from(position),
            outdated: None,
            published: None,
            buffer: vec![0; BATCH],
        })
    }

    /// Decodes until told to stop, or until the WAL forks before what was decoded, which is returned.
    pub async fn follow(mut self) -> Result<Option<Switch>> {
        let Decoding { spool, stop, .. } = self.source;
        self.source
            .publish_directory(self.decoder.state(), &mut self.published);
        let mut wal = self.reader();
        let (mut last_wal, mut filler) = (Instant::now(), Filler::new(self.source));
        while !stop.is_cancelled() {
            // A record of a hundred bytes can put a whole page on the disk.
            let batch = BATCH / if self.decoder.keeps_pages() { 4 } else { 1 };
            let read = wal.read(&mut self.buffer[..batch]);
            let timeline = spool.head().timeline;
            if timeline != self.timeline {
                let fork = spool.fork_from(self.timeline).unwrap_or_default();
                self.finish_timeline()?;
                let major = spool.cluster().major;
                if let Some(new) = self.source.log.new_fork(timeline, fork, major) {
                    self.keep_state(&new)?;
                }
                if self.position() > fork {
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
            if self.decoder.state().toast().is_on() {
                // The log can be read during a fill.
                self.publish()?;
                filler.prepare(&mut self, timeline)?;
            }
            match self.decoder.decode(&self.buffer[..read], &mut self.log) {
                // A transaction may be half written.
                Err(error @ DecodeError::Disk(_)) => return Err(error.into()),
                Err(DecodeError::Unfilled) => {
                    self.publish()?;
                    filler.unblock(&mut self, timeline)?;
                    wal = self.reader();
                    continue;
                }
                outcome => self.publish().and(outcome.map_err(Into::into))?,
            }
            self.source.headroom.set_decoded(Some(wal.position()));
            if read > 0 {
                last_wal = Instant::now();
            }
            if self.is_checkpoint_due(last_wal) {
                self.checkpoint()?;
                self.check_room_for_relay()?;
            }
            let waiting = || stop.run_until_cancelled(wal.wait(CHECKPOINT_PAUSE));
            if read == 0 && waiting().await == Some(false) {
                self.release()?;
            }
        }
        if self.last_checkpoint() < self.position() && !self.decoder.state().holds_large_values() {
            self.checkpoint()?;
        }
        Ok(None)
    }

    /// Decodes all that the spool has, for a source that does not run, and syncs it.
    pub fn finish(mut self) -> Result<(State, LogWriter)> {
        self.finish_timeline()?;
        self.publish()?;
        self.decoder.sync()?;
        Ok((self.decoder.into_state(), self.log))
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
        if self.decoder.state().toast().is_on() {
            self.source.report_misses(&mut self.decoder);
        }
        let state = self.decoder.state();
        self.source.publish_directory(state, &mut self.published);
        Ok(self.log.publish(self.timeline, state.position())?)
    }

    /// Decodes, unpublished, all that the spool has of the timeline that has ended. Before a
    /// restart consumers may have been sent any of it, so its orphans must all be found.
    fn finish_timeline(&mut self) -> Result<()> {
        let spool = &self.source.spool;
        let (timeline, mut filler) = (self.timeline, Filler::new(self.source));
        filler.prepare(self, timeline)?;
        let Some(history) = spool.history_of(self.timeline) else {
            return Ok(());
        };
        let reopen = |decoder: &mut Decoder| {
            decoder.restart_record();
            spool.archive(history.clone(), decoder.state().position())
        };
        let mut wal = reopen(&mut self.decoder);
        loop {
            let read = wal.read(&mut self.buffer)?;
            match self.decoder.decode(&self.buffer[..read], &mut self.log) {
                Ok(()) if read > 0 => {}
                Ok(()) | Err(DecodeError::Wal(_)) => return Ok(()),
                Err(DecodeError::Unfilled) => {
                    filler.unblock(self, timeline)?;
                    wal = reopen(&mut self.decoder);
                }
                Err(error) => return Err(error.into()),
            }
        }
    }

    /// Keeps the state at the end of the old timeline among the orphans. The old primary's disk may
    /// have WAL that follows it. Decoding can go on without that copy, but not after a failed sync.
    fn keep_state(&mut self, fork: &Fork) -> disk::Result<()> {
        let needed = disk::size(&self.source.dir.spill()) + self.decoder.page_bytes();
        let space = self.source.headroom.adjust();
        let outcome = if !space.is_low() && space.room() > 2 * needed {
            let checkpoint = self.sync()?;
            self.copy_state(&checkpoint, fork)
        } else {
            Err(anyhow!(
                "the disk has no room for the decoder's state at the fork"
            ))
        };
        if let Err(cause) = outcome {
            warn!(
                "{cause:#}; transactions that never left the old primary can be read only with a base backup"
            );
        }
        Ok(())
    }

    fn copy_state(&self, checkpoint: &Checkpoint, fork: &Fork) -> Result<()> {
        let kept = fork.decoder_files();
        kept.take_decoder_files(&self.source.dir, &checkpoint.spilled)?;
        let state = self.decoder.state().stored();
        Checkpoints::open(kept.checkpoints())?.save(checkpoint, &state)?;
        // One that has orphans is saved with them.
        if checkpoint.position <= fork.at {
            fork.save()?;
        }
        info!(
            "kept the decoder's state in {}, for any transactions that never left the old primary",
            fork.dir.display()
        );
        Ok(())
    }

    /// Returns the position of the newest checkpoint. There is one from the start of a run on.
    fn last_checkpoint(&self) -> Lsn {
        (self.checkpoints.newest()).map_or(Lsn::ZERO, |it| it.position)
    }

    /// Only a checkpoint lets WAL, changes and dead files go, so the less room there is, the sooner
    /// one is due.
    fn is_checkpoint_due(&self, last_wal: Instant) -> bool {
        let (source, decoder, last) = (self.source, &self.decoder, self.last_checkpoint());
        let share_of_cap = source.max_size.map_or(u64::MAX, |size| size / 8);
        let (space, distance) = (
            source.headroom.space(),
            share_of_cap.min(CHECKPOINT_DISTANCE),
        );
        let (distance, most_dirtied) = match space.is_low() {
            true => (distance.min(space.needed / 4), space.needed / 4),
            false => (distance, distance.max(decoder.page_bytes() / 4)),
        };
        let has_grown = self.position().since(last) >= distance
            || source.log.size_from(last) >= self.logged + 2 * distance
            || decoder.dirtied_page_bytes() >= most_dirtied;
        let is_time = || {
            last_wal.elapsed() >= CHECKPOINT_PAUSE
                || self.checkpointed.elapsed() >= CHECKPOINT_DELAY
        };
        let frees_a_segment = source.spool.cluster().segment_size.floor(self.position()) > last;
        let frees_files = || {
            (self.checkpoints.newest()).is_some_and(|it| decoder.has_released_any(&it.spilled))
                || decoder.dirtied_page_bytes() >= PAGES_WORTH_COMPACTING
                || decoder.has_toast_to_reclaim()
        };
        let is_due =
            has_grown || (space.is_low() || is_time()) && (frees_a_segment || frees_files());
        is_due && self.position() > last && !decoder.state().holds_large_values()
    }

    pub fn checkpoint(&mut self) -> Result<()> {
        let Decoding {
            spool,
            slots,
            headroom,
            ..
        } = self.source;
        if self.decoder.keeps_pages() {
            match self.source.restartpoint() {
                Ok(redo) => self
                    .decoder
                    .trim_pages(slots.earliest_fork().min(spool.start()), redo),
                Err(cause) => {
                    warn!("the heap pages are not trimmed while the standby is away: {cause:#}")
                }
            }
            self.decoder.compact_pages(headroom.space().room() / 4)?;
        }
        let unneeded = self.decoder.reclaim_toast(headroom.space().room() / 4)?;
        self.log.close_before(unneeded)?;
        let checkpoint = self.sync()?;
        let state = self.decoder.state();
        disk::retry_while_full(&self.source.stop, || {
            self.checkpoints.save(&checkpoint, &state.stored())
        })?;
        self.checkpointed = Instant::now();
        headroom.set_checkpoint_size(self.checkpoints.newest_size());
        self.source.pin(&mut self.decoder, self.checkpoints)?;
        self.logged = self.source.log.size_from(checkpoint.position);
        self.source.report_toast(&self.decoder);
        self.release()
    }

    /// Syncs the files that a checkpoint names. A failure must end the run: the kernel reports a
    /// lost write once, and another sync would succeed.
    fn sync(&mut self) -> disk::Result<Checkpoint> {
        Ok(Checkpoint {
            position: self.position(),
            timeline: self.timeline,
            log: self.log.sync()?,
            spilled: self.decoder.sync()?,
        })
    }

    /// Fails if the decoder's own files are past `max_size` and about to fill the disk under a
    /// standby. Nothing could be trimmed then, and the relay would stand still with the decoder.
    fn check_room_for_relay(&self) -> Result<()> {
        let Decoding {
            dir,
            spool,
            log,
            slots,
            headroom,
            ..
        } = self.source;
        let spill = disk::size(&dir.spill());
        let own = spill + self.decoder.page_bytes();
        let is_standby = |it: &SlotInfo| it.slot.logical.is_none() && it.user.is_some();
        if self.source.max_size.is_none_or(|cap| own <= cap) || !slots.list().iter().any(is_standby)
        {
            return Ok(());
        }
        let (space, logs) = (
            headroom.adjust(),
            spool.size_from(Lsn::ZERO) + log.size_from(Lsn::ZERO),
        );
        // A commit may have to copy its spill to the log.
        ensure!(
            space.room().saturating_add(logs) >= space.needed + space.needed.max(spill),
            "open transactions and heap pages take {}, which is over max_size, and the rest of the disk is kept for the relay; enlarge the disk and raise max_size",
            ByteSize(own)
        );
        Ok(())
    }

    /// Releases the checkpoints and the WAL that no restart and no failover can need.
    fn release(&mut self) -> Result<()> {
        let Decoding {
            spool,
            slots,
            needs,
            ..
        } = self.source;
        let positions = self.checkpoints.positions();
        let unmet = spool.fork_from(self.timeline).unwrap_or(Lsn::MAX);
        let anchor = anchor(&positions, slots.earliest_fork().min(unmet), spool.start());
        needs.send_replace(anchor);
        let mut unwanted = self.checkpoints.keeping_dead_files();
        let oldest = positions.first().filter(|it| unwanted.contains(it));
        let history = oldest.filter(|&&it| self.is_kept_as_history(it));
        // A standby that is always behind the newest checkpoint needs another to move the anchor to.
        let next_anchor = positions.iter().find(|&&it| it > anchor);
        unwanted.retain(|it| ![history, next_anchor].contains(&Some(it)));
        if self.checkpoints.thin(spool.start(), anchor, &unwanted)? {
            self.source.pin(&mut self.decoder, self.checkpoints)?;
        }
        let (published, positions) = (&self.source.checkpoints, self.checkpoints.positions());
        if *published.borrow() != positions {
            published.send_replace(positions);
        }
        Ok(())
    }

    /// Whether the oldest checkpoint stays though it keeps dead files. It serves a failover to a
    /// standby that waltee does not know of.
    fn is_kept_as_history(&mut self, oldest: Lsn) -> bool {
        let source = self.source;
        self.outdated.take_if(|it| it.0 != oldest);
        let (_, since) = self.outdated.get_or_insert((oldest, Instant::now()));
        since.elapsed() < source.keep_history
            && !source.headroom.space().is_low()
            && (source.max_size).is_none_or(|cap| source.dir.size_beside_logs() <= cap / 2)
    }
}

impl DecoderOwner for Run<'_> {
    fn decoder(&mut self) -> &mut Decoder {
        &mut self.decoder
    }

    fn checkpoint(&mut self) -> Result<()> {
        Run::checkpoint(self)
    }
}

impl Decoding {
    /// Keeps the files that the checkpoints name, and lets the others go.
    fn pin(&self, decoder: &mut Decoder, checkpoints: &Checkpoints) -> disk::Result<()> {
        decoder.pin(checkpoints.spilled())?;
        self.log.set_retired(decoder.retired_toast()?);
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
    let count = fork.orphan_count();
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
