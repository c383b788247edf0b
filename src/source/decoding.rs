//! The decoder's thread: from the spool to the change log, with checkpoints, through restarts and
//! failovers. Whatever stops it stops nothing else.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tracing::{error, info, warn};

use super::seeding;
use crate::catalog::Directory;
use crate::decode::{DecodeError, Decoder, State};
use crate::store::{
    Archive, ChangeLog, Checkpoint, Checkpoints, Follow, Fork, LogStatus, LogWriter, ReadError,
    Slots, SourceDir, Spill, Spool, SpoolReader, disk,
};
use crate::upstream::{Conninfo, Primary};
use crate::wal::{Lsn, Timeline};

/// The WAL that is decoded between two publications of the log.
const BATCH: usize = 256 << 10;
/// A restart decodes at most this much again.
const CHECKPOINT_DISTANCE: u64 = 256 << 20;
/// Once a checkpoint would free a segment, it waits this long, or for so long a pause in the WAL.
const CHECKPOINT_DELAY: Duration = Duration::from_secs(60);
const CHECKPOINT_PAUSE: Duration = Duration::from_secs(1);
/// How often a waiting thread looks whether it is to stop.
const TICK: Duration = Duration::from_millis(100);
const SLOWEST_RETRY: Duration = Duration::from_secs(30);

/// What a source's decoder works with.
pub struct Decoding {
    pub dir: SourceDir,
    pub spool: Spool,
    pub log: ChangeLog,
    pub slots: Slots,
    pub primary: Primary,
    pub standby: Option<Conninfo>,
    pub max_size: Option<u64>,
    /// Told of the roles and databases, before the log's head that covers them.
    pub directory: watch::Sender<Option<Arc<Directory>>>,
    /// Told of the oldest WAL that decoding may have to read again.
    pub needs: watch::Sender<Lsn>,
    pub stop: CancellationToken,
}

impl Decoding {
    /// Runs until `stop` or a failure, which is reported through the log's status.
    pub fn run(self) {
        let major = self.spool.cluster().major;
        let outcome = match major.page_magic() {
            Some(_) => catch_unwind(AssertUnwindSafe(|| self.decode())).unwrap_or_else(|_| {
                Err(anyhow!(
                    "it met a bug in waltee; please report the message above"
                ))
            }),
            None => {
                self.needs.send_replace(Lsn::MAX);
                Err(anyhow!(
                    "this waltee decodes PostgreSQL 14 to 18, and only relays {major}; upgrade waltee"
                ))
            }
        };
        if let (Err(cause), false) = (outcome, self.stop.is_cancelled()) {
            let reason = format!("decoding has stopped: {}", self.explain(cause));
            error!("{reason}");
            self.log.report(LogStatus::Stopped(reason.into()));
        }
    }

    fn decode(&self) -> Result<()> {
        let spill = Spill::open(self.dir.spill(), &self.stop)?;
        let mut checkpoints =
            disk::patiently(&self.stop, || Checkpoints::open(self.dir.checkpoints()))?;
        // The log must not keep units from here on.
        let mut limit = Lsn::MAX;
        loop {
            checkpoints.remove_after(limit)?;
            let usable = checkpoints
                .newest()
                .filter(|it| it.position >= self.spool.start());
            let run = match usable.cloned() {
                Some(checkpoint) => Some(self.resume(&checkpoint, &mut checkpoints, &spill)?),
                None => self.begin(limit, &mut checkpoints, &spill)?,
            };
            match run.map(Run::follow).transpose()?.flatten() {
                Some(fork) => limit = fork,
                None => return Ok(()),
            }
        }
    }

