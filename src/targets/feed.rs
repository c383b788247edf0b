//! The change log as one target sees it: the committed transactions of its database, less what
//! the source excludes and the target's filter leaves out.

use std::collections::BTreeSet;
use std::sync::Arc;

use tokio::sync::watch;

use super::filter::{Audience, EventFilter};
use super::halt::{Halt, Result, Skippable};
use super::slot::FeedPosition;
use super::worker::{FeedProgress, Worker};
use crate::change::{
    Change, Event, LargeObjectEvent, OldRow, Outcome, Row, Table, Transaction, Value,
};
use crate::names::Pattern;
use crate::store::{Cursor, Entry, Extras, LogHead, LogRead, LogStatus, TimelineCursor};
use crate::wal::{Lsn, Oid, Timestamp};

/// A transaction arrives as its events and an `End`. One with no events left does not arrive.
#[derive(Clone, Copy, Debug)]
pub enum FeedItem<'a> {
    /// The number counts the transaction's events from one, including those that are filtered
    /// out. Except for a mirror, an event that a reader would get too has passed [`require_decoded`].
    Event(&'a Transaction, Event<'a>, u64),
    End(&'a Transaction),
    /// For [`Audience::Audit`], it ends a transaction or a gap of which an operator has skipped anything.
    Skipped(&'a Transaction, &'a Omission),
}

/// What was left out of a transaction.
#[derive(Debug, Default)]
pub struct Omission {
    pub tables: BTreeSet<Oid>,
    /// Whether it had DDL, or a change to a table that is not known.
    pub concerns_any_table: bool,
    /// The number of the transaction's last event.
    pub events: u64,
}

pub struct Feed<'a> {
    worker: &'a Worker,
    cursor: TimelineCursor,
    filter: EventFilter,
    lookahead: Option<Lookahead>,
    audience: Audience,
    database: Oid,
    heads: watch::Receiver<LogHead>,
    /// The cursor's limit is the earlier of these two.
    limit: Lsn,
    hold: watch::Receiver<Lsn>,
    current: CurrentTransaction,
    last_commit_time: Option<Timestamp>,
}

#[derive(Default)]
struct CurrentTransaction {
    /// Whether the target reads its events.
    wanted: bool,
    /// Whether any of them has passed the filter.
    delivered: bool,
    /// The tables whose changes in it an operator said to skip.
    skipped: Vec<Pattern>,
    omission: Option<Omission>,
    events: u64,
}

/// Under `deliver = "transactions"`, a second cursor that finds out whether a transaction holds a
/// matching change, so that none has to be kept in memory.
struct Lookahead {
    cursor: Cursor,
    filter: EventFilter,
}

impl<'a> Feed<'a> {
    /// Opens a feed for a target that has everything before `from`. After a failover or a skip it
    /// starts elsewhere: see [`Self::position`].
    pub async fn open(worker: &'a Worker, from: FeedPosition, audience: Audience) -> Result<Self> {
        let start = (worker.slot.resume(&worker.source, from, worker.skip())).await?;
        // A skip of lost changes is used once, or it would also skip any later loss.
        worker.state().skip.take_if(|it| *it == Skippable::Loss);
        let feed = Self::at(worker, start, audience);
        worker.confirm(feed.progress());
        Ok(feed)
    }

    /// Opens a feed that starts at `start`, and leaves the slot alone.
    pub fn at(worker: &'a Worker, start: FeedPosition, audience: Audience) -> Self {
        let (source, filter) = (&worker.source, &worker.config.filter);
        let cursor = TimelineCursor::new(&source.log, &source.spool, start.timeline, start.lsn);
        let cursor = cursor.with(Extras {
            internal_events: audience != Audience::Reader,
            early_context: audience != Audience::Mirror,
            undecoded_large_objects: audience != Audience::Reader,
        });
        let event_filter =
            |filter, to| EventFilter::of(Arc::new(filter), source.redaction.clone(), to);
        Self {
            worker,
            cursor,
            filter: event_filter(filter.of_delivery(), audience),
            lookahead: filter.whole_transactions.then(|| Lookahead {
                cursor: source.log.cursor(start.lsn),
                filter: event_filter(filter.of_matching(), Audience::Reader),
            }),
            audience,
            database: worker.slot.database(),
            heads: source.log.head(),
            current: CurrentTransaction::default(),
            last_commit_time: None,
            limit: Lsn::MAX,
            hold: worker.hold.watch(),
        }
    }

    /// Every transaction before this has been delivered whole. It moves even when nothing is
    /// delivered, and should be confirmed from time to time all the same.
    pub fn position(&self) -> FeedPosition {
        let (timeline, lsn) = (self.cursor.timeline(), self.cursor.position());
        FeedPosition { timeline, lsn }
    }

