//! The change log to XLogData messages, a batch at a time. It blocks on the disk.

use tokio::sync::watch;

use super::{Failure, Shared};
use crate::format::{Encoder, Sink};
use crate::store::{Cursor, CursorError, Entry, Head};
use crate::wal::{Lsn, Timeline, Timestamp};
use crate::wire::{SqlState, XLogData};

/// A batch ends with the event that fills it. A stream holds two at most.
const BATCH_SIZE: usize = 128 << 10;
/// A batch also ends after this many entries, so a consumer that wants none of them still moves.
const BATCH_ENTRIES: usize = 1 << 15;
/// PostgreSQL's own bound on a message, beyond which clients fail.
const LARGEST_MESSAGE: usize = (1 << 30) - 1;

/// One consumer's place in the log, on one timeline.
pub struct Pump {
    cursor: Cursor,
    encoder: Encoder,
    timeline: Timeline,
    spool: watch::Receiver<Head>,
    /// Whether the spool was on another timeline when its head was last seen.
    has_switched: bool,
    /// Every unit before this has been encoded whole.
    through: Lsn,
    in_unit: bool,
    /// How much room the next batch is likely to need.
    estimate: usize,
}

pub struct Batch {
    pub messages: Vec<u8>,
    /// With these messages, every unit before this is sent.
    pub through: Lsn,
    /// The end of the last unit of which they hold anything, or zero.
    pub delivered: Lsn,
    /// The messages are good to send even if this is an error.
    pub end: Result<End, Failure>,
}

/// Why a batch ends where it does.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum End {
    Full,
    CaughtUp,
    /// There is a new timeline. Nothing more comes before [`Pump::restart`].
    Switched,
}

struct Messages {
    buffer: Vec<u8>,
    time: Timestamp,
}

impl Pump {
    pub fn new(shared: &Shared, encoder: Encoder, timeline: Timeline, start: Lsn) -> Self {
        let mut spool = shared.spool.watch();
        spool.mark_changed();
        Self {
            cursor: shared.log.cursor(start),
            encoder,
            timeline,
            spool,
            has_switched: false,
            through: start,
            in_unit: false,
            estimate: 0,
        }
    }

    pub fn restart(self, shared: &Shared, timeline: Timeline, start: Lsn) -> Self {
        Self::new(shared, self.encoder, timeline, start)
    }

    pub fn batch(&mut self) -> Batch {
        let mut messages = Messages {
            buffer: Vec::with_capacity(self.estimate),
            time: Timestamp::now(),
        };
        let mut delivered = Lsn::ZERO;
        let end = self.fill(&mut messages, &mut delivered);
        self.estimate = messages.buffer.len().min(BATCH_SIZE) * 9 / 8;
        Batch {
            messages: messages.buffer,
            through: self.through,
            delivered,
            end,
        }
    }

    fn fill(&mut self, out: &mut Messages, delivered: &mut Lsn) -> Result<End, Failure> {
        // The spool changes timeline before the log can, so whatever was read before this says
        // "no" belongs to the pump's own timeline.
        let mut switched = || {
            if self.spool.has_changed().unwrap_or(true) {
                self.has_switched = self.spool.borrow_and_update().timeline != self.timeline;
            }
            self.has_switched
        };
        for _ in 0..BATCH_ENTRIES {
            let before = out.buffer.len();
            let next = self.cursor.next();
            let (unit, encoded) = match next {
                Ok(Some(Entry::Event(unit, ref event))) => {
                    (unit, self.encoder.event(unit, event, out))
                }
                Ok(Some(Entry::Begin(_))) if switched() => return Ok(End::Switched),
                Ok(Some(Entry::Begin(unit))) => {
                    (self.through, self.in_unit) = (self.through.max(unit.lsn), true);
                    (unit, self.encoder.begin(unit, out).map(drop))
                }
                Ok(Some(Entry::End(unit))) => {
                    let encoded = self.encoder.end(unit, out);
                    if encoded.is_ok() {
                        (self.through, self.in_unit) = (unit.end_lsn, false);
                    }
                    (unit, encoded)
                }
                Ok(None) if self.in_unit => return Ok(End::CaughtUp),
                Ok(None) if switched() => return Ok(End::Switched),
                Ok(None) => {
                    self.through = self.cursor.position();
                    return Ok(End::CaughtUp);
                }
                Err(CursorError::Forked { .. }) => return Ok(End::Switched),
                Err(CursorError::Disk(error)) => return Err(error.into()),
                Err(trimmed) => {
                    let message =
                        format!("{trimmed}; drop the slot, create it again and take a new copy");
                    return Err(Failure::error(SqlState::NOT_IN_PREREQUISITE_STATE, message));
                }
            };
            let size = out.buffer.len() - before;
            if size > LARGEST_MESSAGE {
                out.buffer.truncate(before);
                return Err(too_large(unit.lsn));
            }
            if size > 0 {
                *delivered = unit.end_lsn;
            }
            encoded?;
            if out.buffer.len() >= BATCH_SIZE {
                break;
            }
        }
        Ok(End::Full)
    }
}

#[cold]
fn too_large(unit: Lsn) -> Failure {
    let message = format!(
        "a change in the transaction at {unit} comes to more than the 1 GiB that a message can hold; leave its largest column out with the source's exclude"
    );
    Failure::error(SqlState::PROGRAM_LIMIT_EXCEEDED, message)
}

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
