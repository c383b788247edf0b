//! A source's `exclude` and `hex_types`.

use std::sync::Arc;

use tokio::sync::watch;

use super::entry::Setting;
use super::history::NameHistory;
use super::pattern::Pattern;
use super::table::{Reach, TableNames};

/// The newest [`NameHistory`] of a source.
pub type SharedHistory = watch::Receiver<Arc<NameHistory>>;

/// What no consumer or target of a source gets, and what they get as hex.
#[derive(Clone, Debug, Default)]
pub struct Redaction {
    pub exclude: Vec<Pattern>,
    pub hex_types: Vec<Pattern>,
    /// Without it, a reader knows only of the DDL that it is given.
    pub history: Option<SharedHistory>,
}

impl Redaction {
    pub fn excludes_table(&self, table: &TableNames) -> bool {
        self.reaches(table).any(|it| it.names_table())
    }

    pub fn excludes_column(&self, table: &TableNames, column: &str) -> bool {
        self.reaches(table).any(|it| it.names_column(column))
    }

    pub fn reaches<'a>(&'a self, table: &'a TableNames) -> impl Iterator<Item = Reach<'a>> {
        (self.exclude.iter()).map(|it| table.reach(Setting::Exclude, it))
    }

    pub fn is_hex(&self, schema: &str, type_name: &str) -> bool {
        (self.hex_types.iter())
            .any(|it| it.matches(&[schema, type_name]) || it.matches(&[type_name]))
    }

    pub fn newest_history(&self) -> Arc<NameHistory> {
        (self.history.as_ref()).map_or_else(Arc::default, |it| it.borrow().clone())
    }
}
