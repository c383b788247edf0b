//! Events that can be made only when their transaction ends.
//!
//! Below `wal_level=logical` a subtransaction does not say whose it is, so nothing but the record
//! that ends a transaction tells which open DDL it saw. A row that depends on such DDL is kept as
//! raw tuples, and DDL as its effects. At the commit each is judged by the catalog as of its own
//! LSN, with the DDL of the xids that the commit lists. A delete whose TOAST chunks come after a
//! change to the catalog, or never, takes the same way at any level, as does a large object.

use std::ops::RangeInclusive;

use rustc_hash::FxHashMap;

use super::large_objects::LargeObjectEdit;
use super::plans::Validity;
use super::render::ToastChunks;
use crate::catalog::Effect;
use crate::datum::ToastPointer;
use crate::store::entry::Stamp;
use crate::wal::headers::SizeOfHeapHeader;
use crate::wal::{LoggedTuple, Lsn, Oid, RelFile, Xid};

pub enum Deferred {
    Row(DeferredRow),
    /// An edit of a database's catalog.
    Edit {
        database: Oid,
        effect: Option<Effect>,
    },
    /// A rewrite has computed a row of the table.
    Recomputed {
        database: Oid,
        table: Oid,
    },
    /// An `AccessExclusiveLock` was taken.
    Lock {
        table: Oid,
    },
    /// The table got a new or an emptied file.
    Truncate {
        database: Oid,
        table: Oid,
    },
    LargeObject(LargeObjectEdit),
}

pub struct DeferredRow {
    pub file: RelFile,
    /// Rows with the same validity have the same plan.
    pub validity: Validity,
    pub op: RowOp,
    /// Each tuple from its `xl_heap_header` on. It is empty if there is none, or its page is missing.
    pub old: Vec<u8>,
    pub new: Vec<u8>,
    pub chunks: ToastChunks,
}

#[derive(Clone, Copy)]
pub enum RowOp {
    Insert,
    Update,
    Delete,
}

/// A delete whose row was read from its page, and that waits for the TOAST chunks of its values,
/// which `heap_delete` deletes after the row.
pub struct PendingDelete {
    pub file: RelFile,
    pub stamp: Stamp,
    pub header: [u8; SizeOfHeapHeader],
    pub body: Vec<u8>,
    /// The validity of plans at the delete. It is not known after a restart.
    pub validity: Option<Validity>,
    /// The values that it waits for, once they have been looked up.
    pub awaited: Option<Vec<ToastPointer>>,
}

impl PendingDelete {
    pub fn new(file: RelFile, stamp: Stamp, tuple: LoggedTuple, validity: Validity) -> Self {
        let (header, body) = (*tuple.header, tuple.body.to_vec());
        Self {
            file,
            stamp,
            header,
            body,
            validity: Some(validity),
            awaited: None,
        }
    }

    pub fn tuple(&self) -> LoggedTuple<'_> {
        LoggedTuple {
            header: &self.header,
            body: &self.body,
        }
    }

    #[cold]
    pub fn defer(self, chunks: ToastChunks, out: &mut Vec<u8>) {
        let row = DeferredRow {
            file: self.file,
            // No other row has its position for a validity.
            validity: self.validity.unwrap_or((u64::MAX, self.stamp.lsn.0)),
            op: RowOp::Delete,
            old: self.tuple().to_vec(),
            new: Vec::new(),
            chunks,
        };
        Deferred::Row(row).write(self.stamp, out);
    }
}

/// The transactions that have deferred events, each with the LSNs of its first and its last.
#[derive(Default)]
pub struct Deferring {
    pub spans: FxHashMap<Xid, (Lsn, Lsn)>,
}

impl Deferring {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.spans.is_empty()
    }

    pub fn add(&mut self, top: Xid, lsn: Lsn) {
        let span = self.spans.entry(top).or_insert((lsn, lsn));
        *span = (span.0.min(lsn), span.1.max(lsn));
    }

    #[inline]
    pub fn contains(&self, top: Xid) -> bool {
        !self.is_empty() && self.spans.contains_key(&top)
    }

    /// Gives a subtransaction's span to its top-level transaction.
    pub fn merge_subtransactions(&mut self, top: Xid, xid: Xid) {
        if let Some((first, last)) = self.spans.remove(&xid) {
            self.add(top, first);
            self.add(top, last);
        }
    }

    /// Returns the LSNs as of which the catalog may yet be asked for.
    ///
    /// DDL is compared with the catalog as of the transaction's next event, which need not be a
    /// deferred one. Its tables are locked until then, so the state just after the last serves.
    pub fn needed(&self) -> Vec<RangeInclusive<Lsn>> {
        self.spans
            .values()
            .map(|&(first, last)| first..=last + 1)
            .collect()
    }
}
