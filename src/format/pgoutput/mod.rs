//! `pgoutput`, the protocol of PostgreSQL's own logical replication.
//!
//! Transactions are always sent whole, which every client must accept whatever it asked for. For
//! most rows the work is one lookup by OID and one copy. Under `binary`, each text is converted.

mod message;
mod plan;
mod settings;

use std::sync::Arc;

use rustc_hash::FxHashMap;

use self::message::{MessageWriter, Tuples};
use self::plan::PublishPlan;
use self::settings::Settings;
use super::cache::TableCache;
use super::errors::Result;
use super::options::{Consumer, PluginOptions};
use super::plugin::{Plugin, TxnEnd};
use super::sink::Sink;
use crate::change::{Change, Event, OldRow, Outcome, Prepared, Row, Table, TableKind, Transaction};
use crate::datum::{Conversion, Encoding};
use crate::wal::{Lsn, Oid, feature};

pub struct PgOutput {
    settings: Settings,
    plans: TableCache<Option<PublishPlan>>,
    client: Client,
}

/// What the client has been told.
struct Client {
    encoding: Option<Encoding>,
    /// Whether the current transaction's Begin is still held back.
    begin_pending: bool,
    /// It is raised to have every table introduced again.
    round: u64,
    /// The last Relation message of each partitioned table. Its partitions each send one, and
    /// may do so as of different times.
    roots: FxHashMap<Oid, Vec<u8>>,
}

impl PgOutput {
    pub fn new(options: &PluginOptions, consumer: &Consumer) -> Result<Self> {
        Ok(Self {
            settings: Settings::new(options, consumer.major)?,
            plans: TableCache::default(),
            client: Client {
                encoding: consumer.client_encoding,
                begin_pending: false,
                round: 1,
                roots: FxHashMap::default(),
            },
        })
    }

    /// Returns the plan of a table that is published, and the client with it.
    #[inline(always)]
    fn plan(
        &mut self,
        txn: &Transaction,
        table: &Arc<Table>,
    ) -> Result<Option<(&mut PublishPlan, &mut Client)>> {
        let (settings, client) = (&self.settings, &self.client);
        let make = || PublishPlan::new(table, &txn.database, settings, client.writer(txn)?);
        let plan = self.plans.get(txn, table, make)?;
        Ok(plan.as_mut().map(|plan| (plan, &mut self.client)))
    }

    #[inline(always)]
    fn change(
        &mut self,
        txn: &Transaction,
        lsn: Lsn,
        table: &Arc<Table>,
        rows: Tuples<&Row>,
        sink: &mut dyn Sink,
    ) -> Result {
        let Some((plan, client)) = self.plan(txn, table)? else {
            return Ok(());
        };
        if !rows.is_among(plan.actions) {
            return Ok(());
        }
        if plan.is_verbatim
            && let Some(tuples) = rows.try_map(Row::as_tuple_data)
        {
            client.introduce(txn, plan, lsn, sink)?;
            return sink.message(lsn, |out| {
                message::change(&plan.target, tuples, out, |tuple, out| {
                    out.extend_from_slice(tuple);
                    Ok(())
                })
            });
        }
        let writer = client.writer(txn)?;
        let Some(values) = plan.filter(rows, table, lsn)? else {
            return Ok(());
        };
        client.introduce(txn, plan, lsn, sink)?;
        sink.message(lsn, |out| {
            message::change(&plan.target, values, out, |values, out| {
                writer.tuple(table, &plan.columns, &values, lsn, out)
            })
        })
    }

    fn truncate(
        &mut self,
        txn: &Transaction,
        lsn: Lsn,
        tables: &[Arc<Table>],
        flags: u8,
        sink: &mut dyn Sink,
    ) -> Result {
        let mut published = Vec::new();
        for table in tables {
            // A partition that is published as its ancestor cannot be emptied alone.
            if let Some((plan, client)) = self.plan(txn, table)?
                && plan.actions.truncate
                && plan.target.oid == table.oid
            {
                client.introduce(txn, plan, lsn, sink)?;
                published.push(table.oid);
            }
        }
        if published.is_empty() {
            return Ok(());
        }
        sink.message(lsn, |out| {
            message::truncate(&published, flags, out);
            Ok(())
        })
    }
}

impl Plugin for PgOutput {
    fn introduce_anew(&mut self) {
        self.client.round += 1;
    }

    fn wants_origin(&self, origin: u16) -> bool {
        origin == 0 || !self.settings.only_local
    }

    fn needs(&mut self, txn: &Transaction, table: &Arc<Table>) -> Result<bool> {
        Ok(self.plan(txn, table)?.is_some())
    }

    fn has_two_phases(&self, _: &Prepared) -> bool {
        self.settings.major.has(feature::PGOUTPUT_TWO_PHASE) || self.settings.two_phase
    }

