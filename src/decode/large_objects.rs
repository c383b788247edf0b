//! Large objects, from the rows of `pg_largeobject` and `pg_largeobject_metadata`.
//!
//! Both are logged like any catalog, so their rows are read from their pages. Each change to a row
//! is deferred, and the commit turns those that count into events. As `inv_api.c` has it:
//!
//! - a write inserts pages, and updates pages without shortening them;
//! - a truncation updates or inserts the new last page, and then deletes the later ones. If it has
//!   to insert that page, it deletes the first of those beforehand;
//! - an unlinking deletes the metadata, and then the pages.

use super::chunk::Chunk;
use super::pages::PageRows;
use crate::catalog::View;
use crate::change::{Kept, LOBLKSIZE, LargeObjectEvent};
use crate::datum::{Datum, HeapTuple, TypeLayout};
use crate::store::entry::{self, Stamp};
use crate::wal::{HeapOp, HeapRecord, LoggedTuple, Oid};

/// One event takes consecutive pages up to this size.
const LONGEST_WRITE: usize = 64 << 10;

const NO_PAGE: &str = "a large object was changed on a page of which waltee has no image; full_page_writes must be on at the primary";
const BY_HAND: &str =
    "a row of pg_largeobject was deleted by hand, and not by lo_truncate or lo_unlink";

/// What one record does to a large object.
pub enum LargeObjectEdit {
    /// It makes an event by itself.
    Event(LargeObjectEvent),
    PutPage {
        oid: Oid,
        pageno: u32,
        /// The length of the page that it updates.
        before: Option<u32>,
        data: Vec<u8>,
        kept: Kept,
    },
    DeletePage {
        oid: Oid,
        pageno: u32,
    },
}

impl LargeObjectEdit {
    /// Reads a record on `pg_largeobject`.
    pub fn of_page(record: &HeapRecord, rows: PageRows) -> Self {
        let edit = || {
            let old = || Chunk::parse(rows.old?);
            let before = match record.op {
                HeapOp::Insert { .. } => None,
                HeapOp::Update { .. } => Some(old()?.data.unpack().ok()?),
                HeapOp::Delete { .. } => {
                    let (oid, pageno) = old().map(|it| (it.id, it.seq))?;
                    return Some(Self::DeletePage { oid, pageno });
                }
                _ => return None,
            };
            let new = Chunk::parse(rows.new_tuple(record)?)?;
            let data = new.data.unpack().ok()?;
            Some(Self::PutPage {
                oid: new.id,
                pageno: new.seq,
                kept: Kept::between(before.as_deref().unwrap_or_default(), &data),
                before: before.map(|it| it.len() as u32),
                data: data.into(),
            })
        };
        edit().unwrap_or_else(|| Self::Event(fault(NO_PAGE)))
    }

    /// Reads a record on `pg_largeobject_metadata`. An update changes only the owner or the grants.
    pub fn of_metadata(record: &HeapRecord, rows: PageRows, view: View) -> Option<Self> {
        let event = match record.op {
            HeapOp::Update { .. } => return None,
            HeapOp::Delete { .. } => {
                (rows.old.and_then(oid_and_owner)).map(|(oid, _)| LargeObjectEvent::Unlink { oid })
            }
            _ => (rows.new_tuple(record).and_then(oid_and_owner)).and_then(|(oid, lomowner)| {
                let owner = view.role_name(lomowner)?;
                Some(LargeObjectEvent::Create { oid, owner })
            }),
        };
        Some(Self::Event(event.unwrap_or_else(|| fault(NO_PAGE))))
    }
}

fn oid_and_owner(tuple: LoggedTuple) -> Option<(Oid, Oid)> {
    let mut fields = HeapTuple::from_parts(*tuple.header, tuple.body)
        .ok()?
        .fields();
    let mut oid = || match fields.read(TypeLayout::INT4) {
        Ok(Some(Datum::Plain(bytes))) => Some(Oid(u32::from_le_bytes(bytes.try_into().ok()?))),
        _ => None,
    };
    oid().zip(oid())
}

fn fault(cause: &str) -> LargeObjectEvent {
    let cause = cause.into();
    LargeObjectEvent::Fault { cause }
}

/// Turns one transaction's edits into events.
#[derive(Default)]
pub struct LargeObjectEvents {
    /// A write that may get more pages.
    write: Option<(Stamp, LargeObjectEvent)>,
    /// The object of the last edit that was no deletion of a page, and how that left it.
    last: Option<(Oid, Extent)>,
    /// A deleted page, of which the next edit tells whether it ends a truncation or begins one.
    deleted: Option<(Stamp, Oid, u32)>,
}

#[derive(Clone, Copy)]
enum Extent {
    /// A page was put that ends here.
    Written(u64),
    /// An event has said that the object ends here.
    Truncated(u64),
    Unlinked,
}

