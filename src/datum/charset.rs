//! What the codes of each encoding mean in Unicode, according to PostgreSQL.
//!
//! The tables are those of `encoding_rs`, which follows the web's standard. Where PostgreSQL
//! differs from that, the difference is stated here.

use std::ops::RangeInclusive;
use std::sync::OnceLock;

use rustc_hash::FxHashMap;

use super::Encoding;

/// A character's bytes, as a big-endian number.
type Code = u32;

/// The end of EUC_JP's third plane, from 0x8FF3F3 on.
const IBM_EXTENSIONS: &str = "\
    ⅰⅱⅲⅳⅴⅵⅶⅷⅸⅹⅠⅡⅢⅣⅤⅥⅦⅧⅨⅩ＇＂㈱№℡炻仼僴凬匇匤\u{FA0E}咊坙\u{FA0F}\u{FA10}\
    增寬峵嵓\u{FA11}德悅愠敎昻晥\u{FA12}\u{F929}栁\u{FA13}\u{FA14}橫櫢淸淲瀨\u{FA15}\u{FA16}\
    甁皂皞\u{FA17}礰\u{FA18}\u{FA19}\u{FA1A}\u{FA1B}竧\u{FA1C}\u{FA1D}綠緖\u{FA1E}荢\u{FA1F}\
    薰\u{FA20}\u{FA21}蠇\u{FA22}譿賴赶\u{FA23}\u{FA24}\u{FA25}郞\u{FA26}鄕\u{FA27}\u{FA28}\
    閒\u{F9DC}\u{FA29}霻靍靑\u{FA2A}\u{FA2B}\u{FA2C}馞髙魲\u{FA2D}黑";

/// The characters of one encoding beyond ASCII.
#[derive(Default)]
pub struct Charset {
    characters: FxHashMap<Code, char>,
    codes: FxHashMap<char, Code>,
    multibyte: bool,
}

