//! `kind = "file"`: JSON lines in numbered files, each transaction exactly once.

mod open_file;
mod series;
mod stored;

pub use series::run;
