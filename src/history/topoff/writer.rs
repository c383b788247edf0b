//! Applying a walk's steps to the restored database, many transactions to a commit.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use super::progress::{Place, Progress};
use super::sequences::{Feeds, Sequences};
use super::shadow::Edit;
use super::walk::{Plan, Step, Stride, Walk, skipping};
use super::{plain, say};
use crate::apply::{Binding, Relation, Session, Statement, list, qualified};
use crate::change::{SchemaChange, SchemaEvent, Table, TableKind};
use crate::datum::Encoding;
use crate::history::LogHistory;
use crate::targets::filter::utf8;
use crate::wal::Oid;

/// Statements are sent when they take this much memory.
const FLIGHT: usize = 1 << 20;
/// A commit follows the first transaction that ends after this many statements.
const BATCH: usize = 2000;

/// What would act although `session_replication_role` is `replica`.
const ACTORS: &str = "SELECT format('trigger %I', tgname) FROM pg_trigger WHERE tgrelid = $1 AND tgenabled IN ('A', 'R')
    UNION ALL SELECT format('rule %I', rulename) FROM pg_rewrite WHERE ev_class = $1 AND ev_enabled IN ('A', 'R')";
/// From 17 on, a partition has the identity columns of its root.
const ALWAYS_GENERATED: &str = "SELECT format('ALTER TABLE %s ALTER %I SET GENERATED', coalesce(
        CASE WHEN current_setting('server_version_num')::int >= 170000 THEN pg_partition_root(attrelid) END,
        attrelid::regclass), attname)
    FROM pg_attribute WHERE attrelid = $1 AND attidentity = 'a' AND NOT attisdropped";

pub struct Writer<'a> {
    session: &'a mut Session,
    history: &'a LogHistory,
    progress: Progress,
    tables: HashMap<Oid, Bound>,
    sequences: Sequences,
    batch: Batch,
}

struct Bound {
    binding: Binding,
    feeds: Feeds,
    /// For each column that no `UPDATE` may set, the start of the statement that changes that.
    guarded: Vec<String>,
}

/// What belongs to the open transaction.
#[derive(Default)]
struct Batch {
    unsent: Vec<Statement>,
    unsent_size: usize,
    statements: usize,
    reports: Vec<String>,
    /// Guards that are lifted until just before the commit.
    lifted: BTreeSet<String>,
}

impl<'a> Writer<'a> {
    pub async fn open(
        session: &'a mut Session,
        history: &'a LogHistory,
        progress: Progress,
    ) -> Result<Self> {
        (session
            .script("SET session_replication_role = replica; SET client_min_messages = error")
            .await)
            .map_err(plain)?;
        Progress::create_table(session).await?;
        Ok(Self {
            session,
            history,
            progress,
            tables: HashMap::new(),
            sequences: Sequences::default(),
            batch: Batch::default(),
        })
    }

    /// Goes on from the last commit. If `singly`, it sends each change alone and commits each
    /// transaction alone, so an error names its cause.
    pub async fn apply(&mut self, plan: &Plan<'_>, singly: bool) -> Result<()> {
        let (flight, batch) = if singly { (1, 1) } else { (FLIGHT, BATCH) };
        let mut walk = Walk::new(plan, self.progress.done);
        self.session.script("BEGIN").await.map_err(plain)?;
        while let Some(Stride {
            txn, event, step, ..
        }) = walk.next()?
        {
            let encoding = txn.database.encoding;
            let applied = async {
                match step {
                    Step::Edit(edit, report) => {
                        self.batch.reports.extend(report);
                        if let Some(edit) = edit {
                            self.edit(edit, encoding).await?;
                        }
                    }
                    Step::Truncate(tables) => self.truncate(tables, encoding).await?,
                    Step::Ddl(event) => self.check_created(event, encoding).await?,
                    Step::Skipped(events) if Place::before(txn.lsn) >= self.progress.done => {
                        self.batch.reports.push(skipping(txn, events));
                    }
                    Step::Commit(_) if self.batch.statements >= batch => {
                        self.commit(Place::before(txn.end_lsn), "COMMIT AND CHAIN")
                            .await?;
                    }
                    _ => {}
                }
                match self.batch.unsent_size >= flight {
                    true => self.send().await,
                    false => Ok(()),
                }
            };
            applied.await.with_context(|| {
                let what = event.map_or("its commit".to_owned(), |it| {
                    plan.words(txn).heading(&it.change)
                });
                format!(
                    "stopped: transaction {} at {}, {what:.400}",
                    txn.xid, txn.lsn
                )
            })?;
        }
        self.commit(walk.place(), "COMMIT").await
    }

    pub async fn roll_back(&mut self) -> Result<()> {
        self.batch = Batch::default();
        self.sequences.forget();
        self.session.script("ROLLBACK").await.map_err(plain)
    }

