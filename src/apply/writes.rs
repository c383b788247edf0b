//! The writes at the target that one change to a row comes to.

use std::sync::Arc;

use smallvec::{SmallVec, smallvec};

use super::batch::{MirroredTable, NetBatch};
use super::{ApplyError, ApplySession, BoundStatement, values_at, with_old_key};
use crate::change::{OldRow, Operation, Row, RowChange, Value};

/// The writes that make up one change, each an old and a new row as for `Binding::statement`.
type Writes<'a> = SmallVec<[(Option<Row<'a>>, Option<Row<'a>>); 3]>;

/// Applies the change by itself. That tells a row that is missing from one for which the target
/// computes other values, and lets an update set a column that is `GENERATED ALWAYS AS IDENTITY`.
pub async fn apply_alone(
    session: &mut ApplySession,
    table: &MirroredTable,
    change: RowChange<'_>,
) -> Result<(), ApplyError> {
    let (target, checked) = (&table.binding.target, statements(table, change)?);
    if !target
        .columns
        .iter()
        .any(|it| it.generated || it.always_identity)
    {
        return session.run(&checked).await;
    }
    session.script("SAVEPOINT alone").await?;
    match session.run(&checked).await {
        Err(ApplyError::MissingRow) if change.operation != Operation::Delete => {
            session.script("ROLLBACK TO alone").await?
        }
        outcome => return outcome.and(session.script("RELEASE alone").await),
    }
    let settings = target.identity_settings(session).await?;
    let set = |how: &str| String::from_iter(settings.iter().map(|it| format!("{it} {how};")));
    session
        .script(&format!(
            "SET CONSTRAINTS ALL IMMEDIATE; {}",
            set("BY DEFAULT")
        ))
        .await?;
    let table = MirroredTable {
        binding: table.binding.setting_identity(),
        ..*table
    };
    match session.run(&statements(&table, change)?).await {
        Ok(()) => {
            session
                .script(&format!(
                    "{} SET CONSTRAINTS ALL DEFERRED; RELEASE alone",
                    set("ALWAYS")
                ))
                .await
        }
        Err(ApplyError::MissingRow) => {
            session.script("ROLLBACK TO alone").await?;
            let removal = with_old_key(change)?
                .old
                .map(|old| table.binding.statement(Some(old.row()), None));
            let is_there = session.run(removal.transpose()?.as_slice()).await;
            session.script("ROLLBACK TO alone; RELEASE alone").await?;
            is_there.and(Err(target.computed_otherwise()))
        }
        failed => failed,
    }
}

/// Adds the change to the batch. Returns `false` if it must be applied by itself, after the batch.
#[inline]
pub fn merge(
    batch: &mut NetBatch,
    table: &Arc<MirroredTable>,
    change: RowChange,
) -> Result<bool, ApplyError> {
    if table.binding.target.has_triggers {
        (statements(table, change)?.into_iter()).for_each(|it| batch.push_in_order(table, it));
        return Ok(true);
    }
    let old_is_whole = matches!(change.old, Some(OldRow::Whole(_))) && !table.filtered;
    let (key, mut buffer) = (&table.binding.key, Vec::new());
    let writes = writes(table, change, key.is_empty(), &mut buffer)?;
    Ok(writes.into_iter().all(|(old, new)| {
        let keeps_key =
            (old.zip(new)).is_none_or(|(old, new)| values_at(old, key).eq(values_at(new, key)));
        keeps_key && batch.merge(table, old, new, old_is_whole)
    }))
}

/// Returns the statements that apply the change by itself.
pub fn statements(
    table: &MirroredTable,
    change: RowChange,
) -> Result<Vec<BoundStatement>, ApplyError> {
    let mut buffer = Vec::new();
    let writes = writes(table, change, false, &mut buffer)?.into_iter();
    writes
        .map(|(old, new)| {
            Ok(table.allow_missing_row(table.binding.statement(old, new)?, new.is_none()))
        })
        .collect()
}

/// Breaks a change into writes. With `replace` or under a filter, an update becomes a delete and an
/// insert if all of its values are known. Under a filter, an insert first deletes its key.
#[inline]
fn writes<'a>(
    table: &MirroredTable,
    change: RowChange<'a>,
    replace: bool,
    buffer: &'a mut Vec<u8>,
) -> Result<Writes<'a>, ApplyError> {
    let RowChange { old, mut new, .. } = with_old_key(change)?;
    let is_whole = |row: Row| row.values().all(|it| it != Value::Unchanged);
    let replace = replace || table.filtered;
    if let (true, Some(OldRow::Whole(before)), Some(row)) = (replace, old, new)
        && !is_whole(row)
    {
        new = Some(Row::write(row.filled_from(before), buffer));
    }
    let lacks_values = match old {
        Some(old) => table.binding.key.is_empty() && !is_whole(old.row()),
        None => table.filtered && !new.is_some_and(is_whole),
    };
    if lacks_values {
        return Err(ApplyError::MissingValue);
    }
    let key_may_exist = table.filtered && !table.binding.key.is_empty();
    Ok(match old.map(OldRow::row) {
        None if key_may_exist => smallvec![(new, None), (None, new)],
        old if old.is_none() || !replace || !new.is_some_and(is_whole) => smallvec![(old, new)],
        old if key_may_exist => smallvec![(old, None), (new, None), (None, new)],
        old => smallvec![(old, None), (None, new)],
    })
}
