//! A source's `exclude` and `hex_types`.

use super::pattern::{Lineage, Pattern};

/// What no consumer or target of a source gets, and what they get as hex.
#[derive(Clone, Debug, Default)]
pub struct Redaction {
    pub exclude: Vec<Pattern>,
    pub hex_types: Vec<Pattern>,
}

impl Redaction {
    pub fn excludes_table(&self, table: &Lineage) -> bool {
        self.exclude.iter().any(|it| it.matches_table(table))
    }

    pub fn excludes_column(&self, table: &Lineage, column: &str) -> bool {
        (self.exclude.iter()).any(|it| it.matches_column(table, column))
    }

    pub fn is_hex(&self, schema: &str, type_name: &str) -> bool {
        (self.hex_types.iter())
            .any(|it| it.matches(&[schema, type_name]) || it.matches(&[type_name]))
    }
}
