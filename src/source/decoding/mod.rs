//! The decoder's task: from the spool to the change log, with checkpoints, through restarts and
//! failovers. Whatever stops it stops nothing else.

mod run;
mod stopped;
mod toast;

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures_util::FutureExt;
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tracing::{error, info, warn};

use self::run::Run;
use self::toast::Filler;
pub use self::toast::ToastStatus;
use super::seeding::{self, BATCH};
use crate::alerts::{AlertKind, Alerts};
use crate::backoff::Backoff;
use crate::catalog::{Catalog, Directory};
use crate::decode::{DecodeError, Decoder, DecoderSettings, Files, State};
use crate::store::{
    ChangeLog, Checkpoint, Checkpoints, Follow, Headroom, LogStatus, LogWriter, Output, ReadError,
    Slots, SourceDir, Spill, Spool, Switch, disk,
};
use crate::upstream::{Conninfo, Primary};
use crate::wal::{Lsn, Major, Timeline};
use crate::withholding::Withholding;

/// How often a seed that waits for WAL looks at the time.
const TICK: Duration = Duration::from_millis(100);
/// How long the start may wait for a transaction before that is reported.
const REPORT_WAIT_AFTER: Duration = Duration::from_secs(1);
const STANDBY_TIMEOUT: Duration = Duration::from_secs(1);
const FIRST_RETRY: Duration = Duration::from_millis(200);
const SLOWEST_RETRY: Duration = Duration::from_secs(30);

/// Marks a failed fetch of older WAL that may succeed once the receiver has its stream.
#[derive(Debug, thiserror::Error)]
#[error("there is no stream from the primary yet")]
struct NotStreaming;

/// The files, connections and settings of a source's decoder.
pub struct Decoding {
    pub dir: SourceDir,
    pub spool: Spool,
    pub log: ChangeLog,
    pub slots: Slots,
    pub primary: Primary,
    pub standby: Option<Conninfo>,
    pub max_size: Option<u64>,
    pub keep_history: Duration,
    pub headroom: Headroom,
    pub alerts: Alerts,
    pub settings: DecoderSettings,
    pub withholding: Withholding,
    /// Publishes the roles and databases, before the log's head that covers them.
    pub directory: watch::Sender<Option<Arc<Directory>>>,
    /// Publishes the oldest WAL that decoding may have to read again.
    pub needs: watch::Sender<Lsn>,
    /// Publishes the positions of the checkpoints that it could go back to.
    pub checkpoints: watch::Sender<Vec<Lsn>>,
    pub toast: watch::Sender<ToastStatus>,
    pub stop: CancellationToken,
}

impl Decoding {
    /// Runs until `stop` or a failure, which is reported through the log's status. It blocks.
    pub async fn run(self) {
        let major = self.spool.cluster().major;
        let outcome = if major.is_decoded() {
            let bug = |_| anyhow!("it met a bug in waltee; please report the message above");
            let decoding = disk::wait_out_shortages(&self.stop, self.decode_when_able());
            let outcome = AssertUnwindSafe(decoding).catch_unwind().await;
            outcome.map_err(bug).flatten()
        } else {
            self.needs.send_replace(Lsn::MAX);
            Err(anyhow!(
                "this waltee decodes PostgreSQL {}, and only relays {major}; upgrade waltee",
                Major::decoded_range()
            ))
        };
        self.headroom.set_decoded(None);
        if let (Err(cause), false) = (outcome, self.stop.is_cancelled()) {
            let reason = format!("decoding has stopped: {}", self.explain(cause));
            error!("{reason}");
            self.log.report(LogStatus::Stopped(reason.into()));
        }
    }

    /// Calls to the disk wait out a shortage. What a connection meets on the way to the start is
    /// waited out here.
    async fn decode_when_able(&self) -> Result<()> {
        let mut backoff = Backoff::new(FIRST_RETRY, SLOWEST_RETRY);
        loop {
            let cause = match self.decode().await {
                Err(cause) if self.can_wait_out(&cause) => cause,
                outcome => return outcome,
            };
            self.report_waiting(format!("{cause:#}"));
            let pause = async {
                tokio::select! {
                    () = backoff.wait() => {}
                    () = self.primary.streaming(), if cause.is::<NotStreaming>() => {}
                }
            };
            self.block_on(pause).context("stopped")?;
        }
    }

    /// Whether `cause` may pass by itself, and the log has no readers yet.
    fn can_wait_out(&self, cause: &anyhow::Error) -> bool {
        (disk::is_shortage(cause) || cause.is::<NotStreaming>()) && self.log.start().is_none()
    }

