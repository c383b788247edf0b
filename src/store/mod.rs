//! Everything that waltee keeps on disk.

mod data_dir;
pub mod disk;
mod slot;
mod spool;

pub use data_dir::{DataDir, Profile, SourceDir};
pub use slot::{Condition, Lease, Listed, Slot, SlotName, Slots};
pub use spool::{
    Backfill, Follow, Head, History, ReadError, Spool, SpoolReader, SpoolWriter, Switch,
};
