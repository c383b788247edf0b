//! Applying a walk's steps to the restored database, many transactions to a commit.
//!
//! As in a mirror, a batch has the net effect of its changes. One that fails is applied again change by
//! change, which settles conflicts of order, or else names the row with all before it committed.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use anyhow::{Context as _, Result, anyhow, ensure};

use super::keys::KeyColumns;
use super::large_objects;
use super::progress::{EventPosition, TopoffProgress};
use super::report::say;
use super::sequences::{SequenceColumns, Sequences};
use super::walk::{HistoryWalk, TopoffPlan, TopoffStep, skipping};
use crate::apply::{
    ApplySession, Binding, BoundStatement, Input, MirroredTable, NetBatch, TargetTable,
    apply_alone, list, literal, merge, qualified, statements,
};
use crate::change::{
    Column, Context, LargeObjectEvent, OldRow, RowChange, SchemaChange, SchemaEvent, Table,
    Transaction, Value,
};
use crate::datum::Encoding;
use crate::history::LogHistory;
use crate::names::utf8;
use crate::wal::Oid;

/// Statements are sent when they take this much memory.
const SEND_SIZE: usize = 1 << 20;
/// A commit follows the first transaction that ends after this many changes.
const BATCH: usize = 2000;

/// The triggers and rules that would fire although `session_replication_role` is `replica`.
const ENABLED_TRIGGERS: &str = "SELECT format('trigger %I', tgname) FROM pg_trigger WHERE tgrelid = $1 AND tgenabled IN ('A', 'R')
    UNION ALL SELECT format('rule %I', rulename) FROM pg_rewrite WHERE ev_class = $1 AND ev_enabled IN ('A', 'R')";

pub struct TopoffWriter<'a> {
    session: &'a mut ApplySession,
    history: &'a LogHistory,
    progress: TopoffProgress,
    tables: HashMap<Oid, BoundTable>,
    sequences: Sequences,
    batch: Uncommitted,
    lock_share: usize,
    /// The position after the last entry that was read. Up to `one_by_one_until`, each change is sent
    /// alone and each transaction committed alone.
    reached: EventPosition,
    one_by_one_until: Option<EventPosition>,
}

struct BoundTable {
    mirrored: Arc<MirroredTable>,
    /// The topmost partitioned table above it, once that is needed.
    root: Option<TargetTable>,
    sequences: SequenceColumns,
}

/// What belongs to the open transaction.
#[derive(Default)]
struct Uncommitted {
    /// The statements come before the merged changes.
    unsent: Vec<BoundStatement>,
    unsent_size: usize,
    merged: NetBatch,
    changes: usize,
    /// The tables that are written to, and how many locks that takes.
    locked: HashSet<u32>,
    locks: usize,
    /// Whether each large object that it has met exists, once the unsent statements have run.
    large_objects: HashMap<Oid, bool>,
    reports: Vec<String>,
}

impl<'a> TopoffWriter<'a> {
    pub async fn open(
        session: &'a mut ApplySession,
        history: &'a LogHistory,
        progress: TopoffProgress,
    ) -> Result<Self> {
        let settings = "SET session_replication_role = replica; SET client_min_messages = error";
        session.script(settings).await?;
        TopoffProgress::create_table(session, history).await?;
        Ok(Self {
            lock_share: session.lock_share().await?,
            session,
            history,
            reached: progress.done,
            progress,
            tables: HashMap::new(),
            sequences: Sequences::default(),
            batch: Uncommitted::default(),
            one_by_one_until: None,
        })
    }

    /// Goes on from the last commit.
    pub async fn apply(&mut self, plan: &TopoffPlan<'_>) -> Result<()> {
        let mut walk = HistoryWalk::new(plan, self.progress.done);
        self.reached = self.progress.done;
        self.session.script("BEGIN").await?;
        while let Some(entry) = walk.next()? {
            let (txn, encoding) = (entry.txn, entry.txn.database.encoding);
            self.reached = self.reached.max(entry.position);
            let applied = async {
                match entry.step {
                    TopoffStep::Row(change) => self.apply_row(change, encoding).await?,
                    TopoffStep::Dependent {
                        change,
                        partition,
                        report,
                    } => {
                        self.batch.reports.push(report);
                        if let Some(change) = change {
                            self.correct(change, partition.as_deref(), encoding).await?;
                        }
                    }
                    TopoffStep::Truncate(tables) => self.truncate(tables, encoding).await?,
                    TopoffStep::LargeObject { event, report } => {
                        self.batch.reports.extend(report);
                        if let Some(event) = event {
                            self.apply_large_object(event, txn).await?;
                        }
                    }
                    TopoffStep::Ddl(event) => self.check_created(event, encoding).await?,
                    TopoffStep::Skipped(events)
                        if EventPosition::before(txn.lsn) >= self.progress.done =>
                    {
                        self.batch.reports.push(skipping(txn, events));
                    }
                    TopoffStep::Commit(_) if self.is_commit_due() => {
                        self.commit(EventPosition::before(txn.end_lsn), "COMMIT AND CHAIN")
                            .await?;
                    }
                    _ => {}
                }
                let size = self.batch.unsent_size + self.batch.merged.size();
                match size >= SEND_SIZE || self.is_one_by_one() {
                    true => self.send().await,
                    false => Ok(()),
                }
            };
            applied.await.with_context(|| {
                let what = entry.event.map_or("its commit".to_owned(), |it| {
                    plan.words(txn).heading(&it.change)
                });
                format!(
                    "stopped: transaction {} at {}, {what:.400}",
                    txn.xid, txn.lsn
                )
            })?;
        }
        self.commit(walk.position(), "COMMIT").await
    }

