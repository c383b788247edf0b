//! Schema events, found by comparing a table's outline before and after a stretch of DDL.
//!
//! One command edits many catalog rows, and leaves the table half made in between. So the
//! comparison waits until something else happens in the transaction: a row, a rename, another
//! subtransaction's DDL, or its end. Each difference then takes the position of the edit that
//! caused it, which puts the events back in order.

use std::collections::BTreeMap;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::catalog::{Aspect, Catalog, Effect, Outline, Subject, View, Viewer};
use crate::change::{
    ReplicaIdentity, SchemaChange, SchemaColumn, SchemaDetails, SchemaEvent, TableKind,
};
use crate::datum::Name;
use crate::store::entry::{self, Stamp};
use crate::wal::{Lsn, Oid, Xid};

/// The tables and types that one subtransaction has touched since the last flush.
#[derive(Default)]
pub struct Alterations {
    pub(super) database: Oid,
    pub(super) xid: Xid,
    pub(super) origin: u16,
    pub(super) tables: BTreeMap<Oid, Altered>,
}

pub struct Altered {
    pub before: Option<Outline>,
    pub first: Lsn,
    pub last: Lsn,
    /// The last edit to each aspect.
    pub edits: FxHashMap<Aspect, Lsn>,
    /// A rewrite inserted rows one by one, as it does when it computes them, and not by pages.
    pub recomputed: bool,
}

/// The types that a stretch of DDL has altered.
#[derive(Default)]
struct AlteredTypes {
    oids: FxHashSet<Oid>,
    reprinted: bool,
}

impl Alterations {
    /// Notes an edit that is about to be made. The caller flushes after one that renames, so that a
    /// rename is flushed by itself and each event names a table as it was then.
    pub fn before_edit(
        &mut self,
        catalog: &Catalog,
        viewer: Viewer,
        database: Oid,
        stamp: Stamp,
        effect: Option<Effect>,
        out: &mut Vec<u8>,
    ) {
        let view = catalog.view(database, viewer);
        let must_flush = |it: Effect| it.renames || self.may_lose_default(view, it);
        if self.xid != stamp.xid || effect.is_some_and(must_flush) {
            self.flush(catalog, viewer, out);
        }
        (self.database, self.xid, self.origin) = (database, stamp.xid, stamp.origin);
        if let Some(effect) = effect {
            for table in view.objects_of(effect.subject) {
                self.touch(view, table, effect.aspect, stamp.lsn);
            }
        }
    }

    pub fn note_recomputed(
        &mut self,
        catalog: &Catalog,
        viewer: Viewer,
        database: Oid,
        table: Oid,
        stamp: Stamp,
        out: &mut Vec<u8>,
    ) {
        self.before_edit(catalog, viewer, database, stamp, None, out);
        let view = catalog.view(database, viewer);
        self.touch(view, table, Aspect::Rewrite, stamp.lsn)
            .recomputed = true;
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.tables.is_empty()
    }

    pub fn discard_if(&mut self, aborted: impl FnOnce(Xid) -> bool) {
        if aborted(self.xid) {
            self.tables.clear();
        }
    }

    /// Appends the events for all that was noted.
    #[inline]
    pub fn flush(&mut self, catalog: &Catalog, viewer: Viewer, out: &mut Vec<u8>) {
        if !self.is_empty() {
            self.write_events(catalog.view(self.database, viewer), out);
        }
    }

    /// Whether the edit may be the one with which a rewrite clears a fast default that no event has
    /// told of yet.
    fn may_lose_default(&self, view: View, effect: Effect) -> bool {
        let (Subject::Table(table), Aspect::Column(number)) = (effect.subject, effect.aspect)
        else {
            return false;
        };
        self.tables.get(&table).is_some_and(|it| {
            it.edits.contains_key(&Aspect::Rewrite)
                && it
                    .before
                    .as_ref()
                    .is_some_and(|it| column(it, number).is_none())
                && view.existing_value(table, number).is_some()
        })
    }

    fn touch(&mut self, view: View, table: Oid, aspect: Aspect, lsn: Lsn) -> &mut Altered {
        let altered = self.tables.entry(table).or_insert_with(|| Altered {
            before: view.outline(table),
            first: lsn,
            last: lsn,
            edits: FxHashMap::default(),
            recomputed: false,
        });
        altered.last = lsn;
        altered.edits.insert(aspect, lsn);
        altered
    }

