//! Everything that waltee keeps on disk.

mod ancestry;
mod archive;
mod block;
mod checkpoints;
mod data_dir;
pub mod disk;
pub mod entry;
mod log;
mod metadata;
mod pairing;
mod replacement;
mod slot;
mod spill;
mod spool;
pub mod stored;
mod sync_ahead;
mod toast;

pub use ancestry::Ancestry;
pub use archive::Archive;
pub use checkpoints::{Checkpoints, anchor};
pub use data_dir::{DataDir, SourceDir};
pub use log::{
    Bypass, ChangeLog, Cursor, CursorError, Entry, Extras, Failover, LogHead, LogRead, LogStatus,
    LogWriter, Output, Recipient, RetiredFile, TimelineCursor,
};
pub use metadata::{
    Checkpoint, Fork, FormerCluster, LogMark, Owner, PairRole, Pairing, Profile, Spilled,
    ValuePlace, ValueReference,
};
pub use replacement::Staging;
pub use slot::{Lease, Slot, SlotError, SlotInfo, SlotName, SlotState, Slots, SpareRounds};
pub use spill::{Spill, SpillReader, SpillWriter};
pub use spool::{
    Backfill, Follow, Head, Headroom, Progress, ReadError, SnapshotTaker, Space, Spool,
    SpoolReader, SpoolWriter, Switch, TimelineHistory,
};
pub use toast::ValueReader;
