//! What is put off until a source's transaction ends, when its last word on each name is known.

use std::collections::{BTreeMap, BTreeSet};

use crate::change::DataType;
use crate::names::QualifiedName;
use crate::targets::postgres::mapping::TableMapping;
use crate::targets::postgres::scope::Partitioning;
use crate::targets::postgres::stored::TableState;
use crate::wal::Oid;

#[derive(Clone, Default)]
pub struct Unsettled {
    /// The tables that may be out of place, or have a column to retype.
    pub tables: BTreeSet<Oid>,
    /// The old and new name of each partitioned table that was renamed.
    pub renamed_parents: Vec<(QualifiedName, QualifiedName)>,
    pub renamed_columns: BTreeSet<Oid>,
    /// Each with its name at the target.
    pub dropped_columns: Vec<(Oid, String)>,
    /// The names whose tables and parents may have to be arranged anew.
    pub rearranged: BTreeSet<QualifiedName>,
    /// The tables that go if nothing is left in them. With `true`, the source has dropped it.
    pub emptied: BTreeMap<QualifiedName, bool>,
    /// The column types of each table that has made way for another of its name.
    pub former_types: BTreeMap<QualifiedName, BTreeMap<String, DataType>>,
    pub partitioning: BTreeMap<Oid, Vec<Partitioning>>,
    /// The types that columns no longer have, and the true names of those that took their places.
    pub former_user_types: Vec<QualifiedName>,
    pub misnamed_types: Vec<(QualifiedName, String)>,
}

impl Unsettled {
    pub fn note(&mut self, table: &TableMapping) {
        if table.is_out_of_place() || table.state.streams() && !table.details.retyped.is_empty() {
            self.tables.insert(table.oid);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.tables.is_empty()
            && self.renamed_parents.is_empty()
            && self.renamed_columns.is_empty()
            && self.dropped_columns.is_empty()
            && self.rearranged.is_empty()
            && self.emptied.is_empty()
            && self.former_user_types.is_empty()
            && self.misnamed_types.is_empty()
    }
}

impl TableMapping {
    pub(super) fn has_left_a_parent(&self) -> bool {
        self.details.placed[1..]
            .iter()
            .any(|it| !self.lineage[1..].contains(it))
    }

    /// Whether the target has yet to show it under its present names. A stopped table waits,
    /// unless its names are what stops it.
    pub fn is_out_of_place(&self) -> bool {
        let (placed, is_here) = (
            &self.details.placed,
            self.details.placed[0] == self.lineage[0],
        );
        match self.state {
            TableState::Stopped => self.is_in_conflict() && (!is_here || self.has_left_a_parent()),
            _ if !is_here => self.state.is_followed(),
            _ => self.details.holds_rows && (*placed != self.lineage || !self.details.linked),
        }
    }
}
