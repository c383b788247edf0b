//! How the ends learn which slots are the same at both, in one round trip.
//!
//! The edge sends a checksum for each group of slots. For the groups that differ, the centre answers
//! with a checksum for each slot. These depend on the pages alone, so it does not matter where a
//! cache has been, or which end was ahead when the last link was cut.

use serde::{Deserialize, Serialize};

use super::file::{SlotFile, checksum};
use super::stored::{Checksum, Entry};
use crate::edge::codec::Slot;

const GROUP: usize = 64;

/// What the edge has.
#[derive(Default, Serialize, Deserialize)]
pub struct Summary {
    /// How many slots it may use, which is none if it keeps no cache.
    pub slots: u32,
    groups: Vec<Checksum>,
}

/// What the centre has, where that differs.
#[derive(Default, Serialize, Deserialize)]
pub struct Holdings {
    /// How many of the edge's slots it will keep.
    pub slots: u32,
    /// The number of each group in order, and its checksums but for empty slots at its end.
    differences: Vec<(u32, Vec<Checksum>)>,
}

impl Summary {
    /// Sums up the `used` slots of `file`.
    pub fn of(file: &SlotFile, slots: u32, used: u32) -> Self {
        let groups = 0..used.div_ceil(GROUP as u32);
        let groups = groups.map(|group| checksum(checksums(file, group).as_flattened()));
        Self {
            slots,
            groups: groups.collect(),
        }
    }

    /// Returns a number of slots beyond which the edge has nothing.
    pub fn used(&self) -> u32 {
        (self.groups.len() * GROUP).try_into().unwrap_or(u32::MAX)
    }

    /// Answers for a centre that has `file`, and room for so many `slots`.
    pub fn answer(&self, file: &SlotFile, slots: u32) -> Holdings {
        let groups = (0..slots.div_ceil(GROUP as u32)).zip(&self.groups);
        let differences = groups.filter_map(|(group, theirs)| {
            let mut ours = checksums(file, group).to_vec();
            let differs = checksum(ours.as_flattened()) != *theirs;
            while ours.pop_if(|it| *it == Checksum::default()).is_some() {}
            differs.then_some((group, ours))
        });
        Holdings {
            slots,
            differences: differences.collect(),
        }
    }
}

impl Holdings {
    /// Returns the entry of each of the edge's `used` slots, if the centre has the same page there.
    pub fn compare(&self, file: &SlotFile, used: u32) -> impl Iterator<Item = Option<Entry>> {
        let mut differences = self.differences.iter().peekable();
        let groups = (0..used.div_ceil(GROUP as u32)).flat_map(move |group| {
            let theirs = differences.next_if(|it| it.0 == group).map(|it| &it.1);
            let ours = entries(file, group).into_iter().enumerate();
            ours.map(move |(at, entry)| {
                let same = theirs.is_none_or(|theirs| theirs.get(at) == Some(&entry.checksum));
                (same && entry.checksum != Checksum::default()).then_some(entry)
            })
        });
        groups.take(used as usize)
    }
}

fn entries(file: &SlotFile, group: u32) -> [Entry; GROUP] {
    file.entries(Slot(group * GROUP as u32))
}

fn checksums(file: &SlotFile, group: u32) -> [Checksum; GROUP] {
    entries(file, group).map(|entry| entry.checksum)
}
