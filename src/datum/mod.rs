//! Stored values to the text that PostgreSQL's output functions print.
//!
//! The text is in the database's encoding, and is that of a session with `DateStyle = ISO`,
//! `TimeZone = UTC`, `IntervalStyle = postgres`, `extra_float_digits = 1`, `bytea_output = hex`,
//! `lc_monetary = C` and an empty `search_path`.

mod encoding;
mod name;
mod print;
mod stored;
mod type_name;

pub use encoding::Encoding;
pub use name::Name;
pub use print::{Context, Field, ObjectKind, ObjectNames, Scalar, Shape, Type};
pub use stored::{Fields, HeapTuple, Layout, Stored, ToastPointer};
pub use type_name::TypeName;

/// Stored bytes are not a value of their type. It says what was wrong with them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Malformed(pub &'static str);
