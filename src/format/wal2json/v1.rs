//! Format 1: an object for each transaction, sent whole or in chunks.

use super::column::Cell;
use super::settings::Settings;
use super::{Kind, RowChange, has_identity_index, origin_id};
use crate::change::{Outcome, ReplicaIdentity, Transaction, Value};
use crate::datum::write_json_string;
use crate::format::errors::Result;
use crate::format::text::{self, put};
use crate::format::{Sink, json};
use crate::wal::Lsn;
use crate::wire::{SqlError, SqlState};

/// The most that PostgreSQL can put in one message.
const MAX_DOCUMENT: usize = (1 << 30) - 1024;
/// A buffer that grew beyond this is not kept for the next transaction.
const KEPT_CAPACITY: usize = 1 << 20;

/// The current transaction's object.
#[derive(Default)]
pub struct Document {
    /// Empty with `write-in-chunks`.
    held: Vec<u8>,
    has_changes: bool,
}

impl Document {
    pub fn begin(&mut self, settings: &Settings, txn: &Transaction, sink: &mut dyn Sink) -> Result {
        self.has_changes = false;
        self.write(settings, txn, txn.first_lsn, sink, |out| {
            let include = &settings.include;
            let mut object = Pen::open(settings, 1, out);
            if include.xids {
                text::number(txn.xid.0, object.member("xid"));
            }
            if include.lsn {
                text::display(
                    format_args!("\"{}\"", txn.end_lsn),
                    object.member("nextlsn"),
                );
            }
            if include.timestamp {
                json::write_time(txn.time, object.member("timestamp"));
            }
            if include.origin {
                text::number(origin_id(txn), object.member("origin"));
            }
            put!(object.member("change"), "[");
            Ok(())
        })
    }

    pub fn change(
        &mut self,
        settings: &Settings,
        txn: &Transaction,
        change: &RowChange,
        sink: &mut dyn Sink,
    ) -> Result {
        self.element(settings, txn, change.lsn, sink, |object| {
            write_change(settings, change, object)
        })
    }

    pub fn message(
        &mut self,
        settings: &Settings,
        txn: &Transaction,
        lsn: Lsn,
        prefix: &[u8],
        content: &[u8],
        sink: &mut dyn Sink,
    ) -> Result {
        let transactional = txn.outcome != Outcome::Message;
        let write = |object: &mut Pen| {
            put!(object.member("kind"), "\"message\"");
            put!(
                object.member("transactional"),
                if transactional { "true" } else { "false" }
            );
            write_json_string(prefix, object.member("prefix"));
            write_json_string(content, object.member("content"));
            Ok(())
        };
        if transactional {
            return self.element(settings, txn, lsn, sink, write);
        }
        sink.message(lsn, |out| {
            Pen::open(settings, 1, out).member("change").push(b'[');
            new_line(settings, 2, out);
            Pen::object(settings, 3, out, write)?;
            new_line(settings, 1, out);
            close_document(settings, out);
            Ok(())
        })
    }

    pub fn commit(
        &mut self,
        settings: &Settings,
        txn: &Transaction,
        sink: &mut dyn Sink,
    ) -> Result {
        // A message has the position of the moment when it was begun.
        let lsn = if settings.chunks {
            txn.end_lsn
        } else {
            txn.first_lsn
        };
        sink.message(lsn, |out| {
            out.append(&mut self.held);
            self.held.shrink_to(KEPT_CAPACITY);
            next_piece(settings, 1, out);
            close_document(settings, out);
            Ok(())
        })
    }

    /// Adds an object to the array of changes.
    fn element(
        &mut self,
        settings: &Settings,
        txn: &Transaction,
        lsn: Lsn,
        sink: &mut dyn Sink,
        members: impl FnOnce(&mut Pen) -> Result,
    ) -> Result {
        let comma = if std::mem::replace(&mut self.has_changes, true) {
            ","
        } else {
            ""
        };
        self.write(settings, txn, lsn, sink, |out| {
            next_piece(settings, 2, out);
            put!(out, comma);
            Pen::object(settings, 3, out, members)
        })
    }

    fn write(
        &mut self,
        settings: &Settings,
        txn: &Transaction,
        lsn: Lsn,
        sink: &mut dyn Sink,
        piece: impl FnOnce(&mut Vec<u8>) -> Result,
    ) -> Result {
        if settings.chunks {
            return sink.message(lsn, piece);
        }
        piece(&mut self.held)?;
        if self.held.len() > MAX_DOCUMENT {
            self.held = Vec::new();
            let message = format!(
                "transaction {} at {} is over 1 GB in wal2json's format 1, too much for one \
                 message; use the option \"write-in-chunks\" or format-version 2",
                txn.xid, txn.lsn
            );
            return Err(SqlError::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message));
        }
        Ok(())
    }
}

