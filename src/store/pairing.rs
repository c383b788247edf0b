//! The file `pairing`, which a source has once it has had a spare or has been one.

use std::path::PathBuf;

use super::data_dir::SourceDir;
use super::disk;
use super::metadata::{Owner, Pairing};
use super::stored::{self, PAIRING};
use crate::stored::Stores;

/// With this much of a slot's name, the name of an owner's slot has at most 63 bytes.
const LONGEST_STEM: usize = 36;

impl Pairing {
    pub fn load(dir: &SourceDir) -> disk::Result<Option<Self>> {
        PAIRING.load_as::<stored::Pairing, _>(&dir.pairing())
    }

    pub fn save(&self, dir: &SourceDir) -> disk::Result<()> {
        PAIRING.save(&dir.pairing(), &stored::Pairing::of(self))
    }

    /// Returns whether there is another waltee, so that the primary must name the owner.
    pub fn is_paired(&self) -> bool {
        self.owner.generation > 0 || self.spare.is_some()
    }
}

impl SourceDir {
    pub fn pairing(&self) -> PathBuf {
        self.path().join(PAIRING.name)
    }
}

impl Owner {
    /// Returns the name of the slot that stands for this owner of `slot` on the primary.
    pub fn slot_name(self, slot: &str) -> String {
        format!("{}{}_{:08x}", prefix(slot), self.generation, self.id)
    }

    /// Undoes [`Self::slot_name`].
    pub fn of_slot_name(name: &str, slot: &str) -> Option<Self> {
        let (generation, id) = name.strip_prefix(&prefix(slot))?.split_once('_')?;
        let owner = Self {
            generation: generation.parse().ok()?,
            id: u32::from_str_radix(id, 16).ok()?,
        };
        (owner.slot_name(slot) == name).then_some(owner)
    }
}

fn prefix(slot: &str) -> String {
    format!("{slot:.LONGEST_STEM$}_owner_")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::SlotName;

    #[test]
    fn an_owner_is_known_by_its_slot_and_by_no_other() {
        let (generation, id) = (u32::MAX, 0xabc);
        let (owner, long) = (Owner { generation, id }, "w".repeat(SlotName::LONGEST));
        let name = owner.slot_name(&long);
        assert!(name.parse::<SlotName>().is_ok(), "{name}");
        assert_eq!(Owner::of_slot_name(&name, &long), Some(owner));
        for other in ["waltee", "waltee_owner_1_abc", "dane_owner_1_00000abc"] {
            assert_eq!(Owner::of_slot_name(other, "waltee"), None, "{other}");
        }
    }
}
