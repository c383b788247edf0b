//! `mode = "mirror"`: the target keeps a copy of each table.

use std::rc::Rc;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use smallvec::{SmallVec, smallvec};

use super::batch::{MirroredTable, NetBatch, load};
use super::copy::Copier;
use super::layout::{Arrival, MirrorLayout, require_table};
use super::pipeline::{BatchStatements, Pipeline};
use super::sink::ApplySink;
use super::state::PositionRow;
use super::stored::TableState;
use crate::apply::{ApplyError, Binding, BoundStatement, values_at, with_old_key};
use crate::change::{
    Change, Column, Event, OldRow, Operation, Row, RowChange, SchemaEvent, Table, TableKind,
    Transaction, Value,
};
use crate::datum::Encoding;
use crate::format::position;
use crate::names::utf8;
use crate::targets::PostgresConfig;
use crate::targets::feed::{Feed, require_decoded};
use crate::targets::halt::{Halt, Result};
use crate::targets::worker::Worker;
use crate::wal::Oid;

pub struct Mirror<'a> {
    layout: MirrorLayout,
    copier: Copier<'a>,
    /// The last definition seen of each table, and how its changes are applied. With `None` they
    /// are ignored, because the table is out of scope or a copy will bring them.
    tables: FxHashMap<Oid, (Arc<Table>, Option<Rc<MirroredTable>>)>,
    batch: NetBatch,
    deferred: Option<Deferred>,
    encoding: Encoding,
}

/// An event that needs a round trip to the target, kept for [`ApplySink::apply_deferred`].
enum Deferred {
    Row(DeferredRow),
    Truncate(Vec<Arc<Table>>),
    Schema(SchemaEvent),
    /// A materialized view, which has no replica identity, changed and must be copied again.
    Refresh(Oid),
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

/// The writes that make up one change, each an old and a new row as for [`Binding::statement`].
type Writes<'a> = SmallVec<[(Option<Row<'a>>, Option<Row<'a>>); 3]>;

impl<'a> Mirror<'a> {
    pub async fn open(
        worker: &'a Worker,
        config: &PostgresConfig,
        start: PositionRow,
        pipeline: &mut Pipeline<'_>,
    ) -> Result<Self> {
        Ok(Self {
            layout: MirrorLayout::load(worker, config, start, pipeline).await?,
            copier: Copier::new(worker),
            tables: FxHashMap::default(),
            batch: NetBatch::default(),
            deferred: None,
            encoding: Encoding::UTF8,
        })
    }

    /// Whether the table's changes are applied, as opposed to ignored or left to a copy.
    fn applies(&self, table: &Table) -> bool {
        match self.layout.mapping(table.oid) {
            Some(mapping) => mapping.state == TableState::Consistent,
            None => !self.layout.copies_all() && self.is_in_scope(table),
        }
    }

    fn is_in_scope(&self, table: &Table) -> bool {
        self.layout
            .scope
            .selects(table.oid, &table.names(self.encoding))
    }

    /// Merges the change into the batch, or ignores it, or returns what must be done instead.
    #[inline]
    fn push_row(&mut self, change: RowChange, one_by_one: bool) -> Result<Option<Deferred>> {
        let table = change.table;
        if table.kind == TableKind::MaterializedView
            && change.operation != Operation::Insert
            && change.old.is_none()
            && self.layout.consistent_mapping(table.oid).is_some()
        {
            return Ok(Some(Deferred::Refresh(table.oid)));
        }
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
            if !one_by_one && merge(&mut self.batch, mirrored, change)? {
                return Ok(None);
            }
        } else if self.applies(table) {
            self.tables.remove(&table.oid);
            require_decoded(&change.into())?;
        } else {
            self.tables.insert(table.oid, (table.clone(), None));
            let unknown = self.layout.mapping(table.oid).is_none() && self.is_in_scope(table);
            return Ok(unknown.then_some(Deferred::UnknownTable));
        }
        let bytes = |row: Row| row.as_tuple_data().map(Vec::from);
        Ok(Some(Deferred::Row(DeferredRow {
            operation: change.operation,
            table: table.clone(),
            old: change.old.map(OldRow::row).and_then(bytes),
            old_is_whole: matches!(change.old, Some(OldRow::Whole(_))),
            new: change.new.and_then(bytes),
            one_by_one,
        })))
    }