    pub fn progress(&self) -> FeedProgress {
        let (position, time) = (self.position(), self.last_commit_time);
        FeedProgress { position, time }
    }

    pub fn is_in_transaction(&self) -> bool {
        self.cursor.is_in_transaction()
    }

    pub fn limit(&self) -> Lsn {
        self.limit
    }

    /// Whether another task waits for the target to have all that the feed has delivered.
    pub fn is_held(&self) -> bool {
        self.cursor.position() >= *self.hold.borrow()
    }

    /// Pauses the feed when it reaches `limit`, which it must not have passed.
    pub fn set_limit(&mut self, limit: Lsn) {
        self.limit = limit;
    }

    /// Reads one entry of the log, and calls `deliver` once at most. Returns `false` if there is
    /// none: then call [`Self::wait`]. It blocks on the disk, so a target that never has to wait
    /// must yield now and then, or it cannot be stopped. After an error only the position is valid.
    #[inline]
    pub fn step(&mut self, deliver: impl FnOnce(FeedItem) -> Result<()>) -> Result<bool> {
        self.worker.source.require_lease()?;
        if !self.cursor.is_in_transaction() {
            let held = self.cursor.position().max(*self.hold.borrow());
            self.cursor.set_limit(self.limit.min(held));
        }
        let current = &mut self.current;
        let read = self.cursor.read(|entry| match entry {
            Entry::Begin(txn) => {
                *current = CurrentTransaction::default();
                let state = self.worker.state();
                let skips = state.table_skips.iter().filter(|it| it.0 == txn.lsn);
                current.skipped.extend(skips.map(|it| it.1.clone()));
                drop(state);
                let is_skipped = is_skipped(self.worker, txn) || !current.skipped.is_empty();
                current.omission =
                    (is_skipped && self.audience == Audience::Audit).then(Omission::default);
                (self.worker.source.withholding.cover(txn.lsn)).map_err(Halt::waiting)?;
                current.wanted = should_read(self.worker, self.database, txn)?
                    && (self.lookahead.as_mut()).map_or(Ok(true), |it| it.matches(txn.lsn))?;
                Ok(())
            }
            Entry::Event(txn, event) => {
                // An event that a reader does not get shares its number with the next, which keeps the reader's.
                let is_internal = match event.change {
                    Change::Schema(it) => it.is_internal(),
                    Change::LargeObject(it) => *it == LargeObjectEvent::Undecoded,
                    _ => false,
                };
                let number = current.events + 1;
                current.events += u64::from(!is_internal);
                if let Some(omission) = &mut current.omission {
                    omission.note(self.worker, &current.skipped, txn, event.change);
                    omission.events = number;
                }
                // These are followed even in transactions whose rows are not wanted.
                let follows_schema = self.audience != Audience::Reader
                    && matches!(event.change, Change::Schema(_) | Change::LargeObject(_))
                    && should_read(self.worker, self.database, txn)?;
                if !current.wanted && !follows_schema {
                    return Ok(());
                }
                let mut truncated = Vec::new();
                let Some(event) = without(&current.skipped, txn, event, &mut truncated) else {
                    return Ok(());
                };
                let filtered = self.filter.apply(txn, &event, |event| {
                    if self.audience != Audience::Mirror && !is_internal {
                        require_decoded(&event.change)?;
                    }
                    current.delivered = true;
                    deliver(FeedItem::Event(txn, *event, number))
                });
                filtered.map_err(|halt| halt.in_transaction(txn.lsn, txn.xid))
            }
            Entry::End(txn) if current.omission.is_some() => {
                (current.omission.take()).map_or(Ok(()), |it| deliver(FeedItem::Skipped(txn, &it)))
            }
            Entry::End(txn) if current.delivered => {
                deliver(FeedItem::End(txn)).map_err(|it| it.in_transaction(txn.lsn, txn.xid))?;
                self.last_commit_time = Some(txn.time);
                Ok(())
            }
            Entry::End(_) => Ok(()),
        })?;
        match read {
            LogRead::Switched => Err(Halt::Retry),
            read => Ok(read == LogRead::More),
        }
    }

    /// Waits until [`Self::step`] may have more. Cancel-safe.
    pub async fn wait(&mut self) -> Result<()> {
        if let LogStatus::Stopped(reason) = &self.heads.borrow().status
            && self.heads.has_changed().is_ok_and(|changed| !changed)
            && self.cursor.position() < self.cursor.limit()
        {
            return Err(Halt::not_decoding(reason));
        }
        tokio::select! {
            _ = self.heads.changed() => Ok(()),
            _ = self.hold.changed() => Ok(()),
            () = self.worker.slot.lost() => Err(Halt::Retry),
        }
    }
}

