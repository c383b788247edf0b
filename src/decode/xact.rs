//! Records that end transactions, and so add to the change log.

use super::completion::Completion;
use super::plans::next_id;
use super::{Core, DecodeError, merge};
use crate::catalog::Writer;
use crate::change::{Origin, Outcome, Prepared};
use crate::store::entry::{self, Begin, Stamp};
use crate::store::{Output, disk};
use crate::wal::{
    LogicalMessage, Lsn, Record, Timestamp, WalLevel, XactOp, XactRecord, Xid, feature,
};

impl Core {
    /// Decodes a commit, an abort or a prepare.
    #[inline]
    pub(super) fn decode_xact_end(
        &mut self,
        xact: &XactRecord,
        record: &Record,
        origin: u16,
        log: Option<&mut dyn Output>,
    ) -> Result<(), DecodeError> {
        // A subtransaction is unknown if only its children wrote, so they are looked up too.
        let mut tops = xact.xids().map(|xid| self.state.transactions.top_of(xid));
        let top = tops.find(|top| top.precedes(xact.xid)).unwrap_or(xact.xid);
        if top != xact.xid {
            self.abort_subtransaction(top, xact);
        } else {
            if xact.op != XactOp::Abort {
                let unmerged = xact
                    .xids()
                    .skip(1)
                    .filter(|&xid| self.state.transactions.get(xid).is_some());
                let unmerged: Vec<_> = unmerged.collect();
                self.merge_subtransactions(top, &unmerged, record.lsn)?;
            }
            log.map_or(Ok(()), |log| self.emit(xact, record, origin, log))?;
        }
        self.writer = Writer::NONE;
        if xact.op == XactOp::Prepare {
            if let Some(open) = self.state.transactions.get(top) {
                open.prepared = Some(prepared(xact, record));
                open.flush(&self.state.catalog, top);
            }
            return Ok(());
        }
        xact.xids().try_for_each(|xid| self.forget_ended(xid))?;
        self.state.pages.drop_files(xact.dropped_files());
        let (lsn, history) = (record.lsn, self.history_at(record.lsn));
        (self.state.catalog.end(xact, history)).map_err(|cause| DecodeError::Catalog { lsn, cause })
    }

    /// Returns `lsn` if some deferred event needs the catalog as it is before that record.
    #[inline]
    pub(super) fn history_at(&self, lsn: Lsn) -> Option<Lsn> {
        (!self.state.deferring.is_empty()).then_some(lsn)
    }

    /// Follows a start of the server. At `minimal` the WAL lacks the rows of new and rewritten
    /// tables, so all of that time is one gap, and a transaction that is prepared in it is a fault.
    pub(super) fn decode_parameter_change(
        &mut self,
        wal_level: WalLevel,
        record: &Record,
        log: Option<&mut dyn Output>,
    ) -> disk::Result<()> {
        const CAUSE: &str =
            "the primary ran at wal_level = minimal, which leaves rows out of the WAL";
        if wal_level == WalLevel::Minimal {
            self.state.minimal_since.get_or_insert(record.lsn);
            return log.map_or(Ok(()), |log| log.gap(record.lsn, record.end, CAUSE.into()));
        }
        if let Some(since) = self.state.minimal_since.take() {
            let prepared = self.state.transactions.iter_mut();
            for (xid, open) in prepared.filter(|(_, open)| open.first_lsn > since) {
                let (lsn, origin) = (record.lsn, 0);
                entry::write_fault(&mut open.events, Stamp { lsn, xid, origin }, None, CAUSE);
            }
        }
        Ok(())
    }

    /// Merges subtransactions into their top-level transaction, once a record has named it.
    #[inline]
    pub(super) fn merge_subtransactions(
        &mut self,
        top: Xid,
        subtransactions: &[Xid],
        lsn: Lsn,
    ) -> disk::Result<()> {
        if subtransactions.is_empty() {
            return Ok(());
        }
        let catalog = &self.state.catalog;
        for &xid in subtransactions {
            if let Some(open) = self.state.transactions.get(xid) {
                open.flush(catalog, xid);
            }
            self.state.deferring.merge_subtransactions(top, xid);
        }
        self.state.transactions.merge_subtransactions(
            top,
            subtransactions,
            lsn,
            &self.files.spill,
        )?;
        self.writer = Writer::NONE;
        subtransactions.iter().try_for_each(|&xid| self.forget(xid))
    }

    fn abort_subtransaction(&mut self, top: Xid, xact: &XactRecord) {
        if let Some(open) = self.state.transactions.get(top) {
            open.chunks.clear();
            open.pending_delete = None;
            open.speculative.clear();
            open.alterations.discard_if(|xid| xact.includes(xid));
            if open.catalog_mark != 0 {
                open.catalog_mark = next_id(&mut self.state.counter).0;
            }
        }
    }

