//! Creating a spool, and opening one after a stop or a crash.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::watch;

use super::{
    Follow, Head, MANIFEST_FILE, PARTIAL, ReadError, SegmentFile, Shared, Spool, State,
    TimelineHistory, segments,
};
use crate::store::disk::{self, At};
use crate::store::stored::{SPOOL, SpoolManifest};
use crate::stored::Stores;
use crate::wal::{self, Cluster, Lsn, PAGE_SIZE, Timeline};

/// The bytes before the first record of a segment that continues none.
const SEGMENT_HEADER: u64 = 40;

impl Spool {
    /// Whether `dir` holds a spool.
    pub fn exists(dir: &Path) -> bool {
        dir.join(MANIFEST_FILE).exists()
    }

    /// Returns the cluster of the spool in `dir`. Nothing is written.
    pub fn cluster_of(dir: &Path) -> disk::Result<Cluster> {
        Ok(read_manifest(dir)?.0)
    }

    /// Creates an empty spool that begins with the segment of `start`.
    pub fn create(
        dir: &Path,
        cluster: Cluster,
        history: &TimelineHistory,
        start: Lsn,
    ) -> disk::Result<Self> {
        disk::create_dir(dir)?;
        // An earlier attempt may have got as far as its empty first segment.
        for segment in segments(dir, cluster.segment_size)? {
            if fs::metadata(&segment.path).at("read", &segment.path)?.len() > 0 {
                let problem = "it is missing, though WAL lies beside it";
                return Err(disk::Error::damaged(&dir.join(MANIFEST_FILE), 0, problem));
            }
            disk::remove(&segment.path)?;
        }
        let spool = Self::new(dir, cluster, history.clone(), BTreeMap::new());
        let start = cluster.segment_size.floor(start);
        disk::create(&disk::with_suffix(
            &spool.segment_path(history, start),
            PARTIAL,
        ))?;
        spool.remember(history)?;
        spool.save_manifest(history.timeline())?;
        spool.set_extent(start, start);
        Ok(spool)
    }

    /// Whose WAL is in `dir`, and through which timelines. It only reads.
    pub fn lineage(dir: &Path) -> disk::Result<(Cluster, TimelineHistory)> {
        let (cluster, timeline) = read_manifest(dir)?;
        let known = read_histories(dir)?;
        let history = match known.get(&timeline) {
            Some(history) => history.clone(),
            None => {
                let path = dir.join(TimelineHistory::file_name(timeline));
                let problem = "it is missing; copy it from the primary's pg_wal";
                return Err(disk::Error::damaged(&path, 0, problem));
            }
        };
        Ok((cluster, history))
    }

    /// Opens the spool in `dir`, and cuts off a torn tail.
    pub fn open(dir: &Path) -> disk::Result<Self> {
        let (cluster, history) = Self::lineage(dir)?;
        let known = read_histories(dir)?;
        let spool = Self::new(dir, cluster, history.clone(), known);
        let mut files = segments(dir, cluster.segment_size)?;
        files.retain(|file| spool.holds(&history, file));
        let (Some(first), Some(last)) = (files.first(), files.last()) else {
            let problem = "all its WAL segments are missing";
            return Err(disk::Error::damaged(dir, 0, problem));
        };
        let complete = files.iter().rposition(|file| !file.partial);
        let end = match &files[complete.map_or(0, |index| index + 1)..] {
            [] => last.start + cluster.segment_size.bytes(),
            tail => spool.repair(first.start, tail)?,
        };
        for name in disk::list(dir)? {
            if name.ends_with(disk::TEMPORARY) {
                disk::remove(&dir.join(name))?;
            }
        }
        disk::sync_dir(dir)?;
        spool.set_extent(first.start, end);
        Ok(spool)
    }

    /// Keeps as much of the partial segments as is valid, and returns where that ends.
    fn repair(&self, start: Lsn, tail: &[SegmentFile]) -> disk::Result<Lsn> {
        let size = self.segment_size();
        let trusted = tail[0].start;
        let mut stored = trusted;
        for segment in tail {
            if segment.start == stored {
                stored += disk::settle(&segment.path)?.min(size.bytes());
            }
        }
        self.set_extent(start, stored);
        let end = self.valid_end(trusted)?.clamp(trusted, stored);
        for segment in tail {
            let kept = end.since(segment.start).min(size.bytes());
            if segment.start > end {
                disk::remove(&segment.path)?;
                continue;
            }
            let file = disk::open(&segment.path)?;
            file.set_len(kept).at("truncate", &segment.path)?;
            disk::sync(&file, &segment.path)?;
            if kept == size.bytes() {
                disk::rename(&segment.path, &segment.path.with_extension(""))?;
            }
        }
        Ok(end)
    }

