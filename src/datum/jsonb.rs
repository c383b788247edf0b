//! `jsonb`. A container is a header, an entry for each child, and the children's bytes. An
//! object's children are all its keys and then all its values.

use smallvec::SmallVec;

use super::input::Input;
use super::numeric::numeric;
use super::{Layout, Malformed, Stored, write};

const CORRUPT: Malformed = Malformed("a jsonb value is corrupt");

/// The bits of a header that count, and of an entry that measure.
const AMOUNT: u32 = 0x0FFF_FFFF;

/// Documents nest as deeply as the server's stack allowed, so this keeps a stack of its own.
pub fn jsonb(value: &[u8], out: &mut Vec<u8>) -> Result<(), Malformed> {
    let start = out.len();
    let mut parents = SmallVec::<[Container; 8]>::new();
    let mut container = Container::open(value, out)?;
    loop {
        write::check_length(out.len() - start)?;
        let Some(child) = container.values.next()? else {
            out.extend(container.closer);
            match parents.pop() {
                Some(parent) => container = parent,
                None => return Ok(()),
            }
            continue;
        };
        if std::mem::replace(&mut container.begun, true) {
            out.extend_from_slice(b", ");
        }
        if let Some(key) = container.keys.next()? {
            write::json_string(key.bytes, out);
            out.extend_from_slice(b": ");
        }
        match child.kind {
            0 => write::json_string(child.bytes, out),
            1 => embedded_numeric(child.aligned()?, out)?,
            2 => out.extend_from_slice(b"false"),
            3 => out.extend_from_slice(b"true"),
            4 => out.extend_from_slice(b"null"),
            5 => {
                parents.push(container);
                container = Container::open(child.aligned()?, out)?;
            }
            _ => return Err(CORRUPT),
        }
    }
}

/// Prints the `numeric` with a length header that `bytes` start with.
pub fn embedded_numeric(bytes: &[u8], out: &mut Vec<u8>) -> Result<(), Malformed> {
    match Layout::new(-1, b'i').read(bytes, &mut 0)? {
        Stored::Plain(number) => numeric(number, out),
        _ => Err(Malformed("a number inside a JSON value is corrupt")),
    }
}

struct Container<'a> {
    keys: Children<'a>,
    values: Children<'a>,
    closer: Option<u8>,
    begun: bool,
}

impl<'a> Container<'a> {
    fn open(bytes: &'a [u8], out: &mut Vec<u8>) -> Result<Self, Malformed> {
        let mut input = Input(bytes);
        let header = input.u32()?;
        let count = (header & AMOUNT) as usize;
        let (opener, closer, key_count) = match header >> 28 {
            2 => (Some(b'{'), Some(b'}'), count),
            4 => (Some(b'['), Some(b']'), 0),
            // A lone scalar is stored as an array of one.
            5 => (None, None, 0),
            _ => return Err(CORRUPT),
        };
        out.extend(opener);
        let (keys, values) = (input.items(key_count)?, input.items(count)?);
        let children = |entries, offset| Children {
            entries,
            data: input.0,
            offset,
        };
        let keys_end = keys.iter().fold(0, |start, &entry| end_of(entry, start));
        Ok(Self {
            keys: children(keys, 0),
            values: children(values, keys_end),
            closer,
            begun: false,
        })
    }
}

/// Where the child that begins at `start` ends. Most entries hold a length, and some the end.
fn end_of(entry: [u8; 4], start: usize) -> usize {
    let entry = u32::from_le_bytes(entry);
    let base = if entry >> 31 == 0 { start } else { 0 };
    base.saturating_add((entry & AMOUNT) as usize)
}

/// Children never overlap, so the work is linear in the value's size.
struct Children<'a> {
    entries: &'a [[u8; 4]],
    data: &'a [u8],
    offset: usize,
}

impl<'a> Children<'a> {
    #[inline]
    fn next(&mut self) -> Result<Option<Child<'a>>, Malformed> {
        let Some(&entry) = self.entries.split_off_first() else {
            return Ok(None);
        };
        let start = self.offset;
        self.offset = end_of(entry, start);
        Ok(Some(Child {
            kind: entry[3] >> 4 & 7,
            bytes: self.data.get(start..self.offset).ok_or(CORRUPT)?,
            padding: start.wrapping_neg() % 4,
        }))
    }
}

struct Child<'a> {
    kind: u8,
    bytes: &'a [u8],
    padding: usize,
}

impl<'a> Child<'a> {
    fn aligned(&self) -> Result<&'a [u8], Malformed> {
        self.bytes.get(self.padding..).ok_or(CORRUPT)
    }
}
