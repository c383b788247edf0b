//! The types without parts: which there are, and the function that prints each.

use super::array::ArrayType;
use super::extension::{hstore, ltree, pgvector, postgis};
use super::geometric::{self, fill};
use super::residue::{self, Omits, everything, float8s, nothing};
use super::system::{self, object};
use super::{
    Context, Input, Malformed, ObjectKind as Kind, Result, TypeLayout, float, jsonb, jsonpath,
    network, numeric, text_search, time, write, xml,
};
use crate::wal::{Major, Timestamp, feature};

/// A type without parts, known by its output function.
#[derive(Clone, Copy, Debug)]
pub enum Scalar {
    // The types of most columns cost less to print than a call does.
    Int4,
    Int8,
    /// Every type that is stored as it prints.
    Text,
    /// The decoder may log a large one as it is stored.
    Bytea,
    /// A type whose text depends on the value alone.
    Plain(fn(Input, &mut Vec<u8>) -> Result),
    /// One of those, whose text may leave something out.
    Lossy(fn(Input, &mut Vec<u8>) -> Result, Omits),
    /// A type whose text depends on the major or on the catalog too.
    InContext(fn(Input, &Context, &mut Vec<u8>) -> Result, Omits),
}

impl Scalar {
    /// Returns the type whose output function has this C symbol (`pg_proc.prosrc`).
    pub fn with_output_function(symbol: &[u8]) -> Option<Self> {
        use Scalar::{InContext, Lossy, Plain};
        Some(match symbol {
            b"int4out" => Self::Int4,
            b"int8out" => Self::Int8,
            b"textout" | b"varcharout" | b"bpcharout" | b"json_out" | b"pg_node_tree_out" => {
                Self::Text
            }
            b"byteaout" | b"pg_mcv_list_out" => Self::Bytea,
            b"boolout" => Plain(bool),
            b"int2out" => Plain(int2),
            b"oidout" | b"xidout" | b"cidout" => Plain(oid),
            b"xid8out" | b"oid8out" => {
                Plain(|mut v, out| v.u64().map(|it| write::integer(it, out)))
            }
            b"float4out" => Lossy(
                |mut v, out| v.f32().map(|it| float::float4(it, out)),
                residue::float4,
            ),
            b"float8out" => Lossy(
                |mut v, out| v.f64().map(|it| float::float8(it, out)),
                float8s::<0>,
            ),
            b"numeric_out" => Plain(numeric::numeric),
            b"cash_out" => Plain(|mut v, out| v.i64().map(|it| numeric::money(it, out))),
            b"nameout" => Plain(|mut v, out| v.c_string().map(|it| out.extend_from_slice(it))),
            b"charout" => InContext(
                |mut v, cx, out| v.u8().map(|it| char(it, cx.major, out)),
                nothing,
            ),
            b"uuid_out" => Plain(|mut v, out| v.array().map(|it| uuid(it, out))),
            b"date_out" => Plain(|mut v, out| v.i32().map(|it| time::date(it, out))),
            b"time_out" => Plain(|mut v, out| v.u64().map(|it| time::time(it, out))),
            b"timetz_out" => Plain(time::timetz),
            b"timestamp_out" => Plain(|v, out| timestamp(v).map(|it| time::timestamp(it, out))),
            b"timestamptz_out" => Plain(|v, out| timestamp(v).map(|it| time::timestamptz(it, out))),
            b"interval_out" => InContext(|v, cx, out| time::interval(v, cx.major, out), nothing),
            b"jsonb_out" => Plain(jsonb::jsonb),
            b"int2vectorout" => Plain(|v, out| vector(v, TypeLayout::INT2, int2, out)),
            b"oidvectorout" => Plain(|v, out| vector(v, TypeLayout::INT4, oid, out)),
            b"regclassout" => InContext(|v, cx, out| object(Kind::Class, v, cx, out), everything),
            b"regcollationout" => {
                InContext(|v, cx, out| object(Kind::Collation, v, cx, out), everything)
            }
            b"regconfigout" => InContext(|v, cx, out| object(Kind::Config, v, cx, out), everything),
            b"regdatabaseout" => {
                InContext(|v, cx, out| object(Kind::Database, v, cx, out), everything)
            }
            b"regdictionaryout" => InContext(
                |v, cx, out| object(Kind::Dictionary, v, cx, out),
                everything,
            ),
            b"regnamespaceout" => {
                InContext(|v, cx, out| object(Kind::Namespace, v, cx, out), everything)
            }
            b"regoperout" => InContext(|v, cx, out| object(Kind::Oper, v, cx, out), everything),
            b"regoperatorout" => {
                InContext(|v, cx, out| object(Kind::Operator, v, cx, out), everything)
            }
            b"regprocout" => InContext(|v, cx, out| object(Kind::Proc, v, cx, out), everything),
            b"regprocedureout" => {
                InContext(|v, cx, out| object(Kind::Procedure, v, cx, out), everything)
            }
            b"regroleout" => InContext(|v, cx, out| object(Kind::Role, v, cx, out), everything),
            b"regtypeout" => InContext(|v, cx, out| object(Kind::Type, v, cx, out), everything),
            b"jsonpath_out" => {
                InContext(|v, cx, out| jsonpath::jsonpath(v, cx.major, out), nothing)
            }
            b"xml_out" => Lossy(xml::xml, xml::omitted),
            b"bit_out" | b"varbit_out" => Plain(bits),
            b"point_out" => Lossy(|mut v, out| fill(b"(#,#)", &mut v, out), float8s::<0>),
            b"line_out" => Lossy(|mut v, out| fill(b"{#,#,#}", &mut v, out), float8s::<0>),
            b"lseg_out" => Lossy(
                |mut v, out| fill(b"[(#,#),(#,#)]", &mut v, out),
                float8s::<0>,
            ),
            b"box_out" => Lossy(|mut v, out| fill(b"(#,#),(#,#)", &mut v, out), float8s::<0>),
            b"circle_out" => Lossy(|mut v, out| fill(b"<(#,#),#>", &mut v, out), float8s::<0>),
            b"path_out" => Lossy(geometric::path, float8s::<{ geometric::PATH_HEADER }>),
            b"poly_out" => Lossy(geometric::polygon, float8s::<{ geometric::POLYGON_HEADER }>),
            b"inet_out" => Plain(|v, out| network::inet(v, false, out)),
            b"cidr_out" => Plain(|v, out| network::inet(v, true, out)),
            b"macaddr_out" => Plain(network::macaddr::<6>),
            b"macaddr8_out" => Plain(network::macaddr::<8>),
            b"tsvectorout" => Plain(text_search::tsvector),
            b"tsqueryout" => Lossy(text_search::tsquery, everything),
            b"aclitemout" => InContext(system::aclitem, nothing),
            b"pg_lsn_out" => InContext(
                |mut v, cx, out| v.u64().map(|it| system::lsn(it, cx.major, out)),
                nothing,
            ),
            b"tidout" => Plain(system::tid),
            b"pg_snapshot_out" => Plain(system::snapshot),
            b"pg_ndistinct_out" => InContext(system::ndistinct, everything),
            b"pg_dependencies_out" => InContext(system::dependencies, everything),
            b"cube_out" => Lossy(geometric::cube, geometric::omitted_of_cube),
            b"hstore_out" => Plain(hstore::hstore),
            b"ltree_out" => Plain(ltree::ltree),
            b"lquery_out" => Plain(ltree::lquery),
            b"ltxtq_out" => Plain(ltree::ltxtquery),
            b"vector_out" => Plain(pgvector::vector),
            b"halfvec_out" => Plain(pgvector::halfvec),
            b"sparsevec_out" => Plain(pgvector::sparsevec),
            b"LWGEOM_out" | b"geography_out" => Plain(postgis::geometry),
            _ => return None,
        })
    }

