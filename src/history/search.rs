//! Finding changes in the retained history, and printing them.

use std::io::Write;

use anyhow::{Context, Result};

use super::log::{LogHistory, unreadable};
use super::query::{KeyValue, Query};
use super::words::{self, Words, is_key};
use crate::change::{self, Change, Event, OldRow, Outcome, Row, Table, Transaction, Value};
use crate::datum::Encoding;
use crate::format::{LineWriter, Redactor, TableCache, Template, types};
use crate::names::{Redaction, encode, utf8};
use crate::store::{Entry, Extras};
use crate::text::one_line;
use crate::wal::Lsn;
use crate::wire::{SqlError, parse_bool};

/// For each `--key`, its column's index and the texts that match, in the database's encoding.
/// It is `None` if no change to the table can match.
type RowTest = Option<Vec<(usize, Vec<Vec<u8>>)>>;

impl Query {
    /// Prints the changes that match, in commit order, and returns how many there were. A gap is
    /// always printed, and so is an undecodable change that might match.
    pub fn print(
        &self,
        history: &LogHistory,
        json: bool,
        template: Option<&Template>,
        out: &mut impl Write,
    ) -> Result<u64> {
        let cursor = (history.log).cursor(self.from.unwrap_or_default().max(history.start));
        let mut cursor = cursor.with(Extras {
            early_context: true,
            ..Extras::default()
        });
        let mut printer = Printer {
            history,
            template,
            json: (json || template.is_some())
                .then(|| LineWriter::new(&history.source, history.cluster.major)),
            context: None,
            text: Vec::new(),
        };
        let mut redactor = Redactor::new(match self.redact {
            true => history.redaction()?,
            false => Redaction::default(),
        });
        let mut tests = TableCache::default();
        let mut tested_context = (None, self.contexts.is_empty());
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
                    if !self.contexts.is_empty() && tested_context.0 != txn.context {
                        let value = txn.context.as_ref().map(|it| it.value());
                        let passes = value
                            .is_some_and(|value| self.contexts.iter().all(|it| it.passes(&value)));
                        tested_context = (txn.context.clone(), passes);
                    }
                    if !tested_context.1 {
                        redactor.pass_over(txn, &event);
                        continue;
                    }
                    let mut printed = Ok(());
                    let redacted = redactor.apply(txn, &event, |event| {
                        if self.matches(txn, event, &mut tests) {
                            printed = printer.event(txn, event, ordinal, !begun);
                            (begun, found) = (true, found + 1);
                        }
                        Ok(())
                    });
                    // A table that cannot be redacted stops only a search that asks for it.
                    if redacted.is_err() && self.matches(txn, &event, &mut tests) {
                        printed = redacted.map_err(Into::into);
                    }
                    printed.with_context(|| format!("transaction {} at {}", txn.xid, txn.lsn))?;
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
        // Commit times need not ascend, so no time ends the search.
        matches!(
            txn.outcome,
            Outcome::Commit | Outcome::CommitPrepared(_) | Outcome::Message
        ) && self.since.is_none_or(|it| it <= txn.time)
            && self.until.is_none_or(|it| txn.time <= it)
            && self.selects_database(txn)
    }

    fn matches(&self, txn: &Transaction, event: &Event, tests: &mut TableCache<RowTest>) -> bool {
        if !self.xids.is_empty() && !self.xids.iter().any(|&it| it == txn.xid || it == event.xid) {
            return false;
        }
        let encoding = txn.database.encoding;
        let rows = match event.change {
            Change::Fault { table: None, .. } => return true,
            Change::Message { .. } | Change::LargeObject(_) => {
                return self.tables.is_empty() && self.keys.is_empty();
            }
            Change::Schema(event) => {
                return self.keys.is_empty() && self.selects_table(&event.names(encoding));
            }
            change => change.row_change(),
        };
        event.change.tables().iter().any(|table| {
            let Ok(Some(test)) = tests.get(txn, table, || Ok(self.row_test(table, encoding)))
            else {
                return false;
            };
            let passes = |row: Row| {
                test.iter().all(|(index, texts)| {
                    let value = row.values().nth(*index);
                    texts.iter().any(|text| value == Some(Value::Text(text)))
                })
            };
            test.is_empty()
                || rows.is_none_or(|it| {
                    it.old
                        .map(OldRow::row)
                        .into_iter()
                        .chain(it.new)
                        .any(passes)
                })
        })
    }

