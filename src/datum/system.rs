//! The types in which PostgreSQL describes itself: object names, privileges, positions, snapshots
//! and extended statistics.

use super::{Context, Input, ObjectKind, Result, quote_identifier, write};
use crate::wal::{Major, Oid, feature};

// `utils/acl.h`
const ACL_ID_PUBLIC: Oid = Oid(0);
const ACL_ALL_RIGHTS_STR: &[u8] = b"arwdDxtXUCTcsAm";

/// Prints a `reg*` value. An object that is gone prints as its number.
pub fn object(kind: ObjectKind, mut input: Input, context: &Context, out: &mut Vec<u8>) -> Result {
    let Some(oid) = Oid(input.u32()?).valid() else {
        // A dash would read as an operator's name.
        let operator = matches!(kind, ObjectKind::Oper | ObjectKind::Operator);
        out.push(if operator { b'0' } else { b'-' });
        return Ok(());
    };
    match context.names.name(kind, oid) {
        Some(name) if kind == ObjectKind::Role => quote_identifier(&name, context.major, out),
        Some(name) => out.extend_from_slice(&name),
        None => write::integer(oid.0, out),
    }
    Ok(())
}

/// Prints an `AclItem`, whose `ai_privs` has the privileges and then their grant options.
pub fn aclitem(mut input: Input, context: &Context, out: &mut Vec<u8>) -> Result {
    let (ai_grantee, ai_grantor) = (Oid(input.u32()?), Oid(input.u32()?));
    let (privs, goptions) = match context.major {
        major if major.has(feature::WIDE_ACL_MODE) => (input.u32()?, input.u32()?),
        _ => (input.u16()?.into(), input.u16()?.into()),
    };
    if ai_grantee != ACL_ID_PUBLIC {
        acl_role(ai_grantee, context, out);
    }
    out.push(b'=');
    for (bit, &letter) in ACL_ALL_RIGHTS_STR.iter().enumerate() {
        out.extend((privs >> bit & 1 == 1).then_some(letter));
        out.extend((goptions >> bit & 1 == 1).then_some(b'*'));
    }
    out.push(b'/');
    acl_role(ai_grantor, context, out);
    Ok(())
}

/// Unlike in SQL, capitals and keywords need no quotes here.
fn acl_role(role: Oid, context: &Context, out: &mut Vec<u8>) {
    let is_plain = |&byte: &u8| byte.is_ascii_alphanumeric() || byte == b'_';
    match context.names.name(ObjectKind::Role, role) {
        Some(name) if name.iter().all(is_plain) => out.extend_from_slice(&name),
        Some(name) => write::quoted(&name, b'"', |byte| (byte == b'"').then_some(byte), out),
        None => write::integer(role.0, out),
    }
}

pub fn lsn(lsn: u64, major: Major, out: &mut Vec<u8>) {
    write::hex_number((lsn >> 32) as u32, write::UPPER_HEX, out);
    out.push(b'/');
    match major.has(feature::PADDED_LSNS) {
        true => write::hex_with(b'A', &(lsn as u32).to_be_bytes(), out),
        false => write::hex_number(lsn as u32, write::UPPER_HEX, out),
    }
}

/// Prints an `ItemPointerData` (`storage/itemptr.h`).
pub fn tid(mut input: Input, out: &mut Vec<u8>) -> Result {
    let (bi_hi, bi_lo, ip_posid) = (input.u16()?, input.u16()?, input.u16()?);
    let block = u32::from(bi_hi) << u16::BITS | u32::from(bi_lo);
    out.push(b'(');
    write::integers([block, ip_posid.into()], b",", out)?;
    out.push(b')');
    Ok(())
}

/// Prints a `pg_snapshot` (`utils/adt/xid8funcs.c`).
pub fn snapshot(mut input: Input, out: &mut Vec<u8>) -> Result {
    let (nxip, xmin, xmax) = (input.count()?, input.u64()?, input.u64()?);
    write::integers([xmin, xmax], b":", out)?;
    out.push(b':');
    let xip = input.items(nxip)?.iter().copied().map(u64::from_le_bytes);
    write::integers(xip, b",", out)
}

/// Prints an `MVNDistinct` (`statistics/statistics.h`): `{"1, 2": 11}`, or from 19 on
/// `[{"attributes": [1, 2], "ndistinct": 11}]`.
pub fn ndistinct(input: Input, context: &Context, out: &mut Vec<u8>) -> Result {
    statistics(input, context, out, |input, as_array, out| {
        let (ndistinct, nattributes) = (input.f64()?, input.count()?);
        attributes(input, nattributes, out)?;
        let ndistinct = ndistinct as i32;
        Ok(match as_array {
            true => format!("], \"ndistinct\": {ndistinct}}}"),
            false => format!("\": {ndistinct}"),
        })
    })
}

/// Prints an `MVDependencies`: `{"1, 2 => 3": 0.500000}`, or from 19 on
/// `[{"attributes": [1, 2], "dependency": 3, "degree": 0.500000}]`.
pub fn dependencies(input: Input, context: &Context, out: &mut Vec<u8>) -> Result {
    statistics(input, context, out, |input, as_array, out| {
        let (degree, nattributes) = (input.f64()?, usize::from(input.u16()?));
        attributes(input, nattributes.saturating_sub(1), out)?;
        let dependency = input.i16()?;
        Ok(match as_array {
            true => format!("], \"dependency\": {dependency}, \"degree\": {degree:.6}}}"),
            false => format!(" => {dependency}\": {degree:.6}"),
        })
    })
}

/// `item` prints the attributes with which one item starts, and returns the rest of its text.
fn statistics(
    mut input: Input,
    context: &Context,
    out: &mut Vec<u8>,
    item: impl Fn(&mut Input, bool, &mut Vec<u8>) -> Result<String>,
) -> Result {
    let (_magic, _type, nitems) = (input.u32()?, input.u32()?, input.count()?);
    let as_array = context.major.has(feature::STATISTICS_AS_JSON_ARRAYS);
    let ([open, close], opening) = match as_array {
        true => (*b"[]", "{\"attributes\": ["),
        false => (*b"{}", "\""),
    };
    out.push(open);
    write::list(0..nitems, b", ", out, |_, out| {
        out.extend_from_slice(opening.as_bytes());
        let rest = item(&mut input, as_array, out)?;
        out.extend_from_slice(rest.as_bytes());
        Ok(())
    })?;
    out.push(close);
    Ok(())
}

/// Prints the next `count` `AttrNumber`s.
fn attributes(input: &mut Input, count: usize, out: &mut Vec<u8>) -> Result {
    let numbers = input.items(count)?.iter().copied().map(i16::from_le_bytes);
    write::integers(numbers, b", ", out)
}
