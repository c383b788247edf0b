//! Columns at the target. They get no constraint or default: other sources may not have them yet.

use super::tables::{LayoutEditor, require_table};
use crate::apply::{TargetColumn, TargetTable, literal, quote};
use crate::targets::halt::{Halt, Result};
use crate::targets::postgres::scope::ScopedColumn;
use crate::targets::postgres::state::TableMapping;
use crate::targets::postgres::stored::TableState;
use crate::targets::postgres::types;

impl LayoutEditor<'_> {
    /// Returns the column's own type, unless the target lacks that or its values would mean nothing
    /// there. Then the column is `text`.
    pub(super) async fn type_for<'c>(&self, column: &'c ScopedColumn) -> Result<Option<&'c str>> {
        const SERVER_SPECIFIC: [&str; 3] = ["reg", "aclitem", "pg_node_tree"];
        // A table's row type is of no use, since at the target it has the source column too.
        let find = "SELECT FROM pg_type t LEFT JOIN pg_class c ON c.oid = t.typrelid \
            WHERE t.oid = to_regtype($1) AND coalesce(c.relkind, 'c') = 'c'";
        let declared = column.declared_type.as_str();
        let usable = match declared.contains('.') {
            true => self.session.execute(find, &[&declared]).await? > 0,
            false => !SERVER_SPECIFIC.iter().any(|it| declared.starts_with(it)),
        };
        Ok((usable && !column.hex).then_some(declared))
    }

    /// Finds, widens or adds a column that holds the values of `source`, and returns whether it was
    /// added. With `follow_renames`, it may be one that another source has renamed.
    pub(super) async fn fit_column(
        &mut self,
        table: &mut TableMapping,
        target: &mut TargetTable,
        source: &ScopedColumn,
        follow_renames: bool,
    ) -> Result<bool> {
        let name = match table.columns.get(&source.name) {
            Some(name) => name.clone(),
            None => {
                self.choose_column(table, target, &source.name, follow_renames)
                    .await?
            }
        };
        table.columns.insert(source.name.clone(), name.clone());
        let kind = self.type_for(source).await?;
        let added = target.column(&name).is_none();
        let (column, kind_name) = (quote(&name), kind.unwrap_or("text"));
        let action = match (target.column(&name), kind) {
            (None, _) => format!("ADD COLUMN {column} {kind_name}"),
            (Some(_), None) => return Ok(false),
            (Some(it), _) => match types::join(&it.declared_type, kind_name) {
                Some(joined) if joined == it.declared_type => return Ok(false),
                Some(joined) => {
                    let using = cast(it, &joined);
                    format!("ALTER COLUMN {column} TYPE {joined} USING {using}")
                }
                None if self.may_recopy(table, target).await? => {
                    self.delete_own_rows(self.session, &table.target).await?;
                    table.state = TableState::Copying;
                    format!("ALTER COLUMN {column} TYPE {kind_name} USING NULL")
                }
                None => {
                    let (name, declared) = (&it.name, &it.declared_type);
                    return Err(Halt::stop(
                        format!(
                            "column \"{name}\" is {declared} at the target, and {kind_name} at the source"
                        ),
                        "alter it at the target to a type that holds both, such as text, and run waltee target retry",
                    ));
                }
            },
        };
        target.alter(self.session, &action).await?;
        self.outdates_others |= !added;
        *target = require_table(self.session, &table.target).await?;
        Ok(added)
    }

    /// `value` is what the new column reads as in the source's existing rows.
    pub(super) async fn add_column(
        &mut self,
        table: &mut TableMapping,
        source: &ScopedColumn,
        value: Option<&str>,
    ) -> Result<()> {
        let mut target = require_table(self.session, &table.target).await?;
        let added = self.fit_column(table, &mut target, source, false).await?;
        let column = target.require(&table.columns[&source.name])?;
        match value {
            _ if column.generated => Ok(()),
            Some(value) => {
                let value = format!("{}::text::{}", literal(value), column.cast_type);
                self.set_own_rows(&target, column, &value, "true").await
            }
            None if added => Ok(()),
            None => self.set_null(&target, column).await,
        }
    }

    pub(super) async fn rename_column(
        &mut self,
        table: &mut TableMapping,
        old: &str,
        new: &str,
    ) -> Result<()> {
        let Some(name) = table.columns.remove(old) else {
            return Ok(());
        };
        (table.key.iter_mut().filter(|it| *it == old)).for_each(|it| *it = new.to_owned());
        if name != old || table.columns.values().any(|it| it == new) {
            // Another source has been here first.
            table.columns.insert(new.to_owned(), name);
            return Ok(());
        }
        self.check_column_name(new)?;
        let mut target = require_table(self.session, &table.target).await?;
        table.columns.insert(new.to_owned(), new.to_owned());
        if target.column(new).is_none() {
            let action = format!("RENAME {} TO {}", quote(old), quote(new));
            target.alter(self.session, &action).await?;
            self.outdates_others = true;
            let sql = "UPDATE waltee.tables SET columns = (SELECT coalesce(jsonb_object_agg(c.key, \
                    CASE c.value WHEN $3 THEN $4 ELSE c.value END), '{}') FROM jsonb_each_text(columns) c) \
                WHERE schema_name = $1 AND table_name = $2";
            let (schema, name) = &table.target;
            (self.session.execute(sql, &[schema, name, &old, &new])).await?;
            return Ok(());
        }
        // The name is that of a dropped column, or of one that other sources have by now.
        let Some(from) = target.column(old).cloned() else {
            return Ok(());
        };
        let source = self
            .scope
            .column(new.to_owned(), from.declared_type.clone());
        self.fit_column(table, &mut target, &source, false).await?;
        let to = target.require(new)?;
        self.set_own_rows(&target, to, &cast(&from, &to.cast_type), "true")
            .await?;
        self.update_indexes(table).await
    }

    pub(super) async fn drop_column(
        &mut self,
        table: &mut TableMapping,
        column: &str,
    ) -> Result<()> {
        let Some(name) = table.columns.remove(column) else {
            return Ok(());
        };
        if table.key.iter().any(|it| it == column) {
            table.key.clear();
            self.update_indexes(table).await?;
        }
        if !self.config.follow_drops {
            return Ok(());
        }
        let target = require_table(self.session, &table.target).await?;
        let sharers = self.state().sharers(&table.target).await?;
        // Under `copy = false`, a source may have rows here before it follows the table.
        let column = quote(&name);
        let others = format!("NOT ({}) AND num_nulls({column}) = 0", self.own_rows());
        let shared = (sharers.iter()).any(|it| it.columns.values().any(|it| *it == name));
        match target.column(&name) {
            None => Ok(()),
            Some(it) if shared || target.has_row(self.session, &others).await? => {
                self.set_null(&target, it).await
            }
            Some(_) => {
                let action = format!("DROP COLUMN {column}");
                Ok(target.alter(self.session, &action).await?)
            }
        }
    }

    pub(super) fn check_column_name(&self, name: &str) -> Result<()> {
        match self.config.source_column.as_deref() == Some(name) {
            false => Ok(()),
            true => Err(Halt::stop(
                format!("the source has a column \"{name}\", which is the target's source_column"),
                "choose another source_column, or leave that column out",
            )),
        }
    }

    async fn choose_column(
        &self,
        table: &TableMapping,
        target: &TargetTable,
        name: &str,
        follow_renames: bool,
    ) -> Result<String> {
        self.check_column_name(name)?;
        let is_free = |name: &str| table.columns.values().all(|it| it != name);
        if follow_renames && (target.column(name).is_none() || !is_free(name)) {
            let sharers = self.state().sharers(&table.target).await?;
            let mut renamed = sharers.iter().filter_map(|it| it.columns.get(name));
            if let Some(renamed) = renamed.find(|it| is_free(it)) {
                return Ok(renamed.clone());
            }
        }
        match is_free(name) {
            true => Ok(name.to_owned()),
            false => Err(Halt::stop(
                format!(
                    "column \"{name}\" at the target holds another column of this source, since another source renamed that"
                ),
                "give this source the same migration, then run waltee target recopy",
            )),
        }
    }

    /// Whether the table is this source's alone, and can be copied again.
    async fn may_recopy(&self, table: &TableMapping, target: &TargetTable) -> Result<bool> {
        let others = format!("NOT ({})", self.own_rows());
        Ok(self.config.copy
            && self.tables.values().any(|it| it.target == table.target)
            && self.state().sharers(&table.target).await?.is_empty()
            && !target.has_row(self.session, &others).await?)
    }

    async fn set_null(&self, target: &TargetTable, column: &TargetColumn) -> Result<()> {
        let filled = format!("num_nulls({}) = 0", quote(&column.name));
        self.set_own_rows(target, column, "NULL", &filled).await
    }

    async fn set_own_rows(
        &self,
        target: &TargetTable,
        column: &TargetColumn,
        value: &str,
        condition: &str,
    ) -> Result<()> {
        let (table, column, own) = (target.only(), quote(&column.name), self.own_rows());
        let sql = format!("UPDATE {table} SET {column} = {value} WHERE {own} AND {condition}");
        Ok(self.session.script(&sql).await?)
    }
}

/// Returns SQL for a column's value as the type `to` would have read it from a source. A plain
/// cast may give another value.
pub(super) fn cast(from: &TargetColumn, to: &str) -> String {
    let name = quote(&from.name);
    match types::is_same_kind(&from.declared_type, to) {
        true => name,
        false => format!("(CASE num_nulls({name}) WHEN 0 THEN format('%s', {name}) END)::{to}"),
    }
}
