//! Format 2: an object for each change.

use super::column::{Cell, LabelledChange};
use super::stream::{Stream, write_origin};
use crate::change::{Operation, Outcome, ReplicaIdentity, Table};
use crate::format::errors::Result;
use crate::format::json::{self, Object};
use crate::format::text::{self, put};
use crate::wal::Lsn;

/// The lists of columns in a change.
#[derive(Clone, Copy, PartialEq)]
enum List {
    Columns,
    Identity,
    PrimaryKey,
}

/// Writes the begin or commit of a transaction, as a message at `lsn`.
pub fn boundary(to: Stream, action: &str, lsn: Lsn) -> Result {
    let (include, txn) = (&to.settings.include, to.txn);
    if !include.transaction {
        return Ok(());
    }
    line(to, action, [lsn, txn.lsn], None, |object| {
        if include.lsn {
            object.plain("nextlsn", txn.end_lsn);
        }
        Ok(())
    })
}

pub fn change(to: Stream, change: &LabelledChange) -> Result {
    let action = match change.operation {
        Operation::Insert => "I",
        Operation::Update => "U",
        _ => "D",
    };
    let (table, indexed) = (change.table, change.is_indexed);
    // A deferrable primary key, which is no replica identity, does not count as one here.
    let usable_key = indexed || table.effective_identity() != ReplicaIdentity::Default;
    let has_key = usable_key && table.columns.iter().any(|column| column.in_primary_key);
    line(to, action, [change.lsn; 2], Some(table), |object| {
        let mut write = |name, list, row| {
            let cells = change.cells(row).filter(|cell| match list {
                List::Columns => true,
                List::Identity => cell.column.in_identity_index || !indexed,
                List::PrimaryKey => cell.column.in_primary_key && has_key,
            });
            let write = |cell, out: &mut _| write_cell(change, cell, list, out);
            json::array(cells, ",", object.member(name), write)
        };
        if let Some(new) = change.new {
            write("columns", List::Columns, new)?;
        }
        let Some(row) = change.old.or(change.new) else {
            return Ok(());
        };
        if change.old.is_some() || change.operation == Operation::Update && (indexed || has_key) {
            write("identity", List::Identity, row)?;
        }
        if change.settings.include.pk {
            write("pk", List::PrimaryKey, row)?;
        }
        Ok(())
    })
}

pub fn truncate(to: Stream, table: &Table, lsn: Lsn) -> Result {
    line(to, "T", [lsn; 2], Some(table), |_| Ok(()))
}

pub fn message(to: Stream, lsn: Lsn, prefix: &[u8], content: &[u8]) -> Result {
    let transactional = to.txn.outcome != Outcome::Message;
    line(to, "M", [lsn; 2], None, |object| {
        object.boolean("transactional", transactional);
        object.string("prefix", prefix);
        object.string("content", content);
        Ok(())
    })
}

/// Sends an object as a message at one position, which tells of another.
fn line(
    Stream {
        settings,
        txn,
        sink,
    }: Stream,
    action: &str,
    [sent_at, lsn]: [Lsn; 2],
    table: Option<&Table>,
    rest: impl FnOnce(&mut Object) -> Result,
) -> Result {
    sink.message(sent_at, |out| {
        let (include, mut object) = (&settings.include, Object::new(out));
        object.string("action", action);
        let mut write = |wanted: bool, name, write: &dyn Fn(&mut Vec<u8>)| match txn.outcome {
            _ if !wanted => {}
            Outcome::Message => object.null(name),
            _ => write(object.member(name)),
        };
        write(include.xids, "xid", &|out| text::number(txn.xid.0, out));
        write(include.timestamp, "timestamp", &|out| {
            json::write_time(txn.time, out)
        });
        write(include.origin, "origin", &|out| write_origin(txn, out));
        if include.lsn {
            object.plain("lsn", lsn);
        }
        if let Some(table) = table {
            if include.schemas {
                object.string("schema", &*table.schema);
            }
            object.string("table", &*table.name);
        }
        rest(&mut object)
    })
}

fn write_cell(change: &LabelledChange, cell: Cell, list: List, out: &mut Vec<u8>) -> Result {
    let include = &change.settings.include;
    let mut object = Object::new(out);
    put!(object.member("name"), cell.label.name);
    if include.types {
        cell.label.write_type(true, object.member("type"));
    }
    if include.type_oids {
        object.number("typeoid", cell.column.type_oid.0.cast_signed());
    }
    if list != List::PrimaryKey {
        change.write_value(cell, object.member("value"))?;
    }
    if list == List::Columns && include.not_null {
        object.boolean("optional", !cell.column.not_null);
    }
    if list == List::Columns && include.column_positions {
        object.number("position", cell.column.number);
    }
    Ok(())
}
