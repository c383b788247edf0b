//! Format 1: an object for each transaction, sent whole or in chunks.

use super::column::{Cell, LabelledChange};
use super::settings::Settings;
use super::stream::{Stream, write_origin};
use crate::change::{Operation, Outcome, ReplicaIdentity, Value};
use crate::datum::write_json_string;
use crate::format::errors::Result;
use crate::format::json;
use crate::format::text::{self, put};
use crate::wal::Lsn;
use crate::wire::{SqlError, SqlState};

/// The most that PostgreSQL can put in one message.
const MAX_DOCUMENT: usize = (1 << 30) - 1024;
/// A buffer that grew beyond this is not kept for the next transaction.
const KEPT_CAPACITY: usize = 1 << 20;

/// The current transaction's object.
#[derive(Default)]
pub struct Document {
    /// The text so far. It stays empty with `write-in-chunks`.
    held: Vec<u8>,
    has_changes: bool,
}

impl Document {
    pub fn begin(&mut self, to: Stream) -> Result {
        self.has_changes = false;
        let (settings, txn) = (to.settings, to.txn);
        self.write(to, txn.first_lsn, |out| {
            let (include, mut object) = (&settings.include, Members::open(settings, 1, out));
            if include.xids {
                text::number(txn.xid.0, object.member("xid"));
            }
            if include.lsn {
                let next = txn.end_lsn;
                text::display(format_args!("\"{next}\""), object.member("nextlsn"));
            }
            if include.timestamp {
                json::write_time(txn.time, object.member("timestamp"));
            }
            if include.origin {
                write_origin(txn, object.member("origin"));
            }
            put!(object.member("change"), "[");
            Ok(())
        })
    }

    pub fn change(&mut self, to: Stream, change: &LabelledChange) -> Result {
        self.element(to, change.lsn, |object| write_change(change, object))
    }

    pub fn message(&mut self, to: Stream, lsn: Lsn, prefix: &[u8], content: &[u8]) -> Result {
        let (settings, transactional) = (to.settings, to.txn.outcome != Outcome::Message);
        let write = |object: &mut Members| {
            put!(object.member("kind"), "\"message\"");
            text::boolean(transactional, object.member("transactional"));
            write_json_string(prefix, object.member("prefix"));
            write_json_string(content, object.member("content"));
            Ok(())
        };
        if transactional {
            return self.element(to, lsn, write);
        }
        to.sink.message(lsn, |out| {
            Members::open(settings, 1, out).member("change").push(b'[');
            new_line(settings, 2, out);
            Members::object(settings, 3, out, write)?;
            new_line(settings, 1, out);
            close_document(settings, out);
            Ok(())
        })
    }

    pub fn commit(&mut self, to: Stream) -> Result {
        // A message has the position of the moment when it was begun.
        let lsn = match to.settings.chunks {
            true => to.txn.end_lsn,
            false => to.txn.first_lsn,
        };
        to.sink.message(lsn, |out| {
            out.append(&mut self.held);
            self.held.shrink_to(KEPT_CAPACITY);
            next_piece(to.settings, 1, out);
            close_document(to.settings, out);
            Ok(())
        })
    }

    /// Adds an object to the array of changes.
    fn element(
        &mut self,
        to: Stream,
        lsn: Lsn,
        members: impl FnOnce(&mut Members) -> Result,
    ) -> Result {
        let (settings, follows) = (to.settings, std::mem::replace(&mut self.has_changes, true));
        self.write(to, lsn, |out| {
            next_piece(settings, 2, out);
            put!(out, if follows { "," } else { "" });
            Members::object(settings, 3, out, members)
        })
    }

    fn write(
        &mut self,
        to: Stream,
        lsn: Lsn,
        piece: impl FnOnce(&mut Vec<u8>) -> Result,
    ) -> Result {
        if to.settings.chunks {
            return to.sink.message(lsn, piece);
        }
        piece(&mut self.held)?;
        if self.held.len() > MAX_DOCUMENT {
            self.held = Vec::new();
            let message = format!(
                "transaction {} at {} is over 1 GB in wal2json's format 1, too much for one \
                 message; use the option \"write-in-chunks\" or format-version 2",
                to.txn.xid, to.txn.lsn
            );
            return Err(SqlError::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message));
        }
        Ok(())
    }
}

fn write_change(change: &LabelledChange, object: &mut Members) -> Result {
    let (settings, table, indexed) = (change.settings, change.table, change.is_indexed);
    let include = &settings.include;
    put!(object.member("kind"), "\"", change.operation.name(), "\"");
    if include.schemas {
        write_json_string(&table.schema, object.member("schema"));
    }
    write_json_string(&table.name, object.member("table"));
    if let Some(new) = change.new {
        write_columns(change, "column", change.cells(new), object)?;
    }
    if include.pk && indexed && table.effective_identity() == ReplicaIdentity::Default {
        let key = (table.columns.iter().zip(change.labels))
            .filter_map(|(column, label)| column.in_primary_key.then_some(label));
        Members::object(settings, 4, object.member("pk"), |pk| {
            pk.list("pk", "names", key.clone(), |it, out| put!(out, it.name))?;
            let typed = key.filter(|_| include.types);
            pk.list("pk", "types", typed, |it, out| it.write_type(false, out))
        })?;
    }
    if let (Some(row), false) = (
        change.old.or(change.new),
        change.operation == Operation::Insert,
    ) {
        let wanted = |it: &Cell| change.old.is_some() || it.column.in_identity_index || !indexed;
        let key = (change.cells(row)).filter(|it| it.value != Value::Null && wanted(it));
        let write = |old: &mut Members| write_columns(change, "key", key, old);
        Members::object(settings, 4, object.member("oldkeys"), write)?;
    }
    Ok(())
}

