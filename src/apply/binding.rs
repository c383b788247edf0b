//! Building the statements that apply a source table's changes to a target table.

use std::sync::Arc;

use super::error::{ApplyError, Result};
use super::{BoundStatement, TargetColumn, TargetTable, TextArray, list, quote};
use crate::change::{Column, Generated, OldRow, Operation, Row, RowChange, Table, Value};
use crate::datum::{Conversion, Encoding};

/// One definition of a source's table, paired with the table that takes its changes.
pub struct Binding {
    pub table: Arc<Table>,
    pub target: TargetTable,
    /// The indexes of the key's columns. Without a key, a row is found by all of its values.
    pub key: Vec<usize>,
    /// The target's column for each of the table's. A virtual generated column has none.
    columns: Vec<Option<TargetColumn>>,
    /// The column that tells the sources of a shared table apart, and this source's value in it.
    source_column: Option<(TargetColumn, String)>,
    /// The conversion to UTF-8, unless the values are that already.
    conversion: Option<Conversion>,
}

/// The kinds sort in the order in which one table's statements must run.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum StatementKind {
    Delete,
    /// Sets the columns with these indexes. Without a key, a statement may update only one row.
    Update(Vec<usize>),
    Insert,
}

/// Collects the rows of one statement.
pub struct StatementBuilder<'a> {
    binding: &'a Binding,
    kind: StatementKind,
    /// The columns whose old values find a row.
    matched: Vec<usize>,
    /// The columns whose new values are written.
    written: Vec<usize>,
    /// The parameters: the source column, then `matched`, then `written`.
    arrays: Vec<TextArray>,
    count: u64,
}

/// A target's column, and the index of the parameter that holds its values.
type Parameter<'a> = (usize, &'a TargetColumn);

impl Binding {
    /// `target_name` returns the name that a column has in `target`.
    pub fn new(
        table: Arc<Table>,
        encoding: Encoding,
        target: TargetTable,
        source_column: Option<(&str, &str)>,
        target_name: impl Fn(&Column) -> String,
    ) -> Result<Self> {
        let columns = table.columns.iter().map(|column| match column.generated {
            Some(Generated::Virtual) => Ok(None),
            _ => target.require(&target_name(column)).cloned().map(Some),
        });
        let columns = columns.collect::<Result<Vec<_>>>()?;
        let key = table.logged_key();
        let in_key = |&index: &usize| key.is_some_and(|key| key.contains(&table.columns[index]));
        let source_column = match source_column {
            Some((name, value)) => Some((target.require(name)?.clone(), value.to_owned())),
            None => None,
        };
        let conversion = Conversion::new(encoding, Encoding::UTF8)
            .map_err(|error| ApplyError::UnsupportedEncoding(error.to_string()))?;
        Ok(Self {
            key: (0..columns.len()).filter(in_key).collect(),
            table,
            target,
            columns,
            source_column,
            conversion: Some(conversion).filter(|it| !it.is_copy()),
        })
    }

    /// Returns the statement for one change. An insert has no `old`, and a delete has no `new`.
    pub fn statement(&self, old: Option<Row>, new: Option<Row>) -> Result<BoundStatement> {
        let mut builder = self.builder(match (old, new) {
            (Some(old), Some(new)) => self.update_kind(new, !self.keeps_key(old, new)),
            (None, _) => StatementKind::Insert,
            (_, None) => StatementKind::Delete,
        });
        builder.push(old, new)?;
        Ok(builder.finish())
    }

    /// Returns the update that sets the columns for which `new` has a value. It leaves out those
    /// of the key, unless `key_changes` or there are no others.
    pub fn update_kind(&self, new: Row, key_changes: bool) -> StatementKind {
        let mut columns: Vec<_> = (new.values().enumerate())
            .filter(|&(index, value)| value != Value::Unchanged && self.is_writable(index))
            .map(|(index, _)| index)
            .collect();
        if !key_changes && columns.iter().any(|it| !self.key.contains(it)) {
            columns.retain(|it| !self.key.contains(it));
        }
        StatementKind::Update(columns)
    }

    pub fn builder(&self, kind: StatementKind) -> StatementBuilder<'_> {
        let writable = || (0..self.columns.len()).filter(|&it| self.is_writable(it));
        let matched = match kind {
            StatementKind::Insert => Vec::new(),
            _ if self.key.is_empty() => writable().collect(),
            _ => self.key.clone(),
        };
        let written = match &kind {
            StatementKind::Insert => writable().collect(),
            StatementKind::Update(columns) => columns.clone(),
            StatementKind::Delete => Vec::new(),
        };
        StatementBuilder {
            binding: self,
            kind,
            arrays: vec![TextArray::default(); 1 + matched.len() + written.len()],
            matched,
            written,
            count: 0,
        }
    }

    fn keeps_key(&self, old: Row, new: Row) -> bool {
        let mut pairs = values_at(old, &self.key).zip(values_at(new, &self.key));
        pairs.all(|(old, new)| old == new || new == Value::Unchanged)
    }

    fn is_writable(&self, index: usize) -> bool {
        matches!(self.columns.get(index), Some(Some(it)) if !it.generated)
    }
}

