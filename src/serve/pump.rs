//! Encoding the change log as messages, a batch at a time. It blocks on the disk.

use super::{Failure, Shared};
use crate::change::Outcome;
use crate::format::{Encoder, Sink};
use crate::store::{CursorError, Entry, Extras, LogRead, TimelineCursor};
use crate::wal::{Lsn, Timeline, Timestamp, Xid};
use crate::wire::{SqlState, XLogData};
use crate::withholding::Withholding;

/// A batch ends with the event that fills it. A stream holds two at most.
const BATCH_SIZE: usize = 128 << 10;
/// Long rows go on up to this size or number, since each batch costs two switches of thread.
const LARGE_BATCH_SIZE: usize = 768 << 10;
const LARGE_BATCH_ENTRIES: usize = 16;
/// A batch also ends after this many entries, so a consumer that wants none of them still moves.
const BATCH_ENTRIES: usize = 1 << 15;
/// PostgreSQL's own bound on a message, beyond which clients fail.
const LARGEST_MESSAGE: usize = (1 << 30) - 1;

/// One consumer's position in the log on one timeline, and its output plugin.
pub struct Pump {
    cursor: TimelineCursor,
    encoder: Encoder,
    withholding: Withholding,
    /// How much room the next batch is likely to need.
    estimate: usize,
}

/// A sink that frames messages for one kind of reader.
pub trait Framing: Sink {
    /// Takes note that the messages since the last call are of one entry of the log, which is at
    /// `lsn` and of `xid`.
    fn end_entry(&mut self, _lsn: Lsn, _xid: Xid) {}

    /// Returns whether the reader wants no further transaction.
    fn is_satisfied(&self) -> bool {
        false
    }
}

pub struct Batch {
    pub messages: Vec<u8>,
    /// How many transactions end in them.
    pub transactions: u64,
    /// With these messages, every transaction before this is sent.
    pub through: Lsn,
    /// The end of the last transaction of which they hold anything, or zero.
    pub delivered: Lsn,
    /// The messages are good to send even if this is an error.
    pub end: Result<LogRead, Failure>,
}

/// XLogData messages.
struct Messages {
    buffer: Vec<u8>,
    time: Timestamp,
}

impl Pump {
    pub fn new(shared: &Shared, encoder: Encoder, timeline: Timeline, start: Lsn) -> Self {
        let extras = Extras {
            early_context: encoder.shows_context(),
            ..Extras::default()
        };
        Self {
            cursor: TimelineCursor::new(&shared.log, &shared.spool, timeline, start).with(extras),
            encoder,
            withholding: shared.withholding.clone(),
            estimate: 0,
        }
    }

    pub fn restart(self, shared: &Shared, timeline: Timeline, start: Lsn) -> Self {
        Self::new(shared, self.encoder, timeline, start)
    }

    /// Makes the log seem to end with the last transaction whose commit starts before `limit`.
    pub fn set_limit(&mut self, limit: Lsn) {
        self.cursor.set_limit(limit);
    }

    pub fn is_at_limit(&self) -> bool {
        self.cursor.position() >= self.cursor.limit()
    }

    /// Returns the next batch for a stream.
    pub fn batch(&mut self) -> Batch {
        let mut messages = Messages {
            buffer: Vec::with_capacity(self.estimate),
            time: Timestamp::now(),
        };
        let batch = self.batch_in(&mut messages);
        self.estimate = batch.messages.len().min(LARGE_BATCH_SIZE) * 9 / 8;
        batch
    }

    /// Returns the next batch, which it takes out of the buffer of `out`.
    pub fn batch_in(&mut self, out: &mut impl Framing) -> Batch {
        let (mut delivered, mut transactions) = (Lsn::ZERO, 0);
        let end = self.fill(out, &mut delivered, &mut transactions);
        Batch {
            messages: std::mem::take(out.buffer()),
            transactions,
            through: self.cursor.position(),
            delivered,
            end,
        }
    }

    fn fill(
        &mut self,
        out: &mut impl Framing,
        delivered: &mut Lsn,
        transactions: &mut u64,
    ) -> Result<LogRead, Failure> {
        for entries in 0..BATCH_ENTRIES {
            if out.is_satisfied() && !self.cursor.is_in_transaction() {
                self.cursor.set_limit(self.cursor.position());
            }
            let read = self.cursor.read(|entry| {
                let before = out.buffer().len();
                let (txn, encoded) = match entry {
                    Entry::Event(txn, ref event) => (txn, self.encoder.event(txn, event, out)),
                    Entry::Begin(txn) => {
                        self.withholding.cover(txn.lsn).map_err(names_unknown)?;
                        (txn, self.encoder.begin(txn, out).map(drop))
                    }
                    Entry::End(txn) => (txn, self.encoder.end(txn, out)),
                };
                let size = out.buffer().len() - before;
                if size > LARGEST_MESSAGE {
                    out.buffer().truncate(before);
                    return Err(too_large(txn.lsn));
                }
                if size > 0 {
                    *delivered = txn.end_lsn;
                }
                match entry {
                    Entry::Begin(_) => out.end_entry(txn.first_lsn, txn.xid),
                    Entry::Event(_, event) if txn.outcome == Outcome::Message => {
                        out.end_entry(event.lsn, event.xid)
                    }
                    Entry::Event(_, event) => out.end_entry(event.lsn, txn.xid),
                    Entry::End(_) => {
                        out.end_entry(txn.end_lsn, txn.xid);
                        *transactions += u64::from(*delivered == txn.end_lsn);
                    }
                }
                Ok(encoded?)
            })?;
            let size = match entries < LARGE_BATCH_ENTRIES {
                true => LARGE_BATCH_SIZE,
                false => BATCH_SIZE,
            };
            if read != LogRead::More || out.buffer().len() >= size {
                return Ok(read);
            }
        }
        Ok(LogRead::More)
    }
}

impl From<CursorError> for Failure {
    fn from(error: CursorError) -> Self {
        if let CursorError::Disk(error) = error {
            return error.into();
        }
        let message = format!("{error}; drop the slot, create it again and take a new copy");
        Self::error(SqlState::NOT_IN_PREREQUISITE_STATE, message)
    }
}

#[cold]
pub(super) fn names_unknown(error: anyhow::Error) -> Failure {
    Failure::error(SqlState::NOT_IN_PREREQUISITE_STATE, format!("{error:#}"))
}

#[cold]
fn too_large(lsn: Lsn) -> Failure {
    let message = format!(
        "a change in the transaction at {lsn} comes to more than the 1 GiB that a message can hold; leave its largest column out with the source's exclude"
    );
    Failure::error(SqlState::PROGRAM_LIMIT_EXCEEDED, message)
}

impl Framing for Messages {}

impl Sink for Messages {
    fn buffer(&mut self) -> &mut Vec<u8> {
        &mut self.buffer
    }

    fn open(&mut self, lsn: Lsn) {
        let (start, wal_end, time) = (lsn, lsn, self.time);
        let at = self.buffer.len();
        self.buffer.extend_from_slice(&[0; XLogData::HEADER_SIZE]);
        XLogData {
            start,
            wal_end,
            time,
        }
        .write_header(0, &mut self.buffer[at..]);
    }

    fn close(&mut self, start: usize) {
        let length = (self.buffer.len() - start - 1) as u32;
        self.buffer[start + 1..start + 5].copy_from_slice(&length.to_be_bytes());
    }
}
