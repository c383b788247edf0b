//! The orders that `waltee target` gives to a target.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Order {
    Retry,
    Skip,
    /// Skips only the changes to this table, as `schema.name`.
    SkipTable(String),
    /// One table, as `schema.name`, or all.
    Recopy(Option<String>),
}
