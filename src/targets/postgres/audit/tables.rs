//! The source's tables as the trail knows them, and the versions that events make of them.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use serde_json::json;

use super::entries::{Moment, time_text};
use super::stored::{Beginning, Knowledge, Presence, TrailTable};
use super::table::{PARTLY_LOGGED, UNIDENTIFIED};
use crate::apply::{BoundStatement, Input, TextArray};
use crate::change::{Operation, SchemaChange, SchemaEvent, Table};
use crate::datum::Encoding;
use crate::format::project;
use crate::names::{Lineage, QualifiedName, utf8};
use crate::targets::halt::Result;
use crate::targets::postgres::scope::{Scope, ScopedTable};
use crate::targets::postgres::standby::ListedTable;
use crate::targets::postgres::state::{StateOwner, StateTables, damaged, get};
use crate::wal::Oid;

const LOAD: &str = "SELECT DISTINCT ON (table_oid) number,
        (to_jsonb(t) || jsonb_build_object('table_oid', table_oid::bigint, 'parent', parent::bigint))::text
    FROM waltee.history_tables t WHERE target = $1 AND source = $2 ORDER BY table_oid, number DESC";
const SAVE: &str = "INSERT INTO waltee.history_tables \
    SELECT t.* FROM unnest($1::text[]) version, jsonb_populate_record(NULL::waltee.history_tables, version::jsonb) t";
/// Deeper than any partitioning, and so a bound on parents that are in a loop.
const DEEPEST: usize = 64;

pub struct TrailTables {
    owner: StateOwner,
    pub scope: Scope,
    /// Where new versions begin.
    pub moment: Moment,
    /// Whether every table that is in scope is known.
    pub is_listed: bool,
    /// The tables of which the trail ends here, or starts anew, because of the settings.
    pub interrupted: Vec<TrailTable>,
    by_oid: FxHashMap<Oid, TrailTable>,
    by_name: FxHashMap<QualifiedName, Oid>,
    awaiting_baseline: FxHashSet<Oid>,
    /// The definitions that agree with `by_oid`.
    seen: FxHashMap<Oid, Arc<Table>>,
    last_number: i64,
    unsaved: Option<TextArray>,
}

/// Returns the last version of each table, with its number.
pub async fn load_versions(state: &StateTables<'_>) -> Result<Vec<(i64, TrailTable)>> {
    let read = |row| {
        Ok((
            get(row, 0)?,
            serde_json::from_str(get(row, 1)?).map_err(damaged)?,
        ))
    };
    state.query(LOAD, &[]).await?.iter().map(read).collect()
}

impl TrailTables {
    pub fn new(owner: StateOwner, scope: Scope, mut versions: Vec<(i64, TrailTable)>) -> Self {
        let mut this = Self {
            owner,
            scope,
            moment: Moment::default(),
            is_listed: false,
            interrupted: Vec::new(),
            by_oid: FxHashMap::default(),
            by_name: FxHashMap::default(),
            awaiting_baseline: FxHashSet::default(),
            seen: FxHashMap::default(),
            last_number: 0,
            unsaved: None,
        };
        versions.sort_by_key(|it| it.0);
        for (number, table) in versions {
            this.last_number = number;
            this.index(table);
        }
        this
    }

    pub fn followed(&self, oid: Oid) -> Option<&TrailTable> {
        self.by_oid.get(&oid).filter(|it| it.is_followed())
    }

    pub fn awaiting_baseline(&self) -> &FxHashSet<Oid> {
        &self.awaiting_baseline
    }

    pub fn lineage(&self, oid: Oid) -> Vec<QualifiedName> {
        let parent = |it: &&TrailTable| self.by_oid.get(&it.parent?);
        let all = std::iter::successors(self.by_oid.get(&oid), parent);
        all.take(DEEPEST).map(TrailTable::name).collect()
    }

    pub fn unsaved_size(&self) -> usize {
        self.unsaved.as_ref().map_or(0, TextArray::size)
    }

