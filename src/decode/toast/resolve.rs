//! Giving a row the values that it has out of line.

use super::{FillState, ToastStore, covers};
use crate::catalog::{ExternalValue, View};
use crate::decode::pages::PageRows;
use crate::decode::render::ToastChunks;
use crate::decode::{DecodeError, Decoder};
use crate::names::spell;
use crate::store::{Spill, ValueReader, ValueReference};
use crate::wal::{HeapOp, HeapRecord, Lsn, Oid, RelFile, Xid};

impl ToastStore {
    /// Adds to `chunks` what the store has for a record's tuples, and returns whether no value is
    /// lacking then. A type that readers cannot print gets its bytes, and any other a reference.
    #[inline(never)]
    pub(in crate::decode) fn resolve(
        &mut self,
        (record, rows): (&HeapRecord, PageRows),
        xid: Xid,
        view: View,
        dir: &Spill,
        chunks: &mut ToastChunks,
    ) -> Result<bool, DecodeError> {
        let tuples = rows.new_tuples(record).chain([rows.old]).flatten();
        let mut is_whole = true;
        for ExternalValue { pointer, type_oid } in
            tuples.flat_map(|it| view.external_values(record.file, it))
        {
            let (id, toast) = (pointer.va_valueid, pointer.va_toastrelid);
            let file = view.toast_file(record.file.db_oid, toast);
            let place = file.and_then(|file| self.tables.get(&file)?.get(id));
            let place = place.filter(|it| it.size as usize == pointer.stored_size());
            if let Some(place) = place
                && let Some(output) = view.output_function(type_oid)
            {
                let compressed = pointer.is_compressed();
                let reference = ValueReference {
                    place,
                    compressed,
                    output,
                };
                chunks.references.insert(id, reference.encode());
                (self.open.entry(xid).or_default().referred).insert(place.file);
            } else if chunks.is_whole(pointer) {
                // It came with the row.
            } else if let Some((file, place)) = file.zip(place)
                && let Some(joined) =
                    self.read(&mut ValueReader::new(dir.clone()), (file, id), place)?
            {
                chunks.values.insert(id, joined.to_vec());
            } else {
                is_whole = false;
                // A delete's chunks follow it in the WAL.
                if matches!(record.op, HeapOp::Update { .. }) && covers(&self.scope, view, toast) {
                    self.miss(file, toast, xid, view)?;
                }
            }
        }
        Ok(is_whole)
    }

    fn miss(
        &mut self,
        file: Option<RelFile>,
        toast: Oid,
        xid: Xid,
        view: View,
    ) -> Result<(), DecodeError> {
        let was_filled = file.is_none_or(|file| {
            let table = self.tables.entry(file).or_default();
            table.want_filled();
            table.fill == FillState::Done
        });
        if !was_filled && self.awaits_fill {
            return Err(DecodeError::Unfilled);
        }
        let owner = view.toast_owner(toast).and_then(|it| it.into_iter().next());
        let name = owner.map_or(format!("with TOAST table {toast}"), |it| {
            spell(&[&it.0, &it.1])
        });
        let database = view.database().map(|it| it.name).unwrap_or_default();
        let name = format!("{name} in database \"{database}\"");
        (self.open.entry(xid).or_default().misses).insert(name, was_filled);
        Ok(())
    }
}

impl Decoder {
    /// Sets whether decoding stops with [`DecodeError::Unfilled`], or goes on without a value.
    pub fn await_fills(&mut self, waits: bool) {
        self.core.state.toast.awaits_fill = waits;
    }

    /// Sets whether the store leaves out the values that come from now on.
    pub fn set_toast_full(&mut self, is_full: bool) {
        self.core.state.toast.is_full = is_full;
    }

    pub fn forget_misses_before(&mut self, position: Lsn) {
        (self.core.state.toast.misses).retain(|_, miss| miss.last >= position);
    }
}
