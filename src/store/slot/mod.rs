//! Replication slots: where each standby and consumer stands.
//!
//! A change takes effect in memory and reaches the disk with the next [`Slots::save`]. Data is
//! trimmed only behind [`SlotInfo::holds`], which is durable, so a slot that a crash sets back
//! still finds what it needs. The methods that say "blocks" do file I/O.

mod error;
mod file;
mod name;
mod spare;
mod state;
mod stored;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, watch};

use self::error::Loss;
pub use self::error::SlotError;
use self::file::SlotFile;
pub use self::name::SlotName;
use self::spare::Rounds;
pub use self::spare::SpareRounds;
pub use self::state::{Slot, SlotState};
use super::disk;
use crate::wal::{Lsn, Timeline};

/// How long a change waits to be saved if nothing hangs on it but retention.
const LAZY_SAVE_DELAY: Duration = Duration::from_secs(2);

/// The slots of one source. Clones share them.
#[derive(Clone)]
pub struct Slots(Arc<Registry>);

/// A slot as [`Slots::list`] found it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SlotInfo {
    pub name: SlotName,
    pub slot: Slot,
    pub temporary: bool,
    /// The process number of the session that has it.
    pub user: Option<u32>,
    /// The position from which data must be kept for it.
    pub holds: Option<Lsn>,
    /// The error that ended a stream, until another gets further. It may quote a row.
    pub error: Option<String>,
    /// The transactions and the bytes that clients were sent from it since waltee started.
    #[serde(skip)]
    pub totals: (u64, u64),
}

/// Exclusive use of a slot. A slot that was never persisted ends with its lease.
pub struct Lease {
    slots: Slots,
    entry: Arc<SlotEntry>,
}

struct Registry {
    dir: PathBuf,
    entries: Mutex<BTreeMap<SlotName, Arc<SlotEntry>>>,
    /// The slots whose files could not be read, with the cause. Each keeps its name while its file is there.
    damaged: Mutex<BTreeMap<SlotName, String>>,
    unsaved: Notify,
    unsaved_lazily: Notify,
    rounds: watch::Sender<Rounds>,
}

struct SlotEntry {
    name: SlotName,
    /// Never held across I/O. Watchers hear of every change but those that the user makes.
    live: watch::Sender<Live>,
    /// Taken before `live`.
    file: Mutex<Option<SlotFile>>,
}

struct Live {
    slot: Slot,
    user: Option<u32>,
    /// The slot in its file, unless it is temporary.
    saved: Option<Slot>,
    /// How far a stream had come when an error ended it.
    error: Option<(Lsn, String)>,
    totals: (u64, u64),
}

impl Slots {
    pub const LIMIT: usize = 1000;

    /// Blocks. `timeline` and `wal_end` say where the spool ends.
    pub fn open(dir: &Path, timeline: Timeline, wal_end: Lsn) -> disk::Result<Self> {
        disk::create_dir(dir)?;
        let (mut entries, mut damaged) = (BTreeMap::new(), BTreeMap::new());
        for file_name in disk::list(dir)? {
            let path = dir.join(&file_name);
            if file_name.ends_with(disk::TEMPORARY) {
                disk::remove(&path)?;
            } else if let Ok(name) = file_name.parse::<SlotName>() {
                let file = match SlotFile::open(path) {
                    Ok(file) => file,
                    Err(error @ (disk::Error::Version { .. } | disk::Error::Sync { .. })) => {
                        return Err(error);
                    }
                    Err(error) if error.is_shortage() => return Err(error),
                    Err(error) => {
                        damaged.insert(name, error.to_string());
                        continue;
                    }
                };
                let mut slot = file.saved().clone();
                slot.recover(timeline, wal_end);
                entries.insert(name.clone(), SlotEntry::new(name, slot, None, Some(file)));
            }
        }
        let slots = Self(Arc::new(Registry {
            dir: dir.to_owned(),
            entries: Mutex::new(entries),
            damaged: Mutex::new(damaged),
            unsaved: Notify::new(),
            unsaved_lazily: Notify::new(),
            rounds: watch::Sender::default(),
        }));
        slots.0.unsaved.notify_one();
        Ok(slots)
    }