    fn row_test(&self, table: &Table, encoding: Encoding) -> RowTest {
        let find = |key: &KeyValue| {
            let mut named =
                (table.columns.iter().enumerate()).filter(|(_, column)| match &key.column {
                    Some(name) => name.matches(&[utf8(&column.name, encoding)]),
                    None => is_key(table, column),
                });
            let (index, column) = named.next().filter(|_| named.next().is_none())?;
            let truth =
                parse_bool(&key.readings[1]).filter(|_| column.base_type.oid == types::BOOL);
            let texts = key.readings.iter().filter_map(|it| encode(it, encoding));
            let texts = texts.chain(truth.map(|it| vec![if it { b't' } else { b'f' }]));
            Some((index, texts.collect()))
        };
        let selected = self.selects_table(&table.names(encoding));
        selected.then(|| self.keys.iter().map(find).collect())?
    }
}

struct Printer<'a> {
    history: &'a LogHistory,
    json: Option<LineWriter>,
    template: Option<&'a Template>,
    /// The last context that the text has shown for the current transaction.
    context: Option<change::Context>,
    /// It holds whole lines, unless a method has failed.
    text: Vec<u8>,
}

impl Printer<'_> {
    fn gap(&mut self, lsn: Lsn, cause: &str) -> Result<()> {
        let source = &self.history.source;
        let words = format!("{source}: changes may be missing from {lsn} on: {cause}");
        match (&self.json, self.template) {
            (Some(json), None) => {
                json.gap(lsn, cause, &mut self.text);
                self.text.push(b'\n');
            }
            // A feed would stop here, and a template might make nothing of the line.
            (_, Some(_)) => eprintln!("waltee: {words}"),
            (None, None) => writeln!(self.text, "{words}")?,
        }
        Ok(())
    }

    fn event(&mut self, txn: &Transaction, event: &Event, ordinal: u64, first: bool) -> Result<()> {
        let transactional = txn.outcome != Outcome::Message;
        if let Some(json) = &mut self.json {
            if first && transactional {
                push_line(self.template, &mut self.text, |out| json.begin(txn, out))?;
            }
            return push_line(self.template, &mut self.text, |out| {
                json.event(txn, event, ordinal, out)
            });
        }
        let words = Words {
            encoding: txn.database.encoding,
            major: self.history.cluster.major,
        };
        if first {
            let (source, database) = (&self.history.source, words.text(&txn.database.name));
            let (xid, lsn, time) = (txn.xid, txn.lsn, words::time(txn.time));
            let heading = match transactional {
                true => format!("transaction {xid} at {lsn}, {time}"),
                false => format!("no transaction, at {lsn}"),
            };
            writeln!(self.text, "{source}/{database}: {heading}")?;
            self.context = None;
        }
        if let Some(context) = txn.context.as_ref().filter(|_| self.context != txn.context) {
            let json = String::from_utf8_lossy(context.json());
            writeln!(self.text, "  CONTEXT {}", one_line(json))?;
            self.context = Some(context.clone());
        }
        Ok(writeln!(self.text, "  {}", words.change(&event.change))?)
    }

    fn end(&mut self, txn: &Transaction) -> Result<()> {
        if let (Some(json), true) = (&self.json, txn.outcome != Outcome::Message) {
            push_line(self.template, &mut self.text, |out| json.commit(txn, out))?;
        }
        Ok(())
    }
}

/// Appends the JSON line that `write` gives, or what the template makes of that.
fn push_line(
    template: Option<&Template>,
    text: &mut Vec<u8>,
    write: impl FnOnce(&mut Vec<u8>) -> Result<(), SqlError>,
) -> Result<()> {
    let start = text.len();
    write(text)?;
    text.push(b'\n');
    template.map_or(Ok(()), |it| it.render(&text.split_off(start), text))
}
