//! One source's mappings, and the transaction in which they and the target are changed.

use std::ops::{Deref, DerefMut};

use rustc_hash::FxHashMap;

use super::unsettled::Unsettled;
use crate::apply::{ApplyError, ApplySession, TargetTable};
use crate::names::QualifiedName;
use crate::targets::PostgresConfig;
use crate::targets::halt::{Halt, Result};
use crate::targets::postgres::mapping::{Sharer, TableMapping, rows_of};
use crate::targets::postgres::pipeline::Pipeline;
use crate::targets::postgres::scope::Scope;
use crate::targets::postgres::state::{PositionRow, StateOwner, StateTables};
use crate::targets::postgres::stored::TableState;
use crate::targets::worker::Worker;
use crate::wal::Oid;

/// If a transaction that changed the mappings fails, they must be loaded again.
#[derive(Clone)]
pub struct MirrorLayout {
    pub config: PostgresConfig,
    pub owner: StateOwner,
    pub scope: Scope,
    pub tables: FxHashMap<Oid, TableMapping>,
    /// Whether every table in scope is known.
    pub listed: bool,
    /// The table that is taking its changes from the log, while the others wait.
    pub resuming: Option<Oid>,
    /// Whether a mapping has changed since this was last cleared.
    pub changed: bool,
    pub(super) overwrite: bool,
    pub has_standby: bool,
    pub(super) unsettled: Unsettled,
}

/// Changes a layout, and the target with it, in the pipeline's open transaction.
pub struct LayoutEditor<'a> {
    layout: &'a mut MirrorLayout,
    pub session: &'a ApplySession,
    /// Whether something was renamed, retyped or moved, which outdates other sources' statements.
    pub(super) outdates_others: bool,
}

/// A stretch of DDL, which must be finished. Its steps are boxed, since their futures are large.
#[must_use]
pub struct Alteration<'a> {
    pub editor: LayoutEditor<'a>,
    generation: &'a mut i64,
}

impl MirrorLayout {
    /// Takes the stored mappings, and brings them in line with the configuration.
    pub async fn open(
        worker: &Worker,
        config: &PostgresConfig,
        start: &PositionRow,
        tables: Vec<TableMapping>,
        pipeline: &mut Pipeline<'_>,
    ) -> Result<Self> {
        let mut layout = Self {
            config: config.clone(),
            owner: StateOwner::of(worker),
            scope: Scope::of(worker, start.position.lsn),
            tables: tables.iter().map(|it| (it.oid, it.clone())).collect(),
            listed: true,
            resuming: None,
            changed: true,
            overwrite: start.overwrite,
            has_standby: worker.source.standby.is_some(),
            unsettled: Unsettled::default(),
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

    /// Returns the mapping of a table that is out of scope or not logged.
    pub fn stale(&self, oid: Oid) -> Option<&TableMapping> {
        self.tables
            .get(&oid)
            .filter(|it| it.state == TableState::Stale)
    }

    /// Returns the mapping of a table whose changes are applied at present.
    pub fn streaming(&self, oid: Oid) -> Option<&TableMapping> {
        let state = match self.resuming {
            None => TableState::Consistent,
            Some(resuming) if resuming == oid => TableState::Resuming,
            Some(_) => return None,
        };
        self.tables.get(&oid).filter(|it| it.state == state)
    }

    /// Whether the tables that the source has are to be found and copied.
    pub fn copies_all(&self) -> bool {
        self.config.copies_all(self.overwrite)
    }

    /// Returns the column that tells this source's rows from others', and its value in them.
    pub fn source_column(&self) -> Option<(&str, &str)> {
        Some((self.config.source_column.as_ref()?, &self.owner.source))
    }

    /// Returns the SQL condition that this source's rows meet.
    pub fn own_rows(&self) -> String {
        rows_of(self.config.source_column.as_deref(), &self.owner.source)
    }

    /// Deletes this source's rows from a table, which the source has not. So it refuses to set off
    /// the action of a foreign key.
    pub async fn delete_own_rows(
        &self,
        session: &ApplySession,
        name: &QualifiedName,
    ) -> Result<()> {
        let table = require_table(session, name).await?;
        let sql = "SELECT conname::text FROM pg_constraint WHERE confrelid = $1 AND conrelid <> $1 AND confdeltype IN ('c', 'n', 'd')";
        if table.has_triggers
            && let Some(key) = session.texts(sql, &[&table.oid]).await?.pop()
            && table.has_row(session, &self.own_rows()).await?
        {
            return Err(Halt::stop(
                format!(
                    "replacing its rows would change another table's, by the foreign key \"{key}\""
                ),
                "let the target's role set session_replication_role, or drop that key, and run waltee target retry",
            ));
        }
        self.truncate(session, &table).await
    }

    pub async fn truncate(&self, session: &ApplySession, table: &TargetTable) -> Result<()> {
        Ok(session
            .script(&format!(
                "DELETE FROM {} WHERE {}",
                table.only(),
                self.own_rows()
            ))
            .await?)
    }

    /// Returns an editor for questions, which needs no transaction.
    pub fn inspect<'a>(&'a mut self, session: &'a ApplySession) -> LayoutEditor<'a> {
        LayoutEditor {
            layout: self,
            session,
            outdates_others: false,
        }
    }

    /// Returns an editor for changes that need no DDL.
    pub async fn edit<'a>(
        &'a mut self,
        pipeline: &'a mut Pipeline<'_>,
    ) -> Result<LayoutEditor<'a>> {
        pipeline.commit_soon = true;
        Ok(self.inspect(pipeline.transaction().await?))
    }

