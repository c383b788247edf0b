//! Comparing one table.

use futures_util::future::try_join;

use super::digests::{DifferingRange, Digests};
use super::narrow::{Differences, LineLayout, Rows};
use super::repair;
use super::report::{Reporter, TableOutcome};
use super::round::Round;
use super::side::Side;
use crate::apply::{ApplyError, SnapshotTable, TargetTable, as_at_source, quote};
use crate::change::Operation;
use crate::targets::Verdict;
use crate::targets::halt::{Halt, Result};
use crate::targets::postgres::mapping::{TableMapping, rows_of};
use crate::targets::postgres::standby::{CopyPlan, CopyReader, ListedTable, standby_failure};
use crate::targets::postgres::stored::TableState;

const PROGRESS_ROWS: u64 = 1 << 16;

/// A table at the source and at the target, as a round's snapshots have them.
struct TablePair<'a> {
    round: &'a Round<'a>,
    plan: CopyPlan,
    mapping: TableMapping,
    target: TargetTable,
    /// The target's table, for a lock.
    copy: SnapshotTable,
    layout: LineLayout,
    sides: [Side<'a>; 2],
}

impl TableOutcome {
    pub fn unknown(
        round: &Round,
        (schema, name): &(String, String),
        problem: impl ToString,
    ) -> Self {
        Self {
            table: format!("{schema}.{name}"),
            verdict: Verdict::Unknown,
            position: round.position.lsn.to_string(),
            rows: 0,
            differences: 0,
            repaired: 0,
            problem: Some(problem.to_string()),
        }
    }
}

/// Returns `None` if DDL has overtaken a snapshot. With `repair`, the differences are mended as they
/// are found, which only another comparison can confirm.
pub async fn compare(
    round: &Round<'_>,
    listed: &ListedTable,
    repair: bool,
    reporter: &Reporter,
) -> Result<Option<TableOutcome>> {
    let unknown = |problem: &str| TableOutcome::unknown(round, &listed.lineage[0], problem);
    let mapping = round
        .mappings
        .get(&listed.oid)
        .filter(|it| it.state.is_followed());
    if let Some(reason) = why_not(round, mapping) {
        return Ok(Some(unknown(reason)));
    }
    let plan = match CopyPlan::new(listed, &round.standby, &round.scope).await {
        Err(Halt::Stopped(stop)) => return Ok(Some(unknown(&stop.to_string()))),
        planned => planned?,
    };
    let Some(plan) = plan else { return Ok(None) };
    let unfollowed = || {
        TableMapping::new(
            listed.oid,
            TableState::Consistent,
            listed.lineage.clone(),
            String::new(),
        )
    };
    let mapping = mapping.cloned().unwrap_or_else(unfollowed);
    let lack = |target: &TargetTable| {
        let columns = plan
            .definition
            .columns
            .iter()
            .map(|it| mapping.target_column(&it.name));
        columns
            .chain(round.config.source_column.as_deref())
            .find_map(|it| target.require(it).err())
    };
    let lack = match TargetTable::describe(&round.target, &mapping.target).await? {
        None => format!(
            "the target has no table {}.{}",
            mapping.target.0, mapping.target.1
        ),
        Some(target) => match lack(&target) {
            Some(error) => error.to_string(),
            None => {
                return TablePair::new(round, plan, mapping, target)
                    .compare(unknown(""), repair, reporter)
                    .await;
            }
        },
    };
    if !round.standby.lock(&plan.table).await? {
        return Ok(None);
    }
    let rows = round
        .standby
        .query_one(&format!("SELECT count(*) FROM {}", plan.rows()), &[])
        .await?;
    round.standby.unlock().await?;
    let rows = rows.get::<_, i64>(0).unsigned_abs();
    // Under `copy = false`, the target gets a table or a column with its first row.
    Ok(Some(match rows == 0 && !round.config.copy {
        true => TableOutcome {
            verdict: Verdict::Equal,
            problem: None,
            ..unknown("")
        },
        false => TableOutcome {
            verdict: Verdict::Different,
            rows,
            differences: rows.max(1),
            ..unknown(&format!("{lack}; run waltee target recopy --table"))
        },
    }))
}

/// Returns why the target's rows are not meant to be the source's.
fn why_not(round: &Round, mapping: Option<&TableMapping>) -> Option<&'static str> {
    let filter = &round.scope.filter;
    let operations = [
        Operation::Insert,
        Operation::Update,
        Operation::Delete,
        Operation::Truncate,
    ];
    Some(match mapping.map(|it| it.state) {
        _ if filter.whole_transactions => {
            "under deliver = \"transactions\", no condition tells which rows the target has"
        }
        _ if !operations.into_iter().all(|it| filter.allows(it)) => {
            "the target's operations leave out some of its changes"
        }
        Some(TableState::Stopped) => "it is stopped; waltee status gives cause and remedy",
        Some(TableState::Copying | TableState::Resuming) => {
            "it is stale until it has been copied or has caught up"
        }
        None if !round.is_listed => "it has not been copied yet",
        _ => return None,
    })
}

