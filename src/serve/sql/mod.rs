//! SQL on the port. It runs on the standby, in a session of the client's own role.
//!
//! `statement` splits a query and tells what each part does, and `rewrite` points what it says of
//! slots and sessions at waltee's own, with the SQL in `substitutes`. `relay` passes it to a
//! [`Backend`], one `exchange` at a time. Before a statement, `state` hands the server what it has
//! to know and `changes` the rows of the slots that it reads; afterwards `calls` does what it asked
//! for. `writes` moves a transaction to the primary, by its `journal`. `snapshot` ties a new slot
//! to what the standby shows.

mod backend;
mod calls;
mod changes;
mod client;
mod duplicates;
mod exchange;
#[cfg(any(fuzzing, test))]
pub mod fuzz;
mod journal;
mod prepared;
mod refusal;
mod relay;
mod rewrite;
mod sessions;
mod snapshot;
mod state;
mod statement;
mod substitutes;
mod tokens;
mod writes;

pub(super) use self::backend::{Backend, Outcome};
pub(super) use self::sessions::Relay;
pub(super) use self::snapshot::SnapshotAction;
pub(super) use self::statement::check_statement_count;
