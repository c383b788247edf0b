//! The change log as one target sees it: the committed transactions of its database, less what
//! the source excludes and the target's filter leaves out.

use std::sync::Arc;

use tokio::sync::watch;

use super::filter::{Audience, Sieve};
use super::worker::undecoded;
use super::{Halt, Obstacle, Position, Worker, hold};
use crate::change::{Change, Event, OldRow, Outcome, Transaction, Value};
use crate::store::{Cursor, CursorError, Entry, Head, LogHead, LogStatus};
use crate::wal::{Lsn, Oid, Timeline};

/// A transaction is its events and an `End`. One of which nothing is left is not delivered.
#[derive(Clone, Copy, Debug)]
pub enum Item<'a> {
    /// The number counts the unit's events from one, those that the target does not see
    /// included. The event is never a fault, and holds no opaque value.
    Event(&'a Transaction, Event<'a>, u64),
    End(&'a Transaction),
}

pub struct Feed<'a> {
    worker: &'a Worker,
    cursor: Cursor,
    sieve: Sieve,
    /// Under `deliver = "transactions"`, reads each unit first, so that none is held in memory.
    scout: Option<Scout>,
    audience: Audience,
    database: Oid,
    timeline: Timeline,
    spool: watch::Receiver<Head>,
    heads: watch::Receiver<LogHead>,
    through: Lsn,
    /// No unit from here on is read.
    limit: Lsn,
    unit: Option<Unit>,
}

struct Unit {
    wanted: bool,
    delivered: bool,
    events: u64,
}

struct Scout {
    cursor: Cursor,
    sieve: Sieve,
}

impl<'a> Feed<'a> {
    /// A feed for a target that has everything before `from`. It may start elsewhere, after a
    /// failover or a skip: see [`Self::position`].
    pub async fn open(worker: &'a Worker, from: Position) -> Result<Self, Halt> {
        Self::open_for(worker, from, Audience::Reader).await
    }

    pub(super) async fn open_for(
        worker: &'a Worker,
        from: Position,
        audience: Audience,
    ) -> Result<Self, Halt> {
        let (source, filter) = (&worker.source, &worker.config.filter);
        let timeline = source.readable_log().await?.timeline;
        let start = (worker.hold).resume(source, from, timeline, worker.skip.get())?;
        // Unlike the other obstacles, a later loss could not be told from this one.
        (worker.skip).set(worker.skip.get().filter(|&it| it != Obstacle::Loss));
        worker.confirm(start, None);
        let sieve = |filter, audience| {
            let (exclude, hex_types) = (source.exclude.clone(), source.hex_types.clone());
            Sieve::new(Arc::new(filter), exclude, hex_types, audience)
        };
        let scout = filter.whole_transactions.then(|| Scout {
            cursor: source.log.cursor(start.lsn),
            sieve: sieve(filter.clone(), Audience::Reader),
        });
        Ok(Self {
            worker,
            cursor: source.log.cursor(start.lsn),
            sieve: sieve(filter.of_delivery(), audience),
            scout,
            audience,
            database: worker.hold.database(),
            timeline,
            spool: source.spool.watch(),
            heads: source.log.head(),
            through: start.lsn,
            limit: Lsn::MAX,
            unit: None,
        })
    }

    /// Every unit before this has been delivered whole. It moves even when nothing is delivered,
    /// and should be confirmed from time to time all the same.
    pub fn position(&self) -> Position {
        Position {
            timeline: self.timeline,
            lsn: self.through,
        }
    }

    /// Whether it has read a part of a unit.
    pub fn is_in_unit(&self) -> bool {
        self.unit.is_some()
    }

    pub(super) fn limit(&self) -> Lsn {
        self.limit
    }

    /// Has the feed end at `limit`, which it must not have passed, as if the log did.
    pub(super) fn pause_at(&mut self, limit: Lsn) {
        // The cursor may have read the start of the unit that the old limit held back.
        if self.through >= self.limit && limit != self.limit {
            self.cursor = self.worker.source.log.cursor(self.through);
        }
        self.limit = limit;
    }

