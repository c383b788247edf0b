//! A feed's items as JSON objects, with a `begin` before each transaction.

use super::{Halt, Item, Source};
use crate::change::{Change, Outcome, Transaction};
use crate::format::Standalone;

/// What an object tells of.
#[derive(Clone, Copy)]
pub enum Line<'a> {
    Begin,
    Change(&'a Change<'a>, u64),
    Commit,
}

pub struct Lines {
    json: Standalone,
    begun: bool,
    buffer: Vec<u8>,
}

impl Lines {
    /// The room for one object that is kept after a larger one.
    const ROOM: usize = 1 << 20;

    pub fn new(source: &Source) -> Self {
        Self {
            json: Standalone::new(&source.name, source.spool.cluster().major),
            begun: false,
            buffer: Vec::new(),
        }
    }

    /// Calls `take` for each object that `item` makes.
    pub fn write(
        &mut self,
        item: Item,
        mut take: impl FnMut(&Transaction, Line, &[u8]) -> Result<(), Halt>,
    ) -> Result<(), Halt> {
        let unwritable =
            |error| Halt::stop(error, "or leave the table out, then run waltee target skip");
        let Self {
            json,
            begun,
            buffer,
        } = self;
        buffer.clear();
        buffer.shrink_to(Self::ROOM);
        match item {
            Item::Event(txn, event, ordinal) => {
                if txn.outcome != Outcome::Message && !std::mem::replace(begun, true) {
                    json.begin(txn, buffer).map_err(unwritable)?;
                    take(txn, Line::Begin, buffer)?;
                    buffer.clear();
                }
                json.event(txn, &event, ordinal, buffer)
                    .map_err(unwritable)?;
                take(txn, Line::Change(&event.change, ordinal), buffer)
            }
            Item::End(txn) if std::mem::take(begun) => {
                json.commit(txn, buffer).map_err(unwritable)?;
                take(txn, Line::Commit, buffer)
            }
            Item::End(_) => Ok(()),
        }
    }
}
