//! The orders that `waltee target` gives to a target.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::{Status, Targets};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Order {
    Retry,
    Skip,
    /// One table, as `schema.name`, or all.
    Recopy(Option<String>),
}

impl Targets {
    // SHIM: make `Targets::order` public, and call it and `list` from `control`.
    pub async fn control(&self, order: Option<(String, Order)>) -> Result<Vec<Status>> {
        if let Some((target, order)) = order {
            (self.order(&target, order).await).map_err(anyhow::Error::msg)?;
        }
        Ok(self.list())
    }
}
