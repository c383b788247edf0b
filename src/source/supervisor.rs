//! All the sources of one process.
//!
//! A mistake on this machine (the data directory, a port, a certificate) stops the start, and has
//! a reload refused. So does any primary's, the first time that waltee runs. After that, sources
//! fail one by one, and the process ends when the last has.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use tracing::{Instrument, error, info, warn};

use super::opening::Opening;
use super::running::Wanted;
use super::{Overview, Phase, SourceState};
use crate::config::Fingerprints;
use crate::config::{Config, SourceConfig};
use crate::store::DataDir;
use crate::targets::TargetConfig;

pub struct Fleet {
    data_dir: DataDir,
    fingerprints: Fingerprints,
    members: BTreeMap<String, Member>,
    /// Told to stop, and perhaps not done yet.
    leaving: Vec<Member>,
    runs: JoinSet<Result<()>>,
    overview: watch::Sender<Overview>,
    stop: CancellationToken,
}

/// One run of one source.
struct Member {
    vitals: Arc<SourceState>,
    targets: watch::Sender<Wanted>,
    stop: CancellationToken,
    /// It has let go of its port and its files, and so has every run that it waited for.
    ended: CancellationToken,
}

impl Fleet {
    /// Starts the sources, which run until `stop`. Gives `None` if that comes first.
    pub async fn start(config: Config, stop: CancellationToken) -> Result<Option<Self>> {
        let mut data_dir = DataDir::inspect(&config.data_dir)?;
        let mut openings = Vec::new();
        for source in config.sources {
            let vitals = SourceState::new(source.clone(), data_dir.source(&source.name));
            let opening = Opening::bind(Arc::new(vitals)).await;
            openings.push(opening.with_context(|| place(&source.name))?);
        }
        if openings.iter().all(Opening::is_new) {
            match stop.run_until_cancelled(check_all(openings)).await {
                Some(checked) => openings = checked?,
                None => return Ok(None),
            }
        }
        data_dir.create()?;
        let mut fleet = Self {
            data_dir,
            fingerprints: config.fingerprints,
            members: BTreeMap::new(),
            leaving: Vec::new(),
            runs: JoinSet::new(),
            overview: watch::Sender::new(Overview {
                data_dir: config.data_dir,
                ..Overview::default()
            }),
            stop,
        };
        for opening in openings {
            fleet.launch(opening.vitals().clone(), Some(opening));
        }
        fleet.publish();
        Ok(Some(fleet))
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
        let has_failed = |it: &&Member| matches!(it.vitals.phase(), Phase::Failed(_));
        let failed = self.members.values().filter(has_failed).count();
        ensure!(failed == 0, "stopped; {failed} of the sources had failed");
        info!("stopped");
        Ok(())
    }

