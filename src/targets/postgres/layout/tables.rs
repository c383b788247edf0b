//! Giving a source's table a table at the target.

use std::collections::BTreeSet;

use super::editor::{LayoutEditor, MirrorLayout, require_table};
use crate::apply::{TargetTable, list, qualified, quote};
use crate::change::DataType;
use crate::names::QualifiedName;
use crate::targets::halt::{Halt, Result};
use crate::targets::postgres::mapping::TableMapping;
use crate::targets::postgres::scope::{ScopedColumn, ScopedTable};
use crate::targets::postgres::stored::TableState;
use crate::targets::postgres::types;

/// How a table comes to be followed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Arrival {
    /// It is new at the source, and empty.
    Created,
    /// Its rows are about to be replaced by a copy.
    Copied,
    /// Under `copy = false`: the target is taken to have its rows.
    Adopted,
}

/// Returns the statement that creates a table. It gets no constraint or default, which other
/// sources may not have yet.
pub fn create_table_sql<'a>(
    (schema, name): &QualifiedName,
    source_column: Option<&str>,
    columns: impl IntoIterator<Item = (&'a String, &'a DataType)>,
) -> String {
    let source = source_column.map(|name| format!("{} text NOT NULL", quote(name)));
    let columns =
        (columns.into_iter()).map(|(name, kind)| format!("{} {}", quote(name), kind.declared()));
    format!(
        "CREATE TABLE {} ({})",
        qualified(schema, name),
        list(source.into_iter().chain(columns))
    )
}

impl MirrorLayout {
    /// Whether the mapping and its `target` can take the rows that the log gives under `definition`.
    pub fn is_current(
        table: &TableMapping,
        target: &TargetTable,
        definition: &ScopedTable,
    ) -> bool {
        let fits = |column: &ScopedColumn| {
            let held = table
                .columns
                .get(&column.name)
                .and_then(|it| target.column(it));
            held.is_some_and(|held| match &column.data_type {
                None => true,
                Some(kind) => {
                    table.details.types.get(&column.name) == Some(kind)
                        && types::takes(&held.data_type, kind)
                }
            })
        };
        let has_key = BTreeSet::from_iter(&table.key) == BTreeSet::from_iter(&definition.key);
        let is_unique = table.details.unique_key && !table.key.is_empty();
        definition.columns.iter().all(fits)
            && (has_key || definition.key.is_empty())
            && is_unique == definition.unique_key
    }
}