/// Writes the parallel arrays whose names start with `stem`.
fn write_columns<'a>(
    change: &LabelledChange,
    stem: &str,
    cells: impl Iterator<Item = Cell<'a>> + Clone,
    object: &mut Members,
) -> Result {
    let include = &change.settings.include;
    let labels = cells.clone().map(|cell| cell.label);
    object.list(stem, "names", labels.clone(), |it, out| put!(out, it.name))?;
    if include.types {
        object.list(stem, "types", labels.clone(), |it, out| {
            it.write_type(true, out)
        })?;
    }
    if include.type_oids {
        let oids = labels.map(|label| label.type_oid.0);
        object.list(stem, "typeoids", oids, text::number)?;
    }
    if stem == "column" && include.column_positions {
        let numbers = cells.clone().map(|cell| cell.column.number);
        object.list(stem, "positions", numbers, text::number)?;
    }
    if stem == "column" && include.not_null {
        // Without the types, wal2json leaves this one empty.
        let optionals = cells.clone().filter(|_| include.types);
        let optionals = optionals.map(|cell| !cell.column.not_null);
        object.list(stem, "optionals", optionals, text::boolean)?;
    }
    let (separator, out) = (object.separator(), object.compound_member(stem, "values"));
    json::array(cells, separator, out, |it, out| change.write_value(it, out))
}

/// Writes the members of an object, laid out for `pretty-print` or not.
struct Members<'a> {
    settings: &'a Settings,
    /// How far the members are indented.
    depth: usize,
    out: &'a mut Vec<u8>,
    is_empty: bool,
}

impl<'a> Members<'a> {
    fn open(settings: &'a Settings, depth: usize, out: &'a mut Vec<u8>) -> Self {
        out.push(b'{');
        Self {
            settings,
            depth,
            out,
            is_empty: true,
        }
    }

    fn object(
        settings: &Settings,
        depth: usize,
        out: &mut Vec<u8>,
        members: impl FnOnce(&mut Members) -> Result,
    ) -> Result {
        members(&mut Members::open(settings, depth, out))?;
        new_line(settings, depth - 1, out);
        out.push(b'}');
        Ok(())
    }

    fn member(&mut self, name: &str) -> &mut Vec<u8> {
        self.compound_member(name, "")
    }

    fn compound_member(&mut self, stem: &str, ending: &str) -> &mut Vec<u8> {
        if !std::mem::take(&mut self.is_empty) {
            self.out.push(b',');
        }
        new_line(self.settings, self.depth, self.out);
        let colon = if self.settings.pretty { "\": " } else { "\":" };
        put!(self.out, "\"", stem, ending, colon);
        self.out
    }

    fn list<T>(
        &mut self,
        stem: &str,
        ending: &str,
        items: impl Iterator<Item = T>,
        write: impl Fn(T, &mut Vec<u8>),
    ) -> Result {
        let (separator, out) = (self.separator(), self.compound_member(stem, ending));
        json::array(items, separator, out, |item, out| {
            write(item, out);
            Ok(())
        })
    }

    fn separator(&self) -> &'static str {
        if self.settings.pretty { ", " } else { "," }
    }
}

fn close_document(settings: &Settings, out: &mut Vec<u8>) {
    out.push(b']');
    new_line(settings, 0, out);
    out.push(b'}');
}

fn new_line(settings: &Settings, depth: usize, out: &mut Vec<u8>) {
    if settings.pretty {
        put!(out, "\n", "\t\t\t\t"[..depth]);
    }
}

/// Indents a piece of the document. A chunk is on a line of its own already.
fn next_piece(settings: &Settings, depth: usize, out: &mut Vec<u8>) {
    if settings.pretty {
        let line_break = if settings.chunks { "" } else { "\n" };
        put!(out, line_break, "\t\t"[..depth]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::format::tests::transaction;
    use crate::format::{Consumer, Lines};
    use crate::wal::{Major, Oid};

    #[test]
    fn a_transaction_too_large_for_one_message_is_an_error() {
        let settings = Settings::new(&[], &Consumer::new(Major::NEWEST)).unwrap();
        let (txn, mut lines) = (transaction(Oid(1), Outcome::Commit), Lines::default());
        // Zeroed pages take no memory until they are written.
        let mut held = vec![0; MAX_DOCUMENT + 1024];
        held.truncate(MAX_DOCUMENT - 100);
        let mut document = Document {
            held,
            has_changes: true,
        };
        let mut add =
            || document.message(settings.stream(&txn, &mut lines), txn.lsn, b"audit", b"");
        add().unwrap();
        assert!(add().unwrap_err().message.contains("\"write-in-chunks\""));
        assert!(document.held.is_empty() && lines.0.is_empty());
    }
}
