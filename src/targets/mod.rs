//! Targets: the consumers that waltee runs itself.
//!
//! Each pair of a target and a source has a [`Worker`] on a thread of its own, with a slot that
//! holds the change log for it. A kind of target is one function, which finds out where it stood,
//! opens a [`Feed`] there and runs until a [`Halt`]. The worker then calls it again: at once,
//! after a pause, or when an operator says so. Nothing is kept from one call to the next, so every
//! failure is recovered from as a crash is.

mod config;
pub mod control;
mod feed;
mod file;
pub mod filter;
mod halt;
mod hold;
mod lines;
mod nats;
mod postgres;
mod roster;
mod status;
mod worker;

pub use config::{Kind, TargetConfig};
pub use feed::{Feed, Item};
pub use file::FileConfig;
pub use filter::Filter;
pub use halt::{Halt, Obstacle, Stop};
pub use hold::{PLUGIN, Position};
pub use nats::NatsConfig;
pub use postgres::{Mode, PostgresConfig};
pub use roster::Targets;
pub use status::{Copying, State, Status};
pub use worker::{Source, Worker};
