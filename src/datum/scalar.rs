//! The types without parts: which there are, and who prints each.

use super::container::vector;
use super::input::Input;
use super::{Context, Layout, Malformed, float, jsonb, numeric, time, write};
use crate::wal::{Major, Timestamp};

/// A type without parts, known by its output function.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scalar {
    Bool,
    Int2,
    Int4,
    Int8,
    /// `oid`, `xid` and `cid`.
    Oid,
    Xid8,
    Float4,
    Float8,
    Numeric,
    Money,
    /// Every type that is stored as it prints.
    Text,
    Name,
    Char,
    Bytea,
    Uuid,
    Date,
    Time,
    TimeTz,
    Timestamp,
    TimestampTz,
    Interval,
    Jsonb,
    Int2Vector,
    OidVector,
}

impl Scalar {
    /// The type whose output function has this C symbol (`pg_proc.prosrc`).
    pub fn with_output_function(symbol: &[u8]) -> Option<Self> {
        Some(match symbol {
            b"boolout" => Self::Bool,
            b"int2out" => Self::Int2,
            b"int4out" => Self::Int4,
            b"int8out" => Self::Int8,
            b"oidout" | b"xidout" | b"cidout" => Self::Oid,
            b"xid8out" => Self::Xid8,
            b"float4out" => Self::Float4,
            b"float8out" => Self::Float8,
            b"numeric_out" => Self::Numeric,
            b"cash_out" => Self::Money,
            b"textout" | b"varcharout" | b"bpcharout" | b"json_out" | b"pg_node_tree_out" => {
                Self::Text
            }
            b"nameout" => Self::Name,
            b"charout" => Self::Char,
            b"byteaout" => Self::Bytea,
            b"uuid_out" => Self::Uuid,
            b"date_out" => Self::Date,
            b"time_out" => Self::Time,
            b"timetz_out" => Self::TimeTz,
            b"timestamp_out" => Self::Timestamp,
            b"timestamptz_out" => Self::TimestampTz,
            b"interval_out" => Self::Interval,
            b"jsonb_out" => Self::Jsonb,
            b"int2vectorout" => Self::Int2Vector,
            b"oidvectorout" => Self::OidVector,
            _ => return None,
        })
    }

    pub(super) fn print(
        self,
        value: &[u8],
        context: &Context,
        out: &mut Vec<u8>,
    ) -> Result<(), Malformed> {
        let mut input = Input(value);
        match self {
            Self::Bool => out.push(if input.u8()? == 0 { b'f' } else { b't' }),
            Self::Int2 => write::integer(input.i16()?, out),
            Self::Int4 => write::integer(input.i32()?, out),
            Self::Int8 => write::integer(input.i64()?, out),
            Self::Oid => write::integer(input.u32()?, out),
            Self::Xid8 => write::integer(input.u64()?, out),
            Self::Float4 => float::float4(input.f32()?, out),
            Self::Float8 => float::float8(input.f64()?, out),
            Self::Numeric => numeric::numeric(value, out)?,
            Self::Money => numeric::money(input.i64()?, out),
            Self::Text => out.extend_from_slice(value),
            Self::Name => out.extend_from_slice(input.c_string()?),
            Self::Char => char(input.u8()?, context.major, out),
            Self::Bytea => bytea(value, out),
            Self::Uuid => uuid(input.array()?, out),
            Self::Date => time::date(input.i32()?, out),
            Self::Time => time::time(input.u64()?, out),
            Self::TimeTz => time::timetz(input, out)?,
            Self::Timestamp => time::timestamp(Timestamp(input.i64()?), out),
            Self::TimestampTz => time::timestamptz(Timestamp(input.i64()?), out),
            Self::Interval => time::interval(input, context.major, out)?,
            Self::Jsonb => jsonb::jsonb(value, out)?,
            Self::Int2Vector => vector(Self::Int2, Layout::new(2, b's'), value, context, out)?,
            Self::OidVector => vector(Self::Oid, Layout::new(4, b'i'), value, context, out)?,
        }
        Ok(())
    }
}

fn char(byte: u8, major: Major, out: &mut Vec<u8>) {
    match byte {
        0 => {}
        0x80.. if major >= Major::V15 => {
            out.push(b'\\');
            out.extend([6, 3, 0].map(|shift| b'0' + (byte >> shift & 7)));
        }
        _ => out.push(byte),
    }
}

fn bytea(value: &[u8], out: &mut Vec<u8>) {
    out.extend_from_slice(b"\\x");
    write::hex(value, out);
}

fn uuid(bytes: [u8; 16], out: &mut Vec<u8>) {
    const PLACES: [usize; 16] = [0, 2, 4, 6, 9, 11, 14, 16, 19, 21, 24, 26, 28, 30, 32, 34];
    let mut text = [b'-'; 36];
    for (byte, place) in bytes.into_iter().zip(PLACES) {
        text[place] = write::LOWER_HEX[usize::from(byte >> 4)];
        text[place + 1] = write::LOWER_HEX[usize::from(byte & 0xF)];
    }
    out.extend_from_slice(&text);
}
