//! A page as a list of items, which is how `storage/bufpage.h` lays out most pages of any table or
//! index.

use std::ops::Range;

use crate::wal::PAGE_SIZE;
use crate::wal::headers::*;

pub type Page = [u8; PAGE_SIZE];

pub const HEADER: usize = size_of::<PageHeaderData>();
pub const LINE_POINTER: usize = size_of::<ItemIdData>();

/// The parts of a page whose header makes sense.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Bounds {
    pub lower: usize,
    pub upper: usize,
    pub special: usize,
}

impl Bounds {
    pub fn of(page: &Page) -> Option<Self> {
        let header: PageHeaderData = take(&mut &page[..])?;
        let [lower, upper, special] =
            [header.pd_lower, header.pd_upper, header.pd_special].map(usize::from);
        let ordered = [HEADER, lower, upper, special, PAGE_SIZE].is_sorted();
        let aligned = lower % LINE_POINTER == 0 && (upper | special) % MAXIMUM_ALIGNOF == 0;
        (ordered && aligned).then_some(Self {
            lower,
            upper,
            special,
        })
    }

    pub fn is_heap(self) -> bool {
        self.special == PAGE_SIZE
    }

    pub fn count(self) -> usize {
        (self.lower - HEADER) / LINE_POINTER
    }

    /// Whether the items fill the space between `upper` and `special` exactly, so that they say
    /// all that there is to say of it.
    pub fn is_tiled(self, page: &Page) -> bool {
        // For each aligned offset, where the item that starts there ends.
        let mut ends = [0; PAGE_SIZE / MAXIMUM_ALIGNOF];
        let mut total = 0;
        for index in 0..self.count() {
            let storage = storage(line_pointer(page, index));
            total += storage.len();
            match ends.get_mut(storage.start / MAXIMUM_ALIGNOF) {
                _ if storage.is_empty() => {}
                Some(end) if storage.start.is_multiple_of(MAXIMUM_ALIGNOF) => {
                    *end = storage.end as u16
                }
                _ => return false,
            }
        }
        let mut at = self.upper;
        while at < self.special && ends[at / MAXIMUM_ALIGNOF] != 0 {
            at = ends[at / MAXIMUM_ALIGNOF].into();
        }
        at == self.special && total == self.special - self.upper
    }
}

/// `index` is below [`Bounds::count`].
#[inline]
pub fn line_pointer(page: &Page, index: usize) -> ItemIdData {
    take(&mut &page[HEADER + index * LINE_POINTER..]).unwrap_or(ItemIdData { bits: 0 })
}

/// Returns where an item lies, with its padding, which moves with it.
#[inline]
pub fn storage(pointer: ItemIdData) -> Range<usize> {
    pointer.lp_off()..pointer.lp_off() + pointer.lp_len().next_multiple_of(MAXIMUM_ALIGNOF)
}

/// The items that a page is expected to have.
#[derive(Default)]
pub struct Items {
    /// The page that they came from, and after it those that were added.
    bytes: Vec<u8>,
    /// Each item's line pointer, and where in `bytes` it lies.
    list: Vec<(ItemIdData, usize)>,
    /// The offset below which the next item would be added.
    upper: usize,
}

impl Items {
    /// Starts again from the items of `page`. One that has none will do.
    pub fn load(&mut self, page: &Page) {
        self.bytes.clear();
        self.bytes.extend_from_slice(page);
        self.clear();
        if let Some(bounds) = Bounds::of(page) {
            let pointers = (0..bounds.count()).map(|index| line_pointer(page, index));
            self.list.extend(pointers.map(|it| (it, it.lp_off())));
            self.upper = bounds.upper;
        }
    }

    pub fn clear(&mut self) {
        self.list.clear();
        self.upper = PAGE_SIZE;
    }

    pub fn len(&self) -> usize {
        self.list.len()
    }

    #[inline]
    pub fn get(&self, index: usize) -> Option<(ItemIdData, &[u8])> {
        let &(pointer, at) = self.list.get(index)?;
        Some((
            pointer,
            self.bytes.get(at..)?.get(..storage(pointer).len())?,
        ))
    }

    pub fn get_mut(&mut self, index: usize) -> Option<&mut [u8]> {
        let &(pointer, at) = self.list.get(index)?;
        self.bytes.get_mut(at..)?.get_mut(..pointer.lp_len())
    }

    /// Adds an item as `PageAddItem` does: in a table in the place of what is there, and in an
    /// index before it.
    pub fn add(&mut self, index: usize, overwrite: bool, parts: &[&[u8]]) {
        let (at, length) = (
            self.bytes.len(),
            parts.iter().map(|it| it.len()).sum::<usize>(),
        );
        if index >= MaxOffsetNumber || length > PAGE_SIZE {
            return;
        }
        parts.iter().for_each(|it| self.bytes.extend_from_slice(it));
        let size = length.next_multiple_of(MAXIMUM_ALIGNOF);
        self.bytes.resize(at + size, 0);
        self.upper = self.upper.saturating_sub(size);
        let item = (ItemIdData::new(self.upper, LP_NORMAL, length), at);
        if overwrite {
            let unused = (ItemIdData { bits: 0 }, 0);
            self.list.resize(self.list.len().max(index + 1), unused);
            self.list[index] = item;
        } else {
            self.list.insert(index.min(self.list.len()), item);
        }
    }
}
