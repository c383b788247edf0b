//! What each schema event does to a mapping, and at the target.

use super::editor::{LayoutEditor, MirrorLayout};
use super::tables::Arrival;
use crate::change::{DataType, ReplicaIdentity, SchemaChange, SchemaColumn, SchemaEvent};
use crate::datum::{Encoding, Name};
use crate::names::utf8;
use crate::targets::halt::{Halt, Result};
use crate::targets::postgres::mapping::TableMapping;
use crate::targets::postgres::scope::{ScopedColumn, ScopedTable};
use crate::targets::postgres::stored::TableState;

impl MirrorLayout {
    /// Whether [`LayoutEditor::apply_event`] may have anything to do. A table that will resume from
    /// the log follows its names at once, and all else then.
    pub fn is_affected_by(&self, event: &SchemaEvent, encoding: Encoding) -> bool {
        use SchemaChange::*;
        let is_selected = || self.scope.selects(event.table, &event.names(encoding));
        let mapping = self.mapping(event.table);
        match event.change {
            TableRewritten { recomputed: false } => false,
            _ if event.attaches_unlogged() => false,
            _ if event.details.was_unlogged => {
                self.resuming.is_none() && self.stale(event.table).is_some()
            }
            TableRenamed { .. }
            | PartitionAttached { .. }
            | PartitionDetached { .. }
            | TableDropped => self.resuming.is_none(),
            _ if self.resuming.is_some() => self.streaming(event.table).is_some(),
            TableCreated { .. } => mapping.is_some() || is_selected(),
            _ => mapping.map_or(!self.copies_all(), |it| it.resume_at.is_none()),
        }
    }
}

