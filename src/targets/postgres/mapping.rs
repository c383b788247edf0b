//! The rows of `waltee.tables`: each table of each source, and where it goes.

use std::collections::BTreeMap;

use serde_json::json;
use tokio_postgres::Row;

use super::details::{TableDetails, TableStop};
use super::state::{StateOwner, StateTables, damaged, get};
use super::stored::{self, Basis, TableState};
use crate::apply::{Params, literal, quote};
use crate::names::QualifiedName;
use crate::stored::Stores;
use crate::targets::halt::{Result, Skippable, Stop};
use crate::text::one_line;
use crate::wal::{Lsn, Oid};

const MAPPINGS: &str = "SELECT source_oid, to_jsonb(state)::text, lineage::text, schema_name, \
    table_name, columns::text, key::text, filter, details::text, resume_at::text, target, source, basis \
    FROM waltee.tables JOIN waltee.positions USING (target, source)";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TableMapping {
    pub oid: Oid,
    pub state: TableState,
    /// Its name at the source, then those of the partitioned tables above it.
    pub lineage: Vec<QualifiedName>,
    /// The table that has its rows at the target.
    pub target: QualifiedName,
    /// The name at the target of each column, by its name at the source.
    pub columns: BTreeMap<String, String>,
    /// The key's columns, by their names at the source.
    pub key: Vec<String>,
    /// The settings that chose its rows and columns.
    pub filter: String,
    pub details: TableDetails,
    /// While it is stopped or catching up, it has the transactions before this and can go on there.
    pub resume_at: Option<Lsn>,
}

/// A mapping of any target and source.
#[derive(Clone)]
pub struct Sharer {
    pub owner: StateOwner,
    pub source_column: Option<String>,
    pub table: TableMapping,
}

impl TableMapping {
    /// Returns the mapping of a table that the target has no rows of.
    pub fn new(oid: Oid, state: TableState, lineage: Vec<QualifiedName>, filter: String) -> Self {
        let target = lineage[0].clone();
        let details = TableDetails {
            holds_rows: false,
            ..TableDetails::of_version_1(&lineage[..1])
        };
        let (columns, key) = Default::default();
        Self {
            oid,
            state,
            lineage,
            target,
            columns,
            key,
            filter,
            details,
            resume_at: None,
        }
    }

    pub fn name(&self) -> String {
        format!("{}.{}", self.lineage[0].0, self.lineage[0].1)
    }

    /// Whether only a copy can bring its rows up to date.
    pub fn awaits_copy(&self) -> bool {
        self.state == TableState::Copying
            || self.state == TableState::Stopped && self.resume_at.is_none()
    }

    /// Whether it is stopped until the sources agree again.
    pub fn is_in_conflict(&self) -> bool {
        self.details.stop.as_ref().is_some_and(|it| it.is_conflict)
    }

    pub fn await_copy(&mut self) {
        (self.state, self.resume_at, self.details.stop) = (TableState::Copying, None, None);
    }

    pub fn stop(&mut self, stop: &Stop, is_conflict: bool, resume_at: Option<Lsn>) {
        let lsn = match stop.skippable {
            Some(Skippable::Transaction(lsn)) => Some(lsn),
            _ => None,
        };
        self.details.stop = Some(TableStop {
            cause: stop.cause.clone(),
            remedy: stop.remedy.clone(),
            transaction: lsn.zip(stop.xid),
            row: stop.row.clone(),
            is_conflict,
        });
        (self.state, self.resume_at) = (TableState::Stopped, resume_at);
    }

    /// Returns why it is stopped, if it is.
    pub fn stopped(&self) -> Option<Stop> {
        let stop = self
            .details
            .stop
            .as_ref()
            .filter(|_| self.state == TableState::Stopped)?;
        Some(Stop {
            xid: stop.transaction.map(|it| it.1),
            skippable: stop.transaction.map(|it| Skippable::Transaction(it.0)),
            table: Some(one_line(self.name())),
            row: stop.row.clone(),
            ..Stop::new(&stop.cause, &stop.remedy)
        })
    }

    /// Returns the target's name for a column. A copy puts each under its own.
    pub fn target_column<'a>(&'a self, name: &'a str) -> &'a str {
        let mapped = self.columns.get(name).filter(|_| !self.awaits_copy());
        mapped.map_or(name, String::as_str)
    }

    /// Returns the source's name for the column whose values belong in the target's `column`.
    pub fn column_in(&self, column: &str) -> Option<&String> {
        let types = &self.details.types;
        match self.state.is_followed() {
            true if self.awaits_copy() && !types.is_empty() => {
                types.keys().find(|it| *it == column)
            }
            true => self.columns.iter().find(|it| it.1 == column).map(|it| it.0),
            false => None,
        }
    }
}

impl Sharer {
    /// Returns the SQL condition that its rows meet.
    pub fn rows(&self) -> String {
        rows_of(self.source_column.as_deref(), &self.owner.source)
    }
}

/// Returns the SQL condition that the rows of `source` meet.
pub fn rows_of(source_column: Option<&str>, source: &str) -> String {
    source_column.map_or("true".to_owned(), |it| {
        format!("{} = {}", quote(it), literal(source))
    })
}