    fn resume<'a>(
        &'a self,
        checkpoint: &Checkpoint,
        checkpoints: &'a mut Checkpoints,
        spill: &'a Spill,
    ) -> Result<Run<'a>> {
        let decoder = Decoder::new(checkpoints.load(checkpoint.position)?, spill.clone());
        let log = LogWriter::recover(&self.log, checkpoint.log, checkpoint.position, &self.stop)?;
        info!("decoding from {}", checkpoint.position);
        Run::new(self, decoder, log, checkpoint.timeline, checkpoints, spill)
    }

    /// Seeds the catalog and starts the log. A log that is already there goes on after a gap.
    fn begin<'a>(
        &'a self,
        limit: Lsn,
        checkpoints: &'a mut Checkpoints,
        spill: &'a Spill,
    ) -> Result<Option<Run<'a>>> {
        let mut pause = TICK;
        let (decoder, timeline) = loop {
            self.needs.send_replace(Lsn::ZERO);
            match self.seed(spill) {
                _ if self.stop.is_cancelled() => return Ok(None),
                Ok(seeded) => break seeded,
                Err(cause) => self.wait_for(format!("the catalog cannot be read yet: {cause:#}")),
            }
            pause = SLOWEST_RETRY.min(pause * 2);
            self.block_on(tokio::time::sleep(pause));
        };
        let start = decoder.state().position();
        checkpoints.remove_after(Lsn::ZERO)?;
        let log = match LogWriter::salvage(&self.log, limit.min(start), &self.stop)? {
            Some(mut log) => {
                let reason = "waltee had no checkpoint to decode from, and read the catalog anew";
                error!("{reason}; consumers that are not yet at {start} will be stopped there");
                log.gap(Lsn(start.0 - 1), start, reason.into())?;
                log
            }
            None => LogWriter::create(&self.log, start, &self.stop)?,
        };
        info!("decoding from {start}");
        let mut run = Run::new(self, decoder, log, timeline, checkpoints, spill)?;
        run.checkpoint()?;
        Ok(Some(run))
    }

    /// A decoder at the first position from which it knows every change.
    fn seed(&self, spill: &Spill) -> Result<(Decoder, Timeline)> {
        let sown = self.block_on(seeding::seed(
            &self.primary,
            self.standby.as_ref(),
            &self.spool,
        ));
        let sown = sown.ok_or(anyhow!("stopped"))??;
        let (mut decoder, timeline) = (Decoder::new(sown.state, spill.clone()), sown.timeline);
        let mut shown = None;
        let mut wal = self
            .spool
            .reader(timeline, decoder.state().position(), Follow::Flushed);
        let (mut buffer, mut since) = (vec![0; BATCH], Instant::now());
        while let Some(xid) = decoder
            .state()
            .awaited()
            .filter(|_| !self.stop.is_cancelled())
        {
            self.show_directory(decoder.state(), &mut shown);
            if since.elapsed() > CHECKPOINT_PAUSE {
                self.wait_for(format!(
                    "the stream starts when transaction {xid} ends, which was open when the catalog was read; \
                     look for it in pg_stat_activity and pg_prepared_xacts on the primary"
                ));
                self.needs.send_replace(decoder.state().position());
                since = Instant::now();
            }
            wal.wait(TICK);
            let read = wal.read(&mut buffer)?;
            anyhow::ensure!(
                wal.timeline() == timeline,
                "the primary changed its timeline"
            );
            decoder.approach(&mut &buffer[..read])?;
        }
        self.show_directory(decoder.state(), &mut shown);
        // With `wait_for_standby`, the start too must be one that no failover can take back.
        let (start, mut head) = (decoder.state().position(), self.spool.watch());
        self.log.report(LogStatus::Starting(
            format!("the standby has not flushed the WAL up to {start}").into(),
        ));
        self.block_on(head.wait_for(|head| head.settled + 7 >= start || head.timeline != timeline));
        anyhow::ensure!(
            self.spool.head().timeline == timeline,
            "the primary changed its timeline"
        );
        Ok((decoder, timeline))
    }

    /// Says why the log has not started, once for each reason.
    fn wait_for(&self, reason: String) {
        let status = LogStatus::Starting(reason.as_str().into());
        if self.log.head().borrow().status != status {
            warn!("{reason}");
            self.log.report(status);
        }
    }

    fn show_directory(&self, state: &State, shown: &mut Option<u64>) {
        let generation = state.catalog().shared_generation();
        if shown.replace(generation) != Some(generation) {
            self.directory
                .send_replace(Some(Arc::new(state.catalog().directory())));
        }
    }

    fn block_on<T>(&self, future: impl Future<Output = T>) -> Option<T> {
        Handle::current().block_on(self.stop.run_until_cancelled(future))
    }

    /// The cause of a failure, and its remedy.
    fn explain(&self, cause: anyhow::Error) -> String {
        let checkpoints = self.dir.checkpoints();
        let reseed = format!(
            "remove {} and restart waltee, which reads the catalog anew and leaves a gap in the stream",
            checkpoints.display()
        );
        let disk_error = match (cause.downcast_ref(), cause.downcast_ref()) {
            (Some(DecodeError::Wal(invalid)), _) => {
                let (path, offset) = self.spool.locate(invalid.lsn);
                let damage = disk::Error::damaged(&path, offset, invalid.to_string());
                return format!(
                    "{damage}; stop waltee, copy that segment from the primary, a standby or an archive, and start it"
                );
            }
            (Some(DecodeError::Catalog { .. }), _) => {
                return format!("{cause}; please report this, then {reseed}");
            }
            (Some(DecodeError::Disk(error)), _) | (_, Some(ReadError::Disk(error))) => Some(error),
            _ => cause.downcast_ref(),
        };
        match disk_error {
            Some(disk::Error::Damaged { .. }) => format!("{cause}; restore the file, or {reseed}"),
            _ => format!("{cause:#}"),
        }
    }
}

