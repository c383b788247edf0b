//! The types of columns at the target.
//!
//! A column is widened when a source needs that. If no type can hold the values of all its sources,
//! the table stops for the newcomer, until every source has made the same change.

use super::editor::{LayoutEditor, require_table};
use super::family::{Family, find_column};
use crate::apply::{TargetColumn, TargetTable, printed, quote, reshape, same_fields, source_text};
use crate::change::DataType;
use crate::targets::halt::{Halt, Result, Stop};
use crate::targets::postgres::mapping::{Sharer, TableMapping};
use crate::targets::postgres::stored::TableState;
use crate::targets::postgres::types;
use crate::wal::Oid;

/// What a column needs in order to take a source's values.
enum Fit {
    Nothing,
    Widening(DataType),
    /// It takes the source's type and loses its values, which are all out of date.
    Replacement,
    Conflict,
}

/// What the target's tables need in order to take a source's table.
pub enum Assessment {
    Fits,
    /// It fits once this column, which the stop is about, has lost its values.
    Replaces(Stop),
    Conflict(Stop),
}

impl LayoutEditor<'_> {
    /// Changes nothing.
    pub async fn assess(&self, table: &TableMapping) -> Result<Assessment> {
        if let Some(stop) = self.partition_conflict(table).await? {
            return Ok(Assessment::Conflict(stop));
        }
        if let Some(stop) = self.inheritance_conflict(table).await? {
            return Ok(Assessment::Conflict(stop));
        }
        let mut assessment = Assessment::Fits;
        let ancestors = table.lineage[1..].iter();
        for name in [&table.target].into_iter().chain(ancestors) {
            let Some(home) = self.describe(name).await? else {
                continue;
            };
            let has_all = (table.details.types.keys())
                .all(|it| home.column(table.target_column(it)).is_some());
            let homes = if has_all {
                vec![home]
            } else {
                self.with_relatives(home).await?
            };
            for (name, source) in &table.details.types {
                let Some((home, column)) = find_column(&homes, table.target_column(name)) else {
                    continue;
                };
                let stop = || {
                    let (name, held, source) =
                        (&column.name, &column.declared_type, source.declared());
                    let cause = format!(
                        "column \"{name}\" is {held} at the target, and {source} at the source"
                    );
                    Stop::new(
                        cause,
                        "alter it at the target to text, and run waltee target retry and then waltee target verify --repair",
                    )
                };
                match self.judge(table, name, home, column).await? {
                    Fit::Conflict => return Ok(Assessment::Conflict(stop())),
                    Fit::Replacement => assessment = Assessment::Replaces(stop()),
                    Fit::Nothing | Fit::Widening(_) => {}
                }
            }
        }
        Ok(assessment)
    }

    /// Returns `None` if the table cannot be fitted now, and has then stopped it or left it to a
    /// copy. Otherwise tells whether a column will lose its values, which only a caller that
    /// `refills` it may let happen to rows.
    pub(super) async fn admit(
        &self,
        table: &mut TableMapping,
        refills: bool,
    ) -> Result<Option<bool>> {
        match self.assess(table).await? {
            Assessment::Fits => return Ok(Some(false)),
            Assessment::Replaces(_) if refills || !self.may_have_rows(table).await? => {
                return Ok(Some(true));
            }
            // Without a copy, only the log can bring the table's changes later.
            Assessment::Replaces(stop) | Assessment::Conflict(stop) if !self.has_standby => {
                return Err(Halt::Stopped(stop.into()));
            }
            Assessment::Replaces(_) => table.await_copy(),
            Assessment::Conflict(mut stop) => {
                stop.remedy = format!(
                    "it goes on by itself when every source has made that change, or {}",
                    stop.remedy
                );
                table.stop(&stop, true, None);
            }
        }
        Ok(None)
    }

    /// Whether the source's table may have rows that a change to a column bears on.
    pub(super) async fn may_have_rows(&self, table: &TableMapping) -> Result<bool> {
        let is_filtered = self
            .scope
            .filter
            .drops_rows_of(&self.scope.names(table.oid, &table.lineage));
        Ok(match self.describe(&table.target).await? {
            Some(target) => is_filtered || target.has_row(self.session, &self.own_rows()).await?,
            None => false,
        })
    }

    /// Adds or retypes the target's columns for these of a table that was admitted and saved.
    pub(super) async fn fit_columns(
        &mut self,
        table: &TableMapping,
        names: &[String],
    ) -> Result<()> {
        let mut target = require_table(self.session, &table.target).await?;
        for name in names {
            if target.column(&table.columns[name]).is_none() {
                let relatives = self.with_relatives(target.clone()).await?;
                let declared = match find_column(&relatives, &table.columns[name]) {
                    Some((_, column)) => column.declared_type.clone(),
                    None => {
                        let source = table.details.types.get(name).cloned();
                        self.provide_type(&source.unwrap_or_else(DataType::text))
                            .await?
                            .declared()
                    }
                };
                self.add_column(&target, &table.columns[name], &declared)
                    .await?;
                target = require_table(self.session, &table.target).await?;
            }
            if self.fit_type(table, name, &target).await? {
                target = require_table(self.session, &table.target).await?;
            }
        }
        // A column that is new to a parent may be an old one of the table.
        let mut is_lacking = false;
        for parent in &table.details.placed[1..] {
            let has_all = |it: TargetTable| {
                names
                    .iter()
                    .all(|name| it.column(&table.columns[name]).is_some())
            };
            is_lacking |= !self.describe(parent).await?.is_some_and(has_all);
        }
        if is_lacking {
            self.link(
                &table.target,
                &table.details.placed,
                table.columns.values().collect(),
            )
            .await?;
        }
        Ok(())
    }

    /// Has `home`, if it has the column, take the source's values. Returns whether that altered it.
    pub(super) async fn fit_type(
        &mut self,
        table: &TableMapping,
        name: &str,
        home: &TargetTable,
    ) -> Result<bool> {
        let (Some(source), Some(column)) = (
            table.details.types.get(name),
            home.column(&table.columns[name]),
        ) else {
            return Ok(false);
        };
        let held = match self.judge(table, name, home, column).await? {
            Fit::Nothing => None,
            Fit::Widening(wider) => {
                let (wider, sql) = self.widening(home, column, &wider).await?;
                match types::holds(&column.data_type, source) {
                    true => self.attempt(&sql).await?.then_some(wider),
                    false => self.run(&sql).await.map(|()| Some(wider))?,
                }
            }
            Fit::Replacement => Some(self.replace_type(table, home, column, source).await?),
            Fit::Conflict => return Err(Halt::Retry),
        };
        self.prepare_type(held.as_ref().unwrap_or(&column.data_type), source)
            .await?;
        Ok(held.is_some())
    }

    /// Returns the type that the target has for `wider`, and the statements that give it to a column.
    pub(super) async fn widening(
        &mut self,
        home: &TargetTable,
        column: &TargetColumn,
        wider: &DataType,
    ) -> Result<(DataType, String)> {
        let (wider, held) = (self.provide_type(wider).await?, &column.data_type);
        self.prepare_type(&wider, held).await?;
        let text = reshape(&printed(&quote(&column.name)), held, &wider);
        let sql = self
            .retyping(home, column, &wider, &wider.declared(), text)
            .await?;
        Ok((wider, sql))
    }

    /// Returns the statements that retype a column to `declared`, reading each value from `text`.
    pub(super) async fn retyping(
        &mut self,
        home: &TargetTable,
        column: &TargetColumn,
        to: &DataType,
        declared: &str,
        text: String,
    ) -> Result<String> {
        let name = quote(&column.name);
        let (mut before, mut after) = (String::new(), "");
        // PostgreSQL's own cast may spare the table a rewrite, but not every cast keeps the text.
        let using = if to.is_built_in() && types::prints_as_before(&column.data_type, to) {
            name.clone()
        } else if same_fields(&column.data_type, to) {
            format!("{text}::{}", to.unlimited())
        } else {
            // Matching fields takes a subquery, which `USING` allows only within a function.
            before = format!(
                "CREATE FUNCTION waltee.reshaped({name} {}) RETURNS text RETURN {text};",
                column.declared_type
            );
            after = "DROP FUNCTION waltee.reshaped;";
            format!("waltee.reshaped({name})::{}", to.unlimited())
        };
        let collation = self.collate_clause(home, column, declared).await?;
        self.retire_type(&column.data_type);
        self.outdates_others = true;
        let (family, action) = (
            self.family(home).await?,
            format!("ALTER {name} TYPE {declared}{collation} USING {using}"),
        );
        Ok(before + &family.alter_column(&column.name, &action) + after)
    }

    /// Returns what keeps a column's own collation when it gets the type `declared`.
    pub(super) async fn collate_clause(
        &self,
        home: &TargetTable,
        column: &TargetColumn,
        declared: &str,
    ) -> Result<String> {
        let sql = "SELECT ' COLLATE ' || attcollation::regcollation FROM pg_attribute JOIN pg_type t ON t.oid = atttypid \
            WHERE attrelid = $1 AND attnum = $2 AND attcollation <> typcollation \
            AND (SELECT typcollation <> 0 FROM pg_type WHERE oid = to_regtype($3))";
        let clause = self
            .session
            .texts(sql, &[&home.oid, &column.number, &declared])
            .await?;
        Ok(clause.concat())
    }

    /// Gives each column that the source has retyped that very type, if all its sources now have it.
    pub(super) async fn narrow_columns(&mut self, oid: Oid) -> Result<()> {
        let Some(mut table) = self.mapping(oid).filter(|it| it.state.streams()).cloned() else {
            return Ok(());
        };
        for name in std::mem::take(&mut table.details.retyped) {
            let Some(home) = self.describe(&table.target).await? else {
                break;
            };
            let (Some(source), Some(column)) = (
                table.details.types.get(&name),
                home.column(table.target_column(&name)),
            ) else {
                continue;
            };
            let (family, held) = (self.family(&home).await?, &column.data_type);
            let agrees = |(user, kind): (&Sharer, Option<&DataType>)| {
                user.table.state.streams() && kind == Some(source)
            };
            if held == source
                || !family.users_of(&column.name).all(agrees)
                || self
                    .has_unclaimed_values(&family, &column.name, None)
                    .await?
            {
                continue;
            }
            let exact = self.provide_type(source).await?;
            if exact.declared() != held.declared() {
                let value = quote(&column.name);
                let text = source_text(&value, held, &exact);
                let sql = self
                    .retyping(&home, column, &exact, &exact.declared(), text)
                    .await?;
                self.attempt(&sql).await?;
            }
        }
        self.save(&table).await
    }

    /// Fails if the target computes a virtual column whose expression the source has replaced.
    pub(super) async fn refuse_computed(&self, table: &TableMapping, name: &str) -> Result<()> {
        let target = self.describe(&table.target).await?;
        match target.is_some_and(|it| it.column(name).is_some_and(|it| it.generated)) {
            true => Err(Halt::stop(
                format!(
                    "the source has a new expression for column \"{name}\", which the target computes by the old one"
                ),
                "drop that column at the target, run waltee target retry, and then add it with the new expression",
            )),
            false => Ok(()),
        }
    }

    pub(super) fn check_column_name(&self, table: &TableMapping, name: &str) -> Result<()> {
        if self.config.source_column.as_deref() == Some(name) {
            let cause =
                format!("the source has a column \"{name}\", which is the target's source_column");
            return Err(Halt::stop(
                cause,
                "choose another source_column, or leave that column out",
            ));
        }
        match table.columns.values().any(|it| it == name) {
            false => Ok(()),
            true => Err(Halt::stop(
                format!(
                    "column \"{name}\" at the target still holds a column that the source has renamed, since a constraint there keeps it from moving"
                ),
                "drop that constraint, and run waltee target retry",
            )),
        }
    }

    /// Whether any of this source's rows has a value in the column.
    pub(super) async fn has_values(&self, target: &TargetTable, column: &str) -> Result<bool> {
        let filled = format!("{} AND num_nulls({}) = 0", self.own_rows(), quote(column));
        Ok(target.column(column).is_some() && target.has_row(self.session, &filled).await?)
    }

    pub(super) async fn set_null(&self, target: &TargetTable, column: &str) -> Result<()> {
        let filled = format!("num_nulls({}) = 0", quote(column));
        self.set_own_rows(target, column, "NULL", &filled).await
    }

    pub(super) async fn set_own_rows(
        &self,
        target: &TargetTable,
        column: &str,
        value: &str,
        condition: &str,
    ) -> Result<()> {
        let (table, column, own) = (target.only(), quote(column), self.own_rows());
        self.run(&format!(
            "UPDATE {table} SET {column} = {value} WHERE {own} AND {condition}"
        ))
        .await
    }

    async fn judge(
        &self,
        table: &TableMapping,
        name: &str,
        home: &TargetTable,
        column: &TargetColumn,
    ) -> Result<Fit> {
        let (held, source) = (&column.data_type, &table.details.types[name]);
        let wider = types::widen(held, source);
        if wider.as_ref() == Some(held) {
            return Ok(Fit::Nothing);
        }
        let (family, is_retyped) = (
            self.family(home).await?,
            table.details.retyped.contains(name),
        );
        let mut others = family
            .users_of(&column.name)
            .filter(|it| !self.is_own(it.0, table.oid));
        Ok(match wider {
            // It would pad the values. That is left to a DBA who chose the type.
            _ if types::holds(held, source)
                && !is_retyped
                && others.all(|it| it.1 != Some(held))
                && !self.is_plain(home).await? =>
            {
                Fit::Nothing
            }
            Some(wider) => Fit::Widening(wider),
            None => {
                let is_written = match family.users.is_empty() {
                    true => {
                        self.is_plain(home).await?
                            && !self
                                .has_unclaimed_values(&family, &column.name, None)
                                .await?
                    }
                    false => self.config.copy,
                };
                let has_moved_on = |(user, kind): (&Sharer, Option<&DataType>)| {
                    let fits = kind.is_some_and(|it| types::widen(source, it).is_some());
                    self.is_sibling(user, table) || user.table.awaits_copy() && fits
                };
                match (is_retyped || is_written) && others.all(has_moved_on) {
                    true => Fit::Replacement,
                    false => Fit::Conflict,
                }
            }
        })
    }

    /// Whether both are partitions of one table of this source, which gives them the same columns.
    fn is_sibling(&self, user: &Sharer, table: &TableMapping) -> bool {
        user.owner == self.owner && user.table.lineage.last() == table.lineage.last()
    }

    async fn replace_type(
        &mut self,
        table: &TableMapping,
        home: &TargetTable,
        column: &TargetColumn,
        source: &DataType,
    ) -> Result<DataType> {
        let (kind, family, name) = (
            self.provide_type(source).await?,
            self.family(home).await?,
            &column.name,
        );
        for (user, _) in family.users_of(name) {
            if !self.is_own(user, table.oid)
                && !user.table.awaits_copy()
                && self.may_have_rows(&user.table).await?
            {
                self.set_state(user.table.oid, TableState::Copying).await?;
            }
            let member = require_table(self.session, &user.table.target).await?;
            if member.has_row(self.session, "true").await? {
                self.allow_null(&member, name).await?;
            }
        }
        self.clear_column(&family, column, &kind.declared(), Some(table))
            .await?;
        Ok(kind)
    }

    /// Gives a column the type `declared` and no values. Those that belong to no source that writes
    /// to it, nor to `own`, are kept under another name.
    pub(super) async fn clear_column(
        &mut self,
        family: &Family,
        column: &TargetColumn,
        declared: &str,
        own: Option<&TableMapping>,
    ) -> Result<()> {
        let (name, alter) = (quote(&column.name), |action: String| {
            family.alter_column(&column.name, &action)
        });
        let sql = if self.has_unclaimed_values(family, &column.name, own).await? {
            let aside = quote(&family.aside_name(column));
            alter(format!("RENAME {name} TO {aside}")) + &alter(format!("ADD {name} {declared}"))
        } else {
            alter(format!("ALTER {name} TYPE {declared} USING NULL"))
        };
        self.retire_type(&column.data_type);
        self.outdates_others = true;
        self.run(&sql).await
    }
}
