//! Turning the feed into entries and versions, and noting where it has holes.

use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use tracing::warn;

use super::baselines::Baselines;
use super::entries::{Entries, Entry, Moment};
use super::install;
use super::stored::Knowledge;
use super::tables::{TrailTables, load_versions};
use super::trail::{Continuity, Trail, TrailEnd};
use crate::apply::{BoundStatement, qualified};
use crate::change::{
    Change, Event, LargeObjectEvent, Operation, Outcome, SchemaEvent, Table, TableKind, Transaction,
};
use crate::format::{LineWriter, position};
use crate::names::{QualifiedName, utf8};
use crate::targets::TargetSource;
use crate::targets::feed::{Feed, Omission};
use crate::targets::halt::{Halt, Result};
use crate::targets::postgres::pipeline::{BatchStatements, OwnedTask, Pipeline};
use crate::targets::postgres::scope::Scope;
use crate::targets::postgres::sink::ApplySink;
use crate::targets::postgres::state::{CREATION_LOCK, StateOwner};
use crate::targets::slot::FeedPosition;
use crate::targets::worker::Worker;
use crate::wal::{Lsn, Timestamp};

/// How often the primary is asked where it stands, by which an idle trail is known to be complete.
const PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// What a target cannot do while its table has only the first release's columns.
const KEYS_JOB: &str = "record keys, contexts or baselines in its audit table";
const FUNCTIONS_JOB: &str = "have waltee.row_as_of read its audit table";

pub struct AuditTable<'a> {
    worker: &'a Worker,
    trail: Trail,
    tables: TrailTables,
    entries: Entries,
    baselines: Option<Baselines<'a>>,
    probe: Probe,
    /// The table, while it has only the first release's columns.
    unmigrated: Option<&'a QualifiedName>,
    /// Whether the functions are out of date, and belong to another role.
    has_stale_functions: bool,
    /// The table of the change that waits to be written alone.
    deferred: Option<Arc<Table>>,
}

/// A time, and a position before which is all that had committed by then.
enum Probe {
    Asking(OwnedTask<(Timestamp, FeedPosition)>),
    Answered(Timestamp, FeedPosition),
}

impl<'a> AuditTable<'a> {
    /// Creates or migrates the table, and records whatever lies between the trail's end and the feed.
    /// A new trail begins at `stored`.
    pub async fn open(
        worker: &'a Worker,
        name: &'a QualifiedName,
        stored: FeedPosition,
        feed: &Feed<'_>,
        pipeline: &mut Pipeline<'_>,
    ) -> Result<Self> {
        let (table, owner) = (qualified(&name.0, &name.1), StateOwner::of(worker));
        let problem = install::prepare(pipeline.session().await?, name).await?;
        let keyed = problem.is_none().then_some(table.as_str());
        report(worker, KEYS_JOB, problem.as_ref());
        if problem.is_some() {
            worker.status.send_modify(|it| it.copying = None);
        }

        let (session, start) = (&*pipeline.transaction().await?, feed.position());
        session.script(CREATION_LOCK).await?;
        let state = owner.on(session);
        let (mut trail, end) = Trail::load(&state, worker, keyed, stored).await?;
        let stale_functions = install::define_functions(session).await?;
        report(worker, FUNCTIONS_JOB, stale_functions.as_ref());
        let epoch = trail.begin_epoch(&state).await?;
        if let Some(fork) = end.fork {
            trail.take_back(&state, worker, keyed, fork, epoch).await?;
        }
        let (scope, versions) = (Scope::of(worker, start.lsn), load_versions(&state).await?);
        let mut this = Self {
            worker,
            trail,
            tables: TrailTables::new(owner.clone(), scope, versions),
            entries: Entries::new(&worker.source.name, table.clone(), keyed.is_some()),
            baselines: (worker.config.baseline && keyed.is_some()).then(|| Baselines::new(worker)),
            probe: Probe::ask(&worker.source, Duration::ZERO),
            unmigrated: keyed.is_none().then_some(name),
            has_stale_functions: stale_functions.is_some(),
            deferred: None,
        };
        this.tables.moment.epoch = epoch;
        this.resume(&end, start.lsn, keyed);
        Ok(this)
    }