    pub fn take_statement(&mut self) -> Option<BoundStatement> {
        self.unsaved.take().map(|versions| BoundStatement {
            sql: SAVE.to_owned(),
            input: Input::Arrays(vec![versions]),
            expected_rows: None,
        })
    }

    /// Brings every table in line with the present settings.
    pub fn review_scope(&mut self) {
        let is_top = |it: &&TrailTable| {
            it.parent
                .is_none_or(|parent| self.followed(parent).is_none())
        };
        let tops = self
            .by_oid
            .values()
            .filter(|it| it.is_followed())
            .filter(is_top);
        for table in Vec::from_iter(tops.cloned()) {
            let lineage = self.lineage(table.table_oid);
            self.rescope(table, &lineage, None);
        }
    }

    /// Notes that anything may have happened to any table. A `knowledge` of `Changes` says that it is over.
    pub fn lose_all(&mut self, cause: &str, knowledge: Knowledge) {
        self.is_listed = false;
        for mut table in Vec::from_iter(self.by_oid.values().filter(|it| it.is_followed()).cloned())
        {
            table.lose_rows(cause);
            if knowledge == Knowledge::Writes {
                table.knowledge = knowledge;
            }
            table.columns = None;
            self.save(table, Some(Beginning::Unknown));
        }
    }

    pub fn lose_rows(&mut self, oid: Oid, cause: &str) {
        if let Some(mut table) = self.followed(oid).cloned() {
            table.lose_rows(cause);
            self.save(table, Some(Beginning::Unknown));
        }
    }

    /// Makes sure that the table's last version describes the rows of this definition.
    #[inline]
    pub fn follow_definition(&mut self, table: &Arc<Table>, encoding: Encoding) {
        if !self
            .seen
            .get(&table.oid)
            .is_some_and(|it| Arc::ptr_eq(it, table))
        {
            self.learn(table, self.scope.define(table, encoding));
            self.seen.insert(table.oid, table.clone());
        }
    }

    /// Notes an update or a delete that does not tell its row.
    pub fn note_unidentified(&mut self, oid: Oid) {
        if let Some(table) = self
            .followed(oid)
            .filter(|it| !it.unidentified && !it.key.is_empty())
        {
            let unidentified = true;
            self.save(
                TrailTable {
                    unidentified,
                    ..table.clone()
                },
                None,
            );
        }
    }

    /// Notes that a table is empty. Unlike a row, a truncate comes with the columns that the filter leaves out.
    pub fn truncate(&mut self, given: &Table, encoding: Encoding) {
        let mut definition = self.scope.define(given, encoding);
        let names = self.scope.names(given.oid, &definition.lineage);
        let primary_key = given.columns.iter().filter(|it| it.in_primary_key);
        let mut keys = Vec::from_iter(primary_key.map(|it| utf8(&it.name, encoding)));
        keys.extend_from_slice(&definition.key);
        (definition.columns)
            .retain(|it| self.scope.keeps(&names, &it.name, keys.contains(&it.name)));
        self.learn(given, definition);
        if let Some(mut table) = self.followed(given.oid).cloned() {
            table.complete();
            self.save(table, Some(Beginning::Empty));
        }
    }

    /// Notes that the entries at this moment are all of the table's rows.
    pub fn begin_baseline(&mut self, definition: &ScopedTable) {
        if let Some(mut table) = self.followed(definition.oid).cloned() {
            table.set_columns(&definition.columns, &definition.key);
            table.shared_key = !definition.key.is_empty() && !definition.unique_key;
            table.complete();
            self.save(table, Some(Beginning::Baseline));
        }
    }

