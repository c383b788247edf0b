//! Eight bytes at a time, and what the strings of one context have had at one place.

pub const WORD: usize = 8;

/// Little-endian, as the WAL is.
pub type Word = u64;

/// Some of a word's bytes, as a bit for each.
pub type Mask = u8;

const LOW_BITS: u64 = 0x7F7F_7F7F_7F7F_7F7F;

/// Returns the start of `bytes`, filled up with zeros.
#[inline(always)]
pub fn load(bytes: &[u8]) -> Word {
    let short = || (bytes.iter().rev()).fold(0_u64, |word, &byte| word << 8 | u64::from(byte));
    (bytes.first_chunk()).map_or_else(short, |&word| Word::from_le_bytes(word))
}

/// Returns the mask of the first `length` bytes.
#[inline(always)]
pub fn first(length: usize) -> Mask {
    !(u16::MAX << length.min(WORD)) as Mask
}

#[inline(always)]
pub fn differences(a: Word, b: Word) -> Mask {
    let different = a ^ b;
    // The top bit of each byte that is not zero, and then those bits side by side.
    let tops = (((different & LOW_BITS) + LOW_BITS) | different) & !LOW_BITS;
    (tops.wrapping_mul(0x0002_0408_1020_4081) >> 56) as Mask
}

/// Adds byte to byte, with no carry between them.
#[inline(always)]
fn add(a: Word, b: Word) -> Word {
    ((a & LOW_BITS) + (b & LOW_BITS)) ^ ((a ^ b) & !LOW_BITS)
}

#[inline(always)]
fn subtract(a: Word, b: Word) -> Word {
    ((a | !LOW_BITS) - (b & LOW_BITS)) ^ ((a ^ !b) & !LOW_BITS)
}

/// Returns `word` with the bytes in `mask` taken from `other`.
#[inline(always)]
pub fn blend(word: Word, mask: Mask, other: Word) -> Word {
    static SPREAD: [u64; 256] = {
        let (mut spread, mut mask) = ([0; 256], 1);
        while mask < 256 {
            spread[mask] = spread[mask >> 1] << 8 | (0xFF * (mask as u64 & 1));
            mask += 1;
        }
        spread
    };
    word ^ (word ^ other) & SPREAD[usize::from(mask)]
}

/// Returns the index of each byte in `mask`.
#[inline(always)]
pub fn places(mut mask: Mask) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let place = (mask != 0).then_some(mask.trailing_zeros() as usize % WORD);
        mask &= mask.wrapping_sub(1);
        place
    })
}

/// One word of the strings of a context: in the rows of a table, mostly a column or two.
#[derive(Clone, Copy, Default)]
pub struct Column {
    last: Word,
    /// By how much each byte last went up.
    step: Word,
    /// The bytes that went up by the same again, the last time and the time before.
    counted: [Mask; 2],
    /// Positive for a byte that tends to be close to its prediction when it surprises.
    drifts: [i8; WORD],
}

impl Column {
    /// Returns the last word, with its counters moved on.
    #[inline(always)]
    pub fn predict(&self) -> Word {
        let next = add(self.last, self.step);
        blend(self.last, self.counted[0] | self.counted[1], next)
    }

    #[inline(always)]
    pub fn learn(&mut self, word: Word) {
        let step = subtract(word, self.last);
        let counted = !differences(step, self.step) & differences(step, 0);
        // A counter keeps its step through one exception.
        self.step = blend(step, self.counted[0], self.step);
        (self.last, self.counted) = (word, [counted, self.counted[0]]);
    }

    #[inline(always)]
    pub fn drifts(&self, place: usize) -> bool {
        self.drifts[place] > 0
    }

    /// Learns that the byte at `place` was `off` from its prediction.
    #[inline(always)]
    pub fn learn_surprise(&mut self, place: usize, off: u8) {
        let vote = if (off as i8).unsigned_abs() < 16 {
            1
        } else {
            -6
        };
        self.drifts[place] = (self.drifts[place] + vote).clamp(-24, 24);
    }
}
