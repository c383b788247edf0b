//! The bytes that crossed lately, which both ends keep so that a repeat can be a reference.

use super::word::{self, Word};

/// The size of the history, as a power of two.
const BITS: u32 = 21;
const SIZE: usize = 1 << BITS;
/// The lengths by which the encoder finds a repeat: a key, and enough to tell rows apart.
const SHORT: usize = 4;
const LONG: usize = 12;
const INDEX_BITS: u32 = 16;

/// A ring, which starts as zeros. Any distance into it is valid.
pub struct History {
    ring: Vec<u8>,
    /// The count of all bytes that were added.
    end: usize,
    /// By a hash of some bytes, where they last stood, under more bits of that hash. Only the
    /// encoder has it.
    index: Vec<u32>,
}

impl History {
    pub fn new(searchable: bool) -> Self {
        Self {
            ring: vec![0; SIZE],
            end: 0,
            index: vec![0; usize::from(searchable) << INDEX_BITS],
        }
    }

    pub fn end(&self) -> usize {
        self.end
    }

    /// Returns the bytes that were added at `position`, if they are still there in one piece.
    pub fn get(&self, position: usize, length: usize) -> Option<&[u8]> {
        let held = self.end - position <= SIZE;
        self.ring[position % SIZE..].get(..length).filter(|_| held)
    }

    pub fn add(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let room = &mut self.ring[self.end % SIZE..];
            let length = room.len().min(bytes.len());
            room[..length].copy_from_slice(&bytes[..length]);
            (self.end, bytes) = (self.end + length, &bytes[length..]);
        }
    }

    /// Adds bytes that have not been searched for, so that they are found at every `step`.
    pub fn add_findable(&mut self, bytes: &[u8], step: usize) {
        if !self.index.is_empty() {
            for at in (0..bytes.len()).step_by(step) {
                self.exchange::<LONG>(bytes, at);
            }
        }
        self.add(bytes);
    }

    /// Returns what stands `distance` before byte `at` of the bytes that will be added next.
    #[inline]
    pub fn behind(&self, at: usize, distance: usize) -> Word {
        word::load(&self.ring[(self.end + at).wrapping_sub(distance) % SIZE..])
    }

    /// Notes that `next[at..]` stands here, where `next` will be added next.
    #[inline]
    pub fn mark(&mut self, next: &[u8], at: usize) {
        self.exchange::<SHORT>(next, at);
    }

    /// Returns the distances at which `next[at..]` may have stood, and marks it.
    #[inline]
    pub fn search(&mut self, next: &[u8], at: usize) -> [Option<usize>; 2] {
        let [short, long] = [
            self.exchange::<SHORT>(next, at),
            self.exchange::<LONG>(next, at),
        ];
        [long, short.filter(|_| short != long)]
    }

    #[inline(always)]
    fn exchange<const N: usize>(&mut self, next: &[u8], at: usize) -> Option<usize> {
        let mut padded = [0; 16];
        padded[..N].copy_from_slice(next[at..].first_chunk::<N>()?);
        let key = u128::from_le_bytes(padded);
        let folded =
            (key as u64 ^ N as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15) ^ (key >> 64) as u64;
        let hash = folded.wrapping_mul(0xD6E8_FEB8_6659_FD93) >> 32;
        let (check, here) = ((hash as u32) << BITS, (self.end + at) % SIZE);
        let entry = &mut self.index[hash as usize >> (32 - INDEX_BITS)];
        let there = (std::mem::replace(entry, check | here as u32) ^ check) as usize;
        (there < SIZE).then(|| here.wrapping_sub(there) % SIZE)
    }
}
