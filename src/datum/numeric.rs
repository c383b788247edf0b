//! Exact decimals: `numeric` and `money`.

use super::{Input, Malformed, Result, write};

// These are in `utils/adt/numeric.c`, and in no header.
const NBASE: u16 = 10_000;
pub const DEC_DIGITS: u16 = 4;
const NUMERIC_SIGN_MASK: u16 = 0xC000;
pub const NUMERIC_NEG: u16 = 0x4000;
const NUMERIC_SHORT: u16 = 0x8000;
pub const NUMERIC_SPECIAL: u16 = 0xC000;
pub const NUMERIC_PINF: u16 = 0xD000;
pub const NUMERIC_NINF: u16 = 0xF000;
const NUMERIC_DSCALE_MASK: u16 = 0x3FFF;
const NUMERIC_SHORT_SIGN_MASK: u16 = 0x2000;
pub const NUMERIC_SHORT_DSCALE_MASK: u16 = 0x1F80;
pub const NUMERIC_SHORT_DSCALE_SHIFT: u16 = 7;
const NUMERIC_SHORT_WEIGHT_SIGN_MASK: u16 = 0x0040;
const NUMERIC_SHORT_WEIGHT_MASK: u16 = 0x003F;

pub fn numeric(mut input: Input, out: &mut Vec<u8>) -> Result {
    let n_header = input.u16()?;
    let (negative, dscale, weight) = match n_header & NUMERIC_SIGN_MASK {
        NUMERIC_SPECIAL => {
            out.extend_from_slice(match n_header {
                NUMERIC_PINF => b"Infinity",
                NUMERIC_NINF => b"-Infinity",
                _ => b"NaN",
            });
            return Ok(());
        }
        // `NumericShort`, whose weight is in two's complement.
        NUMERIC_SHORT => (
            n_header & NUMERIC_SHORT_SIGN_MASK != 0,
            (n_header & NUMERIC_SHORT_DSCALE_MASK) >> NUMERIC_SHORT_DSCALE_SHIFT,
            (n_header & NUMERIC_SHORT_WEIGHT_MASK) as i16
                - (n_header & NUMERIC_SHORT_WEIGHT_SIGN_MASK) as i16,
        ),
        // `NumericLong`: `n_sign_dscale`, and then `n_weight`.
        sign => (
            sign == NUMERIC_NEG,
            n_header & NUMERIC_DSCALE_MASK,
            input.i16()?,
        ),
    };

    // The first `NumericDigit` counts NBASE^weight, and zeros at the end are not stored.
    let n_data = input.0.as_chunks().0;
    let group = |index: i32| {
        let stored = usize::try_from(index).ok().and_then(|at| n_data.get(at));
        match stored.map_or(0, |&bytes| u16::from_le_bytes(bytes)) {
            group @ ..NBASE => Ok(u32::from(group)),
            _ => Err(Malformed("a numeric has a digit out of range")),
        }
    };
    let four_digits = |index: i32, out: &mut Vec<u8>| {
        let group = group(index)?;
        write::pairs(b"0000", [(0, group / 100), (2, group)], out);
        Ok(())
    };

    let weight = i32::from(weight);
    if negative {
        out.push(b'-');
    }
    write::signed(if weight < 0 { 0 } else { group(0)?.into() }, out);
    for index in 1..=weight {
        four_digits(index, out)?;
    }
    if dscale > 0 {
        out.push(b'.');
        let end = out.len() + usize::from(dscale);
        for index in 1..=i32::from(dscale.div_ceil(DEC_DIGITS)) {
            four_digits(weight + index, out)?;
        }
        out.truncate(end);
    }
    Ok(())
}

/// Prints `money` as in the C locale: `-$1,234.56`.
pub fn money(cents: i64, out: &mut Vec<u8>) {
    out.extend_from_slice(if cents < 0 { b"-$" } else { b"$" });
    let cents = cents.unsigned_abs();
    let mut buffer = itoa::Buffer::new();
    let dollars = buffer.format(cents / 100).as_bytes();
    for (index, thousands) in dollars.rchunks(3).rev().enumerate() {
        if index > 0 {
            out.push(b',');
        }
        out.extend_from_slice(thousands);
    }
    out.push(b'.');
    out.extend_from_slice(&write::two_digits((cents % 100) as u32));
}