    /// Takes the list of all tables that are in scope at this moment.
    pub fn relist(&mut self, listed: &[ListedTable], partly_logged: &[Oid]) {
        let mut present = FxHashSet::default();
        for it in listed {
            let (mut table, begins) = self.followed_or_new(it.oid);
            self.place(&mut table, &it.lineage, &it.ancestors, true);
            let begins = self.apply_settings(&mut table, &it.lineage).or(begins);
            self.save_if_changed(table, begins);
            present.extend(it.ancestors.iter().copied().chain([it.oid]));
        }
        for mut table in Vec::from_iter(self.by_oid.values().filter(|it| it.is_followed()).cloned())
        {
            let (oid, is_empty_parent) = (
                table.table_oid,
                table.partitioned && table.knowledge == Knowledge::Complete,
            );
            if partly_logged.contains(&oid) {
                table.lose_rows(PARTLY_LOGGED);
            } else if !present.contains(&oid) && !is_empty_parent {
                table.state = Presence::Unfollowed;
                table.cause = Some("it is no longer among the source's tables".into());
            } else if table.partitioned && self.scope.selects(oid, &self.lineage(oid)) {
                table.complete();
            }
            self.save_if_changed(table, None);
        }
        self.is_listed = true;
    }

    /// Follows a schema event, and returns what the trail may show of it.
    pub fn follow_event(&mut self, event: &SchemaEvent, encoding: Encoding) -> Option<SchemaEvent> {
        use SchemaChange::*;
        let oid = event.table;
        if event.attaches_unlogged() {
            for name in event.ancestors(encoding) {
                if let Some(&parent) = self.by_name.get(&name) {
                    self.lose_rows(parent, PARTLY_LOGGED);
                }
            }
            return None;
        } else if event.details.was_unlogged {
            let (state, known) = (Presence::Dropped, self.by_oid.get(&oid)?.clone());
            self.save(TrailTable { state, ..known }, None);
            return None;
        }
        let is_moved = matches!(
            event.change,
            PartitionAttached { .. } | PartitionDetached { .. }
        );
        let mut lineage = [&event.names(encoding)[..], &event.ancestors(encoding)].concat();
        // The event of a table that is dropped names no parent.
        if lineage.len() == 1 && !is_moved && self.followed(oid).is_some() {
            lineage.extend(self.lineage(oid).into_iter().skip(1));
        }
        let (is_selected, names) = (
            self.scope.selects(oid, &lineage),
            self.scope.names(oid, &lineage),
        );
        if let TableRenamed {
            old_schema,
            old_name,
        } = &event.change
        {
            let name = (utf8(old_schema, encoding), utf8(old_name, encoding));
            self.discover(oid, &[&[name], &lineage[1..]].concat());
        }
        if !is_selected && self.followed(oid).is_none() {
            return None;
        }
        let (mut table, mut begins) = self.followed_or_new(oid);
        let is_new = begins.is_some();
        if is_moved || is_new {
            table.parent = lineage.get(1).map(|name| self.parent_named(name));
        }
        self.is_listed &= !is_new || matches!(event.change, TableCreated { .. });
        let key: Vec<_> = table.key_names().into_iter().map(str::to_owned).collect();
        let shown = project(event, |name, in_key| {
            let name = utf8(name, encoding);
            self.scope
                .keeps(&names, &name, in_key || key.contains(&name))
        });
        if let Some(cause) = table.alter(event, shown.as_ref(), &self.scope, &names, encoding) {
            table.lose_rows(cause);
            begins = Some(Beginning::Unknown);
        } else if matches!(event.change, TableCreated { .. }) {
            table.complete();
            begins = Some(Beginning::Empty);
        }
        if is_new {
            (table.schema_name, table.table_name) = lineage[0].clone();
        }
        // The next baseline tells nothing of the time before an event that could not be followed.
        if table.columns.is_none() && !table.partitioned {
            begins = begins.or(Some(Beginning::Unknown));
        }
        match table.is_followed() {
            true => self.rescope(table, &lineage, begins),
            false => self.save(table, None),
        }
        shown.filter(|it| is_selected && (!it.is_internal() || it.details.reprinted))
    }

