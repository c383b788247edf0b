//! Giving a row the values that it has out of line.

use super::{FillState, Miss, ToastStore, covers};
use crate::catalog::{ExternalValue, View};
use crate::decode::pages::PageRows;
use crate::decode::render::ToastChunks;
use crate::decode::{DecodeError, Decoder};
use crate::names::spell;
use crate::store::{Spill, ValueReader, ValueReference};
use crate::wal::{HeapOp, HeapRecord, Lsn, Oid, RelFile};

impl ToastStore {
    /// Adds to `chunks` what the store has for a record's tuples, and returns whether no value is
    /// lacking then. A type that readers cannot print gets its bytes, and any other a reference.
    #[inline(never)]
    pub(in crate::decode) fn resolve(
        &mut self,
        (record, rows): (&HeapRecord, PageRows),
        lsn: Lsn,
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
            match (place, place.and_then(|_| view.output_function(type_oid))) {
                (Some(place), Some(output)) => {
                    let compressed = pointer.is_compressed();
                    let reference = ValueReference {
                        place,
                        compressed,
                        output,
                    };
                    chunks.references.insert(id, reference.encode());
                }
                _ if chunks.is_whole(pointer) => {}
                (Some(place), None) => {
                    let joined = ValueReader::new(dir.clone()).read(place)?.to_vec();
                    chunks.values.insert(id, joined);
                }
                (None, _) => {
                    is_whole = false;
                    // A delete's chunks follow it in the WAL.
                    if matches!(record.op, HeapOp::Update { .. })
                        && covers(&self.scope, view, toast)
                    {
                        self.miss(file, toast, lsn, view)?;
                    }
                }
            }
        }
        Ok(is_whole)
    }

    fn miss(
        &mut self,
        file: Option<RelFile>,
        toast: Oid,
        lsn: Lsn,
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
        let miss = Miss {
            first: lsn,
            last: lsn,
            was_filled,
        };
        let name = format!("{name} in database \"{database}\"");
        self.misses.entry(name).or_insert(miss).last = lsn;
        Ok(())
    }
}

impl Decoder {
    /// Sets whether decoding stops with [`DecodeError::Unfilled`], or goes on without a value.
    pub fn await_fills(&mut self, waits: bool) {
        self.core.state.toast.awaits_fill = waits;
    }

    pub fn forget_misses_before(&mut self, position: Lsn) {
        (self.core.state.toast.misses).retain(|_, miss| miss.last >= position);
    }
}
