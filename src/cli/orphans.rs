//! What `waltee replay` and `topoff` share: the transactions that a failover lost.

use std::path::Path;

use anyhow::Result;

use crate::source::Unsent;
use crate::store::{ChangeLog, Fork};

/// Calls `read` with a log of the fork's orphans, and of what follows them in the failed primary's `wal`.
pub fn with_lost<T>(
    fork: &Fork,
    wal: Option<&Path>,
    read: impl FnOnce(ChangeLog) -> Result<T>,
) -> Result<T> {
    let Some(wal) = wal else {
        return read(fork.log()?);
    };
    let unsent = Unsent::decode(fork, wal)?;
    eprintln!(
        "waltee: timeline {} forked at {}; waltee had the old one up to {}, and {} has it up to {}",
        fork.timeline,
        fork.at,
        unsent.received,
        wal.display(),
        unsent.end
    );
    read(unsent.log.clone())
}
