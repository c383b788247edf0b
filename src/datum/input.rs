//! Checked reads from a stored value.

use super::Malformed;

pub const TOO_SHORT: Malformed = Malformed("a value is too short for its type");

/// The part of a value that is yet to be read. Numbers are little-endian.
#[derive(Clone, Copy, Debug)]
pub struct Input<'a>(pub &'a [u8]);

macro_rules! numbers {
    ($($number:ident)*) => {$(
        #[inline]
        pub fn $number(&mut self) -> Result<$number, Malformed> {
            self.array().map($number::from_le_bytes)
        }
    )*};
}

impl<'a> Input<'a> {
    numbers!(u8 u16 u32 u64 i16 i32 i64 f32 f64);

    /// What `value` holds from `offset` on.
    #[inline]
    pub fn at(value: &'a [u8], offset: usize) -> Result<Self, Malformed> {
        value.get(offset..).map(Self).ok_or(TOO_SHORT)
    }

    #[inline]
    pub fn array<const N: usize>(&mut self) -> Result<[u8; N], Malformed> {
        let (bytes, rest) = self.0.split_first_chunk().ok_or(TOO_SHORT)?;
        self.0 = rest;
        Ok(*bytes)
    }

    #[inline]
    pub fn take(&mut self, length: usize) -> Result<&'a [u8], Malformed> {
        self.0.split_off(..length).ok_or(TOO_SHORT)
    }

    /// The next `count` items of `N` bytes each.
    #[inline]
    pub fn items<const N: usize>(&mut self, count: usize) -> Result<&'a [[u8; N]], Malformed> {
        Ok(self.take(count.saturating_mul(N))?.as_chunks().0)
    }

    /// The bytes before the next NUL, which is read too.
    pub fn c_string(&mut self) -> Result<&'a [u8], Malformed> {
        let text = self.take(memchr::memchr(0, self.0).ok_or(TOO_SHORT)?)?;
        self.u8().map(|_| text)
    }

    /// A count or a length of four bytes. A negative one reads as more than any value holds.
    #[inline]
    pub fn count(&mut self) -> Result<usize, Malformed> {
        self.u32().map(|count| count as usize)
    }
}
