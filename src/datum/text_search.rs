//! `tsvector` and `tsquery` (`tsearch/ts_type.h`).

use super::infix::Infix;
use super::{Input, Malformed, Result, write};

// The widths of the bit fields of `WordEntry`, `WordEntryPos` and `QueryOperand`, lowest first.
const WORD_HASPOS_BITS: u32 = 1;
const WORD_LEN_BITS: u32 = 11;
pub const WEP_POS_BITS: u32 = 14;
pub const OPERAND_LENGTH_BITS: u32 = 12;

pub const SIZE_OF_QUERY_ITEM: usize = 12;
pub const QI_VAL: u8 = 1;
const QI_OPR: u8 = 2;
const OP_NOT: u8 = 1;
const OP_AND: u8 = 2;
const OP_OR: u8 = 3;
pub const OP_PHRASE: u8 = 4;

/// The bits of a `QueryOperand`'s `weight`.
const WEIGHTS: &[(u8, u8)] = &[(1 << 3, b'A'), (1 << 2, b'B'), (1 << 1, b'C'), (1, b'D')];

/// Prints a `TSVectorData`.
pub fn tsvector(mut input: Input, out: &mut Vec<u8>) -> Result {
    let size = input.count()?;
    write::list(input.items(size)?, b" ", out, |&entry, out| {
        let (haspos, rest) = split_bits(u32::from_le_bytes(entry), WORD_HASPOS_BITS);
        let (len, pos) = split_bits(rest as u32, WORD_LEN_BITS);
        lexeme(input.at(pos)?.take(len)?, out);
        if haspos != 0 {
            positions(
                input.at((pos + len).next_multiple_of(align_of::<u16>()))?,
                out,
            )?;
        }
        Ok(())
    })
}

/// Prints a `WordEntryPosVector`.
fn positions(mut input: Input, out: &mut Vec<u8>) -> Result {
    let npos = input.u16()?;
    for index in 0..npos {
        let (pos, weight) = split_bits(input.u16()?.into(), WEP_POS_BITS);
        out.push(if index == 0 { b':' } else { b',' });
        write::integer(pos as u16, out);
        out.extend([None, Some(b'C'), Some(b'B'), Some(b'A')][weight]);
    }
    Ok(())
}

/// Prints a `TSQueryData`. The priorities are those of `tsearch_op_priority`.
pub fn tsquery(mut input: Input, out: &mut Vec<u8>) -> Result {
    let size = input.count()?;
    let mut infix = Infix::default();
    for item in input.items::<SIZE_OF_QUERY_ITEM>(size)?.iter().rev() {
        let mut item = Input(item);
        // The second byte is a `QueryOperand`'s `weight`, or a `QueryOperator`'s `oper`.
        match item.array()? {
            [QI_VAL, weight] => {
                let (prefix, _padding, _valcrc) = (item.u8()?, item.u8()?, item.i32()?);
                let (_length, distance) = split_bits(item.u32()?, OPERAND_LENGTH_BITS);
                infix.begin_operand(out)?;
                lexeme(input.at(distance)?.c_string()?, out);
                out.extend((weight | prefix != 0).then_some(b':'));
                out.extend((prefix != 0).then_some(b'*'));
                write::flags(weight, WEIGHTS, out);
            }
            [QI_OPR, OP_NOT] => infix.not(4, 4, out)?,
            [QI_OPR, OP_AND] => infix.join(b" & ", 2, [2, 2], out)?,
            [QI_OPR, OP_OR] => infix.join(b" | ", 1, [1, 1], out)?,
            // A phrase is not associative, so one on the right of another keeps its parentheses.
            [QI_OPR, OP_PHRASE] => match item.i16()? {
                1 => infix.join(b" <-> ", 3, [3, 4], out)?,
                distance => infix.join(format!(" <{distance}> ").as_bytes(), 3, [3, 4], out)?,
            },
            _ => return Err(Malformed("a tsquery holds an unknown operator")),
        }
    }
    infix.finish()
}

/// Returns the lowest `width` bits of `word`, and those above them.
pub fn split_bits(word: u32, width: u32) -> (usize, usize) {
    (
        (word & ((1 << width) - 1)) as usize,
        (word >> width) as usize,
    )
}

fn lexeme(text: &[u8], out: &mut Vec<u8>) {
    let doubled = |byte| matches!(byte, b'\'' | b'\\').then_some(byte);
    write::quoted(text, b'\'', doubled, out);
}
