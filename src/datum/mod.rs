//! Stored values to the text that PostgreSQL's output functions print.
//!
//! The text is in the database's encoding, and is that of a session with `DateStyle = ISO`,
//! `TimeZone = UTC`, `IntervalStyle = postgres`, `extra_float_digits = 1`, `bytea_output = hex`,
//! `lc_monetary = C` and an empty `search_path`.

mod array;
mod charset;
mod container;
mod encoding;
mod extension;
mod float;
mod geometric;
mod ident;
mod infix;
mod input;
mod jsonb;
mod jsonpath;
mod name;
mod network;
mod numeric;
mod print;
mod quote;
mod scalar;
mod stored;
mod system;
#[cfg(test)]
mod tests;
mod text_search;
mod time;
mod type_name;
mod write;
mod xml;

pub use array::array_elements;
pub use encoding::{Conversion, Encoding, EncodingError};
pub use ident::{quote_identifier, quote_qualified};
pub use name::Name;
pub use print::{Context, Field, ObjectKind, ObjectNames, Shape, Type};
pub use scalar::{Scalar, bytea as write_bytea};
pub use stored::{Fields, HeapTuple, Layout, Stored};
pub use time::timestamptz as write_timestamptz;
pub use type_name::TypeName;
pub use write::{hex as write_hex, json_string as write_json_string};

/// Stored bytes are not a value of their type. It says what was wrong with them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Malformed(pub &'static str);
