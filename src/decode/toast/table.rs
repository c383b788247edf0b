//! Where the store has the values of one TOAST table.

use rustc_hash::FxHashMap;

use crate::store::ValuePlace;
use crate::wal::Oid;
use crate::wal::headers::{BlockNumber, OffsetNumber};

/// An `ItemPointerData`.
pub type Tid = (BlockNumber, OffsetNumber);

/// The WAL names a chunk that is deleted or pruned only by its TID. A value's chunks live and die
/// together, so each value is known by the TID of one of them.
#[derive(Default)]
pub struct ToastTable {
    values: FxHashMap<Oid, (ValuePlace, Tid)>,
    by_tid: FxHashMap<Tid, Oid>,
    pub fill: FillState,
}

/// Whether the table has been read from a server's files.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum FillState {
    /// The WAL has had every value that was asked for.
    #[default]
    Unneeded,
    Wanted,
    Done,
}

/// The methods that take a value out return the disk space that this frees.
impl ToastTable {
    pub fn len(&self) -> usize {
        self.values.len()
    }

    pub fn size(&self) -> u64 {
        self.values.values().map(|it| it.0.size_on_disk()).sum()
    }

    pub fn want_filled(&mut self) {
        if self.fill == FillState::Unneeded {
            self.fill = FillState::Wanted;
        }
    }

    pub fn get(&self, id: Oid) -> Option<ValuePlace> {
        self.values.get(&id).map(|it| it.0)
    }

    pub fn value_at(&self, tid: Tid) -> Option<Oid> {
        self.by_tid.get(&tid).copied()
    }

    pub fn iter(&self) -> impl Iterator<Item = (Oid, ValuePlace, Tid)> {
        (self.values.iter()).map(|(&id, &(place, tid))| (id, place, tid))
    }

    pub fn set_place(&mut self, id: Oid, place: ValuePlace) {
        self.values.entry(id).and_modify(|it| it.0 = place);
    }

    /// Adds a value in place of any that had its OID or its TID, and so is dead.
    pub fn insert(&mut self, id: Oid, place: ValuePlace, tid: Tid) -> u64 {
        let freed = self.remove(id) + self.remove_at(tid);
        self.values.insert(id, (place, tid));
        self.by_tid.insert(tid, id);
        freed
    }

    pub fn remove(&mut self, id: Oid) -> u64 {
        self.values.remove(&id).map_or(0, |(place, tid)| {
            self.by_tid.remove(&tid);
            place.size_on_disk()
        })
    }

    pub fn remove_at(&mut self, tid: Tid) -> u64 {
        self.value_at(tid).map_or(0, |id| self.remove(id))
    }
}

#[test]
fn a_value_replaces_the_dead_ones_that_had_its_oid_or_its_tid() {
    let place = |offset| ValuePlace {
        file: crate::wal::Lsn(1),
        offset,
        size: 100,
    };
    let (mut table, freed) = (ToastTable::default(), place(0).size_on_disk());
    assert_eq!(table.insert(Oid(7), place(0), (0, 1)), 0);
    assert_eq!(table.insert(Oid(7), place(200), (0, 2)), freed);
    // The dead value's chunk is pruned later.
    assert_eq!(table.remove_at((0, 1)), 0);
    assert_eq!(table.get(Oid(7)), Some(place(200)));
    assert_eq!(table.insert(Oid(8), place(400), (0, 2)), freed);
    assert_eq!((table.get(Oid(7)), table.len()), (None, 1));
}
