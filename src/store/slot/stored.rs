//! What a slot's file stores, field by field in order. A change here changes the file's format.

use super::state;
use crate::store::disk::Format;
use crate::stored::{pin, stored};
use crate::wal::{Lsn, Oid, Timeline};

pub const SLOT: Format = Format::new("slot", 1);

stored! {
    struct Slot for state::Slot {
        position: Lsn, timeline: Timeline, condition: SlotState, logical: Option<Logical>,
    };
    enum SlotState for state::SlotState { Sound, Lost, SawOrphans { fork: Lsn } };
    struct Logical for state::Logical {
        database: Oid, plugin: String, two_phase: Option<Lsn>, failover: bool, delivered: Lsn,
        announced: Lsn, streaming: bool, abandoned: Option<Abandoned>,
    };
    struct Abandoned for state::Abandoned { fork: Lsn, end: Lsn, stale: Lsn };
}

pin!(slot: SLOT, SlotState, Slot);

#[cfg(test)]
mod tests {
    use super::*;
    use crate::stored::Stores;

    #[test]
    fn a_slot_is_stored_as_the_first_release_stored_it() {
        let mut slot = state::Slot::logical(Timeline(1), Lsn(10), Oid(5), "p".into());
        slot.send(Lsn(30), Lsn(40));
        slot.follow(Timeline(2), Lsn(20), Some(Lsn(25)));
        let bytes = [10, 2, 2, 20, 1, 5, 1, b'p', 0, 0, 20, 20, 0, 1, 20, 40, 10];
        assert_eq!(postcard::to_allocvec(&Slot::of(&slot)).unwrap(), bytes);
        assert_eq!(
            postcard::from_bytes::<Slot>(&bytes).unwrap().load(),
            Some(slot)
        );
    }
}
