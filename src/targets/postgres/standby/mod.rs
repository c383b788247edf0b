//! Reading a source's tables at its standby, for a copy, a baseline or a comparison.

mod baseline;
mod listing;
mod plan;
mod reader;

pub use baseline::{Baseline, BaselineTable, moment_before};
pub use listing::{ListedTable, tables};
pub use plan::CopyPlan;
pub use reader::{CopyReader, CopyReaders, standby_failure};
