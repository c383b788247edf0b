//! Mending the rows that a comparison has found.
//!
//! The feed has gone on since they were found, so it is held once more, at a new position. A version
//! of a row that is still there has not been touched by any change in between: the target still
//! lacks it if it is the source's, and still has it in excess if it is the target's. Whatever was
//! touched is left to the next comparison.

use super::narrow::Differences;
use super::round::Round;
use super::side::has_version;
use crate::apply::TargetTable;
use crate::targets::halt::{Halt, Result};
use crate::targets::postgres::mapping::TableMapping;
use crate::targets::postgres::stage::Stage;
use crate::targets::postgres::standby::{CopyPlan, CopyReader};

/// It changes when the table is copied again, altered or rewritten.
const HISTORY: &str = "SELECT concat((SELECT xmin FROM waltee.tables WHERE target = $1 AND source = $2 AND source_oid = $3),
    ARRAY(SELECT relfilenode FROM pg_class WHERE oid = $4 OR oid IN (SELECT relid FROM pg_partition_tree($4)) ORDER BY oid))";

pub struct ComparedTable<'a> {
    pub round: &'a Round<'a>,
    pub plan: &'a CopyPlan,
    pub mapping: &'a TableMapping,
    pub target: &'a TargetTable,
    /// What follows `FROM` in a query for the source's rows at the target.
    pub target_rows: &'a str,
}

/// Fails with [`Halt::Retry`] if the rows can no longer be told by their versions.
pub async fn mend(table: &ComparedTable<'_>, found: &Differences) -> Result<()> {
    let (plan, before) = (table.plan, table.round);
    if table.target.has_triggers {
        return Err(Halt::stop(
            "its triggers or foreign keys at the target would fire",
            "",
        ));
    }
    let (round, _held) = Round::open(before.pair, before.config).await?;
    let is_same = history(table, before).await? == history(table, &round).await?
        && file(table, &before.standby).await? == file(table, &round.standby).await?;
    if !is_same || !round.standby.lock(&plan.table).await? {
        return Err(Halt::Retry);
    }
    // No copy has a number so high.
    let (target, stage) = (
        &round.target,
        Stage(getrandom::u64().map_err(Halt::waiting)? as i64 & i64::MAX | 1 << 62),
    );
    target.script("SET CONSTRAINTS ALL DEFERRED").await?;
    stage.create(target, plan).await?;
    stage
        .fill(
            &round.standby,
            target,
            plan,
            &has_version(&found.lacking),
            round.encoding,
        )
        .await?;
    round.standby.unlock().await?;
    target
        .script(&format!(
            "DELETE FROM {} AND {}",
            table.target_rows,
            has_version(&found.surplus)
        ))
        .await?;
    let source_column = round
        .config
        .source_column
        .as_deref()
        .map(|it| (it, &*round.owner.source));
    stage
        .insert_into(
            target,
            table.target,
            (table.mapping, &plan.definition),
            source_column,
        )
        .await?;
    Ok(target
        .script(&format!("DROP TABLE {stage}; COMMIT"))
        .await?)
}

async fn history(table: &ComparedTable<'_>, round: &Round<'_>) -> Result<Option<String>> {
    let rows = round
        .state()
        .query(HISTORY, &[&table.mapping.oid.0, &table.target.oid])
        .await?;
    Ok(rows.first().map(|it| it.get(0)))
}

async fn file(table: &ComparedTable<'_>, standby: &CopyReader) -> Result<Option<u32>> {
    let rows = standby
        .query(
            "SELECT relfilenode FROM pg_class WHERE oid = $1",
            &[&table.mapping.oid.0],
        )
        .await?;
    Ok(rows.first().map(|it| it.get(0)))
}
