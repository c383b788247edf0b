//! Watching the sources: `waltee check` beforehand, then `waltee status`, metrics and the page.
//!
//! The last three show one [`Report`], which is gathered when it is asked for. In between, only a
//! [`Trend`](trend::Trend) of each source is kept up, by one timer for all of them.

mod chart;
mod check;
mod faults;
pub mod fleet;
mod gather;
mod holders;
mod http;
mod metrics;
mod monitor;
mod page;
mod report;
mod trend;
mod view;
mod watcher;

pub use check::{Findings, check, describe};
pub use http::HttpPort;
pub use monitor::Monitor;
pub use report::{Fault, Progress, Report, SourceReport, bytes, seconds};
