//! How the old cluster ended, as the last of its WAL tells.

use std::collections::VecDeque;
use std::ops::ControlFlow;

use anyhow::{Result, anyhow};

use crate::store::{Follow, Spool};
use crate::wal::headers::{BlockNumber, OffsetNumber};
use crate::wal::{Action, CheckpointRecord, HeapOp, HeapRecord, Lsn, Oid, Reader, Record, RelFile};

/// How many of the pages that were last written to are looked for in the new cluster.
const WITNESSES: usize = 8;
pub const OLD_WAL_REMEDY: &str =
    "copy the old cluster's pg_wal to this machine, and name that directory with --old-wal";

pub struct OldEnd {
    /// The end of the last record.
    pub position: Lsn,
    /// That record.
    pub shutdown: CheckpointRecord,
    pub witnesses: VecDeque<Witness>,
}

/// A page of a table, with the last change to its rows. `pg_upgrade` leaves such a page as it is.
pub struct Witness {
    pub file: RelFile,
    pub blkno: BlockNumber,
    /// The end of that change's record.
    pub lsn: Lsn,
    /// The place and the values of the tuple that it inserted, if the WAL has them.
    pub inserted: Option<(OffsetNumber, Vec<u8>)>,
}

impl OldEnd {
    /// Blocks. Fails unless the spool ends with a clean shutdown.
    pub fn read(spool: &Spool) -> Result<Self> {
        let (cluster, head) = (spool.cluster(), spool.head());
        let size = cluster.segment_size;
        let from =
            (size.floor(Lsn(head.written.0.saturating_sub(size.bytes())))).max(spool.start());
        let (mut last, mut witnesses) = (None, VecDeque::new());
        let note = |record: &Record| {
            last = None;
            if !record.is_relevant() {
                return Ok(ControlFlow::Continue(()));
            }
            let body = record.body(cluster.major)?;
            if let Action::Checkpoint(it) = Action::parse(record, &body, cluster.major)? {
                last = it.shutdown.then_some((record.end, it));
            }
            let rows = HeapRecord::parse(record, &body, cluster.major)?;
            if let Some(rows) = rows.filter(|it| it.file.rel_number >= Oid::FIRST_USER) {
                witnesses.retain(|it: &Witness| (it.file, it.blkno) != (rows.file, rows.blkno));
                witnesses.truncate(WITNESSES - 1);
                witnesses.push_front(Witness::of(&rows, record.end));
            }
            Ok(ControlFlow::Continue(()))
        };
        let wal = spool.reader(head.timeline, from, Follow::Written);
        wal.scan(Reader::at_page(cluster, from), head.written, note)?;
        let (position, shutdown) = last.ok_or_else(|| {
            anyhow!(
                "waltee has the old cluster's WAL up to {}, and lacks the rest up to its clean shutdown; {OLD_WAL_REMEDY}",
                head.written
            )
        })?;
        Ok(Self {
            position,
            shutdown,
            witnesses,
        })
    }
}

impl Witness {
    fn of(rows: &HeapRecord, lsn: Lsn) -> Self {
        let offnum = match rows.op {
            HeapOp::Insert { offnum, .. } => Some(offnum),
            _ => None,
        };
        Self {
            file: rows.file,
            blkno: rows.blkno,
            lsn,
            inserted: offnum.zip(rows.new_tuple().map(|it| it.body.to_vec())),
        }
    }
}
