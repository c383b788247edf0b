//! A recording on disk: a directory with a catalog's seed, and the WAL from its start on.
//!
//! The seed is the server's raw files, and so does not depend on how waltee keeps a catalog.

use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::replay::{Replay, WalFiles};
use super::stored::{MANIFEST, Manifest};
use crate::catalog::{Seed, stored};
use crate::decode::State;
use crate::source::seeding::{self, BATCH};
use crate::store::disk::{self, At};
use crate::store::{Follow, Spool};
use crate::stored::Stores;
use crate::wal::{Cluster, InvalidWal, Lsn, Major, SystemId};

const MANIFEST_FILE: &str = "seed";
/// One zstd frame.
const WAL_FILE: &str = "wal.zst";

/// Saves a recording. The WAL is written first, so that a directory with a manifest is a whole recording.
pub fn save(dir: &Path, seed: &Seed, seed_end: Lsn, spool: &Spool, end: Lsn) -> Result<()> {
    let path = dir.join(WAL_FILE);
    let mut encoder = compressor(disk::create(&path)?, 3).at("write", &path)?;
    let mut wal = spool.reader(spool.head().timeline, seed.start, Follow::Flushed);
    let mut buffer = vec![0; BATCH];
    while wal.position() < end {
        let wanted = end.since(wal.position()).min(BATCH as u64) as usize;
        let read = wal.read(&mut buffer[..wanted])?;
        ensure!(read > 0, "the WAL ends at {}, before {end}", wal.position());
        encoder.write_all(&buffer[..read]).at("write", &path)?;
    }
    disk::sync(&encoder.finish().at("write", &path)?, &path)?;

    let mut compressed = compressor(Vec::new(), 9)?;
    compressed.write_all(&postcard::to_stdvec(&stored::Seed::of(seed))?)?;
    let cluster = spool.cluster();
    let manifest = Manifest {
        system_id: cluster.system_id.0,
        major: cluster.major.0,
        segment_size: cluster.segment_size.bytes(),
        seed_end: seed_end.0,
        end: end.0,
        seed: compressed.finish()?.into(),
    };
    Ok(MANIFEST.save(&dir.join(MANIFEST_FILE), &manifest)?)
}

/// Returns an encoder with a long window, since databases repeat each other's catalogs far apart.
fn compressor<W: Write>(out: W, level: i32) -> io::Result<zstd::Encoder<'static, W>> {
    let mut encoder = zstd::Encoder::new(out, level)?;
    encoder.window_log(23)?;
    encoder.long_distance_matching(true)?;
    encoder.include_checksum(true)?;
    Ok(encoder)
}

impl Replay {
    pub fn of_recording(dir: &Path) -> Result<Self> {
        let manifest: Manifest = MANIFEST.load(&dir.join(MANIFEST_FILE))?.with_context(|| {
            format!(
                "{} is not a recording; make one with waltee record, or give --backup and --wal",
                dir.display()
            )
        })?;
        let cluster = Cluster {
            system_id: SystemId(manifest.system_id),
            major: Major(manifest.major),
            segment_size: manifest.segment_size.try_into()?,
        };
        let (seed_end, end) = (Lsn(manifest.seed_end), Lsn(manifest.end));
        let seed: stored::Seed = postcard::from_bytes(&zstd::decode_all(&manifest.seed[..])?)?;
        let seed = seed.load().context("the recording's seed is malformed")?;
        let open_wal = || {
            let path = dir.join(WAL_FILE);
            let decoder = zstd::Decoder::new(File::open(&path).at("open", &path)?)?;
            anyhow::Ok(RecordedWal {
                decoder,
                position: seed.start,
                end,
                path,
            })
        };
        let mut wal = open_wal()?;
        let read = |buffer: &mut [u8]| match wal.read(buffer)? {
            0 => bail!("{} ends before its seed does", wal.path.display()),
            read => Ok(read),
        };
        let (seeded, _) = seeding::replay(&seed, cluster, seed_end, read).map_err(|error| {
            match error.downcast::<InvalidWal>() {
                Ok(invalid) => wal.damaged(invalid),
                Err(other) => other,
            }
        })?;
        let seeded =
            seeded.with_context(|| format!("the catalog in {} cannot be read", dir.display()))?;
        Ok(Self {
            state: State::seeded(cluster, seed_end, seeded),
            wal: Box::new(wal),
            earlier: Box::new(open_wal()?),
            tables: None,
            end,
        })
    }
}

struct RecordedWal {
    decoder: zstd::Decoder<'static, BufReader<File>>,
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

impl WalFiles for RecordedWal {
    fn read(&mut self, buffer: &mut [u8]) -> Result<usize> {
        let read = self
            .decoder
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

    fn check_end(&self, invalid: InvalidWal) -> Result<()> {
        Err(self.damaged(invalid))
    }
}
