//! Digits, lists and quotes, appended without `core::fmt`.

use super::{Malformed, Result};

/// `MaxAllocSize` (`utils/memutils.h`). PostgreSQL prints no text that is longer.
const MAX_ALLOC_SIZE: usize = 0x3FFF_FFFF;

pub const LOWER_HEX: &[u8; 16] = b"0123456789abcdef";
pub const UPPER_HEX: &[u8; 16] = b"0123456789ABCDEF";

#[inline]
pub fn integer(number: impl itoa::Integer, out: &mut Vec<u8>) {
    out.extend_from_slice(itoa::Buffer::new().format(number).as_bytes());
}

/// As [`integer`]. Up to eight digits are worked out side by side in a word, which spares the
/// copy of a varying length.
#[inline]
pub fn signed(number: i64, out: &mut Vec<u8>) {
    let size @ ..100_000_000 = number.unsigned_abs() else {
        return integer(number, out);
    };
    // Each step splits every lane in two, dividing by a multiplication and a shift.
    let fours = (size / 10_000) | (size % 10_000) << 32;
    let hundreds = ((fours * 10_486) >> 20) & 0x0000_007F_0000_007F;
    let twos = hundreds | (fours - 100 * hundreds) << 16;
    let tens = ((twos * 103) >> 10) & 0x000F_000F_000F_000F;
    let digits = tens | (twos - 10 * tens) << 8;
    // What is written next waits for the length, so that is not taken from the digits.
    let length = (size as u32).checked_ilog10().map_or(1, |log| log + 1);
    let text = (digits | u64::from_le_bytes([b'0'; 8])) >> (8 * (8 - length));
    if number < 0 {
        out.push(b'-');
    }
    let end = out.len() + length as usize;
    out.extend_from_slice(&text.to_le_bytes());
    out.truncate(end);
}

/// Appends `template`, with the last two decimal digits of each number at its offset.
#[inline(always)]
pub fn pairs<const N: usize, const PAIRS: usize>(
    template: &[u8; N],
    pairs: [(usize, u32); PAIRS],
    out: &mut Vec<u8>,
) {
    let text = append_template(template, out);
    for (offset, number) in pairs {
        text[offset..][..2].copy_from_slice(&two_digits(number));
    }
}

/// Appends `template`, and returns it to be filled in where it lies. A text that is put together
/// elsewhere, byte by byte, stalls the processor when it is copied.
#[inline]
pub fn append_template<'a, const N: usize>(
    template: &[u8; N],
    out: &'a mut Vec<u8>,
) -> &'a mut [u8] {
    let start = out.len();
    out.extend_from_slice(template);
    &mut out[start..][..N]
}

/// Appends `number` with leading zeros, up to `width` digits.
#[inline]
pub fn padded(number: u64, width: usize, out: &mut Vec<u8>) {
    let mut buffer = itoa::Buffer::new();
    let digits = buffer.format(number).as_bytes();
    out.resize(out.len() + width.saturating_sub(digits.len()), b'0');
    out.extend_from_slice(digits);
}

/// Returns the last two decimal digits of `number`.
#[inline]
pub fn two_digits(number: u32) -> [u8; 2] {
    const TABLE: [[u8; 2]; 100] = {
        let (mut table, mut number) = ([[0; 2]; 100], 0);
        while number < 100 {
            table[number as usize] = [b'0' + number / 10, b'0' + number % 10];
            number += 1;
        }
        table
    };
    TABLE[(number % 100) as usize]
}

/// Appends two lower-case hex digits for each byte.
pub fn hex(bytes: &[u8], out: &mut Vec<u8>) {
    hex_with(b'a', bytes, out);
}

/// As [`hex`], with `ten` as the first of the letters. Arithmetic in place of a table lets the
/// compiler vectorize the loop.
#[inline]
pub fn hex_with(ten: u8, bytes: &[u8], out: &mut Vec<u8>) {
    let digit = |nibble: u8| nibble + if nibble < 10 { b'0' } else { ten - 10 };
    out.reserve(2 * bytes.len());
    // A piece stays in the cache between being zeroed and being filled.
    for piece in bytes.chunks(2048) {
        let start = out.len();
        out.resize(start + 2 * piece.len(), 0);
        for (pair, byte) in out[start..].as_chunks_mut().0.iter_mut().zip(piece) {
            *pair = [digit(byte >> 4), digit(byte & 0xF)];
        }
    }
}

