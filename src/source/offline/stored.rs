//! What a recording stores beside its WAL. A change here is a change of format.

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::store::disk::Format;
use crate::stored::pin;

/// The format of a [`Manifest`]. Its version is also that of the recording's WAL file.
pub const MANIFEST: Format = Format::new("recording", 1);

#[derive(Serialize, Deserialize)]
pub struct Manifest {
    pub system_id: u64,
    pub major: u16,
    pub segment_size: u64,
    /// The LSN as of which the seed's rows are visible.
    pub seed_end: u64,
    /// The LSN at which the WAL ends.
    pub end: u64,
    /// The catalog's seed in postcard's encoding, compressed with zstd.
    pub seed: ByteBuf,
}

pin!(manifest: MANIFEST, Manifest, crate::catalog::stored::Seed);