    /// Returns an editor for DDL, under [`Pipeline::lock_schema`].
    pub async fn alter<'a>(&'a mut self, pipeline: &'a mut Pipeline<'_>) -> Result<Alteration<'a>> {
        pipeline.commit_soon = true;
        let (session, generation) = pipeline.lock_schema().await?;
        // No table can be altered while a check of its rows is pending.
        session.script("SET CONSTRAINTS ALL IMMEDIATE").await?;
        let editor = self.inspect(session);
        Ok(Alteration { editor, generation })
    }
}

impl Alteration<'_> {
    pub async fn finish(self) -> Result<()> {
        let session = self.editor.session;
        session.script("SET CONSTRAINTS ALL DEFERRED").await?;
        if self.editor.outdates_others {
            let sql = "UPDATE waltee.format SET generation = generation + 1";
            session.script(sql).await?;
            *self.generation += 1;
        }
        Ok(())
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

    pub(super) async fn save(&mut self, table: &TableMapping) -> Result<()> {
        self.unsettled.note(table);
        let known = self.tables.get(&table.oid);
        if known == Some(table) {
            return Ok(());
        }
        if known.is_none_or(|it| it.target != table.target) {
            (self.tables).retain(|_, it| it.state.is_followed() || it.target != table.target);
        }
        if let Some(stop) = table.stopped().filter(|_| {
            self.mapping(table.oid)
                .is_none_or(|it| it.state != table.state)
        }) {
            tracing::error!("stopped: {stop} (the other tables go on)");
        }
        self.state().save(table).await?;
        self.tables.insert(table.oid, table.clone());
        self.changed = true;
        Ok(())
    }

    /// Saves a mapping of any owner.
    pub(super) async fn save_shared(&mut self, sharer: &Sharer) -> Result<()> {
        if sharer.owner == self.owner {
            return self.save(&sharer.table).await;
        }
        self.outdates_others = true;
        sharer.owner.on(self.session).save(&sharer.table).await
    }

    /// Changes the state of a table that is followed.
    pub async fn set_state(&mut self, oid: Oid, state: TableState) -> Result<()> {
        let Some(mut table) = self.mapping(oid).cloned() else {
            return Ok(());
        };
        (table.state, table.resume_at, table.details.stop) = (state, None, None);
        self.save(&table).await
    }

    /// Has a stopped table go on by a copy, and no longer from the log.
    pub async fn release_log(&mut self, oid: Oid) -> Result<()> {
        let Some(mut table) = self.mapping(oid).cloned() else {
            return Ok(());
        };
        match table.state {
            TableState::Stopped => table.resume_at = None,
            _ => table.await_copy(),
        }
        self.save(&table).await
    }

    /// Saves a table under its present names, by which other settings may apply to it.
    pub async fn rescope(
        &mut self,
        mut table: TableMapping,
        lineage: Vec<QualifiedName>,
    ) -> Result<()> {
        let filter = self.scope.row_settings(table.oid, &lineage);
        if !self.scope.selects(table.oid, &lineage) {
            (table.state, table.resume_at) = (TableState::Stale, None);
            self.relist().await?;
        } else if filter != table.filter && self.config.copy {
            table.await_copy();
        }
        (table.lineage, table.filter) = (lineage, filter);
        self.save(&table).await
    }

    pub(super) fn is_own(&self, sharer: &Sharer, oid: Oid) -> bool {
        sharer.owner == self.owner && sharer.table.oid == oid
    }

    pub(super) async fn describe(&self, name: &QualifiedName) -> Result<Option<TargetTable>> {
        Ok(TargetTable::describe(self.session, name).await?)
    }

    pub(super) async fn run(&self, sql: &str) -> Result<()> {
        Ok(self.session.script(sql).await?)
    }

    /// Runs statements that the target may refuse, and returns whether it took them.
    pub(super) async fn attempt(&self, sql: &str) -> Result<bool> {
        let (taken, end) = match self
            .session
            .script(&format!("SAVEPOINT attempt; {sql}"))
            .await
        {
            Err(ApplyError::Rejected(refusal)) => {
                tracing::debug!("the target refuses {sql}: {refusal}");
                (false, "ROLLBACK TO attempt; RELEASE attempt")
            }
            outcome => outcome.map(|()| (true, "RELEASE attempt"))?,
        };
        self.run(end).await.map(|()| taken)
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
