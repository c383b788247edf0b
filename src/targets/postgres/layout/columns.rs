//! Columns at the target. They get no constraint or default: other sources may not have them yet.

use super::{Layout, relation};
use crate::apply::{Attribute, Relation, Session, literal, quote};
use crate::targets::Halt;
use crate::targets::postgres::ledger::{Mapping, TableState};
use crate::targets::postgres::scope::Field;
use crate::targets::postgres::types;

/// The type that a source's column gets at the target.
pub enum Type {
    Same(String),
    /// The target lacks the type, or its values mean nothing there.
    Text,
}

impl Type {
    pub fn name(&self) -> &str {
        match self {
            Self::Same(declared) => declared,
            Self::Text => "text",
        }
    }
}

pub async fn type_for(session: &Session, field: &Field) -> Result<Type, Halt> {
    let declared = &field.declared;
    let usable = if declared.contains('.') {
        // A table's row type has the source's column more at the target.
        let sql = "SELECT FROM pg_type t LEFT JOIN pg_class c ON c.oid = t.typrelid \
            WHERE t.oid = to_regtype($1) AND coalesce(c.relkind, 'c') = 'c'";
        !session.query(sql, &[declared]).await?.is_empty()
    } else {
        !["reg", "aclitem", "pg_node_tree"]
            .iter()
            .any(|it| declared.starts_with(it))
    };
    Ok(match usable && !field.hex {
        true => Type::Same(declared.clone()),
        false => Type::Text,
    })
}