    async fn apply_row(&mut self, row: &DeferredRow, pipeline: &mut Pipeline<'_>) -> Result<()> {
        let (table, change) = (&row.table, row.change());
        if !self.tables.contains_key(&table.oid) {
            self.update_mapping(table, pipeline).await?;
            let mirrored = self.bind(table, pipeline).await?;
            self.tables.insert(table.oid, (table.clone(), mirrored));
        }
        let Some((_, Some(mirrored))) = self.tables.get(&table.oid).cloned() else {
            return Ok(());
        };
        if !row.one_by_one && merge(&mut self.batch, &mirrored, change)? {
            return Ok(());
        }
        let mut all = self.take_statements(pipeline)?.into_all();
        all.extend(statements(&mirrored, change)?);
        match pipeline.transaction().await?.run(&all).await {
            // Under a filter, a row is missed only by an update that lacks values to insert it.
            Err(error @ ApplyError::MissingRow) if mirrored.filtered => Err(Halt::stop(
                format!(
                    "{error}, and the update that the filter lets through lacks an unchanged out-of-line value"
                ),
                format!(
                    "give the table REPLICA IDENTITY FULL, then run waltee target recopy --table {table}"
                ),
            )),
            outcome => Ok(outcome?),
        }
    }

    /// Brings the table's mapping in line with a definition that has not been seen before.
    async fn update_mapping(&mut self, table: &Table, pipeline: &mut Pipeline<'_>) -> Result<()> {
        let definition = self.layout.scope.define(table, self.encoding);
        let (mapping, copy) = (
            self.layout.mapping(table.oid).cloned(),
            self.layout.config.copy,
        );
        let is_complete = mapping.as_ref().is_some_and(|it| {
            // One that was adopted at a schema event has only the key that the target had.
            (copy || definition.key.iter().all(|name| it.key.contains(name)))
                && (definition.columns.iter()).all(|column| it.columns.contains_key(&column.name))
        });
        if is_complete && (mapping.iter()).all(|it| it.lineage == definition.lineage) {
            return Ok(());
        }
        self.flush(pipeline).await?;
        let altered = self.layout.alter(pipeline, async |editor| match mapping {
            Some(mapping) if is_complete => editor.rescope(mapping, definition.lineage).await,
            // A column has come into scope, and the rows that are there lack it.
            Some(_) if copy => editor.set_state(table.oid, TableState::Copying).await,
            _ => editor.follow_table(&definition, Arrival::Adopted).await,
        });
        altered.await
    }

    async fn bind(
        &self,
        table: &Arc<Table>,
        pipeline: &mut Pipeline<'_>,
    ) -> Result<Option<Rc<MirroredTable>>> {
        let Some(mapping) = self.layout.consistent_mapping(table.oid) else {
            return Ok(None);
        };
        let target = require_table(pipeline.session().await?, &mapping.target).await?;
        let target_name = |column: &Column| {
            let name = utf8(&column.name, self.encoding);
            mapping.columns.get(&name).cloned().unwrap_or(name)
        };
        let (source, scope) = (self.layout.source_column(), &self.layout.scope);
        Ok(Some(Rc::new(MirroredTable {
            binding: Binding::new(table.clone(), self.encoding, target, source, target_name)?,
            filtered: scope
                .filter
                .drops_rows_of(&scope.names(table.oid, &mapping.lineage)),
        })))
    }

    async fn truncate(&mut self, tables: &[Arc<Table>], pipeline: &mut Pipeline<'_>) -> Result<()> {
        self.flush(pipeline).await?;
        for table in tables.iter().filter(|it| it.kind != TableKind::Partitioned) {
            if self.layout.mapping(table.oid).is_none() && self.applies(table) {
                let adopted = self.layout.alter(pipeline, async |editor| {
                    editor.adopt_truncated(table, self.encoding).await
                });
                adopted.await.map_err(|halt| halt.in_table(table))?;
            }
            if let Some(mapping) = self.layout.consistent_mapping(table.oid) {
                let session = pipeline.transaction().await?;
                let cleared = self.layout.delete_own_rows(session, &mapping.target).await;
                cleared.map_err(|halt| halt.in_table(table))?;
            }
        }
        Ok(())
    }
}

