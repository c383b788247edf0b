//! The connections of one port, and the limits on their number.
//!
//! Connections that have not logged in are counted apart and the oldest is evicted, so they cannot
//! use up the permits. Physical connections have spare permits, so consumers cannot either.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use tokio_util::sync::CancellationToken;

use super::activity::Activity;
use crate::wire::{CancelKey, ReplicationMode, SqlError, SqlState};

pub const MAX_LOGGING_IN: usize = 256;
const SPARE_FOR_PHYSICAL: usize = 10;
/// Clients take a session's number for a process id, so it is a positive int4. It lies above the
/// 2^22 that a real one can reach, or it might name some backend on the standby.
const IDS: Range<u32> = 100_000_000..1_000_000_000;

#[derive(Clone)]
pub struct Connections(Arc<Mutex<Table>>);

#[derive(Default)]
struct Table {
    accepted: u64,
    logging_in: BTreeMap<u64, CancellationToken>,
    sessions: BTreeMap<u64, (CancelKey, Arc<Activity>)>,
}

/// One connection's entry in [`Connections`], which lasts until this is dropped.
pub struct Permit {
    connections: Connections,
    number: u64,
    pub key: CancelKey,
    /// Cancelled if the connection is evicted before it has logged in.
    pub evicted: CancellationToken,
    pub activity: Arc<Activity>,
}

impl Connections {
    /// Numbers connections from a `random` start, so that a number from before a restart names
    /// nobody after it.
    pub fn new(random: u32) -> Self {
        Self(Arc::new(Mutex::new(Table {
            accepted: random.into(),
            ..Table::default()
        })))
    }

    /// Returns a permit to log in. With none free it takes the oldest, if it `may_evict`.
    pub fn register(&self, peer: SocketAddr, secret: u32, may_evict: bool) -> Option<Permit> {
        let mut all = self.lock();
        if all.logging_in.len() >= MAX_LOGGING_IN {
            let oldest = all.logging_in.first_entry().filter(|_| may_evict)?;
            oldest.remove().cancel();
        }
        let (number, evicted) = (all.accepted, CancellationToken::new());
        all.accepted += 1;
        all.logging_in.insert(number, evicted.clone());
        let process = IDS.start + (number % IDS.len() as u64) as u32;
        Some(Permit {
            connections: self.clone(),
            number,
            key: CancelKey { process, secret },
            evicted,
            activity: Arc::new(Activity::new(process, peer)),
        })
    }

    pub fn cancel(&self, key: CancelKey) {
        let all = self.lock();
        if let Some((_, activity)) = all.sessions.values().find(|(own, _)| *own == key) {
            activity.cancel.notify_waiters();
        }
    }

    fn lock(&self) -> MutexGuard<'_, Table> {
        self.0.lock()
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
            .insert(self.number, (self.key, self.activity.clone()));
        Ok(())
    }

    /// Puts another process id in the key with which the client cancels.
    pub fn set_key_process(&mut self, process: u32) {
        self.key.process = process;
        if let Some((key, _)) = self.connections.lock().sessions.get_mut(&self.number) {
            *key = self.key;
        }
    }

    /// Returns every session of the port, this one included.
    pub fn sessions(&self) -> Vec<Arc<Activity>> {
        let all = self.connections.lock();
        all.sessions.values().map(|it| it.1.clone()).collect()
    }

    /// Returns the pid by which the port shows the session with this number, or zero if there is
    /// none: a target or an operator holds slots too.
    pub fn pid_of(&self, id: u32) -> u32 {
        let all = self.connections.lock();
        let found = all.sessions.values().find(|it| it.1.id == id);
        found.map_or(0, |it| it.1.pid())
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut all = self.connections.lock();
        all.logging_in.remove(&self.number);
        all.sessions.remove(&self.number);
        self.activity.ended.cancel();
    }
}
