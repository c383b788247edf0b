//! Tables at the target that inherit from each other, and so must agree on their columns' types.

use super::editor::{LayoutEditor, require_table};
use crate::apply::{TargetColumn, TargetTable, qualified, quote};
use crate::change::DataType;
use crate::names::QualifiedName;
use crate::targets::halt::Result;
use crate::targets::postgres::mapping::{Sharer, TableMapping};

const MEMBERS: &str = "WITH RECURSIVE family (oid) AS (SELECT $1::oid UNION
        SELECT CASE inhrelid WHEN oid THEN inhparent ELSE inhrelid END FROM family, LATERAL (
            SELECT * FROM pg_inherits WHERE inhrelid = oid UNION ALL SELECT * FROM pg_inherits WHERE inhparent = oid) i)
    SELECT n.nspname::text, c.relname::text, c.relispartition,
        ARRAY(SELECT inhparent::regclass::text FROM pg_inherits WHERE inhrelid = c.oid ORDER BY inhseqno),
        ARRAY(SELECT attname::text FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped)
    FROM family JOIN pg_class c USING (oid) JOIN pg_namespace n ON n.oid = c.relnamespace ORDER BY c.oid";

pub struct Family {
    members: Vec<Member>,
    /// The mappings of all owners that have rows in it.
    pub users: Vec<Sharer>,
}

struct Member {
    name: QualifiedName,
    is_partition: bool,
    /// Their names are quoted.
    parents: Vec<String>,
    columns: Vec<String>,
}

impl Member {
    fn has(&self, column: &str) -> bool {
        self.columns.iter().any(|it| it == column)
    }
}

impl Family {
    /// Returns the quoted names of the tables that have the column.
    pub fn tables_with<'a>(&'a self, column: &'a str) -> impl Iterator<Item = String> {
        let tables = self.members.iter().filter(move |it| it.has(column));
        tables.map(|it| qualified(&it.name.0, &it.name.1))
    }

    pub fn has_both_or_neither(&self, one: &str, other: &str) -> bool {
        self.members.iter().all(|it| it.has(one) == it.has(other))
    }

    /// Returns a free name for the values of a column that no source has any more.
    pub fn aside_name(&self, column: &TargetColumn) -> String {
        let mut names = (column.number..).map(|number| format!("dropped_{number}_{}", column.name));
        names
            .find(|it| self.tables_with(it).next().is_none())
            .unwrap_or_default()
    }

    /// Returns the users that write to `column`, each with the type that it has at its source.
    pub fn users_of<'a>(
        &'a self,
        column: &'a str,
    ) -> impl Iterator<Item = (&'a Sharer, Option<&'a DataType>)> {
        (self.users.iter()).filter_map(move |it| {
            Some((it, it.table.details.types.get(it.table.column_in(column)?)))
        })
    }

    /// Returns the statements that take `action` on each table that has `column`. Partitions follow
    /// their root. Other tables are parted meanwhile, since PostgreSQL alters no column that a table
    /// has from two parents.
    pub fn alter_column(&self, column: &str, action: &str) -> String {
        let tables = || {
            self.members
                .iter()
                .filter(|it| !it.is_partition && it.has(column))
        };
        let alter = |it: &Member, action: &str| {
            format!(
                "ALTER TABLE {} {action};",
                qualified(&it.name.0, &it.name.1)
            )
        };
        let links = |verb: &str| -> String {
            let links = tables().flat_map(|it| it.parents.iter().map(move |parent| (it, parent)));
            links
                .map(|(it, parent)| alter(it, &format!("{verb} {parent}")))
                .collect()
        };
        let actions: String = tables().map(|it| alter(it, action)).collect();
        links("NO INHERIT") + &actions + &links("INHERIT")
    }
}

impl LayoutEditor<'_> {
    pub(super) async fn family(&self, table: &TargetTable) -> Result<Family> {
        let rows = self.session.query(MEMBERS, &[&table.oid]).await?;
        let members: Vec<_> = (rows.iter())
            .map(|row| Member {
                name: (row.get(0), row.get(1)),
                is_partition: row.get(2),
                parents: row.get(3),
                columns: row.get(4),
            })
            .collect();
        let names: Vec<_> = members.iter().map(|it| it.name.clone()).collect();
        Ok(Family {
            users: self.state().sharers(&names).await?,
            members,
        })
    }

    /// Whether `column` has values that no source writes to any more, beyond the rows of `own`.
    /// Under `copy = false`, a source may also have rows here before it follows the table.
    pub(super) async fn has_unclaimed_values(
        &self,
        family: &Family,
        column: &str,
        own: Option<&TableMapping>,
    ) -> Result<bool> {
        for member in family.members.iter().filter(|it| it.has(column)) {
            let users = family.users_of(column).filter(|it| {
                it.0.table.target == member.name
                    || member.is_partition && it.0.table.details.placed.len() == 1
            });
            let own = own
                .filter(|it| it.target == member.name)
                .map(|_| self.own_rows());
            let claimed: String = (users.map(|it| it.0.rows()).chain(own))
                .map(|it| format!(" OR {it}"))
                .collect();
            let (table, column) = (qualified(&member.name.0, &member.name.1), quote(column));
            let sql = format!(
                "SELECT FROM ONLY {table} WHERE num_nulls({column}) = 0 AND NOT (false{claimed}) LIMIT 1"
            );
            if self.session.execute(&sql, &[]).await? > 0 {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Returns the table, and relatives that between them have each other column of its family. All
    /// that have a column have it with one type.
    pub(super) async fn with_relatives(&self, table: TargetTable) -> Result<Vec<TargetTable>> {
        let has_relatives =
            !table.is_partition && (table.has_children || !table.parents.is_empty());
        let mut tables = vec![table];
        if has_relatives {
            for member in self.family(&tables[0]).await?.members {
                if member
                    .columns
                    .iter()
                    .any(|it| find_column(&tables, it).is_none())
                {
                    tables.push(require_table(self.session, &member.name).await?);
                }
            }
        }
        Ok(tables)
    }

    pub(super) async fn add_column(
        &self,
        table: &TargetTable,
        name: &str,
        declared: &str,
    ) -> Result<()> {
        let root = match table.is_partition {
            true => self
                .session
                .texts("SELECT pg_partition_root($1::oid)::text", &[&table.oid])
                .await?
                .pop(),
            false => None,
        };
        let table = root.unwrap_or_else(|| table.quoted());
        self.run(&format!(
            "ALTER TABLE {table} ADD {} {declared}",
            quote(name)
        ))
        .await
    }
}

/// Returns the first of the tables that has the column, and that.
pub fn find_column<'a>(
    tables: &'a [TargetTable],
    name: &str,
) -> Option<(&'a TargetTable, &'a TargetColumn)> {
    tables.iter().find_map(|it| Some((it, it.column(name)?)))
}
