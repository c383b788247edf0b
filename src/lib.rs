//! `tee` for PostgreSQL's write-ahead log.
//!
//! waltee is a program, and this library is its inside: [`main`] is the only public item. A
//! module uses only those in the groups above it; `docs/architecture.md` follows a change
//! through them.

mod admission;
mod alerts;
mod backoff;
mod datum;
mod stored;
mod text;
mod threads;
mod wal;
mod wire;

mod names;

mod catalog;
mod change;

mod format;
mod store;

mod decode;
mod edge;
mod withholding;

mod upstream;

mod apply;
mod config;
mod serve;
mod targets;

mod history;

mod cli;
mod control;
mod ops;
mod source;

#[cfg(any(fuzzing, test))]
pub mod fuzz;

pub use cli::main;
