//! Putting what a round has staged in place.

use tracing::info;

use super::chunk;
use super::round::{RoundResult, StagedTable};
use crate::apply::qualified;
use crate::names::Position;
use crate::targets::halt::{Halt, Result};
use crate::targets::postgres::layout::{Arrival, LayoutEditor, MirrorLayout, require_table};
use crate::targets::postgres::pipeline::{BatchStatements, Pipeline};
use crate::targets::postgres::stored::TableState;
use crate::targets::worker::FeedProgress;
use crate::wal::Oid;

/// The feed must stand at the snapshot's position. Returns the tables that had rows before.
pub async fn publish(
    copied: &RoundResult,
    at: FeedProgress,
    layout: &mut MirrorLayout,
    pipeline: &mut Pipeline<'_>,
) -> Result<Vec<Oid>> {
    layout.scope.at = Position::before(at.position.lsn);
    let has_rows = |oid: &Oid| layout.mapping(*oid).is_some_and(|it| it.details.holds_rows);
    let replaced = copied
        .tables
        .iter()
        .map(|it| it.definition.oid)
        .filter(has_rows)
        .collect();
    for group in copied.tables.chunks(pipeline.tables_per_transaction()) {
        publish_group(group, at, layout, pipeline)
            .await
            .map_err(Halt::in_copy)?;
    }
    let mut editor = layout.edit(pipeline).await?;
    let vanished = editor
        .tables
        .values()
        .filter(|it| it.awaits_copy() && !copied.present.contains(&it.oid));
    for oid in Vec::from_iter(vanished.map(|it| it.oid)) {
        editor.set_state(oid, TableState::Stale).await?;
    }
    if !editor.copies_all()
        || copied
            .present
            .iter()
            .all(|it| editor.mapping(*it).is_some())
    {
        editor.mark_listed().await?;
    }
    layout.settle(pipeline).await?;
    pipeline.commit(BatchStatements::default(), at).await?;
    if !copied.tables.is_empty() {
        let (count, lsn) = (copied.tables.len(), at.position.lsn);
        info!("the copy is consistent at {lsn} (tables: {count})");
    }
    Ok(replaced)
}

async fn publish_group(
    group: &[StagedTable],
    at: FeedProgress,
    layout: &mut MirrorLayout,
    pipeline: &mut Pipeline<'_>,
) -> Result<()> {
    // One that was created since the round began has come through the feed.
    let is_wanted = |it: &&StagedTable| {
        layout
            .mapping(it.definition.oid)
            .is_none_or(|it| it.state == TableState::Copying)
    };
    let wanted: Vec<_> = group.iter().filter(is_wanted).collect();
    // The DDL commits first, so that its locks are not held while the rows are written.
    let mut ddl = layout.alter(pipeline).await?;
    for staged in &wanted {
        let followed = Box::pin(ddl.editor.follow_table(&staged.definition, Arrival::Copied));
        followed.await.map_err(|halt| staged.stopping(halt))?;
    }
    Box::pin(ddl.editor.settle()).await?;
    ddl.finish().await?;
    pipeline.commit(BatchStatements::default(), at).await?;

    let mut editor = layout.edit(pipeline).await?;
    for staged in by_foreign_keys(&editor, &wanted).await? {
        let replaced = replace_rows(&mut editor, staged).await;
        replaced.map_err(|halt| staged.stopping(halt))?;
    }
    editor
        .session
        .script("SET CONSTRAINTS ALL IMMEDIATE")
        .await?;
    for staged in group {
        chunk::discard(editor.session, staged.stage).await?;
    }
    pipeline.commit(BatchStatements::default(), at).await?;

    // The rows that were replaced may have stood in the way of a primary key, or of a narrower type.
    let mut ddl = layout.alter(pipeline).await?;
    Box::pin(ddl.editor.settle()).await?;
    for staged in &wanted {
        if let Some(table) = ddl.editor.streaming(staged.definition.oid) {
            let updated = Box::pin(ddl.editor.update_indexes(&table.target));
            updated.await.map_err(|halt| staged.stopping(halt))?;
        }
    }
    ddl.finish().await?;
    pipeline.commit(BatchStatements::default(), at).await
}

/// Puts each table after those that it refers to, since the role may be unable to switch keys off.
async fn by_foreign_keys<'a>(
    editor: &LayoutEditor<'_>,
    tables: &[&'a StagedTable],
) -> Result<Vec<&'a StagedTable>> {
    let sql = "WITH RECURSIVE above (oid) AS (SELECT to_regclass($1)::oid \
        UNION SELECT confrelid FROM pg_constraint JOIN above ON conrelid = above.oid WHERE contype = 'f') TABLE above";
    let mut counted = Vec::new();
    for staged in tables {
        let (schema, name) = &staged.definition.lineage[0];
        counted.push((
            editor
                .session
                .execute(sql, &[&qualified(schema, name)])
                .await?,
            *staged,
        ));
    }
    counted.sort_by_key(|it| it.0);
    Ok(counted.into_iter().map(|it| it.1).collect())
}

/// Replaces the source's rows with the staged ones, unless the table has been stopped.
async fn replace_rows(editor: &mut LayoutEditor<'_>, staged: &StagedTable) -> Result<()> {
    let Some(table) = editor
        .mapping(staged.definition.oid)
        .filter(|it| it.state == TableState::Copying)
    else {
        return Ok(());
    };
    let target = require_table(editor.session, &table.target).await?;
    editor
        .delete_own_rows(editor.session, &table.target)
        .await?;
    staged
        .stage
        .insert_into(
            editor.session,
            &target,
            (table, &staged.definition),
            editor.source_column(),
        )
        .await?;
    editor.set_state(table.oid, TableState::Consistent).await
}

impl StagedTable {
    fn stopping(&self, halt: Halt) -> Halt {
        halt.stopping(self.definition.oid, &self.definition.lineage)
    }
}
