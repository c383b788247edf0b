//! One source: the wiring and supervision of its parts.

mod decoding;
mod file_server;
mod offline;
mod opening;
mod retention;
mod running;
mod seeding;
mod state;
mod supervisor;

pub use offline::{Replay, record};
pub use state::{Overview, Phase, SourceHandles, SourceState};
pub use supervisor::Supervisor;
