//! Which changes a target gets: by table, operation, column and value.

mod events;
mod rules;

pub use events::{Audience, EventFilter, may_have_left};
pub use rules::{ColumnCondition, Filter};
