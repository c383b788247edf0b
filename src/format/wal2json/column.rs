//! Columns and their values, as both formats write them.

use super::settings::Settings;
use crate::change::{Column, Operation, Row, Table, Value};
use crate::datum::{TypeName, write_json_string};
use crate::format::errors::Result;
use crate::format::text::{self, put};
use crate::format::{errors, json, types};
use crate::wal::{Lsn, Oid};

/// An insert, update or delete, with all that it takes to write it.
pub struct LabelledChange<'a> {
    pub settings: &'a Settings,
    pub operation: Operation,
    pub lsn: Lsn,
    pub table: &'a Table,
    /// Whether the table's effective replica identity is an index.
    pub is_indexed: bool,
    pub labels: &'a [Label],
    pub old: Option<Row<'a>>,
    pub new: Option<Row<'a>>,
}

/// What is written of a column beside its value.
pub struct Label {
    /// The name as a JSON string.
    pub name: Vec<u8>,
    type_name: Vec<u8>,
    /// The type that the column is said to have, which decides how its values are written.
    pub type_oid: Oid,
}

/// One value of a row.
#[derive(Clone, Copy)]
pub struct Cell<'a> {
    pub column: &'a Column,
    pub label: &'a Label,
    pub value: Value<'a>,
}

impl Label {
    pub fn all(table: &Table, settings: &Settings) -> Result<Vec<Self>> {
        let label = |column| Self::new(table, column, settings);
        table.columns.iter().map(label).collect()
    }

    fn new(table: &Table, column: &Column, settings: &Settings) -> Result<Self> {
        let mut this = Self {
            name: Vec::new(),
            type_name: Vec::new(),
            type_oid: column.type_oid,
        };
        write_json_string(&column.name, &mut this.name);
        if !settings.include.types {
            return Ok(this);
        }
        // A `TypeName` describes an array by its element. No array is a domain, so an array that
        // is met here is the base type.
        let own_row = |ty: &TypeName| match ty.array {
            true => (column.base_type.oid, column.base_type.name.to_vec()),
            false => (ty.oid, ty.name.to_vec()),
        };
        let (ty, modifier) = match &column.domain_over {
            Some((ty, modifier)) if settings.include.domain_data_type => (ty, *modifier),
            _ => (&column.type_name, column.type_modifier),
        };
        if settings.version == 1 {
            (this.type_oid, this.type_name) = own_row(ty);
            if !settings.include.typmod {
                return Ok(this);
            }
        }
        if !ty.knows_modifier(modifier) {
            return Err(errors::unsupported(format!(
                "waltee cannot print the modifier of type {} in column \"{}\" of table {table}; \
                 set the option \"include-types\" to false, or leave the table out",
                ty.name, column.name
            )));
        }
        let (path, major) = (&settings.search_path, settings.major);
        this.type_name = text::format_type(ty, Some(modifier), path, major);
        Ok(this)
    }

    /// wal2json takes a name that starts with a quote to be a JSON string already. In most places
    /// it makes an exception of arrays.
    pub fn write_type(&self, quote_arrays: bool, out: &mut Vec<u8>) {
        match self.type_name[..] {
            [b'"', .., last] if !(quote_arrays && last == b']') => put!(out, self.type_name),
            _ => write_json_string(&self.type_name, out),
        }
    }
}

impl<'a> LabelledChange<'a> {
    /// Returns the values of `row`, but for unchanged TOAST, which wal2json leaves out.
    pub fn cells(&self, row: Row<'a>) -> impl Iterator<Item = Cell<'a>> + Clone + use<'a> {
        let columns = self.table.columns.iter().zip(self.labels);
        (columns.zip(row.values()))
            .filter(|(_, value)| *value != Value::Unchanged)
            .map(|((column, label), value)| Cell {
                column,
                label,
                value,
            })
    }

    pub fn write_value(&self, cell: Cell, out: &mut Vec<u8>) -> Result {
        match (cell.value, cell.label.type_oid) {
            (Value::Opaque(_), _) => {
                return Err(errors::unknown_type(self.table, cell.column, self.lsn));
            }
            (Value::Null | Value::Unchanged, _) => put!(out, "null"),
            (Value::Text(text), ty)
                if types::is_number(ty) && !self.settings.numbers_as_strings =>
            {
                let special = json::is_special(text);
                put!(out, if special { b"null" } else { text });
            }
            (Value::Text(text), types::BOOL) => text::boolean(text == b"t", out),
            (Value::Text([b'\\', b'x', hex @ ..]), types::BYTEA) => put!(out, "\"", hex, "\""),
            (Value::Text(text), _) => write_json_string(text, out),
        }
        Ok(())
    }
}
