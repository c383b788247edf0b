//! Numbers, and the types that are made of floats.

use bytes::BufMut;

use super::output::{Output, Result, SendError};
use super::text::{Text, parse};
use crate::datum::extension::pgvector::narrow;
use crate::datum::geometric::POINT_BIT;
use crate::datum::numeric::{
    DEC_DIGITS, NUMERIC_NEG, NUMERIC_NINF, NUMERIC_PINF, NUMERIC_SHORT_DSCALE_MASK,
    NUMERIC_SHORT_DSCALE_SHIFT, NUMERIC_SPECIAL,
};
use crate::datum::residue::{NAN4, NAN8};

pub fn numeric(mut text: Text, out: &mut Output) -> Result {
    const GROUP: usize = DEC_DIGITS as usize;
    let special = match text.0 {
        b"NaN" => Some(NUMERIC_SPECIAL),
        b"Infinity" => Some(NUMERIC_PINF),
        b"-Infinity" => Some(NUMERIC_NINF),
        _ => None,
    };
    if let Some(sign) = special {
        // `numeric_send` reads a scale from the header, whatever that is.
        let dscale = (sign & NUMERIC_SHORT_DSCALE_MASK) >> NUMERIC_SHORT_DSCALE_SHIFT;
        [0, 0, sign, dscale]
            .into_iter()
            .for_each(|it| out.put_u16(it));
        return Ok(());
    }
    let sign = if text.skip(b"-") { NUMERIC_NEG } else { 0 };
    let (whole, _, fraction) = (text.digits(), text.skip(b"."), text.digits());
    let value = |digits: &[u8]| {
        digits
            .iter()
            .fold(0, |sum, digit| sum * 10 + u16::from(digit - b'0'))
    };
    let padded = |digits: &[u8]| value(digits) * 10_u16.pow((GROUP - digits.len()) as u32);
    let groups = (whole.rchunks(GROUP).rev().map(value)).chain(fraction.chunks(GROUP).map(padded));
    let zeros = groups.clone().take_while(|&it| it == 0).count();
    let ndigits = (groups.clone().skip(zeros).enumerate())
        .filter(|it| it.1 != 0)
        .last()
        .map_or(0, |it| it.0 + 1);
    let weight = match ndigits {
        0 => 0,
        _ => whole.len().div_ceil(GROUP) as i32 - 1 - zeros as i32,
    };
    let header = [ndigits as u16, weight as u16, sign, fraction.len() as u16];
    (header.into_iter().chain(groups.skip(zeros).take(ndigits))).for_each(|it| out.put_u16(it));
    Ok(())
}

pub fn money(text: Text, out: &mut Output) -> Result {
    let is_of_number = |byte: &u8| byte.is_ascii_digit() || *byte == b'-';
    let cents: Vec<_> = text.0.iter().copied().filter(is_of_number).collect();
    out.put_i64(parse(&cents)?);
    Ok(())
}

pub fn float4(text: Text, kept: Option<&[u8]>, out: &mut Output) -> Result {
    match kept {
        Some(stored) => out.extend(stored.iter().rev()),
        None if text.0 == b"NaN" => out.put_u32(NAN4),
        None => out.put_f32(parse(text.0)?),
    }
    Ok(())
}

/// Sends each `double precision` in the text.
pub fn float8s(text: Text, kept: Option<&[u8]>, out: &mut Output) -> Result {
    if let Some(stored) = kept {
        out.extend(
            stored
                .chunks(size_of::<f64>())
                .flat_map(|it| it.iter().rev()),
        );
        return Ok(());
    }
    for number in text.numbers() {
        match number {
            b"NaN" => out.put_u64(NAN8),
            _ => out.put_f64(parse(number)?),
        }
    }
    Ok(())
}

pub fn path(text: Text, kept: Option<&[u8]>, out: &mut Output) -> Result {
    out.push(text.0.starts_with(b"(").into());
    polygon(text, kept, out)
}

pub fn polygon(text: Text, kept: Option<&[u8]>, out: &mut Output) -> Result {
    out.put_u32((text.numbers().count() / 2) as u32);
    float8s(text, kept, out)
}

pub fn cube(text: Text, kept: Option<&[u8]>, out: &mut Output) -> Result {
    let dimensions = Text(Text(text.0).take_while(|byte| byte != b')'))
        .numbers()
        .count();
    let count = kept.map_or_else(|| text.numbers().count(), |it| it.len() / size_of::<f64>());
    let is_point = count == dimensions && (dimensions > 0 || kept.is_none());
    out.put_u32(dimensions as u32 | if is_point { POINT_BIT } else { 0 });
    float8s(text, kept, out)
}

/// Sends pgvector's `vector`, or its `halfvec`.
pub fn vector(text: Text, is_half: bool, out: &mut Output) -> Result {
    out.put_u16(text.numbers().count() as u16);
    out.put_u16(0);
    for number in text.numbers() {
        match is_half {
            true => out.put_u16(narrow(parse(number)?)),
            false => out.put_f32(parse(number)?),
        }
    }
    Ok(())
}

pub fn sparsevec(text: Text, out: &mut Output) -> Result {
    let numbers: Vec<_> = text.numbers().collect();
    let (entries, [dimensions]) = numbers.as_chunks() else {
        return Err(SendError::Malformed);
    };
    [parse(dimensions)?, entries.len() as u32, 0]
        .into_iter()
        .for_each(|it| out.put_u32(it));
    for [index, _] in entries {
        out.put_i32(parse::<i32>(index)?.wrapping_sub(1));
    }
    for [_, value] in entries {
        out.put_f32(parse(value)?);
    }
    Ok(())
}
