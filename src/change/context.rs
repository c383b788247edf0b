//! Who did it: what a transaction says of itself in a logical message.

use std::sync::Arc;

use crate::datum::{Conversion, Encoding, write_hex, write_json_string};

/// `numeric`, in which `jsonb` keeps its numbers, overflows at some that are longer than these.
const LONGEST_NUMBER: usize = 1000;
const LONGEST_EXPONENT: usize = "-308".len();

/// It is one line of JSON in UTF-8, which `jsonb` accepts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Context(Arc<[u8]>);

impl Context {
    pub const PREFIX: &str = "waltee.context";

    /// Text that is not JSON becomes a string, and what is not even text, an object with its `hex`.
    pub fn of_message(content: &[u8], encoding: Encoding) -> Self {
        let text = Conversion::new(encoding, Encoding::UTF8).and_then(|it| it.convert(content));
        let text = text
            .as_deref()
            .ok()
            .or(content.is_ascii().then_some(content));
        let text = text.and_then(|it| str::from_utf8(it).ok());
        let mut json = Vec::new();
        match text.filter(|it| !it.contains('\0')) {
            // JSON has line breaks only between its tokens.
            Some(text) if is_jsonb(text) => {
                json.extend(text.trim().replace(['\n', '\r'], " ").bytes())
            }
            Some(text) => write_json_string(text.as_bytes(), &mut json),
            None => {
                json.extend_from_slice(b"{\"hex\":\"");
                write_hex(content, &mut json);
                json.extend_from_slice(b"\"}");
            }
        }
        Self(json.into())
    }

    pub fn json(&self) -> &[u8] {
        &self.0
    }

    /// Returns only the member by which waltee's own tools mark what they write.
    pub fn mark(&self) -> Option<Self> {
        let value = self.value();
        let tool = value["waltee"]
            .as_str()
            .filter(|it| ["undo", "topoff"].contains(it))?;
        Some(Self(
            format!(r#"{{"waltee":"{tool}"}}"#).into_bytes().into(),
        ))
    }

    pub fn value(&self) -> serde_json::Value {
        serde_json::from_slice(&self.0).unwrap_or_default()
    }
}

/// Whether it is JSON with no zero character, and no number that `numeric` cannot hold.
fn is_jsonb(text: &str) -> bool {
    // As a member of a line it lies deeper, and must still be within the parser's limit.
    let parses = |text: &str| serde_json::from_str::<serde_json::Value>(text).is_ok();
    if !parses(text) || !parses(&format!("[{text}]")) {
        return false;
    }
    // Without these two escapes, every quote opens or closes a string.
    let plain = text.replace("\\\\", "_").replace("\\\"", "_");
    let outside_strings = plain.split('"').step_by(2);
    let mut tokens = outside_strings.flat_map(|it| it.split([',', ':', '[', ']', '{', '}']));
    let fits = |token: &str| {
        let exponent = token.split_once(['e', 'E']).map_or("", |it| it.1);
        token.len() <= LONGEST_NUMBER && exponent.len() <= LONGEST_EXPONENT
    };
    !plain.contains("\\u0000") && tokens.all(|it| fits(it.trim()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn whatever_was_passed_becomes_one_line_that_jsonb_accepts() {
        for (content, expected) in [
            (&b"{\"user\":\r\n\"ann\"}\n"[..], r#"{"user":  "ann"}"#),
            (
                b"[12345678901234567890.10, false]",
                "[12345678901234567890.10, false]",
            ),
            (br#""a \\u0000 1e-99999""#, r#""a \\u0000 1e-99999""#),
            (b"user=ann\n", r#""user=ann\n""#),
            (b"", r#""""#),
            (br#""\u0000""#, r#""\"\\u0000\"""#),
            (br#""\ud800""#, r#""\"\\ud800\"""#),
            (b"[1e-99999]", r#""[1e-99999]""#),
            (b"a\0", r#"{"hex":"6100"}"#),
            (b"\xe9", r#"{"hex":"e9"}"#),
        ] {
            let context = Context::of_message(content, Encoding::UTF8);
            assert_eq!(str::from_utf8(context.json()), Ok(expected));
        }
        let deep = "[".repeat(127) + &"]".repeat(127);
        assert_eq!(
            Context::of_message(deep.as_bytes(), Encoding::UTF8).value(),
            deep
        );
        let latin1 = Encoding::from_name("LATIN1").unwrap();
        assert_eq!(Context::of_message(b"Ren\xe9", latin1).value(), "René");
    }
}
