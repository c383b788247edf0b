//! Small pieces of text that several formats write.

/// Appends its arguments, which are strings or bytes, to a buffer.
macro_rules! put {
    ($out:expr, $($part:expr),+ $(,)?) => {{
        $($out.extend_from_slice(AsRef::<[u8]>::as_ref(&$part[..]));)+
    }};
}
pub(super) use put;

pub fn number(value: impl itoa::Integer, out: &mut Vec<u8>) {
    put!(out, itoa::Buffer::new().format(value));
}
