//! What an undo must know of large objects. The history has what was written to them, and not what they held.

use std::collections::{BTreeSet, HashMap};

use super::family::Cell;
use crate::change::LargeObjectEvent;
use crate::wal::{Oid, Xid};

#[derive(Default)]
pub struct LargeObjects {
    /// Those that the undone transactions have made. They stay, since no key tells what refers to them.
    pub created: BTreeSet<Oid>,
    /// Those that later work has unlinked.
    unlinked: HashMap<Oid, Xid>,
    /// The last later transaction that has changed some without the history telling which.
    unknown_writer: Option<Xid>,
}

impl LargeObjects {
    /// Takes a change that is to be undone. An error says what the history lacks.
    pub fn undo(&mut self, event: &LargeObjectEvent) -> Result<(), String> {
        let oid = event.oid()?;
        match event {
            LargeObjectEvent::Create { .. } => _ = self.created.insert(oid),
            _ if !self.created.contains(&oid) => {
                return Err(format!(
                    "the history lacks what large object {oid} held before it"
                ));
            }
            LargeObjectEvent::Unlink { .. } => _ = self.created.remove(&oid),
            _ => {}
        }
        Ok(())
    }

    /// Takes a change of another transaction, which is to stay.
    pub fn keep(&mut self, xid: Xid, event: &LargeObjectEvent) {
        match (event, event.oid()) {
            (_, Err(_)) => self.unknown_writer = Some(xid),
            (LargeObjectEvent::Unlink { .. }, Ok(oid)) => {
                self.created.remove(&oid);
                self.unlinked.insert(oid, xid);
            }
            _ => {}
        }
    }

    /// Describes why the object to which a restored value of type `oid` refers may be gone.
    pub fn doubt(&self, value: &Cell) -> Option<String> {
        let Cell::Text(text) = value else {
            return None;
        };
        let oid = Oid(str::from_utf8(text).ok()?.parse().ok()?);
        let unlinked = |xid| format!("large object {oid}, which transaction {xid} has unlinked");
        let unknown = |xid| {
            format!(
                "large object {oid}, which may be gone, since transaction {xid} has changed some that the history does not name"
            )
        };
        (self.unlinked.get(&oid).map(unlinked)).or_else(|| self.unknown_writer.map(unknown))
    }
}
