//! A statement with its values.

use std::error::Error;

use bytes::{BufMut, Bytes, BytesMut};
use tokio_postgres::types::{IsNull, ToSql, Type, to_sql_checked};

use super::ApplyError;

#[derive(Debug)]
pub struct BoundStatement {
    pub sql: String,
    pub input: Input,
    /// How many rows it must affect, if that is known.
    pub expected_rows: Option<u64>,
}

#[derive(Debug)]
pub enum Input {
    /// The parameters, each a `text[]`.
    Arrays(Vec<TextArray>),
    /// The data of a `COPY FROM STDIN`.
    Copy(Bytes),
}

/// A `text[]` in the binary format, which needs no escaping. It serves as a `bytea[]` too.
#[derive(Clone, Debug, Default)]
pub struct TextArray {
    count: i32,
    elements: Vec<u8>,
}

impl BoundStatement {
    /// Fails unless `affected` is the number of rows that was expected.
    pub fn check(&self, affected: u64) -> Result<(), ApplyError> {
        match self.expected_rows {
            Some(rows) if affected < rows => Err(ApplyError::MissingRow),
            Some(rows) if affected > rows => Err(ApplyError::DuplicateKey),
            _ => Ok(()),
        }
    }

    /// Returns about how much memory it takes.
    pub fn size(&self) -> usize {
        let input = match &self.input {
            Input::Arrays(arrays) => arrays.iter().map(|it| it.size() + size_of_val(it)).sum(),
            Input::Copy(data) => data.len(),
        };
        self.sql.len() + input
    }
}

impl TextArray {
    /// `text` must be under 1 GiB, as every value is.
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
    fn to_sql(
        &self,
        kind: &Type,
        out: &mut BytesMut,
    ) -> Result<IsNull, Box<dyn Error + Sync + Send>> {
        let (dimensions, may_have_nulls, first_index) = (1, 1, 1);
        let element = match *kind == Type::BYTEA_ARRAY {
            true => Type::BYTEA,
            false => Type::TEXT,
        };
        let element = element.oid() as i32;
        for word in [dimensions, may_have_nulls, element, self.count, first_index] {
            out.put_i32(word);
        }
        out.extend_from_slice(&self.elements);
        Ok(IsNull::No)
    }

    fn accepts(kind: &Type) -> bool {
        [Type::TEXT_ARRAY, Type::BYTEA_ARRAY].contains(kind)
    }

    to_sql_checked!();
}
