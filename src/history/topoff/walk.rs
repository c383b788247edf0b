//! One pass over the history, which says of each entry what a top-off does with it.

use std::collections::HashSet;
use std::sync::Arc;

use anyhow::{Result, ensure};

use super::divergence::{Correction, Divergence};
use super::keys::parse;
use super::large_objects::{Skipped, SkippedObjects};
use super::options::TopoffOptions;
use super::progress::{EventPosition, TopoffProgress};
use crate::apply::{ApplySession, with_old_key};
use crate::change::{
    Change, Event, LargeObjectEvent, OldRow, Operation, Outcome, RowChange, SchemaChange,
    SchemaEvent, Table, TableKind, Transaction, Value,
};
use crate::history::words::{self, Words};
use crate::history::{LogHistory, unreadable};
use crate::names::utf8;
use crate::store::{Cursor, Entry, Extras};
use crate::wal::{Lsn, Oid, Xid};

pub struct TopoffPlan<'a> {
    pub history: &'a LogHistory,
    pub options: &'a TopoffOptions,
    pub skip: Vec<Xid>,
    /// Where reading begins. What was skipped before `done` still bears on what follows.
    pub first: Lsn,
    pub done: EventPosition,
    pub end: EventPosition,
    /// The materialized views of the restored database.
    views: HashSet<(String, String)>,
}

