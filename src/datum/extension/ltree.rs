//! `ltree`, `lquery` and `ltxtquery`. Their parts are padded to multiples of eight bytes.

use crate::datum::infix::Infix;
use crate::datum::input::Input;
use crate::datum::{Malformed, write};

const MODIFIERS: &[(u32, u8)] = &[(4, b'%'), (2, b'@'), (1, b'*')];

pub fn ltree(mut input: Input, out: &mut Vec<u8>) -> Result<(), Malformed> {
    let (count, _padding) = (input.u16()?, input.u16()?);
    let mut offset = 0;
    write::list(0..count, b".", out, |_, out| {
        let mut label = Input::at(input.0, offset)?;
        let length = usize::from(label.u16()?);
        offset += (2 + length).next_multiple_of(8);
        out.extend_from_slice(label.take(length)?);
        Ok(())
    })
}

pub fn lquery(mut input: Input, out: &mut Vec<u8>) -> Result<(), Malformed> {
    let (count, _hints) = (input.u16()?, input.take(10)?);
    write::list(0..count, b".", out, |_, out| {
        let size = usize::from(Input(input.0).u16()?).next_multiple_of(8);
        level(Input(input.take(size)?), out)
    })
}

fn level(mut input: Input, out: &mut Vec<u8>) -> Result<(), Malformed> {
    const NEGATED: u16 = 0x10;
    const REPEATED: u16 = 0x20;
    let (_size, flags, variants) = (input.u16()?, input.u16()?, input.u16()?);
    let (least, most, _padding) = (input.u16()?, input.u16()?, input.take(6)?);
    if variants == 0 {
        out.push(b'*');
    } else if flags & NEGATED != 0 {
        out.push(b'!');
    }
    write::list(0..variants, b"|", out, |_, out| {
        let (_checksum, length, modifiers) = (input.u32()?, usize::from(input.u16()?), input.u8()?);
        // The label starts one byte before the header's padding would end.
        out.extend_from_slice(&input.take(1 + length.next_multiple_of(8))?[..length]);
        write::flags(modifiers.into(), MODIFIERS, out);
        Ok(())
    })?;

    let counted = match variants {
        0 => (least, most) != (0, u16::MAX),
        _ => flags & REPEATED != 0,
    };
    if counted {
        out.push(b'{');
        if least != 0 || least == most {
            write::integer(least, out);
        }
        if least != most {
            out.push(b',');
            if most != u16::MAX {
                write::integer(most, out);
            }
        }
        out.push(b'}');
    }
    Ok(())
}

pub fn ltxtquery(mut input: Input, out: &mut Vec<u8>) -> Result<(), Malformed> {
    const OPERAND: u8 = 2;
    const OPERATOR: u8 = 3;
    let count = input.count()?;
    let mut infix = Infix::default();
    for item in input.items::<12>(count)?.iter().rev() {
        match *item {
            [OPERAND, .., modifiers, _length, low, high] => {
                infix.begin_operand(out)?;
                let offset = u16::from_le_bytes([low, high]);
                out.extend_from_slice(Input::at(input.0, offset.into())?.c_string()?);
                write::flags(modifiers.into(), MODIFIERS, out);
            }
            [OPERATOR, _, _, _, b'!', ..] => infix.not(3, 4, out)?,
            [OPERATOR, _, _, _, b'&', ..] => infix.join(b" & ", 2, [2, 2], out)?,
            [OPERATOR, _, _, _, b'|', ..] => infix.join(b" | ", 1, [2, 2], out)?,
            _ => return Err(Malformed("an ltxtquery holds an unknown operator")),
        }
    }
    infix.finish()
}
