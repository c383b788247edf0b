//! `kind = "command"`: a program reads the feed, and answers `ok` for each transaction that it has stored.

mod exchange;
mod program;

pub use exchange::run;
