//! Getting a source's rows under its table's new name.

use super::editor::{LayoutEditor, require_table};
use super::keys::INDEX_PREFIX;
use super::tables::Arrival;
use crate::apply::{TargetTable, moved_value, qualified, quote};
use crate::names::QualifiedName;
use crate::targets::halt::Result;
use crate::targets::postgres::mapping::TableMapping;
use crate::targets::postgres::scope::ScopedColumn;
use crate::targets::postgres::stored::TableState;
use crate::wal::Oid;

/// The schema of the tables that keep rows for a while.
pub(super) const OWN_SCHEMA: &str = "waltee";

impl LayoutEditor<'_> {
    pub(super) async fn follow_rename(&mut self, oid: Oid) -> Result<()> {
        let is_misnamed =
            |it: &&TableMapping| it.is_out_of_place() && it.details.placed[0] != it.lineage[0];
        let Some(name) = self
            .tables
            .get(&oid)
            .filter(is_misnamed)
            .map(|it| it.lineage[0].clone())
        else {
            return Ok(());
        };
        self.vacate(&name, oid).await?;
        let has_successor = self.is_named(&self.tables[&oid].details.placed[0]);
        self.move_table(oid, name, has_successor).await
    }

    /// Gets this source's other tables out of the target's table `name`, which `oid` is to have.
    pub(super) async fn vacate(&mut self, name: &QualifiedName, oid: Oid) -> Result<()> {
        // Each of these wants a name that the next one has.
        let mut waiting = vec![(oid, name.clone())];
        while let Some((mover, wanted)) = waiting.last().cloned() {
            let is_there =
                |it: &&TableMapping| it.target == wanted || it.details.placed[0] == wanted;
            let mut others = self
                .tables
                .values()
                .filter(|it| it.oid != mover && it.state.is_followed() && it.details.holds_rows);
            match others
                .find(is_there)
                .map(|it| (it.oid, it.lineage[0].clone()))
            {
                // The transaction that dropped or renamed it was skipped.
                Some((occupant, own)) if own == wanted => {
                    self.set_state(occupant, TableState::Stale).await?
                }
                // The renames go in a circle.
                Some((occupant, _)) if waiting.iter().any(|it| it.0 == occupant) => {
                    self.move_table(
                        occupant,
                        (OWN_SCHEMA.into(), format!("moving_{occupant}")),
                        true,
                    )
                    .await?;
                }
                Some(next) => waiting.push(next),
                None if mover == oid => break,
                None => {
                    self.move_table(mover, wanted, true).await?;
                    waiting.pop();
                }
            }
        }
        Ok(())
    }

    /// Renames a partitioned table at the target too, if it is this source's alone and has no successor.
    pub(super) async fn rename_parent(
        &mut self,
        old: QualifiedName,
        new: QualifiedName,
    ) -> Result<()> {
        let mut users = self.state().shown_in(&old).await?;
        let is_own = users
            .iter()
            .all(|it| it.owner == self.owner && it.table.target != old);
        if !users.is_empty()
            && is_own
            && !self.is_named(&old)
            && self.may_rename(&old, &new, "false").await?
        {
            self.rename_table(&old, &new).await?;
            for user in &mut users {
                let renamed = user
                    .table
                    .details
                    .placed
                    .iter_mut()
                    .filter(|it| **it == old);
                renamed.for_each(|it| it.clone_from(&new));
                self.save_shared(user).await?;
            }
        } else if !self.is_named(&old) {
            self.unsettled.emptied.entry(old).or_default();
        }
        Ok(())
    }

    /// Drops a table that no source uses. After a rename it stays if a DBA has added to it.
    pub(super) async fn drop_if_empty(
        &mut self,
        name: &QualifiedName,
        is_dropped: bool,
    ) -> Result<()> {
        let Some(table) = self.describe(name).await? else {
            return Ok(());
        };
        let is_used = self.is_named(name)
            || table.has_children
            || !self.state().shown_in(name).await?.is_empty();
        if is_used || table.has_row(self.session, "true").await? {
            return self.update_indexes(name).await;
        }
        let may_go = is_dropped || name.0 == OWN_SCHEMA || self.is_plain(&table).await?;
        if !may_go
            || !self
                .attempt(&format!("DROP TABLE {}", table.quoted()))
                .await?
        {
            tracing::warn!(
                "no source has a table {table} any more; it stays at the target, empty, for what was built on it there"
            );
        }
        Ok(())
    }

    /// Whether this source has a table of that name.
    fn is_named(&self, name: &QualifiedName) -> bool {
        self.tables
            .values()
            .any(|it| it.state.is_followed() && it.lineage.contains(name))
    }

    /// A table that has a successor stays as it is at the target, with what a DBA has built on it.
    async fn move_table(&mut self, oid: Oid, to: QualifiedName, has_successor: bool) -> Result<()> {
        let mut table = self.tables[&oid].clone();
        let old = table.clone();
        let from = self
            .describe(&old.target)
            .await?
            .filter(|_| old.details.holds_rows);
        table.target = to.clone();
        let is_alone = self
            .state()
            .shown_in(&old.target)
            .await?
            .iter()
            .all(|it| self.is_own(it, oid));
        let may_rename = from.is_some() && is_alone && !has_successor && old.target.0 != OWN_SCHEMA;
        if old.target == to
            || may_rename && self.may_rename(&old.target, &to, &self.own_rows()).await?
        {
            self.rename_table(&old.target, &to).await?;
            table.details.placed[0] = to;
            return self.save(&table).await;
        }
        self.take_over(&mut table);
        let is_known = |(name, kind): (&String, _)| ScopedColumn {
            name: name.clone(),
            data_type: Some(Clone::clone(kind)),
            hex: false,
        };
        table.set_types(&Vec::from_iter(old.details.types.iter().map(is_known)));
        (table.details.placed, table.details.linked) = (vec![to], true);
        table.columns.clear();
        let Some(from) = from else {
            return self.save(&table).await;
        };
        if self.relation_kind(&table.target).await?.is_none() && !self.is_plain(&from).await? {
            self.create_like(&table.target, &from).await?;
        }
        // The rows of a table that is to be copied may not be of the types that it now has.
        match old.awaits_copy() {
            true => self.save(&table).await?,
            false => self.move_rows(&old, &from, &mut table).await?,
        }
        self.delete_own_rows(self.session, &old.target).await?;
        let unsettled = &mut self.unsettled;
        unsettled
            .former_types
            .insert(old.details.placed[0].clone(), old.details.types);
        unsettled.dropped_columns.retain(|it| it.0 != oid);
        if old.target.0 == OWN_SCHEMA || !has_successor {
            unsettled.emptied.entry(old.target).or_default();
        }
        if !has_successor {
            unsettled
                .emptied
                .entry(old.details.placed[0].clone())
                .or_default();
        }
        unsettled.rearranged.extend(old.details.placed);
        Ok(())
    }

    async fn move_rows(
        &mut self,
        old: &TableMapping,
        from: &TargetTable,
        table: &mut TableMapping,
    ) -> Result<()> {
        let mut columns = Vec::new();
        for (name, column) in &old.columns {
            let column = from.require(column)?;
            table
                .details
                .types
                .entry(name.clone())
                .or_insert_with(|| column.data_type.clone());
            columns.push((name, column));
        }
        columns.sort_by_key(|(_, column)| column.number);
        let names: Vec<_> = columns.iter().map(|it| it.0.clone()).collect();
        self.prepare_table(table, &names, Arrival::Created).await?;
        if table.awaits_copy() {
            return Ok(());
        }
        let to = require_table(self.session, &table.target).await?;
        let mut values = Vec::new();
        if let Some((name, _)) = self.source_column() {
            values.push((to.require(name)?, quote(name)));
        }
        for (name, held) in columns {
            let (column, source, value) = (
                to.require(name)?,
                &table.details.types[name],
                quote(&held.name),
            );
            values.push((column, moved_value(&value, &held.data_type, source, column)));
        }
        self.run(&to.insert_select(
            values,
            &format!("{} WHERE {}", from.only(), self.own_rows()),
        ))
        .await
    }

    /// Whether `new` is free, and all rows of the table `old` itself meet `own_rows`.
    async fn may_rename(
        &self,
        old: &QualifiedName,
        new: &QualifiedName,
        own_rows: &str,
    ) -> Result<bool> {
        let others = format!(
            "SELECT FROM ONLY {} WHERE NOT ({own_rows}) LIMIT 1",
            qualified(&old.0, &old.1)
        );
        let is_own = |table: TargetTable| table.partitioned && own_rows != "false";
        Ok(match self.describe(old).await? {
            Some(_) if self.relation_kind(new).await?.is_some() => false,
            Some(table) if is_own(table.clone()) => {
                !table
                    .has_row(self.session, &format!("NOT ({own_rows})"))
                    .await?
            }
            Some(_) => self.session.execute(&others, &[]).await? == 0,
            None => false,
        })
    }

    async fn rename_table(&mut self, old: &QualifiedName, new: &QualifiedName) -> Result<()> {
        if old == new {
            return Ok(());
        }
        self.make_room_for_table(new).await?;
        // It passes under a name that neither schema can have.
        let passing = format!("{INDEX_PREFIX}moving");
        let (from, (schema, name)) = (qualified(&old.0, &old.1), new);
        self.run(&match old.0 == *schema {
            true => format!("ALTER TABLE {from} RENAME TO {}", quote(name)),
            false => format!(
                "ALTER TABLE {from} RENAME TO {passing}; ALTER TABLE {} SET SCHEMA {}; ALTER TABLE {} RENAME TO {}",
                qualified(&old.0, &passing),
                quote(schema),
                qualified(schema, &passing),
                quote(name)
            ),
        })
        .await
    }
}
