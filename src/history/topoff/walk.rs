//! One pass over the history, which says of each entry what a top-off does with it.

use std::collections::HashSet;
use std::sync::Arc;

use anyhow::{Result, ensure};

use super::progress::{Place, Progress};
use super::shadow::{self, Edit, Remedy, Shadow};
use super::{Options, plain};
use crate::apply::Session;
use crate::change::{
    Change, Event, Outcome, SchemaChange, SchemaEvent, Table, TableKind, Transaction, Value,
};
use crate::history::words::{self, Words};
use crate::history::{LogHistory, unreadable};
use crate::store::{Cursor, Entry};
use crate::targets::filter::utf8;
use crate::wal::{Lsn, Oid, Xid};

pub struct Plan<'a> {
    pub history: &'a LogHistory,
    pub options: &'a Options,
    pub skip: Vec<Xid>,
    /// Where reading begins. What was skipped before `done` still bears on what follows.
    pub first: Lsn,
    pub done: Place,
    pub end: Place,
    /// The materialized views of the restored database.
    views: HashSet<(String, String)>,
}

impl<'a> Plan<'a> {
    pub async fn new(
        session: &Session,
        history: &'a LogHistory,
        options: &'a Options,
        progress: &Progress,
    ) -> Result<Self> {
        let first = if progress.skip.is_empty() {
            progress.done.lsn
        } else {
            progress.start
        };
        ensure!(
            history.start <= first,
            "the history starts at {}, and is needed from {first}; restore to a later point, and keep more with keep_history",
            history.start
        );
        let mut skip = [&progress.skip[..], &options.skip].concat();
        skip.sort_by_key(|it| it.0);
        skip.dedup();
        let views = "SELECT schemaname::text, matviewname::text FROM pg_matviews";
        let views = session.query(views, &[]).await.map_err(plain)?;
        Ok(Self {
            history,
            options,
            skip,
            first,
            done: progress.done,
            end: Place::before(
                options
                    .to
                    .map_or(Lsn::MAX, |it| Lsn(it.0.saturating_add(1))),
            ),
            views: views.iter().map(|it| (it.get(0), it.get(1))).collect(),
        })
    }

    pub fn words(&self, txn: &Transaction) -> Words {
        Words {
            encoding: txn.database.encoding,
            major: self.history.cluster.major,
        }
    }
}

pub enum Step<'a> {
    /// Nothing is to be done.
    Pass,
    /// A row's change, unless it is left out, and the report on it if it depends on a skipped one.
    Edit(Option<Edit<'a>>, Option<String>),
    Truncate(&'a [Arc<Table>]),
    /// The operator makes it.
    Ddl(&'a SchemaEvent),
    /// A materialized view was refreshed.
    Refresh(String),
    /// It cannot be applied, for this reason.
    Obstacle(String),
    /// A transaction ends that is not skipped, with so many events.
    Commit(u64),
    Skipped(u64),
    /// A transaction of another database ends, which has events.
    Elsewhere,
}

/// An entry of the log. Only `Skipped` and `Pass` come from before the place that is done.
pub struct Stride<'a> {
    pub txn: &'a Transaction,
    pub event: Option<Event<'a>>,
    /// The place before it.
    pub place: Place,
    pub step: Step<'a>,
}

pub struct Walk<'a> {
    cursor: Cursor,
    judge: Judge<'a>,
}

struct Judge<'a> {
    plan: &'a Plan<'a>,
    done: Place,
    /// Everything before this has been given.
    place: Place,
    database: Option<Oid>,
    role: Role,
    shadow: Shadow,
    /// The rows of the last remedy.
    rows: (Vec<u8>, Option<Vec<u8>>),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    Applied,
    Skipped,
    Elsewhere,
    Ignored,
}

impl<'a> Walk<'a> {
    pub fn new(plan: &'a Plan, done: Place) -> Self {
        Self {
            cursor: plan.history.log.cursor(plan.first),
            judge: Judge {
                plan,
                done,
                place: Place::before(plan.first),
                database: None,
                role: Role::Ignored,
                shadow: Shadow::default(),
                rows: Default::default(),
            },
        }
    }

    /// Everything before this has been given.
    pub fn place(&self) -> Place {
        self.judge.place.max(self.judge.done)
    }

    pub fn diverged(&self) -> impl Iterator<Item = &Arc<Table>> {
        self.judge.shadow.tables()
    }

    pub fn next(&mut self) -> Result<Option<Stride<'_>>> {
        let judge = &mut self.judge;
        let Some(entry) = self.cursor.next().map_err(unreadable)? else {
            return Ok(None);
        };
        let (txn, event, place) = match entry {
            Entry::Begin(txn) => (txn, None, Place::before(txn.lsn)),
            Entry::Event(txn, event) => (txn, Some(event), judge.place),
            Entry::End(txn) => (txn, None, judge.place),
        };
        if place >= judge.plan.end {
            return Ok(None);
        }
        let is_new = place >= judge.done;
        let step = match entry {
            Entry::Begin(_) => {
                judge.place = place;
                judge.begin(txn)
            }
            Entry::Event(_, event) => {
                judge.place.events += 1;
                judge.event(txn, event.change)
            }
            Entry::End(_) => {
                judge.place = Place::before(txn.end_lsn);
                match judge.role {
                    Role::Applied => Step::Commit(place.events),
                    Role::Skipped => Step::Skipped(place.events),
                    Role::Elsewhere if place.events > 0 => Step::Elsewhere,
                    _ => Step::Pass,
                }
            }
        };
        let step = if is_new || matches!(step, Step::Skipped(_)) {
            step
        } else {
            Step::Pass
        };
        Ok(Some(Stride {
            txn,
            event,
            place,
            step,
        }))
    }
}

