//! Applying a walk's steps to the restored database, many transactions to a commit.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use super::progress::{EventPosition, TopoffProgress};
use super::report::say;
use super::sequences::{SequenceColumns, Sequences};
use super::walk::{HistoryWalk, TopoffPlan, TopoffStep, skipping};
use crate::apply::{ApplySession, Binding, BoundStatement, TargetTable, list};
use crate::change::{Column, OldRow, RowChange, SchemaChange, SchemaEvent, Table};
use crate::datum::Encoding;
use crate::history::LogHistory;
use crate::names::utf8;
use crate::wal::Oid;

/// Statements are sent when they take this much memory.
const SEND_SIZE: usize = 1 << 20;
/// A commit follows the first transaction that ends after this many statements.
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
}

struct BoundTable {
    binding: Binding,
    sequences: SequenceColumns,
    /// For each column that is `GENERATED ALWAYS AS IDENTITY`, which no `UPDATE` may set, the start
    /// of the statement that alters that.
    identity_columns: Vec<String>,
}

/// What belongs to the open transaction.
#[derive(Default)]
struct Uncommitted {
    unsent: Vec<BoundStatement>,
    unsent_size: usize,
    statements: usize,
    reports: Vec<String>,
    /// Identity columns that are `BY DEFAULT` until just before the commit.
    overridden: BTreeSet<String>,
}

impl<'a> TopoffWriter<'a> {
    pub async fn open(
        session: &'a mut ApplySession,
        history: &'a LogHistory,
        progress: TopoffProgress,
    ) -> Result<Self> {
        let settings = "SET session_replication_role = replica; SET client_min_messages = error";
        session.script(settings).await?;
        TopoffProgress::create_table(session).await?;
        Ok(Self {
            session,
            history,
            progress,
            tables: HashMap::new(),
            sequences: Sequences::default(),
            batch: Uncommitted::default(),
        })
    }

    /// Goes on from the last commit. If `one_by_one`, it sends each change alone and commits each
    /// transaction alone, so an error names its cause.
    pub async fn apply(&mut self, plan: &TopoffPlan<'_>, one_by_one: bool) -> Result<()> {
        let (send_size, batch) = if one_by_one {
            (1, 1)
        } else {
            (SEND_SIZE, BATCH)
        };
        let mut walk = HistoryWalk::new(plan, self.progress.done);
        self.session.script("BEGIN").await?;
        while let Some(entry) = walk.next()? {
            let (txn, encoding) = (entry.txn, entry.txn.database.encoding);
            let applied = async {
                match entry.step {
                    TopoffStep::Row(change, report) => {
                        self.batch.reports.extend(report);
                        if let Some(change) = change {
                            self.apply_row(change, encoding).await?;
                        }
                    }
                    TopoffStep::Truncate(tables) => self.truncate(tables, encoding).await?,
                    TopoffStep::Ddl(event) => self.check_created(event, encoding).await?,
                    TopoffStep::Skipped(events)
                        if EventPosition::before(txn.lsn) >= self.progress.done =>
                    {
                        self.batch.reports.push(skipping(txn, events));
                    }
                    TopoffStep::Commit(_) if self.batch.statements >= batch => {
                        self.commit(EventPosition::before(txn.end_lsn), "COMMIT AND CHAIN")
                            .await?;
                    }
                    _ => {}
                }
                match self.batch.unsent_size >= send_size {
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

    pub async fn roll_back(&mut self) -> Result<()> {
        self.batch = Uncommitted::default();
        self.sequences.discard_reached();
        Ok(self.session.script("ROLLBACK").await?)
    }

    /// The report comes first: a crash may repeat its lines, but loses none.
    async fn commit(&mut self, done: EventPosition, command: &str) -> Result<()> {
        self.batch.restore_identities();
        self.send().await?;
        self.sequences.advance(self.session).await?;
        self.progress.save(self.session, self.history, done).await?;
        let reports = std::mem::take(&mut self.batch).reports;
        reports.iter().try_for_each(say)?;
        self.session.script(command).await?;
        self.progress.done = done;
        Ok(())
    }

    async fn send(&mut self) -> Result<()> {
        self.batch.unsent_size = 0;
        let statements = std::mem::take(&mut self.batch.unsent);
        Ok(self.session.run(&statements).await?)
    }

    async fn apply_row(&mut self, change: RowChange<'_>, encoding: Encoding) -> Result<()> {
        self.bind(change.table, encoding).await?;
        let table = &self.tables[&change.table.oid];
        let (old, new) = (change.old.map(OldRow::row), change.new);
        for alter in (table.identity_columns.iter()).filter(|_| old.is_some() && new.is_some()) {
            // This cannot wait for the batch, since the update would be refused when it is prepared.
            if self.batch.overridden.insert(alter.clone()) {
                self.session.script(&format!("{alter} BY DEFAULT")).await?;
            }
        }
        self.batch.push(table.binding.statement(old, new)?);
        if let Some(new) = new {
            self.sequences.note(&table.sequences, new);
        }
        Ok(())
    }

    /// The history lists every table that was emptied. No sequence is set back.
    async fn truncate(&mut self, tables: &[Arc<Table>], encoding: Encoding) -> Result<()> {
        let mut names = Vec::new();
        for table in tables {
            self.bind(table, encoding).await?;
            names.push(self.tables[&table.oid].binding.target.only());
        }
        self.batch.command(format!("TRUNCATE {}", list(names)));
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
    async fn bind(&mut self, table: &Arc<Table>, encoding: Encoding) -> Result<()> {
        if (self.tables.get(&table.oid)).is_some_and(|it| Arc::ptr_eq(&it.binding.table, table)) {
            return Ok(());
        }
        // An identity column that is overridden would not be found.
        self.batch.restore_identities();
        self.send().await?;
        let session = &*self.session;
        let target = TargetTable::describe(session, &table.names(encoding)[0]).await?;
        let target = target.context("the restored database has no such table")?;
        let triggers = session.texts(ENABLED_TRIGGERS, &[&target.oid]).await?;
        ensure!(
            triggers.is_empty(),
            "{} would fire, and do again what the history holds, unless it is disabled for the time being",
            list(triggers)
        );
        let name = |column: &Column| utf8(&column.name, encoding);
        let bound = BoundTable {
            identity_columns: target.identity_settings(session).await?,
            sequences: (self.sequences.columns(session, table, encoding, target.oid)).await?,
            binding: Binding::new(table.clone(), encoding, target, None, name)?,
        };
        self.tables.insert(table.oid, bound);
        Ok(())
    }
}

impl Uncommitted {
    fn push(&mut self, statement: BoundStatement) {
        self.unsent_size += statement.size();
        self.statements += 1;
        self.unsent.push(statement);
    }

    fn restore_identities(&mut self) {
        for alter in std::mem::take(&mut self.overridden) {
            self.command(format!("{alter} ALWAYS"));
        }
    }

    fn command(&mut self, sql: String) {
        self.push(BoundStatement {
            sql,
            arrays: Vec::new(),
            expected_rows: None,
        });
    }
}
