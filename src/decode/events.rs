//! Writing a row's event, or the fault that takes its place.

use serde::{Deserialize, Serialize};

use super::plans::TablePlan;
use super::render::{Chunks, Columns, PACKED_SIZES, Unreadable, keys_differ, render};
use crate::catalog::View;
use crate::change::expand_from;
use crate::datum::{Context, Malformed};
use crate::store::entry::{self, Draft, Old, RowChange, Stamp};
use crate::wal::{LoggedTuple, OldTuple, RelFile};

const NO_PAGE: Unreadable = Unreadable {
    column: None,
    cause: Malformed(
        "the row is on a page of which waltee has no image; full_page_writes must be on at the primary",
    ),
};

#[derive(Clone, Copy)]
pub enum OldRow<'a> {
    Absent,
    Logged(OldTuple<'a>),
    /// `tuple` is whole, and `None` if the mirror lacks its page.
    Mirrored {
        tuple: Option<LoggedTuple<'a>>,
        key_only: bool,
    },
}

/// A delete whose row is known from the mirror, and has values out of line.
#[derive(Serialize, Deserialize)]
pub struct Deletion {
    pub file: RelFile,
    pub stamp: Stamp,
    header: [u8; 5],
    #[serde(with = "serde_bytes")]
    body: Vec<u8>,
    key_only: bool,
}

impl Deletion {
    pub fn new(file: RelFile, stamp: Stamp, tuple: LoggedTuple, key_only: bool) -> Self {
        Self {
            file,
            stamp,
            header: *tuple.header,
            body: tuple.body.to_vec(),
            key_only,
        }
    }
}

pub struct EventWriter<'a> {
    plan: &'a TablePlan,
    chunks: &'a Chunks,
    context: Context<'a>,
    stamp: Stamp,
}

impl<'a> EventWriter<'a> {
    #[inline]
    pub fn new(plan: &'a TablePlan, chunks: &'a Chunks, view: &'a View, stamp: Stamp) -> Self {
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
        self.write(RowChange::Insert, out, |out| {
            self.render(new, Columns::All, out)
        });
    }

    #[inline]
    pub fn update(&self, old: OldRow, new: Option<LoggedTuple>, out: &mut Vec<u8>) {
        // PostgreSQL logs an old key only if it changes, or is out of line.
        let old = match (old, new) {
            (
                OldRow::Mirrored {
                    tuple: Some(old),
                    key_only: true,
                },
                Some(new),
            ) if !keys_differ(old, new, self.plan) => OldRow::Absent,
            _ => old,
        };
        self.write(RowChange::Update(old.kind()), out, |out| {
            self.render_old(old, out)?;
            self.render(new, Columns::All, out)
        });
    }

    #[inline]
    pub fn delete(&self, old: OldRow, out: &mut Vec<u8>) {
        self.write(RowChange::Delete(old.kind()), out, |out| {
            self.render_old(old, out)
        });
    }

    /// Writes the delete unless chunks of its values are still to come, and tells which.
    pub fn try_delete(&self, deletion: &Deletion, out: &mut Vec<u8>) -> bool {
        let tuple = LoggedTuple {
            header: &deletion.header,
            body: &deletion.body,
        };
        let is_ready = !self.chunks.awaits_more_of(tuple, self.plan);
        if is_ready {
            self.delete(
                OldRow::Mirrored {
                    tuple: Some(tuple),
                    key_only: deletion.key_only,
                },
                out,
            );
        }
        is_ready
    }

    #[inline]
    fn write(
        &self,
        change: RowChange,
        out: &mut Vec<u8>,
        rows: impl FnOnce(&mut Vec<u8>) -> Result<(), Unreadable>,
    ) {
        let mut draft = Draft::row(out, self.stamp, self.plan.definition.id, change);
        let start = draft.buffer().len();
        let written = rows(draft.buffer());
        if written.is_ok() && draft.buffer().len() - start > PACKED_SIZES.end {
            expand_from(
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
    fn render_old(&self, old: OldRow, out: &mut Vec<u8>) -> Result<(), Unreadable> {
        match old {
            OldRow::Absent => Ok(()),
            OldRow::Logged(old) => self.render(Some(old.tuple), Columns::All, out),
            OldRow::Mirrored {
                tuple: Some(tuple), ..
            } if tuple.has_external() && self.chunks.has_lost_one() => Err(NO_PAGE),
            OldRow::Mirrored {
                tuple,
                key_only: true,
            } => self.render(tuple, Columns::Identity, out),
            OldRow::Mirrored { tuple, .. } => self.render(tuple, Columns::All, out),
        }
    }

    #[inline]
    fn render(
        &self,
        tuple: Option<LoggedTuple>,
        columns: Columns,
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

impl OldRow<'_> {
    #[inline]
    fn kind(self) -> Old {
        match self {
            Self::Absent => Old::Absent,
            Self::Logged(OldTuple { key_only: true, .. })
            | Self::Mirrored { key_only: true, .. } => Old::Key,
            Self::Logged(_) | Self::Mirrored { .. } => Old::Whole,
        }
    }
}
