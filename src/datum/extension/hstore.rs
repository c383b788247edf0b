//! `hstore` (`contrib/hstore/hstore.h`): a count, an `HEntry` with the end of each key and each
//! value, and their bytes.

use crate::datum::input::TOO_SHORT;
use crate::datum::{Input, Malformed, Result, write};

const HS_FLAG_NEWVERSION: u32 = 0x8000_0000;
/// The bits of `size_` that `HS_COUNT` takes.
const HS_COUNT_MASK: u32 = 0x0FFF_FFFF;
const HENTRY_ISNULL: u32 = 0x4000_0000;
const HENTRY_POSMASK: u32 = 0x3FFF_FFFF;

pub fn hstore(mut input: Input, out: &mut Vec<u8>) -> Result {
    let size_ = input.u32()?;
    if size_ != 0 && size_ & HS_FLAG_NEWVERSION == 0 {
        return Err(Malformed(
            "an hstore value is in the format of PostgreSQL 8.4",
        ));
    }
    let pairs = input.items::<{ 2 * size_of::<u32>() }>((size_ & HS_COUNT_MASK) as usize)?;
    let escape = |byte| matches!(byte, b'"' | b'\\').then_some(b'\\');
    let mut start = 0;
    write::list(pairs, b", ", out, |pair, out| {
        write::list(pair.as_chunks().0, b"=>", out, |&entry, out| {
            let entry = u32::from_le_bytes(entry);
            let end = (entry & HENTRY_POSMASK) as usize;
            let text = input.0.get(start..end).ok_or(TOO_SHORT)?;
            start = end;
            match entry & HENTRY_ISNULL {
                0 => write::quoted(text, b'"', escape, out),
                _ => out.extend_from_slice(b"NULL"),
            }
            Ok(())
        })
    })
}
