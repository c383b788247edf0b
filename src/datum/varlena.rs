//! Values of varying length: their headers, compression and TOAST pointers (`varatt.h`, which
//! older majors have in `postgres.h`).

use std::borrow::Cow;

use super::input::VARHDRSZ;
use super::{Input, Malformed, Result};
use crate::wal::{Oid, pglz_decompress};

const VARHDRSZ_SHORT: usize = 1;
const VARHDRSZ_EXTERNAL: usize = 2;
const VARTAG_ONDISK: u8 = 18;
const VARLENA_EXTSIZE_BITS: u32 = 30;
const VARLENA_EXTSIZE_MASK: u32 = (1 << VARLENA_EXTSIZE_BITS) - 1;

// What the macros of these names look for in the first byte of `va_header`.
const VARATT_IS_1B_E: u8 = 0x01;
const VARATT_IS_1B: u8 = 0x01;
const VARATT_IS_4B_C: u8 = 0x02;

// `access/toast_compression.h`
const TOAST_PGLZ_COMPRESSION_ID: u32 = 0;
const TOAST_LZ4_COMPRESSION_ID: u32 = 1;

pub const TRUNCATED: Malformed = Malformed("a value runs past the end of its tuple");

/// A value that is not NULL, without its length header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Datum<'a> {
    Plain(&'a [u8]),
    /// `va_tcinfo`, with the method and the unpacked size, and then the compressed `va_data`.
    Compressed(&'a [u8]),
    External(ToastPointer),
}

impl<'a> Datum<'a> {
    /// Returns the bytes of a value that is stored in line, decompressed.
    #[inline]
    pub fn unpack(self) -> Result<Cow<'a, [u8]>> {
        match self {
            Self::Plain(bytes) => Ok(Cow::Borrowed(bytes)),
            Self::Compressed(bytes) => decompress(bytes).map(Cow::Owned),
            Self::External(_) => Err(Malformed("a TOAST pointer stands where none can be")),
        }
    }
}

/// A `varatt_external`: the place of a value that was moved out of line.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ToastPointer {
    /// `va_toastrelid`
    pub va_toastrelid: Oid,
    /// `va_valueid`
    pub va_valueid: Oid,
    stored_size: u32,
    compressed: bool,
}

impl ToastPointer {
    /// Returns the total size of the value's chunks.
    pub fn stored_size(self) -> usize {
        self.stored_size as usize
    }

    /// `VARATT_EXTERNAL_IS_COMPRESSED`.
    pub fn is_compressed(self) -> bool {
        self.compressed
    }

    /// Returns the value, given its chunks joined in order.
    pub fn join(self, chunks: &[u8]) -> Result<Datum<'_>> {
        if chunks.len() != self.stored_size as usize {
            Err(Malformed("TOAST chunks do not add up to their value"))
        } else if self.compressed {
            Ok(Datum::Compressed(chunks))
        } else {
            Ok(Datum::Plain(chunks))
        }
    }
}

/// Reads the varlena that `bytes` start with. Returns it, and its size with its header.
#[inline(always)]
pub fn read(bytes: &[u8]) -> Result<(Datum<'_>, usize)> {
    match *bytes {
        // `varattrib_1b_e`, which holds a `varatt_external`.
        [VARATT_IS_1B_E, VARTAG_ONDISK, ref va_data @ ..] => {
            let words: &[_; 4] = va_data.as_chunks().0.first_chunk().ok_or(TRUNCATED)?;
            let [va_rawsize, va_extinfo, va_valueid, va_toastrelid] = words.map(u32::from_le_bytes);
            let stored_size = va_extinfo & VARLENA_EXTSIZE_MASK;
            let pointer = ToastPointer {
                va_toastrelid: Oid(va_toastrelid),
                va_valueid: Oid(va_valueid),
                stored_size,
                compressed: stored_size + (VARHDRSZ as u32) < va_rawsize,
            };
            let size = VARHDRSZ_EXTERNAL + size_of_val(words);
            Ok((Datum::External(pointer), size))
        }
        [VARATT_IS_1B_E, ..] => Err(Malformed("a TOAST pointer does not point to disk")),
        // `varattrib_1b`, whose size is `VARSIZE_1B`.
        [va_header, ..] if va_header & VARATT_IS_1B != 0 => {
            let size = usize::from(va_header >> 1);
            let va_data = bytes.get(VARHDRSZ_SHORT..size).ok_or(TRUNCATED)?;
            Ok((Datum::Plain(va_data), size))
        }
        // `varattrib_4b`, whose size is `VARSIZE_4B`.
        _ => {
            let va_header = *bytes.first_chunk().ok_or(TRUNCATED)?;
            let size = (u32::from_le_bytes(va_header) >> 2) as usize;
            let body = bytes.get(VARHDRSZ..size).ok_or(TRUNCATED)?;
            match va_header[0] & VARATT_IS_4B_C {
                0 => Ok((Datum::Plain(body), size)),
                _ => Ok((Datum::Compressed(body), size)),
            }
        }
    }
}

fn decompress(bytes: &[u8]) -> Result<Vec<u8>> {
    let mut value = Vec::new();
    decompress_into(bytes, &mut value).map(|()| value)
}

/// Replaces the content of `value` by what the body of a [`Datum::Compressed`] unpacks to.
pub fn decompress_into(bytes: &[u8], value: &mut Vec<u8>) -> Result {
    const CORRUPT: Malformed = Malformed("a compressed value is corrupt");
    let mut input = Input(bytes);
    let (va_tcinfo, va_data) = (input.u32().or(Err(CORRUPT))?, input.0);
    let size = (va_tcinfo & VARLENA_EXTSIZE_MASK) as usize;
    // Neither method packs more than 255 bytes into one.
    if size > va_data.len().saturating_mul(255) {
        return Err(CORRUPT);
    }
    match value.capacity() < size {
        true => *value = vec![0; size],
        false => value.resize(size, 0),
    }
    let written = match va_tcinfo >> VARLENA_EXTSIZE_BITS {
        TOAST_PGLZ_COMPRESSION_ID => pglz_decompress(va_data, value).map(|()| size),
        TOAST_LZ4_COMPRESSION_ID => lz4_flex::block::decompress_into(va_data, value).ok(),
        _ => None,
    };
    (written == Some(size)).then_some(()).ok_or(CORRUPT)
}
