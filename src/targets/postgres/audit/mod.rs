//! `mode = "history"`: each change becomes an entry of one audit table.
//!
//! The `sink` writes the `entries`. Beside them it keeps, for each target and source, a `trail`: how far
//! it is complete, and where a failover or another cluster has broken its order. And it keeps a
//! version of each of the source's `tables` for whatever happened to that as a whole. From those
//! three, `row_as_of.sql` tells what a row was, or that it cannot know. The `baselines` give it the rows
//! that no change has.

mod baselines;
mod entries;
mod install;
mod sink;
mod stored;
mod table;
mod tables;
mod trail;

pub use baselines::request_baseline;
pub use sink::AuditTable;
