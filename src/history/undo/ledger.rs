//! The rows of one family of tables that the undone transactions touched.

use std::collections::{BTreeSet, HashMap};

use super::family::{Cell, Cells, Family, Slot, filled, may_be_equal};
use crate::datum::Name;
use crate::wal::{Oid, Xid};

/// A table, and the values that tell a row of it from others.
type Address = (Oid, Cells);

pub struct Ledger {
    pub family: Family,
    pub rows: Vec<UndoneRow>,
    /// The values that rows were to get back and cannot, since later work has given their keys to others.
    pub forfeited: Vec<Version>,
    /// The rows that are there, by their present addresses.
    present: HashMap<Address, Vec<usize>>,
    /// The rows that are to get a key which they do not have now, by that.
    returning: HashMap<Address, Vec<usize>>,
}

pub struct UndoneRow {
    /// The partition that it is in or was last in, and the one that it is to be in.
    pub table: Oid,
    home: Oid,
    /// Its values, or its last ones if it is not there.
    pub values: Cells,
    pub is_there: bool,
    /// `None` if it is not to be there. A cell that is not known is to stay as it is.
    pub wanted: Option<Cells>,
    /// The last other transaction that has touched it, and what that means for it.
    pub later: Option<(Xid, LaterWork)>,
}

pub enum LaterWork {
    /// These slots keep the values that it gave them.
    Updated(BTreeSet<usize>),
    /// It updated a row that was inserted by mistake, which therefore stays.
    Adopted,
    Deleted,
    /// It gave another row the key that this one was to have.
    TookKey,
}

/// A row before or after a change.
pub struct Version {
    pub table: Oid,
    pub cells: Cells,
}

/// The history lacks the old value of this slot.
pub struct MissingValue(pub usize);

impl UndoneRow {
    /// Returns the slots that the script must write.
    pub fn differences(&self) -> impl Iterator<Item = (usize, &Cell)> {
        let wanted = self.wanted.iter().flatten().enumerate();
        wanted.filter(|&(slot, it)| it.is_known() && (!self.is_there || *it != self.values[slot]))
    }
}

impl Ledger {
    pub fn new(family: Family) -> Self {
        Self {
            family,
            rows: Vec::new(),
            forfeited: Vec::new(),
            present: HashMap::new(),
            returning: HashMap::new(),
        }
    }

    /// Takes a change that is to be undone.
    pub fn undo(&mut self, old: Option<Version>, new: Option<Version>) -> Result<(), MissingValue> {
        let Some(old) = old else {
            new.into_iter().for_each(|it| self.undo_insert(it));
            return Ok(());
        };
        let id = self.find(&old).unwrap_or_else(|| {
            let unchanged = vec![Cell::Unknown; old.cells.len()];
            self.add(old.table, old.cells.clone(), Some(unchanged))
        });
        self.unlist(id);
        let (row, identifying) = (&mut self.rows[id], self.family.identifying(old.table));
        let before = filled(old.cells, &row.values);
        for (slot, _) in self.family.named() {
            let after = new.as_ref().map(|it| &it.cells[slot]);
            let is_changed = after.is_none_or(|it| it.is_known() && *it != before[slot]);
            let wanted = row.wanted.as_mut().map(|it| &mut it[slot]);
            let wanted = wanted.filter(|it| is_changed && !it.is_known());
            if !before[slot].is_known() && (wanted.is_some() || identifying.contains(&slot)) {
                return Err(MissingValue(slot));
            }
            wanted
                .into_iter()
                .for_each(|it| it.clone_from(&before[slot]));
        }
        (row.is_there, row.table, row.values) = match new {
            Some(new) => (true, new.table, filled(new.cells, &before)),
            None => (false, old.table, before),
        };
        self.list(id);
        Ok(())
    }

