//! Which changes a target gets: by table, operation, column and value.

mod events;
mod rules;

pub use events::{Audience, EventFilter};
pub use rules::{ColumnCondition, Filter};

// SHIM: use `EventFilter`, `names::Lineage`, `names::utf8` and `Table::names`.
pub use crate::names::{Lineage, utf8};
pub type Sieve = EventFilter;
pub fn lineage(
    table: &crate::change::Table,
    encoding: crate::datum::Encoding,
) -> Vec<(String, String)> {
    table.names(encoding)
}