    /// Makes sure that a table in scope is known by this name, so that no later holder of that answers for it.
    fn discover(&mut self, oid: Oid, lineage: &Lineage) {
        if self.followed(oid).is_none() && self.scope.selects(oid, lineage) {
            let (mut table, begins) = self.followed_or_new(oid);
            (table.schema_name, table.table_name) = lineage[0].clone();
            table.parent = lineage.get(1).map(|name| self.parent_named(name));
            self.is_listed = false;
            self.save(table, begins);
        }
    }

    #[cold]
    fn learn(&mut self, given: &Table, definition: ScopedTable) {
        let (mut table, mut begins) = self.followed_or_new(given.oid);
        // A row may have been written before its schema or parent was renamed, so events know names better.
        if table.columns.is_none() || table.parent == Some(Oid::INVALID) {
            let ancestors: Vec<_> = given.lineage().skip(1).map(|it| it.oid).collect();
            self.place(&mut table, &definition.lineage, &ancestors, false);
            begins = self
                .apply_settings(&mut table, &definition.lineage)
                .or(begins);
        }
        if !table.has_columns_of(&definition) {
            if table.columns.is_some() {
                table.lose_rows("its columns are not those that the trail had");
            }
            table.set_columns(&definition.columns, &definition.key);
            begins = Some(Beginning::Unknown);
        }
        if table.unidentified && given.logged_key().is_some() {
            table.lose_rows(UNIDENTIFIED);
            (table.unidentified, begins) = (false, Some(Beginning::Unknown));
        }
        table.shared_key = given.deferrable_key;
        self.save_if_changed(table, begins);
    }

    /// Gives a table its name and parent, and makes sure that the tables above it are known.
    fn place(
        &mut self,
        table: &mut TrailTable,
        lineage: &Lineage,
        ancestors: &[Oid],
        is_current: bool,
    ) {
        (table.schema_name, table.table_name) = lineage[0].clone();
        table.parent = ancestors.first().copied();
        if let Some((&oid, above)) = ancestors.split_first() {
            let (mut parent, _) = self.followed_or_new(oid);
            if is_current || parent.knowledge != Knowledge::Complete {
                parent.partitioned = true;
                self.place(&mut parent, &lineage[1..], above, is_current);
                self.apply_settings(&mut parent, &lineage[1..]);
                self.save_if_changed(parent, None);
            }
        }
    }

    fn parent_named(&mut self, name: &QualifiedName) -> Oid {
        let known = self.by_name.get(name).and_then(|&oid| self.followed(oid));
        let known = known.filter(|it| it.partitioned).map(|it| it.table_oid);
        self.is_listed &= known.is_some();
        known.unwrap_or(Oid::INVALID)
    }

    /// Saves a table under its lineage, or lets go of it if that is out of scope. Its partitions follow.
    fn rescope(&mut self, mut table: TrailTable, lineage: &Lineage, mut begins: Option<Beginning>) {
        let (oid, mut is_needed) = (table.table_oid, false);
        if table.partitioned && lineage.len() < DEEPEST {
            let partitions = self
                .by_oid
                .values()
                .filter(|it| it.parent == Some(oid) && it.is_followed());
            for partition in Vec::from_iter(partitions.cloned()) {
                let (oid, lineage) = (partition.table_oid, [&[partition.name()], lineage].concat());
                self.rescope(partition, &lineage, None);
                is_needed |= self.followed(oid).is_some();
            }
        }
        if is_needed || self.scope.selects(oid, lineage) {
            (table.schema_name, table.table_name) = lineage[0].clone();
            begins = self.apply_settings(&mut table, lineage).or(begins);
        } else {
            // It keeps its last name, since the new one may be withheld.
            table.state = Presence::Unfollowed;
            table.cause = Some("it is out of the target's scope".into());
            self.interrupted.push(table.clone());
        }
        self.save_if_changed(table, begins);
    }

