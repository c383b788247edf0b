//! `mode = "mirror"`: the target keeps a copy of each table.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use tracing::{info, warn};

use super::copy::{Copier, CopyPace};
use super::layout::{Arrival, MirrorLayout, require_table};
use super::pipeline::{BatchStatements, Pipeline};
use super::sink::ApplySink;
use super::stopped::{self, StoppedTables};
use super::stored::TableState;
use crate::apply::{
    ApplyError, Binding, BoundStatement, MirroredTable, NetBatch, TargetTable, TypeCheck,
    apply_alone, load, merge,
};
use crate::change::{
    Change, Column, Event, Generated, LargeObjectEvent, OldRow, Operation, Row, RowChange,
    SchemaChange, SchemaEvent, Table, TableKind, Transaction,
};
use crate::datum::Encoding;
use crate::format::position;
use crate::names::utf8;
use crate::targets::feed::{Feed, require_decoded};
use crate::targets::halt::{Halt, Result};
use crate::targets::status::TargetStatus;
use crate::targets::worker::Worker;
use crate::wal::Oid;

pub struct Mirror<'a> {
    worker: &'a Worker,
    pub layout: MirrorLayout,
    copier: Copier<'a>,
    stopped: StoppedTables,
    /// The last definition seen of each table, and how its changes are applied. With `None` they
    /// are ignored, because the table is out of scope or stopped, or a copy will bring them.
    tables: FxHashMap<Oid, (Arc<Table>, Option<Arc<MirroredTable>>)>,
    batch: NetBatch,
    /// The statements that change large objects, in order.
    large_objects: Vec<BoundStatement>,
    large_object_bytes: usize,
    deferred: Option<Deferred>,
    encoding: Encoding,
}

/// An event that needs a round trip to the target, kept for [`ApplySink::apply_deferred`].
enum Deferred {
    Row(DeferredRow),
    Truncate(Vec<Arc<Table>>),
    Schema(Box<SchemaEvent>),
    /// The table has a change that cannot be followed, for the given reason.
    Recopy(Arc<Table>, String),
    /// A table that is in scope is not known yet, so the source's tables must be listed again.
    UnknownTable,
}

/// A [`RowChange`] that owns its rows.
struct DeferredRow {
    operation: Operation,
    table: Arc<Table>,
    old: Option<Vec<u8>>,
    old_is_whole: bool,
    new: Option<Vec<u8>>,
    one_by_one: bool,
}

impl<'a> Mirror<'a> {
    pub fn new(worker: &'a Worker, layout: MirrorLayout, pace: &'a mut CopyPace) -> Self {
        Self {
            worker,
            layout,
            copier: Copier::new(worker, pace),
            stopped: StoppedTables::default(),
            tables: FxHashMap::default(),
            batch: NetBatch::default(),
            large_objects: Vec::new(),
            large_object_bytes: 0,
            deferred: None,
            encoding: Encoding::UTF8,
        }
    }

    /// Has the changes of this table applied and no others, or with `None` the reverse.
    pub fn resume(&mut self, table: Option<Oid>) {
        self.layout.resuming = table;
        self.tables.clear();
    }

    /// Whether the table's changes are applied, as opposed to ignored or left to a copy.
    fn applies(&self, table: &Table) -> bool {
        self.layout.streaming(table.oid).is_some()
            || !self.layout.copies_all() && self.is_unknown(table)
    }

    fn is_unknown(&self, table: &Table) -> bool {
        let layout = &self.layout;
        layout.resuming.is_none()
            && layout.mapping(table.oid).is_none()
            && layout.scope.selects(table.oid, &table.names(self.encoding))
    }

