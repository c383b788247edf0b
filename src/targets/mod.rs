//! Targets: the consumers that waltee runs itself.
//!
//! Each pair of a target and a source has a `Worker` on a thread of its own, with a slot that
//! retains the change log for it. A kind of target is one function, which finds its stored
//! position, opens a `Feed` there and runs until a [`Halt`]. The `runner` then calls it again: at
//! once, after a pause, or when an operator says so. Nothing is kept from one call to the next, so
//! every failure is recovered from as a crash is.

mod baseline;
mod command;
mod config;
pub mod control;
mod feed;
mod file;
pub mod filter;
mod halt;
mod hold;
mod lines;
mod nats;
mod output;
mod postgres;
mod runner;
mod running;
mod slot;
mod source;
mod status;
mod stored;
mod succession;
mod worker;

pub use config::{
    CommandConfig, FileConfig, NatsConfig, PostgresConfig, PostgresMode, TargetConfig, TargetKind,
};
pub use filter::Filter;
pub use halt::Halt;
pub use postgres::{schema, verify};
pub use running::Targets;
pub use slot::PLUGIN;
pub use source::TargetSource;
pub use status::{ConsumerState, Copying, TableCheck, TargetState, TargetStatus, Verdict};