    /// Notes the settings under which a table is recorded. Its trail starts anew if they have changed.
    fn apply_settings(&mut self, table: &mut TrailTable, lineage: &Lineage) -> Option<Beginning> {
        let (oid, scope, filter) = (table.table_oid, &self.scope, &self.scope.filter);
        let has_conditions = scope.has_conditions(&scope.names(oid, lineage));
        let operations = [
            Operation::Insert,
            Operation::Update,
            Operation::Delete,
            Operation::Truncate,
        ];
        table.lacks_changes = !operations.into_iter().all(|it| filter.allows(it))
            || filter.whole_transactions && (has_conditions || !filter.selects(lineage));
        let settings = match table.partitioned {
            true => format!("{} {}", scope.table_settings(), scope.selects(oid, lineage)),
            false => format!(
                "{} {}",
                scope.row_settings(oid, lineage),
                table.lacks_changes
            ),
        };
        let before = std::mem::replace(&mut table.filter, settings);
        let has_changed = !before.is_empty() && before != table.filter;
        if has_changed {
            table.lose_rows("the target's filter was changed");
            table.columns = None;
            self.is_listed &= !table.partitioned;
            self.interrupted
                .extend((!table.partitioned).then(|| table.clone()));
        }
        has_changed.then_some(Beginning::Unknown)
    }

    /// Returns the table, and its beginning if it is not followed yet.
    fn followed_or_new(&self, oid: Oid) -> (TrailTable, Option<Beginning>) {
        match self.followed(oid) {
            Some(table) => (table.clone(), None),
            None => {
                let last_column = self.by_oid.get(&oid).map_or(0, |it| it.last_column);
                (
                    TrailTable {
                        last_column,
                        ..TrailTable::new(oid)
                    },
                    Some(Beginning::Unknown),
                )
            }
        }
    }

    fn save_if_changed(&mut self, table: TrailTable, begins: Option<Beginning>) {
        if begins.is_some() || self.by_oid.get(&table.table_oid) != Some(&table) {
            self.save(table, begins);
        }
    }

    fn save(&mut self, mut table: TrailTable, begins: Option<Beginning>) {
        // Only after a gap can two tables seem to have one name.
        let holder = self
            .by_name
            .get(&table.name())
            .filter(|&&it| it != table.table_oid && table.is_followed());
        if let Some(mut other) = holder.and_then(|&it| self.followed(it)).cloned() {
            (other.state, other.cause) = (
                Presence::Unfollowed,
                Some("another table has taken its name".into()),
            );
            self.save(other, None);
        }
        // A row that the trail lacks can leave the filter with no entry.
        let above = table.parent.map(|it| self.lineage(it)).unwrap_or_default();
        let names = self
            .scope
            .names(table.table_oid, &[vec![table.name()], above].concat());
        if table.knowledge == Knowledge::Changes && self.scope.has_conditions(&names) {
            table.knowledge = Knowledge::Writes;
        }
        self.last_number += 1;
        let (mut version, at) = (json!(table), &self.moment);
        let place = [
            ("target", json!(self.owner.target)),
            ("source", json!(self.owner.source)),
            ("number", json!(self.last_number)),
            ("epoch", json!(at.epoch)),
            ("lsn", json!(at.lsn.to_string())),
            ("ordinal", json!(at.ordinal)),
            ("since", json!(time_text(at.time))),
            ("begins", json!(begins)),
        ];
        place
            .into_iter()
            .for_each(|(name, value)| version[name] = value);
        self.unsaved
            .get_or_insert_default()
            .push(Some(version.to_string().as_bytes()));
        self.index(table);
    }

    fn index(&mut self, table: TrailTable) {
        let oid = table.table_oid;
        self.seen.remove(&oid);
        if let Some(name) = self.by_oid.get(&oid).map(TrailTable::name)
            && self.by_name.get(&name) == Some(&oid)
        {
            self.by_name.remove(&name);
        }
        if table.is_followed() {
            self.by_name.insert(table.name(), oid);
        }
        match table.awaits_baseline() {
            true => self.awaiting_baseline.insert(oid),
            false => self.awaiting_baseline.remove(&oid),
        };
        self.by_oid.insert(oid, table);
    }
}
