//! A client's sessions on the standby and the primary, and what waltee remembers of them.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use serde_json::Value;

use super::backend::{Backend, Side};
use super::journal::{Journal, Obstacle};
use super::prepared::Definitions;
use super::statement::Effects;
use super::substitutes::Uses;
use crate::serve::Failure;
use crate::serve::activity::Activity;
use crate::store::{SlotInfo, SlotName};
use crate::upstream::ClientLogin;
use crate::wal::{Lsn, Timeline};
use crate::wire::{Frame, SqlState};

/// How many notifications may wait for a stream to end.
const MAX_UNSOLICITED: usize = 1000;

pub struct Relay {
    /// The session that runs the current transaction, or ran the last.
    pub backend: Backend,
    /// The one on the other server, once there has been a write.
    pub(super) other: Option<Backend>,
    pub(super) login: ClientLogin,
    pub(super) transaction: Transaction,
    /// The standby has caught up for this query, or the statement that is being parsed and bound.
    pub(super) caught_up: bool,
    /// A notification has come from the primary, and the WAL of its transaction may not have.
    pub(super) notified: bool,
    /// The client has run something since waltee last asked `backend` of its state.
    pub(super) unobserved: bool,
    /// The effects of prepared statements (`S`) and portals (`P`), unless they have none.
    pub(super) remembered: HashMap<(u8, Vec<u8>), Arc<Effects>>,
    /// What the queries of the client's cursors use.
    pub(super) of_cursors: Uses,
    /// The number of waltee's own cursors so far.
    pub(super) cursor_count: u64,
    /// The rest is kept only under `writes = "primary"`.
    pub(super) definitions: Definitions,
    /// The custom settings that the client may have set, which no view lists.
    pub(super) setting_names: BTreeSet<String>,
    /// The settings that the standby is yet to be given.
    pub(super) pending_settings: Option<String>,
    /// The session's temporary tables and held cursors on the primary.
    pub(super) on_primary: Vec<String>,
}

/// What lasts for one transaction.
#[derive(Default)]
pub(super) struct Transaction {
    /// It reads a snapshot that belongs to a slot, or may.
    pub pinned: bool,
    /// One of its statements has run.
    pub has_run: bool,
    /// One of its statements has taken a snapshot, and may have left locks.
    pub has_read: bool,
    /// waltee has begun it, in place of the implicit one of a query or a batch.
    pub implicit: bool,
    pub read_only: Option<bool>,
    pub journal: Journal,
    pub published: Published,
    pub loaded: Vec<LoadedChanges>,
    /// What a portal or a cursor has read from slots, while it may yet fail.
    pub unconsumed: Vec<SlotSpan>,
}

/// What the last statement was told. Its calls are carried out by that, to agree with its result.
#[derive(Default)]
pub(super) struct Published {
    /// That statement's portal.
    pub portal: Vec<u8>,
    pub end: Lsn,
    pub start: Option<(Timeline, Lsn)>,
    pub slots: Vec<SlotInfo>,
    /// The port's sessions, by each pid that names one.
    pub sessions: HashMap<u32, Arc<Activity>>,
}

/// The rows of one call that reads a slot, which wait in a cursor.
pub(super) struct LoadedChanges {
    pub call: Value,
    pub cursor: String,
    /// The entry in `waltee.answers`, until the call is made.
    pub answer: Option<Value>,
    /// The portal of the statement, unless that declares a cursor.
    pub portal: Option<Vec<u8>>,
    pub span: SlotSpan,
}

/// The part of a slot that was read.
#[derive(Clone)]
pub(super) struct SlotSpan {
    pub slot: SlotName,
    pub timeline: Timeline,
    pub from: Lsn,
    pub through: Lsn,
}

impl Relay {
    pub(super) fn new(backend: Backend, login: ClientLogin) -> Self {
        Self {
            backend,
            other: None,
            login,
            transaction: Transaction::default(),
            caught_up: false,
            notified: false,
            unobserved: false,
            remembered: HashMap::new(),
            of_cursors: Uses::default(),
            cursor_count: 0,
            definitions: Definitions::default(),
            setting_names: BTreeSet::new(),
            pending_settings: None,
            on_primary: Vec::new(),
        }
    }

