//! Deciding whether a failover has undone what a reader of the change log was given.

use super::ChangeLog;
use crate::store::Spool;
use crate::wal::{Lsn, Oid, Timeline};

/// What the failovers since one timeline have undone in one database.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Failover {
    /// Where the WAL of that timeline stops being the source's.
    pub fork: Lsn,
    /// The database's first transaction that had been decoded from the WAL after the fork.
    pub first_orphan: Option<Lsn>,
}

impl Failover {
    /// Returns `None` if the source is still on `timeline`. The orphans are known only once the
    /// log's head has reached the new timeline.
    pub fn since(
        timeline: Timeline,
        database: Oid,
        spool: &Spool,
        log: &ChangeLog,
    ) -> Option<Self> {
        let fork = spool.fork_from(timeline)?;
        let first_orphan = (log.forks().iter().filter(|it| it.timeline > timeline))
            .flat_map(|it| &it.orphans)
            .filter(|orphans| orphans.database == database)
            .filter_map(|orphans| Some(orphans.first.first()?.0))
            .min();
        Some(Self { fork, first_orphan })
    }

    /// Whether the transaction that the old timeline had at `lsn` is an orphan.
    pub fn undid(self, lsn: Lsn) -> bool {
        lsn >= self.fork
    }

    /// Whether a reader that was given every transaction before `position` has an orphan.
    pub fn undid_any_before(self, position: Lsn) -> bool {
        self.first_orphan.is_some_and(|lsn| lsn < position)
    }
}
