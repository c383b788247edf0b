//! The net effect of many changes, as a few statements for each table.
//!
//! A reader sees only the end of a transaction at the target, so a row that was updated a hundred
//! times in it is written once. Each table gets its deletes, then its updates, then its inserts.

use std::hash::{BuildHasher, Hash};
use std::ops::Range;
use std::sync::Arc;

use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use super::{
    ApplyError, Binding, BoundStatement, StatementBuilder, StatementKind, TypeCheck, values_at,
};
use crate::change::{Row, RowWriter, Value};
use crate::wal::Oid;

/// The memory that a row takes beside its values: its `NetChange`, and its entry in the index.
const ROW_OVERHEAD: usize = 96;

/// From so many inserts on, `COPY` is worth its two further round trips.
const FEWEST_COPIED: usize = 128;

#[derive(Default)]
pub struct NetBatch {
    tables: Vec<TableChanges>,
    by_oid: FxHashMap<Oid, usize>,
    /// The bytes of all old and new rows.
    rows: Vec<u8>,
    /// The statements for tables whose triggers must see each change.
    in_order: Vec<BoundStatement>,
    /// The tables that are written to, and how many locks that takes.
    locked: FxHashSet<Oid>,
    lock_count: usize,
    type_check: TypeCheck,
    overhead: usize,
    scratch: Vec<u8>,
}

#[derive(Default)]
pub struct BatchStatements {
    /// These touch no row that a transaction in flight does.
    pub independent: Vec<BoundStatement>,
    /// These run when all earlier transactions have committed.
    pub dependent: Vec<BoundStatement>,
    /// A hash for each row that the statements touch.
    pub row_hashes: FxHashSet<u64>,
    /// How many locks they take.
    pub lock_count: usize,
}

/// A table that a mirror or a top-off applies changes to.
pub struct MirroredTable {
    pub binding: Binding,
    /// Whether the filter holds back some of its changes, so that a row may or may not be there.
    pub filtered: bool,
}

struct TableChanges {
    table: Arc<MirroredTable>,
    /// In the order of first appearance, which keeps inserted rows in the source's order.
    changes: Vec<NetChange>,
    by_key: FxHashMap<Box<[u8]>, usize>,
}

/// What happens to the row with one key. Without a key, to the rows with the same values.
#[derive(Default)]
struct NetChange {
    hash: u64,
    /// How many times the row `old` is deleted.
    deletes: u32,
    old: Range<usize>,
    /// How many times the row `new` is inserted, or else whether it is written by an update.
    inserts: u32,
    updated: bool,
    new: Range<usize>,
}

impl NetBatch {
    pub fn size(&self) -> usize {
        self.rows.len() + self.overhead
    }

    pub fn lock_count(&self) -> usize {
        self.lock_count
    }

    /// Adds a statement that is not merged with any other.
    pub fn push_in_order(&mut self, table: &MirroredTable, statement: BoundStatement) {
        self.note_table(table);
        self.overhead += statement.size();
        self.in_order.push(statement);
    }

    /// Merges a change, given as for [`Binding::statement`], into the batch. An update must keep
    /// its key. Returns `false` if the change must be applied by itself, after the batch.
    #[inline]
    pub fn merge(
        &mut self,
        table: &Arc<MirroredTable>,
        old: Option<Row>,
        new: Option<Row>,
        old_is_whole: bool,
    ) -> bool {
        let Some(row) = old.or(new) else {
            return true;
        };
        let (binding, oid) = (&table.binding, table.binding.table.oid);
        let index = *self.by_oid.entry(oid).or_insert(self.tables.len());
        if index == self.tables.len() {
            self.note_table(table);
            self.tables.push(TableChanges {
                table: table.clone(),
                changes: Vec::new(),
                by_key: FxHashMap::default(),
            });
        } else if !Arc::ptr_eq(&self.tables[index].table, table) {
            return false;
        }
        let TableChanges {
            changes, by_key, ..
        } = &mut self.tables[index];
        let (keyed, width) = (!binding.key.is_empty(), binding.table.columns.len());
        self.scratch.clear();
        let mut key = RowWriter::new(&mut self.scratch, 0);
        match keyed {
            true => values_at(row, &binding.key).for_each(|value| key.push(value)),
            false => row.values().for_each(|value| key.push(value)),
        }
        let index = by_key.get(&*self.scratch).copied().unwrap_or_else(|| {
            by_key.insert(self.scratch[..].into(), changes.len());
            changes.push(NetChange {
                hash: hash((oid, &self.scratch)),
                ..NetChange::default()
            });
            self.overhead += ROW_OVERHEAD + self.scratch.len();
            changes.len() - 1
        });
        let (net, rows) = (&mut changes[index], &mut self.rows);
        let has_new = net.inserts > 0 || net.updated;
        // Under a deferrable key, two rows may have the same key for a while.
        if let Some(old) = old.filter(|_| old_is_whole && keyed && has_new)
            && !may_be_equal(old, load(&rows[net.new.clone()], width))
        {
            return false;
        }
        match (old, new) {
            (None, _) if keyed && has_new => return false,
            (None, _) => (net.inserts, net.new) = (net.inserts + 1, store(rows, row)),
            (Some(_), None) if net.inserts > 0 => net.inserts -= 1,
            (Some(_), _) if keyed && net.deletes > 0 && !has_new => {
                return table.filtered && new.is_none();
            }
            (Some(old), None) => {
                (net.deletes, net.updated, net.old) = (net.deletes + 1, false, store(rows, old));
            }
            (Some(_), Some(mut new)) => {
                if has_new && new.values().any(|it| it == Value::Unchanged) {
                    let before = load(&rows[net.new.clone()], width);
                    new = Row::write(new.filled_from(before), &mut self.scratch);
                }
                (net.updated, net.new) = (net.inserts == 0, store(rows, new));
            }
        }
        true
    }

