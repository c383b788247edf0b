//! What happens to one version of a table.

use super::stored::{Knowledge, Presence, TrailColumn, TrailTable};
use crate::change::{DataType, ReplicaIdentity, SchemaChange, SchemaEvent};
use crate::datum::{Conversion, Encoding, Name};
use crate::names::{QualifiedName, TableNames, utf8};
use crate::targets::postgres::scope::{Scope, ScopedColumn, ScopedTable};
use crate::targets::postgres::types::prints_as_before;
use crate::wal::Oid;

pub const UNIDENTIFIED: &str = "it has had updates or deletes that did not tell their rows";
pub const PARTLY_LOGGED: &str = "it has a partition that is unlogged or foreign";

impl TrailTable {
    /// Returns a table whose rows the trail does not have.
    pub fn new(table_oid: Oid) -> Self {
        let mut table = Self {
            table_oid,
            ..Self::default()
        };
        table.lose_rows("no baseline has its rows; set baseline = true");
        table
    }

    pub fn name(&self) -> QualifiedName {
        (self.schema_name.clone(), self.table_name.clone())
    }

    pub fn is_followed(&self) -> bool {
        self.state == Presence::Followed
    }

    pub fn awaits_baseline(&self) -> bool {
        self.is_followed() && self.baseline_due && !self.partitioned
    }

    /// Notes that its rows may have changed with no entry.
    pub fn lose_rows(&mut self, cause: &str) {
        if self.knowledge == Knowledge::Complete {
            self.knowledge = Knowledge::Changes;
        }
        (self.cause, self.baseline_due) = (Some(cause.to_owned()), true);
    }

    /// Notes that the trail has every row.
    pub fn complete(&mut self) {
        (self.knowledge, self.cause, self.baseline_due) = (Knowledge::Complete, None, false);
        self.unidentified = false;
    }