    fn write_events(&mut self, view: View, out: &mut Vec<u8>) {
        let last = self
            .tables
            .values()
            .map(|it| it.last)
            .max()
            .unwrap_or_default();
        let (mut events, mut types) = (Vec::new(), AlteredTypes::default());
        for (table, altered) in std::mem::take(&mut self.tables) {
            types.note(view, table, &altered);
            let after = view.outline(table);
            if altered.edits.contains_key(&Aspect::Parent) && view.is_unlogged_partition(table) {
                let details = SchemaDetails {
                    remains: true,
                    ..view.details(table, |_| false)
                };
                events.push((last, unlogged_event(table, details)));
            }
            let Some(named) = after.as_ref().or(altered.before.as_ref()) else {
                if let Some(&lsn) = altered.edits.get(&Aspect::Unlogged) {
                    events.push((lsn, unlogged_event(table, SchemaDetails::default())));
                }
                continue;
            };
            let existing_value = |number| view.existing_value(table, number);
            for (lsn, change) in altered.changes(after.as_ref(), existing_value) {
                events.push((lsn, event(view, table, named, change)));
            }
            for (number, new) in after.iter().flat_map(|it| &it.columns) {
                if altered.edits.contains_key(&Aspect::Expression(*number)) {
                    let (old, column) = (new.clone(), new.clone());
                    let mut event = event(
                        view,
                        table,
                        named,
                        SchemaChange::ColumnRetyped { old, column },
                    );
                    event.details.new_expression = true;
                    events.push((altered.last, event));
                }
            }
        }
        types.add_events(view, last, &mut events);
        events.sort_by_key(|(lsn, _)| *lsn);
        for (lsn, event) in events {
            let stamp = Stamp {
                lsn,
                xid: self.xid,
                origin: self.origin,
            };
            entry::write_schema_event(out, stamp, &event);
        }
    }
}

impl AlteredTypes {
    fn note(&mut self, view: View, oid: Oid, altered: &Altered) {
        let has = |aspect| altered.edits.contains_key(&aspect);
        let composite = altered
            .before
            .is_none()
            .then(|| view.composite_type(oid))
            .flatten();
        let has_fields = altered
            .edits
            .keys()
            .any(|it| matches!(it, Aspect::Column(_)));
        let (oid, reprinted) = match composite {
            Some(_) if has(Aspect::Type) => return,
            Some(oid) => (oid, has_fields),
            None if has(Aspect::Type) || has(Aspect::Label) => (oid, has(Aspect::Label)),
            None => return,
        };
        self.oids.insert(oid);
        self.reprinted |= reprinted;
    }

    /// Adds an event for each column that holds one of the types, at the position `lsn`.
    fn add_events(self, view: View, lsn: Lsn, events: &mut Vec<(Lsn, SchemaEvent)>) {
        if self.oids.is_empty() {
            return;
        }
        for (table, number) in view.columns_holding(self.oids) {
            if let Some(outline) = view.outline(table)
                && let Some(it) = column(&outline, number)
            {
                let (old, column) = (it.clone(), it.clone());
                let mut event = event(
                    view,
                    table,
                    &outline,
                    SchemaChange::ColumnRetyped { old, column },
                );
                event.details.reprinted = self.reprinted;
                events.push((lsn, event));
            }
        }
    }
}

