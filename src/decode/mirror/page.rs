//! The tuples of one page, by offset.

use crate::wal::{LoggedTuple, MAX_OFFSET, PAGE_SIZE, page_tuples};

/// Where in a tuple the part starts that the WAL logs.
const LOGGED_FROM: usize = 18;

/// Pruning is not followed, so a page may hold more than a real one: a dead tuple stays until its
/// place is reused.
#[derive(Default)]
pub struct Page {
    /// The start and size of each tuple in `bytes`. No tuple is empty.
    places: Vec<(u32, u16)>,
    bytes: Vec<u8>,
}

impl Page {
    pub fn from_image(image: &[u8; PAGE_SIZE]) -> Option<Self> {
        let tuples = page_tuples(image)?.into_iter();
        Some(Self::of(tuples.map(|tuple| {
            tuple
                .and_then(|it| it.get(LOGGED_FROM..))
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
    pub fn get(&self, offset: u16) -> Option<&[u8]> {
        let &(start, size) = self.places.get(usize::from(offset).checked_sub(1)?)?;
        Some(&self.bytes[start as usize..][..usize::from(size)]).filter(|it| !it.is_empty())
    }

    /// Stores a tuple whose values start with `prefix` and end with `suffix`.
    #[inline]
    pub fn put(
        &mut self,
        offset: u16,
        prefix: &[u8],
        logged: LoggedTuple,
        suffix: &[u8],
    ) -> Option<()> {
        let index = usize::from(offset)
            .checked_sub(1)
            .filter(|&index| index < MAX_OFFSET)?;
        let (bitmap, middle) = logged.split()?;
        if self.has_waste() {
            *self = Self::of(self.tuples());
        }
        let start = self.bytes.len();
        for part in [logged.header, bitmap, prefix, middle, suffix] {
            self.bytes.extend_from_slice(part);
        }
        if self.places.len() <= index {
            self.places.resize(index + 1, (0, 0));
        }
        self.places[index] = (start as u32, u16::try_from(self.bytes.len() - start).ok()?);
        Some(())
    }

    /// Whether most of `bytes` is tuples whose places have been reused.
    fn has_waste(&self) -> bool {
        let used = || {
            self.places
                .iter()
                .map(|place| usize::from(place.1))
                .sum::<usize>()
        };
        self.bytes.len() > 2 * PAGE_SIZE && self.bytes.len() > 2 * used()
    }

    fn of<'a>(tuples: impl Iterator<Item = &'a [u8]>) -> Self {
        let mut bytes = Vec::with_capacity(PAGE_SIZE);
        let place = |tuple: &[u8]| {
            bytes.extend_from_slice(tuple);
            ((bytes.len() - tuple.len()) as u32, tuple.len() as u16)
        };
        Self {
            places: tuples.map(place).collect(),
            bytes,
        }
    }

    fn tuples(&self) -> impl Iterator<Item = &[u8]> {
        (1..=self.places.len() as u16).map(|offset| self.get(offset).unwrap_or_default())
    }
}
