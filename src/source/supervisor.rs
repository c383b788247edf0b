//! All the sources of one process.
//!
//! A mistake on this machine (the data directory, a port, a certificate) stops the start, and has
//! a reload refused. So does any primary's, the first time that waltee runs. After that, sources
//! fail one by one, and the process ends when the last has.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures_util::future::{BoxFuture, FutureExt};
use tokio::sync::{oneshot, watch};
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tracing::{Instrument, error, info, warn};

use super::opening::Opening;
use super::reloading::Reloading;
use super::state::TargetConfigs;
use super::{AdoptRequest, Overview, Phase, SourceState};
use crate::backoff::Backoff;
use crate::config::Fingerprints;
use crate::config::{Config, SourceConfig};
use crate::store::{DataDir, disk};
use crate::targets::TargetConfig;
use crate::upstream::Replaced;

/// The pauses before a source runs again that has failed for a shortage.
const FIRST_RETRY: Duration = Duration::from_millis(500);
const SLOWEST_RETRY: Duration = Duration::from_secs(10);
/// How long the answer to an adoption waits for the source to run again.
const RESTART_WAIT: Duration = Duration::from_secs(10);

pub struct Supervisor {
    data_dir: DataDir,
    fingerprints: Fingerprints,
    current: BTreeMap<String, SourceRun>,
    /// The runs that were told to stop, and may not have ended yet.
    stopping: Vec<SourceRun>,
    runs: JoinSet<Result<()>>,
    overview: watch::Sender<Overview>,
    stop: CancellationToken,
}

/// One run of one source.
struct SourceRun {
    state: Arc<SourceState>,
    targets: watch::Sender<TargetConfigs>,
    stop: CancellationToken,
    /// Cancelled when this run, and every run that it waited for, has released its port and files.
    ended: CancellationToken,
}

impl Supervisor {
    /// Starts the sources, which run until `stop`. Returns `None` if that comes first.
    pub async fn start(config: Config, stop: CancellationToken) -> Result<Option<Self>> {
        let mut data_dir = DataDir::inspect(&config.data_dir)?;
        let mut openings = Vec::new();
        for source in config.sources {
            let state = SourceState::new(source.clone(), data_dir.source(&source.name));
            state.dir.finish_replacement()?;
            let opening = Opening::bind(Arc::new(state)).await;
            openings.push(opening.with_context(|| label(&source.name))?);
        }
        if openings.iter().all(Opening::is_new) {
            match stop.run_until_cancelled(check_all(openings)).await {
                Some(checked) => openings = checked?,
                None => return Ok(None),
            }
        }
        data_dir.create()?;
        let mut supervisor = Self {
            data_dir,
            fingerprints: config.fingerprints,
            current: BTreeMap::new(),
            stopping: Vec::new(),
            runs: JoinSet::new(),
            overview: watch::Sender::new(Overview {
                data_dir: config.data_dir,
                ..Overview::default()
            }),
            stop,
        };
        for opening in openings {
            supervisor.launch(opening.state().clone(), Some(opening), None);
        }
        supervisor.publish();
        Ok(Some(supervisor))
    }

    pub fn overview(&self) -> watch::Receiver<Overview> {
        self.overview.subscribe()
    }

    /// Waits until no source is left. Cancel-safe.
    pub async fn ended(&mut self) -> Result<()> {
        while let Some(outcome) = self.runs.join_next().await {
            match outcome? {
                Err(error) if self.runs.is_empty() => return Err(error),
                Err(error) => error!("{error:#} (this source stays down until a reload)"),
                Ok(()) => {}
            }
        }
        let has_failed = |it: &&SourceRun| matches!(it.state.phase(), Phase::Failed(_));
        let failed = self.current.values().filter(has_failed).count();
        ensure!(failed == 0, "stopped; {failed} of the sources had failed");
        info!("stopped");
        Ok(())
    }

