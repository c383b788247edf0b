//! `mode = "mirror"`: the target keeps a copy of each table.

use std::rc::Rc;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use smallvec::{SmallVec, smallvec};

use super::PostgresConfig;
use super::apply::Sink;
use super::batch::{Batch, fill, store, stored};
use super::copy::Copier;
use super::layout::{Arrival, Layout, relation};
use super::ledger::{Opening, TableState};
use super::pipeline::{Pipeline, Work};
use crate::apply::{Binding, MISSING_ROW, Statement, pick};
use crate::change::{
    Change, Event, OldRow, Row, SchemaEvent, Table, TableKind, Transaction, Value,
};
use crate::datum::Encoding;
use crate::targets::feed::check;
use crate::targets::filter::lineage;
use crate::targets::{Feed, Halt, Worker};
use crate::wal::Oid;

pub struct Mirror<'a> {
    layout: Layout<'a>,
    copier: Copier<'a>,
    /// With no route, a table's changes are passed over: a copy will bring them.
    routes: FxHashMap<Oid, (Arc<Table>, Option<Route>)>,
    batch: Batch,
    kept: Option<Kept>,
}

#[derive(Clone)]
struct Route {
    binding: Rc<Binding>,
    /// The filter holds back some of the table's changes, so a row may or may not be there.
    lenient: bool,
}

/// An event that takes a word with the target.
enum Kept {
    Row(KeptRow),
    Truncate(Vec<Arc<Table>>, Encoding),
    Schema(SchemaEvent, Encoding),
    /// A change that names no row, to a table that cannot be given a replica identity.
    Refresh(Oid),
    /// A table is in scope that is not known.
    Stranger,
}

struct KeptRow {
    table: Arc<Table>,
    encoding: Encoding,
    /// As [`Edit`] has them, with whether the old row is whole.
    old: Option<(Vec<u8>, bool)>,
    new: Option<Vec<u8>>,
    insert: bool,
    careful: bool,
}

/// A change to a row.
#[derive(Clone, Copy)]
struct Edit<'a> {
    old: Option<OldRow<'a>>,
    new: Option<Row<'a>>,
    insert: bool,
}

/// What is done for an edit, each as [`Binding::statement`] takes it.
type Steps<'a> = SmallVec<[(Option<Row<'a>>, Option<Row<'a>>); 3]>;

impl<'a> Mirror<'a> {
    pub async fn open(
        worker: &'a Worker,
        config: &'a PostgresConfig,
        opening: Opening,
        pipeline: &mut Pipeline<'_>,
    ) -> Result<Self, Halt> {
        let session = pipeline.transaction().await?;
        Ok(Self {
            layout: Layout::load(worker, config, opening, session).await?,
            copier: Copier::new(worker),
            routes: FxHashMap::default(),
            batch: Batch::default(),
            kept: None,
        })
    }

    /// Whether the table's changes are applied, as opposed to left to a copy.
    fn applies(&self, table: &Table, encoding: Encoding) -> bool {
        match self.layout.followed(table.oid) {
            Some(known) => known.state == TableState::Consistent,
            None => {
                !self.layout.copies_all() && self.layout.scope.selects(&lineage(table, encoding))
            }
        }
    }