impl Altered {
    fn changes(
        &self,
        after: Option<&Outline>,
        existing_value: impl Fn(i16) -> Option<Vec<u8>>,
    ) -> Vec<(Lsn, SchemaChange)> {
        let Some(after) = after else {
            return vec![(self.last, SchemaChange::TableDropped)];
        };
        let mut changes = Vec::new();
        match &self.before {
            Some(before) => {
                if (&before.schema, &before.name) != (&after.schema, &after.name) {
                    let (old_schema, old_name) = (before.schema.clone(), before.name.clone());
                    changes.push((
                        self.first,
                        SchemaChange::TableRenamed {
                            old_schema,
                            old_name,
                        },
                    ));
                }
                self.column_changes(before, after, existing_value, &mut changes);
            }
            None => {
                let created = SchemaChange::TableCreated {
                    columns: after
                        .columns
                        .iter()
                        .map(|(_, column)| column.clone())
                        .collect(),
                    primary_key: names(after, &after.primary_key),
                    partitioned: after.kind == TableKind::Partitioned,
                };
                changes.push((self.first, created));
            }
        }
        // What follows may name any column, so it must not come before one's event.
        let last_column = changes
            .iter()
            .map(|(lsn, _)| *lsn)
            .max()
            .unwrap_or(self.first);
        let at = |aspect| self.at(aspect).max(last_column);
        if self.key_changed(after) {
            let key = SchemaChange::KeyChanged {
                primary_key: names(after, &after.primary_key),
                replica_identity: after.replica_identity,
                identity_columns: names(after, &after.identity_columns),
            };
            changes.push((at(Aspect::Key), key));
        }
        let old_parent = self
            .before
            .as_ref()
            .and_then(|before| before.parent.clone());
        if old_parent.as_ref().map(|it| it.0) != after.parent.as_ref().map(|it| it.0) {
            let detached =
                old_parent.map(
                    |(_, (parent_schema, parent))| SchemaChange::PartitionDetached {
                        parent_schema,
                        parent,
                    },
                );
            let attached = (after.parent.clone()).map(|(_, (parent_schema, parent))| {
                SchemaChange::PartitionAttached {
                    parent_schema,
                    parent,
                }
            });
            changes.extend(
                detached
                    .into_iter()
                    .chain(attached)
                    .map(|change| (at(Aspect::Parent), change)),
            );
        }
        if self.edits.contains_key(&Aspect::Rewrite) {
            // A refresh that leaves a view empty inserts nothing, and `SET LOGGED` brings in rows
            // that were never in the stream.
            let recomputed = self.recomputed
                || after.kind == TableKind::MaterializedView
                || self.before.is_none();
            changes.push((
                at(Aspect::Rewrite),
                SchemaChange::TableRewritten { recomputed },
            ));
        }
        changes
    }

    fn column_changes(
        &self,
        before: &Outline,
        after: &Outline,
        existing_value: impl Fn(i16) -> Option<Vec<u8>>,
        changes: &mut Vec<(Lsn, SchemaChange)>,
    ) {
        let mut add = |number, change| changes.push((self.at(Aspect::Column(number)), change));
        for (number, old) in before
            .columns
            .iter()
            .filter(|it| column(after, it.0).is_none())
        {
            add(
                *number,
                SchemaChange::ColumnDropped {
                    column: old.name.clone(),
                },
            );
        }
        for (number, new) in &after.columns {
            let Some(old) = column(before, *number) else {
                let (column, existing_value) = (new.clone(), existing_value(*number));
                add(
                    *number,
                    SchemaChange::ColumnAdded {
                        column,
                        existing_value,
                    },
                );
                continue;
            };
            if old.name != new.name {
                let (old_name, column) = (old.name.clone(), new.name.clone());
                add(*number, SchemaChange::ColumnRenamed { old_name, column });
            }
            let kind = |it: &SchemaColumn| (it.type_name.oid, it.type_name.array, it.type_modifier);
            if kind(old) != kind(new) {
                add(
                    *number,
                    SchemaChange::ColumnRetyped {
                        old: old.clone(),
                        column: new.clone(),
                    },
                );
            }
        }
    }

    /// A new table's event gives its primary key, and implies that this is its identity.
    fn key_changed(&self, after: &Outline) -> bool {
        let key = |it: &Outline| {
            (
                it.primary_key.clone(),
                it.replica_identity,
                it.identity_columns.clone(),
            )
        };
        match &self.before {
            Some(before) => key(before) != key(after),
            None => after.replica_identity != ReplicaIdentity::Default,
        }
    }

    fn at(&self, aspect: Aspect) -> Lsn {
        self.edits.get(&aspect).copied().unwrap_or(self.last)
    }
}

fn event(view: View, table: Oid, named: &Outline, change: SchemaChange) -> SchemaEvent {
    let is_described = |name: &[u8]| match change.columns() {
        [only] => *only.name == *name,
        columns => !columns.is_empty(),
    };
    SchemaEvent {
        table,
        schema: named.schema.clone(),
        name: named.name.clone(),
        details: view.details(table, is_described),
        change,
    }
}

fn unlogged_event(table: Oid, details: SchemaDetails) -> SchemaEvent {
    let (schema, name) = (Name::from(&b""[..]), Name::from(&b""[..]));
    let details = SchemaDetails {
        was_unlogged: true,
        ..details
    };
    SchemaEvent {
        table,
        schema,
        name,
        change: SchemaChange::TableDropped,
        details,
    }
}

fn column(outline: &Outline, number: i16) -> Option<&SchemaColumn> {
    let index = outline
        .columns
        .binary_search_by_key(&number, |it| it.0)
        .ok()?;
    Some(&outline.columns[index].1)
}

fn names(outline: &Outline, numbers: &[i16]) -> Vec<Name> {
    numbers
        .iter()
        .filter_map(|&number| Some(column(outline, number)?.name.clone()))
        .collect()
}
