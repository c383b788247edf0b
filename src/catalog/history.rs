//! The earlier states of catalog rows, kept while some event waits to be judged as of its own LSN.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use crate::wal::Lsn;

/// A history smaller than this is not worth sweeping.
const SMALL: usize = 1024;

/// The value that each key had before each change to it.
pub struct History<K, V> {
    pub before: BTreeMap<(K, Lsn), V>,
    /// The record that is being applied, if changes are to be kept.
    pub now: Option<Lsn>,
    /// How many entries the last sweep left. The next comes at twice that.
    swept: usize,
}

impl<K, V> Default for History<K, V> {
    fn default() -> Self {
        Self {
            before: BTreeMap::new(),
            now: None,
            swept: 0,
        }
    }
}

impl<K: Copy + Ord, V> History<K, V> {
    /// Notes the value of a key that is about to change.
    #[inline]
    pub fn note(&mut self, key: K, value: impl FnOnce() -> V) {
        if let Some(now) = self.now {
            self.before.entry((key, now)).or_insert_with(value);
        }
    }

    /// Returns the keys that have changed from `lsn` on, with their values before that record.
    pub fn as_of(&self, keys: RangeInclusive<K>, lsn: Lsn) -> impl Iterator<Item = (K, &V)> {
        let (mut from, end) = (Some(*keys.start()), (*keys.end(), Lsn::MAX));
        // A key may have very many entries, so each is searched for and not scanned for.
        std::iter::from_fn(move || {
            loop {
                let key = from?;
                let (&(found, at), value) = self.before.range((key, lsn)..=end).next()?;
                if at < lsn {
                    from = Some(found);
                    continue;
                }
                let later = self.before.range((found, Lsn::MAX)..=end).next();
                from = later.map(|(&(key, _), _)| key);
                return Some((found, value));
            }
        })
    }

    /// Forgets what no LSN in `needed` can see. `is_void` tells of a key and a value that neither
    /// that value nor the present one holds anything.
    pub fn trim(&mut self, needed: &[RangeInclusive<Lsn>], is_void: impl Fn(K, &V) -> bool) {
        if !needed.is_empty() && self.before.len() < SMALL.max(2 * self.swept) {
            return;
        }
        // An entry answers for the LSNs after the key's previous entry, up to its own.
        let mut previous: Option<(K, Lsn)> = None;
        self.before.retain(|&(key, lsn), _| {
            let last = previous.replace((key, lsn)).filter(|it| it.0 == key);
            let after = last.map_or(Lsn::ZERO, |it| it.1);
            needed
                .iter()
                .any(|it| *it.start() <= lsn && after < *it.end())
        });
        // A row that came and went, as a temporary table's do, needs no entry to say it was absent.
        let mut next = None;
        let mut void = Vec::new();
        for (&(key, lsn), value) in self.before.iter().rev() {
            match next != Some(key) && is_void(key, value) {
                true => void.push((key, lsn)),
                false => next = Some(key),
            }
        }
        void.iter().for_each(|entry| _ = self.before.remove(entry));
        self.swept = self.before.len();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sweep_changes_no_answer_and_drops_what_came_and_went() {
        let mut rng = fastrand::Rng::with_seed(1);
        let (mut history, mut values) = (History::default(), [None; 50]);
        let mut snapshots = Vec::new();
        for lsn in 1..3000 {
            snapshots.push(values);
            let key = rng.usize(..values.len());
            history.now = Some(Lsn(lsn));
            history.note(key, || values[key]);
            values[key] = rng.bool().then_some(lsn);
        }
        let needed = [Lsn(5)..=Lsn(9), Lsn(2000)..=Lsn(2030)];
        history.trim(&needed, |key, value| {
            value.is_none() && values[key].is_none()
        });
        assert!(history.before.len() < 150, "{}", history.before.len());
        for lsn in (5..=9).chain(2000..=2030) {
            let mut seen = values;
            (history.as_of(0..=49, Lsn(lsn))).for_each(|(key, value)| seen[key] = *value);
            assert_eq!(seen, snapshots[lsn as usize - 1], "at {lsn}");
        }
    }
}
