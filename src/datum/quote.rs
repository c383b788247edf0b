//! Quotes around a value inside another, added where the value was printed.

use super::{Result, write};

/// The kind of container around a value, which decides when the value is quoted and how.
#[derive(Clone, Copy)]
pub enum Quoting {
    Element { delimiter: u8 },
    Field,
    Bound,
}

const IN_ARRAY: u8 = 1;
const IN_COMPOSITE: u8 = 2;
const IN_RANGE: u8 = 4;

/// For each byte, the containers in which it calls for quotes.
const SPECIAL: [u8; 256] = {
    let mut table = [0; 256];
    let mut byte = 0;
    while byte < table.len() {
        table[byte] = match byte as u8 {
            b'"' | b'\\' | b' ' | b'\t'..=b'\r' => IN_ARRAY | IN_COMPOSITE | IN_RANGE,
            b'{' | b'}' => IN_ARRAY,
            b'(' | b')' | b',' => IN_COMPOSITE | IN_RANGE,
            b'[' | b']' => IN_RANGE,
            _ => 0,
        };
        byte += 1;
    }
    table
};

impl Quoting {
    /// Quotes the text that `out` holds from `start` on, if it needs that.
    #[inline]
    pub fn apply(self, start: usize, out: &mut Vec<u8>) -> Result {
        let text = &out[start..];
        let special = |byte: u8, container: u8| SPECIAL[usize::from(byte)] & container != 0;
        let needed = match self {
            Self::Element { delimiter } => {
                text.iter()
                    .any(|&byte| byte == delimiter || special(byte, IN_ARRAY))
                    || text.eq_ignore_ascii_case(b"NULL")
            }
            Self::Field => text.iter().any(|&byte| special(byte, IN_COMPOSITE)),
            Self::Bound => text.iter().any(|&byte| special(byte, IN_RANGE)),
        };
        if needed || text.is_empty() {
            self.enclose(start, out)?;
        }
        Ok(())
    }

    /// Moves the text right, from its end, by as much as the escapes before each part will take.
    fn enclose(self, start: usize, out: &mut Vec<u8>) -> Result {
        let escaped = |byte: &u8| matches!(byte, b'"' | b'\\');
        let mut end = out.len();
        let mut shift = 1 + out[start..].iter().filter(|byte| escaped(byte)).count();
        write::check_length(end - start + shift)?;
        out.resize(end + shift + 1, b'"');
        while shift > 1 {
            end -= 1;
            let byte = out[end];
            out[end + shift] = byte;
            if escaped(&byte) {
                shift -= 1;
                out[end + shift] = match self {
                    Self::Element { .. } => b'\\',
                    Self::Field | Self::Bound => byte,
                };
            }
        }
        out.copy_within(start..end, start + 1);
        out[start] = b'"';
        Ok(())
    }
}
