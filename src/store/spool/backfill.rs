//! Extending the spool into the past.
//!
//! Older WAL gathers in a directory of its own until it adjoins the spool, so a fetch that is cut
//! goes on where it stopped. A segment there has its final name once it is complete and synced.

use std::fs::{self, File};
use std::io::{Seek, SeekFrom, Write};
use std::path::PathBuf;

use super::{Spool, TimelineHistory};
use crate::store::disk::{self, At};
use crate::wal::Lsn;

const DIRECTORY: &str = "backfill";

/// Older WAL on its way into the spool, which gains all of it or none. Its calls block, and a
/// spool may have only one at a time.
pub struct Backfill {
    spool: Spool,
    history: TimelineHistory,
    from: Lsn,
    position: Lsn,
    until: Lsn,
    file: Option<File>,
}

impl Backfill {
    /// Begins to fill from the segment that holds `from` up to the spool's start, with what earlier
    /// fetches have left.
    pub fn new(spool: &Spool, from: Lsn) -> Self {
        let until = spool.start();
        let from = spool.segment_size().floor(from).min(until);
        let mut backfill = Self {
            spool: spool.clone(),
            history: spool.history(),
            from,
            position: from,
            until,
            file: None,
        };
        backfill.skip_fetched();
        backfill
    }

    /// Removes what earlier fetches have left.
    pub fn discard(spool: &Spool) -> disk::Result<()> {
        Self::remove(spool, |_| true)
    }

    /// Removes the segments that are not synced, of which a power cut may have spoilt any part.
    pub fn discard_unsynced(spool: &Spool) -> disk::Result<()> {
        Self::remove(spool, |name| name.ends_with(disk::TEMPORARY))
    }

    /// Returns the position of the next byte that it needs, if it needs any.
    pub fn wanted(&self) -> Option<Lsn> {
        (self.position < self.until).then_some(self.position)
    }

    /// Takes the WAL at [`Self::wanted`], and drops it from the first byte that is there already.
    pub fn append(&mut self, mut wal: &[u8]) -> disk::Result<()> {
        let size = self.spool.segment_size();
        while let Some(at) = self.wanted().filter(|_| !wal.is_empty()) {
            let complete = self.path(at);
            let path = disk::with_suffix(&complete, disk::TEMPORARY);
            let mut file = match self.file.take() {
                Some(file) => file,
                None if size.offset(at) == 0 => {
                    disk::create_dir(&directory(&self.spool))?;
                    disk::create(&path)?
                }
                None => {
                    let mut file = disk::open(&path)?;
                    file.seek(SeekFrom::Start(size.offset(at)))
                        .at("write", &path)?;
                    file
                }
            };
            let room = (size.bytes() - size.offset(at)) as usize;
            let (piece, rest) = wal.split_at(wal.len().min(room));
            file.write_all(piece).at("write", &path)?;
            let end = at + piece.len() as u64;
            (self.position, wal) = (end, rest);
            if piece.len() < room {
                self.file = Some(file);
                break;
            }
            disk::sync(&file, &path)?;
            disk::rename(&path, &complete)?;
            self.skip_fetched();
            if self.position != end {
                break;
            }
        }
        Ok(())
    }

    /// Adds the segments, newest first so that a crash leaves no hole. It discards them if they
    /// are incomplete, or no longer adjoin the spool.
    pub fn finish(self) -> disk::Result<()> {
        let spool = &self.spool;
        let _old_end = spool.0.old_end.lock();
        if self.position != spool.start() || self.history != spool.history() {
            return Self::discard(spool);
        }
        let mut start = self.until;
        while start > self.from {
            start = Lsn(start.0 - spool.segment_size().bytes());
            disk::rename(&self.path(start), &spool.segment_path(&self.history, start))?;
            spool.update(|state| state.start = start);
        }
        // Yet older segments stay for the reader that asked for them.
        Self::remove(spool, |_| false)
    }

    /// Moves from the start of a segment to the first byte that has not been fetched.
    fn skip_fetched(&mut self) {
        let size = self.spool.segment_size().bytes();
        while self.position < self.until {
            let complete = self.path(self.position);
            if complete.metadata().is_ok_and(|it| it.len() == size) {
                self.position += size;
                continue;
            }
            // A temporary file of full length is one whose sync failed.
            let partial = disk::with_suffix(&complete, disk::TEMPORARY).metadata();
            self.position += partial.map_or(0, |it| it.len() % size);
            return;
        }
    }

    /// The name has the timeline, so WAL of an abandoned branch is never taken up.
    fn path(&self, lsn: Lsn) -> PathBuf {
        let in_spool = self.spool.segment_path(&self.history, lsn);
        directory(&self.spool).join(in_spool.file_name().unwrap_or_default())
    }

    /// Removes the chosen files, and the directory if that leaves it empty.
    fn remove(spool: &Spool, chosen: impl Fn(&str) -> bool) -> disk::Result<()> {
        let directory = directory(spool);
        let Some(names) = disk::unless_missing(disk::list(&directory))? else {
            return Ok(());
        };
        for name in names.iter().filter(|name| chosen(name)) {
            disk::remove(&directory.join(name))?;
        }
        fs::remove_dir(&directory).ok();
        Ok(())
    }
}

fn directory(spool: &Spool) -> PathBuf {
    spool.0.dir.join(DIRECTORY)
}
