//! Checked reads from a stored value.

/// The error for stored bytes that are not a value of their type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Malformed(pub &'static str);

pub type Result<T = ()> = std::result::Result<T, Malformed>;

/// The size of a varlena's four-byte length header (`c.h`).
pub const VARHDRSZ: usize = 4;

pub const TOO_SHORT: Malformed = Malformed("a value is too short for its type");

/// The part of a value that is yet to be read. Numbers are little-endian.
#[derive(Clone, Copy, Debug)]
pub struct Input<'a>(pub &'a [u8]);

macro_rules! numbers {
    ($($number:ident)*) => {$(
        #[inline]
        pub fn $number(&mut self) -> Result<$number> {
            self.array().map($number::from_le_bytes)
        }
    )*};
}

impl<'a> Input<'a> {
    numbers!(u8 u16 u32 u64 i16 i32 i64 f32 f64);

    /// Returns what is left from `offset` on.
    #[inline]
    pub fn at(self, offset: usize) -> Result<Self> {
        self.0.get(offset..).map(Self).ok_or(TOO_SHORT)
    }

    #[inline]
    pub fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let (bytes, rest) = self.0.split_first_chunk().ok_or(TOO_SHORT)?;
        self.0 = rest;
        Ok(*bytes)
    }

    #[inline]
    pub fn take(&mut self, length: usize) -> Result<&'a [u8]> {
        self.0.split_off(..length).ok_or(TOO_SHORT)
    }

    /// Reads `count` items of `N` bytes each.
    #[inline]
    pub fn items<const N: usize>(&mut self, count: usize) -> Result<&'a [[u8; N]]> {
        Ok(self.take(count.saturating_mul(N))?.as_chunks().0)
    }

    /// Reads up to and including the next NUL, and returns the bytes before it.
    pub fn c_string(&mut self) -> Result<&'a [u8]> {
        let text = self.take(memchr::memchr(0, self.0).ok_or(TOO_SHORT)?)?;
        self.u8().map(|_| text)
    }

    /// Reads an `int32` count or length. A negative one comes out larger than any value.
    #[inline]
    pub fn count(&mut self) -> Result<usize> {
        self.u32().map(|count| count as usize)
    }
}
