//! pgvector's `vector`, `halfvec` and `sparsevec`.

use crate::datum::float::float4;
use crate::datum::input::Input;
use crate::datum::{Malformed, write};

pub fn vector(input: Input, out: &mut Vec<u8>) -> Result<(), Malformed> {
    dense(input, f32::from_le_bytes, out)
}

pub fn halfvec(input: Input, out: &mut Vec<u8>) -> Result<(), Malformed> {
    dense(input, |bytes| widen(u16::from_le_bytes(bytes)), out)
}

pub fn sparsevec(mut input: Input, out: &mut Vec<u8>) -> Result<(), Malformed> {
    let (dimensions, count, _reserved) = (input.i32()?, input.count()?, input.u32()?);
    let (indexes, values) = (input.items(count)?, input.items(count)?);
    expect_end(input)?;
    out.push(b'{');
    write::list(
        indexes.iter().zip(values),
        b",",
        out,
        |(&index, &value), out| {
            write::integer(i64::from(i32::from_le_bytes(index)) + 1, out);
            out.push(b':');
            float4(f32::from_le_bytes(value), out);
            Ok(())
        },
    )?;
    out.extend_from_slice(b"}/");
    write::integer(dimensions, out);
    Ok(())
}

fn dense<const N: usize>(
    mut input: Input,
    read: impl Fn([u8; N]) -> f32,
    out: &mut Vec<u8>,
) -> Result<(), Malformed> {
    let (dimensions, _reserved) = (input.u16()?, input.u16()?);
    let values = input.items(dimensions.into())?;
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
fn expect_end(input: Input) -> Result<(), Malformed> {
    let error = Malformed("a vector's size does not match its dimensions");
    input.0.is_empty().then_some(()).ok_or(error)
}

/// A half-precision float, which pgvector keeps finite, as a single-precision one. Moved into the
/// wider fields, its bits lack only the difference of the exponents' biases, subnormal or not.
fn widen(half: u16) -> f32 {
    const REBIAS: f32 = (1u128 << (127 - 15)) as f32;
    let half = u32::from(half);
    f32::from_bits((half & 0x8000) << 16 | (half & 0x7FFF) << 13) * REBIAS
}
