//! How values lie in a tuple: lengths, alignment, NULLs, compression and TOAST pointers.

use std::borrow::Cow;

use super::Malformed;
use crate::wal::Oid;

/// PostgreSQL cannot allocate a larger value, so no stored one unpacks to more.
const MAX_VALUE: usize = 0x3FFF_FFFF;

const TRUNCATED: Malformed = Malformed("a value runs past the end of its tuple");

/// A type's `typlen` and `typalign`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Layout {
    length: i16,
    align: u8,
}

impl Layout {
    const VARLENA: i16 = -1;

    pub const fn new(typlen: i16, typalign: u8) -> Self {
        let align = match typalign {
            b's' => 2,
            b'i' => 4,
            b'd' => 8,
            _ => 1,
        };
        Self {
            length: typlen,
            align,
        }
    }

    pub fn is_varlena(self) -> bool {
        self.length == Self::VARLENA
    }

    /// `offset` rounded up to the type's alignment.
    #[inline]
    pub fn align(self, offset: usize) -> usize {
        let mask = usize::from(self.align).saturating_sub(1);
        (offset + mask) & !mask
    }

    /// Reads the value at or just after `*offset` in `data`, and moves `*offset` past it.
    /// `data` must start on a multiple of eight in the original tuple.
    #[inline(always)]
    pub fn read<'a>(self, data: &'a [u8], offset: &mut usize) -> Result<Stored<'a>, Malformed> {
        // Padding is zero and a one-byte header never is, so such a value needs no alignment.
        let packed = self.is_varlena() && data.get(*offset).is_some_and(|&byte| byte != 0);
        let start = if packed { *offset } else { self.align(*offset) };
        let rest = data.get(start..).ok_or(TRUNCATED)?;
        let (value, size) = match self.length {
            length @ 0.. => {
                let bytes = rest.get(..length as usize).ok_or(TRUNCATED)?;
                (Stored::Plain(bytes), bytes.len())
            }
            Self::VARLENA => varlena(rest)?,
            _ => {
                let end = memchr::memchr(0, rest).ok_or(TRUNCATED)?;
                (Stored::Plain(&rest[..end]), end + 1)
            }
        };
        *offset = start + size;
        Ok(value)
    }
}

/// A value that is not NULL, without its length header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stored<'a> {
    Plain(&'a [u8]),
    /// A word with the method and the unpacked size, then the compressed bytes.
    Compressed(&'a [u8]),
    External(ToastPointer),
}

impl<'a> Stored<'a> {
    /// The bytes of a value that is stored in line.
    #[inline]
    pub fn unpack(self) -> Result<Cow<'a, [u8]>, Malformed> {
        match self {
            Self::Plain(bytes) => Ok(Cow::Borrowed(bytes)),
            Self::Compressed(bytes) => decompress(bytes).map(Cow::Owned),
            Self::External(_) => Err(Malformed("a TOAST pointer stands where none can be")),
        }
    }
}

/// Where a value that was moved out of line is kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ToastPointer {
    pub table: Oid,
    pub value: Oid,
    stored_size: u32,
    compressed: bool,
}

impl ToastPointer {
    /// The size of its chunks together.
    pub fn stored_size(self) -> usize {
        self.stored_size as usize
    }

    /// The value, given its chunks joined in order.
    pub fn join(self, chunks: &[u8]) -> Result<Stored<'_>, Malformed> {
        if chunks.len() != self.stored_size as usize {
            Err(Malformed("TOAST chunks do not add up to their value"))
        } else if self.compressed {
            Ok(Stored::Compressed(chunks))
        } else {
            Ok(Stored::Plain(chunks))
        }
    }
}

#[inline(always)]
fn varlena(bytes: &[u8]) -> Result<(Stored<'_>, usize), Malformed> {
    const EXTERNAL: u8 = 0x01;
    const ON_DISK: u8 = 18;
    match *bytes {
        [EXTERNAL, ON_DISK, ref pointer @ ..] => {
            let &[raw_size, stored, value, table, ..] = pointer.as_chunks().0 else {
                return Err(TRUNCATED);
            };
            let stored_size = u32::from_le_bytes(stored) & MAX_VALUE as u32;
            let pointer = ToastPointer {
                table: Oid(u32::from_le_bytes(table)),
                value: Oid(u32::from_le_bytes(value)),
                stored_size,
                compressed: stored_size + 4 < u32::from_le_bytes(raw_size),
            };
            Ok((Stored::External(pointer), 18))
        }
        [EXTERNAL, ..] => Err(Malformed("a TOAST pointer does not point to disk")),
        [header, ..] if header & 1 == 1 => {
            let size = usize::from(header >> 1);
            Ok((Stored::Plain(bytes.get(1..size).ok_or(TRUNCATED)?), size))
        }
        [a, b, c, d, ..] => {
            let size = (u32::from_le_bytes([a, b, c, d]) >> 2) as usize;
            let body = bytes.get(4..size).ok_or(TRUNCATED)?;
            match a & 2 {
                0 => Ok((Stored::Plain(body), size)),
                _ => Ok((Stored::Compressed(body), size)),
            }
        }
        _ => Err(TRUNCATED),
    }
}

