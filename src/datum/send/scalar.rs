//! The types without parts: which can be sent, and the function that sends each.

use std::net::IpAddr;

use bytes::BufMut;

use super::output::{Output, Result, SendError};
use super::text::{Text, parse, parse_hex};
use super::{number, time};
use crate::datum::network::{PGSQL_AF_INET, PGSQL_AF_INET6};
use crate::datum::text_search::{
    OP_PHRASE, OPERAND_LENGTH_BITS, QI_VAL, SIZE_OF_QUERY_ITEM, WEP_POS_BITS, split_bits,
};
use crate::datum::xml::write_xml;
use crate::datum::{Encoding, Input, Malformed};

/// The only version of the types that are sent as a version and their text.
const VERSION: u8 = 1;
const INT2OID: u32 = 21;
const OIDOID: u32 = 26;

/// Takes a value's text, and what its residue keeps of it.
pub type SendFunction = fn(Text, Option<&[u8]>, &mut Output) -> Result;

/// Returns the send function that has this C symbol (`pg_proc.prosrc`).
pub fn with_send_function(symbol: &str) -> Option<SendFunction> {
    Some(match symbol {
        "textsend" | "varcharsend" | "bpcharsend" | "namesend" | "json_send" | "enum_send"
        | "pg_node_tree_send" => |text, _, out| out.text(text.0),
        "jsonb_send" | "jsonpath_send" | "ltree_send" | "lquery_send" | "ltxtq_send" => {
            |text, _, out| {
                out.push(VERSION);
                out.text(text.0)
            }
        }
        "boolsend" => |text, _, out| put([u8::from(text.0 == b"t")], out),
        "int2send" => int2,
        "int4send" => |text, _, out| put(parse::<i32>(text.0)?.to_be_bytes(), out),
        "int8send" => |text, _, out| put(parse::<i64>(text.0)?.to_be_bytes(), out),
        "oidsend" | "xidsend" | "cidsend" => oid,
        "xid8send" | "oid8send" => |text, _, out| put(parse::<u64>(text.0)?.to_be_bytes(), out),
        "float4send" => number::float4,
        "float8send" | "point_send" | "line_send" | "lseg_send" | "box_send" | "circle_send" => {
            number::float8s
        }
        "path_send" => number::path,
        "poly_send" => number::polygon,
        "cube_send" => number::cube,
        "numeric_send" => |text, _, out| number::numeric(text, out),
        "cash_send" => |text, _, out| number::money(text, out),
        "vector_send" => |text, _, out| number::vector(text, false, out),
        "halfvec_send" => |text, _, out| number::vector(text, true, out),
        "sparsevec_send" => |text, _, out| number::sparsevec(text, out),
        "date_send" => |text, _, out| time::date(text, out),
        "time_send" => |text, _, out| time::time(text, out),
        "timetz_send" => |text, _, out| time::timetz(text, out),
        "timestamp_send" | "timestamptz_send" => |text, _, out| time::timestamp(text, out),
        "interval_send" => |text, _, out| time::interval(text, out),
        "byteasend" | "pg_mcv_list_send" => {
            |mut text, _, out| text.expect(b"\\x").and_then(|()| hex(text.0, out))
        }
        "LWGEOM_send" | "geography_send" => |text, _, out| hex(text.0, out),
        "uuid_send" | "macaddr_send" | "macaddr8_send" => |text, _, out| {
            (text.0.split(|byte| b"-:".contains(byte))).try_for_each(|it| hex(it, out))
        },
        "charsend" => |text, _, out| char(text, out),
        "bit_send" | "varbit_send" => |text, _, out| bits(text, out),
        "inet_send" => |text, _, out| inet(text, false, out),
        "cidr_send" => |text, _, out| inet(text, true, out),
        "int2vectorsend" => |text, _, out| vector(text, INT2OID, int2, out),
        "oidvectorsend" => |text, _, out| vector(text, OIDOID, oid, out),
        "pg_lsn_send" => |text, _, out| {
            text.numbers()
                .try_for_each(|it| put(parse_hex(it)?.to_be_bytes(), out))
        },
        "tidsend" => |text, _, out| tid(text, out),
        "pg_snapshot_send" => |text, _, out| snapshot(text, out),
        "xml_send" => xml,
        "tsvectorsend" => |text, _, out| tsvector(text, out),
        "tsquerysend" => |_, kept, out| tsquery(Input(kept.ok_or(SendError::Malformed)?), out),
        "hstore_send" => |text, _, out| hstore(text, out),
        "pg_ndistinct_send" | "pg_dependencies_send" => {
            |_, kept, out| put(kept.ok_or(SendError::Malformed)?, out)
        }
        "regclasssend" | "regcollationsend" | "regconfigsend" | "regdatabasesend"
        | "regdictionarysend" | "regnamespacesend" | "regopersend" | "regoperatorsend"
        | "regprocsend" | "regproceduresend" | "regrolesend" | "regtypesend" => {
            |_, kept, out| put(Input(kept.unwrap_or_default()).u32()?.to_be_bytes(), out)
        }
        _ => return None,
    })
}

impl From<Malformed> for SendError {
    fn from(_: Malformed) -> Self {
        Self::Malformed
    }
}

fn put(bytes: impl AsRef<[u8]>, out: &mut Output) -> Result {
    out.extend_from_slice(bytes.as_ref());
    Ok(())
}

fn int2(text: Text, _: Option<&[u8]>, out: &mut Output) -> Result {
    put(parse::<i16>(text.0)?.to_be_bytes(), out)
}

fn oid(text: Text, _: Option<&[u8]>, out: &mut Output) -> Result {
    put(parse::<u32>(text.0)?.to_be_bytes(), out)
}

