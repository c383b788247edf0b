//! The connections of one port, and the limits on their number.
//!
//! Connections that have not logged in are counted apart and the oldest gives way, so strangers
//! cannot use up the places. Physical connections have some to spare, so consumers cannot either.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use crate::wire::{CancelKey, Mode, SqlError, SqlState};

pub const MAX_LOGGING_IN: usize = 256;
const SPARE_FOR_PHYSICAL: usize = 10;

#[derive(Clone, Default)]
pub struct Roster(Arc<Mutex<Connections>>);

#[derive(Default)]
struct Connections {
    arrivals: u64,
    logging_in: BTreeMap<u64, CancellationToken>,
    sessions: BTreeMap<u64, (CancelKey, Arc<Notify>)>,
}

/// One connection's entry in the roster, for as long as this lives.
pub struct Place {
    roster: Roster,
    number: u64,
    pub key: CancelKey,
    /// It has to give way before it has logged in.
    pub displaced: CancellationToken,
    /// A CancelRequest came. Only a command that is running hears it.
    pub cancel: Arc<Notify>,
}

impl Roster {
    /// A place to log in from. With none free it takes the oldest, if it `may_displace`.
    pub fn arrive(&self, secret: u32, may_displace: bool) -> Option<Place> {
        let mut all = self.lock();
        if all.logging_in.len() >= MAX_LOGGING_IN {
            let oldest = all.logging_in.first_entry().filter(|_| may_displace)?;
            oldest.remove().cancel();
        }
        let (number, displaced) = (all.arrivals, CancellationToken::new());
        all.arrivals += 1;
        all.logging_in.insert(number, displaced.clone());
        // Clients take it for a process id: a positive int4.
        let process = (number % i32::MAX as u64) as u32 + 1;
        Some(Place {
            roster: self.clone(),
            number,
            key: CancelKey { process, secret },
            displaced,
            cancel: Arc::default(),
        })
    }

    pub fn cancel(&self, key: CancelKey) {
        let all = self.lock();
        if let Some((_, cancel)) = all.sessions.values().find(|(own, _)| *own == key) {
            cancel.notify_waiters();
        }
    }

    fn lock(&self) -> MutexGuard<'_, Connections> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Place {
    /// Counts the connection as logged in.
    pub fn settle(&self, mode: Mode, max_connections: usize) -> Result<(), SqlError> {
        let spare = if mode == Mode::Physical {
            SPARE_FOR_PHYSICAL
        } else {
            0
        };
        let mut all = self.roster.lock();
        if all.sessions.len() >= max_connections.saturating_add(spare) {
            let message = format!(
                "too many clients already: max_connections is {max_connections}; close one, or raise it"
            );
            return Err(SqlError::new(SqlState::TOO_MANY_CONNECTIONS, message));
        }
        all.logging_in.remove(&self.number);
        all.sessions
            .insert(self.number, (self.key, self.cancel.clone()));
        Ok(())
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        let mut all = self.roster.lock();
        all.logging_in.remove(&self.number);
        all.sessions.remove(&self.number);
    }
}
