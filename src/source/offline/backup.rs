//! A plain base backup as the seed, and its archive as the WAL.

use std::fs;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::replay::{Replay, TableFiles, WalFiles, require_decoded};
use crate::catalog::{RELSEG_SIZE, Seed, Shortfall, segment_path};
use crate::decode::{FileSource, PAGES_PER_READ, State};
use crate::source::seeding::BATCH;
use crate::store::disk::{self, At};
use crate::store::{Archive, TimelineHistory};
use crate::wal::headers::BlockNumber;
use crate::wal::{
    Action, Cluster, ControlFile, InvalidWal, Lsn, Major, PAGE_SIZE, Reader, RelFile, SegmentSize,
    Timeline, Xid,
};

impl Replay {
    pub fn of_backup(dir: &Path, archive: &Path) -> Result<Self> {
        let backup = Backup::open(dir, archive)?;
        let (cluster, history) = (backup.cluster, backup.history.clone());
        let archived = Archive::new(vec![archive.to_owned()], cluster, history, backup.start);
        ensure!(
            archived.end()? > backup.start,
            "{} holds no WAL from the backup's start on; give --wal the directory with segment {} or later ones",
            archive.display(),
            archived.segment_name(backup.start)
        );
        let (version, oldest) = (backup.control.catalog_version_no, backup.oldest_prepared());
        let mut seed = Seed::new(cluster.major, version, backup.start, oldest);
        // Nearly every seed needs this, and would find that out only by a replay.
        let newest_statuses = disk::list(&dir.join("pg_xact")).unwrap_or_default().pop();
        let mut wanted = Vec::from_iter(newest_statuses.map(|name| format!("pg_xact/{name}")));
        loop {
            wanted.extend(seed.wanted());
            if wanted.is_empty() {
                match backup.replay(&seed)? {
                    Ok(state) => {
                        let wal = backup.wal(state.position())?;
                        return Ok(Self {
                            state,
                            end: wal.end,
                            wal: Box::new(wal),
                            earlier: Box::new(backup.wal(backup.start)?),
                            tables: Some(Box::new(backup)),
                        });
                    }
                    Err(Shortfall::Files(paths)) => wanted = paths,
                    Err(reason) => bail!(
                        "the catalog in {} cannot be read: {reason}; use another backup",
                        dir.display()
                    ),
                }
            }
            for path in wanted.drain(..) {
                let content = read_if_exists(&dir.join(&path))?;
                seed.add(path, content);
            }
        }
    }
}

struct Backup {
    dir: PathBuf,
    /// The archive, and the backup's own `pg_wal`.
    wal_dirs: Vec<PathBuf>,
    cluster: Cluster,
    control: ControlFile,
    history: TimelineHistory,
    start: Lsn,
    /// A standby writes no record of a backup's end, which is then in the control file.
    of_standby: bool,
}

impl Backup {
    fn open(dir: &Path, archive: &Path) -> Result<Self> {
        let read = |name: &str| {
            let path = dir.join(name);
            let advice = "--backup takes what pg_basebackup --format=plain wrote, before any server has started in it";
            fs::read(&path)
                .at("read", &path)
                .map_err(|error| anyhow!("{error}; {advice}"))
        };
        let number = String::from_utf8_lossy(&read("PG_VERSION")?).trim().parse();
        let major = Major(number.context("PG_VERSION holds no major version")?);
        require_decoded(major)?;
        let control = ControlFile::parse(&read("global/pg_control")?)
            .context("global/pg_control is cut short")?;
        let label = String::from_utf8_lossy(&read("backup_label")?).into_owned();
        let field =
            |name: &str| (label.lines()).find_map(|it| it.strip_prefix(name)?.split(' ').next());
        ensure!(
            field("INCREMENTAL FROM LSN: ").is_none(),
            "{} is an incremental backup; run pg_combinebackup first",
            dir.display()
        );
        let start = field("START WAL LOCATION: ").and_then(|lsn| lsn.parse().ok());
        let timeline = field("START TIMELINE: ")
            .and_then(|number| number.parse().ok())
            .map(Timeline);
        let (start, timeline) = start
            .zip(timeline)
            .context("backup_label does not say where the backup starts")?;

        let wal_dirs: Vec<_> = [archive.to_owned()]
            .into_iter()
            .chain(Some(dir.join("pg_wal")).filter(|it| it.is_dir()))
            .collect();
        disk::list(archive)?;
        Ok(Self {
            dir: dir.to_owned(),
            cluster: Cluster {
                system_id: control.system_identifier,
                major,
                segment_size: SegmentSize::try_from(u64::from(control.xlog_seg_size))
                    .context("global/pg_control is damaged")?,
            },
            control,
            history: newest_history(archive, timeline, start)?,
            wal_dirs,
            start,
            of_standby: field("BACKUP FROM: ") == Some("standby"),
        })
    }

