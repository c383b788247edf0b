//! The orders that `waltee target` gives to a target.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Order {
    Retry,
    Skip,
    /// One table, as `schema.name`, or all.
    Recopy(Option<String>),
}
