//! Positions in the WAL, and the segment files that hold them.

use std::fmt;
use std::ops::{Add, AddAssign};
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, Immutable};

use super::Timeline;

/// An `XLogRecPtr`: a byte position in the WAL.
#[derive(
    Clone,
    Copy,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    FromBytes,
    Immutable,
)]
pub struct Lsn(pub u64);

impl Lsn {
    /// `0/0`, which the protocol uses for "no position".
    pub const ZERO: Self = Self(0);
    pub const MAX: Self = Self(u64::MAX);

    /// The bytes from `earlier` to here, or zero if `earlier` is not.
    pub fn since(self, earlier: Self) -> u64 {
        self.0.saturating_sub(earlier.0)
    }
}

impl Add<u64> for Lsn {
    type Output = Self;

    fn add(self, bytes: u64) -> Self {
        Self(self.0.saturating_add(bytes))
    }
}

impl AddAssign<u64> for Lsn {
    fn add_assign(&mut self, bytes: u64) {
        *self = *self + bytes;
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

#[derive(Debug, thiserror::Error)]
#[error("\"{0}\" is not an LSN; write one like 16/B374D848")]
pub struct InvalidLsn(String);

impl FromStr for Lsn {
    type Err = InvalidLsn;

    fn from_str(text: &str) -> Result<Self, InvalidLsn> {
        text.split_once('/')
            .and_then(|(high, low)| Some(u64::from(hex(high)?) << 32 | u64::from(hex(low)?)))
            .map(Self)
            .ok_or_else(|| InvalidLsn(text.to_owned()))
    }
}

fn hex(digits: &str) -> Option<u32> {
    let plain = digits.len() <= 8 && digits.bytes().all(|b| b.is_ascii_hexdigit());
    u32::from_str_radix(digits, 16).ok().filter(|_| plain)
}

/// A cluster's `wal_segment_size`: a power of two from 1 MiB to 1 GiB.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SegmentSize(u64);

impl SegmentSize {
    pub fn bytes(self) -> u64 {
        self.0
    }

    /// How far into its segment `lsn` lies.
    pub fn offset(self, lsn: Lsn) -> u64 {
        lsn.0 & (self.0 - 1)
    }

    /// The start of the segment that holds `lsn`.
    pub fn floor(self, lsn: Lsn) -> Lsn {
        Lsn(lsn.0 - self.offset(lsn))
    }

    /// PostgreSQL's name for the segment that holds `lsn`.
    pub fn file_name(self, timeline: Timeline, lsn: Lsn) -> String {
        let within = (lsn.0 & 0xFFFF_FFFF) / self.0;
        format!("{:08X}{:08X}{within:08X}", timeline.0, lsn.0 >> 32)
    }

    /// The timeline and first position of the segment named `name`, if it is such a name.
    pub fn parse_file_name(self, name: &str) -> Option<(Timeline, Lsn)> {
        let part = |n: usize| hex(name.get(n * 8..n * 8 + 8)?);
        let low = u32::try_from(u64::from(part(2)?) * self.0).ok()?;
        let start = Lsn(u64::from(part(1)?) << 32 | u64::from(low));
        (name.len() == 24).then_some((Timeline(part(0)?), start))
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{0} bytes is not a WAL segment size, which is a power of two from 1 MiB to 1 GiB")]
pub struct InvalidSegmentSize(u64);

impl TryFrom<u64> for SegmentSize {
    type Error = InvalidSegmentSize;

    fn try_from(bytes: u64) -> Result<Self, InvalidSegmentSize> {
        if bytes.is_power_of_two() && (1 << 20..=1 << 30).contains(&bytes) {
            Ok(Self(bytes))
        } else {
            Err(InvalidSegmentSize(bytes))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_lsn_reads_as_postgresql_writes_it() {
        assert_eq!("16/B374D848".parse::<Lsn>().unwrap(), Lsn(0x16_B374_D848));
        assert_eq!("0/00000000".parse::<Lsn>().unwrap(), Lsn::ZERO);
        assert_eq!(Lsn(0x16_0000_0848).to_string(), "16/848");
        for bad in ["", "16", "/1", "1/+2", "1/123456789", "1/2/3"] {
            assert!(bad.parse::<Lsn>().is_err(), "{bad}");
        }
    }

    #[test]
    fn segment_names_follow_the_segment_size() {
        let size = SegmentSize::try_from(64 << 20).unwrap();
        let name = size.file_name(Timeline(2), Lsn(0x16_B374_D848));
        assert_eq!(name, "00000002000000160000002C");
        let start = Lsn(0x16_B000_0000);
        assert_eq!(size.parse_file_name(&name), Some((Timeline(2), start)));
        assert_eq!(size.parse_file_name("000000020000001600000040"), None);
        assert_eq!(size.parse_file_name(&format!("{name}.partial")), None);
    }
}
