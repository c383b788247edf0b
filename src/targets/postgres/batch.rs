//! The net effect of many changes, as a few statements for each table.
//!
//! A reader sees only the end of a transaction at the target, so a row that was updated a hundred
//! times in it is written once. What is left of the order is: deletes, updates, inserts.

use std::hash::{BuildHasher, Hash};
use std::ops::Range;
use std::rc::Rc;

use rustc_hash::{FxBuildHasher, FxHashMap};

use super::pipeline::Work;
use crate::apply::{Binding, Rows, Shape, Statement, pick};
use crate::change::{Row, RowWriter, Value};
use crate::targets::Halt;
use crate::wal::Oid;

/// What a row costs beside its values: its entry, and its place in the index.
const OVERHEAD: usize = 96;

#[derive(Default)]
pub struct Batch {
    tables: Vec<Changes>,
    by_oid: FxHashMap<Oid, usize>,
    rows: Vec<u8>,
    /// For the tables that must see each change.
    in_order: Vec<Statement>,
    overhead: usize,
    key: Vec<u8>,
}

struct Changes {
    binding: Rc<Binding>,
    /// A row that is to be deleted may not be there.
    lenient: bool,
    /// In the order of first appearance, which keeps inserted rows in the source's order.
    nets: Vec<Net>,
    by_key: FxHashMap<Box<[u8]>, usize>,
}

/// What becomes of the rows with one key. Without a key, of the rows with the same values.
#[derive(Default)]
struct Net {
    token: u64,
    deletes: u32,
    old: Range<usize>,
    inserts: u32,
    updated: bool,
    new: Range<usize>,
}

impl Batch {
    pub fn size(&self) -> usize {
        self.rows.len() + self.overhead
    }

    pub fn push(&mut self, statement: Statement) {
        self.overhead += statement.size();
        self.in_order.push(statement);
    }

    /// Takes a change, as [`Binding::statement`] does. An update must leave a key as it is.
    /// `whole` tells that `old` has all its values. Gives `false` if the change cannot be
    /// combined with what is here, and must be made by itself after that.
    #[inline]
    pub fn add(
        &mut self,
        (binding, lenient): (&Rc<Binding>, bool),
        old: Option<Row>,
        new: Option<Row>,
        whole: bool,
    ) -> bool {
        let Some(found_by) = old.or(new) else {
            return true;
        };
        let oid = binding.table.oid;
        let index = *self.by_oid.entry(oid).or_insert(self.tables.len());
        if index == self.tables.len() {
            self.tables.push(Changes {
                binding: binding.clone(),
                lenient,
                nets: Vec::new(),
                by_key: FxHashMap::default(),
            });
        }
        let changes = &mut self.tables[index];
        if !Rc::ptr_eq(&changes.binding, binding) {
            return false;
        }
        let (keyed, width) = (!binding.key.is_empty(), binding.table.columns.len());
        self.key.clear();
        let mut key = RowWriter::new(&mut self.key, 0);
        match keyed {
            true => pick(found_by, &binding.key).for_each(|value| key.push(value)),
            false => found_by.values().for_each(|value| key.push(value)),
        }
        let index = changes.by_key.get(&*self.key).copied().unwrap_or_else(|| {
            let token = token((oid, &self.key));
            changes
                .by_key
                .insert(self.key[..].into(), changes.nets.len());
            changes.nets.push(Net {
                token,
                ..Net::default()
            });
            self.overhead += OVERHEAD + self.key.len();
            changes.nets.len() - 1
        });
        let (net, rows) = (&mut changes.nets[index], &mut self.rows);
        let pending = net.inserts > 0 || net.updated;
        // Under a deferred key, two rows may have the same for a while.
        if let Some(old) = old.filter(|_| whole && keyed && pending)
            && !agree(old, stored(rows, &net.new, width))
        {
            return false;
        }
        match (old, new) {
            (None, _) if keyed && pending => return false,
            (None, _) => (net.inserts, net.new) = (net.inserts + 1, store(rows, found_by)),
            (Some(_), None) if net.inserts > 0 => net.inserts -= 1,
            (Some(_), _) if keyed && net.deletes > 0 && !pending => {
                return lenient && new.is_none();
            }
            (Some(old), None) => {
                (net.deletes, net.updated, net.old) = (net.deletes + 1, false, store(rows, old));
            }
            (Some(_), Some(new)) => {
                net.new = match pending && new.values().any(|it| it == Value::Unchanged) {
                    true => {
                        let merged = fill(new, stored(rows, &net.new, width), width);
                        rows.extend_from_slice(&merged);
                        rows.len() - merged.len()..rows.len()
                    }
                    false => store(rows, new),
                };
                net.updated = net.inserts == 0;
            }
        }
        true
    }

