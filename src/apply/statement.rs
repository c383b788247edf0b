//! A statement with its values.

use std::error::Error;

use bytes::{BufMut, BytesMut};
use tokio_postgres::types::{IsNull, ToSql, Type, to_sql_checked};

#[derive(Debug)]
pub struct Statement {
    pub sql: String,
    /// Its parameters, each a `text[]`.
    pub arrays: Vec<TextArray>,
    /// How many rows it must affect, if that is known.
    pub rows: Option<u64>,
}

/// A `text[]` in the binary format, which needs no escaping.
#[derive(Debug, Default)]
pub struct TextArray {
    count: i32,
    elements: Vec<u8>,
}

impl Statement {
    /// About how much memory it takes.
    pub fn size(&self) -> usize {
        let arrays = self.arrays.iter().map(|it| it.size() + size_of_val(it));
        self.sql.len() + arrays.sum::<usize>()
    }
}

impl TextArray {
    /// `text` is UTF-8, and like any value under 1 GiB.
    #[inline]
    pub fn push(&mut self, text: Option<&[u8]>) {
        self.count += 1;
        self.elements.put_i32(text.map_or(-1, |it| it.len() as i32));
        self.elements.extend_from_slice(text.unwrap_or_default());
    }

    pub fn size(&self) -> usize {
        self.elements.len()
    }
}

impl<T: AsRef<[u8]>> FromIterator<T> for TextArray {
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        let mut array = Self::default();
        (items.into_iter()).for_each(|item| array.push(Some(item.as_ref())));
        array
    }
}

impl ToSql for TextArray {
    fn to_sql(&self, _: &Type, out: &mut BytesMut) -> Result<IsNull, Box<dyn Error + Sync + Send>> {
        let (dimensions, may_have_nulls, first_index) = (1, 1, 1);
        let element = Type::TEXT.oid() as i32;
        for word in [dimensions, may_have_nulls, element, self.count, first_index] {
            out.put_i32(word);
        }
        out.extend_from_slice(&self.elements);
        Ok(IsNull::No)
    }

    fn accepts(kind: &Type) -> bool {
        *kind == Type::TEXT_ARRAY
    }

    to_sql_checked!();
}