    /// Takes a change of another transaction, which is to stay.
    pub fn keep(&mut self, xid: Xid, old: Option<Version>, new: Option<Version>) {
        let Some(id) = old.as_ref().and_then(|it| self.find(it)) else {
            if let Some(Version { table, cells }) = new {
                let cells = filled(cells, old.as_ref().map_or(&[], |it| &it.cells));
                self.occupy(xid, self.address(table, &cells));
            }
            return;
        };
        self.unlist(id);
        let row = &mut self.rows[id];
        let Some(new) = new else {
            (row.is_there, row.wanted, row.later) = (false, None, Some((xid, LaterWork::Deleted)));
            return;
        };
        let before = filled(
            std::mem::take(&mut row.values),
            old.as_ref().map_or(&[], |it| &it.cells),
        );
        let mut work = match (&row.wanted, row.later.take()) {
            (None, _) => LaterWork::Adopted,
            (_, earlier) => earlier.map_or(LaterWork::Updated(BTreeSet::new()), |it| it.1),
        };
        let wanted = row
            .wanted
            .get_or_insert_with(|| vec![Cell::Unknown; before.len()]);
        for (slot, after) in new.cells.iter().enumerate() {
            if after.is_known() && *after != before[slot] {
                let lost = std::mem::take(&mut wanted[slot]);
                if let (LaterWork::Updated(kept), true) =
                    (&mut work, lost.is_known() && lost != before[slot])
                {
                    kept.insert(slot);
                }
            }
        }
        if new.table != row.table {
            row.home = new.table;
        }
        (row.table, row.values, row.later) =
            (new.table, filled(new.cells, &before), Some((xid, work)));
        self.list(id);
        if self.destination(id).is_none() {
            self.occupy(xid, self.address(new.table, &self.rows[id].values));
        }
    }

    /// Takes a `TRUNCATE` of another transaction, which would have removed the undone rows as well.
    pub fn truncate(&mut self, xid: Xid, table: Oid) {
        for id in 0..self.rows.len() {
            let row = &self.rows[id];
            if table == if row.is_there { row.table } else { row.home }
                && (row.is_there || row.wanted.is_some())
            {
                self.unlist(id);
                let row = &mut self.rows[id];
                (row.is_there, row.wanted, row.later) =
                    (false, None, Some((xid, LaterWork::Deleted)));
            }
        }
    }

    /// Follows a column that `table` has gained. Each partition has an event of its own.
    pub fn add_column(&mut self, table: Oid, name: &Name, existing: Cell) {
        let slot = self.family.slot(name).unwrap_or_else(|| {
            self.family.slots.push(Slot {
                name: Some(name.clone()),
                ..Slot::default()
            });
            self.family.slots.len() - 1
        });
        self.rewrite(|row| {
            row.values
                .resize(row.values.len().max(slot + 1), Cell::Unknown);
            row.wanted
                .iter_mut()
                .for_each(|it| it.resize(row.values.len(), Cell::Unknown));
            if row.table == table {
                row.values[slot] = existing.clone();
                (row.wanted.iter_mut().filter(|_| !row.is_there))
                    .for_each(|it| it[slot] = existing.clone());
            }
        });
    }

    pub fn drop_column(&mut self, slot: usize) {
        self.family.slots[slot].name = None;
        self.rewrite(|row| {
            row.values[slot] = Cell::Unknown;
            row.wanted
                .iter_mut()
                .for_each(|it| it[slot] = Cell::Unknown);
        });
    }

    fn rewrite(&mut self, change: impl FnMut(&mut UndoneRow)) {
        self.rows.iter_mut().for_each(change);
        self.present.clear();
        self.returning.clear();
        (0..self.rows.len()).for_each(|id| self.list(id));
    }

    /// A row that was deleted and inserted again is taken for the same, as later work takes it.
    fn undo_insert(&mut self, Version { table, cells }: Version) {
        let deleted = self
            .returning
            .get(&self.address(table, &cells))
            .into_iter()
            .flatten();
        match deleted.copied().find(|&id| !self.rows[id].is_there) {
            Some(id) => {
                self.unlist(id);
                let row = &mut self.rows[id];
                (row.is_there, row.table, row.values) = (true, table, cells);
                self.list(id);
            }
            None => _ = self.add(table, cells, None),
        }
    }

