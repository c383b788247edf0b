//! Recording the rows that the trail lacks, from a snapshot at the standby.
//!
//! The feed is brought to the snapshot's position, and waits there while each table is recorded in a
//! transaction of its own. After a crash, the tables that are left get a new snapshot.

use std::time::{Duration, Instant};

use rustc_hash::FxHashSet;
use tracing::{error, info};

use super::entries::{Entries, Entry, Moment};
use super::tables::{TrailTables, load_versions};
use super::trail::Trail;
use crate::change::{Operation, RowChange};
use crate::names::Pattern;
use crate::targets::PostgresConfig;
use crate::targets::feed::Feed;
use crate::targets::halt::{Halt, Result, Retries};
use crate::targets::postgres::pipeline::{BatchStatements, Pipeline};
use crate::targets::postgres::scope::Scope;
use crate::targets::postgres::standby::{Baseline, BaselineTable, ListedTable, moment_before};
use crate::targets::postgres::state::{StateOwner, connect};
use crate::targets::worker::Worker;
use crate::wal::{Lsn, Oid};

const SHORTEST_PAUSE: Duration = Duration::from_millis(200);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// After a round, the stream has the target to itself for this many times as long as that took.
const REST_FACTOR: u32 = 4;
/// Entries are sent when they take this much memory.
const PIECE_SIZE: usize = 2 << 20;

pub struct Baselines<'a> {
    worker: &'a Worker,
    /// The snapshot that the feed is on its way to.
    awaited: Option<Baseline<'a>>,
    rested: Instant,
    retries: Retries,
    /// The tables whose rows cannot be recorded until an operator acts.
    stopped: FxHashSet<Oid>,
}

/// What a round writes to.
struct Recorder<'a, 'b> {
    trail: &'a mut Trail,
    tables: &'a mut TrailTables,
    entries: &'a mut Entries,
    pipeline: &'a mut Pipeline<'b>,
}

impl<'a> Baselines<'a> {
    pub fn new(worker: &'a Worker) -> Self {
        worker.status.send_modify(|it| it.stopped_tables.clear());
        Self {
            worker,
            awaited: None,
            rested: Instant::now(),
            retries: Retries::new(SHORTEST_PAUSE, LONGEST_PAUSE),
            stopped: FxHashSet::default(),
        }
    }

    /// Takes the next steps. All that the feed has delivered must be committed or in flight.
    pub async fn advance(
        &mut self,
        trail: &mut Trail,
        tables: &mut TrailTables,
        entries: &mut Entries,
        feed: &mut Feed<'_>,
        pipeline: &mut Pipeline<'_>,
    ) -> Result<()> {
        let started = Instant::now();
        if self.awaited.is_none() && self.show_backlog(tables) && started >= self.rested {
            match Baseline::take(self.worker, feed.position()).await {
                Ok(baseline) => feed.set_limit(self.awaited.insert(baseline).position.lsn),
                Err(halt) => self.rest(started, Some(halt))?,
            }
        }
        if let Some(baseline) = self
            .awaited
            .take_if(|it| it.position.lsn <= feed.position().lsn)
        {
            let recorder = Recorder {
                trail,
                tables,
                entries,
                pipeline,
            };
            let obstacle = self.record(&baseline, recorder, feed).await?;
            feed.set_limit(Lsn::MAX);
            self.rest(started, obstacle)?;
            self.show_backlog(tables);
        }
        Ok(())
    }

    /// Shows in the status whether a round is due, and returns that.
    fn show_backlog(&self, tables: &TrailTables) -> bool {
        let count = tables.awaiting_baseline().difference(&self.stopped).count();
        let is_due = count > 0 || !tables.is_listed;
        self.worker.status.send_if_modified(|status| {
            let before = status.copying.clone();
            match is_due {
                true => status.copying.get_or_insert_default().tables = count,
                false => status.copying = None,
            }
            status.copying != before
        });
        is_due
    }

    fn rest(&mut self, started: Instant, obstacle: Option<Halt>) -> Result<()> {
        let mut pause = SHORTEST_PAUSE.max(started.elapsed() * REST_FACTOR);
        match &obstacle {
            Some(Halt::Retry) => return Err(Halt::Retry),
            Some(halt) => pause = pause.max(self.retries.failed(halt.to_string())),
            None => self.retries.reset(),
        }
        self.rested = Instant::now() + pause;
        let waiting = obstacle.map(|it| it.to_string());
        (self.worker.status).send_modify(|it| it.copying.get_or_insert_default().waiting = waiting);
        Ok(())
    }

