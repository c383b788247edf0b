//! The tables at the target, and how they follow a source's schema.
//!
//! Sources share a table and migrate on different days. So each has its own [`Mapping`] from its
//! names to the target's. The first source to rename something renames it at the target, and the
//! others' mappings then lead from their old name to the new one.

mod adoption;
mod columns;
mod events;
mod keys;

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::PostgresConfig;
use super::ledger::{Ledger, Mapping, Opening, TableState};
use super::pipeline::Pipeline;
use super::scope::{Definition, Scope};
use crate::apply::{Relation, Session, list, literal, qualified, quote};
use crate::targets::{Halt, Worker};
use crate::wal::Oid;

type Place = (String, String);

/// One source's tables. If a transaction that changed them fails, this is of no more use.
pub struct Layout<'a> {
    pub config: &'a PostgresConfig,
    pub ledger: Ledger,
    pub scope: Scope,
    pub tables: FxHashMap<Oid, Mapping>,
    /// Whether every table in scope is known.
    pub listed: bool,
    overwrite: bool,
    /// Something was done that other sources must hear of before they write again.
    unsettling: bool,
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

impl<'a> Layout<'a> {
    /// Loads the mappings, and brings them in line with the configuration.
    pub async fn load(
        worker: &Worker,
        config: &'a PostgresConfig,
        opening: Opening,
        session: &Session,
    ) -> Result<Self, Halt> {
        let (ledger, scope) = (Ledger::of(worker), Scope::of(worker));
        let tables = ledger.mappings(session).await?;
        let mut layout = Self {
            config,
            listed: true,
            overwrite: opening.overwrite,
            unsettling: false,
            tables: tables.iter().map(|it| (it.oid, it.clone())).collect(),
            ledger,
            scope,
        };
        if opening.listed != Some(layout.scope.choice_of_tables()) {
            layout.relist(session).await?;
        }
        for table in tables.into_iter().filter(|it| it.state.is_followed()) {
            let lineage = table.lineage.clone();
            layout.rescope(session, table, lineage).await?;
        }
        Ok(layout)
    }

    pub fn followed(&self, oid: Oid) -> Option<&Mapping> {
        self.tables.get(&oid).filter(|it| it.state.is_followed())
    }

    pub fn is_consistent(&self, oid: Oid) -> bool {
        (self.tables.get(&oid)).is_some_and(|it| it.state == TableState::Consistent)
    }

    /// Whether tables that the source has are to be found and copied.
    pub fn copies_all(&self) -> bool {
        self.config.copy || self.overwrite
    }

    /// The column that tells this source's rows from others', and its value in them.
    pub fn tag(&self) -> Option<(&str, &str)> {
        Some((self.config.source_column.as_ref()?, &self.ledger.source))
    }

    /// A session for DDL, which sources take turns at. [`Self::close`] must follow.
    pub async fn lock<'p>(pipeline: &'p mut Pipeline<'_>) -> Result<&'p Session, Halt> {
        let expected = pipeline.generation;
        let session = pipeline.transaction().await?;
        let found = session.query("SELECT generation FROM waltee.format FOR UPDATE", &[]);
        match found.await?.first().map(|row| row.get::<_, i64>(0)) {
            Some(generation) if generation == expected => Ok(session),
            _ => Err(Halt::Again),
        }
    }

    pub async fn close(&mut self, pipeline: &mut Pipeline<'_>) -> Result<(), Halt> {
        if std::mem::take(&mut self.unsettling) {
            let sql = "UPDATE waltee.format SET generation = generation + 1";
            pipeline.transaction().await?.script(sql).await?;
            pipeline.generation += 1;
        }
        Ok(())
    }

    /// Has the source's tables looked through again.
    pub async fn relist(&mut self, session: &Session) -> Result<(), Halt> {
        self.listed = !self.copies_all();
        self.ledger.set_listed(session, None).await
    }

