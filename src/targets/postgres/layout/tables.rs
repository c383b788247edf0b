//! Which of a source's tables are followed, and into which tables at the target.

use std::ops::{Deref, DerefMut};

use rustc_hash::FxHashMap;

use crate::apply::{ApplySession, TargetTable, list, literal, qualified, quote};
use crate::targets::PostgresConfig;
use crate::targets::halt::{Halt, Result};
use crate::targets::postgres::pipeline::Pipeline;
use crate::targets::postgres::scope::{Scope, ScopedTable};
use crate::targets::postgres::state::{
    PositionRow, QualifiedName, StateOwner, StateTables, TableMapping,
};
use crate::targets::postgres::stored::TableState;
use crate::targets::worker::Worker;
use crate::wal::Oid;

/// One source's mappings. If a transaction that changed them fails, they must be loaded again.
#[derive(Clone)]
pub struct MirrorLayout {
    pub config: PostgresConfig,
    pub owner: StateOwner,
    pub scope: Scope,
    pub tables: FxHashMap<Oid, TableMapping>,
    /// Whether every table in scope is known.
    pub listed: bool,
    overwrite: bool,
}

/// Changes a layout, and the target with it, in the pipeline's open transaction.
pub struct LayoutEditor<'a> {
    layout: &'a mut MirrorLayout,
    pub session: &'a ApplySession,
    /// Whether something was renamed or retyped, which outdates the other sources' statements.
    pub(super) outdates_others: bool,
}

/// How a table comes to be followed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Arrival {
    /// It is new at the source, and empty.
    Created,
    /// Its rows are about to be replaced by a copy.
    Copied,
    /// Under `copy = false`: the target is taken to have its rows.
    Adopted,
}

impl MirrorLayout {
    /// Loads the mappings, and brings them in line with the configuration.
    pub async fn load(
        worker: &Worker,
        config: &PostgresConfig,
        start: PositionRow,
        pipeline: &mut Pipeline<'_>,
    ) -> Result<Self> {
        let owner = StateOwner::of(worker);
        let tables = owner.on(pipeline.transaction().await?).mappings().await?;
        let mut layout = Self {
            config: config.clone(),
            owner,
            scope: Scope::of(worker, start.position.lsn),
            tables: tables.iter().map(|it| (it.oid, it.clone())).collect(),
            listed: true,
            overwrite: start.overwrite,
        };
        let mut editor = layout.edit(pipeline).await?;
        if start.listed != Some(editor.scope.table_settings()) {
            editor.relist().await?;
        }
        for table in tables.into_iter().filter(|it| it.state.is_followed()) {
            let lineage = table.lineage.clone();
            editor.rescope(table, lineage).await?;
        }
        Ok(layout)
    }

    pub fn mapping(&self, oid: Oid) -> Option<&TableMapping> {
        self.tables.get(&oid).filter(|it| it.state.is_followed())
    }

    pub fn consistent_mapping(&self, oid: Oid) -> Option<&TableMapping> {
        (self.tables.get(&oid)).filter(|it| it.state == TableState::Consistent)
    }

    /// Whether the tables that the source has are to be found and copied.
    pub fn copies_all(&self) -> bool {
        self.config.copy || self.overwrite
    }

    /// Returns the column that tells this source's rows from others', and its value in them.
    pub fn source_column(&self) -> Option<(&str, &str)> {
        Some((self.config.source_column.as_ref()?, &self.owner.source))
    }

    /// Returns the SQL condition that this source's rows meet.
    pub(super) fn own_rows(&self) -> String {
        let condition = |(column, value)| format!("{} = {}", quote(column), literal(value));
        self.source_column().map_or("true".to_owned(), condition)
    }

    pub async fn delete_own_rows(
        &self,
        session: &ApplySession,
        name: &QualifiedName,
    ) -> Result<()> {
        let table = require_table(session, name).await?.only();
        let sql = format!("DELETE FROM {table} WHERE {}", self.own_rows());
        Ok(session.script(&sql).await?)
    }

