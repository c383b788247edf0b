//! Digests of a table's rows, by ranges of the hash of their key. They do not depend on the order of
//! the rows, so neither side has to sort, or to agree on a collation.

use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

use super::side::key_of;

pub struct Digests {
    key_width: usize,
    ranges: Vec<RangeDigest>,
    pub rows: u64,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct RangeDigest {
    sum: u128,
    rows: u64,
    key_bytes: u64,
}

/// A range in which the two sides differ, and what they have there together.
pub struct DifferingRange {
    pub index: usize,
    pub rows: u64,
    pub key_bytes: u64,
}

impl Digests {
    /// The more `pages` the table has, the more ranges.
    pub fn new(key_width: usize, pages: u64) -> Self {
        let count = pages.saturating_mul(4).clamp(1 << 10, 1 << 17) as usize;
        Self {
            key_width,
            ranges: vec![RangeDigest::default(); count],
            rows: 0,
        }
    }

    pub fn range_count(&self) -> usize {
        self.ranges.len()
    }

    #[inline]
    pub fn range_of(&self, line: &[u8]) -> usize {
        self.range_of_key(key_of(line, self.key_width))
    }

    #[inline]
    pub fn add(&mut self, line: &[u8]) {
        let key = key_of(line, self.key_width);
        let index = self.range_of_key(key);
        let range = &mut self.ranges[index];
        range.sum = range.sum.wrapping_add(xxh3_128(line));
        range.rows += 1;
        range.key_bytes += key.len() as u64;
        self.rows += 1;
    }

    pub fn differing(&self, other: &Self) -> Vec<DifferingRange> {
        let pairs = self
            .ranges
            .iter()
            .zip(&other.ranges)
            .enumerate()
            .filter(|(_, (a, b))| a != b);
        pairs
            .map(|(index, (a, b))| DifferingRange {
                index,
                rows: a.rows + b.rows,
                key_bytes: a.key_bytes + b.key_bytes,
            })
            .collect()
    }

    #[inline]
    fn range_of_key(&self, key: &[u8]) -> usize {
        ((u128::from(xxh3_64(key)) * self.ranges.len() as u128) >> 64) as usize
    }
}