    /// Blocks on the disk. Reads one entry of the log, and calls `deliver` once at most. Gives
    /// `false` if there is none: then [`Self::wait`]. A target that never has to wait must yield
    /// now and then, or it cannot be stopped. After an error the feed is of no use.
    #[inline]
    pub fn step(&mut self, deliver: impl FnOnce(Item) -> Result<(), Halt>) -> Result<bool, Halt> {
        // The spool changes timeline before the log can, so whatever was read before this says
        // "no" belongs to the feed's own timeline.
        let switched = || self.spool.borrow().timeline != self.timeline;
        if self.through >= self.limit {
            return Ok(false);
        }
        match (self.cursor.next().map_err(unreadable)?, &mut self.unit) {
            (None | Some(Entry::Begin(_)), _) if switched() => return Err(Halt::Again),
            (Some(Entry::Begin(txn)), _) => {
                self.through = self.through.max(txn.lsn).min(self.limit);
                if self.through == self.limit {
                    return Ok(false);
                }
                let wanted = concerns(self.worker, self.database, txn)?
                    && (self.scout.as_mut()).map_or(Ok(true), |scout| scout.matches(txn.lsn))?;
                self.unit = Some(Unit {
                    wanted,
                    delivered: false,
                    events: 0,
                });
            }
            (Some(Entry::Event(txn, event)), Some(unit)) => {
                unit.events += 1;
                // A copy follows the schema even of transactions whose rows it does not want.
                let structural = self.audience == Audience::Mirror
                    && matches!(event.change, Change::Schema(_))
                    && concerns(self.worker, self.database, txn)?;
                if unit.wanted || structural {
                    let checked = self.audience == Audience::Reader;
                    let deliver = |event: &Event| {
                        if checked {
                            check(&event.change)?;
                        }
                        unit.delivered = true;
                        deliver(Item::Event(txn, *event, unit.events))
                    };
                    let sifted = self.sieve.sift(txn, &event, deliver);
                    sifted.map_err(|halt| halt.in_transaction(txn))?;
                }
            }
            (Some(Entry::End(txn)), Some(unit)) => {
                if unit.delivered {
                    deliver(Item::End(txn)).map_err(|halt| halt.in_transaction(txn))?;
                }
                (self.through, self.unit) = (txn.end_lsn, None);
            }
            (Some(_), None) => return Err(Halt::Again),
            (None, Some(_)) => return Ok(false),
            (None, None) => {
                self.through = self.cursor.position().min(self.limit);
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Waits until [`Self::step`] may have more. Cancel-safe.
    pub async fn wait(&mut self) -> Result<(), Halt> {
        if let LogStatus::Stopped(reason) = &self.heads.borrow().status
            && self.heads.has_changed().is_ok_and(|changed| !changed)
            && self.through < self.limit
        {
            return Err(undecoded(reason));
        }
        tokio::select! {
            _ = self.heads.changed() => Ok(()),
            halt = self.worker.hold.lost() => Err(halt),
        }
    }
}

impl Scout {
    /// Whether the unit at `lsn` holds a change that matches. It is whole in the log.
    fn matches(&mut self, lsn: Lsn) -> Result<bool, Halt> {
        loop {
            match self.cursor.next().map_err(unreadable)? {
                Some(Entry::Event(txn, event)) if txn.lsn == lsn => {
                    let mut matches = false;
                    let sifted = self.sieve.sift(txn, &event, |_| {
                        matches = true;
                        Ok(())
                    });
                    sifted.map_err(|halt| halt.in_transaction(txn))?;
                    if matches {
                        return Ok(true);
                    }
                }
                Some(Entry::End(txn)) if txn.lsn >= lsn => return Ok(false),
                Some(_) => {}
                None => return Err(Halt::Again),
            }
        }
    }
}

/// Whether the target reads this unit.
fn concerns(worker: &Worker, database: Oid, txn: &Transaction) -> Result<bool, Halt> {
    let name = &worker.config.database;
    match &txn.outcome {
        _ if worker.skip.get() == Some(Obstacle::Unit(txn.lsn)) => Ok(false),
        Outcome::Gap(cause) => {
            let cause = format!("the WAL cannot be decoded from {} on: {cause}", txn.lsn);
            let remedy = "changes may be missing there: go on without them with waltee target skip, or if the target is a mirror, copy again with waltee target recopy";
            Err(Halt::stop(cause, remedy).at(Obstacle::Unit(txn.lsn)))
        }
        Outcome::Prepare(_) | Outcome::RollbackPrepared(_) => Ok(false),
        _ if txn.database.oid == database => Ok(true),
        _ if *txn.database.name == *name.as_bytes() => Err(Halt::stop(
            format!("\"{name}\" is no longer the database that the target was reading"),
            "give the target a new name, or if it is a mirror, copy again with waltee target recopy",
        )),
        _ => Ok(false),
    }
}

/// Refuses a change that could not be decoded in full.
#[inline]
pub(super) fn check(change: &Change) -> Result<(), Halt> {
    let (table, rows) = match *change {
        Change::Insert { table, new } => (table, [Some(new), None]),
        Change::Update { table, old, new } => (table, [Some(new), old.map(OldRow::row)]),
        Change::Delete { table, old } => (table, [old.map(OldRow::row), None]),
        Change::Fault { table, cause } => {
            let cause = format!("a change cannot be decoded: {cause}");
            let remedy = "leave the table out and run waltee target retry, or go on without the transaction with waltee target skip";
            let halt = Halt::stop(cause, remedy);
            return Err(table.into_iter().fold(halt, Halt::in_table));
        }
        _ => return Ok(()),
    };
    for row in rows.into_iter().flatten() {
        if row.has_opaque()
            && let Some((column, _)) = (table.columns.iter().zip(row.values()))
                .find(|(_, value)| matches!(value, Value::Opaque(_)))
        {
            let (name, kind) = (&column.name, &column.type_name);
            let kind = format!("{}.{}", kind.schema, kind.name);
            let cause =
                format!("waltee does not know the text form of column \"{name}\", of type {kind}");
            let remedy = format!(
                "leave it out with the target's columns or the source's exclude, or add \"{kind}\" to the source's hex_types"
            );
            return Err(Halt::stop(cause, remedy).in_row(table, row));
        }
    }
    Ok(())
}

#[cold]
fn unreadable(error: CursorError) -> Halt {
    match error {
        CursorError::Forked { .. } => Halt::Again,
        CursorError::Trimmed { wanted, .. } => hold::lost(wanted),
        CursorError::Disk(error) => Halt::stop(error, "mend that, then run waltee target retry"),
    }
}
