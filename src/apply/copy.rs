//! Many inserts as one binary `COPY`, which costs a server half of what arrays of text do.

use bytes::BufMut;

use super::error::{ApplyError, Result};
use super::{BoundStatement, Input, TargetColumn, TargetTable, list, quote, split_modifier};
use crate::change::{DataType, Row, Table, Value};
use crate::datum::{Conversion, Encoding, PortableForm};

/// The signature, no flags and no extension.
const HEADER: &[u8] = b"PGCOPY\n\xFF\r\n\0\0\0\0\0\0\0\0\0";
const NULL_LENGTH: i32 = -1;
const TRAILER: i16 = -1;

/// How the rows of one definition of a table are copied.
#[derive(Clone)]
pub struct CopyLayout {
    sql: String,
    /// The number of fields, and then the source column's field if there is one.
    row_start: Vec<u8>,
    /// For each value of a row, its form, or `None` if it is left out.
    forms: Vec<Option<PortableForm>>,
    conversion: Conversion,
}

pub struct CopyBuilder<'a> {
    layout: &'a CopyLayout,
    data: Vec<u8>,
    count: u64,
}

impl CopyLayout {
    /// Returns `None` unless `COPY` would store just what `INSERT` does. `columns` has the target's
    /// column for each of the table's, whose values must be in UTF-8.
    pub(super) fn new(
        table: &Table,
        target: &TargetTable,
        columns: &[Option<TargetColumn>],
        source_column: Option<&(TargetColumn, String)>,
    ) -> Option<Self> {
        let conversion = Conversion::new(Encoding::UTF8, Encoding::UTF8).ok()?;
        let written = source_column
            .map(|it| &it.0)
            .into_iter()
            .chain(columns.iter().flatten());
        let count = i16::try_from(written.clone().count()).ok()?;
        if !target.takes_copy || count == 0 || written.clone().any(|it| it.generated) {
            return None;
        }
        let mut forms = Vec::new();
        for (theirs, own) in table.columns.iter().zip(columns) {
            forms.push(match own {
                Some(own) if !have_same_binary_form(&table.data_type(theirs)?, &own.data_type) => {
                    return None;
                }
                Some(_) => Some(table.binary_forms.get(&theirs.number)?.portable()?),
                None => None,
            });
        }
        let mut row_start = count.to_be_bytes().to_vec();
        if let Some((column, value)) = source_column {
            (column.data_type == DataType::text()).then_some(())?;
            row_start.put_u32(value.len() as u32);
            row_start.put_slice(value.as_bytes());
        }
        let (table, names) = (target.quoted(), list(written.map(|it| quote(&it.name))));
        Some(Self {
            sql: format!("COPY {table} ({names}) FROM STDIN (FORMAT binary)"),
            row_start,
            forms,
            conversion,
        })
    }

    pub fn builder(&self) -> CopyBuilder<'_> {
        CopyBuilder {
            layout: self,
            data: HEADER.to_vec(),
            count: 0,
        }
    }
}

impl CopyBuilder<'_> {
    #[inline]
    pub fn push(&mut self, row: Row) -> Result<()> {
        let (layout, data) = (self.layout, &mut self.data);
        data.extend_from_slice(&layout.row_start);
        for (value, form) in row.values().zip(&layout.forms) {
            match (value, form) {
                (_, None) => {}
                (Value::Null, _) => data.put_i32(NULL_LENGTH),
                (Value::Text(text), Some(form)) => {
                    let at = data.len();
                    data.put_u32(0);
                    (form.send(text, layout.conversion, data))
                        .map_err(|error| ApplyError::InvalidText(error.to_string()))?;
                    let (length, field) = data[at..].split_at_mut(size_of::<u32>());
                    length.copy_from_slice(&(field.len() as u32).to_be_bytes());
                }
                (Value::Unchanged | Value::Opaque(_), _) => return Err(ApplyError::MissingValue),
            }
        }
        self.count += 1;
        Ok(())
    }

    /// Returns `None` if there are no rows.
    pub fn finish(mut self) -> Option<BoundStatement> {
        self.data.put_i16(TRAILER);
        (self.count > 0).then(|| BoundStatement {
            sql: self.layout.sql.clone(),
            input: Input::Copy(self.data.into()),
            expected_rows: Some(self.count),
        })
    }
}

/// The modifiers may differ, since a receive function applies its own.
fn have_same_binary_form(source: &DataType, target: &DataType) -> bool {
    match (source, target) {
        (DataType::BuiltIn(source), DataType::BuiltIn(target)) => {
            split_modifier(source).0 == split_modifier(target).0
        }
        _ => matches!(
            (source, target),
            (DataType::Enum { .. }, DataType::Enum { .. })
        ),
    }
}
