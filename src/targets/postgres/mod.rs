//! A PostgreSQL database as a target.
//!
//! The `applier` reads the feed into a `sink`, which is a `mirror` or an `audit` table. The sink
//! turns changes into statements, and the `pipeline` commits them together with the new position,
//! which is kept in the `state` tables. Beside the stream, a mirror follows `sequences` and can
//! `verify` itself.

mod applier;
mod audit;
mod copy;
mod details;
mod jobs;
mod large_objects;
mod layout;
mod mapping;
mod mirror;
mod orders;
mod pipeline;
pub mod schema;
mod scope;
mod sequences;
mod sink;
mod stage;
mod standby;
mod state;
mod stopped;
mod stored;
mod types;
pub mod verify;

pub use applier::run;
pub use audit::request_baseline;
pub use jobs::start_jobs;
pub use orders::{recopy, skip_tables};
pub use standby::Baseline;
