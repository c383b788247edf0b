//! The edge's sessions by their tokens, and the wait of one that has lost its link.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Error, Result, anyhow};
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::frames::{FrameKind, Link};
use super::messages::{self, Resume, Token};
use super::session::Session;

/// Each may hold a walsender for a centre that will never come back.
const MAX_WAITING: usize = 4;
/// A centre that is in touch for so many seconds, and does not ask for a session, has forgotten it.
/// That is well over what it takes to notice a silent link and to make another.
const FORGOTTEN_AFTER: u32 = 45;

/// A new link, and how many frames the centre has.
type Arrival = (Link, u64);

#[derive(Default)]
pub struct Sessions {
    listed: Mutex<HashMap<Token, Listed>>,
    /// How many there have been.
    opened: AtomicU64,
}

struct Listed {
    arrivals: mpsc::Sender<Arrival>,
    /// When it will give up, while it has no link.
    waits_until: Option<Instant>,
}

/// A session's place in the list, which it leaves when this is dropped.
pub struct Listing<'a> {
    pub token: Token,
    sessions: &'a Sessions,
    arrivals: mpsc::Receiver<Arrival>,
}

impl Sessions {
    pub fn list(&self) -> Result<Listing<'_>> {
        let mut token = Token::default();
        getrandom::fill(&mut token).map_err(|cause| anyhow!("no random numbers: {cause}"))?;
        let (sender, arrivals) = mpsc::channel(1);
        let listed = Listed {
            arrivals: sender,
            waits_until: None,
        };
        self.lock().insert(token, listed);
        self.opened.fetch_add(1, Relaxed);
        Ok(Listing {
            token,
            sessions: self,
            arrivals,
        })
    }

    /// Hands `link` to its session, or gives it back if that is gone.
    pub async fn resume(&self, resume: &Resume, link: Link) -> Option<Link> {
        let Some(arrivals) = self.lock().get(&resume.token).map(|it| it.arrivals.clone()) else {
            return Some(link);
        };
        let refused = arrivals.send((link, resume.received)).await.err();
        refused.map(|mpsc::error::SendError((link, _))| link)
    }

    /// If too many wait, the one that would give up first does so now.
    fn set_waiting(&self, token: Token, until: Option<Instant>) {
        let mut sessions = self.lock();
        sessions
            .entry(token)
            .and_modify(|it| it.waits_until = until);
        let waiting = sessions
            .iter()
            .filter_map(|(&token, it)| Some((it.waits_until?, token)));
        if waiting.clone().count() > MAX_WAITING
            && let Some((_, token)) = waiting.min()
        {
            sessions.remove(&token);
        }
    }

    /// Returns when a session has had a link, or was opened, in [`FORGOTTEN_AFTER`] ticks.
    async fn until_forgotten(&self, tick: Duration) {
        let mut ticks = 0;
        while ticks < FORGOTTEN_AFTER {
            let opened = self.opened.load(Relaxed);
            sleep(tick).await;
            let is_linked = self.lock().values().any(|it| it.waits_until.is_none());
            ticks += u32::from(is_linked || self.opened.load(Relaxed) != opened);
        }
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<Token, Listed>> {
        self.listed.lock()
    }
}

impl Listing<'_> {
    /// Carries `session` over `link` and those that follow it, and returns why there is none.
    pub async fn keep_linked(&mut self, session: &Session, mut link: Link) -> Error {
        loop {
            // The centre may notice a cut first.
            let (next, received) = tokio::select! {
                Some(arrival) = self.arrivals.recv() => arrival,
                cause = session.carry(link) => match self.wait(session, &cause).await {
                    Some(arrival) => arrival,
                    None => return cause,
                },
            };
            link = next;
            if let Err(cause) = self.go_on(session, &mut link, received).await {
                return cause;
            }
        }
    }

    async fn wait(&mut self, session: &Session, cause: &Error) -> Option<Arrival> {
        let patience = session.patience()?;
        warn!("the link failed: {cause:#}; keeping its connection for waltee to resume");
        (self.sessions).set_waiting(self.token, Some(Instant::now() + patience));
        let arrival = tokio::select! {
            arrival = timeout(patience, self.arrivals.recv()) => arrival.ok().flatten(),
            () = self.sessions.until_forgotten(Duration::from_secs(1)) => None,
        };
        self.sessions.set_waiting(self.token, None);
        arrival
    }

    async fn go_on(&self, session: &Session, link: &mut Link, received: u64) -> Result<()> {
        session.rewind(received)?;
        let (token, received) = (self.token, session.received());
        let answer = messages::write(&Resume { token, received })?;
        // If this link has failed too, carrying finds that out.
        link.sender.send(FrameKind::Open, &answer).await.ok();
        info!("resumed");
        Ok(())
    }
}

impl Drop for Listing<'_> {
    fn drop(&mut self) {
        self.sessions.lock().remove(&self.token);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TICK: Duration = Duration::from_millis(1);

    #[tokio::test]
    async fn a_session_outwaits_an_outage_but_not_a_centre_that_is_back() {
        let sessions = Sessions::default();
        let waiting = sessions.list().unwrap();
        sessions.set_waiting(waiting.token, Some(Instant::now()));
        let forgotten = |limit| timeout(limit, sessions.until_forgotten(TICK));
        assert!(forgotten(TICK * FORGOTTEN_AFTER * 8).await.is_err());

        // The primary may be refusing the centre, for want of the very walsender that is held.
        let knock = async {
            loop {
                drop(sessions.list());
                sleep(TICK).await;
            }
        };
        tokio::select! {
            outcome = forgotten(Duration::from_secs(60)) => assert!(outcome.is_ok()),
            () = knock => {}
        }
        let _linked = sessions.list().unwrap();
        assert!(forgotten(Duration::from_secs(60)).await.is_ok());
    }

    #[test]
    fn of_too_many_that_wait_the_least_patient_is_given_up() {
        let (sessions, now) = (Sessions::default(), Instant::now());
        let listings = [(); MAX_WAITING + 1].map(|()| sessions.list().unwrap());
        for (listing, seconds) in listings.iter().zip([9, 8, 1, 7, 6]) {
            sessions.set_waiting(listing.token, Some(now + Duration::from_secs(seconds)));
        }
        let given_up = listings.each_ref().map(|it| it.arrivals.is_closed());
        assert_eq!(given_up, [false, false, true, false, false]);
    }
}