    /// Records what has changed since the trail's `end`, so that it can go on at `start`.
    fn resume(&mut self, end: &TrailEnd, start: Lsn, table: Option<&str>) {
        let settings = Some(self.tables.scope.table_settings());
        self.tables.is_listed = end.listed == settings;
        self.trail
            .watched_since
            .take_if(|_| end.table_settings != settings);
        // Positions within an epoch only ascend.
        self.move_between_transactions(end.position.lsn.min(start));
        if let Continuity::Adopted(former) = end.cluster {
            let present = self.worker.source.spool.cluster().system_id;
            let detail = json!({"from": former.to_string(), "to": present.to_string()});
            self.push_event_of_source("cluster_adopted", detail);
        }
        if let Some(fork) = end.fork {
            self.push_event_of_source("failover", json!({"fork": fork.to_string()}));
        }
        if end.cluster == Continuity::Unrelated {
            // `waltee.gaps` has this one. An entry is added only to explain the baseline that follows.
            let cause = "the source is another cluster than before";
            match self.worker.config.baseline {
                true => self.record_gap(cause),
                false => self.forget_at_gap(cause),
            }
        } else if end.position.lsn != start {
            self.record_gap(&format!(
                "the changes from {} to {start} were not read",
                end.position.lsn
            ));
        } else if end.history_table.as_deref() != table {
            self.record_gap("the earlier entries are in another table, or have no keys");
        }
        self.tables.review_scope();
        self.push_interruptions();
    }

    /// Records that any change may be missing between the last transaction and the next.
    fn record_gap(&mut self, cause: &str) {
        self.push_event_of_source("gap", json!({"cause": cause}));
        self.forget_at_gap(cause);
    }

    /// Has `row_as_of` refuse each row from here on, until it is written whole.
    fn forget_at_gap(&mut self, cause: &str) {
        self.lose_all(&format!("the trail has a gap: {cause}"), Knowledge::Writes);
    }

    fn lose_all(&mut self, cause: &str, knowledge: Knowledge) {
        self.trail.watched_since = None;
        self.tables.lose_all(cause, knowledge);
    }

    fn move_between_transactions(&mut self, lsn: Lsn) {
        let (epoch, time) = (self.tables.moment.epoch, self.trail.next_time());
        self.tables.moment = Moment {
            epoch,
            lsn,
            time,
            ..Moment::default()
        };
    }

    #[inline]
    fn move_to(&mut self, txn: &Transaction, ordinal: u64) {
        let (moment, time) = (&mut self.tables.moment, txn.local_time());
        (moment.lsn, moment.ordinal, moment.xid, moment.time) = (txn.lsn, ordinal, txn.xid, time);
        moment.context.clone_from(&txn.context);
        self.trail.note_time(time);
        self.trail.complete(time);
    }

    fn push_event_of_source(&mut self, operation: &str, detail: serde_json::Value) {
        let detail = Some(detail);
        self.entries.push(
            &self.tables.moment,
            &Entry {
                operation,
                detail,
                ..Entry::default()
            },
        );
    }

    /// Gives each table whose trail the settings have broken an entry that says so.
    fn push_interruptions(&mut self) {
        for table in std::mem::take(&mut self.tables.interrupted) {
            let entry = Entry {
                operation: "gap",
                table: Some((
                    table.table_oid,
                    table.schema_name.as_bytes(),
                    table.table_name.as_bytes(),
                )),
                detail: Some(json!({"cause": table.cause})),
                ..Entry::default()
            };
            self.entries.push(&self.tables.moment, &entry);
        }
    }

    fn push_table(&mut self, operation: &str, table: &Table, txn: &Transaction) {
        let (schema, name) = &table.names(txn.database.encoding)[0];
        let table = Some((table.oid, schema.as_bytes(), name.as_bytes()));
        self.entries.push(
            &self.tables.moment,
            &Entry {
                operation,
                table,
                ..Entry::default()
            },
        );
    }

