//! Reading the transactions that are to be undone, and all the work since.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::{Error, Result, anyhow, bail, ensure};

use super::family::{Cell, Family};
use super::large_objects::LargeObjects;
use super::ledger::{Ledger, MissingValue, Version};
use crate::apply::with_old_key;
use crate::change::{
    Change, Event, LargeObjectEvent, OldRow, Outcome, ReplicaIdentity, RowChange, SchemaChange,
    SchemaEvent, Table, TableKind, Transaction,
};
use crate::history::words::Words;
use crate::history::{LogHistory, unreadable};
use crate::names::{Pattern, utf8};
use crate::store::{Entry, Extras};
use crate::wal::{Lsn, Oid, Xid};

const OTHERWISE: &str = "restore a backup to before it, and run waltee topoff --skip-xid";

/// A change that no format shows may still be one that cannot be undone or followed.
const EVERYTHING: Extras = Extras {
    internal_events: true,
    undecoded_large_objects: true,
    early_context: false,
};

/// What it takes to undo some transactions of one database.
pub struct Undo<'a> {
    pub(super) history: &'a LogHistory,
    /// In the order of their commits. There is at least one.
    pub(super) transactions: Vec<Transaction>,
    pub(super) words: Words,
    /// By the OID of the topmost table.
    pub(super) ledgers: BTreeMap<Oid, Ledger>,
    pub(super) large_objects: LargeObjects,
    /// What the report must say beside the rows.
    pub(super) notes: BTreeSet<String>,
    /// The history has all that committed before this.
    pub(super) end: Lsn,
    /// No row that the history has was written by a later transaction or subtransaction than this.
    pub(super) newest_xid: Xid,
    /// The tables whose changes stay, and whether each pattern has met one.
    kept_tables: Vec<(Pattern, bool)>,
    /// The rows that have left a partition and are not yet in the next, with their subtransactions.
    moving: Vec<(Xid, Arc<Table>, Version)>,
}

impl<'a> Undo<'a> {
    /// Fails, with what to set or to do, if the history lacks anything that the script would need.
    pub fn plan(
        history: &'a LogHistory,
        xids: &[Xid],
        database: Option<&Pattern>,
        kept_tables: &[Pattern],
    ) -> Result<Self> {
        history.check_end()?;
        let transactions = find(history, xids, database)?;
        let (start, database) = (transactions[0].lsn, transactions[0].database.clone());
        let mut this = Self {
            history,
            newest_xid: transactions[0].xid,
            transactions,
            words: Words {
                encoding: database.encoding,
                major: history.cluster.major,
            },
            ledgers: BTreeMap::new(),
            large_objects: LargeObjects::default(),
            notes: BTreeSet::new(),
            end: start,
            kept_tables: kept_tables.iter().map(|it| (it.clone(), false)).collect(),
            moving: Vec::new(),
        };
        let mut cursor = history.log.cursor(start).with(EVERYTHING);
        while let Some(entry) = cursor.next().map_err(unreadable)? {
            let (Entry::Begin(txn) | Entry::Event(txn, _) | Entry::End(txn)) = entry;
            if let Outcome::Gap(cause) = &txn.outcome {
                bail!(
                    "what was done from {} on is not known, since {cause}; mend the rows by hand, as waltee log shows them",
                    txn.lsn
                );
            }
            match entry {
                _ if !is_commit(txn) || txn.database.oid != database.oid => {}
                Entry::Begin(_) => {}
                Entry::Event(_, event) => this.take(txn, &event)?,
                Entry::End(_) => {
                    // A trigger has kept these from arriving.
                    while let Some((_, table, old)) = this.moving.pop() {
                        this.record(txn, &table, Some(old), None)?;
                    }
                }
            }
        }
        this.end = cursor.position();
        if let Some((pattern, _)) = this.kept_tables.iter().find(|it| !it.1) {
            bail!(
                "what is to be undone has changed no row of {pattern}; correct --keep-table, which takes no partition"
            );
        }
        this.check_printable()?;
        Ok(this)
    }