    /// Changes the table as the event did, of which the scope leaves `shown`. If its rows are not known
    /// afterwards, returns why.
    pub fn alter(
        &mut self,
        event: &SchemaEvent,
        shown: Option<&SchemaEvent>,
        scope: &Scope,
        names: &TableNames,
        encoding: Encoding,
    ) -> Option<&'static str> {
        use SchemaChange::*;
        let text = |name: &Name| utf8(name, encoding);
        let texts = |names: &[Name]| Vec::from_iter(names.iter().map(text));
        let column = |it| scope.event_column(event, it, encoding);
        let is_tested = |name: &Name| scope.tests(names, &text(name));
        let mut cause = match &event.change {
            ColumnAdded { column, .. } | ColumnRetyped { column, .. }
                if !event.is_internal() || event.details.reprinted =>
            {
                is_tested(&column.name)
            }
            ColumnDropped { column } => is_tested(column),
            _ => false,
        }
        .then_some("a column that the target's where tests was altered");
        match (&event.change, shown.map(|it| &it.change)) {
            (
                _,
                Some(TableCreated {
                    partitioned: true, ..
                }),
            ) => self.partitioned = true,
            (
                _,
                Some(TableCreated {
                    columns,
                    primary_key,
                    ..
                }),
            ) => {
                self.set_columns(
                    &Vec::from_iter(columns.iter().filter_map(column)),
                    &texts(primary_key),
                );
            }
            (TableDropped, _) if event.details.remains => {
                (self.state, self.cause) = (Presence::Unfollowed, Some("it is not logged".into()));
            }
            (TableDropped, _) => self.state = Presence::Dropped,
            _ if self.partitioned => return None,
            (TableRewritten { recomputed: true }, _) => cause = Some("the table was rewritten"),
            (
                _,
                Some(ColumnAdded {
                    column: added,
                    existing_value,
                }),
            ) => {
                let convert = |value: &Vec<u8>| {
                    let text = Conversion::new(encoding, Encoding::UTF8)
                        .ok()?
                        .convert(value)
                        .ok()?;
                    String::from_utf8(text.into_owned()).ok()
                };
                let (added, value) = (column(added)?, existing_value.as_ref().and_then(convert));
                if existing_value.is_some() && (value.is_none() || added.hex) {
                    cause = Some("a column was added with a default that has no text");
                }
                self.add_column(&added, None, value);
            }
            (ColumnDropped { column: name }, _) | (ColumnRenamed { old_name: name, .. }, None) => {
                if self.key_names().contains(&text(name).as_str()) {
                    (self.columns, cause) = (None, Some("its key was changed"));
                }
                self.drop_column(&text(name));
            }
            (ColumnRenamed { old_name, column }, _) => {
                // Whether a row has left the filter is asked by its key as that is called now.
                if self.key_names().contains(&text(old_name).as_str())
                    && scope.has_conditions(names)
                {
                    cause = Some("its key was renamed");
                }
                if let Some(known) = self.column(&text(old_name)) {
                    known.name = text(column);
                }
            }
            (ColumnRetyped { old, column: new }, Some(_)) => {
                let (old, new) = (
                    DataType::built_in(&old.type_name, old.type_modifier),
                    column(new)?,
                );
                let is_same = match event.change.alters_type() {
                    true => !event.details.reprinted,
                    false => (old.zip(new.data_type.as_ref()))
                        .is_some_and(|(old, new)| prints_as_before(&old, new)),
                };
                cause = cause.or((!is_same).then_some("the type of a column was changed"));
                if let Some(known) = self.column(&new.name) {
                    known.declared_type = built_in(new.data_type.as_ref());
                }
            }
            (
                _,
                Some(KeyChanged {
                    primary_key,
                    replica_identity,
                    identity_columns,
                }),
            ) => {
                // This is the choice that `Table::key` makes.
                let has_index =
                    *replica_identity == ReplicaIdentity::Index && !identity_columns.is_empty();
                if !self.has_key(&texts(if has_index {
                    identity_columns
                } else {
                    primary_key
                })) {
                    (self.columns, cause) = (None, Some("its key was changed"));
                }
                if self.unidentified && *replica_identity != ReplicaIdentity::Nothing {
                    (self.unidentified, cause) = (false, Some(UNIDENTIFIED));
                }
            }
            _ => {}
        }
        cause
    }

    fn column(&mut self, name: &str) -> Option<&mut TrailColumn> {
        self.columns.iter_mut().flatten().find(|it| it.name == name)
    }

    pub fn key_names(&self) -> Vec<&str> {
        let key = self
            .columns
            .iter()
            .flatten()
            .filter(|it| self.key.contains(&it.id));
        key.map(|it| it.name.as_str()).collect()
    }

    fn has_key(&self, names: &[String]) -> bool {
        let own = self.key_names();
        own.len() == names.len() && names.iter().all(|it| own.contains(&it.as_str()))
    }

    pub fn has_columns_of(&self, definition: &ScopedTable) -> bool {
        let given = definition.columns.iter().map(|it| &it.name);
        (self.columns.as_ref()).is_some_and(|own| own.iter().map(|it| &it.name).eq(given))
            && self.has_key(&definition.key)
    }

    /// Columns that keep their names keep their ids.
    pub fn set_columns(&mut self, columns: &[ScopedColumn], key: &[String]) {
        let before = self.columns.replace(Vec::new()).unwrap_or_default();
        for column in columns {
            let id = before
                .iter()
                .find(|it| it.name == column.name)
                .map(|it| it.id);
            self.add_column(column, id, None);
        }
        let in_key = self
            .columns
            .iter()
            .flatten()
            .filter(|it| key.contains(&it.name));
        self.key = in_key.map(|it| it.id).collect();
        self.key.sort_unstable();
    }

    fn add_column(
        &mut self,
        column: &ScopedColumn,
        id: Option<u32>,
        existing_value: Option<String>,
    ) {
        if let Some(columns) = &mut self.columns {
            self.last_column += u32::from(id.is_none());
            columns.push(TrailColumn {
                id: id.unwrap_or(self.last_column),
                name: column.name.clone(),
                declared_type: built_in(column.data_type.as_ref()),
                existing_value,
            });
        }
    }

    fn drop_column(&mut self, name: &str) {
        self.columns
            .iter_mut()
            .for_each(|all| all.retain(|it| it.name != name));
    }
}

fn built_in(data_type: Option<&DataType>) -> Option<String> {
    data_type
        .filter(|it| it.is_built_in())
        .map(DataType::declared)
}
