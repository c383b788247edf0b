//! Stored values to the text that PostgreSQL's output functions print.
//!
//! The text is in the database's encoding, and is that of a session with `DateStyle = ISO`,
//! `TimeZone = UTC`, `IntervalStyle = postgres`, `extra_float_digits = 1`, `bytea_output = hex`,
//! `lc_monetary = C` and an empty `search_path`.
//!
//! Structs, fields and flags have the names that PostgreSQL gives them, and each file names their
//! header. A varlena value comes without its length header, so a struct is read from the field
//! after `vl_len_`.

mod array;
mod charset;
mod context;
mod conversion;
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
mod output;
mod print;
mod quote;
mod residue;
mod scalar;
mod send;
mod system;
#[cfg(test)]
mod tests;
mod text_search;
mod time;
mod tuple;
mod type_name;
mod types;
mod varlena;
mod write;
mod xml;

pub use array::array_elements;
pub use context::{Context, ObjectKind, ObjectNames};
pub use conversion::Conversion;
pub use encoding::{Encoding, EncodingError};
pub use ident::{quote_identifier, quote_qualified};
pub use input::Malformed;
use input::{Input, Result};
pub use name::Name;
pub use output::{ArrayElement, OutputFunction};
pub use residue::Residue;
pub use scalar::{Scalar, bytea as write_bytea};
pub use send::{BinaryForm, PortableForm, SendError};
pub use time::timestamptz as write_timestamptz;
pub use tuple::{Fields, HeapTuple, TypeLayout};
pub use type_name::TypeName;
pub use types::{Field, Shape, Type};
pub use varlena::{Datum, ToastPointer, decompress_into};
pub use write::{hex as write_hex, json_string as write_json_string};
