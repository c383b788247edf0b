//! Reading WAL from plain directories of segment files, such as an archive.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use super::TimelineHistory;
use super::disk::{self, At};
use crate::wal::{Cluster, Lsn};

/// The WAL of one timeline's history, from a position on.
pub struct Archive {
    /// A segment is taken from the first that has it.
    dirs: Vec<PathBuf>,
    cluster: Cluster,
    history: TimelineHistory,
    position: Lsn,
    segment: Option<(Lsn, File, PathBuf)>,
}

impl Archive {
    pub fn new(
        dirs: Vec<PathBuf>,
        cluster: Cluster,
        history: TimelineHistory,
        position: Lsn,
    ) -> Self {
        Self {
            dirs,
            cluster,
            history,
            position,
            segment: None,
        }
    }

    pub fn position(&self) -> Lsn {
        self.position
    }

    /// Returns the name of the segment that holds `lsn`. A new timeline's first segment repeats what came
    /// before the switch.
    pub fn segment_name(&self, lsn: Lsn) -> String {
        let size = self.cluster.segment_size;
        size.file_name(
            self.history
                .timeline_at(size.floor(lsn) + (size.bytes() - 1)),
            lsn,
        )
    }

    /// Returns the end of the last segment that is there, whatever may be missing before it. One with a
    /// suffix counts too, so that a compressed archive does not pass for an empty one.
    pub fn end(&self) -> disk::Result<Lsn> {
        let size = self.cluster.segment_size;
        let mut end = Lsn::ZERO;
        for dir in &self.dirs {
            for name in disk::list(dir)? {
                let name = name.split(['.', '-']).next().unwrap_or_default();
                let ours = size
                    .parse_file_name(name)
                    .filter(|it| self.segment_name(it.1) == name);
                end = ours.map_or(end, |(_, start)| end.max(start + size.bytes()));
            }
        }
        Ok(end)
    }

    /// Fills as much of `buffer` as one segment has. Zero means that the WAL here is not there.
    pub fn read(&mut self, buffer: &mut [u8]) -> disk::Result<usize> {
        let size = self.cluster.segment_size;
        let start = size.floor(self.position);
        if self.segment.as_ref().is_none_or(|open| open.0 != start) {
            self.segment = self.open(start)?;
        }
        let Some((_, file, path)) = &self.segment else {
            return Ok(0);
        };
        let offset = size.offset(self.position);
        let length = (size.bytes() - offset).min(buffer.len() as u64) as usize;
        let read = file
            .read_at(&mut buffer[..length], offset)
            .at("read", path)?;
        self.position += read as u64;
        Ok(read)
    }

    /// Whether the last read was from a segment that was still being written.
    pub fn is_in_partial(&self) -> bool {
        let path = self.segment.as_ref().map(|(_, _, path)| path);
        path.is_some_and(|path| path.extension().is_some())
    }

    fn open(&self, start: Lsn) -> disk::Result<Option<(Lsn, File, PathBuf)>> {
        let name = self.segment_name(start);
        let partial = format!("{name}.partial");
        // A spool may complete the segment between two looks.
        for path in [&name, &partial, &name]
            .iter()
            .flat_map(|name| self.dirs.iter().map(move |dir| dir.join(name)))
        {
            match disk::open_to_read(&path) {
                Err(error) if error.is_missing() => {}
                file => return Ok(Some((start, file?, path))),
            }
        }
        Ok(None)
    }
}
