//! The geometric types, and the `cube` extension's.

use super::float::float8;
use super::input::Input;
use super::{Malformed, write};

/// Prints `pattern`, with the next stored `double precision` in place of each `#`.
pub fn fill(pattern: &[u8], input: &mut Input, out: &mut Vec<u8>) -> Result<(), Malformed> {
    for &byte in pattern {
        match byte {
            b'#' => float8(input.f64()?, out),
            _ => out.push(byte),
        }
    }
    Ok(())
}

pub fn path(mut input: Input, out: &mut Vec<u8>) -> Result<(), Malformed> {
    let (count, closed, _padding) = (input.count()?, input.u32()?, input.u32()?);
    points(count, if closed == 0 { b"[]" } else { b"()" }, input, out)
}

pub fn polygon(mut input: Input, out: &mut Vec<u8>) -> Result<(), Malformed> {
    let (count, _bounding_box) = (input.count()?, input.take(32)?);
    points(count, b"()", input, out)
}

fn points(
    count: usize,
    &[open, close]: &[u8; 2],
    mut input: Input,
    out: &mut Vec<u8>,
) -> Result<(), Malformed> {
    out.push(open);
    write::list(0..count, b",", out, |_, out| {
        fill(b"(#,#)", &mut input, out)
    })?;
    out.push(close);
    Ok(())
}

/// Two opposite corners. Only one is printed if they are equal, and usually only one is stored.
pub fn cube(mut input: Input, out: &mut Vec<u8>) -> Result<(), Malformed> {
    const POINT: u32 = 1 << 31;
    let header = input.u32()?;
    let mut read_corner = || {
        let coordinates = input.items((header & !POINT) as usize)?.iter();
        Ok(coordinates.map(|&bytes| f64::from_le_bytes(bytes)))
    };
    let first = read_corner()?;
    let second = (header & POINT == 0).then(read_corner).transpose()?;
    let second = second.filter(|second| second.clone().ne(first.clone()));
    write::list(
        [first].into_iter().chain(second),
        b",",
        out,
        |corner, out| {
            out.push(b'(');
            write::list(corner, b", ", out, |coordinate, out| {
                float8(coordinate, out);
                Ok(())
            })?;
            out.push(b')');
            Ok(())
        },
    )
}
