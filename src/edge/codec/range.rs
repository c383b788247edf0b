//! A range coder, and the adaptive probabilities that it codes with.
//!
//! What is expected costs a small fraction of a bit, and a batch ends within a byte or two. That is
//! what makes a batch of one transaction as cheap as its share of a large one.

use std::hint::select_unpredictable;

/// Probabilities are fractions of `1 << SCALE`.
const SCALE: u32 = 15;
/// The range is widened by four bytes whenever it falls below this.
const NARROW: u64 = 1 << 32;

/// One direction of the codec.
///
/// Each method is given a value and returns one. An encoder writes what it is given and returns
/// that; a decoder ignores it and returns what it reads. So one function describes a structure for
/// both, and they cannot drift apart.
pub trait Coder: Default {
    const ENCODES: bool;

    fn bit(&mut self, odds: &mut Odds, value: bool) -> bool;

    fn nibble(&mut self, distribution: &mut Distribution, value: u8) -> u8;

    /// Codes sixteen bits of which nothing is expected.
    fn noise(&mut self, value: u16) -> u16;

    /// Passes bytes that are left to a general compressor.
    fn verbatim(&mut self, bytes: &mut [u8]);

    /// Returns about how many bytes an encoder has modelled of this batch.
    fn written(&self) -> usize {
        0
    }
}

/// How likely a bit is to be set. It learns fast at first, and then ever more steadily.
#[derive(Clone, Copy)]
pub struct Odds {
    set: i16,
    seen: u8,
}

impl Default for Odds {
    fn default() -> Self {
        Self {
            set: 1 << (SCALE - 1),
            seen: 0,
        }
    }
}

impl Odds {
    #[inline(always)]
    fn split(self, range: u64) -> u64 {
        (range >> SCALE) * self.set as u64
    }

    #[inline(always)]
    fn learn(&mut self, value: bool) {
        let target = if value { i16::MAX - 8 } else { 8 };
        self.set += (target - self.set) >> (self.seen + 2).ilog2();
        self.seen += u8::from(self.seen < 62);
    }
}

/// How likely each of sixteen values is, as the total of those below it. For the first that is
/// zero, so its place holds how new the distribution is, which decays as the totals learn.
#[derive(Clone, Copy)]
#[repr(align(32))]
pub struct Distribution([i16; 16]);

/// For each value, the totals if no other were ever seen.
static CERTAIN: [[i16; 16]; 16] = {
    let (mut totals, mut cell) = ([[0; 16]; 16], 0);
    while cell < 256 {
        let (value, at) = (cell / 16, cell % 16);
        totals[value][at] = if at > value { i16::MAX - 16 } else { 0 };
        cell += 1;
    }
    totals
};

impl Default for Distribution {
    fn default() -> Self {
        let mut totals = std::array::from_fn(|at| at as i16 * 2047);
        totals[0] = i16::MAX;
        Self(totals)
    }
}

impl Distribution {
    /// Returns where the share of `value` starts, and its size. Each gets 1 more than it has learnt.
    #[inline(always)]
    fn share(&self, value: u8) -> (u64, u64) {
        let value = usize::from(value % 16);
        let start = select_unpredictable(value == 0, 0, self.0[value]);
        let end = select_unpredictable(value == 15, i16::MAX - 15, self.0[(value + 1) % 16]);
        (start as u64 + value as u64, (end - start) as u64 + 1)
    }

    /// Returns the value whose share holds `point`.
    #[inline(always)]
    fn find(&self, point: i16) -> u8 {
        const PLACES: [i16; 16] = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15];
        let mut passed = -i16::from(self.0[0] <= point);
        for (total, place) in self.0.iter().zip(&PLACES) {
            passed += i16::from(total + place <= point);
        }
        passed as u8
    }

    #[inline(always)]
    fn learn(&mut self, value: u8) {
        let rate = 16 - (self.0[0] as u16 | 1 << 10).ilog2();
        for (total, target) in self.0.iter_mut().zip(&CERTAIN[usize::from(value % 16)]) {
            *total += (target - *total) >> rate;
        }
    }
}

/// A batch in its two streams.
#[derive(Clone, Default)]
pub struct Streams {
    /// The range coder's output, which no compressor can shrink.
    pub modelled: Vec<u8>,
    /// Long values, and whatever was not understood.
    pub verbatim: Vec<u8>,
}

pub struct Writer {
    low: u64,
    range: u64,
    streams: Streams,
}

impl Default for Writer {
    fn default() -> Self {
        Self {
            low: 0,
            range: u64::MAX,
            streams: Streams::default(),
        }
    }
}

impl Writer {
    /// As [`Coder::verbatim`], for bytes that are only borrowed.
    pub fn pass(&mut self, bytes: &[u8]) {
        self.streams.verbatim.extend_from_slice(bytes);
    }

    /// Ends a batch. A reader supplies zeros past the end, so those are left out.
    pub fn finish(&mut self) -> Streams {
        let round = (1 << self.range.ilog2()) - 1;
        self.narrow(self.low.wrapping_neg() & round, 1);
        let mut streams = std::mem::take(self).streams;
        while streams.modelled.pop_if(|byte| *byte == 0).is_some() {}
        streams
    }

