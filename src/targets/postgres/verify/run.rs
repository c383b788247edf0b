//! Comparing many tables, in as many rounds as DDL and repairs make necessary.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use tokio::sync::mpsc;

use super::checks::Checks;
use super::report::{Finding, Reporter, TableOutcome, VerifyRequest};
use super::round::Round;
use super::{large_objects, table};
use crate::names::{Lineage, Pattern, QualifiedName};
use crate::targets::halt::{Halt, Result};
use crate::targets::postgres::mapping::TableMapping;
use crate::targets::postgres::standby::{self, ListedTable};
use crate::targets::postgres::stored::TableState;
use crate::targets::worker::Pair;
use crate::targets::{PostgresConfig, Verdict};
use crate::wal::Oid;

/// How often one table is begun, when DDL overtakes it or a repair leaves differences.
const MAX_ATTEMPTS: u32 = 5;

pub struct Verification<'a> {
    pair: &'a Pair,
    config: &'a PostgresConfig,
    repair: bool,
    reporter: Reporter,
    /// The tables that are not done.
    pending: BTreeMap<Oid, Pending>,
}

#[derive(Default)]
struct Pending {
    attempts: u32,
    /// The differences before the first repair.
    found: u64,
}

/// Compares the tables that `request` names. The findings may hold keys of rows.
pub async fn run(
    pair: &Pair,
    request: &VerifyRequest,
    findings: mpsc::Sender<Finding>,
) -> Result<()> {
    let config =
        (pair.config.mirror()).ok_or_else(|| Halt::waiting("this kind of target holds no copy"))?;
    let mut verification = Verification::new(pair, config, request.repair, Some(findings));
    let round = Round::open(pair, config).await?.0;
    let listed = verification.list(&round).await?;
    let pattern = request.table.as_deref().map(Pattern::of_stored);
    let unlisted = round
        .mappings
        .values()
        .filter(|it| is_expected(&round, it) && listed.iter().all(|table| table.oid != it.oid));
    if let Some(pattern) = &pattern {
        let names = listed
            .iter()
            .flat_map(|it| &it.lineage)
            .chain(unlisted.clone().flat_map(|it| &it.lineage));
        let found = pattern.find(names.map(|(schema, name)| [schema, name]));
        found.map_err(|unmatched| {
            Halt::waiting(format!(
                "the target follows no table {unmatched}; give its schema and name at the source"
            ))
        })?;
    }
    let is_chosen = |lineage: &Lineage| pattern.as_ref().is_none_or(|it| it.matches_table(lineage));
    let unlisted: Vec<QualifiedName> = unlisted
        .filter(|it| is_chosen(&it.lineage))
        .map(|it| it.lineage[0].clone())
        .collect();
    for name in &unlisted {
        let problem =
            "the source has no such table that is logged, and the target keeps its earlier rows";
        verification
            .reporter
            .send(Finding::Table(TableOutcome::unknown(&round, name, problem)))
            .await;
    }
    verification.choose(
        listed
            .iter()
            .filter(|it| is_chosen(&it.lineage))
            .map(|it| it.oid),
    );
    verification.go_on(round, &listed, Duration::MAX).await?;
    while !verification.is_done() {
        verification.next_round(Duration::MAX).await?;
    }
    Ok(())
}

/// Whether the target shows rows of a table that it takes the source to have.
fn is_expected(round: &Round, table: &TableMapping) -> bool {
    table.state != TableState::Dropped
        && table.details.holds_rows
        && round.scope.selects(table.oid, &table.lineage)
}

impl<'a> Verification<'a> {
    pub fn new(
        pair: &'a Pair,
        config: &'a PostgresConfig,
        repair: bool,
        findings: Option<mpsc::Sender<Finding>>,
    ) -> Self {
        Self {
            pair,
            config,
            repair,
            reporter: Reporter {
                findings,
                ..Reporter::default()
            },
            pending: BTreeMap::new(),
        }
    }

    /// Returns the tables that the mirror is to have.
    pub async fn list(&self, round: &Round<'_>) -> Result<Vec<ListedTable>> {
        let (mut listed, views) = (
            standby::tables(&round.standby, &round.scope).await?,
            round.target.materialized_views().await?,
        );
        listed.retain(|it| !views.contains(&it.lineage[0]));
        if self.pair.has_large_objects() {
            listed.insert(0, ListedTable::of_large_objects());
        }
        Ok(listed)
    }

    pub fn choose(&mut self, tables: impl Iterator<Item = Oid>) {
        self.pending = tables.map(|oid| (oid, Pending::default())).collect();
        self.reporter.tables = self.pending.len();
    }

    pub fn is_done(&self) -> bool {
        self.pending.is_empty()
    }

    pub async fn next_round(&mut self, longest: Duration) -> Result<()> {
        let round = Round::open(self.pair, self.config).await?.0;
        let listed = self.list(&round).await?;
        self.go_on(round, &listed, longest).await
    }

    /// Compares pending tables. It begins none once the round has lasted for `longest`.
    pub async fn go_on(
        &mut self,
        round: Round<'_>,
        listed: &[ListedTable],
        longest: Duration,
    ) -> Result<()> {
        let (started, checks) = (Instant::now(), Checks::open(self.pair, self.config).await?);
        checks
            .keep_only(listed.iter().map(|it| it.oid).collect())
            .await?;
        self.pending
            .retain(|oid, _| listed.binary_search_by_key(oid, |it| it.oid).is_ok());
        for table in listed {
            let Some(mut pending) = self.pending.remove(&table.oid) else {
                continue;
            };
            let (schema, name) = &table.lineage[0];
            (self.reporter.table, pending.attempts) =
                (format!("{schema}.{name}"), pending.attempts + 1);
            self.reporter.progress(0);
            let is_last = pending.attempts == MAX_ATTEMPTS;
            // The rows that a repair has left were named before.
            let silent = Reporter::default();
            let reporter = if pending.found > 0 {
                &silent
            } else {
                &self.reporter
            };
            let repair = self.repair && !is_last;
            let compared = match table.oid {
                Oid::LARGE_OBJECT_RELATION => {
                    large_objects::compare(&round, table, repair, reporter).await
                }
                _ => table::compare(&round, table, repair, reporter).await,
            };
            let unknown =
                |problem: &str| Some(TableOutcome::unknown(&round, &table.lineage[0], problem));
            let is_spoilt = compared.is_err();
            let outcome = match compared {
                Ok(Some(it))
                    if repair && it.verdict == Verdict::Different && it.problem.is_none() =>
                {
                    pending.found = pending.found.max(it.differences);
                    None
                }
                Ok(Some(it)) => Some(TableOutcome {
                    repaired: pending.found.saturating_sub(it.differences),
                    ..it
                }),
                _ if !is_last => None,
                Ok(None) => unknown("it was altered each time that it was read; try again"),
                Err(Halt::Stopped(stop)) => unknown(&stop.cause),
                Err(halt) => unknown(&halt.to_string()),
            };
            if let Some(outcome) = outcome {
                checks.record(table.oid, &outcome).await?;
                self.reporter.send(Finding::Table(outcome)).await;
                self.reporter.done += 1;
            } else {
                self.pending.insert(table.oid, pending);
            }
            if is_spoilt || started.elapsed() > longest {
                break;
            }
        }
        Ok(())
    }
}