    /// Returns an editor for changes that need no DDL.
    pub async fn edit<'a>(
        &'a mut self,
        pipeline: &'a mut Pipeline<'_>,
    ) -> Result<LayoutEditor<'a>> {
        pipeline.commit_soon = true;
        Ok(LayoutEditor {
            layout: self,
            session: pipeline.transaction().await?,
            outdates_others: false,
        })
    }

    /// Runs `ddl` under the lock by which sources take turns at DDL. It is held until the commit.
    pub async fn alter(
        &mut self,
        pipeline: &mut Pipeline<'_>,
        ddl: impl AsyncFnOnce(&mut LayoutEditor) -> Result<()>,
    ) -> Result<()> {
        let generation = pipeline.generation;
        let mut editor = self.edit(pipeline).await?;
        let lock = "SELECT FROM waltee.format WHERE generation = $1 FOR UPDATE";
        if editor.session.execute(lock, &[&generation]).await? == 0 {
            return Err(Halt::Retry);
        }
        ddl(&mut editor).await?;
        if editor.outdates_others {
            let sql = "UPDATE waltee.format SET generation = generation + 1";
            editor.session.script(sql).await?;
            pipeline.generation += 1;
        }
        Ok(())
    }

    /// Whether a table of this source is followed into the target's table `name`.
    pub(super) fn is_taken(&self, name: &QualifiedName) -> bool {
        (self.tables.values()).any(|it| it.state.is_followed() && it.target == *name)
    }
}

