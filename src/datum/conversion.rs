//! Converting text from one encoding to another.

use std::borrow::Cow;

use super::charset::Charset;
use super::{Encoding, EncodingError};

#[derive(Clone, Copy)]
pub struct Conversion {
    from: Encoding,
    to: Encoding,
    method: Method,
}

#[derive(Clone, Copy)]
enum Method {
    Copy,
    /// SQL_ASCII says nothing of what its bytes mean, so they pass if they are valid UTF-8.
    CheckUtf8,
    Decode(&'static Charset),
    Encode(&'static Charset),
}

impl Conversion {
    #[inline]
    pub fn new(from: Encoding, to: Encoding) -> Result<Self, EncodingError> {
        let method = Method::Copy;
        match from == to {
            true => Ok(Self { from, to, method }),
            false => Self::between(from, to),
        }
    }

    fn between(from: Encoding, to: Encoding) -> Result<Self, EncodingError> {
        let method = match (from, to) {
            (_, Encoding::SQL_ASCII) => Some(Method::Copy),
            (Encoding::SQL_ASCII, Encoding::UTF8) => Some(Method::CheckUtf8),
            (Encoding::SQL_ASCII, _) => Charset::of(to)
                .filter(|set| set.is_single_byte())
                .map(|_| Method::Copy),
            (_, Encoding::UTF8) => Charset::of(from).map(Method::Decode),
            (Encoding::UTF8, _) => Charset::of(to).map(Method::Encode),
            _ => None,
        };
        let method = method.ok_or(EncodingError::Unsupported { from, to })?;
        Ok(Self { from, to, method })
    }

    pub fn target(self) -> Encoding {
        self.to
    }

    /// Returns whether all bytes pass as they are.
    pub fn is_copy(self) -> bool {
        matches!(self.method, Method::Copy)
    }

    pub fn convert(self, text: &[u8]) -> Result<Cow<'_, [u8]>, EncodingError> {
        let Self { from, to, method } = self;
        if self.is_copy() || text.is_ascii() {
            return Ok(Cow::Borrowed(text));
        }
        let untranslatable = |bytes: &[u8]| {
            let bytes = bytes.to_vec();
            EncodingError::Untranslatable { from, to, bytes }
        };
        let mut out = Vec::new();
        match method {
            Method::Copy => return Ok(Cow::Borrowed(text)),
            Method::CheckUtf8 => return Ok(Cow::Borrowed(Encoding::check_utf8(text)?.as_bytes())),
            Method::Decode(charset) => {
                let mut rest = text;
                while let Some(&first) = rest.first() {
                    let (bytes, after) = rest.split_at(from.char_length(first).min(rest.len()));
                    let decoded = charset.decode(bytes).ok_or_else(|| untranslatable(bytes))?;
                    out.extend_from_slice(decoded.encode_utf8(&mut [0; 4]).as_bytes());
                    rest = after;
                }
            }
            Method::Encode(charset) => {
                for character in Encoding::check_utf8(text)?.chars() {
                    charset.encode(character, &mut out).ok_or_else(|| {
                        untranslatable(character.encode_utf8(&mut [0; 4]).as_bytes())
                    })?;
                }
            }
        }
        Ok(Cow::Owned(out))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn convert(from: &str, to: &str, text: &[u8]) -> Result<Vec<u8>, String> {
        let [from, to] = [from, to].map(|name| Encoding::from_name(name).unwrap());
        let converted = Conversion::new(from, to).and_then(|way| way.convert(text));
        converted
            .map(Cow::into_owned)
            .map_err(|error| error.to_string())
    }

    #[test]
    fn names_are_read_loosely() {
        assert_eq!(Encoding::from_name("'utf-8'"), Some(Encoding::UTF8));
        assert_eq!(Encoding::from_name("ISO-8859-15").unwrap().name(), "LATIN9");
        assert_eq!(Encoding::from_name("ebcdic"), None);
    }

    #[test]
    fn text_is_converted_or_refused_with_the_bytes_at_fault() {
        assert_eq!(
            convert("WIN1252", "UTF8", b"\xA7 \x80").unwrap(),
            "§ €".as_bytes()
        );
        assert_eq!(
            convert("UTF8", "LATIN1", "§ 1".as_bytes()).unwrap(),
            b"\xA7 1"
        );
        assert_eq!(
            convert("UTF8", "LATIN1", "€".as_bytes()).unwrap_err(),
            "character with byte sequence 0xe2 0x82 0xac in encoding \"UTF8\" has no equivalent in encoding \"LATIN1\""
        );
        assert_eq!(
            convert("SQL_ASCII", "UTF8", b"\xE9t\xE9").unwrap_err(),
            "invalid byte sequence for encoding \"UTF8\": 0xe9 0x74 0xe9"
        );
        assert_eq!(
            convert("EUC_TW", "UTF8", b"").unwrap_err(),
            "waltee cannot convert text from encoding EUC_TW to UTF8"
        );
    }
}
