//! Reading the change log for as long as the source stays on one timeline.

use tokio::sync::watch;

use super::{ChangeLog, Cursor, CursorError, Entry, Extras};
use crate::store::{Head, Spool};
use crate::wal::{Lsn, Timeline};

/// A cursor that never starts a transaction of another timeline than its own.
pub struct TimelineCursor {
    log: ChangeLog,
    cursor: Cursor,
    timeline: Timeline,
    spool: watch::Receiver<Head>,
    /// Whether the spool was on another timeline when its head was last seen.
    has_switched: bool,
    position: Lsn,
    limit: Lsn,
    in_transaction: bool,
}

/// The outcome of [`TimelineCursor::read`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LogRead {
    /// One entry was read, and more may follow at once.
    More,
    /// Nothing follows until the log's head or the limit moves.
    CaughtUp,
    /// There was a failover. The reader needs a new cursor: see [`super::Failover`].
    Switched,
}

impl TimelineCursor {
    pub fn new(log: &ChangeLog, spool: &Spool, timeline: Timeline, start: Lsn) -> Self {
        let mut spool = spool.watch();
        spool.mark_changed();
        Self {
            log: log.clone(),
            cursor: log.cursor(start),
            timeline,
            spool,
            has_switched: false,
            position: start,
            limit: Lsn::MAX,
            in_transaction: false,
        }
    }

    pub fn with(mut self, extras: Extras) -> Self {
        self.cursor.extras = extras;
        self
    }

    pub fn timeline(&self) -> Timeline {
        self.timeline
    }

    /// The reader has accepted every transaction before this. It moves even when nothing commits.
    pub fn position(&self) -> Lsn {
        self.position
    }

    pub fn is_in_transaction(&self) -> bool {
        self.in_transaction
    }

    pub fn limit(&self) -> Lsn {
        self.limit
    }

    /// Makes the log seem to end at `limit`, which the position must not have passed.
    pub fn set_limit(&mut self, limit: Lsn) {
        // The cursor may have read the start of the transaction that the old limit held back.
        if self.position >= self.limit && limit != self.limit {
            self.cursor = self.log.cursor(self.position).with(self.cursor.extras);
        }
        self.limit = limit;
    }

    /// Passes the next entry, if there is one, to `accept`. It blocks on the disk. After an error
    /// only the position is of use.
    #[inline]
    pub fn read<E: From<CursorError>>(
        &mut self,
        accept: impl FnOnce(Entry) -> Result<(), E>,
    ) -> Result<LogRead, E> {
        // The spool changes timeline before the log can, so whatever was read before this says
        // "no" belongs to the cursor's own timeline.
        let mut switched = || {
            if self.spool.has_changed().unwrap_or(true) {
                self.has_switched = self.spool.borrow_and_update().timeline != self.timeline;
            }
            self.has_switched
        };
        if self.position >= self.limit {
            return Ok(LogRead::CaughtUp);
        }
        let entry = match self.cursor.next() {
            Ok(None) if self.in_transaction => return Ok(LogRead::CaughtUp),
            Ok(None | Some(Entry::Begin(_))) if switched() => return Ok(LogRead::Switched),
            Ok(Some(entry)) => entry,
            Ok(None) => {
                self.position = self.cursor.position().min(self.limit);
                return Ok(LogRead::CaughtUp);
            }
            Err(CursorError::Forked { .. }) => return Ok(LogRead::Switched),
            Err(error) => return Err(error.into()),
        };
        if let Entry::Begin(txn) = entry {
            self.position = self.position.max(txn.lsn).min(self.limit);
            if self.position == self.limit {
                return Ok(LogRead::CaughtUp);
            }
            self.in_transaction = true;
        }
        accept(entry)?;
        if let Entry::End(txn) = entry {
            (self.position, self.in_transaction) = (txn.end_lsn, false);
        }
        Ok(LogRead::More)
    }
}
