//! What an undo will do, and which rows it leaves to later work.

use std::collections::BTreeMap;
use std::io::{self, Write};

use super::family::Family;
use super::ledger::{LaterWork, Ledger, UndoneRow};
use super::script::Action;
use super::walk::Undo;
use crate::history::words::{self, count};

impl Undo<'_> {
    pub fn write_report(&self, out: &mut impl Write) -> io::Result<()> {
        for line in self.headings() {
            writeln!(out, "{line}")?;
        }
        let (mut actions, mut dependent) = (BTreeMap::<String, [u64; 3]>::new(), 0);
        for ledger in self.ledgers.values() {
            for row in &ledger.rows {
                if let Some(action) = Action::of(ledger, row) {
                    actions.entry(self.table_name(ledger, row)).or_default()[action as usize] += 1;
                }
                if let Some(line) = self.later_work(ledger, row) {
                    writeln!(out, "{line}")?;
                    dependent += 1;
                }
                let references = row
                    .differences()
                    .filter(|it| ledger.family.slots[it.0].is_oid);
                for object in references.filter_map(|it| self.large_objects.doubt(it.1)) {
                    writeln!(
                        out,
                        "{}: it will refer to {object}",
                        self.row_name(ledger, row)
                    )?;
                }
            }
        }
        for oid in &self.large_objects.created {
            writeln!(
                out,
                "large object {oid} was made by what is undone, and stays; lo_unlink removes it"
            )?;
        }
        self.notes.iter().try_for_each(|it| writeln!(out, "{it}"))?;
        for (table, [deleted, updated, inserted]) in &actions {
            let deleted = count(*deleted, "row");
            writeln!(
                out,
                "in {table} the script deletes {deleted}, updates {updated} and inserts {inserted}"
            )?;
        }
        if actions.is_empty() {
            writeln!(out, "the script changes no row")?;
        }
        match dependent {
            0 => Ok(()),
            _ => writeln!(
                out,
                "later work has touched {}: check those",
                count(dependent, "row")
            ),
        }
    }

    fn later_work(&self, ledger: &Ledger, row: &UndoneRow) -> Option<String> {
        let ((xid, work), family) = (row.later.as_ref()?, &ledger.family);
        let name = |slot| self.column_name(family, slot);
        let outcome = match work {
            LaterWork::Updated(kept) => match words::list(kept.iter().filter_map(|&it| name(it))) {
                none if none.is_empty() => "updated other columns, which stay".to_owned(),
                columns => format!("changed {columns} again, which stays as it is"),
            },
            LaterWork::Adopted => "updated it, so it is not deleted".to_owned(),
            LaterWork::Deleted => "deleted it, and it stays deleted".to_owned(),
            LaterWork::TookKey if row.is_there => {
                "gave its old key to another row, so it keeps the new one".to_owned()
            }
            LaterWork::TookKey => "gave its key to another row, so it stays deleted".to_owned(),
        };
        let row = self.row_name(ledger, row);
        Some(format!("{row}: later work {outcome} (transaction {xid})"))
    }

    fn row_name(&self, ledger: &Ledger, row: &UndoneRow) -> String {
        let family = &ledger.family;
        let value = |slot: usize| {
            let value = self.words.value(row.values[slot].value());
            Some(format!("{}={value:.200}", self.column_name(family, slot)?))
        };
        let key = words::list(family.identifying(row.table).into_iter().filter_map(value));
        format!("{} ({key})", self.table_name(ledger, row))
    }

    fn table_name(&self, ledger: &Ledger, row: &UndoneRow) -> String {
        let member = &ledger.family.tables[&row.table];
        self.words.qualified(&member.schema, &member.name)
    }

    /// Returns `None` for a column that has been dropped.
    fn column_name(&self, family: &Family, slot: usize) -> Option<String> {
        Some(self.words.text(family.slots[slot].name.as_ref()?))
    }
}
