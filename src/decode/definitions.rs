//! The definitions that a transaction's events refer to.

use std::cmp::Ordering;
use std::rc::Rc;

use crate::store::entry::{Definition, DefinitionId};

/// They are in the order of their ids. Most transactions have a few, and those with very many
/// note_record them nearly in that order, since an id is given when a table is first met.
#[derive(Default)]
pub struct Definitions {
    pub(super) by_id: Vec<Rc<Definition>>,
}

impl Definitions {
    #[inline]
    pub fn add(&mut self, definition: &Rc<Definition>) {
        if let Err(index) = self.find(definition.id) {
            self.by_id.insert(index, definition.clone());
        }
    }

    pub fn is_empty(&self) -> bool {
        self.by_id.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Rc<Definition>> {
        self.by_id.iter()
    }

    /// Keeps room for a few.
    #[inline]
    pub fn clear(&mut self) {
        self.by_id.clear();
        self.by_id.shrink_to(64);
    }

    #[inline]
    fn find(&self, id: DefinitionId) -> Result<usize, usize> {
        match self.by_id.last().map(|last| last.id.cmp(&id)) {
            Some(Ordering::Equal) => Ok(self.by_id.len() - 1),
            Some(Ordering::Greater) => self.by_id.binary_search_by_key(&id, |it| it.id),
            Some(Ordering::Less) | None => Err(self.by_id.len()),
        }
    }
}
