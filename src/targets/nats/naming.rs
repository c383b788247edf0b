//! The subjects and ids of messages.

use std::fmt;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::stored::StoredMessageId;
use crate::change::{Change, Table, Transaction};
use crate::format::LineWriter;
use crate::names::utf8;
use crate::targets::lines::Line;
use crate::wal::{Lsn, Timeline};

/// All that could split a token, be a wildcard, or end a line of the protocol, and `%` itself.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'_').remove(b'-');

/// A message's position in its source's history. It is the same on every reading, and ids ascend in
/// the order of publication.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct MessageId {
    /// The timeline that wrote the transaction, counted on through upgrades. After a failover,
    /// another may have the same `lsn`.
    pub timeline: Timeline,
    pub lsn: Lsn,
    pub ordinal: u64,
    /// Which of a line's subjects this is.
    pub copy: u64,
    /// Where the message ends within the line, or [`Self::LAST`].
    pub end: u64,
}

impl MessageId {
    pub const LAST: u64 = u64::MAX;
    const COMMIT: u64 = 999_999_999_999;

    pub fn new(timeline: Timeline, lsn: Lsn, line: Line, copy: u64) -> Self {
        let ordinal = match line {
            Line::Begin | Line::Gap => 0,
            Line::Change(_, ordinal) => ordinal,
            Line::Commit => Self::COMMIT,
        };
        Self {
            timeline,
            lsn,
            ordinal,
            copy,
            end: Self::LAST,
        }
    }

    pub fn stored(self) -> StoredMessageId {
        StoredMessageId(self.timeline, self.lsn, self.ordinal, self.copy, self.end)
    }

    pub fn from_stored(
        StoredMessageId(timeline, lsn, ordinal, copy, end): StoredMessageId,
    ) -> Self {
        Self {
            timeline,
            lsn,
            ordinal,
            copy,
            end,
        }
    }

    pub fn parse(text: &str) -> Option<Self> {
        let mut fields = text.split(':');
        Some(Self {
            timeline: Timeline(u32::from_str_radix(fields.next()?, 16).ok()?),
            lsn: fields.next()?.parse().ok()?,
            ordinal: fields.next()?.parse().ok()?,
            copy: fields.next()?.parse().ok()?,
            end: fields
                .next()
                .map_or(Some(Self::LAST), |it| it.parse().ok())?,
        })
    }
}

impl fmt::Display for MessageId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (high, low) = (self.lsn.0 >> 32, self.lsn.0 as u32);
        let (timeline, ordinal, copy) = (self.timeline.0, self.ordinal, self.copy);
        write!(
            f,
            "{timeline:08X}:{high:08X}/{low:08X}:{ordinal:012}:{copy}"
        )?;
        match self.end {
            Self::LAST => Ok(()),
            end => write!(f, ":{end}"),
        }
    }
}

pub fn token(name: &str) -> impl fmt::Display {
    utf8_percent_encode(name, ESCAPED)
}

/// Returns a line's subjects, under `prefix`. Only a `TRUNCATE` has more than one.
pub fn subjects(prefix: &str, txn: &Transaction, line: Line) -> Vec<String> {
    let of_names = |schema: &[u8], table: &[u8], op: &str| {
        let [schema, table] = [schema, table].map(|it| utf8(it, txn.database.encoding));
        format!("{prefix}.{}.{}.{op}", token(&schema), token(&table))
    };
    let of_table = |table: &Table, op| {
        let root = table.lineage().last().unwrap_or(table);
        of_names(&root.schema, &root.name, op)
    };
    vec![match line {
        Line::Begin => format!("{prefix}.begin"),
        Line::Commit => format!("{prefix}.commit"),
        Line::Gap => format!("{prefix}.gap"),
        Line::Change(change, _) => match *change {
            Change::Insert { table, .. } => of_table(table, "insert"),
            Change::Update { table, .. } => of_table(table, "update"),
            Change::Delete { table, .. } => of_table(table, "delete"),
            Change::Truncate { tables, .. } => {
                let mut all: Vec<_> = tables.iter().map(|it| of_table(it, "truncate")).collect();
                all.sort();
                all.dedup();
                return all;
            }
            Change::Schema(it) => of_names(&it.schema, &it.name, LineWriter::schema_op(&it.change)),
            Change::Message { .. } => format!("{prefix}.message"),
            Change::LargeObject(it) => format!("{prefix}.{}", it.op()),
            Change::Fault { .. } => unreachable!("a feed delivers no fault"),
        },
    }]
}
