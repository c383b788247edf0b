//! A slot's file: two copies of its state, overwritten in turn.
//!
//! A copy is synced before the other is touched, so a crash can tear only the one being written.
//! Overwriting needs no free space, so consumers can advance, and free some, on a full disk.

use std::io::Read;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use super::Slot;
use super::stored::{self, SLOT};
use crate::store::disk::{self, At};
use crate::stored::Stores;

/// A copy is the line `waltee slot VERSION`, its sequence number and the slot in postcard's
/// encoding, zeros, and a CRC-32C. It has a disk block to itself.
const COPY_SIZE: usize = 4096;

pub struct SlotFile {
    path: PathBuf,
    sequence: u64,
    saved: Slot,
}

impl SlotFile {
    pub fn create(path: PathBuf, slot: Slot) -> disk::Result<Self> {
        let copies = [0, 1].map(|sequence| encode(sequence, &slot).at("encode", &path));
        let [first, second] = copies;
        disk::replace(&path, &[first?, second?].concat())?;
        Ok(Self {
            path,
            sequence: 1,
            saved: slot,
        })
    }

    pub fn open(path: PathBuf) -> disk::Result<Self> {
        disk::settle(&path)?;
        let mut bytes = Vec::new();
        let mut file = disk::open(&path)?.take(2 * COPY_SIZE as u64);
        file.read_to_end(&mut bytes).at("read", &path)?;
        let mut copies = Vec::new();
        for copy in bytes.chunks_exact(COPY_SIZE).filter_map(verify) {
            let (_, body) = SLOT.split_header(&path, copy)?;
            let copy = postcard::from_bytes::<(u64, stored::Slot)>(body).ok();
            copies.extend(copy.and_then(Stores::<(u64, Slot)>::load));
        }
        let Some((sequence, saved)) = copies.into_iter().max_by_key(|copy| copy.0) else {
            let problem = "neither copy of the slot is intact";
            return Err(disk::Error::damaged(&path, 0, problem));
        };
        Ok(Self {
            path,
            sequence,
            saved,
        })
    }

    /// Returns what a restart would find.
    pub fn saved(&self) -> &Slot {
        &self.saved
    }

    /// After a failure the next call writes the same copy again, whole, so it may be retried.
    pub fn save(&mut self, slot: Slot) -> disk::Result<()> {
        if slot != self.saved {
            let (path, sequence) = (&self.path, self.sequence.wrapping_add(1));
            let copy = encode(sequence, &slot).at("encode", path)?;
            let file = disk::open(path)?;
            (file.write_all_at(&copy, sequence % 2 * COPY_SIZE as u64)).at("write", path)?;
            disk::sync(&file, path)?;
            (self.sequence, self.saved) = (sequence, slot);
        }
        Ok(())
    }
}

fn encode(sequence: u64, slot: &Slot) -> std::io::Result<Vec<u8>> {
    let mut copy = vec![0; COPY_SIZE - 4];
    let header = SLOT.header();
    let (start, body) = copy.split_at_mut(header.len());
    start.copy_from_slice(&header);
    postcard::to_slice(&(sequence, stored::Slot::of(slot)), body).map_err(std::io::Error::other)?;
    copy.extend(crc_fast::crc32_iscsi(&copy).to_le_bytes());
    Ok(copy)
}

/// Returns a copy without its checksum, if it is intact.
fn verify(copy: &[u8]) -> Option<&[u8]> {
    let (checked, checksum) = copy.split_last_chunk()?;
    (crc_fast::crc32_iscsi(checked) == u32::from_le_bytes(*checksum)).then_some(checked)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::wal::{Lsn, Timeline};

    #[test]
    fn a_torn_write_leaves_the_state_before_it() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("audit");
        let at = |position| Slot::physical(Timeline(1), Lsn(position));
        let read = || SlotFile::open(path.clone()).map(|file| file.saved);
        SlotFile::create(path.clone(), at(0)).unwrap();
        for position in 1..4 {
            let before = fs::read(&path).unwrap();
            SlotFile::open(path.clone())
                .unwrap()
                .save(at(position))
                .unwrap();
            let after = fs::read(&path).unwrap();
            let cut = (position as usize + 1) % 2 * COPY_SIZE + 512;
            fs::write(&path, [&after[..cut], &before[cut..]].concat()).unwrap();
            assert_eq!(read().unwrap(), at(position - 1));
            fs::write(&path, after).unwrap();
            assert_eq!(read().unwrap(), at(position));
        }
        fs::write(&path, [0; 2 * COPY_SIZE]).unwrap();
        assert!(read().unwrap_err().to_string().contains("audit is damaged"));
    }
}