    /// `in_flight` tells of a token whether a transaction that has not committed has it.
    pub fn drain(&mut self, in_flight: impl Fn(u64) -> bool) -> Result<Work, Halt> {
        let Self {
            tables,
            rows,
            in_order,
            ..
        } = std::mem::take(self);
        let mut work = Work::default();
        for changes in &tables {
            let (binding, width) = (&*changes.binding, changes.binding.table.columns.len());
            let keyed = !binding.key.is_empty();
            // Rows without a key are told apart by the target's idea of equal, so a delete among
            // them waits for everything before it, and everything after it waits too.
            let thinning = token(binding.table.oid);
            let deletes = !keyed && changes.nets.iter().any(|net| net.deletes > 0);
            let all_late = deletes || in_flight(thinning);
            work.tokens.extend(deletes.then_some(thinning));
            let mut parts = [(); 2].map(|()| Statements::new(binding));
            for net in &changes.nets {
                let part = &mut parts[usize::from(all_late || keyed && in_flight(net.token))];
                work.tokens.extend(keyed.then_some(net.token));
                let row = |range| Some(stored(&rows, range, width));
                for _ in 0..net.deletes {
                    part.of(Shape::Delete).push(row(&net.old), None)?;
                }
                if net.updated {
                    let new = stored(&rows, &net.new, width);
                    part.of(binding.update(new, false))
                        .push(Some(new), Some(new))?;
                }
                for _ in 0..net.inserts {
                    part.of(Shape::Insert).push(None, row(&net.new))?;
                }
            }
            let [early, late] = parts;
            early.finish(changes.lenient, &mut work.early);
            late.finish(changes.lenient, &mut work.late);
        }
        work.late.extend(in_order);
        Ok(work)
    }
}

/// One statement for each shape.
struct Statements<'a>(&'a Binding, FxHashMap<Shape, Rows<'a>>);

impl<'a> Statements<'a> {
    fn new(binding: &'a Binding) -> Self {
        Self(binding, FxHashMap::default())
    }

    fn of(&mut self, shape: Shape) -> &mut Rows<'a> {
        (self.1.entry(shape)).or_insert_with_key(|shape| self.0.rows(shape.clone()))
    }

    fn finish(self, lenient: bool, out: &mut Vec<Statement>) {
        let mut all: Vec<_> = self.1.into_iter().collect();
        all.sort_by_key(|(shape, _)| (*shape != Shape::Delete, *shape == Shape::Insert));
        for (shape, rows) in all {
            let mut statement = rows.finish();
            statement
                .rows
                .take_if(|_| lenient && shape == Shape::Delete);
            out.push(statement);
        }
    }
}

/// The bytes of `row`, with the values that it left unchanged taken from `before`.
pub fn fill(row: Row, before: Row, width: usize) -> Vec<u8> {
    let mut bytes = Vec::new();
    let mut writer = RowWriter::new(&mut bytes, width);
    for (value, before) in row.values().zip(before.values()) {
        writer.push(if value == Value::Unchanged {
            before
        } else {
            value
        });
    }
    bytes
}

/// The row must hold no opaque value.
pub fn store(rows: &mut Vec<u8>, row: Row) -> Range<usize> {
    let start = rows.len();
    assert!(!row.has_opaque(), "opaque values were refused");
    rows.extend_from_slice(row.tuple_data());
    start..rows.len()
}

pub fn stored<'a>(rows: &'a [u8], range: &Range<usize>, width: usize) -> Row<'a> {
    let row = Row::parse(&rows[range.clone()], width);
    row.expect("the row was stored whole").0
}

fn agree(one: Row, other: Row) -> bool {
    (one.values().zip(other.values()))
        .all(|(a, b)| a == b || a == Value::Unchanged || b == Value::Unchanged)
}

/// Two rows with the same token only make one wait for the other.
fn token(of: impl Hash) -> u64 {
    FxBuildHasher.hash_one(of)
}
