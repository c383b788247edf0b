//! How an array is stored: its dimensions, its NULLs and its elements (`utils/array.h`).

use super::input::VARHDRSZ;
use super::tuple::att_isnull;
use super::{Datum, Input, Malformed, Result, TypeLayout};

pub const MAXDIM: usize = 6;

const CORRUPT: Malformed = Malformed("an array is corrupt");

/// Returns the elements of a stored array, `int2vector` or `oidvector`, the last subscript varying
/// fastest. `layout` is that of an element. NULL is `None`.
pub fn array_elements(value: &[u8], layout: TypeLayout) -> Result<Vec<Option<&[u8]>>> {
    ArrayType::read(value, layout)?.collect()
}

/// A stored array, as an iterator over its elements.
pub struct ArrayType<'a> {
    dims: &'a [[u8; 4]],
    lbound: &'a [[u8; 4]],
    nullbitmap: &'a [u8],
    data: &'a [u8],
    layout: TypeLayout,
    /// The elements that are yet to be read, and the offset of the first in `data`.
    pub unread: std::ops::Range<usize>,
    offset: usize,
}

impl<'a> ArrayType<'a> {
    pub fn read(value: &'a [u8], layout: TypeLayout) -> Result<Self> {
        let mut input = Input(value);
        let (ndim, dataoffset, _elemtype) = (input.count()?, input.count()?, input.u32()?);
        if ndim > MAXDIM {
            return Err(CORRUPT);
        }
        let (dims, lbound) = (input.items(ndim)?, input.items(ndim)?);
        let nitems = dims.iter().fold(ndim.min(1), |count, &length| {
            count.saturating_mul(u32::from_le_bytes(length) as usize)
        });
        // Without NULLs there is no bitmap, and the header ends on a multiple of eight as it is.
        let (nullbitmap, data) = match dataoffset {
            0 => (&[][..], input.0),
            _ => {
                let data = Input(value).at(dataoffset.wrapping_sub(VARHDRSZ))?;
                (input.take(nitems.div_ceil(8))?, data.0)
            }
        };
        if nullbitmap.is_empty() && nitems > data.len() {
            return Err(CORRUPT);
        }
        Ok(Self {
            dims,
            lbound,
            nullbitmap,
            data,
            layout,
            unread: 0..nitems,
            offset: 0,
        })
    }

    /// Returns whether it still has a bitmap though no element is NULL any more.
    pub fn has_spare_bitmap(&self) -> bool {
        !self.nullbitmap.is_empty()
            && !(self.unread.clone()).any(|it| att_isnull(it, self.nullbitmap))
    }

    /// Returns the lower bound and the length of each dimension.
    pub fn dimensions(&self) -> impl Iterator<Item = (i32, u32)> + Clone + use<'a> {
        let pairs = self.lbound.iter().zip(self.dims);
        pairs.map(|(&lower, &length)| (i32::from_le_bytes(lower), u32::from_le_bytes(length)))
    }
}

impl<'a> Iterator for ArrayType<'a> {
    type Item = Result<Option<&'a [u8]>>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        let index = self.unread.next()?;
        if att_isnull(index, self.nullbitmap) {
            return Some(Ok(None));
        }
        // Unlike a tuple, an array aligns every element and compresses none.
        self.offset = self.layout.align(self.offset);
        Some(match self.layout.read(self.data, &mut self.offset) {
            Ok(Datum::Plain(bytes)) => Ok(Some(bytes)),
            _ => Err(CORRUPT),
        })
    }
}
