//! The SQL of an undo. It is UTF-8, and for a database in another encoding plain ASCII.

use std::fmt::Write as _;
use std::io::{self, Write};

use super::family::{Cell, Family, Member};
use super::ledger::{Ledger, UndoneRow, Version};
use super::walk::Undo;
use crate::apply::SETTINGS;
use crate::change::Context;
use crate::datum::{Encoding, quote_qualified, write_json_string};
use crate::history::words::{self, list};

const APPLY: &str = include_str!("apply.sql");
/// It stands in [`APPLY`] where the rows go.
const ROWS: &str = "-- :rows\n";
/// The functions of a table's indexes and constraints may need the session's own.
const KEEP_SEARCH_PATH: &str = "SELECT FROM pg_catalog.set_config('waltee.search_path', pg_catalog.current_setting('search_path'), true)";
const ROWS_PER_STATEMENT: usize = 1000;

#[derive(Clone, Copy)]
pub enum Action {
    Delete,
    Update,
    Insert,
}

impl Action {
    pub fn of(ledger: &Ledger, row: &UndoneRow) -> Option<Self> {
        let is_written = |(slot, _): (usize, _)| !ledger.family.slots[slot].is_generated;
        match (row.is_there, &row.wanted) {
            (true, None) => Some(Self::Delete),
            (true, Some(_)) => row.differences().any(is_written).then_some(Self::Update),
            (false, Some(_)) => Some(Self::Insert),
            (false, None) => None,
        }
    }
}

impl Undo<'_> {
    pub fn write_script(&self, out: &mut impl Write) -> io::Result<()> {
        for line in self.headings() {
            writeln!(out, "-- {line}")?;
        }
        writeln!(out, "BEGIN ISOLATION LEVEL READ COMMITTED;")?;
        writeln!(out, "{KEEP_SEARCH_PATH};")?;
        for setting in SETTINGS.split("; ").chain([
            "SET client_encoding = 'UTF8'",
            "SET client_min_messages = warning",
        ]) {
            writeln!(out, "{};", setting.replacen("SET", "SET LOCAL", 1))?;
        }
        let (table, functions) = APPLY.split_once(ROWS).expect("the file has the line");
        write!(out, "\n{table}")?;
        let rows = self
            .ledgers
            .values()
            .flat_map(|ledger| ledger.rows.iter().map(move |row| (ledger, row)));
        let rows: Vec<_> = rows
            .filter(|(ledger, row)| Action::of(ledger, row).is_some())
            .collect();
        for (index, (ledger, row)) in rows.iter().enumerate() {
            if index % ROWS_PER_STATEMENT == 0 {
                writeln!(
                    out,
                    "INSERT INTO pg_temp.undo_rows (n, relation, key, expected, restored) VALUES"
                )?;
            }
            let is_last = (index + 1) % ROWS_PER_STATEMENT == 0 || index + 1 == rows.len();
            writeln!(
                out,
                "({}, {}){}",
                index + 1,
                self.values(&ledger.family, row),
                if is_last { ';' } else { ',' }
            )?;
        }
        for Ledger {
            family, forfeited, ..
        } in self.ledgers.values()
        {
            for Version { table, cells } in forfeited {
                let (relation, values) = (
                    self.relation(&family.tables[table]),
                    self.object(family, cells.iter().enumerate()),
                );
                writeln!(
                    out,
                    "INSERT INTO pg_temp.undo_forfeited VALUES ({relation}, {values});"
                )?;
            }
        }
        let mark = serde_json::json!({"waltee": "undo", "xids": Vec::from_iter(self.transactions.iter().map(|it| it.xid.0))});
        let (system, database) = (
            self.history.cluster.system_id.0.cast_signed(),
            &self.transactions[0].database.name,
        );
        let call = format!(
            "'{system}', {}, {}, '{}', '{}', '{mark}'",
            self.literal(database),
            rows.len(),
            self.newest_xid,
            Context::PREFIX
        );
        writeln!(out, "{}COMMIT;", functions.replace(":arguments", &call))
    }

    /// Returns the lines with which the script and the report begin.
    pub(super) fn headings(&self) -> impl Iterator<Item = String> {
        let each = self.transactions.iter().map(|txn| {
            let (source, database) = (
                &self.history.source,
                self.words
                    .text(&txn.database.name)
                    .replace(|it: char| !it.is_ascii(), "?"),
            );
            format!(
                "undoing transaction {} of {source}/{database} at {}, committed at {}",
                txn.xid,
                txn.lsn,
                words::time(txn.time)
            )
        });
        each.chain([format!("later work is known up to {}", self.end)])
    }

    fn values(&self, family: &Family, row: &UndoneRow) -> String {
        let member = &family.tables[&row.table];
        let key = member
            .key
            .iter()
            .filter_map(|&it| family.slots[it].name.as_ref());
        let expected = row
            .is_there
            .then(|| self.object(family, row.values.iter().enumerate()));
        let restored = row
            .wanted
            .as_ref()
            .map(|_| self.object(family, row.differences()));
        let [expected, restored] = [expected, restored].map(|it| it.unwrap_or("NULL".into()));
        format!(
            "{}, ARRAY[{}]::text[], {expected}, {restored}",
            self.relation(member),
            list(key.map(|it| self.literal(it)))
        )
    }

    fn relation(&self, member: &Member) -> String {
        let mut name = Vec::new();
        quote_qualified(&member.schema, &member.name, self.words.major, &mut name);
        self.literal(&name)
    }

    /// Returns a constant of the cells that have a text, as a JSON object.
    fn object<'c>(
        &self,
        family: &Family,
        cells: impl Iterator<Item = (usize, &'c Cell)>,
    ) -> String {
        let mut json = Vec::new();
        for (slot, cell) in cells {
            if let (Some(name), Cell::Null | Cell::Text(_)) = (&family.slots[slot].name, cell) {
                json.extend_from_slice(if json.is_empty() { b"" } else { b", " });
                write_json_string(name, &mut json);
                json.extend_from_slice(b": ");
                match cell {
                    Cell::Text(text) => write_json_string(text, &mut json),
                    _ => json.extend_from_slice(b"null"),
                }
            }
        }
        self.literal(&[b"{", &json[..], b"}"].concat())
    }

    /// Returns a string constant on one line, which gives the server these very bytes.
    fn literal(&self, bytes: &[u8]) -> String {
        let mut text = String::new();
        let escape = |bytes: &[u8], text: &mut String| {
            bytes.iter().for_each(|it| _ = write!(text, "\\x{it:02x}"))
        };
        for chunk in bytes.utf8_chunks() {
            for character in chunk.valid().chars() {
                match character {
                    '\'' | '\\' => text.extend([character; 2]),
                    ' '..='~' => text.push(character),
                    _ if self.words.encoding == Encoding::UTF8 && character.is_alphanumeric() => {
                        text.push(character)
                    }
                    _ => escape(character.encode_utf8(&mut [0; 4]).as_bytes(), &mut text),
                }
            }
            escape(chunk.invalid(), &mut text);
        }
        format!("{}'{text}'", if text.contains('\\') { "E" } else { "" })
    }
}