fn decompress(bytes: &[u8]) -> Result<Vec<u8>, Malformed> {
    const CORRUPT: Malformed = Malformed("a compressed value is corrupt");
    let (word, packed) = bytes.split_first_chunk().ok_or(CORRUPT)?;
    let word = u32::from_le_bytes(*word);
    let size = word as usize & MAX_VALUE;
    // Neither method packs more than 255 bytes into one.
    if size > packed.len().saturating_mul(255) {
        return Err(CORRUPT);
    }
    let mut value = vec![0; size];
    let written = match word >> 30 {
        0 => pglz::decompress_into(packed, &mut value, true),
        1 => lz4_flex::block::decompress_into(packed, &mut value).ok(),
        _ => None,
    };
    (written == Some(size)).then_some(value).ok_or(CORRUPT)
}

/// A row or a composite value: which fields are NULL, and the bytes of the others.
#[derive(Clone, Copy, Debug)]
pub struct HeapTuple<'a> {
    count: usize,
    /// A set bit for each field that is not NULL. Empty when none is.
    present: &'a [u8],
    data: &'a [u8],
}

impl<'a> HeapTuple<'a> {
    /// The size of the fixed part of a tuple's header.
    pub const HEADER: usize = 23;

    /// Reads a tuple from its byte 18, `t_infomask2`. The WAL leaves out the bytes before that.
    #[inline]
    pub fn from_infomask(bytes: &'a [u8]) -> Result<Self, Malformed> {
        let (header, body) = bytes.split_first_chunk().ok_or(TRUNCATED)?;
        Self::from_parts(*header, body)
    }

    /// Reads a tuple from `t_infomask2`, `t_infomask` and `t_hoff`, and the bytes after them.
    #[inline]
    pub fn from_parts(header: [u8; 5], body: &'a [u8]) -> Result<Self, Malformed> {
        const HAS_NULL: u8 = 0x01;
        let [count_low, count_high, flags, _, data_offset] = header;
        let count = usize::from(u16::from_le_bytes([count_low, count_high]) & 0x07FF);
        let (bitmap, data) = usize::from(data_offset)
            .checked_sub(Self::HEADER)
            .and_then(|at| body.split_at_checked(at))
            .ok_or(Malformed("a tuple's header has an impossible size"))?;
        let present = match flags & HAS_NULL {
            0 => &[],
            _ => bitmap.get(..count.div_ceil(8)).ok_or(TRUNCATED)?,
        };
        Ok(Self {
            count,
            present,
            data,
        })
    }

    /// The number of fields stored. Columns that were added later are beyond it.
    pub fn count(&self) -> usize {
        self.count
    }

    pub fn fields(self) -> Fields<'a> {
        Fields {
            tuple: self,
            index: 0,
            offset: 0,
        }
    }
}

/// A walk over a tuple's fields. The caller supplies each one's layout, dropped columns included.
#[derive(Clone, Debug)]
pub struct Fields<'a> {
    tuple: HeapTuple<'a>,
    index: usize,
    offset: usize,
}

impl<'a> Fields<'a> {
    /// Whether every stored field has been read.
    #[inline]
    pub fn exhausted(&self) -> bool {
        self.index >= self.tuple.count
    }

    /// The next field, or `None` if it is NULL or beyond those stored.
    #[inline(always)]
    pub fn read(&mut self, layout: Layout) -> Result<Option<Stored<'a>>, Malformed> {
        if self.exhausted() {
            return Ok(None);
        }
        let index = self.index;
        self.index += 1;
        match self.tuple.present.get(index / 8) {
            Some(bits) if bits & 1 << (index % 8) == 0 => Ok(None),
            _ => layout.read(self.tuple.data, &mut self.offset).map(Some),
        }
    }
}
