//! What the codes of each encoding mean in Unicode, according to PostgreSQL.
//!
//! The tables are those of `encoding_rs`, which follows the web's standard. Where PostgreSQL
//! differs from that, the difference is stated here.

use std::sync::OnceLock;

use rustc_hash::FxHashMap;

use super::Encoding;

/// A character's bytes, as a big-endian number.
type Code = u32;

/// The characters of one encoding beyond ASCII.
#[derive(Default)]
pub struct Charset {
    characters: FxHashMap<Code, char>,
    codes: FxHashMap<char, Code>,
    multibyte: bool,
}

impl Charset {
    /// `None` for the encodings that waltee has no table of.
    pub fn of(encoding: Encoding) -> Option<&'static Self> {
        static BUILT: [OnceLock<Option<Charset>>; 42] = [const { OnceLock::new() }; 42];
        let built = BUILT.get(usize::from(encoding.0))?;
        built.get_or_init(|| Self::build(encoding.name())).as_ref()
    }

    pub fn is_single_byte(&self) -> bool {
        !self.multibyte
    }

    /// The character whose bytes these are.
    pub fn decode(&self, bytes: &[u8]) -> Option<char> {
        match *bytes {
            [byte @ ..0x80] => Some(byte.into()),
            _ => {
                let code = bytes
                    .iter()
                    .fold(0, |code, &byte| code << 8 | Code::from(byte));
                self.characters.get(&code).copied()
            }
        }
    }

    pub fn encode(&self, character: char, out: &mut Vec<u8>) -> Option<()> {
        match character {
            ..'\u{80}' => out.push(character as u8),
            _ => out.extend(bytes_of(*self.codes.get(&character)?)),
        }
        Some(())
    }

    fn build(name: &str) -> Option<Self> {
        let mut set = Self::default();
        let high = 0x80..=0xFF;
        match name {
            "LATIN1" => set.add_latin1(0x80..=0xFF),
            "LATIN5" => {
                set.add_latin1(0x80..0xA0);
                set.add(encoding_rs::WINDOWS_1254, 0xA0..=0xFF);
            }
            "LATIN2" => set.add(encoding_rs::ISO_8859_2, high),
            "LATIN3" => set.add(encoding_rs::ISO_8859_3, high),
            "LATIN4" => set.add(encoding_rs::ISO_8859_4, high),
            "LATIN6" => set.add(encoding_rs::ISO_8859_10, high),
            "LATIN7" => set.add(encoding_rs::ISO_8859_13, high),
            "LATIN8" => set.add(encoding_rs::ISO_8859_14, high),
            "LATIN9" => set.add(encoding_rs::ISO_8859_15, high),
            "LATIN10" => set.add(encoding_rs::ISO_8859_16, high),
            "ISO_8859_5" => set.add(encoding_rs::ISO_8859_5, high),
            "ISO_8859_6" => set.add(encoding_rs::ISO_8859_6, high),
            "ISO_8859_7" => set.add(encoding_rs::ISO_8859_7, high),
            "ISO_8859_8" => set.add(encoding_rs::ISO_8859_8, high),
            "WIN866" => set.add(encoding_rs::IBM866, high),
            "KOI8R" => set.add(encoding_rs::KOI8_R, high),
            "KOI8U" => {
                // The web's has two Belarusian letters in place of these box-drawing characters.
                let boxes = [0xAE, 0xBE];
                set.add(
                    encoding_rs::KOI8_U,
                    high.filter(|code| !boxes.contains(code)),
                );
                set.add(encoding_rs::KOI8_R, boxes.into_iter());
            }
            _ => {
                let label = format!("windows-{}", name.strip_prefix("WIN")?);
                set.add(encoding_rs::Encoding::for_label(label.as_bytes())?, high);
                // The web fills a code page's holes with control characters, and one with a point.
                set.retain(|_, character| !character.is_control() && character != '\u{5BA}');
            }
        }
        Some(set)
    }

    fn add_latin1(&mut self, bytes: impl Iterator<Item = u8>) {
        bytes.for_each(|byte| self.insert(byte.into(), byte.into()));
    }

    /// Adds those of `codes` that `table` knows.
    fn add(&mut self, table: &'static encoding_rs::Encoding, codes: impl Iterator<Item = Code>) {
        for code in codes {
            let bytes: Vec<u8> = bytes_of(code).collect();
            let text = table.decode_without_bom_handling_and_without_replacement(&bytes);
            if let Some(Ok(character)) = text.map(|text| text.parse()) {
                self.insert(code, character);
            }
        }
    }

    fn retain(&mut self, keep: impl Fn(Code, char) -> bool) {
        self.characters
            .retain(|&code, &mut character| keep(code, character));
        self.codes
            .retain(|&character, &mut code| keep(code, character));
    }

    fn insert(&mut self, code: Code, character: char) {
        self.multibyte |= code > 0xFF;
        self.characters.insert(code, character);
        self.codes.insert(character, code);
    }
}

fn bytes_of(code: Code) -> impl Iterator<Item = u8> {
    code.to_be_bytes().into_iter().skip_while(|&byte| byte == 0)
}