    fn push_schema_event(&mut self, txn: &Transaction, event: &SchemaEvent) -> Result<()> {
        let (encoding, major) = (
            txn.database.encoding,
            self.worker.source.spool.cluster().major,
        );
        if let Some(shown) = self.tables.follow_event(event, encoding) {
            let unwritable = |error| Halt::stop(error, "go on without it with waltee target skip");
            let (schema, name) = (utf8(&shown.schema, encoding), utf8(&shown.name, encoding));
            let entry = Entry {
                operation: LineWriter::schema_op(&shown.change),
                table: Some((shown.table, schema.as_bytes(), name.as_bytes())),
                detail: Some(
                    LineWriter::schema_detail(&shown, encoding, major).map_err(unwritable)?,
                ),
                ..Entry::default()
            };
            self.entries.push(&self.tables.moment, &entry);
        }
        Ok(())
    }
}

/// Shows in the status why the target cannot do a `job`, or that it can.
fn report(worker: &Worker, job: &'static str, problem: Option<&String>) {
    worker.status.send_modify(|status| match problem {
        Some(problem) => _ = status.failing_jobs.insert(job, problem.clone()),
        None => _ = status.failing_jobs.remove(job),
    });
    problem.inspect(|it| warn!("cannot {job}: {it}"));
}

/// Returns an entry's operation and detail. The trail tells where a large object was written, and leaves
/// the bytes to a mirror.
fn describe(event: &LargeObjectEvent) -> (&'static str, serde_json::Value) {
    let detail = match (event, event.oid()) {
        (_, Err(cause)) => return ("lo_changed", json!({"cause": cause})),
        (
            LargeObjectEvent::Write {
                offset, data, kept, ..
            },
            Ok(oid),
        ) => {
            let (offset, data) = kept.changed(*offset, data);
            json!({"oid": oid, "offset": offset, "length": data.len()})
        }
        (LargeObjectEvent::Truncate { length, .. }, Ok(oid)) => {
            json!({"oid": oid, "length": length})
        }
        (_, Ok(oid)) => json!({"oid": oid}),
    };
    (event.op(), detail)
}

/// A target may lie in a database that is read, and must not record its own bookkeeping.
fn is_recorded(table: &Table) -> bool {
    *table.schema != *b"waltee"
}