impl<'a> TablePair<'a> {
    /// `target` must have the columns.
    fn new(
        round: &'a Round<'a>,
        plan: CopyPlan,
        mapping: TableMapping,
        target: TargetTable,
    ) -> Self {
        let (mut columns, key) = (plan.definition.columns.clone(), &plan.definition.key);
        columns.sort_by_key(|column| {
            key.iter()
                .position(|it| *it == column.name)
                .unwrap_or(usize::MAX)
        });
        let pairs = columns
            .iter()
            .filter_map(|it| Some((it, target.column(mapping.target_column(&it.name))?)));
        let (names, values): (Vec<_>, Vec<_>) = pairs
            .map(|(source, held)| {
                let value = quote(&held.name);
                let text = source
                    .data_type
                    .as_ref()
                    .and_then(|it| as_at_source(&value, &held.data_type, it));
                (held.name.clone(), text.unwrap_or(value))
            })
            .unzip();
        let own_rows = rows_of(round.config.source_column.as_deref(), &round.owner.source);
        let encoding = round.encoding;
        let sides = [
            Side {
                client: &round.standby.0,
                failure: standby_failure,
                values: columns.iter().map(|it| quote(&it.name)).collect(),
                rows: plan.rows(),
                encoding,
            },
            Side {
                client: &round.target.client,
                failure: target_failure,
                values,
                rows: format!("{} WHERE {own_rows}", target.only()),
                encoding,
            },
        ];
        let layout = LineLayout {
            table: mapping.name(),
            key_width: key.len(),
            columns: columns.into_iter().map(|it| it.name).collect(),
            encoding,
        };
        let copy = SnapshotTable {
            oid: target.oid,
            name: target.quoted(),
            columns: names,
        };
        Self {
            round,
            plan,
            mapping,
            target,
            copy,
            layout,
            sides,
        }
    }

    fn compared(&self) -> repair::ComparedTable<'_> {
        let Self {
            round,
            plan,
            mapping,
            target,
            ..
        } = self;
        repair::ComparedTable {
            round,
            plan,
            mapping,
            target,
            target_rows: &self.sides[1].rows,
        }
    }

    async fn compare(
        &self,
        mut outcome: TableOutcome,
        repair: bool,
        reporter: &Reporter,
    ) -> Result<Option<TableOutcome>> {
        let [mut source, mut target] =
            [(); 2].map(|()| Digests::new(self.layout.key_width, self.plan.pages));
        let read_source = |line: &[u8]| {
            source.add(line);
            if source.rows % PROGRESS_ROWS == 0 {
                reporter.progress(source.rows);
            }
        };
        if !self
            .read(false, read_source, |line| target.add(line))
            .await?
        {
            return Ok(None);
        }
        (outcome.rows, outcome.problem) = (source.rows, None);
        let ranges = source.differing(&target);
        let mut rest = &ranges[..];
        while !rest.is_empty() {
            let Some(mut found) = self
                .narrow(&source, self.layout.next_pass(&mut rest))
                .await?
            else {
                return Ok(None);
            };
            outcome.differences += found.count;
            for finding in std::mem::take(&mut found.findings) {
                reporter.send(finding).await;
            }
            if repair && outcome.problem.is_none() {
                match repair::mend(&self.compared(), &found).await {
                    Err(Halt::Stopped(stop)) => {
                        outcome.problem = Some(format!(
                            "it cannot be repaired: {}; run waltee target recopy --table",
                            stop.cause
                        ))
                    }
                    Err(Halt::Retry) => {}
                    mended => mended?,
                }
            }
        }
        outcome.verdict = if ranges.is_empty() {
            Verdict::Equal
        } else {
            Verdict::Different
        };
        Ok(Some(outcome))
    }

    async fn narrow(
        &self,
        digests: &Digests,
        ranges: &[DifferingRange],
    ) -> Result<Option<Differences>> {
        let mut is_wanted = vec![false; digests.range_count()];
        ranges.iter().for_each(|it| is_wanted[it.index] = true);
        let add = |rows: &mut Rows, line: &[u8]| {
            let (version, values) = line.split_at(memchr::memchr(b'\t', line).unwrap_or(0));
            let values = values.get(1..).unwrap_or_default();
            if is_wanted[digests.range_of(values)] {
                self.layout.add(rows, version, values);
            }
        };
        let (mut source, mut target) = <(Rows, Rows)>::default();
        let is_read = self
            .read(
                true,
                |line| add(&mut source, line),
                |line| add(&mut target, line),
            )
            .await?;
        Ok(is_read.then(|| self.layout.compare(source, target)))
    }

    /// Reads both sides at once. Returns `false` if DDL has overtaken a snapshot.
    async fn read(
        &self,
        versions: bool,
        source: impl FnMut(&[u8]),
        target: impl FnMut(&[u8]),
    ) -> Result<bool> {
        let (round, [at_source, at_target]) = (self.round, &self.sides);
        // The target's lock comes first. A wait for it must not hold up the standby's replay.
        if !self
            .copy
            .lock(at_target.client)
            .await
            .map_err(target_failure)?
        {
            return Ok(false);
        }
        let is_locked = round.standby.lock(&self.plan.table).await?;
        if is_locked {
            try_join(
                at_source.read(versions, source),
                at_target.read(versions, target),
            )
            .await?;
            round.standby.unlock().await?;
        }
        SnapshotTable::unlock(at_target.client)
            .await
            .map_err(target_failure)?;
        match round
            .pair
            .source
            .standby
            .as_ref()
            .filter(|_| is_locked && self.plan.has_user_types())
        {
            Some(standby) => {
                self.plan
                    .prints_as_planned(
                        &CopyReader::open(standby, &round.pair.config.database).await?,
                    )
                    .await
            }
            None => Ok(is_locked),
        }
    }
}

fn target_failure(error: tokio_postgres::Error) -> Halt {
    ApplyError::from(error).into()
}