/// Decoding along one line of WAL.
struct Run<'a> {
    source: &'a Decoding,
    decoder: Decoder,
    log: LogWriter,
    timeline: Timeline,
    checkpoints: &'a mut Checkpoints,
    spill: &'a Spill,
    checkpointed: Instant,
    /// The generation of the roles and databases that were last published.
    shown: Option<u64>,
    buffer: Vec<u8>,
}

impl<'a> Run<'a> {
    fn new(
        source: &'a Decoding,
        mut decoder: Decoder,
        mut log: LogWriter,
        timeline: Timeline,
        checkpoints: &'a mut Checkpoints,
        spill: &'a Spill,
    ) -> Result<Self> {
        decoder.pin(checkpoints.spilled())?;
        source.max_size.inspect(|&size| log.fit(size));
        Ok(Self {
            source,
            decoder,
            log,
            timeline,
            checkpoints,
            spill,
            checkpointed: Instant::now(),
            shown: None,
            buffer: vec![0; BATCH],
        })
    }

    /// Decodes until told to stop, or until the WAL forks before what was decoded, which is returned.
    fn follow(mut self) -> Result<Option<Lsn>> {
        let Decoding { spool, stop, .. } = self.source;
        self.source
            .show_directory(self.decoder.state(), &mut self.shown);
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
                    return Ok(Some(fork));
                }
                self.timeline = timeline;
                self.checkpoint()?;
                wal = self.reader();
                continue;
            }
            let read = read?;
            match self.decoder.decode(&self.buffer[..read], &mut self.log) {
                // A unit may be half written.
                Err(error @ DecodeError::Disk(_)) => return Err(error.into()),
                outcome => self.publish().and(outcome.map_err(Into::into))?,
            }
            if read > 0 {
                last_wal = Instant::now();
            }
            if self.is_checkpoint_due(last_wal) {
                self.checkpoint()?;
            }
            if read == 0 && !wal.wait(TICK) {
                self.release()?;
            }
        }
        if self
            .checkpoints
            .newest()
            .is_some_and(|it| it.position < self.position())
            && !self.decoder.state().is_bulky()
        {
            self.checkpoint()?;
        }
        Ok(None)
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
        self.source
            .show_directory(self.decoder.state(), &mut self.shown);
        Ok(self
            .log
            .publish(self.timeline, self.decoder.state().position())?)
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

    fn is_checkpoint_due(&self, last_wal: Instant) -> bool {
        let last = self
            .checkpoints
            .newest()
            .map_or(Lsn::ZERO, |it| it.position);
        let distance = self
            .source
            .max_size
            .map_or(u64::MAX, |size| size / 8)
            .min(CHECKPOINT_DISTANCE);
        let frees_a_segment = self
            .source
            .spool
            .cluster()
            .segment_size
            .floor(self.position())
            > last;
        let is_time = || {
            last_wal.elapsed() >= CHECKPOINT_PAUSE
                || self.checkpointed.elapsed() >= CHECKPOINT_DELAY
        };
        let is_due = self.position().since(last) >= distance || frees_a_segment && is_time();
        is_due && !self.decoder.state().is_bulky()
    }

    fn checkpoint(&mut self) -> Result<()> {
        let state = self.decoder.state();
        let checkpoint = Checkpoint {
            position: state.position(),
            timeline: self.timeline,
            log: self.log.sync()?,
            spilled: state.spilled(),
        };
        self.spill.sync(&checkpoint.spilled)?;
        disk::patiently(&self.source.stop, || {
            self.checkpoints.save(&checkpoint, state)
        })?;
        self.checkpointed = Instant::now();
        self.decoder.pin(self.checkpoints.spilled())?;
        self.release()
    }

    /// Lets go of the checkpoints and the WAL that no restart and no failover can need. A standby
    /// that is promoted forks no earlier than what it has flushed.
    fn release(&mut self) -> Result<()> {
        let Decoding {
            slots,
            spool,
            needs,
            ..
        } = self.source;
        let standbys = slots
            .list()
            .into_iter()
            .filter(|listed| listed.slot.logical.is_none());
        let earliest_fork = standbys
            .filter_map(|listed| listed.holds)
            .min()
            .unwrap_or(Lsn::MAX);
        let anchor = self.checkpoints.anchor(earliest_fork, spool.start());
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
