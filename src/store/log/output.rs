//! What the decoder writes its transactions to.

use crate::change::Transaction;
use crate::store::entry::{Begin, Definition, DefinitionId};
use crate::store::{Spill, Spilled, disk};
use crate::wal::Lsn;

/// Takes each transaction as the definitions that it needs, `begin`, its events, and `end`.
pub trait Output {
    /// The same definition may come with every transaction.
    fn define(&mut self, definition: &Definition) -> disk::Result<()>;

    fn begin(&mut self, begin: Begin) -> disk::Result<()>;

    /// Adds whole entries.
    fn append(&mut self, events: &[u8]) -> disk::Result<()>;

    /// Adds the events that the transaction which commits at `lsn` has spilled.
    fn append_spilled(&mut self, _lsn: Lsn, spill: &Spill, spilled: Spilled) -> disk::Result<()> {
        spill.for_each_block(spilled, |events| self.append(events))
    }

    fn end(&mut self, end_lsn: Lsn) -> disk::Result<()>;

    /// Adds a transaction that says why the changes around it cannot be known.
    fn gap(&mut self, lsn: Lsn, end_lsn: Lsn, reason: String) -> disk::Result<()> {
        let (id, gap) = (
            DefinitionId::default(),
            Transaction::gap(lsn, end_lsn, reason),
        );
        self.define(&Definition::of_database(id, &gap.database))?;
        self.begin(Begin {
            lsn,
            end_lsn,
            first_lsn: gap.first_lsn,
            xid: gap.xid,
            time: gap.time,
            database: id,
            origin: gap.origin,
            outcome: gap.outcome,
        })?;
        self.end(end_lsn)
    }
}
