//! What records have done to each page since its last image.
//!
//! Replaying every record onto a cached page would cost a read and a write each. Instead the
//! changes are noted here, and made when the page's next image comes. They only make a prediction,
//! so they need not be all, nor exact.

use super::cache::PageId;
use super::history::History;
use super::model::table;
use super::page::Items;
use crate::wal::headers::*;
use crate::wal::{Xid, line_pointer_index};

const ENTRIES: usize = 1 << 15;
const CHAINS: usize = 1 << 15;
/// The most entries that one image looks at.
const LONGEST_CHAIN: usize = 512;

/// An `ItemPointerData`.
pub type Tid = [u8; 6];

pub fn tid(blkno: BlockNumber, offnum: OffsetNumber) -> Tid {
    let ([low, low2, high, high2], [first, second]) = (blkno.to_le_bytes(), offnum.to_le_bytes());
    [high, high2, low, low2, first, second]
}

/// Bytes of a record that stand in the [`History`].
#[derive(Clone, Copy, Default)]
pub struct Logged {
    /// The low bits of their position.
    position: u32,
    length: u16,
}

impl Logged {
    /// Refers to the `length` bytes that were added last.
    pub fn last(history: &History, length: usize) -> Self {
        Self {
            position: (history.end() - length) as u32,
            length: length as u16,
        }
    }

    fn get(self, history: &History) -> Option<&[u8]> {
        let age = (history.end() as u32).wrapping_sub(self.position);
        history.get(history.end().checked_sub(age as usize)?, self.length.into())
    }
}

#[derive(Clone, Copy, Default)]
pub enum Change {
    /// An image was sent, which has all earlier changes.
    #[default]
    Image,
    /// A tuple was added, of which an `xl_heap_header` and the rest are logged.
    Tuple {
        xmin: Xid,
        logged: Logged,
    },
    /// A tuple was locked, deleted, or updated to `next`.
    Xmax {
        xmax: u32,
        infobits: u8,
        next: Option<Tid>,
        is_hot: bool,
    },
    IndexTuple(Logged),
}

#[derive(Clone, Copy, Default)]
struct Entry {
    page: PageId,
    /// The number of the entry before it in its chain.
    previous: u32,
    offnum: OffsetNumber,
    change: Change,
}

/// A ring of changes, chained by a hash of their page.
pub struct Journal {
    entries: Box<[Entry; ENTRIES]>,
    newest: Box<[u32; CHAINS]>,
    count: u32,
}

impl Journal {
    pub fn new() -> Self {
        Self {
            entries: table(),
            newest: table(),
            count: 0,
        }
    }

    pub fn note(&mut self, page: PageId, offnum: OffsetNumber, change: Change) {
        self.count = self.count.wrapping_add(1);
        let previous = std::mem::replace(&mut self.newest[chain_of(page)], self.count);
        self.entries[self.count as usize % ENTRIES] = Entry {
            page,
            previous,
            offnum,
            change,
        };
    }

    /// Makes the changes to `page`, whose number is `blkno`, since its last image.
    pub fn replay(&self, page: PageId, blkno: BlockNumber, history: &History, items: &mut Items) {
        let mut changes: Vec<&Entry> = Vec::new();
        let (mut number, mut least_age) = (self.newest[chain_of(page)], 0);
        for _ in 0..LONGEST_CHAIN {
            let age = self.count.wrapping_sub(number) as usize;
            let entry = &self.entries[number as usize % ENTRIES];
            let is_image = entry.page == page && matches!(entry.change, Change::Image);
            if !(least_age..ENTRIES).contains(&age) || is_image {
                break;
            }
            changes.extend((entry.page == page).then_some(entry));
            (number, least_age) = (entry.previous, age + 1);
        }
        for entry in changes.into_iter().rev() {
            entry.apply(blkno, history, items);
        }
    }
}

fn chain_of(page: PageId) -> usize {
    (page.0 >> (u64::BITS - CHAINS.ilog2())) as usize
}

impl Entry {
    /// Follows `heap_redo` and `btree_redo`.
    fn apply(&self, blkno: BlockNumber, history: &History, items: &mut Items) -> Option<()> {
        let (index, own) = (line_pointer_index(self.offnum)?, tid(blkno, self.offnum));
        match self.change {
            Change::Image => {}
            Change::IndexTuple(logged) => items.add(index, false, &[logged.get(history)?]),
            Change::Tuple { xmin, logged } => {
                let parts = [
                    &xmin.0.to_le_bytes()[..],
                    &[0; 8],
                    &own,
                    logged.get(history)?,
                ];
                items.add(index, true, &parts);
            }
            Change::Xmax {
                xmax,
                infobits,
                next,
                is_hot,
            } => {
                let tuple = items.get_mut(index)?;
                let mut header: HeapTupleHeaderData = take(&mut &*tuple)?;
                header.set_infobits(infobits);
                header.t_infomask2 |= if is_hot { HEAP_HOT_UPDATED } else { 0 };
                // Whoever changed it has seen that its own transaction committed.
                header.t_infomask |= HEAP_XMIN_COMMITTED;
                let masks = [header.t_infomask2, header.t_infomask].map(u16::to_le_bytes);
                tuple[T_XMAX..][..4].copy_from_slice(&xmax.to_le_bytes());
                tuple[T_CTID..][..own.len()].copy_from_slice(&next.unwrap_or(own));
                tuple[T_INFOMASK2..][..4].copy_from_slice(masks.as_flattened());
            }
        }
        Some(())
    }
}
