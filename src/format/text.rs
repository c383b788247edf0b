//! Small pieces of text that several formats write.

use std::fmt::Display;
use std::io::Write;

use crate::datum::{Name, TypeName};
use crate::wal::Major;

/// Appends its arguments, which are strings or bytes, to a buffer.
macro_rules! put {
    ($out:expr, $($part:expr),+ $(,)?) => {{
        let out: &mut Vec<u8> = $out;
        $(out.extend_from_slice(AsRef::<[u8]>::as_ref(&$part[..]));)+
    }};
}
pub(super) use put;

pub fn number(value: impl itoa::Integer, out: &mut Vec<u8>) {
    put!(out, itoa::Buffer::new().format(value));
}

/// Appends `value` as it displays.
pub fn display(value: impl Display, out: &mut Vec<u8>) {
    write!(out, "{value}").expect("a Vec takes any write");
}

#[inline]
pub fn boolean(value: bool, out: &mut Vec<u8>) {
    put!(out, if value { "true" } else { "false" });
}

/// Returns a type's name as PostgreSQL's `format_type` prints it under this search path.
pub fn format_type(ty: &TypeName, modifier: Option<i32>, path: &[Name], major: Major) -> Vec<u8> {
    let mut name = Vec::new();
    ty.write(modifier, !ty.is_visible(path), major, &mut name);
    name
}
