//! WAL positions, parsed and printed apart from the product's own.

use std::fmt;

/// A position in the WAL.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Lsn(pub u64);

impl Lsn {
    /// Parses PostgreSQL's `16/B374D848`.
    #[track_caller]
    pub fn parse(text: &str) -> Self {
        let half = |digits| u64::from_str_radix(digits, 16).ok();
        (text.split_once('/'))
            .and_then(|(high, low)| Some(Self(half(high)? << 32 | half(low)?)))
            .unwrap_or_else(|| panic!("{text:?} is not an LSN"))
    }
}

impl fmt::Display for Lsn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:X}/{:X}", self.0 >> 32, self.0 as u32)
    }
}

impl fmt::Debug for Lsn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