impl LayoutEditor<'_> {
    pub async fn apply_event(&mut self, event: &SchemaEvent, encoding: Encoding) -> Result<()> {
        let text = |name: &Name| utf8(name, encoding);
        let texts = |names: &[Name]| names.iter().map(text).collect::<Vec<_>>();
        if let SchemaChange::TableCreated {
            columns,
            primary_key,
            partitioned,
        } = &event.change
        {
            return self
                .table_created(event, columns, texts(primary_key), *partitioned, encoding)
                .await;
        }
        if let Some(table) = self
            .stale(event.table)
            .filter(|_| event.details.was_unlogged)
        {
            return self.table_dropped(table.clone()).await;
        }
        if self.mapping(event.table).is_none() && !self.copies_all() {
            self.adopt_altered(event, encoding).await?;
        }
        let Some(mut table) = self.mapping(event.table).cloned() else {
            return self.unknown_table_altered(event, encoding).await;
        };
        let (mut lineage, [name]) = (table.lineage.clone(), event.names(encoding));
        let names = self.scope.names(event.table, &lineage);
        match &event.change {
            SchemaChange::TableCreated { .. } => {}
            SchemaChange::TableDropped if event.details.remains => {
                return self.set_state(table.oid, TableState::Stale).await;
            }
            SchemaChange::TableDropped => return self.table_dropped(table).await,
            SchemaChange::TableRenamed { .. } => lineage[0] = name,
            SchemaChange::PartitionAttached { .. } | SchemaChange::PartitionDetached { .. } => {
                lineage = [name]
                    .into_iter()
                    .chain(event.ancestors(encoding))
                    .collect();
            }
            SchemaChange::TableRewritten { .. } => self.outdate(&mut table),
            SchemaChange::ColumnAdded {
                column,
                existing_value,
            } => {
                let is_tested = self.scope.tests(&names, &text(&column.name));
                let column = self.scope.event_column(event, column, encoding);
                match column {
                    Some(it) if self.scope.keeps(&names, &it.name, false) => {
                        self.column_added(&mut table, it, existing_value.as_deref(), encoding)
                            .await?;
                    }
                    Some(it) => self.omit_columns(&table, &[it.name]).await?,
                    None => {}
                }
                if is_tested && existing_value.is_some() {
                    self.outdate(&mut table);
                }
            }
            SchemaChange::ColumnDropped { column } => {
                self.column_dropped(&mut table, &text(column)).await?;
                if self.scope.tests(&names, &text(column)) {
                    self.outdate(&mut table);
                }
            }
            // The name at the target stays with the values that were delivered under it.
            SchemaChange::ColumnRenamed { old_name, .. }
                if !self.scope.keeps(&names, &text(old_name), true) =>
            {
                table.columns.remove(&text(old_name));
            }
            SchemaChange::ColumnRenamed { old_name, column } => {
                table.rename_column(&text(old_name), &text(column));
                if !table.awaits_copy() {
                    self.unsettled.renamed_columns.insert(table.oid);
                }
            }
            SchemaChange::ColumnRetyped { column, .. } if event.details.new_expression => {
                self.refuse_computed(&table, &text(&column.name)).await?;
            }
            SchemaChange::ColumnRetyped { old, column } => {
                let is_tested = self.scope.tests(&names, &text(&column.name));
                let is_reprinted = event.details.reprinted;
                if let Some(column) = self.scope.event_column(event, column, encoding) {
                    let old = DataType::built_in(&old.type_name, old.type_modifier);
                    match event.change.alters_type() {
                        true => self.type_altered(&mut table, column, is_reprinted).await?,
                        false => self.column_retyped(&mut table, column, old).await?,
                    }
                }
                if is_tested && (is_reprinted || !event.change.alters_type()) {
                    self.outdate(&mut table);
                }
            }
            SchemaChange::KeyChanged {
                primary_key,
                replica_identity,
                identity_columns,
            } => {
                // This is the choice that `Table::key` makes. The next row tells if it is deferrable.
                table.details.unique_key = true;
                table.key = texts(match replica_identity {
                    ReplicaIdentity::Index if !identity_columns.is_empty() => identity_columns,
                    _ => primary_key,
                });
                self.save_key(&table).await?;
            }
        }
        self.rescope(table, lineage).await
    }

    /// Has a table copied again, whose rows have changed with no row in the WAL.
    fn outdate(&self, table: &mut TableMapping) {
        if !table.awaits_copy() {
            table.await_copy();
        }
    }

    pub(super) async fn save_key(&mut self, table: &TableMapping) -> Result<()> {
        self.save(table).await?;
        match table.awaits_copy() {
            true => Ok(()),
            false => self.update_indexes(&table.target).await,
        }
    }

    async fn table_created(
        &mut self,
        event: &SchemaEvent,
        columns: &[SchemaColumn],
        key: Vec<String>,
        partitioned: bool,
        encoding: Encoding,
    ) -> Result<()> {
        let (oid, [name]) = (event.table, event.names(encoding));
        let lineage = match self.mapping(oid).cloned() {
            Some(resuming) if self.resuming.is_some() => resuming.lineage,
            Some(mut stopped) if stopped.resume_at.is_some() => {
                (stopped.lineage, stopped.target) = (vec![name.clone()], name.clone());
                stopped.details.placed = vec![name];
                return self.save(&stopped).await;
            }
            _ => vec![name],
        };
        let names = self.scope.names(oid, &lineage);
        let (columns, omitted): (Vec<_>, Vec<_>) = (columns.iter())
            .filter_map(|it| self.scope.event_column(event, it, encoding))
            .partition(|it| self.scope.keeps(&names, &it.name, key.contains(&it.name)));
        if !partitioned {
            let definition = ScopedTable {
                oid,
                lineage,
                columns,
                unique_key: true,
                key,
                partitioning: Vec::new(),
                omitted: omitted.into_iter().map(|it| it.name).collect(),
            };
            // A table that is logged again shows its earlier rows until it has been copied.
            let arrival = self
                .stale(oid)
                .map_or(Arrival::Created, |_| Arrival::Copied);
            return self.follow_table(&definition, arrival).await;
        }
        let is_allowed = |it: &ScopedColumn| Some(&it.name) != self.config.source_column.as_ref();
        if columns.iter().all(is_allowed) && self.relation_kind(&lineage[0]).await?.is_none() {
            let columns = columns.into_iter().map(|it| (it.name, it.data_type));
            // If this fails, so does the first partition, which is then the table to stop.
            self.run("SAVEPOINT parent").await?;
            match self.create_table(&lineage[0], columns.collect()).await {
                Err(Halt::Stopped(_)) => self.run("ROLLBACK TO parent").await?,
                created => created?,
            }
        }
        Ok(())
    }

    /// The table is partitioned, or was out of scope until now.
    async fn unknown_table_altered(
        &mut self,
        event: &SchemaEvent,
        encoding: Encoding,
    ) -> Result<()> {
        let [name] = event.names(encoding);
        let (old, above) = match &event.change {
            SchemaChange::TableRenamed {
                old_schema,
                old_name,
            } => ((utf8(old_schema, encoding), utf8(old_name, encoding)), None),
            SchemaChange::PartitionAttached { .. } | SchemaChange::PartitionDetached { .. } => {
                (name.clone(), Some(event.ancestors(encoding)))
            }
            SchemaChange::TableDropped
                if self.config.follow_drops
                    && self.scope.selects(event.table, std::slice::from_ref(&name)) =>
            {
                self.unsettled.emptied.insert(name, true);
                return Ok(());
            }
            _ => return Ok(()),
        };
        let is_below =
            |it: &&TableMapping| it.state.is_followed() && it.lineage[1..].contains(&old);
        let partitions: Vec<_> = self.tables.values().filter(is_below).cloned().collect();
        let lineage: Vec<_> = [name.clone()]
            .into_iter()
            .chain(event.ancestors(encoding))
            .collect();
        let was_selected = self.scope.selects(event.table, std::slice::from_ref(&old));
        if old != name && was_selected {
            self.unsettled
                .renamed_parents
                .push((old.clone(), name.clone()));
        } else if old != name && partitions.is_empty() && self.scope.selects(event.table, &lineage)
        {
            // It may take the place of a table whose rows the target has.
            let filter = self.scope.row_settings(event.table, &lineage);
            let mut table = self.stale(event.table).cloned();
            let table = table.get_or_insert_with(|| {
                TableMapping::new(event.table, TableState::Copying, lineage.clone(), filter)
            });
            if !table.details.holds_rows {
                self.take_over(table);
            }
            table.await_copy();
            self.rescope(table.clone(), lineage).await?;
        }
        for table in partitions {
            let mut lineage = table.lineage.clone();
            let level = 1 + lineage[1..].iter().take_while(|it| **it != old).count();
            lineage[level] = name.clone();
            if let Some(above) = &above {
                lineage.splice(level + 1.., above.iter().cloned());
            }
            self.rescope(table, lineage).await?;
        }
        // A new name or parent may have brought it, or its partitions, into scope.
        self.relist().await
    }

    /// A dropped partition leaves its parents, whether or not its rows stay.
    async fn table_dropped(&mut self, mut table: TableMapping) -> Result<()> {
        (table.state, table.resume_at, table.details.stop) = (TableState::Dropped, None, None);
        table.lineage = vec![table.details.placed[0].clone()];
        if self.config.follow_drops
            && table.details.holds_rows
            && self.describe(&table.target).await?.is_some()
        {
            self.delete_own_rows(self.session, &table.target).await?;
            table.details.holds_rows = false;
            self.unsettled
                .rearranged
                .extend(table.details.placed.clone());
            for name in [&table.target, &table.lineage[0]] {
                self.unsettled.emptied.insert(name.clone(), true);
            }
        }
        self.save(&table).await
    }
}