    /// Returns the end of the last record that is whole. The record that spans `trusted` must be checked
    /// too, so this looks back ever further for its start.
    fn valid_end(&self, trusted: Lsn) -> disk::Result<Lsn> {
        let mut back = 0;
        loop {
            let from = Lsn(trusted.0.saturating_sub(back)).max(self.start());
            let (first, end) = self.scan(from, trusted)?;
            if from == self.start() || first.is_some_and(|it| it <= trusted + SEGMENT_HEADER) {
                return Ok(end);
            }
            back = (back * 4).max(PAGE_SIZE as u64);
        }
    }

    /// Where the first record after the page boundary `from` starts, and the last valid one ends.
    fn scan(&self, from: Lsn, trusted: Lsn) -> disk::Result<(Option<Lsn>, Lsn)> {
        let mut source = self.reader(self.head().timeline, from, Follow::Written);
        let mut records = wal::Reader::at_page(self.cluster(), from);
        let (mut buffer, mut first) = (vec![0; 256 << 10], None);
        loop {
            let mut input = match source.read(&mut buffer) {
                Ok(length @ 1..) => &buffer[..length],
                Err(ReadError::Disk(error)) if source.position() >= trusted => return Err(error),
                // Damage to older segments is for their readers to report.
                _ => return Ok((first, records.end())),
            };
            loop {
                match records.next(&mut input) {
                    Ok(Some(record)) => first = first.or(Some(record.lsn)),
                    Ok(None) => break,
                    Err(_) => return Ok((first, records.end())),
                }
            }
        }
    }

    fn new(
        dir: &Path,
        cluster: Cluster,
        history: TimelineHistory,
        known: BTreeMap<Timeline, TimelineHistory>,
    ) -> Self {
        let head = Head {
            timeline: history.timeline(),
            written: Lsn::ZERO,
            relayed: Lsn::ZERO,
            flushed: Lsn::ZERO,
            settled: Lsn::ZERO,
        };
        let state = State {
            head,
            start: Lsn::ZERO,
            hold: Lsn::MAX,
            pauses: Vec::new(),
            history,
            known,
        };
        Self(Arc::new(Shared {
            dir: dir.to_owned(),
            cluster,
            state: Mutex::new(state),
            head: watch::Sender::new(head),
            synced: watch::Sender::new(head),
            old_end: Mutex::default(),
        }))
    }

    fn set_extent(&self, start: Lsn, end: Lsn) {
        self.update(|state| {
            state.start = start;
            (state.head.written, state.head.flushed) = (end, end);
        });
    }
}

fn read_manifest(dir: &Path) -> disk::Result<(Cluster, Timeline)> {
    let path = dir.join(MANIFEST_FILE);
    let missing = || disk::Error::damaged(&path, 0, "it is missing");
    let manifest: SpoolManifest = SPOOL.load(&path)?.ok_or_else(missing)?;
    let malformed = || disk::Error::damaged(&path, 0, "its segment size is impossible");
    Ok((
        manifest.cluster.load().ok_or_else(malformed)?,
        manifest.timeline,
    ))
}

fn read_histories(dir: &Path) -> disk::Result<BTreeMap<Timeline, TimelineHistory>> {
    // The first timeline has no file.
    let mut known = BTreeMap::from([(Timeline(1), TimelineHistory::root(Timeline(1)))]);
    for name in disk::list(dir)? {
        let number = name.strip_suffix(".history");
        if let Some(number) = number.and_then(|it| u32::from_str_radix(it, 16).ok()) {
            let path = dir.join(&name);
            let file = fs::read(&path).at("read", &path)?;
            let history = TimelineHistory::parse(Timeline(number), &file)
                .map_err(|it| disk::Error::damaged(&path, it.offset as u64, it.to_string()))?;
            known.insert(history.timeline(), history);
        }
    }
    Ok(known)
}