impl LayoutEditor<'_> {
    /// Makes sure that the target has a table that can take this one's rows, and follows it.
    pub async fn follow_table(&mut self, definition: &ScopedTable, arrival: Arrival) -> Result<()> {
        let (oid, name) = (definition.oid, &definition.lineage[0]);
        if self.relation_kind(name).await?.as_deref() == Some("m") {
            return self.set_state(oid, TableState::Stale).await;
        }
        self.vacate(name, oid).await?;
        let filter = self.scope.row_settings(oid, &definition.lineage);
        let mut table = TableMapping::new(
            oid,
            TableState::Consistent,
            definition.lineage.clone(),
            filter,
        );
        match self.streaming(oid) {
            _ if arrival == Arrival::Copied => table.await_copy(),
            Some(resuming) => (table.state, table.resume_at) = (resuming.state, resuming.resume_at),
            None => {}
        }
        let is_stale = |it: &&TableMapping| it.state == TableState::Stale && it.lineage[0] == *name;
        let own = self
            .tables
            .get(&oid)
            .filter(|it| it.state != TableState::Dropped);
        let former = own
            .filter(|it| it.details.holds_rows)
            .or_else(|| self.tables.values().find(is_stale));
        match former.filter(|it| it.details.holds_rows && arrival != Arrival::Created) {
            Some(former) => {
                (table.target, table.columns) = (former.target.clone(), former.columns.clone());
                table.details = former.details.clone();
                table.details.stop = None;
            }
            None => {
                self.take_over(&mut table);
                table
                    .details
                    .retyped
                    .extend(own.into_iter().flat_map(|it| it.details.retyped.clone()));
            }
        }
        table.set_types(&definition.columns);
        (table.key, table.details.unique_key) = (definition.key.clone(), definition.unique_key);
        self.unsettled
            .partitioning
            .insert(oid, definition.partitioning.clone());
        self.save(&table).await?;
        self.follow_rename(oid).await?;
        let mut table = self.tables[&oid].clone();
        table.columns.retain(|name, column| {
            let is_kept = definition.columns.iter().any(|it| it.name == *name);
            self.unsettled
                .dropped_columns
                .extend((!is_kept).then(|| (oid, column.clone())));
            is_kept
        });
        self.save(&table).await?;
        if arrival == Arrival::Copied {
            self.follow_column_renames(oid, None).await?;
        }
        let (mut table, columns) = (self.tables[&oid].clone(), definition.columns.iter());
        self.omit_columns(&table, &definition.omitted).await?;
        self.prepare_table(
            &mut table,
            &Vec::from_iter(columns.map(|it| it.name.clone())),
            arrival,
        )
        .await
    }

    /// Gives `table` what this source last had under its name, which it is about to replace.
    pub(super) fn take_over(&self, table: &mut TableMapping) {
        let is_there = |it: &&TableMapping| it.target == table.target && it.details.holds_rows;
        let is_former = |it: &&TableMapping| !it.state.is_followed() || it.oid == table.oid;
        let former = self.tables.values().filter(is_there).find(is_former);
        let types = former
            .map(|it| &it.details.types)
            .or(self.unsettled.former_types.get(&table.target));
        table.details.holds_rows = former.is_some();
        table.details.types = types.cloned().unwrap_or_default();
    }

    /// Brings a table that streams in line with a definition that the log gives for its rows.
    pub async fn refit(
        &mut self,
        mut table: TableMapping,
        definition: &ScopedTable,
        virtual_columns: &[String],
    ) -> Result<()> {
        // Version 1 of the log did not tell which new columns are virtual, nor of a grandparent.
        let target = require_table(self.session, &table.target).await?;
        let unwanted: Vec<_> = virtual_columns
            .iter()
            .filter_map(|it| table.columns.remove(it))
            .collect();
        let lineage = match table.details.types.is_empty()
            && definition.lineage.starts_with(&table.lineage)
        {
            true => definition.lineage.clone(),
            false => table.lineage.clone(),
        };
        let lacks_values = definition
            .columns
            .iter()
            .any(|it| !table.columns.contains_key(&it.name));
        let (mut is_outdated, mut emptied) = (lacks_values && self.config.copy, Vec::new());
        for column in &definition.columns {
            let Some(kind) = &column.data_type else {
                continue;
            };
            match table.details.types.get(&column.name) {
                // A row may have been written before another transaction altered its type.
                Some(known) if types::prints_as_before(kind, known) && !kind.is_built_in() => {}
                Some(known) if !types::prints_as_before(known, kind) => {
                    match self
                        .has_values(&target, table.target_column(&column.name))
                        .await?
                    {
                        true => is_outdated = true,
                        false => emptied.push((column.name.clone(), kind.clone())),
                    }
                }
                _ => _ = (table.details.types).insert(column.name.clone(), kind.clone()),
            }
        }
        // A column with no values needs no copy to take another type, as under new `hex_types`.
        let names = Vec::from_iter(emptied.iter().map(|it| it.0.clone()));
        table.details.types.extend(emptied);
        table.details.retyped.extend(names.clone());
        if !is_outdated && !names.is_empty() {
            if self.admit(&mut table, true).await?.is_none() {
                return self.rescope(table, lineage).await;
            }
            self.save(&table).await?;
            self.fit_columns(&table, &names).await?;
        }
        if !definition.key.is_empty() {
            table.key = definition.key.clone();
        }
        table.details.unique_key = definition.unique_key;
        if is_outdated {
            table.await_copy();
        } else {
            let mut columns: Vec<_> = definition
                .columns
                .iter()
                .map(|it| it.name.clone())
                .collect();
            columns.extend(
                table
                    .columns
                    .keys()
                    .filter(|it| definition.columns.iter().all(|known| known.name != **it))
                    .cloned(),
            );
            self.prepare_table(&mut table, &columns, Arrival::Adopted)
                .await?;
        }
        for column in unwanted
            .iter()
            .filter(|it| target.column(it).is_some_and(|it| !it.generated))
        {
            self.release_column(&table, column, false).await?;
        }
        self.rescope(table, lineage).await
    }

    /// Creates or extends the target's table for the source's `columns`, and saves the mapping. The
    /// table may come out stopped, or in need of a copy.
    pub(super) async fn prepare_table(
        &mut self,
        table: &mut TableMapping,
        columns: &[String],
        arrival: Arrival,
    ) -> Result<()> {
        self.check_sharing(&table.target).await?;
        let target = self.describe(&table.target).await?;
        if let Some(target) = target.as_ref().filter(|_| arrival != Arrival::Adopted) {
            self.check_replaceable(target, table).await?;
        }
        for name in columns {
            if !table.columns.contains_key(name) {
                self.check_column_name(table, name)?;
                table.columns.insert(name.clone(), name.clone());
            }
        }
        let Some(replaces) = self.admit(table, arrival != Arrival::Adopted).await? else {
            return self.save(table).await;
        };
        table.details.holds_rows = true;
        self.save(table).await?;
        if target.is_none() {
            table
                .columns
                .iter_mut()
                .for_each(|(name, column)| column.clone_from(name));
            let columns = columns
                .iter()
                .map(|name| (name.clone(), table.details.types.get(name).cloned()));
            self.create_table(&table.target, columns.collect()).await?;
            self.save(table).await?;
        } else {
            if arrival == Arrival::Created || replaces {
                self.delete_own_rows(self.session, &table.target).await?;
            }
            self.fit_columns(table, columns).await?;
        }
        self.update_indexes(&table.target).await
    }

    /// A column whose type is not known becomes `text`.
    pub(super) async fn create_table(
        &mut self,
        name: &QualifiedName,
        columns: Vec<(String, Option<DataType>)>,
    ) -> Result<()> {
        let mut made = Vec::new();
        for (column, kind) in columns {
            made.push((
                column,
                self.provide_type(&kind.unwrap_or_else(DataType::text))
                    .await?,
            ));
        }
        self.make_room_for_table(name).await?;
        let columns = made.iter().map(|(name, kind)| (name, kind));
        self.run(&create_table_sql(
            name,
            self.config.source_column.as_deref(),
            columns,
        ))
        .await
    }

    /// Returns the `relkind` of whatever has this name.
    pub(super) async fn relation_kind(
        &self,
        (schema, name): &QualifiedName,
    ) -> Result<Option<String>> {
        let sql = "SELECT relkind::text FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace \
            WHERE nspname = $1 AND relname = $2";
        Ok(self.session.texts(sql, &[schema, name]).await?.pop())
    }

    /// Fails if another owner writes to the target's table, and its rows cannot be told from this
    /// one's: it has the same source, or one of the two has no source column. Each would delete
    /// the other's rows.
    pub(super) async fn check_sharing(&self, name: &QualifiedName) -> Result<()> {
        let sharers = self.state().sharers(std::slice::from_ref(name)).await?;
        let mut others = sharers
            .iter()
            .filter(|it| it.owner != self.owner && it.table.state.is_followed());
        let has_column = self.source_column().is_some();
        let rival = others.find(|it| {
            it.owner.source == self.owner.source || !has_column || it.source_column.is_none()
        });
        rival.map_or(Ok(()), |it| {
            let ((schema, name), target, source) = (name, &it.owner.target, &it.owner.source);
            Err(Halt::stop(
                format!(
                    "table {schema}.{name} at the target is written by target {target} for source {source}, whose rows cannot be told from these"
                ),
                "give each its own database or tables, or if that one is retired, delete its rows from waltee.tables and run waltee target retry",
            ))
        })
    }

    /// Rows that waltee did not write are replaced only when an operator says so.
    async fn check_replaceable(&self, target: &TargetTable, table: &TableMapping) -> Result<()> {
        if let Some((column, _)) = self.source_column() {
            target.require(column)?;
        }
        if self.overwrite
            || table.details.holds_rows
            || !target.has_row(self.session, &self.own_rows()).await?
        {
            return Ok(());
        }
        Err(Halt::stop(
            format!("table {target} at the target has rows that this target did not write"),
            "remove them and run waltee target retry, or have them replaced with waltee target recopy",
        ))
    }
}

impl TableMapping {
    /// Takes the types of these columns and no others, and notes those that have changed.
    pub(super) fn set_types(&mut self, columns: &[ScopedColumn]) {
        let known = columns
            .iter()
            .filter_map(|it| Some((it.name.clone(), it.data_type.clone()?)));
        let former = std::mem::replace(&mut self.details.types, known.collect());
        let is_changed = |(name, kind): &(String, DataType)| {
            self.details.types.get(name).is_some_and(|it| it != kind)
        };
        let changed: Vec<_> = former
            .into_iter()
            .filter(is_changed)
            .map(|it| it.0)
            .collect();
        self.details.retyped.extend(changed);
    }
}