    #[inline(always)]
    fn narrow(&mut self, start: u64, size: u64) {
        let carries;
        ((self.low, carries), self.range) = (self.low.overflowing_add(start), size);
        if carries {
            self.carry();
        }
        if self.range < NARROW {
            (self.streams.modelled).extend_from_slice(&self.low.to_be_bytes()[..4]);
            (self.low, self.range) = (self.low << 32, self.range << 32);
        }
    }

    fn carry(&mut self) {
        for byte in self.streams.modelled.iter_mut().rev() {
            *byte = byte.wrapping_add(1);
            if *byte != 0 {
                break;
            }
        }
    }
}

impl Coder for Writer {
    const ENCODES: bool = true;

    #[inline(always)]
    fn bit(&mut self, odds: &mut Odds, value: bool) -> bool {
        let split = odds.split(self.range);
        match value {
            true => self.narrow(0, split),
            false => self.narrow(split, self.range - split),
        }
        odds.learn(value);
        value
    }

    #[inline(always)]
    fn nibble(&mut self, distribution: &mut Distribution, value: u8) -> u8 {
        let (unit, (start, size)) = (self.range >> SCALE, distribution.share(value));
        self.narrow(unit * start, unit * size);
        distribution.learn(value);
        value
    }

    #[inline(always)]
    fn noise(&mut self, value: u16) -> u16 {
        let unit = self.range >> u16::BITS;
        self.narrow(unit * u64::from(value), unit);
        value
    }

    fn verbatim(&mut self, bytes: &mut [u8]) {
        self.pass(bytes);
    }

    fn written(&self) -> usize {
        self.streams.modelled.len()
    }
}

/// It reads any input as something. The digest of the batch tells whether that is right.
#[derive(Default)]
pub struct Reader {
    code: u64,
    range: u64,
    modelled: std::vec::IntoIter<u8>,
    verbatim: std::io::Cursor<Vec<u8>>,
}

impl Reader {
    pub fn new(streams: Streams) -> Self {
        let mut reader = Self {
            code: 0,
            range: u64::MAX,
            modelled: streams.modelled.into_iter(),
            verbatim: std::io::Cursor::new(streams.verbatim),
        };
        (0..2).for_each(|_| reader.shift());
        reader
    }

    #[inline(always)]
    fn shift(&mut self) {
        let next = std::array::from_fn(|_| self.modelled.next().unwrap_or(0));
        self.code = self.code << 32 | u64::from(u32::from_be_bytes(next));
    }

    #[inline(always)]
    fn narrow(&mut self, start: u64, size: u64) {
        (self.code, self.range) = (self.code.wrapping_sub(start), size);
        if self.range < NARROW {
            self.shift();
            self.range <<= 32;
        }
    }
}

impl Coder for Reader {
    const ENCODES: bool = false;

    #[inline(always)]
    fn bit(&mut self, odds: &mut Odds, _: bool) -> bool {
        let split = odds.split(self.range);
        let value = self.code < split;
        match value {
            true => self.narrow(0, split),
            false => self.narrow(split, self.range - split),
        }
        odds.learn(value);
        value
    }

    #[inline(always)]
    fn nibble(&mut self, distribution: &mut Distribution, _: u8) -> u8 {
        let unit = self.range >> SCALE;
        let value = distribution.find((self.code / unit).min(i16::MAX as u64) as i16);
        let (start, size) = distribution.share(value);
        self.narrow(unit * start, unit * size);
        distribution.learn(value);
        value
    }

    #[inline(always)]
    fn noise(&mut self, _: u16) -> u16 {
        let unit = self.range >> u16::BITS;
        let value = (self.code / unit) as u16;
        self.narrow(unit * u64::from(value), unit);
        value
    }

    fn verbatim(&mut self, bytes: &mut [u8]) {
        if std::io::Read::read_exact(&mut self.verbatim, bytes).is_err() {
            bytes.fill(0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn code<C: Coder>(coder: &mut C, values: &[u8]) -> Vec<u8> {
        let (mut odds, mut distribution) = Default::default();
        let mut one = |value: u8| {
            u8::from(coder.bit(&mut odds, value > 15)) << 4
                | coder.nibble(&mut distribution, value & 15)
        };
        values.iter().map(|&value| one(value)).collect()
    }

    #[test]
    fn any_values_come_back_and_the_expected_ones_cost_next_to_nothing() {
        let mut rng = fastrand::Rng::with_seed(1);
        for length in (0..300).chain([20_000]) {
            let (usual, surprises) = (rng.u8(..32), [1, 3, 1000][length % 3]);
            let value = |_| match rng.usize(..surprises) {
                0 => rng.u8(..32),
                _ => usual,
            };
            let values: Vec<u8> = (0..length).map(value).collect();
            let mut writer = Writer::default();
            code(&mut writer, &values);
            let streams = writer.finish();
            assert!(surprises < 1000 || streams.modelled.len() < 12 + length / 100);
            assert_eq!(code(&mut Reader::new(streams), &vec![0; length]), values);
        }
    }
}
