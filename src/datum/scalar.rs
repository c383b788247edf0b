//! The types without parts: which there are, and who prints each.

use super::container::vector;
use super::extension::{hstore, ltree, pgvector, postgis};
use super::input::Input;
use super::{
    Context, Layout, Malformed, ObjectKind, float, geometric, jsonb, jsonpath, network, numeric,
    system, text_search, time, write, xml,
};
use crate::wal::{Major, Oid, Timestamp, feature};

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
    /// The `reg*` types.
    Object(ObjectKind),
    Jsonpath,
    Xml,
    Bits,
    Point,
    Line,
    Segment,
    Box,
    Circle,
    Path,
    Polygon,
    Inet,
    Cidr,
    MacAddress,
    MacAddress8,
    TsVector,
    TsQuery,
    AclItem,
    Lsn,
    Tid,
    Snapshot,
    DistinctCounts,
    Dependencies,
    Cube,
    Hstore,
    Ltree,
    Lquery,
    Ltxtquery,
    Vector,
    HalfVector,
    SparseVector,
    Geometry,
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
            b"byteaout" | b"pg_mcv_list_out" => Self::Bytea,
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
            b"regclassout" => Self::Object(ObjectKind::Class),
            b"regcollationout" => Self::Object(ObjectKind::Collation),
            b"regconfigout" => Self::Object(ObjectKind::Config),
            b"regdictionaryout" => Self::Object(ObjectKind::Dictionary),
            b"regnamespaceout" => Self::Object(ObjectKind::Namespace),
            b"regoperout" => Self::Object(ObjectKind::Oper),
            b"regoperatorout" => Self::Object(ObjectKind::Operator),
            b"regprocout" => Self::Object(ObjectKind::Proc),
            b"regprocedureout" => Self::Object(ObjectKind::Procedure),
            b"regroleout" => Self::Object(ObjectKind::Role),
            b"regtypeout" => Self::Object(ObjectKind::Type),
            b"jsonpath_out" => Self::Jsonpath,
            b"xml_out" => Self::Xml,
            b"bit_out" | b"varbit_out" => Self::Bits,
            b"point_out" => Self::Point,
            b"line_out" => Self::Line,
            b"lseg_out" => Self::Segment,
            b"box_out" => Self::Box,
            b"circle_out" => Self::Circle,
            b"path_out" => Self::Path,
            b"poly_out" => Self::Polygon,
            b"inet_out" => Self::Inet,
            b"cidr_out" => Self::Cidr,
            b"macaddr_out" => Self::MacAddress,
            b"macaddr8_out" => Self::MacAddress8,
            b"tsvectorout" => Self::TsVector,
            b"tsqueryout" => Self::TsQuery,
            b"aclitemout" => Self::AclItem,
            b"pg_lsn_out" => Self::Lsn,
            b"tidout" => Self::Tid,
            b"pg_snapshot_out" => Self::Snapshot,
            b"pg_ndistinct_out" => Self::DistinctCounts,
            b"pg_dependencies_out" => Self::Dependencies,
            b"cube_out" => Self::Cube,
            b"hstore_out" => Self::Hstore,
            b"ltree_out" => Self::Ltree,
            b"lquery_out" => Self::Lquery,
            b"ltxtq_out" => Self::Ltxtquery,
            b"vector_out" => Self::Vector,
            b"halfvec_out" => Self::HalfVector,
            b"sparsevec_out" => Self::SparseVector,
            b"LWGEOM_out" | b"geography_out" => Self::Geometry,
            _ => return None,
        })
    }

    /// The types of most columns cost less to print than a call does, so they are told apart here.
    #[inline(always)]
    pub(super) fn print(
        self,
        value: &[u8],
        context: &Context,
        out: &mut Vec<u8>,
    ) -> Result<(), Malformed> {
        match self {
            Self::Int4 => write::signed(Input(value).i32()?.into(), out),
            Self::Int8 => write::signed(Input(value).i64()?, out),
            Self::Text => out.extend_from_slice(value),
            _ => return self.print_any(value, context, out),
        }
        Ok(())
    }

    fn print_any(
        self,
        value: &[u8],
        context: &Context,
        out: &mut Vec<u8>,
    ) -> Result<(), Malformed> {
        let mut input = Input(value);
        match self {
            Self::Bool => out.push(if input.u8()? == 0 { b'f' } else { b't' }),
            Self::Int2 => write::signed(input.i16()?.into(), out),
            Self::Int4 => write::signed(input.i32()?.into(), out),
            Self::Int8 => write::signed(input.i64()?, out),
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
            Self::Object(kind) => system::object(kind, Oid(input.u32()?), context, out),
            Self::Jsonpath => jsonpath::jsonpath(input, context.major, out)?,
            Self::Xml => xml::xml(value, out),
            Self::Bits => bits(input, out)?,
            Self::Point => geometric::fill(b"(#,#)", &mut input, out)?,
            Self::Line => geometric::fill(b"{#,#,#}", &mut input, out)?,
            Self::Segment => geometric::fill(b"[(#,#),(#,#)]", &mut input, out)?,
            Self::Box => geometric::fill(b"(#,#),(#,#)", &mut input, out)?,
            Self::Circle => geometric::fill(b"<(#,#),#>", &mut input, out)?,
            Self::Path => geometric::path(input, out)?,
            Self::Polygon => geometric::polygon(input, out)?,
            Self::Inet => network::inet(input, false, out)?,
            Self::Cidr => network::inet(input, true, out)?,
            Self::MacAddress => network::mac_address(input.take(6)?, out)?,
            Self::MacAddress8 => network::mac_address(input.take(8)?, out)?,
            Self::TsVector => text_search::tsvector(input, out)?,
            Self::TsQuery => text_search::tsquery(input, out)?,
            Self::AclItem => system::aclitem(input, context, out)?,
            Self::Lsn => system::lsn(input.u64()?, out),
            Self::Tid => system::tid(input, out)?,
            Self::Snapshot => system::snapshot(input, out)?,
            Self::DistinctCounts => system::distinct_counts(input, out)?,
            Self::Dependencies => system::dependencies(input, out)?,
            Self::Cube => geometric::cube(input, out)?,
            Self::Hstore => hstore::hstore(input, out)?,
            Self::Ltree => ltree::ltree(input, out)?,
            Self::Lquery => ltree::lquery(input, out)?,
            Self::Ltxtquery => ltree::ltxtquery(input, out)?,
            Self::Vector => pgvector::vector(input, out)?,
            Self::HalfVector => pgvector::halfvec(input, out)?,
            Self::SparseVector => pgvector::sparsevec(input, out)?,
            Self::Geometry => postgis::geometry(input, out)?,
        }
        Ok(())
    }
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

fn bits(mut input: Input, out: &mut Vec<u8>) -> Result<(), Malformed> {
    let count = input.count()?;
    let end = out.len() + count;
    for byte in input.take(count.div_ceil(8))? {
        out.extend([7, 6, 5, 4, 3, 2, 1, 0].map(|shift| b'0' + (byte >> shift & 1)));
    }
    out.truncate(end);
    Ok(())
}

fn uuid(bytes: [u8; 16], out: &mut Vec<u8>) {
    const PLACES: [usize; 16] = [0, 2, 4, 6, 9, 11, 14, 16, 19, 21, 24, 26, 28, 30, 32, 34];
    let text = write::blank(&[b'-'; 36], out);
    for (byte, place) in bytes.iter().zip(&PLACES) {
        text[*place] = write::LOWER_HEX[usize::from(byte >> 4)];
        text[place + 1] = write::LOWER_HEX[usize::from(byte & 0xF)];
    }
}