    pub async fn mark_listed(&mut self, session: &Session) -> Result<(), Halt> {
        (self.listed, self.overwrite) = (true, false);
        let choice = self.scope.choice_of_tables();
        self.ledger.set_listed(session, Some(&choice)).await
    }

    pub async fn save(&mut self, session: &Session, table: Mapping) -> Result<(), Halt> {
        if self.tables.get(&table.oid) != Some(&table) {
            self.ledger.save(session, &table).await?;
            (self.tables).retain(|_, it| it.state.is_followed() || it.place != table.place);
            self.tables.insert(table.oid, table);
        }
        Ok(())
    }

    pub async fn set_state(
        &mut self,
        session: &Session,
        oid: Oid,
        state: TableState,
    ) -> Result<(), Halt> {
        match self.tables.get(&oid).cloned() {
            Some(table) => self.save(session, Mapping { state, ..table }).await,
            None => Ok(()),
        }
    }

    /// Saves a table under its present names, by which it may be in scope differently.
    pub async fn rescope(
        &mut self,
        session: &Session,
        mut table: Mapping,
        lineage: Vec<Place>,
    ) -> Result<(), Halt> {
        let filter = self.scope.choice_within(&lineage);
        if !self.scope.selects(&lineage) {
            table.state = TableState::Stale;
            self.relist(session).await?;
        } else if filter != table.filter && self.config.copy {
            table.state = TableState::Copying;
        }
        (table.lineage, table.filter) = (lineage, filter);
        self.save(session, table).await
    }

    /// Sees to it that the target has a table that can take this one's rows, and follows it.
    pub async fn receive(
        &mut self,
        session: &Session,
        definition: &Definition,
        arrival: Arrival,
    ) -> Result<(), Halt> {
        let name = &definition.lineage[0];
        let stale = |it: &&Mapping| it.state == TableState::Stale && it.lineage[0] == *name;
        let former = self
            .followed(definition.oid)
            .or_else(|| self.tables.values().find(stale));
        let former = former.filter(|_| arrival != Arrival::Created).cloned();
        let place = match &former {
            Some(former) => former.place.clone(),
            None => self.choose_place(session, name, arrival).await?,
        };
        let mut table = Mapping {
            oid: definition.oid,
            state: match arrival {
                Arrival::Copied => TableState::Copying,
                _ => TableState::Consistent,
            },
            lineage: definition.lineage.clone(),
            place,
            columns: former.map(|it| it.columns).unwrap_or_default(),
            key: definition.key.clone(),
            filter: self.scope.choice_within(&definition.lineage),
        };
        self.furnish(session, &mut table, definition, arrival)
            .await?;
        self.save(session, table).await
    }

    /// Creates or extends the table at `table.place`, and completes the mapping of its columns.
    async fn furnish(
        &mut self,
        session: &Session,
        table: &mut Mapping,
        definition: &Definition,
        arrival: Arrival,
    ) -> Result<(), Halt> {
        self.check_rivals(session, &table.place).await?;
        let (schema, name) = &table.place;
        match Relation::describe(session, schema, name).await? {
            None => self.create(session, table, definition).await?,
            Some(relation) => {
                if arrival != Arrival::Adopted {
                    self.check_ownership(session, &relation, &table.place)
                        .await?;
                }
                if arrival == Arrival::Created {
                    self.clear(session, &table.place).await?;
                }
                let fields = &definition.fields;
                (table.columns).retain(|name, _| fields.iter().any(|it| it.name == *name));
                let mut relation = relation;
                for field in fields {
                    let aliases = arrival != Arrival::Created;
                    self.fit(session, table, &mut relation, field, aliases)
                        .await?;
                }
            }
        }
        self.settle_key(session, table).await
    }

    /// Removes this source's rows.
    pub async fn clear(&self, session: &Session, place: &Place) -> Result<(), Halt> {
        let table = relation(session, place).await?.only();
        let sql = format!("DELETE FROM {table} WHERE {}", self.own_rows());
        session.script(&sql).await
    }

