//! Writing a row's event, or the fault that takes its place.

use super::plans::TablePlan;
use super::render::{RAW_BYTEA_SIZES, ToastChunks, Unreadable, Wanted, keys_differ, render};
use crate::catalog::View;
use crate::change::{Key, ReplicaIdentity, print_raw_from};
use crate::datum::{Context, Malformed};
use crate::store::entry::{self, Draft, Old, RowEntry, Stamp};
use crate::wal::{LoggedTuple, OldTuple};

const NO_PAGE: Unreadable = Unreadable {
    column: None,
    cause: Malformed(
        "the row is on a page of which waltee has no image; full_page_writes must be on at the primary",
    ),
};

#[derive(Clone, Copy)]
pub enum OldSource<'a> {
    Absent,
    Logged(OldTuple<'a>),
    /// The tuple as read from its page, or `None` if that page is not kept.
    OnPage {
        tuple: Option<LoggedTuple<'a>>,
        key_only: bool,
    },
}

pub struct EventWriter<'a> {
    plan: &'a TablePlan,
    chunks: &'a ToastChunks,
    context: Context<'a>,
    stamp: Stamp,
}

impl<'a> EventWriter<'a> {
    #[inline]
    pub fn new(plan: &'a TablePlan, chunks: &'a ToastChunks, view: &'a View, stamp: Stamp) -> Self {
        let context = Context {
            major: view.major(),
            names: view,
        };
        Self {
            plan,
            chunks,
            context,
            stamp,
        }
    }

    #[inline]
    pub fn insert(&self, new: Option<LoggedTuple>, out: &mut Vec<u8>) {
        self.write(RowEntry::Insert, out, |out| {
            self.render(new, Wanted::All, out)
        });
    }

    #[inline]
    pub fn update(&self, old: OldSource, new: Option<LoggedTuple>, out: &mut Vec<u8>) {
        // `ExtractReplicaIdentity` gives an old key only if it changes, or is out of line.
        let old = match (old, new) {
            (
                OldSource::OnPage {
                    tuple: Some(old),
                    key_only: true,
                },
                Some(new),
            ) if !keys_differ(old, new, self.plan) => OldSource::Absent,
            _ => old,
        };
        self.write(RowEntry::Update(old.kind()), out, |out| {
            self.render_old(old, out)?;
            self.render(new, Wanted::All, out)
        });
    }

    #[inline]
    pub fn delete(&self, old: OldSource, out: &mut Vec<u8>) {
        self.write(RowEntry::Delete(old.kind()), out, |out| {
            // In an update such a value is unchanged. Here its chunks are missing at the primary.
            if let OldSource::OnPage {
                tuple: Some(tuple),
                key_only,
            } = old
                && tuple.has_external()
                && !self.chunks.has_unreadable_chunk()
                && let column @ Some(_) = self.chunks.first_incomplete(tuple, self.plan, key_only)
            {
                let cause = Malformed("the deleted row's value lacks TOAST chunks at the primary");
                return Err(Unreadable { column, cause });
            }
            self.render_old(old, out)
        });
    }

    #[inline]
    fn write(
        &self,
        change: RowEntry,
        out: &mut Vec<u8>,
        rows: impl FnOnce(&mut Vec<u8>) -> Result<(), Unreadable>,
    ) {
        let mut draft = Draft::row(out, self.stamp, self.plan.definition.id, change);
        let start = draft.buffer().len();
        let written = rows(draft.buffer());
        if written.is_ok() && draft.buffer().len() - start > RAW_BYTEA_SIZES.end {
            print_raw_from(
                start,
                self.plan.relation.table.columns.len(),
                draft.buffer(),
            );
        }
        let unreadable = match written {
            Ok(()) if !draft.is_too_large() => return draft.finish(),
            Ok(()) => Unreadable {
                column: None,
                cause: Malformed("the row's text exceeds 2 GiB"),
            },
            Err(unreadable) => unreadable,
        };
        draft.abandon();
        self.write_fault(&unreadable, out);
    }

    #[inline]
    fn render_old(&self, old: OldSource, out: &mut Vec<u8>) -> Result<(), Unreadable> {
        match old {
            OldSource::Absent => Ok(()),
            OldSource::Logged(old) => self.render(Some(old.tuple), Wanted::All, out),
            OldSource::OnPage {
                tuple: Some(tuple), ..
            } if tuple.has_external() && self.chunks.has_unreadable_chunk() => Err(NO_PAGE),
            OldSource::OnPage {
                tuple,
                key_only: true,
            } => self.render(tuple, Wanted::Identity, out),
            OldSource::OnPage { tuple, .. } => self.render(tuple, Wanted::All, out),
        }
    }

    #[inline]
    fn render(
        &self,
        tuple: Option<LoggedTuple>,
        columns: Wanted,
        out: &mut Vec<u8>,
    ) -> Result<(), Unreadable> {
        render(
            tuple.ok_or(NO_PAGE)?,
            self.plan,
            columns,
            self.chunks,
            &self.context,
            out,
        )
    }

    #[cold]
    fn write_fault(&self, Unreadable { column, cause }: &Unreadable, out: &mut Vec<u8>) {
        let cause = match column.and_then(|index| self.plan.relation.table.columns.get(index)) {
            Some(column) => format!("in column {}, {cause}", column.name),
            None => cause.to_string(),
        };
        entry::write_fault(out, self.stamp, Some(self.plan.definition.id), &cause);
    }
}

impl<'a> OldSource<'a> {
    /// Takes the old row from its page where the record has less than the table's effective
    /// identity calls for: under `old_rows`, and below `wal_level=logical`.
    #[inline]
    pub fn choose(
        logged: Option<OldTuple<'a>>,
        tuple: Option<LoggedTuple<'a>>,
        plan: &TablePlan,
        logical: bool,
    ) -> Self {
        let table = &plan.relation.table;
        let on_page = |key_only| Self::OnPage { tuple, key_only };
        match logged {
            Some(whole) if !whole.key_only => Self::Logged(whole),
            _ if table.effective_identity() == ReplicaIdentity::Full => on_page(false),
            _ if !logical && table.key() == Some(Key::IdentityIndex) => on_page(true),
            _ => logged.map_or(Self::Absent, Self::Logged),
        }
    }

    #[inline]
    fn kind(self) -> Old {
        match self {
            Self::Absent => Old::Absent,
            Self::Logged(OldTuple { key_only: true, .. }) | Self::OnPage { key_only: true, .. } => {
                Old::Key
            }
            Self::Logged(_) | Self::OnPage { .. } => Old::Whole,
        }
    }
}