    fn is_undone(&self, txn: &Transaction) -> bool {
        self.transactions
            .binary_search_by_key(&txn.lsn, |it| it.lsn)
            .is_ok()
    }

    fn take(&mut self, txn: &Transaction, event: &Event) -> Result<()> {
        let (is_undone, xid, change) = (self.is_undone(txn), txn.xid, event.change);
        if self.newest_xid.precedes(event.xid) {
            self.newest_xid = event.xid;
        }
        if is_undone && change.row_change().is_some_and(|it| self.keeps(it.table)) {
            return Ok(());
        }
        let is_touched = |table: &Arc<Table>| self.ledgers.contains_key(&table.root().oid);
        let what = || self.words.heading(&change);
        match (change.row_change(), change) {
            (Some(row), _) if row.table.kind == TableKind::MaterializedView => {
                let note = || {
                    format!(
                        "refresh the materialized view {}",
                        self.words.table(row.table)
                    )
                };
                self.notes.extend(is_undone.then(note));
            }
            (Some(row), _) if is_undone || is_touched(row.table) => {
                self.take_row(txn, event, row)?
            }
            (Some(_), _) => {}
            (_, Change::Message { .. }) => self.check_not_undone(txn)?,
            (_, Change::LargeObject(event)) if !is_undone => self.large_objects.keep(xid, event),
            (_, Change::LargeObject(event)) => {
                if let Err(lack) = self.large_objects.undo(event) {
                    let advice = match event {
                        LargeObjectEvent::Undecoded => {
                            ", and for the next time set large_objects = true for the source"
                        }
                        _ => "",
                    };
                    bail!(
                        "transaction {xid} cannot be undone, since {lack}; {OTHERWISE} {xid}{advice}"
                    );
                }
            }
            (_, Change::Schema(event)) if event.attaches_unlogged() => {}
            _ if is_undone => bail!(
                "transaction {xid} cannot be undone, since the history lacks what was there before it: {}; {OTHERWISE} {xid}",
                what()
            ),
            (_, Change::Truncate { tables, .. }) => {
                for table in tables {
                    if let Some(ledger) = self.ledgers.get_mut(&table.root().oid) {
                        ledger.truncate(xid, table.oid);
                    }
                }
            }
            (_, Change::Schema(event)) => {
                let is_followed = self.follow(event);
                ensure!(is_followed, self.altered(txn, &self.words.heading(&change)));
            }
            (_, Change::Fault { table, .. }) if table.is_none_or(is_touched) => {
                return Err(self.altered(txn, &what()));
            }
            _ => {}
        }
        Ok(())
    }

    /// Returns whether the table's changes are to stay. Rows move between partitions, so the topmost table decides.
    fn keeps(&mut self, table: &Table) -> bool {
        let (encoding, mut keeps) = (self.words.encoding, false);
        for (pattern, has_met) in &mut self.kept_tables {
            if pattern.matches_table(&table.root().names(encoding)) {
                (*has_met, keeps) = (true, true);
            }
        }
        keeps
    }

    fn take_row(&mut self, txn: &Transaction, event: &Event, change: RowChange) -> Result<()> {
        let table = change.table;
        let ledger = self.ledgers.entry(table.root().oid);
        let family = &mut ledger
            .or_insert_with(|| Ledger::new(Family::new(table)))
            .family;
        if !family.enter(table) {
            return Err(self.altered(
                txn,
                &format!(
                    "{} has another key or other columns",
                    self.words.table(table)
                ),
            ));
        }
        let Ok(change) = with_old_key(change) else {
            if self.is_undone(txn) {
                return Err(self.lacks_old_rows(txn, table));
            }
            let table = self.words.table(table);
            self.notes.insert(format!("later work has changed rows of {table} without telling which; the script fails if one is among its own"));
            return Ok(());
        };
        let version = |row| Version {
            table: table.oid,
            cells: family.cells(table, row),
        };
        let (mut old, new) = (
            change.old.map(version),
            change.new.map(OldRow::Whole).map(version),
        );
        if let Some(old) = old.take_if(|_| event.moves) {
            self.moving.push((event.xid, table.clone(), old));
            return Ok(());
        }
        let moved = self
            .moving
            .pop_if(|(xid, from, _)| event.completes_move(*xid, from));
        self.record(txn, table, old.or(moved.map(|it| it.2)), new)
    }