    fn own_rows(&self) -> String {
        let condition = |(column, value)| format!("{} = {}", quote(column), literal(value));
        self.tag().map_or("true".to_owned(), condition)
    }

    /// Whether another table of this source is followed into `place`.
    fn is_taken(&self, place: &Place) -> bool {
        (self.tables.values()).any(|it| it.state.is_followed() && it.place == *place)
    }

    async fn choose_place(
        &self,
        session: &Session,
        name: &Place,
        arrival: Arrival,
    ) -> Result<Place, Halt> {
        let exists = Relation::describe(session, &name.0, &name.1)
            .await?
            .is_some();
        if arrival != Arrival::Created
            && (!exists || self.is_taken(name))
            && let Some(renamed) = self.ledger.place_of(session, name).await?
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

    async fn create(
        &self,
        session: &Session,
        table: &mut Mapping,
        definition: &Definition,
    ) -> Result<(), Halt> {
        let tag = (self.tag()).map(|(name, _)| format!("{} text NOT NULL", quote(name)));
        let mut columns = Vec::from_iter(tag);
        table.columns = BTreeMap::new();
        for field in &definition.fields {
            self.check_name(&field.name)?;
            let kind = columns::type_for(session, field).await?;
            columns.push(format!("{} {}", quote(&field.name), kind.name()));
            table.columns.insert(field.name.clone(), field.name.clone());
        }
        let (schema, name) = &table.place;
        create_schema(session, schema).await?;
        let sql = format!(
            "CREATE TABLE {} ({})",
            qualified(schema, name),
            list(columns)
        );
        session.script(&sql).await
    }

    /// Two that cannot tell their rows apart would delete each other's.
    async fn check_rivals(&self, session: &Session, place: &Place) -> Result<(), Halt> {
        let rival = self.ledger.rival(session, place, self.tag().is_some());
        let Some(Ledger { target, source }) = rival.await? else {
            return Ok(());
        };
        let (schema, name) = place;
        Err(Halt::stop(
            format!(
                "table {schema}.{name} at the target is written by target {target} for source {source}, whose rows cannot be told from these"
            ),
            "give each its own database or tables, or if that one is retired, delete its rows from waltee.tables and run waltee target retry",
        ))
    }

    /// Rows that waltee did not write are replaced only when an operator says so.
    async fn check_ownership(
        &self,
        session: &Session,
        relation: &Relation,
        place: &Place,
    ) -> Result<(), Halt> {
        if let Some((column, _)) = self.tag() {
            relation.needs(column)?;
        }
        if self.overwrite || self.tables.values().any(|it| it.place == *place) {
            return Ok(());
        }
        let sql = format!(
            "SELECT FROM {} WHERE {} LIMIT 1",
            relation.only(),
            self.own_rows()
        );
        match session.query(&sql, &[]).await?.is_empty() {
            true => Ok(()),
            false => Err(Halt::stop(
                format!("table {relation} at the target has rows that this target did not write"),
                "remove them and run waltee target retry, or have them replaced with waltee target recopy",
            )),
        }
    }
}

/// The table at `place`, which must be there.
pub async fn relation(session: &Session, (schema, name): &Place) -> Result<Relation, Halt> {
    Relation::describe(session, schema, name).await?.ok_or_else(|| {
        Halt::stop(
            format!("the target no longer has the table {schema}.{name}"),
            "restore it and run waltee target retry, or have it made again with waltee target recopy --table",
        )
    })
}

/// `IF NOT EXISTS` would need the right to create one even where it does exist.
pub async fn create_schema(session: &Session, name: &str) -> Result<(), Halt> {
    let found = session
        .query("SELECT FROM pg_namespace WHERE nspname = $1", &[&name])
        .await?;
    match found.is_empty() {
        true => {
            session
                .script(&format!("CREATE SCHEMA {}", quote(name)))
                .await
        }
        false => Ok(()),
    }
}