    fn begin(&mut self, txn: &Transaction, end: TxnEnd, sink: &mut dyn Sink) -> Result {
        self.client.begin_pending = true;
        // From 15 on, a transaction with nothing to publish is not sent, unless it is prepared.
        if end.prepared().is_some() || !self.settings.major.has(feature::PGOUTPUT_SKIPS_EMPTY_XACTS)
        {
            self.client.begin(txn, end, txn.first_lsn, sink)?;
        }
        Ok(())
    }

    fn event(&mut self, txn: &Transaction, event: &Event, _: u64, sink: &mut dyn Sink) -> Result {
        let (table, rows) = match &event.change {
            Change::Insert { table, new } => (*table, Tuples::Insert(new)),
            Change::Update { table, old, new } => (
                *table,
                Tuples::Update(old.as_ref().map(OldRow::as_row), new),
            ),
            Change::Delete { table, old } => match old {
                Some(old) => (*table, Tuples::Delete(old.as_row())),
                None => return Ok(()),
            },
            Change::Truncate {
                tables,
                cascade,
                restart_identity,
            } => {
                let flags = u8::from(*cascade) | u8::from(*restart_identity) << 1;
                return self.truncate(txn, event.lsn, tables, flags, sink);
            }
            Change::Message { prefix, content } if self.settings.messages => {
                let transactional = txn.outcome != Outcome::Message;
                if transactional && self.client.begin_pending {
                    self.client.begin(txn, TxnEnd::Commit, event.lsn, sink)?;
                }
                let writer = self.client.writer(txn)?;
                return sink.message(event.lsn, |out| {
                    writer.message(transactional, event.lsn, prefix, content, out)
                });
            }
            Change::Message { .. }
            | Change::Schema(_)
            | Change::LargeObject(_)
            | Change::Fault { .. } => return Ok(()),
        };
        self.change(txn, event.lsn, table, rows, sink)
    }

    fn end(&mut self, txn: &Transaction, end: TxnEnd, sink: &mut dyn Sink) -> Result {
        if self.client.begin_pending && end.prepared().is_none() {
            return Ok(());
        }
        let (writer, (_, end_lsn, _)) = (self.client.writer(txn)?, end.record(txn));
        sink.message(end_lsn, |out| writer.end(txn, end, out))
    }
}

impl Client {
    #[inline]
    fn writer(&self, txn: &Transaction) -> Result<MessageWriter> {
        let stored = txn.database.encoding;
        let sent = self.encoding.unwrap_or(stored);
        Ok(MessageWriter(Conversion::new(stored, sent)?))
    }

    /// Sends Begin, then Origin if there is one. As in PostgreSQL, only the last has a position.
    fn begin(&mut self, txn: &Transaction, end: TxnEnd, lsn: Lsn, sink: &mut dyn Sink) -> Result {
        self.begin_pending = false;
        let writer = self.writer(txn)?;
        let own_lsn = if txn.origin.is_some() { Lsn::ZERO } else { lsn };
        sink.message(own_lsn, |out| writer.begin(txn, end, out))?;
        if let Some(origin) = &txn.origin
            && let Some(name) = &origin.name
        {
            sink.message(lsn, |out| writer.origin(origin.lsn, name, out))?;
        }
        Ok(())
    }

    /// Sends what must come before a change at `lsn` that follows `plan`.
    #[inline(always)]
    fn introduce(
        &mut self,
        txn: &Transaction,
        plan: &mut PublishPlan,
        lsn: Lsn,
        sink: &mut dyn Sink,
    ) -> Result {
        if self.begin_pending {
            self.begin(txn, TxnEnd::Commit, lsn, sink)?;
        }
        match plan.introduced_in == self.round && plan.target.kind != TableKind::Partitioned {
            true => Ok(()),
            false => self.describe(plan, sink),
        }
    }

    /// Sends the Relation message of a table that the client does not know as `plan` does.
    fn describe(&mut self, plan: &mut PublishPlan, sink: &mut dyn Sink) -> Result {
        let shared = plan.target.kind == TableKind::Partitioned;
        if shared && self.roots.get(&plan.target.oid) != Some(plan.relation()) {
            self.roots.insert(plan.target.oid, plan.relation().clone());
            plan.introduced_in = 0;
        }
        if plan.introduced_in != self.round {
            let start = sink.buffer().len();
            for message in plan.introduction.descriptions.iter().flatten() {
                sink.message(Lsn::ZERO, |out| {
                    out.extend_from_slice(message);
                    Ok(())
                })?;
            }
            sink.note_introduction(start, &plan.introduction);
            plan.introduced_in = self.round;
        }
        Ok(())
    }
}
