//! Reading the change log in order.

use std::ops::Range;

use super::ChangeLog;
use super::parse::Parser;
use crate::change::{Event, Transaction};
use crate::store::block::BlockReader;
use crate::store::disk;
use crate::store::entry::{self, Begin, tag};
use crate::wal::Lsn;

/// Each transaction is a `Begin`, its events and an `End`.
#[derive(Clone, Copy, Debug)]
pub enum Entry<'a> {
    Begin(&'a Transaction),
    Event(&'a Transaction, Event<'a>),
    End(&'a Transaction),
}

#[derive(Debug, thiserror::Error)]
pub enum CursorError {
    #[error("the change log no longer holds {wanted}: it starts at {start}")]
    Trimmed { wanted: Lsn, start: Lsn },
    /// A failover took back WAL that the cursor had passed. [`ChangeLog::forks`] tells what it held.
    #[error("the WAL forked at {at}, before what was already read")]
    Forked { at: Lsn },
    #[error(transparent)]
    Disk(#[from] disk::Error),
}

/// A position in the change log. Its calls block on the disk, but never wait for the decoder.
pub struct Cursor {
    log: ChangeLog,
    /// Transactions before this are done with, or were not asked for.
    position: Lsn,
    /// How many of the log's rewinds it has taken into account.
    rewinds: usize,
    file: Option<OpenFile>,
    /// The entries of the transaction at `position` that were handed out, and those of them that a
    /// rewind has put ahead of the cursor again.
    handed_out: u64,
    to_repeat: u64,
    /// Whether it hands out the events that only a mirror reads.
    pub(super) is_for_mirror: bool,
}

struct OpenFile {
    name: Lsn,
    blocks: BlockReader,
    /// Where the next entry starts in the current block.
    offset: usize,
    parser: Parser,
    /// The current transaction is before the cursor's position.
    skipping: bool,
}

impl Cursor {
    pub(super) fn new(log: ChangeLog, position: Lsn) -> Self {
        let rewinds = log.state().rewinds.len();
        Self {
            log,
            position,
            rewinds,
            file: None,
            handed_out: 0,
            to_repeat: 0,
            is_for_mirror: false,
        }
    }

    /// Every transaction before this has been handed out whole. It moves with the decoder even when
    /// nothing commits, so it is what a keepalive may report.
    pub fn position(&self) -> Lsn {
        self.position
    }

    /// Returns the next entry, or `None` until the log's head moves. Only a failover makes that happen
    /// inside a transaction, which then goes on where it stopped.
    #[inline]
    pub fn next(&mut self) -> Result<Option<Entry<'_>>, CursorError> {
        let (Some((tag, range)), Some(file)) = (self.find()?, &mut self.file) else {
            return Ok(None);
        };
        let entry = &file.blocks.entries()[range];
        let entry = match tag {
            tag::BEGIN => file.parser.transaction().map(Entry::Begin),
            tag::END => file.parser.transaction().map(Entry::End),
            _ => (file.parser.event(entry)).map(|(txn, event)| Entry::Event(txn, event)),
        };
        Ok(Some(entry.ok_or_else(|| malformed(&file.blocks))?))
    }

    /// Moves past the next entry that is to be handed out, and returns its tag and its bytes.
    #[inline]
    fn find(&mut self) -> Result<Option<(u8, Range<usize>)>, CursorError> {
        loop {
            let file = match &mut self.file {
                Some(file) if file.offset < file.blocks.entries().len() => file,
                _ => match self.refill()? {
                    true => continue,
                    false => return Ok(None),
                },
            };
            let (entry, _) = entry::split(&file.blocks.entries()[file.offset..])
                .ok_or_else(|| malformed(&file.blocks))?;
            let (tag, range) = (entry[0], file.offset..file.offset + entry.len());
            file.offset = range.end;
            let understood = match tag {
                tag::TABLE | tag::TABLE_V1 | tag::DATABASE => file.parser.define(entry),
                tag::BEGIN => Begin::parse(entry)
                    .and_then(|begin| file.parser.begin(begin))
                    .map(|txn| {
                        file.skipping = txn.lsn < self.position;
                        self.position = self.position.max(txn.lsn);
                    }),
                _ => Some(()),
            };
            understood.ok_or_else(|| malformed(&file.blocks))?;
            if let (tag::END, Some(txn)) = (tag, file.parser.transaction()) {
                self.position = self.position.max(txn.end_lsn);
            }
            let is_definition = matches!(tag, tag::TABLE | tag::TABLE_V1 | tag::DATABASE);
            if file.skipping || is_definition || tag == tag::MIRROR && !self.is_for_mirror {
                continue;
            }
            if self.to_repeat > 0 {
                self.to_repeat -= 1;
                continue;
            }
            self.handed_out = if tag == tag::END {
                0
            } else {
                self.handed_out + 1
            };
            return Ok(Some((tag, range)));
        }
    }

    /// Reads the next block, and returns whether there was one.
    #[cold]
    fn refill(&mut self) -> Result<bool, CursorError> {
        loop {
            let outcome = self.try_refill();
            // A rewind is announced before the files change, so what was read is good if there
            // has been none by now.
            let state = self.log.state();
            let Some(&at) = state.rewinds[self.rewinds..].iter().min() else {
                match outcome? {
                    Refill::Block => return Ok(true),
                    Refill::AtHead(decoded) => {
                        if self.handed_out == 0 {
                            self.position = self.position.max(decoded);
                        }
                        return Ok(false);
                    }
                    Refill::Again => continue,
                }
            };
            self.file = None;
            if at < self.position || (at == self.position && self.handed_out > 0) {
                return Err(CursorError::Forked { at });
            }
            (self.rewinds, self.to_repeat) = (state.rewinds.len(), self.handed_out);
        }
    }

    fn try_refill(&mut self) -> Result<Refill, CursorError> {
        let state = self.log.state();
        let (decoded, wanted) = (state.decoded, self.position);
        let (Some(&start), Some(&last)) =
            (state.files.keys().next(), state.files.keys().next_back())
        else {
            return Ok(Refill::AtHead(Lsn::ZERO));
        };
        let open_length = self
            .file
            .as_ref()
            .and_then(|file| state.files.get(&file.name).copied());
        let belongs_in = state.file_at(wanted);
        drop(state);

        if let (Some(file), Some(length)) = (&mut self.file, open_length) {
            file.offset = 0;
            if file.blocks.advance(length)? {
                return Ok(Refill::Block);
            } else if file.name == last {
                file.parser.relax();
                return Ok(Refill::AtHead(decoded));
            } else if belongs_in == Some(file.name) {
                Err(file
                    .blocks
                    .damaged("the file ends here, and the next one does not follow it"))?;
            }
        }
        let name = belongs_in.ok_or(CursorError::Trimmed { wanted, start })?;
        let blocks = match BlockReader::open(self.log.path(name)) {
            Err(error) if error.is_missing() && self.log.start() != Some(start) => {
                return Ok(Refill::Again);
            }
            other => other?,
        };
        self.file = Some(OpenFile {
            name,
            blocks,
            offset: 0,
            parser: Parser::default(),
            skipping: true,
        });
        Ok(Refill::Again)
    }
}

enum Refill {
    Block,
    /// All that is decoded, up to this position, has been read.
    AtHead(Lsn),
    Again,
}

#[cold]
fn malformed(blocks: &BlockReader) -> CursorError {
    blocks
        .damaged("the block there holds a malformed entry")
        .into()
}
