//! Partitions of a parent that a DBA has made with `PARTITION BY`. They get the source's bounds.

use super::editor::LayoutEditor;
use crate::apply::{qualified, quote};
use crate::names::QualifiedName;
use crate::targets::halt::{Halt, Result, Stop};
use crate::targets::postgres::mapping::TableMapping;

/// What a table of a lineage, given by its index, needs among real partitions.
enum Step {
    Detach(usize, QualifiedName),
    Attach(usize),
}

impl LayoutEditor<'_> {
    /// Returns why real partitions cannot show this source's rows and the others' as each has them.
    pub(super) async fn partition_conflict(&self, table: &TableMapping) -> Result<Option<Stop>> {
        for step in self.steps(table).await? {
            let (name, parent, is_attached) = match &step {
                Step::Detach(level, parent) => (&table.lineage[*level], parent, true),
                Step::Attach(level) => (&table.lineage[*level], &table.lineage[level + 1], false),
            };
            let users = self.state().shown_in(name).await?;
            let mut others = users.iter().filter(|it| {
                it.owner != self.owner && it.table.state.is_followed() && !it.table.awaits_copy()
            });
            if let Some(other) =
                others.find(|it| it.table.details.placed.contains(parent) == is_attached)
            {
                let (verb, source) = (
                    if is_attached { "is" } else { "is not" },
                    &other.owner.source,
                );
                let cause = format!(
                    "{}.{} {verb} a partition of {}.{} for source {source}, and the target's partitioned table cannot have it both ways",
                    name.0, name.1, parent.0, parent.1
                );
                return Ok(Some(Stop::new(cause, "undo it at this source")));
            }
        }
        Ok(None)
    }

    /// Returns the steps, from the top down.
    async fn steps(&self, table: &TableMapping) -> Result<Vec<Step>> {
        let (mut steps, mut is_under_partitioned) = (Vec::new(), false);
        if table.lineage.len() == 1 && table.details.placed.len() == 1 {
            return Ok(steps);
        }
        for (level, name) in table.lineage.iter().enumerate().rev() {
            let (found, wanted) = (self.describe(name).await?, table.lineage.get(level + 1));
            let parent = found
                .as_ref()
                .filter(|it| it.is_partition)
                .and_then(|it| it.parents.first());
            let leaves =
                parent.filter(|it| Some(*it) != wanted && table.details.placed.contains(it));
            steps.extend(leaves.map(|it| Step::Detach(level, it.clone())));
            let joins = is_under_partitioned && (parent.is_none() || leaves.is_some());
            steps.extend(joins.then_some(Step::Attach(level)));
            is_under_partitioned = joins || found.is_some_and(|it| it.partitioned);
        }
        Ok(steps)
    }

    /// Takes the steps among real partitions. Returns `false` if they wait for a copy to bring bounds.
    pub(super) async fn place_partition(&mut self, table: &mut TableMapping) -> Result<bool> {
        // The rows of a dropped table stay where other sources need the partition.
        if self.partition_conflict(table).await?.is_some() {
            return Ok(!table.state.is_followed());
        }
        for step in self.steps(table).await? {
            let quoted = |level: usize| qualified(&table.lineage[level].0, &table.lineage[level].1);
            let level = match step {
                Step::Attach(level) => level,
                Step::Detach(level, (schema, parent)) => {
                    self.run(&format!(
                        "ALTER TABLE {} DETACH PARTITION {}",
                        qualified(&schema, &parent),
                        quoted(level)
                    ))
                    .await?;
                    continue;
                }
            };
            let (name, parent) = (quoted(level), quoted(level + 1));
            let partitioning = self
                .unsettled
                .partitioning
                .get(&table.oid)
                .and_then(|it| it.get(level));
            let Some(partitioning) = partitioning.cloned() else {
                if !self.has_standby {
                    let cause = format!(
                        "{name} is a new partition of {parent}, whose bounds only a standby can tell"
                    );
                    return Err(Halt::stop(
                        cause,
                        "create or attach it at the target, and run waltee target retry",
                    ));
                } else if table.state.is_followed() {
                    table.await_copy();
                }
                return Ok(false);
            };
            let (bound, key) = (
                partitioning.bound,
                if level > 0 {
                    format!("PARTITION BY {}", partitioning.key)
                } else {
                    String::new()
                },
            );
            let found = self.describe(&table.lineage[level]).await?;
            let is_alike = found
                .as_ref()
                .is_some_and(|it| it.partitioned == (level > 0));
            // What waltee made lacks the parent's constraints, and its rows are about to be replaced.
            if !is_alike
                || !self
                    .attempt(&format!(
                        "ALTER TABLE {parent} ATTACH PARTITION {name} {bound}"
                    ))
                    .await?
            {
                self.make_room_for_table(&table.lineage[level]).await?;
                let removal = match found {
                    Some(it)
                        if it
                            .has_row(self.session, &format!("NOT ({})", self.own_rows()))
                            .await? =>
                    {
                        format!(
                            "ALTER TABLE {name} RENAME TO {}",
                            quote(&format!("dropped_{}_{}", it.oid, it.name))
                        )
                    }
                    _ => format!("DROP TABLE IF EXISTS {name}"),
                };
                self.run(&format!(
                    "{removal}; CREATE TABLE {name} PARTITION OF {parent} {bound} {key}"
                ))
                .await?;
            }
            if level == 0 {
                self.fit_columns(table, &Vec::from_iter(table.columns.keys().cloned()))
                    .await?;
            }
        }
        Ok(true)
    }
}
