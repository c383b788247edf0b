//! The connections of one port, and the limits on their number.
//!
//! Connections that have not logged in are counted apart and the oldest is evicted, so they cannot
//! use up the permits. Physical connections have spare permits, so consumers cannot either.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use crate::wire::{CancelKey, ReplicationMode, SqlError, SqlState};

pub const MAX_LOGGING_IN: usize = 256;
const SPARE_FOR_PHYSICAL: usize = 10;

#[derive(Clone, Default)]
pub struct Connections(Arc<Mutex<Table>>);

#[derive(Default)]
struct Table {
    accepted: u64,
    logging_in: BTreeMap<u64, CancellationToken>,
    sessions: BTreeMap<u64, (CancelKey, Arc<Notify>)>,
}

/// One connection's entry in [`Connections`], which lasts until this is dropped.
pub struct Permit {
    connections: Connections,
    number: u64,
    pub key: CancelKey,
    /// Cancelled if the connection is evicted before it has logged in.
    pub evicted: CancellationToken,
    /// Notified of each CancelRequest. Only a command that is running hears it.
    pub cancel: Arc<Notify>,
}

impl Connections {
    /// Returns a permit to log in. With none free it takes the oldest, if it `may_evict`.
    pub fn register(&self, secret: u32, may_evict: bool) -> Option<Permit> {
        let mut all = self.lock();
        if all.logging_in.len() >= MAX_LOGGING_IN {
            let oldest = all.logging_in.first_entry().filter(|_| may_evict)?;
            oldest.remove().cancel();
        }
        let (number, evicted) = (all.accepted, CancellationToken::new());
        all.accepted += 1;
        all.logging_in.insert(number, evicted.clone());
        // Clients take it for a process id: a positive int4.
        let process = (number % i32::MAX as u64) as u32 + 1;
        Some(Permit {
            connections: self.clone(),
            number,
            key: CancelKey { process, secret },
            evicted,
            cancel: Arc::default(),
        })
    }

    pub fn cancel(&self, key: CancelKey) {
        let all = self.lock();
        if let Some((_, cancel)) = all.sessions.values().find(|(own, _)| *own == key) {
            cancel.notify_waiters();
        }
    }

    fn lock(&self) -> MutexGuard<'_, Table> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Permit {
    /// Counts the connection as logged in.
    pub fn mark_logged_in(
        &self,
        mode: ReplicationMode,
        max_connections: usize,
    ) -> Result<(), SqlError> {
        let spare = match mode {
            ReplicationMode::Physical => SPARE_FOR_PHYSICAL,
            _ => 0,
        };
        let mut all = self.connections.lock();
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

impl Drop for Permit {
    fn drop(&mut self) {
        let mut all = self.connections.lock();
        all.logging_in.remove(&self.number);
        all.sessions.remove(&self.number);
    }
}
