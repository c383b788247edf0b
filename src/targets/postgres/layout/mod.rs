//! The tables at the target, and how they follow a source's schema.
//!
//! Sources share a table and migrate on different days, so nothing that one does may change what
//! another's readers see. Each source's rows and values are therefore kept under the names that
//! it uses. A rename is a rename at the target only if no other source is affected, and else the
//! source's rows or values move. That is decided when the source's transaction ends, since a swap
//! is no rename but a replacement.

mod additions;
mod adoption;
mod column_events;
mod columns;
mod declared_partitions;
mod editor;
mod events;
mod family;
mod inheritance;
mod keys;
mod partitions;
mod renamed_columns;
mod renamed_tables;
mod settle;
mod tables;
mod unsettled;
mod user_types;

pub use columns::Assessment;
pub use editor::{LayoutEditor, MirrorLayout, require_table};
pub use keys::INDEX_PREFIX;
pub use tables::{Arrival, create_table_sql};
pub use user_types::{create_extension_sql, create_type_sql};
