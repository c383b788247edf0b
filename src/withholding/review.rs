//! Comparing the entries and the history with the catalog.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::names::{
    Entry, EntryState, Inventory, NameHistory, Position, Setting, TableNames, TableState, spell,
};
use crate::text::one_line;
use crate::wal::Lsn;

/// A fault lists this many of the tables or columns that an entry has followed.
const MOST_LISTED: usize = 3;

/// Brings the history in line with the catalog at `lsn`, and returns whether it changed.
pub fn update(
    history: &mut NameHistory,
    entries: &[Entry],
    databases: &[Inventory],
    lsn: Lsn,
) -> bool {
    let mut changed = false;
    for database in databases {
        for (&oid, table) in &database.tables {
            let (name, parent) = (table.name.clone(), table.parent);
            changed |= history.meet((database.oid, oid), lsn, TableState { name, parent });
        }
    }
    for ((database, oid), table) in &mut history.tables {
        let has_it = |it: &Inventory| it.oid == *database && it.tables.contains_key(oid);
        if !databases.iter().any(has_it) {
            table.dropped.get_or_insert(lsn);
        }
    }
    let mut states = BTreeMap::new();
    for entry in entries {
        let Some(known) = history.entries.get(&entry.key()) else {
            continue;
        };
        let state = states.entry(entry.key()).or_insert(EntryState {
            since: Some(known.since)
                .filter(|&it| it != Lsn::MAX)
                .unwrap_or(lsn),
            ..EntryState::UNCHECKED
        });
        for database in databases.iter().filter(|it| entry.applies_to(&it.name)) {
            (state.named_in).extend(entry.names_anything_in(database).then_some(database.oid));
            (state.table_in).extend(entry.names_table_in(database).then_some(database.oid));
        }
    }
    std::mem::replace(&mut history.entries, states) != history.entries || changed
}

/// Returns the faults for which data is held back by mistake, and the others.
pub fn faults(
    history: &Arc<NameHistory>,
    entries: &[Entry],
    databases: &[Inventory],
    lsn: Lsn,
) -> [Vec<String>; 2] {
    let (mut held, mut others) = (Vec::new(), Vec::new());
    let mut renamed = Vec::new();
    for database in databases.iter().filter(|_| !history.entries.is_empty()) {
        for (&oid, table) in &database.tables {
            let (id, lineage) = ((database.oid, oid), database.lineage(table));
            let names = TableNames::new(history.clone(), id, lineage, Position::after(lsn));
            if names.has_other_names() {
                renamed.push((&database.name, names, &table.columns));
            }
        }
    }
    for entry in entries {
        if let Some(miss) = entry.miss(databases) {
            match miss.holds_data_back() {
                true => held.push(format!("{miss}; {}", miss.remedy())),
                false => others.push(format!("{miss}; {}", miss.remedy())),
            }
        }
        let tables = renamed.iter().filter(|it| entry.applies_to(it.0));
        let followed = tables.flat_map(|(_, table, all)| followed(entry, entries, table, all));
        let followed: Vec<_> = followed.take(MOST_LISTED).collect();
        if !followed.is_empty() {
            others.push(format!(
                "{entry} withholds data of {} by an earlier name; list the present name instead, or release the data by writing the entry differently, such as with quotes, and reload",
                followed.join(", ")
            ));
        }
    }
    [held, others].map(|all| all.into_iter().map(one_line).collect())
}

/// Returns the table, or those of its columns, that `entry` withholds by an earlier name, and that
/// no entry beside it accounts for.
fn followed(entry: &Entry, all: &[Entry], table: &TableNames, columns: &[String]) -> Vec<String> {
    let (lineage, reach) = (&table.lineage, table.reach(entry.setting, &entry.pattern));
    let (schema, name) = &lineage[0];
    let beside =
        (all.iter()).filter(|it| (it.setting, &it.target) == (entry.setting, &entry.target));
    let beside = beside.map(|it| &it.pattern);
    let is_listed = |column: &str| beside.clone().any(|it| it.matches_column(lineage, column));
    let columns_where = |holds: &dyn Fn(&str) -> bool| {
        let held = columns.iter().filter(|it| holds(it));
        held.map(|it| spell(&[schema, name, it])).collect()
    };
    match entry.setting {
        Setting::Tables | Setting::OldRowsTables | Setting::ToastTables => Vec::new(),
        Setting::Exclude if beside.clone().any(|it| it.matches_table(lineage)) => Vec::new(),
        Setting::Exclude if reach.names_table() => vec![spell(&[schema, name])],
        Setting::Exclude | Setting::Where => {
            columns_where(&|column| reach.had_column(column) && !is_listed(column))
        }
        Setting::Columns if reach.is_about() && !beside.clone().any(|it| it.is_about(lineage)) => {
            vec![spell(&[schema, name])]
        }
        Setting::Columns => columns_where(&|column| {
            entry.pattern.matches_column(lineage, column)
                && !reach.former_names(column).into_iter().all(is_listed)
        }),
    }
}
