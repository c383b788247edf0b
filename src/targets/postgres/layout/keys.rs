//! The indexes by which rows are found at the target.
//!
//! While all the sources of a table have the same key, it is the primary key there. While they
//! differ, each has a plain index. Only indexes that are named as waltee's are ever dropped.

use std::collections::BTreeSet;

use super::editor::LayoutEditor;
use crate::apply::{TargetTable, list, qualified, quote};
use crate::names::QualifiedName;
use crate::targets::halt::Result;
use crate::targets::postgres::mapping::Sharer;
use crate::targets::postgres::stored::TableState;

pub const INDEX_PREFIX: &str = "waltee_";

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
    pub async fn update_indexes(&self, name: &QualifiedName) -> Result<()> {
        let mut users = self.state().sharers(std::slice::from_ref(name)).await?;
        users.retain(|it| it.table.state != TableState::Dropped);
        let Some(target) = self.describe(name).await?.filter(|_| !users.is_empty()) else {
            return Ok(());
        };
        let key_of = |user: &Sharer| -> Vec<String> {
            let column = |name| {
                user.table
                    .columns
                    .get(name)
                    .filter(|it| target.column(it).is_some())
            };
            let columns: Option<Vec<_>> = user.table.key.iter().map(column).collect();
            user.source_column
                .iter()
                .chain(columns.unwrap_or_default())
                .cloned()
                .collect()
        };
        let mut wanted = Vec::<Vec<String>>::new();
        for key in users.iter().map(key_of) {
            if !wanted.iter().any(|it| same(it, &key)) {
                wanted.push(key);
            }
        }
        // A parent's primary key would bind its children's rows to NOT NULL.
        let is_unique = users.iter().all(|it| it.table.details.unique_key)
            && (target.partitioned || !target.has_children);
        let has_columns = |key: &Vec<_>| key.len() > usize::from(self.source_column().is_some());
        let mut primary =
            Some(&wanted[0]).filter(|key| wanted.len() == 1 && is_unique && has_columns(key));

        let mut kept = Vec::new();
        for index in self.indexes(&target).await? {
            let needed = match index.primary {
                true => primary.is_some_and(|key| same(key, &index.columns)),
                false => wanted.iter().any(|key| same(key, &index.columns)),
            };
            if needed || !index.name.starts_with(INDEX_PREFIX) {
                primary.take_if(|_| index.primary);
                kept.push(index);
            } else {
                self.drop_index(&target, &index).await?;
            }
        }
        if let Some(key) = primary
            && self.add_primary_key(&target, key).await?
        {
            for index in kept.iter().filter(|it| it.name.starts_with(INDEX_PREFIX)) {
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
            let name = format!("{INDEX_PREFIX}{}_{hash:08x}", target.oid);
            let columns = list(key.iter().map(|it| quote(it)));
            let sql = format!("CREATE INDEX {name} ON {} ({columns})", target.quoted());
            self.session.script(&sql).await?;
        }
        Ok(())
    }

    /// Lets rows have NULL in a column, and returns whether they can.
    pub(super) async fn allow_null(&self, table: &TargetTable, column: &str) -> Result<bool> {
        if table.column(column).is_none_or(|it| !it.not_null) {
            return Ok(true);
        }
        let (name, family) = (quote(column), self.family(table).await?);
        Ok(self.drop_primary_key_on(table, column).await?
            || self
                .attempt(&family.alter_column(column, &format!("ALTER {name} DROP NOT NULL")))
                .await?)
    }

    /// Drops the primary key if waltee made it and it has the column, and returns whether it did.
    pub(super) async fn drop_primary_key_on(
        &self,
        table: &TargetTable,
        column: &str,
    ) -> Result<bool> {
        let key = self.own_primary_key(table).await?;
        match key.filter(|it| it.columns.iter().any(|it| it == column)) {
            Some(key) => self.drop_index(table, &key).await.map(|()| true),
            None => Ok(false),
        }
    }

    pub(super) async fn drop_own_primary_key(&self, table: &TargetTable) -> Result<()> {
        match self.own_primary_key(table).await? {
            Some(key) => self.drop_index(table, &key).await,
            None => Ok(()),
        }
    }

    async fn own_primary_key(&self, table: &TargetTable) -> Result<Option<TargetIndex>> {
        let mut indexes = self.indexes(table).await?.into_iter();
        Ok(indexes.find(|it| it.primary && it.name.starts_with(INDEX_PREFIX)))
    }

    async fn indexes(&self, table: &TargetTable) -> Result<Vec<TargetIndex>> {
        let rows = self.session.query(INDEXES, &[&table.oid]).await?;
        Ok(rows
            .iter()
            .map(|row| TargetIndex {
                name: row.get(0),
                primary: row.get(1),
                columns: row.get(2),
            })
            .collect())
    }

    async fn drop_index(&self, target: &TargetTable, index: &TargetIndex) -> Result<()> {
        if !index.primary {
            return self
                .run(&format!(
                    "DROP INDEX {}",
                    qualified(&target.schema, &index.name)
                ))
                .await;
        }
        let drop = format!("DROP CONSTRAINT {}", quote(&index.name));
        target.alter(self.session, &drop).await?;
        for column in &index.columns {
            if Some(column) != self.config.source_column.as_ref() {
                self.attempt(&format!(
                    "ALTER TABLE {} ALTER {} DROP NOT NULL",
                    target.quoted(),
                    quote(column)
                ))
                .await?;
            }
        }
        Ok(())
    }

    /// Returns `false` if rows that are out of date stand in the way.
    async fn add_primary_key(&self, target: &TargetTable, key: &[String]) -> Result<bool> {
        let (oid, columns) = (target.oid, list(key.iter().map(|it| quote(it))));
        let table = target.quoted();
        self.attempt(&format!(
            "ALTER TABLE {table} ADD CONSTRAINT {INDEX_PREFIX}{oid}_pkey PRIMARY KEY ({columns})"
        ))
        .await
    }
}

fn same(one: &[String], other: &[String]) -> bool {
    BTreeSet::from_iter(one) == BTreeSet::from_iter(other)
}
