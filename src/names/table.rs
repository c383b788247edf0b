//! All the names by which an entry may hold for one table and its columns.
//!
//! An entry holds for whatever has had its name since the entry was configured. The whole of the
//! transaction that gives the name counts, so a copy that it fills and swaps in is covered.

use std::slice;
use std::sync::Arc;

use super::entry::{EntryState, Setting};
use super::history::{ColumnRename, NameHistory, Position, TableId};
use super::pattern::{DEEPEST, Lineage, Pattern, QualifiedName};
use crate::wal::{Lsn, Oid};

/// A table as of one place in the stream.
pub struct TableNames {
    pub lineage: Vec<QualifiedName>,
    history: Arc<NameHistory>,
    database: Oid,
    at: Position,
    /// Its other names and those of its ancestors. Each counts from the first place on, for an
    /// entry that was configured before the second.
    others: Vec<(QualifiedName, Position, Position)>,
    /// The renames of its columns and of its ancestors', in order.
    renames: Vec<(Position, ColumnRename)>,
}

/// A table's names as they count for one entry.
pub struct Reach<'a> {
    table: &'a TableNames,
    pub pattern: &'a Pattern,
    from: Position,
    until: Position,
    /// Whether other spellings count, of the entry and of its first two parts.
    loose: bool,
    loose_table: bool,
}

impl TableNames {
    pub fn new(
        history: Arc<NameHistory>,
        (database, oid): TableId,
        lineage: Vec<QualifiedName>,
        at: Position,
    ) -> Self {
        let (mut others, mut renames) = (Vec::new(), Vec::new());
        let mut pending = vec![(oid, Position::START, Position::END, 0)];
        let states = history.tables.get(&(database, oid)).map(|it| &it.states);
        if states.is_none_or(|all| all.values().all(|it| it.parent.is_none())) {
            // A history that was read from events alone lacks the older partitions' parents.
            let ancestors = lineage.iter().skip(1);
            let ancestors = ancestors.filter_map(|it| history.find(database, it, at));
            pending.extend(ancestors.map(|it| (it, Position::START, Position::END, 1)));
        }
        while let Some((oid, start, end, depth)) = pending.pop() {
            let Some(table) = (history.tables.get(&(database, oid))).filter(|_| depth < DEEPEST)
            else {
                continue;
            };
            renames.extend((table.columns.range(..end)).map(|(at, it)| (*at, it.clone())));
            // An entry stays with a parent that has lost its name, and so holds for a partition
            // that comes later.
            for (state, from, until) in table.spans().filter(|(_, from, _)| *from < end) {
                let (from, until) = (from.max(start), until.min(end));
                others.push((state.name.clone(), from, until));
                pending.extend(state.parent.map(|it| (it, from, until, depth + 1)));
            }
        }
        others.retain(|(name, ..)| !lineage.contains(name));
        renames.sort_by_key(|(at, _)| *at);
        // One command renames the column of a partition and that of its parent.
        renames.dedup_by(|a, b| a.0.transaction == b.0.transaction && a.1 == b.1);
        Self {
            lineage,
            history,
            database,
            at,
            others,
            renames,
        }
    }

    /// Returns a table of which only the present names are known.
    pub fn without_history(lineage: Vec<QualifiedName>) -> Self {
        let id = (Oid::INVALID, Oid::INVALID);
        Self::new(Arc::default(), id, lineage, Position::START)
    }

    /// Whether it or a column has, has had or will have any name but the present one.
    pub fn has_other_names(&self) -> bool {
        !self.others.is_empty() || self.renames.iter().any(|(_, it)| it.to.is_some())
    }

    /// Returns the lineage, and then each other name by itself.
    pub fn namings(&self) -> impl Iterator<Item = &Lineage> {
        let others = self.others.iter().map(|(name, ..)| slice::from_ref(name));
        [&self.lineage[..]].into_iter().chain(others)
    }

