//! The vocabulary of decoded transactions, shared by the decoder, the change log and the formats.

mod context;
mod data_type;
mod event;
mod large_object;
mod row;
mod row_change;
#[cfg(any(fuzzing, test))]
pub mod sample;
mod schema;
pub mod stored;
mod table;
mod transaction;

pub use context::Context;
pub use data_type::DataType;
pub use event::{Change, Event, OldRow};
pub use large_object::{Kept, LOBLKSIZE, LargeObjectEvent};
pub use row::{Row, RowWriter, Treatment, Value, WithResidue, expand, print_raw_from};
pub use row_change::{Operation, Projection, RowChange};
pub use schema::{SchemaChange, SchemaColumn, SchemaDetails, SchemaEvent};
pub use table::{
    Actions, BaseType, Column, Generated, Key, Listing, Publication, ReplicaIdentity, Table,
    TableKind,
};
pub use transaction::{Database, Origin, Outcome, Prepared, Transaction};
