//! A value's text to the bytes that its type's send function gives.
//!
//! The text is always as this module's printers write it, so each reader here knows one spelling.
//! What that leaves out comes from the value's `residue`.

mod container;
mod number;
mod output;
mod scalar;
mod text;
mod time;

pub use self::container::{BinaryForm, PortableForm};
pub use self::output::SendError;
