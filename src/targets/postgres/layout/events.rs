//! What each schema event does at the target.

use super::columns::cast;
use super::tables::{Arrival, LayoutEditor, MirrorLayout, require_table};
use crate::apply::{TargetTable, qualified, quote};
use crate::change::{ReplicaIdentity, SchemaChange, SchemaEvent};
use crate::datum::{Conversion, Encoding, Name};
use crate::names::utf8;
use crate::targets::halt::{Halt, Result};
use crate::targets::postgres::scope::ScopedTable;
use crate::targets::postgres::state::{QualifiedName, TableMapping};
use crate::targets::postgres::stored::TableState;

impl MirrorLayout {
    /// Whether [`LayoutEditor::apply_event`] may have anything to do.
    pub fn is_affected_by(&self, event: &SchemaEvent, encoding: Encoding) -> bool {
        match event.change {
            SchemaChange::TableCreated { partitioned, .. } => {
                !partitioned && self.scope.selects(event.table, &event.names(encoding))
            }
            SchemaChange::TableRenamed { .. } | SchemaChange::PartitionAttached { .. } => true,
            SchemaChange::TableRewritten { recomputed: false } => false,
            _ => self.mapping(event.table).is_some() || !self.copies_all(),
        }
    }
}

impl LayoutEditor<'_> {
    pub async fn apply_event(&mut self, event: &SchemaEvent, encoding: Encoding) -> Result<()> {
        let text = |name: &Name| utf8(name, encoding);
        let texts = |names: &[Name]| names.iter().map(text).collect::<Vec<_>>();
        let [name] = event.names(encoding);
        match &event.change {
            SchemaChange::TableCreated {
                columns,
                primary_key,
                ..
            } => {
                let (lineage, key) = (vec![name], texts(primary_key));
                let names = self.scope.names(event.table, &lineage);
                let kept = (columns.iter())
                    .map(|it| self.scope.event_column(it, encoding))
                    .filter(|it| self.scope.keeps(&names, &it.name, key.contains(&it.name)));
                let definition = ScopedTable {
                    oid: event.table,
                    columns: kept.collect(),
                    lineage,
                    key,
                };
                return self.follow_table(&definition, Arrival::Created).await;
            }
            SchemaChange::TableRenamed {
                old_schema,
                old_name,
            } => {
                let old = (text(old_schema), text(old_name));
                self.rename_ancestor(&old, &name).await?;
            }
            _ => {}
        }
        if self.mapping(event.table).is_none() && !self.copies_all() {
            self.adopt_altered(event, encoding).await?;
        }
        let Some(mut table) = self.mapping(event.table).cloned() else {
            // A new name or parent may have brought it, or its partitions, into scope.
            return self.relist().await;
        };
        let mut lineage = table.lineage.clone();
        let names = self.scope.names(event.table, &lineage);
        match &event.change {
            SchemaChange::TableCreated { .. } => {}
            SchemaChange::TableDropped => return self.drop_table(table).await,
            SchemaChange::TableRenamed { .. } => {
                lineage[0] = name;
                if self.scope.selects(event.table, &lineage) {
                    self.rename_table(&mut table, &lineage[0]).await?;
                }
            }
            SchemaChange::TableRewritten { .. } => table.state = TableState::Copying,
            SchemaChange::ColumnAdded {
                column,
                existing_value,
            } => {
                let column = self.scope.event_column(column, encoding);
                if self.scope.keeps(&names, &column.name, false) {
                    let value = existing_value.as_deref().map(|it| exact_utf8(it, encoding));
                    let value = value.transpose()?;
                    self.add_column(&mut table, &column, value.as_deref())
                        .await?;
                }
            }
            SchemaChange::ColumnDropped { column } => {
                self.drop_column(&mut table, &text(column)).await?;
            }
            // The name at the target stays with the values that were delivered under it.
            SchemaChange::ColumnRenamed { old_name, .. }
                if !self.scope.keeps(&names, &text(old_name), true) =>
            {
                table.columns.remove(&text(old_name));
            }
            SchemaChange::ColumnRenamed { old_name, column } => {
                self.rename_column(&mut table, &text(old_name), &text(column))
                    .await?;
            }
            SchemaChange::ColumnRetyped { column, .. } => {
                let column = self.scope.event_column(column, encoding);
                if table.columns.contains_key(&column.name) {
                    let mut target = require_table(self.session, &table.target).await?;
                    self.fit_column(&mut table, &mut target, &column, false)
                        .await?;
                }
            }
            SchemaChange::KeyChanged {
                primary_key,
                replica_identity,
                identity_columns,
            } => {
                // This is the choice that `Table::key` makes.
                table.key = texts(match replica_identity {
                    ReplicaIdentity::Index if !identity_columns.is_empty() => identity_columns,
                    _ => primary_key,
                });
                self.update_indexes(&table).await?;
            }
            SchemaChange::PartitionAttached {
                parent_schema,
                parent,
            } => lineage = vec![name, (text(parent_schema), text(parent))],
            SchemaChange::PartitionDetached { .. } => lineage = vec![name],
        }
        self.rescope(table, lineage).await
    }

    async fn drop_table(&mut self, table: TableMapping) -> Result<()> {
        if self.config.follow_drops
            && let Some(target) = TargetTable::describe(self.session, &table.target).await?
        {
            self.delete_own_rows(self.session, &table.target).await?;
            if self.state().sharers(&table.target).await?.is_empty()
                && !target.has_row(self.session, "true").await?
            {
                let sql = format!("DROP TABLE {}", target.quoted());
                self.session.script(&sql).await?;
            }
        }
        self.set_state(table.oid, TableState::Dropped).await
    }

    async fn rename_ancestor(&mut self, old: &QualifiedName, new: &QualifiedName) -> Result<()> {
        let below = |it: &&TableMapping| it.state.is_followed() && it.lineage[1..].contains(old);
        let partitions: Vec<_> = self.tables.values().filter(below).cloned().collect();
        for table in partitions {
            let renamed = |name: &QualifiedName| if name == old { new } else { name }.clone();
            let lineage = table.lineage.iter().map(renamed).collect();
            self.rescope(table, lineage).await?;
        }
        Ok(())
    }

    async fn rename_table(&mut self, table: &mut TableMapping, new: &QualifiedName) -> Result<()> {
        if table.target != table.lineage[0] || self.is_taken(new) {
            // Another source has been here first.
            return Ok(());
        }
        if TargetTable::describe(self.session, new).await?.is_some() {
            return self.move_rows(table, new).await;
        }
        let old = std::mem::replace(&mut table.target, new.clone());
        if old.0 != new.0 {
            self.session.create_schema(&new.0).await?;
            let (from, to) = (qualified(&old.0, &old.1), quote(&new.0));
            let sql = format!("ALTER TABLE {from} SET SCHEMA {to}");
            self.session.script(&sql).await?;
        }
        if old.1 != new.1 {
            let (from, to) = (qualified(&new.0, &old.1), quote(&new.1));
            let sql = format!("ALTER TABLE {from} RENAME TO {to}");
            self.session.script(&sql).await?;
        }
        self.outdates_others = true;
        let sql = "UPDATE waltee.tables SET schema_name = $3, table_name = $4 \
            WHERE schema_name = $1 AND table_name = $2";
        (self.session.execute(sql, &[&old.0, &old.1, &new.0, &new.1])).await?;
        Ok(())
    }

    /// Moves this source's rows to the table `new`, where a rename finds that name in use: it is
    /// that of a dropped table, or of one that other sources have by now.
    async fn move_rows(&mut self, table: &mut TableMapping, new: &QualifiedName) -> Result<()> {
        let from = require_table(self.session, &table.target).await?;
        let old_name = std::mem::replace(&mut table.target, new.clone());
        let mut columns = Vec::new();
        for (name, target) in std::mem::take(&mut table.columns) {
            columns.push((name, from.require(&target)?));
        }
        columns.sort_by_key(|(_, column)| column.number);
        let kept = (columns.iter())
            .map(|(name, it)| self.scope.column(name.clone(), it.declared_type.clone()));
        let definition = ScopedTable {
            oid: table.oid,
            lineage: table.lineage.clone(),
            columns: kept.collect(),
            key: table.key.clone(),
        };
        self.prepare_table(table, &definition, Arrival::Created)
            .await?;
        let to = require_table(self.session, new).await?;
        let mut values = Vec::new();
        if let Some((name, _)) = self.source_column() {
            values.push((to.require(name)?, quote(name)));
        }
        for (name, old) in columns {
            let column = to.require(&table.columns[&name])?;
            values.push((column, cast(old, &column.cast_type)));
        }
        let own_rows = format!("{} WHERE {}", from.only(), self.own_rows());
        let sql = to.insert_select(values, &own_rows);
        self.session.script(&sql).await?;
        self.delete_own_rows(self.session, &old_name).await
    }
}

fn exact_utf8(value: &[u8], encoding: Encoding) -> Result<String> {
    let converted = Conversion::new(encoding, Encoding::UTF8).and_then(|way| way.convert(value));
    let text = converted.map_err(|error| Halt::stop(error, "run waltee target recopy"))?;
    Ok(String::from_utf8_lossy(&text).into_owned())
}
