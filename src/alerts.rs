//! Faults that only one part of a source can see. That part raises them, and `status` lists them.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum AlertKind {
    /// A setting names nothing, and data is held back until it is corrected.
    DataHeldBack,
    /// A setting names nothing, which may be yet to come.
    NameUnmatched,
    DatabaseUnreadable,
    SlotDamaged,
    /// Commits on the primary may wait for something that waltee never reports.
    CommitsWait,
    /// The TOAST store cannot read the standby's files.
    ToastUnfilled,
    /// A retained update lacks a value that was to be filled in.
    ToastMissing,
    /// A server is past a fork.
    StandbyForked,
    /// waltee's slot is on a server that is no longer the primary.
    SlotLeftover,
    /// The spare is away, and is still waited for.
    SpareAbsent,
    SpareLost,
    /// This spare is taking a copy or has other settings than its first, or this first cannot make
    /// or drop the slot that names the owner.
    SpareUnready,
}

/// The alerts that stand for one source. Clones share them.
#[derive(Clone, Default)]
pub struct Alerts(Arc<Mutex<BTreeMap<AlertKind, Vec<String>>>>);

impl Alerts {
    /// Replaces the alerts of one kind, and logs the new ones. Each gives a cause and its remedy.
    pub fn set(&self, kind: AlertKind, messages: Vec<String>) {
        let mut all = self.lock();
        let standing = all.entry(kind).or_default();
        for message in messages.iter().filter(|it| !standing.contains(it)) {
            tracing::warn!("{message}");
        }
        *standing = messages;
    }

    pub fn clear(&self) {
        self.lock().clear();
    }

    pub fn list(&self) -> Vec<(AlertKind, String)> {
        let of_kind = |(kind, messages): (AlertKind, Vec<String>)| {
            messages.into_iter().map(move |message| (kind, message))
        };
        self.lock().clone().into_iter().flat_map(of_kind).collect()
    }

    fn lock(&self) -> MutexGuard<'_, BTreeMap<AlertKind, Vec<String>>> {
        self.0.lock()
    }
}