    async fn decode(&self) -> Result<()> {
        let mut checkpoints =
            disk::retry_while_full(&self.stop, || Checkpoints::open(self.dir.checkpoints()))?;
        self.remove_toast_pages()?;
        let mut fork: Option<Switch> = None;
        loop {
            if let Some(Switch { at, .. }) = fork {
                self.checkpoints.send_replace(Vec::new());
                // With no checkpoint left, a restart could not tell the orphans from the rest.
                if checkpoints.oldest().is_none_or(|it| it.position > at) {
                    LogWriter::cut_back(&self.log, at, &self.stop)?;
                }
                checkpoints.remove_after(at)?;
            }
            // Retention gives up the WAL of a decoder that has failed, and the primary may have it.
            if let Some(newest) = checkpoints
                .newest()
                .filter(|it| it.position < self.spool.start())
                && let Err(cause) = self.backfill(newest.position)
            {
                if disk::is_shortage(&cause) || self.can_wait_out(&cause) {
                    return Err(cause);
                }
                bail!(
                    "the WAL from {} on is no longer in the spool, and {cause:#}; {}",
                    newest.position,
                    self.reseed_remedy()
                );
            }
            let run = match checkpoints.newest().cloned() {
                Some(checkpoint) => {
                    let mut run = self.resume(&checkpoint, &mut checkpoints)?;
                    // On the checkpoint's own timeline it would run past the fork again.
                    fork.map_or(Ok(()), |fork| run.enter(fork.next))?;
                    Some(run)
                }
                None => self.begin(&mut checkpoints)?,
            };
            let Some(run) = run else {
                return Ok(());
            };
            fork = run.follow().await?;
            if fork.is_none() {
                return Ok(());
            }
        }
    }

