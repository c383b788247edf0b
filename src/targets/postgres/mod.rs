//! A PostgreSQL database as a target.
//!
//! The `applier` reads the feed into a `sink`, which is a `mirror` or an `audit` table. The sink
//! turns changes into statements, and the `pipeline` commits them together with the new position,
//! which is kept in the `state` tables.

mod applier;
mod audit;
mod batch;
mod copy;
mod layout;
mod mirror;
mod pipeline;
mod scope;
mod sink;
mod state;
mod stored;
mod types;

pub use applier::run;
pub use state::recopy;
