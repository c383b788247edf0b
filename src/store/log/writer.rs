//! Appending to the change log, and finding its end again.

use std::path::PathBuf;

use rustc_hash::FxHashSet;
use tokio_util::sync::CancellationToken;

use super::{ChangeLog, LogHead, LogStatus, Output, fork, list_files};
use crate::store::block::{self, BLOCK_SIZE, BlockReader, BlockWriter};
use crate::store::entry::{self, Begin, Definition, DefinitionId, tag};
use crate::store::sync_ahead::SyncAhead;
use crate::store::{Fork, LogMark, Spill, Spilled, disk};
use crate::wal::{Lsn, Major, Timeline};

/// So many closed files show that the log grows fast, and they are synced ahead of the checkpoint.
const SYNC_AHEAD_FILES: usize = 4;

pub struct LogWriter {
    log: ChangeLog,
    stop: CancellationToken,
    /// A file is closed by the first transaction that takes it past this size.
    file_size: u64,
    name: Lsn,
    file: BlockWriter,
    /// The size of the spill files that it has linked.
    linked: u64,
    /// Room to put a `BEGIN` together.
    begin: Vec<u8>,
    defined: FxHashSet<DefinitionId>,
    /// Closed files that readers have not been told of, and those that are not synced.
    unpublished: Vec<(Lsn, u64)>,
    unsynced: Vec<PathBuf>,
    ahead: SyncAhead,
}

impl LogWriter {
    /// Starts an empty log at `start`.
    pub fn create(log: &ChangeLog, start: Lsn, stop: &CancellationToken) -> disk::Result<Self> {
        disk::retry_while_full(stop, || disk::create_dir(&log.0.dir))?;
        for &file in list_files(&log.0.dir)?.keys().rev() {
            disk::remove(&log.path(file))?;
        }
        remove_linked(log, Lsn::ZERO)?;
        let file = BlockWriter::create(log.path(start), stop)?;
        Self::with(log, start, file, stop)
    }

    /// Cuts the log back to `mark`, which was taken when the WAL was decoded up to `decoded`.
    pub fn recover(
        log: &ChangeLog,
        mark: LogMark,
        decoded: Lsn,
        stop: &CancellationToken,
    ) -> disk::Result<Self> {
        let files = list_files(&log.0.dir)?;
        if files.range(..=mark.file).next().is_none() {
            // Every reader was past the mark, and its file was trimmed.
            return Self::create(log, decoded, stop);
        }
        let file = BlockWriter::reopen(log.path(mark.file), mark.length, stop)?;
        for (&later, _) in files.range(mark.file + 1..).rev() {
            disk::remove(&log.path(later))?;
        }
        remove_linked(log, decoded)?;
        Self::with(log, mark.file, file, stop)
    }

    /// Without a mark: keeps as many whole transactions from before `limit` as it can find, if any.
    pub fn salvage(
        log: &ChangeLog,
        limit: Lsn,
        stop: &CancellationToken,
    ) -> disk::Result<Option<Self>> {
        let Some(files) = disk::unless_missing(list_files(&log.0.dir))? else {
            return Ok(None);
        };
        // No checkpoint tells which of them were synced.
        let linked = log.0.spills.list()?;
        let own = files.range(..limit).map(|(&file, _)| log.path(file));
        for path in own.chain(
            linked
                .range(..limit)
                .map(|(&key, _)| log.0.spills.path(key)),
        ) {
            disk::unless_missing(disk::settle(&path))?;
        }
        for (&file, &length) in files.range(..limit).rev() {
            if let Ok(reader) = BlockReader::open(log.path(file)) {
                let (length, _) = whole_transactions(log, reader, length, limit);
                return Self::recover(log, LogMark { file, length }, limit, stop).map(Some);
            }
        }
        Ok(None)
    }

    /// Removes the transactions from `limit` on, durably.
    pub fn cut_back(log: &ChangeLog, limit: Lsn, stop: &CancellationToken) -> disk::Result<()> {
        let mut writer = match Self::salvage(log, limit, stop)? {
            Some(writer) => writer,
            None => Self::create(log, limit, stop)?,
        };
        writer.sync().map(drop)
    }

    fn with(
        log: &ChangeLog,
        name: Lsn,
        file: BlockWriter,
        stop: &CancellationToken,
    ) -> disk::Result<Self> {
        let (files, forks) = (list_files(&log.0.dir)?, fork::list(log)?);
        let (linked, mut state) = (log.0.spills.list()?, log.state());
        (state.files, state.linked, state.forks) = (files, linked, forks);
        let linked = state.linked.range(name..).map(|it| it.1).sum();
        Ok(Self {
            log: log.clone(),
            stop: stop.clone(),
            file_size: 16 << 20,
            name,
            file,
            linked,
            begin: Vec::new(),
            defined: FxHashSet::default(),
            unpublished: Vec::new(),
            unsynced: Vec::new(),
            ahead: SyncAhead::default(),
        })
    }

    /// Makes files small enough to trim a log of at most `max_size` bytes in fair steps.
    pub fn fit(&mut self, max_size: u64) {
        self.file_size = self.file_size.min(max_size / 16).max(BLOCK_SIZE as u64);
    }

    /// Makes the transactions before `position` fit to be trimmed. It is called between transactions.
    pub fn close_before(&mut self, position: Lsn) -> disk::Result<()> {
        if position <= self.name {
            return Ok(());
        }
        self.file.flush()?;
        let (mut reader, mut end) = (BlockReader::open(self.file.path().to_owned())?, None);
        while reader.advance(self.file.length())? {
            let mut entries = reader.entries();
            while let Some((entry, rest)) = entry::split(entries) {
                entries = rest;
                if entry[0] == tag::BEGIN {
                    end = Begin::parse(entry).map(|begin| begin.end_lsn);
                }
            }
        }
        end.map_or(Ok(()), |end| self.start_file(end))
    }

