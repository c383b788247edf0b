//! The layout of each message, as in "Logical Replication Message Formats" of PostgreSQL's manual.

use bytes::BufMut;

use super::plan::Operation;
use crate::change::{Column, Prepared, ReplicaIdentity, RowWriter, Table, Transaction, Value};
use crate::datum::Conversion;
use crate::format::errors;
use crate::format::errors::Result;
use crate::format::plugin::Phase;
use crate::wal::{Lsn, Oid};

/// Writes the messages that hold text, in the client's encoding.
#[derive(Clone, Copy)]
pub struct Writer(pub Conversion);

impl Writer {
    pub fn begin(
        self,
        txn: &Transaction,
        prepared: Option<&Prepared>,
        out: &mut Vec<u8>,
    ) -> Result {
        if let Some(prepared) = prepared {
            out.push(b'b');
            return self.preparation(txn, prepared, out);
        }
        out.push(b'B');
        out.put_u64(txn.lsn.0);
        out.put_i64(txn.time.0);
        out.put_u32(txn.xid.0);
        Ok(())
    }

    pub fn origin(self, lsn: Lsn, name: &[u8], out: &mut Vec<u8>) -> Result {
        out.push(b'O');
        out.put_u64(lsn.0);
        self.string(name, out)
    }

    pub fn phase(
        self,
        txn: &Transaction,
        phase: Phase,
        prepared: &Prepared,
        out: &mut Vec<u8>,
    ) -> Result {
        match phase {
            Phase::Prepare => {
                out.put_slice(b"P\0");
                return self.preparation(txn, prepared, out);
            }
            Phase::Commit => {
                out.put_slice(b"K\0");
                out.put_u64(txn.lsn.0);
                out.put_u64(txn.end_lsn.0);
            }
            Phase::Rollback => {
                out.put_slice(b"r\0");
                out.put_u64(prepared.end_lsn.0);
                out.put_u64(txn.end_lsn.0);
                out.put_i64(prepared.time.0);
            }
        }
        out.put_i64(txn.time.0);
        out.put_u32(txn.xid.0);
        self.string(&prepared.gid, out)
    }

    pub fn message(
        self,
        transactional: bool,
        lsn: Lsn,
        prefix: &[u8],
        content: &[u8],
        out: &mut Vec<u8>,
    ) -> Result {
        out.put_slice(&[b'M', transactional.into()]);
        out.put_u64(lsn.0);
        self.string(prefix, out)?;
        out.put_u32(content.len() as u32);
        out.put_slice(content);
        Ok(())
    }

    /// A Type message for each column whose type has no fixed OID, then the Relation message.
    pub fn describe(self, table: &Table, columns: &[&Column]) -> Result<Vec<Vec<u8>>> {
        let mut messages = Vec::new();
        for column in columns
            .iter()
            .filter(|column| column.type_oid >= Oid::FIRST_GENERATED)
        {
            let mut out = vec![b'Y'];
            out.put_u32(column.type_oid.0);
            self.qualified(&column.base_type.schema, &column.base_type.name, &mut out)?;
            messages.push(out);
        }
        let mut out = vec![b'R'];
        out.put_u32(table.oid.0);
        self.qualified(&table.schema, &table.name, &mut out)?;
        out.push(match table.effective_identity() {
            ReplicaIdentity::Default => b'd',
            ReplicaIdentity::Nothing => b'n',
            ReplicaIdentity::Full => b'f',
            ReplicaIdentity::Index => b'i',
        });
        out.put_u16(columns.len() as u16);
        for column in columns {
            out.push(
                (table.in_effective_identity_index(column)
                    || table.effective_identity() == ReplicaIdentity::Full)
                    .into(),
            );
            self.string(&column.name, &mut out)?;
            out.put_u32(column.type_oid.0);
            out.put_i32(column.type_modifier);
        }
        messages.push(out);
        Ok(messages)
    }

    /// TupleData with the values at `places` in a row of `table`.
    pub fn tuple(
        self,
        table: &Table,
        places: &[usize],
        row: &[Value],
        lsn: Lsn,
        out: &mut Vec<u8>,
    ) -> Result {
        let mut tuple = RowWriter::new(out, places.len());
        for &place in places {
            let column = &table.columns[place];
            match row[place] {
                Value::Opaque(_) => return Err(errors::unknown_type(table, column, lsn)),
                Value::Text(text) => match self.0.convert(text) {
                    Ok(text) => tuple.push(Value::Text(&text)),
                    Err(error) => return Err(errors::in_column(error.into(), table, column, lsn)),
                },
                absent => tuple.push(absent),
            }
        }
        Ok(())
    }

    fn preparation(self, txn: &Transaction, prepared: &Prepared, out: &mut Vec<u8>) -> Result {
        out.put_u64(prepared.lsn.0);
        out.put_u64(prepared.end_lsn.0);
        out.put_i64(prepared.time.0);
        out.put_u32(txn.xid.0);
        self.string(&prepared.gid, out)
    }

    fn qualified(self, schema: &[u8], name: &[u8], out: &mut Vec<u8>) -> Result {
        self.string(if schema == b"pg_catalog" { b"" } else { schema }, out)?;
        self.string(name, out)
    }

    fn string(self, text: &[u8], out: &mut Vec<u8>) -> Result {
        out.put_slice(&self.0.convert(text)?);
        out.push(0);
        Ok(())
    }
}

pub fn commit(txn: &Transaction, out: &mut Vec<u8>) {
    out.put_slice(b"C\0");
    out.put_u64(txn.lsn.0);
    out.put_u64(txn.end_lsn.0);
    out.put_i64(txn.time.0);
}

/// Insert, Update or Delete, with each row written by `tuple`.
#[inline(always)]
pub fn change<R>(
    target: &Table,
    operation: Operation<R>,
    out: &mut Vec<u8>,
    tuple: impl Fn(R, &mut Vec<u8>) -> Result,
) -> Result {
    let (tag, old, new) = match operation {
        Operation::Insert(new) => (b'I', None, Some(new)),
        Operation::Update(old, new) => (b'U', old, Some(new)),
        Operation::Delete(old) => (b'D', Some(old), None),
    };
    out.push(tag);
    out.extend_from_slice(&target.oid.0.to_be_bytes());
    if let Some(old) = old {
        out.push(if target.effective_identity() == ReplicaIdentity::Full {
            b'O'
        } else {
            b'K'
        });
        tuple(old, out)?;
    }
    if let Some(new) = new {
        out.push(b'N');
        tuple(new, out)?;
    }
    Ok(())
}

pub fn truncate(tables: &[Oid], flags: u8, out: &mut Vec<u8>) {
    out.push(b'T');
    out.put_u32(tables.len() as u32);
    out.push(flags);
    tables.iter().for_each(|table| out.put_u32(table.0));
}
