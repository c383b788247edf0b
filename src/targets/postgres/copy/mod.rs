//! Copying tables from the standby.
//!
//! A *round* takes one exact snapshot, and brings a staging table at the target up to it for each
//! table that is wanted. When the feed has come to the snapshot's position, the staged rows replace
//! the source's in one transaction, and the table streams from there.
//!
//! The other tables stream during a round, and so may pass its position. Then the feed waits for
//! a second round, which moves only the rows that have changed. That is also how a round goes on
//! from one that a crash has cut off.

mod chunk;
mod copier;
mod large_objects;
mod publish;
mod queue;
mod round;

pub use copier::{Copier, CopyPace};
pub use large_objects::copy_large_objects;
