//! `tsvector` and `tsquery`.

use super::infix::Infix;
use super::input::Input;
use super::{Malformed, write};

pub fn tsvector(mut input: Input, out: &mut Vec<u8>) -> Result<(), Malformed> {
    let count = input.count()?;
    let entries = input.items(count)?;
    write::list(entries, b" ", out, |&entry, out| {
        let entry = u32::from_le_bytes(entry) as usize;
        let (has_positions, length, offset) = (entry & 1 == 1, entry >> 1 & 0x7FF, entry >> 12);
        lexeme(Input::at(input.0, offset)?.take(length)?, out);
        if has_positions {
            positions(
                Input::at(input.0, (offset + length).next_multiple_of(2))?,
                out,
            )?;
        }
        Ok(())
    })
}

fn positions(mut input: Input, out: &mut Vec<u8>) -> Result<(), Malformed> {
    for index in 0..input.u16()? {
        let position = input.u16()?;
        out.push(if index == 0 { b':' } else { b',' });
        write::integer(position & 0x3FFF, out);
        out.extend([None, Some(b'C'), Some(b'B'), Some(b'A')][usize::from(position >> 14)]);
    }
    Ok(())
}

pub fn tsquery(mut input: Input, out: &mut Vec<u8>) -> Result<(), Malformed> {
    const OPERAND: u8 = 1;
    const OPERATOR: u8 = 2;
    let count = input.count()?;
    let mut infix = Infix::default();
    for item in input.items::<12>(count)?.iter().rev() {
        match *item {
            [OPERAND, weights, prefix, .., a, b, c, d] => {
                infix.begin_operand(out)?;
                let offset = u32::from_le_bytes([a, b, c, d]) >> 12;
                lexeme(Input::at(input.0, offset as usize)?.c_string()?, out);
                out.extend((weights | prefix != 0).then_some(b':'));
                out.extend((prefix != 0).then_some(b'*'));
                write::flags(
                    weights.into(),
                    &[(8, b'A'), (4, b'B'), (2, b'C'), (1, b'D')],
                    out,
                );
            }
            [OPERATOR, 1, ..] => infix.not(4, 4, out)?,
            [OPERATOR, 2, ..] => infix.join(b" & ", 2, [2, 2], out)?,
            [OPERATOR, 3, ..] => infix.join(b" | ", 1, [1, 1], out)?,
            // A phrase is not associative, so one on the right of another keeps its parentheses.
            [OPERATOR, 4, 1, 0, ..] => infix.join(b" <-> ", 3, [3, 4], out)?,
            [OPERATOR, 4, low, high, ..] => {
                let symbol = format!(" <{}> ", i16::from_le_bytes([low, high]));
                infix.join(symbol.as_bytes(), 3, [3, 4], out)?;
            }
            _ => return Err(Malformed("a tsquery holds an unknown operator")),
        }
    }
    infix.finish()
}

fn lexeme(text: &[u8], out: &mut Vec<u8>) {
    write::quoted(
        text,
        b'\'',
        |byte| matches!(byte, b'\'' | b'\\').then_some(byte),
        out,
    );
}
