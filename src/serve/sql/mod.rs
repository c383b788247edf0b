//! SQL on the port. It runs on the standby, in a session of the client's own role.
//!
//! `relay` passes messages to a [`Backend`] one at a time, after `rewrite` has pointed what they
//! say of slots at waltee's own (`slots`). `snapshot` ties a new slot to what the standby shows.

mod backend;
mod relay;
mod rewrite;
mod slots;
mod snapshot;

pub(super) use self::backend::{Backend, Outcome, Relay};
pub(super) use self::rewrite::check_statement_count;
pub(super) use self::snapshot::SnapshotAction;