    /// Creates a slot, which is temporary until [`Lease::persist`].
    pub fn create(&self, name: &SlotName, slot: Slot, user: u32) -> Result<Lease, SlotError> {
        self.check_undamaged(name)?;
        let mut entries = self.0.entries.lock();
        if entries.contains_key(name) {
            return Err(SlotError::Exists(name.to_string()));
        }
        if entries.len() >= Self::LIMIT {
            return Err(SlotError::TooMany(Self::LIMIT));
        }
        let entry = SlotEntry::new(name.clone(), slot, Some(user), None);
        entries.insert(name.clone(), entry.clone());
        let slots = self.clone();
        Ok(Lease { slots, entry })
    }

    pub fn try_acquire(&self, name: &SlotName, user: u32) -> Result<Lease, SlotError> {
        self.check_undamaged(name)?;
        let entries = self.0.entries.lock();
        let entry = entries.get(name).cloned();
        let entry = entry.ok_or_else(|| SlotError::Missing(name.to_string()))?;
        if let Some(other) = entry.live.borrow().user {
            return Err(SlotError::InUse(name.to_string(), other));
        }
        entry.live.send_modify(|live| live.user = Some(user));
        let slots = self.clone();
        Ok(Lease { slots, entry })
    }

    /// Waits until nobody has the slot, or it is gone.
    pub async fn released(&self, name: &SlotName) {
        if let Some(entry) = self.entry(name) {
            entry.wait_for(|live| live.user.is_none()).await;
        }
    }

    pub fn get(&self, name: &SlotName) -> Option<SlotInfo> {
        self.entry(name).map(|entry| entry.listed())
    }

    /// Returns all slots, by name.
    pub fn list(&self) -> Vec<SlotInfo> {
        self.entries().iter().map(|entry| entry.listed()).collect()
    }

    /// Blocks. Returns the error of each slot whose file cannot be read. None of them is listed.
    pub fn damaged(&self) -> Vec<SlotError> {
        let names: Vec<_> = self.0.damaged.lock().keys().cloned().collect();
        let checked = names.iter().map(|name| self.check_undamaged(name));
        checked.filter_map(Result::err).collect()
    }

    /// Returns the least that a standby has flushed. None forks before that if it is promoted.
    pub fn earliest_fork(&self) -> Lsn {
        let standbys = (self.list().into_iter()).filter(|listed| listed.slot.logical.is_none());
        let flushed = standbys.filter_map(|listed| listed.holds);
        flushed.min().unwrap_or(Lsn::MAX)
    }

    /// Blocks. Marks a slot as lost and ends its stream. Its data may be removed afterwards.
    pub fn invalidate(&self, name: &SlotName) -> disk::Result<()> {
        self.entry(name).map_or(Ok(()), |entry| {
            (entry.live).send_modify(|live| live.slot.condition = SlotState::Lost);
            entry.save()
        })
    }

    /// Changes every slot but those that a logical stream is reading.
    pub fn update_idle(&self, change: impl Fn(&SlotName, &mut Slot)) {
        for entry in self.entries() {
            entry.live.send_modify(|live| {
                if !live.slot.is_streaming() {
                    change(&entry.name, &mut live.slot);
                }
            });
        }
        self.0.unsaved.notify_one();
    }

    /// Blocks. Makes these the slots, durably, and drops all others. None may be in use.
    pub fn set_all(&self, wanted: Vec<(SlotName, Slot)>) -> anyhow::Result<()> {
        let user = std::process::id();
        for listed in self.list() {
            if !wanted.iter().any(|(name, _)| *name == listed.name) {
                self.try_acquire(&listed.name, user)?.remove()?;
            }
        }
        for (name, slot) in wanted {
            match self.entry(&name) {
                Some(entry) => entry.live.send_modify(|live| live.slot = slot),
                None => self.create(&name, slot, user)?.persist()?,
            }
        }
        Ok(self.save()?)
    }

    /// Waits until there may be something to save.
    pub async fn unsaved(&self) {
        let lazily = async {
            self.0.unsaved_lazily.notified().await;
            tokio::time::sleep(LAZY_SAVE_DELAY).await;
        };
        tokio::select! {
            () = self.0.unsaved.notified() => {}
            () = lazily => {}
        }
    }

