//! One table's rows at the source or at the target, as lines of `COPY` that are equal if they are.

use std::pin::pin;

use futures_util::StreamExt;
use tokio_postgres::{Client, Error};

use crate::apply::{list, literal};
use crate::datum::Encoding;
use crate::targets::halt::{Halt, Result};

/// It names one version of a row for as long as its table is not rewritten.
const VERSION: &str = "concat_ws(' ', ctid, xmin, tableoid)";

pub struct Side<'a> {
    pub client: &'a Client,
    pub failure: fn(Error) -> Halt,
    /// The key's values come first.
    pub values: Vec<String>,
    /// What follows `FROM`. It ends in a condition.
    pub rows: String,
    pub encoding: Encoding,
}

impl Side<'_> {
    /// Calls `each` with every row. With `versions`, the row's version comes before its values.
    pub async fn read(&self, versions: bool, mut each: impl FnMut(&[u8])) -> Result<()> {
        // A line has at least one value.
        let values = self
            .values
            .iter()
            .cloned()
            .chain(self.values.is_empty().then(|| "''".into()));
        let values = list(
            versions
                .then(|| VERSION.to_owned())
                .into_iter()
                .chain(values),
        );
        let sql = format!(
            "COPY (SELECT {values} FROM {}) TO STDOUT (ENCODING '{}')",
            self.rows,
            self.encoding.name()
        );
        let mut lines = pin!(self.client.copy_out(&sql).await.map_err(self.failure)?);
        while let Some(line) = lines.next().await {
            let line = line.map_err(self.failure)?;
            each(line.strip_suffix(b"\n").unwrap_or(&line));
        }
        Ok(())
    }
}

/// Returns the SQL condition that only the rows with these versions meet.
pub fn has_version(versions: &[Box<str>]) -> String {
    let quoted = |text: &str| format!("\"{text}\"");
    let array = |items: Vec<String>| literal(&format!("{{{}}}", items.join(",")));
    let ids = array(
        versions
            .iter()
            .flat_map(|it| it.split(' ').next())
            .map(quoted)
            .collect(),
    );
    let versions = array(versions.iter().map(|it| quoted(it)).collect());
    format!("ctid = ANY ({ids}::tid[]) AND {VERSION} IN (SELECT unnest({versions}::text[]))")
}

/// Returns the start of a line that has its first `width` values, or all of it without a key.
#[inline]
pub fn key_of(line: &[u8], width: usize) -> &[u8] {
    let end = width
        .checked_sub(1)
        .and_then(|n| memchr::memchr_iter(b'\t', line).nth(n));
    end.map_or(line, |end| &line[..end])
}

pub fn fields(line: &[u8]) -> impl Iterator<Item = &[u8]> {
    line.split(|&it| it == b'\t')
}

/// Returns the text of a value, or `None` for NULL.
pub fn unescape(field: &[u8]) -> Option<Vec<u8>> {
    let mut bytes = field.iter().copied();
    let next = || match bytes.next()? {
        b'\\' => bytes.next().map(|it| {
            b"btnvfr"
                .iter()
                .zip(0x08..)
                .find(|pair| *pair.0 == it)
                .map_or(it, |pair| pair.1)
        }),
        plain => Some(plain),
    };
    (field != b"\\N").then(|| std::iter::from_fn(next).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_gives_its_key_and_the_text_of_its_values() {
        let line = b"7\ta\\tb\\\\N\\n\\r\t\\N";
        assert_eq!(
            [0, 1, 3].map(|width| key_of(line, width)),
            [&line[..], b"7", line]
        );
        let texts = [Some(b"7".to_vec()), Some(b"a\tb\\N\n\r".to_vec()), None];
        assert_eq!(Vec::from_iter(fields(line).map(unescape)), texts);
    }
}