    #[inline]
    fn take_row(
        &mut self,
        change: &Change,
        (table, encoding): (&Arc<Table>, Encoding),
        edit: Edit,
        careful: bool,
    ) -> Result<Option<Kept>, Halt> {
        if table.kind == TableKind::MaterializedView
            && !edit.insert
            && edit.old.is_none()
            && self.layout.is_consistent(table.oid)
        {
            return Ok(Some(Kept::Refresh(table.oid)));
        }
        let cached = (self.routes.get_mut(&table.oid)).and_then(|(known, route)| {
            if !Arc::ptr_eq(known, table) {
                *known = Arc::clone((known == table).then_some(table)?);
            }
            Some(&*route)
        });
        if let Some(route) = cached {
            let Some(route) = route else {
                return Ok(None);
            };
            check(change)?;
            if !careful && route.gather(&mut self.batch, edit)? {
                return Ok(None);
            }
        } else if self.applies(table, encoding) {
            self.routes.remove(&table.oid);
            check(change)?;
        } else {
            self.routes.insert(table.oid, (table.clone(), None));
            let stranger = self.layout.followed(table.oid).is_none()
                && self.layout.scope.selects(&lineage(table, encoding));
            return Ok(stranger.then_some(Kept::Stranger));
        }
        let bytes = |row| {
            let mut bytes = Vec::new();
            store(&mut bytes, row);
            bytes
        };
        Ok(Some(Kept::Row(KeptRow {
            table: table.clone(),
            encoding,
            old: (edit.old).map(|old| (bytes(old.row()), matches!(old, OldRow::Whole(_)))),
            new: edit.new.map(bytes),
            insert: edit.insert,
            careful,
        })))
    }

    /// Gives `true` if it took the lock on the layout.
    async fn settle_row(
        &mut self,
        kept: &KeptRow,
        pipeline: &mut Pipeline<'_>,
    ) -> Result<bool, Halt> {
        let (table, edit) = (&kept.table, kept.edit());
        let mut locked = false;
        if !self.routes.contains_key(&table.oid) {
            let route = self
                .route(table, kept.encoding, pipeline, &mut locked)
                .await?;
            self.routes.insert(table.oid, (table.clone(), route));
        }
        let Some((_, Some(route))) = self.routes.get(&table.oid).cloned() else {
            return Ok(locked);
        };
        if kept.careful || !route.gather(&mut self.batch, edit)? {
            let mut work = self.drain(pipeline)?;
            work.late.extend(route.statements(edit)?);
            let performed = pipeline.perform(work).await;
            performed.map_err(|halt| route.explain(halt))?;
        }
        Ok(locked)
    }

    async fn route(
        &mut self,
        table: &Arc<Table>,
        encoding: Encoding,
        pipeline: &mut Pipeline<'_>,
        locked: &mut bool,
    ) -> Result<Option<Route>, Halt> {
        let definition = self.layout.scope.define(table, encoding);
        let known = self.layout.followed(table.oid).cloned();
        let complete = (known.as_ref()).is_some_and(|it| {
            // One that was adopted at a schema event has only the key that the target had.
            let keyed =
                self.layout.config.copy || definition.key.iter().all(|name| it.key.contains(name));
            keyed && (definition.fields.iter()).all(|field| it.columns.contains_key(&field.name))
        });
        if !complete
            || known
                .as_ref()
                .is_some_and(|it| it.lineage != definition.lineage)
        {
            self.flush(pipeline).await?;
            let (session, layout) = (Layout::lock(pipeline).await?, &mut self.layout);
            match known {
                Some(known) if complete => {
                    layout
                        .rescope(session, known, definition.lineage.clone())
                        .await?
                }
                // A column has come into scope, and the rows that are there lack it.
                Some(_) if layout.config.copy => {
                    layout
                        .set_state(session, table.oid, TableState::Copying)
                        .await?;
                }
                _ => {
                    layout
                        .receive(session, &definition, Arrival::Adopted)
                        .await?
                }
            }
            layout.close(pipeline).await?;
            *locked = true;
        }
        let layout = &self.layout;
        let Some(known) = layout
            .followed(table.oid)
            .filter(|it| layout.is_consistent(it.oid))
        else {
            return Ok(None);
        };
        let there = relation(pipeline.session().await?, &known.place).await?;
        let name_there = |name: String| known.columns.get(&name).cloned().unwrap_or(name);
        let binding = Binding::new(table.clone(), encoding, there, layout.tag(), name_there)?;
        Ok(Some(Route {
            binding: Rc::new(binding),
            lenient: layout.scope.filter.thins(&known.lineage),
        }))
    }

    async fn flush(&mut self, pipeline: &mut Pipeline<'_>) -> Result<(), Halt> {
        let work = self.drain(pipeline)?;
        pipeline.perform(work).await
    }
}

