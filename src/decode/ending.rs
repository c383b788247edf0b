//! Records that end transactions, and so add units to the change log.

use super::plans::next_id;
use super::transactions::Open;
use super::{Core, DecodeError, State, merge};
use crate::catalog::Writer;
use crate::change::{Origin, Outcome, Prepared};
use crate::store::entry::{self, Begin, Stamp};
use crate::store::{Output, Spill, disk};
use crate::wal::{Ending, Lsn, Message, Record, Timestamp, Verdict, Xid};

impl Core {
    #[inline]
    pub(super) fn end(
        &mut self,
        ending: &Ending,
        record: &Record,
        origin: u16,
        log: Option<&mut dyn Output>,
    ) -> Result<(), DecodeError> {
        // A subtransaction that wrote only through those inside it is not known itself.
        let mut tops = ending.xids().map(|xid| self.state.transactions.top_of(xid));
        let top = tops
            .find(|top| top.precedes(ending.xid))
            .unwrap_or(ending.xid);
        if top != ending.xid {
            self.abort_subtransaction(top, ending);
        } else {
            if ending.verdict != Verdict::Abort {
                let strays = ending
                    .xids()
                    .skip(1)
                    .filter(|&xid| self.state.transactions.get(xid).is_some());
                let strays: Vec<_> = strays.collect();
                self.adopt(top, &strays, record.lsn)?;
            }
            log.map_or(Ok(()), |log| self.emit(ending, record, origin, log))?;
        }
        let State {
            catalog,
            transactions,
            ..
        } = &mut self.state;
        self.writer = Writer::NONE;
        if ending.verdict == Verdict::Prepare {
            if let Some(open) = transactions.get(top) {
                open.prepared = Some(prepared(ending, record));
                open.alterations.report(catalog, top, &mut open.events);
            }
            return Ok(());
        }
        catalog.end(ending).map_err(|cause| DecodeError::Catalog {
            lsn: record.lsn,
            cause,
        })?;
        ending.xids().try_for_each(|xid| {
            self.state.unseen.remove(&xid);
            Ok(self.forget(xid)?)
        })
    }

    /// Follows a record that names the top-level transaction of subtransactions.
    #[inline]
    pub(super) fn adopt(
        &mut self,
        top: Xid,
        subtransactions: &[Xid],
        lsn: Lsn,
    ) -> disk::Result<()> {
        if subtransactions.is_empty() {
            return Ok(());
        }
        let State {
            catalog,
            transactions,
            ..
        } = &mut self.state;
        for &xid in subtransactions {
            if let Some(open) = transactions.get(xid) {
                open.alterations.report(catalog, xid, &mut open.events);
            }
        }
        transactions.adopt(top, subtransactions, lsn, &self.files.spill)?;
        self.writer = Writer::NONE;
        subtransactions.iter().try_for_each(|&xid| self.forget(xid))
    }

    fn abort_subtransaction(&mut self, top: Xid, ending: &Ending) {
        let State {
            transactions,
            counter,
            ..
        } = &mut self.state;
        if let Some(open) = transactions.get(top) {
            open.chunks.clear();
            open.deletion = None;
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
        log: &mut dyn Output,
    ) -> disk::Result<()> {
        let State {
            catalog,
            transactions,
            counter,
            ..
        } = &mut self.state;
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
        let oid = ending.database.valid().unwrap_or(open.database);
        let Some(database) = self.plans.database(oid, catalog, counter) else {
            let reason = format!("the catalog knows no database with OID {oid}");
            return match open.definitions.is_empty() {
                true => Ok(()),
                false => log.gap(record.lsn, record.end, reason),
            };
        };
        open.alterations
            .report(catalog, ending.xid, &mut open.events);
        log.define(database)?;
        open.definitions
            .iter()
            .try_for_each(|table| log.define(table))?;
        log.begin(Begin {
            lsn: record.lsn,
            end_lsn: record.end,
            first_lsn: open.first_lsn,
            xid: ending.xid,
            time: ending.time,
            database: database.id,
            origin: (origin != 0).then(|| Origin {
                id: origin,
                name: catalog.view(oid, ending.xid).origin_name(origin),
                lsn: ending.origin_lsn,
            }),
            outcome,
        })?;
        if ending.verdict != Verdict::Abort {
            copy_events(open, ending, &self.files.spill, log)?;
        }
        log.end(record.end)
    }

    pub(super) fn add_message(&mut self, message: &Message, stamp: Stamp) {
        let State {
            catalog,
            transactions,
            ..
        } = &mut self.state;
        if let Some(open) = transactions.get(self.writer.top) {
            open.note_write(message.database);
            open.alterations
                .report(catalog, self.writer.top, &mut open.events);
            entry::write_message(&mut open.events, stamp, message.prefix, message.content);
        }
    }

    pub(super) fn emit_message(
        &mut self,
        message: &Message,
        record: &Record,
        origin: u16,
        log: Option<&mut dyn Output>,
    ) -> Result<(), DecodeError> {
        let State {
            catalog, counter, ..
        } = &mut self.state;
        let database = self.plans.database(message.database, catalog, counter);
        let (Some(log), Some(database)) = (log, database) else {
            return Ok(());
        };
        log.define(database)?;
        log.begin(Begin {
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
        })?;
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

    /// Forgets the transactions that a crash ended without a record. `is_dead` is also told
    /// whether a transaction may have been prepared.
    pub(super) fn bury(
        &mut self,
        lsn: Lsn,
        is_dead: impl Fn(Xid, bool) -> bool,
    ) -> Result<(), DecodeError> {
        let State {
            catalog,
            transactions,
            unseen,
            ..
        } = &mut self.state;
        let prepared: Vec<_> = transactions
            .iter()
            .filter(|it| it.1.prepared.is_some())
            .map(|it| it.0)
            .collect();
        let is_dead = |xid| {
            let top = transactions.top_of(xid);
            is_dead(top, prepared.contains(&top) || unseen.contains(&top))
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
        dead.into_iter().try_for_each(|xid| {
            self.state.unseen.remove(&xid);
            Ok(self.forget(xid)?)
        })
    }

    #[inline]
    fn forget(&mut self, xid: Xid) -> disk::Result<()> {
        self.state.truncations.forget(xid);
        let mut unpinned = self
            .state
            .transactions
            .remove(xid)
            .into_iter()
            .filter(|key| !self.pinned.contains(key));
        unpinned.try_for_each(|key| self.files.spill.remove(key))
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
    log: &mut dyn Output,
) -> disk::Result<()> {
    if open.has_subtransactions() {
        return merge::in_order(open.buffers(), spill, |event| {
            match ending.includes(event.stamp.xid) {
                true => log.append(event.entry),
                false => Ok(()),
            }
        });
    }
    if let Some(spilled) = open.spilled {
        let mut reader = spill.reader(spilled)?;
        while reader.advance()? {
            log.append(reader.entries())?;
        }
    }
    log.append(&open.events)
}
