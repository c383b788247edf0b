//! One source: the wiring and supervision of its parts.

mod decoding;
mod offline;
mod opening;
mod retention;
mod running;
mod seeding;
mod supervisor;
mod vitals;

pub use offline::{Replay, record};
pub use supervisor::Fleet;
pub use vitals::{Overview, Phase, SourceHandles, SourceState};
