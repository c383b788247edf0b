//! What `waltee.tables.details` tells of a source's table.

use std::collections::{BTreeMap, BTreeSet};

use crate::change::DataType;
use crate::names::QualifiedName;
use crate::wal::{Lsn, Xid};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TableDetails {
    /// The lineage under which the target shows its rows.
    pub placed: Vec<QualifiedName>,
    /// Whether the target's tables inherit as that says. Under version 1 of the schema none did.
    pub linked: bool,
    /// Whether what the target's table has for this source is this table's.
    pub holds_rows: bool,
    /// Whether no two rows ever have the same key, not even within a transaction.
    pub unique_key: bool,
    /// The type of each column at the source, as far as it is known.
    pub types: BTreeMap<String, DataType>,
    /// The columns whose types the source has changed, and the target may still have to.
    pub retyped: BTreeSet<String>,
    pub stop: Option<TableStop>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TableStop {
    pub cause: String,
    pub remedy: String,
    pub transaction: Option<(Lsn, Xid)>,
    pub row: Option<String>,
    /// Whether it ends by itself, when the sources agree again.
    pub is_conflict: bool,
}

impl TableDetails {
    /// Returns what holds for a table that version 1 of the schema describes.
    pub fn of_version_1(placed: &[QualifiedName]) -> Self {
        let (types, retyped) = Default::default();
        Self {
            placed: placed.to_vec(),
            linked: placed.len() == 1,
            holds_rows: true,
            unique_key: true,
            types,
            retyped,
            stop: None,
        }
    }
}