impl<'a> TopoffPlan<'a> {
    pub async fn new(
        session: &ApplySession,
        history: &'a LogHistory,
        options: &'a TopoffOptions,
        progress: &TopoffProgress,
    ) -> Result<Self> {
        let first = match progress.skip.is_empty() {
            true => progress.done.lsn,
            false => progress.start,
        };
        let after_last = (options.to).map_or(Lsn::MAX, |it| Lsn(it.0.saturating_add(1)));
        ensure!(
            history.start <= first,
            "the history starts at {}, and is needed from {first}; restore to a later point, and keep more with keep_history",
            history.start
        );
        let mut skip = [&progress.skip[..], &options.skip].concat();
        skip.sort_by_key(|it| it.0);
        skip.dedup();
        let views = "SELECT schemaname::text, matviewname::text FROM pg_matviews";
        let views = session.query(views, &[]).await?;
        Ok(Self {
            history,
            options,
            skip,
            first,
            done: progress.done,
            end: EventPosition::before(after_last),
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

pub enum TopoffStep<'a> {
    /// Nothing is to be done.
    Pass,
    Row(RowChange<'a>),
    /// A row's change that depends on a skipped one.
    Dependent {
        /// What is applied in its place, if anything.
        change: Option<RowChange<'a>>,
        /// See [`Correction::Instead`].
        partition: Option<Arc<Table>>,
        report: String,
    },
    Truncate(&'a [Arc<Table>]),
    /// What is applied of a change to a large object, and the report if it depends on a skipped one.
    LargeObject {
        event: Option<&'a LargeObjectEvent>,
        report: Option<String>,
    },
    /// Large objects were changed, and the history does not say how.
    Undecoded,
    /// A schema change, which the operator makes by hand.
    Ddl(&'a SchemaEvent),
    /// A materialized view was refreshed.
    Refresh(String),
    /// It cannot be applied, for this reason.
    Obstacle(String),
    /// A transaction ends that is not skipped, with this many events.
    Commit(u64),
    Skipped(u64),
    /// A transaction of another database ends, which has events.
    Elsewhere,
}

/// An entry of the log. Only `Skipped` and `Pass` come from before the position that is done.
pub struct WalkEntry<'a> {
    pub txn: &'a Transaction,
    pub event: Option<Event<'a>>,
    /// The position before it.
    pub position: EventPosition,
    pub step: TopoffStep<'a>,
}

pub struct HistoryWalk<'a> {
    cursor: Cursor,
    classifier: Classifier<'a>,
}

struct Classifier<'a> {
    plan: &'a TopoffPlan<'a>,
    done: EventPosition,
    /// The walk has returned everything before this.
    position: EventPosition,
    database: Option<Oid>,
    handling: Handling,
    divergence: Divergence,
    skipped_objects: SkippedObjects,
    /// The rows of the last correction.
    rows: (Vec<u8>, Option<Vec<u8>>),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Handling {
    Applied,
    Skipped,
    Elsewhere,
    Ignored,
}

impl<'a> HistoryWalk<'a> {
    pub fn new(plan: &'a TopoffPlan, done: EventPosition) -> Self {
        Self {
            cursor: plan.history.log.cursor(plan.first).with(Extras {
                undecoded_large_objects: true,
                ..Extras::default()
            }),
            classifier: Classifier {
                plan,
                done,
                position: EventPosition::before(plan.first),
                database: None,
                handling: Handling::Ignored,
                divergence: Divergence::default(),
                skipped_objects: SkippedObjects::default(),
                rows: Default::default(),
            },
        }
    }

    /// The walk has returned everything before this.
    pub fn position(&self) -> EventPosition {
        self.classifier.position.max(self.classifier.done)
    }

    pub fn diverged(&self) -> impl Iterator<Item = &Arc<Table>> {
        self.classifier.divergence.tables()
    }

    pub fn next(&mut self) -> Result<Option<WalkEntry<'_>>> {
        let classifier = &mut self.classifier;
        let Some(entry) = self.cursor.next().map_err(unreadable)? else {
            return Ok(None);
        };
        let (txn, event, position) = match entry {
            Entry::Begin(txn) => (txn, None, EventPosition::before(txn.lsn)),
            Entry::Event(txn, event) => (txn, Some(event), classifier.position),
            Entry::End(txn) => (txn, None, classifier.position),
        };
        if position >= classifier.plan.end {
            return Ok(None);
        }
        let is_new = position >= classifier.done;
        let step = match entry {
            Entry::Begin(_) => {
                classifier.position = position;
                classifier.begin(txn)
            }
            Entry::Event(_, event) => {
                let is_numbered = !matches!(
                    event.change,
                    Change::LargeObject(LargeObjectEvent::Undecoded)
                );
                classifier.position.events += u64::from(is_numbered);
                classifier.event(txn, event)
            }
            Entry::End(_) => {
                classifier.position = EventPosition::before(txn.end_lsn);
                match (classifier.handling, classifier.divergence.end()) {
                    (Handling::Applied, None) => TopoffStep::Commit(position.events),
                    (Handling::Applied, Some(partition)) => {
                        let table = classifier.plan.words(txn).table(&partition);
                        obstacle(
                            txn,
                            &format!(
                                "a row that was skipped leaves {table}, and cannot be followed into a partition with the same key"
                            ),
                        )
                    }
                    (Handling::Skipped, _) => TopoffStep::Skipped(position.events),
                    (Handling::Elsewhere, _) if position.events > 0 => TopoffStep::Elsewhere,
                    _ => TopoffStep::Pass,
                }
            }
        };
        let is_wanted = is_new || matches!(step, TopoffStep::Skipped(_));
        let step = if is_wanted { step } else { TopoffStep::Pass };
        Ok(Some(WalkEntry {
            txn,
            event,
            position,
            step,
        }))
    }
}

impl Classifier<'_> {
    fn begin(&mut self, txn: &Transaction) -> TopoffStep<'static> {
        self.handling = Handling::Ignored;
        match &txn.outcome {
            Outcome::Commit | Outcome::CommitPrepared(_) => {}
            Outcome::Gap(cause) => {
                return TopoffStep::Obstacle(format!(
                    "the history has a gap at {}, which no top-off can pass: {cause}",
                    txn.lsn
                ));
            }
            _ => return TopoffStep::Pass,
        }
        let (database, name) = (&txn.database, &self.plan.options.database);
        if self.database != Some(database.oid) {
            if utf8(&database.name, database.encoding) != *name {
                self.handling = Handling::Elsewhere;
                return TopoffStep::Pass;
            } else if self.database.replace(database.oid).is_some() {
                return TopoffStep::Obstacle(format!(
                    "from {} on, \"{name}\" is another database, which no top-off can follow",
                    txn.lsn
                ));
            }
        }
        self.handling = match self.plan.skip.contains(&txn.xid) {
            true => Handling::Skipped,
            false => Handling::Applied,
        };
        TopoffStep::Pass
    }

    fn event<'a>(&'a mut self, txn: &Transaction, event: Event<'a>) -> TopoffStep<'a> {
        let change = event.change;
        if self.handling == Handling::Skipped {
            self.divergence.skip(txn.xid, &event);
            if let Change::LargeObject(event) = change {
                self.skipped_objects.skip(txn.xid, event);
            }
        }
        if self.handling != Handling::Applied {
            return TopoffStep::Pass;
        }
        let (words, xid, lsn) = (self.plan.words(txn), txn.xid, txn.lsn);
        let obstacle = |why: &str| obstacle(txn, &(words.heading(&change) + why));
        let mut row = match (change.row_change(), change) {
            (Some(row), _) if row.table.kind == TableKind::MaterializedView => {
                return TopoffStep::Refresh(words.table(row.table));
            }
            (Some(row), _) => match with_old_key(row) {
                Ok(row) => row,
                Err(error) => return obstacle(&format!(": {error}")),
            },
            (_, Change::Fault { .. } | Change::LargeObject(LargeObjectEvent::Fault { .. })) => {
                return obstacle("");
            }
            (_, Change::LargeObject(LargeObjectEvent::Undecoded)) => return TopoffStep::Undecoded,
            (_, Change::LargeObject(event)) => {
                let dependence = self.skipped_objects.apply(event);
                let is_applied = dependence.is_none_or(|it| it.1 != Skipped::Creation);
                let report = dependence.map(|(skipped, _)| {
                    let outcome = match is_applied {
                        true => "applied as it is",
                        false => "left out, since the object was never created",
                    };
                    let what = words.heading(&change);
                    format!(
                        "transaction {xid} at {lsn} depends on skipped {skipped}: {what}: {outcome}"
                    )
                });
                let event = is_applied.then_some(event);
                return TopoffStep::LargeObject { event, report };
            }
            (_, Change::Truncate { tables, .. }) => {
                tables.iter().for_each(|it| self.divergence.truncate(it));
                return TopoffStep::Truncate(tables);
            }
            (_, Change::Schema(event)) => {
                let is_view = self.plan.views.contains(&event.names(words.encoding)[0]);
                return match event.change {
                    SchemaChange::TableRewritten { recomputed: false } => TopoffStep::Pass,
                    SchemaChange::TableRewritten { .. } if is_view => {
                        TopoffStep::Refresh(words.qualified(&event.schema, &event.name))
                    }
                    _ => TopoffStep::Ddl(event),
                };
            }
            _ => return TopoffStep::Pass,
        };
        let dependence = self.divergence.apply(&event, row);
        if (row.new.iter().chain(row.old.iter().map(OldRow::as_row))).any(|it| it.has_opaque()) {
            return obstacle(": waltee does not know the text form of one of its values");
        }
        let Some((skipped, correction)) = dependence else {
            return TopoffStep::Row(row);
        };
        let is_applied = !matches!(correction, Correction::LeaveOut);
        let mut elsewhere = None;
        let outcome = match correction {
            Correction::AwaitInsert => return TopoffStep::Pass,
            Correction::LeaveOut => "left out, since the row was never inserted".to_owned(),
            Correction::Apply => "applied as it is".to_owned(),
            Correction::Instead {
                old,
                new,
                partition,
            } => {
                (self.rows, elsewhere) = ((old, new), partition);
                let (table, was_insert) = (row.table, row.old.is_none() && elsewhere.is_none());
                row.old = Some(match table.logged_key() {
                    Some(_) => OldRow::Key(parse(table, &self.rows.0)),
                    None => OldRow::Whole(parse(table, &self.rows.0)),
                });
                row.operation = if row.new.is_some() {
                    Operation::Update
                } else {
                    Operation::Delete
                };
                row.new = self.rows.1.as_ref().map(|it| parse(table, it));
                let values = row.new.iter().flat_map(|it| it.values());
                let set = (table.columns.iter().zip(values))
                    .filter(|(it, value)| *value != Value::Unchanged && it.generated.is_none());
                match words::list(set.map(|(column, _)| words.text(&column.name))) {
                    _ if was_insert => "replaces the row that was to be deleted, and takes over whatever refers to that".to_owned(),
                    _ if row.new.is_none() => "applied".to_owned(),
                    none if none.is_empty() => {
                        "sets nothing, since it kept the skipped values".to_owned()
                    }
                    columns => format!("sets only {columns}"),
                }
            }
        };
        let mut what = words.heading(&change);
        if let (Some(from), Change::Insert { .. }) = (&elsewhere, change) {
            what += &format!(", which moves a row from {}", words.table(from));
        }
        let report =
            format!("transaction {xid} at {lsn} depends on skipped {skipped}: {what}: {outcome}");
        TopoffStep::Dependent {
            change: is_applied.then_some(row),
            partition: elsewhere,
            report,
        }
    }
}

fn obstacle(txn: &Transaction, what: &str) -> TopoffStep<'static> {
    let (xid, lsn) = (txn.xid, txn.lsn);
    TopoffStep::Obstacle(format!(
        "transaction {xid} at {lsn}, {what}; add --skip-xid {xid}, and repeat its work by hand"
    ))
}

/// Returns the report on a transaction that is skipped.
pub fn skipping(txn: &Transaction, events: u64) -> String {
    let (time, changes) = (words::time(txn.time), words::count(events, "change"));
    format!(
        "transaction {} at {} is skipped: {changes}, committed at {time}",
        txn.xid, txn.lsn
    )
}
