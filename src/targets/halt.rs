//! Why a target does not go on.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::change::{Column, Row, Table, Transaction, Value};
use crate::wal::{Lsn, Timeline, Xid};

/// What ends a run of a target.
#[derive(Debug)]
pub enum Halt {
    /// Start again from the stored position, without a word.
    Again,
    /// Something is away for now. The run is repeated after a pause.
    Waiting(String),
    /// It takes an operator.
    Stopped(Box<Stop>),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stop {
    pub cause: String,
    pub remedy: String,
    pub xid: Option<Xid>,
    pub table: Option<String>,
    /// The row's key, or its first values if it has none. This is a source's data.
    pub row: Option<String>,
    /// What `waltee target skip` would pass over.
    pub obstacle: Option<Obstacle>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Obstacle {
    /// The transaction or gap at this position.
    Unit(Lsn),
    /// The failover to this timeline, which undid what the target was given.
    Fork(Timeline),
    /// The part of the change log that was removed before the target had read it.
    Loss,
}

impl Halt {
    pub fn stop(cause: impl fmt::Display, remedy: impl Into<String>) -> Self {
        Self::Stopped(Box::new(Stop {
            cause: one_line(cause),
            remedy: remedy.into(),
            xid: None,
            table: None,
            row: None,
            obstacle: None,
        }))
    }

    pub fn waiting(reason: impl fmt::Display) -> Self {
        Self::Waiting(one_line(reason))
    }

    pub fn at(self, obstacle: Obstacle) -> Self {
        self.amend(|stop| stop.obstacle = Some(obstacle))
    }

    pub fn in_transaction(self, txn: &Transaction) -> Self {
        self.in_unit(txn.lsn, txn.xid)
    }

    pub fn in_unit(self, lsn: Lsn, xid: Xid) -> Self {
        self.amend(|stop| stop.xid = Some(xid))
            .at(Obstacle::Unit(lsn))
    }

    pub fn in_table(self, table: impl fmt::Display) -> Self {
        self.amend(|stop| stop.table = Some(one_line(table)))
    }

    pub fn in_row(self, table: &Table, row: Row) -> Self {
        self.amend(|stop| stop.row = Some(describe(table, row)))
            .in_table(table)
    }

    fn amend(mut self, amend: impl FnOnce(&mut Stop)) -> Self {
        if let Self::Stopped(stop) = &mut self {
            amend(stop);
        }
        self
    }
}

impl fmt::Display for Stop {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let transaction = match (self.xid, self.obstacle) {
            (Some(xid), Some(Obstacle::Unit(lsn))) => Some(format!("transaction {xid} at {lsn}")),
            _ => None,
        };
        let table = self.table.as_ref().map(|table| format!("table {table}"));
        let row = self.row.as_ref().map(|row| format!("row {row}"));
        let place: Vec<_> = [transaction, table, row].into_iter().flatten().collect();
        if !place.is_empty() {
            write!(f, "{}: ", place.join(", "))?;
        }
        write!(f, "{}; {}", self.cause, self.remedy)
    }
}

fn one_line(text: impl fmt::Display) -> String {
    format!("{text:#}").replace(char::is_control, " ")
}

/// Such as `(id)=(7)`.
fn describe(table: &Table, row: Row) -> String {
    const MOST_COLUMNS: usize = 8;
    const LONGEST_VALUE: usize = 64;
    let keys: [fn(&Column) -> bool; 2] = [|it| it.in_identity_index, |it| it.in_primary_key];
    let key = (keys.into_iter()).find(|key| table.columns.iter().any(key));
    let shown = |value| match value {
        Value::Null => "null".to_owned(),
        Value::Text(text) if text.len() <= LONGEST_VALUE => String::from_utf8_lossy(text).into(),
        Value::Text(text) => format!("{}...", String::from_utf8_lossy(&text[..LONGEST_VALUE])),
        Value::Unchanged | Value::Opaque(_) => "...".to_owned(),
    };
    let (names, values): (Vec<_>, Vec<_>) = (table.columns.iter().zip(row.values()))
        .filter(|(column, _)| key.is_none_or(|key| key(column)))
        .map(|(column, value)| (column.name.to_string(), shown(value)))
        .take(MOST_COLUMNS)
        .unzip();
    one_line(format!("({})=({})", names.join(", "), values.join(", ")))
}
