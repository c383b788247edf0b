//! The names of slots.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::SlotError;

/// From 1 to 63 lower-case letters, digits and underscores, and so safe as the name of a file.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct SlotName(String);

impl SlotName {
    pub const LONGEST: usize = 63;

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for SlotName {
    type Err = SlotError;

    fn from_str(name: &str) -> Result<Self, SlotError> {
        let allowed = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_');
        let shown = || name.chars().take(Self::LONGEST + 1).collect();
        let fault = match name.len() {
            0 => "is too short",
            size if size > Self::LONGEST => return Err(SlotError::NameTooLong(shown())),
            _ if name.bytes().all(allowed) => return Ok(Self(name.to_owned())),
            _ => "contains invalid character",
        };
        Err(SlotError::InvalidName(shown(), fault))
    }
}

impl TryFrom<String> for SlotName {
    type Error = SlotError;

    fn try_from(name: String) -> Result<Self, SlotError> {
        name.parse()
    }
}

impl fmt::Display for SlotName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
