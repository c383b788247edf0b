//! What a top-off would do, found from the history alone.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail, ensure};

use super::progress::{EventPosition, TopoffProgress};
use super::report::say;
use super::walk::{HistoryWalk, TopoffPlan, TopoffStep, skipping};
use crate::datum::Encoding;
use crate::names::{Likeness, Pattern};
use crate::wal::{Lsn, Timestamp, Xid};

/// The most schema changes that one error lists.
const MOST_LISTED: usize = 20;

#[derive(Default)]
pub struct Survey {
    pub end: EventPosition,
    /// The first position at which an operator must act, and why.
    pub stop: Option<(EventPosition, String)>,
    pub transactions: u64,
    pub changes: u64,
    pub dependent: u64,
    /// Transactions with no event: they changed the catalog, in ways that the history lacks.
    pub rowless: u64,
    /// The first transaction that changed large objects undecoded, and how many did.
    pub undecoded: Option<(Lsn, u64)>,
    pub last: Option<Timestamp>,
    pub stale_views: BTreeSet<String>,
    /// The number of transactions in each other database.
    pub elsewhere: BTreeMap<String, u64>,
    /// The tables that skipped transactions changed, and the partitioned tables above them.
    pub diverged: Vec<(String, String)>,
    skipped: Vec<(Xid, EventPosition)>,
    /// A subtransaction that was given to skip, and its transaction.
    subtransaction: Option<(Xid, Xid)>,
    /// Where each run of schema changes begins.
    ddl: Vec<Lsn>,
}

/// Schema changes with no row between them.
struct DdlRun {
    position: EventPosition,
    lsn: Lsn,
    xid: Xid,
    changes: Vec<String>,
}

impl Survey {
    /// If `verbose`, it reports each finding as it goes.
    pub fn take(plan: &TopoffPlan, verbose: bool) -> Result<Self> {
        let tell = |line: &str| if verbose { say(line) } else { Ok(()) };
        let (mut this, mut walk) = (Self::default(), HistoryWalk::new(plan, plan.done));
        let (mut run, mut encoding) = (None::<DdlRun>, Encoding::UTF8);
        let mut last_undecoded = None;
        while let Some(entry) = walk.next()? {
            let (txn, event, position, step) = (entry.txn, entry.event, entry.position, entry.step);
            if let Some(event) = event.filter(|it| it.xid != txn.xid && plan.skip.contains(&it.xid))
            {
                this.subtransaction = Some((event.xid, txn.xid));
            }
            if !matches!(
                step,
                TopoffStep::Pass | TopoffStep::Ddl(_) | TopoffStep::Undecoded
            ) && let Some(run) = run.take()
            {
                this.end_ddl_run(plan, run, verbose)?;
            }
            match (step, event) {
                (TopoffStep::Row(_) | TopoffStep::Truncate(_), _) => this.changes += 1,
                (TopoffStep::Dependent { change, report, .. }, _) => {
                    this.changes += u64::from(change.is_some());
                    this.dependent += 1;
                    tell(&report)?;
                }
                (TopoffStep::LargeObject { event, report }, _) => {
                    this.changes += u64::from(event.is_some());
                    this.dependent += u64::from(report.is_some());
                    report.iter().try_for_each(|it| tell(it))?;
                }
                (TopoffStep::Undecoded, _) => {
                    let is_new = last_undecoded.replace(txn.lsn) != Some(txn.lsn);
                    this.undecoded.get_or_insert((txn.lsn, 0)).1 += u64::from(is_new);
                }
                (TopoffStep::Ddl(_), Some(event)) => {
                    let (lsn, xid, changes) = (event.lsn, txn.xid, Vec::new());
                    let run = run.get_or_insert(DdlRun {
                        position,
                        lsn,
                        xid,
                        changes,
                    });
                    run.changes.push(plan.words(txn).heading(&event.change));
                }
                (TopoffStep::Refresh(view), _) => drop(this.stale_views.insert(view)),
                (TopoffStep::Obstacle(reason), _) => {
                    tell(&format!("would stop: {reason}"))?;
                    let before = EventPosition::before(position.lsn).max(plan.done);
                    // Nothing is applied of a transaction that can only be skipped.
                    if this.stop.as_ref().is_none_or(|it| before < it.0) {
                        this.stop = Some((before, reason));
                    }
                }
                (TopoffStep::Commit(0), _) => this.rowless += 1,
                (TopoffStep::Commit(_), _) => {
                    (this.transactions, this.last) = (this.transactions + 1, Some(txn.time))
                }
                (TopoffStep::Skipped(events), _) => {
                    this.skipped.push((txn.xid, EventPosition::before(txn.lsn)));
                    encoding = txn.database.encoding;
                    tell(&skipping(txn, events))?;
                }
                (TopoffStep::Elsewhere, _) => {
                    let database = plan.words(txn).text(&txn.database.name);
                    *this.elsewhere.entry(database).or_default() += 1;
                }
                (TopoffStep::Pass | TopoffStep::Ddl(_), _) => {}
            }
        }
        this.end = walk.position();
        this.diverged = walk.diverged().flat_map(|it| it.names(encoding)).collect();
        Ok(this)
    }

