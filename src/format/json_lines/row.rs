//! The lines of inserts, updates and deletes.

use super::values::ValueWriter;
use crate::change::{Column, Generated, Key, OldRow, Row, Table, Value};
use crate::datum::write_hex;
use crate::format::errors::Result;
use crate::format::json::{self, Object};
use crate::format::text::{self, put};
use crate::format::{errors, types};
use crate::wal::Lsn;

/// The parts of a table's lines that never change, as JSON.
pub struct Labels {
    writer: ValueWriter,
    /// The members that describe the table.
    table: Vec<u8>,
    columns: Vec<Vec<u8>>,
    key: Option<Key>,
    /// Whether a value that cannot be printed is given as its stored bytes, or is an error.
    shows_stored: bool,
}

impl Labels {
    pub fn new(
        table: &Table,
        with_types: bool,
        shows_stored: bool,
        writer: ValueWriter,
    ) -> Result<Self> {
        let mut columns = vec![Vec::new(); table.columns.len()];
        for (column, label) in table.columns.iter().zip(&mut columns) {
            writer.name(&column.name, label)?;
        }
        let mut text = Vec::new();
        let mut object = Object::new(&mut text);
        writer.table(&table.schema, &table.name, &mut object)?;
        if let Some(root) = table.lineage().skip(1).last() {
            writer.nested_table(&root.schema, &root.name, object.member("root"))?;
        }
        if with_types {
            let mut types = Object::new(object.member("types"));
            let all = table.columns.iter().zip(&columns);
            for (column, label) in all.filter(|(column, _)| is_stored(column)) {
                let out = types.next();
                put!(out, label, ":");
                writer.type_name(&column.type_name, column.type_modifier, out)?;
            }
        }
        drop(object);
        let members = text[1..text.len() - 1].to_vec();
        Ok(Self {
            writer,
            table: members,
            columns,
            key: table.logged_key(),
            shows_stored,
        })
    }

    pub fn write(
        &self,
        table: &Table,
        old: Option<OldRow>,
        new: Option<Row>,
        lsn: Lsn,
        line: &mut Object,
    ) -> Result {
        put!(line.next(), self.table);
        // The WAL has no old row if the key stayed as it was.
        if let (Some(row), Some(key)) = (old.map(OldRow::row).or(new), self.key) {
            self.write_row(table, row, |it| key.contains(it), lsn, line.member("key"))?;
        }
        if let Some(OldRow::Whole(row)) = old {
            self.write_row(table, row, is_stored, lsn, line.member("old"))?;
        }
        if let Some(row) = new {
            self.write_row(table, row, is_stored, lsn, line.member("new"))?;
            if has_left(table, row) {
                line.boolean("left", true);
            }
            let all = row.values().zip(&self.columns);
            let unchanged = all.filter(|(value, _)| *value == Value::Unchanged);
            if unchanged.clone().next().is_some() {
                json::array(
                    unchanged,
                    ",",
                    line.member("unchanged"),
                    |(_, name), out| {
                        put!(out, name);
                        Ok(())
                    },
                )?;
            }
        }
        Ok(())
    }

    fn write_row(
        &self,
        table: &Table,
        row: Row,
        wanted: impl Fn(&Column) -> bool,
        lsn: Lsn,
        out: &mut Vec<u8>,
    ) -> Result {
        let mut object = Object::new(out);
        for ((value, column), label) in row.values().zip(&table.columns).zip(&self.columns) {
            let text = match value {
                _ if !wanted(column) => continue,
                Value::Unchanged => continue,
                Value::Opaque(bytes) if self.shows_stored => {
                    let out = object.next();
                    put!(out, label, ":{\"stored\":\"");
                    write_hex(bytes, out);
                    put!(out, "\"}");
                    continue;
                }
                Value::Opaque(_) => return Err(errors::unknown_type(table, column, lsn)),
                Value::Null => None,
                Value::Text(text) => Some(text),
            };
            let out = object.next();
            put!(out, label, ":");
            // Only what a double holds exactly is a JSON number: most parsers round the rest.
            match (text, column.base_type.oid) {
                (None, _) => put!(out, "null"),
                (Some(text), types::BOOL) => text::boolean(text == b"t", out),
                (
                    Some(text),
                    types::INT2 | types::INT4 | types::OID | types::FLOAT4 | types::FLOAT8,
                ) if !json::is_special(text) => put!(out, text),
                (Some(text), _) => self.writer.text(text, out),
            }
        }
        Ok(())
    }
}

/// Whether `new` stands for a row that has left a target's `where`, and so has no values.
pub fn has_left(table: &Table, new: Row) -> bool {
    new.values().next().is_none() && !table.columns.is_empty()
}

/// Whether a row holds the column's value. That of a virtual column reads as NULL.
fn is_stored(column: &Column) -> bool {
    column.generated != Some(Generated::Virtual)
}
