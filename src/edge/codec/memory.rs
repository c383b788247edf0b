//! A cache in memory, for tests, fuzzing and benchmarks.

use rustc_hash::FxHashMap;

use super::cache::{PageCache, PageId, Slot};
use super::page::Page;

/// When it is full, a page takes the slot that its id points to.
#[derive(Clone, Default)]
pub struct MemoryCache {
    pub pages: Vec<(PageId, Box<Page>)>,
    slots: FxHashMap<PageId, Slot>,
    capacity: usize,
}

impl MemoryCache {
    pub fn new(capacity: usize) -> Self {
        Self {
            capacity,
            ..Self::default()
        }
    }
}

impl PageCache for MemoryCache {
    fn place(&mut self, id: PageId) -> Option<(Slot, bool)> {
        let free = match self.pages.len() {
            used if used < self.capacity => used,
            used => (id.0 as usize).checked_rem(used)?,
        };
        let held = self.slots.get(&id).copied();
        Some((held.unwrap_or(Slot(free as u32)), held.is_some()))
    }

    fn read(&mut self, slot: Slot, page: &mut Page) -> bool {
        let held = self.pages.get(slot.0 as usize);
        held.map(|(_, held)| *page = **held).is_some()
    }

    fn write(&mut self, slot: Slot, id: PageId, page: &Page) {
        match self.pages.get_mut(slot.0 as usize) {
            Some((owner, held)) => {
                self.slots.remove(owner);
                (*owner, **held) = (id, *page);
            }
            None => self.pages.push((id, Box::new(*page))),
        }
        self.slots.insert(id, slot);
    }
}
