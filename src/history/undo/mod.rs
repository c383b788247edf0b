//! Undoing transactions on the live primary.
//!
//! The `walk` reads the history from the first of them to its end, and the `ledger` follows each row that
//! they touched: what it is now, and what it would be without them. The `script` lists those rows, and
//! `apply.sql` writes them. That runs on the primary, and so knows what the history cannot: the foreign
//! keys, the unique indexes, and whether the rows are still the same.

mod family;
mod large_objects;
mod ledger;
mod report;
mod script;
mod walk;

pub use walk::Undo;
