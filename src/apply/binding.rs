//! One definition of a source's table, paired with the table that takes its changes.

use std::sync::Arc;

use super::{Attribute, Relation, Statement, TextArray, list, quote};
use crate::change::{Column, Generated, OldRow, ReplicaIdentity, Row, Table, Value};
use crate::datum::{Conversion, Encoding};
use crate::targets::Halt;
use crate::targets::filter::utf8;

pub struct Binding {
    pub table: Arc<Table>,
    pub relation: Relation,
    /// The columns that find a row. With none, it takes all of its values.
    pub key: Vec<usize>,
    /// Where each of the table's columns goes, if anywhere.
    columns: Vec<Option<Attribute>>,
    /// A column that has this value in all the rows concerned.
    tag: Option<(Attribute, String)>,
    /// To UTF-8, unless the values are that already.
    conversion: Option<Conversion>,
}

/// What a statement does to each of its rows.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Shape {
    Insert,
    /// Sets these columns. Without a key, it takes one row only.
    Update(Vec<usize>),
    Delete,
}

/// A statement in the making.
pub struct Rows<'a> {
    binding: &'a Binding,
    shape: Shape,
    /// The columns that are taken from the old row, and from the new.
    sought: Vec<usize>,
    written: Vec<usize>,
    /// The tag, then those.
    arrays: Vec<TextArray>,
    count: u64,
}

impl Binding {
    /// `name_there` gives the name that a column has in `relation`.
    pub fn new(
        table: Arc<Table>,
        encoding: Encoding,
        relation: Relation,
        tag: Option<(&str, &str)>,
        name_there: impl Fn(String) -> String,
    ) -> Result<Self, Halt> {
        let mut columns = Vec::new();
        for column in &table.columns {
            columns.push(match column.generated {
                Some(Generated::Virtual) => None,
                _ => Some(
                    relation
                        .needs(&name_there(utf8(&column.name, encoding)))?
                        .clone(),
                ),
            });
        }
        let in_key = |column: &Column| match table.replica_identity {
            ReplicaIdentity::Full => column.in_primary_key,
            _ => column.in_identity_index,
        };
        let key = (0..columns.len()).filter(|&index| in_key(&table.columns[index]));
        let tag = match tag {
            Some((name, value)) => Some((relation.needs(name)?.clone(), value.to_owned())),
            None => None,
        };
        let conversion = Conversion::new(encoding, Encoding::UTF8)
            .map_err(|error| Halt::stop(error, "such a database cannot have a target"))?;
        Ok(Self {
            key: key.collect(),
            table,
            relation,
            columns,
            tag,
            conversion: Some(conversion).filter(|way| !way.is_copy()),
        })
    }

    /// The statement for one change: an insert has only `new`, and a delete lacks it.
    pub fn statement(&self, old: Option<Row>, new: Option<Row>) -> Result<Statement, Halt> {
        let mut rows = self.rows(match (old, new) {
            (Some(old), Some(new)) => self.update(new, !self.same_key(old, new)),
            (None, _) => Shape::Insert,
            (_, None) => Shape::Delete,
        });
        rows.push(old, new)?;
        Ok(rows.finish())
    }

    /// The row by which an update or a delete finds its own.
    #[inline]
    pub fn sought<'a>(
        &self,
        old: Option<OldRow<'a>>,
        new: Option<Row<'a>>,
    ) -> Result<Row<'a>, Halt> {
        match (old, new) {
            (Some(OldRow::Whole(row)), _) => Ok(row),
            (Some(OldRow::Key(row)), _) | (None, Some(row)) if !self.key.is_empty() => Ok(row),
            _ => Err(Halt::stop(
                "the table has no replica identity, so the WAL does not tell which row was changed",
                format!(
                    "give it a primary key or REPLICA IDENTITY FULL at the source, then run waltee target recopy --table {}",
                    self.table
                ),
            )),
        }
    }

    /// Whether an update leaves the key as it is. Without a key, none does.
    #[inline]
    pub fn same_key(&self, old: Row, new: Row) -> bool {
        let mut pairs = pick(old, &self.key).zip(pick(new, &self.key));
        !self.key.is_empty() && pairs.all(|(old, new)| old == new || new == Value::Unchanged)
    }

    /// The update that writes what `new` holds.
    pub fn update(&self, new: Row, with_key: bool) -> Shape {
        let set = |with_key: bool| -> Vec<_> {
            (new.values().enumerate())
                .filter(|&(index, value)| value != Value::Unchanged && self.is_writable(index))
                .map(|(index, _)| index)
                .filter(|index| with_key || !self.key.contains(index))
                .collect()
        };
        let columns = set(with_key);
        Shape::Update(if columns.is_empty() {
            set(true)
        } else {
            columns
        })
    }

    pub fn rows(&self, shape: Shape) -> Rows<'_> {
        let all = 0..self.columns.len();
        let sought = match shape {
            Shape::Insert => Vec::new(),
            _ if !self.key.is_empty() => self.key.clone(),
            _ => (all.clone().filter(|&it| self.is_writable(it))).collect(),
        };
        let written = match &shape {
            Shape::Insert => all.filter(|&it| self.is_writable(it)).collect(),
            Shape::Update(columns) => columns.clone(),
            Shape::Delete => Vec::new(),
        };
        let arrays = (0..=sought.len() + written.len()).map(|_| TextArray::default());
        Rows {
            binding: self,
            shape,
            arrays: arrays.collect(),
            sought,
            written,
            count: 0,
        }
    }

    fn is_writable(&self, index: usize) -> bool {
        matches!(self.columns.get(index), Some(Some(it)) if !it.generated)
    }
}

