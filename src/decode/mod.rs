//! WAL records to committed transactions.
//!
//! A row's record is rendered at once, with the catalog as its transaction sees it there, and
//! appended to that transaction's buffer. A commit copies the buffer to the change log. Nothing
//! here touches the network or the clock: the same state and the same WAL give the same log,
//! which is all that recovery relies on.

mod alterations;
mod ending;
mod plans;
mod render;
mod rows;
mod subtransactions;
mod transactions;

use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};

use self::plans::Plans;
use self::transactions::Transactions;
use crate::catalog::{Catalog, CatalogError, Seeded, Writer};
use crate::store::entry::Stamp;
use crate::store::{LogWriter, Spill, disk};
use crate::wal::{Action, Cluster, InvalidWal, Lsn, Reader, Record, Xid};

/// Decoding cannot go on. What was decoded before it stands.
#[derive(Debug, thiserror::Error)]
pub enum DecodeError {
    #[error(transparent)]
    Wal(#[from] InvalidWal),
    #[error("the catalog does not fit the WAL at {lsn}: {cause}")]
    Catalog { lsn: Lsn, cause: CatalogError },
    #[error(transparent)]
    Disk(#[from] disk::Error),
}

/// All that the decoder knows between two records. A checkpoint is this, and the spill files that
/// it names.
#[derive(Serialize, Deserialize)]
pub struct State {
    cluster: Cluster,
    /// The end of the last record.
    position: Lsn,
    catalog: Catalog,
    transactions: Transactions,
    /// Open transactions of whose changes some were never seen.
    unseen: FxHashSet<Xid>,
    /// Whether the primary runs at `wal_level=logical`. Below it only the catalog is kept.
    logical: bool,
    /// The source of definitions' ids, and of marks for catalog edits.
    counter: u64,
}

impl State {
    /// The state after a seed that ended at `position`.
    pub fn seeded(cluster: Cluster, position: Lsn, seeded: Seeded) -> Self {
        Self {
            cluster,
            position,
            catalog: seeded.catalog,
            transactions: Transactions::default(),
            unseen: seeded.open,
            logical: true,
            // A log may be continued after a second seed, so ids must not start over.
            counter: position.0,
        }
    }

    pub fn position(&self) -> Lsn {
        self.position
    }

    pub fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    /// The transactions that have a spill file, by their first positions.
    pub fn spilled(&self) -> Vec<Lsn> {
        self.transactions.spilled()
    }

    /// Whether a checkpoint would have to hold a large value that is half read.
    pub fn is_bulky(&self) -> bool {
        self.transactions.is_bulky()
    }

    /// The oldest transaction that keeps the stream from starting.
    pub fn awaited(&self) -> Option<Xid> {
        self.unseen
            .iter()
            .copied()
            .reduce(|a, b| if b.precedes(a) { b } else { a })
    }
}

pub struct Decoder {
    reader: Reader,
    core: Core,
}

/// The decoder without its reader, from which each record is borrowed.
struct Core {
    state: State,
    plans: Plans,
    spill: Spill,
    /// Spill files that a checkpoint names, which must outlive their transactions.
    pinned: FxHashSet<Lsn>,
    /// The writer of the last record that had one.
    writer: Writer,
}

impl Decoder {
    pub fn new(mut state: State, spill: Spill) -> Self {
        state.transactions.count_memory();
        Self {
            reader: Reader::at_record(state.cluster, state.position),
            core: Core {
                state,
                plans: Plans::default(),
                spill,
                pinned: FxHashSet::default(),
                writer: Writer::NONE,
            },
        }
    }

    pub fn state(&self) -> &State {
        &self.core.state
    }

    /// Forgets the record that is half read, so that input is expected from [`State::position`].
    pub fn restart_record(&mut self) {
        self.reader = Reader::at_record(self.core.state.cluster, self.core.state.position);
    }

    /// Keeps the spill files of these transactions, and removes the others that are not in use.
    pub fn pin(&mut self, transactions: FxHashSet<Lsn>) -> disk::Result<()> {
        let mut kept = transactions.clone();
        kept.extend(self.core.state.spilled());
        self.core.pinned = transactions;
        self.core.spill.keep_only(&kept)
    }

    /// Decodes without emitting until no transaction is [`State::awaited`], and tells whether that
    /// came. The stream starts there, with what is left of `input`.
    pub fn approach(&mut self, input: &mut &[u8]) -> Result<bool, DecodeError> {
        while !self.core.state.unseen.is_empty() {
            let Some(record) = self.reader.next(input)? else {
                return Ok(false);
            };
            self.core.record(&record, None)?;
        }
        Ok(true)
    }

    /// Decodes the next bytes of WAL, which may end anywhere.
    pub fn decode(&mut self, mut input: &[u8], log: &mut LogWriter) -> Result<(), DecodeError> {
        while let Some(record) = self.reader.next(&mut input)? {
            self.core.record(&record, Some(log))?;
        }
        Ok(())
    }
}

impl Core {
    #[inline]
    fn record(&mut self, record: &Record, log: Option<&mut LogWriter>) -> Result<(), DecodeError> {
        let is_new_writer = record.xid != self.writer.xid && record.xid != Xid::INVALID;
        if record.is_relevant() || is_new_writer {
            self.follow(record, log)?;
        }
        self.state.position = record.end;
        Ok(())
    }

    fn follow(&mut self, record: &Record, log: Option<&mut LogWriter>) -> Result<(), DecodeError> {
        let major = self.state.cluster.major;
        let body = record.body(major)?;
        if record.xid != Xid::INVALID && (record.xid != self.writer.xid || body.top_xid.is_some()) {
            self.writer = self
                .state
                .transactions
                .meet(record.xid, body.top_xid, record.lsn);
        }
        if !record.is_relevant() {
            return Ok(());
        }
        let misfit = |cause| DecodeError::Catalog {
            lsn: record.lsn,
            cause,
        };
        self.state.catalog.take_images(&body).map_err(misfit)?;
        let stamp = Stamp {
            lsn: record.lsn,
            xid: record.xid,
            origin: body.origin,
        };
        match Action::parse(record, &body, major)? {
            Action::Heap(rows) if self.state.catalog.follows(rows.file) => {
                self.edit_catalog(&rows, &body, stamp).map_err(misfit)?;
            }
            Action::Heap(rows) => self.change_rows(&rows, stamp),
            Action::End(ending) => return self.end(&ending, record, body.origin, log),
            Action::Truncate {
                database,
                tables,
                cascade,
                restart_identity,
            } => {
                self.truncate(database, &tables, cascade, restart_identity, stamp);
            }
            Action::Message(message) if message.transactional => {
                self.add_message(
                    &message,
                    Stamp {
                        lsn: record.end,
                        ..stamp
                    },
                );
            }
            Action::Message(message) => {
                return self.emit_message(&message, record, body.origin, log);
            }
            Action::Other => return Ok(()),
            action => return self.follow_server(&action, record, log),
        }
        Ok(self
            .state
            .transactions
            .bound_memory(self.writer.top, &self.spill)?)
    }
}
