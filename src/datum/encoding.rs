//! Character encodings (`mb/pg_wchar.h`).

use std::fmt;

use serde::{Deserialize, Serialize};

/// An encoding, by its number in `pg_database.encoding`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Encoding(pub u8);

/// For each `pg_enc`, the name and then its aliases, as [`Encoding::from_name`] reduces them.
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
        Some(Self(NAMES.iter().position(known)? as u8))
    }

    pub fn name(self) -> &'static str {
        NAMES
            .get(usize::from(self.0))
            .map_or("unknown", |names| names[0])
    }

    /// Returns the length of the character that starts with `first`, as `pg_mblen` does. Four bytes
    /// of GB18030 count as two characters.
    pub fn char_length(self, first: u8) -> usize {
        match (self.name(), first) {
            (_, ..=0x7F) => 1,
            ("UTF8", 0xC0..0xE0) => 2,
            ("UTF8", 0xE0..0xF0) => 3,
            ("UTF8", 0xF0..0xF8) => 4,
            ("EUC_TW", 0x8E) => 4,
            ("EUC_JP" | "EUC_JIS_2004" | "EUC_KR" | "EUC_TW", 0x8F) => 3,
            ("EUC_JP" | "EUC_JIS_2004" | "EUC_KR" | "EUC_TW" | "EUC_CN", _) => 2,
            ("SJIS" | "SHIFT_JIS_2004", 0xA1..=0xDF) => 1,
            ("SJIS" | "SHIFT_JIS_2004" | "BIG5" | "GBK" | "UHC" | "GB18030" | "JOHAB", _) => 2,
            ("MULE_INTERNAL", 0x81..=0x8D) => 2,
            ("MULE_INTERNAL", 0x90..=0x9B) => 3,
            ("MULE_INTERNAL", 0x9C..=0x9D) => 4,
            _ => 1,
        }
    }

    /// Returns `text` as a string, or PostgreSQL's error for the first character that is not UTF-8.
    pub fn check_utf8(text: &[u8]) -> Result<&str, EncodingError> {
        str::from_utf8(text).map_err(|error| {
            let rest = &text[error.valid_up_to()..];
            let encoding = Self::UTF8;
            let length = rest.first().map_or(0, |&it| encoding.char_length(it));
            let bytes = rest.iter().copied().take(length).collect();
            EncodingError::Invalid { encoding, bytes }
        })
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
    #[error(
        "invalid byte sequence for encoding \"{encoding}\": {}",
        hex_bytes(bytes)
    )]
    Invalid { encoding: Encoding, bytes: Vec<u8> },
    #[error(
        "character with byte sequence {} in encoding \"{from}\" has no equivalent in encoding \"{to}\"",
        hex_bytes(bytes)
    )]
    Untranslatable {
        from: Encoding,
        to: Encoding,
        bytes: Vec<u8>,
    },
}

fn hex_bytes(bytes: &[u8]) -> String {
    let bytes: Vec<_> = bytes.iter().map(|byte| format!("{byte:#04x}")).collect();
    bytes.join(" ")
}
