//! Which changes a target gets: by table, operation, column and value.

mod pattern;
mod sieve;

pub use pattern::Pattern;
pub use sieve::{Audience, Sieve};

use std::str::FromStr;

use anyhow::{Context, Error};

use crate::change::Table;
use crate::datum::{Conversion, Encoding};

/// The default lets everything pass.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Filter {
    /// `schema.table`.
    pub tables: Option<Vec<Pattern>>,
    pub operations: Option<Vec<Operation>>,
    /// `schema.table.column`. A table that one of them names keeps only those, and its key.
    pub columns: Vec<Pattern>,
    /// A row must meet all that name its table.
    pub conditions: Vec<Condition>,
    /// Deliver every change of a transaction that holds a matching one.
    pub whole_transactions: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Insert,
    Update,
    Delete,
    Truncate,
}

/// A column must print as one of these values.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Condition {
    /// `schema.table.column`, with no wildcard in the column.
    pub column: Pattern,
    pub values: Vec<String>,
}

/// The schema and name of a table, then those of the partitioned tables above it. What is said
/// of any of them holds for the table.
pub type Lineage = [(String, String)];

impl Filter {
    pub fn selects(&self, table: &Lineage) -> bool {
        (self.tables.as_ref()).is_none_or(|all| all.iter().any(|it| it.names(table)))
    }

    pub fn allows(&self, operation: Operation) -> bool {
        (self.operations.as_ref()).is_none_or(|all| all.contains(&operation))
    }

    /// Whether a column that is no part of the key is delivered.
    pub fn keeps(&self, table: &Lineage, column: &str) -> bool {
        let mut listed = self.columns.iter().filter(|it| it.names(table)).peekable();
        listed.peek().is_none() || listed.any(|it| it.has_column(column))
    }

    pub fn conditions_on<'a>(&'a self, table: &'a Lineage) -> impl Iterator<Item = &'a Condition> {
        self.conditions.iter().filter(|it| it.column.names(table))
    }

    /// Whether some changes to a table that is delivered may not be.
    pub fn thins(&self, table: &Lineage) -> bool {
        self.whole_transactions
            || self.operations.is_some()
            || self.conditions_on(table).next().is_some()
    }

    /// What is applied to the changes of a transaction that is delivered.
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
    fn is_about_rows(&self) -> bool {
        self.operations.is_some() || !self.conditions.is_empty()
    }
}

impl Operation {
    pub fn name(self) -> &'static str {
        match self {
            Self::Insert => "insert",
            Self::Update => "update",
            Self::Delete => "delete",
            Self::Truncate => "truncate",
        }
    }
}

impl FromStr for Operation {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let mut all = [Self::Insert, Self::Update, Self::Delete, Self::Truncate].into_iter();
        (all.find(|it| it.name().eq_ignore_ascii_case(text)))
            .context("choose among \"insert\", \"update\", \"delete\" and \"truncate\"")
    }
}

pub fn lineage(table: &Table, encoding: Encoding) -> Vec<(String, String)> {
    let names = |it: &Table| (utf8(&it.schema, encoding), utf8(&it.name, encoding));
    table.lineage().map(names).collect()
}

/// A catalog name, to compare with settings. What does not convert matches none.
pub fn utf8(name: &[u8], encoding: Encoding) -> String {
    let converted = Conversion::new(encoding, Encoding::UTF8).and_then(|way| way.convert(name));
    String::from_utf8_lossy(converted.as_deref().unwrap_or(name)).into_owned()
}
