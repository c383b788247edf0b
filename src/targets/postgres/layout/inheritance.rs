//! Making one table inherit from another, which takes the same types in both their families.

use std::collections::BTreeSet;

use super::editor::{LayoutEditor, require_table};
use super::family::find_column;
use super::renamed_tables::OWN_SCHEMA;
use crate::apply::{TargetColumn, TargetTable, printed, quote, reshape, same_fields};
use crate::change::DataType;
use crate::names::{Lineage, QualifiedName};
use crate::targets::halt::{Halt, Result, Stop};
use crate::targets::postgres::mapping::TableMapping;
use crate::targets::postgres::types;

type Held<'a> = (&'a TargetTable, &'a TargetColumn);

impl LayoutEditor<'_> {
    /// Has `child` inherit from the tables of `lineage`, and gives those its `columns`.
    pub(super) async fn link(
        &mut self,
        child: &QualifiedName,
        lineage: &Lineage,
        columns: Vec<&String>,
    ) -> Result<()> {
        for name in lineage.iter().skip(usize::from(child.0 != OWN_SCHEMA)) {
            let own = require_table(self.session, child).await?;
            match self.relation_kind(name).await?.as_deref() {
                _ if own.is_partition || own.partitioned => break,
                None => self.create_table(name, Vec::new()).await?,
                Some("r") => {}
                // A DBA has put a view or the like there.
                Some(_) => continue,
            }
            let parent = require_table(self.session, name).await?;
            let is_linked = own.parents.contains(name);
            if parent.is_partition {
                continue;
            } else if !is_linked {
                self.drop_own_primary_key(&parent).await?;
                self.match_columns(&own, name).await?;
            }
            for column in own
                .columns
                .iter()
                .filter(|it| columns.contains(&&it.name) && parent.column(&it.name).is_none())
            {
                self.add_column(&parent, &column.name, &column.declared_type)
                    .await?;
            }
            if !is_linked {
                own.alter(self.session, &format!("INHERIT {}", parent.quoted()))
                    .await?;
                self.update_indexes(name).await?;
            }
        }
        Ok(())
    }

    /// Returns why the table cannot join a parent: others write to a column in both families, with
    /// types that cannot be made one.
    pub(super) async fn inheritance_conflict(&self, table: &TableMapping) -> Result<Option<Stop>> {
        for name in table.lineage[1..]
            .iter()
            .filter(|it| !table.details.placed.contains(it))
        {
            let Some((child, parent)) = self
                .describe(&table.target)
                .await?
                .zip(self.describe(name).await?)
            else {
                continue;
            };
            let (ours, theirs) = (
                self.with_relatives(child).await?,
                self.with_relatives(parent).await?,
            );
            for (own, other) in unlike_columns(&ours, &theirs) {
                let is_disputed = !are_related(&own.1.data_type, &other.1.data_type)
                    && !self.suits_all(other.1, own.0, Some(table)).await?
                    && !self.suits_all(own.1, other.0, Some(table)).await?;
                if is_disputed {
                    return Ok(Some(unshared(own, other)));
                }
            }
        }
        Ok(None)
    }

    /// Gives a table the columns of the parent that it is to have, each with the same type.
    async fn match_columns(&mut self, child: &TargetTable, parent: &QualifiedName) -> Result<()> {
        // Values that are set aside make new columns, which may differ in their turn.
        for _ in 0..2 {
            let ours = self
                .with_relatives(require_table(self.session, &child.qualified_name()).await?)
                .await?;
            let theirs = self
                .with_relatives(require_table(self.session, parent).await?)
                .await?;
            let unlike = unlike_columns(&ours, &theirs);
            if unlike.is_empty() {
                break;
            }
            for (own, other) in unlike {
                self.match_types(own, other).await?;
            }
        }
        let child = require_table(self.session, &child.qualified_name()).await?;
        for theirs in &require_table(self.session, parent).await?.columns {
            let (name, own) = (&theirs.name, child.column(&theirs.name));
            if own.is_none() {
                self.add_column(&child, name, &theirs.declared_type).await?;
            }
            if theirs.not_null && own.is_none_or(|it| !it.not_null) {
                child
                    .alter(self.session, &format!("ALTER {} SET NOT NULL", quote(name)))
                    .await?;
            }
        }
        Ok(())
    }

    async fn match_types(
        &mut self,
        (child, own): Held<'_>,
        (parent, theirs): Held<'_>,
    ) -> Result<()> {
        let wider = types::widen(&theirs.data_type, &own.data_type);
        let are_related = are_related(&own.data_type, &theirs.data_type);
        for (table, column, other) in [(child, own, theirs), (parent, theirs, own)] {
            let family = self.family(table).await?;
            let is_kept = are_related
                && self
                    .has_unclaimed_values(&family, &column.name, None)
                    .await?;
            if family.users_of(&column.name).next().is_none() && !is_kept {
                return self
                    .clear_column(&family, column, &other.declared_type, None)
                    .await;
            }
        }
        if !are_related && self.suits_all(own, parent, None).await? {
            return self.narrow_to((parent, theirs), (child, own)).await;
        }
        let Some(wider) = wider else {
            return self.narrow_to((child, own), (parent, theirs)).await;
        };
        let (kind, declared) = match wider == theirs.data_type {
            true => (wider, theirs.declared_type.clone()),
            false => {
                let (wider, sql) = self.widening(parent, theirs, &wider).await?;
                self.run(&sql)
                    .await
                    .map(|()| (wider.clone(), wider.declared()))?
            }
        };
        self.prepare_type(&kind, &own.data_type).await?;
        let text = reshape(&printed(&quote(&own.name)), &own.data_type, &kind);
        let sql = self.retyping(child, own, &kind, &declared, text).await?;
        self.run(&sql).await
    }

    /// Whether the column's type suits each source that writes to its namesake in the family of
    /// `table`, other than by taking anything as text.
    async fn suits_all(
        &self,
        column: &TargetColumn,
        table: &TargetTable,
        except: Option<&TableMapping>,
    ) -> Result<bool> {
        let family = self.family(table).await?;
        let mut users = family
            .users_of(&column.name)
            .filter(|it| except.is_none_or(|table| !self.is_own(it.0, table.oid)));
        Ok(users.all(|(_, kind)| {
            holds(column, kind) && kind.is_some_and(|it| are_related(it, &column.data_type))
        }))
    }

    /// Gives a column the other's type, if that holds what each of its sources has.
    async fn narrow_to(&mut self, (table, own): Held<'_>, (other, theirs): Held<'_>) -> Result<()> {
        let (family, name) = (self.family(table).await?, quote(&own.name));
        if !family.users_of(&own.name).all(|it| holds(theirs, it.1)) {
            return Err(Halt::Stopped(
                unshared((table, own), (other, theirs)).into(),
            ));
        }
        let mut text = String::from("CASE WHEN false THEN NULL");
        for (user, kind) in family
            .users_of(&own.name)
            .filter(|it| !it.0.table.awaits_copy())
        {
            let kind = kind.unwrap_or(&theirs.data_type);
            self.prepare_type(&theirs.data_type, kind).await?;
            text += &format!(" WHEN {} THEN {}", user.rows(), printed(&name));
        }
        if self.has_unclaimed_values(&family, &own.name, None).await? {
            let aside = quote(&family.aside_name(own));
            self.run(
                &family.alter_column(&own.name, &format!("ADD {aside} {}", own.declared_type)),
            )
            .await?;
            self.run(&String::from_iter(
                family
                    .tables_with(&own.name)
                    .map(|it| format!("UPDATE ONLY {it} SET {aside} = {name};")),
            ))
            .await?;
        }
        let collation = self
            .collate_clause(table, own, &theirs.declared_type)
            .await?;
        self.retire_type(&own.data_type);
        let action = format!(
            "ALTER {name} TYPE {}{collation} USING ({text} END)::{}",
            theirs.declared_type, theirs.cast_type
        );
        self.outdates_others = true;
        self.run(&family.alter_column(&own.name, &action)).await
    }
}

