//! The entries of the settings that name tables and columns, and what each finds in a catalog.

use std::collections::BTreeMap;
use std::fmt;

use super::pattern::{DEEPEST, Likeness, Pattern, QualifiedName, Unmatched};
use crate::wal::{Lsn, Oid};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Setting {
    Exclude,
    Columns,
    Where,
    Tables,
    OldRowsTables,
    ToastTables,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub setting: Setting,
    pub pattern: Pattern,
    /// The name and the database of the target that has it. A source's entry is for all databases.
    pub target: Option<(String, String)>,
}

/// What is known of an entry that withholds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EntryState {
    /// It holds for whatever has had its name at this position or later.
    pub since: Lsn,
    /// The databases where it names something. In others it holds for other spellings too.
    pub named_in: Vec<Oid>,
    /// The databases where its first two parts name a table.
    pub table_in: Vec<Oid>,
}

/// The tables of one database.
pub struct Inventory {
    pub oid: Oid,
    pub name: String,
    pub tables: BTreeMap<Oid, InventoryTable>,
}

pub struct InventoryTable {
    pub name: QualifiedName,
    /// The partitioned table directly above it.
    pub parent: Option<Oid>,
    pub columns: Vec<String>,
}

/// An entry that names nothing. It displays as the problem.
pub struct Miss<'a> {
    entry: &'a Entry,
    unmatched: Unmatched,
}

impl Setting {
    /// Whether more data would get through if an entry lost its hold.
    pub fn withholds(self) -> bool {
        matches!(self, Self::Exclude | Self::Columns | Self::Where)
    }

    pub fn key(self) -> &'static str {
        match self {
            Self::Exclude => "exclude",
            Self::Columns => "columns",
            Self::Where => "where",
            Self::Tables => "tables",
            Self::OldRowsTables => "old_rows_tables",
            Self::ToastTables => "toast_tables",
        }
    }
}

impl EntryState {
    /// The state of an entry that has not been compared with the catalog yet.
    pub const UNCHECKED: Self = Self {
        since: Lsn::MAX,
        named_in: Vec::new(),
        table_in: Vec::new(),
    };
}

impl Inventory {
    /// Returns a table's [`super::Lineage`].
    pub fn lineage(&self, table: &InventoryTable) -> Vec<QualifiedName> {
        let tables = std::iter::successors(Some(table), |it| self.tables.get(&it.parent?));
        tables.take(DEEPEST).map(|it| it.name.clone()).collect()
    }
}

impl InventoryTable {
    fn parts(&self) -> Vec<&str> {
        vec![&self.name.0, &self.name.1]
    }

    fn column_parts(&self) -> impl Iterator<Item = Vec<&str>> {
        (self.columns.iter()).map(|column| vec![&*self.name.0, &self.name.1, column])
    }
}

impl Entry {
    pub fn key(&self) -> (Setting, String) {
        (self.setting, self.pattern.text().to_owned())
    }

    pub fn applies_to(&self, database: &str) -> bool {
        (self.target.as_ref()).is_none_or(|(_, own)| own == database)
    }

    pub fn names_table_in(&self, database: &Inventory) -> bool {
        (database.tables.values()).any(|it| self.is_about(it))
    }

    pub fn names_anything_in(&self, database: &Inventory) -> bool {
        let is_named = |name: Vec<&str>| self.pattern.matches(&name);
        database.tables.values().any(|table| {
            self.takes_tables() && is_named(table.parts())
                || self.takes_columns()
                    && self.is_about(table)
                    && table.column_parts().any(is_named)
        })
    }

    /// Returns `None` if it names something, or if its database is not among these.
    pub fn miss(&self, databases: &[Inventory]) -> Option<Miss<'_>> {
        let databases = databases.iter().filter(|it| self.applies_to(&it.name));
        databases.clone().next()?;
        if databases.clone().any(|it| self.names_anything_in(it)) {
            return None;
        }
        let (pattern, mut names) = (&self.pattern, Vec::new());
        let tables: Vec<_> = databases.flat_map(|it| it.tables.values()).collect();
        let of_column = pattern.part_count() == 3;
        if self.takes_tables() {
            let is_near = |name: &Vec<&str>| !of_column || pattern.likeness(name).is_same_name();
            names.extend(tables.iter().map(|it| it.parts()).filter(is_near));
        }
        if self.takes_columns() {
            // Rating every column of a large catalog would take seconds.
            let rate = |it: &&InventoryTable| pattern.table_likeness(&it.name);
            let nearest = tables.iter().map(rate).min();
            let nearest = nearest.filter(|it| of_column || it.is_same_name());
            let near = tables.iter().filter(|it| Some(rate(it)) == nearest);
            let is_near = |name: &Vec<&str>| of_column || pattern.likeness(name).is_same_name();
            names.extend(near.flat_map(|it| it.column_parts()).filter(is_near));
        }
        let unmatched = pattern.find(names).err()?;
        Some(Miss {
            entry: self,
            unmatched,
        })
    }

    fn is_about(&self, table: &InventoryTable) -> bool {
        self.pattern.is_about(std::slice::from_ref(&table.name))
    }

    fn takes_tables(&self) -> bool {
        !matches!(self.setting, Setting::Columns | Setting::Where)
    }

    fn takes_columns(&self) -> bool {
        self.setting.withholds()
    }
}

impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} in {}", self.pattern.text(), self.setting.key())?;
        (self.target.iter()).try_for_each(|(name, _)| write!(f, " of target {name}"))
    }
}

impl Miss<'_> {
    pub fn is_other_spelling(&self) -> bool {
        matches!(self.unmatched.nearest, Some((Likeness::OtherSpelling, _)))
    }

    pub fn holds_data_back(&self) -> bool {
        self.is_other_spelling()
            && !matches!(
                self.entry.setting,
                Setting::OldRowsTables | Setting::ToastTables
            )
    }

    pub fn remedy(&self) -> String {
        match &self.unmatched.nearest {
            Some((Likeness::OtherSpelling, name)) => format!("write it as {name}, and reload"),
            _ => "correct it and reload, unless it is yet to be created".into(),
        }
    }
}

impl fmt::Display for Miss<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} names nothing", self.entry)?;
        match &self.unmatched.nearest {
            Some((_, name)) if self.holds_data_back() => {
                write!(f, ", and data is held back as it may mean {name}")
            }
            Some((_, name)) => write!(f, ", and the nearest name is {name}"),
            None => Ok(()),
        }
    }
}
