//! Checkpoints: the decoder's state at a record boundary, from which decoding can start again.
//!
//! A checkpoint is written only after the change log and the spill files that it names are
//! synced. Several are kept, since a failover may fork the WAL before the newest.

use std::path::PathBuf;
use std::{io, panic, thread};

use rustc_hash::FxHashSet;
use serde::Serialize;
use serde_bytes::Bytes;

use super::Checkpoint;
use super::disk::{self, At};
use super::stored::{self, CHECKPOINT};
use crate::stored::Stores;
use crate::wal::Lsn;

const MOST_KEPT: usize = 8;
/// After a checkpoint of this size, the next is worth a second thread. The decoder waits for it.
const LARGE: u64 = 1 << 20;

pub struct Checkpoints {
    dir: PathBuf,
    /// Oldest first.
    kept: Vec<Checkpoint>,
}

impl Checkpoints {
    /// A damaged checkpoint is reported and removed if another can stand in for it.
    pub fn open(dir: PathBuf) -> disk::Result<Self> {
        disk::create_dir(&dir)?;
        let (mut kept, mut damaged) = (Vec::new(), Vec::new());
        for name in disk::list(&dir)? {
            let path = dir.join(&name);
            if name.ends_with(disk::TEMPORARY) {
                disk::remove(&path)?;
                continue;
            }
            match CHECKPOINT.load_with(&path, |_, body| Some(split(body)?.0)) {
                Ok(loaded) => kept.extend(loaded),
                Err(error @ disk::Error::Damaged { .. }) => damaged.push((path, error)),
                Err(error) => return Err(error),
            }
        }
        for (path, error) in damaged {
            if kept.is_empty() {
                return Err(error);
            }
            tracing::error!("{error}; decoding goes on from another checkpoint");
            disk::remove(&path)?;
        }
        Ok(Self { dir, kept })
    }

    pub fn oldest(&self) -> Option<&Checkpoint> {
        self.kept.first()
    }

    pub fn newest(&self) -> Option<&Checkpoint> {
        self.kept.last()
    }

    /// Returns the positions, oldest first.
    pub fn positions(&self) -> Vec<Lsn> {
        self.kept.iter().map(|it| it.position).collect()
    }

    /// Returns the size of the newest checkpoint's file.
    pub fn newest_size(&self) -> u64 {
        (self.newest()).map_or(0, |it| disk::size(&self.path(it.position)))
    }

    /// Returns the positions of the checkpoints that name a file which the newest does not.
    pub fn keeping_dead_files(&self) -> Vec<Lsn> {
        let live: FxHashSet<_> = self.newest().iter().flat_map(|it| &it.spilled).collect();
        let keeps_dead = |it: &&Checkpoint| it.spilled.iter().any(|key| !live.contains(key));
        let keeping = self.kept.iter().filter(keeps_dead);
        keeping.map(|it| it.position).collect()
    }

    /// Returns the spill files that some checkpoint names.
    pub fn spilled(&self) -> FxHashSet<Lsn> {
        self.kept
            .iter()
            .flat_map(|it| it.spilled.iter().copied())
            .collect()
    }

    /// Returns the state at `position`. `parse` is given the file's version and the state's bytes.
    pub fn load<State>(
        &self,
        position: Lsn,
        parse: impl FnOnce(u32, &mut dyn io::Read) -> Option<State>,
    ) -> disk::Result<State> {
        let path = self.path(position);
        let state = CHECKPOINT.load_with(&path, |version, body| {
            let decoder = zstd::Decoder::with_buffer(split(body)?.1).ok()?;
            parse(version, &mut io::BufReader::with_capacity(1 << 16, decoder))
        })?;
        state
            .ok_or(io::ErrorKind::NotFound.into())
            .at("read", &path)
    }

    /// The two parts of the state are compressed apart, and read as one.
    pub fn save(
        &mut self,
        checkpoint: &Checkpoint,
        (first, second): &(impl Serialize + Sync, impl Serialize),
    ) -> disk::Result<()> {
        let path = self.path(checkpoint.position);
        let packed = pack_both(first, second, self.newest_size() >= LARGE).at("encode", &path)?;
        CHECKPOINT.save(
            &path,
            &(stored::Checkpoint::of(checkpoint), Bytes::new(&packed)),
        )?;
        self.kept.retain(|it| it.position != checkpoint.position);
        self.kept.push(checkpoint.clone());
        Ok(())
    }

    /// Removes the checkpoints beyond `limit`, newest first.
    pub fn remove_after(&mut self, limit: Lsn) -> disk::Result<()> {
        while let Some(checkpoint) = self.kept.pop_if(|it| it.position > limit) {
            disk::remove(&self.path(checkpoint.position))?;
        }
        disk::sync_dir(&self.dir)
    }

