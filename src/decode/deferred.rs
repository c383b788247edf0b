//! Events that can be completed only when their transaction ends.
//!
//! Below `wal_level=logical`, a `TRUNCATE` shows only as a new file for each of its tables in turn.
//! Tables with foreign keys between them must be truncated together, so consecutive ones become
//! one event.

use rustc_hash::FxHashSet;

use crate::store::entry::{self, DefinitionId, Stamp};
use crate::store::{Output, disk};
use crate::wal::Oid;

pub enum Deferred {
    Truncate {
        table: Oid,
        definition: DefinitionId,
    },
}

/// Passes a transaction's events on to the log, completing the deferred ones.
pub struct Completer<'a> {
    log: &'a mut dyn Output,
    /// The `TRUNCATE` that may get more tables: its last record so far, and its tables.
    stamp: Option<Stamp>,
    definitions: Vec<DefinitionId>,
    tables: FxHashSet<Oid>,
}

impl<'a> Completer<'a> {
    pub fn new(log: &'a mut dyn Output) -> Self {
        Self {
            log,
            stamp: None,
            definitions: Vec::new(),
            tables: FxHashSet::default(),
        }
    }

    pub fn append(&mut self, entry: &[u8]) -> disk::Result<()> {
        self.flush()?;
        self.log.append(entry)
    }

    pub fn complete(&mut self, stamp: Stamp, deferred: Deferred) -> disk::Result<()> {
        let Deferred::Truncate { table, definition } = deferred;
        // One statement runs in one subtransaction, and truncates no table twice.
        if self.stamp.is_some_and(|last| last.xid != stamp.xid) || self.tables.contains(&table) {
            self.flush()?;
        }
        self.stamp = Some(stamp);
        self.definitions.push(definition);
        self.tables.insert(table);
        Ok(())
    }

    pub fn flush(&mut self) -> disk::Result<()> {
        let Some(stamp) = self.stamp.take() else {
            return Ok(());
        };
        let mut event = Vec::new();
        entry::write_truncate(&mut event, stamp, &self.definitions, false, false);
        self.definitions.clear();
        self.tables = FxHashSet::default();
        self.log.append(&event)
    }
}
