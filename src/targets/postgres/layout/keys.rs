//! The indexes by which rows are found at the target.
//!
//! While all the sources of a table have the same key, it is the primary key there. While they
//! differ, each has a plain index. Only indexes that are named as waltee's are ever dropped.

use std::collections::BTreeSet;

use super::{Layout, relation};
use crate::apply::{Relation, Session, list, qualified, quote};
use crate::targets::Halt;
use crate::targets::postgres::ledger::Mapping;

const PREFIX: &str = "waltee_";

const INDEXES: &str = "SELECT c.relname::text, i.indisprimary, ARRAY(
        SELECT a.attname::text FROM pg_attribute a WHERE a.attrelid = i.indrelid
            AND a.attnum = ANY ((i.indkey::int2[])[0:i.indnkeyatts - 1]))
    FROM pg_index i JOIN pg_class c ON c.oid = i.indexrelid
    WHERE i.indrelid = $1 AND i.indisvalid AND i.indpred IS NULL AND i.indexprs IS NULL";

struct Index {
    name: String,
    primary: bool,
    columns: Vec<String>,
}

impl Layout<'_> {
    pub async fn settle_key(&self, session: &Session, table: &Mapping) -> Result<(), Halt> {
        let there = relation(session, &table.place).await?;
        let tag = self.config.source_column.iter();
        let key_of = |it: &Mapping| -> Vec<String> {
            let columns: Option<Vec<_>> = it.key.iter().map(|name| it.columns.get(name)).collect();
            tag.clone()
                .chain(columns.unwrap_or_default())
                .cloned()
                .collect()
        };
        let mut wanted = vec![key_of(table)];
        for key in self
            .ledger
            .sharers(session, &table.place)
            .await?
            .iter()
            .map(key_of)
        {
            if !wanted.iter().any(|it| same(it, &key)) {
                wanted.push(key);
            }
        }
        let mut primary = Some(&wanted[0]).filter(|key| wanted.len() == 1 && key.len() > tag.len());

        let mut kept = Vec::new();
        for row in session.query(INDEXES, &[&there.oid]).await? {
            let index = Index {
                name: row.get(0),
                primary: row.get(1),
                columns: row.get(2),
            };
            let needed = match index.primary {
                true => primary.is_some_and(|key| same(key, &index.columns)),
                false => wanted.iter().any(|key| same(key, &index.columns)),
            };
            if needed || !index.name.starts_with(PREFIX) {
                primary.take_if(|_| index.primary);
                kept.push(index);
            } else {
                self.drop_index(session, &there, &index).await?;
            }
        }
        if let Some(key) = primary
            && add_primary_key(session, &there, key).await?
        {
            for index in kept.iter().filter(|it| it.name.starts_with(PREFIX)) {
                self.drop_index(session, &there, index).await?;
            }
            return Ok(());
        }
        let missing =
            |key: &&Vec<_>| !key.is_empty() && !kept.iter().any(|it| same(key, &it.columns));
        for key in wanted.iter().filter(missing) {
            let numbers = key.iter().filter_map(|it| there.attribute(it));
            let numbers: Vec<_> = numbers.flat_map(|it| it.number.to_le_bytes()).collect();
            let name = format!(
                "{PREFIX}{}_{:08x}",
                there.oid,
                crc_fast::crc32_iscsi(&numbers)
            );
            let columns = list(key.iter().map(|it| quote(it)));
            let sql = format!("CREATE INDEX {name} ON {} ({columns})", there.quoted());
            session.script(&sql).await?;
        }
        Ok(())
    }

    async fn drop_index(
        &self,
        session: &Session,
        there: &Relation,
        index: &Index,
    ) -> Result<(), Halt> {
        if !index.primary {
            let name = qualified(&there.schema, &index.name);
            return session.script(&format!("DROP INDEX {name}")).await;
        }
        let nullable = (index.columns.iter())
            .filter(|&it| Some(it) != self.config.source_column.as_ref())
            .map(|it| format!("ALTER {} DROP NOT NULL", quote(it)));
        let actions = [format!("DROP CONSTRAINT {}", quote(&index.name))]
            .into_iter()
            .chain(nullable);
        let sql = actions.map(|action| format!("ALTER TABLE {} {action};", there.quoted()));
        session.script(&sql.collect::<String>()).await
    }
}

/// Gives `false` if rows that are no longer followed stand in the way.
async fn add_primary_key(
    session: &Session,
    there: &Relation,
    key: &[String],
) -> Result<bool, Halt> {
    let (table, columns) = (there.quoted(), list(key.iter().map(|it| quote(it))));
    let sql = format!(
        "SAVEPOINT key; ALTER TABLE {table} ADD CONSTRAINT {PREFIX}{}_pkey PRIMARY KEY ({columns}); RELEASE key",
        there.oid
    );
    match session.script(&sql).await {
        Err(Halt::Stopped(_)) => session
            .script("ROLLBACK TO key; RELEASE key")
            .await
            .map(|()| false),
        added => added.map(|()| true),
    }
}

fn same(one: &[String], other: &[String]) -> bool {
    BTreeSet::from_iter(one) == BTreeSet::from_iter(other)
}
