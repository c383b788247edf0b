//! Records that end transactions, and so add units to the change log.

use super::plans::next_id;
use super::transactions::Open;
use super::{Core, DecodeError, State};
use crate::catalog::Writer;
use crate::change::{Origin, Outcome, Prepared};
use crate::store::entry::{self, Begin, Stamp};
use crate::store::{LogWriter, Spill, disk};
use crate::wal::{Action, Ending, Lsn, Message, Record, Timestamp, Verdict, Xid};

impl Core {
    #[inline]
    pub(super) fn end(
        &mut self,
        ending: &Ending,
        record: &Record,
        origin: u16,
        log: Option<&mut LogWriter>,
    ) -> Result<(), DecodeError> {
        // A subtransaction that wrote only through those inside it is not known itself.
        let mut tops = ending.xids().map(|xid| self.state.transactions.top_of(xid));
        let top = tops
            .find(|top| top.precedes(ending.xid))
            .unwrap_or(ending.xid);
        if top != ending.xid {
            self.abort_subtransaction(top, ending);
        } else if let Some(log) = log.filter(|_| self.state.logical) {
            self.emit(ending, record, origin, log)?;
        }
        let State {
            catalog,
            transactions,
            unseen,
            logical,
            ..
        } = &mut self.state;
        self.writer = Writer::NONE;
        if ending.verdict == Verdict::Prepare {
            if let Some(open) = transactions.get(top) {
                open.prepared = Some(prepared(ending, record));
                open.alterations.report(catalog, top, &mut open.events);
            }
            unseen.extend((!*logical).then_some(top));
            return Ok(());
        }
        catalog.end(ending).map_err(|cause| DecodeError::Catalog {
            lsn: record.lsn,
            cause,
        })?;
        // Where its first record was not seen, a subtransaction has passed for a transaction.
        ending.xids().try_for_each(|xid| Ok(self.forget(xid)?))
    }

    fn abort_subtransaction(&mut self, top: Xid, ending: &Ending) {
        let State {
            transactions,
            counter,
            ..
        } = &mut self.state;
        if let Some(open) = transactions.get(top) {
            open.chunks.clear();
            open.speculative.clear();
            open.alterations.discard_if(|xid| ending.includes(xid));
            if open.catalog_mark != 0 {
                open.catalog_mark = next_id(counter).0;
            }
        }
    }

    #[inline]
    fn emit(
        &mut self,
        ending: &Ending,
        record: &Record,
        origin: u16,
        log: &mut LogWriter,
    ) -> disk::Result<()> {
        let State {
            catalog,
            transactions,
            unseen,
            counter,
            ..
        } = &mut self.state;
        let strayed = |xid| transactions.get(xid).is_some_and(|open| open.wrote);
        if ending.verdict != Verdict::Abort
            && (unseen.contains(&ending.xid) || ending.xids().skip(1).any(strayed))
        {
            let reason = format!(
                "transaction {} wrote while wal_level was below logical",
                ending.xid
            );
            return log.gap(record.lsn, record.end, reason);
        }
        let Some(open) = transactions.get(ending.xid).filter(|open| open.wrote) else {
            return Ok(());
        };
        let outcome = match (ending.verdict, &open.prepared) {
            (Verdict::Prepare, _) => Outcome::Prepare(prepared(ending, record)),
            (Verdict::Commit, Some(prepared)) => Outcome::CommitPrepared(prepared.clone()),
            (Verdict::Abort, Some(prepared)) => Outcome::RollbackPrepared(prepared.clone()),
            (Verdict::Commit, None) => Outcome::Commit,
            (Verdict::Abort, None) => return Ok(()),
        };
        // A process that is connected to no database writes no rows.
        let Some(database) = self.plans.database(ending.database, catalog, counter) else {
            let reason = format!("the catalog knows no database with OID {}", ending.database);
            return match open.definitions.is_empty() {
                true => Ok(()),
                false => log.gap(record.lsn, record.end, reason),
            };
        };
        open.alterations
            .report(catalog, ending.xid, &mut open.events);
        log.define(database)?;
        open.definitions
            .values()
            .try_for_each(|table| log.define(table))?;
        log.begin(&Begin {
            lsn: record.lsn,
            end_lsn: record.end,
            first_lsn: open.first_lsn,
            xid: ending.xid,
            time: ending.time,
            database: database.id,
            origin: (origin != 0).then(|| Origin {
                id: origin,
                name: catalog
                    .view(ending.database, ending.xid)
                    .origin_name(origin),
                lsn: ending.origin_lsn,
            }),
            outcome,
        });
        if ending.verdict != Verdict::Abort {
            copy_events(open, ending, &self.spill, log)?;
        }
        log.end(record.end)
    }

