//! Starting a source. Whatever can be refused is refused before anything is stored.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use tokio::sync::watch;
use tokio::task::block_in_place;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::running::{Source, Wanted};
use super::{Phase, SourceState};
use crate::config::SourceConfig;
use crate::serve::Port;
use crate::store::{Profile, SourceDir, Spool};
use crate::upstream::{Preflight, Session, Tenure, WrongCluster};

/// How long a restart waits for the primary before it serves without.
const FIRST_CONTACT: Duration = Duration::from_secs(1);
/// How often a new source, among others that run, is checked again.
const RECHECK: Duration = Duration::from_secs(10);

/// A source that has its port, and has stored nothing in this run.
pub struct Opening {
    config: SourceConfig,
    dir: SourceDir,
    vitals: Arc<SourceState>,
    port: Port,
    preflight: Option<Preflight>,
}

impl Opening {
    pub async fn bind(vitals: Arc<SourceState>) -> Result<Self> {
        Ok(Self {
            port: Port::bind(vitals.config.access.clone()).await?,
            config: vitals.config.clone(),
            dir: vitals.dir.clone(),
            vitals,
            preflight: None,
        })
    }

    pub fn vitals(&self) -> &Arc<SourceState> {
        &self.vitals
    }

    pub fn is_new(&self) -> bool {
        !Spool::exists(&self.dir.wal())
    }

    /// Checks the primary of a new source.
    pub async fn check(&mut self) -> Result<()> {
        let preflight = Preflight::run(&self.config.primary, self.config.slot.as_str()).await?;
        if let Some(stored) = self.dir.profile()? {
            WrongCluster::check(&preflight.session, stored.cluster)?;
        }
        self.preflight = Some(preflight);
        Ok(())
    }

    /// Runs the source until `stop`.
    pub async fn run(
        mut self,
        targets: watch::Receiver<Wanted>,
        stop: CancellationToken,
    ) -> Result<()> {
        let Some(opened) = stop.run_until_cancelled(self.open()).await else {
            return Ok(());
        };
        let (spool, profile, session) = opened?;
        let source = Source {
            config: self.config,
            dir: self.dir,
            vitals: self.vitals,
            wanted: targets,
            port: self.port,
            spool,
            profile,
        };
        source.run(session, stop).await
    }

    async fn open(&mut self) -> Result<(Spool, Profile, Option<Session>)> {
        while self.is_new() {
            if let Some(preflight) = self.preflight.take() {
                return self.create(preflight).await;
            }
            if let Err(error) = self.check().await {
                let reason = format!("{error:#}");
                if !matches!(self.vitals.phase(), Phase::Refused(told) if told == reason) {
                    tracing::error!("{reason} (retrying)");
                    self.vitals.enter(Phase::Refused(reason));
                }
                sleep(RECHECK).await;
            }
        }
        self.reopen().await
    }

    async fn create(
        &mut self,
        mut preflight: Preflight,
    ) -> Result<(Spool, Profile, Option<Session>)> {
        let profile = preflight.session.profile.clone();
        block_in_place(|| self.dir.save_profile(&profile))?;
        let start = preflight.reserve(Tenure::Durable).await?;
        let (dir, history) = (self.dir.wal(), &preflight.session.history);
        let spool = block_in_place(|| Spool::create(&dir, profile.cluster, history, start))?;
        Ok((spool, profile, Some(preflight.session)))
    }

    /// If the primary is not there at once, the receiver reports that and keeps trying.
    async fn reopen(&mut self) -> Result<(Spool, Profile, Option<Session>)> {
        let stored = (self.dir.profile())
            .map_err(|error| anyhow!("{error}; remove it, and waltee writes it anew"))?;
        let contact = timeout(
            FIRST_CONTACT,
            Session::open(&self.config.primary, |_| Ok(())),
        );
        let session = contact.await.ok().and_then(Result::ok);
        if let Some(session) = &session {
            WrongCluster::check(session, Spool::cluster_of(&self.dir.wal())?)?;
        }
        let spool = block_in_place(|| Spool::open(&self.dir.wal()))?;
        let fresh = session.as_ref().map(|session| session.profile.clone());
        let profile = fresh.or(stored.clone());
        let profile =
            profile.context("the file \"profile\" is missing, and the primary is away")?;
        if stored.as_ref() != Some(&profile) {
            match block_in_place(|| self.dir.save_profile(&profile)) {
                Err(error) if error.is_full() => {}
                saved => saved?,
            }
        }
        Ok((spool, profile, session))
    }
}
