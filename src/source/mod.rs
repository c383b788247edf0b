//! One source: the wiring and supervision of its parts.

mod config;
mod decoding;
mod offline;
mod opening;
mod retention;
mod running;
mod seeding;
mod supervisor;
mod vitals;

pub use config::{Config, SourceConfig};
pub use offline::{Replay, record};
pub use supervisor::Fleet;
pub use vitals::{Overview, Parts, Phase, Vitals};
