//! What a slot's file stores, field by field in order. A change here changes the file's format.

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::state::{Abandoned, Logical, Slot, SlotState};
use crate::wal::{Lsn, Oid, Timeline};

#[derive(Serialize, Deserialize)]
struct StoredSlot {
    position: u64,
    timeline: u32,
    condition: StoredCondition,
    logical: Option<StoredLogical>,
}

#[derive(Serialize, Deserialize)]
enum StoredCondition {
    Sound,
    Lost,
    SawOrphans { fork: u64 },
}

#[derive(Serialize, Deserialize)]
struct StoredLogical {
    database: u32,
    plugin: String,
    two_phase: Option<u64>,
    failover: bool,
    delivered: u64,
    announced: u64,
    streaming: bool,
    /// Its `fork`, `end` and `stale`.
    abandoned: Option<[u64; 3]>,
}

impl Serialize for Slot {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let stored = StoredSlot {
            position: self.position.0,
            timeline: self.timeline.0,
            condition: match self.condition {
                SlotState::Sound => StoredCondition::Sound,
                SlotState::Lost => StoredCondition::Lost,
                SlotState::SawOrphans { fork } => StoredCondition::SawOrphans { fork: fork.0 },
            },
            logical: self.logical.as_ref().map(|it| StoredLogical {
                database: it.database.0,
                plugin: it.plugin.clone(),
                two_phase: it.two_phase.map(|from| from.0),
                failover: it.failover,
                delivered: it.delivered.0,
                announced: it.announced.0,
                streaming: it.streaming,
                abandoned: it.abandoned.map(|it| [it.fork.0, it.end.0, it.stale.0]),
            }),
        };
        stored.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Slot {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let stored = StoredSlot::deserialize(deserializer)?;
        let abandoned = |[fork, end, stale]: [Lsn; 3]| Abandoned { fork, end, stale };
        Ok(Self {
            position: Lsn(stored.position),
            timeline: Timeline(stored.timeline),
            condition: match stored.condition {
                StoredCondition::Sound => SlotState::Sound,
                StoredCondition::Lost => SlotState::Lost,
                StoredCondition::SawOrphans { fork } => SlotState::SawOrphans { fork: Lsn(fork) },
            },
            logical: stored.logical.map(|it| Logical {
                database: Oid(it.database),
                plugin: it.plugin,
                two_phase: it.two_phase.map(Lsn),
                failover: it.failover,
                delivered: Lsn(it.delivered),
                announced: Lsn(it.announced),
                streaming: it.streaming,
                abandoned: it.abandoned.map(|it| abandoned(it.map(Lsn))),
            }),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slot_is_stored_as_the_first_release_stored_it() {
        let mut slot = Slot::logical(Timeline(1), Lsn(10), Oid(5), "p".into());
        slot.send(Lsn(30), Lsn(40));
        slot.follow(Timeline(2), Lsn(20), Some(Lsn(25)));
        let bytes = [10, 2, 2, 20, 1, 5, 1, b'p', 0, 0, 20, 20, 0, 1, 20, 40, 10];
        assert_eq!(postcard::to_allocvec(&slot).unwrap(), bytes);
        assert_eq!(postcard::from_bytes::<Slot>(&bytes).unwrap(), slot);
    }
}
