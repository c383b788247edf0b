//! The types of extensions. `citext` prints as text, and `cube` is among the geometric types.

pub mod hstore;
pub mod ltree;
pub mod pgvector;
pub mod postgis;
