//! The geometric types (`utils/geo_decls.h`), and `cube` (`contrib/cube/cubedata.h`).

use super::float::float8;
use super::residue::float8s;
use super::{Input, Result, write};

const SIZE_OF_BOX: usize = 4 * size_of::<f64>();
/// The sizes of the fields before the points.
pub const PATH_HEADER: usize = 3 * size_of::<u32>();
pub const POLYGON_HEADER: usize = size_of::<u32>() + SIZE_OF_BOX;
pub const POINT_BIT: u32 = 0x8000_0000;
const DIM_MASK: u32 = 0x7FFF_FFFF;

/// Prints `pattern`, with the next stored `double precision` in place of each `#`.
pub fn fill(pattern: &[u8], input: &mut Input, out: &mut Vec<u8>) -> Result {
    for &byte in pattern {
        match byte {
            b'#' => float8(input.f64()?, out),
            _ => out.push(byte),
        }
    }
    Ok(())
}

pub fn path(mut input: Input, out: &mut Vec<u8>) -> Result {
    let (npts, closed, _dummy) = (input.count()?, input.u32()?, input.u32()?);
    points(npts, if closed == 0 { b"[]" } else { b"()" }, input, out)
}

pub fn polygon(mut input: Input, out: &mut Vec<u8>) -> Result {
    let (npts, _boundbox) = (input.count()?, input.take(SIZE_OF_BOX)?);
    points(npts, b"()", input, out)
}

fn points(npts: usize, &[open, close]: &[u8; 2], mut input: Input, out: &mut Vec<u8>) -> Result {
    out.push(open);
    write::list(0..npts, b",", out, |_, out| fill(b"(#,#)", &mut input, out))?;
    out.push(close);
    Ok(())
}

/// Prints an `NDBOX`: two opposite corners. If they are equal, one is printed and often one stored.
pub fn cube(mut input: Input, out: &mut Vec<u8>) -> Result {
    let header = input.u32()?;
    let mut read_corner = || {
        let coordinates = input.items((header & DIM_MASK) as usize)?.iter();
        Ok(coordinates.map(|&bytes| f64::from_le_bytes(bytes)))
    };
    let first = read_corner()?;
    let second = (header & POINT_BIT == 0).then(read_corner).transpose()?;
    let second = second.filter(|second| second.clone().ne(first.clone()));
    let corners = [first].into_iter().chain(second);
    write::list(corners, b",", out, |corner, out| {
        out.push(b'(');
        write::list(corner, b", ", out, |coordinate, out| {
            float8(coordinate, out);
            Ok(())
        })?;
        out.push(b')');
        Ok(())
    })
}

/// Returns a cube's coordinates if it stores a corner that it does not print, or an unusual NaN.
pub fn omitted_of_cube(value: &[u8]) -> Option<&[u8]> {
    let (header, coordinates) = value.split_first_chunk()?;
    let (first, second) = coordinates.split_at(coordinates.len() / 2);
    let numbers = |corner: &[u8]| {
        Vec::from_iter(corner.as_chunks().0.iter().copied().map(f64::from_le_bytes))
    };
    let has_both = u32::from_le_bytes(*header) & POINT_BIT == 0;
    match has_both && numbers(first) == numbers(second) {
        true => Some(coordinates),
        false => float8s::<0>(coordinates),
    }
}