impl ApplySink for AuditTable<'_> {
    fn push(&mut self, txn: &Transaction, event: &Event, n: u64, one_by_one: bool) -> Result<bool> {
        if txn.outcome == Outcome::Message {
            return Ok(false);
        }
        self.move_to(txn, n);
        self.tables.scope.at = position(txn, event);
        let encoding = txn.database.encoding;
        match (event.change.row_change(), event.change) {
            (Some(change), _) if is_recorded(change.table) => {
                self.tables.follow_definition(change.table, encoding);
                let is_told = self.entries.push_row(
                    &self.tables.moment,
                    change.operation.name(),
                    change,
                    encoding,
                )?;
                if !is_told && change.operation != Operation::Insert {
                    self.tables.note_unidentified(change.table.oid);
                }
            }
            (_, Change::Truncate { tables, .. }) => {
                for table in tables.iter().filter(|it| is_recorded(it)) {
                    if table.kind != TableKind::Partitioned {
                        self.tables.truncate(table, encoding);
                    }
                    self.push_table(Operation::Truncate.name(), table, txn);
                }
            }
            (_, Change::Schema(event)) => self.push_schema_event(txn, event)?,
            (_, Change::LargeObject(event)) => {
                let (operation, detail) = describe(event);
                self.push_event_of_source(operation, detail);
            }
            _ => {}
        }
        self.push_interruptions();
        self.deferred = (event.change.tables().first().filter(|_| one_by_one)).cloned();
        Ok(self.deferred.is_some())
    }

    fn skip(&mut self, txn: &Transaction, omission: &Omission) {
        if let Outcome::Gap(cause) = &txn.outcome {
            self.move_between_transactions(txn.lsn);
            self.tables.moment.ordinal = 1;
            return self.record_gap(cause);
        }
        self.move_to(txn, omission.events + 1);
        // The context may be what the target refused.
        self.tables.moment.context = None;
        let cause = format!("transaction {} at {} was skipped", txn.xid, txn.lsn);
        let tables = omission
            .tables
            .iter()
            .filter_map(|&oid| self.tables.followed(oid));
        let names: Vec<_> = tables
            .map(|it| format!("{}.{}", it.schema_name, it.table_name))
            .collect();
        self.push_event_of_source("skipped", json!({"tables": names}));
        match omission.concerns_any_table {
            true => self.lose_all(&cause, Knowledge::Changes),
            false => omission
                .tables
                .iter()
                .for_each(|&oid| self.tables.lose_rows(oid, &cause)),
        }
    }

    async fn apply_deferred(&mut self, pipeline: &mut Pipeline<'_>) -> Result<()> {
        let written = self.flush(pipeline).await;
        written.map_err(|halt| self.deferred.iter().fold(halt, Halt::in_table))
    }

    fn buffered_bytes(&self) -> usize {
        self.entries.size() + self.tables.unsaved_size()
    }

    fn take_statements(&mut self, _: &Pipeline) -> Result<BatchStatements> {
        let mut statements = BatchStatements::default();
        statements.independent.extend(self.entries.take_certain());
        statements.dependent.extend(self.tables.take_statement());
        statements
            .dependent
            .extend(self.entries.take_departures(&self.trail.as_parameter()));
        Ok(statements)
    }

    fn closing_statement(&self, position: FeedPosition) -> Option<BoundStatement> {
        Some(self.trail.statement(position, &self.tables))
    }

    async fn maintain(&mut self, feed: &mut Feed<'_>, pipeline: &mut Pipeline<'_>) -> Result<()> {
        if let Probe::Answered(time, primary) = self.probe
            && (primary.lsn <= feed.position().lsn || primary.timeline != feed.position().timeline)
        {
            self.probe = Probe::ask(&self.worker.source, PROBE_INTERVAL);
            if primary.timeline == feed.position().timeline {
                self.trail.complete(time);
                let mut statements = BatchStatements::default();
                statements
                    .dependent
                    .extend(self.closing_statement(feed.position()));
                pipeline.commit(statements, feed.progress()).await?;
            }
            if let Some(name) = self.unmigrated {
                pipeline.drain().await?;
                install::prepare(pipeline.session().await?, name)
                    .await?
                    .ok_or(Halt::Retry)?;
            }
            if self.has_stale_functions {
                pipeline.drain().await?;
                (install::lack_of_ownership(pipeline.session().await?).await?)
                    .ok_or(Halt::Retry)?;
            }
        }
        match &mut self.baselines {
            Some(baselines) => {
                let (trail, tables, entries) =
                    (&mut self.trail, &mut self.tables, &mut self.entries);
                baselines
                    .advance(trail, tables, entries, feed, pipeline)
                    .await
            }
            None => Ok(()),
        }
    }

    async fn maintenance_due(&mut self) {
        match &mut self.probe {
            Probe::Asking(task) => {
                let (time, position) = task.join().await;
                self.probe = Probe::Answered(time, position);
            }
            Probe::Answered(..) => std::future::pending().await,
        }
    }
}

impl Probe {
    fn ask(source: &Arc<TargetSource>, mut pause: Duration) -> Self {
        let source = source.clone();
        Self::Asking(OwnedTask::spawn(async move {
            loop {
                tokio::time::sleep(std::mem::replace(&mut pause, PROBE_INTERVAL)).await;
                let time = Timestamp::now();
                if let Some((timeline, lsn)) = source.primary.position().await {
                    return (time, FeedPosition { timeline, lsn });
                }
            }
        }))
    }
}
