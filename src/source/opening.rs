//! Starting a source. Whatever can be refused is refused before anything is stored.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use tokio::sync::watch;
use tokio::task::block_in_place;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::running::Source;
use super::state::TargetConfigs;
use super::{Phase, SourceState};
use crate::backoff::Backoff;
use crate::serve::Port;
use crate::store::{Profile, Spool};
use crate::upstream::{Persistency, Preflight, ReplicationSession, WrongCluster};

/// How long a restart waits for the primary before it serves without.
const FIRST_CONTACT: Duration = Duration::from_secs(1);
/// How often a new source, among others that run, is checked again.
const RECHECK: Duration = Duration::from_secs(10);

/// A source's files, and its connection to the primary if one was made.
type Opened = (Spool, Profile, Option<ReplicationSession>);

/// A source that has its port, and has stored nothing in this run.
pub struct Opening {
    state: Arc<SourceState>,
    port: Port,
    preflight: Option<Preflight>,
}

impl Opening {
    pub async fn bind(state: Arc<SourceState>) -> Result<Self> {
        Ok(Self {
            port: Port::bind(state.config.access.clone()).await?,
            state,
            preflight: None,
        })
    }

    pub fn state(&self) -> &Arc<SourceState> {
        &self.state
    }

    pub fn is_new(&self) -> bool {
        !Spool::exists(&self.state.dir.wal())
    }

    /// Checks the primary of a new source.
    pub async fn check(&mut self) -> Result<()> {
        let SourceState { config, dir, .. } = &*self.state;
        let preflight = Preflight::run(&config.primary, config.slot.as_str()).await?;
        if let Some(stored) = dir.profile()? {
            WrongCluster::check(&preflight.session, stored.cluster)?;
        }
        self.preflight = Some(preflight);
        Ok(())
    }

    /// Runs the source until `stop`.
    pub async fn run(
        mut self,
        targets: watch::Receiver<TargetConfigs>,
        stop: CancellationToken,
    ) -> Result<()> {
        let Some(opened) = stop.run_until_cancelled(self.open()).await else {
            return Ok(());
        };
        let (spool, profile, session) = opened?;
        let source = Source {
            config: self.state.config.clone(),
            dir: self.state.dir.clone(),
            state: self.state,
            targets,
            port: self.port,
            spool,
            profile,
        };
        source.run(session, stop).await
    }

    async fn open(&mut self) -> Result<Opened> {
        block_in_place(|| self.state.dir.finish_replacement())?;
        let mut backoff = Backoff::new(RECHECK, RECHECK);
        while self.is_new() {
            if let Some(preflight) = self.preflight.take() {
                return self.create(preflight).await;
            }
            if let Err(error) = self.check().await {
                let reason = format!("{error:#}");
                if !matches!(self.state.phase(), Phase::Refused(logged) if logged == reason) {
                    tracing::error!("{reason} (retrying)");
                    self.state.enter(Phase::Refused(reason));
                }
                backoff.wait().await;
            }
        }
        self.reopen().await
    }

    async fn create(&self, mut preflight: Preflight) -> Result<Opened> {
        let (dir, profile) = (&self.state.dir, preflight.session.profile.clone());
        block_in_place(|| dir.save_profile(&profile))?;
        let start = preflight.reserve(Persistency::Persistent).await?;
        let history = &preflight.session.history;
        let spool = block_in_place(|| Spool::create(&dir.wal(), profile.cluster, history, start))?;
        Ok((spool, profile, Some(preflight.session)))
    }

    /// Opens the files of a source that has run before. If the primary does not answer at once,
    /// the receiver reports that and keeps trying.
    async fn reopen(&self) -> Result<Opened> {
        let SourceState { config, dir, .. } = &*self.state;
        let stored = (dir.profile())
            .map_err(|error| anyhow!("{error}; remove it, and waltee writes it anew"))?;
        config.primary.hold_notices();
        let contact = timeout(
            FIRST_CONTACT,
            ReplicationSession::open(&config.primary, |_| Ok(())),
        );
        let mut session = contact.await.ok().and_then(Result::ok);
        if let Some(found) = &session {
            match WrongCluster::check(found, Spool::cluster_of(&dir.wal())?) {
                Err(wrong) if wrong.may_be_upgrade() => session = None,
                checked => checked?,
            }
        }
        let spool = block_in_place(|| Spool::open(&dir.wal()))?;
        let fresh = session.as_ref().map(|session| session.profile.clone());
        let profile = fresh.or(stored.clone());
        let profile =
            profile.context("the file \"profile\" is missing, and the primary is away")?;
        if stored.as_ref() != Some(&profile) {
            match block_in_place(|| dir.save_profile(&profile)) {
                Err(error) if error.is_full() => {}
                saved => saved?,
            }
        }
        Ok((spool, profile, session))
    }
}