impl Rows<'_> {
    #[inline]
    pub fn push(&mut self, old: Option<Row>, new: Option<Row>) -> Result<(), Halt> {
        let Binding {
            tag, conversion, ..
        } = self.binding;
        let old = old.into_iter().flat_map(|row| pick(row, &self.sought));
        let new = new.into_iter().flat_map(|row| pick(row, &self.written));
        self.arrays[0].push(tag.as_ref().map(|(_, value)| value.as_bytes()));
        for (value, array) in old.chain(new).zip(&mut self.arrays[1..]) {
            match (value, conversion) {
                (Value::Null, _) => array.push(None),
                (Value::Text(text), None) => array.push(Some(text)),
                (Value::Text(text), Some(way)) => {
                    let text = (way.convert(text))
                        .map_err(|error| Halt::stop(error, "correct the value at the source"))?;
                    array.push(Some(&text));
                }
                (Value::Unchanged | Value::Opaque(_), _) => {
                    let cause = "a value that is needed is not in the WAL";
                    let remedy = "give the table REPLICA IDENTITY FULL, then copy it to a mirror again with waltee target recopy --table";
                    return Err(Halt::stop(cause, remedy));
                }
            }
        }
        self.count += 1;
        Ok(())
    }

    pub fn finish(self) -> Statement {
        Statement {
            sql: self.sql(),
            arrays: self.arrays,
            rows: Some(self.count),
        }
    }

    fn sql(&self) -> String {
        let Binding { relation, key, .. } = self.binding;
        let tag = self.binding.tag.as_ref().map(|(it, _)| (0, it));
        let numbered = |first: usize, columns: &[usize]| -> Vec<(usize, &Attribute)> {
            let attributes = columns
                .iter()
                .filter_map(|&it| self.binding.columns[it].as_ref());
            (first..).zip(attributes).collect()
        };
        let sought = numbered(1, &self.sought);
        let written = numbered(1 + self.sought.len(), &self.written);
        let values = format!(
            "unnest({}) AS v({})",
            list((1..=self.arrays.len()).map(|n| format!("${n}::text[]"))),
            list((0..self.arrays.len()).map(|n| format!("c{n}"))),
        );
        let value = |&(n, it): &(usize, &Attribute)| format!("v.c{n}::{}", it.bare);
        let (tables, condition) = if key.is_empty() {
            let twins = twins(relation, tag.map(|it| it.1), &sought, &values);
            let same = "m.n <= m.wanted AND t.tableoid = m.tableoid AND t.ctid = m.ctid";
            match self.shape {
                Shape::Delete => (twins, same.to_owned()),
                _ => (format!("{values}, {twins}"), same.to_owned()),
            }
        } else {
            // The tag is joined on like the key. As a constant, it would tempt the planner to go
            // through all the rows of a source that its statistics do not know yet.
            let equal = (tag.iter().chain(&sought))
                .map(|it| format!("t.{} {} {}", quote(&it.1.name), it.1.equals, value(it)));
            (values.clone(), equal.collect::<Vec<_>>().join(" AND "))
        };
        let table = relation.only();
        match self.shape {
            Shape::Insert => {
                let columns: Vec<_> = tag.into_iter().chain(written).collect();
                let names = match list(columns.iter().map(|it| quote(&it.1.name))) {
                    none if none.is_empty() => none,
                    names => format!("({names})"),
                };
                let (table, row) = (relation.quoted(), list(columns.iter().map(value)));
                format!(
                    "INSERT INTO {table} {names} OVERRIDING SYSTEM VALUE SELECT {row} FROM {values}"
                )
            }
            // Every value is unchanged, so it only remains to see that the row is there.
            Shape::Update(_) if written.is_empty() => {
                format!("SELECT FROM {table} t, {tables} WHERE {condition}")
            }
            Shape::Update(_) => {
                let set = list(
                    (written.iter()).map(|it| format!("{} = {}", quote(&it.1.name), value(it))),
                );
                format!("UPDATE {table} t SET {set} FROM {tables} WHERE {condition}")
            }
            Shape::Delete => format!("DELETE FROM {table} t USING {tables} WHERE {condition}"),
        }
    }
}

/// The rows that equal one of `values`, numbered among their equals, with how many of those are
/// wanted. They are compared as text, since a type may have no `=`, or one that is not identity.
fn twins(
    relation: &Relation,
    tag: Option<&Attribute>,
    columns: &[(usize, &Attribute)],
    values: &str,
) -> String {
    let image = |value: &dyn Fn(usize, &Attribute) -> String| {
        let texts =
            (columns.iter()).map(|&(n, it)| format!("{}::text COLLATE \"C\"", value(n, it)));
        format!("ARRAY[{}]::text[]", list(texts))
    };
    let given = image(&|n, it| format!("v.c{n}::{}", it.declared));
    let stored = image(&|_, it| format!("x.{}", quote(&it.name)));
    let own = tag.map_or("true".to_owned(), |it| {
        format!(
            "x.{} {} ($1::text[])[1]::{}",
            quote(&it.name),
            it.equals,
            it.bare
        )
    });
    format!(
        "(SELECT x.tableoid, x.ctid, w.wanted, row_number() OVER (PARTITION BY w.image) AS n \
        FROM {} x JOIN (SELECT {given} AS image, count(*) AS wanted FROM {values} GROUP BY 1) w \
        ON w.image = {stored} WHERE {own}) m",
        relation.only()
    )
}

/// The values at `indexes`, which ascend.
#[inline]
pub fn pick<'a>(row: Row<'a>, indexes: &[usize]) -> impl Iterator<Item = Value<'a>> {
    let (mut values, mut next) = (row.values(), 0);
    (indexes.iter())
        .map_while(move |&index| values.nth(index - std::mem::replace(&mut next, index + 1)))
}
