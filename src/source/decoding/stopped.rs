//! Decoding the files of a source that does not run. These calls block, inside a runtime.

use anyhow::{Context, Result, ensure};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::Decoding;
use super::run::Run;
use crate::alerts::Alerts;
use crate::config::SourceConfig;
use crate::decode::State;
use crate::store::{ChangeLog, Checkpoints, Headroom, LogMark, LogWriter, Slots, SourceDir, Spool};
use crate::upstream::Primary;
use crate::withholding::Withholding;

impl Decoding {
    /// Opens the slots and the change log in `dir`, whose WAL is in `spool`.
    pub fn of_stopped(
        config: &SourceConfig,
        dir: &SourceDir,
        spool: &Spool,
        stop: &CancellationToken,
    ) -> Result<Self> {
        let profile = dir.profile()?.context("the file \"profile\" is missing")?;
        let (head, log) = (spool.head(), ChangeLog::new(dir.log()));
        Ok(Self {
            dir: dir.clone(),
            spool: spool.clone(),
            slots: Slots::open(&dir.slots(), head.timeline, head.written)?,
            primary: Primary::new(config.primary.clone(), spool.clone(), profile),
            standby: config.standby.clone(),
            max_size: config.max_size,
            keep_history: config.keep_history,
            headroom: Headroom::new(spool.clone(), dir.clone(), config.max_size),
            alerts: Alerts::default(),
            settings: config.decoding.clone(),
            withholding: Withholding::open(dir, log.clone(), Alerts::default()),
            log,
            directory: watch::Sender::new(None),
            needs: watch::Sender::default(),
            checkpoints: watch::Sender::default(),
            toast: watch::Sender::default(),
            stop: stop.clone(),
        })
    }

    /// Decodes from the newest checkpoint to the end of the spool.
    pub fn finish(&self) -> Result<(State, LogWriter)> {
        let mut checkpoints = Checkpoints::open(self.dir.checkpoints())?;
        let newest = checkpoints.newest().cloned();
        let newest = newest.context("none of the source's WAL has been decoded")?;
        ensure!(
            newest.timeline == self.spool.head().timeline,
            "the decoder has yet to follow a failover; run waltee until it has"
        );
        ensure!(
            newest.position >= self.spool.start(),
            "the decoder stopped at {}, and the WAL from there on is no longer in the spool",
            newest.position
        );
        self.resume(&newest, &mut checkpoints)?.finish()
    }

    /// Makes `state` the first checkpoint. The log goes on after `mark`.
    pub fn start_at(&self, state: State, mark: LogMark) -> Result<()> {
        let mut checkpoints = Checkpoints::open(self.dir.checkpoints())?;
        let position = state.position();
        let timeline = self.spool.history().timeline_at(position);
        let decoder = self.decoder(state, timeline)?;
        let log = LogWriter::recover(&self.log, mark, position, &self.stop)?;
        Run::new(self, decoder, log, timeline, &mut checkpoints)?.checkpoint()
    }
}
