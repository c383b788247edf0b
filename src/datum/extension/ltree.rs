//! `ltree`, `lquery` and `ltxtquery` (`contrib/ltree/ltree.h`).

use crate::datum::infix::Infix;
use crate::datum::input::VARHDRSZ;
use crate::datum::{Input, Malformed, Result, write};

/// Headers and the parts after them are padded to multiples of this.
const MAXIMUM_ALIGNOF: usize = 8;
const LTREE_HDRSIZE: usize = 8;
const LEVEL_HDRSIZE: usize = 2;
const LQUERY_HDRSIZE: usize = 16;
const LQL_HDRSIZE: usize = 16;
const LVAR_HDRSIZE: usize = 8;
const SIZE_OF_ITEM: usize = 12;

const LVAR_ANYEND: u8 = 0x01;
const LVAR_INCASE: u8 = 0x02;
const LVAR_SUBLEXEME: u8 = 0x04;
const LQL_NOT: u16 = 0x10;
const LQL_COUNT: u16 = 0x20;
const VAL: i16 = 2;
const OPR: i16 = 3;

const MODIFIERS: &[(u8, u8)] = &[
    (LVAR_SUBLEXEME, b'%'),
    (LVAR_INCASE, b'@'),
    (LVAR_ANYEND, b'*'),
];

pub fn ltree(mut input: Input, out: &mut Vec<u8>) -> Result {
    let (levels, numlevel) = (input.at(LTREE_HDRSIZE - VARHDRSZ)?, input.u16()?);
    let mut offset = 0;
    write::list(0..numlevel, b".", out, |_, out| {
        let mut level = levels.at(offset)?;
        let len = usize::from(level.u16()?);
        offset += (LEVEL_HDRSIZE + len).next_multiple_of(MAXIMUM_ALIGNOF);
        level.take(len).map(|name| out.extend_from_slice(name))
    })
}

pub fn lquery(mut input: Input, out: &mut Vec<u8>) -> Result {
    let (mut levels, numlevel) = (input.at(LQUERY_HDRSIZE - VARHDRSZ)?, input.u16()?);
    write::list(0..numlevel, b".", out, |_, out| {
        let totallen = usize::from(Input(levels.0).u16()?);
        let level = levels.take(totallen.next_multiple_of(MAXIMUM_ALIGNOF))?;
        lquery_level(Input(level), out)
    })
}

fn lquery_level(mut input: Input, out: &mut Vec<u8>) -> Result {
    let mut variants = input.at(LQL_HDRSIZE)?;
    let (_totallen, flag, numvar) = (input.u16()?, input.u16()?, input.u16()?);
    let (low, high) = (input.u16()?, input.u16()?);
    if numvar == 0 {
        out.push(b'*');
    } else if flag & LQL_NOT != 0 {
        out.push(b'!');
    }
    write::list(0..numvar, b"|", out, |_, out| {
        let mut variant = variants;
        let (_val, len, flag) = (variant.i32()?, usize::from(variant.u16()?), variant.u8()?);
        variants = variants.at(LVAR_HDRSIZE + len.next_multiple_of(MAXIMUM_ALIGNOF))?;
        out.extend_from_slice(variant.take(len)?);
        write::flags(flag, MODIFIERS, out);
        Ok(())
    })?;

    let counted = match numvar {
        0 => (low, high) != (0, u16::MAX),
        _ => flag & LQL_COUNT != 0,
    };
    if counted {
        out.push(b'{');
        if low != 0 || low == high {
            write::integer(low, out);
        }
        if low != high {
            out.push(b',');
            if high != u16::MAX {
                write::integer(high, out);
            }
        }
        out.push(b'}');
    }
    Ok(())
}

pub fn ltxtquery(mut input: Input, out: &mut Vec<u8>) -> Result {
    let size = input.count()?;
    let mut infix = Infix::default();
    for item in input.items::<SIZE_OF_ITEM>(size)?.iter().rev() {
        let mut item = Input(item);
        let (item_type, _left, val) = (item.i16()?, item.i16()?, item.i32()?);
        let (flag, _length, distance) = (item.u8()?, item.u8()?, item.u16()?);
        match (item_type, val as u8) {
            (VAL, _) => {
                infix.begin_operand(out)?;
                out.extend_from_slice(input.at(distance.into())?.c_string()?);
                write::flags(flag, MODIFIERS, out);
            }
            (OPR, b'!') => infix.not(3, 4, out)?,
            (OPR, b'&') => infix.join(b" & ", 2, [2, 2], out)?,
            (OPR, b'|') => infix.join(b" | ", 1, [2, 2], out)?,
            _ => return Err(Malformed("an ltxtquery holds an unknown operator")),
        }
    }
    infix.finish()
}
