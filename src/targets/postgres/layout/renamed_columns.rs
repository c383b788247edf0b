//! Getting a source's values under its column's new name, and away from one that it dropped.

use std::collections::BTreeSet;

use super::editor::{LayoutEditor, require_table};
use super::family::Family;
use crate::apply::{TargetTable, moved_value, quote};
use crate::targets::halt::Result;
use crate::targets::postgres::mapping::TableMapping;
use crate::wal::Oid;

/// The column through which values pass when others are to take each other's names.
const PASSING: &str = "waltee_moving";

impl LayoutEditor<'_> {
    /// `wanted` is a name that a new column is about to take.
    pub(super) async fn follow_column_renames(
        &mut self,
        oid: Oid,
        wanted: Option<&str>,
    ) -> Result<()> {
        while let Some(table) = self
            .mapping(oid)
            .filter(|it| it.details.holds_rows)
            .cloned()
        {
            let misnamed = || table.columns.iter().filter(|(name, column)| name != column);
            let is_free = |name: &String| table.columns.values().all(|it| it != name);
            let (name, to) = match (misnamed().find(|it| is_free(it.0)), misnamed().next()) {
                (Some((name, _)), _) => (name.clone(), name.clone()),
                (None, Some((name, _))) => (name.clone(), PASSING.to_owned()),
                (None, None) => break,
            };
            let from = &table.columns[&name];
            let has_successor = table.columns.contains_key(from) || wanted == Some(from);
            if !self.move_column(table, &name, to, has_successor).await? {
                break;
            }
        }
        Ok(())
    }

    pub(super) async fn follow_column_drop(&mut self, oid: Oid, column: &str) -> Result<()> {
        let Some(table) = self
            .mapping(oid)
            .filter(|it| it.column_in(column).is_none())
            .cloned()
        else {
            return Ok(());
        };
        match self.describe(&table.target).await? {
            Some(_) if self.config.follow_drops => self.release_column(&table, column, true).await,
            Some(target) => self.leave_empty(&target, column).await.map(drop),
            None => Ok(()),
        }
    }

    /// Keeps the target from filling in these columns of the source, or any under `exclude`.
    pub(super) async fn omit_columns(
        &self,
        table: &TableMapping,
        omitted: &[String],
    ) -> Result<()> {
        let Some(target) = self.describe(&table.target).await? else {
            return Ok(());
        };
        let known = self.scope.names(table.oid, &table.lineage);
        let names = (target.columns.iter().map(|it| &it.name))
            .filter(|it| self.config.source_column.as_ref() != Some(it));
        for name in names.filter(|it| omitted.contains(it) || !self.scope.keeps(&known, it, true)) {
            self.leave_empty(&target, name).await?;
        }
        Ok(())
    }

    /// Has new rows get NULL in a column that is not written to, and returns whether they can.
    async fn leave_empty(&self, target: &TargetTable, column: &str) -> Result<bool> {
        let sql = "SELECT FROM pg_attribute WHERE attrelid = $1 AND attname = $2 AND (atthasdef OR attidentity <> '')";
        if self.session.execute(sql, &[&target.oid, &column]).await? > 0 {
            let (family, name) = (self.family(target).await?, quote(column));
            for what in ["IDENTITY IF EXISTS", "EXPRESSION IF EXISTS", "DEFAULT"] {
                self.attempt(&family.alter_column(column, &format!("ALTER {name} DROP {what}")))
                    .await?;
            }
        }
        self.allow_null(target, column).await
    }

    /// Whether nothing but this table's values is left in the column.
    async fn is_last_user(
        &self,
        family: &Family,
        table: &TableMapping,
        column: &str,
    ) -> Result<bool> {
        Ok(family
            .users_of(column)
            .all(|it| self.is_own(it.0, table.oid))
            && !self
                .has_unclaimed_values(family, column, Some(table))
                .await?)
    }

    /// When the last source has renamed a column, what a DBA has built on it goes to the new name:
    /// the old column takes the values and the name of the new one. Returns whether it did.
    async fn hand_over(&mut self, table: &TableMapping, from: &str, to: &str) -> Result<bool> {
        let target = require_table(self.session, &table.target).await?;
        let (family, old, new) = (
            self.family(&target).await?,
            target.require(from)?,
            target.require(to)?,
        );
        let is_alike = old.declared_type == new.declared_type
            && !old.generated
            && family.has_both_or_neither(from, to);
        if !is_alike
            || !self.is_built_on(&family, from).await?
            || self.is_built_on(&family, to).await?
            || !self.is_last_user(&family, table, from).await?
        {
            return Ok(false);
        }
        let (old, new) = (quote(from), quote(to));
        let fill = String::from_iter(
            family
                .tables_with(from)
                .map(|it| format!("UPDATE ONLY {it} SET {old} = {new};")),
        );
        let rename = family.alter_column(to, &format!("DROP {new}"))
            + &family.alter_column(from, &format!("RENAME {old} TO {new}"));
        if !self.attempt(&(fill + &rename)).await? {
            return Ok(false);
        }
        self.outdates_others = true;
        for name in BTreeSet::from_iter(family.users.iter().map(|it| &it.table.target)) {
            self.update_indexes(name).await?;
        }
        Ok(true)
    }

    /// Takes this table's values out of a column, and drops that if they were the last. Unless the
    /// source has dropped it, it stays for what a DBA has built on it.
    pub(super) async fn release_column(
        &mut self,
        table: &TableMapping,
        column: &str,
        is_dropped: bool,
    ) -> Result<()> {
        let target = require_table(self.session, &table.target).await?;
        let Some(held) = target.column(column) else {
            return Ok(());
        };
        let family = self.family(&target).await?;
        let is_unused = self.is_last_user(&family, table, column).await?;
        if is_unused
            && (is_dropped || !self.is_built_on(&family, column).await?)
            && self
                .attempt(&family.alter_column(column, &format!("DROP {}", quote(column))))
                .await?
        {
            self.retire_type(&held.data_type);
            return Ok(());
        } else if is_unused {
            tracing::warn!(
                "no source has a column \"{column}\" in {target} any more; it stays at the target, empty, for what was built on it there"
            );
        }
        if self.leave_empty(&target, column).await? {
            self.set_null(&target, column).await?;
        }
        Ok(())
    }

    /// Returns `false` if a constraint of the target keeps the values where they are. A column that
    /// has a successor stays as it is, with what a DBA has built on it.
    async fn move_column(
        &mut self,
        mut table: TableMapping,
        name: &String,
        to: String,
        has_successor: bool,
    ) -> Result<bool> {
        let from = table.columns.remove(name).unwrap_or_default();
        self.check_column_name(&table, &to)?;
        table.columns.insert(name.clone(), to.clone());
        let target = self.describe(&table.target).await?;
        let Some((target, held)) = target.as_ref().and_then(|it| Some((it, it.column(&from)?)))
        else {
            return self.save(&table).await.map(|()| true);
        };
        let mut family = self.family(target).await?;
        let is_agreed = family
            .users_of(&from)
            .all(|it| it.0.table.columns.get(name) == Some(&from));
        if !has_successor
            && is_agreed
            && target.column(&to).is_none()
            && !self
                .has_unclaimed_values(&family, &from, Some(&table))
                .await?
        {
            self.run(
                &family.alter_column(&from, &format!("RENAME {} TO {}", quote(&from), quote(&to))),
            )
            .await?;
            for user in &mut family.users {
                if let Some(column) = user.table.columns.get_mut(name).filter(|it| **it == from) {
                    column.clone_from(&to);
                    self.save_shared(user).await?;
                }
            }
            return Ok(true);
        }
        if !has_successor && !table.awaits_copy() && !self.allow_null(target, &from).await? {
            return Ok(false);
        }
        table.details.retyped.insert(name.clone());
        let source = table
            .details
            .types
            .entry(name.clone())
            .or_insert_with(|| held.data_type.clone())
            .clone();
        let moves = !table.awaits_copy() && self.admit(&mut table, true).await?.is_some();
        self.save(&table).await?;
        if moves {
            // Two rows may have the same key while an UPDATE is under way.
            self.drop_primary_key_on(target, &to).await?;
            self.fit_columns(&table, std::slice::from_ref(name)).await?;
            let (target, value) = (
                require_table(self.session, &table.target).await?,
                quote(&from),
            );
            let column = target.require(&to)?;
            let value = moved_value(&value, &held.data_type, &source, column);
            if !column.generated {
                self.set_own_rows(&target, &to, &value, "true").await?;
            }
        }
        let stays = has_successor || moves && self.hand_over(&table, &from, &to).await?;
        if !stays {
            self.release_column(&table, &from, from == PASSING).await?;
        }
        if moves && table.columns.iter().all(|(name, column)| name == column) {
            self.update_indexes(&table.target).await?;
        }
        Ok(true)
    }
}
