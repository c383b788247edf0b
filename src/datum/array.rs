//! How an array is stored: its dimensions, its NULLs and its elements.

use super::input::Input;
use super::{Layout, Malformed, Stored};

pub const MAX_DIMENSIONS: usize = 6;

/// Alignment counts from the length header, which a value here no longer has.
const LENGTH_HEADER: usize = 4;

const CORRUPT: Malformed = Malformed("an array is corrupt");

/// The elements of a stored array, `int2vector` or `oidvector`, the last subscript varying fastest.
/// `layout` is that of an element. NULL is `None`.
pub fn array_elements(value: &[u8], layout: Layout) -> Result<Vec<Option<&[u8]>>, Malformed> {
    Array::read(value, layout)?.elements.collect()
}

pub struct Array<'a> {
    lengths: &'a [[u8; 4]],
    lower_bounds: &'a [[u8; 4]],
    pub elements: Elements<'a>,
}

impl<'a> Array<'a> {
    pub fn read(value: &'a [u8], layout: Layout) -> Result<Self, Malformed> {
        let mut input = Input(value);
        let (dimensions, data_offset, _element_type) =
            (input.count()?, input.count()?, input.u32()?);
        if dimensions > MAX_DIMENSIONS {
            return Err(CORRUPT);
        }
        let (lengths, lower_bounds) = (input.items(dimensions)?, input.items(dimensions)?);
        let count = lengths.iter().fold(dimensions.min(1), |count, &length| {
            count.saturating_mul(u32::from_le_bytes(length) as usize)
        });
        // Without NULLs there is no bitmap, and the header ends on a multiple of eight as it is.
        let (present, data) = match data_offset {
            0 => (&[][..], input.0),
            _ => {
                let data = Input::at(value, data_offset.wrapping_sub(LENGTH_HEADER))?;
                (input.take(count.div_ceil(8))?, data.0)
            }
        };
        if present.is_empty() && count > data.len() {
            return Err(CORRUPT);
        }
        Ok(Self {
            lengths,
            lower_bounds,
            elements: Elements {
                layout,
                indexes: 0..count,
                present,
                data,
                offset: 0,
            },
        })
    }

    /// The lower bound and the length of each dimension.
    pub fn dimensions(&self) -> impl Iterator<Item = (i32, u32)> + Clone + use<'a> {
        let pairs = self.lower_bounds.iter().zip(self.lengths);
        pairs.map(|(&lower, &length)| (i32::from_le_bytes(lower), u32::from_le_bytes(length)))
    }
}

pub struct Elements<'a> {
    layout: Layout,
    indexes: std::ops::Range<usize>,
    /// A set bit for each element that is not NULL. Empty when none is.
    present: &'a [u8],
    data: &'a [u8],
    offset: usize,
}

impl Elements<'_> {
    pub fn is_empty(&self) -> bool {
        self.indexes.is_empty()
    }
}

impl<'a> Iterator for Elements<'a> {
    type Item = Result<Option<&'a [u8]>, Malformed>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        let index = self.indexes.next()?;
        if self
            .present
            .get(index / 8)
            .is_some_and(|bits| bits & 1 << (index % 8) == 0)
        {
            return Some(Ok(None));
        }
        // Unlike a tuple, an array aligns every element and compresses none.
        self.offset = self.layout.align(self.offset);
        Some(match self.layout.read(self.data, &mut self.offset) {
            Ok(Stored::Plain(bytes)) => Ok(Some(bytes)),
            _ => Err(CORRUPT),
        })
    }
}