impl Lookahead {
    /// Whether the transaction at `lsn`, which is whole in the log, holds a matching change.
    fn matches(&mut self, lsn: Lsn) -> Result<bool> {
        let mut matches = false;
        while !matches {
            match self.cursor.next()?.ok_or(Halt::Retry)? {
                Entry::Event(txn, event) if txn.lsn == lsn => {
                    let filtered = self.filter.apply(txn, &event, |_| {
                        matches = true;
                        Ok(())
                    });
                    filtered.map_err(|halt| halt.in_transaction(lsn, txn.xid))?;
                }
                Entry::End(txn) if txn.lsn >= lsn => break,
                _ => {}
            }
        }
        Ok(matches)
    }
}

impl Omission {
    /// Takes note of what is left out of a change, either with its transaction or with the `skipped` tables.
    fn note(&mut self, worker: &Worker, skipped: &[Pattern], txn: &Transaction, change: Change) {
        let is_whole = is_skipped(worker, txn);
        let tables = change
            .tables()
            .iter()
            .filter(|it| is_whole || is_among(skipped, txn, it));
        self.tables.extend(tables.map(|it| it.oid));
        self.concerns_any_table |= is_whole
            && matches!(
                change,
                Change::Schema(_) | Change::Fault { table: None, .. }
            );
    }
}

fn is_skipped(worker: &Worker, txn: &Transaction) -> bool {
    worker.skip() == Some(Skippable::Transaction(txn.lsn))
}

fn is_among(patterns: &[Pattern], txn: &Transaction, table: &Table) -> bool {
    (patterns.iter()).any(|it| it.matches_table(&table.names(txn.database.encoding)))
}

/// Returns what is left of the event without the changes to the `skipped` tables.
#[inline]
fn without<'a>(
    skipped: &[Pattern],
    txn: &Transaction,
    event: Event<'a>,
    kept: &'a mut Vec<Arc<Table>>,
) -> Option<Event<'a>> {
    if skipped.is_empty() || event.change.tables().is_empty() {
        return Some(event);
    }
    kept.extend(
        event
            .change
            .tables()
            .iter()
            .filter(|it| !is_among(skipped, txn, it))
            .cloned(),
    );
    let change = match event.change {
        Change::Truncate { .. } => event.change.truncating(kept)?,
        change => kept.first().map(|_| change)?,
    };
    Some(Event { change, ..event })
}

/// Whether the target reads this transaction. It fails at a gap or a recreated database.
fn should_read(worker: &Worker, database: Oid, txn: &Transaction) -> Result<bool> {
    let (name, skippable) = (&worker.config.database, Skippable::Transaction(txn.lsn));
    match &txn.outcome {
        _ if is_skipped(worker, txn) => Ok(false),
        Outcome::Gap(cause) => {
            let cause = format!("the WAL cannot be decoded from {} on: {cause}", txn.lsn);
            let remedy = "changes may be missing there: go on without them with waltee target skip";
            Err(Halt::stop(cause, remedy).or_recopy().at(skippable))
        }
        Outcome::Prepare(_) | Outcome::RollbackPrepared(_) => Ok(false),
        _ if txn.database.oid == database => Ok(true),
        _ if *txn.database.name == *name.as_bytes() => {
            let cause = format!("\"{name}\" is no longer the database that the target was reading");
            Err(Halt::stop(cause, "give the target a new name").or_recopy())
        }
        _ => Ok(false),
    }
}

/// Fails for a change that could not be decoded, or that holds a value with no known text form.
#[inline]
pub fn require_decoded(change: &Change) -> Result<()> {
    if let Change::Fault { table, cause } = *change {
        let cause = format!("a change cannot be decoded: {cause}");
        let remedy = "leave the table out and run waltee target retry, or go on without the transaction with waltee target skip";
        let halt = Halt::stop(cause, remedy);
        return Err(table.into_iter().fold(halt, Halt::in_table));
    }
    if let Change::LargeObject(event) = change
        && let Err(cause) = event.oid()
    {
        let remedy = "set large_objects = false for the target, or go on without the transaction with waltee target skip";
        return Err(Halt::stop(cause, remedy));
    }
    if let Some(change) = change.row_change()
        && let Some(row) =
            (change.new.into_iter().chain(change.old.map(OldRow::row))).find(Row::has_opaque)
        && let Some((column, _)) = (change.table.columns.iter().zip(row.values()))
            .find(|(_, value)| matches!(value, Value::Opaque(_)))
    {
        let (name, kind) = (&column.name, &column.type_name);
        let kind = format!("{}.{}", kind.schema, kind.name);
        let cause =
            format!("waltee does not know the text form of column \"{name}\", of type {kind}");
        let remedy = format!(
            "leave it out with the target's columns or the source's exclude, or add \"{kind}\" to the source's hex_types"
        );
        return Err(Halt::stop(cause, remedy).in_row(change.table, row));
    }
    Ok(())
}
