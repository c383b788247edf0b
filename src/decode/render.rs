//! A logged tuple to a row of text.

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::plans::TablePlan;
use crate::catalog::Attribute;
use crate::change::{RowWriter, Value};
use crate::datum::{Context, Fields, HeapTuple, Layout, Malformed, Stored, Type};
use crate::wal::{LoggedTuple, Oid};

/// Out-of-line values, each joined from its chunks. They are written just before their row.
#[derive(Default, Serialize, Deserialize)]
pub struct Chunks(FxHashMap<Oid, ByteBuf>);

impl Chunks {
    /// Takes a row of a TOAST table. A chunk that is lost or malformed leaves its value short,
    /// which is noticed when the value is used.
    pub fn add(&mut self, logged: LoggedTuple) -> Option<()> {
        let mut fields = HeapTuple::from_parts(logged.header, logged.body)
            .ok()?
            .fields();
        let mut plain = |length| match fields.read(Layout::new(length, b'i')) {
            Ok(Some(Stored::Plain(bytes))) => Some(bytes),
            _ => None,
        };
        let value = Oid(u32::from_le_bytes(plain(4)?.try_into().ok()?));
        let joined = self.0.entry(value).or_default();
        if plain(4)? == [0; 4] {
            joined.clear();
        }
        joined.extend_from_slice(plain(-1)?);
        Some(())
    }

    #[inline]
    pub fn clear(&mut self) {
        if !self.0.is_empty() {
            self.0 = FxHashMap::default();
        }
    }

    pub fn size(&self) -> usize {
        self.0.values().map(|value| value.len()).sum()
    }
}

/// Why a row could not be rendered, and the index of the column at fault, if one is.
pub struct Unreadable {
    pub column: Option<usize>,
    pub cause: Malformed,
}

/// Appends the row in `logged` to `out`.
#[inline]
pub fn render(
    logged: LoggedTuple,
    plan: &TablePlan,
    chunks: &Chunks,
    context: &Context,
    out: &mut Vec<u8>,
) -> Result<(), Unreadable> {
    let whole = |cause| Unreadable {
        column: None,
        cause,
    };
    let attributes = &plan.relation.attributes;
    let tuple = HeapTuple::from_parts(logged.header, logged.body).map_err(whole)?;
    if tuple.count() > attributes.len() {
        return Err(whole(Malformed("the row has more columns than its table")));
    }
    let mut fields = tuple.fields();
    let mut row = RowWriter::new(out, plan.relation.table.columns.len());
    let mut column = 0;
    for attribute in attributes {
        match attribute {
            Attribute::Dropped(layout) => drop(fields.read(*layout).map_err(whole)?),
            Attribute::Live {
                layout,
                ty,
                missing,
            } => {
                next_value(&mut fields, *layout, missing.as_deref())
                    .and_then(|stored| write(stored, ty.as_ref(), chunks, context, &mut row))
                    .map_err(|cause| Unreadable {
                        column: Some(column),
                        cause,
                    })?;
                column += 1;
            }
        }
    }
    Ok(())
}

#[inline]
fn next_value<'a>(
    fields: &mut Fields<'a>,
    layout: Layout,
    missing: Option<&'a [u8]>,
) -> Result<Option<Stored<'a>>, Malformed> {
    match fields.exhausted() {
        true => Ok(missing.map(Stored::Plain)),
        false => fields.read(layout),
    }
}

#[inline]
fn write(
    stored: Option<Stored>,
    ty: Option<&Type>,
    chunks: &Chunks,
    context: &Context,
    row: &mut RowWriter,
) -> Result<(), Malformed> {
    let unpacked;
    let bytes = match stored {
        Some(Stored::Plain(bytes)) => bytes,
        Some(Stored::External(pointer)) => {
            let Some(joined) = chunks.0.get(&pointer.value) else {
                row.push(Value::Unchanged);
                return Ok(());
            };
            unpacked = pointer.join(joined)?.unpack()?;
            &unpacked
        }
        Some(compressed) => {
            unpacked = compressed.unpack()?;
            &unpacked
        }
        None => {
            row.push(Value::Null);
            return Ok(());
        }
    };
    match ty {
        Some(ty) => row.print(|out| ty.print(bytes, context, out))?,
        None => row.push(Value::Opaque(bytes)),
    }
    Ok(())
}
