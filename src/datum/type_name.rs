//! The names of types, as `format_type` prints them.

use serde::{Deserialize, Serialize};

use super::Name;
use crate::wal::Oid;

/// What it takes to name a type in SQL. An array is named after its element, which all fields
/// but `array` then describe.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TypeName {
    pub oid: Oid,
    pub schema: Name,
    pub name: Name,
    pub array: bool,
    /// The C symbol of the type's `typmodout`, if it has one.
    pub modifier_output: Option<Name>,
}