    /// Merges the change into the batch, or ignores it, or returns what must be done instead.
    #[inline]
    fn push_row(&mut self, change: RowChange, one_by_one: bool) -> Result<Option<Deferred>> {
        let table = change.table;
        let cached = (self.tables.get_mut(&table.oid)).and_then(|(known, mirrored)| {
            if !Arc::ptr_eq(known, table) {
                *known = Arc::clone((known == table).then_some(table)?);
            }
            Some(&*mirrored)
        });
        if let Some(mirrored) = cached {
            let Some(mirrored) = mirrored else {
                return Ok(None);
            };
            require_decoded(&change.into())?;
            // An error comes again when the change is applied by itself, and is dealt with there.
            if !one_by_one && matches!(merge(&mut self.batch, mirrored, change), Ok(true)) {
                return Ok(None);
            }
        } else if self.applies(table) {
            self.tables.remove(&table.oid);
            require_decoded(&change.into())?;
        } else {
            self.tables.insert(table.oid, (table.clone(), None));
            return Ok(self.is_unknown(table).then_some(Deferred::UnknownTable));
        }
        let bytes = |row: Row| row.as_bytes().to_vec();
        Ok(Some(Deferred::Row(DeferredRow {
            operation: change.operation,
            table: table.clone(),
            old: change.old.map(OldRow::row).map(bytes),
            old_is_whole: matches!(change.old, Some(OldRow::Whole(_))),
            new: change.new.map(bytes),
            one_by_one,
        })))
    }

    fn push_large_object(&mut self, event: &LargeObjectEvent) {
        if self.layout.resuming.is_some() || !self.worker.has_large_objects() {
            return;
        }
        let copies = self.layout.copies_all();
        match event.oid() {
            Err(cause) if copies => {
                let start =
                    |it: &mut TargetStatus| !std::mem::replace(&mut it.copies_large_objects, true);
                if self.worker.status.send_if_modified(start) {
                    info!("the large objects are stale until they are copied again: {cause}");
                }
            }
            Err(cause) => {
                warn!("the large objects are stale until waltee target verify --repair: {cause}")
            }
            Ok(_) => {}
        }
        for statement in self.layout.owner.change_large_object(event, copies) {
            self.large_object_bytes += statement.size();
            self.large_objects.push(statement);
        }
    }

    async fn apply_row(&mut self, row: &DeferredRow, pipeline: &mut Pipeline<'_>) -> Result<()> {
        let (table, change) = (&row.table, row.change());
        if !self.tables.contains_key(&table.oid) {
            let mirrored = self.bind(table, pipeline).await?;
            self.tables.insert(table.oid, (table.clone(), mirrored));
        }
        let Some((_, Some(mirrored))) = self.tables.get(&table.oid).cloned() else {
            return Ok(());
        };
        if !row.one_by_one && matches!(merge(&mut self.batch, &mirrored, change), Ok(true)) {
            return Ok(());
        }
        let mut earlier = self.take_statements(pipeline)?;
        earlier.lock_count += mirrored.binding.target.locks;
        pipeline.run(earlier).await?;
        let error = match apply_alone(pipeline.transaction().await?, &mirrored, change).await {
            // Under a filter, a row is missed only by an update that lacks values to insert it.
            Err(ApplyError::MissingRow) if mirrored.filtered => ApplyError::MissingValue,
            Err(error @ (ApplyError::NoReplicaIdentity | ApplyError::MissingValue)) => error,
            Ok(()) => {
                let mut check = TypeCheck::default();
                check.add(&mirrored.binding);
                let session = pipeline.transaction().await?;
                return Ok(session.run(check.finish().as_slice()).await?);
            }
            Err(error) => return Err(error.into()),
        };
        match self.layout.has_standby || table.kind == TableKind::MaterializedView {
            true => self.recopy(table, &error.to_string(), pipeline).await,
            false => Err(error.into()),
        }
    }

    async fn recopy(
        &mut self,
        table: &Table,
        reason: &str,
        pipeline: &mut Pipeline<'_>,
    ) -> Result<()> {
        info!("table {table} is stale until it is copied again: {reason}");
        self.tables.remove(&table.oid);
        self.layout
            .edit(pipeline)
            .await?
            .set_state(table.oid, TableState::Copying)
            .await
    }

