//! Heap pages.

use super::PAGE_SIZE;

const PAGE_HEADER: usize = 24;

/// A line pointer takes four bytes, which bounds a tuple's offset on its page.
pub const MAX_OFFSET: usize = PAGE_SIZE / 4;

/// Whether a page is a table's. Those of indexes and sequences end in a special area.
pub fn is_heap_page(page: &[u8; PAGE_SIZE]) -> bool {
    usize::from(u16::from_le_bytes([page[16], page[17]])) == PAGE_SIZE
}

/// A page's tuples by offset, with `None` for a place that holds none. The outer `None` is for a
/// page that is malformed.
pub fn page_tuples(page: &[u8; PAGE_SIZE]) -> Option<Vec<Option<&[u8]>>> {
    const IN_USE: u32 = 1;
    // A page that was added and never written is all zeros.
    let pointers_end = usize::from(u16::from_le_bytes([page[12], page[13]])).max(PAGE_HEADER);
    let tuple = |pointer: &[u8; 4]| {
        let pointer = u32::from_le_bytes(*pointer);
        let (start, state, size) = (pointer & 0x7FFF, pointer >> 15 & 3, pointer >> 17);
        match state {
            IN_USE => page.get(start as usize..(start + size) as usize).map(Some),
            _ => Some(None),
        }
    };
    page.get(PAGE_HEADER..pointers_end)?
        .as_chunks()
        .0
        .iter()
        .map(tuple)
        .collect()
}