/// Whether a column of either type can be widened to take the other's values.
fn are_related(one: &DataType, other: &DataType) -> bool {
    types::widen(one, other).is_some() && types::widen(other, one).is_some()
}

/// Whether the column takes a source's values as they are printed.
fn holds(column: &TargetColumn, source: Option<&DataType>) -> bool {
    source
        .is_some_and(|it| types::holds(&column.data_type, it) && same_fields(&column.data_type, it))
}

/// Returns the columns that two families both have, with different types.
fn unlike_columns<'a>(
    ours: &'a [TargetTable],
    theirs: &'a [TargetTable],
) -> Vec<(Held<'a>, Held<'a>)> {
    let names = BTreeSet::from_iter(ours.iter().flat_map(|it| &it.columns).map(|it| &it.name));
    let pairs = (names.into_iter())
        .filter_map(|name| find_column(ours, name).zip(find_column(theirs, name)));
    pairs
        .filter(|(own, other)| own.1.declared_type != other.1.declared_type)
        .collect()
}

fn unshared((child, own): Held, (parent, theirs): Held) -> Stop {
    let cause = format!(
        "column \"{}\" is {} in {parent} at the target, and {} in {child}",
        own.name, theirs.declared_type, own.declared_type
    );
    Stop::new(
        cause,
        "alter both to a type that holds them, such as text, and run waltee target retry",
    )
}
