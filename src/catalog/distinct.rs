//! Numbering shared values by their addresses, so that a checkpoint stores each of them once.
//!
//! A large catalog has millions of tuples, and a table with an entry for each would miss the
//! processor's cache at every lookup. A bitmap of their addresses is far smaller.

use std::ptr;
use std::sync::Arc;

use rustc_hash::FxHashMap;

/// Two values lie at least this far apart, since an `Arc` puts its two counts before each.
const SPACING: usize = 2 * size_of::<usize>();

pub struct Distinct<'a, T: ?Sized> {
    /// Each value's number is its index. They are in the order of their addresses.
    pub values: Vec<&'a T>,
    regions: FxHashMap<usize, Region>,
}

/// A stretch of addresses, with a bit for each at which a value may be.
#[derive(Default)]
struct Region {
    occupied: u128,
    /// How many values the regions before it have.
    first_number: u32,
}

impl<'a, T: ?Sized> Distinct<'a, T> {
    pub fn of(shared: impl Iterator<Item = &'a Arc<T>>) -> Self {
        let (mut regions, mut values) = (FxHashMap::<_, Region>::default(), Vec::new());
        shared.map(Arc::as_ref).for_each(|value| {
            let (region, bit) = locate(value);
            let occupied = &mut regions.entry(region).or_default().occupied;
            if *occupied & bit == 0 {
                *occupied |= bit;
                values.push(value);
            }
        });
        let mut in_order = Vec::from_iter(&mut regions);
        in_order.sort_unstable_by_key(|it| *it.0);
        let mut count = 0;
        for (_, region) in in_order {
            region.first_number = count;
            count += region.occupied.count_ones();
        }
        values.sort_unstable_by_key(|&it| address(it));
        Self { values, regions }
    }

    /// `value` must be among those that were given.
    pub fn number(&self, value: &T) -> u32 {
        let (region, bit) = locate(value);
        let region = &self.regions[&region];
        region.first_number + (region.occupied & (bit - 1)).count_ones()
    }
}

/// Returns the key of a value's region, and its bit there.
fn locate<T: ?Sized>(value: &T) -> (usize, u128) {
    let (place, bits) = (address(value) / SPACING, u128::BITS as usize);
    (place / bits, 1 << (place % bits))
}

fn address<T: ?Sized>(value: &T) -> usize {
    ptr::from_ref(value).addr()
}

#[test]
fn each_allocation_has_one_number_whatever_it_holds() {
    let mut rng = fastrand::Rng::with_seed(1);
    let all = Vec::from_iter((0..5000).map(|_| Arc::<[u8]>::from(vec![0; rng.usize(..300)])));
    let distinct = Distinct::of(all.iter().rev().chain(&all[1000..2000]));
    assert_eq!(distinct.values.len(), all.len());
    for value in &all {
        let numbered = distinct.values[distinct.number(value) as usize];
        assert!(ptr::eq(numbered, &**value));
    }
}
