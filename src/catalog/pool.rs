//! One copy of each tuple, file and index for the whole process. A row is in both the pages and the
//! versions, and most are the same in every database of every source.

use std::hash::{BuildHasher, Hash};
use std::sync::{Arc, LazyLock, Weak};

use parking_lot::Mutex;
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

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
    POOL.lock().share(bytes)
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

/// Large values by their hashes. It keeps none alive, so a sole owner changes its own with no copy.
pub struct WeakPool<T>(LazyLock<Mutex<FxHashMap<u64, Weak<T>>>>);

impl<T: Hash + Eq> WeakPool<T> {
    pub const fn new() -> Self {
        Self(LazyLock::new(Mutex::default))
    }

    /// Replaces `value` by an equal one that is in use, if there is one.
    pub fn share(&self, value: &mut Arc<T>) {
        let hash = FxBuildHasher.hash_one(&**value);
        let mut known = self.0.lock();
        if known.len() == known.capacity() {
            known.retain(|_, it| it.strong_count() > 0);
        }
        match known.get(&hash).and_then(Weak::upgrade) {
            Some(equal) if equal == *value => *value = equal,
            _ => drop(known.insert(hash, Arc::downgrade(value))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_values_are_shared_until_one_changes() {
        let pool = WeakPool::new();
        let mut values = [1, 2, 1].map(Arc::new);
        values.iter_mut().for_each(|it| pool.share(it));
        assert!(Arc::ptr_eq(&values[0], &values[2]));
        *Arc::make_mut(&mut values[0]) = 3;
        assert_eq!(values.map(|it| *it), [3, 2, 1]);
    }

    #[test]
    fn what_is_in_use_is_shared_and_the_rest_does_not_pile_up() {
        let mut pool = Pool::default();
        let kept = pool.share(b"pg_class");
        (0..10 * SMALL).for_each(|n| drop(pool.share(&n.to_le_bytes())));
        assert!(Arc::ptr_eq(&kept, &pool.share(b"pg_class")));
        assert!(pool.tuples.len() <= SMALL);
    }
}