    /// Switches to `config`. If this fails, nothing has changed. It waits for no source.
    pub async fn reload(&mut self, mut config: Config) -> Result<Reloading> {
        ensure!(
            config.data_dir == self.overview.borrow().data_dir,
            "data_dir cannot change while waltee runs; put it back, or restart waltee"
        );
        self.keep_unchanged_targets(&mut config);
        let (staying, starting): (Vec<_>, Vec<_>) = config.sources.into_iter().partition(|it| {
            let entry = self.current.get(&it.name);
            entry.is_some_and(|entry| !entry.state.needs_restart())
                && self.fingerprints.sources.get(&it.name)
                    == config.fingerprints.sources.get(&it.name)
        });
        let stays = |name: &str| staying.iter().any(|source| source.name == name);
        let mut prepared = Vec::new();
        for source in starting {
            let name = source.name.clone();
            prepared.push((self.prepare(source, stays).await).with_context(|| label(&name))?);
        }

        let mut reloading = Reloading {
            changes: config.fingerprints.changes_since(&self.fingerprints),
            ..Reloading::default()
        };
        self.stopping.retain(|entry| !entry.ended.is_cancelled());
        for (name, entry) in std::mem::take(&mut self.current) {
            if let Some(source) = staying.iter().find(|source| source.name == name) {
                entry.targets.send_replace(source.targets.clone());
                if let Phase::Running(_) = entry.state.phase() {
                    (reloading.starting).push((entry.state.clone(), source.targets.clone()));
                }
                self.current.insert(name, entry);
                continue;
            }
            let SourceConfig { primary, slot, .. } = &entry.state.config;
            match prepared.iter().any(|(next, _)| next.config.name == name) {
                true => info!("{} restarts", label(&name)),
                false if entry.state.config.spare_of.is_some() => warn!(
                    "{} is removed; its files stay, and its first waits for it until slot \"waltee_spare\" is dropped there",
                    label(&name)
                ),
                false => warn!(
                    "{} is removed; its files stay, and slot \"{slot}\" on {primary} keeps WAL until it is dropped",
                    label(&name)
                ),
            }
            if entry.state.needs_restart() && config.fingerprints.sources.contains_key(&name) {
                (reloading.changes).push(format!("source {name} had stopped, and starts again"));
            }
            entry.stop.cancel();
            reloading.ending.push(entry.ended.clone());
            self.stopping.push(entry);
        }
        let (kept, started) = (self.current.len(), prepared.len());
        for (state, opening) in prepared {
            (reloading.starting).push((state.clone(), state.config.targets.clone()));
            self.launch(state, opening, None);
        }
        self.fingerprints = config.fingerprints;
        self.publish();
        info!("reloaded the configuration; sources that go on: {kept}, that start: {started}");
        Ok(reloading)
    }

    /// Stops a source, carries out `request` on its files, and starts it again whatever the outcome.
    pub fn adopt(
        &mut self,
        name: &str,
        request: AdoptRequest,
        reply: oneshot::Sender<Result<String>>,
    ) {
        let Some(entry) = self.current.remove(name) else {
            return;
        };
        let config = SourceConfig {
            targets: entry.targets.borrow().clone(),
            ..entry.state.config.clone()
        };
        let (dir, stop) = (entry.state.dir.clone(), self.stop.child_token());
        let state = Arc::new(SourceState::new(config.clone(), dir.clone()));
        let targets = config.targets.clone();
        entry.stop.cancel();
        self.stopping.push(entry);
        let restarted = state.clone();
        let adopt = async move {
            let outcome = request.run(config, dir, stop).await;
            match &outcome {
                Ok(report) => info!("{report}"),
                Err(error) => warn!("waltee adopt has changed nothing: {error:#}"),
            }
            // Whoever asked can use the port when the answer comes.
            tokio::spawn(async move {
                timeout(RESTART_WAIT, restarted.started(&targets))
                    .await
                    .ok();
                reply.send(outcome).ok();
            });
        };
        self.launch(state, None, Some(adopt.boxed()));
        (self.overview).send_modify(|overview| overview.sources = self.states());
    }

    /// Shows why a reload was refused, until one succeeds.
    pub fn reject(&self, cause: &anyhow::Error) {
        let rejection = format!("the configuration is not reloaded: {cause:#}");
        error!("{rejection}");
        (self.overview).send_modify(|overview| overview.rejection = Some(rejection));
    }

    /// A source leaves a target running if it is given the very value that it has.
    fn keep_unchanged_targets(&self, config: &mut Config) {
        let (old, new) = (&self.fingerprints.targets, &config.fingerprints.targets);
        let running = (self.current.values()).flat_map(|entry| entry.targets.borrow().clone());
        let unchanged: BTreeMap<String, Arc<TargetConfig>> = running
            .filter(|target| old.get(&target.name) == new.get(&target.name))
            .map(|target| (target.name.clone(), target))
            .collect();
        for target in config.sources.iter_mut().flat_map(|it| &mut it.targets) {
            if let Some(same) = unchanged.get(&target.name) {
                *target = same.clone();
            }
        }
    }