    /// Whether what has just failed was a batch, which may succeed or tell more change by change.
    pub fn can_narrow_failure(&self) -> bool {
        !self.is_one_by_one()
    }

    /// Gives up the batch that has failed. The next [`Self::apply`] takes its changes one by one.
    pub async fn roll_back(&mut self) -> Result<()> {
        (self.batch, self.one_by_one_until) = (Uncommitted::default(), Some(self.reached));
        self.sequences.discard_reached();
        Ok(self.session.script("ROLLBACK").await?)
    }

    fn is_one_by_one(&self) -> bool {
        Some(self.reached) <= self.one_by_one_until
    }

    fn is_commit_due(&self) -> bool {
        let Uncommitted { changes, locks, .. } = self.batch;
        changes >= BATCH || locks >= self.lock_share || changes > 0 && self.is_one_by_one()
    }

    /// The report comes first: a crash may repeat its lines, but loses none.
    async fn commit(&mut self, done: EventPosition, command: &str) -> Result<()> {
        let (from, to) = (self.progress.done.lsn, done.lsn);
        let mark =
            serde_json::json!({"waltee": "topoff", "from": from.to_string(), "to": to.to_string()});
        let (prefix, mark) = (literal(Context::PREFIX), literal(&mark.to_string()));
        let emit = format!("SELECT pg_logical_emit_message(true, {prefix}, {mark}::text)");
        self.send().await?;
        self.session.script(&emit).await?;
        self.sequences.advance(self.session).await?;
        self.progress.save(self.session, self.history, done).await?;
        let reports = std::mem::take(&mut self.batch).reports;
        reports.iter().try_for_each(say)?;
        self.session.script(command).await?;
        self.progress.done = done;
        Ok(())
    }

    async fn send(&mut self) -> Result<()> {
        self.batch.end_merging()?;
        self.batch.unsent_size = 0;
        let statements = std::mem::take(&mut self.batch.unsent);
        Ok(self.session.run(&statements).await?)
    }

    async fn apply_row(&mut self, change: RowChange<'_>, encoding: Encoding) -> Result<()> {
        let table = self.bind(change.table, encoding).await?.mirrored.clone();
        if lacks_old_value(change) {
            return self.correct(change, None, encoding).await;
        }
        self.count(change);
        // Each failure costs a new walk, so after one, changes keep their order for good.
        if self.one_by_one_until.is_none() && merge(&mut self.batch.merged, &table, change)? {
            return Ok(());
        }
        self.write(&table, change).await
    }

    /// Applies a change to a row that may differ from the source's, and be in another `partition`.
    async fn correct(
        &mut self,
        change: RowChange<'_>,
        partition: Option<&Table>,
        encoding: Encoding,
    ) -> Result<()> {
        let (table, root) = (change.table, change.table.root());
        let bound = self.bind(table, encoding).await?;
        // Through the partitioned table, the server finds the partition that the row belongs in.
        let target = match (partition, bound.root.clone()) {
            (None, _) => bound.mirrored.binding.target.clone(),
            (Some(_), Some(target)) => target,
            (Some(_), None) => {
                let target = self.describe(root, encoding).await?;
                self.bind(table, encoding)
                    .await?
                    .root
                    .insert(target)
                    .clone()
            }
        };
        // Generated columns are not checked, since they may differ too.
        let mut binding = bind(table, encoding, target)?;
        if let Some(partition) = partition {
            let key = |table: &Table| KeyColumns::key(table).map(|it| it.names(table));
            if key(table).is_some_and(|own| key(root) != Some(own)) {
                let (schema, name) = &partition.names(encoding)[0];
                binding = binding.in_partition(qualified(schema, name));
            }
        }
        if lacks_old_value(change) {
            binding = binding.by_key();
        }
        self.count(change);
        self.write(&unfiltered(binding), change).await
    }

    /// Applies a change by itself, after all that came before.
    async fn write(&mut self, table: &MirroredTable, change: RowChange<'_>) -> Result<()> {
        if self.is_one_by_one() {
            return Ok(apply_alone(self.session, table, change).await?);
        }
        (statements(table, change)?.into_iter()).try_for_each(|it| self.batch.push(it))
    }

    /// Takes note of a change to a table that is bound.
    fn count(&mut self, change: RowChange) {
        let table = &self.tables[&change.table.oid];
        self.batch.count(&table.mirrored.binding.target);
        if let Some(new) = change.new {
            self.sequences.note(&table.sequences, new);
        }
    }

