//! One source: the wiring and supervision of its parts.

mod adoption;
mod decoding;
mod file_server;
mod offline;
mod opening;
mod receiving;
mod reloading;
mod retention;
mod running;
mod seeding;
mod spare;
mod state;
mod supervisor;

pub use adoption::AdoptRequest;
pub use offline::{Replay, Unsent, record};
pub use reloading::{Reloaded, Reloading};
pub use spare::differences_from_first;
pub use state::{Overview, Phase, SourceHandles, SourceState};
pub use supervisor::Supervisor;
