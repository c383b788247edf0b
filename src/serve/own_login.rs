//! The login of waltee's own role while the decoder cannot vouch for the roles.
//!
//! Standbys must get WAL whatever becomes of the decoder, so the password of the source's `primary`
//! setting is taken then. It is read anew each time, and is not taken once it is known to be
//! retired: because the decoder saw the role get another, or because the primary refuses it.

use std::collections::HashSet;
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::task::block_in_place;
use tokio::time::{Instant, timeout};

use super::Shared;
use crate::datum::Name;
use crate::wire::scram::Verifier;

/// How long the primary gets to judge a password, and how long its answer stands.
const TRIAL_TIMEOUT: Duration = Duration::from_secs(2);
const TRIAL_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct OwnLogin(Mutex<Passwords>);

/// What a login as waltee's own role is checked against.
pub enum OwnPassword {
    Configured(Verifier),
    /// The role as it was last decoded, like any other.
    Decoded,
    Retired,
}

#[derive(Default)]
struct Passwords {
    retired: HashSet<String>,
    /// The role's `rolpassword` as it was last decoded, once it has been.
    decoded: Option<Vec<u8>>,
    /// It was decoded after the backlog, so the configured password was no newer at that time.
    decoded_was_current: bool,
    /// It has been retired since.
    decoded_is_retired: bool,
    last_trial: Option<Trial>,
}

struct Trial {
    password: String,
    verifier: Option<Verifier>,
    at: Instant,
}

impl OwnLogin {
    /// Retires the configured password whenever the decoder sees the role get another.
    pub async fn follow(&self, shared: &Shared) {
        let (mut changes, mut heads) = (shared.directory.clone(), shared.log.head());
        // The log holds the sender, so the channel cannot close.
        let _ = heads.wait_for(|head| shared.is_past_backlog(head)).await;
        loop {
            self.0.lock().await.note_decoded(shared);
            if changes.changed().await.is_err() {
                return std::future::pending().await;
            }
        }
    }

    pub async fn password(&self, shared: &Shared) -> OwnPassword {
        let conninfo = shared.primary.conninfo();
        let mut known = self.0.lock().await;
        known.note_decoded(shared);
        let Some(password) = conninfo.replication_password() else {
            return known.without_configured();
        };
        let last = known.last_trial.take().filter(|it| it.password == password);
        let trial = match last {
            Some(trial) if trial.at.elapsed() < TRIAL_INTERVAL => trial,
            last => {
                let verdict = timeout(TRIAL_TIMEOUT, conninfo.try_password(&password)).await;
                known.note_verdict(&password, verdict.ok().flatten());
                let verifier = || block_in_place(|| Verifier::of_password(password.as_bytes()));
                Trial {
                    verifier: last.map_or_else(verifier, |it| it.verifier),
                    password: password.clone(),
                    at: Instant::now(),
                }
            }
        };
        let verifier = known.last_trial.insert(trial).verifier.clone();
        match verifier.filter(|_| !known.retired.contains(&password)) {
            Some(verifier) => OwnPassword::Configured(verifier),
            None => known.without_configured(),
        }
    }
}

impl Passwords {
    fn note_decoded(&mut self, shared: &Shared) {
        let Some(directory) = shared.directory.borrow().clone() else {
            return;
        };
        let conninfo = shared.primary.conninfo();
        let user: Name = conninfo.user().into();
        let role = directory.roles.iter().find(|role| role.name == user);
        let stored = role
            .and_then(|role| role.password.as_deref())
            .unwrap_or_default();
        let is_current = shared.is_past_backlog(&shared.log.head().borrow());
        if self.decoded.as_deref() == Some(stored) && self.decoded_was_current == is_current {
            return;
        }
        let has_changed = (self.decoded.replace(stored.to_vec())).is_some_and(|it| it != stored);
        self.decoded_was_current = is_current;
        (self.decoded_is_retired, self.last_trial) = (false, None);
        if is_current && let Some(password) = conninfo.replication_password() {
            match self.is_decoded(&password) {
                Some(true) => drop(self.retired.remove(&password)),
                // A role that has had no SCRAM password all along tells nothing.
                None if !has_changed => {}
                _ => drop(self.retired.insert(password)),
            }
        }
    }

    /// `accepted` is `None` if the primary is out of reach, or asks for no password.
    fn note_verdict(&mut self, password: &str, accepted: Option<bool>) {
        match accepted {
            Some(true) => drop(self.retired.remove(password)),
            Some(false) => drop(self.retired.insert(password.to_owned())),
            None => {}
        }
        // Either the decoded password is this retired one, or this one has taken its place.
        self.decoded_is_retired |=
            self.is_decoded(password) == Some(self.retired.contains(password));
    }

    /// Returns whether this is the decoded password, if that is a SCRAM verifier.
    fn is_decoded(&self, password: &str) -> Option<bool> {
        let verifier = Verifier::parse(self.decoded.as_deref()?)?;
        Some(block_in_place(|| verifier.matches(password.as_bytes())))
    }

    fn without_configured(&self) -> OwnPassword {
        match self.decoded_is_retired {
            true => OwnPassword::Retired,
            false => OwnPassword::Decoded,
        }
    }
}
