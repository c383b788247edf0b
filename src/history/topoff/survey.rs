//! What a top-off would do, found from the history alone.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail, ensure};

use super::progress::{Place, Progress};
use super::say;
use super::walk::{Plan, Step, Stride, Walk, skipping};
use crate::datum::Encoding;
use crate::targets::filter::lineage;
use crate::wal::{Lsn, Timestamp, Xid};

/// The most schema changes that one error lists.
const MOST_LISTED: usize = 20;

#[derive(Default)]
pub struct Survey {
    pub end: Place,
    /// The first place that takes an operator, and why.
    pub stop: Option<(Place, String)>,
    pub transactions: u64,
    pub changes: u64,
    pub dependent: u64,
    /// Transactions with no event: they changed the catalog, in ways that the history lacks.
    pub rowless: u64,
    pub last: Option<Timestamp>,
    pub stale_views: BTreeSet<String>,
    /// The number of transactions in each other database.
    pub elsewhere: BTreeMap<String, u64>,
    /// The tables that skipped transactions changed, and the partitioned tables above them.
    pub diverged: Vec<(String, String)>,
    skipped: Vec<(Xid, Place)>,
    /// A subtransaction that was given to skip, and its transaction.
    partial: Option<(Xid, Xid)>,
    /// Where each stretch of schema changes begins.
    ddl: Vec<Lsn>,
}

/// Schema changes with no row between them.
struct Stretch {
    place: Place,
    lsn: Lsn,
    xid: Xid,
    changes: Vec<String>,
}

impl Survey {
    /// If `aloud`, it reports each finding as it goes.
    pub fn take(plan: &Plan, aloud: bool) -> Result<Self> {
        let tell = |line: &str| if aloud { say(line) } else { Ok(()) };
        let (mut this, mut walk) = (Self::default(), Walk::new(plan, plan.done));
        let (mut stretch, mut encoding) = (None::<Stretch>, Encoding::UTF8);
        while let Some(Stride {
            txn,
            event,
            place,
            step,
        }) = walk.next()?
        {
            if let Some(event) = event.filter(|it| it.xid != txn.xid && plan.skip.contains(&it.xid))
            {
                this.partial = Some((event.xid, txn.xid));
            }
            if !matches!(step, Step::Pass | Step::Ddl(_))
                && let Some(stretch) = stretch.take()
            {
                this.close(plan, stretch, aloud)?;
            }
            match (step, event) {
                (Step::Edit(edit, report), _) => {
                    this.changes += u64::from(edit.is_some());
                    this.dependent += u64::from(report.is_some());
                    report.as_deref().map_or(Ok(()), tell)?;
                }
                (Step::Truncate(_), _) => this.changes += 1,
                (Step::Ddl(_), Some(event)) => {
                    let (lsn, xid, changes) = (event.lsn, txn.xid, Vec::new());
                    let stretch = stretch.get_or_insert(Stretch {
                        place,
                        lsn,
                        xid,
                        changes,
                    });
                    stretch.changes.push(plan.words(txn).heading(&event.change));
                }
                (Step::Refresh(view), _) => drop(this.stale_views.insert(view)),
                (Step::Obstacle(reason), _) => {
                    tell(&format!("would stop: {reason}"))?;
                    let before = Place::before(place.lsn).max(plan.done);
                    // Nothing is applied of a transaction that can only be skipped.
                    if this.stop.as_ref().is_none_or(|it| before < it.0) {
                        this.stop = Some((before, reason));
                    }
                }
                (Step::Commit(0), _) => this.rowless += 1,
                (Step::Commit(_), _) => {
                    (this.transactions, this.last) = (this.transactions + 1, Some(txn.time))
                }
                (Step::Skipped(events), _) => {
                    this.skipped.push((txn.xid, Place::before(txn.lsn)));
                    encoding = txn.database.encoding;
                    tell(&skipping(txn, events))?;
                }
                (Step::Elsewhere, _) => {
                    *this
                        .elsewhere
                        .entry(plan.words(txn).text(&txn.database.name))
                        .or_default() += 1;
                }
                (Step::Pass | Step::Ddl(_), _) => {}
            }
        }
        this.end = walk.place();
        this.diverged = walk
            .diverged()
            .flat_map(|it| lineage(it, encoding))
            .collect();
        Ok(this)
    }

    /// Refuses an option that cannot do what was meant.
    pub fn check(&self, plan: &Plan, progress: &Progress) -> Result<()> {
        if let Some((part, whole)) = self.partial {
            bail!(
                "--skip-xid {part}: that is a subtransaction, and only its whole transaction {whole} can be skipped"
            );
        }
        for xid in plan
            .options
            .skip
            .iter()
            .filter(|it| !progress.skip.contains(it))
        {
            let mut found = self.skipped.iter().filter(|it| it.0 == *xid);
            let (database, done) = (&plan.options.database, plan.done.lsn);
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

    fn close(&mut self, plan: &Plan, stretch: Stretch, aloud: bool) -> Result<()> {
        let Stretch {
            place,
            lsn,
            xid,
            changes,
        } = stretch;
        self.ddl.push(lsn);
        if plan.options.ddl_done.contains(&lsn) {
            return Ok(());
        }
        if aloud {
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
        self.stop.get_or_insert((place, reason));
        Ok(())
    }
}
