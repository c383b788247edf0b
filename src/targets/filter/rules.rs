//! A target's `tables`, `operations`, `columns`, `where` and `deliver`.

use crate::change::Operation;
use crate::names::{Lineage, Pattern};

/// The default lets everything pass.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Filter {
    pub tables: Option<Vec<Pattern>>,
    pub operations: Option<Vec<Operation>>,
    /// A table that one of these names keeps only the named columns, and its key.
    pub columns: Vec<Pattern>,
    /// A row must meet all that name its table.
    pub conditions: Vec<ColumnCondition>,
    /// Whether to deliver every change of a transaction that holds a matching one.
    pub whole_transactions: bool,
}

/// An entry of `where`: the column must print as one of the values.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ColumnCondition {
    /// Its last part has no wildcard.
    pub column: Pattern,
    pub values: Vec<String>,
}

impl Filter {
    pub fn selects(&self, table: &Lineage) -> bool {
        (self.tables.as_ref()).is_none_or(|all| all.iter().any(|it| it.is_about(table)))
    }

    pub fn allows(&self, operation: Operation) -> bool {
        (self.operations.as_ref()).is_none_or(|all| all.contains(&operation))
    }

    /// Whether a column that is no part of the key is delivered.
    pub fn keeps(&self, table: &Lineage, column: &str) -> bool {
        let mut listed = self
            .columns
            .iter()
            .filter(|it| it.is_about(table))
            .peekable();
        listed.peek().is_none() || listed.any(|it| it.matches_column(table, column))
    }

    pub fn conditions_on(&self, table: &Lineage) -> impl Iterator<Item = &ColumnCondition> {
        (self.conditions.iter()).filter(|it| it.column.is_about(table))
    }

    /// Whether some changes to a table that is delivered may not be.
    pub fn thins(&self, table: &Lineage) -> bool {
        self.whole_transactions
            || self.operations.is_some()
            || self.conditions_on(table).next().is_some()
    }

    /// Returns the filter for the changes of a transaction that is delivered.
    pub fn of_delivery(&self) -> Self {
        match self.whole_transactions {
            true => Self {
                columns: self.columns.clone(),
                ..Self::default()
            },
            false => self.clone(),
        }
    }

    /// Whether it asks for certain rows, and so not for messages or schema events.
    pub(super) fn is_about_rows(&self) -> bool {
        self.operations.is_some() || !self.conditions.is_empty()
    }
}