    /// Blocks. Makes every change so far durable. One slot's failure does not hold up the others.
    pub fn save(&self) -> disk::Result<()> {
        let outcomes: Vec<_> = self.entries().iter().map(|entry| entry.save()).collect();
        outcomes.into_iter().collect()
    }

    fn check_undamaged(&self, name: &SlotName) -> Result<(), SlotError> {
        let mut damaged = self.0.damaged.lock();
        let Some(cause) = damaged.get(name).cloned() else {
            return Ok(());
        };
        if self.0.dir.join(name.as_str()).try_exists().unwrap_or(true) {
            return Err(SlotError::Lost(name.to_string(), Loss::Unreadable(cause)));
        }
        damaged.remove(name);
        Ok(())
    }

    fn entry(&self, name: &SlotName) -> Option<Arc<SlotEntry>> {
        self.0.entries.lock().get(name).cloned()
    }

    fn entries(&self) -> Vec<Arc<SlotEntry>> {
        self.0.entries.lock().values().cloned().collect()
    }
}

impl Lease {
    pub fn name(&self) -> &SlotName {
        &self.entry.name
    }

    pub fn slot(&self) -> Slot {
        self.entry.live.borrow().slot.clone()
    }

    /// Changes the slot. The change is saved soon.
    pub fn update<T>(&self, change: impl FnOnce(&mut Slot) -> T) -> T {
        let outcome = self.update_in_memory(change);
        self.slots.0.unsaved.notify_one();
        outcome
    }

    /// Changes the slot of a reader that keeps its own position, and so can spare the syncs.
    pub fn update_lazily(&self, change: impl FnOnce(&mut Slot)) {
        self.update_in_memory(change);
        self.slots.0.unsaved_lazily.notify_one();
    }

    /// Records, for operators, that an error ended the slot's stream at `position`.
    pub fn set_error(&self, position: Lsn, error: String) {
        (self.entry.live).send_modify(|live| live.error = Some((position, error)));
    }

    /// Adds to [`SlotInfo::totals`].
    pub fn count(&self, transactions: u64, bytes: u64) {
        self.entry.live.send_if_modified(|live| {
            live.totals = (live.totals.0 + transactions, live.totals.1 + bytes);
            false
        });
    }

    /// Forgets an error that a stream at `position` has left behind.
    pub fn clear_error(&self, position: Lsn) {
        self.entry.live.send_if_modified(|live| {
            live.error.take_if(|(at, _)| *at < position);
            false
        });
    }

    /// Changes the slot in a way that need not be saved before the lease ends.
    pub fn update_in_memory<T>(&self, change: impl FnOnce(&mut Slot) -> T) -> T {
        let mut outcome = None;
        self.entry.live.send_if_modified(|live| {
            outcome = Some(change(&mut live.slot));
            false
        });
        outcome.expect("the closure has run")
    }

    /// Waits until the slot can no longer be read, and returns why. Cancel-safe.
    pub async fn stopped(&self) -> SlotError {
        loop {
            if let Err(error) = self.slot().check(self.name()) {
                return error;
            }
            let invalid = |live: &Live| live.slot.condition != SlotState::Sound;
            self.entry.wait_for(invalid).await;
        }
    }

    /// Blocks. Makes a new slot durable.
    pub fn persist(&self) -> disk::Result<()> {
        let (mut file, slot) = (self.entry.file.lock(), self.slot());
        *file = Some(SlotFile::create(self.path(), slot.clone())?);
        self.entry.live.send_modify(|live| live.saved = Some(slot));
        Ok(())
    }

    /// Blocks. Makes every change so far durable.
    pub fn save(&self) -> disk::Result<()> {
        self.entry.save()
    }

    /// Blocks. Removes the slot's file, so that the slot ends with this lease.
    pub fn remove(&self) -> disk::Result<()> {
        let mut file = self.entry.file.lock();
        if file.is_some() {
            disk::remove(&self.path())?;
            disk::sync_dir(&self.slots.0.dir)?;
            *file = None;
            self.entry.live.send_modify(|live| live.saved = None);
        }
        Ok(())
    }

