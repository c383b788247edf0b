//! Network addresses.

use std::ops::Range;

use super::input::Input;
use super::{Malformed, write};

/// `inet` leaves out a prefix length that covers the whole address, and `cidr` does not.
pub fn inet(mut input: Input, is_cidr: bool, out: &mut Vec<u8>) -> Result<(), Malformed> {
    let [family, prefix] = input.array()?;
    let bits = match family {
        2 => ipv4(&input.array::<4>()?, out).map(|()| 32)?,
        3 => ipv6(input.array()?, out).map(|()| 128)?,
        _ => return Err(Malformed("a network address is of no known family")),
    };
    if is_cidr || prefix != bits {
        out.push(b'/');
        write::integer(prefix, out);
    }
    Ok(())
}

pub fn mac_address(bytes: &[u8], out: &mut Vec<u8>) -> Result<(), Malformed> {
    write::list(bytes, b":", out, |&byte, out| {
        write::hex(&[byte], out);
        Ok(())
    })
}

fn ipv4(bytes: &[u8], out: &mut Vec<u8>) -> Result<(), Malformed> {
    write::integers(bytes.iter().copied(), b".", out)
}

fn ipv6(bytes: [u8; 16], out: &mut Vec<u8>) -> Result<(), Malformed> {
    let words: [u16; 8] =
        std::array::from_fn(|at| u16::from_be_bytes([bytes[2 * at], bytes[2 * at + 1]]));
    let print = |words: &[u16], out: &mut Vec<u8>| {
        write::list(words, b":", out, |&word, out| {
            write::hex_number(word.into(), write::LOWER_HEX, out);
            Ok(())
        })
    };
    match words {
        [0, 0, 0, 0, 0, 0, 1..=0xFFFF, _] => out.extend_from_slice(b"::"),
        [0, 0, 0, 0, 0, 0xFFFF, ..] => out.extend_from_slice(b"::ffff:"),
        _ => {
            let zeros = longest_zeros(&words);
            if zeros.len() < 2 {
                return print(&words, out);
            }
            print(&words[..zeros.start], out)?;
            out.extend_from_slice(b"::");
            return print(&words[zeros.end..], out);
        }
    }
    ipv4(&bytes[12..], out)
}

/// The first of the longest runs of zeros.
fn longest_zeros(words: &[u16]) -> Range<usize> {
    let (mut longest, mut start) = (0..0, 0);
    for (at, &word) in words.iter().enumerate() {
        if word != 0 {
            start = at + 1;
        } else if at + 1 - start > longest.len() {
            longest = start..at + 1;
        }
    }
    longest
}