impl Charset {
    /// Returns `None` for the encodings that waltee has no table of.
    pub fn of(encoding: Encoding) -> Option<&'static Self> {
        static BUILT: [OnceLock<Option<Charset>>; 42] = [const { OnceLock::new() }; 42];
        let built = BUILT.get(usize::from(encoding.0))?;
        built.get_or_init(|| Self::build(encoding.name())).as_ref()
    }

    pub fn is_single_byte(&self) -> bool {
        !self.multibyte
    }

    /// Returns the character whose bytes these are.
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
            "EUC_KR" => {
                set.add(encoding_rs::EUC_KR, rows(0xA1..=0xFE));
                set.insert(0xA2E8, '㉾');
            }
            "UHC" => {
                set.add(encoding_rs::EUC_KR, 0x8100..=0xFEFF);
                set.insert(0xA2E8, '㉾');
                set.extend(rows([0xC9, 0xFE]), '\u{E000}'..);
            }
            "GBK" => {
                set.add_gbk();
                set.codes.insert('€', 0x80);
            }
            "EUC_CN" => {
                set.add_gbk();
                set.retain(|code, _| code >= 0xA100 && code & 0xFF >= 0xA1);
                set.remove(&[0xA2A1..=0xA2B0, 0xA6D9..=0xA6FE, 0xA8BB..=0xA8C4]);
                set.insert(0xA1A4, '・');
                set.insert(0xA1AA, '―');
            }
            "EUC_JP" => {
                set.add(
                    encoding_rs::EUC_JP,
                    rows((0x8E..=0x8E).chain(0xA1..=0xF8).chain(0x8FA1..=0x8FFE)),
                );
                set.remove(&[0x8FA2B7..=0x8FA2B7]);
                set.insert(0x8FA2C3, '￤');
                set.codes.insert('¦', 0x8FA2C3);
                set.extend(
                    rows(0x8FF3..=0x8FF4).skip_while(|&code| code < 0x8FF3F3),
                    IBM_EXTENSIONS.chars(),
                );
            }
            "SJIS" => {
                // Of two codes for one character, IBM's is taken over NEC's.
                let codes = [
                    0xA1..=0xDF,
                    0x8140..=0x84FF,
                    0xFA40..=0xFCFF,
                    0x8740..=0xEEFF,
                ];
                set.add(encoding_rs::SHIFT_JIS, codes.into_iter().flatten());
                set.codes.extend(
                    "¢£¥¬‖‾−〜"
                        .chars()
                        .zip([0x8191, 0x8192, 0x5C, 0x81CA, 0x8161, 0x7E, 0x817C, 0x8160]),
                );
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

    /// Adds GBK, without the private use area and without what GB18030 added later.
    fn add_gbk(&mut self) {
        self.add(encoding_rs::GBK, 0x8140..=0xFE4F);
        self.retain(|_, character| !('\u{E000}'..='\u{F8FF}').contains(&character));
        self.remove(&[
            0xA2E3..=0xA2E3,
            0xA3A0..=0xA3A0,
            0xA8BC..=0xA8BC,
            0xA8BF..=0xA8BF,
        ]);
        self.remove(&[
            0xA6D9..=0xA6DF,
            0xA6EC..=0xA6ED,
            0xA6F3..=0xA6F3,
            0xA989..=0xA995,
        ]);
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

    fn extend(
        &mut self,
        codes: impl Iterator<Item = Code>,
        characters: impl Iterator<Item = char>,
    ) {
        codes
            .zip(characters)
            .for_each(|(code, character)| self.insert(code, character));
    }

    fn remove(&mut self, ranges: &[RangeInclusive<Code>]) {
        self.retain(|code, _| !ranges.iter().any(|range| range.contains(&code)));
    }

    fn retain(&mut self, keep: impl Fn(Code, char) -> bool) {
        self.characters
            .retain(|&code, &mut character| keep(code, character));
        self.codes
            .retain(|&character, &mut code| keep(code, character));
    }

    /// Gives `code` a meaning, or a new one. A character is encoded by the first code that it got.
    fn insert(&mut self, code: Code, character: char) {
        self.multibyte |= code > 0xFF;
        if let Some(replaced) = self.characters.insert(code, character) {
            self.codes.remove(&replaced);
        }
        self.codes.entry(character).or_insert(code);
    }
}

/// Returns the 94 codes of each of these rows, in an EUC encoding.
fn rows(rows: impl IntoIterator<Item = Code>) -> impl Iterator<Item = Code> {
    (rows.into_iter()).flat_map(|row| (0xA1..=0xFE).map(move |cell| row << 8 | cell))
}

fn bytes_of(code: Code) -> impl Iterator<Item = u8> {
    code.to_be_bytes().into_iter().skip_while(|&byte| byte == 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many pairs of a code and a character there are beyond ASCII, and the sum of their products.
    type Digest = (usize, u64);

    /// What PostgreSQL's `convert` accepts, to UTF8 and from it, when given every code and every
    /// character of the basic plane in turn.
    const SERVER: &[(&str, Digest, Digest)] = &[
        (
            "EUC_JP",
            (13197, 1715858058758377),
            (13175, 1714688747780179),
        ),
        ("EUC_CN", (7445, 11418840460423), (7445, 11418840460423)),
        ("EUC_KR", (8227, 15157981303338), (8227, 15157981303338)),
        ("LATIN1", (128, 4868800), (128, 4868800)),
        ("LATIN2", (128, 6596371), (128, 6596371)),
        ("LATIN3", (121, 5349442), (121, 5349442)),
        ("LATIN4", (128, 6211738), (128, 6211738)),
        ("LATIN5", (128, 4980857), (128, 4980857)),
        ("LATIN6", (128, 7387181), (128, 7387181)),
        ("LATIN7", (128, 12020489), (128, 12020489)),
        ("LATIN8", (128, 35690046), (128, 35690046)),
        ("LATIN9", (128, 6440058), (128, 6440058)),
        ("LATIN10", (128, 10041962), (128, 10041962)),
        ("WIN1256", (128, 48324387), (128, 48324387)),
        ("WIN1258", (119, 27419281), (119, 27419281)),
        ("WIN866", (128, 114537888), (128, 114537888)),
        ("WIN874", (97, 75600484), (97, 75600484)),
        ("KOI8R", (128, 100099749), (128, 100099749)),
        ("WIN1251", (127, 42567587), (127, 42567587)),
        ("WIN1252", (123, 24741580), (123, 24741580)),
        ("ISO_8859_5", (128, 23319458), (128, 23319458)),
        ("ISO_8859_6", (83, 17176969), (83, 17176969)),
        ("ISO_8859_7", (125, 22722664), (125, 22722664)),
        ("ISO_8859_8", (92, 17205788), (92, 17205788)),
        ("WIN1250", (123, 26032236), (123, 26032236)),
        ("WIN1253", (111, 36566977), (111, 36566977)),
        ("WIN1254", (121, 24739179), (121, 24739179)),
        ("WIN1255", (105, 43515161), (105, 43515161)),
        ("WIN1257", (116, 25512483), (116, 25512483)),
        ("KOI8U", (128, 88204186), (128, 88204186)),
        ("SJIS", (7787, 10476152307463), (7397, 9722281684928)),
        ("GBK", (21791, 32958304318719), (21792, 32958305389311)),
        ("UHC", (17237, 33572619361911), (17237, 33572619361911)),
    ];

    fn digest(pairs: impl ExactSizeIterator<Item = (Code, char)>) -> Digest {
        (
            pairs.len(),
            pairs
                .map(|(code, character)| u64::from(code) * u64::from(character))
                .sum(),
        )
    }

    #[test]
    fn every_table_is_the_servers() {
        let tables = (0..=u8::MAX).map(Encoding).filter_map(|encoding| {
            let set = Charset::of(encoding)?;
            let decoded = digest(
                set.characters
                    .iter()
                    .map(|(&code, &character)| (code, character)),
            );
            let encoded = digest(
                set.codes
                    .iter()
                    .map(|(&character, &code)| (code, character)),
            );
            Some((encoding.name(), decoded, encoded))
        });
        let tables: Vec<_> = tables.collect();
        let wrong: Vec<_> = tables
            .iter()
            .filter(|table| !SERVER.contains(table))
            .collect();
        assert!(wrong.is_empty(), "{wrong:?}");
        assert_eq!(tables.len(), SERVER.len());
    }
}