    fn record(
        &mut self,
        txn: &Transaction,
        table: &Table,
        old: Option<Version>,
        new: Option<Version>,
    ) -> Result<()> {
        let is_undone = self.is_undone(txn);
        let ledger = self
            .ledgers
            .get_mut(&table.root().oid)
            .expect("the table was entered");
        if !is_undone {
            ledger.keep(txn.xid, old, new);
            return Ok(());
        }
        let Err(MissingValue(slot)) = ledger.undo(old, new) else {
            return Ok(());
        };
        if table.effective_identity() != ReplicaIdentity::Full {
            return Err(self.lacks_old_rows(txn, table));
        }
        let column = self
            .words
            .text(&ledger.family.slots[slot].name.clone().unwrap_or_default());
        let (xid, table) = (txn.xid, self.words.table(table));
        bail!(
            "transaction {xid} cannot be undone, since the history lacks a long value of column {column} in {table}; {OTHERWISE} {xid}, and for the next time set toast = \"fill\" for the source, with the table in any toast_tables"
        )
    }

    /// Follows a schema event of another transaction. Returns `false` if the rows cannot be followed through it.
    fn follow(&mut self, event: &SchemaEvent) -> bool {
        use SchemaChange::*;
        let is_family = |(root, ledger): &(&Oid, &mut Ledger)| {
            **root == event.table || ledger.family.tables.contains_key(&event.table)
        };
        let Some((_, ledger)) = self.ledgers.iter_mut().find(is_family) else {
            return true;
        };
        let family = &mut ledger.family;
        match &event.change {
            TableRenamed { .. } => {
                if let Some(member) = family.tables.get_mut(&event.table) {
                    (member.schema, member.name) = (event.schema.clone(), event.name.clone());
                }
            }
            ColumnRenamed { old_name, column } => {
                if let Some(slot) = family.slot(old_name) {
                    family.slots[slot].name = Some(column.clone());
                }
            }
            ColumnAdded { column, .. } if event.details.virtual_columns.contains(&column.name) => {}
            ColumnAdded {
                column,
                existing_value,
            } => {
                let existing = existing_value
                    .as_deref()
                    .map_or(Cell::Null, |it| Cell::Text(it.into()));
                ledger.add_column(event.table, &column.name, existing);
            }
            ColumnDropped { column } => match family.slot(column) {
                Some(slot) if family.tables.values().any(|it| it.key.contains(&slot)) => {
                    return false;
                }
                slot => slot.into_iter().for_each(|it| ledger.drop_column(it)),
            },
            // The next row tells whether its key is another.
            KeyChanged { .. } | TableRewritten { recomputed: false } => {}
            _ => return event.change.alters_type() && !event.details.reprinted,
        }
        true
    }

    /// A second undo would find the first to be later work, and bring back twice what has no key.
    fn check_not_undone(&self, txn: &Transaction) -> Result<()> {
        let context = txn
            .context
            .as_ref()
            .map(|it| it.value())
            .filter(|it| it["waltee"] == "undo");
        let xids = context
            .iter()
            .flat_map(|it| it["xids"].as_array())
            .flatten();
        let mut again = xids.filter(|xid| self.transactions.iter().any(|it| **xid == it.xid.0));
        match again.next() {
            Some(xid) if !self.is_undone(txn) => bail!(
                "transaction {} has undone {xid} already; to take that back, undo {0}",
                txn.xid
            ),
            _ => Ok(()),
        }
    }

