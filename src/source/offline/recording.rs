//! A recording on disk: a directory with a catalog's seed, and the WAL from its start on.
//!
//! The seed is the server's raw files, and so does not depend on how waltee keeps a catalog.

use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::{BATCH, Replay, StoredWal};
use crate::catalog::Seed;
use crate::decode::State;
use crate::store::disk::{self, At, Format};
use crate::store::{Follow, Spool};
use crate::wal::{Cluster, InvalidWal, Lsn, Reader};

const MANIFEST_FILE: &str = "seed";
/// One zstd frame.
const WAL_FILE: &str = "wal.zst";
/// Its version is also that of the WAL's file.
const MANIFEST: Format = Format {
    name: "recording",
    version: 1,
};

#[derive(Serialize, Deserialize)]
struct Manifest {
    cluster: Cluster,
    /// Where the seed's rows are judged, and where the WAL ends.
    seed_end: Lsn,
    end: Lsn,
    /// A [`Seed`], compressed.
    seed: ByteBuf,
}

/// Writes the WAL first, so that a directory with a manifest is a whole recording.
pub fn save(dir: &Path, seed: &Seed, seed_end: Lsn, spool: &Spool, end: Lsn) -> Result<()> {
    let path = dir.join(WAL_FILE);
    let mut packer = packer(disk::create(&path)?, 3).at("write", &path)?;
    let mut wal = spool.reader(spool.head().timeline, seed.start, Follow::Flushed);
    let mut buffer = vec![0; BATCH];
    while wal.position() < end {
        let wanted = end.since(wal.position()).min(BATCH as u64) as usize;
        let read = wal.read(&mut buffer[..wanted])?;
        ensure!(read > 0, "the WAL ends at {}, before {end}", wal.position());
        packer.write_all(&buffer[..read]).at("write", &path)?;
    }
    disk::sync(&packer.finish().at("write", &path)?, &path)?;

    let mut packed = self::packer(Vec::new(), 9)?;
    packed.write_all(&postcard::to_stdvec(seed)?)?;
    let manifest = Manifest {
        cluster: spool.cluster(),
        seed_end,
        end,
        seed: packed.finish()?.into(),
    };
    Ok(MANIFEST.save(&dir.join(MANIFEST_FILE), &manifest)?)
}

/// Databases repeat each other's catalogs, megabytes apart, so the window is a long one.
fn packer<W: Write>(out: W, level: i32) -> io::Result<zstd::Encoder<'static, W>> {
    let mut encoder = zstd::Encoder::new(out, level)?;
    encoder.window_log(23)?;
    encoder.long_distance_matching(true)?;
    encoder.include_checksum(true)?;
    Ok(encoder)
}

pub fn open(dir: &Path) -> Result<Replay> {
    let manifest: Manifest = MANIFEST.load(&dir.join(MANIFEST_FILE))?.with_context(|| {
        format!(
            "{} is not a recording; make one with waltee record, or give --backup and --wal",
            dir.display()
        )
    })?;
    let seed: Seed = postcard::from_bytes(&zstd::decode_all(&manifest.seed[..])?)?;
    let open_wal = || {
        let path = dir.join(WAL_FILE);
        let unpacker = zstd::Decoder::new(File::open(&path).at("open", &path)?)?;
        anyhow::Ok(RecordedWal {
            unpacker,
            position: seed.start,
            end: manifest.end,
            path,
        })
    };
    let mut wal = open_wal()?;
    let mut redo = seed.redo();
    let mut reader = Reader::at_record(manifest.cluster, seed.start);
    let mut buffer = vec![0; BATCH];
    while wal.position < manifest.seed_end {
        let wanted = manifest.seed_end.since(wal.position).min(BATCH as u64) as usize;
        let read = wal.read(&mut buffer[..wanted])?;
        ensure!(read > 0, "{} ends before its seed does", wal.path.display());
        let mut input = &buffer[..read];
        while let Some(record) = reader
            .next(&mut input)
            .map_err(|invalid| wal.damaged(invalid))?
        {
            redo.apply(&record)
                .map_err(|invalid| wal.damaged(invalid))?;
        }
    }
    let seeded = redo
        .finish()
        .with_context(|| format!("the catalog in {} cannot be read", dir.display()))?;
    Ok(Replay {
        state: State::seeded(manifest.cluster, manifest.seed_end, seeded),
        wal: Box::new(wal),
        earlier: Box::new(open_wal()?),
        end: manifest.end,
    })
}

struct RecordedWal {
    unpacker: zstd::Decoder<'static, BufReader<File>>,
    position: Lsn,
    end: Lsn,
    path: PathBuf,
}

impl RecordedWal {
    fn damaged(&self, cause: impl std::fmt::Display) -> anyhow::Error {
        anyhow!(
            "{} is damaged: {cause}; use another copy of the recording",
            self.path.display()
        )
    }
}

impl StoredWal for RecordedWal {
    fn read(&mut self, buffer: &mut [u8]) -> Result<usize> {
        let read = self
            .unpacker
            .read(buffer)
            .map_err(|error| self.damaged(error))?;
        self.position += read as u64;
        if read == 0 && self.position < self.end {
            bail!(self.damaged(format_args!(
                "it ends at {}, not {}",
                self.position, self.end
            )));
        }
        Ok(read)
    }

    fn judge(&self, invalid: InvalidWal) -> Result<()> {
        Err(self.damaged(invalid))
    }
}