    /// Goes on in a new file, after the transaction that ends at `name`.
    fn start_file(&mut self, name: Lsn) -> disk::Result<()> {
        self.file.flush()?;
        let next = BlockWriter::create(self.log.path(name), &self.stop)?;
        let closed = std::mem::replace(&mut self.file, next);
        self.unpublished.push((self.name, closed.length()));
        self.unsynced.push(closed.path().to_owned());
        (self.name, self.linked) = (name, 0);
        self.defined.clear();
        if self.unsynced.len() >= SYNC_AHEAD_FILES {
            self.ahead.take(&mut self.unsynced)?;
        }
        Ok(())
    }

    /// Lets cursors read all that was appended. It is called between transactions.
    pub fn publish(&mut self, timeline: Timeline, decoded: Lsn) -> disk::Result<()> {
        self.file.flush()?;
        let mut state = self.log.state();
        state.files.extend(self.unpublished.drain(..));
        state.files.insert(self.name, self.file.length());
        state.decoded = decoded;
        drop(state);
        let status = LogStatus::Running;
        let head = LogHead {
            timeline,
            decoded,
            status,
        };
        self.log
            .0
            .head
            .send_if_modified(|old| std::mem::replace(old, head.clone()) != head);
        Ok(())
    }

    /// Makes all that was appended durable. It is called between transactions.
    pub fn sync(&mut self) -> disk::Result<LogMark> {
        for path in self.unsynced.drain(..) {
            if let Some(untrimmed) = disk::unless_missing(disk::open(&path))? {
                disk::sync(&untrimmed, &path)?;
            }
        }
        self.file.sync()?;
        self.ahead.finish()?;
        disk::sync_dir(&self.log.0.dir)?;
        Ok(LogMark {
            file: self.name,
            length: self.file.length(),
        })
    }

    /// Gives up the log because `timeline` forked at `at`, and sets the transactions from there on
    /// aside. Cursors wait until another writer has cut the log back and taken over.
    pub fn abandon(mut self, timeline: Timeline, at: Lsn, major: Major) -> disk::Result<Fork> {
        self.file.flush()?;
        self.ahead.finish()?;
        let fork = fork::set_aside(&self.log, timeline, at, major, &self.stop)?;
        let forks = fork::list(&self.log)?;
        let mut state = self.log.state();
        state.rewinds.push(at);
        (state.forks, state.decoded) = (forks, Lsn::ZERO);
        state.files.clear();
        state.linked.clear();
        state.retired.clear();
        Ok(fork)
    }
}

impl Output for LogWriter {
    /// Writes the definition, unless the file has it.
    fn define(&mut self, definition: &Definition) -> disk::Result<()> {
        match self.defined.insert(definition.id) {
            true => self.append(&definition.entry),
            false => Ok(()),
        }
    }

    fn begin(&mut self, begin: Begin) -> disk::Result<()> {
        self.begin.clear();
        begin.write(&mut self.begin);
        self.file.append(&self.begin)
    }

    fn append(&mut self, events: &[u8]) -> disk::Result<()> {
        self.file.append(events)
    }

    /// Each linked file costs a sync, so a small one is copied. So is one that cannot be linked.
    fn append_spilled(&mut self, lsn: Lsn, spill: &Spill, spilled: Spilled) -> disk::Result<()> {
        let (linked, Spilled { key, length }) = (&self.log.0.spills, spilled);
        if length < self.file_size / 4 || linked.link(spill, key, lsn).is_err() {
            return spill.for_each_block(spilled, |events| self.file.append(events));
        }
        self.unsynced.push(linked.path(lsn));
        self.log.state().linked.insert(lsn, length);
        self.linked += length;
        (self.file).append(&entry::of_spill(Spilled { key: lsn, length }))?;
        self.file.flush()
    }

    fn end(&mut self, end_lsn: Lsn) -> disk::Result<()> {
        self.file.append(&entry::END)?;
        if self.file.length() + self.linked >= self.file_size {
            self.start_file(end_lsn)?;
        }
        Ok(())
    }
}

/// Removes the spill files of the transactions from `from` on.
fn remove_linked(log: &ChangeLog, from: Lsn) -> disk::Result<()> {
    let linked = &log.0.spills;
    (linked.list()?.range(from..)).try_for_each(|(&key, _)| linked.remove(key))
}

/// Returns the end of the last sound block that ends with a transaction and has none from `limit` on,
/// and the defect that ended the search, if one did.
pub(super) fn whole_transactions(
    log: &ChangeLog,
    mut reader: BlockReader,
    length: u64,
    limit: Lsn,
) -> (u64, Option<disk::Error>) {
    let mut end = block::START;
    let mut search = || {
        while reader.advance(length)? {
            let (mut entries, mut last) = (reader.entries(), tag::BEGIN);
            while let Some((entry, rest)) = entry::split(entries) {
                (entries, last) = (rest, entry[0]);
                if last == tag::BEGIN && Begin::parse(entry).is_none_or(|it| it.lsn >= limit) {
                    return Ok(());
                } else if last == tag::SPILL
                    && let Some(spilled) = entry::parse_spill(entry)
                {
                    log.0.spills.for_each_block(spilled, |_| Ok(()))?;
                }
            }
            if last == tag::END {
                end = reader.offset();
            }
        }
        Ok(())
    };
    let defect = search().err();
    (end, defect)
}
