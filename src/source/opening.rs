//! Starting a source. Whatever can be refused is refused before anything is stored.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use tokio::sync::watch;
use tokio::task::block_in_place;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::running::{Role, Source};
use super::state::TargetConfigs;
use super::{SourceState, spare};
use crate::backoff::Backoff;
use crate::serve::Port;
use crate::store::{PairRole, Pairing, Profile, Spool};
use crate::upstream::{Fence, Persistency, Preflight, Replaced, ReplicationSession, WrongCluster};

/// How long a restart waits for the primary before it serves without.
const FIRST_CONTACT: Duration = Duration::from_secs(1);
/// How often a new source, among others that run, is checked again.
const RECHECK: Duration = Duration::from_secs(10);
const TAKEOVER_RETRY: Duration = Duration::from_secs(2);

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
        if config.spare_of.is_some() {
            return Ok(());
        }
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
        if let Some(first) = &self.state.config.spare_of {
            let reason = format!("this waltee is a spare; connect to its first, {first}");
            return tokio::select! {
                outcome = spare::run(&self.state, first, &targets, &stop) => outcome,
                never = self.port.refuse(&reason) => match never {},
            };
        }
        let Some(opened) = stop.run_until_cancelled(self.open()).await else {
            return Ok(());
        };
        let (spool, profile, session) = opened?;
        let source = Source {
            config: self.state.config.clone(),
            dir: self.state.dir.clone(),
            state: self.state,
            targets,
            spool,
            profile,
        };
        source.run(Role::First(self.port, session), stop).await
    }

    async fn open(&mut self) -> Result<Opened> {
        block_in_place(|| self.state.dir.recover())?;
        if !self.is_new() {
            tokio::select! {
                biased;
                outcome = self.become_first() => outcome?,
                never = self.port.refuse("this waltee has yet to take over") => match never {},
            }
            return self.reopen().await;
        }
        let mut backoff = Backoff::new(RECHECK, RECHECK);
        loop {
            if let Some(preflight) = self.preflight.take() {
                return self.create(preflight).await;
            }
            if let Err(error) = self.check().await {
                self.state.refuse(format!("{error:#}"));
                backoff.wait().await;
            }
        }
    }

    /// Takes over, if the files are a spare's. Fails with [`Replaced`] if another waltee has.
    async fn become_first(&self) -> Result<()> {
        let SourceState { config, dir, .. } = &*self.state;
        let mut backoff = Backoff::new(TAKEOVER_RETRY / 8, TAKEOVER_RETRY);
        while let Some(pairing) = block_in_place(|| Pairing::load(dir))? {
            let outcome = match pairing.role {
                PairRole::First => break,
                PairRole::Replaced => Err(Replaced.into()),
                PairRole::Spare => spare::take_over(config, dir, &pairing).await,
            };
            match outcome {
                Err(error) if !error.is::<Replaced>() => {
                    (self.state).refuse(format!("it cannot take over: {error:#}"));
                    backoff.wait().await;
                }
                outcome => return outcome,
            }
        }
        Ok(())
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
        // The receiver would find this out too, but only after consumers had connected.
        if let Some(ReplicationSession { server, .. }) = &session {
            let passed = Fence::pass(
                &config.primary,
                config.standby.as_ref(),
                server,
                config.slot.as_str(),
                dir,
            );
            if let Ok(Err(error)) = timeout(TAKEOVER_RETRY, passed).await {
                ensure!(!error.is::<Replaced>(), Replaced);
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
