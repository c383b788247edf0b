//! Character encodings.

use serde::{Deserialize, Serialize};

/// An encoding, by its number in `pg_database.encoding`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Encoding(pub u8);

impl Encoding {
    pub const SQL_ASCII: Self = Self(0);
    pub const UTF8: Self = Self(6);
}
