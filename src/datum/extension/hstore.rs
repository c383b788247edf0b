//! `hstore`: a count, where each key and each value ends, and their bytes.

use crate::datum::input::{Input, TOO_SHORT};
use crate::datum::{Malformed, write};

const CURRENT_FORMAT: u32 = 1 << 31;
const IS_NULL: u32 = 1 << 30;

pub fn hstore(mut input: Input, out: &mut Vec<u8>) -> Result<(), Malformed> {
    let header = input.u32()?;
    if header != 0 && header & CURRENT_FORMAT == 0 {
        return Err(Malformed(
            "an hstore value is in the format of PostgreSQL 8.4",
        ));
    }
    let pairs = input.items::<8>((header & 0x0FFF_FFFF) as usize)?;
    let mut start = 0;
    write::list(pairs, b", ", out, |pair, out| {
        write::list(pair.as_chunks().0, b"=>", out, |&entry, out| {
            let entry = u32::from_le_bytes(entry);
            let end = (entry & (IS_NULL - 1)) as usize;
            let text = input.0.get(start..end).ok_or(TOO_SHORT)?;
            start = end;
            match entry & IS_NULL {
                0 => write::quoted(
                    text,
                    b'"',
                    |byte| matches!(byte, b'"' | b'\\').then_some(b'\\'),
                    out,
                ),
                _ => out.extend_from_slice(b"NULL"),
            }
            Ok(())
        })
    })
}
