//! Reading printed text from its start.

use std::borrow::Cow;
use std::str::FromStr;

use super::output::{Result, SendError};

/// The text that is yet to be read.
#[derive(Clone, Copy)]
pub struct Text<'a>(pub &'a [u8]);

impl<'a> Text<'a> {
    /// Passes over `prefix`, and returns whether it was there.
    pub fn skip(&mut self, prefix: &[u8]) -> bool {
        let rest = self.0.strip_prefix(prefix);
        self.0 = rest.unwrap_or(self.0);
        rest.is_some()
    }

    pub fn expect(&mut self, prefix: &[u8]) -> Result {
        self.skip(prefix).then_some(()).ok_or(SendError::Malformed)
    }

    pub fn take_while(&mut self, is_wanted: impl Fn(u8) -> bool) -> &'a [u8] {
        let length = self.0.iter().take_while(|&&byte| is_wanted(byte)).count();
        let taken;
        (taken, self.0) = self.0.split_at(length);
        taken
    }

    pub fn digits(&mut self) -> &'a [u8] {
        self.take_while(|byte| byte.is_ascii_digit())
    }

    /// Reads an integer, which may have a sign.
    pub fn integer<T: FromStr>(&mut self) -> Result<T> {
        let start = self.0;
        let sign = usize::from(self.skip(b"-") || self.skip(b"+"));
        parse(&start[..sign + self.digits().len()])
    }

    /// Reads an integer, and then `end`.
    pub fn integer_before<T: FromStr>(&mut self, end: &[u8]) -> Result<T> {
        let integer = self.integer()?;
        self.expect(end).map(|()| integer)
    }

    /// Reads text between two `quote`s, in which a backslash or a doubled quote escapes a byte.
    pub fn quoted(&mut self, quote: u8) -> Result<Vec<u8>> {
        self.expect(&[quote])?;
        let mut unquoted = Vec::new();
        loop {
            unquoted.extend(self.take_while(|byte| byte != quote && byte != b'\\'));
            match *self.0 {
                [first, escaped, ref rest @ ..] if first != quote || escaped == quote => {
                    unquoted.push(escaped);
                    self.0 = rest;
                }
                _ => return self.expect(&[quote]).map(|()| unquoted),
            }
        }
    }

    /// Reads a value inside a container, up to one of `ends`. It is `None` if it is spelt `absent`.
    pub fn part(&mut self, ends: &[u8], absent: &[u8]) -> Result<Option<Cow<'a, [u8]>>> {
        if self.0.starts_with(b"\"") {
            return Ok(Some(self.quoted(b'"')?.into()));
        }
        let bare = self.take_while(|byte| !ends.contains(&byte));
        Ok((bare != absent).then_some(bare.into()))
    }

    /// Returns the numbers in a list or a figure.
    pub fn numbers(self) -> impl Iterator<Item = &'a [u8]> {
        let words = self.0.split(|byte| b"()[]{}<>,:/ ".contains(byte));
        words.filter(|it| !it.is_empty())
    }
}

pub fn parse<T: FromStr>(text: &[u8]) -> Result<T> {
    let parsed = str::from_utf8(text).ok().and_then(|it| it.parse().ok());
    parsed.ok_or(SendError::Malformed)
}

pub fn parse_hex(text: &[u8]) -> Result<u32> {
    let parsed = str::from_utf8(text).map(|it| u32::from_str_radix(it, 16));
    parsed
        .ok()
        .and_then(|it| it.ok())
        .ok_or(SendError::Malformed)
}
