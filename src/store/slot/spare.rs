//! Waiting until a spare has the slots as they are now.
//!
//! A spare asks for the slots in rounds, and asks again only when it has saved the last answer.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::timeout;

use super::{SlotName, Slots};

/// A spare that takes longer than this holds nothing up, and gets the change later.
const LONGEST_WAIT: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Rounds {
    has_spare: bool,
    /// The spare has its copy, and asks in rounds.
    is_following: bool,
    begun: u64,
    saved: u64,
    wanted: u64,
}

/// The rounds of the one spare that is connected, for as long as this lives.
pub struct SpareRounds(watch::Sender<Rounds>);

impl SlotName {
    /// Returns the name of the physical slot from which a spare streams.
    pub fn of_spare() -> Self {
        "waltee_spare".parse().expect("a valid name")
    }
}

impl Slots {
    /// Returns `None` while another spare is connected.
    pub fn connect_spare(&self) -> Option<SpareRounds> {
        let rounds = &self.0.rounds;
        let is_first = rounds.send_if_modified(|it| !std::mem::replace(&mut it.has_spare, true));
        is_first.then(|| SpareRounds(rounds.clone()))
    }

    /// Waits until a spare that is following has every change so far. A slot that is created is
    /// reported only after this, so that a takeover finds it.
    pub async fn reach_spare(&self) {
        let mut next = 0;
        self.0.rounds.send_modify(|rounds| {
            next = rounds.begun + 1;
            rounds.wanted = next;
        });
        let mut rounds = self.0.rounds.subscribe();
        let saved = rounds.wait_for(|it| !it.is_following || it.saved >= next);
        drop(timeout(LONGEST_WAIT, saved).await);
    }
}

impl SpareRounds {
    /// Notes that the spare has saved the last answer, and waits up to `pause` for a reason to give
    /// the next. The slots are to be listed after this returns.
    pub async fn next(&self, has_saved: bool, pause: Duration) {
        if has_saved {
            self.0.send_modify(|rounds| rounds.saved = rounds.begun);
            let mut rounds = self.0.subscribe();
            drop(timeout(pause, rounds.wait_for(|it| it.wanted > it.begun)).await);
        }
        (self.0).send_modify(|it| (it.begun, it.is_following) = (it.begun + 1, true));
    }
}

impl Drop for SpareRounds {
    fn drop(&mut self) {
        (self.0).send_modify(|it| (it.has_spare, it.is_following) = (false, false));
    }
}
