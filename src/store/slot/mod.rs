//! Replication slots: where each standby and consumer stands.
//!
//! A change takes effect in memory and reaches the disk with the next [`Slots::save`]. Data is
//! trimmed only behind [`Listed::holds`], which is durable, so a slot that a crash sets back
//! still finds what it needs. The methods that say "blocks" do file I/O.

mod error;
mod file;
mod name;
mod state;
mod stored;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, watch};

pub use self::error::SlotError;
use self::file::SlotFile;
pub use self::name::SlotName;
pub use self::state::{Condition, Slot};
use super::disk;
use crate::wal::{Lsn, Timeline};

/// How long a change waits to be saved if nothing hangs on it but retention.
const LEISURE: Duration = Duration::from_secs(2);

/// The slots of one source. Clones share them.
#[derive(Clone)]
pub struct Slots(Arc<Registry>);

/// A slot as [`Slots::list`] found it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Listed {
    pub name: SlotName,
    pub slot: Slot,
    pub temporary: bool,
    /// The process number of the session that has it.
    pub user: Option<u32>,
    /// The position from which data must be kept for it.
    pub holds: Option<Lsn>,
    /// The error that ended a stream, until another gets further. It may quote a row.
    pub error: Option<String>,
}

/// The sole use of a slot. A slot that was never persisted ends with its lease.
pub struct Lease {
    slots: Slots,
    cell: Arc<Cell>,
}

struct Registry {
    dir: PathBuf,
    cells: Mutex<BTreeMap<SlotName, Arc<Cell>>>,
    unsaved: Notify,
    unsaved_at_leisure: Notify,
}

struct Cell {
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
}

impl Slots {
    pub const LIMIT: usize = 1000;

    /// Blocks. `timeline` and `wal_end` say where the spool ends.
    pub fn open(dir: &Path, timeline: Timeline, wal_end: Lsn) -> disk::Result<Self> {
        disk::create_dir(dir)?;
        let mut cells = BTreeMap::new();
        for entry in disk::list(dir)? {
            let path = dir.join(&entry);
            if entry.ends_with(disk::TEMPORARY) {
                disk::remove(&path)?;
            } else if let Ok(name) = entry.parse::<SlotName>() {
                let file = SlotFile::open(path)?;
                let mut slot = file.saved().clone();
                slot.recover(timeline, wal_end);
                cells.insert(name.clone(), Cell::new(name, slot, None, Some(file)));
            }
        }
        let slots = Self(Arc::new(Registry {
            dir: dir.to_owned(),
            cells: Mutex::new(cells),
            unsaved: Notify::new(),
            unsaved_at_leisure: Notify::new(),
        }));
        slots.0.unsaved.notify_one();
        Ok(slots)
    }

    /// A new slot, temporary until [`Lease::persist`].
    pub fn create(&self, name: &SlotName, slot: Slot, user: u32) -> Result<Lease, SlotError> {
        let mut cells = lock(&self.0.cells);
        if cells.contains_key(name) {
            return Err(SlotError::Exists(name.to_string()));
        }
        if cells.len() >= Self::LIMIT {
            return Err(SlotError::TooMany(Self::LIMIT));
        }
        let cell = Cell::new(name.clone(), slot, Some(user), None);
        cells.insert(name.clone(), cell.clone());
        let slots = self.clone();
        Ok(Lease { slots, cell })
    }

    pub fn try_acquire(&self, name: &SlotName, user: u32) -> Result<Lease, SlotError> {
        let cells = lock(&self.0.cells);
        let cell = cells.get(name).cloned();
        let cell = cell.ok_or_else(|| SlotError::Missing(name.to_string()))?;
        if let Some(other) = cell.live.borrow().user {
            return Err(SlotError::InUse(name.to_string(), other));
        }
        cell.live.send_modify(|live| live.user = Some(user));
        let slots = self.clone();
        Ok(Lease { slots, cell })
    }

    /// Waits until nobody has the slot, or it is gone.
    pub async fn released(&self, name: &SlotName) {
        if let Some(cell) = self.cell(name) {
            cell.wait_for(|live| live.user.is_none()).await;
        }
    }

    pub fn get(&self, name: &SlotName) -> Option<Listed> {
        self.cell(name).map(|cell| cell.listed())
    }

    /// All slots, by name.
    pub fn list(&self) -> Vec<Listed> {
        self.cells().iter().map(|cell| cell.listed()).collect()
    }

    /// Blocks. Takes a slot's place away and ends its stream. Its data may be removed afterwards.
    pub fn lose(&self, name: &SlotName) -> disk::Result<()> {
        self.cell(name).map_or(Ok(()), |cell| {
            (cell.live).send_modify(|live| live.slot.condition = Condition::Lost);
            cell.save()
        })
    }

    /// Changes every slot but those that a logical stream is reading.
    pub fn update_resting(&self, change: impl Fn(&SlotName, &mut Slot)) {
        for cell in self.cells() {
            cell.live.send_modify(|live| {
                if !live.slot.is_streaming() {
                    change(&cell.name, &mut live.slot);
                }
            });
        }
        self.0.unsaved.notify_one();
    }

    /// Waits until there may be something to save.
    pub async fn unsaved(&self) {
        let at_leisure = async {
            self.0.unsaved_at_leisure.notified().await;
            tokio::time::sleep(LEISURE).await;
        };
        tokio::select! {
            () = self.0.unsaved.notified() => {}
            () = at_leisure => {}
        }
    }