    pub(super) fn emit_message(
        &mut self,
        message: &Message,
        record: &Record,
        origin: u16,
        log: Option<&mut LogWriter>,
    ) -> Result<(), DecodeError> {
        let State {
            catalog,
            counter,
            logical,
            ..
        } = &mut self.state;
        let database = self.plans.database(message.database, catalog, counter);
        let (Some(log), Some(database), true) = (log, database, *logical) else {
            return Ok(());
        };
        log.define(database)?;
        log.begin(&Begin {
            lsn: record.lsn,
            end_lsn: record.end,
            first_lsn: record.lsn,
            xid: Xid::INVALID,
            time: Timestamp::default(),
            database: database.id,
            origin: (origin != 0).then(|| Origin {
                id: origin,
                name: catalog
                    .view(message.database, Xid::INVALID)
                    .origin_name(origin),
                lsn: Lsn::ZERO,
            }),
            outcome: Outcome::Message,
        });
        let mut event = Vec::new();
        let stamp = Stamp {
            lsn: record.end,
            xid: record.xid,
            origin,
        };
        entry::write_message(&mut event, stamp, message.prefix, message.content);
        log.append(&event)?;
        Ok(log.end(record.end)?)
    }

    /// Follows a record that concerns the server as a whole.
    pub(super) fn follow_server(
        &mut self,
        action: &Action,
        record: &Record,
        log: Option<&mut LogWriter>,
    ) -> Result<(), DecodeError> {
        self.state.catalog.apply(action, record.xid);
        let restarted = match *action {
            Action::Checkpoint(checkpoint) => checkpoint.shutdown,
            Action::EndOfRecovery => true,
            Action::OldestRunning(oldest) => {
                return self.bury(record.lsn, |xid, _| xid.precedes(oldest));
            }
            Action::WalLevel { logical } if logical != self.state.logical => {
                // Once at each end, so that no slot can start inside the gap and miss it.
                self.state.logical = logical;
                if let Some(log) = log {
                    let reason = "the primary ran with wal_level below logical".to_owned();
                    log.gap(record.lsn, record.end, reason)?;
                }
                false
            }
            _ => false,
        };
        match restarted {
            true => self.bury(record.lsn, |_, may_be_prepared| !may_be_prepared),
            false => Ok(()),
        }
    }

    /// Forgets the transactions that a crash ended without a record. `is_dead` is also told
    /// whether a transaction may have been prepared.
    fn bury(&mut self, lsn: Lsn, is_dead: impl Fn(Xid, bool) -> bool) -> Result<(), DecodeError> {
        let State {
            catalog,
            transactions,
            unseen,
            logical,
            ..
        } = &mut self.state;
        let prepared: Vec<_> = transactions
            .iter()
            .filter(|it| it.1.prepared.is_some())
            .map(|it| it.0)
            .collect();
        // Below `wal_level=logical` nothing ties a subtransaction to a prepared parent.
        let is_dead = |xid| {
            let top = transactions.top_of(xid);
            is_dead(
                top,
                prepared.contains(&top) || unseen.contains(&top) || !*logical,
            )
        };
        catalog
            .abort_where(is_dead)
            .map_err(|cause| DecodeError::Catalog { lsn, cause })?;
        let known = transactions
            .iter()
            .map(|it| it.0)
            .chain(unseen.iter().copied());
        let dead: Vec<_> = known.filter(|&xid| is_dead(xid)).collect();
        self.writer = Writer::NONE;
        dead.into_iter().try_for_each(|xid| Ok(self.forget(xid)?))
    }

    #[inline]
    fn forget(&mut self, xid: Xid) -> disk::Result<()> {
        self.state.unseen.remove(&xid);
        match self.state.transactions.remove(xid) {
            Some(spilled) if !self.pinned.contains(&spilled.transaction) => {
                self.spill.remove(spilled.transaction)
            }
            _ => Ok(()),
        }
    }
}

fn prepared(ending: &Ending, record: &Record) -> Prepared {
    Prepared {
        gid: ending.gid.unwrap_or_default().into(),
        lsn: record.lsn,
        end_lsn: record.end,
        time: ending.time,
    }
}

/// Copies the events of the subtransactions that `ending` lists, which are those not aborted.
#[inline]
fn copy_events(
    open: &Open,
    ending: &Ending,
    spill: &Spill,
    log: &mut LogWriter,
) -> disk::Result<()> {
    let mut copy = |events: &[u8]| match open.has_subtransactions() {
        true => entry::events(events)
            .filter(|it| ending.includes(it.0))
            .try_for_each(|it| log.append(it.1)),
        false => log.append(events),
    };
    if let Some(spilled) = open.spilled {
        spill.read(spilled, &mut copy)?;
    }
    copy(&open.events)
}
