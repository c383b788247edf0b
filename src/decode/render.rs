//! A logged tuple to a row of text.

use std::ops::Range;

use rustc_hash::FxHashMap;

use super::chunk::Chunk;
use super::plans::TablePlan;
use crate::catalog::Attribute;
use crate::change::{RowWriter, Value};
use crate::datum::{
    Context, Datum, Fields, HeapTuple, Malformed, Scalar, Shape, ToastPointer, Type, TypeLayout,
};
use crate::wal::{LoggedTuple, Oid};

/// A `bytea` of such a size is stored raw and turned to hex by readers, which halves what is
/// written. That costs each reader a second copy of the event: too much work for a smaller
/// value, and too much memory for a larger event.
pub const RAW_BYTEA_SIZES: Range<usize> = 1 << 10..16 << 20;

/// Out-of-line values, each joined from its chunks. They are written just before their row.
#[derive(Clone, Default)]
pub struct ToastChunks {
    pub(super) values: FxHashMap<Oid, Vec<u8>>,
    /// What stands for those that the TOAST store has, whether or not their chunks are here.
    pub(super) references: FxHashMap<Oid, Vec<u8>>,
    /// Whether a chunk could not be read. Any of the values may then be incomplete.
    pub(super) lost: bool,
}

impl ToastChunks {
    /// Takes a row of a TOAST table, or `None` for one that is not known.
    pub fn add(&mut self, chunk: Option<LoggedTuple>) {
        self.lost |= chunk.and_then(|chunk| self.append(chunk)).is_none();
    }

    #[inline]
    pub fn has_unreadable_chunk(&self) -> bool {
        self.lost
    }

    pub fn is_whole(&self, pointer: ToastPointer) -> bool {
        let value = self.values.get(&pointer.va_valueid);
        value.is_some_and(|it| it.len() >= pointer.stored_size())
            || self.references.contains_key(&pointer.va_valueid)
    }

    /// Returns the index of a column, of the key or else of all, whose value lacks chunks.
    pub fn first_incomplete(
        &self,
        tuple: LoggedTuple,
        plan: &TablePlan,
        key_only: bool,
    ) -> Option<usize> {
        let mut values = live_values(tuple, plan).zip(&plan.relation.table.columns);
        values.position(|(value, column)| {
            matches!(value, Some(Datum::External(pointer)) if !self.is_whole(pointer))
                && (column.in_identity_index || !key_only)
        })
    }

    /// Returns a copy with only the values that `pointers` name.
    pub fn only(&self, pointers: impl Iterator<Item = ToastPointer>) -> Self {
        let mut only = Self {
            lost: self.lost,
            ..Self::default()
        };
        for id in pointers.map(|it| it.va_valueid) {
            match (self.references.get(&id), self.values.get(&id)) {
                (Some(reference), _) => only.references.insert(id, reference.clone()),
                (None, Some(joined)) => only.values.insert(id, joined.clone()),
                (None, None) => None,
            };
        }
        only
    }

    #[inline]
    pub fn clear(&mut self) {
        if self.lost || !self.values.is_empty() || !self.references.is_empty() {
            *self = Self::default();
        }
    }

    pub fn size(&self) -> usize {
        self.values.values().map(|value| value.len()).sum()
    }

    fn append(&mut self, chunk: LoggedTuple) -> Option<()> {
        let chunk = Chunk::of_toast(chunk)?;
        let joined = self.values.entry(chunk.id).or_default();
        if chunk.seq == 0 {
            joined.clear();
        }
        joined.extend_from_slice(chunk.data);
        Some(())
    }
}

/// The columns to render. The others read as NULL.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Wanted {
    All,
    Identity,
}

/// Whether an update changes the replica identity, or has some of it out of line.
pub fn keys_differ(old: LoggedTuple, new: LoggedTuple, plan: &TablePlan) -> bool {
    let pairs = live_values(old, plan).zip(live_values(new, plan));
    let mut keys = pairs
        .zip(&plan.relation.table.columns)
        .filter(|(_, column)| column.in_identity_index);
    keys.any(|((old, new), _)| old != new || matches!(old, Some(Datum::External(_))))
}

/// Returns each column's stored value. It ends early at a malformed one, which [`render`] reports.
fn live_values<'a>(
    tuple: LoggedTuple<'a>,
    plan: &'a TablePlan,
) -> impl Iterator<Item = Option<Datum<'a>>> {
    let mut fields = HeapTuple::from_parts(*tuple.header, tuple.body)
        .map(HeapTuple::fields)
        .ok();
    let read = move |attribute: &'a Attribute| match attribute {
        Attribute::Dropped(layout) => fields.as_mut()?.read(*layout).ok().map(|_| None),
        Attribute::Live {
            layout, missing, ..
        } => next_value(fields.as_mut()?, *layout, missing.as_deref())
            .ok()
            .map(Some),
    };
    plan.relation.attributes.iter().map_while(read).flatten()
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
    columns: Wanted,
    chunks: &ToastChunks,
    context: &Context,
    out: &mut Vec<u8>,
) -> Result<(), Unreadable> {
    let in_row = |cause| Unreadable {
        column: None,
        cause,
    };
    let attributes = &plan.relation.attributes;
    let tuple = HeapTuple::from_parts(*logged.header, logged.body).map_err(in_row)?;
    if tuple.natts() > attributes.len() {
        return Err(in_row(Malformed("the row has more columns than its table")));
    }
    let mut fields = tuple.fields();
    let mut row = RowWriter::new(out, plan.relation.table.columns.len());
    let mut column = 0;
    for attribute in attributes {
        match attribute {
            Attribute::Dropped(layout) => drop(fields.read(*layout).map_err(in_row)?),
            Attribute::Live {
                layout,
                ty,
                missing,
            } => {
                let is_wanted =
                    columns == Wanted::All || plan.relation.table.columns[column].in_identity_index;
                next_value(&mut fields, *layout, missing.as_deref())
                    .and_then(|stored| {
                        write(
                            stored.filter(|_| is_wanted),
                            ty.as_ref(),
                            chunks,
                            context,
                            &mut row,
                        )
                    })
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
    layout: TypeLayout,
    missing: Option<&'a [u8]>,
) -> Result<Option<Datum<'a>>, Malformed> {
    match fields.exhausted() {
        true => Ok(missing.map(Datum::Plain)),
        false => fields.read(layout),
    }
}

#[inline]
fn write(
    stored: Option<Datum>,
    ty: Option<&Type>,
    chunks: &ToastChunks,
    context: &Context,
    row: &mut RowWriter,
) -> Result<(), Malformed> {
    let unpacked;
    let bytes = match stored {
        Some(Datum::Plain(bytes)) => bytes,
        Some(Datum::External(pointer)) => {
            if let Some(reference) = chunks.references.get(&pointer.va_valueid) {
                row.push_reference(reference);
                return Ok(());
            }
            let Some(joined) = chunks.values.get(&pointer.va_valueid) else {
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
        Some(Type {
            shape: Shape::Scalar(Scalar::Bytea),
            ..
        }) if RAW_BYTEA_SIZES.contains(&bytes.len()) => row.push_raw_bytea(bytes),
        Some(ty) => row.print_with_residue(|out, residue| {
            ty.print_with_residue(bytes, context, out, residue)
        })?,
        None => row.push(Value::Opaque(bytes)),
    }
    Ok(())
}
