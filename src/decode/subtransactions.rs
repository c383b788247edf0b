//! Which top-level transaction each open subtransaction belongs to.

use std::collections::BTreeMap;

use crate::wal::Xid;

/// The WAL does not say when a savepoint is released, so each is kept until its transaction ends.
/// A loop of savepoints takes consecutive xids, and they are kept as one run.
#[derive(Default)]
pub struct Subtransactions {
    /// The last xid and the top-level transaction of each run, by its first xid.
    pub(super) runs: BTreeMap<u32, (u32, Xid)>,
}

impl Subtransactions {
    #[inline]
    pub fn top_of(&self, xid: Xid) -> Option<Xid> {
        if self.runs.is_empty() {
            return None;
        }
        let (_, &(last, top)) = self.runs.range(..=xid.0).next_back()?;
        (xid.0 <= last).then_some(top)
    }

    /// Adds a subtransaction. If it starts a run, that is returned for [`Self::remove`].
    pub fn add(&mut self, xid: Xid, top: Xid) -> Option<Xid> {
        match self.runs.range_mut(..=xid.0).next_back() {
            Some((_, (last, owner))) if *owner == top && xid.0 <= last.saturating_add(1) => {
                *last = xid.0.max(*last);
                None
            }
            _ => {
                self.runs.insert(xid.0, (xid.0, top));
                Some(xid)
            }
        }
    }

    pub fn remove(&mut self, run: Xid) {
        self.runs.remove(&run.0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn consecutive_xids_of_one_transaction_share_a_run() {
        let mut all = Subtransactions::default();
        let (ours, theirs) = (Xid(u32::MAX - 9), Xid(u32::MAX - 8));
        let runs: Vec<_> = [
            (u32::MAX - 1, ours),
            (u32::MAX, ours),
            (3, ours),
            (4, theirs),
            (5, ours),
            (6, ours),
        ]
        .into_iter()
        .filter_map(|(xid, top)| all.add(Xid(xid), top))
        .collect();
        assert_eq!(runs, [u32::MAX - 1, 3, 4, 5].map(Xid));
        let tops = [u32::MAX, 3, 4, 6, 7].map(|xid| all.top_of(Xid(xid)));
        assert_eq!(
            tops,
            [Some(ours), Some(ours), Some(theirs), Some(ours), None]
        );
        all.remove(Xid(5));
        assert_eq!(all.top_of(Xid(6)), None);
    }
}