    /// The report comes first: a crash may repeat its lines, but loses none.
    async fn commit(&mut self, done: Place, command: &str) -> Result<()> {
        self.batch.restore_guards();
        self.send().await?;
        self.sequences.advance(self.session).await?;
        self.progress.save(self.session, self.history, done).await?;
        std::mem::take(&mut self.batch)
            .reports
            .iter()
            .try_for_each(say)?;
        self.session.script(command).await.map_err(plain)?;
        self.progress.done = done;
        Ok(())
    }

    async fn send(&mut self) -> Result<()> {
        self.batch.unsent_size = 0;
        let statements = std::mem::take(&mut self.batch.unsent);
        self.session.run(&statements).await.map_err(plain)
    }

    async fn edit(&mut self, Edit { table, old, new }: Edit<'_>, encoding: Encoding) -> Result<()> {
        self.bind(table, encoding).await?;
        let Bound {
            binding,
            feeds,
            guarded,
        } = &self.tables[&table.oid];
        for guard in guarded.iter().filter(|_| old.is_some() && new.is_some()) {
            // At once, since the update would be refused when it is prepared.
            if self.batch.lifted.insert(guard.clone()) {
                self.session
                    .script(&format!("{guard} BY DEFAULT"))
                    .await
                    .map_err(plain)?;
            }
        }
        self.batch.push(binding.statement(old, new).map_err(plain)?);
        if let Some(new) = new {
            self.sequences.note(feeds, new);
        }
        Ok(())
    }

    /// The history lists every table that was emptied. No sequence is set back.
    async fn truncate(&mut self, tables: &[Arc<Table>], encoding: Encoding) -> Result<()> {
        for table in tables {
            self.bind(table, encoding).await?;
        }
        let names = tables.iter().map(|table| {
            let only = if table.kind == TableKind::Partitioned {
                ""
            } else {
                "ONLY "
            };
            format!(
                "{only}{}",
                qualified(&utf8(&table.schema, encoding), &utf8(&table.name, encoding))
            )
        });
        self.batch.command(format!("TRUNCATE {}", list(names)));
        Ok(())
    }

    /// The rows of `CREATE TABLE AS` are in the history, and would be there twice.
    async fn check_created(&mut self, event: &SchemaEvent, encoding: Encoding) -> Result<()> {
        if let SchemaChange::TableCreated {
            partitioned: false, ..
        } = event.change
        {
            self.send().await?;
            let (schema, name) = (utf8(&event.schema, encoding), utf8(&event.name, encoding));
            if let Some(relation) = Relation::describe(self.session, &schema, &name)
                .await
                .map_err(plain)?
            {
                let any = format!("SELECT FROM {} LIMIT 1", relation.only());
                let rows = self.session.query(&any, &[]).await.map_err(plain)?;
                ensure!(
                    rows.is_empty(),
                    "the new table must be empty, since its rows are in the history"
                );
            }
        }
        Ok(())
    }

    async fn bind(&mut self, table: &Arc<Table>, encoding: Encoding) -> Result<()> {
        if self
            .tables
            .get(&table.oid)
            .is_some_and(|it| Arc::ptr_eq(&it.binding.table, table))
        {
            return Ok(());
        }
        // No guard may be lifted while the guards are looked up.
        self.batch.restore_guards();
        self.send().await?;
        let (schema, name) = (utf8(&table.schema, encoding), utf8(&table.name, encoding));
        let relation = Relation::describe(self.session, &schema, &name)
            .await
            .map_err(plain)?;
        let relation = relation.context("the restored database has no such table")?;
        let texts = async |sql| -> Result<Vec<String>> {
            let rows = self
                .session
                .query(sql, &[&relation.oid])
                .await
                .map_err(plain)?;
            Ok(rows.iter().map(|it| it.get(0)).collect())
        };
        let (actors, guarded) = (texts(ACTORS).await?, texts(ALWAYS_GENERATED).await?);
        ensure!(
            actors.is_empty(),
            "{} would fire, and do again what the history holds, unless it is disabled for the time being",
            list(actors)
        );
        let feeds = self
            .sequences
            .feeds(self.session, table, encoding, relation.oid)
            .await?;
        let binding =
            Binding::new(table.clone(), encoding, relation, None, |name| name).map_err(plain)?;
        self.tables.insert(
            table.oid,
            Bound {
                binding,
                feeds,
                guarded,
            },
        );
        Ok(())
    }
}

impl Batch {
    fn push(&mut self, statement: Statement) {
        self.unsent_size += statement.size();
        self.statements += 1;
        self.unsent.push(statement);
    }

    fn restore_guards(&mut self) {
        for guard in std::mem::take(&mut self.lifted) {
            self.command(format!("{guard} ALWAYS"));
        }
    }

    fn command(&mut self, sql: String) {
        self.push(Statement {
            sql,
            arrays: Vec::new(),
            rows: None,
        });
    }
}
