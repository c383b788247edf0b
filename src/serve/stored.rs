//! What the port keeps of its standbys across a restart.

use serde::{Deserialize, Serialize};

use crate::store::disk::Format;
use crate::stored::pin;

/// A list of [`StandbyHorizons`].
pub const STANDBYS: Format = Format::new("standbys", 1);

#[derive(PartialEq, Eq, Serialize, Deserialize)]
pub struct StandbyHorizons {
    /// The slot that the standby named, or else its `application_name`.
    pub name: String,
    pub is_slot: bool,
    /// Each has its epoch in the upper half.
    pub xmin: Option<u64>,
    pub catalog_xmin: Option<u64>,
}

pin!(horizons: STANDBYS, StandbyHorizons);
