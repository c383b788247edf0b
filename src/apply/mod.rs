//! Turning row changes into SQL, and running it in another database.
//!
//! A [`Binding`] pairs a source's table with a [`TargetTable`], and builds [`BoundStatement`]s for
//! an [`ApplySession`] to run. Names are quoted, and values travel as bound arrays of text, one
//! for each column, so one statement takes any number of rows. A [`NetBatch`] merges many changes
//! into a few such statements, and sends many inserts by `COPY`.

mod batch;
mod binding;
mod client;
mod copy;
mod error;
mod session;
mod snapshot;
mod sql;
mod statement;
mod table;
mod type_check;
mod types;
mod values;
mod writes;

pub use batch::{BatchStatements, MirroredTable, NetBatch, load};
pub use binding::{Binding, StatementBuilder, StatementKind, values_at, with_old_key};
pub use client::{CachingClient, Params};
pub use error::ApplyError;
pub use session::{ApplySession, SETTINGS};
pub use snapshot::SnapshotTable;
pub use sql::{list, literal, qualified, quote};
pub use statement::{BoundStatement, Input, TextArray};
pub use table::{TargetColumn, TargetTable};
pub use type_check::TypeCheck;
pub use types::{COLUMN_TYPE, column_type, describe_type, split_modifier};
pub use values::{
    as_at_source, fields_type, moved_value, parameter_rows, printed, reshape, same_fields,
    source_text, transfer_encoding,
};
pub use writes::{apply_alone, merge, statements};
