//! Encoding the change log as messages, a batch at a time. It blocks on the disk.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

use super::Failure;
use crate::change::Outcome;
use crate::format::{Encoder, Introduction, Sink};
use crate::store::{ChangeLog, CursorError, Entry, Extras, LogRead, Spool, TimelineCursor};
use crate::wal::{Lsn, Timeline, Timestamp, Xid};
use crate::wire::{SqlState, XLogData};
use crate::withholding::Withholding;

/// A batch ends with the event that fills it. A stream holds two at most.
const BATCH_SIZE: usize = 128 << 10;
/// Long rows go on up to this size or number, since each batch costs two switches of thread. So does
/// the last transaction of a batch that is to be shared.
pub const LARGE_BATCH_SIZE: usize = 768 << 10;
const LARGE_BATCH_ENTRIES: usize = 16;
/// A batch also ends after this many entries, so a consumer that wants none of them still moves.
const BATCH_ENTRIES: usize = 1 << 15;
/// PostgreSQL's own bound on a message, beyond which clients fail.
const LARGEST_MESSAGE: usize = (1 << 30) - 1;

/// What the pumps of one source read.
#[derive(Clone)]
pub struct PumpSource {
    pub log: ChangeLog,
    pub spool: Spool,
    pub withholding: Withholding,
}

/// A position in the log on one timeline, and an output plugin.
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

#[derive(Clone, Default)]
pub struct Batch {
    pub messages: Bytes,
    /// In a stream, the messages that a client may have had before, in order.
    pub introductions: Vec<(Range<usize>, Arc<Introduction>)>,
    /// How many transactions end in them.
    pub transactions: u64,
    /// With these messages, every transaction before this is sent.
    pub through: Lsn,
    /// The end of the last transaction of which they hold anything, or zero.
    pub delivered: Lsn,
}

/// A batch, and what follows it. The messages are good to send even if that is an error.
pub type Pumped = (Batch, Result<LogRead, Failure>);

/// XLogData messages.
struct Messages {
    buffer: Vec<u8>,
    introductions: Vec<(Range<usize>, Arc<Introduction>)>,
    time: Timestamp,
}

impl Pump {
    pub fn new(source: &PumpSource, encoder: Encoder, timeline: Timeline, start: Lsn) -> Self {
        let extras = Extras {
            early_context: encoder.shows_context(),
            ..Extras::default()
        };
        Self {
            cursor: TimelineCursor::new(&source.log, &source.spool, timeline, start).with(extras),
            encoder,
            withholding: source.withholding.clone(),
            estimate: 0,
        }
    }

    /// Makes the log seem to end with the last transaction whose commit starts before `limit`.
    pub fn set_limit(&mut self, limit: Lsn) {
        self.cursor.set_limit(limit);
    }

    pub fn is_at_limit(&self) -> bool {
        self.cursor.position() >= self.cursor.limit()
    }

    pub fn is_in_transaction(&self) -> bool {
        self.cursor.is_in_transaction()
    }

    /// Returns the next batch for a stream. One that is `to_share` introduces every table that it
    /// uses, and ends between transactions unless it has a large one.
    pub fn batch(&mut self, to_share: bool) -> Pumped {
        let mut out = Messages {
            buffer: Vec::with_capacity(self.estimate),
            introductions: Vec::new(),
            time: Timestamp::now(),
        };
        if to_share {
            self.encoder.introduce_anew();
        }
        let (mut batch, end) = self.pump(&mut out, to_share);
        self.estimate = batch.messages.len().min(4 * LARGE_BATCH_SIZE) * 9 / 8;
        batch.introductions = out.introductions;
        // A message that is too large is taken back with its introduction.
        (batch.introductions).retain(|(range, _)| range.end <= batch.messages.len());
        (batch, end)
    }

    /// Returns the next batch, which it takes out of the buffer of `out`.
    pub fn batch_in(&mut self, out: &mut impl Framing) -> Pumped {
        self.pump(out, false)
    }

    fn pump(&mut self, out: &mut impl Framing, to_share: bool) -> Pumped {
        let mut batch = Batch::default();
        let end = self.fill(out, &mut batch, to_share);
        batch.messages = std::mem::take(out.buffer()).into();
        batch.through = self.cursor.position();
        (batch, end)
    }

    fn fill(
        &mut self,
        out: &mut impl Framing,
        batch: &mut Batch,
        to_share: bool,
    ) -> Result<LogRead, Failure> {
        for entries in 0..2 * BATCH_ENTRIES {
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
                    batch.delivered = txn.end_lsn;
                }
                match entry {
                    Entry::Begin(_) => out.end_entry(txn.first_lsn, txn.xid),
                    Entry::Event(_, event) if txn.outcome == Outcome::Message => {
                        out.end_entry(event.lsn, event.xid)
                    }
                    Entry::Event(_, event) => out.end_entry(event.lsn, txn.xid),
                    Entry::End(_) => {
                        out.end_entry(txn.end_lsn, txn.xid);
                        batch.transactions += u64::from(batch.delivered == txn.end_lsn);
                    }
                }
                Ok(encoded?)
            })?;
            let goes_on = to_share && self.cursor.is_in_transaction();
            let size = match goes_on || entries < LARGE_BATCH_ENTRIES {
                true => LARGE_BATCH_SIZE,
                false => BATCH_SIZE,
            };
            if read != LogRead::More
                || out.buffer().len() >= size
                || !goes_on && entries >= BATCH_ENTRIES
            {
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

    fn note_introduction(&mut self, start: usize, introduction: &Arc<Introduction>) {
        (self.introductions).push((start..self.buffer.len(), introduction.clone()));
    }
}
