//! What is put off until a source's transaction ends, when its last word on each name is known.

use std::collections::{BTreeMap, BTreeSet};

use super::editor::{LayoutEditor, MirrorLayout};
use crate::change::DataType;
use crate::names::QualifiedName;
use crate::targets::halt::Result;
use crate::targets::postgres::mapping::TableMapping;
use crate::targets::postgres::pipeline::{BatchStatements, Pipeline};
use crate::targets::postgres::scope::Partitioning;
use crate::targets::postgres::stored::TableState;
use crate::targets::worker::FeedProgress;
use crate::wal::Oid;

#[derive(Clone, Default)]
pub struct Unsettled {
    /// The tables that may be out of place, or have a column to retype.
    tables: BTreeSet<Oid>,
    /// The old and new name of each partitioned table that was renamed.
    pub renamed_parents: Vec<(QualifiedName, QualifiedName)>,
    pub renamed_columns: BTreeSet<Oid>,
    /// Each with its name at the target.
    pub dropped_columns: Vec<(Oid, String)>,
    /// The names whose tables and parents may have to be arranged anew.
    pub rearranged: BTreeSet<QualifiedName>,
    /// The tables that go if nothing is left in them. With `true`, the source has dropped it.
    pub emptied: BTreeMap<QualifiedName, bool>,
    /// The column types of each table that has made way for another of its name.
    pub former_types: BTreeMap<QualifiedName, BTreeMap<String, DataType>>,
    pub partitioning: BTreeMap<Oid, Vec<Partitioning>>,
    /// The types that columns no longer have, and the true names of those that took their places.
    pub former_user_types: Vec<QualifiedName>,
    pub misnamed_types: Vec<(QualifiedName, String)>,
}

impl Unsettled {
    pub fn note(&mut self, table: &TableMapping) {
        if table.is_out_of_place() || table.state.streams() && !table.details.retyped.is_empty() {
            self.tables.insert(table.oid);
        }
    }

    fn is_empty(&self) -> bool {
        self.tables.is_empty()
            && self.renamed_parents.is_empty()
            && self.renamed_columns.is_empty()
            && self.dropped_columns.is_empty()
            && self.rearranged.is_empty()
            && self.emptied.is_empty()
            && self.former_user_types.is_empty()
            && self.misnamed_types.is_empty()
    }
}

impl TableMapping {
    pub(super) fn has_left_a_parent(&self) -> bool {
        self.details.placed[1..]
            .iter()
            .any(|it| !self.lineage[1..].contains(it))
    }

    /// Whether the target has yet to show it under its present names. A stopped table waits,
    /// unless its names are what stops it.
    pub fn is_out_of_place(&self) -> bool {
        let (placed, is_here) = (
            &self.details.placed,
            self.details.placed[0] == self.lineage[0],
        );
        match self.state {
            TableState::Stopped => self.is_in_conflict() && (!is_here || self.has_left_a_parent()),
            _ if !is_here => self.state.is_followed(),
            _ => self.details.holds_rows && (*placed != self.lineage || !self.details.linked),
        }
    }
}

impl MirrorLayout {
    pub fn is_settled(&self) -> bool {
        self.unsettled.is_empty()
    }

    /// Runs [`LayoutEditor::settle`] if that has anything to do.
    pub async fn settle(&mut self, pipeline: &mut Pipeline<'_>) -> Result<()> {
        if self.is_settled() {
            self.unsettled = Unsettled::default();
            return Ok(());
        }
        self.alter(pipeline, async |editor| editor.settle().await)
            .await
    }

    /// Settles what an earlier run or release has left, a few tables in each transaction.
    pub async fn settle_stored(
        &mut self,
        pipeline: &mut Pipeline<'_>,
        at: FeedProgress,
    ) -> Result<()> {
        self.tables.values().for_each(|it| self.unsettled.note(it));
        let left = Vec::from_iter(std::mem::take(&mut self.unsettled.tables));
        for group in left.chunks(pipeline.tables_per_transaction()) {
            self.unsettled.tables.extend(group);
            self.settle(pipeline).await?;
            pipeline.commit(BatchStatements::default(), at).await?;
        }
        Ok(())
    }
}

impl LayoutEditor<'_> {
    /// Gives tables, columns and types the names and places that the source now has for them.
    pub async fn settle(&mut self) -> Result<()> {
        for (old, new) in std::mem::take(&mut self.unsettled.renamed_parents) {
            self.rename_parent(old, new).await?;
        }
        for oid in self.unsettled.tables.clone() {
            self.for_table(oid, async |editor| editor.follow_rename(oid).await)
                .await?;
        }
        for oid in std::mem::take(&mut self.unsettled.renamed_columns) {
            self.for_table(oid, async |editor| {
                editor.follow_column_renames(oid, None).await
            })
            .await?;
        }
        for (oid, column) in std::mem::take(&mut self.unsettled.dropped_columns) {
            self.for_table(oid, async |editor| {
                editor.follow_column_drop(oid, &column).await
            })
            .await?;
        }
        let mut placed = Vec::new();
        for oid in self.unsettled.tables.clone() {
            if self
                .for_table(oid, async |editor| editor.place(oid).await)
                .await?
            {
                placed.push(oid);
            }
        }
        let names = std::mem::take(&mut self.unsettled.rearranged);
        for name in &names {
            let arranged = self.arrange(name, &names).await;
            let mut tables = placed.iter().filter_map(|it| self.tables.get(it));
            let cause = tables.find(|it| it.lineage.contains(name));
            arranged.map_err(|halt| {
                cause
                    .into_iter()
                    .fold(halt, |halt, it| halt.stopping(it.oid, &it.lineage))
            })?;
        }
        for (name, is_dropped) in std::mem::take(&mut self.unsettled.emptied) {
            self.drop_if_empty(&name, is_dropped).await?;
        }
        for oid in self.unsettled.tables.clone() {
            self.for_table(oid, async |editor| editor.narrow_columns(oid).await)
                .await?;
        }
        self.tidy_types().await?;
        self.unsettled = Unsettled::default();
        Ok(())
    }

    /// Runs a step whose failure stops no more than the table.
    async fn for_table<T>(
        &mut self,
        oid: Oid,
        step: impl AsyncFnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let outcome = step(self).await;
        let table = self.tables.get(&oid).into_iter();
        outcome.map_err(|halt| table.fold(halt, |halt, it| halt.stopping(oid, &it.lineage)))
    }
}