    /// Removes the `unwanted` and those whose WAL is gone from the spool, and thins the rest so that
    /// older ones lie further apart. The newest and the one at `anchor` stay. It tells whether any went.
    pub fn thin(&mut self, spool_start: Lsn, anchor: Lsn, unwanted: &[Lsn]) -> disk::Result<bool> {
        let before = self.kept.len();
        let is_unwanted =
            |it: &Checkpoint| it.position != anchor && unwanted.contains(&it.position);
        while let Some(index) = (self.kept.split_last())
            .and_then(|(_, older)| older.iter().position(is_unwanted))
            .or_else(|| self.dispensable(spool_start, anchor))
        {
            disk::remove(&self.path(self.kept[index].position))?;
            self.kept.remove(index);
        }
        if self.kept.len() < before {
            disk::sync_dir(&self.dir)?;
        }
        Ok(self.kept.len() < before)
    }

    fn dispensable(&self, spool_start: Lsn, anchor: Lsn) -> Option<usize> {
        let (newest, older) = self.kept.split_last()?;
        if older.first()?.position < spool_start {
            return Some(0);
        }
        let crowding = |&(_, three): &(usize, &[Checkpoint])| {
            newest.position.since(three[0].position)
                / three[2].position.since(three[0].position).max(1)
        };
        let middles = self
            .kept
            .windows(3)
            .enumerate()
            .filter(|(_, three)| three[1].position != anchor);
        let (index, _) = middles
            .max_by_key(crowding)
            .filter(|_| self.kept.len() > MOST_KEPT)?;
        Some(index + 1)
    }

    fn path(&self, position: Lsn) -> PathBuf {
        self.dir.join(format!("{:016X}", position.0))
    }
}

/// Returns the newest of the checkpoints' `positions` that is not beyond `fork`, or failing that the
/// oldest. Only those from `spool_start` on count.
pub fn anchor(positions: &[Lsn], fork: Lsn, spool_start: Lsn) -> Lsn {
    let usable = positions.iter().copied().filter(|&it| it >= spool_start);
    usable
        .reduce(|older, newer| if newer <= fork { newer } else { older })
        .unwrap_or_default()
}

/// Splits a file's body into the checkpoint and the compressed state.
fn split(body: &[u8]) -> Option<(Checkpoint, &[u8])> {
    let (checkpoint, state): (stored::Checkpoint, _) = postcard::from_bytes(body).ok()?;
    Some((checkpoint.load()?, state))
}

/// Packs `first` on another thread if they are large and one can be had.
fn pack_both(
    first: &(impl Serialize + Sync),
    second: &impl Serialize,
    is_large: bool,
) -> io::Result<Vec<u8>> {
    thread::scope(|scope| {
        let spawn = || thread::Builder::new().spawn_scoped(scope, || pack(first));
        let (helper, second) = (is_large.then(spawn), pack(second));
        let first = match helper {
            Some(Ok(helper)) => helper.join().unwrap_or_else(|it| panic::resume_unwind(it)),
            _ => pack(first),
        };
        Ok([first?, second?].concat())
    })
}

fn pack(state: &impl Serialize) -> io::Result<Vec<u8>> {
    let encoder = zstd::Encoder::new(Vec::new(), 1)?;
    let mut buffered = io::BufWriter::new(encoder);
    postcard::to_io(state, &mut buffered).map_err(io::Error::other)?;
    buffered
        .into_inner()
        .map_err(io::IntoInnerError::into_error)?
        .finish()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::LogMark;
    use crate::wal::Timeline;

    #[test]
    fn a_large_state_is_stored_alike_by_one_thread_and_by_two() {
        let dir = tempfile::tempdir().unwrap();
        let mut random = fastrand::Rng::with_seed(1);
        let mut part = || Vec::from_iter((0..LARGE).map(|_| random.u8(..)));
        let state = (part(), part());
        let checkpoint = Checkpoint {
            position: Lsn(1),
            timeline: Timeline(1),
            log: LogMark {
                file: Lsn::ZERO,
                length: 0,
            },
            spilled: Vec::new(),
        };
        let mut checkpoints = Checkpoints::open(dir.path().to_owned()).unwrap();
        let mut save = || {
            let is_large = checkpoints.newest_size() >= LARGE;
            checkpoints.save(&checkpoint, &state).unwrap();
            let stored = std::fs::read(checkpoints.path(checkpoint.position)).unwrap();
            (is_large, stored)
        };
        let (first, second) = (save(), save());
        assert_eq!((first.0, second.0), (false, true));
        assert!(first.1 == second.1);

        let parse = |_, bytes: &mut dyn io::Read| {
            let (parts, _) = postcard::from_io((bytes, &mut [0; 0][..])).ok()?;
            Some(parts)
        };
        let loaded: (Vec<u8>, Vec<u8>) = checkpoints.load(checkpoint.position, parse).unwrap();
        assert!(loaded == state);
    }
}
