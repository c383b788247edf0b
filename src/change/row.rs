//! Rows, rendered once and laid out as pgoutput's TupleData, so that serving them is a copy.

const NULL: u8 = b'n';
const UNCHANGED: u8 = b'u';
const TEXT: u8 = b't';
const OPAQUE: u8 = b'x';

/// One value for each of a table's columns.
#[derive(Clone, Copy, Debug)]
pub struct Row<'a> {
    bytes: &'a [u8],
    opaque: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Value<'a> {
    Null,
    /// Stored out of line and not touched by the `UPDATE`, so not in the WAL.
    Unchanged,
    /// What the type's output function prints, in the database's encoding.
    Text(&'a [u8]),
    /// The stored bytes of a value whose type waltee cannot print.
    Opaque(&'a [u8]),
}

impl<'a> Row<'a> {
    /// Reads a row of `columns` values from the start of `bytes`, and returns what follows it.
    #[inline]
    pub fn parse(bytes: &'a [u8], columns: usize) -> Option<(Self, &'a [u8])> {
        let (count, mut rest) = bytes.split_first_chunk()?;
        if usize::from(u16::from_be_bytes(*count)) != columns {
            return None;
        }
        let mut opaque = false;
        for _ in 0..columns {
            opaque |= matches!(take_value(&mut rest)?, Value::Opaque(_));
        }
        let bytes = &bytes[..bytes.len() - rest.len()];
        Some((Self { bytes, opaque }, rest))
    }

    pub fn values(self) -> impl Iterator<Item = Value<'a>> + Clone {
        let mut rest = &self.bytes[2..];
        std::iter::from_fn(move || take_value(&mut rest))
    }

    /// The row as pgoutput's TupleData, unless it holds an opaque value.
    pub fn tuple_data(self) -> Option<&'a [u8]> {
        (!self.opaque).then_some(self.bytes)
    }
}

#[inline]
fn take_value<'a>(bytes: &mut &'a [u8]) -> Option<Value<'a>> {
    let tag = *bytes.split_off_first()?;
    let mut content = || {
        let (length, rest) = bytes.split_first_chunk()?;
        let (content, rest) = rest.split_at_checked(u32::from_be_bytes(*length) as usize)?;
        *bytes = rest;
        Some(content)
    };
    match tag {
        TEXT => content().map(Value::Text),
        NULL => Some(Value::Null),
        UNCHANGED => Some(Value::Unchanged),
        OPAQUE => content().map(Value::Opaque),
        _ => None,
    }
}

/// Appends a row to a buffer. The caller gives exactly as many values as it announced.
pub struct RowWriter<'a>(&'a mut Vec<u8>);

impl<'a> RowWriter<'a> {
    #[inline]
    pub fn new(out: &'a mut Vec<u8>, columns: usize) -> Self {
        out.extend_from_slice(&(columns as u16).to_be_bytes());
        Self(out)
    }

    #[inline]
    pub fn push(&mut self, value: Value<'_>) {
        let (tag, content) = match value {
            Value::Null => return self.0.push(NULL),
            Value::Unchanged => return self.0.push(UNCHANGED),
            Value::Text(content) => (TEXT, content),
            Value::Opaque(content) => (OPAQUE, content),
        };
        self.0.push(tag);
        self.0
            .extend_from_slice(&(content.len() as u32).to_be_bytes());
        self.0.extend_from_slice(content);
    }

    /// Appends the text that `print` writes, in place.
    #[inline]
    pub fn print<E>(&mut self, print: impl FnOnce(&mut Vec<u8>) -> Result<(), E>) -> Result<(), E> {
        self.0.extend_from_slice(&[TEXT, 0, 0, 0, 0]);
        let start = self.0.len();
        print(self.0)?;
        let length = (self.0.len() - start) as u32;
        self.0[start - 4..start].copy_from_slice(&length.to_be_bytes());
        Ok(())
    }
}