    /// Brings the table's mapping in line with a definition that has not been seen before, and
    /// returns the target's table if it streams then.
    async fn fit(
        &mut self,
        table: &Table,
        pipeline: &mut Pipeline<'_>,
    ) -> Result<Option<TargetTable>> {
        let definition = self.layout.scope.define(table, self.encoding);
        let virtuals = table
            .columns
            .iter()
            .filter(|it| it.generated == Some(Generated::Virtual));
        let virtuals: Vec<_> = virtuals.map(|it| utf8(&it.name, self.encoding)).collect();
        let mut mapping = self.layout.streaming(table.oid).cloned();
        if let Some(mapping) = &mut mapping {
            let target = require_table(pipeline.session().await?, &mapping.target).await?;
            // A row may have been written before its schema or parent was renamed, but not its table.
            if self.layout.resuming.is_none() && mapping.lineage[0].1 != definition.lineage[0].1 {
                mapping.lineage.clone_from(&definition.lineage);
            } else if MirrorLayout::is_current(mapping, &target, &definition)
                && !virtuals.iter().any(|it| mapping.columns.contains_key(it))
            {
                return Ok(Some(target));
            }
        }
        self.flush(pipeline).await?;
        self.tables.clear();
        let mut ddl = self.layout.alter(pipeline).await?;
        match mapping {
            Some(mapping) => Box::pin(ddl.editor.refit(mapping, &definition, &virtuals)).await?,
            None => Box::pin(ddl.editor.follow_table(&definition, Arrival::Adopted)).await?,
        }
        ddl.finish().await?;
        match self.layout.streaming(table.oid) {
            Some(mapping) => require_table(pipeline.session().await?, &mapping.target)
                .await
                .map(Some),
            None => Ok(None),
        }
    }

    async fn bind(
        &mut self,
        table: &Arc<Table>,
        pipeline: &mut Pipeline<'_>,
    ) -> Result<Option<Arc<MirroredTable>>> {
        let Some((target, mapping)) = self
            .fit(table, pipeline)
            .await?
            .zip(self.layout.streaming(table.oid))
        else {
            return Ok(None);
        };
        let target_name = |column: &Column| {
            mapping
                .target_column(&utf8(&column.name, self.encoding))
                .to_owned()
        };
        let (source, scope) = (self.layout.source_column(), &self.layout.scope);
        Ok(Some(Arc::new(MirroredTable {
            binding: Binding::new(table.clone(), self.encoding, target, source, target_name)?
                .for_mirror(),
            filtered: scope
                .filter
                .drops_rows_of(&scope.names(table.oid, &table.names(self.encoding))),
        })))
    }

    async fn truncate(&mut self, table: &Table, pipeline: &mut Pipeline<'_>) -> Result<()> {
        if self.layout.mapping(table.oid).is_none() && self.applies(table) {
            let mut ddl = self.layout.alter(pipeline).await?;
            Box::pin(ddl.editor.adopt_truncated(table, self.encoding)).await?;
            ddl.finish().await?;
            self.tables.clear();
        }
        if let Some(mapping) = self.layout.streaming(table.oid) {
            pipeline.commit_soon = true;
            pipeline
                .run(BatchStatements {
                    lock_count: 1,
                    ..BatchStatements::default()
                })
                .await?;
            let session = pipeline.transaction().await?;
            self.layout
                .truncate(session, &require_table(session, &mapping.target).await?)
                .await?;
        }
        Ok(())
    }

    async fn apply_event(
        &mut self,
        event: &SchemaEvent,
        pipeline: &mut Pipeline<'_>,
    ) -> Result<()> {
        self.flush(pipeline).await?;
        self.tables.clear();
        let is_known = self.layout.mapping(event.table).is_some()
            || matches!(
                event.change,
                SchemaChange::TableCreated {
                    partitioned: false,
                    ..
                }
            );
        let altered = async {
            let mut ddl = self.layout.alter(pipeline).await?;
            Box::pin(ddl.editor.apply_event(event, self.encoding)).await?;
            ddl.finish().await
        };
        altered.await.map_err(|halt| match is_known {
            true => halt.stopping(event.table, &event.names(self.encoding)),
            false => halt.in_table(format!("{}.{}", event.schema, event.name)),
        })
    }

    /// Has a stop concern no more than the table.
    #[cold]
    fn in_table(&self, halt: Halt, table: &Table) -> Halt {
        halt.stopping(table.oid, &table.names(self.encoding))
    }

    #[cold]
    fn in_change(&self, halt: Halt, change: RowChange) -> Halt {
        let row = change.old.map(OldRow::row).or(change.new);
        self.in_table(
            row.into_iter()
                .fold(halt, |halt, row| halt.in_row(change.table, row)),
            change.table,
        )
    }
}

