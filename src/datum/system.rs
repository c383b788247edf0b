//! The types in which PostgreSQL describes itself: object names, privileges, positions, snapshots
//! and extended statistics.

use super::input::Input;
use super::{Context, Malformed, ObjectKind, quote_identifier, write};
use crate::wal::{Oid, feature};

/// A `reg*` value. An object that is gone prints as its number.
pub fn object(kind: ObjectKind, oid: Oid, context: &Context, out: &mut Vec<u8>) {
    if oid == Oid::INVALID {
        // A dash would read as an operator's name.
        let operator = matches!(kind, ObjectKind::Oper | ObjectKind::Operator);
        return out.push(if operator { b'0' } else { b'-' });
    }
    match context.names.name(kind, oid) {
        Some(name) if kind == ObjectKind::Role => quote_identifier(&name, context.major, out),
        Some(name) => out.extend_from_slice(&name),
        None => write::integer(oid.0, out),
    }
}

pub fn aclitem(mut input: Input, context: &Context, out: &mut Vec<u8>) -> Result<(), Malformed> {
    let (grantee, grantor) = (Oid(input.u32()?), Oid(input.u32()?));
    let (granted, grantable) = match context.major {
        major if major.has(feature::WIDE_ACL_MODE) => (input.u32()?, input.u32()?),
        _ => (input.u16()?.into(), input.u16()?.into()),
    };
    // PUBLIC has no name.
    if grantee != Oid::INVALID {
        acl_role(grantee, context, out);
    }
    out.push(b'=');
    for (bit, &letter) in b"arwdDxtXUCTcsAm".iter().enumerate() {
        out.extend((granted >> bit & 1 == 1).then_some(letter));
        out.extend((grantable >> bit & 1 == 1).then_some(b'*'));
    }
    out.push(b'/');
    acl_role(grantor, context, out);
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

pub fn lsn(lsn: u64, out: &mut Vec<u8>) {
    write::hex_number((lsn >> 32) as u32, write::UPPER_HEX, out);
    out.push(b'/');
    write::hex_number(lsn as u32, write::UPPER_HEX, out);
}

pub fn tid(mut input: Input, out: &mut Vec<u8>) -> Result<(), Malformed> {
    // The block number is stored as two halves, the high one first.
    let (block, item) = (input.u32()?.rotate_left(16), input.u16()?);
    out.push(b'(');
    write::integers([block, item.into()], b",", out)?;
    out.push(b')');
    Ok(())
}

pub fn snapshot(mut input: Input, out: &mut Vec<u8>) -> Result<(), Malformed> {
    let count = input.count()?;
    write::integers([input.u64()?, input.u64()?], b":", out)?;
    out.push(b':');
    let running = input.items(count)?.iter().copied().map(u64::from_le_bytes);
    write::integers(running, b",", out)
}

/// `pg_ndistinct`: `{"1, 2": 11}`.
pub fn distinct_counts(input: Input, out: &mut Vec<u8>) -> Result<(), Malformed> {
    statistics(input, out, |input, out| {
        let (distinct, count) = (input.f64()?, input.count()?);
        write::integers(columns(input, count)?, b", ", out)?;
        out.extend_from_slice(b"\": ");
        write::integer(distinct as i32, out);
        Ok(())
    })
}

/// `pg_dependencies`: `{"1, 2 => 3": 0.500000}`.
pub fn dependencies(input: Input, out: &mut Vec<u8>) -> Result<(), Malformed> {
    statistics(input, out, |input, out| {
        let (degree, count) = (input.f64()?, usize::from(input.u16()?));
        write::integers(columns(input, count.saturating_sub(1))?, b", ", out)?;
        out.extend_from_slice(format!(" => {}\": {degree:.6}", input.i16()?).as_bytes());
        Ok(())
    })
}

/// `item` prints one item, but for the quote that opens its key.
fn statistics(
    mut input: Input,
    out: &mut Vec<u8>,
    item: impl Fn(&mut Input, &mut Vec<u8>) -> Result<(), Malformed>,
) -> Result<(), Malformed> {
    let (_magic, _version, count) = (input.u32()?, input.u32()?, input.count()?);
    out.push(b'{');
    write::list(0..count, b", ", out, |_, out| {
        out.push(b'"');
        item(&mut input, out)
    })?;
    out.push(b'}');
    Ok(())
}

fn columns<'a>(
    input: &mut Input<'a>,
    count: usize,
) -> Result<impl Iterator<Item = i16> + use<'a>, Malformed> {
    Ok(input.items(count)?.iter().copied().map(i16::from_le_bytes))
}