    fn oldest_prepared(&self) -> Option<Xid> {
        let names = disk::list(&self.dir.join("pg_twophase")).unwrap_or_default();
        let xids = names
            .iter()
            .filter_map(|name| Some(Xid(u64::from_str_radix(name, 16).ok()? as u32)));
        xids.reduce(|a, b| if b.precedes(a) { b } else { a })
    }

    fn wal(&self, from: Lsn) -> Result<ArchivedWal> {
        let (dirs, history) = (self.wal_dirs.clone(), self.history.clone());
        let archive = Archive::new(dirs, self.cluster, history, from);
        Ok(ArchivedWal {
            end: archive.end()?,
            archive,
            dir: self.wal_dirs[0].clone(),
            segment_size: self.cluster.segment_size,
        })
    }

    /// Replays to the backup's end, or beyond it to the first point at which the seed can end.
    fn replay(&self, seed: &Seed) -> Result<Result<State, Shortfall>> {
        let (mut redo, mut wal) = (seed.redo(), self.wal(self.start)?);
        let mut reader = Reader::at_record(self.cluster, self.start);
        redo.images_are_forced = !self.of_standby;
        let (mut buffer, mut complete, mut awaited) = (vec![0; BATCH], false, None);
        loop {
            let read = wal.read(&mut buffer)?;
            let mut input = &buffer[..read];
            while let Some(record) = reader
                .next(&mut input)
                .map_err(|invalid| wal.damaged(&invalid))?
            {
                let action = redo.apply(&record)?;
                let completes = match action {
                    Action::BackupEnd(start) => start == self.start,
                    _ => {
                        self.of_standby
                            && !complete
                            && record.end >= self.control.min_recovery_point
                    }
                };
                complete |= completes;
                // Deciding which rows are visible is far too slow to try at every commit.
                let may_finish = match (&action, awaited) {
                    (Action::Xact(xact), Some(xid)) => xact.includes(xid),
                    (Action::RunningXacts { oldest_running_xid }, Some(xid)) => {
                        xid.precedes(*oldest_running_xid)
                    }
                    (action, _) => matches!(action, Action::Checkpoint(_)),
                };
                if completes || complete && may_finish {
                    match redo.finish() {
                        Err(Shortfall::Undecided(xid)) => awaited = xid,
                        outcome => {
                            return Ok(outcome
                                .map(|seeded| State::seeded(self.cluster, record.end, seeded)));
                        }
                    }
                }
            }
            if read == 0 {
                bail!(wal.missing("the backup is not consistent without it"));
            }
        }
    }
}

impl TableFiles for Backup {
    fn open(&self) -> Result<(Box<dyn FileSource + '_>, Lsn)> {
        let (backup, wal) = (self, self.wal(self.start)?);
        Ok((Box::new(BackupFiles { backup, wal }), self.start))
    }

    fn wal_from(&self, position: Lsn) -> Result<Box<dyn WalFiles>> {
        Ok(Box::new(self.wal(position)?))
    }
}

