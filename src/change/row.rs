//! Rows, laid out as pgoutput's TupleData so that serving them is a copy.

use std::convert::Infallible;

use crate::datum::{Residue, write_bytea};

const NULL: u8 = b'n';
const UNCHANGED: u8 = b'u';
const TEXT: u8 = b't';
/// A text, and then its [`Residue`].
const WITH_RESIDUE: u8 = b'w';
/// What a type's send function gives. Only pgoutput's messages hold one.
const BINARY: u8 = b'b';
const OPAQUE: u8 = b'x';
/// A `bytea` as it is stored, at half the size of its text. No [`Row`] holds one: see [`expand`].
const RAW_BYTEA: u8 = b'b';
/// The place of a value in the TOAST store. No [`Row`] holds one either.
const REFERENCE: u8 = b'r';

/// One value for each of a table's columns.
#[derive(Clone, Copy, Debug)]
pub struct Row<'a> {
    bytes: &'a [u8],
    opaque: bool,
    has_residue: bool,
}

/// A value, and the bytes of its [`Residue`], which are none for nearly all.
pub type WithResidue<'a> = (Value<'a>, &'a [u8]);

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

/// What [`Row::project`] does with a column.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Treatment {
    Keep,
    Omit,
    /// An opaque value is printed as a `bytea` is.
    Hex,
}

impl<'a> Row<'a> {
    /// Reads a row of `columns` values from the start of `bytes`, and returns what follows it.
    #[inline(always)]
    pub fn parse(bytes: &'a [u8], columns: usize) -> Option<(Self, &'a [u8])> {
        let (count, mut rest) = bytes.split_first_chunk()?;
        if usize::from(u16::from_be_bytes(*count)) != columns {
            return None;
        }
        let (mut opaque, mut has_residue) = (false, false);
        for _ in 0..columns {
            let (value, residue) = take_value(&mut rest)?;
            opaque |= matches!(value, Value::Opaque(_));
            has_residue |= !residue.is_empty();
        }
        let bytes = &bytes[..bytes.len() - rest.len()];
        Some((
            Self {
                bytes,
                opaque,
                has_residue,
            },
            rest,
        ))
    }

    pub fn values(self) -> impl Iterator<Item = Value<'a>> + Clone {
        self.with_residues().map(|it| it.0)
    }

    pub fn with_residues(self) -> impl Iterator<Item = WithResidue<'a>> + Clone {
        let mut rest = &self.bytes[2..];
        std::iter::from_fn(move || take_value(&mut rest))
    }

    pub fn has_opaque(&self) -> bool {
        self.opaque
    }

    /// Returns what [`Self::parse`] reads back as this row.
    pub fn as_bytes(self) -> &'a [u8] {
        self.bytes
    }

    /// Returns the row as pgoutput's TupleData, unless it has an opaque value or a residue.
    #[inline]
    pub fn as_tuple_data(&self) -> Option<&'a [u8]> {
        (!self.opaque && !self.has_residue).then_some(self.bytes)
    }

    /// Replaces the content of `out` by a row of `values`.
    pub fn write<'v>(values: impl Iterator<Item = Value<'v>>, out: &'a mut Vec<u8>) -> Self {
        Self::write_treated(values.map(|value| ((value, &[][..]), Treatment::Keep)), out)
    }

    /// Replaces the content of `out` by this row, with each column treated as given.
    #[inline]
    pub fn project<'b>(self, treatments: &[Treatment], out: &'b mut Vec<u8>) -> Row<'b> {
        Row::write_treated(self.with_residues().zip(treatments.iter().copied()), out)
    }

    /// Returns the values, with each unchanged one taken from `before` if that holds it. A NULL
    /// there stands for a column that an old key leaves out, since no NULL is stored out of line.
    pub fn filled_from(self, before: Self) -> impl Iterator<Item = Value<'a>> + Clone {
        self.filled_with_residues(before).map(|it| it.0)
    }

    pub fn filled_with_residues(
        self,
        before: Self,
    ) -> impl Iterator<Item = WithResidue<'a>> + Clone {
        (self.with_residues().zip(before.with_residues())).map(|pair| match pair {
            ((Value::Unchanged, _), before) if before.0 != Value::Null => before,
            (value, _) => value,
        })
    }

    #[inline]
    fn write_treated<'v>(
        values: impl Iterator<Item = (WithResidue<'v>, Treatment)>,
        out: &'a mut Vec<u8>,
    ) -> Self {
        out.clear();
        let (mut writer, mut count, mut opaque) = (RowWriter::new(out, 0), 0_u16, false);
        let mut has_residue = false;
        for pair in values {
            match pair {
                (_, Treatment::Omit) => continue,
                ((Value::Opaque(bytes), _), Treatment::Hex) => writer.push_hex(bytes),
                (value, _) => {
                    opaque |= matches!(value.0, Value::Opaque(_));
                    has_residue |= !value.1.is_empty();
                    writer.push_with_residue(value);
                }
            }
            count += 1;
        }
        out[..2].copy_from_slice(&count.to_be_bytes());
        Self {
            bytes: out,
            opaque,
            has_residue,
        }
    }
}

