//! The transactions that never left a failed primary, decoded from the `pg_wal` on its disk.
//!
//! A failover keeps the decoder's state at the end of what waltee received, and waltee's slot has
//! kept all later WAL on that disk. Decoding goes on from there in a temporary directory, into a
//! change log that continues the orphans'. Nothing else is written to.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use tempfile::TempDir;
use tokio_util::sync::CancellationToken;

use crate::decode::{DecodeError, Decoder, Files, State};
use crate::source::seeding::BATCH;
use crate::store::disk::{self, At};
use crate::store::{
    Archive, ChangeLog, Checkpoints, Fork, LogWriter, SourceDir, Spill, TimelineHistory,
};
use crate::wal::{Cluster, Lsn, PAGE_SIZE, Reader, Timeline};

/// A failover's orphans and the transactions after them. The log lasts as long as this.
pub struct Unsent {
    pub log: ChangeLog,
    /// Where the WAL that waltee received ends, and that on the disk.
    pub received: Lsn,
    pub end: Lsn,
    _scratch: TempDir,
}

/// The WAL of the old timeline in a `pg_wal`.
struct OldWal {
    dir: PathBuf,
    cluster: Cluster,
    timeline: Timeline,
}

impl Unsent {
    /// `wal` is the failed primary's data directory, or its `pg_wal`.
    pub fn decode(fork: &Fork, wal: &Path) -> Result<Self> {
        let (kept, scratch) = (fork.decoder_files(), tempfile::tempdir()?);
        let no_state = || {
            let dir = fork.dir.display();
            format!(
                "{dir} has no state of the decoder to go on from; use waltee replay --backup, with the WAL since that backup"
            )
        };
        ensure!(kept.checkpoints().exists(), no_state());
        let checkpoints = Checkpoints::open(kept.checkpoints())?;
        let checkpoint = checkpoints.newest().with_context(no_state)?;
        let state = checkpoints.load(checkpoint.position, State::load)?;
        let wal = OldWal {
            dir: Some(wal.join("pg_wal"))
                .filter(|it| it.is_dir())
                .unwrap_or(wal.to_owned()),
            cluster: state.cluster(),
            timeline: checkpoint.timeline,
        };
        let (own, received) = (SourceDir::at(scratch.path().to_owned()), state.position());
        wal.require_segment(received)?;

        let open = |part: fn(&SourceDir) -> PathBuf, is_written: bool| {
            let files = Spill::temporary(part(&own))?;
            borrow(&part(&kept), &part(&own), is_written).map(|()| files)
        };
        let files = Files {
            spill: open(SourceDir::spill, true)?,
            pages: open(SourceDir::pages, true)?,
            toast: open(SourceDir::toast, false)?,
        };
        let settings = state.settings();
        let no_earlier = |_| Err::<fn(&mut [u8]) -> Result<usize>, _>(anyhow!(no_state()));
        let mut decoder = Decoder::new(state, files, settings, no_earlier)?;
        let no_waiting = CancellationToken::new();
        no_waiting.cancel();
        let start = fork.end()?.min(received);
        let mut log = LogWriter::create(&ChangeLog::new(own.log()), start, &no_waiting)?;
        let (mut archive, mut buffer) = (wal.open(received), vec![0; BATCH]);
        loop {
            let read = archive.read(&mut buffer)?;
            match decoder.decode(&buffer[..read], &mut log) {
                Ok(()) if read > 0 => {}
                Ok(()) | Err(DecodeError::Wal(_)) => break,
                Err(error) => return Err(error.into()),
            }
        }
        let end = decoder.state().position();
        wal.require_end(end)?;
        log.publish(checkpoint.timeline, end)?;
        borrow(&fork.dir, &own.log(), false)?;
        match ChangeLog::inspect(own.log())? {
            (_, Some(defect)) => bail!(defect),
            (log, None) => Ok(Self {
                log,
                received,
                end,
                _scratch: scratch,
            }),
        }
    }
}

impl OldWal {
    fn open(&self, position: Lsn) -> Archive {
        let history = TimelineHistory::root(self.timeline);
        Archive::new(vec![self.dir.clone()], self.cluster, history, position)
    }

    /// Fails unless the segment in which waltee's WAL ends is there, and is the cluster's.
    fn require_segment(&self, received: Lsn) -> Result<()> {
        disk::list(&self.dir)?;
        let size = self.cluster.segment_size;
        // At a segment's end, the next one need not have been begun.
        let candidates = [received, Lsn(received.0 - 1)].map(|it| size.floor(it));
        ensure!(
            self.is_written(candidates[0])? || self.is_written(candidates[1])?,
            "{} does not have segment {} of cluster {}; give the failed primary's pg_wal as it was before pg_rewind, or copy that segment there from an archive",
            self.dir.display(),
            self.open(received).segment_name(received),
            self.cluster.system_id
        );
        Ok(())
    }

    /// The WAL ends where recovery would end it, at the first record that is not whole. It fails if
    /// records follow that on a later page, which only damage explains.
    fn require_end(&self, end: Lsn) -> Result<()> {
        let last = self.open(end).end()?;
        let mut page = Lsn((end.0 + 1).next_multiple_of(PAGE_SIZE as u64));
        let size = self.cluster.segment_size;
        while page < last {
            let (mut records, mut buffer) = (Reader::at_page(self.cluster, page), [0; PAGE_SIZE]);
            let read = self.open(page).read(&mut buffer)?;
            ensure!(
                !matches!(records.next(&mut &buffer[..read]), Ok(Some(_))),
                "segment {} in {} is missing or damaged at offset {}, and WAL follows at {page}; restore it from an archive, or to read up to there, give a copy of the directory that is cut short at that offset",
                self.open(end).segment_name(end),
                self.dir.display(),
                size.offset(end)
            );
            // Beyond the segment that has the end, each one's start tells whether it was written.
            page += match size.floor(page) == size.floor(end) {
                true => PAGE_SIZE as u64,
                false => size.bytes(),
            };
        }
        Ok(())
    }

    /// Whether the segment's header is this cluster's, at this position.
    fn is_written(&self, segment: Lsn) -> Result<bool> {
        let mut page = [0; 64];
        let read = self.open(segment).read(&mut page)?;
        let mut records = Reader::at_page(self.cluster, segment);
        Ok(read > 0 && records.next(&mut &page[..read]).is_ok())
    }
}

/// Gives `to` the files of `from` that it lacks: copies if they may be written to, and else links.
fn borrow(from: &Path, to: &Path, is_written: bool) -> Result<()> {
    let names = disk::unless_missing(disk::list(from))?.unwrap_or_default();
    for name in names {
        let (old, new) = (std::path::absolute(from.join(&name))?, to.join(&name));
        if old.is_file() && !new.exists() {
            match is_written {
                true => fs::copy(&old, &new).map(drop).at("copy", &old)?,
                false => symlink(&old, &new).at("link", &old)?,
            }
        }
    }
    Ok(())
}