/// Appends `number` in hex, without leading zeros.
pub fn hex_number(number: u32, digits: &[u8; 16], out: &mut Vec<u8>) {
    let places = (0..=(number | 1).ilog2() / 4).rev();
    out.extend(places.map(|place| digits[(number >> (4 * place) & 0xF) as usize]));
}

/// Refuses a text that is longer than any that PostgreSQL prints. A few stored bytes can stand
/// for very many digits, and every level of nesting doubles the quotes.
#[inline]
pub fn check_length(length: usize) -> Result {
    match length {
        ..=MAX_ALLOC_SIZE => Ok(()),
        _ => Err(Malformed("a value's text would be longer than 1 GB")),
    }
}

/// Prints each item, with `separator` between them.
#[inline]
pub fn list<T>(
    items: impl IntoIterator<Item = T>,
    separator: &[u8],
    out: &mut Vec<u8>,
    mut print: impl FnMut(T, &mut Vec<u8>) -> Result,
) -> Result {
    let start = out.len();
    for (index, item) in items.into_iter().enumerate() {
        if index > 0 {
            out.extend_from_slice(separator);
        }
        print(item, out)?;
        check_length(out.len() - start)?;
    }
    Ok(())
}

pub fn integers(
    numbers: impl IntoIterator<Item = impl itoa::Integer>,
    separator: &[u8],
    out: &mut Vec<u8>,
) -> Result {
    list(numbers, separator, out, |number, out| {
        integer(number, out);
        Ok(())
    })
}

/// Appends `text` as a JSON string, escaped as PostgreSQL does it.
pub fn json_string(mut text: &[u8], out: &mut Vec<u8>) {
    out.push(b'"');
    while let Some(at) = first_to_escape(text) {
        out.extend_from_slice(&text[..at]);
        match text[at] {
            0x08 => out.extend_from_slice(b"\\b"),
            0x0C => out.extend_from_slice(b"\\f"),
            b'\n' => out.extend_from_slice(b"\\n"),
            b'\r' => out.extend_from_slice(b"\\r"),
            b'\t' => out.extend_from_slice(b"\\t"),
            byte @ (b'"' | b'\\') => out.extend_from_slice(&[b'\\', byte]),
            byte => {
                out.extend_from_slice(b"\\u00");
                hex(&[byte], out);
            }
        }
        text = &text[at + 1..];
    }
    out.extend_from_slice(text);
    out.push(b'"');
}

/// Whole blocks are tested without a branch for each byte, which lets the compiler vectorize it.
#[inline]
fn first_to_escape(text: &[u8]) -> Option<usize> {
    const BLOCK: usize = 16;
    let special = |byte: &u8| (*byte < b' ') | (*byte == b'"') | (*byte == b'\\');
    let clean = |block: &&[u8; BLOCK]| !block.iter().fold(false, |any, byte| any | special(byte));
    let skipped = BLOCK * text.as_chunks().0.iter().take_while(clean).count();
    Some(skipped + text[skipped..].iter().position(special)?)
}

/// Appends `text` between two `quote`s. `escape` gives what goes before a byte, if anything does.
pub fn quoted(text: &[u8], quote: u8, escape: impl Fn(u8) -> Option<u8>, out: &mut Vec<u8>) {
    out.push(quote);
    for &byte in text {
        out.extend(escape(byte));
        out.push(byte);
    }
    out.push(quote);
}

/// Appends the letter of each flag that is among `bits`.
pub fn flags(bits: u8, letters: &[(u8, u8)], out: &mut Vec<u8>) {
    let set = letters.iter().filter(|(flag, _)| bits & flag != 0);
    out.extend(set.map(|(_, letter)| letter));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_signed_number_prints_as_it_displays() {
        let powers = (0..=18).map(|exponent| 10_i64.pow(exponent));
        let edges = powers.flat_map(|power| [power - 1, power, power + 1]);
        // Each half of eight digits takes all its values.
        let halves = (0..10_000).flat_map(|half| [half, half * 10_000 + (9999 - half)]);
        for number in edges
            .chain(halves)
            .flat_map(|it| [it, -it])
            .chain([i64::MIN, i64::MAX])
        {
            let mut out = b"=".to_vec();
            signed(number, &mut out);
            assert_eq!(out, format!("={number}").as_bytes());
        }
    }
}
