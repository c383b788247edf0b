//! What each schema event does at the target.

use super::columns::convert;
use super::{Arrival, Layout, Place, create_schema, relation};
use crate::apply::{Relation, Session, list, qualified, quote};
use crate::change::{ReplicaIdentity, SchemaChange, SchemaEvent};
use crate::datum::{Conversion, Encoding, Name};
use crate::targets::Halt;
use crate::targets::filter::utf8;
use crate::targets::postgres::ledger::{Mapping, TableState};
use crate::targets::postgres::scope::Definition;

impl Layout<'_> {
    /// Whether [`Self::follow`] may have anything to do.
    pub fn minds(&self, event: &SchemaEvent, encoding: Encoding) -> bool {
        match event.change {
            SchemaChange::TableCreated { partitioned, .. } => {
                let name = (utf8(&event.schema, encoding), utf8(&event.name, encoding));
                !partitioned && self.scope.selects(&[name])
            }
            SchemaChange::TableRenamed { .. } | SchemaChange::PartitionAttached { .. } => true,
            SchemaChange::TableRewritten { recomputed: false } => false,
            _ => self.followed(event.table).is_some() || !self.copies_all(),
        }
    }

    pub async fn follow(
        &mut self,
        session: &Session,
        event: &SchemaEvent,
        encoding: Encoding,
    ) -> Result<(), Halt> {
        let text = |name: &Name| utf8(name, encoding);
        let texts = |names: &[Name]| names.iter().map(text).collect::<Vec<_>>();
        let name = (text(&event.schema), text(&event.name));
        match &event.change {
            SchemaChange::TableCreated {
                columns,
                primary_key,
                ..
            } => {
                let (lineage, key) = (vec![name], texts(primary_key));
                let fields = (columns.iter().map(|it| self.scope.field_of(it, encoding)))
                    .filter(|it| self.scope.keeps(&lineage, &it.name, key.contains(&it.name)));
                let definition = Definition {
                    oid: event.table,
                    fields: fields.collect(),
                    lineage,
                    key,
                };
                return self.receive(session, &definition, Arrival::Created).await;
            }
            SchemaChange::TableRenamed {
                old_schema,
                old_name,
            } => {
                let old = (text(old_schema), text(old_name));
                self.rename_ancestor(session, &old, &name).await?;
            }
            _ => {}
        }
        if self.followed(event.table).is_none() && !self.copies_all() {
            self.adopt_altered(session, event, encoding).await?;
        }
        let Some(mut table) = self.followed(event.table).cloned() else {
            // A new name or parent may have brought it, or its partitions, into scope.
            return self.relist(session).await;
        };
        let mut lineage = table.lineage.clone();
        match &event.change {
            SchemaChange::TableCreated { .. } => {}
            SchemaChange::TableDropped => return self.drop_table(session, table).await,
            SchemaChange::TableRenamed { .. } => {
                lineage[0] = name;
                if self.scope.selects(&lineage) {
                    self.rename_table(session, &mut table, &lineage[0]).await?;
                }
            }
            SchemaChange::TableRewritten { .. } => table.state = TableState::Copying,
            SchemaChange::ColumnAdded {
                column,
                existing_value,
            } => {
                let field = self.scope.field_of(column, encoding);
                if self.scope.keeps(&lineage, &field.name, false) {
                    let value = existing_value.as_deref().map(|it| exact(it, encoding));
                    let value = value.transpose()?;
                    self.add_column(session, &mut table, &field, value.as_deref())
                        .await?;
                }
            }
            SchemaChange::ColumnDropped { column } => {
                self.drop_column(session, &mut table, &text(column)).await?;
            }
            SchemaChange::ColumnRenamed { old_name, column } => {
                self.rename_column(session, &mut table, &text(old_name), &text(column))
                    .await?;
            }
            SchemaChange::ColumnRetyped { column, .. } => {
                let field = self.scope.field_of(column, encoding);
                if table.columns.contains_key(&field.name) {
                    let mut there = relation(session, &table.place).await?;
                    self.fit(session, &mut table, &mut there, &field, false)
                        .await?;
                }
            }
            SchemaChange::KeyChanged {
                primary_key,
                replica_identity,
                identity_columns,
            } => {
                table.key = texts(match replica_identity {
                    ReplicaIdentity::Index => identity_columns,
                    _ => primary_key,
                });
                self.settle_key(session, &table).await?;
            }
            SchemaChange::PartitionAttached {
                parent_schema,
                parent,
            } => lineage = vec![name, (text(parent_schema), text(parent))],
            SchemaChange::PartitionDetached { .. } => lineage = vec![name],
        }
        self.rescope(session, table, lineage).await
    }

    async fn drop_table(&mut self, session: &Session, table: Mapping) -> Result<(), Halt> {
        let (schema, name) = &table.place;
        if self.config.follow_drops
            && let Some(there) = Relation::describe(session, schema, name).await?
        {
            self.clear(session, &table.place).await?;
            let (sharers, there) = (
                self.ledger.sharers(session, &table.place).await?,
                there.quoted(),
            );
            let any_row = format!("SELECT FROM {there} LIMIT 1");
            if sharers.is_empty() && session.query(&any_row, &[]).await?.is_empty() {
                session.script(&format!("DROP TABLE {there}")).await?;
            }
        }
        self.set_state(session, table.oid, TableState::Dropped)
            .await
    }

    async fn rename_ancestor(
        &mut self,
        session: &Session,
        old: &Place,
        new: &Place,
    ) -> Result<(), Halt> {
        let below = |it: &&Mapping| it.state.is_followed() && it.lineage[1..].contains(old);
        for table in self
            .tables
            .values()
            .filter(below)
            .cloned()
            .collect::<Vec<_>>()
        {
            let renamed = |name: &Place| if name == old { new } else { name }.clone();
            let lineage = table.lineage.iter().map(renamed).collect();
            self.rescope(session, table, lineage).await?;
        }
        Ok(())
    }

    async fn rename_table(
        &mut self,
        session: &Session,
        table: &mut Mapping,
        new: &Place,
    ) -> Result<(), Halt> {
        if table.place != table.lineage[0] || self.is_taken(new) {
            // Another source has been here first.
            return Ok(());
        }
        if Relation::describe(session, &new.0, &new.1).await?.is_some() {
            return self.move_rows(session, table, new).await;
        }
        let old = std::mem::replace(&mut table.place, new.clone());
        if old.0 != new.0 {
            create_schema(session, &new.0).await?;
            let from = qualified(&old.0, &old.1);
            session
                .script(&format!("ALTER TABLE {from} SET SCHEMA {}", quote(&new.0)))
                .await?;
        }
        if old.1 != new.1 {
            let from = qualified(&new.0, &old.1);
            session
                .script(&format!("ALTER TABLE {from} RENAME TO {}", quote(&new.1)))
                .await?;
        }
        self.unsettling = true;
        let sql = "UPDATE waltee.tables SET schema_name = $3, table_name = $4 \
            WHERE schema_name = $1 AND table_name = $2";
        (session.query(sql, &[&old.0, &old.1, &new.0, &new.1]).await).map(drop)
    }

    /// The new name is that of a dropped table, or of one that other sources have by now.
    async fn move_rows(
        &mut self,
        session: &Session,
        table: &mut Mapping,
        new: &Place,
    ) -> Result<(), Halt> {
        let from = relation(session, &table.place).await?;
        let old_place = std::mem::replace(&mut table.place, new.clone());
        let mut columns = Vec::new();
        for (name, there) in std::mem::take(&mut table.columns) {
            columns.push((name, from.needs(&there)?));
        }
        columns.sort_by_key(|(_, attribute)| attribute.number);
        let fields =
            (columns.iter()).map(|(name, it)| self.scope.field(name.clone(), it.declared.clone()));
        let definition = Definition {
            oid: table.oid,
            lineage: table.lineage.clone(),
            fields: fields.collect(),
            key: table.key.clone(),
        };
        self.furnish(session, table, &definition, Arrival::Created)
            .await?;
        let to = relation(session, new).await?;
        let mut pairs = Vec::from_iter(self.tag().map(|(name, _)| (quote(name), quote(name))));
        for (name, attribute) in columns {
            let column = to.needs(&table.columns[&name])?;
            if !column.generated {
                pairs.push((quote(&column.name), convert(attribute, &column.bare)));
            }
        }
        let (names, values): (Vec<_>, Vec<_>) = pairs.into_iter().unzip();
        let sql = format!(
            "INSERT INTO {} ({}) OVERRIDING SYSTEM VALUE SELECT {} FROM {} WHERE {}",
            to.quoted(),
            list(names),
            list(values),
            from.only(),
            self.own_rows()
        );
        session.script(&sql).await?;
        self.clear(session, &old_place).await
    }
}

fn exact(value: &[u8], encoding: Encoding) -> Result<String, Halt> {
    let converted = Conversion::new(encoding, Encoding::UTF8).and_then(|way| way.convert(value));
    let text = converted.map_err(|error| Halt::stop(error, "run waltee target recopy"))?;
    Ok(String::from_utf8_lossy(&text).into_owned())
}
