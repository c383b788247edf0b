//! Exact decimals: `numeric` and `money`.

use super::input::Input;
use super::{Malformed, write};

pub fn numeric(value: &[u8], out: &mut Vec<u8>) -> Result<(), Malformed> {
    let mut input = Input(value);
    let header = input.u16()?;
    let (negative, scale, weight) = match header >> 14 {
        0 | 1 => (header & 0x4000 != 0, header & 0x3FFF, input.i16()?),
        // The short form, whose weight is a signed number of seven bits.
        2 => (
            header & 0x2000 != 0,
            header >> 7 & 0x3F,
            (header << 9) as i16 >> 9,
        ),
        _ => {
            out.extend_from_slice(match header {
                0xD000 => b"Infinity",
                0xF000 => b"-Infinity",
                _ => b"NaN",
            });
            return Ok(());
        }
    };

    // Groups of four digits. The first counts 10000^weight, and zeros at the end are not stored.
    let groups = input.0.as_chunks().0;
    let group = |index: i32| {
        let stored = usize::try_from(index).ok().and_then(|at| groups.get(at));
        match stored.map_or(0, |&bytes| u16::from_le_bytes(bytes)) {
            group @ ..10_000 => Ok(u32::from(group)),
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
    if scale > 0 {
        out.push(b'.');
        let end = out.len() + usize::from(scale);
        for index in 1..=i32::from(scale.div_ceil(4)) {
            four_digits(weight + index, out)?;
        }
        out.truncate(end);
    }
    Ok(())
}

/// As in the C locale: `-$1,234.56`.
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
