//! Partitions at the target.
//!
//! Sources need not agree on bounds, so a parent that waltee makes is a plain table, from which each
//! partition inherits, as it does from every table further up. While sources differ on a table's
//! parents, it has none itself, and the rows that belong under some are in a table that inherits from
//! both.

use std::collections::{BTreeMap, BTreeSet};

use super::editor::{LayoutEditor, require_table};
use super::family::find_column;
use super::renamed_tables::OWN_SCHEMA;
use crate::apply::{TargetTable, qualified, quote};
use crate::names::QualifiedName;
use crate::targets::halt::Result;
use crate::targets::postgres::mapping::{Sharer, TableMapping};
use crate::targets::postgres::stored::TableState;
use crate::wal::Oid;

impl LayoutEditor<'_> {
    /// Gives a table its place under its parents. Returns whether [`Self::arrange`] has to finish that.
    pub(super) async fn place(&mut self, oid: Oid) -> Result<bool> {
        let Some(mut table) = self
            .tables
            .get(&oid)
            .filter(|it| it.is_out_of_place())
            .cloned()
        else {
            return Ok(false);
        };
        let Some(home) = self.describe(&table.target).await? else {
            return Ok(false);
        };
        let is_stopped = table.state == TableState::Stopped;
        let is_fitted =
            table.state.streams() || !is_stopped && self.unsettled.partitioning.contains_key(&oid);
        let joins = table.lineage[1..]
            .iter()
            .any(|it| !table.details.placed.contains(it))
            || !table.details.linked;
        for name in table.lineage[1..].iter().filter(|_| is_fitted && joins) {
            self.replace_namesake(name, oid).await?;
        }
        let waits = match is_fitted {
            true => self.admit(&mut table, true).await?.is_none(),
            // It joins no parent before a copy has given it its columns' types.
            false => is_stopped || joins && table.state.is_followed(),
        };
        if waits && table.has_left_a_parent() && !home.is_partition {
            self.unsettled
                .rearranged
                .extend(table.details.placed.clone());
            table.details.placed.truncate(1);
        }
        if waits || !self.place_partition(&mut table).await? {
            return self.save(&table).await.map(|()| false);
        }
        for name in table.lineage[1..].iter().filter(|_| is_fitted) {
            if let Some(parent) = self.describe(name).await? {
                let relatives = self.with_relatives(parent).await?;
                for (name, column) in &table.columns {
                    if let Some((holder, _)) = find_column(&relatives, column) {
                        self.fit_type(&table, name, holder).await?;
                    }
                }
            }
        }
        let former = std::mem::replace(&mut table.details.placed, table.lineage.clone());
        table.details.linked = true;
        self.unsettled
            .rearranged
            .extend(former.into_iter().chain(table.lineage.clone()));
        self.save(&table).await.map(|()| true)
    }

    /// Takes away the rows that this source had in a table of the name that a parent of `oid` now has.
    async fn replace_namesake(&mut self, name: &QualifiedName, oid: Oid) -> Result<()> {
        self.vacate(name, oid).await?;
        let is_there = |it: &&TableMapping| {
            !it.state.is_followed() && it.details.holds_rows && it.details.placed[0] == *name
        };
        for mut former in Vec::from_iter(self.tables.values().filter(is_there).cloned()) {
            if self.describe(&former.target).await?.is_some() {
                self.delete_own_rows(self.session, &former.target).await?;
            }
            (former.state, former.details.holds_rows) = (TableState::Dropped, false);
            self.save(&former).await?;
        }
        Ok(())
    }

    /// Has the table `name`, and those above it, show the rows that each source has there. It may be
    /// parted from the `former` tables.
    pub(super) async fn arrange(
        &mut self,
        name: &QualifiedName,
        former: &BTreeSet<QualifiedName>,
    ) -> Result<()> {
        let Some(home) = self
            .describe(name)
            .await?
            .filter(|it| !it.is_partition && !it.partitioned)
        else {
            return Ok(());
        };
        let mut users = self.state().shown_in(name).await?;
        let lineage = |it: &Sharer| {
            Vec::from_iter(
                it.table
                    .details
                    .placed
                    .iter()
                    .skip_while(|it| *it != name)
                    .cloned(),
            )
        };
        let lineages: BTreeSet<_> = users
            .iter()
            .map(lineage)
            .filter(|it| !it.is_empty())
            .collect();
        users.retain(|it| {
            it.table.details.placed[0] == *name
                && (it.table.target == *name || it.table.target.0 == OWN_SCHEMA)
        });
        let stays = |parent: &QualifiedName| match (
            lineages.len(),
            lineages.iter().any(|it| it.contains(parent)),
        ) {
            (1, true) => !users.is_empty(),
            (_, is_known) => !is_known && !former.contains(parent),
        };
        for (schema, parent) in home.parents.iter().filter(|it| !stays(it)) {
            home.alter(
                self.session,
                &format!("NO INHERIT {}", qualified(schema, parent)),
            )
            .await?;
        }
        let mut homes = BTreeMap::<_, BTreeSet<_>>::new();
        for user in &mut users {
            let placed = user.table.details.placed.clone();
            let to = match lineages.len() == 1 || placed.len() == 1 {
                true => name.clone(),
                false => (
                    OWN_SCHEMA.into(),
                    format!(
                        "partition_{:016x}",
                        xxhash_rust::xxh3::xxh3_64(format!("{placed:?}").as_bytes())
                    ),
                ),
            };
            if user.table.target != to {
                self.shift_rows(user, to.clone(), &home).await?;
            }
            homes
                .entry((to, placed))
                .or_default()
                .extend(user.table.columns.values().cloned());
        }
        for ((table, placed), columns) in &homes {
            self.link(table, placed, columns.iter().collect()).await?;
            self.update_indexes(table).await?;
        }
        Ok(())
    }

    /// Moves any source's rows between `home` and a table that inherits from it.
    async fn shift_rows(
        &mut self,
        user: &mut Sharer,
        to: QualifiedName,
        home: &TargetTable,
    ) -> Result<()> {
        // The lock waits for what that source has under way, and the generation fails what it has not.
        self.run(&format!("LOCK {}", home.quoted())).await?;
        self.drop_own_primary_key(home).await?;
        if self.relation_kind(&to).await?.is_none() {
            self.run(&format!(
                "CREATE TABLE {} () INHERITS ({})",
                qualified(&to.0, &to.1),
                home.quoted()
            ))
            .await?;
        }
        let from = require_table(self.session, &user.table.target).await?;
        let into = require_table(self.session, &to).await?;
        self.drop_own_primary_key(&into).await?;
        let values = into
            .columns
            .iter()
            .filter(|it| from.column(&it.name).is_some())
            .map(|it| (it, quote(&it.name)));
        let rows = format!("{} WHERE {}", from.only(), user.rows());
        self.run(&format!(
            "{}; DELETE FROM {rows}",
            into.insert_select(values, &rows)
        ))
        .await?;
        let left = std::mem::replace(&mut user.table.target, to);
        self.unsettled.emptied.entry(left).or_default();
        self.unsettled
            .emptied
            .entry(home.qualified_name())
            .or_default();
        self.save_shared(user).await
    }
}
