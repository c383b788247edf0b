//! The definitions that a transaction's events refer to.

use std::cmp::Ordering;
use std::sync::Arc;

use crate::store::entry::{Definition, DefinitionId};

/// They are in the order of their ids. Most transactions have a few, and those with very many
/// add them nearly in that order, since an id is given when a table is first met.
#[derive(Default)]
pub struct Definitions {
    pub(super) by_id: Vec<Arc<Definition>>,
    /// Those of the last transaction. Taking one from here spares two atomic operations.
    pub(super) earlier: Vec<Arc<Definition>>,
}

impl Definitions {
    #[inline]
    pub fn add(&mut self, definition: &Arc<Definition>) {
        if let Err(index) = self.find(definition.id) {
            let own = match self
                .earlier
                .iter()
                .position(|it| Arc::ptr_eq(it, definition))
            {
                Some(at) => self.earlier.swap_remove(at),
                None => definition.clone(),
            };
            self.by_id.insert(index, own);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.by_id.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arc<Definition>> {
        self.by_id.iter()
    }

    #[inline]
    pub fn clear(&mut self) {
        const FEW: usize = 16;
        std::mem::swap(&mut self.by_id, &mut self.earlier);
        self.by_id.clear();
        if self.earlier.len() > FEW {
            self.earlier = Vec::new();
        }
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
