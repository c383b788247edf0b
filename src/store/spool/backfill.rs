//! Extending the spool into the past.

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;

use super::{Spool, TimelineHistory, lock};
use crate::store::disk::{self, At};
use crate::wal::Lsn;

/// Older WAL on its way into the spool, which gains all of it or none. Its calls block, and a
/// spool may have only one at a time.
pub struct Backfill {
    spool: Spool,
    history: TimelineHistory,
    from: Lsn,
    position: Lsn,
    until: Lsn,
    /// The segments so far, under their final names; on disk they are temporary files.
    segments: Vec<PathBuf>,
    file: Option<File>,
}

impl Backfill {
    /// Begins to fill from the segment that holds `from` up to the spool's start.
    pub fn new(spool: &Spool, from: Lsn) -> Self {
        let until = spool.start();
        let from = spool.segment_size().floor(from).min(until);
        Self {
            spool: spool.clone(),
            history: spool.history(),
            from,
            position: from,
            until,
            segments: Vec::new(),
            file: None,
        }
    }

    /// Returns the position of the next byte that it needs, if it needs any.
    pub fn wanted(&self) -> Option<Lsn> {
        (self.position < self.until).then_some(self.position)
    }

    /// Takes the WAL at [`Self::wanted`], and drops what the spool has already.
    pub fn append(&mut self, mut wal: &[u8]) -> disk::Result<()> {
        let size = self.spool.segment_size();
        while let Some(at) = self.wanted().filter(|_| !wal.is_empty()) {
            let complete = self.spool.segment_path(&self.history, at);
            let path = disk::with_suffix(&complete, disk::TEMPORARY);
            let mut file = match self.file.take() {
                Some(file) => file,
                None => {
                    self.segments.push(complete);
                    disk::create(&path)?
                }
            };
            let room = (size.bytes() - size.offset(at)) as usize;
            let (piece, rest) = wal.split_at(wal.len().min(room));
            file.write_all(piece).at("write", &path)?;
            if piece.len() == room {
                disk::sync(&file, &path)?;
            } else {
                self.file = Some(file);
            }
            (self.position, wal) = (at + piece.len() as u64, rest);
        }
        Ok(())
    }

    /// Adds the segments, newest first so that a crash leaves no hole. It adds nothing if they
    /// are incomplete, or no longer adjoin the spool.
    pub fn finish(mut self) -> disk::Result<()> {
        let spool = self.spool.clone();
        let _old_end = lock(&spool.0.old_end);
        if self.position == spool.start() && self.history == spool.history() {
            while let Some(path) = self.segments.pop() {
                disk::rename(&disk::with_suffix(&path, disk::TEMPORARY), &path)?;
            }
            spool.update(|state| state.start = self.from);
        }
        Ok(())
    }
}

impl Drop for Backfill {
    fn drop(&mut self) {
        for path in &self.segments {
            // What stays is removed at the next start.
            disk::remove(&disk::with_suffix(path, disk::TEMPORARY)).ok();
        }
    }
}