impl StatementBuilder<'_> {
    #[inline]
    pub fn push(&mut self, old: Option<Row>, new: Option<Row>) -> Result<()> {
        let old = old
            .into_iter()
            .flat_map(|row| values_at(row, &self.matched));
        let new = new
            .into_iter()
            .flat_map(|row| values_at(row, &self.written));
        let source = self.binding.source_column.as_ref();
        self.arrays[0].push(source.map(|(_, value)| value.as_bytes()));
        for (value, array) in old.chain(new).zip(&mut self.arrays[1..]) {
            match (value, &self.binding.conversion) {
                (Value::Null, _) => array.push(None),
                (Value::Text(text), None) => array.push(Some(text)),
                (Value::Text(text), Some(conversion)) => match conversion.convert(text) {
                    Ok(text) => array.push(Some(&text)),
                    Err(error) => return Err(ApplyError::InvalidText(error.to_string())),
                },
                (Value::Unchanged | Value::Opaque(_), _) => return Err(ApplyError::MissingValue),
            }
        }
        self.count += 1;
        Ok(())
    }

    pub fn finish(self) -> BoundStatement {
        BoundStatement {
            sql: self.sql(),
            arrays: self.arrays,
            expected_rows: Some(self.count),
        }
    }

    /// In the statement, `t` is the target's table and `v` holds the parameters as rows.
    fn sql(&self) -> String {
        let binding = self.binding;
        let source = binding.source_column.as_ref().map(|(it, _)| (0, it));
        let parameters = |first: usize, columns: &[usize]| -> Vec<Parameter> {
            let columns = columns.iter().flat_map(|&it| &binding.columns[it]);
            (first..).zip(columns).collect()
        };
        let matched = parameters(1, &self.matched);
        let written = parameters(1 + self.matched.len(), &self.written);
        let values = format!(
            "unnest({}) AS v({})",
            list((1..=self.arrays.len()).map(|n| format!("${n}::text[]"))),
            list((0..self.arrays.len()).map(|n| format!("c{n}"))),
        );
        let value = |&(n, it): &Parameter| format!("v.c{n}::{}", it.cast_type);
        let (tables, condition) = if binding.key.is_empty() {
            let equal = equal_rows(&binding.target, source, &matched, &values);
            let same = "m.n <= m.wanted AND t.tableoid = m.tableoid AND t.ctid = m.ctid";
            match self.kind {
                StatementKind::Delete => (equal, same.to_owned()),
                _ => (format!("{values}, {equal}"), same.to_owned()),
            }
        } else {
            // The source column is joined on like the key. As a constant, it would tempt the
            // planner to scan all the rows of a source that its statistics do not know yet.
            let equal = (source.iter().chain(&matched))
                .map(|it| format!("t.{} {} {}", quote(&it.1.name), it.1.equals, value(it)));
            (values.clone(), equal.collect::<Vec<_>>().join(" AND "))
        };
        let table = binding.target.only();
        match self.kind {
            StatementKind::Insert => {
                let columns = source.iter().chain(&written).map(|it| (it.1, value(it)));
                binding.target.insert_select(columns, &values)
            }
            // Every value is unchanged, so it only remains to see that the row is there.
            StatementKind::Update(_) if written.is_empty() => {
                format!("SELECT FROM {table} t, {tables} WHERE {condition}")
            }
            StatementKind::Update(_) => {
                let assignment = |it: &Parameter| format!("{} = {}", quote(&it.1.name), value(it));
                let set = list(written.iter().map(assignment));
                format!("UPDATE {table} t SET {set} FROM {tables} WHERE {condition}")
            }
            StatementKind::Delete => {
                format!("DELETE FROM {table} t USING {tables} WHERE {condition}")
            }
        }
    }
}

/// Returns the subquery `m`, which finds rows of a table with no key. It lists the rows that equal
/// one of `values`, each with its number `n` among its duplicates and how many of those are
/// `wanted`. Rows are compared as text, since a type may have no `=`, or one that is not identity.
fn equal_rows(
    table: &TargetTable,
    source: Option<Parameter>,
    columns: &[Parameter],
    values: &str,
) -> String {
    let image = |value: fn(&Parameter) -> String| {
        let texts = (columns.iter()).map(|it| format!("{}::text COLLATE \"C\"", value(it)));
        format!("ARRAY[{}]::text[]", list(texts))
    };
    let given = image(|(n, it)| format!("v.c{n}::{}", it.declared_type));
    let stored = image(|(_, it)| format!("x.{}", quote(&it.name)));
    let of_source = source.map_or("true".to_owned(), |(_, it)| {
        let (name, equals, cast) = (quote(&it.name), &it.equals, &it.cast_type);
        format!("x.{name} {equals} ($1::text[])[1]::{cast}")
    });
    format!(
        "(SELECT x.tableoid, x.ctid, w.wanted, row_number() OVER (PARTITION BY w.image) AS n \
        FROM {} x JOIN (SELECT {given} AS image, count(*) AS wanted FROM {values} GROUP BY 1) w \
        ON w.image = {stored} WHERE {of_source}) m",
        table.only()
    )
}

/// Returns the change with an old row by which its row can be found, unless it is an insert. The
/// WAL leaves the old row out of an update that keeps its key.
#[inline]
pub fn with_old_key(change: RowChange) -> Result<RowChange> {
    let (table, old) = (change.table, change.old.or(change.new.map(OldRow::Key)));
    match old {
        _ if change.operation == Operation::Insert => Ok(change),
        Some(OldRow::Whole(_)) => Ok(change),
        Some(OldRow::Key(_)) if table.logged_key().is_some() => Ok(RowChange { old, ..change }),
        _ => Err(ApplyError::NoReplicaIdentity(table.to_string())),
    }
}

/// Returns the values at `indexes`, which must ascend.
#[inline]
pub fn values_at<'a>(row: Row<'a>, indexes: &[usize]) -> impl Iterator<Item = Value<'a>> {
    let (mut values, mut next) = (row.values(), 0);
    (indexes.iter())
        .map_while(move |&index| values.nth(index - std::mem::replace(&mut next, index + 1)))
}