impl Judge<'_> {
    fn begin(&mut self, txn: &Transaction) -> Step<'static> {
        self.role = Role::Ignored;
        match &txn.outcome {
            Outcome::Commit | Outcome::CommitPrepared(_) => {}
            Outcome::Gap(cause) => {
                return Step::Obstacle(format!(
                    "the history has a gap at {}, which no top-off can pass: {cause}",
                    txn.lsn
                ));
            }
            _ => return Step::Pass,
        }
        let (database, name) = (&txn.database, &self.plan.options.database);
        if self.database != Some(database.oid) {
            if utf8(&database.name, database.encoding) != *name {
                self.role = Role::Elsewhere;
                return Step::Pass;
            } else if self.database.replace(database.oid).is_some() {
                return Step::Obstacle(format!(
                    "from {} on, \"{name}\" is another database, which no top-off can follow",
                    txn.lsn
                ));
            }
        }
        self.role = if self.plan.skip.contains(&txn.xid) {
            Role::Skipped
        } else {
            Role::Applied
        };
        Step::Pass
    }

    fn event<'a>(&'a mut self, txn: &Transaction, change: Change<'a>) -> Step<'a> {
        match self.role {
            Role::Applied => {}
            Role::Skipped => {
                self.shadow.skip(txn.xid, &change);
                return Step::Pass;
            }
            _ => return Step::Pass,
        }
        let words = self.plan.words(txn);
        let obstacle = |why: &str| {
            let (xid, lsn, what) = (txn.xid, txn.lsn, words.heading(&change));
            Step::Obstacle(format!(
                "transaction {xid} at {lsn}, {what}{why}; add --skip-xid {xid}, and repeat its work by hand"
            ))
        };
        let edit = match (Edit::of(&change), change) {
            (Some(Ok(Edit { table, .. }) | Err(table)), _)
                if table.kind == TableKind::MaterializedView =>
            {
                return Step::Refresh(words.table(table));
            }
            (Some(Ok(edit)), _) => edit,
            (Some(Err(_)), _) => {
                return obstacle(
                    ": the table has no replica identity, so the WAL does not tell which row it was",
                );
            }
            (_, Change::Fault { .. }) => return obstacle(""),
            (_, Change::Truncate { tables, .. }) => {
                tables.iter().for_each(|it| self.shadow.clear(it));
                return Step::Truncate(tables);
            }
            (_, Change::Schema(event)) => {
                let name = |it: &[u8]| utf8(it, words.encoding);
                return match event.change {
                    SchemaChange::TableRewritten { recomputed: false } => Step::Pass,
                    SchemaChange::TableRewritten { .. }
                        if self
                            .plan
                            .views
                            .contains(&(name(&event.schema), name(&event.name))) =>
                    {
                        Step::Refresh(words.qualified(&event.schema, &event.name))
                    }
                    _ => Step::Ddl(event),
                };
            }
            _ => return Step::Pass,
        };
        let dependence = self.shadow.follow(edit);
        if edit.old.iter().chain(&edit.new).any(|it| it.has_opaque()) {
            return obstacle(": waltee does not know the text form of one of its values");
        }
        let Some((skipped, remedy)) = dependence else {
            return Step::Edit(Some(edit), None);
        };
        let (instead, outcome) = match remedy {
            Remedy::LeaveOut => (
                None,
                "left out, since the row was never inserted".to_owned(),
            ),
            Remedy::Apply => (Some(edit), "applied as it is".to_owned()),
            Remedy::Instead { old, new } => {
                self.rows = (old, new);
                let table = edit.table;
                let old = Some(shadow::parse(table, &self.rows.0));
                let new = self.rows.1.as_ref().map(|it| shadow::parse(table, it));
                let set = (table
                    .columns
                    .iter()
                    .zip(new.iter().flat_map(|it| it.values())))
                .filter(|(column, value)| *value != Value::Unchanged && column.generated.is_none());
                let outcome = match words::list(set.map(|(column, _)| words.text(&column.name))) {
                    _ if edit.old.is_none() => "replaces the row that was to be deleted".to_owned(),
                    _ if new.is_none() => "applied".to_owned(),
                    none if none.is_empty() => {
                        "sets nothing, since it kept the skipped values".to_owned()
                    }
                    columns => format!("sets only {columns}"),
                };
                (Some(Edit { table, old, new }), outcome)
            }
        };
        let (xid, lsn, what) = (txn.xid, txn.lsn, words.heading(&change));
        Step::Edit(
            instead,
            Some(format!(
                "transaction {xid} at {lsn} depends on skipped {skipped}: {what}: {outcome}"
            )),
        )
    }
}

/// The report on a transaction that is skipped.
pub fn skipping(txn: &Transaction, events: u64) -> String {
    let (time, changes) = (words::time(txn.time), words::count(events, "change"));
    format!(
        "transaction {} at {} is skipped: {changes}, committed at {time}",
        txn.xid, txn.lsn
    )
}
