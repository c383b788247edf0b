//! Numbering shared values by their addresses, so that a checkpoint stores each of them once.
//!
//! A large catalog has millions of tuples, and a table with an entry for each would miss the
//! processor's cache at every lookup. Tuples that are visited in turn lie close together, and so do
//! their bits in a bitmap of addresses.

use std::ptr;
use std::sync::Arc;

use rustc_hash::FxHashMap;

/// Two values lie at least this far apart, since an `Arc` puts its two counts before each.
const SPACING: usize = 2 * size_of::<usize>();
/// A region has so many words of bits, and so spans 64 KiB.
const WORDS: usize = 64;

pub struct Distinct<'a, T: ?Sized> {
    /// Each value's number is its index. They are in the order of their addresses.
    pub values: Vec<&'a T>,
    regions: FxHashMap<usize, Box<[Word; WORDS]>>,
}

#[derive(Clone, Copy, Default)]
struct Word {
    /// A bit for each address at which a value may be.
    occupied: u64,
    /// How many values lie at lower addresses.
    first_number: u32,
}

impl<'a, T: ?Sized> Distinct<'a, T> {
    pub fn of(shared: impl Iterator<Item = &'a Arc<T>>) -> Self {
        let (mut regions, mut values) = (FxHashMap::default(), Vec::new());
        let empty = || Box::new([Word::default(); WORDS]);
        shared.map(Arc::as_ref).for_each(|value| {
            let (region, word, bit) = locate(value);
            let occupied = &mut regions.entry(region).or_insert_with(empty)[word].occupied;
            if *occupied & bit == 0 {
                *occupied |= bit;
                values.push(value);
            }
        });
        let mut in_order = Vec::from_iter(&mut regions);
        in_order.sort_unstable_by_key(|it| *it.0);
        let mut count = 0;
        for word in in_order.into_iter().flat_map(|it| it.1.iter_mut()) {
            word.first_number = count;
            count += word.occupied.count_ones();
        }
        values.sort_unstable_by_key(|&it| address(it));
        Self { values, regions }
    }

    /// `value` must be among those that were given.
    pub fn number(&self, value: &T) -> u32 {
        let (region, word, bit) = locate(value);
        let word = self.regions[&region][word];
        word.first_number + (word.occupied & (bit - 1)).count_ones()
    }
}

/// Returns the key of a value's region, the index of its word there, and its bit in that.
fn locate<T: ?Sized>(value: &T) -> (usize, usize, u64) {
    let (place, bits) = (address(value) / SPACING, u64::BITS as usize);
    let word = place / bits;
    (word / WORDS, word % WORDS, 1 << (place % bits))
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
