//! Reading a source's tables at its standby, for a copy or a comparison.

mod listing;
mod plan;
mod reader;

pub use listing::{ListedTable, tables};
pub use plan::CopyPlan;
pub use reader::{CopyReader, CopyReaders, standby_failure};
