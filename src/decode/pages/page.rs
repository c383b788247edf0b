//! The tuples of one page, each from its `xl_heap_header` on.

use crate::wal::headers::{OffsetNumber, T_INFOMASK2};
use crate::wal::{PAGE_SIZE, line_pointer_index, page_tuples};

/// Pruning is not replayed, so a page may hold more than a real one: a dead tuple stays until its
/// line pointer is reused.
#[derive(Default)]
pub struct Page {
    /// The start and size of each tuple in `bytes`. No tuple is empty.
    items: Vec<(u32, u16)>,
    bytes: Vec<u8>,
}

impl Page {
    pub fn from_image(image: &[u8; PAGE_SIZE]) -> Option<Self> {
        let tuples = page_tuples(image)?.into_iter();
        Some(Self::of(tuples.map(|tuple| {
            tuple
                .and_then(|it| it.get(T_INFOMASK2..))
                .unwrap_or_default()
        })))
    }

    /// Reads what [`Page::write`] wrote.
    pub fn read(bytes: &[u8]) -> Option<Self> {
        Some(Self::of(
            postcard::from_bytes::<Vec<&[u8]>>(bytes).ok()?.into_iter(),
        ))
    }

    pub fn write(&self) -> impl serde::Serialize {
        self.tuples()
            .map(serde_bytes::Bytes::new)
            .collect::<Vec<_>>()
    }

    #[inline]
    pub fn get(&self, offnum: OffsetNumber) -> Option<&[u8]> {
        let &(start, size) = self.items.get(usize::from(offnum).checked_sub(1)?)?;
        Some(&self.bytes[start as usize..][..usize::from(size)]).filter(|it| !it.is_empty())
    }

    /// Stores the tuple that is made of `pieces`.
    #[inline]
    pub fn put(&mut self, offnum: OffsetNumber, pieces: &[&[u8]]) -> Option<()> {
        let index = line_pointer_index(offnum)?;
        if self.has_waste() {
            *self = Self::of(self.tuples());
        }
        let start = self.bytes.len();
        for piece in pieces {
            self.bytes.extend_from_slice(piece);
        }
        if self.items.len() <= index {
            self.items.resize(index + 1, (0, 0));
        }
        self.items[index] = (start as u32, u16::try_from(self.bytes.len() - start).ok()?);
        Some(())
    }

    pub fn remove(&mut self, offnum: OffsetNumber) {
        if let Some(item) = line_pointer_index(offnum).and_then(|it| self.items.get_mut(it)) {
            *item = (0, 0);
        }
    }

    /// Whether most of `bytes` is tuples whose line pointers have been reused.
    fn has_waste(&self) -> bool {
        let used = || {
            self.items
                .iter()
                .map(|item| usize::from(item.1))
                .sum::<usize>()
        };
        self.bytes.len() > 2 * PAGE_SIZE && self.bytes.len() > 2 * used()
    }

    fn of<'a>(tuples: impl Iterator<Item = &'a [u8]>) -> Self {
        let mut bytes = Vec::with_capacity(PAGE_SIZE);
        let item = |tuple: &[u8]| {
            bytes.extend_from_slice(tuple);
            ((bytes.len() - tuple.len()) as u32, tuple.len() as u16)
        };
        Self {
            items: tuples.map(item).collect(),
            bytes,
        }
    }

    /// Returns the tuple at each line pointer, which is empty if there is none.
    pub fn tuples(&self) -> impl Iterator<Item = &[u8]> {
        (1..=self.items.len() as u16).map(|offnum| self.get(offnum).unwrap_or_default())
    }
}
