//! Entries of the audit table, gathered for one statement.

use ring::digest::{SHA256, digest};

use super::stored::{COLUMNS, LONGEST_KEY_VALUE, RELEASED_COLUMNS};
use crate::apply::{BoundStatement, Input, TextArray, list};
use crate::change::{Column, Context, Generated, Key, OldRow, Row, RowChange, Table, Value};
use crate::datum::{
    Conversion, Encoding, EncodingError, write_hex, write_json_string, write_timestamptz,
};
use crate::format::{has_left, types};
use crate::targets::filter::may_have_left;
use crate::targets::halt::{Halt, Result};
use crate::wal::{Lsn, Oid, Timestamp, Xid};

/// A place in the trail, and what the entries there have in common.
#[derive(Clone, Default)]
pub struct Moment {
    pub epoch: i64,
    pub lsn: Lsn,
    pub ordinal: u64,
    pub xid: Xid,
    pub time: Timestamp,
    pub context: Option<Context>,
}

/// The rest of an entry. All its text is in UTF-8.
#[derive(Default)]
pub struct Entry<'a> {
    pub operation: &'a str,
    pub table: Option<(Oid, &'a [u8], &'a [u8])>,
    pub old_row: Option<Vec<u8>>,
    pub new_row: Option<Vec<u8>>,
    pub row_key: Option<Vec<u8>>,
    pub old_key: Option<Vec<u8>>,
    pub detail: Option<serde_json::Value>,
}

pub struct Entries {
    source: String,
    /// The audit table, quoted, and the columns that it is given.
    table: String,
    columns: &'static [(&'static str, &'static str)],
    certain: Vec<TextArray>,
    /// Updates that take their row out of the target's `where` if it was within that before.
    departures: Vec<TextArray>,
}

/// Writes the rows of one table as JSON.
struct JsonRows<'a> {
    table: &'a Table,
    conversion: Conversion,
}

impl Entries {
    pub fn new(source: &str, table: String, has_keys: bool) -> Self {
        let columns = &COLUMNS[..if has_keys {
            COLUMNS.len()
        } else {
            RELEASED_COLUMNS
        }];
        Self {
            source: source.to_owned(),
            table,
            columns,
            certain: Vec::new(),
            departures: Vec::new(),
        }
    }

    pub fn size(&self) -> usize {
        self.certain
            .iter()
            .chain(&self.departures)
            .map(TextArray::size)
            .sum()
    }

    pub fn push(&mut self, moment: &Moment, entry: &Entry) {
        self.push_to(false, moment, entry);
    }

    /// Adds the entry of a change, and returns whether that tells the key which its row had before.
    pub fn push_row(
        &mut self,
        moment: &Moment,
        operation: &str,
        change: RowChange,
        encoding: Encoding,
    ) -> Result<bool> {
        let table = change.table;
        let mut push = || {
            let conversion = Conversion::new(encoding, Encoding::UTF8)?;
            let writer = JsonRows { table, conversion };
            let is_departure = may_have_left(change);
            let (old_row, new) = match is_departure {
                true => (change.new.map(OldRow::Key), None),
                false => (change.old, change.new.filter(|&new| !has_left(table, new))),
            };
            let old = old_row.map(OldRow::row);
            let before = old
                .map(|old| writer.key(old.values()))
                .transpose()?
                .flatten();
            let after = new.map(|new| writer.key(new.filled_from(old.unwrap_or(new))));
            let row_key = after.transpose()?.unwrap_or_else(|| before.clone());
            let is_told = row_key.is_some() && table.logged_key().is_some();
            let (schema, name) = (
                conversion.convert(&table.schema)?,
                conversion.convert(&table.name)?,
            );
            let old_row = old_row.map(|old| match old {
                OldRow::Key(row) => writer.row(row, table.logged_key()),
                OldRow::Whole(row) => writer.row(row, None),
            });
            let entry = Entry {
                operation,
                table: Some((table.oid, &schema, &name)),
                old_row: old_row.transpose()?,
                new_row: new.map(|new| writer.row(new, None)).transpose()?,
                old_key: before.filter(|it| Some(it) != row_key.as_ref()),
                row_key,
                detail: None,
            };
            if !is_departure || is_told && self.columns.len() > RELEASED_COLUMNS {
                self.push_to(is_departure, moment, &entry);
            }
            Ok(is_told)
        };
        push().map_err(|error: EncodingError| {
            Halt::stop(error, "go on without it with waltee target skip").in_table(table)
        })
    }

    /// Returns the statement for all entries but the departures.
    pub fn take_certain(&mut self) -> Option<BoundStatement> {
        let (insert, rows) = self.sql();
        statement(format!("{insert} {rows}"), &mut self.certain)
    }

    /// Returns the statement that records a departure only if the trail has had the row since its table last
    /// began anew, so that it tells of no row that is withheld. It must follow all earlier entries and
    /// versions. `trail` is a `waltee.history_trails`.
    pub fn take_departures(&mut self, trail: &str) -> Option<BoundStatement> {
        let (insert, rows) = self.sql();
        let sql = format!(
            "{insert} SELECT DISTINCT ON (e.table_oid, e.row_key, last.epoch, last.lsn, last.ordinal) e.* FROM ({rows}) e, {trail} trail, \
                LATERAL (SELECT t.epoch, t.lsn, t.ordinal FROM waltee.history_tables t \
                    WHERE (t.target, t.source, t.table_oid) = (trail.target, trail.source, e.table_oid) AND t.begins IS NOT NULL \
                        AND (t.epoch, t.lsn, t.ordinal) <= (e.epoch, e.lsn, e.ordinal) ORDER BY t.number DESC LIMIT 1) first, \
                waltee.history_last_entry(trail, e.table_oid, e.row_key, ROW(first.epoch, first.lsn, first.ordinal), \
                    ROW(e.epoch, e.lsn, e.ordinal), '-infinity', 'infinity', NULL) last \
            WHERE last.row_key = e.row_key AND last.new_row IS NOT NULL \
            ORDER BY e.table_oid, e.row_key, last.epoch, last.lsn, last.ordinal, e.lsn, e.ordinal"
        );
        statement(sql, &mut self.departures)
    }

