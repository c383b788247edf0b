//! How values lie in a tuple: their lengths, alignment and NULLs (`access/htup_details.h`,
//! `access/tupmacs.h`).

use super::varlena::{self, Datum, TRUNCATED};
use super::{Input, Malformed, Result};

/// In `t_infomask`.
const HEAP_HASNULL: u16 = 0x0001;
/// In `t_infomask2`.
const HEAP_NATTS_MASK: u16 = 0x07FF;

// `catalog/pg_type.h`
const TYPALIGN_SHORT: u8 = b's';
const TYPALIGN_INT: u8 = b'i';
const TYPALIGN_DOUBLE: u8 = b'd';

/// A type's `typlen` and `typalign`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TypeLayout {
    length: i16,
    align: u8,
}

impl TypeLayout {
    const VARLENA: i16 = -1;
    pub(super) const INT2: Self = Self::new(2, TYPALIGN_SHORT);
    pub const INT4: Self = Self::new(4, TYPALIGN_INT);
    pub const BYTEA: Self = Self::new(Self::VARLENA, TYPALIGN_INT);

    pub const fn new(typlen: i16, typalign: u8) -> Self {
        let align = match typalign {
            TYPALIGN_SHORT => 2,
            TYPALIGN_INT => 4,
            TYPALIGN_DOUBLE => 8,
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

    /// Rounds `offset` up to the type's alignment.
    #[inline]
    pub fn align(self, offset: usize) -> usize {
        let mask = usize::from(self.align).saturating_sub(1);
        (offset + mask) & !mask
    }

    /// Reads the value at or just after `*offset` in `data`, and moves `*offset` past it.
    /// `data` must start on a multiple of eight in the original tuple.
    #[inline(always)]
    pub fn read<'a>(self, data: &'a [u8], offset: &mut usize) -> Result<Datum<'a>> {
        // Padding is zero and a one-byte header never is, so such a value needs no alignment.
        let packed = self.is_varlena() && data.get(*offset).is_some_and(|&byte| byte != 0);
        let start = if packed { *offset } else { self.align(*offset) };
        let rest = data.get(start..).ok_or(TRUNCATED)?;
        let (value, size) = match self.length {
            length @ 0.. => {
                let bytes = rest.get(..length as usize).ok_or(TRUNCATED)?;
                (Datum::Plain(bytes), bytes.len())
            }
            Self::VARLENA => varlena::read(rest)?,
            _ => {
                let end = memchr::memchr(0, rest).ok_or(TRUNCATED)?;
                (Datum::Plain(&rest[..end]), end + 1)
            }
        };
        *offset = start + size;
        Ok(value)
    }
}

/// A row or a composite value: which fields are NULL, and the bytes of the others.
#[derive(Clone, Copy, Debug)]
pub struct HeapTuple<'a> {
    natts: usize,
    t_bits: &'a [u8],
    data: &'a [u8],
}

impl<'a> HeapTuple<'a> {
    /// `SizeofHeapTupleHeader`: the size of a `HeapTupleHeaderData` up to `t_bits`.
    pub const HEADER: usize = 23;

    /// Reads a `HeapTupleHeaderData` from `t_infomask2` on. The WAL leaves out the fields before.
    #[inline]
    pub fn from_infomask(bytes: &'a [u8]) -> Result<Self> {
        let (header, body) = bytes.split_first_chunk().ok_or(TRUNCATED)?;
        Self::from_parts(*header, body)
    }

    /// Reads a tuple from an `xl_heap_header` and the bytes from `t_bits` on.
    #[inline]
    pub fn from_parts(header: [u8; 5], body: &'a [u8]) -> Result<Self> {
        let mut header = Input(&header);
        let (t_infomask2, t_infomask, t_hoff) = (header.u16()?, header.u16()?, header.u8()?);
        let natts = usize::from(t_infomask2 & HEAP_NATTS_MASK);
        let (bitmap, data) = usize::from(t_hoff)
            .checked_sub(Self::HEADER)
            .and_then(|at| body.split_at_checked(at))
            .ok_or(Malformed("a tuple's header has an impossible size"))?;
        let t_bits = match t_infomask & HEAP_HASNULL {
            0 => &[],
            _ => bitmap.get(..natts.div_ceil(8)).ok_or(TRUNCATED)?,
        };
        Ok(Self {
            natts,
            t_bits,
            data,
        })
    }

    /// Returns the number of fields stored. Columns that were added later are beyond it.
    pub fn natts(&self) -> usize {
        self.natts
    }

    pub fn fields(self) -> Fields<'a> {
        Fields {
            tuple: self,
            index: 0,
            offset: 0,
        }
    }
}

/// A reader of a tuple's fields. The caller supplies each one's layout, dropped columns included.
#[derive(Clone, Debug)]
pub struct Fields<'a> {
    tuple: HeapTuple<'a>,
    index: usize,
    offset: usize,
}

impl<'a> Fields<'a> {
    /// Returns whether every stored field has been read.
    #[inline]
    pub fn exhausted(&self) -> bool {
        self.index >= self.tuple.natts
    }

    /// Reads the next field. Returns `None` if it is NULL or beyond those stored.
    #[inline(always)]
    pub fn read(&mut self, layout: TypeLayout) -> Result<Option<Datum<'a>>> {
        if self.exhausted() {
            return Ok(None);
        }
        let index = self.index;
        self.index += 1;
        match att_isnull(index, self.tuple.t_bits) {
            true => Ok(None),
            false => layout.read(self.tuple.data, &mut self.offset).map(Some),
        }
    }
}

/// Tests a bitmap that has a set bit for each value that is not NULL, or is empty if none is NULL.
#[inline(always)]
pub fn att_isnull(index: usize, bitmap: &[u8]) -> bool {
    (bitmap.get(index / 8)).is_some_and(|bits| bits & 1 << (index % 8) == 0)
}