    /// Takes a source's port now, unless it is to come from a run that has yet to stop.
    async fn prepare(
        &self,
        source: SourceConfig,
        stays: impl Fn(&str) -> bool,
    ) -> Result<(Arc<SourceState>, Option<Opening>)> {
        let going = (self.current.values()).filter(|it| !stays(&it.state.config.name));
        let inherits = (going.chain(&self.stopping)).any(|entry| entry.has_port_of(&source));
        let dir = self.data_dir.source(&source.name);
        let state = Arc::new(SourceState::new(source, dir));
        let opening = match inherits {
            true => state.config.access.check().map(|()| None)?,
            false => Some(Opening::bind(state.clone()).await?),
        };
        Ok((state, opening))
    }

    /// Runs a source as soon as the runs that have its files or its port have ended, and
    /// `first` after them.
    fn launch(
        &mut self,
        state: Arc<SourceState>,
        opening: Option<Opening>,
        first: Option<BoxFuture<'static, ()>>,
    ) {
        let (config, name) = (&state.config, state.config.name.clone());
        let in_the_way = |it: &&SourceRun| it.state.config.name == name || it.has_port_of(config);
        let earlier = self.stopping.iter().filter(in_the_way);
        let earlier: Vec<_> = earlier.map(|entry| entry.ended.clone()).collect();
        let (targets, target_configs) = watch::channel(config.targets.clone());
        let entry = SourceRun {
            state: state.clone(),
            targets,
            stop: self.stop.child_token(),
            ended: CancellationToken::new(),
        };
        let (own, stop, ended) = (state.clone(), entry.stop.clone(), entry.ended.clone());
        let run = async move {
            for ended in earlier {
                ended.cancelled().await;
            }
            if let Some(first) = first {
                first.await;
            }
            run_through_shortages(own, opening, target_configs, stop).await
        };
        // A task of its own, so that even a panic stays within its source.
        let run = tokio::spawn(run.instrument(tracing::error_span!("source", id = %name)));
        self.runs.spawn(async move {
            let _ended = ended.drop_guard();
            let outcome = run.await.unwrap_or_else(|panic| Err(panic.into()));
            if let Err(error) = &outcome {
                state.enter(Phase::Failed(format!("{error:#}")));
            }
            outcome.with_context(|| label(&state.config.name))
        });
        self.current.insert(name, entry);
    }

    fn publish(&self) {
        self.overview.send_modify(|overview| {
            overview.sources = self.states();
            overview.fingerprints = self.fingerprints.clone();
            overview.rejection = None;
        });
    }

    fn states(&self) -> Vec<Arc<SourceState>> {
        self.current.values().map(|it| it.state.clone()).collect()
    }
}

impl SourceRun {
    fn has_port_of(&self, other: &SourceConfig) -> bool {
        self.state.config.access.overlaps(other.access.listen) && !self.ended.is_cancelled()
    }
}

/// Runs a source, and again whenever it fails for want of space, descriptors, memory or threads.
async fn run_through_shortages(
    state: Arc<SourceState>,
    mut opening: Option<Opening>,
    targets: watch::Receiver<TargetConfigs>,
    stop: CancellationToken,
) -> Result<()> {
    let mut backoff = Backoff::new(FIRST_RETRY, SLOWEST_RETRY);
    loop {
        let run = async {
            let opening = match opening.take() {
                Some(opening) => opening,
                None => Opening::bind(state.clone()).await?,
            };
            opening.run(targets.clone(), stop.child_token()).await
        };
        let error = match run.await {
            Err(error) if disk::is_shortage(&error) && !stop.is_cancelled() => error,
            // The process stays, so that `status` can tell of this and a reload can make it a spare.
            Err(error) if error.is::<Replaced>() => {
                error!("{error}");
                state.alerts.clear();
                state.enter(Phase::Replaced);
                stop.cancelled().await;
                return Ok(());
            }
            outcome => return outcome,
        };
        state.enter(Phase::Opening);
        let cause = format!("the source cannot run: {error:#}; end that shortage");
        let _reported = disk::Shortage::report(state.dir.path().into(), false, &cause);
        if stop.run_until_cancelled(backoff.wait()).await.is_none() {
            return Ok(());
        }
    }
}

async fn check_all(openings: Vec<Opening>) -> Result<Vec<Opening>> {
    let mut checks = JoinSet::new();
    for mut opening in openings {
        checks.spawn(async move {
            let checked = opening.check().await;
            checked.with_context(|| label(&opening.state().config.name))?;
            Ok(opening)
        });
    }
    checks.join_all().await.into_iter().collect()
}

fn label(name: &str) -> String {
    format!("source \"{name}\"")
}
