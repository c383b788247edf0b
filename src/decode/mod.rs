//! WAL records to committed transactions.
