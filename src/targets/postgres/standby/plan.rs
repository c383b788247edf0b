//! How one table is read at the standby.

use super::listing::{ListedColumn, ListedTable};
use super::reader::{CopyReader, standby_failure};
use crate::apply::{SnapshotTable, describe_type, list, literal, quote};
use crate::targets::halt::{Halt, Result};
use crate::targets::postgres::scope::{Scope, ScopedTable};
use crate::targets::postgres::types;

pub struct CopyPlan {
    pub definition: ScopedTable,
    pub table: SnapshotTable,
    /// The SQL condition on its rows.
    pub condition: String,
    /// Rows that were read under another signature are of no use.
    pub signature: String,
    pub pages: u64,
    /// The columns that are read or tested.
    used: Vec<ListedColumn>,
}

impl CopyPlan {
    /// Returns `None` if DDL has overtaken the snapshot.
    pub async fn new(
        listed: &ListedTable,
        standby: &CopyReader,
        scope: &Scope,
    ) -> Result<Option<Self>> {
        let (definition, mut used) = listed.describe(standby, scope).await?;
        let names: Vec<_> = used.iter().map(|it| it.name.clone()).collect();
        let known = scope.names(listed.oid, &listed.lineage);
        let tests = scope.filter.tests(&known, &names);
        let mut conditions =
            vec![(scope.filter.selects(&listed.lineage) && listed.is_populated).to_string()];
        conditions.extend(tests.iter().map(|(index, values)| {
            let Some(column) = index.map(|it| quote(&names[it])) else {
                return "false".to_owned();
            };
            let values = list(values.iter().map(|it| literal(it)));
            format!(
                "num_nulls({column}) = 0 AND format('%s', {column}) COLLATE \"C\" IN ({values})"
            )
        }));
        let condition = conditions.join(" AND ");
        let is_tested = |name: &String| {
            tests
                .iter()
                .any(|it| it.0.is_some_and(|it| names[it] == *name))
        };
        used.retain(|it| {
            is_tested(&it.name) || definition.columns.iter().any(|kept| kept.name == it.name)
        });

        let numbers: Vec<_> = used.iter().map(|it| it.number).collect();
        let kept: Vec<_> = definition
            .columns
            .iter()
            .map(|it| names.iter().position(|name| *name == it.name))
            .collect();
        let types: Vec<_> = used
            .iter()
            .map(|it| format!("{:?}", it.data_type))
            .collect();
        let mut plan = Self {
            signature: serde_json::json!([listed.file, numbers, kept, types, condition])
                .to_string(),
            table: SnapshotTable {
                oid: listed.oid.0,
                name: listed.quoted(),
                columns: used.iter().map(|it| it.name.clone()).collect(),
            },
            definition,
            condition,
            pages: 0,
            used,
        };
        if !standby.lock(&plan.table).await? {
            return Ok(None);
        }
        let size = "SELECT pg_relation_size($1::oid) / current_setting('block_size')::bigint";
        plan.pages = standby
            .query_one(size, &[&listed.oid.0])
            .await?
            .get::<_, i64>(0)
            .unsigned_abs();
        let readable = plan.refuse_hex_values(standby).await;
        standby.unlock().await?;
        readable.map(|()| Some(plan))
    }

    /// Returns what follows `FROM` in a query for its rows.
    pub fn rows(&self) -> String {
        format!("ONLY {} WHERE {}", self.table.name, self.condition)
    }

    pub fn has_user_types(&self) -> bool {
        self.used.iter().any(|it| !it.data_type.is_built_in())
    }

    /// Whether its values still print as in the snapshot. No lock keeps a type from being altered, so
    /// this is asked after reading, of a session that sees today's catalog.
    pub async fn prints_as_planned(&self, today: &CopyReader) -> Result<bool> {
        for column in self.used.iter().filter(|it| !it.data_type.is_built_in()) {
            let now = describe_type(&today.0, column.type_id.0, column.type_id.1).await;
            if !types::prints_as_before(&column.data_type, &now.map_err(standby_failure)?) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    async fn refuse_hex_values(&self, standby: &CopyReader) -> Result<()> {
        for name in self
            .definition
            .columns
            .iter()
            .filter(|it| it.hex)
            .map(|it| &it.name)
        {
            let sql = format!(
                "SELECT FROM {} AND num_nulls({}) = 0 LIMIT 1",
                self.rows(),
                quote(name)
            );
            if !standby.query(&sql, &[]).await?.is_empty() {
                let cause = format!(
                    "column \"{name}\" streams as its stored bytes, which the standby cannot print"
                );
                let remedy = "leave it out with the target's columns or the source's exclude, or set copy or baseline to false";
                return Err(Halt::stop(cause, remedy));
            }
        }
        Ok(())
    }
}
