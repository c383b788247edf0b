//! Heap pages, as `storage/bufpage.h` lays them out.

use super::headers::*;
use super::{Lsn, PAGE_SIZE};

/// Whether a page is a table's. Those of indexes and sequences end in a special space.
pub fn is_heap_page(page: &[u8; PAGE_SIZE]) -> bool {
    take::<PageHeaderData>(&mut &page[..]).is_some_and(|it| usize::from(it.pd_special) == PAGE_SIZE)
}

/// `PageGetLSN`: the end of the last record that changed the page.
pub fn page_lsn(page: &[u8; PAGE_SIZE]) -> Lsn {
    let header = take::<PageHeaderData>(&mut &page[..]);
    let [high, low] = header.map(|it| it.pd_lsn).unwrap_or_default();
    Lsn(u64::from(high) << 32 | u64::from(low))
}

/// Returns the tuple at each line pointer that has one, or `None` if the page is malformed.
pub fn page_tuples(page: &[u8; PAGE_SIZE]) -> Option<Vec<Option<&[u8]>>> {
    let mut rest = &page[..];
    let header: PageHeaderData = take(&mut rest)?;
    // `PageGetMaxOffsetNumber`. A page that was added and never written is all zeros.
    let count = usize::from(header.pd_lower).saturating_sub(size_of::<PageHeaderData>())
        / size_of::<ItemIdData>();
    let tuple = |item: ItemIdData| match item.lp_flags() {
        LP_NORMAL => page.get(item.lp_off()..)?.get(..item.lp_len()).map(Some),
        _ => Some(None),
    };
    let pd_linp = take_array::<ItemIdData>(&mut rest, count)?;
    pd_linp.iter().map(|item| tuple(item.get())).collect()
}

/// Returns the index in [`page_tuples`] of an offset number, if a page can have that one.
#[inline]
pub fn line_pointer_index(offnum: OffsetNumber) -> Option<usize> {
    (usize::from(offnum).checked_sub(1)).filter(|&index| index < MaxOffsetNumber)
}