    /// Blocks. Makes every change so far durable. One slot's failure does not hold up the others.
    pub fn save(&self) -> disk::Result<()> {
        let outcomes: Vec<_> = self.cells().iter().map(|cell| cell.save()).collect();
        outcomes.into_iter().collect()
    }

    fn cell(&self, name: &SlotName) -> Option<Arc<Cell>> {
        lock(&self.0.cells).get(name).cloned()
    }

    fn cells(&self) -> Vec<Arc<Cell>> {
        lock(&self.0.cells).values().cloned().collect()
    }
}

impl Lease {
    pub fn name(&self) -> &SlotName {
        &self.cell.name
    }

    pub fn slot(&self) -> Slot {
        self.cell.live.borrow().slot.clone()
    }

    /// Changes the slot. The change is saved soon.
    pub fn update<T>(&self, change: impl FnOnce(&mut Slot) -> T) -> T {
        let outcome = self.note(change);
        self.slots.0.unsaved.notify_one();
        outcome
    }

    /// Changes the slot of a reader that keeps its own position, and so can spare the syncs.
    pub fn update_at_leisure(&self, change: impl FnOnce(&mut Slot)) {
        self.note(change);
        self.slots.0.unsaved_at_leisure.notify_one();
    }

    /// Notes for operators that an error ended the slot's stream at `position`.
    pub fn fail(&self, position: Lsn, error: String) {
        (self.cell.live).send_modify(|live| live.error = Some((position, error)));
    }

    /// Forgets an error that a stream at `position` has left behind.
    pub fn pass(&self, position: Lsn) {
        self.cell.live.send_if_modified(|live| {
            live.error.take_if(|(at, _)| *at < position);
            false
        });
    }

    /// Changes the slot in a way that need not be saved before the lease ends.
    pub fn note<T>(&self, change: impl FnOnce(&mut Slot) -> T) -> T {
        let mut outcome = None;
        self.cell.live.send_if_modified(|live| {
            outcome = Some(change(&mut live.slot));
            false
        });
        outcome.expect("the closure has run")
    }

    /// Waits until the slot can no longer be read, and says why. Cancel-safe.
    pub async fn stopped(&self) -> SlotError {
        loop {
            if let Err(error) = self.slot().check(self.name()) {
                return error;
            }
            let unsound = |live: &Live| live.slot.condition != Condition::Sound;
            self.cell.wait_for(unsound).await;
        }
    }

    /// Blocks. Makes a new slot durable.
    pub fn persist(&self) -> disk::Result<()> {
        let (mut file, slot) = (lock(&self.cell.file), self.slot());
        *file = Some(SlotFile::create(self.path(), slot.clone())?);
        self.cell.live.send_modify(|live| live.saved = Some(slot));
        Ok(())
    }

    /// Blocks. Makes every change so far durable.
    pub fn save(&self) -> disk::Result<()> {
        self.cell.save()
    }

    /// Blocks. Removes the slot's file, so that the slot ends with this lease.
    pub fn remove(&self) -> disk::Result<()> {
        let mut file = lock(&self.cell.file);
        if file.is_some() {
            disk::remove(&self.path())?;
            disk::sync_dir(&self.slots.0.dir)?;
            *file = None;
            self.cell.live.send_modify(|live| live.saved = None);
        }
        Ok(())
    }

    fn path(&self) -> PathBuf {
        self.slots.0.dir.join(self.name().as_str())
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut cells = lock(&self.slots.0.cells);
        self.cell.live.send_modify(|live| {
            live.user = None;
            live.slot.set_streaming(false);
            if live.saved.is_none() {
                cells.remove(&self.cell.name);
            }
        });
        self.slots.0.unsaved.notify_one();
    }
}

impl Cell {
    fn new(name: SlotName, slot: Slot, user: Option<u32>, file: Option<SlotFile>) -> Arc<Self> {
        let saved = file.as_ref().map(|file| file.saved().clone());
        Arc::new(Self {
            name,
            live: watch::Sender::new(Live {
                slot,
                user,
                saved,
                error: None,
            }),
            file: Mutex::new(file),
        })
    }

    fn listed(&self) -> Listed {
        let live = self.live.borrow();
        let copies = std::iter::once(&live.slot).chain(&live.saved);
        let holding = copies.filter(|slot| slot.condition != Condition::Lost);
        Listed {
            name: self.name.clone(),
            slot: live.slot.clone(),
            temporary: live.saved.is_none(),
            user: live.user,
            error: live.error.as_ref().map(|(_, error)| error.clone()),
            holds: holding.filter_map(Slot::reserved).min(),
        }
    }

    fn save(&self) -> disk::Result<()> {
        if let Some(file) = &mut *lock(&self.file) {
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

/// No panic can leave what these locks guard half changed.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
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
        slots.lose(durable.name()).unwrap();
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
            lease.note(|slot| slot.set_streaming(true));
            lease.save().unwrap();
            lease.note(|slot| slot.send(Lsn(150), Lsn(150)));
        }
        let [_crashed, stopped] = leases;
        drop(stopped);
        slots.save().unwrap();

        let fork = Lsn(200);
        let slots = open(dir.path());
        slots.update_resting(|_, slot| slot.follow(Timeline(2), fork, Some(Lsn(250))));
        let conditions = slots.list().into_iter().map(|it| it.slot.condition);
        assert!(conditions.eq([Condition::SawOrphans { fork }, Condition::Sound]));
    }
}
