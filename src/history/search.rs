//! Finding changes in the retained history, and printing them.

use std::io::Write;
use std::sync::Arc;

use anyhow::{Context, Result};

use super::words::{self, Words, is_key};
use super::{LogHistory, unreadable};
use crate::change::{Change, Event, OldRow, Outcome, Table, Transaction, Value};
use crate::datum::{Conversion, Encoding};
use crate::format::{Standalone, TableCache};
use crate::names::{Pattern, utf8};
use crate::store::Entry;
use crate::wal::{Lsn, Timestamp, Xid};

/// A change must meet every part. An empty list asks nothing, and every bound is inclusive.
pub struct Query {
    pub database: Option<String>,
    /// Any of them.
    pub tables: Vec<Pattern>,
    /// All of them, in the row before the change or in the row after it.
    pub keys: Vec<Key>,
    /// Any of them, as the transaction or as the subtransaction that made the change.
    pub xids: Vec<Xid>,
    pub from: Option<Lsn>,
    pub to: Option<Lsn>,
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
}

#[derive(Clone)]
pub struct Key {
    /// `None` stands for the table's key, if that is one column.
    pub column: Option<String>,
    pub value: String,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Style {
    Text,
    Json,
}

/// The columns that a table's rows are searched in, and the values in its database's encoding.
/// `None` if no change to it can match.
type Probe = Option<Vec<Sought>>;
type Sought = (usize, Vec<u8>);

impl Query {
    /// Prints the changes that match, in commit order, and tells how many there were. A gap is
    /// always printed, and so is an undecodable change that might match.
    pub fn print(&self, history: &LogHistory, style: Style, out: &mut impl Write) -> Result<u64> {
        let mut cursor = (history.log).cursor(self.from.unwrap_or_default().max(history.start));
        let mut printer = Printer {
            history,
            json: (style == Style::Json)
                .then(|| Standalone::new(&history.source, history.cluster.major)),
            text: Vec::new(),
        };
        let mut probes = TableCache::default();
        let (mut wanted, mut begun, mut ordinal, mut found) = (false, false, 0, 0);
        while let Some(entry) = cursor.next().map_err(unreadable)? {
            match entry {
                Entry::Begin(txn) if self.to.is_some_and(|to| txn.lsn > to) => return Ok(found),
                Entry::Begin(txn) => {
                    (wanted, begun, ordinal) = (self.admits(txn), false, 0);
                    if let Outcome::Gap(cause) = &txn.outcome {
                        printer.gap(txn.lsn, cause)?;
                    }
                }
                Entry::Event(txn, event) if wanted => {
                    ordinal += 1;
                    if self.matches(txn, &event, &mut probes) {
                        let printed = printer.event(txn, &event, ordinal, !begun);
                        printed
                            .with_context(|| format!("transaction {} at {}", txn.xid, txn.lsn))?;
                        (begun, found) = (true, found + 1);
                    }
                }
                Entry::End(txn) if begun => printer.end(txn)?,
                _ => {}
            }
            out.write_all(&printer.text)?;
            printer.text.clear();
        }
        history.check_end().map(|()| found)
    }

    fn admits(&self, txn: &Transaction) -> bool {
        let database = &txn.database;
        // Commit times need not ascend, so no time ends the search.
        matches!(
            txn.outcome,
            Outcome::Commit | Outcome::CommitPrepared(_) | Outcome::Message
        ) && self.since.is_none_or(|it| it <= txn.time)
            && self.until.is_none_or(|it| txn.time <= it)
            && (self.database.as_ref())
                .is_none_or(|it| *it == utf8(&database.name, database.encoding))
    }

