//! The definitions that a transaction's events refer to.

use std::cmp::Ordering;
use std::rc::Rc;

use serde::{Deserialize, Serialize};

use crate::store::entry::{Definition, DefinitionId};

/// They are in the order of their ids. Most transactions have a few, and those with very many
/// meet them nearly in that order, since an id is given when a table is first met.
#[derive(Default, Serialize, Deserialize)]
pub struct Definitions(Vec<Rc<Definition>>);

impl Definitions {
    #[inline]
    pub fn add(&mut self, definition: &Rc<Definition>) {
        if let Err(place) = self.find(definition.id) {
            self.0.insert(place, definition.clone());
        }
    }

    pub fn contains(&self, id: DefinitionId) -> bool {
        self.find(id).is_ok()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Rc<Definition>> {
        self.0.iter()
    }

    /// Keeps room for a few.
    #[inline]
    pub fn clear(&mut self) {
        self.0.clear();
        self.0.shrink_to(64);
    }

    #[inline]
    fn find(&self, id: DefinitionId) -> Result<usize, usize> {
        match self.0.last().map(|last| last.id.cmp(&id)) {
            Some(Ordering::Equal) => Ok(self.0.len() - 1),
            Some(Ordering::Greater) => self.0.binary_search_by_key(&id, |it| it.id),
            Some(Ordering::Less) | None => Err(self.0.len()),
        }
    }
}
