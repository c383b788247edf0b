//! Format 2: an object for each change.

use super::column::Cell;
use super::settings::Settings;
use super::{Kind, RowChange, has_identity_index, origin_id};
use crate::change::{Outcome, ReplicaIdentity, Table, Transaction};
use crate::format::Sink;
use crate::format::errors::Result;
use crate::format::json::{self, Object};
use crate::format::text::put;
use crate::wal::Lsn;

/// The lists of columns in a change.
#[derive(Clone, Copy, PartialEq)]
enum List {
    Columns,
    Identity,
    PrimaryKey,
}

pub fn boundary(
    settings: &Settings,
    action: &str,
    txn: &Transaction,
    lsn: Lsn,
    sink: &mut dyn Sink,
) -> Result {
    if !settings.include.transaction {
        return Ok(());
    }
    sink.message(lsn, |out| {
        let mut object = start(settings, action, txn, txn.lsn, out);
        if settings.include.lsn {
            object.plain("nextlsn", txn.end_lsn);
        }
        Ok(())
    })
}

pub fn change(
    settings: &Settings,
    txn: &Transaction,
    change: &RowChange,
    sink: &mut dyn Sink,
) -> Result {
    let action = match change.kind {
        Kind::Insert => "I",
        Kind::Update => "U",
        Kind::Delete => "D",
    };
    let table = change.table;
    let indexed = has_identity_index(table);
    // A deferrable primary key, which is no replica identity, does not count as one here.
    let usable_key = indexed || table.effective_identity() != ReplicaIdentity::Default;
    let has_key = usable_key && table.columns.iter().any(|column| column.in_primary_key);
    sink.message(change.lsn, |out| {
        let mut object = start(settings, action, txn, change.lsn, out);
        name_table(settings, table, &mut object);
        let mut write = |name, list, row| {
            let cells = change.cells(row).filter(|cell| match list {
                List::Columns => true,
                List::Identity => table.in_effective_identity_index(cell.column) || !indexed,
                List::PrimaryKey => cell.column.in_primary_key && has_key,
            });
            json::array(cells, ",", object.member(name), |cell, out| {
                write_cell(settings, change, cell, list, out)
            })
        };
        if let Some(new) = change.new {
            write("columns", List::Columns, new)?;
        }
        let Some(row) = change.old.or(change.new) else {
            return Ok(());
        };
        if change.old.is_some() || change.kind == Kind::Update && (indexed || has_key) {
            write("identity", List::Identity, row)?;
        }
        if settings.include.pk {
            write("pk", List::PrimaryKey, row)?;
        }
        Ok(())
    })
}

pub fn truncate(
    settings: &Settings,
    txn: &Transaction,
    table: &Table,
    lsn: Lsn,
    sink: &mut dyn Sink,
) -> Result {
    sink.message(lsn, |out| {
        name_table(settings, table, &mut start(settings, "T", txn, lsn, out));
        Ok(())
    })
}

pub fn message(
    settings: &Settings,
    txn: &Transaction,
    lsn: Lsn,
    prefix: &[u8],
    content: &[u8],
    sink: &mut dyn Sink,
) -> Result {
    sink.message(lsn, |out| {
        let mut object = start(settings, "M", txn, lsn, out);
        object.boolean("transactional", txn.outcome != Outcome::Message);
        object.string("prefix", prefix);
        object.string("content", content);
        Ok(())
    })
}

fn start<'a>(
    settings: &Settings,
    action: &str,
    txn: &Transaction,
    lsn: Lsn,
    out: &'a mut Vec<u8>,
) -> Object<'a> {
    let include = &settings.include;
    let mut object = Object::new(out);
    object.string("action", action);
    let mut write = |wanted: bool, name, write: &dyn Fn(&mut Object, &str)| match txn.outcome {
        _ if !wanted => {}
        Outcome::Message => object.null(name),
        _ => write(&mut object, name),
    };
    write(include.xids, "xid", &|object, name| {
        object.number(name, txn.xid.0)
    });
    write(include.timestamp, "timestamp", &|object, name| {
        object.time(name, txn.time)
    });
    write(include.origin, "origin", &|object, name| {
        object.number(name, origin_id(txn))
    });
    if include.lsn {
        object.plain("lsn", lsn);
    }
    object
}

fn name_table(settings: &Settings, table: &Table, object: &mut Object) {
    if settings.include.schemas {
        object.string("schema", &*table.schema);
    }
    object.string("table", &*table.name);
}

fn write_cell(
    settings: &Settings,
    change: &RowChange,
    cell: Cell,
    list: List,
    out: &mut Vec<u8>,
) -> Result {
    let include = &settings.include;
    let mut object = Object::new(out);
    put!(object.member("name"), cell.label.name);
    if include.types {
        cell.label.write_type(true, object.member("type"));
    }
    if include.type_oids {
        object.number("typeoid", cell.column.type_oid.0.cast_signed());
    }
    if list != List::PrimaryKey {
        change.write_value(cell, settings, object.member("value"))?;
    }
    if list == List::Columns && include.not_null {
        object.boolean("optional", !cell.column.not_null);
    }
    if list == List::Columns && include.column_positions {
        object.number("position", cell.column.number);
    }
    Ok(())
}
