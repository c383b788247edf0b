//! What the codec asks of a cache of pages.

use super::page::Page;
use crate::wal::RelFile;
use crate::wal::headers::BlockNumber;

/// A hash of a page's file, fork and number. Two pages that share one are merely poor hints for
/// each other.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct PageId(pub u64);

impl PageId {
    /// It is stored, and both ends must agree on it, so it depends on no library's hash.
    pub fn new(file: RelFile, fork: u8, blkno: BlockNumber) -> Self {
        let parts = [
            file.spc_oid.0,
            file.db_oid.0,
            file.rel_number.0,
            fork.into(),
            blkno,
        ];
        let mix = |hash: u64, part| {
            (hash.rotate_left(29) ^ u64::from(part)).wrapping_mul(0x9E37_79B9_7F4A_7C15)
        };
        Self(parts.into_iter().fold(1, mix))
    }
}

/// A place for one page, which has the same number at both ends.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Slot(pub u32);

/// Numbered slots. The encoder's cache chooses them and the batch names them, so the decoder's
/// needs no index and no policy.
pub trait PageCache {
    /// Returns the slot that has the page or is to get it, and whether both ends have it there.
    /// Only an encoder asks.
    fn place(&mut self, _id: PageId) -> Option<(Slot, bool)> {
        None
    }

    /// Returns whether the slot has a sound page.
    fn read(&mut self, slot: Slot, page: &mut Page) -> bool;

    fn write(&mut self, slot: Slot, id: PageId, page: &Page);
}

/// A cache, or none.
impl<T: PageCache> PageCache for Option<T> {
    fn place(&mut self, id: PageId) -> Option<(Slot, bool)> {
        self.as_mut()?.place(id)
    }

    fn read(&mut self, slot: Slot, page: &mut Page) -> bool {
        self.as_mut().is_some_and(|cache| cache.read(slot, page))
    }

    fn write(&mut self, slot: Slot, id: PageId, page: &Page) {
        if let Some(cache) = self {
            cache.write(slot, id, page);
        }
    }
}
