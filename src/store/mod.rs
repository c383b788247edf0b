//! Everything that waltee keeps on disk.

mod data_dir;
pub mod disk;
mod spool;

pub use data_dir::{DataDir, Profile, SourceDir};
pub use spool::{
    Backfill, Follow, Head, History, ReadError, Spool, SpoolReader, SpoolWriter, Switch,
};
