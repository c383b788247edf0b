//! The state that sources publish for monitoring. Reading it never blocks a source.

use std::path::PathBuf;
use std::sync::Arc;

use tokio::sync::watch;

use super::decoding::ToastStatus;
use super::retention::RetentionWarning;
use crate::alerts::Alerts;
use crate::config::{Fingerprints, SourceConfig};
use crate::serve::{Shared, Standbys};
use crate::store::{ChangeLog, LogStatus, Slots, SourceDir, Spool};
use crate::targets::{TargetConfig, Targets};
use crate::upstream::{Primary, Replaced};
use crate::wal::Lsn;

/// The targets that a source is to run.
pub type TargetConfigs = Vec<Arc<TargetConfig>>;

/// The sources of the process.
#[derive(Clone, Default)]
pub struct Overview {
    pub data_dir: PathBuf,
    pub sources: Vec<Arc<SourceState>>,
    /// The configuration that is in force.
    pub fingerprints: Fingerprints,
    /// The reason that the last reload was rejected, if it was.
    pub rejection: Option<String>,
}

/// One run of one source.
pub struct SourceState {
    /// The configuration at the start of the run. Its targets may have changed since.
    pub config: SourceConfig,
    pub dir: SourceDir,
    pub alerts: Alerts,
    /// The targets that were last started.
    pub(super) targets: watch::Sender<TargetConfigs>,
    phase: watch::Sender<Phase>,
}

#[derive(Clone)]
pub enum Phase {
    Opening,
    /// A new source whose primary does not pass the checks yet, or a spare that cannot follow or
    /// cannot take over yet.
    Refused(String),
    /// Its spare has taken over.
    Replaced,
    Running(Arc<SourceHandles>),
    Failed(String),
}

/// Handles on the parts of a running source.
pub struct SourceHandles {
    pub primary: Primary,
    pub spool: Spool,
    pub log: ChangeLog,
    pub slots: Slots,
    pub standbys: Standbys,
    pub targets: Targets,
    /// What the sessions on its port share.
    pub shared: Arc<Shared>,
    /// The oldest WAL that the decoder may have to read again.
    pub decoder_needs: watch::Receiver<Lsn>,
    pub notices: watch::Receiver<Vec<RetentionWarning>>,
    pub toast: watch::Receiver<ToastStatus>,
}

impl SourceState {
    pub fn new(config: SourceConfig, dir: SourceDir) -> Self {
        // The cache only saves bytes, so it leaves most of `max_size` to the WAL and the changes.
        let (cache, room) = (
            config.primary.page_cache(),
            config.max_size.map(|it| it / 8),
        );
        cache.keep_in(dir.cache(), room);
        if !config.primary.has_edge() {
            cache.discard();
        }
        let phase = watch::Sender::new(Phase::Opening);
        Self {
            config,
            dir,
            alerts: Alerts::default(),
            targets: watch::Sender::default(),
            phase,
        }
    }

    pub fn phase(&self) -> Phase {
        self.phase.borrow().clone()
    }

    /// Returns the targets of a source that runs, whether or not it may write to them.
    pub fn targets(&self) -> TargetConfigs {
        self.targets.borrow().clone()
    }

    pub(super) fn enter(&self, phase: Phase) {
        self.phase.send_replace(phase);
    }

    /// Shows why the source cannot run yet, and logs that once.
    pub(super) fn refuse(&self, reason: String) {
        if !matches!(self.phase(), Phase::Refused(logged) if logged == reason) {
            tracing::error!("{reason} (retrying)");
            self.enter(Phase::Refused(reason));
        }
    }

    /// Waits until the source runs with these targets, or returns why it does not.
    pub(super) async fn started(&self, targets: &TargetConfigs) -> Result<(), String> {
        let (mut phases, mut started) = (self.phase.subscribe(), self.targets.subscribe());
        let are_same = |it: &TargetConfigs| {
            it.iter()
                .map(Arc::as_ptr)
                .eq(targets.iter().map(Arc::as_ptr))
        };
        loop {
            match &*phases.borrow_and_update() {
                Phase::Running(_) if are_same(&started.borrow_and_update()) => return Ok(()),
                Phase::Refused(reason) | Phase::Failed(reason) => return Err(reason.clone()),
                Phase::Replaced => return Err(Replaced.to_string()),
                Phase::Opening | Phase::Running(_) => {}
            }
            // `self` holds the senders, so the channels cannot close.
            tokio::select! {
                _ = phases.changed() => {}
                _ = started.changed() => {}
            }
        }
    }

    /// Returns whether a part has stopped that only a new run can start.
    pub(super) fn needs_restart(&self) -> bool {
        match self.phase() {
            Phase::Opening | Phase::Refused(_) | Phase::Replaced => false,
            Phase::Failed(_) => true,
            Phase::Running(handles) => {
                let decodable = handles.spool.cluster().major.is_decoded();
                decodable && matches!(handles.log.head().borrow().status, LogStatus::Stopped(_))
            }
        }
    }
}
