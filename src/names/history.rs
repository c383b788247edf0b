//! The names that tables and columns have had, by which a setting follows them through DDL.

use std::collections::{BTreeMap, BTreeSet};

use super::entry::{Entry, EntryState, Setting};
use super::pattern::{Pattern, QualifiedName};
use crate::wal::{Lsn, Oid};

/// A place in the logical stream. Places sort in the order of delivery.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position {
    pub transaction: Lsn,
    pub event: Lsn,
}

impl Position {
    pub const START: Self = Self::before(Lsn::ZERO);
    pub const END: Self = Self::after(Lsn::MAX);

    /// Returns the place before the events of the transactions from `transaction` on.
    pub const fn before(transaction: Lsn) -> Self {
        let event = Lsn::ZERO;
        Self { transaction, event }
    }

    pub const fn after(transaction: Lsn) -> Self {
        let event = Lsn::MAX;
        Self { transaction, event }
    }
}

/// A table by its database and its own OID.
pub type TableId = (Oid, Oid);

#[derive(Clone, Debug, Default)]
pub struct NameHistory {
    /// The configured entries, by their setting and their text as it was written.
    pub entries: BTreeMap<(Setting, String), EntryState>,
    pub tables: BTreeMap<TableId, TableHistory>,
    /// The transactions that changed a name or a parent.
    pub changes: BTreeSet<Lsn>,
}

#[derive(Clone, Debug, Default)]
pub struct TableHistory {
    /// Each holds until the next. The first also stands for all that came before it.
    pub states: BTreeMap<Position, TableState>,
    pub columns: BTreeMap<Position, ColumnRename>,
    /// Where the catalog was first found to lack the table.
    pub dropped: Option<Lsn>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TableState {
    pub name: QualifiedName,
    /// The partitioned table directly above it.
    pub parent: Option<Oid>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ColumnRename {
    pub from: String,
    /// `None` stands for a drop, after which the name is free for another column.
    pub to: Option<String>,
}

impl TableHistory {
    fn state_at(&self, at: Position) -> Option<&TableState> {
        let earlier = self.states.range(..=at).next_back();
        Some(earlier.or(self.states.first_key_value())?.1)
    }

    /// Returns each state with the places from which and until which it held.
    pub(super) fn spans(&self) -> impl Iterator<Item = (&TableState, Position, Position)> {
        let changes = || self.states.keys().skip(1).copied();
        let starts = [Position::START].into_iter().chain(changes());
        let spans = starts.zip(changes().chain([Position::END]));
        (self.states.values().zip(spans)).map(|(state, (from, until))| (state, from, until))
    }
}

/// Each method may be called again for the same place, as it is when the log is read again.
impl NameHistory {
    pub fn create_table(&mut self, id: TableId, at: Position, name: QualifiedName) {
        let table = self.tables.entry(id).or_default();
        table.states.insert(at, TableState { name, parent: None });
    }

    pub fn rename_table(&mut self, id: TableId, at: Position, [old, new]: [QualifiedName; 2]) {
        let known = self.tables.get(&id).and_then(|it| it.state_at(at));
        let parent = known.and_then(|it| it.parent);
        self.change(id, at, [old, new].map(|name| TableState { name, parent }));
    }

    /// Notes that the table `name` was attached to `parent`, or else detached from it.
    pub fn move_partition(
        &mut self,
        id: TableId,
        at: Position,
        [name, parent]: [QualifiedName; 2],
        attached: bool,
    ) {
        let parent = self.find(id.0, &parent, at);
        let parents = if attached {
            [None, parent]
        } else {
            [parent, None]
        };
        let state = |parent| TableState {
            name: name.clone(),
            parent,
        };
        self.change(id, at, parents.map(state));
    }

    pub fn rename_column(&mut self, id: TableId, at: Position, rename: ColumnRename) {
        let table = self.tables.entry(id).or_default();
        table.columns.insert(at, rename);
        self.changes.insert(at.transaction);
    }

    /// Notes a table as the catalog has it at `lsn`, and returns whether that is news. It covers
    /// the tables that are older than the history, and DDL that has no schema events.
    pub fn meet(&mut self, id: TableId, lsn: Lsn, state: TableState) -> bool {
        let (table, at) = (self.tables.entry(id).or_default(), Position::before(lsn));
        table.dropped = None;
        let known = table.state_at(at);
        if known == Some(&state) {
            return false;
        }
        if known.is_some() {
            self.changes.insert(lsn);
        }
        table.states.insert(at, state);
        true
    }

    /// Forgets what happened from `fork` on, which a failover has undone.
    pub fn cut_back(&mut self, fork: Lsn) {
        for table in self.tables.values_mut() {
            table.states.split_off(&Position::before(fork));
            table.columns.split_off(&Position::before(fork));
            table.dropped.take_if(|it| *it >= fork);
        }
        self.changes.split_off(&fork);
        (self.entries.values_mut()).for_each(|it| it.since = it.since.min(fork));
    }

    /// Forgets what no entry and no reader of a log that starts at `start` can ask for.
    pub fn trim(&mut self, start: Lsn) {
        let oldest = (self.entries.values()).fold(start, |oldest, it| oldest.min(it.since));
        let oldest = Position::before(oldest);
        let states = self.tables.values().flat_map(|it| it.states.values());
        let parents: BTreeSet<_> = states.filter_map(|it| it.parent).collect();
        self.tables.retain(|(_, oid), table| {
            if let Some((&standing, _)) = table.states.range(..=oldest).next_back() {
                table.states = table.states.split_off(&standing);
            }
            table.columns = table.columns.split_off(&oldest);
            table.dropped.is_none_or(|it| it >= start) || parents.contains(oid)
        });
        self.changes = self.changes.split_off(&start);
    }

    /// Keeps the states of `entries` and of no others, and returns whether they had been others.
    pub fn configure(&mut self, entries: &[Entry]) -> bool {
        let kept = entries
            .iter()
            .filter(|it| it.setting.withholds())
            .map(|it| {
                let known = self.entry(it.setting, &it.pattern).cloned();
                (it.key(), known.unwrap_or(EntryState::UNCHECKED))
            });
        let kept = kept.collect();
        std::mem::replace(&mut self.entries, kept) != self.entries
    }

    pub(super) fn entry(&self, setting: Setting, pattern: &Pattern) -> Option<&EntryState> {
        self.entries.get(&(setting, pattern.text().to_owned()))
    }

    /// Returns the table that had `name` at that place. Of several, all but the last to get the
    /// name had been dropped.
    pub(super) fn find(&self, database: Oid, name: &QualifiedName, at: Position) -> Option<Oid> {
        let all = (database, Oid::INVALID)..=(database, Oid(u32::MAX));
        let named = self.tables.range(all).filter_map(|((_, oid), table)| {
            let earlier = table.states.range(..=at).next_back();
            let is_it = table.state_at(at)?.name == *name;
            is_it.then_some((earlier.map(|(since, _)| *since), *oid))
        });
        named.max().map(|(_, oid)| oid)
    }

    fn change(&mut self, id: TableId, at: Position, [before, after]: [TableState; 2]) {
        let states = &mut self.tables.entry(id).or_default().states;
        if states.range(..=at).next().is_none() {
            states.insert(Position::START, before);
        }
        states.insert(at, after);
        self.changes.insert(at.transaction);
    }
}
