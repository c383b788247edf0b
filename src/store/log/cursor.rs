//! Reading the change log in order.

use std::mem;
use std::ops::Range;

use super::ChangeLog;
use super::parse::{Parser, Values};
use crate::change::{Event, Transaction};
use crate::store::block::BlockReader;
use crate::store::entry::{self, Begin, tag};
use crate::store::{Spill, Spilled, ValueReader, disk};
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
    pub(super) extras: Extras,
    values: Values,
}

/// What a cursor gives beyond what every reader needs.
#[derive(Clone, Copy, Default)]
pub struct Extras {
    /// The schema events that no format shows: see [`crate::change::SchemaEvent::is_internal`].
    pub internal_events: bool,
    /// A transaction's context from its start on, and not only from its message on. That takes
    /// a second reading of a transaction that has none and spans blocks.
    pub early_context: bool,
    /// Each [`crate::change::LargeObjectEvent::Undecoded`], which has no number among the events.
    pub undecoded_large_objects: bool,
}

struct OpenFile {
    name: Lsn,
    /// The blocks that are being read: its own, or those of a spill file that it has linked.
    blocks: BlockReader,
    linked: Option<LinkedSpill>,
    /// Its readable length when the current block was read.
    length: u64,
    /// Where the next entry starts in the current block.
    offset: usize,
    parser: Parser,
    /// The current transaction is before the cursor's position.
    skipping: bool,
}

/// A spill file whose entry has been met.
enum LinkedSpill {
    Next(Spilled),
    /// It is being read up to this length, and the log file's own blocks wait.
    Open(u64, BlockReader),
}

impl Cursor {
    pub(super) fn new(log: ChangeLog, values: ValueReader, position: Lsn) -> Self {
        let rewinds = log.state().rewinds.len();
        Self {
            log,
            position,
            rewinds,
            file: None,
            handed_out: 0,
            to_repeat: 0,
            extras: Extras::default(),
            values: values.into(),
        }
    }

    pub fn with(self, extras: Extras) -> Self {
        Self { extras, ..self }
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
            _ => (file.parser.event(entry, &mut self.values))
                .map(|(txn, event)| Entry::Event(txn, event)),
        };
        if entry.is_some() {
            return Ok(entry);
        }
        match self.values.failure.take() {
            // A rewind removes values too. The next call finds the block used up, and follows it.
            Some(_) if self.log.state().rewinds.len() > self.rewinds => {
                (file.offset, self.handed_out) = (usize::MAX, self.handed_out - 1);
                Ok(None)
            }
            Some(error) => Err(error.into()),
            None => Err(malformed(&file.blocks)),
        }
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
                tag::MOVE => file.parser.note_move(entry),
                tag::SPILL => entry::parse_spill(entry)
                    .filter(|_| range.end == file.blocks.entries().len() && file.linked.is_none())
                    .map(|it| file.linked = (!file.skipping).then_some(LinkedSpill::Next(it))),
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
            let is_hidden = match tag {
                tag::TABLE | tag::TABLE_V1 | tag::DATABASE | tag::MOVE | tag::SPILL => true,
                tag::MIRROR => !self.extras.internal_events,
                tag::UNDECODED => !self.extras.undecoded_large_objects,
                _ => false,
            };
            if file.skipping || is_hidden {
                continue;
            }
            if tag == tag::BEGIN && self.extras.early_context {
                let found = file.find_context(&self.log.0.spills);
                // A failover may have cut the file meanwhile, or retention removed it.
                if found.is_err() && self.log.has_lost(file.name, self.rewinds) {
                    self.file = None;
                    continue;
                }
                found?;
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
            self.values.reader.close();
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
            file.length = length;
            let advanced = file.advance(&self.log.0.spills);
            // After a failure nothing of the last block may be handed out again.
            file.offset = if advanced.is_ok() { 0 } else { usize::MAX };
            if advanced.is_err() && self.log.has_lost(file.name, self.rewinds) {
                return Ok(Refill::Again);
            } else if advanced? {
                return Ok(Refill::Block);
            } else if file.name == last {
                file.parser.relax();
                self.values.reader.close();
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
            linked: None,
            length: 0,
            offset: 0,
            parser: Parser::default(),
            skipping: true,
        });
        Ok(Refill::Again)
    }
}

impl OpenFile {
    /// Reads the next block, and returns whether there was one.
    fn advance(&mut self, spills: &Spill) -> disk::Result<bool> {
        if let Some(LinkedSpill::Next(spilled)) = self.linked {
            let theirs = BlockReader::open(spills.path(spilled.key))?;
            let own = mem::replace(&mut self.blocks, theirs);
            self.linked = Some(LinkedSpill::Open(spilled.length, own));
        }
        if let Some(LinkedSpill::Open(length, own)) = &mut self.linked {
            if self.blocks.advance(*length)? {
                return Ok(true);
            }
            mem::swap(&mut self.blocks, own);
            self.linked = None;
        }
        self.blocks.advance(self.length)
    }

    /// Gives the transaction that has just begun the first context among its entries.
    fn find_context(&mut self, spills: &Spill) -> disk::Result<()> {
        let parser = &mut self.parser;
        if !settles_context(&self.blocks.entries()[self.offset..], parser, Some(spills))? {
            let mut ahead = self.blocks.ahead()?;
            while ahead.advance(self.length)?
                && !settles_context(ahead.entries(), parser, Some(spills))?
            {}
        }
        Ok(())
    }
}

/// Returns whether the entries, or those of a file in `spills` that they name, have the transaction's
/// context or its end.
fn settles_context(
    mut entries: &[u8],
    parser: &mut Parser,
    spills: Option<&Spill>,
) -> disk::Result<bool> {
    while let Some((entry, rest)) = entry::split(entries) {
        if entry[0] == tag::END || parser.note_context(entry) {
            return Ok(true);
        } else if entry[0] == tag::SPILL
            && let Some((spills, spilled)) = spills.zip(entry::parse_spill(entry))
        {
            let mut reader = spills.reader(spilled)?;
            while reader.advance()? {
                if settles_context(reader.entries(), parser, None)? {
                    return Ok(true);
                }
            }
        }
        entries = rest;
    }
    Ok(false)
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
