//! The format of the cache's two files.

use serde::{Deserialize, Serialize};

use crate::store::disk::Format;
use crate::stored::pin;

/// After the header, which is padded with zeros, one file has a page for each slot and the other an
/// [`Entry`]. Files of any other version are emptied, since they are only a hint.
pub const PAGE_CACHE: Format = Format::new("page-cache", 1);

/// The CRC-32C of a page. A slot with zeros here is empty.
pub type Checksum = [u8; 4];

/// Arrays make its size fixed.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Entry {
    pub page_id: [u8; 8],
    pub checksum: Checksum,
}

pin!(entry: PAGE_CACHE, Entry);
