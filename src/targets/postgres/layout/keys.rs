//! The indexes by which rows are found at the target.
//!
//! While all the sources of a table have the same key, it is the primary key there. While they
//! differ, each has a plain index. Only indexes that are named as waltee's are ever dropped.

use std::collections::BTreeSet;

use super::tables::{LayoutEditor, require_table};
use crate::apply::{ApplyError, TargetTable, list, qualified, quote};
use crate::targets::halt::Result;
use crate::targets::postgres::state::TableMapping;

const PREFIX: &str = "waltee_";

const INDEXES: &str = "SELECT c.relname::text, i.indisprimary, ARRAY(
        SELECT a.attname::text FROM pg_attribute a WHERE a.attrelid = i.indrelid
            AND a.attnum = ANY ((i.indkey::int2[])[0:i.indnkeyatts - 1]))
    FROM pg_index i JOIN pg_class c ON c.oid = i.indexrelid
    WHERE i.indrelid = $1 AND i.indisvalid AND i.indpred IS NULL AND i.indexprs IS NULL";

struct TargetIndex {
    name: String,
    primary: bool,
    columns: Vec<String>,
}

impl LayoutEditor<'_> {
    /// Gives the target's table the indexes that its sources' keys need.
    pub async fn update_indexes(&self, table: &TableMapping) -> Result<()> {
        let target = require_table(self.session, &table.target).await?;
        let source_column = self.config.source_column.iter();
        let key_of = |it: &TableMapping| -> Vec<String> {
            let columns: Option<Vec<_>> = it.key.iter().map(|name| it.columns.get(name)).collect();
            let all = source_column.clone().chain(columns.unwrap_or_default());
            all.cloned().collect()
        };
        let mut wanted = vec![key_of(table)];
        let sharers = self.state().sharers(&table.target).await?;
        for key in sharers.iter().map(key_of) {
            if !wanted.iter().any(|it| same(it, &key)) {
                wanted.push(key);
            }
        }
        let mut primary =
            Some(&wanted[0]).filter(|key| wanted.len() == 1 && key.len() > source_column.len());

        let mut kept = Vec::new();
        for row in self.session.query(INDEXES, &[&target.oid]).await? {
            let index = TargetIndex {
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
                self.drop_index(&target, &index).await?;
            }
        }
        if let Some(key) = primary
            && self.add_primary_key(&target, key).await?
        {
            for index in kept.iter().filter(|it| it.name.starts_with(PREFIX)) {
                self.drop_index(&target, index).await?;
            }
            return Ok(());
        }
        let missing =
            |key: &&Vec<_>| !key.is_empty() && !kept.iter().any(|it| same(key, &it.columns));
        for key in wanted.iter().filter(missing) {
            let numbers = key.iter().filter_map(|it| target.column(it));
            let numbers: Vec<_> = numbers.flat_map(|it| it.number.to_le_bytes()).collect();
            let hash = crc_fast::crc32_iscsi(&numbers);
            let name = format!("{PREFIX}{}_{hash:08x}", target.oid);
            let columns = list(key.iter().map(|it| quote(it)));
            let sql = format!("CREATE INDEX {name} ON {} ({columns})", target.quoted());
            self.session.script(&sql).await?;
        }
        Ok(())
    }

    async fn drop_index(&self, target: &TargetTable, index: &TargetIndex) -> Result<()> {
        if !index.primary {
            let name = qualified(&target.schema, &index.name);
            return Ok(self.session.script(&format!("DROP INDEX {name}")).await?);
        }
        let drop = format!("DROP CONSTRAINT {}", quote(&index.name));
        target.alter(self.session, &drop).await?;
        for column in &index.columns {
            if Some(column) != self.config.source_column.as_ref() {
                let action = format!("ALTER {} DROP NOT NULL", quote(column));
                target.alter(self.session, &action).await?;
            }
        }
        Ok(())
    }

    /// Returns `false` if rows that are no longer followed stand in the way.
    async fn add_primary_key(&self, target: &TargetTable, key: &[String]) -> Result<bool> {
        let (oid, columns) = (target.oid, list(key.iter().map(|it| quote(it))));
        let action = format!("ADD CONSTRAINT {PREFIX}{oid}_pkey PRIMARY KEY ({columns})");
        self.session.script("SAVEPOINT key").await?;
        let (added, end) = match target.alter(self.session, &action).await {
            Err(ApplyError::Rejected(_)) => (false, "ROLLBACK TO key; RELEASE key"),
            outcome => outcome.map(|()| (true, "RELEASE key"))?,
        };
        self.session.script(end).await?;
        Ok(added)
    }
}

fn same(one: &[String], other: &[String]) -> bool {
    BTreeSet::from_iter(one) == BTreeSet::from_iter(other)
}