    /// Waits for the loss of a session that the client cannot do without, while it streams.
    pub async fn watch(relay: &mut Option<Self>, activity: &Activity) -> Failure {
        loop {
            let frame = match Self::unsolicited(relay, Some(activity)).await {
                Ok(frame) => frame,
                Err(failure) => return failure,
            };
            if let Some(Self { backend, .. }) = relay {
                backend.unsolicited.push(frame);
                if backend.unsolicited.len() > MAX_UNSOLICITED {
                    let message = "too many notifications wait for this stream to end; listen on another connection";
                    return Failure::fatal(SqlState::PROGRAM_LIMIT_EXCEEDED, message);
                }
            }
        }
    }

    /// Returns the next message that either server sends by itself. Cancel-safe.
    ///
    /// A session that is lost is replaced when it is next needed, unless something was lost with
    /// it. That holds for the one on the standby only if this is a replication connection, whose
    /// `sender` is given.
    pub(super) async fn unsolicited(
        relay: &mut Option<Self>,
        sender: Option<&Activity>,
    ) -> Result<Frame, Failure> {
        while let Some(this) = relay {
            let (side, received) = this.receive().await;
            let failure = match received {
                Ok(frame) => {
                    this.notified |= side == Side::Primary;
                    return Ok(frame);
                }
                Err(failure) => failure,
            };
            let is_needed = |it: &Backend| it.holds_state || !it.is_idle();
            match (side, sender) {
                (Side::Primary, _) if !this.on(side).is_some_and(is_needed) => this.close_primary(),
                (Side::Standby, Some(sender)) if !this.backends().any(is_needed) => {
                    sender.update(|status| status.backend = None);
                    *relay = None;
                }
                _ => return Err(failure),
            }
        }
        std::future::pending().await
    }

    /// Gives back the memory that holds no data.
    pub fn shrink(&mut self) {
        for backend in std::iter::once(&mut self.backend).chain(&mut self.other) {
            backend.session.connection.shrink();
        }
    }

    /// Notes that the transaction has a snapshot that belongs to a slot.
    pub(super) fn pin(&mut self) {
        self.transaction.pinned = true;
        self.transaction.journal.obstruct(Obstacle::Snapshot);
    }

    pub(super) fn on(&self, side: Side) -> Option<&Backend> {
        self.backends().find(|it| it.side == side)
    }

    /// Makes the other session the one in use.
    pub(super) fn switch(&mut self) {
        if let Some(other) = &mut self.other {
            std::mem::swap(&mut self.backend, other);
        }
    }

    /// Goes back to the standby, which is to get the settings that the primary was last seen to have.
    pub(super) fn leave_primary(&mut self) {
        if self.backend.side == Side::Primary {
            let settings = self.backend.settings.clone();
            self.switch();
            self.pending_settings = Some(settings).filter(|it| *it != self.backend.settings);
            self.caught_up = false;
        }
    }

    pub(super) fn close_primary(&mut self) {
        self.leave_primary();
        (self.other, self.on_primary) = (None, Vec::new());
    }

    pub(super) fn end_transaction(&mut self) {
        self.transaction = Transaction::default();
        self.remembered.retain(|&(kind, _), _| kind == b'S');
    }

    fn backends(&self) -> impl Iterator<Item = &Backend> {
        std::iter::once(&self.backend).chain(&self.other)
    }

    async fn receive(&mut self) -> (Side, Result<Frame, Failure>) {
        let Some(other) = &mut self.other else {
            return (self.backend.side, self.backend.receive().await);
        };
        let sides = (self.backend.side, other.side);
        tokio::select! {
            received = self.backend.receive() => (sides.0, received),
            received = other.receive() => (sides.1, received),
        }
    }
}