    fn resume<'a>(
        &'a self,
        checkpoint: &Checkpoint,
        checkpoints: &'a mut Checkpoints,
    ) -> Result<Run<'a>> {
        let state = self.block_on(seeding::with_core_permit(|| {
            checkpoints.load(checkpoint.position, State::load)
        }));
        let decoder = self.decoder(state.context("stopped")??, checkpoint.timeline)?;
        let log = LogWriter::recover(&self.log, checkpoint.log, checkpoint.position, &self.stop)?;
        info!("decoding from {}", checkpoint.position);
        Run::new(self, decoder, log, checkpoint.timeline, checkpoints)
    }

    /// Seeds the catalog and starts the log. A log that is already there goes on after a gap.
    fn begin<'a>(&'a self, checkpoints: &'a mut Checkpoints) -> Result<Option<Run<'a>>> {
        let mut backoff = Backoff::new(FIRST_RETRY, SLOWEST_RETRY);
        let (decoder, timeline) = loop {
            self.needs.send_replace(Lsn::ZERO);
            self.headroom.set_decoded(None);
            match self.seed() {
                _ if self.stop.is_cancelled() => return Ok(None),
                Ok(started) => break started,
                Err(cause) => {
                    self.report_waiting(format!("the catalog cannot be read yet: {cause:#}"))
                }
            }
            self.block_on(backoff.wait());
        };
        let start = decoder.state().position();
        let log = match LogWriter::salvage(&self.log, start, &self.stop)? {
            Some(mut log) => {
                let reason = "waltee had no checkpoint to decode from, and read the catalog anew";
                error!("{reason}; consumers that are not yet at {start} will be stopped there");
                log.gap(Lsn(start.0 - 1), start, reason.into())?;
                log
            }
            None => LogWriter::create(&self.log, start, &self.stop)?,
        };
        info!("decoding from {start}");
        let mut run = Run::new(self, decoder, log, timeline, checkpoints)?;
        run.checkpoint()?;
        Ok(Some(run))
    }

    /// Returns a decoder at the first position from which it knows every change.
    fn seed(&self) -> Result<(Decoder, Timeline)> {
        let seeding = seeding::seed(&self.primary, self.standby.as_ref(), &self.spool);
        let seeded = self.block_on(seeding).context("stopped")??;
        let (mut decoder, timeline) = (
            self.decoder(seeded.state, seeded.timeline)?,
            seeded.timeline,
        );
        let mut published = None;
        let mut wal = self
            .spool
            .reader(timeline, decoder.state().position(), Follow::Flushed);
        let (mut buffer, mut since) = (vec![0; BATCH], Instant::now());
        let mut filler = Filler::new(self);
        decoder.await_fills(self.standby.is_some());
        while let Some(xid) = decoder
            .state()
            .oldest_preexisting_xid()
            .filter(|_| !self.stop.is_cancelled())
        {
            self.publish_directory(decoder.state(), &mut published);
            if since.elapsed() > REPORT_WAIT_AFTER {
                self.report_waiting(format!(
                    "the stream starts when transaction {xid} ends, which was open when the catalog was read; \
                     look for it in pg_stat_activity and pg_prepared_xacts on the primary"
                ));
                self.needs.send_replace(decoder.state().position());
                since = Instant::now();
            }
            self.block_on(wal.wait(TICK));
            let read = wal.read(&mut buffer)?;
            ensure!(
                wal.timeline() == timeline,
                "the primary changed its timeline"
            );
            match decoder.skip_until_consistent(&mut &buffer[..read]) {
                Err(DecodeError::Unfilled) => {
                    filler.unblock(&mut decoder, timeline)?;
                    decoder.restart_record();
                    wal =
                        (self.spool).reader(timeline, decoder.state().position(), Follow::Flushed);
                }
                outcome => drop(outcome?),
            }
        }
        self.publish_directory(decoder.state(), &mut published);
        // With `wait_for_standby`, the start too must be one that no failover can take back.
        let (start, mut head) = (decoder.state().position(), self.spool.watch());
        self.log.report(LogStatus::Starting(
            format!("the standby has not flushed the WAL up to {start}").into(),
        ));
        // The start is aligned, so it may lie up to 7 bytes past the last record.
        self.block_on(head.wait_for(|head| head.settled + 7 >= start || head.timeline != timeline));
        ensure!(
            self.spool.head().timeline == timeline,
            "the primary changed its timeline"
        );
        Ok((decoder, timeline))
    }

    fn decoder(&self, state: State, timeline: Timeline) -> Result<Decoder> {
        let open = |dir| Spill::open(dir, &self.stop);
        let files = Files {
            spill: open(self.dir.spill())?,
            pages: open(self.dir.pages())?,
            toast: Spill::at(self.dir.toast(), &self.stop),
        };
        let position = state.position();
        Decoder::new(state, files, self.settings.clone(), |redo| {
            self.backfill(redo).context(
                "old_rows and large_objects need the WAL since the last checkpoint; start waltee without the new setting, run CHECKPOINT on the primary, and set it again",
            )?;
            // The spool may have left that timeline before the decoder's position.
            let is_past_fork = self
                .spool
                .fork_from(timeline)
                .is_some_and(|at| at < position);
            let abandoned = self.spool.history_of(timeline).filter(|_| is_past_fork);
            let history = abandoned.unwrap_or_else(|| self.spool.history());
            let mut wal = self.spool.archive(history, redo);
            Ok(move |buffer: &mut [u8]| Ok(wal.read(buffer)?))
        })
    }

    /// Fetches older WAL. That may take long, so receiving does not wait for the decoder meanwhile.
    fn backfill(&self, from: Lsn) -> Result<()> {
        if from < self.spool.start() {
            self.headroom.set_decoded(None);
        }
        let was_streaming = self.primary.is_streaming();
        let fetched = self.block_on(self.primary.backfill(from)).unwrap_or(Ok(()));
        match was_streaming && self.primary.is_streaming() {
            true => fetched,
            false => fetched.context(NotStreaming),
        }
    }

    /// Returns the redo point from which the standby would go on if promoted. It would log an
    /// image of every page that has not changed since then, and of no other.
    fn restartpoint(&self) -> Result<Lsn> {
        let Some(standby) = &self.standby else {
            return Ok(Lsn::MAX);
        };
        let ask = async {
            let query = "SELECT redo_lsn::text FROM pg_catalog.pg_control_checkpoint()";
            let row = standby.sql(None).await?.query_one(query, &[]).await?;
            Ok(row.try_get::<_, &str>(0)?.parse()?)
        };
        self.block_on(async { tokio::time::timeout(STANDBY_TIMEOUT, ask).await? })
            .context("stopped")?
    }

    /// Reports why the log has not started, once for each reason.
    fn report_waiting(&self, reason: String) {
        let status = LogStatus::Starting(reason.as_str().into());
        if self.log.head().borrow().status != status {
            warn!("{reason}");
            self.log.report(status);
        }
    }

    fn publish_directory(&self, state: &State, published: &mut Option<u64>) {
        let resumed = published.is_none();
        (self.withholding).follow(state.catalog(), state.position(), &self.spool, resumed);
        let generation = state.catalog().shared_generation();
        if published.replace(generation) != Some(generation) {
            let directory = self.close_unreadable_databases(state.catalog());
            self.directory.send_replace(Some(Arc::new(directory)));
        }
    }

    /// Reports the databases that cannot be decoded, and returns a directory that admits nobody to them.
    fn close_unreadable_databases(&self, catalog: &Catalog) -> Directory {
        let (mut directory, mut alerts) = (catalog.directory(), Vec::new());
        for database in catalog.unreadable_databases() {
            let accesses = directory.databases.iter_mut();
            (accesses.filter(|it| it.database.oid == database.oid)).for_each(|it| it.open = false);
            alerts.push(format!(
                "database \"{}\" is not decoded, since files of its catalog were missing or damaged on the primary; drop it there, or repair it and then {}",
                database.name,
                self.reseed_remedy()
            ));
        }
        self.alerts.set(AlertKind::DatabaseUnreadable, alerts);
        directory
    }

    fn block_on<T>(&self, future: impl Future<Output = T>) -> Option<T> {
        Handle::current().block_on(self.stop.run_until_cancelled(future))
    }

    /// Returns the remedy of last resort.
    fn reseed_remedy(&self) -> String {
        format!(
            "remove {} and restart waltee, which reads the catalog anew and leaves a gap in the stream",
            self.dir.checkpoints().display()
        )
    }

    /// Describes a failure, with its remedy.
    fn explain(&self, cause: anyhow::Error) -> String {
        let reseed = self.reseed_remedy();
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
