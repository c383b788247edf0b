//! The rows of TOAST tables and of `pg_largeobject`, which have the same three columns.

use crate::datum::{Datum, HeapTuple, TypeLayout};
use crate::wal::{LoggedTuple, Oid};

/// `TOAST_MAX_CHUNK_SIZE`. Only a value's last chunk is shorter.
pub const TOAST_MAX_CHUNK_SIZE: usize = 1996;

/// `chunk_id`, `chunk_seq` and `chunk_data`, or `loid`, `pageno` and `data`.
#[derive(Clone, Copy)]
pub struct Chunk<Data> {
    pub id: Oid,
    pub seq: u32,
    pub data: Data,
}

impl<'a> Chunk<Datum<'a>> {
    #[inline]
    pub fn parse(tuple: LoggedTuple<'a>) -> Option<Self> {
        let mut fields = HeapTuple::from_parts(*tuple.header, tuple.body)
            .ok()?
            .fields();
        let mut number = || match fields.read(TypeLayout::INT4) {
            Ok(Some(Datum::Plain(bytes))) => Some(u32::from_le_bytes(bytes.try_into().ok()?)),
            _ => None,
        };
        let (id, seq) = (Oid(number()?), number()?);
        let data = fields.read(TypeLayout::BYTEA).ok()??;
        Some(Self { id, seq, data })
    }
}

impl<'a> Chunk<&'a [u8]> {
    /// A TOAST table's chunk is never compressed by itself.
    #[inline]
    pub fn of_toast(tuple: LoggedTuple<'a>) -> Option<Self> {
        match Chunk::parse(tuple)? {
            Chunk {
                id,
                seq,
                data: Datum::Plain(data),
            } => Some(Self { id, seq, data }),
            _ => None,
        }
    }
}