    /// `in_flight` tells whether a transaction that has not committed touches a row with a hash.
    pub fn into_statements(
        self,
        in_flight: impl Fn(u64) -> bool,
    ) -> Result<BatchStatements, ApplyError> {
        let mut out = BatchStatements {
            lock_count: self.lock_count,
            ..BatchStatements::default()
        };
        for TableChanges { table, changes, .. } in &self.tables {
            let binding = &table.binding;
            let keyed = !binding.key.is_empty();
            // Only the target knows which rows without a key are equal, so a delete among
            // them waits for everything before it, and everything after it waits too.
            let table_hash = hash(binding.table.oid);
            let keyless_delete = !keyed && changes.iter().any(|net| net.deletes > 0);
            let all_dependent = keyless_delete || in_flight(table_hash);
            out.row_hashes.extend(keyless_delete.then_some(table_hash));
            let mut builders = FxHashMap::<(bool, StatementKind), StatementBuilder>::default();
            let row = |at: &Range<usize>| load(&self.rows[at.clone()], binding.table.columns.len());
            let inserts = changes.iter().filter(|it| it.inserts > 0).count();
            let copy = binding.copy.as_ref().filter(|_| inserts >= FEWEST_COPIED);
            // As for `builders`, the independent rows come first.
            let mut copies = copy.map(|it| [it.builder(), it.builder()]);
            for net in changes {
                let dependent = all_dependent || keyed && in_flight(net.hash);
                out.row_hashes.extend(keyed.then_some(net.hash));
                let mut push = |kind, old, new| {
                    let builder = builders.entry((dependent, kind));
                    let builder = builder.or_insert_with_key(|it| binding.builder(it.1.clone()));
                    builder.push(old, new)
                };
                for _ in 0..net.deletes {
                    push(StatementKind::Delete, Some(row(&net.old)), None)?;
                }
                if net.updated {
                    let new = row(&net.new);
                    push(binding.update_kind(new, false), Some(new), Some(new))?;
                }
                for _ in 0..net.inserts {
                    match &mut copies {
                        Some(copies) => copies[usize::from(dependent)].push(row(&net.new))?,
                        None => push(StatementKind::Insert, None, Some(row(&net.new)))?,
                    }
                }
            }
            let mut builders = Vec::from_iter(builders);
            builders.sort_by(|a, b| a.0.cmp(&b.0));
            for ((dependent, kind), builder) in builders {
                let statement =
                    table.allow_missing_row(builder.finish(), kind == StatementKind::Delete);
                match dependent {
                    true => out.dependent.push(statement),
                    false => out.independent.push(statement),
                }
            }
            if let Some([independent, dependent]) = copies {
                out.independent.extend(independent.finish());
                out.dependent.extend(dependent.finish());
            }
        }
        out.dependent.extend(self.in_order);
        out.dependent.extend(self.type_check.finish());
        Ok(out)
    }

    fn note_table(&mut self, MirroredTable { binding, .. }: &MirroredTable) {
        if self.locked.insert(binding.table.oid) {
            self.lock_count += binding.target.locks;
            self.type_check.add(binding);
        }
    }
}

impl BatchStatements {
    pub fn into_all(mut self) -> Vec<BoundStatement> {
        self.independent.append(&mut self.dependent);
        self.independent
    }
}

impl MirroredTable {
    /// Under a filter, lets a delete find no row.
    pub fn allow_missing_row(
        &self,
        mut statement: BoundStatement,
        is_delete: bool,
    ) -> BoundStatement {
        (statement.expected_rows).take_if(|_| self.filtered && is_delete);
        statement
    }
}

/// Appends a row, and returns where it is.
fn store(rows: &mut Vec<u8>, row: Row) -> Range<usize> {
    let start = rows.len();
    rows.extend_from_slice(row.as_bytes());
    start..rows.len()
}

/// Reads back a row of `width` values that this process wrote.
pub fn load(bytes: &[u8], width: usize) -> Row<'_> {
    Row::parse(bytes, width)
        .expect("the row was stored whole")
        .0
}

fn may_be_equal(one: Row, other: Row) -> bool {
    (one.values().zip(other.values()))
        .all(|(a, b)| a == b || a == Value::Unchanged || b == Value::Unchanged)
}

/// A collision only makes one row wait for the other.
fn hash(of: impl Hash) -> u64 {
    FxBuildHasher.hash_one(of)
}