    /// The history lists every table that was emptied. No sequence is set back.
    async fn truncate(&mut self, tables: &[Arc<Table>], encoding: Encoding) -> Result<()> {
        let mut names = Vec::new();
        for table in tables {
            let table = self.bind(table, encoding).await?.mirrored.clone();
            self.batch.count(&table.binding.target);
            names.push(table.binding.target.only());
        }
        self.batch.push(BoundStatement {
            sql: format!("TRUNCATE {}", list(names)),
            input: Input::Arrays(Vec::new()),
            expected_rows: None,
        })
    }

    /// An object may be missing because it was created while `large_objects` was off.
    async fn apply_large_object(
        &mut self,
        event: &LargeObjectEvent,
        txn: &Transaction,
    ) -> Result<()> {
        let oid = event.oid().map_err(|cause| anyhow!("{cause}"))?;
        let exists = match (event, self.batch.large_objects.get(&oid)) {
            (LargeObjectEvent::Create { .. }, _) => true,
            (_, Some(&exists)) => exists,
            (_, None) => {
                let find = "SELECT FROM pg_largeobject_metadata WHERE oid = $1";
                let exists = self.session.execute(find, &[&oid.0]).await? > 0;
                let (xid, lsn) = (txn.xid, txn.lsn);
                self.batch.reports.extend((!exists).then(|| format!(
                    "transaction {xid} at {lsn} changes large object {oid}: left out, since the restored database does not have it"
                )));
                exists
            }
        };
        let stays = exists && !matches!(event, LargeObjectEvent::Unlink { .. });
        self.batch.large_objects.insert(oid, stays);
        if exists {
            for statement in large_objects::statements(event, txn.database.encoding) {
                self.batch.changes += 1;
                self.batch.locks += 1;
                self.batch.push(statement)?;
            }
        }
        Ok(())
    }

    /// The rows of `CREATE TABLE AS` are in the history, and would be there twice.
    async fn check_created(&mut self, event: &SchemaEvent, encoding: Encoding) -> Result<()> {
        if !matches!(event.change, SchemaChange::TableCreated { partitioned, .. } if !partitioned) {
            return Ok(());
        }
        self.send().await?;
        if let Some(table) = TargetTable::describe(self.session, &event.names(encoding)[0]).await? {
            let any_row = format!("SELECT FROM {} LIMIT 1", table.only());
            ensure!(
                self.session.execute(&any_row, &[]).await? == 0,
                "the new table must be empty, since its rows are in the history"
            );
        }
        Ok(())
    }

    /// Makes sure that `tables` has this definition of the table.
    async fn bind(&mut self, table: &Arc<Table>, encoding: Encoding) -> Result<&mut BoundTable> {
        let known = self.tables.get(&table.oid);
        if !known.is_some_and(|it| Arc::ptr_eq(&it.mirrored.binding.table, table)) {
            let target = self.describe(table, encoding).await?;
            let bound = BoundTable {
                sequences: (self
                    .sequences
                    .columns(self.session, table, encoding, target.oid))
                .await?,
                mirrored: Arc::new(unfiltered(
                    bind(table, encoding, target)?.checking_generated(),
                )),
                root: None,
            };
            self.tables.insert(table.oid, bound);
        }
        Ok(self.tables.get_mut(&table.oid).expect("it is there by now"))
    }

    async fn describe(&self, table: &Table, encoding: Encoding) -> Result<TargetTable> {
        let target = TargetTable::describe(self.session, &table.names(encoding)[0]).await?;
        let target = target.context("the restored database has no such table")?;
        let triggers = self.session.texts(ENABLED_TRIGGERS, &[&target.oid]).await?;
        ensure!(
            triggers.is_empty(),
            "{} would fire, and do again what the history holds, unless it is disabled for the time being",
            list(triggers)
        );
        Ok(target)
    }
}

impl Uncommitted {
    fn count(&mut self, table: &TargetTable) {
        self.changes += 1;
        if self.locked.insert(table.oid) {
            self.locks += table.locks;
        }
    }

    /// Adds a statement that runs after all that came before.
    fn push(&mut self, statement: BoundStatement) -> Result<()> {
        self.end_merging()?;
        self.unsent_size += statement.size();
        self.unsent.push(statement);
        Ok(())
    }

    fn end_merging(&mut self) -> Result<()> {
        let merged = std::mem::take(&mut self.merged);
        self.unsent_size += merged.size();
        (self.unsent).extend(merged.into_statements(|_| false)?.into_all());
        Ok(())
    }
}

fn bind(table: &Arc<Table>, encoding: Encoding, target: TargetTable) -> Result<Binding> {
    let name = |column: &Column| utf8(&column.name, encoding);
    Ok(Binding::new(table.clone(), encoding, target, None, name)?)
}

fn unfiltered(binding: Binding) -> MirroredTable {
    MirroredTable {
        binding,
        filtered: false,
    }
}

/// Whether only its deferrable key can find the row, since the WAL lacks one of its other values.
fn lacks_old_value(change: RowChange) -> bool {
    let lacks = |old: OldRow| old.row().values().any(|it| it == Value::Unchanged);
    change.table.deferrable_key && change.old.is_some_and(lacks)
}