    fn path(&self) -> PathBuf {
        self.slots.0.dir.join(self.name().as_str())
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut entries = self.slots.0.entries.lock();
        self.entry.live.send_modify(|live| {
            live.user = None;
            live.slot.set_streaming(false);
            if live.saved.is_none() {
                entries.remove(&self.entry.name);
            }
        });
        self.slots.0.unsaved.notify_one();
    }
}

impl SlotEntry {
    fn new(name: SlotName, slot: Slot, user: Option<u32>, file: Option<SlotFile>) -> Arc<Self> {
        let saved = file.as_ref().map(|file| file.saved().clone());
        Arc::new(Self {
            name,
            live: watch::Sender::new(Live {
                slot,
                user,
                saved,
                error: None,
                totals: (0, 0),
            }),
            file: Mutex::new(file),
        })
    }

    fn listed(&self) -> SlotInfo {
        let live = self.live.borrow();
        let copies = std::iter::once(&live.slot).chain(&live.saved);
        let holding = copies.filter(|slot| slot.condition != SlotState::Lost);
        SlotInfo {
            name: self.name.clone(),
            slot: live.slot.clone(),
            temporary: live.saved.is_none(),
            user: live.user,
            error: live.error.as_ref().map(|(_, error)| error.clone()),
            totals: live.totals,
            holds: holding.filter_map(Slot::reserved).min(),
        }
    }

    fn save(&self) -> disk::Result<()> {
        if let Some(file) = &mut *self.file.lock() {
            let slot = self.live.borrow().slot.clone();
            file.save(slot)?;
            self.live.send_if_modified(|live| {
                live.saved = Some(file.saved().clone());
                false
            });
        }
        Ok(())
    }

    async fn wait_for(&self, condition: impl FnMut(&Live) -> bool) {
        // The sender is a field of `self`, so the channel cannot close.
        let _ = self.live.subscribe().wait_for(condition).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wal::Oid;

    fn open(dir: &Path) -> Slots {
        Slots::open(dir, Timeline(1), Lsn(900)).unwrap()
    }

    fn create(slots: &Slots, name: &str) -> Lease {
        let slot = Slot::logical(Timeline(1), Lsn(100), Oid(5), "pgoutput".into());
        slots.create(&name.parse().unwrap(), slot, 1).unwrap()
    }

    #[test]
    fn a_slot_holds_what_a_restart_would_need() {
        let dir = tempfile::tempdir().unwrap();
        let slots = open(dir.path());
        let (durable, _temporary) = (create(&slots, "audit"), create(&slots, "scratch"));
        durable.persist().unwrap();
        let holds = |slots: &Slots| slots.list().iter().map(|s| s.holds).collect::<Vec<_>>();

        durable.update(|slot| slot.confirm(Lsn(200), Lsn(200)));
        assert_eq!(holds(&slots), [Some(Lsn(100)); 2]);
        assert_eq!(holds(&open(dir.path())), [Some(Lsn(100))]);
        slots.save().unwrap();
        assert_eq!(holds(&slots)[0], Some(Lsn(200)));
        assert_eq!(holds(&open(dir.path())), [Some(Lsn(200))]);
        slots.invalidate(durable.name()).unwrap();
        assert_eq!(holds(&open(dir.path())), [None]);
        durable.remove().unwrap();
        assert_eq!(holds(&open(dir.path())), []);
    }

    #[test]
    fn what_a_stream_sent_is_known_after_a_stop_and_assumed_after_a_crash() {
        let dir = tempfile::tempdir().unwrap();
        let slots = open(dir.path());
        let leases = ["crashed", "stopped"].map(|name| create(&slots, name));
        for lease in &leases {
            lease.persist().unwrap();
            lease.update_in_memory(|slot| slot.set_streaming(true));
            lease.save().unwrap();
            lease.update_in_memory(|slot| slot.send(Lsn(150), Lsn(150)));
        }
        let [_crashed, stopped] = leases;
        drop(stopped);
        slots.save().unwrap();

        let fork = Lsn(200);
        let slots = open(dir.path());
        slots.update_idle(|_, slot| slot.follow(Timeline(2), fork, Some(Lsn(250))));
        let conditions = slots.list().into_iter().map(|it| it.slot.condition);
        assert!(conditions.eq([SlotState::SawOrphans { fork }, SlotState::Sound]));
    }
}
