//! Where messages go: straight into the caller's buffer, inside the caller's framing.

use std::sync::Arc;

use super::errors::Result;
use super::introduction::Introduction;
use crate::wal::Lsn;

/// A buffer of framed messages. A format calls `open`, appends the message to `buffer`, and calls
/// `close`. If it fails in between, it cuts the buffer back to where it was before `open`.
pub trait Sink {
    fn buffer(&mut self) -> &mut Vec<u8>;

    /// Appends what goes before a message. `lsn` is the position for its XLogData.
    fn open(&mut self, lsn: Lsn);

    /// Ends the message. `start` is the length that the buffer had before `open`.
    fn close(&mut self, start: usize);

    /// Takes note that the messages from `start` on are this introduction.
    fn note_introduction(&mut self, _start: usize, _: &Arc<Introduction>) {}
}

impl dyn Sink + '_ {
    #[inline(always)]
    pub(super) fn message(
        &mut self,
        lsn: Lsn,
        write: impl FnOnce(&mut Vec<u8>) -> Result,
    ) -> Result {
        let start = self.buffer().len();
        self.open(lsn);
        if let Err(error) = write(self.buffer()) {
            self.buffer().truncate(start);
            return Err(error);
        }
        self.close(start);
        Ok(())
    }
}

/// Each message and a newline, as `pg_recvlogical` writes them.
#[derive(Debug, Default)]
pub struct Lines(pub Vec<u8>);

impl Sink for Lines {
    fn buffer(&mut self) -> &mut Vec<u8> {
        &mut self.0
    }

    fn open(&mut self, _: Lsn) {}

    fn close(&mut self, _: usize) {
        self.0.push(b'\n');
    }
}
