//! One copy of each tuple for the whole process. A row is in both the pages and the versions, and
//! most are the same in every database of every source.

use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use rustc_hash::FxHashSet;

/// A pool smaller than this is not worth sweeping.
const SMALL: usize = 1 << 14;

static POOL: LazyLock<Mutex<Pool>> = LazyLock::new(Mutex::default);

#[derive(Default)]
struct Pool {
    tuples: FxHashSet<Arc<[u8]>>,
    /// How many were in use at the last sweep. The next comes at twice that.
    in_use: usize,
}

pub fn share(bytes: &[u8]) -> Arc<[u8]> {
    // No panic can leave the set half changed.
    let mut pool = POOL.lock().unwrap_or_else(PoisonError::into_inner);
    pool.share(bytes)
}

impl Pool {
    fn share(&mut self, bytes: &[u8]) -> Arc<[u8]> {
        if let Some(known) = self.tuples.get(bytes) {
            return known.clone();
        }
        if self.tuples.len() >= SMALL.max(2 * self.in_use) {
            self.tuples.retain(|tuple| Arc::strong_count(tuple) > 1);
            self.in_use = self.tuples.len();
        }
        let tuple = Arc::<[u8]>::from(bytes);
        self.tuples.insert(tuple.clone());
        tuple
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_in_use_is_shared_and_the_rest_does_not_pile_up() {
        let mut pool = Pool::default();
        let kept = pool.share(b"pg_class");
        (0..10 * SMALL).for_each(|n| drop(pool.share(&n.to_le_bytes())));
        assert!(Arc::ptr_eq(&kept, &pool.share(b"pg_class")));
        assert!(pool.tuples.len() <= SMALL);
    }
}
