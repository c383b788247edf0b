//! Reading the events of several buffers in the order in which they were written.
//!
//! Below `wal_level=logical` a subtransaction does not say whose it is. Its events are collected
//! as if it were a transaction, until a record ties it to its parent.

use crate::store::entry::{self, LoggedEvent};
use crate::store::{Spill, SpillReader, Spilled, disk};

/// A transaction's events: those that it has spilled, and then those in memory.
pub type Buffer<'a> = (Option<Spilled>, &'a [u8]);

/// Gives `visit` the events in all the buffers.
pub fn in_order<'a>(
    buffers: impl Iterator<Item = Buffer<'a>>,
    spill: &Spill,
    mut visit: impl FnMut(LoggedEvent) -> disk::Result<()>,
) -> disk::Result<()> {
    let mut streams: Vec<_> = buffers
        .map(|buffer| Stream::open(buffer, spill))
        .collect::<Result<_, _>>()?;
    loop {
        let heads = streams
            .iter()
            .enumerate()
            .filter_map(|(index, it)| Some((index, it.peek()?)));
        let Some((index, event)) = heads.min_by_key(|(_, event)| event.order()) else {
            return Ok(());
        };
        let size = event.entry.len();
        visit(event)?;
        streams[index].skip(size)?;
    }
}

struct Stream<'a> {
    /// The spilled events, until they have all been read.
    spilled: Option<SpillReader>,
    buffered: &'a [u8],
    /// How much has been read of the spilled block, or then of the buffer.
    offset: usize,
}

impl<'a> Stream<'a> {
    fn open((spilled, buffered): Buffer<'a>, spill: &Spill) -> disk::Result<Self> {
        let spilled = spilled.map(|it| spill.reader(it)).transpose()?;
        let mut stream = Self {
            spilled,
            buffered,
            offset: 0,
        };
        stream.skip(0)?;
        Ok(stream)
    }

    fn peek(&self) -> Option<LoggedEvent<'_>> {
        let bytes = self
            .spilled
            .as_ref()
            .map_or(self.buffered, SpillReader::entries);
        entry::events(bytes.get(self.offset..)?).next()
    }

    fn skip(&mut self, size: usize) -> disk::Result<()> {
        self.offset += size;
        if let Some(reader) = self
            .spilled
            .as_mut()
            .filter(|it| self.offset >= it.entries().len())
        {
            self.offset = 0;
            if !reader.advance()? {
                self.spilled = None;
            }
        }
        Ok(())
    }
}
