//! `jsonb` (`utils/jsonb.h`). A `JsonbContainer` is a header, a `JEntry` for each child, and the
//! children's bytes. An object's children are all its keys and then all its values.

use smallvec::SmallVec;

use super::numeric::numeric;
use super::{Datum, Input, Malformed, Result, varlena, write};

const CORRUPT: Malformed = Malformed("a jsonb value is corrupt");

const JB_CMASK: u32 = 0x0FFF_FFFF;
const JB_FSCALAR: u32 = 0x1000_0000;
const JB_FOBJECT: u32 = 0x2000_0000;
const JB_FARRAY: u32 = 0x4000_0000;

const JENTRY_OFFLENMASK: u32 = 0x0FFF_FFFF;
const JENTRY_TYPEMASK: u32 = 0x7000_0000;
const JENTRY_HAS_OFF: u32 = 0x8000_0000;
const JENTRY_ISSTRING: u32 = 0x0000_0000;
const JENTRY_ISNUMERIC: u32 = 0x1000_0000;
const JENTRY_ISBOOL_FALSE: u32 = 0x2000_0000;
const JENTRY_ISBOOL_TRUE: u32 = 0x3000_0000;
const JENTRY_ISNULL: u32 = 0x4000_0000;
const JENTRY_ISCONTAINER: u32 = 0x5000_0000;

type JEntry = [u8; 4];

/// Documents nest as deeply as the server's stack allowed, so this keeps a stack of its own.
pub fn jsonb(Input(value): Input, out: &mut Vec<u8>) -> Result {
    let start = out.len();
    let mut parents = SmallVec::<[JsonbContainer; 8]>::new();
    let mut container = JsonbContainer::open(value, out)?;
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
            JENTRY_ISSTRING => write::json_string(child.bytes, out),
            JENTRY_ISNUMERIC => embedded_numeric(child.aligned()?, out)?,
            JENTRY_ISBOOL_FALSE => out.extend_from_slice(b"false"),
            JENTRY_ISBOOL_TRUE => out.extend_from_slice(b"true"),
            JENTRY_ISNULL => out.extend_from_slice(b"null"),
            JENTRY_ISCONTAINER => {
                parents.push(container);
                container = JsonbContainer::open(child.aligned()?, out)?;
            }
            _ => return Err(CORRUPT),
        }
    }
}

/// Prints the `numeric` with a length header that `bytes` start with.
pub fn embedded_numeric(bytes: &[u8], out: &mut Vec<u8>) -> Result {
    match varlena::read(bytes)?.0 {
        Datum::Plain(number) => numeric(Input(number), out),
        _ => Err(Malformed("a number inside a JSON value is corrupt")),
    }
}

struct JsonbContainer<'a> {
    keys: Children<'a>,
    values: Children<'a>,
    closer: Option<u8>,
    begun: bool,
}

impl<'a> JsonbContainer<'a> {
    fn open(bytes: &'a [u8], out: &mut Vec<u8>) -> Result<Self> {
        let mut input = Input(bytes);
        let header = input.u32()?;
        let count = (header & JB_CMASK) as usize;
        let (opener, closer, key_count) = match header & !JB_CMASK {
            JB_FOBJECT => (Some(b'{'), Some(b'}'), count),
            JB_FARRAY => (Some(b'['), Some(b']'), 0),
            // A lone scalar is stored as an array of one.
            flags if flags == JB_FARRAY | JB_FSCALAR => (None, None, 0),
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

/// Returns the end of the child that begins at `start`. An entry holds either that or a length.
fn end_of(entry: JEntry, start: usize) -> usize {
    let entry = u32::from_le_bytes(entry);
    let has_off = entry & JENTRY_HAS_OFF != 0;
    let base = if has_off { 0 } else { start };
    base.saturating_add((entry & JENTRY_OFFLENMASK) as usize)
}

/// Children never overlap, so the work is linear in the value's size.
struct Children<'a> {
    entries: &'a [JEntry],
    data: &'a [u8],
    offset: usize,
}

impl<'a> Children<'a> {
    #[inline]
    fn next(&mut self) -> Result<Option<Child<'a>>> {
        let Some(&entry) = self.entries.split_off_first() else {
            return Ok(None);
        };
        let start = self.offset;
        self.offset = end_of(entry, start);
        Ok(Some(Child {
            kind: u32::from_le_bytes(entry) & JENTRY_TYPEMASK,
            bytes: self.data.get(start..self.offset).ok_or(CORRUPT)?,
            padding: start.wrapping_neg() % align_of::<u32>(),
        }))
    }
}

struct Child<'a> {
    kind: u32,
    bytes: &'a [u8],
    /// The bytes that `INTALIGN` puts before a number or a container.
    padding: usize,
}

impl<'a> Child<'a> {
    fn aligned(&self) -> Result<&'a [u8]> {
        self.bytes.get(self.padding..).ok_or(CORRUPT)
    }
}
