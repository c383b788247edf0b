//! Why a target does not go on.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::apply::ApplyError;
use crate::backoff::Backoff;
use crate::change::{Row, Table, Value};
use crate::names::{Lineage, QualifiedName};
use crate::store::CursorError;
use crate::text::one_line;
use crate::wal::{Lsn, Oid, Timeline, Xid};

pub type Result<T, E = Halt> = std::result::Result<T, E>;

pub const NOTHING_TO_SKIP: &str = "it is not stopped, so there is nothing to skip";

/// What ends a run of a target.
#[derive(Debug, thiserror::Error)]
pub enum Halt {
    /// The run is repeated from the stored position, and nothing is reported.
    #[error("the target was busy; try again")]
    Retry,
    /// Something is unavailable. The run is repeated after a pause.
    #[error("{0}")]
    Waiting(String),
    /// An operator must act.
    #[error("{0}")]
    Stopped(Box<Stop>),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stop {
    pub cause: String,
    pub remedy: String,
    /// Whether a new copy would get past it too. If the target has one, the runner says so.
    #[serde(skip)]
    pub recopy_helps: bool,
    pub xid: Option<Xid>,
    pub table: Option<String>,
    /// The row's key, or its first values if it has none. This is a source's data.
    pub row: Option<String>,
    /// What `waltee target skip` would pass over.
    pub skippable: Option<Skippable>,
    #[serde(skip)]
    pub extent: StopExtent,
}

/// How much of a mirror has to stop.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum StopExtent {
    /// The whole source, unless a table turns out to be the cause.
    #[default]
    Unknown,
    Source,
    /// One table, which can go on from the change log unless its copy failed.
    Table {
        oid: Oid,
        lineage: Vec<QualifiedName>,
        in_copy: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Skippable {
    /// The transaction or gap at this position.
    #[serde(rename = "Unit")]
    Transaction(Lsn),
    /// The failover to this timeline, which undid what the target was given.
    Fork(Timeline),
    /// The part of the change log that was removed before the target had read it.
    Loss,
    /// What lies between the cluster that the target has changes of and the source's present one.
    Cluster,
}

/// Paces the attempts at something that is unavailable, and logs each new reason once.
pub struct Retries {
    backoff: Backoff,
    logged: String,
}

impl Halt {
    pub fn stop(cause: impl fmt::Display, remedy: impl Into<String>) -> Self {
        Self::Stopped(Box::new(Stop::new(cause, remedy)))
    }

    pub fn waiting(reason: impl fmt::Display) -> Self {
        Self::Waiting(one_line(reason))
    }

    pub fn not_decoding(reason: &str) -> Self {
        Self::waiting(format!("the source is not being decoded: {reason}"))
    }

    pub fn lost(at: Lsn) -> Self {
        let cause = format!(
            "the change log no longer reaches back to the target's position {at}: it fell further behind than max_size allows, or was restored from a backup"
        );
        let remedy = "go on without what is missing with waltee target skip";
        Self::stop(cause, remedy).or_recopy().at(Skippable::Loss)
    }

    pub fn or_recopy(self) -> Self {
        self.amend(|stop| stop.recopy_helps = true)
    }

    pub fn at(self, skippable: Skippable) -> Self {
        self.amend(|stop| stop.skippable = Some(skippable))
    }

    pub fn in_transaction(self, lsn: Lsn, xid: Xid) -> Self {
        self.amend(|stop| stop.xid = Some(xid))
            .at(Skippable::Transaction(lsn))
    }

    pub fn in_table(self, table: impl fmt::Display) -> Self {
        self.amend(|stop| stop.table = Some(one_line(table)))
    }

    /// Lets a mirror stop this table alone. The first table to be named is the one.
    pub fn stopping(self, oid: Oid, lineage: &Lineage) -> Self {
        self.amend(|stop| {
            if stop.extent == StopExtent::Unknown {
                let (schema, name) = &lineage[0];
                stop.table = Some(one_line(format!("{schema}.{name}")));
                stop.extent = StopExtent::Table {
                    oid,
                    lineage: lineage.to_vec(),
                    in_copy: false,
                };
            }
        })
    }

    pub fn in_copy(self) -> Self {
        self.amend(|stop| {
            if let StopExtent::Table { in_copy, .. } = &mut stop.extent {
                *in_copy = true;
            }
        })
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

impl From<ApplyError> for Halt {
    fn from(error: ApplyError) -> Self {
        let remedy = match &error {
            ApplyError::Unavailable(_) => return Self::waiting(error),
            ApplyError::Conflict(_) => {
                tracing::info!("{error} (retrying)");
                return Self::Retry;
            }
            ApplyError::TooLarge(_) => {
                let remedy = "raise max_locks_per_transaction at the target, or give it more memory, and run waltee target retry";
                return Self::stop(error, remedy).amend(|stop| stop.extent = StopExtent::Source);
            }
            ApplyError::Rejected(_) | ApplyError::MissingRow | ApplyError::DuplicateKey => {
                "mend that at the target and run waltee target retry"
            }
            ApplyError::ComputedOtherwise(_) => {
                "make that a plain column there (ALTER ... DROP EXPRESSION, or drop a virtual one), and run waltee target retry"
            }
            ApplyError::MissingColumn { .. } => "add it and run waltee target retry",
            ApplyError::NoReplicaIdentity | ApplyError::MissingValue => {
                "set standby for the source, so that the table can be copied again, or go on without this with waltee target skip"
            }
            ApplyError::UnsupportedEncoding(_) => "such a database cannot have a target",
            ApplyError::InvalidText(_) => "correct the value at the source",
        };
        Self::stop(&error, remedy)
    }
}

impl From<CursorError> for Halt {
    fn from(error: CursorError) -> Self {
        match error {
            CursorError::Forked { .. } => Self::Retry,
            CursorError::Trimmed { wanted, .. } => Self::lost(wanted),
            CursorError::Disk(it) if it.is_shortage() => Self::waiting(it),
            CursorError::Disk(it) => Self::stop(it, "mend that, then run waltee target retry"),
        }
    }
}

impl Stop {
    pub fn new(cause: impl fmt::Display, remedy: impl Into<String>) -> Self {
        Self {
            cause: one_line(cause),
            remedy: remedy.into(),
            ..Self::default()
        }
    }
}

impl Retries {
    pub fn new(shortest: Duration, longest: Duration) -> Self {
        let (backoff, logged) = (Backoff::new(shortest, longest), String::new());
        Self { backoff, logged }
    }

    /// Returns the pause before the next attempt.
    pub fn failed(&mut self, reason: String) -> Duration {
        if self.logged != reason {
            tracing::warn!("{reason} (retrying)");
            self.logged = reason;
        }
        self.backoff.next_pause()
    }

    pub fn reset(&mut self) {
        self.backoff.reset();
        self.logged.clear();
    }
}

impl fmt::Display for Stop {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let transaction = match (self.xid, self.skippable) {
            (Some(xid), Some(Skippable::Transaction(lsn))) => {
                Some(format!("transaction {xid} at {lsn}"))
            }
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

/// Names a row by its key, such as `(id)=(7)`.
fn describe(table: &Table, row: Row) -> String {
    const MOST_COLUMNS: usize = 8;
    const LONGEST_VALUE: usize = 64;
    let key = table.key();
    let shown = |value| match value {
        Value::Null => "null".to_owned(),
        Value::Text(text) if text.len() <= LONGEST_VALUE => String::from_utf8_lossy(text).into(),
        Value::Text(text) => format!("{}...", String::from_utf8_lossy(&text[..LONGEST_VALUE])),
        Value::Unchanged | Value::Opaque(_) => "...".to_owned(),
    };
    let (names, values): (Vec<_>, Vec<_>) = (table.columns.iter().zip(row.values()))
        .filter(|(column, _)| key.is_none_or(|key| key.contains(column)))
        .map(|(column, value)| (column.name.to_string(), shown(value)))
        .take(MOST_COLUMNS)
        .unzip();
    one_line(format!("({})=({})", names.join(", "), values.join(", ")))
}
