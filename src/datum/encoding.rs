//! Character encodings, and the conversions between them.

use std::borrow::Cow;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::charset::Charset;

/// An encoding, by its number in `pg_database.encoding`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Encoding(pub u8);

/// By number: the name, then its aliases in the form that [`Encoding::from_name`] reduces to.
#[rustfmt::skip]
const NAMES: [&[&str]; 42] = [
    &["SQL_ASCII"], &["EUC_JP"], &["EUC_CN"], &["EUC_KR"], &["EUC_TW"], &["EUC_JIS_2004"],
    &["UTF8", "unicode"], &["MULE_INTERNAL"],
    &["LATIN1", "iso88591"], &["LATIN2", "iso88592"], &["LATIN3", "iso88593"],
    &["LATIN4", "iso88594"], &["LATIN5", "iso88599"], &["LATIN6", "iso885910"],
    &["LATIN7", "iso885913"], &["LATIN8", "iso885914"], &["LATIN9", "iso885915"],
    &["LATIN10", "iso885916"],
    &["WIN1256", "windows1256"], &["WIN1258", "windows1258", "abc", "tcvn", "tcvn5712", "vscii"],
    &["WIN866", "windows866", "alt"], &["WIN874", "windows874"], &["KOI8R", "koi8"],
    &["WIN1251", "windows1251", "win"], &["WIN1252", "windows1252"],
    &["ISO_8859_5"], &["ISO_8859_6"], &["ISO_8859_7"], &["ISO_8859_8"],
    &["WIN1250", "windows1250"], &["WIN1253", "windows1253"], &["WIN1254", "windows1254"],
    &["WIN1255", "windows1255"], &["WIN1257", "windows1257"], &["KOI8U"],
    &["SJIS", "mskanji", "shiftjis", "win932", "windows932"], &["BIG5", "win950", "windows950"],
    &["GBK", "win936", "windows936"], &["UHC", "win949", "windows949"], &["GB18030"], &["JOHAB"],
    &["SHIFT_JIS_2004"],
];

impl Encoding {
    pub const SQL_ASCII: Self = Self(0);
    pub const UTF8: Self = Self(6);

    /// Reads a name or an alias as PostgreSQL does, by its letters and digits in any case.
    pub fn from_name(name: &str) -> Option<Self> {
        fn reduced(name: &str) -> impl Iterator<Item = u8> {
            (name.bytes().filter(u8::is_ascii_alphanumeric)).map(|byte| byte.to_ascii_lowercase())
        }
        let known = |names: &&[&str]| names.iter().any(|known| reduced(known).eq(reduced(name)));
        NAMES
            .iter()
            .position(known)
            .map(|number| Self(number as u8))
    }

    pub fn name(self) -> &'static str {
        NAMES
            .get(usize::from(self.0))
            .map_or("unknown", |names| names[0])
    }

    /// The length of the character that starts with `first`, in an encoding that a database can
    /// have. In all of those, a byte below 0x80 is always the ASCII character.
    pub fn char_length(self, first: u8) -> usize {
        match (self.name(), first) {
            (_, ..=0x7F) => 1,
            ("UTF8", 0xC0..0xE0) => 2,
            ("UTF8", 0xE0..0xF0) => 3,
            ("UTF8", 0xF0..0xF8) => 4,
            ("EUC_TW", 0x8E) => 4,
            ("EUC_JP" | "EUC_JIS_2004" | "EUC_KR" | "EUC_TW", 0x8F) => 3,
            ("EUC_JP" | "EUC_JIS_2004" | "EUC_KR" | "EUC_TW" | "EUC_CN", _) => 2,
            ("MULE_INTERNAL", 0x81..=0x8D) => 2,
            ("MULE_INTERNAL", 0x90..=0x9B) => 3,
            ("MULE_INTERNAL", 0x9C..=0x9D) => 4,
            _ => 1,
        }
    }
}

impl fmt::Display for Encoding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum EncodingError {
    #[error("waltee cannot convert text from encoding {from} to {to}")]
    Unsupported { from: Encoding, to: Encoding },
    #[error("invalid byte sequence for encoding \"{encoding}\": {}", spell(bytes))]
    Invalid { encoding: Encoding, bytes: Vec<u8> },
    #[error(
        "character with byte sequence {} in encoding \"{from}\" has no equivalent in encoding \"{to}\"",
        spell(bytes)
    )]
    Untranslatable {
        from: Encoding,
        to: Encoding,
        bytes: Vec<u8>,
    },
}

fn spell(bytes: &[u8]) -> String {
    let bytes: Vec<_> = bytes.iter().map(|byte| format!("{byte:#04x}")).collect();
    bytes.join(" ")
}

/// A way from one encoding to another.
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

    /// Whether any bytes pass as they are.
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

impl Encoding {
    /// `text` as a string, or PostgreSQL's error for the first character that is not UTF-8.
    pub fn check_utf8(text: &[u8]) -> Result<&str, EncodingError> {
        str::from_utf8(text).map_err(|error| {
            let rest = &text[error.valid_up_to()..];
            let length = rest
                .first()
                .map_or(0, |&first| Self::UTF8.char_length(first));
            let bytes = rest.iter().copied().take(length).collect();
            EncodingError::Invalid {
                encoding: Self::UTF8,
                bytes,
            }
        })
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