    /// Fails if a row needs a value that waltee cannot print.
    fn check_printable(&self) -> Result<()> {
        for Ledger { family, rows, .. } in self.ledgers.values() {
            for row in rows {
                let finding = family
                    .identifying(row.table)
                    .into_iter()
                    .filter(|_| row.is_there);
                let mut needed = finding
                    .map(|slot| (slot, &row.values[slot]))
                    .chain(row.differences());
                if let Some((slot, _)) = needed.find(|it| matches!(it.1, Cell::Opaque(_))) {
                    let (member, column) =
                        (&family.tables[&row.table], family.slots[slot].name.clone());
                    bail!(
                        "waltee does not know the text form of column {} in {}; {OTHERWISE}",
                        self.words.text(&column.unwrap_or_default()),
                        self.words.qualified(&member.schema, &member.name)
                    );
                }
            }
        }
        Ok(())
    }

    fn lacks_old_rows(&self, txn: &Transaction, table: &Table) -> Error {
        let (xid, table) = (txn.xid, self.words.table(table));
        anyhow!(
            "transaction {xid} cannot be undone, since the history lacks the old rows of {table}; {OTHERWISE} {xid}, and for the next time set old_rows = \"full\" for the source, or give the table REPLICA IDENTITY FULL"
        )
    }

    fn altered(&self, txn: &Transaction, what: &str) -> Error {
        anyhow!(
            "the rows cannot be followed through transaction {}: {what}; {OTHERWISE}",
            txn.xid
        )
    }
}

fn is_commit(txn: &Transaction) -> bool {
    matches!(txn.outcome, Outcome::Commit | Outcome::CommitPrepared(_))
}

/// Returns the transactions with these xids, which must all be there once, in one database.
fn find(
    history: &LogHistory,
    xids: &[Xid],
    database: Option<&Pattern>,
) -> Result<Vec<Transaction>> {
    let (mut cursor, mut found) = (
        history.log.cursor(history.start).with(EVERYTHING),
        Vec::<Transaction>::new(),
    );
    let name = |txn: &Transaction| utf8(&txn.database.name, txn.database.encoding);
    let (mut has_changes, mut elsewhere) = (false, None);
    while let Some(entry) = cursor.next().map_err(unreadable)? {
        match entry {
            Entry::Event(txn, event)
                if is_commit(txn) && xids.contains(&event.xid) && !xids.contains(&txn.xid) =>
            {
                bail!(
                    "{} is a subtransaction, and only its whole transaction {} can be undone",
                    event.xid,
                    txn.xid
                )
            }
            Entry::Begin(_) => has_changes = false,
            Entry::Event(_, event) => {
                has_changes |= !matches!(event.change, Change::Message { .. })
            }
            Entry::End(txn) if !is_commit(txn) || !xids.contains(&txn.xid) => {}
            Entry::End(txn) if database.is_some_and(|it| !it.matches(&[name(txn)])) => {
                elsewhere = Some((txn.xid, name(txn)))
            }
            Entry::End(txn) => {
                let xid = txn.xid;
                ensure!(
                    has_changes,
                    "transaction {xid} changed no row that the history holds; if it changed indexes, functions, grants or the like, take that back by hand"
                );
                ensure!(
                    found.iter().all(|it| it.xid != xid),
                    "two transactions in the history have had the number {xid}; mend the rows by hand, as waltee log shows them"
                );
                if let Some(first) = found
                    .first()
                    .filter(|it| it.database.oid != txn.database.oid)
                {
                    bail!(
                        "transaction {} is of database {}, and {xid} of {}; undo them one after the other",
                        first.xid,
                        name(first),
                        name(txn)
                    );
                }
                found.push(txn.clone());
            }
        }
    }
    match (
        xids.iter()
            .find(|&&xid| found.iter().all(|it| it.xid != xid)),
        elsewhere,
    ) {
        (None, _) => Ok(found),
        (_, Some((xid, database))) => {
            bail!("transaction {xid} is of database {database}; correct --database")
        }
        (Some(xid), None) => bail!(
            "no transaction {xid} has committed in the history of source {}, which reaches from {} to {}; check it with waltee log, and keep more with keep_history",
            history.source,
            history.start,
            cursor.position()
        ),
    }
}
