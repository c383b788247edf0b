//! What `waltee log` looks for, and which of its names the history lacks.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use clap::builder::{StringValueParser, TypedValueParser};

use super::context::ContextTest;
use super::log::LogHistory;
use super::time::parse as parse_time;
use crate::change::{Change, Transaction};
use crate::format::TableCache;
use crate::names::{Lineage, Pattern, unquote, utf8};
use crate::store::Entry;
use crate::wal::{Lsn, Timestamp, Xid};

// A change must meet every part. An empty list asks nothing, and every bound is inclusive.
#[derive(clap::Args)]
pub struct Query {
    /// Only this database
    #[arg(long, value_name = "NAME", value_parser = StringValueParser::new().map(|it| Pattern::of_name(&it)))]
    database: Option<Pattern>,
    /// Only these tables and their partitions; * stands for any characters
    #[arg(long = "table", value_name = "[SCHEMA.]TABLE", value_parser = Pattern::of_tables_anywhere)]
    pub(super) tables: Vec<Pattern>,
    /// Only rows with this key, or with this value in this column; repeat it for more columns
    #[arg(long = "key", value_name = "[COLUMN=]VALUE", value_parser = KeyValue::parse)]
    pub keys: Vec<KeyValue>,
    /// Only these transactions
    #[arg(long = "xid", value_name = "XID", value_parser = parse_xid, value_delimiter = ',')]
    pub(super) xids: Vec<Xid>,
    /// Only changes whose context has this member, or holds this text; repeat it for more
    #[arg(long = "context", value_name = "[NAME=]VALUE", value_parser = ContextTest::parse)]
    pub(super) contexts: Vec<ContextTest>,
    /// Only what committed at this position or later
    #[arg(long, value_name = "LSN")]
    pub from: Option<Lsn>,
    /// Only what committed at this position or earlier
    #[arg(long, value_name = "LSN")]
    pub to: Option<Lsn>,
    /// Only what committed at this time or later, such as "2025-03-03 14:05-06" or "2h ago"
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    pub since: Option<Timestamp>,
    /// Only what committed at this time or earlier
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    pub until: Option<Timestamp>,
    /// Leave out what the source's exclude withholds
    #[arg(long)]
    pub(super) redact: bool,
}

#[derive(Clone)]
pub struct KeyValue {
    /// `None` stands for the table's key, if that is one column.
    pub(super) column: Option<Pattern>,
    /// The value as it was typed, and as SQL would read it.
    pub(super) readings: [String; 2],
}

impl KeyValue {
    fn parse(text: &str) -> Result<Self> {
        let (column, value) = text.split_once('=').unzip();
        ensure!(column != Some(""), "write a value, or COLUMN=VALUE");
        let value = value.unwrap_or(text);
        let quote = if value.trim().starts_with('"') {
            '"'
        } else {
            '\''
        };
        Ok(Self {
            column: column.map(Pattern::of_name),
            readings: [value.to_owned(), unquote(value.trim(), quote)],
        })
    }
}

/// Reads an xid as `xmin` shows it, or with its epoch, as `pg_current_xact_id()` does.
pub fn parse_xid(text: &str) -> Result<Xid> {
    let number = text.trim().parse::<u64>().ok();
    Ok(Xid(
        number.context("write a transaction's number, such as 771")? as u32,
    ))
}

impl Query {
    pub(super) fn selects_database(&self, txn: &Transaction) -> bool {
        (self.database.as_ref()).is_none_or(|it| it.matches(&database_name(txn)))
    }

    pub(super) fn selects_table(&self, table: &Lineage) -> bool {
        self.tables.is_empty() || self.tables.iter().any(|it| it.matches_table(table))
    }

    /// Describes the first database, table or column of the query that none of `histories` holds.
    /// It reads only as far as it must to meet them all.
    pub fn unknown_name(&self, histories: &[LogHistory]) -> Option<String> {
        let columns = self.keys.iter().filter_map(|it| it.column.clone());
        let mut all = [
            Sought::new("database", self.database.clone()),
            Sought::new("table", self.tables.clone()),
            Sought::new("column", columns),
        ];
        for history in histories {
            let (mut cursor, mut met) = (history.log.cursor(history.start), TableCache::default());
            // The search itself reports what cannot be read.
            while all.iter().any(|it| !it.missing.is_empty())
                && let Ok(Some(entry)) = cursor.next()
            {
                let [databases, tables, columns] = &mut all;
                match entry {
                    Entry::Begin(txn) => databases.meet([database_name(txn)]),
                    Entry::Event(txn, event) if self.selects_database(txn) => {
                        let encoding = txn.database.encoding;
                        if let Change::Schema(event) = event.change {
                            tables.meet(event.names(encoding).map(<[_; 2]>::from));
                        }
                        for table in event.change.tables() {
                            _ = met.get(txn, table, || {
                                let names = table.names(encoding);
                                if self.selects_table(&names) {
                                    columns.meet(
                                        table.columns.iter().map(|it| [utf8(&it.name, encoding)]),
                                    );
                                }
                                tables.meet(names.into_iter().map(<[_; 2]>::from));
                                Ok(())
                            });
                        }
                    }
                    _ => {}
                }
            }
        }
        // A history with no name of a kind gives no ground to doubt one.
        all.iter().filter(|it| !it.met.is_empty()).find_map(|it| {
            let unmatched = it.missing.first()?.find(&it.met).err()?;
            Some(format!(
                "the retained history has no {} {unmatched}",
                it.kind
            ))
        })
    }
}

fn database_name(txn: &Transaction) -> [String; 1] {
    [utf8(&txn.database.name, txn.database.encoding)]
}

/// The query's names of one kind that have not been met, and the real ones that have.
struct Sought {
    kind: &'static str,
    missing: Vec<Pattern>,
    met: BTreeSet<Vec<String>>,
}

impl Sought {
    fn new(kind: &'static str, patterns: impl IntoIterator<Item = Pattern>) -> Self {
        let (missing, met) = (patterns.into_iter().collect(), BTreeSet::new());
        Self { kind, missing, met }
    }

    fn meet<const PARTS: usize>(&mut self, names: impl IntoIterator<Item = [String; PARTS]>) {
        for name in names {
            self.missing.retain(|it| !it.matches(&name));
            self.met.insert(name.into());
        }
    }
}