    /// Returns the start of the `INSERT`, and the query that gives the parameters as rows.
    fn sql(&self) -> (String, String) {
        let names = list(self.columns.iter().map(|it| it.0.to_owned()));
        let values = list(
            self.columns
                .iter()
                .map(|(name, kind)| format!("v.{name}::{kind}")),
        );
        let arrays = list((1..=self.columns.len()).map(|n| format!("${n}::text[]")));
        (
            format!("INSERT INTO {} ({names})", self.table),
            format!("SELECT {values} FROM unnest({arrays}) AS v({names})"),
        )
    }

    fn push_to(&mut self, is_departure: bool, moment: &Moment, entry: &Entry) {
        let (oid, schema, name) = entry.table.unwrap_or_default();
        let (lsn, time) = (moment.lsn.to_string(), time_text(moment.time));
        let mut numbers = [itoa::Buffer::new(); 4];
        let [ordinal, xid, table_oid, epoch] = &mut numbers;
        let detail = entry.detail.as_ref().map(ToString::to_string);
        let values: [Option<&[u8]>; COLUMNS.len()] = [
            Some(self.source.as_bytes()),
            Some(lsn.as_bytes()),
            Some(ordinal.format(moment.ordinal).as_bytes()),
            Some(xid.format(moment.xid.0).as_bytes()),
            Some(time.as_bytes()),
            Some(entry.operation.as_bytes()),
            Some(schema),
            Some(name),
            entry.old_row.as_deref(),
            entry.new_row.as_deref(),
            entry.row_key.as_deref(),
            entry.old_key.as_deref(),
            moment.context.as_ref().map(Context::json),
            detail.as_deref().map(str::as_bytes),
            oid.valid().map(|it| table_oid.format(it.0).as_bytes()),
            Some(epoch.format(moment.epoch).as_bytes()),
        ];
        let arrays = if is_departure {
            &mut self.departures
        } else {
            &mut self.certain
        };
        arrays.resize_with(self.columns.len(), TextArray::default);
        (arrays.iter_mut().zip(values)).for_each(|(array, value)| array.push(value));
    }
}

fn statement(sql: String, arrays: &mut Vec<TextArray>) -> Option<BoundStatement> {
    (!arrays.is_empty()).then(|| BoundStatement {
        sql,
        input: Input::Arrays(std::mem::take(arrays)),
        // A trigger may well send the rows elsewhere.
        expected_rows: None,
    })
}

pub fn time_text(time: Timestamp) -> String {
    let mut text = Vec::new();
    write_timestamptz(time, &mut text);
    String::from_utf8_lossy(&text).into_owned()
}

impl JsonRows<'_> {
    fn row(&self, row: Row, only: Option<Key>) -> Result<Vec<u8>, EncodingError> {
        self.object(row.values(), only, |_, text, out| {
            write_json_string(text, out)
        })
    }

    /// Returns `None` if the table has no key, or a value of that is not known.
    fn key<'v>(
        &self,
        values: impl Iterator<Item = Value<'v>> + Clone,
    ) -> Result<Option<Vec<u8>>, EncodingError> {
        let is_known = |key: &Key| {
            let mut all = self.table.columns.iter().zip(values.clone());
            all.all(|(column, value)| !key.contains(column) || matches!(value, Value::Text(_)))
        };
        let key = self.table.key().filter(is_known);
        key.map(|key| self.object(values, Some(key), write_key_value))
            .transpose()
    }

    fn object<'v>(
        &self,
        values: impl Iterator<Item = Value<'v>>,
        only: Option<Key>,
        write: impl Fn(&Column, &[u8], &mut Vec<u8>),
    ) -> Result<Vec<u8>, EncodingError> {
        let mut json = vec![b'{'];
        for (column, value) in self.table.columns.iter().zip(values) {
            let absent = only.is_some_and(|key| !key.contains(column))
                || column.generated == Some(Generated::Virtual);
            let text = match value {
                Value::Text(text) if !absent => Some(self.conversion.convert(text)?),
                Value::Null if !absent => None,
                _ => continue,
            };
            if json.len() > 1 {
                json.push(b',');
            }
            write_json_string(&self.conversion.convert(&column.name)?, &mut json);
            json.push(b':');
            match text {
                Some(text) => write(column, &text, &mut json),
                None => json.extend_from_slice(b"null"),
            }
        }
        json.push(b'}');
        Ok(json)
    }
}

/// Equal numbers get one spelling, and a long value its digest. `waltee.history_key` does the same.
fn write_key_value(column: &Column, mut text: &[u8], out: &mut Vec<u8>) {
    if column.base_type.oid == types::NUMERIC && text.contains(&b'.') {
        while let Some(shorter) = text.strip_suffix(b"0") {
            text = shorter;
        }
        text = text.strip_suffix(b".").unwrap_or(text);
    }
    if text.len() <= LONGEST_KEY_VALUE {
        return write_json_string(text, out);
    }
    out.extend_from_slice(b"{\"sha256\":\"");
    write_hex(digest(&SHA256, text).as_ref(), out);
    out.extend_from_slice(b"\"}");
}
