//! The names of slots.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::wire::{SqlError, SqlState};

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
    type Err = SqlError;

    fn from_str(name: &str) -> Result<Self, SqlError> {
        let allowed = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_');
        let (state, fault) = match name.len() {
            0 => (SqlState::INVALID_NAME, "is too short"),
            size if size > Self::LONGEST => (SqlState::NAME_TOO_LONG, "is too long"),
            _ if name.bytes().all(allowed) => return Ok(Self(name.to_owned())),
            _ => (SqlState::INVALID_NAME, "contains invalid character"),
        };
        let shown: String = name.chars().take(Self::LONGEST + 1).collect();
        let remedy = "use 1 to 63 lower-case letters, digits and underscores";
        let message = format!("replication slot name {shown:?} {fault}; {remedy}");
        Err(SqlError::new(state, message))
    }
}

impl TryFrom<String> for SlotName {
    type Error = SqlError;

    fn try_from(name: String) -> Result<Self, SqlError> {
        name.parse()
    }
}

impl fmt::Display for SlotName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
