//! Large objects in a top-off, which keep their OIDs and their owners.

use std::collections::HashMap;

use crate::apply::{BoundStatement, Input, TextArray, quote};
use crate::change::LargeObjectEvent;
use crate::datum::Encoding;
use crate::names::utf8;
use crate::wal::{Oid, Xid};

/// `INV_WRITE`.
const FOR_WRITING: i32 = 0x20000;

/// The objects that skipped transactions have changed, each with the first of those.
#[derive(Default)]
pub struct SkippedObjects(HashMap<Oid, (Xid, Skipped)>);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Skipped {
    /// The restored database does not have the object.
    Creation,
    Change,
}

impl SkippedObjects {
    pub fn skip(&mut self, xid: Xid, event: &LargeObjectEvent) {
        let skipped = match event {
            LargeObjectEvent::Create { .. } => Skipped::Creation,
            _ => Skipped::Change,
        };
        if let Ok(oid) = event.oid() {
            self.0.entry(oid).or_insert((xid, skipped));
        }
    }

    /// Returns what a change that is not skipped depends on, if anything.
    pub fn apply(&mut self, event: &LargeObjectEvent) -> Option<(Xid, Skipped)> {
        let oid = event.oid().ok()?;
        match event {
            LargeObjectEvent::Create { .. } => {
                self.0.remove(&oid).filter(|it| it.1 == Skipped::Change)
            }
            LargeObjectEvent::Unlink { .. } => self.0.remove(&oid),
            _ => self.0.get(&oid).copied(),
        }
    }
}

pub fn statements(event: &LargeObjectEvent, encoding: Encoding) -> Vec<BoundStatement> {
    let statement = |sql: &str, arrays| BoundStatement {
        sql: sql.to_owned(),
        input: Input::Arrays(arrays),
        expected_rows: None,
    };
    let numbers =
        |oid: &Oid, position: &u64| TextArray::from_iter([oid.to_string(), position.to_string()]);
    match event {
        LargeObjectEvent::Create { oid, owner } => vec![
            statement(
                "SELECT lo_create(($1::text[])[1]::oid)",
                vec![numbers(oid, &0)],
            ),
            statement(
                &format!(
                    "ALTER LARGE OBJECT {oid} OWNER TO {}",
                    quote(&utf8(owner, encoding))
                ),
                Vec::new(),
            ),
        ],
        // The rest of its pages may hold what a skipped transaction wrote.
        LargeObjectEvent::Write {
            oid,
            offset,
            data,
            kept,
        } => {
            let (offset, data) = kept.changed(*offset, data);
            vec![statement(
                "SELECT lo_put(($1::text[])[1]::oid, $1[2]::bigint, ($2::bytea[])[1])",
                vec![numbers(oid, &offset), TextArray::from_iter([data])],
            )]
        }
        LargeObjectEvent::Truncate { oid, length } => vec![statement(
            &format!(
                "SELECT lo_truncate64(fd, $1[2]::bigint), lo_close(fd) FROM lo_open(($1::text[])[1]::oid, {FOR_WRITING}) fd"
            ),
            vec![numbers(oid, length)],
        )],
        LargeObjectEvent::Unlink { oid } => {
            vec![statement(
                "SELECT lo_unlink(($1::text[])[1]::oid)",
                vec![numbers(oid, &0)],
            )]
        }
        LargeObjectEvent::Undecoded | LargeObjectEvent::Fault { .. } => Vec::new(),
    }
}
