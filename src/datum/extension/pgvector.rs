//! pgvector's `Vector`, `HalfVector` and `SparseVector` (`vector.h`, `halfvec.h`, `sparsevec.h`).

use crate::datum::float::float4;
use crate::datum::{Input, Malformed, Result, write};

pub fn vector(input: Input, out: &mut Vec<u8>) -> Result {
    dense(input, f32::from_le_bytes, out)
}

pub fn halfvec(input: Input, out: &mut Vec<u8>) -> Result {
    dense(input, |bytes| widen(u16::from_le_bytes(bytes)), out)
}

pub fn sparsevec(mut input: Input, out: &mut Vec<u8>) -> Result {
    let (dim, nnz, _unused) = (input.i32()?, input.count()?, input.u32()?);
    let (indices, values) = (input.items(nnz)?, input.items(nnz)?);
    expect_end(input)?;
    out.push(b'{');
    let entries = indices.iter().zip(values);
    write::list(entries, b",", out, |(&index, &value), out| {
        write::integer(i64::from(i32::from_le_bytes(index)) + 1, out);
        out.push(b':');
        float4(f32::from_le_bytes(value), out);
        Ok(())
    })?;
    out.extend_from_slice(b"}/");
    write::integer(dim, out);
    Ok(())
}

fn dense<const N: usize>(
    mut input: Input,
    read: impl Fn([u8; N]) -> f32,
    out: &mut Vec<u8>,
) -> Result {
    let (dim, _unused) = (input.u16()?, input.u16()?);
    let values = input.items(dim.into())?;
    expect_end(input)?;
    out.push(b'[');
    write::list(values, b",", out, |&value, out| {
        float4(read(value), out);
        Ok(())
    })?;
    out.push(b']');
    Ok(())
}

/// Another extension could well name a function `vector_out`. Its values must not pass for these.
fn expect_end(input: Input) -> Result {
    let error = Malformed("a vector's size does not match its dimensions");
    input.0.is_empty().then_some(()).ok_or(error)
}

const REBIAS: f32 = (1u128 << (127 - 15)) as f32;

/// Converts a half-precision float, which pgvector keeps finite. Moved into the wider fields, its
/// bits lack only the difference of the exponents' biases, subnormal or not.
fn widen(half: u16) -> f32 {
    let half = u32::from(half);
    f32::from_bits((half & 0x8000) << 16 | (half & 0x7FFF) << 13) * REBIAS
}

/// Undoes [`widen`].
pub fn narrow(wide: f32) -> u16 {
    let bits = (wide / REBIAS).to_bits();
    (bits >> 16 & 0x8000 | bits >> 13 & 0x7FFF) as u16
}