fn hex(text: &[u8], out: &mut Output) -> Result {
    // The letters of either case have bit 6 set, and count from 1 in their low bits.
    let value = |digit: u8| (digit & 0xF) + 9 * (digit >> 6 & 1);
    let (pairs, []) = text.as_chunks() else {
        return Err(SendError::Malformed);
    };
    out.extend(
        pairs
            .iter()
            .map(|&[high, low]| value(high) << 4 | value(low)),
    );
    Ok(())
}

fn char(text: Text, out: &mut Output) -> Result {
    out.push(match *text.0 {
        [] => 0,
        [byte] => byte,
        [b'\\', a, b, c] => (a & 3) << 6 | (b & 7) << 3 | c & 7,
        _ => return Err(SendError::Malformed),
    });
    Ok(())
}

fn bits(text: Text, out: &mut Output) -> Result {
    out.put_u32(text.0.len() as u32);
    let byte = |bits: &[u8]| {
        bits.iter()
            .zip((0..8).rev())
            .map(|(bit, shift)| (bit & 1) << shift)
            .sum::<u8>()
    };
    out.extend(text.0.chunks(8).map(byte));
    Ok(())
}

fn inet(mut text: Text, is_cidr: bool, out: &mut Output) -> Result {
    let (family, bytes) = match parse(text.take_while(|byte| byte != b'/'))? {
        IpAddr::V4(address) => (PGSQL_AF_INET, address.octets().to_vec()),
        IpAddr::V6(address) => (PGSQL_AF_INET6, address.octets().to_vec()),
    };
    let length = bytes.len() as u8;
    let bits = if text.skip(b"/") {
        text.integer()?
    } else {
        length * 8
    };
    out.extend([family, bits, is_cidr.into(), length]);
    put(bytes, out)
}

/// Sends an `int2vector` or an `oidvector`: an array of one dimension that counts from zero.
fn vector(text: Text, element_type: u32, send: SendFunction, out: &mut Output) -> Result {
    let header = [1, 0, element_type, text.numbers().count() as u32, 0];
    header.into_iter().for_each(|it| out.put_u32(it));
    (text.numbers()).try_for_each(|it| out.counted(|out| send(Text(it), None, out)))
}

fn tid(mut text: Text, out: &mut Output) -> Result {
    text.expect(b"(")?;
    out.put_u32(text.integer_before(b",")?);
    put(text.integer::<u16>()?.to_be_bytes(), out)
}

/// Sends a `pg_snapshot`: how many xids follow `xmin` and `xmax`, and then all of them.
fn snapshot(text: Text, out: &mut Output) -> Result {
    out.put_u32(text.numbers().skip(2).count() as u32);
    (text.numbers()).try_for_each(|it| put(parse::<u64>(it)?.to_be_bytes(), out))
}

/// Sends a document whose declaration names the client's encoding, unless that is the default.
fn xml(text: Text, kept: Option<&[u8]>, out: &mut Output) -> Result {
    let encoding = out.client_encoding();
    if [Encoding::UTF8, Encoding::SQL_ASCII].contains(&encoding) {
        return out.text(text.0);
    }
    let mut declared = Vec::new();
    write_xml(
        &[kept.unwrap_or_default(), text.0].concat(),
        Some(encoding.name()),
        &mut declared,
    );
    out.text(&declared)
}

fn tsvector(mut text: Text, out: &mut Output) -> Result {
    let (at, mut count) = (out.reserve_count(), 0);
    while !text.0.is_empty() {
        out.text(&text.quoted(b'\'')?)?;
        out.push(0);
        let positions = Text(text.take_while(|byte| byte != b' '));
        out.put_u16(positions.numbers().count() as u16);
        for mut position in positions.numbers().map(Text) {
            let number: u16 = position.integer()?;
            let weight = [&b""[..], b"C", b"B", b"A"]
                .iter()
                .position(|it| *it == position.0);
            out.put_u16((weight.ok_or(SendError::Malformed)? as u16) << WEP_POS_BITS | number);
        }
        text.skip(b" ");
        count += 1;
    }
    out.set_count(at, count);
    Ok(())
}

/// Sends a stored `TSQueryData`, since its text does not show how equal operators are grouped.
fn tsquery(mut input: Input, out: &mut Output) -> Result {
    let size = input.count()?;
    out.put_u32(size as u32);
    for item in input.items::<SIZE_OF_QUERY_ITEM>(size)? {
        let mut item = Input(item);
        let head: [u8; 2] = item.array()?;
        out.extend(head);
        match head {
            [QI_VAL, _weight] => {
                let (prefix, _padding, _valcrc) = (item.u8()?, item.u8()?, item.i32()?);
                let (_length, distance) = split_bits(item.u32()?, OPERAND_LENGTH_BITS);
                out.push(prefix);
                out.text(input.at(distance)?.c_string()?)?;
                out.push(0);
            }
            [_, OP_PHRASE] => out.put_i16(item.i16()?),
            _ => {}
        }
    }
    Ok(())
}

fn hstore(mut text: Text, out: &mut Output) -> Result {
    let (at, mut count) = (out.reserve_count(), 0);
    // `hstore_send` counts the bytes that a string has before it is converted.
    let string = |text: &mut Text, out: &mut Output| {
        let string = text.quoted(b'"')?;
        out.put_u32(string.len() as u32);
        out.text(&string)
    };
    while !text.0.is_empty() {
        string(&mut text, out)?;
        text.expect(b"=>")?;
        match text.skip(b"NULL") {
            true => out.put_i32(-1),
            false => string(&mut text, out)?,
        }
        text.skip(b", ");
        count += 1;
    }
    out.set_count(at, count);
    Ok(())
}
