//! Small pieces of text that several formats write.

use std::borrow::Cow;
use std::fmt::Display;
use std::io::Write;

use crate::datum::{Conversion, Encoding};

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

/// A catalog name in UTF-8, to compare with settings and options. One that does not convert
/// stays as it is.
pub fn utf8_name(name: &[u8], encoding: Encoding) -> Cow<'_, [u8]> {
    let converted = Conversion::new(encoding, Encoding::UTF8).and_then(|way| way.convert(name));
    converted.unwrap_or(Cow::Borrowed(name))
}
