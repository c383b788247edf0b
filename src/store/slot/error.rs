//! Why a slot cannot be named, created, taken or read.

use crate::wal::Lsn;

const NAME_RULE: &str = "use 1 to 63 lower-case letters, digits and underscores";

#[derive(Debug, thiserror::Error)]
pub enum SlotError {
    #[error("replication slot name {0:?} {1}; {NAME_RULE}")]
    InvalidName(String, &'static str),
    #[error("replication slot name {0:?} is too long; {NAME_RULE}")]
    NameTooLong(String),
    #[error("replication slot \"{0}\" already exists")]
    Exists(String),
    #[error("all {0} replication slots are in use; drop one")]
    TooMany(usize),
    #[error("replication slot \"{0}\" does not exist")]
    Missing(String),
    #[error("replication slot \"{0}\" is active for PID {1}")]
    InUse(String, u32),
    #[error(
        "replication slot \"{0}\" lost its place at {1}, because it fell further behind than max_size allows; drop it, create it again and take a new copy"
    )]
    Lost(String, Lsn),
    #[error(
        "replication slot \"{0}\" was sent transactions after {1} that a failover has undone; repair the consumer's data, then run: waltee slot resume {0}"
    )]
    SawOrphans(String, Lsn),
}