impl ApplySink for Mirror<'_> {
    #[inline]
    fn push(&mut self, txn: &Transaction, event: &Event, _: u64, one_by_one: bool) -> Result<bool> {
        self.encoding = txn.database.encoding;
        self.layout.scope.at = position(txn, event);
        self.deferred = match (event.change.row_change(), event.change) {
            (Some(change), _) => {
                (self.push_row(change, one_by_one)).map_err(|halt| in_change(halt, change))?
            }
            (_, Change::Truncate { tables, .. }) => Some(Deferred::Truncate(tables.to_vec())),
            (_, Change::Schema(event)) if self.layout.is_affected_by(event, self.encoding) => {
                Some(Deferred::Schema(event.clone()))
            }
            (_, Change::Fault { table, .. }) if table.is_none_or(|it| self.applies(it)) => {
                require_decoded(&event.change).map(|()| None)?
            }
            _ => None,
        };
        Ok(self.deferred.is_some())
    }

    async fn apply_deferred(&mut self, pipeline: &mut Pipeline<'_>) -> Result<()> {
        match self.deferred.take() {
            Some(Deferred::Row(row)) => {
                let applied = self.apply_row(&row, pipeline).await;
                applied.map_err(|halt| in_change(halt, row.change()))
            }
            Some(Deferred::Truncate(tables)) => self.truncate(&tables, pipeline).await,
            Some(Deferred::Schema(event)) => {
                self.flush(pipeline).await?;
                self.tables.clear();
                let altered = self.layout.alter(pipeline, async |editor| {
                    editor.apply_event(&event, self.encoding).await
                });
                let table = format!("{}.{}", event.schema, event.name);
                altered.await.map_err(|halt| halt.in_table(table))
            }
            Some(Deferred::Refresh(oid)) => {
                self.tables.remove(&oid);
                let mut editor = self.layout.edit(pipeline).await?;
                editor.set_state(oid, TableState::Copying).await
            }
            Some(Deferred::UnknownTable) if self.layout.listed => {
                self.layout.edit(pipeline).await?.relist().await
            }
            Some(Deferred::UnknownTable) | None => Ok(()),
        }
    }

    fn buffered_bytes(&self) -> usize {
        self.batch.size()
    }

    fn take_statements(&mut self, pipeline: &Pipeline) -> Result<BatchStatements> {
        Ok(std::mem::take(&mut self.batch).into_statements(|hash| pipeline.is_in_flight(hash))?)
    }

    async fn maintain(&mut self, feed: &mut Feed<'_>, pipeline: &mut Pipeline<'_>) -> Result<()> {
        if self
            .copier
            .advance(&mut self.layout, feed, pipeline)
            .await?
        {
            self.tables.clear();
        }
        Ok(())
    }

    async fn maintenance_due(&mut self) {
        self.copier.round_ended().await;
    }
}

/// Adds the change to the batch. Returns `false` if it must be applied by itself, after the batch.
#[inline]
fn merge(batch: &mut NetBatch, table: &Rc<MirroredTable>, change: RowChange) -> Result<bool> {
    if table.binding.target.has_triggers {
        (statements(table, change)?.into_iter()).for_each(|it| batch.push_in_order(it));
        return Ok(true);
    }
    let old_is_whole = matches!(change.old, Some(OldRow::Whole(_))) && !table.filtered;
    let (key, mut buffer) = (&table.binding.key, Vec::new());
    let writes = writes(table, change, key.is_empty(), &mut buffer)?;
    Ok(writes.into_iter().all(|(old, new)| {
        let keeps_key =
            (old.zip(new)).is_none_or(|(old, new)| values_at(old, key).eq(values_at(new, key)));
        keeps_key && batch.merge(table, old, new, old_is_whole)
    }))
}

/// Returns the statements that apply the change by itself.
fn statements(table: &MirroredTable, change: RowChange) -> Result<Vec<BoundStatement>> {
    let mut buffer = Vec::new();
    let writes = writes(table, change, false, &mut buffer)?.into_iter();
    writes
        .map(|(old, new)| {
            Ok(table.allow_missing_row(table.binding.statement(old, new)?, new.is_none()))
        })
        .collect()
}

/// Breaks a change into writes. With `replace` or under a filter, an update becomes a delete and an
/// insert if all of its values are known. Under a filter, an insert first deletes its key.
#[inline]
fn writes<'a>(
    table: &MirroredTable,
    change: RowChange<'a>,
    replace: bool,
    buffer: &'a mut Vec<u8>,
) -> Result<Writes<'a>> {
    let RowChange { old, mut new, .. } = with_old_key(change)?;
    let is_whole = |row: Row| row.values().all(|it| it != Value::Unchanged);
    let replace = replace || table.filtered;
    if let (true, Some(OldRow::Whole(before)), Some(row)) = (replace, old, new)
        && !is_whole(row)
    {
        new = Some(Row::write(row.filled_from(before), buffer));
    }
    let key_may_exist = table.filtered && !table.binding.key.is_empty();
    Ok(match old.map(OldRow::row) {
        None if key_may_exist => smallvec![(new, None), (None, new)],
        old if old.is_none() || !replace || !new.is_some_and(is_whole) => smallvec![(old, new)],
        old if key_may_exist => smallvec![(old, None), (new, None), (None, new)],
        old => smallvec![(old, None), (None, new)],
    })
}

/// Adds the change's table and row to a stop.
#[cold]
fn in_change(halt: Halt, change: RowChange) -> Halt {
    match change.old.map(OldRow::row).or(change.new) {
        Some(row) => halt.in_row(change.table, row),
        None => halt.in_table(change.table),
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
