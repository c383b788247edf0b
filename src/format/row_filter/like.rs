//! The patterns of `LIKE`.

use crate::datum::Encoding;

pub struct LikePattern {
    parts: Vec<Part>,
    encoding: Encoding,
}

enum Part {
    Character(Vec<u8>),
    AnyCharacter,
    AnyText,
}

impl LikePattern {
    /// Returns `None` if the pattern ends with its escape character. `escape` may be empty.
    pub fn new(mut pattern: &[u8], escape: &[u8], encoding: Encoding) -> Option<Self> {
        let mut parts = Vec::new();
        while let Some(character) = take_character(&mut pattern, encoding) {
            parts.push(match character {
                _ if character == escape => {
                    Part::Character(take_character(&mut pattern, encoding)?.to_vec())
                }
                b"_" => Part::AnyCharacter,
                b"%" => Part::AnyText,
                _ => Part::Character(character.to_vec()),
            });
        }
        Some(Self { parts, encoding })
    }

    pub fn matches(&self, mut text: &[u8]) -> bool {
        let mut parts = &self.parts[..];
        // The parts after the last `%`, and the text that it has not swallowed. No earlier `%`
        // need ever swallow more, so this is all the backtracking there is.
        let mut retry = None;
        loop {
            let matched = match parts.split_off_first() {
                None if text.is_empty() => return true,
                None => false,
                Some(Part::AnyText) => {
                    retry = Some((parts, text));
                    true
                }
                Some(Part::AnyCharacter) => take_character(&mut text, self.encoding).is_some(),
                Some(Part::Character(wanted)) => {
                    take_character(&mut text, self.encoding) == Some(wanted)
                }
            };
            if !matched {
                let Some((after, rest)) = &mut retry else {
                    return false;
                };
                if take_character(rest, self.encoding).is_none() {
                    return false;
                }
                (parts, text) = (after, rest);
            }
        }
    }
}

fn take_character<'a>(text: &mut &'a [u8], encoding: Encoding) -> Option<&'a [u8]> {
    let length = encoding.char_length(*text.first()?);
    text.split_off(..length.min(text.len()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn like(text: &str, pattern: &str) -> bool {
        LikePattern::new(pattern.as_bytes(), b"\\", Encoding::UTF8)
            .unwrap()
            .matches(text.as_bytes())
    }

    #[test]
    fn wildcards_count_characters_and_backtrack() {
        assert!(like("24-CV-§1", "__-CV-_1"));
        assert!(like("abcabd", "%ab_%d"));
        assert!(like("aab", "%ab") && like("", "%%") && like("5%", "_\\%"));
        assert!(!like("aba", "%ab") && !like("", "_") && !like("55", "_\\%"));
        assert!(LikePattern::new(b"a\\", b"\\", Encoding::UTF8).is_none());
    }
}