    fn add(&mut self, table: Oid, values: Cells, wanted: Option<Cells>) -> usize {
        let (home, is_there, later) = (table, true, None);
        self.rows.push(UndoneRow {
            table,
            home,
            values,
            is_there,
            wanted,
            later,
        });
        self.list(self.rows.len() - 1);
        self.rows.len() - 1
    }

    /// Notes that a row stays at this address, so that no other can return there.
    fn occupy(&mut self, xid: Xid, address: Address) {
        let mut taken = vec![address];
        while let Some(address) = taken.pop() {
            for id in self.returning.remove(&address).unwrap_or_default() {
                let row = &mut self.rows[id];
                let mut cells = vec![Cell::Unknown; row.values.len()];
                let key = self.family.tables[&address.0].key.iter();
                key.zip(&address.1)
                    .for_each(|(&slot, it)| cells[slot] = it.clone());
                if let Some(wanted) = row.wanted.as_ref().filter(|_| !row.is_there) {
                    cells = filled(cells, wanted);
                }
                self.forfeited.push(Version {
                    table: address.0,
                    cells,
                });
                (row.home, row.later) = (row.table, Some((xid, LaterWork::TookKey)));
                match (row.is_there, &mut row.wanted) {
                    // In another partition, the columns that would take it back are not known apart.
                    (true, Some(wanted)) if row.table != address.0 => wanted.fill(Cell::Unknown),
                    (true, Some(wanted)) => (self.family.tables[&row.table].key.iter())
                        .for_each(|&it| wanted[it] = Cell::Unknown),
                    _ => row.wanted = None,
                }
                let row = &self.rows[id];
                taken.extend(row.is_there.then(|| self.address(row.table, &row.values)));
            }
        }
    }

    fn find(&self, old: &Version) -> Option<usize> {
        let (member, address) = (
            &self.family.tables[&old.table],
            self.address(old.table, &old.cells),
        );
        let is_it = |&id: &usize| {
            let row = &self.rows[id];
            row.is_there && row.table == old.table && may_be_equal(&row.values, &old.cells)
        };
        if !address.1.iter().all(Cell::is_known) {
            return (0..self.rows.len()).find(is_it);
        }
        let mut candidates = self.present.get(&address)?.iter().rev().copied();
        candidates.find(|id| !member.deferrable || is_it(id))
    }

    fn address(&self, table: Oid, cells: &[Cell]) -> Address {
        let slots = self.family.identifying(table).into_iter();
        (table, slots.map(|it| cells[it].clone()).collect())
    }

    /// Returns the key that the row is to get, unless it has that, or its table has none.
    fn destination(&self, id: usize) -> Option<Address> {
        let row = &self.rows[id];
        let key = Some(&self.family.tables[&row.home].key).filter(|it| !it.is_empty())?;
        let wanted = row.wanted.as_ref()?;
        let cell = |&slot: &usize| {
            if wanted[slot].is_known() {
                &wanted[slot]
            } else {
                &row.values[slot]
            }
        };
        let address = (row.home, key.iter().map(cell).cloned().collect());
        (!row.is_there || address != self.address(row.table, &row.values)).then_some(address)
    }

    fn list(&mut self, id: usize) {
        let row = &self.rows[id];
        if row.is_there {
            let address = self.address(row.table, &row.values);
            self.present.entry(address).or_default().push(id);
        }
        if let Some(address) = self.destination(id) {
            self.returning.entry(address).or_default().push(id);
        }
    }

    fn unlist(&mut self, id: usize) {
        let row = &self.rows[id];
        let (present, destination) = (
            Some(self.address(row.table, &row.values)),
            self.destination(id),
        );
        for (lists, address) in [
            (&mut self.present, present),
            (&mut self.returning, destination),
        ] {
            if let Some(address) = address
                && let Some(ids) = lists.get_mut(&address)
                && let Some(index) = ids.iter().rposition(|&it| it == id)
            {
                ids.remove(index);
                if ids.is_empty() {
                    lists.remove(&address);
                }
            }
        }
    }
}
