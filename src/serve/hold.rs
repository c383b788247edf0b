//! The slot that keeps WAL for a physical stream.
//!
//! A standby moves to waltee with only its `primary_conninfo` changed, so the slot that it names
//! is created on first use, and a standby that names none is given one.

use std::sync::Arc;

use tracing::{Span, error, info};

use super::{Failure, Session, Shared};
use crate::store::{Lease, Slot, SlotError, SlotName};
use crate::wal::{Lsn, Timeline};
use crate::wire::SqlState;

pub struct Hold {
    shared: Arc<Shared>,
    session: u32,
    application: String,
    lease: Arc<Lease>,
    origin: Origin,
}

#[derive(Clone, Copy, PartialEq)]
enum Origin {
    /// The client named a slot that existed.
    Found,
    /// The client named a slot that is made for it, and lasts once the stream has begun.
    Made,
    /// The client named none. This one ends with the stream.
    Unnamed,
}

impl Hold {
    /// Holds the WAL from `start` on.
    pub async fn take(
        session: &Session,
        name: Option<SlotName>,
        start: Lsn,
    ) -> Result<Self, Failure> {
        let (shared, id) = (session.shared.clone(), session.id());
        let slot = Slot::physical(shared.spool.head().timeline, start);
        let create = |name: &SlotName| shared.slots.create(name, slot, id).map(Arc::new);
        let (lease, origin) = match name {
            None => (create(&format!("stream_{id}").parse()?)?, Origin::Unnamed),
            Some(name) => match session.acquire(&name).await {
                Err(SlotError::Missing(_)) => (create(&name)?, Origin::Made),
                found => (found?, Origin::Found),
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
        })
    }

    /// A name for the client that is the same each time that it connects.
    pub fn client(&self) -> String {
        match self.origin {
            Origin::Unnamed => self.application.clone(),
            _ => self.lease.name().to_string(),
        }
    }

    pub fn lease(&self) -> &Lease {
        &self.lease
    }

    /// Makes a new slot last. The stream does not wait for that, and goes on if it fails.
    pub fn keep(&mut self) {
        if self.origin == Origin::Made {
            self.origin = Origin::Found;
            let (lease, span) = (self.lease.clone(), Span::current());
            tokio::task::spawn_blocking(move || match lease.persist() {
                Ok(()) => info!(parent: span, "created slot {}", lease.name()),
                Err(cause) => error!(parent: span, "{cause}; the slot ends with this stream"),
            });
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
        let nearest = (used.iter().filter_map(|name| slots.get(name)))
            .filter(|it| it.user.is_none() && it.slot.logical.is_none())
            .min_by_key(|it| {
                (
                    it.slot.position > flushed,
                    it.slot.position.0.abs_diff(flushed.0),
                )
            });
        let taken = match (nearest, unused.first()) {
            (Some(it), _) => (slots.try_acquire(&it.name, self.session), Origin::Found),
            (None, Some(name)) => (
                slots.create(name, self.lease.slot(), self.session),
                Origin::Made,
            ),
            (None, None) => return,
        };
        // If another standby was quicker, the next status update brings another try.
        if let (Ok(lease), origin) = taken {
            lease.update(|slot| *slot = self.lease.slot());
            (self.lease, self.origin) = (Arc::new(lease), origin);
            self.keep();
        }
    }

    /// The client has the WAL before `flushed`. WAL is kept by whole segments, so the slot is
    /// saved only when it enters another.
    pub fn advance(&self, timeline: Timeline, flushed: Lsn) {
        let size = self.shared.spool.cluster().segment_size;
        let moved = Slot::physical(timeline, flushed);
        self.lease.pass(flushed);
        let before = self.lease.note(|slot| std::mem::replace(slot, moved));
        if size.floor(before.position) != size.floor(flushed) {
            self.lease.update(|_| {});
        }
    }

    /// The client confirms nothing. Unless it asked for a slot, what was `sent` need not stay.
    pub fn pass(&self, sent: Lsn) {
        if self.origin == Origin::Unnamed {
            self.lease.note(|slot| slot.position = sent);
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