impl Layout<'_> {
    /// Gives `field` a column that holds its values, and tells whether that had to be added.
    /// With `aliases`, that may be one that another source has renamed.
    pub(super) async fn fit(
        &mut self,
        session: &Session,
        table: &mut Mapping,
        there: &mut Relation,
        field: &Field,
        aliases: bool,
    ) -> Result<bool, Halt> {
        let name = match table.columns.get(&field.name) {
            Some(name) => name.clone(),
            None => {
                self.choose_name(session, table, there, &field.name, aliases)
                    .await?
            }
        };
        table.columns.insert(field.name.clone(), name.clone());
        let kind = type_for(session, field).await?;
        let added = there.attribute(&name).is_none();
        let (column, kind_name) = (quote(&name), kind.name());
        let action = match (there.attribute(&name), &kind) {
            (None, _) => format!("ADD COLUMN {column} {kind_name}"),
            (Some(_), Type::Text) => return Ok(false),
            (Some(it), _) => match types::join(&it.declared, kind_name) {
                Some(joined) if joined == it.declared => return Ok(false),
                Some(joined) => {
                    let using = convert(it, &joined);
                    format!("ALTER COLUMN {column} TYPE {joined} USING {using}")
                }
                None if self.may_empty(session, table, there).await? => {
                    self.clear(session, &table.place).await?;
                    table.state = TableState::Copying;
                    format!("ALTER COLUMN {column} TYPE {kind_name} USING NULL")
                }
                None => {
                    let (name, declared) = (&it.name, &it.declared);
                    return Err(Halt::stop(
                        format!(
                            "column \"{name}\" is {declared} at the target, and {kind_name} at the source"
                        ),
                        "alter it at the target to a type that holds both, such as text, and run waltee target retry",
                    ));
                }
            },
        };
        session
            .script(&format!("ALTER TABLE {} {action}", there.quoted()))
            .await?;
        self.unsettling |= !added;
        *there = relation(session, &table.place).await?;
        Ok(added)
    }

    /// `value` is what the source's rows now read as.
    pub(super) async fn add_column(
        &mut self,
        session: &Session,
        table: &mut Mapping,
        field: &Field,
        value: Option<&str>,
    ) -> Result<(), Halt> {
        let mut there = relation(session, &table.place).await?;
        let added = self.fit(session, table, &mut there, field, false).await?;
        let column = there.needs(&table.columns[&field.name])?;
        match value {
            _ if column.generated => Ok(()),
            Some(value) => {
                let value = format!("{}::text::{}", literal(value), column.bare);
                self.set_all(session, &there, column, &value, "true").await
            }
            None if added => Ok(()),
            None => self.blank(session, &there, column).await,
        }
    }

    pub(super) async fn rename_column(
        &mut self,
        session: &Session,
        table: &mut Mapping,
        old: &str,
        new: &str,
    ) -> Result<(), Halt> {
        let Some(name) = table.columns.remove(old) else {
            return Ok(());
        };
        (table.key.iter_mut().filter(|it| *it == old)).for_each(|it| *it = new.to_owned());
        if name != old || table.columns.values().any(|it| it == new) {
            // Another source has been here first.
            table.columns.insert(new.to_owned(), name);
            return Ok(());
        }
        self.check_name(new)?;
        let mut there = relation(session, &table.place).await?;
        table.columns.insert(new.to_owned(), new.to_owned());
        if there.attribute(new).is_none() {
            let (table_name, from, to) = (there.quoted(), quote(old), quote(new));
            session
                .script(&format!("ALTER TABLE {table_name} RENAME {from} TO {to}"))
                .await?;
            self.unsettling = true;
            let sql = "UPDATE waltee.tables SET columns = (SELECT coalesce(jsonb_object_agg(c.key, \
                    CASE c.value WHEN $3 THEN $4 ELSE c.value END), '{}') FROM jsonb_each_text(columns) c) \
                WHERE schema_name = $1 AND table_name = $2";
            let (schema, name) = &table.place;
            return session
                .query(sql, &[schema, name, &old, &new])
                .await
                .map(drop);
        }
        // The name is that of a dropped column, or of one that other sources have by now.
        let Some(from) = there.attribute(old).cloned() else {
            return Ok(());
        };
        let field = self.scope.field(new.to_owned(), from.declared.clone());
        self.fit(session, table, &mut there, &field, false).await?;
        let to = there.needs(new)?;
        self.set_all(session, &there, to, &convert(&from, &to.bare), "true")
            .await?;
        self.settle_key(session, table).await
    }

    pub(super) async fn drop_column(
        &mut self,
        session: &Session,
        table: &mut Mapping,
        column: &str,
    ) -> Result<(), Halt> {
        let Some(name) = table.columns.remove(column) else {
            return Ok(());
        };
        if table.key.iter().any(|it| it == column) {
            table.key.clear();
            self.settle_key(session, table).await?;
        }
        if !self.config.follow_drops {
            return Ok(());
        }
        let there = relation(session, &table.place).await?;
        let sharers = self.ledger.sharers(session, &table.place).await?;
        // Under `copy = false`, a source may have rows here before it follows the table.
        let others = format!(
            "SELECT FROM {} WHERE NOT ({}) AND num_nulls({}) = 0 LIMIT 1",
            there.quoted(),
            self.own_rows(),
            quote(&name)
        );
        let shared = (sharers.iter()).any(|it| it.columns.values().any(|it| *it == name));
        match there.attribute(&name) {
            None => Ok(()),
            Some(it) if shared || !session.query(&others, &[]).await?.is_empty() => {
                self.blank(session, &there, it).await
            }
            Some(_) => {
                let sql = format!(
                    "ALTER TABLE {} DROP COLUMN {}",
                    there.quoted(),
                    quote(&name)
                );
                session.script(&sql).await
            }
        }
    }

    pub(super) fn check_name(&self, name: &str) -> Result<(), Halt> {
        match self.config.source_column.as_deref() == Some(name) {
            false => Ok(()),
            true => Err(Halt::stop(
                format!("the source has a column \"{name}\", which is the target's source_column"),
                "choose another source_column, or leave that column out",
            )),
        }
    }

    async fn choose_name(
        &self,
        session: &Session,
        table: &Mapping,
        there: &Relation,
        name: &str,
        aliases: bool,
    ) -> Result<String, Halt> {
        self.check_name(name)?;
        let is_free = |name: &str| table.columns.values().all(|it| it != name);
        if aliases && (there.attribute(name).is_none() || !is_free(name)) {
            let sharers = self.ledger.sharers(session, &table.place).await?;
            let mut renamed = sharers.iter().filter_map(|it| it.columns.get(name));
            if let Some(renamed) = renamed.find(|it| is_free(it)) {
                return Ok(renamed.clone());
            }
        }
        match is_free(name) {
            true => Ok(name.to_owned()),
            false => Err(Halt::stop(
                format!(
                    "column \"{name}\" at the target holds another column of this source, since another source renamed that"
                ),
                "give this source the same migration, then run waltee target recopy",
            )),
        }
    }

    /// Whether the table is this source's alone, and can be copied again.
    async fn may_empty(
        &self,
        session: &Session,
        table: &Mapping,
        there: &Relation,
    ) -> Result<bool, Halt> {
        let others = format!(
            "SELECT FROM {} WHERE NOT ({}) LIMIT 1",
            there.quoted(),
            self.own_rows()
        );
        Ok(self.config.copy
            && self.tables.values().any(|it| it.place == table.place)
            && self.ledger.sharers(session, &table.place).await?.is_empty()
            && session.query(&others, &[]).await?.is_empty())
    }

    async fn blank(
        &self,
        session: &Session,
        there: &Relation,
        column: &Attribute,
    ) -> Result<(), Halt> {
        let filled = format!("num_nulls({}) = 0", quote(&column.name));
        self.set_all(session, there, column, "NULL", &filled).await
    }

    async fn set_all(
        &self,
        session: &Session,
        there: &Relation,
        column: &Attribute,
        value: &str,
        condition: &str,
    ) -> Result<(), Halt> {
        let (table, column, own) = (there.only(), quote(&column.name), self.own_rows());
        let sql = format!("UPDATE {table} SET {column} = {value} WHERE {own} AND {condition}");
        session.script(&sql).await
    }
}

/// A column's value as the type `to` would have read it from a source. A cast may give another.
pub(super) fn convert(from: &Attribute, to: &str) -> String {
    let name = quote(&from.name);
    match types::is_same_kind(&from.declared, to) {
        true => name,
        false => format!("(CASE num_nulls({name}) WHEN 0 THEN format('%s', {name}) END)::{to}"),
    }
}
