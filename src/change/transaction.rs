//! What is known of a transaction as a whole.

use super::context::Context;
use crate::datum::{Encoding, Name};
use crate::wal::{Lsn, Oid, Timestamp, Xid};

/// A transaction, or whatever else [`Outcome`] lists. They are ordered by `lsn`, and delivered whole.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Transaction {
    /// The start of the record that `outcome` tells of.
    pub lsn: Lsn,
    /// The end of that record. A consumer that confirms this never sees the transaction again.
    pub end_lsn: Lsn,
    /// The start of the transaction's first record.
    pub first_lsn: Lsn,
    pub xid: Xid,
    /// When it happened: at the origin, if the transaction has one that gave a time.
    pub time: Timestamp,
    pub database: Database,
    pub origin: Option<Origin>,
    /// The context of the entry at hand: the last that the transaction has given, or before any, its first.
    pub context: Option<Context>,
    pub outcome: Outcome,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    Commit,
    /// `PREPARE TRANSACTION`, with the changes. Only two-phase consumers read it.
    Prepare(Prepared),
    /// `COMMIT PREPARED`, with the changes once more, for consumers that did not read the prepare.
    CommitPrepared(Prepared),
    RollbackPrepared(Prepared),
    /// No transaction: one message that was written as non-transactional.
    Message,
    /// The WAL from `lsn` on lacks what decoding needs, for the reason given. It concerns every
    /// database, and no consumer may pass it unawares.
    Gap(String),
}

impl Transaction {
    /// Returns when it ended by the source's own clock, whatever its origin says.
    #[inline]
    pub fn local_time(&self) -> Timestamp {
        (self.origin.as_ref().and_then(|it| it.local_time)).unwrap_or(self.time)
    }

    /// Returns a gap, which is of no database.
    pub fn gap(lsn: Lsn, end_lsn: Lsn, cause: String) -> Self {
        Self {
            lsn,
            end_lsn,
            first_lsn: lsn,
            xid: Xid::INVALID,
            time: Timestamp::default(),
            database: Database {
                oid: Oid::INVALID,
                name: Name::default(),
                encoding: Encoding::SQL_ASCII,
                bytewise_collation: true,
            },
            origin: None,
            context: None,
            outcome: Outcome::Gap(cause),
        }
    }
}

/// The `PREPARE TRANSACTION` of a two-phase transaction.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Prepared {
    pub gid: Name,
    /// Zero, like the two fields after it, if the prepare came before waltee's first record.
    pub lsn: Lsn,
    pub end_lsn: Lsn,
    pub time: Timestamp,
}

/// A database, as of the transaction.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Database {
    pub oid: Oid,
    pub name: Name,
    pub encoding: Encoding,
    /// Whether its default collation orders text by bytes, as `C` does.
    pub bytewise_collation: bool,
}

/// The replication origin of the session that ended the transaction.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Origin {
    pub id: u16,
    pub name: Option<Name>,
    /// The transaction's position at the origin, or zero.
    pub lsn: Lsn,
    /// When it ended at the source itself. Version 1 of the log does not tell.
    pub local_time: Option<Timestamp>,
}
