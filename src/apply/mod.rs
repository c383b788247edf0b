//! Turning row changes into SQL, and running it in another database.
//!
//! A [`Binding`] pairs a source's table with a [`TargetTable`], and builds [`BoundStatement`]s for
//! an [`ApplySession`] to run. Names are quoted, and values travel as bound arrays of text, one
//! for each column, so one statement takes any number of rows.

mod binding;
mod error;
mod session;
mod sql;
mod statement;
mod table;

pub use binding::{Binding, StatementBuilder, StatementKind, values_at, with_old_key};
pub use error::ApplyError;
pub use session::{ApplySession, Params, SETTINGS};
pub use sql::{list, literal, qualified, quote};
pub use statement::{BoundStatement, TextArray};
pub use table::{TargetColumn, TargetTable};
