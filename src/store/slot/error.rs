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
    #[error("replication slot \"{0}\" {1}")]
    Lost(String, Loss),
    #[error(
        "replication slot \"{0}\" was sent transactions after {1} that a failover has undone; repair the consumer's data, then run: waltee slot resume {0}"
    )]
    SawOrphans(String, Lsn),
}

/// How a slot came to have no position to go on from.
#[derive(Debug, thiserror::Error)]
pub enum Loss {
    #[error(
        "lost its place at {0}, because it fell further behind than max_size allows; drop it, create it again and take a new copy"
    )]
    Behind(Lsn),
    #[error(
        "cannot be used, since {0}; restore that file and restart waltee, or remove it, which drops the slot at once"
    )]
    Unreadable(String),
}