impl Sink for Mirror<'_> {
    #[inline]
    fn take(
        &mut self,
        txn: &Transaction,
        event: &Event,
        _: u64,
        careful: bool,
    ) -> Result<bool, Halt> {
        let (change, encoding) = (&event.change, txn.database.encoding);
        let mut row = |table: &Arc<Table>, old, new, insert| {
            let edit = Edit { old, new, insert };
            (self.take_row(change, (table, encoding), edit, careful))
                .map_err(|halt| edit.blame(halt, table))
        };
        self.kept = match *change {
            Change::Insert { table, new } => row(table, None, Some(new), true)?,
            Change::Update { table, old, new } => row(table, old, Some(new), false)?,
            Change::Delete { table, old } => row(table, old, None, false)?,
            Change::Truncate { tables, .. } => Some(Kept::Truncate(tables.to_vec(), encoding)),
            Change::Schema(event) if self.layout.minds(event, encoding) => {
                Some(Kept::Schema(event.clone(), encoding))
            }
            Change::Fault { table, .. } if table.is_none_or(|it| self.applies(it, encoding)) => {
                check(change).map(|()| None)?
            }
            _ => None,
        };
        Ok(self.kept.is_some())
    }

    async fn settle(&mut self, pipeline: &mut Pipeline<'_>) -> Result<bool, Halt> {
        match self.kept.take() {
            None => Ok(false),
            Some(Kept::Row(kept)) => {
                let settled = self.settle_row(&kept, pipeline).await;
                settled.map_err(|halt| kept.edit().blame(halt, &kept.table))
            }
            Some(Kept::Truncate(tables, encoding)) => {
                self.flush(pipeline).await?;
                let mut locked = false;
                for table in tables.iter().filter(|it| it.kind != TableKind::Partitioned) {
                    if self.layout.followed(table.oid).is_none() && self.applies(table, encoding) {
                        let session = Layout::lock(pipeline).await?;
                        let adopted = self.layout.adopt_truncated(session, table, encoding).await;
                        adopted.map_err(|halt| halt.in_table(table))?;
                        self.layout.close(pipeline).await?;
                        locked = true;
                    }
                }
                let (session, layout) = (pipeline.transaction().await?, &self.layout);
                let known = tables.iter().filter_map(|it| layout.followed(it.oid));
                for table in known.filter(|it| layout.is_consistent(it.oid)) {
                    let (schema, name) = &table.lineage[0];
                    let cleared = layout.clear(session, &table.place).await;
                    cleared.map_err(|halt| halt.in_table(format!("{schema}.{name}")))?;
                }
                Ok(locked)
            }
            Some(Kept::Schema(event, encoding)) => {
                self.flush(pipeline).await?;
                self.routes.clear();
                let session = Layout::lock(pipeline).await?;
                let followed = self.layout.follow(session, &event, encoding).await;
                followed
                    .map_err(|halt| halt.in_table(format!("{}.{}", event.schema, event.name)))?;
                self.layout.close(pipeline).await.map(|()| true)
            }
            Some(Kept::Refresh(oid)) => {
                self.routes.remove(&oid);
                let session = pipeline.transaction().await?;
                let marked = self.layout.set_state(session, oid, TableState::Copying);
                marked.await.map(|()| true)
            }
            Some(Kept::Stranger) if !self.layout.listed => Ok(false),
            Some(Kept::Stranger) => {
                let session = pipeline.transaction().await?;
                self.layout.relist(session).await.map(|()| true)
            }
        }
    }

    fn size(&self) -> usize {
        self.batch.size()
    }

    fn drain(&mut self, pipeline: &Pipeline) -> Result<Work, Halt> {
        self.batch.drain(|token| pipeline.touches(token))
    }

    async fn tend(&mut self, feed: &mut Feed<'_>, pipeline: &mut Pipeline<'_>) -> Result<(), Halt> {
        if self.copier.tend(&mut self.layout, feed, pipeline).await? {
            self.routes.clear();
        }
        Ok(())
    }

    async fn stirred(&mut self) {
        self.copier.stirred().await;
    }
}