fn write_change(settings: &Settings, change: &RowChange, object: &mut Pen) -> Result {
    let (include, table) = (&settings.include, change.table);
    let kind = match change.kind {
        Kind::Insert => "\"insert\"",
        Kind::Update => "\"update\"",
        Kind::Delete => "\"delete\"",
    };
    put!(object.member("kind"), kind);
    if include.schemas {
        write_json_string(&table.schema, object.member("schema"));
    }
    write_json_string(&table.name, object.member("table"));
    if let Some(new) = change.new {
        write_columns(settings, change, "column", change.cells(new), object)?;
    }
    let indexed = has_identity_index(table);
    if include.pk && indexed && table.effective_identity() == ReplicaIdentity::Default {
        let key = (table.columns.iter().zip(change.labels))
            .filter_map(|(column, label)| column.in_primary_key.then_some(label));
        Pen::object(settings, 4, object.member("pk"), |pk| {
            pk.list("pk", "names", key.clone(), |label, out| {
                put!(out, label.name)
            })?;
            pk.list(
                "pk",
                "types",
                key.filter(|_| include.types),
                |label, out| label.write_type(false, out),
            )
        })?;
    }
    if let Some(row) = change
        .old
        .or(change.new)
        .filter(|_| change.kind != Kind::Insert)
    {
        let wanted = |cell: &Cell| {
            change.old.is_some() || table.in_effective_identity_index(cell.column) || !indexed
        };
        let key = change
            .cells(row)
            .filter(|cell| cell.value != Value::Null && wanted(cell));
        Pen::object(settings, 4, object.member("oldkeys"), |old| {
            write_columns(settings, change, "key", key, old)
        })?;
    }
    Ok(())
}

/// Writes the parallel arrays whose names start with `stem`.
fn write_columns<'a>(
    settings: &Settings,
    change: &RowChange,
    stem: &str,
    cells: impl Iterator<Item = Cell<'a>> + Clone,
    object: &mut Pen,
) -> Result {
    let include = &settings.include;
    object.list(stem, "names", cells.clone(), |cell, out| {
        put!(out, cell.label.name)
    })?;
    if include.types {
        object.list(stem, "types", cells.clone(), |cell, out| {
            cell.label.write_type(true, out)
        })?;
    }
    if include.type_oids {
        object.list(stem, "typeoids", cells.clone(), |cell, out| {
            text::number(cell.label.type_oid.0, out)
        })?;
    }
    if stem == "column" && include.column_positions {
        object.list(stem, "positions", cells.clone(), |cell, out| {
            text::number(cell.column.number, out)
        })?;
    }
    if stem == "column" && include.not_null {
        // Without the types, wal2json leaves this one empty.
        let cells = cells.clone().filter(|_| include.types);
        object.list(stem, "optionals", cells, |cell, out| {
            put!(
                out,
                if cell.column.not_null {
                    "false"
                } else {
                    "true"
                }
            )
        })?;
    }
    let separator = object.separator();
    json::array(
        cells,
        separator,
        object.compound_member(stem, "values"),
        |cell, out| change.write_value(cell, settings, out),
    )
}

/// Writes the members of an object, laid out for `pretty-print` or not.
struct Pen<'a> {
    settings: &'a Settings,
    /// How far the members are indented.
    depth: usize,
    out: &'a mut Vec<u8>,
    is_empty: bool,
}

impl<'a> Pen<'a> {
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
        members: impl FnOnce(&mut Pen) -> Result,
    ) -> Result {
        members(&mut Pen::open(settings, depth, out))?;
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
        put!(
            self.out,
            "\"",
            stem,
            ending,
            if self.settings.pretty { "\": " } else { "\":" }
        );
        self.out
    }

    fn list<T>(
        &mut self,
        stem: &str,
        ending: &str,
        items: impl Iterator<Item = T>,
        write: impl Fn(T, &mut Vec<u8>),
    ) -> Result {
        let separator = self.separator();
        json::array(
            items,
            separator,
            self.compound_member(stem, ending),
            |item, out| {
                write(item, out);
                Ok(())
            },
        )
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
        put!(
            out,
            if settings.chunks { "" } else { "\n" },
            "\t\t"[..depth]
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::format::tests::unit;
    use crate::format::{Lines, Session};
    use crate::wal::{Major, Oid};

    #[test]
    fn a_transaction_too_large_for_one_message_is_an_error() {
        let settings = Settings::new(&[], &Session::new(Major::NEWEST)).unwrap();
        let (txn, mut lines) = (unit(Oid(1), Outcome::Commit), Lines::default());
        // Zeroed pages take no memory until they are written.
        let mut held = vec![0; MAX_DOCUMENT + 1024];
        held.truncate(MAX_DOCUMENT - 100);
        let mut document = Document {
            held,
            has_changes: true,
        };
        let mut add = || document.message(&settings, &txn, txn.lsn, b"audit", b"", &mut lines);
        add().unwrap();
        assert!(add().unwrap_err().message.contains("\"write-in-chunks\""));
        assert!(document.held.is_empty() && lines.0.is_empty());
    }
}