impl LargeObjectEvents {
    pub fn push(&mut self, stamp: Stamp, edit: LargeObjectEdit, out: &mut Vec<u8>) {
        match edit {
            LargeObjectEdit::Event(event) => {
                self.finish(out);
                if let LargeObjectEvent::Unlink { oid } = event {
                    self.last = Some((oid, Extent::Unlinked));
                }
                entry::write_large_object_event(out, stamp, &event);
            }
            LargeObjectEdit::PutPage {
                oid,
                pageno,
                before,
                data,
                kept,
            } => {
                let (offset, length) = (start_of(pageno), data.len());
                let truncates = match before {
                    Some(before) => length < before as usize || length == 0,
                    None => self.take_leading_deletion(oid, offset, &data) || length == 0,
                };
                self.end_truncation(out);
                let end = offset + length as u64;
                if truncates {
                    self.truncate(stamp, oid, end, out);
                } else {
                    self.write(stamp, oid, offset, (data, kept), out);
                    self.last = Some((oid, Extent::Written(end)));
                }
            }
            LargeObjectEdit::DeletePage { oid, pageno } => {
                self.end_truncation(out);
                let is_told = match self.extent_of(oid) {
                    Some(Extent::Unlinked) => true,
                    Some(Extent::Truncated(end)) => start_of(pageno) > end,
                    _ => false,
                };
                self.deleted = (!is_told).then_some((stamp, oid, pageno));
            }
        }
    }

    /// Writes what waits for more edits. It must come before any other event.
    #[inline]
    pub fn finish(&mut self, out: &mut Vec<u8>) {
        if self.last.is_some() || self.deleted.is_some() {
            self.end_truncation(out);
            self.end_write(out);
            self.last = None;
        }
    }

    fn extent_of(&self, oid: Oid) -> Option<Extent> {
        self.last.filter(|it| it.0 == oid).map(|it| it.1)
    }

    /// Whether the page that was just deleted and this inserted one are a truncation into a hole.
    /// A truncation that is followed by a write of zeros may look the same, and leaves the same.
    fn take_leading_deletion(&mut self, oid: Oid, offset: u64, data: &[u8]) -> bool {
        let extent = self.extent_of(oid);
        let leads = |&mut (_, of, pageno): &mut (Stamp, Oid, u32)| {
            let hole = offset..start_of(pageno);
            let has_page =
                matches!(extent, Some(Extent::Written(end)) if hole.contains(&(end - 1)));
            of == oid && !hole.is_empty() && !has_page
        };
        data.len() < LOBLKSIZE
            && data.iter().all(|&it| it == 0)
            && self.deleted.take_if(leads).is_some()
    }

    /// Takes the page that was deleted as following the new last page.
    fn end_truncation(&mut self, out: &mut Vec<u8>) {
        let Some((stamp, oid, pageno)) = self.deleted.take() else {
            return;
        };
        match self.extent_of(oid) {
            Some(Extent::Written(end)) if end < start_of(pageno) => {
                self.truncate(stamp, oid, end, out);
            }
            _ => {
                self.end_write(out);
                entry::write_large_object_event(out, stamp, &fault(BY_HAND));
            }
        }
    }

    fn truncate(&mut self, stamp: Stamp, oid: Oid, length: u64, out: &mut Vec<u8>) {
        self.end_write(out);
        entry::write_large_object_event(out, stamp, &LargeObjectEvent::Truncate { oid, length });
        self.last = Some((oid, Extent::Truncated(length)));
    }

    /// A page that is as it was is left out, so that no write spans bytes that nothing wrote to.
    fn write(
        &mut self,
        stamp: Stamp,
        oid: Oid,
        offset: u64,
        (data, kept): (Vec<u8>, Kept),
        out: &mut Vec<u8>,
    ) {
        if kept.changed(offset, &data).1.is_empty() {
            return;
        }
        if let Some((
            first,
            LargeObjectEvent::Write {
                oid: of,
                offset: start,
                data: earlier,
                kept: around,
            },
        )) = &mut self.write
            && (first.xid, *of, *start + earlier.len() as u64) == (stamp.xid, oid, offset)
            && (around.trailing, kept.leading) == (0, 0)
            && earlier.len() < LONGEST_WRITE
        {
            around.trailing = kept.trailing;
            return earlier.extend(data);
        }
        self.end_write(out);
        let event = LargeObjectEvent::Write {
            oid,
            offset,
            data,
            kept,
        };
        self.write = Some((stamp, event));
    }

    fn end_write(&mut self, out: &mut Vec<u8>) {
        if let Some((stamp, event)) = self.write.take() {
            entry::write_large_object_event(out, stamp, &event);
        }
    }
}

fn start_of(pageno: u32) -> u64 {
    u64::from(pageno) * LOBLKSIZE as u64
}