    pub fn reach<'a>(&'a self, setting: Setting, pattern: &'a Pattern) -> Reach<'a> {
        let state = self.history.entry(setting, pattern);
        let since = Position::before(state.map_or(Lsn::ZERO, |it| it.since));
        let misses = |databases: fn(&EntryState) -> &Vec<Oid>| {
            state.map(databases).is_some_and(|found| match setting {
                Setting::Exclude => found.is_empty(),
                _ => !found.contains(&self.database),
            })
        };
        Reach {
            table: self,
            pattern,
            // A reader that is behind the entry must know the table by the name that it had then.
            from: since.min(self.at),
            until: since.max(Position::after(self.at.transaction)),
            loose: misses(|it| &it.named_in),
            loose_table: misses(|it| &it.table_in),
        }
    }
}

impl<'a> Reach<'a> {
    pub fn tables(&self) -> impl Iterator<Item = &'a QualifiedName> + Clone {
        let others = self.table.others.iter();
        let others = others.filter(|(_, from, until)| *from <= self.until && *until > self.from);
        (self.table.lineage.iter()).chain(others.map(|(name, ..)| name))
    }

    /// Whether the entry is the name of the table.
    pub fn names_table(&self) -> bool {
        (self.tables()).any(|(schema, name)| self.is_name(&[schema, name]))
    }

    /// Whether the entry is the name of the column that is called `column` here.
    pub fn names_column(&self, column: &str) -> bool {
        self.had_column(column) || self.will_have_column(column)
    }

    /// As [`Self::names_column`], but only by the present name and earlier ones.
    pub fn had_column(&self, column: &str) -> bool {
        self.is_column(column) || (self.former_names(column).iter()).any(|it| self.is_column(it))
    }

    /// Whether the entry's first two parts name the table.
    pub fn is_about(&self) -> bool {
        self.tables().any(|it| self.is_table(it))
    }

    /// As [`Self::is_about`], but only by the names in `naming`.
    pub fn is_about_as(&self, naming: &Lineage) -> bool {
        (self.tables()).any(|it| naming.contains(it) && self.is_table(it))
    }

    /// Returns the names that `column` had before, newest first.
    pub fn former_names(&self, column: &str) -> Vec<&'a str> {
        let (mut names, counted) = (Vec::new(), self.from..self.table.at);
        let renames = self.table.renames.iter().rev();
        for (_, rename) in renames.filter(|(at, _)| counted.contains(at)) {
            let name = names.last().copied().unwrap_or(column);
            if rename.to.as_deref() == Some(name) {
                names.push(&*rename.from);
            } else if rename.from == name {
                // That was another column, since this one was added under the name later.
                break;
            }
        }
        names
    }

    /// Returns the present names of the columns that had the entry's name and lost it.
    pub fn renamed_columns(&self) -> Vec<&'a str> {
        let renames = self.table.renames.iter();
        let is_in_use = |name: &&str| {
            let names = self.former_names(name);
            !self.is_column(name) && names.iter().any(|it| self.is_column(it))
        };
        let given = renames.filter_map(|(_, it)| it.to.as_deref());
        let mut names: Vec<_> = given.filter(is_in_use).collect();
        names.sort_unstable();
        names.dedup();
        names
    }

    fn will_have_column(&self, column: &str) -> bool {
        let (mut name, counted) = (column, self.table.at..=self.until);
        let renames = self.table.renames.iter();
        for (_, rename) in renames.filter(|(at, _)| counted.contains(at)) {
            match &rename.to {
                _ if rename.from != name => {}
                Some(to) if self.is_column(to) => return true,
                Some(to) => name = to,
                None => break,
            }
        }
        false
    }

    fn is_table(&self, name: &QualifiedName) -> bool {
        self.pattern.is_about(slice::from_ref(name))
            || self.loose_table && self.pattern.table_likeness(name).is_same_name()
    }

    fn is_column(&self, column: &str) -> bool {
        (self.tables()).any(|(schema, name)| self.is_name(&[schema, name, column]))
    }

    fn is_name(&self, name: &[&str]) -> bool {
        self.pattern.matches(name) || self.loose && self.pattern.likeness(name).is_same_name()
    }
}