    /// Refuses an option that cannot do what was meant.
    pub fn check(&self, plan: &TopoffPlan, progress: &TopoffProgress) -> Result<()> {
        if let Some((part, whole)) = self.subtransaction {
            bail!(
                "--skip-xid {part}: that is a subtransaction, and only its whole transaction {whole} can be skipped"
            );
        }
        let database = &plan.options.database;
        let is_unseen = self.transactions + self.rowless == 0 && self.skipped.is_empty();
        let typed = Pattern::of_name(database);
        let is_meant = |it: &&String| typed.likeness(&[it]) <= Likeness::OtherSpelling;
        if let Some(meant) = self.elsewhere.keys().find(is_meant) {
            ensure!(
                !is_unseen || progress.has_moved(),
                "the history has no transaction of database {database}; write it as --database {meant}"
            );
        }
        for xid in (plan.options.skip.iter()).filter(|it| !progress.skip.contains(it)) {
            let mut found = self.skipped.iter().filter(|it| it.0 == *xid);
            let done = plan.done.lsn;
            ensure!(
                found.next().is_some_and(|it| it.1 >= plan.done),
                "--skip-xid {xid}: no such transaction of database {database} is still to be applied, from {done} to {}; check it with waltee log, and if the database holds it already, restore to an earlier point",
                self.end.lsn
            );
            ensure!(
                found.next().is_none(),
                "--skip-xid {xid}: two transactions have had that number; end before the second with --to"
            );
        }
        for lsn in &plan.options.ddl_done {
            // What an earlier run has passed is not looked at again.
            let known = self.ddl.contains(lsn) || progress.has_moved() && *lsn < plan.done.lsn;
            ensure!(
                known,
                "--ddl-done {lsn}: no schema changes begin there; --dry-run lists the places"
            );
        }
        Ok(())
    }

    fn end_ddl_run(&mut self, plan: &TopoffPlan, run: DdlRun, verbose: bool) -> Result<()> {
        let (lsn, xid, changes) = (run.lsn, run.xid, run.changes);
        self.ddl.push(lsn);
        if plan.options.ddl_done.contains(&lsn) {
            return Ok(());
        }
        if verbose {
            say(format!(
                "would stop: transaction {xid} changes the schema, which takes --ddl-done {lsn}:"
            ))?;
            changes.iter().try_for_each(|it| say(format!("  {it}")))?;
        }
        let mut listed = changes[..changes.len().min(MOST_LISTED)].join("; ");
        if changes.len() > MOST_LISTED {
            listed += "; and more, which --dry-run lists";
        }
        let reason = format!(
            "transaction {xid} changes the schema [{listed}]; all before that is applied, so make the same change by hand, without inserting, updating or deleting rows, and run this again with --ddl-done {lsn}"
        );
        self.stop.get_or_insert((run.position, reason));
        Ok(())
    }
}