#[inline]
fn take_value<'a>(bytes: &mut &'a [u8]) -> Option<WithResidue<'a>> {
    let value = match *bytes.split_off_first()? {
        TEXT => Value::Text(take_content(bytes)?),
        NULL => Value::Null,
        UNCHANGED => Value::Unchanged,
        OPAQUE => Value::Opaque(take_content(bytes)?),
        WITH_RESIDUE => {
            let text = Value::Text(take_content(bytes)?);
            return Some((text, take_content(bytes).filter(|it| !it.is_empty())?));
        }
        _ => return None,
    };
    Some((value, &[]))
}

#[inline]
fn take_content<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let (length, rest) = bytes.split_first_chunk()?;
    let content;
    (content, *bytes) = rest.split_at_checked(u32::from_be_bytes(*length) as usize)?;
    Some(content)
}

/// Copies whole rows to `out`, with each raw value printed, and each reference left to `resolve`.
/// Returns `None` if they are malformed, or if `resolve` does.
pub fn expand(
    mut rows: &[u8],
    out: &mut Vec<u8>,
    mut resolve: impl FnMut(&[u8], &mut RowWriter) -> Option<()>,
) -> Option<()> {
    while let Some((count, mut rest)) = rows.split_first_chunk() {
        let columns = u16::from_be_bytes(*count).into();
        let mut row = RowWriter::new(out, columns);
        for _ in 0..columns {
            match rest {
                [RAW_BYTEA, packed @ ..] => {
                    rest = packed;
                    row.push_hex(take_content(&mut rest)?);
                }
                [REFERENCE, packed @ ..] => {
                    rest = packed;
                    resolve(take_content(&mut rest)?, &mut row)?;
                }
                _ => row.push_with_residue(take_value(&mut rest)?),
            }
        }
        rows = rest;
    }
    Some(())
}

