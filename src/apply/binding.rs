//! Building the statements that apply a source table's changes to a target table.

use std::sync::Arc;

use super::copy::CopyLayout;
use super::error::{ApplyError, Result};
use super::{
    BoundStatement, Input, TargetColumn, TargetTable, TextArray, list, literal, parameter_rows,
    quote, reshape, transfer_encoding,
};
use crate::change::{Column, DataType, Generated, OldRow, Operation, Row, RowChange, Table, Value};
use crate::datum::{Conversion, Encoding};

/// One definition of a source's table, paired with the table that takes its changes.
#[derive(Clone)]
pub struct Binding {
    pub table: Arc<Table>,
    pub target: TargetTable,
    /// The indexes of the key's columns. Without a key, a row is found by all of its values.
    pub key: Vec<usize>,
    /// The target's column for each of the table's. A virtual generated column has none.
    columns: Vec<Option<TargetColumn>>,
    /// The column that tells the sources of a shared table apart, and this source's value in it.
    source_column: Option<(TargetColumn, String)>,
    /// The encoding of the parameters, and the conversion to it unless the values have it already.
    encoding: Encoding,
    conversion: Option<Conversion>,
    /// What [`Self::for_mirror`] adds: the type of each column at the source.
    source_types: Vec<Option<DataType>>,
    checks_generated: bool,
    pub(super) copy: Option<CopyLayout>,
    /// The one partition of the target in which a row is looked for, as a quoted name.
    partition: Option<String>,
    /// The columns of a deferrable key, which narrow the search for a row's values.
    lookup: Vec<usize>,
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

/// A target's column, and the expression for its value in a row of the parameters.
type Parameter<'a> = (&'a TargetColumn, String);

