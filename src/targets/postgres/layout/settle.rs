//! Doing what was put off, at the end of a source's transaction.

use super::editor::{LayoutEditor, MirrorLayout};
use super::unsettled::Unsettled;
use crate::targets::halt::{Halt, Result};
use crate::targets::postgres::pipeline::{BatchStatements, Pipeline};
use crate::targets::worker::FeedProgress;
use crate::wal::Oid;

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
        let mut ddl = self.alter(pipeline).await?;
        Box::pin(ddl.editor.settle()).await?;
        ddl.finish().await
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
            (self.follow_rename(oid).await).map_err(|halt| self.in_table(halt, oid))?;
        }
        for oid in std::mem::take(&mut self.unsettled.renamed_columns) {
            let followed = self.follow_column_renames(oid, None).await;
            followed.map_err(|halt| self.in_table(halt, oid))?;
        }
        for (oid, column) in std::mem::take(&mut self.unsettled.dropped_columns) {
            let followed = self.follow_column_drop(oid, &column).await;
            followed.map_err(|halt| self.in_table(halt, oid))?;
        }
        let mut placed = Vec::new();
        for oid in self.unsettled.tables.clone() {
            if (self.place(oid).await).map_err(|halt| self.in_table(halt, oid))? {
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
            (self.narrow_columns(oid).await).map_err(|halt| self.in_table(halt, oid))?;
        }
        self.tidy_types().await?;
        self.unsettled = Unsettled::default();
        Ok(())
    }

    /// Has a stop concern no more than the table.
    fn in_table(&self, halt: Halt, oid: Oid) -> Halt {
        let table = self.tables.get(&oid).into_iter();
        table.fold(halt, |halt, it| halt.stopping(oid, &it.lineage))
    }
}
