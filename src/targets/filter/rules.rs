//! A target's `tables`, `operations`, `columns`, `where`, `deliver` and `large_objects`.

use crate::change::Operation;
use crate::names::{Lineage, Pattern, Reach, Setting, TableNames};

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
    pub omits_large_objects: bool,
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

    /// Whether a column that is no part of the key is delivered. It must be listed under each name
    /// of its table that an entry is about, and by each name that it has had.
    pub fn keeps(&self, table: &TableNames, column: &str) -> bool {
        let entries: Vec<_> = self.columns_of(table).collect();
        table.namings().all(|naming| {
            let listed = || entries.iter().filter(|it| it.is_about_as(naming));
            let is_listed = |name: &str| listed().any(|it| it.pattern.fits_column(name));
            let admits = |it: &Reach| {
                it.pattern.fits_column(column) && it.former_names(column).into_iter().all(is_listed)
            };
            listed().next().is_none() || listed().any(admits)
        })
    }

    /// Returns the entries of `columns` that are about the table.
    pub fn columns_of<'a>(&'a self, table: &'a TableNames) -> impl Iterator<Item = Reach<'a>> {
        let entries = (self.columns.iter()).map(|it| table.reach(Setting::Columns, it));
        entries.filter(Reach::is_about)
    }

    /// Returns the entries of `where` that are about the table, with their values.
    pub fn conditions_on<'a>(
        &'a self,
        table: &'a TableNames,
    ) -> impl Iterator<Item = (Reach<'a>, &'a [String])> {
        let entries = self.conditions.iter();
        let entries = entries.map(|it| (table.reach(Setting::Where, &it.column), &it.values[..]));
        entries.filter(|(reach, _)| reach.is_about())
    }

    /// Returns what a row must meet: each test is an index in `columns`, and the values that pass.
    /// Every column that has had an entry's name is tested. If none has, there is no index.
    pub fn tests<'a>(
        &'a self,
        table: &'a TableNames,
        columns: &[String],
    ) -> Vec<(Option<usize>, &'a [String])> {
        let mut tests = Vec::new();
        for (reach, values) in self.conditions_on(table) {
            let had = (0..columns.len()).filter(|&it| reach.had_column(&columns[it]));
            let mut tested: Vec<_> = had.map(Some).collect();
            if tested.is_empty() {
                tested.push(columns.iter().position(|it| reach.names_column(it)));
            }
            tests.extend(tested.into_iter().map(|index| (index, values)));
        }
        tests
    }

    pub fn entries(&self) -> impl Iterator<Item = (Setting, &Pattern)> {
        let tables = self.tables.iter().flatten().map(|it| (Setting::Tables, it));
        let columns = self.columns.iter().map(|it| (Setting::Columns, it));
        let conditions = (self.conditions.iter()).map(|it| (Setting::Where, &it.column));
        tables.chain(columns).chain(conditions)
    }

    /// Whether some changes to a table that is delivered may not be.
    pub fn drops_rows_of(&self, table: &TableNames) -> bool {
        self.whole_transactions
            || self.operations.is_some()
            || self.conditions_on(table).next().is_some()
    }

    /// Returns the filter for the changes of a transaction that is delivered. Under
    /// `whole_transactions`, its conditions only tell which rows enter or leave.
    pub fn of_delivery(&self) -> Self {
        match self.whole_transactions {
            true => Self {
                tables: None,
                operations: None,
                ..self.clone()
            },
            false => self.clone(),
        }
    }

    /// Returns the filter that finds the changes for which a whole transaction is delivered.
    pub fn of_matching(&self) -> Self {
        Self {
            whole_transactions: false,
            omits_large_objects: true,
            ..self.clone()
        }
    }

    /// Whether it asks for certain rows, and so not for messages or schema events.
    pub(super) fn is_about_rows(&self) -> bool {
        !self.whole_transactions && (self.operations.is_some() || !self.conditions.is_empty())
    }
}