struct BackupFiles<'a> {
    backup: &'a Backup,
    wal: ArchivedWal,
}

impl FileSource for BackupFiles<'_> {
    /// No page is ahead of the backup's end, which decoding has passed.
    fn read_pages(&mut self, file: RelFile, first: BlockNumber) -> Result<(Vec<u8>, Lsn)> {
        let Backup {
            dir,
            cluster,
            control,
            ..
        } = self.backup;
        let (version, segment) = (control.catalog_version_no, first / RELSEG_SIZE);
        let path = dir.join(segment_path(cluster.major, version, file, segment));
        let (mut pages, size) = (Vec::new(), |pages| u64::from(pages) * PAGE_SIZE as u64);
        let read = fs::File::open(&path).and_then(|mut file| {
            file.seek(SeekFrom::Start(size(first % RELSEG_SIZE)))?;
            file.take(size(PAGES_PER_READ)).read_to_end(&mut pages)
        });
        match read.at("read", &path) {
            Err(error) if !error.is_missing() => Err(error.into()),
            _ => Ok((pages, Lsn::ZERO)),
        }
    }

    fn read_wal(&mut self, buffer: &mut [u8]) -> Result<usize> {
        let read = self.wal.read(buffer)?;
        ensure!(
            read > 0,
            self.wal.missing("the backup is not consistent without it")
        );
        Ok(read)
    }
}

/// Returns the newest timeline in the archive that descends from the backup, as recovery would choose.
fn newest_history(archive: &Path, timeline: Timeline, start: Lsn) -> Result<TimelineHistory> {
    for name in disk::list(archive)?.iter().rev() {
        let number = name
            .strip_suffix(".history")
            .and_then(|hex| u32::from_str_radix(hex, 16).ok());
        if let Some(number) = number {
            let path = archive.join(name);
            let history =
                TimelineHistory::parse(Timeline(number), &fs::read(&path).at("read", &path)?);
            let history = history.with_context(|| format!("{} is damaged", path.display()))?;
            if history.contains(timeline) && history.timeline_at(start) == timeline {
                return Ok(history);
            }
        }
    }
    Ok(TimelineHistory::root(timeline))
}

fn read_if_exists(path: &Path) -> disk::Result<Option<Vec<u8>>> {
    disk::unless_missing(fs::read(path).at("read", path))
}

struct ArchivedWal {
    archive: Archive,
    dir: PathBuf,
    segment_size: SegmentSize,
    end: Lsn,
}

impl ArchivedWal {
    fn missing(&self, consequence: &str) -> anyhow::Error {
        let name = self.archive.segment_name(self.archive.position());
        anyhow!(
            "segment {name} is missing from {}, or cut short, and {consequence}; restore it there, uncompressed",
            self.dir.display()
        )
    }

    fn damaged(&self, invalid: &InvalidWal) -> anyhow::Error {
        let name = self.archive.segment_name(invalid.lsn);
        let offset = self.segment_size.offset(invalid.lsn);
        anyhow!(
            "segment {name} is damaged at offset {offset}: {invalid}; restore another copy of it"
        )
    }
}

impl WalFiles for ArchivedWal {
    fn read(&mut self, buffer: &mut [u8]) -> Result<usize> {
        let read = self.archive.read(buffer)?;
        let position = self.archive.position();
        let in_last_segment = position + self.segment_size.bytes() > self.end;
        ensure!(
            read > 0 || position >= self.end || in_last_segment && self.archive.is_in_partial(),
            self.missing("the archive does not end before it")
        );
        Ok(read)
    }

    /// `pg_receivewal` fills the segment that it is writing with zeros.
    fn check_end(&self, invalid: InvalidWal) -> Result<()> {
        let in_last_segment = invalid.lsn + self.segment_size.bytes() >= self.end;
        ensure!(invalid.blank && in_last_segment, self.damaged(&invalid));
        Ok(())
    }
}
