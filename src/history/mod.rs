//! The retained change log as a record of the past: searched, or applied to a restored database.
//!
//! Both read the files directly, so they work whether or not waltee is running.

mod context;
mod log;
mod query;
mod search;
mod time;
pub mod topoff;
mod words;

pub use log::LogHistory;
use log::unreadable;
pub use query::{Query, parse_xid};
