//! The retained change log as a record of the past: searched, undone, or applied to a restored database.
//!
//! All read the files directly, so they work whether or not waltee is running.

mod context;
mod log;
mod query;
mod search;
mod time;
pub mod topoff;
pub mod undo;
mod words;

pub use log::LogHistory;
use log::unreadable;
pub use query::{Query, parse_xid};
