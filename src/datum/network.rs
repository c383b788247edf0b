//! Network addresses (`utils/inet.h`).

use std::ops::Range;

use super::{Input, Malformed, Result, write};

pub const PGSQL_AF_INET: u8 = 2;
pub const PGSQL_AF_INET6: u8 = 3;

/// Prints an `inet_struct`. Only `cidr` shows a prefix length that covers the whole address.
pub fn inet(mut input: Input, is_cidr: bool, out: &mut Vec<u8>) -> Result {
    let [family, bits] = input.array()?;
    let maxbits = match family {
        PGSQL_AF_INET => ipv4(&input.array::<4>()?, out).map(|()| 32)?,
        PGSQL_AF_INET6 => ipv6(input.array()?, out).map(|()| 128)?,
        _ => return Err(Malformed("a network address is of no known family")),
    };
    if is_cidr || bits != maxbits {
        out.push(b'/');
        write::integer(bits, out);
    }
    Ok(())
}

pub fn macaddr<const N: usize>(mut input: Input, out: &mut Vec<u8>) -> Result {
    write::list(input.take(N)?, b":", out, |&byte, out| {
        write::hex(&[byte], out);
        Ok(())
    })
}

fn ipv4(bytes: &[u8], out: &mut Vec<u8>) -> Result {
    write::integers(bytes.iter().copied(), b".", out)
}

fn ipv6(bytes: [u8; 16], out: &mut Vec<u8>) -> Result {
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

/// Returns the first of the longest runs of zeros.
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
