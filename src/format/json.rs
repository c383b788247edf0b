//! JSON, written straight into a buffer.

use std::fmt::Display;

use super::errors::Result;
use super::text::{self, put};
use crate::datum::{write_json_string, write_timestamptz};
use crate::wal::Timestamp;

/// An object that is being written. Dropping it closes it.
pub struct Object<'a> {
    out: &'a mut Vec<u8>,
    is_empty: bool,
}

impl<'a> Object<'a> {
    pub fn new(out: &'a mut Vec<u8>) -> Self {
        out.push(b'{');
        Self {
            out,
            is_empty: true,
        }
    }

    /// Starts a member whose name needs no escapes, and returns the buffer for its value.
    #[inline]
    pub fn member(&mut self, name: &str) -> &mut Vec<u8> {
        put!(self.next(), "\"", name, "\":");
        self.out
    }

    /// Returns the buffer for members that are already written out, with no comma at either end.
    #[inline]
    pub fn next(&mut self) -> &mut Vec<u8> {
        if !std::mem::take(&mut self.is_empty) {
            self.out.push(b',');
        }
        self.out
    }

    pub fn string(&mut self, name: &str, text: impl AsRef<[u8]>) {
        write_json_string(text.as_ref(), self.member(name));
    }

    /// Writes a string that needs no escapes.
    pub fn plain(&mut self, name: &str, text: impl Display) {
        text::display(format_args!("\"{text}\""), self.member(name));
    }

    pub fn number(&mut self, name: &str, value: impl itoa::Integer) {
        text::number(value, self.member(name));
    }

    pub fn boolean(&mut self, name: &str, value: bool) {
        text::boolean(value, self.member(name));
    }

    pub fn null(&mut self, name: &str) {
        put!(self.member(name), "null");
    }
}

impl Drop for Object<'_> {
    fn drop(&mut self) {
        self.out.push(b'}');
    }
}

pub fn write_time(time: Timestamp, out: &mut Vec<u8>) {
    out.push(b'"');
    write_timestamptz(time, out);
    out.push(b'"');
}

/// Writes an array with `separator` between its elements.
pub fn array<T>(
    items: impl IntoIterator<Item = T>,
    separator: &str,
    out: &mut Vec<u8>,
    mut element: impl FnMut(T, &mut Vec<u8>) -> Result,
) -> Result {
    out.push(b'[');
    for (index, item) in items.into_iter().enumerate() {
        if index > 0 {
            put!(out, separator);
        }
        element(item, out)?;
    }
    out.push(b']');
    Ok(())
}

/// Whether the text of a number is NaN or an infinity, which JSON has no number for.
pub fn is_special(number: &[u8]) -> bool {
    matches!(number, b"NaN" | b"Infinity" | b"-Infinity")
}
