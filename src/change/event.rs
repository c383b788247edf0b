//! What happens inside a transaction.

use std::sync::Arc;

use super::{LargeObjectEvent, Row, SchemaEvent, Table};
use crate::wal::{Lsn, Xid};

#[derive(Clone, Copy, Debug)]
pub struct Event<'a> {
    /// The position that native decoding reports: the start of the record, but for a message
    /// its end. The rows of one `COPY` record share it.
    pub lsn: Lsn,
    /// The transaction or subtransaction that wrote it.
    pub xid: Xid,
    /// The replication origin that its session had set, or zero.
    pub origin: u16,
    /// Whether it is the delete with which an `UPDATE` takes a row out of a partition. The insert into
    /// another follows. Version 1 of the log does not tell.
    pub moves: bool,
    pub change: Change<'a>,
}

/// A reader hands out the same `Arc` for as long as a table's definition stands, so
/// `Arc::ptr_eq` is a quick test for "unchanged". Two different ones may still be equal.
#[derive(Clone, Copy, Debug)]
pub enum Change<'a> {
    Insert {
        table: &'a Arc<Table>,
        new: Row<'a>,
    },
    /// The WAL holds `old` if the key changed or is out of line, or the identity is `FULL`.
    Update {
        table: &'a Arc<Table>,
        old: Option<OldRow<'a>>,
        new: Row<'a>,
    },
    /// The WAL holds `old` if the table has a replica identity.
    Delete {
        table: &'a Arc<Table>,
        old: Option<OldRow<'a>>,
    },
    Truncate {
        tables: &'a [Arc<Table>],
        cascade: bool,
        restart_identity: bool,
    },
    /// From `pg_logical_emit_message`.
    Message {
        prefix: &'a [u8],
        content: &'a [u8],
    },
    Schema(&'a SchemaEvent),
    LargeObject(&'a LargeObjectEvent),
    /// A change that could not be decoded. It stops the consumers that need `table`, and all
    /// consumers of the database if even the table is not known.
    Fault {
        table: Option<&'a Arc<Table>>,
        cause: &'a str,
    },
}

/// A row as it was before an `UPDATE` or `DELETE`.
#[derive(Clone, Copy, Debug)]
pub enum OldRow<'a> {
    /// Only the replica identity's columns. The others read as NULL.
    Key(Row<'a>),
    Whole(Row<'a>),
}

impl Event<'_> {
    /// Whether it is the insert that follows a delete which [`Self::moves`] a row out of `from`, in
    /// the subtransaction `xid`.
    pub fn completes_move(&self, xid: Xid, from: &Table) -> bool {
        matches!(self.change, Change::Insert { table, .. }
            if self.xid == xid && table.oid != from.oid && table.root().oid == from.root().oid)
    }
}

impl<'a> OldRow<'a> {
    pub fn row(self) -> Row<'a> {
        *self.as_row()
    }

    pub fn as_row(&self) -> &Row<'a> {
        match self {
            Self::Key(row) | Self::Whole(row) => row,
        }
    }
}
