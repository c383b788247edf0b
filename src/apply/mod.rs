//! Changes as SQL against a table.
//!
//! A [`Binding`] pairs a source's table with a [`Relation`] in another database, and makes
//! [`Statement`]s for a [`Session`] to run. Names are quoted, and values travel as bound arrays of
//! text, one per column, so one statement takes any number of rows.

mod binding;
mod relation;
mod session;
mod statement;

pub use binding::{Binding, Rows, Shape, pick};
pub use relation::{Attribute, Relation};
pub use session::{MISSING_ROW, SETTINGS, Session, failure};
pub use statement::{Statement, TextArray};

pub fn quote(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

pub fn qualified(schema: &str, name: &str) -> String {
    format!("{}.{}", quote(schema), quote(name))
}

/// For the statements that take no parameters. It reads the same under any setting.
pub fn literal(text: &str) -> String {
    format!("E'{}'", text.replace('\\', "\\\\").replace('\'', "''"))
}

pub fn list(items: impl IntoIterator<Item = String>) -> String {
    items.into_iter().collect::<Vec<_>>().join(", ")
}
