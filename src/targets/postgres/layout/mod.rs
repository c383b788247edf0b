//! The tables at the target, and how they follow a source's schema.
//!
//! Sources share a table and migrate on different days. So each has its own mapping from its names
//! to the target's. The first source to rename something renames it at the target, and the others'
//! mappings then lead from their old name to the new one.

mod adoption;
mod columns;
mod events;
mod keys;
mod tables;

pub use tables::{Arrival, LayoutEditor, MirrorLayout, require_table};
