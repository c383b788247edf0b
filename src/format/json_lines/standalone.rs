//! Lines for files, messages and searches, where no connection tells whose they are.

use super::{JsonLines, Step, start_line};
use crate::change::{Event, SchemaChange, Transaction};
use crate::format::cache::TableCache;
use crate::format::errors::Result;
use crate::wal::{Lsn, Major};

/// Each line names its source, and each change has its transaction's time. A method appends one
/// object and no newline. After an error, `out` may end with a part of one.
pub struct Standalone(JsonLines);

impl Standalone {
    pub fn new(source: &str, major: Major) -> Self {
        Self(JsonLines {
            major,
            types: false,
            only_local: false,
            begin_pending: false,
            tables: TableCache::default(),
            source: Some(source.into()),
        })
    }

    pub fn begin(&self, txn: &Transaction, out: &mut Vec<u8>) -> Result {
        self.0.write_boundary("begin", txn, Step::Commit, out)
    }

    /// What could not be decoded is written as such. A caller that must not pass it checks first.
    pub fn event(
        &mut self,
        txn: &Transaction,
        event: &Event,
        ordinal: u64,
        out: &mut Vec<u8>,
    ) -> Result {
        self.0.write_event(txn, event, ordinal, out)
    }

    pub fn commit(&self, txn: &Transaction, out: &mut Vec<u8>) -> Result {
        self.0.write_boundary("commit", txn, Step::Commit, out)
    }

    pub fn gap(&self, lsn: Lsn, cause: &str, out: &mut Vec<u8>) {
        let mut line = start_line("gap", self.0.source.as_deref(), out);
        line.plain("lsn", lsn);
        line.string("cause", cause);
    }

    /// The `op` of a schema event's line.
    pub fn schema_op(change: &SchemaChange) -> &'static str {
        super::schema::op(change)
    }
}