impl Binding {
    /// `target_name` returns the name that a column has in `target`. Under a deferrable key, which
    /// two rows may share, a row is found by all its values.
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
        let transfer = transfer_encoding(encoding, target.encoding);
        let conversion = Conversion::new(encoding, transfer)
            .map_err(|error| ApplyError::UnsupportedEncoding(error.to_string()))?;
        let (mut key, mut lookup) = ((0..columns.len()).filter(in_key).collect(), Vec::new());
        if table.deferrable_key {
            std::mem::swap(&mut key, &mut lookup);
        }
        Ok(Self {
            key,
            table,
            target,
            columns,
            source_column,
            encoding: transfer,
            conversion: Some(conversion).filter(|it| !it.is_copy()),
            source_types: Vec::new(),
            checks_generated: false,
            copy: None,
            partition: None,
            lookup,
        })
    }

    /// Allows for a target that is not the source's twin. Composite values are fitted to its types,
    /// and generated columns are checked. Many inserts go by `COPY`, whose failure may end the session.
    pub fn for_mirror(mut self) -> Self {
        let table = &self.table;
        self.source_types = table.columns.iter().map(|it| table.data_type(it)).collect();
        if self.encoding == Encoding::UTF8 && self.conversion.is_none() {
            let source = self.source_column.as_ref();
            self.copy = CopyLayout::new(table, &self.target, &self.columns, source);
        }
        self.checking_generated()
    }

    /// Has a row count as affected only if the columns that the target computes have the source's values.
    pub fn checking_generated(mut self) -> Self {
        self.checks_generated = true;
        self
    }

    /// Has a row found by its key, even if that is deferrable.
    pub fn by_key(mut self) -> Self {
        self.key.append(&mut self.lookup);
        self
    }

    /// Has a row looked for in this partition of the target alone. An update may still move it.
    pub fn in_partition(mut self, quoted_name: String) -> Self {
        self.partition = Some(quoted_name);
        self
    }

    /// Returns the binding for a target whose identity columns have been made to take any value.
    pub fn setting_identity(&self) -> Self {
        let mut binding = self.clone();
        binding
            .columns
            .iter_mut()
            .flatten()
            .for_each(|it| it.always_identity = false);
        binding
    }

    /// Returns the target's columns that it writes.
    pub(super) fn target_columns(&self) -> impl Iterator<Item = &TargetColumn> {
        self.columns.iter().flatten()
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
        matches!(self.columns.get(index), Some(Some(it)) if self.checks_generated || !it.generated)
    }

    /// Returns the columns with these indexes, whose values are the parameters from `first` on.
    fn parameters(&self, first: usize, indexes: &[usize]) -> Vec<Parameter<'_>> {
        let parameter = |(n, &index): (usize, &usize)| {
            let (column, text) = (self.columns[index].as_ref()?, format!("v.c{n}"));
            let text = match self.source_types.get(index).and_then(Option::as_ref) {
                Some(source) => reshape(&text, source, &column.data_type),
                None => text,
            };
            Some((column, format!("{text}::{}", column.cast_type)))
        };
        (first..).zip(indexes).filter_map(parameter).collect()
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
            input: Input::Arrays(self.arrays),
            expected_rows: Some(self.count),
        }
    }

    /// In the statement, `t` is the target's table and `v` holds the parameters as rows.
    fn sql(&self) -> String {
        let binding = self.binding;
        let source = binding.source_column.as_ref();
        let source = source.map(|(it, _)| (it, format!("v.c0::{}", it.cast_type)));
        let matched = binding.parameters(1, &self.matched);
        let written = binding.parameters(1 + self.matched.len(), &self.written);
        let values = parameter_rows(self.arrays.len(), binding.encoding);
        let (tables, mut condition) = if binding.key.is_empty() {
            let equal = self.equal_rows(&matched, &values);
            let same = "m.n <= m.wanted AND t.tableoid = m.tableoid AND t.ctid = m.ctid";
            match self.kind {
                StatementKind::Delete => (equal, same.to_owned()),
                _ => (format!("{values}, {equal}"), same.to_owned()),
            }
        } else {
            // The source column is joined on like the key. As a constant, it would tempt the
            // planner to scan all the rows of a source that its statistics do not know yet.
            let equal = (source.iter().chain(&matched)).map(|(it, value)| equals("t", it, value));
            (values.clone(), equal.collect::<Vec<_>>().join(" AND "))
        };
        if let Some(partition) = &binding.partition {
            condition += &format!(" AND t.tableoid = {}::regclass", literal(partition));
        }
        let table = binding.target.only();
        match self.kind {
            StatementKind::Insert => {
                let columns = source.into_iter().chain(written).collect();
                binding.target.insert_checked(columns, &values)
            }
            StatementKind::Update(_) => {
                let is_computed = |(it, _): &Parameter| it.generated || it.always_identity;
                let (computed, set): (Vec<_>, Vec<_>) = written.into_iter().partition(is_computed);
                let same = computed.iter().map(|(it, value)| {
                    let (name, given) = (quote(&it.name), it.stored_text(value));
                    format!(" AND t.{name}::text COLLATE \"C\" IS NOT DISTINCT FROM {given}")
                });
                let same: String = same.collect();
                let set = list(
                    set.iter()
                        .map(|(it, value)| format!("{} = {value}", quote(&it.name))),
                );
                let update = format!("UPDATE {table} t SET {set} FROM {tables} WHERE {condition}");
                match (set.is_empty(), same.is_empty()) {
                    // Nothing is to be set, so it only remains to see that the row is there.
                    (true, _) => format!("SELECT FROM {table} t, {tables} WHERE {condition}{same}"),
                    (false, true) => update,
                    (false, false) => {
                        format!(
                            "WITH u (same) AS ({update} RETURNING true{same}) SELECT FROM u WHERE same"
                        )
                    }
                }
            }
            StatementKind::Delete => {
                format!("DELETE FROM {table} t USING {tables} WHERE {condition}")
            }
        }
    }

    /// Returns the subquery `m`, which finds rows of a table with no key. It lists the rows that
    /// equal one of `values`, each with its number `n` among its duplicates and how many of those are
    /// `wanted`. Rows are compared as text, since a type may have no `=`, or one that is not identity.
    fn equal_rows(&self, columns: &[Parameter], values: &str) -> String {
        let binding = self.binding;
        let image = |text: fn(&Parameter) -> String| {
            format!(
                "ARRAY[{}]::text[] COLLATE \"C\"",
                list(columns.iter().map(text))
            )
        };
        let given = image(|(it, value)| it.stored_text(value));
        let stored = image(|(it, _)| format!("x.{}::text", quote(&it.name)));
        let (mut keys, mut groups, mut found) = (String::new(), String::new(), String::new());
        let looked_up =
            (self.matched.iter().zip(columns)).filter(|it| binding.lookup.contains(it.0));
        for (n, (_, (column, value))) in looked_up.enumerate() {
            keys += &format!(", {value} AS k{n}");
            groups += &format!(", k{n}");
            found += &format!(" AND {}", equals("x", column, &format!("w.k{n}")));
        }
        if let Some((column, value)) = &binding.source_column {
            found += &format!(" AND {}", equals("x", column, &literal(value)));
        }
        format!(
            "(SELECT x.tableoid, x.ctid, w.wanted, row_number() OVER (PARTITION BY w.image) AS n \
            FROM {} x JOIN (SELECT {given} AS image, count(*) AS wanted{keys} FROM {values} GROUP BY 1{groups}) w \
            ON w.image = {stored}{found}) m",
            binding.target.only()
        )
    }
}

fn equals(table: &str, column: &TargetColumn, value: &str) -> String {
    format!(
        "{table}.{}::{} {} {value}",
        quote(&column.name),
        column.cast_type,
        column.equals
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
        _ => Err(ApplyError::NoReplicaIdentity),
    }
}

/// Returns the values at `indexes`, which must ascend.
#[inline]
pub fn values_at<'a>(row: Row<'a>, indexes: &[usize]) -> impl Iterator<Item = Value<'a>> {
    let (mut values, mut next) = (row.values(), 0);
    (indexes.iter())
        .map_while(move |&index| values.nth(index - std::mem::replace(&mut next, index + 1)))
}