impl StateTables<'_> {
    pub async fn mappings(&self) -> Result<Vec<TableMapping>> {
        let sql = format!("{MAPPINGS} WHERE target = $1 AND source = $2");
        self.query(&sql, &[]).await?.iter().map(mapping).collect()
    }

    /// Returns the mappings of all owners whose rows are in one of the target's `tables`.
    pub async fn sharers(&self, tables: &[QualifiedName]) -> Result<Vec<Sharer>> {
        let (schemas, names): (Vec<_>, Vec<_>) = tables.iter().cloned().unzip();
        let condition =
            "(schema_name, table_name) IN (SELECT * FROM unnest($1::text[], $2::text[]))";
        self.holding_rows(condition, &[&schemas, &names]).await
    }

    /// Returns the mappings of all owners whose rows the target shows under the name `table`.
    pub async fn shown_in(&self, table: &QualifiedName) -> Result<Vec<Sharer>> {
        let condition = "(schema_name, table_name) = ($1, $2) \
            OR details -> 'placed' @> jsonb_build_array(jsonb_build_array($1::text, $2::text))";
        let mut found = self.holding_rows(condition, &[&table.0, &table.1]).await?;
        found.retain(|it| it.table.target == *table || it.table.details.placed.contains(table));
        Ok(found)
    }

    /// Saves a mapping, and removes those no longer followed that led to the same table. Only
    /// [`StateOwner::advance_table`] moves a `resume_at` that is set.
    pub async fn save(&self, it: &TableMapping) -> Result<()> {
        let sql = "WITH former AS (DELETE FROM waltee.tables WHERE target = $1 AND source = $2 \
                AND source_oid <> $3 AND schema_name = $4 AND table_name = $5 AND state IN ('stale', 'dropped')), \
            outdated AS (DELETE FROM waltee.checks WHERE target = $1 AND source = $2 AND source_oid = $3 \
                AND ($7 OR $8 AND differences > 0)) \
            INSERT INTO waltee.tables AS t SELECT $1, $2, $3, j ->> 0, j -> 1, $4, $5, j -> 2, j -> 3, j ->> 4, \
                j -> 5, (j ->> 6)::pg_lsn FROM CAST($6::text AS jsonb) j \
            ON CONFLICT (target, source, source_oid) DO UPDATE \
            SET (state, lineage, schema_name, table_name, columns, key, filter, details, resume_at) = (excluded.state, \
                excluded.lineage, excluded.schema_name, excluded.table_name, excluded.columns, \
                excluded.key, excluded.filter, excluded.details, \
                CASE WHEN excluded.resume_at IS NOT NULL THEN greatest(t.resume_at, excluded.resume_at) END)";
        let (details, resume_at) = (
            stored::TableDetails::of(&it.details),
            it.resume_at.map(|it| it.to_string()),
        );
        let rest = json!([
            it.state, it.lineage, it.columns, it.key, it.filter, details, resume_at
        ])
        .to_string();
        let (is_gone, is_replaced) = (!it.state.is_followed(), it.state == TableState::Copying);
        let params: &Params = &[
            &it.oid.0,
            &it.target.0,
            &it.target.1,
            &rest,
            &is_gone,
            &is_replaced,
        ];
        self.query(sql, params).await.map(drop)
    }

    /// The lock keeps each mapping as it is until what was decided from it has committed.
    async fn holding_rows(&self, condition: &str, params: &Params<'_>) -> Result<Vec<Sharer>> {
        let sql = format!(
            "{MAPPINGS} WHERE {condition} ORDER BY target, source, source_oid FOR SHARE OF tables"
        );
        let mut sharers = Vec::new();
        for row in self.session.query(&sql, params).await? {
            sharers.push(Sharer {
                owner: StateOwner {
                    target: get(&row, 10)?,
                    source: get(&row, 11)?,
                },
                source_column: Basis(get(&row, 12)?).source_column().map(String::from),
                table: mapping(&row)?,
            });
        }
        sharers.retain(|it| it.table.details.holds_rows);
        Ok(sharers)
    }
}

fn mapping(row: &Row) -> Result<TableMapping> {
    let lineage: Vec<_> = serde_json::from_str(get(row, 2)?).map_err(damaged)?;
    let state = serde_json::from_str(get(row, 1)?).map_err(damaged)?;
    let levels = if state == TableState::Dropped {
        1
    } else {
        lineage.len()
    };
    let nameless = || damaged("a table has no name");
    let details = match get(row, 8)? {
        Some(json) => serde_json::from_str::<stored::TableDetails>(json)
            .map_err(damaged)?
            .load(),
        None => lineage.get(..levels).map(TableDetails::of_version_1),
    };
    Ok(TableMapping {
        oid: Oid(get(row, 0)?),
        state,
        details: (details.filter(|it| !it.placed.is_empty() && !lineage.is_empty()))
            .ok_or_else(nameless)?,
        lineage,
        target: (get(row, 3)?, get(row, 4)?),
        columns: serde_json::from_str(get(row, 5)?).map_err(damaged)?,
        key: serde_json::from_str(get(row, 6)?).map_err(damaged)?,
        filter: get(row, 7)?,
        resume_at: (get::<Option<&str>>(row, 9)?.map(str::parse).transpose()).map_err(damaged)?,
    })
}