    /// Records the tables that are due, and returns what kept one for a later round.
    async fn record(
        &mut self,
        baseline: &Baseline<'_>,
        mut to: Recorder<'_, '_>,
        feed: &Feed<'_>,
    ) -> Result<Option<Halt>> {
        let (lsn, earliest) = (baseline.position.lsn, to.trail.newest.unwrap_or_default());
        let time = match moment_before(&self.worker.source, lsn, baseline.time).await {
            // It must not answer for a time before a change that it reflects.
            Ok(time) => time.max(earliest),
            Err(halt) => return Ok(Some(halt)),
        };
        let owner = StateOwner::of(self.worker);
        let epoch = to
            .trail
            .begin_epoch(&owner.on(to.pipeline.transaction().await?))
            .await?;
        to.trail.note_time(time);
        to.trail.complete(time);
        to.tables.moment = Moment {
            epoch,
            lsn,
            time,
            ..Moment::default()
        };
        to.tables.scope = Scope::of(self.worker, lsn);
        to.tables.relist(&baseline.tables, &baseline.partly_logged);
        to.commit(feed).await?;

        let due: FxHashSet<_> = to.tables.awaiting_baseline() - &self.stopped;
        let due: Vec<_> = baseline
            .tables
            .iter()
            .filter(|it| due.contains(&it.oid))
            .collect();
        baseline.show_total(due.iter().copied());
        let mut obstacle = None;
        for listed in due {
            to.pipeline
                .transaction()
                .await?
                .script("SAVEPOINT baseline")
                .await?;
            if let Err(halt) = to.record_table(baseline, listed).await {
                to.entries.take_certain();
                to.pipeline
                    .transaction()
                    .await?
                    .script("ROLLBACK TO baseline")
                    .await?;
                match halt.stopping(listed.oid, &listed.lineage) {
                    Halt::Stopped(mut stop) => {
                        stop.cause = format!("its baseline cannot be taken: {}", stop.cause);
                        error!("stopped: {stop}");
                        self.stopped.insert(listed.oid);
                        self.worker
                            .status
                            .send_modify(|it| it.stopped_tables.push(*stop));
                    }
                    halt => obstacle = Some(halt),
                }
            }
            to.commit(feed).await?;
            if baseline.is_lost() {
                break;
            }
        }
        Ok(obstacle)
    }
}

impl Recorder<'_, '_> {
    async fn record_table(&mut self, baseline: &Baseline<'_>, listed: &ListedTable) -> Result<()> {
        let planned = baseline.plan(listed).await?;
        let BaselineTable { table, plan } = &planned;
        let (encoding, mut rows) = (baseline.database.encoding, 0_u64);
        let mut reading = baseline.rows(&planned);
        while let Some(row) = reading.next().await? {
            let (operation, old, new) = (Operation::Insert, None, Some(row));
            let change = RowChange {
                operation,
                table,
                old,
                new,
            };
            self.entries
                .push_row(&self.tables.moment, "baseline", change, encoding)?;
            rows += 1;
            if self.entries.size() >= PIECE_SIZE {
                self.send().await?;
            }
        }
        let (schema, name) = &listed.lineage[0];
        let entry = Entry {
            operation: "table_recorded",
            table: Some((listed.oid, schema.as_bytes(), name.as_bytes())),
            detail: Some(serde_json::json!({"rows": rows})),
            ..Entry::default()
        };
        self.entries.push(&self.tables.moment, &entry);
        self.send().await?;
        self.tables.begin_baseline(&plan.definition);
        info!("recorded a baseline of {table}, with {rows} rows");
        Ok(())
    }

    async fn send(&mut self) -> Result<()> {
        let statement = self.entries.take_certain();
        Ok(self
            .pipeline
            .transaction()
            .await?
            .run(statement.as_slice())
            .await?)
    }

    async fn commit(&mut self, feed: &Feed<'_>) -> Result<()> {
        let mut statements = BatchStatements::default();
        statements.dependent.extend(self.tables.take_statement());
        statements
            .dependent
            .push(self.trail.statement(feed.position(), self.tables));
        self.pipeline.commit(statements, feed.progress()).await
    }
}

/// Has the next run record a new baseline of one table, given as `schema.name`, or of all.
pub async fn request_baseline(
    worker: &Worker,
    config: &PostgresConfig,
    table: Option<&str>,
) -> Result<()> {
    let (session, owner) = (connect(config).await?, StateOwner::of(worker));
    let (state, scope) = (owner.on(&session), Scope::of(worker, Lsn::MAX));
    let mut versions = load_versions(&state).await?;
    let tables = TrailTables::new(owner.clone(), scope, versions.clone());
    versions.retain(|it| it.1.is_followed());
    if let Some(pattern) = table.map(Pattern::of_stored) {
        let names = versions
            .iter()
            .map(|(_, it)| [&it.schema_name, &it.table_name]);
        pattern.find(names).map_err(|unmatched| {
            Halt::stop(
                format!("the trail has no table {unmatched}"),
                "give its schema and name at the source",
            )
        })?;
        versions.retain(|it| pattern.matches_table(&tables.lineage(it.1.table_oid)));
    }
    let numbers: Vec<_> = versions.iter().map(|it| it.0).collect();
    let sql = "UPDATE waltee.history_tables SET baseline_due = true WHERE (target, source) = ($1, $2) AND number = ANY ($3)";
    state.query(sql, &[&numbers]).await.map(drop)
}