impl ApplySink for Mirror<'_> {
    #[inline]
    fn push(&mut self, txn: &Transaction, event: &Event, _: u64, one_by_one: bool) -> Result<bool> {
        self.encoding = txn.database.encoding;
        self.layout.scope.at = position(txn, event);
        self.deferred = match (event.change.row_change(), event.change) {
            (Some(change), _) => {
                (self.push_row(change, one_by_one)).map_err(|halt| self.in_change(halt, change))?
            }
            (_, Change::Truncate { tables, .. }) => Some(Deferred::Truncate(tables.to_vec())),
            (_, Change::Schema(event)) if self.layout.is_affected_by(event, self.encoding) => {
                Some(Deferred::Schema(event.clone().into()))
            }
            (
                _,
                Change::Fault {
                    table: Some(table),
                    cause,
                },
            ) if self.layout.has_standby && self.layout.streaming(table.oid).is_some() => {
                Some(Deferred::Recopy(table.clone(), cause.to_string()))
            }
            (
                _,
                Change::Fault {
                    table: Some(table), ..
                },
            ) if self.applies(table) => require_decoded(&event.change)
                .map(|()| None)
                .map_err(|halt| self.in_table(halt, table))?,
            (_, Change::Fault { table: None, .. }) if self.layout.resuming.is_none() => {
                require_decoded(&event.change).map(|()| None)?
            }
            (_, Change::LargeObject(event)) => {
                self.push_large_object(event);
                None
            }
            _ => None,
        };
        Ok(self.deferred.is_some())
    }

    async fn apply_deferred(&mut self, pipeline: &mut Pipeline<'_>) -> Result<()> {
        match self.deferred.take() {
            Some(Deferred::Row(row)) => {
                let applied = self.apply_row(&row, pipeline).await;
                applied.map_err(|halt| self.in_change(halt, row.change()))
            }
            Some(Deferred::Truncate(tables)) => {
                self.flush(pipeline).await?;
                for table in tables.iter().filter(|it| it.kind != TableKind::Partitioned) {
                    let truncated = self.truncate(table, pipeline).await;
                    truncated.map_err(|halt| self.in_table(halt, table))?;
                }
                Ok(())
            }
            Some(Deferred::Schema(event)) => self.apply_event(&event, pipeline).await,
            Some(Deferred::Recopy(table, reason)) => self.recopy(&table, &reason, pipeline).await,
            Some(Deferred::UnknownTable) if self.layout.listed => {
                self.layout.edit(pipeline).await?.relist().await
            }
            Some(Deferred::UnknownTable) | None => Ok(()),
        }
    }

    fn buffered_bytes(&self) -> usize {
        self.batch.size() + self.large_object_bytes
    }

    fn buffered_locks(&self) -> usize {
        self.batch.lock_count()
    }

    fn take_statements(&mut self, pipeline: &Pipeline) -> Result<BatchStatements> {
        let batch = std::mem::take(&mut self.batch);
        let mut statements = batch.into_statements(|hash| pipeline.is_in_flight(hash))?;
        statements.dependent.append(&mut self.large_objects);
        self.large_object_bytes = 0;
        Ok(statements)
    }

    async fn end_transaction(&mut self, pipeline: &mut Pipeline<'_>) -> Result<()> {
        if !self.layout.is_settled() {
            self.flush(pipeline).await?;
            self.tables.clear();
        }
        self.layout.settle(pipeline).await?;
        // A table shows as stale before a reader can see the transaction that made it so.
        stopped::report_stale(self.worker, &self.layout);
        Ok(())
    }

    async fn maintain(&mut self, feed: &mut Feed<'_>, pipeline: &mut Pipeline<'_>) -> Result<()> {
        if self.layout.resuming.is_none() {
            self.stopped
                .review(self.worker, &mut self.layout, feed.progress(), pipeline)
                .await?;
            if self
                .copier
                .advance(&mut self.layout, feed, pipeline)
                .await?
            {
                self.tables.clear();
                self.stopped
                    .review(self.worker, &mut self.layout, feed.progress(), pipeline)
                    .await?;
            }
        }
        Ok(())
    }

    async fn maintenance_due(&mut self) {
        self.copier.due().await;
    }
}

impl DeferredRow {
    fn change(&self) -> RowChange<'_> {
        let row = |bytes| load(bytes, self.table.columns.len());
        let old = self.old.as_deref().map(row);
        RowChange {
            operation: self.operation,
            table: &self.table,
            old: old.map(if self.old_is_whole {
                OldRow::Whole
            } else {
                OldRow::Key
            }),
            new: self.new.as_deref().map(row),
        }
    }
}