    #[inline(always)]
    pub(super) fn print(self, value: &[u8], context: &Context, out: &mut Vec<u8>) -> Result {
        match self {
            Self::Int4 => write::signed(Input(value).i32()?.into(), out),
            Self::Int8 => write::signed(Input(value).i64()?, out),
            Self::Text => out.extend_from_slice(value),
            Self::Bytea => bytea(value, out),
            Self::Plain(print) | Self::Lossy(print, _) => return print(Input(value), out),
            Self::InContext(print, _) => return print(Input(value), context, out),
        }
        Ok(())
    }

    /// Returns what the text of `value` leaves out, if anything.
    #[inline(always)]
    pub(super) fn omitted(self, value: &[u8]) -> Option<&[u8]> {
        match self {
            Self::Lossy(_, omits) | Self::InContext(_, omits) => omits(value),
            _ => None,
        }
    }
}

fn bool(mut input: Input, out: &mut Vec<u8>) -> Result {
    (input.u8()).map(|byte| out.push(if byte == 0 { b'f' } else { b't' }))
}

fn int2(mut input: Input, out: &mut Vec<u8>) -> Result {
    input.i16().map(|number| write::signed(number.into(), out))
}

fn oid(mut input: Input, out: &mut Vec<u8>) -> Result {
    input.u32().map(|number| write::integer(number, out))
}

fn timestamp(mut input: Input) -> Result<Timestamp> {
    input.i64().map(Timestamp)
}

/// Prints an `int2vector` or an `oidvector`: an array without NULLs, with spaces in between.
fn vector(
    input: Input,
    layout: TypeLayout,
    print: fn(Input, &mut Vec<u8>) -> Result,
    out: &mut Vec<u8>,
) -> Result {
    write::list(ArrayType::read(input.0, layout)?, b" ", out, |item, out| {
        print(Input(item?.ok_or(Malformed("a vector holds a NULL"))?), out)
    })
}

fn char(byte: u8, major: Major, out: &mut Vec<u8>) {
    match byte {
        0 => {}
        0x80.. if major.has(feature::OCTAL_CHAR_OUTPUT) => {
            out.push(b'\\');
            out.extend([6, 3, 0].map(|shift| b'0' + (byte >> shift & 7)));
        }
        _ => out.push(byte),
    }
}

pub fn bytea(value: &[u8], out: &mut Vec<u8>) {
    out.extend_from_slice(b"\\x");
    write::hex(value, out);
}

/// Prints a `VarBit` (`utils/varbit.h`).
fn bits(mut input: Input, out: &mut Vec<u8>) -> Result {
    let bit_len = input.count()?;
    let end = out.len() + bit_len;
    for byte in input.take(bit_len.div_ceil(8))? {
        out.extend([7, 6, 5, 4, 3, 2, 1, 0].map(|shift| b'0' + (byte >> shift & 1)));
    }
    out.truncate(end);
    Ok(())
}

fn uuid(bytes: [u8; 16], out: &mut Vec<u8>) {
    const OFFSETS: [usize; 16] = [0, 2, 4, 6, 9, 11, 14, 16, 19, 21, 24, 26, 28, 30, 32, 34];
    let text = write::append_template(&[b'-'; 36], out);
    for (byte, offset) in bytes.iter().zip(&OFFSETS) {
        text[*offset] = write::LOWER_HEX[usize::from(byte >> 4)];
        text[offset + 1] = write::LOWER_HEX[usize::from(byte & 0xF)];
    }
}