    /// Goes over to `config`. If this fails, nothing has changed. It waits for no source.
    pub async fn reload(&mut self, mut config: Config) -> Result<()> {
        ensure!(
            config.data_dir == self.overview.borrow().data_dir,
            "data_dir cannot change while waltee runs; put it back, or restart waltee"
        );
        self.keep_unchanged_targets(&mut config);
        let (staying, starting): (Vec<_>, Vec<_>) = config.sources.into_iter().partition(|it| {
            let member = self.members.get(&it.name);
            member.is_some_and(|member| !member.vitals.needs_restart())
                && self.fingerprints.sources.get(&it.name)
                    == config.fingerprints.sources.get(&it.name)
        });
        let stays = |name: &str| staying.iter().any(|source| source.name == name);
        let mut prepared = Vec::new();
        for source in starting {
            let name = source.name.clone();
            prepared.push((self.prepare(source, stays).await).with_context(|| place(&name))?);
        }

        self.leaving.retain(|member| !member.ended.is_cancelled());
        for (name, member) in std::mem::take(&mut self.members) {
            if let Some(source) = staying.iter().find(|source| source.name == name) {
                member.targets.send_replace(source.targets.clone());
                self.members.insert(name, member);
                continue;
            }
            let SourceConfig { primary, slot, .. } = &member.vitals.config;
            match prepared.iter().any(|(next, _)| next.config.name == name) {
                true => info!("{} restarts", place(&name)),
                false => warn!(
                    "{} is removed; its files stay, and slot \"{slot}\" on {primary} keeps WAL until it is dropped",
                    place(&name)
                ),
            }
            member.stop.cancel();
            self.leaving.push(member);
        }
        let (kept, started) = (self.members.len(), prepared.len());
        for (vitals, opening) in prepared {
            self.launch(vitals, opening);
        }
        self.fingerprints = config.fingerprints;
        self.publish();
        info!("reloaded the configuration; sources that go on: {kept}, that start: {started}");
        Ok(())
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
        let running = (self.members.values()).flat_map(|member| member.targets.borrow().clone());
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
        let going = (self.members.values()).filter(|it| !stays(&it.vitals.config.name));
        let inherits = (going.chain(&self.leaving)).any(|member| member.has_port_of(&source));
        let dir = self.data_dir.source(&source.name);
        let vitals = Arc::new(SourceState::new(source, dir));
        let opening = match inherits {
            true => vitals.config.access.check().map(|()| None)?,
            false => Some(Opening::bind(vitals.clone()).await?),
        };
        Ok((vitals, opening))
    }

    /// Runs a source as soon as the runs that have its files or its port have ended.
    fn launch(&mut self, vitals: Arc<SourceState>, opening: Option<Opening>) {
        let (config, name) = (&vitals.config, vitals.config.name.clone());
        let in_the_way = |it: &&Member| it.vitals.config.name == name || it.has_port_of(config);
        let earlier = self.leaving.iter().filter(in_the_way);
        let earlier: Vec<_> = earlier.map(|member| member.ended.clone()).collect();
        let (targets, wanted) = watch::channel(config.targets.clone());
        let member = Member {
            vitals: vitals.clone(),
            targets,
            stop: self.stop.child_token(),
            ended: CancellationToken::new(),
        };
        let (own, stop, ended) = (vitals.clone(), member.stop.clone(), member.ended.clone());
        let run = async move {
            for ended in earlier {
                ended.cancelled().await;
            }
            match opening {
                Some(opening) => opening.run(wanted, stop).await,
                None => Opening::bind(own).await?.run(wanted, stop).await,
            }
        };
        // A task of its own, so that even a panic stays within its source.
        let run = tokio::spawn(run.instrument(tracing::error_span!("source", id = %name)));
        self.runs.spawn(async move {
            let _ended = ended.drop_guard();
            let outcome = run.await.unwrap_or_else(|panic| Err(panic.into()));
            if let Err(error) = &outcome {
                vitals.enter(Phase::Failed(format!("{error:#}")));
            }
            outcome.with_context(|| place(&vitals.config.name))
        });
        self.members.insert(name, member);
    }

    fn publish(&self) {
        self.overview.send_modify(|overview| {
            overview.sources = self.members.values().map(|it| it.vitals.clone()).collect();
            overview.rejection = None;
        });
    }
}

impl Member {
    fn has_port_of(&self, other: &SourceConfig) -> bool {
        let (ours, theirs) = (self.vitals.config.access.listen, other.access.listen);
        let everywhere = ours.ip().is_unspecified() || theirs.ip().is_unspecified();
        let overlap = ours.port() == theirs.port() && (everywhere || ours.ip() == theirs.ip());
        overlap && !self.ended.is_cancelled()
    }
}

async fn check_all(openings: Vec<Opening>) -> Result<Vec<Opening>> {
    let mut checks = JoinSet::new();
    for mut opening in openings {
        checks.spawn(async move {
            let checked = opening.check().await;
            checked.with_context(|| place(&opening.vitals().config.name))?;
            Ok(opening)
        });
    }
    checks.join_all().await.into_iter().collect()
}

fn place(name: &str) -> String {
    format!("source \"{name}\"")
}