impl Route {
    /// Gives `false` if the edit must be made by itself, after the batch.
    #[inline]
    fn gather(&self, batch: &mut Batch, edit: Edit) -> Result<bool, Halt> {
        let binding = &self.binding;
        if binding.relation.watched {
            self.statements(edit)?
                .into_iter()
                .for_each(|it| batch.push(it));
            return Ok(true);
        }
        let whole = matches!(edit.old, Some(OldRow::Whole(_))) && !self.lenient;
        let mut filled = Vec::new();
        let steps = self.steps(edit, binding.key.is_empty(), &mut filled)?;
        Ok(steps.into_iter().all(|(old, new)| {
            let stays = old
                .zip(new)
                .is_none_or(|(old, new)| pick(old, &binding.key).eq(pick(new, &binding.key)));
            stays && batch.add((binding, self.lenient), old, new, whole)
        }))
    }

    /// Under a filter, a row is missed only by an update that has too few values to insert it.
    fn explain(&self, mut halt: Halt) -> Halt {
        if let Halt::Stopped(stop) = &mut halt
            && self.lenient
            && stop.cause == MISSING_ROW
        {
            stop.cause += ", and the update that the filter lets through lacks an unchanged out-of-line value";
            stop.remedy = format!(
                "give the table REPLICA IDENTITY FULL, then run waltee target recopy --table {}",
                self.binding.table
            );
        }
        halt
    }

    fn statements(&self, edit: Edit) -> Result<Vec<Statement>, Halt> {
        let statement = |(old, new): (_, Option<Row>)| {
            let mut statement = self.binding.statement(old, new)?;
            statement.rows.take_if(|_| self.lenient && new.is_none());
            Ok(statement)
        };
        let mut filled = Vec::new();
        self.steps(edit, false, &mut filled)?
            .into_iter()
            .map(statement)
            .collect()
    }

    /// With `replace`, an update becomes a delete and an insert wherever it can.
    #[inline]
    fn steps<'a>(
        &self,
        edit: Edit<'a>,
        replace: bool,
        filled: &'a mut Vec<u8>,
    ) -> Result<Steps<'a>, Halt> {
        let (binding, mut new) = (&*self.binding, edit.new);
        let may_be_there = self.lenient && !binding.key.is_empty();
        if edit.insert {
            return Ok(match may_be_there {
                true => smallvec![(new, None), (None, new)],
                false => smallvec![(None, new)],
            });
        }
        let old = Some(binding.sought(edit.old, new)?);
        if !(replace || self.lenient) || new.is_none() {
            return Ok(smallvec![(old, new)]);
        }
        let is_whole = |row: Row| row.values().all(|it| it != Value::Unchanged);
        if let (Some(OldRow::Whole(before)), Some(row)) =
            (edit.old, new.filter(|&it| !is_whole(it)))
        {
            let width = binding.table.columns.len();
            *filled = fill(row, before, width);
            new = Some(stored(filled, &(0..filled.len()), width));
        }
        Ok(match new.is_some_and(is_whole) {
            false => smallvec![(old, new)],
            true if may_be_there => smallvec![(old, None), (new, None), (None, new)],
            true => smallvec![(old, None), (None, new)],
        })
    }
}

impl KeptRow {
    fn edit<'a>(&'a self) -> Edit<'a> {
        let row = |bytes: &'a [u8]| stored(bytes, &(0..bytes.len()), self.table.columns.len());
        Edit {
            old: self.old.as_ref().map(|(bytes, whole)| match whole {
                true => OldRow::Whole(row(bytes)),
                false => OldRow::Key(row(bytes)),
            }),
            new: self.new.as_deref().map(row),
            insert: self.insert,
        }
    }
}

impl Edit<'_> {
    #[cold]
    fn blame(self, halt: Halt, table: &Table) -> Halt {
        match self.old.map(OldRow::row).or(self.new) {
            Some(row) => halt.in_row(table, row),
            None => halt.in_table(table),
        }
    }
}
