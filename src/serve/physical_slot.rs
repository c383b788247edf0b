//! The slot that keeps WAL for a physical stream.
//!
//! A standby moves to waltee with only its `primary_conninfo` changed, so the slot that it names
//! is created on first use, and a standby that names none is given one.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::task::{JoinHandle, spawn_blocking};
use tracing::{Span, error, info};

use super::standbys::StandbyName;
use super::{ClientSession, Failure, Shared};
use crate::store::{Lease, Slot, SlotError, SlotName};
use crate::wal::{Lsn, Timeline};
use crate::wire::SqlState;

const PERSIST_RETRY: Duration = Duration::from_secs(5);

pub struct PhysicalSlot {
    shared: Arc<Shared>,
    session: u32,
    application: String,
    pub lease: Arc<Lease>,
    origin: Origin,
    persisting: Option<Persisting>,
}

/// The last attempt to persist a new slot. Its task shares the lease.
struct Persisting {
    task: JoinHandle<()>,
    began: Instant,
}

#[derive(Clone, Copy, PartialEq)]
enum Origin {
    /// The client named a slot that existed.
    Existing,
    /// The client named a slot that is created for it, and persisted once the stream has begun.
    Created,
    /// The client named none. This one ends with the stream.
    Unnamed,
}

impl PhysicalSlot {
    /// Holds the WAL from `start` on.
    pub async fn take(
        session: &ClientSession,
        name: Option<SlotName>,
        start: Lsn,
    ) -> Result<Self, Failure> {
        let (shared, id) = (session.shared.clone(), session.id());
        let slot = Slot::physical(shared.spool.head().timeline, start);
        let create = |name: &SlotName| shared.slots.create(name, slot, id).map(Arc::new);
        let (lease, origin) = match name {
            None => (create(&format!("stream_{id}").parse()?)?, Origin::Unnamed),
            Some(name) => match session.acquire(&name).await {
                Err(SlotError::Missing(_)) => (create(&name)?, Origin::Created),
                found => (found?, Origin::Existing),
            },
        };
        if lease.slot().logical.is_some() {
            let message = "cannot use a logical replication slot for physical replication";
            return Err(Failure::error(SqlState::NOT_IN_PREREQUISITE_STATE, message));
        }
        lease.update(|slot| {
            if slot.position == Lsn::ZERO || start < slot.position {
                slot.position = start;
            }
        });
        Ok(Self {
            application: session.login.settings.application_name().to_owned(),
            session: id,
            shared,
            lease,
            origin,
            persisting: None,
        })
    }

    /// Returns a name for the client that is the same each time that it connects.
    pub(super) fn client(&self) -> StandbyName {
        match self.origin {
            Origin::Unnamed => StandbyName::Application(self.application.clone()),
            _ => StandbyName::Slot(self.lease.name().clone()),
        }
    }

    /// Persists a new slot. The stream does not wait for that. It goes on after a failure, and a
    /// later call tries again.
    pub fn persist(&mut self) {
        let is_due = |it: &Persisting| it.task.is_finished() && it.began.elapsed() >= PERSIST_RETRY;
        if self.origin != Origin::Created || !self.persisting.as_ref().is_none_or(is_due) {
            return;
        }
        if (self.shared.slots.get(self.lease.name())).is_some_and(|it| !it.temporary) {
            self.origin = Origin::Existing;
            return;
        }
        let (lease, span) = (self.lease.clone(), Span::current());
        let is_retry = self.persisting.is_some();
        let task = spawn_blocking(move || match lease.persist() {
            Ok(()) => info!(parent: span, "created slot {}", lease.name()),
            Err(_) if is_retry => {}
            Err(cause) => {
                error!(parent: span, "{cause}; until that is mended, the slot ends with this stream")
            }
        });
        let began = Instant::now();
        self.persisting = Some(Persisting { task, began });
    }

    /// Lets the slot go. A standby that goes on to the next timeline asks again at once, and would
    /// be given a second slot if this one were still in use.
    pub async fn release(self) {
        if let Some(persisting) = self.persisting {
            persisting.task.await.ok();
        }
    }

    /// Gives a standby without a slot `standby_<application_name>`. Where several share a name,
    /// their slots are numbered, and each takes the free one that stands nearest behind it.
    pub fn recognise_standby(&mut self, flushed: Lsn) {
        if self.origin != Origin::Unnamed {
            return;
        }
        let slots = &self.shared.slots;
        let names = (1..=16).filter_map(|number| implicit_name(&self.application, number));
        let (used, unused): (Vec<_>, Vec<_>) = names.partition(|name| slots.get(name).is_some());
        let distance = |lsn: Lsn| (lsn > flushed, lsn.0.abs_diff(flushed.0));
        let nearest = (used.iter().filter_map(|name| slots.get(name)))
            .filter(|it| it.user.is_none() && it.slot.logical.is_none())
            .min_by_key(|it| distance(it.slot.position));
        let taken = match (nearest, unused.first()) {
            (Some(it), _) => (slots.try_acquire(&it.name, self.session), Origin::Existing),
            (None, Some(name)) => (
                slots.create(name, self.lease.slot(), self.session),
                Origin::Created,
            ),
            (None, None) => return,
        };
        // If another standby was quicker, the next status update brings another try.
        if let (Ok(lease), origin) = taken {
            lease.update(|slot| *slot = self.lease.slot());
            (self.lease, self.origin) = (Arc::new(lease), origin);
        }
    }

    /// Records that the client has the WAL before `flushed`. WAL is kept by whole segments, so the
    /// slot is saved only when it enters another.
    pub fn advance(&self, timeline: Timeline, flushed: Lsn) {
        let size = self.shared.spool.cluster().segment_size;
        let moved = Slot::physical(timeline, flushed);
        self.lease.clear_error(flushed);
        let before = self
            .lease
            .update_in_memory(|slot| std::mem::replace(slot, moved));
        if size.floor(before.position) != size.floor(flushed) {
            self.lease.update(|_| {});
        }
    }

    /// Moves the slot of a client that confirms nothing. Unless it asked for a slot, the WAL that
    /// was `sent` need not be kept.
    pub fn skip_sent(&self, sent: Lsn) {
        if self.origin == Origin::Unnamed {
            self.lease.update_in_memory(|slot| slot.position = sent);
        }
    }
}

fn implicit_name(application: &str, number: u32) -> Option<SlotName> {
    let plain = |c: char| match c.is_ascii_alphanumeric() {
        true => c.to_ascii_lowercase(),
        false => '_',
    };
    let stem: String = application.chars().take(50).map(plain).collect();
    let suffix = (number > 1).then(|| format!("_{number}"));
    let name = format!("standby_{stem}{}", suffix.unwrap_or_default());
    name.parse().ok()
}