    #[inline]
    fn emit(
        &mut self,
        xact: &XactRecord,
        record: &Record,
        origin: u16,
        log: &mut dyn Output,
    ) -> disk::Result<()> {
        let catalog = &self.state.catalog;
        let Some(open) = self
            .state
            .transactions
            .get(xact.xid)
            .filter(|open| open.wrote)
        else {
            return Ok(());
        };
        let outcome = match (xact.op, &open.prepared) {
            (XactOp::Prepare, _) => Outcome::Prepare(prepared(xact, record)),
            (XactOp::Commit, Some(prepared)) => Outcome::CommitPrepared(prepared.clone()),
            (XactOp::Abort, Some(prepared)) => Outcome::RollbackPrepared(prepared.clone()),
            (XactOp::Commit, None) => Outcome::Commit,
            (XactOp::Abort, None) => return Ok(()),
        };
        // A process that is connected to no database writes no rows.
        let oid = xact.db_id.valid().unwrap_or(open.database);
        let Some(database) = self.plans.database(oid, catalog, &mut self.state.counter) else {
            let reason = format!("the catalog knows no database with OID {oid}");
            return match open.definitions.is_empty() {
                true => Ok(()),
                false => log.gap(record.lsn, record.end, reason),
            };
        };
        open.flush(catalog, xact.xid);
        log.define(database)?;
        open.definitions
            .iter()
            .try_for_each(|table| log.define(table))?;
        log.begin(Begin {
            lsn: record.lsn,
            end_lsn: record.end,
            first_lsn: open.first_lsn,
            xid: xact.xid,
            time: xact.time,
            database: database.id,
            origin: (origin != 0).then(|| Origin {
                id: origin,
                name: catalog.view(oid, xact.xid).origin_name(origin),
                lsn: xact.origin_lsn,
                local_time: Some(xact.xact_time),
            }),
            outcome,
        })?;
        if xact.op == XactOp::Abort {
            // A rollback has no events.
        } else if open.has_subtransactions() || self.state.deferring.contains(xact.xid) {
            let counter = &mut self.state.counter;
            let mut completion = Completion::new(xact, catalog, &mut self.plans, counter, log);
            if !catalog.is_logical() && catalog.major().has(feature::EFFECTIVE_WAL_LEVEL) {
                merge::in_order(open.buffers(), &self.files.spill, |event| {
                    completion.logs_truncates |= event.is_truncate();
                    Ok(())
                })?;
            }
            // The subtransactions that the record does not list have aborted.
            merge::in_order(open.buffers(), &self.files.spill, |event| {
                match xact.includes(event.stamp.xid) {
                    true => completion.push(event),
                    false => Ok(()),
                }
            })?;
            completion.finish()?;
        } else {
            if let Some(spilled) = open.spilled {
                log.append_spilled(record.lsn, &self.files.spill, spilled)?;
            }
            log.append(&open.events)?;
        }
        log.end(record.end)
    }

    pub(super) fn add_message(&mut self, message: &LogicalMessage, stamp: Stamp) {
        let catalog = &self.state.catalog;
        if let Some(open) = self.state.transactions.get(self.writer.top) {
            open.note_write(message.db_id);
            open.flush(catalog, self.writer.top);
            entry::write_message(&mut open.events, stamp, message.prefix, message.message);
        }
    }

    pub(super) fn emit_message(
        &mut self,
        message: &LogicalMessage,
        record: &Record,
        origin: u16,
        log: Option<&mut dyn Output>,
    ) -> Result<(), DecodeError> {
        let catalog = &self.state.catalog;
        let database = self
            .plans
            .database(message.db_id, catalog, &mut self.state.counter);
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
                    .view(message.db_id, Xid::INVALID)
                    .origin_name(origin),
                lsn: Lsn::ZERO,
                local_time: None,
            }),
            outcome: Outcome::Message,
        })?;
        let mut event = Vec::new();
        let stamp = Stamp {
            lsn: record.end,
            xid: record.xid,
            origin,
        };
        entry::write_message(&mut event, stamp, message.prefix, message.message);
        log.append(&event)?;
        Ok(log.end(record.end)?)
    }

    /// Forgets the transactions that a crash ended without a record. `is_dead` is also told
    /// whether a transaction may have been prepared.
    pub(super) fn abort_crashed(
        &mut self,
        lsn: Lsn,
        is_dead: impl Fn(Xid, bool) -> bool,
    ) -> Result<(), DecodeError> {
        let catalog = &mut self.state.catalog;
        let prepared: Vec<_> = self
            .state
            .transactions
            .iter()
            .filter(|it| it.1.prepared.is_some())
            .map(|it| it.0)
            .collect();
        let is_dead = |xid| {
            let top = self.state.transactions.top_of(xid);
            is_dead(
                top,
                prepared.contains(&top) || self.state.preexisting.contains(&top),
            )
        };
        catalog
            .abort_where(is_dead)
            .map_err(|cause| DecodeError::Catalog { lsn, cause })?;
        self.state.toast.forget_transactions(is_dead);
        self.state.undecoded_writers.retain(|&xid| !is_dead(xid));
        let known = self
            .state
            .transactions
            .iter()
            .map(|it| it.0)
            .chain(self.state.preexisting.iter().copied());
        let dead: Vec<_> = known.filter(|&xid| is_dead(xid)).collect();
        self.writer = Writer::NONE;
        dead.into_iter()
            .try_for_each(|xid| Ok(self.forget_ended(xid)?))
    }

    #[inline]
    fn forget_ended(&mut self, xid: Xid) -> disk::Result<()> {
        self.state.preexisting.remove(&xid);
        self.state.undecoded_writers.remove(&xid);
        if self.state.deferring.contains(xid) {
            self.state.deferring.spans.remove(&xid);
            self.state
                .catalog
                .trim_history(&self.state.deferring.needed());
        }
        self.forget(xid)
    }

    #[inline]
    fn forget(&mut self, xid: Xid) -> disk::Result<()> {
        let mut unpinned = self
            .state
            .transactions
            .remove(xid)
            .into_iter()
            .filter(|key| !self.pinned.contains(key));
        unpinned.try_for_each(|key| self.files.spill.remove(key))
    }
}

fn prepared(xact: &XactRecord, record: &Record) -> Prepared {
    Prepared {
        gid: xact.twophase_gid.unwrap_or_default().into(),
        lsn: record.lsn,
        end_lsn: record.end,
        time: xact.time,
    }
}
