//! The layout of each message, as in "Logical Replication Message Formats" of PostgreSQL's manual.

use bytes::BufMut;

use crate::change::{
    Actions, Column, ReplicaIdentity, RowWriter, Table, Transaction, Value, WithResidue,
};
use crate::datum::{BinaryForm, Conversion, SendError};
use crate::format::errors::{self, Result};
use crate::format::plugin::TxnEnd;
use crate::wal::{Lsn, Oid};

/// The rows of an Insert, Update or Delete message.
#[derive(Clone, Copy)]
pub enum Tuples<R> {
    Insert(R),
    Update(Option<R>, R),
    Delete(R),
}

impl<R> Tuples<R> {
    pub fn is_among(&self, actions: Actions) -> bool {
        match self {
            Self::Insert(_) => actions.insert,
            Self::Update(..) => actions.update,
            Self::Delete(_) => actions.delete,
        }
    }

    #[inline(always)]
    pub fn try_map<S>(self, f: impl Fn(R) -> Option<S>) -> Option<Tuples<S>> {
        Some(match self {
            Self::Insert(new) => Tuples::Insert(f(new)?),
            Self::Update(None, new) => Tuples::Update(None, f(new)?),
            Self::Update(Some(old), new) => Tuples::Update(Some(f(old)?), f(new)?),
            Self::Delete(old) => Tuples::Delete(f(old)?),
        })
    }
}

/// Writes the messages that hold text, in the client's encoding.
#[derive(Clone, Copy)]
pub struct MessageWriter(pub Conversion);

impl MessageWriter {
    pub fn begin(self, txn: &Transaction, end: TxnEnd, out: &mut Vec<u8>) -> Result {
        if end.prepared().is_some() {
            out.push(b'b');
            return self.end_fields(txn, end, out);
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

    #[inline]
    pub fn end(self, txn: &Transaction, end: TxnEnd, out: &mut Vec<u8>) -> Result {
        out.put_slice(match end {
            TxnEnd::Commit => b"C\0",
            TxnEnd::Prepare(_) => b"P\0",
            TxnEnd::CommitPrepared(_) => b"K\0",
            TxnEnd::RollbackPrepared(_) => b"r\0",
        });
        self.end_fields(txn, end, out)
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

    /// Returns a Type message for each column whose type has no fixed OID, then the Relation message.
    pub fn describe(self, table: &Table, columns: &[&Column]) -> Result<Vec<Vec<u8>>> {
        let mut messages = Vec::new();
        for column in (columns.iter()).filter(|it| it.type_oid >= Oid::FIRST_GENERATED) {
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
        let whole = table.effective_identity() == ReplicaIdentity::Full;
        for column in columns {
            out.push((whole || column.in_identity_index).into());
            self.string(&column.name, &mut out)?;
            out.put_u32(column.type_oid.0);
            out.put_i32(column.type_modifier);
        }
        messages.push(out);
        Ok(messages)
    }

    /// Writes TupleData with the values of `columns` in a row of `table`.
    pub fn tuple(
        self,
        table: &Table,
        columns: &[(usize, Option<BinaryForm>)],
        row: &[WithResidue],
        lsn: Lsn,
        out: &mut Vec<u8>,
    ) -> Result {
        let mut tuple = RowWriter::new(out, columns.len());
        for (index, form) in columns {
            let (column, (value, residue)) = (&table.columns[*index], row[*index]);
            let failed = |error: SendError| errors::in_column(error.into(), table, column, lsn);
            match (value, form) {
                (Value::Opaque(_), _) => return Err(errors::unknown_type(table, column, lsn)),
                (Value::Text(text), Some(form)) => {
                    (tuple.send(|out| form.send(text, residue, self.0, out))).map_err(failed)?;
                }
                (Value::Text(text), None) => {
                    let text = self.0.convert(text).map_err(|it| failed(it.into()))?;
                    tuple.push(Value::Text(&text));
                }
                (absent, _) => tuple.push(absent),
            }
        }
        Ok(())
    }

    #[inline]
    fn end_fields(self, txn: &Transaction, end: TxnEnd, out: &mut Vec<u8>) -> Result {
        let (lsn, end_lsn, time) = end.record(txn);
        if let TxnEnd::RollbackPrepared(prepared) = end {
            out.put_u64(prepared.end_lsn.0);
            out.put_u64(end_lsn.0);
            out.put_i64(prepared.time.0);
        } else {
            out.put_u64(lsn.0);
            out.put_u64(end_lsn.0);
        }
        out.put_i64(time.0);
        end.prepared().map_or(Ok(()), |prepared| {
            out.put_u32(txn.xid.0);
            self.string(&prepared.gid, out)
        })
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

/// Writes Insert, Update or Delete, with each row written by `tuple`.
#[inline(always)]
pub fn change<R>(
    target: &Table,
    rows: Tuples<R>,
    out: &mut Vec<u8>,
    tuple: impl Fn(R, &mut Vec<u8>) -> Result,
) -> Result {
    let (tag, old, new) = match rows {
        Tuples::Insert(new) => (b'I', None, Some(new)),
        Tuples::Update(old, new) => (b'U', old, Some(new)),
        Tuples::Delete(old) => (b'D', Some(old), None),
    };
    out.push(tag);
    out.extend_from_slice(&target.oid.0.to_be_bytes());
    if let Some(old) = old {
        let whole = target.effective_identity() == ReplicaIdentity::Full;
        out.push(if whole { b'O' } else { b'K' });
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