/// Expands the rows of `columns` values that `out` holds from `start` on, if any needs it.
pub fn print_raw_from(start: usize, columns: usize, out: &mut Vec<u8>) {
    let mut rest = &out[start..];
    while let Some((_, after)) = Row::parse(rest, columns) {
        rest = after;
    }
    let packed = out.split_off(out.len() - rest.len());
    let keep = |reference: &[u8], row: &mut RowWriter| {
        row.push_reference(reference);
        Some(())
    };
    expand(&packed, out, keep).expect("the rows were just written");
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
        match value {
            Value::Null => self.0.push(NULL),
            Value::Unchanged => self.0.push(UNCHANGED),
            Value::Text(content) => self.push_content(TEXT, content),
            Value::Opaque(content) => self.push_content(OPAQUE, content),
        }
    }

    #[inline]
    fn push_with_residue(&mut self, (value, residue): WithResidue) {
        let start = self.0.len();
        self.push(value);
        self.add_residue(start, residue);
    }

    /// Appends bytes as a `bytea` prints.
    pub fn push_hex(&mut self, bytes: &[u8]) {
        let Ok(()) = self.print(|out| {
            write_bytea(bytes, out);
            Ok::<_, Infallible>(())
        });
    }

    /// As [`Self::push_hex`], but leaves the printing to [`expand`].
    pub fn push_raw_bytea(&mut self, bytes: &[u8]) {
        self.push_content(RAW_BYTEA, bytes);
    }

    /// Appends what stands for a value until [`expand`] resolves it.
    pub fn push_reference(&mut self, reference: &[u8]) {
        self.push_content(REFERENCE, reference);
    }

    /// Appends the text that `print` writes, in place.
    #[inline]
    pub fn print<E>(&mut self, print: impl FnOnce(&mut Vec<u8>) -> Result<(), E>) -> Result<(), E> {
        self.write_content(TEXT, print)
    }

    /// As [`Self::print`], for a text that may leave something out.
    #[inline]
    pub fn print_with_residue<E>(
        &mut self,
        print: impl FnOnce(&mut Vec<u8>, &mut Residue) -> Result<(), E>,
    ) -> Result<(), E> {
        let (start, mut residue) = (self.0.len(), Residue::default());
        self.print(|out| print(out, &mut residue))?;
        self.add_residue(start, &residue.bytes);
        Ok(())
    }

    /// Appends the binary form that `send` writes, in place.
    pub fn send<E>(&mut self, send: impl FnOnce(&mut Vec<u8>) -> Result<(), E>) -> Result<(), E> {
        self.write_content(BINARY, send)
    }

    /// Adds a residue, if there is one, to the text that was appended at `start`.
    #[inline]
    fn add_residue(&mut self, start: usize, residue: &[u8]) {
        if !residue.is_empty() {
            self.0[start] = WITH_RESIDUE;
            self.0.extend((residue.len() as u32).to_be_bytes());
            self.0.extend_from_slice(residue);
        }
    }

    #[inline]
    fn write_content<E>(
        &mut self,
        tag: u8,
        write: impl FnOnce(&mut Vec<u8>) -> Result<(), E>,
    ) -> Result<(), E> {
        self.0.extend_from_slice(&[tag, 0, 0, 0, 0]);
        let start = self.0.len();
        write(self.0)?;
        let length = (self.0.len() - start) as u32;
        self.0[start - 4..][..4].copy_from_slice(&length.to_be_bytes());
        Ok(())
    }

    #[inline]
    fn push_content(&mut self, tag: u8, content: &[u8]) {
        let [a, b, c, d] = (content.len() as u32).to_be_bytes();
        self.0.extend_from_slice(&[tag, a, b, c, d]);
        self.0.extend_from_slice(content);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn raw_values_expand_to_their_text_and_the_rest_stays() {
        let write = |out: &mut Vec<u8>, scan: fn(&mut RowWriter)| {
            let mut old = RowWriter::new(out, 2);
            old.push(Value::Text(b"1"));
            old.push(Value::Unchanged);
            let mut new = RowWriter::new(out, 2);
            scan(&mut new);
            new.push(Value::Null);
        };
        let (mut packed, mut printed) = (b"head".to_vec(), b"head".to_vec());
        write(&mut packed, |row| row.push_raw_bytea(&[0x09, 0xAF]));
        write(&mut printed, |row| row.push(Value::Text(br"\x09af")));
        let cut = &packed[4..packed.len() - 2];
        assert_eq!(expand(cut, &mut Vec::new(), |_, _| None), None);
        print_raw_from(4, 2, &mut packed);
        assert_eq!(packed, printed);
    }
}