    fn matches(&self, txn: &Transaction, event: &Event, probes: &mut TableCache<Probe>) -> bool {
        if !self.xids.is_empty() && !self.xids.iter().any(|&it| it == txn.xid || it == event.xid) {
            return false;
        }
        let encoding = txn.database.encoding;
        type Test<'a> = &'a dyn Fn(&[Sought]) -> bool;
        let mut test = |table: &Arc<Table>, passes: Test| {
            let probe = probes.get(txn, table, || Ok(self.probe(table, encoding)));
            probe.is_ok_and(|probe| probe.as_deref().is_some_and(passes))
        };
        let (table, old, new) = match event.change {
            Change::Insert { table, new } => (table, None, Some(new)),
            Change::Update { table, old, new } => (table, old, Some(new)),
            Change::Delete { table, old } => (table, old, None),
            Change::Truncate { tables, .. } => return tables.iter().any(|it| test(it, &|_| true)),
            Change::Fault { table, .. } => return table.is_none_or(|it| test(it, &|_| true)),
            Change::Message { .. } => return self.tables.is_empty() && self.keys.is_empty(),
            Change::Schema(event) => {
                let name = [(utf8(&event.schema, encoding), utf8(&event.name, encoding))];
                return self.keys.is_empty() && self.selects(&name);
            }
        };
        test(table, &|probe| {
            let mut rows = old.map(OldRow::row).into_iter().chain(new);
            probe.is_empty()
                || rows.any(|row| {
                    (probe.iter())
                        .all(|(index, text)| row.values().nth(*index) == Some(Value::Text(text)))
                })
        })
    }

    fn selects(&self, table: &[(String, String)]) -> bool {
        self.tables.is_empty() || self.tables.iter().any(|it| it.matches_table(table))
    }

    fn probe(&self, table: &Table, encoding: Encoding) -> Probe {
        let columns = || table.columns.iter().enumerate();
        let find = |key: &Key| {
            let mut named = columns().filter(|(_, column)| match &key.column {
                Some(name) => *name == utf8(&column.name, encoding),
                None => is_key(table, column),
            });
            let (index, _) = named.next().filter(|_| named.next().is_none())?;
            let value = key.value.as_bytes();
            let stored = match value.is_ascii() {
                true => value.into(),
                false => Conversion::new(Encoding::UTF8, encoding)
                    .and_then(|it| it.convert(value))
                    .ok()?,
            };
            Some((index, stored.into_owned()))
        };
        let selected = self.selects(&table.names(encoding));
        selected.then(|| self.keys.iter().map(find).collect())?
    }
}

struct Printer<'a> {
    history: &'a LogHistory,
    json: Option<Standalone>,
    /// Whole lines, unless a method has failed.
    text: Vec<u8>,
}

impl Printer<'_> {
    fn gap(&mut self, lsn: Lsn, cause: &str) -> Result<()> {
        let source = &self.history.source;
        match &self.json {
            Some(json) => json.gap(lsn, cause, &mut self.text),
            None => write!(
                self.text,
                "{source}: changes may be missing from {lsn} on: {cause}"
            )?,
        }
        self.text.push(b'\n');
        Ok(())
    }

    fn event(&mut self, txn: &Transaction, event: &Event, ordinal: u64, first: bool) -> Result<()> {
        let transactional = txn.outcome != Outcome::Message;
        if let Some(json) = &mut self.json {
            if first && transactional {
                json.begin(txn, &mut self.text)?;
                self.text.push(b'\n');
            }
            json.event(txn, event, ordinal, &mut self.text)?;
            self.text.push(b'\n');
            return Ok(());
        }
        let words = Words {
            encoding: txn.database.encoding,
            major: self.history.cluster.major,
        };
        if first {
            let (source, database) = (&self.history.source, words.text(&txn.database.name));
            let (xid, lsn, time) = (txn.xid, txn.lsn, words::time(txn.time));
            match transactional {
                true => writeln!(
                    self.text,
                    "{source}/{database}: transaction {xid} at {lsn}, {time}"
                )?,
                false => writeln!(self.text, "{source}/{database}: no transaction, at {lsn}")?,
            }
        }
        Ok(writeln!(self.text, "  {}", words.change(&event.change))?)
    }

    fn end(&mut self, txn: &Transaction) -> Result<()> {
        if let Some(json) = self
            .json
            .as_ref()
            .filter(|_| txn.outcome != Outcome::Message)
        {
            json.commit(txn, &mut self.text)?;
            self.text.push(b'\n');
        }
        Ok(())
    }
}