impl LayoutEditor<'_> {
    pub(super) fn state(&self) -> StateTables<'_> {
        self.owner.on(self.session)
    }

    /// Has the source's tables listed again, to find those that have come into scope.
    pub async fn relist(&mut self) -> Result<()> {
        self.listed = !self.copies_all();
        self.state().set_listed(None).await
    }

    pub async fn mark_listed(&mut self) -> Result<()> {
        (self.listed, self.overwrite) = (true, false);
        let settings = self.scope.table_settings();
        self.state().set_listed(Some(&settings)).await
    }

    pub(super) async fn save(&mut self, table: TableMapping) -> Result<()> {
        if self.tables.get(&table.oid) != Some(&table) {
            self.state().save(&table).await?;
            (self.tables).retain(|_, it| it.state.is_followed() || it.target != table.target);
            self.tables.insert(table.oid, table);
        }
        Ok(())
    }

    /// Changes the state of a table that is followed.
    pub async fn set_state(&mut self, oid: Oid, state: TableState) -> Result<()> {
        match self.mapping(oid).cloned() {
            Some(table) => self.save(TableMapping { state, ..table }).await,
            None => Ok(()),
        }
    }

    /// Saves a table under its present names, by which other settings may apply to it.
    pub async fn rescope(
        &mut self,
        mut table: TableMapping,
        lineage: Vec<QualifiedName>,
    ) -> Result<()> {
        let filter = self.scope.row_settings(table.oid, &lineage);
        if !self.scope.selects(table.oid, &lineage) {
            table.state = TableState::Stale;
            self.relist().await?;
        } else if filter != table.filter && self.config.copy {
            table.state = TableState::Copying;
        }
        (table.lineage, table.filter) = (lineage, filter);
        self.save(table).await
    }

    /// Makes sure that the target has a table that can take this one's rows, and follows it.
    pub async fn follow_table(&mut self, definition: &ScopedTable, arrival: Arrival) -> Result<()> {
        let name = &definition.lineage[0];
        let stale = |it: &&TableMapping| it.state == TableState::Stale && it.lineage[0] == *name;
        let former = (self.mapping(definition.oid)).or_else(|| self.tables.values().find(stale));
        let former = former.filter(|_| arrival != Arrival::Created).cloned();
        let mut table = TableMapping {
            oid: definition.oid,
            state: match arrival {
                Arrival::Copied => TableState::Copying,
                _ => TableState::Consistent,
            },
            lineage: definition.lineage.clone(),
            target: match &former {
                Some(former) => former.target.clone(),
                None => self.choose_table(name, arrival).await?,
            },
            columns: former.map(|it| it.columns).unwrap_or_default(),
            key: definition.key.clone(),
            filter: self.scope.row_settings(definition.oid, &definition.lineage),
        };
        self.prepare_table(&mut table, definition, arrival).await?;
        self.save(table).await
    }

    /// Creates or extends the target's table, and completes the mapping of its columns.
    pub(super) async fn prepare_table(
        &mut self,
        table: &mut TableMapping,
        definition: &ScopedTable,
        arrival: Arrival,
    ) -> Result<()> {
        self.check_sharing(&table.target).await?;
        let Some(mut target) = TargetTable::describe(self.session, &table.target).await? else {
            self.create_table(table, definition).await?;
            return self.update_indexes(table).await;
        };
        if arrival != Arrival::Adopted {
            self.check_replaceable(&target, &table.target).await?;
        }
        let is_new = arrival == Arrival::Created;
        if is_new {
            self.delete_own_rows(self.session, &table.target).await?;
        }
        (table.columns).retain(|name, _| definition.columns.iter().any(|it| it.name == *name));
        for column in &definition.columns {
            self.fit_column(table, &mut target, column, !is_new).await?;
        }
        self.update_indexes(table).await
    }

    pub(super) async fn check_sharing(&self, name: &QualifiedName) -> Result<()> {
        let has_source_column = self.source_column().is_some();
        self.state().check_sharing(name, has_source_column).await
    }

    /// Returns the target's name for a table: its own, unless another source has renamed it.
    pub(super) async fn choose_table(
        &self,
        name: &QualifiedName,
        arrival: Arrival,
    ) -> Result<QualifiedName> {
        let exists = TargetTable::describe(self.session, name).await?.is_some();
        if arrival != Arrival::Created
            && (!exists || self.is_taken(name))
            && let Some(renamed) = self.state().target_name_of(name).await?
            && !self.is_taken(&renamed)
        {
            return Ok(renamed);
        }
        match self.is_taken(name) {
            false => Ok(name.clone()),
            true => Err(Halt::stop(
                "the target's table of that name holds another table of this source, since another source renamed that",
                "give this source the same migration, then run waltee target recopy",
            )),
        }
    }

    async fn create_table(&self, table: &mut TableMapping, definition: &ScopedTable) -> Result<()> {
        let source =
            (self.source_column()).map(|(name, _)| format!("{} text NOT NULL", quote(name)));
        let mut columns = Vec::from_iter(source);
        table.columns.clear();
        for column in &definition.columns {
            self.check_column_name(&column.name)?;
            let kind = self.type_for(column).await?.unwrap_or("text");
            columns.push(format!("{} {kind}", quote(&column.name)));
            (table.columns).insert(column.name.clone(), column.name.clone());
        }
        let ((schema, name), columns) = (&table.target, list(columns));
        self.session.create_schema(schema).await?;
        let sql = format!("CREATE TABLE {} ({columns})", qualified(schema, name));
        Ok(self.session.script(&sql).await?)
    }

    /// Rows that waltee did not write are replaced only when an operator says so.
    async fn check_replaceable(&self, table: &TargetTable, name: &QualifiedName) -> Result<()> {
        if let Some((column, _)) = self.source_column() {
            table.require(column)?;
        }
        let (only, own) = (table.only(), self.own_rows());
        let any_row = format!("SELECT FROM {only} WHERE {own} LIMIT 1");
        if self.overwrite
            || self.tables.values().any(|it| it.target == *name)
            || self.session.execute(&any_row, &[]).await? == 0
        {
            return Ok(());
        }
        Err(Halt::stop(
            format!("table {table} at the target has rows that this target did not write"),
            "remove them and run waltee target retry, or have them replaced with waltee target recopy",
        ))
    }
}

impl Deref for LayoutEditor<'_> {
    type Target = MirrorLayout;

    fn deref(&self) -> &MirrorLayout {
        self.layout
    }
}

impl DerefMut for LayoutEditor<'_> {
    fn deref_mut(&mut self) -> &mut MirrorLayout {
        self.layout
    }
}

/// Describes a table that the target must have.
pub async fn require_table(session: &ApplySession, name: &QualifiedName) -> Result<TargetTable> {
    TargetTable::describe(session, name).await?.ok_or_else(|| {
        Halt::stop(
            format!("the target no longer has the table {}.{}", name.0, name.1),
            "restore it and run waltee target retry, or have it made again with waltee target recopy --table",
        )
    })
}
