//! What the decoder writes its transactions to.

use crate::change::{Database, Outcome};
use crate::datum::{Encoding, Name};
use crate::store::disk;
use crate::store::entry::{Begin, Definition, DefinitionId};
use crate::wal::{Lsn, Oid, Timestamp, Xid};

/// Takes each transaction as the definitions that it needs, `begin`, its events, and `end`.
pub trait Output {
    /// Returns the same definition may come with every transaction.
    fn define(&mut self, definition: &Definition) -> disk::Result<()>;

    fn begin(&mut self, begin: Begin) -> disk::Result<()>;

    /// Adds whole entries.
    fn append(&mut self, events: &[u8]) -> disk::Result<()>;

    fn end(&mut self, end_lsn: Lsn) -> disk::Result<()>;

    /// Adds a transaction that says why the changes around it cannot be known.
    fn gap(&mut self, lsn: Lsn, end_lsn: Lsn, reason: String) -> disk::Result<()> {
        let id = DefinitionId::default();
        let none = Database {
            oid: Oid::INVALID,
            name: Name::default(),
            encoding: Encoding::SQL_ASCII,
            bytewise_collation: true,
        };
        self.define(&Definition::of_database(id, &none))?;
        self.begin(Begin {
            lsn,
            end_lsn,
            first_lsn: lsn,
            xid: Xid::INVALID,
            time: Timestamp::default(),
            database: id,
            origin: None,
            outcome: Outcome::Gap(reason),
        })?;
        self.end(end_lsn)
    }
}
