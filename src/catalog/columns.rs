//! Reading a catalog tuple's columns in order.

use super::tuple::Tuple;
use crate::datum::{Fields, Layout, Stored};
use crate::wal::{Major, Oid};

pub const BYTE: Layout = Layout::new(1, b'c');
pub const INT2: Layout = Layout::new(2, b's');
pub const INT4: Layout = Layout::new(4, b'i');
pub const INT8: Layout = Layout::new(8, b'd');
pub const NAME: Layout = Layout::new(64, b'c');
pub const VARLENA: Layout = Layout::new(-1, b'i');
pub const WIDE_VARLENA: Layout = Layout::new(-1, b'd');

/// A row of some catalog, borrowed from its tuple.
pub trait CatalogRow<'a>: Sized {
    fn read(columns: &mut Columns<'a>) -> Option<Self>;

    fn parse(tuple: &'a Tuple, major: Major) -> Option<Self> {
        let fields = tuple.heap_tuple()?.fields();
        Self::read(&mut Columns { fields, major })
    }
}

/// Each method takes the next column, and gives `None` if the tuple does not have such a one.
pub struct Columns<'a> {
    fields: Fields<'a>,
    pub major: Major,
}

impl<'a> Columns<'a> {
    #[inline]
    pub fn skip(&mut self, layout: Layout, count: usize) -> Option<()> {
        (0..count).try_for_each(|_| self.nullable(layout).map(drop))
    }

    #[inline]
    pub fn nullable(&mut self, layout: Layout) -> Option<Option<Stored<'a>>> {
        self.fields.read(layout).ok()
    }

    pub fn oid(&mut self) -> Option<Oid> {
        self.fixed(INT4).map(u32::from_le_bytes).map(Oid)
    }

    pub fn int4(&mut self) -> Option<i32> {
        self.fixed(INT4).map(i32::from_le_bytes)
    }

    pub fn int2(&mut self) -> Option<i16> {
        self.fixed(INT2).map(i16::from_le_bytes)
    }

    pub fn char(&mut self) -> Option<u8> {
        self.fixed(BYTE).map(u8::from_le_bytes)
    }

    pub fn bool(&mut self) -> Option<bool> {
        self.char().map(|byte| byte != 0)
    }

    pub fn name(&mut self) -> Option<&'a [u8]> {
        self.plain(NAME)?.split(|&byte| byte == 0).next()
    }

    /// The layout of an `aclitem[]`, whose items 16 widened.
    pub fn acl_layout(&self) -> Layout {
        if self.major >= Major::V16 {
            WIDE_VARLENA
        } else {
            VARLENA
        }
    }

    /// The items of an `oidvector` or `int2vector`, which is never compressed.
    pub fn vector<const N: usize>(&mut self) -> Option<&'a [[u8; N]]> {
        self.plain(VARLENA).map(vector_items)
    }

    #[inline]
    pub fn plain(&mut self, layout: Layout) -> Option<&'a [u8]> {
        match self.nullable(layout)?? {
            Stored::Plain(bytes) => Some(bytes),
            _ => None,
        }
    }

    fn fixed<const N: usize>(&mut self, layout: Layout) -> Option<[u8; N]> {
        self.plain(layout)?.try_into().ok()
    }
}

/// A vector is an array of one dimension and no NULLs.
pub fn vector_items<const N: usize>(vector: &[u8]) -> &[[u8; N]] {
    const ARRAY_HEADER: usize = 20;
    vector.get(ARRAY_HEADER..).unwrap_or_default().as_chunks().0
}
