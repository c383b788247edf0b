//! A source's `exclude` and `hex_types`.

use super::pattern::{Lineage, Pattern};

/// What no consumer or target of a source gets, and what they get as hex.
#[derive(Clone, Debug, Default)]
pub struct Redaction {
    pub exclude: Vec<Pattern>,
    pub hex_types: Vec<Pattern>,
}

impl Redaction {
    // SHIM: pass `SourceConfig::redaction` on, in place of its strings.
    pub fn of_strings(exclude: &[String], hex_types: &[String]) -> Self {
        let read = |all: &[String]| all.iter().map(|it| Pattern::of_stored(it)).collect();
        let (exclude, hex_types) = (read(exclude), read(hex_types));
        Self { exclude, hex_types }
    }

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
